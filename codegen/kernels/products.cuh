// A warp's products on wmma: its 32 · C::ROWS rows against a tile of columns, a strip of 16 columns at a time.
//
// Both classes below take a tile through `clear` and one `absorb` for each stage of features, and then `store`
// any strip to shared memory. Nothing here depends on which thread holds which element of a fragment.
#pragma once
#include "memory.cuh"
#include "pack.cuh"

constexpr int STRIP = 16;

// Shared memory: two stages, then each warp's strips. codegen/geometry.py computes the same size.
template <class C>
struct Layout {
  using Accumulator = typename C::Mma::Accumulator;
  static constexpr int WARP_ROWS = 32 * C::ROWS, BLOCK_ROWS = C::THREADS * C::ROWS;
  static constexpr int STEP = C::PLANES * STEP_BYTES, LINE = C::STEPS * STEP, STAGES_PER_TILE = C::STEPS / C::STAGE_STEPS;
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

  template <class Address>
  INLINE void load(Address first_row, int pitch) {
#pragma unroll
    for (int f = 0; f < C::PLANES * FRAGMENTS; f++) {
      const int plane = f / FRAGMENTS, m = f % FRAGMENTS;
      Mma::load(fragments[plane][m], first_row + m * Mma::SIDE * pitch + plane * STEP_BYTES, pitch);
    }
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
  template <int STEPS>
  INLINE void multiply(const RowStep<C>* rows, u32 columns) {
#pragma unroll
    for (int n = 0; n < ACROSS; n++) {
      typename Mma::B high[STEPS], low;
#pragma unroll
      for (int s = 0; s < STEPS; s++) {
        const u32 address = columns + n * Mma::SIDE * L::PITCH + s * L::STEP;
        Mma::load(high[s], address, L::PITCH);
        if constexpr (C::PLANES == 2) {
          Mma::load(low, address + STEP_BYTES, L::PITCH);
          accumulate(n, rows[s].fragments[1], high[s]);
          accumulate(n, rows[s].fragments[0], low);
        }
      }
#pragma unroll
      for (int s = 0; s < STEPS; s++) accumulate(n, rows[s].fragments[0], high[s]);
    }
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
  INLINE void store(typename Mma::Accumulator* strips, int product) const {
#pragma unroll
    for (int f = 0; f < ACROSS * DOWN; f++) {
      const int corner = (f / DOWN * L::STRIP_PITCH + f % DOWN) * Mma::SIDE;
      Mma::store(shared_address(strips + product * L::STRIP_SIZE + corner), fragments[f / DOWN][f % DOWN], L::STRIP_PITCH);
    }
  }
};

// The rows stay in registers, and one stage holds all the features of a tile.
template <class C>
struct ResidentProducts {
  using L = Layout<C>;
  RowStep<C> rows[C::STEPS];

  // Reads a whole warp's rows, past the last one too: the packed rows end in that much slack.
  INLINE void open(const char* first_row) {
#pragma unroll
    for (int s = 0; s < C::STEPS; s++) rows[s].load(first_row + s * L::STEP, L::LINE);
  }
  INLINE void clear() {}
  INLINE void absorb(int, u32) {}

  template <int P = 0>
  INLINE void store(int strip, u32 stage, typename L::Accumulator* strips) const {
    if constexpr (P < C::PRODUCTS) {
      over_steps<C::first_step(P), C::first_step(P + 1)>(stage + strip * STRIP * L::PITCH).store(strips, P);
      store<P + 1>(strip, stage, strips);
    }
  }
  template <int FIRST, int END>
  INLINE Strip<C> over_steps(u32 columns) const {
    constexpr int STEPS = END - FIRST < C::GROUP ? END - FIRST : C::GROUP;
    Strip<C> group;
    group.template multiply<STEPS>(rows + FIRST, columns + FIRST * L::STEP);
    if constexpr (FIRST + STEPS < END) group.add(over_steps<FIRST + STEPS, END>(columns));
    return group;
  }
};

// Any number of features: both sides pass through the stages, and the whole tile's sums stay in registers.
template <class C>
struct StreamedProducts {
  using L = Layout<C>;
  static constexpr int STRIPS = C::COLUMNS / STRIP;
  Strip<C> totals[C::PRODUCTS][STRIPS];

  INLINE void open(const char*) {}
  INLINE void clear() {
#pragma unroll
    for (int k = 0; k < C::PRODUCTS * STRIPS; k++) totals[k / STRIPS][k % STRIPS] = Strip<C>();
  }
  INLINE void absorb(int number, u32 stage) {
    RowStep<C> rows[C::STAGE_STEPS];
    const u32 first_row = stage + L::LEFT + threadIdx.x / 32 * L::WARP_ROWS * L::PITCH;
#pragma unroll
    for (int s = 0; s < C::STAGE_STEPS; s++) rows[s].load(first_row + s * L::STEP, L::PITCH);
    const int step = number * C::STAGE_STEPS;
#pragma unroll
    for (int p = 0; p < C::PRODUCTS; p++) {
      if (C::PRODUCTS > 1 && (step < C::first_step(p) || step >= C::first_step(p + 1))) continue;
#pragma unroll
      for (int strip = 0; strip < STRIPS; strip++) {
        Strip<C> group;
        group.template multiply<C::STAGE_STEPS>(rows, stage + strip * STRIP * L::PITCH);
        totals[p][strip].add(group);
      }
    }
  }
  // Strips are asked for in order. Moving the rest up keeps every index into the registers a constant.
  INLINE void store(int, u32, typename L::Accumulator* strips) {
#pragma unroll
    for (int p = 0; p < C::PRODUCTS; p++) {
      totals[p][0].store(strips, p);
#pragma unroll
      for (int strip = 1; strip < STRIPS; strip++) totals[p][strip - 1] = totals[p][strip];
    }
  }
};
