// One side of the products as the tensor cores read it.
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
