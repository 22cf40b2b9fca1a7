// The pairs of a tile that their estimates left open: the formula as written, on the original values.
//
// Such pairs crowd into few rows, so a warp lists them, and shares the sums over their features evenly: a few lanes
// read each pair in whole lines of the cache. What is left of the formula falls to the threads that own the rows.
#pragma once
#include "products.cuh"

template <class C>
struct Repair {
  using Folds = typename C::Folds;
  using Exact = typename C::Exact;
  static constexpr int CAPACITY = 32 * C::LISTED;
  static_assert(CAPACITY * (Folds::COUNT * sizeof(real) + 2) <= C::LIST_BYTES, "a warp's list fits");

  const Arguments& arguments;
  const Assignment& task;
  real* folds;
  unsigned short* entries;  // a row among the warp's, and a column of the tile
  int warp_row, corner;
  int first, end;  // this thread's entries

  INLINE Repair(const Arguments& arguments, const Assignment& task, u32 list, int thread_row, int corner)
      : arguments(arguments), task(task), warp_row(thread_row - lane_number() / 4), corner(corner) {
    folds = at_shared<real>(list);
    entries = (unsigned short*)(folds + CAPACITY * Folds::COUNT);
  }

  static INLINE bool is_needed(const u32 (&open)[C::ROWS]) {
    u32 any = 0;
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) any |= open[r];
    return __any_sync(~0u, any);
  }

  // Takes up to C::LISTED bits out of each thread's masks, and computes the folds of those pairs.
  INLINE void list(u32 (&open)[C::ROWS]) {
    int count = 0;
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) count += __popc(open[r]);
    end = count = min(count, C::LISTED);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(~0u, end, distance);
      end += lane_number() >= distance ? before : 0;
    }
    int n = first = end - count;
    __syncwarp();
#pragma unroll
    for (int r = 0; r < C::ROWS; r++)
#pragma unroll 1
      for (; open[r] && n < end; open[r] &= open[r] - 1)
        entries[n++] = (C::row_offset(r) + lane_number() / 4) << 8 | Products<C>::Dots::column(__ffs(open[r]) - 1);
    __syncwarp();
    if constexpr (Folds::COUNT > 0) compute_folds(__shfl_sync(~0u, end, 31));
    __syncwarp();
  }

  INLINE void compute_folds(int count) const {
    constexpr int AT_ONCE = 32 / Folds::LANES;
#pragma unroll 1
    for (int next = 0; next < count; next += AT_ONCE * Folds::BATCH) {
      real found[Folds::BATCH][Folds::COUNT];
      const int n = next + lane_number() / Folds::LANES;
#pragma unroll
      for (int b = 0; b < Folds::BATCH; b++) {
        const auto [row, column, parameters] = lines<Folds>(arguments.folded, min(n + b * AT_ONCE, count - 1));
        Folds::evaluate(row, column, parameters, lane_number() % Folds::LANES, found[b]);
      }
#pragma unroll
      for (int b = 0; b < Folds::BATCH; b++)
#pragma unroll
        for (int s = 0; s < Folds::COUNT; s++)
          if (n + b * AT_ONCE < count) folds[(n + b * AT_ONCE) * Folds::COUNT + s] = found[b][s];
    }
  }

  // From this thread's entries to those of the four lanes that share its rows.
  INLINE void widen_to_quad() { first = __shfl_sync(~0u, first, 0, 4), end = __shfl_sync(~0u, end, 3, 4); }
  // The first entry from n on that is in this thread's row r, or else `end`.
  INLINE int find(int n, int r) const {
    while (n < end && !is_in_row(n, r)) n++;
    return n;
  }
  INLINE bool is_in_row(int n, int r) const { return entries[n] >> 11 == C::row_offset(r) / 8; }
  INLINE int column_number(int n) const { return corner + entries[n] % 256; }

  INLINE void evaluate(int n, int first_feature, typename C::Terms& terms) const {
    const auto [row, column, parameters] = lines<Exact>(arguments.exact, n);
    Exact::evaluate(row, column, parameters, folds + n * Folds::COUNT, first_feature, terms);
  }

  struct Lines {
    Pieces row, column, parameters;
  };
  template <class Formula>
  INLINE Lines lines(const Tables& tables, int n) const {
    const u32 entry = entries[n], row = warp_row + entry / 256, column = corner + entry % 256;
    return {{tables.rows.reals(task.batch) + (unsigned long long)row * Formula::ROW_WIDTH},
            {tables.columns.reals(task.batch) + (unsigned long long)column * Formula::COLUMN_WIDTH},
            {tables.parameters.reals(task.batch)}};
  }
};
