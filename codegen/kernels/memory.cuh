// How a thread sees its inputs, and how a block copies them to shared memory.
#pragma once
#include "operations.cuh"

// An array with a batch axis. One that all batches share has batch_bytes = 0.
struct Operand {
  const char* data;
  i64 batch_bytes;
  INLINE const char* bytes(i64 batch) const { return data + batch * batch_bytes; }
  INLINE const real* reals(i64 batch) const { return (const real*)bytes(batch); }
};

// The hoisted inputs of a formula, side by side: a line for each point. Lines are multiples of 16 bytes.
struct Tables {
  Operand rows, columns, parameters;
};

// A line in global or shared memory. Naming each 16-byte piece lets the compiler load it with one instruction.
struct Line {
  static constexpr int PER_PIECE = 16 / sizeof(real);
  const real* values;
  INLINE real operator[](int k) const {
    return ((const real*)__builtin_assume_aligned(values + (k & -PER_PIECE), 16))[k & (PER_PIECE - 1)];
  }
};

// A line copied to registers.
template <int WIDTH>
struct Held {
  real values[WIDTH ? WIDTH : 1];
  INLINE void open(const real* table, i64 line, i64) {
#pragma unroll
    for (int k = 0; k < WIDTH; k++) values[k] = Line{table + line * WIDTH}[k];
  }
  INLINE real operator[](int k) const { return values[k]; }
};

// A line read where it lies.
template <int WIDTH>
struct InPlace : Line {
  INLINE void open(const real* table, i64 line, i64) { values = table + line * WIDTH; }
};

// A line of a table stored feature by feature, so that a warp's rows are read together.
template <int WIDTH>
struct Transposed {
  const real* values;
  i64 stride;
  INLINE void open(const real* table, i64 line, i64 lines) { values = table + line, stride = lines; }
  INLINE real operator[](int k) const { return values[k * stride]; }
};

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Four floats from shared memory in one instruction. The compiler would take two if the formula needs only three.
INLINE Held<4> read_four(const char* shared) {
  float4 v;
  asm volatile("ld.shared.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(shared_address(shared)));
  return {v.x, v.y, v.z, v.w};
}

// The block's dynamic shared memory. Hiding its origin stops the compiler from deriving it anew in hot loops.
INLINE char* shared_memory() {
  extern __shared__ __align__(128) char shared[];
  return (char*)__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(shared), 0));
}

// Through a shuffle, so that the compiler knows it to be the same in every lane.
INLINE int warp_number() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

INLINE void start_copy_of_16_bytes(char* shared, const char* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global) : "memory");
#else
  *(int4*)shared = *(const int4*)global;
#endif
}

// The whole block copies BYTES of each of `lines` lines. They have arrived after the next finish_copies().
template <int THREADS, int BYTES, int SHARED_PITCH = BYTES, int GLOBAL_PITCH = BYTES>
INLINE void start_copy(char* shared, const char* global, int lines) {
  static_assert(BYTES % 16 == 0 && SHARED_PITCH % 16 == 0 && BYTES <= 16 * THREADS,
                "a thread copies 16 bytes of a line");
  if constexpr (BYTES > 0) {
    constexpr u32 PIECES = BYTES / 16, LINES_AT_ONCE = THREADS / PIECES;
    const u32 first = threadIdx.x / PIECES, offset = threadIdx.x % PIECES * 16;
    if (first >= LINES_AT_ONCE) return;
    shared += first * SHARED_PITCH + offset, global += (i64)first * GLOBAL_PITCH + offset;
#pragma unroll 4
    for (int line = first; line < lines; line += LINES_AT_ONCE) {
      start_copy_of_16_bytes(shared, global);
      shared += LINES_AT_ONCE * SHARED_PITCH, global += (i64)LINES_AT_ONCE * GLOBAL_PITCH;
    }
  }
}

INLINE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}
