// Packing one side of a product for the tensor cores.
//
// A packed line holds a point's features in steps of 32 bytes, the depth of one instruction in every format.
// A split precision follows each step's high plane with its low plane. All products share the line.
#pragma once
#include "operations.cuh"

constexpr int STEP_BYTES = 32;

// Operand formats. A value that is not 0 is never stored as less than FLOOR, so a product of 0 means sparse data.
struct f16 {
  using Stored = unsigned short;
  static constexpr real FLOOR = 1.0 / (1 << 24);
  static INLINE Stored round(float value) {
    Stored stored;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored) : "f"(value));
    return stored;
  }
  static INLINE float widen(Stored stored) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(stored));
    return value;
  }
};

struct bf16 {
  using Stored = unsigned short;
  static constexpr real FLOOR = 1.0 / (1ll << 60);
  static INLINE Stored round(float value) {
    Stored stored;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(stored) : "f"(value));
    return stored;
  }
  static INLINE float widen(Stored stored) { return __uint_as_float((u32)stored << 16); }
};

struct tf32 {
  using Stored = u32;
  static constexpr real FLOOR = 1.0 / (1ll << 60);
  static INLINE Stored round(float value) {
    Stored stored;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(stored) : "f"(value));
    return value == value ? stored & 0xffffe000 : 0x7fffe000;
  }
  static INLINE float widen(Stored stored) { return __uint_as_float(stored); }
};

struct f64 {
  using Stored = double;
  static constexpr real FLOOR = 0;
  static INLINE Stored round(double value) { return value; }
  static INLINE double widen(Stored stored) { return stored; }
};

struct PackArguments {
  const real* points;  // (count, features)
  char* packed;        // where this product starts in the first line
  real* scales;        // (count): a point is its packed line times its scale
  i64 count, features, steps;
};

// A warp packs a point. A power of two brings its largest feature to [2^14, 2^15), the top of fp16's range.
template <class C>
INLINE void pack_points(const PackArguments& arguments) {
  using Format = typename C::Mma::Format;
  using Stored = typename Format::Stored;
  constexpr int PER_STEP = STEP_BYTES / sizeof(Stored), EXPONENTS = IS_DOUBLE ? 1000 : 110;

  const i64 point = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / 32;
  if (point >= arguments.count) return;
  const int lane = threadIdx.x % 32, features = arguments.features;
  const real* values = arguments.points + point * features;

  real largest = 0;
  for (int k = lane; k < features; k += 32) largest = fmax(largest, fabs(values[k]));
#pragma unroll
  for (int other = 16; other; other /= 2) largest = fmax(largest, __shfl_xor_sync(~0u, largest, other));
  const int exponent = max(-EXPONENTS, min(ilogb(largest), EXPONENTS)) - 14;
  const real gain = ldexp(real(1), -exponent);
  if (lane == 0) arguments.scales[point] = ldexp(real(1), exponent);

  Stored* line = (Stored*)(arguments.packed + point * (C::STEPS * C::PLANES * STEP_BYTES));
  for (int k = lane; k < arguments.steps * PER_STEP; k += 32) {
    const real value = k < features ? values[k] : 0;
    const real scaled =
        value != 0 && fabs(value * gain) < Format::FLOOR ? copysign(Format::FLOOR, value) : value * gain;
    Stored* place = line + k / PER_STEP * C::PLANES * PER_STEP + k % PER_STEP;
    const Stored high = Format::round(scaled);
    place[0] = high;
    if constexpr (C::PLANES == 2) place[PER_STEP] = Format::round(scaled - Format::widen(high));
  }
}
