// The mma engine: each warp multiplies by itself, and all of them copy the stages.
#pragma once
#include "mma_sync.cuh"
#include "pipeline.cuh"
#include "products.cuh"

// Four matrices of 8 points × 16 bytes. Lanes 8 m to 8 m + 7 give the addresses of matrix m's points.
INLINE Fragment load_matrices(u32 address) {
  Fragment to;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to.words[0]), "=r"(to.words[1]), "=r"(to.words[2]), "=r"(to.words[3])
               : "r"(address)
               : "memory");
  return to;
}

template <class Format, class Sum, int WIDTH>
struct WarpMma : KnownLayout, ByWarps<Sum, WIDTH> {
  using Sums = typename WarpMma::ByWarps::Sums;

  template <bool ADDS, int LAYERS, int POINTS>
  static INLINE void multiply(Sums* sums, const Fragment* rows, u32 columns) {
    const int lane = lane_number();
    columns += layout::in_plane(POINTS, lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int first = 0; first < WIDTH; first += 16) {
      const Fragment both = load_matrices(columns + first * HALF_BYTES);
#pragma unroll
      for (int k = 0; k < 2 * LAYERS; k++)
        mma(Format{}, &sums[k / 2][first / 2 + k % 2 * 4], rows[k / 2].words, both.words + k % 2 * 2);
    }
  }
  template <bool ADDS, int LAYERS, int POINTS>
  static INLINE void multiply(Sums* sums, Staged rows, u32 columns) {
    const int point =
        lane_number() / 16 * LAYERS * LAYER_ROWS + threadIdx.x % WARPGROUP_THREADS / 32 * 16 + lane_number() % 16;
    Fragment loaded[LAYERS];
#pragma unroll
    for (int m = 0; m < LAYERS; m++) loaded[m] = load_matrices(rows.address + (point + m * LAYER_ROWS) * HALF_BYTES);
    multiply<ADDS, LAYERS, POINTS>(sums, loaded, columns);
  }
};
