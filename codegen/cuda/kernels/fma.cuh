// The fma engine: folds over the features on the ordinary units, with a tile of their states in registers.
//
// A thread has the same rows and columns as under the tensor-core engines, and the stages are theirs too. The planes
// of a step hold a fold's several operands. Features are taken in their order, so the values are those of direct.cuh.
#pragma once
#include "pipeline.cuh"
#include "products.cuh"

template <class C>
struct FoldedTiles {
  using L = Layout<C>;
  using Dots = typename Products<C>::Dots;
  using Sums = typename Products<C>::Sums;
  using Folds = typename C::Mma;
  static constexpr int PIECE = HALF_BYTES / sizeof(real);

  // The operands of one point for half a step, which is one 16-byte load from each plane.
  struct Half {
    real values[PIECE][C::PLANES];
    template <int POINTS>
    INLINE void load(const char* point, u32 half) {
#pragma unroll
      for (int plane = 0; plane < C::PLANES; plane++) {
        const u32 offset = (half + half / 2 * 2 * (C::PLANES - 1) + 2 * plane) * POINTS * HALF_BYTES;
#pragma unroll
        for (int m = 0; m < PIECE; m++) values[m][plane] = feature_of(*(const Piece*)(point + offset), m);
      }
    }
  };
  Half held[C::IS_RESIDENT ? 2 * C::STEPS : 1][C::ROWS];

  static INLINE void load_rows(Half* rows, const char* warpgroup, u32 half) {
    warpgroup += layout::first_row(threadIdx.x % WARPGROUP_THREADS / 32, lane_number()) * HALF_BYTES;
#pragma unroll
    for (int r = 0; r < C::ROWS; r++)
      rows[r].template load<L::WARPGROUP_ROWS>(warpgroup + C::row_offset(r) * HALF_BYTES, half);
  }

  INLINE FoldedTiles(const char* rows) {
#pragma unroll
    for (int half = 0; C::IS_RESIDENT && half < 2 * C::STEPS; half++) load_rows(held[half], rows, half);
  }

  // Adds the first COUNT features of a half step to the states of fold number P.
  template <int P, int COUNT>
  static INLINE void add(Dots& dots, const Half* rows, u32 stage, u32 half) {
    const char* columns = at_shared<char>(stage + Dots::column(0) * HALF_BYTES);
#pragma unroll
    for (int k = 0; k < Dots::COLUMNS; k++) {
      Half column;
      column.template load<C::COLUMNS>(columns + layout::column(0, k) * HALF_BYTES, half);
#pragma unroll
      for (int n = 0; n < COUNT * C::ROWS; n++) {
        real& state = dots.at(P, n % C::ROWS, k);
        state = Folds::add(Number<P>{}, state, rows[n % C::ROWS].values[n / C::ROWS], column.values[n / C::ROWS]);
      }
    }
  }

  template <int P, class Pipeline>
  static INLINE void add_stages(Dots& dots, Pipeline& pipeline, int warpgroup) {
    constexpr int FEATURES = Folds::features(Number<P>{}), HALVES = 2 * C::STAGE_STEPS;
    constexpr int TERMS = Folds::is_sum(Number<P>{}) ? FEATURES : 0;
    Half rows[C::ROWS];
    Sums run[L::LAYERS] = {};
    LongSums<C> totals;
#pragma unroll 1
    for (int left = FEATURES; left > 0; left -= HALVES * PIECE) {
      const int done = FEATURES - left;
      if (TERMS > C::SUM_BLOCK && done > 0 && done % C::SUM_BLOCK == 0) move_into(run, dots.sums[P]);
      if (TERMS > C::SUM_RUN && done > 0 && done % C::SUM_RUN == 0) totals.end_run(run, done == C::SUM_RUN);
      const u32 stage = pipeline.acquire(), whole = min(left / PIECE, HALVES);
      const char* own = at_shared<char>(stage + L::LEFT + warpgroup * L::WARPGROUP_BYTES);
#pragma unroll 1
      for (u32 half = 0; half < whole; half++) load_rows(rows, own, half), add<P, PIECE>(dots, rows, stage, half);
      if (FEATURES % PIECE && whole < HALVES)
        load_rows(rows, own, whole), add<P, FEATURES % PIECE>(dots, rows, stage, whole);
    }
    if constexpr (TERMS > C::SUM_BLOCK) move_into(dots.sums[P], run);
    if constexpr (TERMS > C::SUM_RUN) totals.finish(dots.sums[P]);
  }

  static INLINE void move_into(Sums* totals, Sums* parts) {
#pragma unroll
    for (int layer = 0; layer < L::LAYERS; layer++)
#pragma unroll
      for (int n = 0; n < C::COLUMNS / 2; n++) totals[layer][n] += parts[layer][n], parts[layer][n] = 0;
  }

  // Computes a tile's folds, and returns the stage that holds its tail (stages.cuh).
  template <class Pipeline>
  INLINE u32 take(Dots& dots, Pipeline& pipeline, int warpgroup) const {
    const u32 stage = C::IS_RESIDENT ? pipeline.acquire() : 0;
    repeat<C::PRODUCTS>([&](auto p) {
      constexpr int P = p.value, FEATURES = Folds::features(Number<P>{});
#pragma unroll
      for (int n = 0; n < Dots::COLUMNS * C::ROWS; n++) dots.at(P, n % C::ROWS, n / C::ROWS) = Folds::start(p);
      if constexpr (C::IS_RESIDENT)
        repeat<(FEATURES + PIECE - 1) / PIECE>([&](auto h) {
          constexpr int HALF = 2 * C::first_step(P) + h.value, LEFT = FEATURES - h.value * PIECE;
          add<P, (LEFT < PIECE ? LEFT : PIECE)>(dots, held[HALF], stage, HALF);
        });
      else
        add_stages<P>(dots, pipeline, warpgroup);
    });
    return C::IS_RESIDENT || !L::HAS_TAIL ? stage : pipeline.acquire();
  }
};
