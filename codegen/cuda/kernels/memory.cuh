// How a thread sees its inputs, and how a block copies them to shared memory.
#pragma once
#include "arguments.cuh"

// One batch of an operand.
INLINE const char* bytes_of(const Operand& operand, i64 batch) { return operand.data + batch * operand.batch_bytes; }
INLINE const real* reals_of(const Operand& operand, i64 batch) { return (const real*)bytes_of(operand, batch); }

// A line of whole 16-byte pieces. Naming each piece lets the compiler load it with one instruction.
struct Line {
  static constexpr int PER_PIECE = 16 / sizeof(real);
  const real* values;
  INLINE real operator[](int k) const {
    return ((const real*)__builtin_assume_aligned(values + (k & -PER_PIECE), 16))[k & (PER_PIECE - 1)];
  }
};

template <class Real>
struct PieceOf {
  using Type = float4;
};
template <>
struct PieceOf<double> {
  using Type = double2;
};
using Piece = PieceOf<real>::Type;

INLINE double feature_of(double2 piece, u32 k) { return k % 2 ? piece.y : piece.x; }
INLINE float feature_of(float4 piece, u32 k) {
  return k % 4 < 2 ? (k % 2 ? piece.y : piece.x) : (k % 2 ? piece.w : piece.z);
}

// A line in global memory, loaded a 16-byte piece at a time, for features whose numbers are known only at run time.
// A line that the kernel itself writes must not go through the cache for constant data.
template <bool IS_CONSTANT>
struct PiecesOf {
  const real* values;
  INLINE real operator[](u32 k) const {
    const Piece* piece = (const Piece*)values + k / Line::PER_PIECE;
    return feature_of(IS_CONSTANT ? __ldg(piece) : *piece, k);
  }
};
using Pieces = PiecesOf<true>;

// A point's line in a table of this width.
INLINE Pieces line_of(const Operand& table, i64 batch, u32 point = 0, int width = 0) {
  return {reals_of(table, batch) + (unsigned long long)point * width};
}

// A line whose pieces some lanes share. It is addressed from this lane's first piece, so the others are at constant
// offsets.
struct SharedLine {
  const real* own;
  int lane;
  INLINE real operator[](u32 k) const { return Pieces{own - lane * Line::PER_PIECE}[k]; }
  // The line from piece number `piece + lane` on.
  INLINE Pieces after(i64 piece) const { return {own + piece * Line::PER_PIECE}; }
};

// A table of SharedLines. The first one's address is hidden from the optimiser, so that it is kept whole and the
// address of any other takes one instruction.
template <int WIDTH>
struct SharedLines {
  const char* first;
  int lane;
  INLINE SharedLines(const real* table, i64 line, int lane)
      : first((const char*)(table + line * WIDTH + lane * Line::PER_PIECE)), lane(lane) {
    asm volatile("" : "+l"(first));
  }
  INLINE SharedLine operator[](u32 line) const {
    return {(const real*)(first + (unsigned long long)line * (WIDTH * sizeof(real))), lane};
  }
};

// A line copied to registers.
template <int WIDTH>
struct Held {
  real values[WIDTH ? WIDTH : 1];
  INLINE void open(const real* table, i64 line) {
#pragma unroll
    for (int k = 0; k < WIDTH; k++) values[k] = Line{table + line * WIDTH}[k];
  }
  INLINE real operator[](int k) const { return values[k]; }
};

// A line that is read from its table at each use.
template <int WIDTH>
struct InPlace : Line {
  INLINE void open(const real* table, i64 line) { values = table + line * WIDTH; }
};

// A line of a table whose lines lie in groups of 32, piece by piece, so that a warp's rows are read together.
template <int WIDTH>
struct Transposed {
  const real* values;
  static INLINE i64 index(i64 line, int k) {
    return (line & -32) * WIDTH + (k & -Line::PER_PIECE) * 32 + (line & 31) * Line::PER_PIECE +
           (k & (Line::PER_PIECE - 1));
  }
  INLINE void open(const real* table, i64 line) { values = table + index(line, 0); }
  INLINE real operator[](int k) const { return Line{values + (k & -Line::PER_PIECE) * 32}[k & (Line::PER_PIECE - 1)]; }
};

// A line of the table that comes with a tile of columns. Short lines lie in groups of 16, feature by feature, and the
// four that one thread has of a group are adjacent: one load takes a feature of them all.
template <int WIDTH>
struct Tiled {
  static constexpr bool IS_SHORT = WIDTH <= 8;
  const real* values;
  int place;

  static INLINE i64 index(u32 line, int k) {
    if constexpr (!IS_SHORT) return (i64)line * WIDTH + k;
    return ((i64)(line / 16) * WIDTH + k) * 16 + line % 8 / 2 * 4 + line / 8 % 2 * 2 + line % 2;
  }
  // Column k of the lane that is number `lane` in its quad (codegen/cuda/layouts.py).
  INLINE Tiled(const real* table, int lane, int k) : place(k % 4) {
    values = IS_SHORT ? table + k / 4 * 16 * WIDTH + 4 * lane : table + (k / 2 * 8 + 2 * lane + k % 2) * WIDTH;
  }
  INLINE real operator[](int k) const { return IS_SHORT ? Line{values + 16 * k}[place] : Line{values}[k]; }
};

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

template <class T>
INLINE T* at_shared(u32 address) {
  return (T*)__cvta_shared_to_generic(address);
}

// The block's dynamic shared memory. Hiding its origin stops the compiler from deriving it anew in hot loops.
INLINE u32 shared_memory() {
  extern __shared__ __align__(128) char shared[];
  return __shfl_sync(~0u, shared_address(shared), 0);
}

// The warp's number in its block. The shuffle tells the compiler that it is the same in every lane.
INLINE int warp_number() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
INLINE int lane_number() { return threadIdx.x % 32; }

// Later loads from shared memory stay behind this point. The assembler would start so many early that registers spill.
INLINE void hold_back_loads() { __syncwarp(); }

INLINE void copy_piece(u32 shared, const char* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
#else
  *at_shared<int4>(shared) = *(const int4*)global;
#endif
}

// The block's first `threads` threads copy a multiple of 16 bytes. They have arrived after finish_copies().
INLINE void start_copy(u32 shared, const char* global, int bytes, int threads) {
#pragma unroll 2
  for (int offset = threadIdx.x * 16; offset < bytes; offset += threads * 16)
    copy_piece(shared + offset, global + offset);
}

INLINE void finish_copies(int threads) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  asm volatile("bar.sync 0, %0;" ::"r"(threads) : "memory");
}
