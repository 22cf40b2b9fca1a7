// One side of a product as the tensor cores read it.
//
// Points are packed a tile at a time, and features in steps of 32 bytes, the depth of one instruction in every format.
// A split precision has a high and a low plane. codegen/cuda/layouts.py says where they lie.
#pragma once
#include "layouts.cuh"

// A source says by PADS_STEPS which of the two layouts of a plane its engine reads.
constexpr int PITCH = PADS_STEPS ? PADDED_BYTES : STEP_BYTES;

template <int POINTS, int PLANES>
INLINE constexpr int plane_offset(int step, int plane = 0) {
  return layout::plane_start(POINTS, PLANES, step, plane, PITCH);
}
template <int POINTS>
INLINE constexpr int point_offset(int point, int half = 0) {
  return PADS_STEPS ? layout::in_padded_plane(point, half) : layout::in_plane(POINTS, point, half);
}

// Values are scaled so that the largest lies in [2^TOP, 2^(TOP + 1)), the top of fp16's range.
constexpr int TOP = 14;

namespace op {

// The power of two that a point is divided by. It is clamped, so a point with a feature beyond SCALABLE overflows.
constexpr real SCALABLE = real(IS_DOUBLE ? 0x1p1000 : 0x1p110);
INLINE real scale(real largest) {
  return without_fraction(fmin(fmax(largest, 1 / SCALABLE), SCALABLE) * (real(1) / (1 << TOP)));
}

}  // namespace op

struct f16 {
  using Stored = unsigned short;
  static INLINE Stored round(float value) {
    Stored stored;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored) : "f"(value));
    return stored;
  }
  static INLINE float widen(Stored stored) { return op::widen<false>(stored); }
  // Rounds two values to a pair of fp16, and leaves the rounding errors in their place.
  static INLINE u32 take_halves(float (&both)[2]) {
    u32 word;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(both[0]), "f"(both[1]));
#else
    word = round(both[0]) | (u32)round(both[1]) << 16;
#endif
    unsigned short low, high;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
    both[0] -= widen(low), both[1] -= widen(high);
    return word;
  }
};

struct bf16 {
  using Stored = unsigned short;
  static INLINE Stored round(float value) {
    Stored stored;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(stored) : "f"(value));
    return stored;
  }
  static INLINE float widen(Stored stored) { return op::widen<true>(stored); }
  // Rounds two values to a pair of bf16.
  static INLINE u32 take_halves(const float (&both)[2]) {
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(both[0]), "f"(both[1]));
    return word;
  }
};

struct tf32 {
  using Stored = u32;
  static INLINE Stored round(float value) {
    Stored stored;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(stored) : "f"(value));
    return value == value ? stored & 0xffffe000 : 0x7fffe000;
  }
  static INLINE float widen(Stored stored) { return __uint_as_float(stored); }
};

struct u8 {
  using Stored = unsigned char;
  static INLINE Stored round(float value) { return (int)value; }
};
struct s8 : u8 {};
struct codes : u8 {};

// Unrounded values, for the fma engine.
struct plain {
  using Stored = real;
  static INLINE Stored round(real value) { return value; }
};

// Unless steps are padded, the first half of one holds the low words of its four doubles, and the second their high
// words.
struct f64 {
  using Stored = double;
};

template <class Format>
constexpr bool IS_F64 = false;
template <>
constexpr bool IS_F64<f64> = true;

// Writes both planes of a split, or else only PLANE.
template <class Format, int PLANES, int POINTS, int PLANE = -1>
INLINE void store_packed(char* tile, int point, u32 k, real value) {
  using Stored = typename Format::Stored;
  constexpr u32 DEPTH = STEP_BYTES / sizeof(Stored);
  char* step = tile + plane_offset<POINTS, PLANES>(k / DEPTH, PLANE < 0 ? 0 : PLANE);
  step += point_offset<POINTS>(point);
  if constexpr (IS_F64<Format> && PADS_STEPS) {
    ((double*)step)[k % DEPTH] = value;
  } else if constexpr (IS_F64<Format>) {
    ((int*)step)[k % DEPTH] = __double2loint(value);
    ((int*)(step + point_offset<POINTS>(0, 1)))[k % DEPTH] = __double2hiint(value);
  } else {
    char* place = step + point_offset<POINTS>(0, k % DEPTH / (DEPTH / 2)) + k % (DEPTH / 2) * sizeof(Stored);
    const Stored high = *(Stored*)place = Format::round(value);
    if constexpr (PLANES == 2 && PLANE < 0)
      *(Stored*)(place + plane_offset<POINTS, PLANES>(0, 1)) = Format::round(value - Format::widen(high));
  }
}

// A step of 16 rows in a warp's registers. Lane l has word l % 4 of rows l / 4 and l / 4 + 8, first in one half, then
// in the other.
struct Fragment {
  u32 words[4];
};

// A step of a warpgroup's rows in shared memory.
struct Staged {
  u32 address;
};
