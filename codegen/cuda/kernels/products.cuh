// A warpgroup's products with a tile of columns, in the registers of its threads.
//
// An engine gives the instruction: Mma::multiply<ADDS, LAYERS, POINTS>(sums, rows, columns) takes one plane of one
// step, for some layers of rows against the tile of POINTS points at the shared address `columns`. After Mma::finish
// the sums may be added entry by entry, and after Mma::arrange they lie as layouts.py says. Mma::hold loads rows that
// stay in registers. An engine also gives the pipeline, whose `acquire` waits for the next stage, and whose `release`
// frees it (`release_tail`, once the threads have read a tile's tail).
#pragma once
#include "stages.cuh"

// The base of an instruction whose rows are a `Fragment`, and whose sums need no arranging.
struct KnownLayout {
  using Held = Fragment;

  // A warp's rows in one layer, from a plane of POINTS points.
  template <int POINTS>
  static INLINE Held hold(const char* plane, int layer) {
    plane += threadIdx.x % WARPGROUP_THREADS / 32 * 16 * HALF_BYTES + lane_number() * 4;
    Held held;
#pragma unroll
    for (int w = 0; w < 4; w++)
      held.words[w] = *(const u32*)(plane + layout::in_plane(POINTS, layout::row_offset(2 * layer + w % 2), w / 2));
    return held;
  }
  template <int LAYERS, class Sums>
  static INLINE void arrange(Sums*) {}
};

// The base of an instruction that each warp issues by itself, for a tile of WIDTH columns. It is synchronous, so no
// operand needs pinning and nothing is waited for.
template <class Sum, int WIDTH>
struct ByWarps {
  using Accumulator = Sum;
  using Sums = Sum[WIDTH / 2];
  static constexpr int COLUMNS = WIDTH;
  static constexpr bool SHARES_COLUMNS = true;  // layers that are multiplied together load them once

  template <class Operands>
  static INLINE void pin(Operands&) {}
  template <bool ADDS, int LAYERS>
  static INLINE void start(Sums* sums) {
#pragma unroll
    for (int e = 0; !ADDS && e < LAYERS * WIDTH / 2; e++) sums[e / (WIDTH / 2)][e % (WIDTH / 2)] = 0;
  }
  template <int LAYERS>
  static INLINE void finish(Sums*) {}
};

// Multiplies STEPS steps of a product; rows(step, plane) gives the left operands. Tensor cores truncate each addition
// to the accumulator's last bit, so the small terms of a split go in first.
template <class Mma, int PLANES, int STEPS, bool ADDS, int LAYERS, int POINTS, class Sums, class Rows>
INLINE void multiply_steps(Sums* sums, Rows rows, u32 columns) {
  const auto multiply = [&](auto is_first, int step, int row_plane, int column_plane) {
    const u32 address = columns + plane_offset<POINTS, PLANES>(step, column_plane);
    Mma::template multiply<ADDS || !is_first.value, LAYERS, POINTS>(sums, rows(step, row_plane), address);
  };
  if constexpr (PLANES == 2)
    repeat<STEPS>([&](auto s) {
      multiply(Number<s.value == 0>{}, s.value, 1, 0);
      multiply(Number<false>{}, s.value, 0, 1);
    });
  repeat<STEPS>([&](auto s) { multiply(Number < s.value == 0 && PLANES == 1 > {}, s.value, 0, 0); });
}

// The float64 totals of a tile's long sums, into which each run of features is flushed. They stay in memory, and take
// no registers.
template <class C>
struct LongSums {
  static constexpr int LAYERS = C::ROWS / 2, COUNT = C::COLUMNS / 2;
  volatile double totals[LAYERS][COUNT];

  template <class Sums>
  INLINE void end_run(Sums* sums, bool is_first) {
#pragma unroll
    for (int n = 0; n < LAYERS * COUNT; n++) {
      auto& sum = sums[n / COUNT][n % COUNT];
      totals[n / COUNT][n % COUNT] = (is_first ? 0 : totals[n / COUNT][n % COUNT]) + sum, sum = 0;
    }
  }
  template <class Sums>
  INLINE void finish(Sums* sums) const {
#pragma unroll
    for (int n = 0; n < LAYERS * COUNT; n++) sums[n / COUNT][n % COUNT] += totals[n / COUNT][n % COUNT];
  }
};

// A thread's accumulators for one tile of WIDTH columns, of which it has COLUMNS.
template <class Accumulator, int PRODUCTS, int ROWS, int WIDTH>
struct TileOfDots {
  static constexpr int COLUMNS = WIDTH / 4;
  Accumulator sums[PRODUCTS][ROWS / 2][WIDTH / 2];
  static INLINE int column(u32 k) { return layout::column(lane_number(), k); }
  INLINE auto& at(int product, int r, int k) { return sums[product][r / 2][layout::accumulator(r, k)]; }
};

template <class C, class Mma = typename C::Mma>
struct Products {
  using L = Layout<C>;
  using Sums = typename Mma::Accumulator[C::COLUMNS / 2];
  typename Mma::Held held[C::IS_RESIDENT ? C::STEPS : 1][C::PLANES][L::LAYERS];

  using Dots = TileOfDots<typename Mma::Accumulator, C::PRODUCTS, C::ROWS, C::COLUMNS>;

  INLINE Products(const char* rows) {
    if constexpr (C::IS_RESIDENT) {
#pragma unroll
      for (int n = 0; n < C::STEPS * C::PLANES * L::LAYERS; n++) {
        const int layer = n % L::LAYERS, plane = n / L::LAYERS;
        held[plane / C::PLANES][plane % C::PLANES][layer] =
            Mma::template hold<L::WARPGROUP_ROWS>(rows + plane_offset<L::WARPGROUP_ROWS, 1>(plane), layer);
      }
    }
  }

  // Computes a tile's products, and returns the stage that holds its tail (stages.cuh).
  template <class Pipeline>
  INLINE u32 take(Dots& dots, Pipeline& pipeline, int warpgroup) const {
    if constexpr (C::IS_RESIDENT) {
      const u32 stage = pipeline.acquire();
      repeat<C::PRODUCTS>([&](auto p) {
        constexpr int FIRST = C::first_step(p.value), STEPS = C::first_step(p.value + 1) - FIRST;
        const auto rows = [&](int step, int plane, int layer) { return &held[FIRST + step][plane][layer]; };
        absorb<STEPS, false>(dots.sums[p.value], rows, stage + FIRST * L::COLUMN_STEP);
        Mma::template arrange<L::LAYERS>(dots.sums[p.value]);
      });
      return stage;
    } else {
      repeat<C::PRODUCTS>([&](auto p) {
        constexpr int STEPS = C::first_step(p.value + 1) - C::first_step(p.value);
#pragma unroll
        for (int e = 0; e < L::LAYERS * C::COLUMNS / 2; e++)
          dots.sums[p.value][e / (C::COLUMNS / 2)][e % (C::COLUMNS / 2)] = 0;
        constexpr bool IS_LONG = C::GROUP > 0 && STEPS > C::RUN_STEPS;
        LongSums<C> totals;
#pragma unroll 1
        for (int end = C::STAGE_STEPS; end <= STEPS; end += C::STAGE_STEPS) {
          absorb_stage<C::STAGE_STEPS>(dots.sums[p.value], pipeline, warpgroup);
          if (IS_LONG && end % C::RUN_STEPS == 0) totals.end_run(dots.sums[p.value], end == C::RUN_STEPS);
        }
        if constexpr (STEPS % C::STAGE_STEPS > 0)
          absorb_stage<STEPS % C::STAGE_STEPS>(dots.sums[p.value], pipeline, warpgroup);
        if constexpr (IS_LONG) totals.finish(dots.sums[p.value]);
        Mma::template arrange<L::LAYERS>(dots.sums[p.value]);
      });
      return pipeline.acquire();
    }
  }

  template <int STEPS, class Pipeline>
  static INLINE void absorb_stage(Sums* sums, Pipeline& pipeline, int warpgroup) {
    const u32 stage = pipeline.acquire(), left = stage + L::LEFT + warpgroup * L::WARPGROUP_BYTES;
    const auto rows = [&](int step, int plane, int layer) {
      return Staged{left + plane_offset<L::WARPGROUP_ROWS, C::PLANES>(step, plane) +
                    point_offset<L::WARPGROUP_ROWS>(layer * LAYER_ROWS)};
    };
    absorb<STEPS, true>(sums, rows, stage);
    pipeline.release();
  }

  // Multiplies STEPS steps into the sums, which start from 0 unless ADDS.
  // Unless C::GROUP is 0, the sums leave the accumulator after that many steps, and are joined with rounding.
  template <int STEPS, bool ADDS, class Rows>
  static INLINE void absorb(Sums* sums, Rows rows, u32 columns) {
    constexpr int DIRECTLY = C::GROUP == 0 ? STEPS : ADDS ? 0 : C::GROUP < STEPS ? C::GROUP : STEPS;
    if constexpr (DIRECTLY > 0) multiply<DIRECTLY, ADDS, L::LAYERS>(sums, rows, columns, 0, 0);
    if constexpr (DIRECTLY < STEPS)
      repeat<(STEPS - DIRECTLY - 1) / C::GROUP + 1>([&](auto g) {
        constexpr int FIRST = DIRECTLY + g.value * C::GROUP, LAYERS = Mma::SHARES_COLUMNS ? L::LAYERS : 1;
#pragma unroll
        for (int layer = 0; layer < L::LAYERS; layer += LAYERS) {
          Sums group[LAYERS];
          multiply<(STEPS - FIRST < C::GROUP ? STEPS - FIRST : C::GROUP), false, LAYERS>(group, rows, columns, FIRST,
                                                                                         layer);
#pragma unroll
          for (int m = 0; m < LAYERS; m++)
#pragma unroll
            for (int e = 0; e < C::COLUMNS / 2; e++) sums[layer + m][e] += group[m][e];
        }
      });
  }

  template <int STEPS, bool ADDS, int LAYERS, class Rows>
  static INLINE void multiply(Sums* sums, Rows rows, u32 columns, int first_step, int first_layer) {
    Mma::template start<ADDS, LAYERS>(sums);
    multiply_steps<Mma, C::PLANES, STEPS, ADDS, LAYERS, C::COLUMNS>(
        sums, [&](int step, int plane) { return rows(first_step + step, plane, first_layer); },
        columns + first_step * L::COLUMN_STEP);
    Mma::template finish<LAYERS>(sums);
  }
};

struct Engine {
  static INLINE constexpr int row_offset(int r) { return layout::row_offset(r); }
};

// Sets a bit of the mask unless the condition holds, in one predicated instruction. The compiler would select and add.
INLINE void set_unless(bool condition, u32& mask, u32 bit) {
  asm("{.reg .pred p; setp.eq.u32 p, %1, 0; @p or.b32 %0, %0, %2;}" : "+r"(mask) : "r"((u32)condition), "r"(bit));
}

// A bit for each of this thread's columns that the tile holds.
template <class C>
INLINE u32 columns_inside(const Tile<C::COLUMNS>& tile) {
  using Dots = typename Products<C>::Dots;
  const auto before = [](int column) {
    const int count = column / 8 * 2 + min(max(column % 8 - Dots::column(0), 0), 2);
    return (u32)((1ull << count) - 1);
  };
  return before(tile.end() - tile.corner()) & ~before(tile.first - tile.corner());
}

// The base of every epilogue: it evaluates generated formulas on a thread's products.
template <class C>
struct Estimates {
  using Estimate = typename C::Estimate;
  using Dots = typename Products<C>::Dots;
  ThreadState<C, Estimate>& thread;
  const Arguments& arguments;

  // The terms of this thread's row r and column k, and whether they are trusted. `table` has the tile's columns.
  template <class Formula = Estimate, class Terms>
  INLINE bool estimate(Dots& dots, const real* table, int r, int k, Terms& terms) const {
    return evaluate<Formula>(dots, thread.rows[r], table, thread.parameters, r, k, thread.floors[r], terms);
  }

  // Whether the tile can likely do without the rows' floors, which cost each pair some instructions. Its last columns
  // tell, since they lie furthest from their centre.
  INLINE bool seems_strict(Dots& dots, const real* table) const {
    bool passes = true;
#pragma unroll
    for (int n = 0; n < 2 * C::ROWS; n++) {
      typename C::Terms unused;
      const int r = n / 2, k = Dots::COLUMNS - 1 - n % 2;
      passes &= estimate<typename C::Strict>(dots, table, r, k, unused) | thread.is_idle(r);
    }
    return __all_sync(~0u, passes);
  }

  // Evaluates a generated formula for one pair. It is given the pair's products, and then `last`.
  template <class Formula, class Row, class Parameters, class Terms>
  INLINE bool evaluate(Dots& dots, const Row& row, const real* table, const Parameters& parameters, int r, int k,
                       real last, Terms& terms) const {
    const Tiled<Formula::COLUMN_WIDTH> column(table, lane_number() % 4, k);
    real given[C::PRODUCTS + 1];
    given[C::PRODUCTS] = last;
#pragma unroll
    for (int p = 0; p < C::PRODUCTS; p++) given[p] = dots.at(p, r, k);
    return Formula::evaluate(row, column, parameters, given, thread.first_feature(), terms);
  }
};
