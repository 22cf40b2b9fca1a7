// Short forms of float32's sine, cosine, logarithm and power, for what feeds no edge (formulas/analysis/lowering.py).
//
// A `plain_` form is NaN outside its usual range (formulas/analysis/plain_forms.py). A `quick_` form has the same bits
// within that range, and is right everywhere. A `flushing_` form may be infinite instead of NaN.
#pragma once
#include "operations.cuh"

namespace op {

// To find k = round(a / pi), one fma computes (TURNS + a / pi) * 2^104. Floats of that size have steps of 2^104, so
// this rounds to a whole k, whose parity is the last bit. From k = 2^18 on it overflows, which makes the sine NaN.
constexpr float TURNS = 0x1p24f - 0x1p18f, TURNS_PER_UNIT = 0x1.45f306p-2f * 0x1p104f;

// sin(a - k pi), to 2e-7 and with the sign of `unit`, which is 1 or -1. Its magnitude is at most 1.
INLINE float reduced_sin(float a, float k, float unit) {
  const float r = fmaf(k, 0x1.777a5cp-24f, fmaf(k, -0x1.921fb6p+1f, a)), square = r * r;
  const float high = fmaf(fmaf(0x1.5b729ap-19f, square, -0x1.9f453cp-13f), square, 0x1.110de6p-7f);
  float result = fmaf(r * square, fmaf(high, square, -0x1.555546p-3f), r);
#if __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(result) : "f"(unit));
  return result;
#else
  return copysign(least(fabs(result), 1.f), result) * unit;
#endif
}
INLINE float plain_sin(float a) {
  const float turns = fmaf(fabs(a), TURNS_PER_UNIT, TURNS * 0x1p104f);
  const float sign = __uint_as_float((__float_as_uint(turns) << 31) + __float_as_uint(a));
  return reduced_sin(fabs(a), fmaf(turns, 0x1p-104f, -TURNS), copysign(1.f, sign));
}
INLINE float plain_cos(float a) {
  const float turns = __fmaf_ru(fabs(a), TURNS_PER_UNIT, TURNS * 0x1p104f);
  const float unit = __uint_as_float((__float_as_uint(turns) << 31) + __float_as_uint(1));
  return reduced_sin(fabs(a), fmaf(turns, 0x1p-104f, -TURNS) - 0.5f, unit);
}

// log(a) to 3e-6, from `binary`, the hardware's log2(a). That errs by 2e-7 near 1, where a polynomial takes over.
INLINE float natural_log(float a, float binary) {
  const float t = a - 1;
  const float near_one = t * fmaf(fmaf(fmaf(-0x1.00b5ecp-2f, t, 0x1.55ff7p-2f), t, -0x1.ffffe4p-2f), t, 1);
  return fabs(t) < 0x1p-4f ? near_one : binary * 0.6931471805599453f;
}
INLINE float quick_log(float a) {
  float binary;
  asm("lg2.approx.f32 %0, %1;" : "=f"(binary) : "f"(a));
  return natural_log(a, binary);
}
// These two take a subnormal argument for 0, and so give an infinity for it.
INLINE float flushing_log(float a) { return natural_log(a, quick_log2(a)); }
INLINE float flushing_reciprocal(float b) { return normal_reciprocal(fabs(b) <= 0x1p126f ? b : not_a_number()); }

// With a = m 2^e, this is 2^(b e + b log2 m). The whole part of b e is taken out exactly, so the error grows with b
// alone, as that of a's own rounding does.
INLINE float plain_pow(float a, float b) {
  constexpr float WHOLE = 0x1.8p23f;  // adding it rounds to a whole number, and leaves that in the last bits
  const u32 bits = __float_as_uint(a);
  const float e = __uint_as_float((bits >> 23) + __float_as_uint(WHOLE)) - (WHOLE + 127), whole = fmaf(b, e, WHOLE);
  const float rest = fmaf(b, quick_log2(__uint_as_float(bits & 0x7fffff | 0x3f800000)), fmaf(b, e, WHOLE - whole));
  const float result = __uint_as_float(__float_as_uint(quick_exp2(rest)) + (__float_as_uint(whole) << 23));
  return fabs(e) * (fabs(b) <= 16 ? fmax(fabs(b), 0.8f) : not_a_number()) <= 100 ? result : not_a_number();
}

OUTLINE inline float quick_sin(float a) { return plain_sin(a) == plain_sin(a) ? plain_sin(a) : ::sin(a); }
OUTLINE inline float quick_cos(float a) { return plain_cos(a) == plain_cos(a) ? plain_cos(a) : ::cos(a); }
OUTLINE inline float quick_pow(float a, float b) {
  return plain_pow(a, b) == plain_pow(a, b) ? plain_pow(a, b) : ::pow(a, b);
}

}  // namespace op
