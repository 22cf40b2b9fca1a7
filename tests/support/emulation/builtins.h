// What NVRTC provides without a header, as far as the kernels use it.
#pragma once
#include <cmath>
#include <type_traits>

#include "threads.h"

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static
#define __builtin_assume(condition)
#define __builtin_assume_aligned(address, bytes) emulated::aligned(address, bytes)

namespace emulated {

inline void* aligned(const void* address, int bytes) {
  if ((uintptr_t)address % bytes) fail("a misaligned address");
  return (void*)address;
}
template <class T>
uint64_t bits(T value) {
  uint64_t word = 0;
  return memcpy(&word, &value, sizeof(T)), word;
}
template <class T>
T as(uint64_t word) {
  T value;
  return memcpy(&value, &word, sizeof(T)), value;
}

}  // namespace emulated

struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) double2 {
  double x, y;
};
struct alignas(16) int4 {
  int x, y, z, w;
};

// Warps and blocks. Every mask is taken to be full.

template <class T>
T __shfl_sync(unsigned, T value, int source, int width = 32) {
  const uint64_t word = emulated::bits(value);
  return emulated::as<T>(emulated::exchange(&word, 1)[emulated::lane() / width * width + (source & (width - 1))][0]);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, emulated::lane() ^ distance);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = 32) {
  return __shfl_sync(mask, value, emulated::lane() - (emulated::lane() % width >= distance ? distance : 0));
}
inline unsigned __ballot_sync(unsigned, bool holds) {
  const uint64_t word = holds;
  const auto& lanes = emulated::exchange(&word, 1);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; lane++) votes |= lanes[lane][0] << lane;
  return votes;
}
inline bool __any_sync(unsigned mask, bool holds) { return __ballot_sync(mask, holds); }
inline bool __all_sync(unsigned mask, bool holds) { return !__ballot_sync(mask, !holds); }
inline void __syncwarp() { __shfl_sync(~0u, 0, 0); }
inline void __syncthreads() { emulated::arrive(0, 0); }
inline int __syncthreads_count(bool holds) { return emulated::arrive(0, 0, true, holds); }
inline int __syncthreads_and(bool holds) { return !__syncthreads_count(!holds); }

// Arithmetic

using std::copysign, std::cos, std::exp, std::fabs, std::floor, std::fma, std::fmax, std::fmin, std::fmod, std::ldexp;
using std::log, std::logb, std::nextafter, std::pow, std::sin, std::sqrt, std::tanh;

template <class A, class B, class T = std::common_type_t<A, B>>
T min(A a, B b) {
  return (T)a < (T)b || b != b ? a : b;
}
template <class A, class B, class T = std::common_type_t<A, B>>
T max(A a, B b) {
  return (T)a > (T)b || b != b ? a : b;
}
template <class T>
T rsqrt(T a) {
  return 1 / sqrt(a);
}
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fsqrt_rn(float a) { return sqrt(a); }
inline float __frsqrt_rn(float a) { return rsqrt<double>(a); }
inline float __double2float_rd(double a) { return (float)a > a ? nextafter((float)a, -INFINITY) : a; }
inline float __double2float_ru(double a) { return -__double2float_rd(-a); }

// Bits. A GPU's arithmetic gives no NaN with a sign.

inline float __fmaf_ru(float a, float b, float c) {
  const long double exact = (long double)a * b + c;
  return float(exact) < exact ? nextafterf(exact, INFINITY) : float(exact);
}
inline unsigned __float_as_uint(float a) { return a == a ? emulated::bits(a) : 0x7fffffff; }
inline int __float_as_int(float a) { return __float_as_uint(a); }
inline long long __double_as_longlong(double a) { return emulated::bits(a); }
inline double __longlong_as_double(long long a) { return emulated::as<double>(a); }
inline float __uint_as_float(unsigned a) { return emulated::as<float>(a); }
inline float __int_as_float(int a) { return __uint_as_float(a); }
inline int __double2hiint(double a) { return emulated::bits(a) >> 32; }
inline int __double2loint(double a) { return emulated::bits(a); }
inline double __hiloint2double(unsigned high, unsigned low) { return emulated::as<double>((uint64_t)high << 32 | low); }
inline int __popc(unsigned a) { return __builtin_popcount(a); }
inline int __ffs(unsigned a) { return __builtin_ffs(a); }
inline int __clz(unsigned a) { return a ? __builtin_clz(a) : 32; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, int shift) { return high << shift | low >> (32 - shift); }
inline unsigned __brev(unsigned a) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; bit++) reversed |= (a >> bit & 1) << (31 - bit);
  return reversed;
}

// Memory

template <class T>
T __ldg(const T* address) {
  return *(const T*)emulated::aligned(address, alignof(T));
}
inline bool __isGlobal(const void*) { return true; }
inline uint64_t __cvta_generic_to_shared(const void* address) { return (const char*)address - emulated::shared; }
inline void* __cvta_shared_to_generic(uint64_t offset) { return emulated::shared + offset; }

template <class T>
T atomicExch(T* address, T value) {
  const T old = *address;
  return *address = value, old;
}
template <class T, class V>
T atomicAdd(T* address, V value) {
  return atomicExch<T>(address, *address + value);
}
template <class T, class V>
T atomicOr(T* address, V value) {
  return atomicExch<T>(address, *address | value);
}
template <class T, class V>
T atomicMin(T* address, V value) {
  return atomicExch<T>(address, min(*address, value));
}
template <class T, class V>
T atomicMax(T* address, V value) {
  return atomicExch<T>(address, max(*address, value));
}
inline int atomicCAS(int* address, int expected, int value) {
  if (*address != expected) emulated::fail("a lock that an earlier block has not released");
  return atomicExch(address, value);
}
