// A warp's products on wmma: its 32 · C::ROWS rows against a tile of columns, a strip of 16 columns at a time.
//
// Both classes below take a tile through `clear` and one `absorb` for each stage of features, and then `store`
// its strips to shared memory, in order. Nothing here depends on which thread holds which element of a fragment.
#pragma once
#include "formats.cuh"
#include "memory.cuh"

constexpr int STRIP = 16;

// Shared memory: two stages, then each warp's strips. codegen/geometry.py computes the same size.
template <class C>
struct Layout {
  using Accumulator = typename C::Mma::Accumulator;
  static constexpr int WARP_ROWS = 32 * C::ROWS, BLOCK_ROWS = C::THREADS * C::ROWS;
  static constexpr int STEP = C::PLANES * STEP_BYTES, LINE = C::STEPS * STEP,
                       STAGES_PER_TILE = C::STEPS / C::STAGE_STEPS;
  static constexpr int PITCH = C::STAGE_STEPS * STEP + C::PADDING;  // the padding spreads 8 lines over all banks
  static constexpr int TABLE_LINE = C::Estimate::COLUMN_WIDTH * sizeof(real);

  // A stage: some steps of the columns, the same of the rows unless registers hold them, and the columns' table.
  static constexpr int LEFT = C::COLUMNS * PITCH, TABLE = LEFT + (C::IS_RESIDENT ? 0 : BLOCK_ROWS * PITCH);
  static constexpr int STAGE = TABLE + (C::STAGES_COLUMNS ? C::COLUMNS * TABLE_LINE : 0);

  // A strip lies column by column, so that a warp reads 32 rows of a column without a bank conflict.
  static constexpr int STRIP_PITCH = WARP_ROWS + 4, STRIP_SIZE = STRIP * STRIP_PITCH;
  static constexpr int WARP_STRIPS = C::PRODUCTS * STRIP_SIZE * sizeof(Accumulator);

  static_assert(C::STEPS % C::STAGE_STEPS == 0 && C::COLUMNS % STRIP == 0, "stages and strips are whole");
  static_assert(2 * STAGE + C::THREADS / 32 * WARP_STRIPS == C::SHARED_BYTES, "the launch provides this layout");
};

// One step of a warp's rows.
template <class C>
struct RowStep {
  using Mma = typename C::Mma;
  static constexpr int FRAGMENTS = 32 * C::ROWS / Mma::SIDE;
  typename Mma::A fragments[C::PLANES][FRAGMENTS];

  template <int OFFSET, int PITCH, class Address>
  INLINE void load(Address first_row) {
    repeat<C::PLANES * FRAGMENTS>([&](auto f) {
      constexpr int PLANE = f.value / FRAGMENTS, M = f.value % FRAGMENTS;
      Mma::template load<OFFSET + M * Mma::SIDE * PITCH + PLANE * STEP_BYTES, PITCH>(fragments[PLANE][M], first_row);
    });
  }
};

// One product of a warp's rows with a strip of columns.
template <class C>
struct Strip {
  using Mma = typename C::Mma;
  using L = Layout<C>;
  static constexpr int DOWN = RowStep<C>::FRAGMENTS, ACROSS = STRIP / Mma::SIDE;
  typename Mma::D fragments[ACROSS][DOWN] = {};

  // Tensor cores truncate each addition to the accumulator's last bit. So the small terms of a split go in
  // first, and a long product is cut into groups of steps, which `add` joins with rounding.
  template <int STEPS, int OFFSET>
  INLINE void multiply(const RowStep<C>* rows, u32 columns) {
    repeat<ACROSS>([&](auto n) {
      constexpr int FIRST = OFFSET + n.value * Mma::SIDE * L::PITCH;
      typename Mma::B high[STEPS], low;
      repeat<STEPS>([&](auto s) {
        Mma::template load<FIRST + s.value * L::STEP, L::PITCH>(high[s.value], columns);
        if constexpr (C::PLANES == 2) {
          Mma::template load<FIRST + s.value * L::STEP + STEP_BYTES, L::PITCH>(low, columns);
          accumulate(n.value, rows[s.value].fragments[1], high[s.value]);
          accumulate(n.value, rows[s.value].fragments[0], low);
        }
      });
#pragma unroll
      for (int s = 0; s < STEPS; s++) accumulate(n.value, rows[s].fragments[0], high[s]);
    });
  }
  INLINE void accumulate(int n, const typename Mma::A (&rows)[DOWN], const typename Mma::B& columns) {
#pragma unroll
    for (int m = 0; m < DOWN; m++) Mma::multiply(fragments[n][m], rows[m], columns);
  }
  INLINE void add(const Strip& other) {
#pragma unroll
    for (int f = 0; f < ACROSS * DOWN; f++)
#pragma unroll
      for (int e = 0; e < Mma::SIDE * Mma::SIDE / 32; e++)
        fragments[f / DOWN][f % DOWN].r[e] += other.fragments[f / DOWN][f % DOWN].r[e];
  }
  template <int PRODUCT>
  INLINE void store(u32 strips) const {
    constexpr int BYTES = sizeof(typename Mma::Accumulator);
    repeat<ACROSS * DOWN>([&](auto f) {
      constexpr int N = f.value / DOWN, M = f.value % DOWN;
      constexpr int CORNER = PRODUCT * L::STRIP_SIZE + (N * L::STRIP_PITCH + M) * Mma::SIDE;
      Mma::template store<CORNER * BYTES, L::STRIP_PITCH * BYTES>(strips, fragments[N][M]);
    });
  }
};

// The rows stay in registers, and one stage holds all the features of a tile.
template <class C>
struct ResidentProducts {
  using L = Layout<C>;
  RowStep<C> rows[C::STEPS];

  // Reads a whole warp's rows, past the last one too: the packed rows end in that much slack.
  INLINE void open(const char* first_row) {
    repeat<C::STEPS>([&](auto s) { rows[s.value].template load<s.value * L::STEP, L::LINE>(first_row); });
  }
  INLINE void clear() {}
  INLINE void absorb(int, u32, int) {}

  INLINE void store(u32 columns, u32 strips) const {
    repeat<C::PRODUCTS>([&](auto p) {
      constexpr int FIRST = C::first_step(p.value), END = C::first_step(p.value + 1);
      Strip<C> total = group<FIRST, END>(columns);
      repeat<(END - FIRST - 1) / C::GROUP>(
          [&](auto g) { total.add(group<FIRST + (g.value + 1) * C::GROUP, END>(columns)); });
      total.template store<p.value>(strips);
    });
  }
  template <int FIRST, int END>
  INLINE Strip<C> group(u32 columns) const {
    Strip<C> sums;
    sums.template multiply<(END - FIRST < C::GROUP ? END - FIRST : C::GROUP), FIRST * L::STEP>(rows + FIRST, columns);
    return sums;
  }
};

// Any number of features: both sides pass through the stages, and the whole tile's sums stay in registers.
template <class C>
struct StreamedProducts {
  using L = Layout<C>;
  static constexpr int STRIPS = C::COLUMNS / STRIP;
  Strip<C> totals[STRIPS][C::PRODUCTS];

  INLINE void open(const char*) {}
  INLINE void clear() {
#pragma unroll
    for (int k = 0; k < STRIPS * C::PRODUCTS; k++) totals[k / C::PRODUCTS][k % C::PRODUCTS] = Strip<C>();
  }
  INLINE void absorb(int number, u32 stage, int warp) {
    RowStep<C> rows[C::STAGE_STEPS];
    const u32 first_row = stage + L::LEFT + warp * L::WARP_ROWS * L::PITCH;
    repeat<C::STAGE_STEPS>([&](auto s) { rows[s.value].template load<s.value * L::STEP, L::PITCH>(first_row); });
    const int step = number * C::STAGE_STEPS;
#pragma unroll
    for (int p = 0; p < C::PRODUCTS; p++) {
      if (C::PRODUCTS > 1 && (step < C::first_step(p) || step >= C::first_step(p + 1))) continue;
      repeat<STRIPS>([&](auto strip) {
        Strip<C> group;
        group.template multiply<C::STAGE_STEPS, strip.value * STRIP * L::PITCH>(rows, stage);
        totals[strip.value][p].add(group);
      });
    }
  }

  // Moving the remaining strips up keeps every index into the registers a constant.
  INLINE void store(u32, u32 strips) {
    repeat<C::PRODUCTS>([&](auto p) {
      totals[0][p.value].template store<p.value>(strips);
#pragma unroll
      for (int strip = 1; strip < STRIPS; strip++) totals[strip - 1][p.value] = totals[strip][p.value];
    });
  }
};
