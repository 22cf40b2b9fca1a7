// Where many pairs fail the screen, all of a tile's pairs are reviewed: those whose error cannot be felt are excused
// from repair (formulas/review.py).
#pragma once
#include "products.cuh"

// Some values of each of a thread's pairs, in its own memory. They free their registers, and a loop can index them.
template <class C, int VALUES>
struct alignas(16) Parked {
  static constexpr int GROUP = 4, GROUPS = C::COLUMNS / 4 / GROUP;  // of columns, as they lie in a table
  real values[GROUPS][VALUES][C::ROWS / 2][2 * GROUP];  // in the order of their registers

  INLINE real& at(int group, int value, int r, int k) {
    return values[group + k / GROUP][value][r / 2][layout::accumulator(r, k % GROUP)];
  }

  // `own(value, r, k)` gives the registers.
  template <class Own>
  INLINE void store(Own own) {
#pragma unroll
    for (int n = 0; n < VALUES * C::ROWS * GROUPS * GROUP; n++) {
      const int k = n % (GROUPS * GROUP), r = n / (GROUPS * GROUP) % C::ROWS, value = n / (GROUPS * GROUP * C::ROWS);
      at(0, value, r, k) = own(value, r, k);
    }
  }
  INLINE void load(real (&first_values)[C::ROWS][GROUPS * GROUP]) {
    const int group = anew(0);  // or they would stay in their registers all along
#pragma unroll
    for (int n = 0; n < C::ROWS * GROUPS * GROUP; n++)
      first_values[n % C::ROWS][n / C::ROWS] = at(group, 0, n % C::ROWS, n / C::ROWS);
  }
};

// It lives in a thread's own memory too, so that the tiles that need no review keep all the registers.
template <class C>
struct Review {
  using Dots = typename Products<C>::Dots;
  static constexpr int GROUP = Parked<C, 1>::GROUP;
  Parked<C, C::PRODUCTS> parked;
  // Of the pairs reviewed so far, in each row: a lane's share of their summed worth, or in an "exp_sum" the largest.
  real worth[C::ROWS];
  int columns = 0;  // that this lane has reviewed

  INLINE Review() {
#pragma unroll
    for (real& own : worth) own = C::IS_EXP_SUM ? -LARGEST : 0;
  }

  // Calls take(r, group, k, terms, is_excused) for each pair, which tells whether it has dealt with the pair, and sets
  // the bits of `open` for the others. Returns whether the next tile is due for a review too.
  template <class Terms, class Take>
  INLINE bool each_pair(const Estimates<C>& estimates, const Tile<C::COLUMNS>& tile, Dots& dots, const real* table,
                        u32 (&open)[C::ROWS], Take take) {
    using Formula = typename C::Reviewed;
    parked.store([&](int product, int r, int k) { return dots.at(product, r, k); });
    const auto& share = estimates.share;
    const Tables& tables = estimates.arguments.review;
    const int batch = anew(share.task.batch);
    const real* lines = tables.columns.reals(batch) + (i64)tile.corner() * Formula::COLUMN_WIDTH;
    const Pieces parameters{tables.parameters.reals(batch)};
    Pieces rows[C::ROWS];
    real so_far[C::ROWS];
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) {
      rows[r] = {tables.rows.reals(batch) + (i64)min(anew(share.row(r)), share.task.end_row - 1) * Formula::ROW_WIDTH};
      so_far[r] = worth[r];
    }
    columns += Dots::COLUMNS;
    const real allowance = C::NEGLIGIBLE / real(C::IS_EXP_SUM ? 4 * columns : columns);
    int failed = 0;
#pragma unroll 1
    for (int group = 0; group < Dots::COLUMNS / GROUP; group++) {
      Dots own;
#pragma unroll
      for (int n = 0; n < C::PRODUCTS * C::ROWS * GROUP; n++) {
        const int product = n / GROUP / C::ROWS, r = n / GROUP % C::ROWS;
        own.at(product, r, n % GROUP) = parked.at(group, product, r, n % GROUP);
      }
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) {
        u32 bits = 0;
        Terms terms;  // one column of a group shows whether the screen still fails
        if (C::CROWD > 0 && !estimates.estimate(own, table, r, 0, terms)) failed += GROUP;
#pragma unroll
        for (int k = 0; k < GROUP; k++) {
          typename C::Verdict verdict;
          const bool is_known =
              estimates.template evaluate<Formula>(own, rows[r], lines, parameters, r, k, so_far[r], verdict);
          const bool is_small = is_negligible(verdict, C::IS_EXP_SUM ? allowance : allowance * so_far[r]);
          if (is_known) add_worth(so_far[r], verdict);
          estimates.template evaluate<typename C::Unscreened>(own, rows[r], lines, parameters, r, k, 0, terms);
          set_unless(take(r, group, k, terms, is_known & is_small), bits, 1 << k);
        }
        open[r] |= bits << GROUP * group;
      }
      lines += 4 * GROUP * Formula::COLUMN_WIDTH, table += 4 * GROUP * C::Estimate::COLUMN_WIDTH;
    }
#pragma unroll
    for (int r = 0; r < C::ROWS; r++)
      worth[r] = C::IS_EXP_SUM ? largest_of_lanes<4>(so_far[r]) : sum_of_lanes<4>(so_far[r] / 4);
    return is_crowd(failed);
  }

  template <class Verdict>
  static INLINE bool is_negligible(const Verdict& verdict, real allowance) {
    bool is_within = true;
#pragma unroll
    for (real excess : verdict.values) is_within &= excess <= allowance;
    return is_within;
  }

  // A NaN adds nothing.
  template <class Verdict>
  static INLINE void add_worth(real& total, const Verdict& verdict) {
    real least = verdict.weights[0];
#pragma unroll
    for (int c = 1; c < sizeof(verdict.weights) / sizeof(real); c++) least = op::least(least, verdict.weights[c]);
    total = fmax(total, C::IS_EXP_SUM ? least : total + least);
  }

  // Whether the pairs that failed the screen, so many in this lane, take longer to repair than a tile does to review.
  // The vote tells the compiler that the whole warp agrees.
  static INLINE bool is_crowd(int failed) {
    return C::CROWD == 0 || __any_sync(~0u, sum_of_lanes<32>(failed) >= C::CROWD);
  }
  static INLINE bool is_crowd(const u32 (&open)[C::ROWS]) {
    int failed = 0;
#pragma unroll
    for (u32 columns : open) failed += __popc(columns);
    return is_crowd(failed);
  }
};
