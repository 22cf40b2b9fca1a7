// The filter of Manhattan distances (formulas/analysis/manhattan.py). In the place of a product, it sums the absolute
// differences of bytes, four with each instruction. The rows stream through shared memory, as the columns do.
#pragma once
#include "pipeline.cuh"
#include "products.cuh"

template <int WIDTH>
struct ByteDifferences : KnownLayout {
  using Accumulator = int;
  using Sums = int[WIDTH / 2];
  static constexpr bool SHARES_COLUMNS = true;

  template <bool ADDS, int LAYERS>
  static INLINE void start(Sums*) {}
  template <int LAYERS>
  static INLINE void finish(Sums*) {}

  static INLINE void add(int& sum, int a, int b) {
    asm("vabsdiff4.u32.u32.u32.add %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  }

  template <bool ADDS, int LAYERS, int POINTS>
  static INLINE void multiply(Sums* sums, Staged staged, u32 columns) {
    static_assert(ADDS, "streamed rows add to sums that start at 0");
    u32 rows = staged.address + layout::first_row(threadIdx.x % WARPGROUP_THREADS / 32, lane_number()) * HALF_BYTES;
    columns += layout::column(lane_number(), 0) * HALF_BYTES;
#pragma unroll 1
    for (int half = 0; half < 2; half++) {
      int4 own[2 * LAYERS];
#pragma unroll
      for (int r = 0; r < 2 * LAYERS; r++) own[r] = *at_shared<int4>(rows + layout::row_offset(r) * HALF_BYTES);
#pragma unroll
      for (int k = 0; k < WIDTH / 4; k++) {
        const int4 other = *at_shared<int4>(columns + layout::column(0, k) * HALF_BYTES);
#pragma unroll
        for (int r = 0; r < 2 * LAYERS; r++) {
          int& sum = sums[r / 2][layout::accumulator(r, k)];
          add(sum, own[r].x, other.x), add(sum, own[r].y, other.y);
          add(sum, own[r].z, other.z), add(sum, own[r].w, other.w);
        }
      }
      rows += layout::in_plane(LAYERS * LAYER_ROWS, 0, 1), columns += layout::in_plane(POINTS, 0, 1);
    }
  }
};
