// The element-wise primitives of formulas/primitives.py, and the folds over features.
// The generated source defines `real` first. No CUDA header is needed anywhere, so users need no toolkit.
#pragma once

#define INLINE __device__ __forceinline__
#define OUTLINE __device__ __noinline__  // for long routines: a formula's body is repeated for several columns

using u32 = unsigned int;
using i64 = long long;

constexpr bool IS_DOUBLE = sizeof(real) == 8;
constexpr float LARGEST_FLOAT = 3.4028234663852886e38f;
constexpr real LARGEST = real(IS_DOUBLE ? 1.7976931348623157e308 : LARGEST_FLOAT);
INLINE real infinity() { return __int_as_float(0x7f800000); }
INLINE real not_a_number() { return __int_as_float(0x7fffffff); }

// body(Number<0>{}), ..., body(Number<COUNT - 1>{}): a loop whose counter may be a template argument.
template <int VALUE>
struct Number {
  static constexpr int value = VALUE;
};
template <int COUNT, class Body>
INLINE void repeat(Body body) {
  if constexpr (COUNT > 0) repeat<COUNT - 1>(body), body(Number<COUNT - 1>{});
}

// A part of a long formula, as a function of its own (segments.py).
template <class Body>
OUTLINE void call_apart(Body body) {
  body();
}

namespace op {

// The error of an exponential is about that of rounding its argument. These keep subnormal results, in four
// instructions.
INLINE float exp2(float a) {
  float result;
  asm("ex2.approx.f32 %0, %1;" : "=f"(result) : "f"(a));
  return result;
}
INLINE float exp(float a) { return exp2(a * 1.4426950408889634f); }
INLINE double exp(double a) { return ::exp(a); }
// These take one instruction, and their results below 1e-38 are 0.
INLINE float quick_exp2(float a) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(a));
  return result;
}
INLINE float quick_log2(float a) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(a));
  return result;
}
INLINE real quick_exp(real a) { return IS_DOUBLE ? exp(a) : quick_exp2(a * 1.4426950408889634f); }
// These take two: as the square of a normal number, a result may be subnormal. Their error is twice as large.
INLINE float exp4(float a) {
  const float root = quick_exp2(a);
  return root * root;
}
INLINE float squared_exp(float a) { return exp4(a * 0.7213475204444817f); }
INLINE real log(real a) { return ::log(a); }

// These three are correctly rounded in float32.
INLINE float div(float a, float b) { return __fdiv_rn(a, b); }
INLINE double div(double a, double b) { return a / b; }
INLINE float sqrt(float a) { return __fsqrt_rn(a); }
INLINE double sqrt(double a) { return ::sqrt(a); }
INLINE float rsqrt(float a) { return a == 0 ? 0 : __frsqrt_rn(a); }
INLINE double rsqrt(double a) { return a == 0 ? 0 : ::rsqrt(a); }
// Approximate division and roots, within 2 ulp, for what feeds no edge (formulas/analysis/lowering.py).
INLINE real quick_div(real a, real b) { return a / b; }
INLINE real quick_sqrt(real a) { return ::sqrt(a); }
INLINE real quick_rsqrt(real a) { return a == 0 ? real(0) : ::rsqrt(a); }

// For a divisor that many pairs share, a / b is a · reciprocal(b). That is NaN unless both it and b are normal numbers.
// a · boost(b) · boosted_reciprocal(b) has the same bits where they are, and is right where they are not.
INLINE float normal_reciprocal(float b) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(b));
  return result;
}
INLINE float boost(float b) { return fabs(b) < 0x1p-126f ? 0x1p24f : fabs(b) > 0x1p126f ? 0.25f : 1; }
INLINE float reciprocal(float b) {
  return normal_reciprocal((fabs(b) >= 0x1p-126f) & (fabs(b) <= 0x1p126f) ? b : not_a_number());
}
INLINE float boosted_reciprocal(float b) { return normal_reciprocal(b * boost(b)); }

// Returns `a`, through a call that cannot be optimised away. It cuts a long chain of operations (printer.py).
OUTLINE inline real identity(real a) { return *(volatile real*)&a; }
OUTLINE inline real sin(real a) { return ::sin(a); }
OUTLINE inline real cos(real a) { return ::cos(a); }
OUTLINE inline real pow(real a, real b) { return ::pow(a, b); }
OUTLINE inline real asin(real a) { return ::asin(a); }
OUTLINE inline real acos(real a) { return ::acos(a); }
OUTLINE inline real atan(real a) { return ::atan(a); }
OUTLINE inline real atan2(real a, real b) { return ::atan2(a, b); }
OUTLINE inline real acosh(real a) { return ::acosh(a); }
OUTLINE inline real erf(real a) { return ::erf(a); }
OUTLINE inline real erfc(real a) { return ::erfc(a); }
OUTLINE inline real log1p(real a) { return ::log1p(a); }
OUTLINE inline real expm1(real a) { return ::expm1(a); }
INLINE real tanh(real a) { return ::tanh(a); }
INLINE real sigmoid(real a) { return 1 / (1 + quick_exp(-a)); }
INLINE real xlogx(real a) { return a == 0 ? real(0) : a * log(a); }
INLINE real floor(real a) { return ::floor(a); }
INLINE real abs(real a) { return ::fabs(a); }
INLINE real neg(real a) { return -a; }
INLINE real less(real a, real b) { return a < b ? 1 : 0; }
INLINE real equal(real a, real b) { return a == b ? 1 : 0; }
INLINE real sign(real a) { return copysign((a < 0) | (a > 0) ? real(1) : real(0), a); }
INLINE real where(real test, real a, real b) { return test != 0 ? a : b; }
INLINE real fma(real a, real b, real c) { return ::fma(a, b, c); }

// 0 times anything is 0, and so is 0 over anything, and anything over inf.
INLINE real strong_mul(real a, real b) { return (a == 0) | (b == 0) ? real(0) : a * b; }
INLINE real strong_div(real a, real b) { return (a == 0) | (abs(b) == infinity()) ? real(0) : a / b; }
// A score less the shift of its softmax: 0 if both are inf.
INLINE real sub_shift(real score, real shift) { return score == shift ? real(0) : score - shift; }

// The power of two at or below a positive normal number.
INLINE real without_fraction(real a) {
  return IS_DOUBLE ? __hiloint2double(__double2hiint(a) & 0x7ff00000, 0)
                   : real(__int_as_float(__float_as_int(a) & 0x7f800000));
}
// The power of two at or below |a|, or 1 for 0. Both it and its reciprocal are normal numbers.
INLINE real binade(real a) {
  constexpr real MOST = real(IS_DOUBLE ? 0x1p1022 : 0x1p126);
  return a == 0 ? real(1) : without_fraction(fmin(fmax(abs(a), 1 / MOST), MOST));
}

// The exact reciprocal of a power of two from `binade` or `scale`.
INLINE real inverse(real a) { return IS_DOUBLE ? 1 / a : real(__int_as_float(0x7f000000 - __float_as_int(a))); }

// mod(a, n, offset) is a less the multiple of n that brings it between offset and offset + n.
INLINE real past_offset(real a, real n, real offset) { return (a - offset) * copysign(real(1), n); }
OUTLINE inline real mod_with_care(real a, real n, real offset) {
  a = ::fmod(a, n);  // exact
  real quotient = floor((a - offset) / n);
  const real below = fma(-quotient, n, a), above = fma(-quotient - 1, n, a);
  quotient += (past_offset(above, n, offset) >= 0 ? 1 : 0) - (past_offset(below, n, offset) < 0 ? 1 : 0);
  return quotient == 0 ? a : fma(-quotient, n, a);
}
// A rough quotient is the right one if it leaves a remainder in that interval.
INLINE real plain_mod(real a, real n, real offset) {
  const real rest = fma(-floor((a - offset) * (1 / n)), n, a), past = past_offset(rest, n, offset);
  return (past >= 0) & (past < abs(n)) ? rest : not_a_number();
}
INLINE real mod(real a, real n, real offset) {
  const real rest = plain_mod(a, n, offset);
  return __builtin_expect(rest == rest, 1) ? rest : mod_with_care(a, n, offset);
}

// Arithmetic on 64-bit integers that are given by four digits in base 2^16, the lowest first
// (formulas/library/digits.py). The result is its digit number DIGIT. Products wrap, and quotients round down.
enum Operation { MULTIPLY, QUOTIENT, REMAINDER };
template <int OPERATION, int DIGIT>
INLINE real int64(real a0, real a1, real a2, real a3, real b0, real b1, real b2, real b3) {
  using u64 = unsigned long long;
  const auto joined = [](int d0, int d1, int d2, int d3) {
    return d0 + ((u64)d1 << 16) + ((u64)d2 << 32) + ((u64)d3 << 48);
  };
  const i64 a = joined(a0, a1, a2, a3), b = joined(b0, b1, b2, b3);
  i64 result = (u64)a * (u64)b;
  if constexpr (OPERATION != MULTIPLY) {
    if (b == 0) return not_a_number();
    const i64 quotient = a / b, rest = a - quotient * b;
    const bool is_rounded_up = rest != 0 && (rest < 0) != (b < 0);
    result = OPERATION == QUOTIENT ? quotient - is_rounded_up : rest + (is_rounded_up ? b : 0);
  }
  const int digit = result >> 16 * DIGIT;
  return DIGIT == 3 ? digit : digit & 0xffff;
}

// The value of a float16 or a bfloat16, from its bits.
template <bool IS_BF16>
INLINE float widen(unsigned short bits) {
  if constexpr (IS_BF16) return __uint_as_float((u32)bits << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Feature k of half data, from the word that holds it (formulas/analysis/halves.py).
template <bool IS_BF16>
INLINE float half_of(float word, float k) {
  unsigned short low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "f"(word));
  return widen<IS_BF16>(int(k) & 1 ? high : low);
}

// The lesser of two values, or with SIGN = -1 the greater. A NaN wins.
template <int SIGN = 1, class T>
INLINE T least(T a, T b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 4) {
    if constexpr (SIGN > 0) asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    if constexpr (SIGN < 0) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return (SIGN > 0 ? a < b : a > b) | (a != a) ? a : b;
}
INLINE real relu(real a) { return least<-1>(a, real(0)); }
INLINE real minimum(real a, real b) { return least(a, b); }

// -gamma log(exp(-a / gamma) + exp(-b / gamma) + exp(-c / gamma)), the step of soft-DTW. The least adds exactly 1.
INLINE real soft_minimum(real a, real b, real c, real gamma) {
  const real low = least(a, b), high = least<-1>(a, b), lowest = least(low, c), other = least<-1>(low, c);
  if constexpr (IS_DOUBLE)
    return lowest - gamma * log(1 + exp((lowest - high) / gamma) + exp((lowest - other) / gamma));
  const float gain = 1.4426950408889634f / gamma;
  const float total = 1 + quick_exp2((lowest - high) * gain) + quick_exp2((lowest - other) * gain);
  return fma(gamma * -0.6931471805599453f, quick_log2(total), lowest);
}

template <int EXPONENT>
INLINE real power(real a) {
  if constexpr (EXPONENT == 1)
    return a;
  else if constexpr (EXPONENT % 2)
    return a * power<EXPONENT - 1>(a);
  else
    return power<EXPONENT / 2>(a * a);
}

}  // namespace op

namespace fold {

struct sum {
  real total = 0;
  INLINE void add(real value, int) { total += value; }
  INLINE void add_product(real a, real b) { total = fma(a, b, total); }
  INLINE sum of_lane(int distance) const { return {__shfl_xor_sync(~0u, total, distance)}; }
  INLINE void merge(sum other) { total += other.total; }
  INLINE real result() const { return total; }
};

// A sum in blocks, so that its error does not grow with its length. Runs of blocks are added in float64.
template <bool HAS_RUNS>
struct blocked_sum {
  sum block, run;
  double total = 0;
  INLINE void add(real value, int k) { block.add(value, k); }
  INLINE void add_product(real a, real b) { block.add_product(a, b); }
  INLINE void end_block() { run.merge(block), block = {}; }
  INLINE void end_run() { total += run.total, run = {}; }
  INLINE real result() const { return HAS_RUNS ? total + (run.total + block.total) : run.total + block.total; }
  INLINE blocked_sum of_lane(int distance) const { return {sum{result()}.of_lane(distance)}; }
  INLINE void merge(blocked_sum other) { *this = {{result() + other.block.total}}; }
};

template <int SIGN>
struct Extreme {
  real best = SIGN * infinity();
  INLINE void add(real value, int) { best = op::least<SIGN>(best, value); }
  INLINE Extreme of_lane(int distance) const { return {__shfl_xor_sync(~0u, best, distance)}; }
  INLINE void merge(Extreme other) { add(other.best, 0); }
  INLINE real result() const { return best; }
};
using min = Extreme<1>;
using max = Extreme<-1>;

// The position of the least (SIGN = 1) or greatest feature. The first one wins a tie, and the first NaN wins over all.
template <int SIGN>
struct Position {
  real best = infinity();
  int position = 0;
  INLINE void add(real value, int k) {
    const bool wins = !(SIGN * value >= best) & (best == best);
    best = wins ? SIGN * value : best;
    position = wins ? k : position;
  }
  INLINE Position of_lane(int distance) const {
    return {__shfl_xor_sync(~0u, best, distance), __shfl_xor_sync(~0u, position, distance)};
  }
  INLINE void merge(Position other) {
    if (other.best == best || (other.best != other.best && best != best))
      position = ::min(position, other.position);
    else
      add(SIGN * other.best, other.position);
  }
  INLINE real result() const { return real(position); }
};
using argmin = Position<1>;
using argmax = Position<-1>;

// The fold of LANES neighbouring lanes, in each of them. The whole warp must call it.
template <int LANES, class Fold>
INLINE void join(Fold& fold) {
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2) fold.merge(fold.of_lane(distance));
}

// Joins COUNT folds over LANES lanes, in fewer shuffles than `join` takes.
// Lane l receives only fold number l / (LANES / COUNT).
template <int LANES, int COUNT, class Fold>
INLINE real scatter(Fold* folds) {
  if constexpr (COUNT == 1) {
    join<LANES>(folds[0]);
    return folds[0].result();
  } else {
    const bool is_upper = threadIdx.x & LANES / 2;
#pragma unroll
    for (int c = 0; c < COUNT / 2; c++) {
      const Fold lower = folds[c], upper = folds[c + COUNT / 2];
      folds[c] = is_upper ? upper : lower;
      folds[c].merge((is_upper ? lower : upper).of_lane(LANES / 2));
    }
    return scatter<LANES / 2, COUNT / 2>(folds);
  }
}

}  // namespace fold

template <int LANES>
INLINE real sum_of_lanes(real value) {
  fold::sum sum{value};
  fold::join<LANES>(sum);
  return sum.total;
}

// The maximum over LANES neighbouring lanes, which ignores NaN.
template <int LANES>
INLINE real largest_of_lanes(real value) {
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2) value = fmax(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

// The value of this rank, from 0, among those of the warp's lanes. One that is not finite counts as 0.
INLINE real ranked_of_lanes(real value, int rank) {
  value = fabs(value) <= LARGEST ? value : 0;
  int below = 0;
#pragma unroll
  for (int lane = 0; lane < 32; lane++) below += __shfl_sync(~0u, value, lane) < value;
  return largest_of_lanes<32>(below <= rank ? value : -infinity());
}
