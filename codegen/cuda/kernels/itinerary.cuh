// Writes the tasks of a pass over cells: which intervals of columns each block of ordered rows visits (docs/cells.md).
// A thread block plans for one block of rows, and the grid's y axis runs over the batches.
#pragma once
#include "survey.cuh"

template <class C>
struct Itinerary {
  static constexpr int THREADS = 512, WARPS = THREADS / 32;
  static constexpr int VISIT_UNITS = 1;  // centring the rows anew takes as long as so many units of columns

  const ItineraryArguments& arguments;
  const Geometry cells{arguments};
  const Sorted rows = cells.sorted(ROW), columns = cells.sorted(COLUMN);
  const int first_row = blockIdx.x * arguments.visits.block_rows;
  const int end_row = min(first_row + arguments.visits.block_rows, (i64)rows.count);

  INLINE void run() const {
    __shared__ u32 needed_shells[CELLS];
    __shared__ Interval visits[2 * CELLS];
    if (is_called_off(arguments.order.verdict)) return;
    if (threadIdx.x < CELLS) needed_shells[threadIdx.x] = 0;
    for (int n = threadIdx.x; blockIdx.x == 0 && n < arguments.visits.slot_count; n += THREADS)
      arguments.visits.slots[n] = 0;
    if (arguments.after.quarters) {
      find_needs(needed_shells);
    } else if (const int row = first_row + threadIdx.x; row < end_row) {
      needs(row)[0] = needs(row)[1] = ~0u;
      floors(row)[0] = floors(row)[1] = -infinity();
    }
    __syncthreads();
    if (const int cell = threadIdx.x; cell < CELLS) {
      if constexpr (C::IS_SEARCH)
        choose_for_a_search(cell, needed_shells[cell], visits + 2 * cell);
      else
        choose_for_a_sum(cell, needed_shells[cell], visits + 2 * cell);
    }
    __syncthreads();
    if (threadIdx.x == 0) write_tasks(visits);
  }

  INLINE u32* needs(int row) const { return arguments.visits.needs + 2 * (cells.batch * rows.count + row); }
  INLINE real* floors(int row) const { return arguments.visits.floors + 2 * (cells.batch * rows.count + row); }
  INLINE Interval own_rows(int cell) const {
    return {max(rows.of_cell(cell).first, first_row), min(rows.of_cell(cell).end, end_row)};
  }

  // A sum first takes the columns of its rows' own cells that are about as far from the centre as those rows. Then it
  // takes the run of shells that any row needs, less those columns.
  INLINE void choose_for_a_sum(int cell, u32 shells, Interval* chosen) const {
    const Interval all = columns.of_cell(cell), own = own_rows(cell);
    Interval nearest{all.end, all.end};
    if (own.first < own.end) {
      const int first = columns.first_from(rows.keys[own.first]), last = columns.first_from(rows.keys[own.end - 1]);
      const int margin = max(((int)arguments.after.own - (last - first)) / 2, UNIT / 2);
      const int end = min((i64)max(last, all.first + margin) + margin + UNIT - 1 & -UNIT, (i64)all.end);
      nearest = {max(min(first, all.end - margin) - margin & -UNIT, all.first), end};
    }
    chosen[0] = arguments.after.quarters ? Interval{} : nearest, chosen[1] = {};
    if (shells) {
      const int first = shell_start(all, __ffs(shells) - 1), end = shell_start(all, 32 - __clz(shells));
      chosen[0] = {first, min(end, nearest.first)}, chosen[1] = {max(first, nearest.end), end};
    }
  }

  // A search takes ever longer prefixes: of its rows' own cells, and then of each cell that any row needs. Where its
  // own cells are too small, the next ones on either side make up for them.
  INLINE void choose_for_a_search(int cell, u32 shells, Interval* chosen) const {
    const Interval all = columns.of_cell(cell);
    const int first = rows.cell(first_row), last = rows.cell(end_row - 1);
    const int between = cell < first  ? columns.of_cell(first).end - all.end
                        : cell > last ? all.first - columns.of_cell(last).first
                                      : 0;
    const auto end = [&](const Progress& progress) {
      const i64 share = all.first + (all.end - all.first) * progress.quarters / 4;
      const i64 prefix = all.first + max(progress.own - between, (i64)0);
      return (int)min(max(progress.quarters ? share + UNIT - 1 & -UNIT : share, prefix), (i64)all.end);
    };
    chosen[0] =
        shells || !arguments.after.quarters ? Interval{end(arguments.before), end(arguments.after)} : Interval{};
    chosen[1] = {};
  }

  // What a row has found so far, as far as it decides what the row still needs.
  struct Standing {
    real limit, shift;  // the largest term that it may skip, relative to the shift; in a search, its threshold
    u32 number;
    int cell;
  };

  INLINE Standing standing(int row) const {
    const i64 line = cells.batch * rows.count + row;
    const real* found = arguments.found + line * arguments.found_stride;
    Standing own{found[arguments.found_size - 1], 0, rows.original(row), rows.cell(row)};
    if constexpr (!C::IS_SEARCH) {
      real least = LARGEST, largest = 0;
      for (int c = 0; c < arguments.found_size; c++)
        least = op::least(least, fabs(found[c])), largest = greater(largest, fabs(found[c]));
      own.limit = least / columns.count * SKIPPED_SHARE;
      if constexpr (C::IS_EXP_SUM) own.shift = arguments.shifts[line * arguments.shifts_stride];
      const real floor = (C::IS_ONE_VECTOR ? largest : least) / columns.count * C::FLOOR_SHARE;
      floors(row)[0] = C::IS_EXP_SUM ? own.shift + op::log(floor) : floor, floors(row)[1] = own.shift;
    }
    return own;
  }

  // Whether a row needs a node of this cell. The squares are its distances from that cell's centre, and from its own.
  INLINE bool is_needed(const Standing& own, int cell, int node, real square, real own_square) const {
    const Rounding rounding(C::FEATURES);
    const real inner = -cells.extents(INNER_RADIUS)[node], outer = cells.extents(OUTER_RADIUS)[node];
    const real low = op::sqrt(rounding.below(square)), high = op::sqrt(rounding.above(square));
    const real across = rounding.below(square) - rounding.above(own_square) - cells.extents(PLANES + own.cell)[node];
    const real near =
        fmax(fmax(low - outer, inner - high), fmax(across * cells.gaps()[own.cell * CELLS + cell], real(0)));
    const NodeBox<C> box{arguments.boxes + cells.batch * 2 * C::BOXED * NODES + node};
    const Terms<1, 1> bounds = BoundingRow<C>(arguments.bounds, own.number).bounds(box, near, high + outer);
    const real value = C::IS_EXP_SUM ? op::exp(op::sub_shift(bounds.values[0], own.shift)) : bounds.values[0];
    const bool is_negligible = C::IS_SEARCH ? value > own.limit : value * bounds.weights[0] <= own.limit;
    return outer != -infinity() && !(is_negligible && high + outer < infinity());
  }

  // Notes the cells that each row needs, and the shells that any does. A lane tests two cells, and then one shell of
  // each cell that may need more of them than its warp has found yet.
  INLINE void find_needs(u32* needed_shells) const {
    __shared__ Standing standings[THREADS];
    if (first_row + threadIdx.x < end_row) standings[threadIdx.x] = standing(first_row + threadIdx.x);
    __syncthreads();
    const int count = end_row - first_row, lane = lane_number(), warp = threadIdx.x / 32;
    u32 shells[2] = {}, ends[2];
#pragma unroll
    for (int c = 0; c < 2; c++) ends[c] = first_and_last_shell(columns.of_cell(2 * lane + c));
#pragma unroll 1
    for (int first = warp * GROUP; first < count; first += WARPS * GROUP) {
      const auto point = [&](int p) { return cells.point(ROW, standings[min(first + p, count - 1)].number); };
      const Distances found = cells.template distances<WARPS>(point, cells.centres());
#pragma unroll 1
      for (int p = 0; p < min(GROUP, count - first); p++) {
        real to[2] = {};
#pragma unroll
        for (int n = 0; n < 2 * GROUP; n++) to[n % 2] = n / 2 == p ? found.to[n / 2][n % 2] : to[n % 2];
        const Standing own = standings[first + p];
        const real own_square = of_cell(to, own.cell);
#pragma unroll
        for (int c = 0; c < 2; c++) {
          const bool needs_cell = is_needed(own, 2 * lane + c, CELL_NODES + 2 * lane + c, to[c], own_square);
          const u32 needed = __ballot_sync(~0u, needs_cell);
          if (lane == 0) needs(first_row + first + p)[c] = needed;
          if constexpr (C::IS_SEARCH) shells[c] |= needs_cell;
          u32 open = C::IS_SEARCH ? 0 : __ballot_sync(~0u, needs_cell && (shells[c] & ends[c]) != ends[c]);
#pragma unroll 1
          for (; open; open &= open - 1) {
            const int owner = __ffs(open) - 1, cell = 2 * owner + c;
            const real square = __shfl_sync(~0u, to[c], owner);
            const u32 of_row = __ballot_sync(~0u, is_needed(own, cell, cell * SHELLS + lane, square, own_square));
            shells[c] |= lane == owner ? of_row : 0;
          }
        }
      }
    }
#pragma unroll
    for (int c = 0; c < 2; c++) atomicOr(needed_shells + 2 * lane + c, shells[c]);
  }

  static INLINE u32 first_and_last_shell(Interval cell) {
    int last = SHELLS - 1;
    while (last > 0 && shell_start(cell, last) == cell.end) last--;
    return 1u | 1u << last;
  }

  static INLINE int units(Interval visit) {
    return visit.first < visit.end ? (visit.end - 1) / UNIT - visit.first / UNIT + 1 : 0;
  }

  // Deals the visits out to the block's splits in equal shares. A split that gets none has an empty list.
  INLINE void write_tasks(const Interval* visits) const {
    int total = 0;
    for (int n = 0; n < 2 * CELLS; n++) total += units(visits[n]) ? units(visits[n]) + VISIT_UNITS : 0;
    const int splits = arguments.splits, used = min(max(total / (int)arguments.least_units, 1), splits);
    const i64 list = (cells.batch * arguments.turns + arguments.turn) * gridDim.x + blockIdx.x;
    int next = list * (2 * CELLS + 2 * splits), n = 0;
    Interval rest = visits[0];
    for (int split = 0; split < splits; split++) {
      arguments.tasks[list * splits + split] = {first_row, end_row, next, arguments.is_shared ? 0 : split};
      const bool is_last = split >= used - 1;
      for (int room = is_last ? 0 : total / (used - split); n < 2 * CELLS && (is_last || room > VISIT_UNITS);) {
        if (const int length = units(rest)) {
          const int taken = is_last ? length : min(length, room - VISIT_UNITS);
          const int end = taken == length ? rest.end : (rest.first / UNIT + taken) * UNIT;
          arguments.visits.cells[next] = n / 2, arguments.intervals[next++] = {rest.first, end};
          rest.first = end, room -= taken + VISIT_UNITS, total -= taken + (taken == length) * VISIT_UNITS;
        } else if (++n < 2 * CELLS) {
          rest = visits[n];
        }
      }
      arguments.intervals[next++] = {};
    }
  }
};
