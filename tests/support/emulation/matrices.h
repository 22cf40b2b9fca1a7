// The tensor cores' instructions for fp16 and fp64, and wgmma for bf16. `out` points to each result, and `in` has each operand's bits.
// They round to nearest, where a GPU's accumulator truncates.
#pragma once
#include "builtins.h"

namespace emulated {

template <bool IS_BF16 = false>
float widened(uint64_t word, int half = 0) {
  return IS_BF16 ? as<float>(word >> 16 * half << 16) : as<_Float16>(word >> 16 * half);
}
inline unsigned narrowed_bf16(uint64_t word) {
  return std::isnan(as<float>(word)) ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}
inline unsigned narrowed(uint64_t word) { return bits((_Float16)as<float>(word)); }
inline float flushed(float a) { return fabs(a) < 0x1p-126f ? 0 : a; }

// A lane has accumulator e in row lane / 4 + 8 (e / 2 % 2), and in this column.
inline int column_of(int e) { return e / 4 * 8 + lane() % 4 * 2 + e % 2; }

inline void ldmatrix(void** out, const uint64_t* in) {
  const auto& lanes = exchange(in, 1);
  for (int m = 0; m < 4; m++) memcpy(out[m], shared + lanes[8 * m + lane() / 4][0] + 4 * (lane() % 4), 4);
}

template <bool IS_BF16 = false, class Lanes>
float of_fragment(const Lanes& lanes, int upper, int k) {
  return widened<IS_BF16>(lanes[lane() / 4 * 4 + k % 8 / 2][upper + k / 8 * 2], k % 2);
}

inline void mma_f16(void** out, const uint64_t* in) {
  const auto& lanes = exchange(in, 6);
  for (int e = 0; e < 4; e++) {
    double sum = *(float*)out[e];
    for (int k = 0; k < 16; k++)
      sum += of_fragment(lanes, e / 2, k) * widened(lanes[column_of(e) * 4 + k % 8 / 2][4 + k / 8], k % 2);
    *(float*)out[e] = sum;
  }
}

inline void mma_f64(void** out, const uint64_t* in) {
  const auto& lanes = exchange(in, 3);
  for (int e = 0; e < 4; e++)
    for (int k = 0; k < 4; k++)
      *(double*)out[e] = fma(as<double>(lanes[lane() / 4 * 4 + k][e / 2]), as<double>(lanes[column_of(e) * 4 + k][2]),
                             *(double*)out[e]);
}

// WMMA leaves its fragments' layout open. Here it is unlike that of any GPU, so a kernel that relied on one would fail:
// a lane holds a point, or in fp64 one feature of it, and the sums of some consecutive columns of a shuffled row.
constexpr int POINT_BYTES = 48, STORED_PITCH = 24;
inline int wmma_row(int side) { return lane() * 5 % side; }
inline void wmma_load_f16(void** out, const char* from) {
  for (int w = 0; w < 8; w++) memcpy(out[w], (char*)aligned(from, 32) + lane() % 16 * POINT_BYTES + 4 * w, 4);
}
inline void wmma_load_f64(void** out, const char* from) {
  memcpy(out[0], (char*)aligned(from, 32) + lane() % 8 * POINT_BYTES + lane() / 8 * 8, 8);
}

inline void wmma_f16(void** out, const uint64_t* in) {
  const auto& lanes = exchange(in, 16);
  for (int e = 0; e < 8; e++) {
    double sum = *(float*)out[e];
    for (int k = 0; k < 16; k++)
      sum += widened(lanes[wmma_row(16)][k / 2], k % 2) * widened(lanes[lane() / 16 * 8 + e][8 + k / 2], k % 2);
    *(float*)out[e] = sum;
  }
}
inline void wmma_f64(void** out, const uint64_t* in) {
  const auto& lanes = exchange(in, 2);
  for (int e = 0; e < 2; e++)
    for (int k = 0; k < 32; k += 8)
      *(double*)out[e] =
          fma(as<double>(lanes[k + wmma_row(8)][0]), as<double>(lanes[k + lane() / 8 * 2 + e][1]), *(double*)out[e]);
}

template <class Sum, int SIDE>
void wmma_store(const uint64_t* in) {
  constexpr int COUNT = SIDE * SIDE / 32;
  Sum* row = (Sum*)aligned(shared + in[0], 32) + wmma_row(SIDE) * STORED_PITCH;
  for (int e = 0; e < COUNT; e++) row[lane() / SIDE * COUNT + e] = as<Sum>(in[1 + e]);
}

template <bool IS_BF16>
float of_descriptor(uint64_t descriptor, int point, int k) {
  const uint64_t piece = (descriptor & 0x3fff) + k / 8 * (descriptor >> 16 & 0x3fff) + point;
  return widened<IS_BF16>(((const uint16_t*)shared)[8 * piece + k % 8]);
}

// The columns' descriptor comes first, and then the rows: four registers, or a descriptor.
template <bool IS_BF16>
void wgmma_f16(void** out, const uint64_t* in, int sums, bool is_held, bool adds) {
  const auto& lanes = exchange(in + 1, is_held ? 4 : 1);
  const int first_row = threadIdx.x % 128 / 32 * 16 + lane() / 4;
  float rows[2][16];
  for (int n = 0; n < 32; n++)
    rows[n / 16][n % 16] =
        is_held ? of_fragment<IS_BF16>(lanes, n / 16, n % 16) : of_descriptor<IS_BF16>(in[1], first_row + n / 16 * 8, n % 16);
  for (int e = 0; e < sums; e++) {
    double sum = adds ? *(float*)out[e] : 0;
    for (int k = 0; k < 16; k++) sum += rows[e / 2 % 2][k] * of_descriptor<IS_BF16>(in[0], column_of(e), k);
    *(float*)out[e] = sum;
  }
}

}  // namespace emulated
