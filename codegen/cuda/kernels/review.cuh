// Where many pairs fail the screen, all of a tile's pairs are reviewed: those whose error cannot be felt are excused
// from repair (formulas/accuracy/review.py).
#pragma once
#include "products.cuh"

// Per-pair values that a thread has moved from registers to its warp's repair list in shared memory, where a loop can
// index them. It takes C::STASHED_GROUPS groups of a lane's columns: all of a tile's, or half.
template <class C, int VALUES>
struct Stash {
  static constexpr int GROUP = 4, IN_GROUP = VALUES * C::ROWS * GROUP, COUNT = C::STASHED_GROUPS * IN_GROUP;
  static constexpr int PER_PIECE = Line::PER_PIECE;
  static_assert(32 * COUNT * sizeof(real) <= C::Shared::LIST_BYTES, "they fit in the list");
  u32 list;

  // The number of a value in the stash, which follows the order of the registers.
  static INLINE constexpr int number(int value, int r, int k) {
    return k / GROUP * IN_GROUP + (value * (C::ROWS / 2) + r / 2) * 2 * GROUP + layout::accumulator(r, k % GROUP);
  }
  // Value n, counted from the start of a group.
  INLINE real& at(int group, int n, int lane = lane_number()) const {
    const u32 piece = list + ((group * (IN_GROUP / PER_PIECE) + n / PER_PIECE) * 32 + lane) * 16;
    return ((real*)__builtin_assume_aligned(at_shared<real>(piece), 16))[n % PER_PIECE];
  }
  // Calls body(n, value, r, k) for each stashed value, where n is its number.
  template <class Body>
  static INLINE void each(Body body) {
#pragma unroll
    for (int m = 0; m < COUNT; m++) {
      const int value = m % VALUES, r = m / VALUES % C::ROWS, k = m / VALUES / C::ROWS;
      body(number(value, r, k), value, r, k);
    }
  }
};

// A running lower bound on the size of each row's terms, over the tiles that were reviewed.
template <class C>
struct History {
  real contribution[C::ROWS];  // a lane's share of their sum, or in an "exp_sum" the largest
  int columns = 0;             // how many this lane has reviewed
  int failed;                  // about how many of this lane's pairs failed the screen in the last such tile
  int misses = 0;              // reviews in a row that did not pay

  INLINE History() {
#pragma unroll
    for (real& own : contribution) own = C::IS_EXP_SUM ? -LARGEST : 0;
  }
};

// Decides which tiles are reviewed. A review pays if it spares C::BREAK_EVEN repairs.
template <class C>
struct Reviews {
  using Dots = typename Products<C>::Dots;
  static constexpr int CALM = -1, LONGEST_PAUSE = 16, SAMPLE = 4;
  int wait = 0;  // tiles with many flagged pairs to let pass before the next review; CALM after a tile with few

  INLINE bool is_due(const Estimates<C>& estimates, const Tile<C::COLUMNS>& tile, Dots& dots, const real* table,
                     History<C>& history) const {
    if (!C::REVIEWS || C::BREAK_EVEN == 0) return C::REVIEWS;
    if (__all_sync(~0u, wait != 0)) return false;
    // Each visit starts with a tile that is due, and most need no more than this test.
    if constexpr (C::HAS_FLOORS && C::SPECULATES)
      if (tile.number == 0 && estimates.seems_strict(dots, table)) return false;
    const u32 inside = C::BY_CELLS ? columns_inside<C>(tile) : ~0u;
    int failed = 0;
#pragma unroll
    for (int n = 0; n < C::ROWS * Dots::COLUMNS / SAMPLE; n++) {
      typename C::Terms unused;
      const int r = n % C::ROWS, k = n / C::ROWS;
      const bool counts = inside >> k & 1 && !estimates.thread.is_idle(r);
      failed += estimates.estimate(dots, table, r, k, unused) | !counts ? 0 : SAMPLE;
    }
    history.failed = failed;
    return pays(failed);
  }

  // Updates the wait after a tile in which these pairs stayed flagged.
  INLINE void note(bool is_reviewed, History<C>& history, const u32 (&flagged)[C::ROWS]) {
    if (!C::REVIEWS || C::BREAK_EVEN == 0) return;
    int left = 0;
#pragma unroll
    for (u32 columns : flagged) left += __popc(columns);
    if (!is_reviewed) {
      wait = pays(left) ? max(wait - 1, 0) : CALM;
    } else {
      // The first tiles that hold a row's largest terms excuse little, so the pauses start short and then double.
      history.misses = pays(history.failed - left) ? 0 : min(history.misses + 1, 8);
      wait = min((1 << history.misses) / 8, LONGEST_PAUSE);
    }
  }
  INLINE void note_none_flagged(bool is_reviewed) { wait = is_reviewed ? 0 : CALM; }

  // Whether the lanes' counts of pairs add up to C::BREAK_EVEN. The vote tells the compiler that the whole warp agrees.
  static INLINE bool pays(int pairs) { return __any_sync(~0u, sum_of_lanes<32>(pairs) >= C::BREAK_EVEN); }
};

// One tile's review.
template <class C>
struct Review {
  using Dots = typename Products<C>::Dots;
  using Stashed = Stash<C, C::PRODUCTS>;
  static constexpr int GROUP = Stashed::GROUP, GROUPS = Dots::COLUMNS / GROUP, STASHED = C::STASHED_GROUPS;
  const Stashed stash;
  real others[Stashed::COUNT];  // the half of the tile that is not stashed

  // Calls take(r, terms, is_excused, kept) for each pair. Unless that returns true, the pair's bit of `flagged` is set.
  // `collect` later returns what `take` has left in `kept`. `history` lies in a thread's own memory.
  template <class Terms, class Take>
  INLINE void each_pair(const Estimates<C>& estimates, const Tile<C::COLUMNS>& tile, Dots& dots, History<C>& history,
                        u32 (&flagged)[C::ROWS], Take take) {
    using Formula = typename C::Reviewed;
    __syncwarp();
    Stashed::each([&](int n, int product, int r, int k) {
      stash.at(0, n) = dots.at(product, r, k);
      if constexpr (STASHED < GROUPS) others[n] = dots.at(product, r, STASHED * GROUP + k);
    });
    hold_back_loads();
    const auto& thread = estimates.thread;
    const Tables& tables = estimates.arguments.review;
    const int batch = opaque(thread.task.batch);
    const real* lines = reals_of(tables.columns, batch) + (i64)tile.corner() * Formula::COLUMN_WIDTH;
    const Pieces parameters{reals_of(tables.parameters, batch)};
    real contribution[C::ROWS];
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) contribution[r] = history.contribution[opaque(r)];
    history.columns += Dots::COLUMNS;
    const real allowance = C::NEGLIGIBLE / real(C::IS_EXP_SUM ? 4 * history.columns : history.columns);
#pragma unroll 1
    for (int group = 0; group < GROUPS; group++, lines += 4 * GROUP * Formula::COLUMN_WIDTH) {
      if (STASHED < GROUPS && group == STASHED) swap_halves();
      Dots own;
#pragma unroll
      for (int n = 0; n < Stashed::IN_GROUP; n++) {
        const int product = n / GROUP / C::ROWS, r = n / GROUP % C::ROWS;
        own.at(product, r, n % GROUP) = stash.at(group % STASHED, Stashed::number(product, r, n % GROUP));
      }
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) {
        // The shuffle keeps the row's loads within the loop, where they take fewer registers.
        const i64 number = thread.task.line(__shfl_sync(~0u, thread.row(r), lane_number()));
        const PiecesOf<!C::BY_CELLS> row{reals_of(tables.rows, batch) + number * Formula::ROW_WIDTH};
        u32 bits = 0;
#pragma unroll
        for (int k = 0; k < GROUP; k++) {
          typename C::Verdict verdict;
          const bool is_known =
              estimates.template evaluate<Formula>(own, row, lines, parameters, r, k, contribution[r], verdict);
          const bool is_small = is_negligible(verdict, C::IS_EXP_SUM ? allowance : allowance * contribution[r]);
          if (is_known) add_contribution(contribution[r], verdict);
          Terms terms;
          estimates.template evaluate<typename C::Unscreened>(own, row, lines, parameters, r, k, 0, terms);
          set_unless(take(r, terms, is_known & is_small, stash.at(group % STASHED, Stashed::number(0, r, k))), bits,
                     1 << k);
        }
        flagged[r] |= bits << GROUP * group;
      }
    }
#pragma unroll
    for (int r = 0; r < C::ROWS; r++)
      history.contribution[r] =
          C::IS_EXP_SUM ? largest_of_lanes<4>(contribution[r]) : sum_of_lanes<4>(contribution[r] / 4);
  }

  INLINE void swap_halves() {
#pragma unroll
    for (int n = 0; n < Stashed::COUNT; n++) {
      const real done = stash.at(0, n);
      stash.at(0, n) = others[n], others[n] = done;
    }
  }

  INLINE void collect(real (&kept)[C::ROWS][Dots::COLUMNS]) const {
    Stashed::each([&](int n, int product, int r, int k) {
      if (product > 0) return;
      if constexpr (STASHED < GROUPS) kept[r][k] = others[n];
      kept[r][(GROUPS - STASHED) * GROUP + k] = stash.at(0, n);
    });
  }

  template <class Verdict>
  static INLINE bool is_negligible(const Verdict& verdict, real allowance) {
    bool is_within = true;
#pragma unroll
    for (real excess : verdict.values) is_within &= excess <= allowance;
    return is_within;
  }

  // Adds a pair's contribution to its row's. A NaN adds nothing.
  template <class Verdict>
  static INLINE void add_contribution(real& total, const Verdict& verdict) {
    real least = verdict.weights[0];
#pragma unroll
    for (int c = 1; c < sizeof(verdict.weights) / sizeof(real); c++) least = op::least(least, verdict.weights[c]);
    total = fmax(total, C::IS_EXP_SUM ? least : total + least);
  }
};
