// The epilogue of a narrow sum: from a tile's products to the rows' states, a pair at a time. The four lanes of a quad
// share their rows.
//
//   take     deals with the pairs whose estimates suffice, and sets a bit of flagged[r] for each other column of row r.
//            It screens them, or else it reviews them.
//   repair   adds a list of those flagged pairs, as written.
//   flush    is called before the states are flushed.
#pragma once
#include "repair.cuh"
#include "review.cuh"

template <class C>
struct NarrowSums : Estimates<C> {
  using Dots = typename Products<C>::Dots;
  using Estimates<C>::thread;
  // Tiles without speculation after a failure, since it often recurs. Over cells, the pairs that fail lie together.
  static constexpr int PAUSE = C::BY_CELLS ? 1 : 8;
  int pause = C::IS_EXP_SUM && !C::BY_CELLS;  // an "exp_sum" needs one tile to find its shifts, unless it resumes

  // Only wide.cuh keeps repaired pairs apart, and has work before the first tile.
  struct Repaired {};
  INLINE void open() const {}

  // Without weights, a softmax's total is at least the exponential of its shift. So its floor rises with that.
  INLINE void raise_floors() {
    if constexpr (C::HAS_FLOORS && C::IS_EXP_SUM && !C::HAS_WEIGHT) {
      const real depth = op::log(C::FLOOR_SHARE / thread.task.visits->columns);
#pragma unroll
      for (int r = 0; r < C::ROWS; r++)
        thread.floors[r] = fmax(thread.floors[r], largest_of_lanes<4>(thread.states[r].shift[0]) + depth);
    }
  }

  INLINE void take(const Tile<C::COLUMNS>& tile, Dots& dots, const real* table, u32, u32 list, History<C>& history,
                   bool is_reviewed, u32 (&flagged)[C::ROWS]) {
    if (!is_reviewed) {
      take_screened(tile, dots, table, flagged);
    } else if constexpr (C::REVIEWS) {
      using Terms = typename C::Terms;
      const auto take = [&](int r, const Terms& terms, bool is_trusted, real&) {
        is_trusted &= thread.states[r].is_plain(terms);
        thread.states[r].template expect<1>({terms}, {is_trusted});
        return thread.states[r].offer(terms, is_trusted);
      };
      Review<C>{{list}}.template each_pair<Terms>(*this, tile, dots, history, flagged, take);
    }
  }

  INLINE void take_screened(const Tile<C::COLUMNS>& tile, Dots& dots, const real* table, u32 (&flagged)[C::ROWS]) {
    if constexpr (C::SPECULATES) {
      const bool is_tried = pause == 0 && (!C::BY_CELLS || tile.count() == C::COLUMNS);  // visits have ragged ends
      if (is_tried && speculate(dots, table)) return;
      pause = is_tried ? PAUSE : max(pause - 1, 0);
    }
    // The tiles at a visit's ends are half empty on average, so there each part is taken only if it has any column.
    constexpr int PART = C::BY_CELLS && C::BATCH <= 8 && Dots::COLUMNS > 8 ? 8 : Dots::COLUMNS;
#pragma unroll
    for (int first = 0; first < Dots::COLUMNS; first += PART)
      if (PART == Dots::COLUMNS ||
          (tile.corner() + 4 * first < tile.end() && tile.corner() + 4 * (first + PART) > tile.first))
        screen_columns(first, first + PART, dots, table, flagged);
  }

  INLINE void screen_columns(int start, int end, Dots& dots, const real* table, u32 (&flagged)[C::ROWS]) {
#pragma unroll
    for (int first = start; first < end; first += C::BATCH) {
      typename C::Terms terms[C::ROWS][C::BATCH];
      bool is_trusted[C::ROWS][C::BATCH];
      if (C::SPECULATES && first == 16) hold_back_loads();
#pragma unroll
      for (int b = 0; b < C::BATCH; b++)
#pragma unroll
        for (int r = 0; r < C::ROWS; r++) {
          is_trusted[r][b] = this->estimate(dots, table, r, first + b, terms[r][b]);
          is_trusted[r][b] &= thread.states[r].is_plain(terms[r][b]);
        }
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) {
        thread.states[r].expect(terms[r], is_trusted[r]);
#pragma unroll
        for (int b = 0; b < C::BATCH; b++)
          set_unless(thread.states[r].offer(terms[r][b], is_trusted[r][b]), flagged[r], 1u << (first + b));
      }
    }
  }

  // Adds every pair, with no mask and no new shift. If that was wrong for any lane, it undoes it and returns false.
  INLINE bool speculate(Dots& dots, const real* table) {
    if constexpr (C::HAS_FLOORS)
      if (this->seems_strict(dots, table)) return speculate_with<typename C::Strict>(dots, table);
    return speculate_with<typename C::Estimate>(dots, table);
  }
  template <class Formula>
  INLINE bool speculate_with(Dots& dots, const real* table) {
    typename C::template State<C> after[C::ROWS];
    bool holds = true, of_row[C::ROWS];
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) after[r] = thread.states[r], of_row[r] = true;
#pragma unroll
    for (int n = 0; n < Dots::COLUMNS * C::ROWS; n++) {
      typename C::Terms terms;
      (C::BY_CELLS ? of_row[n % C::ROWS] : holds) &=
          this->template estimate<Formula>(dots, table, n % C::ROWS, n / C::ROWS, terms);
      after[n % C::ROWS].offer(terms, true);
    }
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) holds &= (of_row[r] & after[r].is_sound()) | thread.is_idle(r);
    if (__all_sync(~0u, holds)) {
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) thread.states[r] = after[r];
      return true;
    }
    // This hides the products from the optimiser, which would else keep each pair's terms in registers for the retry.
#pragma unroll
    for (int n = 0; n < C::PRODUCTS * C::ROWS * Dots::COLUMNS; n++)
      asm volatile("" : "+f"(dots.at(n % C::PRODUCTS, n / C::PRODUCTS % C::ROWS, n / C::PRODUCTS / C::ROWS))::"memory");
    return false;
  }

  INLINE void repair(Repair<C>& list, Repaired&) {
#pragma unroll 1
    for (int n = list.quad_first + lane_number() % 4; n < list.quad_end; n += 4) {
      typename C::Terms terms;
      list.evaluate(n, thread.first_feature(), terms);
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) thread.states[r].take_guarded(terms, list.is_in_row(n, r));
    }
  }

  INLINE void flush(Repaired&) {}
};
