// The filter of Manhattan distances (formulas/analysis/manhattan.py). In the place of a product, it sums the absolute
// differences of bytes, four with each instruction.
#pragma once
#include "pipeline.cuh"
#include "products.cuh"

INLINE void add_differences(int& sum, int4 a, int4 b) {
  const auto add = [&](int a, int b) { asm("vabsdiff4.u32.u32.u32.add %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b)); };
  add(a.x, b.x), add(a.y, b.y), add(a.z, b.z), add(a.w, b.w);
}

// Short rows stay in registers, and a pair's sum is taken only when its bound asks for it. The instruction leaves every
// other issue slot free, and the compiler then fills those with the bounds' arithmetic.
struct HeldBytes;

template <class C>
struct Products<C, HeldBytes> {
  using Row = int4[2 * C::STEPS];
  Row rows[C::ROWS];

  struct Dots {
    static constexpr int COLUMNS = C::COLUMNS / 4;
    const Row* rows;
    u32 columns;
    static INLINE int column(u32 k) { return layout::column(lane_number(), k); }
    INLINE int at(int, int r, int k) const {
      int sum = 0;
#pragma unroll
      for (int half = 0; half < 2 * C::STEPS; half++)
        add_differences(sum, rows[r][half],
                        *at_shared<int4>(columns + layout::in_plane(C::COLUMNS, layout::column(0, k), half)));
      return sum;
    }
  };

  INLINE Products(const char* packed) {
    const int first = layout::first_row(threadIdx.x % WARPGROUP_THREADS / 32, lane_number());
#pragma unroll
    for (int n = 0; n < C::ROWS * 2 * C::STEPS; n++) {
      const int r = n % C::ROWS, half = n / C::ROWS;
      rows[r][half] =
          *(const int4*)(packed + layout::in_plane(Layout<C>::WARPGROUP_ROWS, first + layout::row_offset(r), half));
    }
  }

  template <class Pipeline>
  INLINE u32 take(Dots& dots, Pipeline& pipeline, int) const {
    const u32 stage = pipeline.acquire();
    dots = {rows, stage + Dots::column(0) * HALF_BYTES};
    return stage;
  }
};

// Long rows stream through shared memory, as the columns do.
template <int WIDTH>
struct StreamedBytes : KnownLayout, ByWarps<int, WIDTH> {
  using Sums = typename StreamedBytes::ByWarps::Sums;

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
        for (int r = 0; r < 2 * LAYERS; r++) add_differences(sums[r / 2][layout::accumulator(r, k)], own[r], other);
      }
      rows += layout::in_plane(LAYERS * LAYER_ROWS, 0, 1), columns += layout::in_plane(POINTS, 0, 1);
    }
  }
};
