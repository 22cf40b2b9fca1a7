// Repairs a tile's flagged pairs: it evaluates the formula as written, on the original values.
//
// Such pairs crowd into few rows, so a warp lists them, and shares the sums over their features evenly. A few lanes
// take a unit: some pairs of one row, which they read once, in whole lines of the cache. What is left of the formula
// falls to the quad that owns the row.
#pragma once
#include "products.cuh"

template <class C>
struct Repair {
  using Folds = typename C::Folds;
  using Exact = typename C::Exact;
  using Entry = unsigned short;  // a row among the warp's, and a column of the tile
  static constexpr Entry FILLER = 0x8000;
  static constexpr int UNIT = Folds::UNIT, CAPACITY = 32 * (C::LISTED + UNIT - 1);
  static_assert(CAPACITY * (Folds::COUNT * sizeof(real) + sizeof(Entry)) <= C::Shared::LIST_BYTES,
                "a warp's list fits");

  const Arguments& arguments;
  const Assignment& task;
  const Tile<C::COLUMNS>& tile;
  real* folds;
  Entry* entries;
  int warp_row;
  int quad_first, quad_end;
  u32 starts, counts;  // a byte for each of the quad's rows

  INLINE Repair(const Arguments& arguments, const Assignment& task, const Tile<C::COLUMNS>& tile, u32 list,
                int thread_row)
      : arguments(arguments), task(task), tile(tile), warp_row(opaque(thread_row) - lane_number() / 4) {
    folds = at_shared<real>(list);
    entries = (Entry*)(folds + CAPACITY * Folds::COUNT);
  }

  static INLINE bool is_needed(const u32 (&flagged)[C::ROWS]) {
    u32 any = 0;
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) any |= flagged[r];
    return __any_sync(~0u, any);
  }

  static INLINE int byte(u32 bytes, int r) { return bytes >> 8 * r & 255; }
  INLINE int first(int r) const { return quad_first + byte(starts, r); }
  INLINE int end(int r) const { return first(r) + byte(counts, r); }
  INLINE bool is_in_row(int n, int r) const { return entries[n] >> 11 == C::row_offset(r) / 8; }
  INLINE int column_number(int n) const { return tile.corner() + entries[n] % 256; }

  // The sum over this lane and those a multiple of STRIDE before it, in its group of WIDTH.
  template <int STRIDE, int WIDTH>
  static INLINE u32 running_sum(u32 value) {
#pragma unroll
    for (int distance = STRIDE; distance < WIDTH; distance *= 2) {
      const u32 before = __shfl_up_sync(~0u, value, distance, WIDTH);
      value += lane_number() % WIDTH >= distance ? before : 0;
    }
    return value;
  }

  // Takes up to C::LISTED bits out of each thread's masks, and computes the folds of those pairs.
  INLINE void list(u32 (&flagged)[C::ROWS]) {
    constexpr u32 EACH = 0x01010101;
    u32 own = 0;
#pragma unroll
    for (int r = 0, room = C::LISTED; r < C::ROWS; r++) {
      const int count = min(__popc(flagged[r]), room);
      own |= count << 8 * r, room -= count;
    }
    const u32 through = running_sum<1, 4>(own);
    counts = __shfl_sync(~0u, through, 3, 4);
    const u32 filled = (counts + (UNIT - 1) * EACH) & ~((UNIT - 1) * EACH), size = filled * EACH >> 24;
    starts = filled * EACH << 8, quad_end = running_sum<4, 32>(size), quad_first = quad_end - size;
    __syncwarp();
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) {
      const int row = C::row_offset(r) + lane_number() / 4, own_end = first(r) + byte(through, r);
#pragma unroll 1
      for (int n = own_end - byte(own, r); n < own_end; n++) {
        u32 k;
        asm("bfind.u32 %0, %1;" : "=r"(k) : "r"(flagged[r]));
        entries[n] = (row << 8) + Products<C>::Dots::column(k), flagged[r] ^= 1u << k;
      }
      if (lane_number() % 4 < byte(filled - counts, r))
        entries[end(r) + lane_number() % 4] = FILLER | (tile.first - tile.corner());
    }
    __syncwarp();
    if constexpr (Folds::COUNT > 0) compute_folds(__shfl_sync(~0u, quad_end, 31));
    __syncwarp();
    if constexpr (C::CHECKS_ORDER) order_folds(__shfl_sync(~0u, quad_end, 31)), __syncwarp();
  }

  // A pair that could feel the order of its sums adds them again, as one thread of any other kernel would.
  INLINE void order_folds(int count) const {
#pragma unroll 1
    for (int n = lane_number(); n < count; n += 32) {
      const int number = entries[n] >> 8;
      Terms<1, 1> unused;
      if (entries[n] >= FILLER || evaluate<typename C::Order>(n, number, 0, unused)) continue;
      const Tables& tables = arguments.folded;
      Folds::in_order(line_of(tables.rows, task.batch, warp_row + number, Folds::ROW_WIDTH),
                      line_of(tables.columns, task.batch, column_number(n), Folds::COLUMN_WIDTH),
                      line_of(tables.parameters, task.batch), folds + n * Folds::COUNT);
    }
  }

  INLINE void compute_folds(int count) const {
    struct alignas(UNIT * sizeof(Entry)) Unit {
      Entry entries[UNIT];
    };
    const int lane = lane_number() % Folds::LANES;
    const Tables& tables = arguments.folded;
    const SharedLines<Folds::ROW_WIDTH> rows(reals_of(tables.rows, task.batch), warp_row, lane);
    const SharedLines<Folds::COLUMN_WIDTH> lines(reals_of(tables.columns, task.batch), tile.corner(), lane);
    const SharedLine parameters{reals_of(tables.parameters, task.batch) + lane * Line::PER_PIECE, lane};
#pragma unroll 1
    for (int next = 0; next < count; next += 32 / Folds::LANES * UNIT) {
      const int n = next + lane_number() / Folds::LANES * UNIT;
      const Unit unit = *(const Unit*)(entries + min(n, count - UNIT));
      SharedLine columns[UNIT];
#pragma unroll
      for (int u = 0; u < UNIT; u++) columns[u] = lines[opaque(unit.entries[u] % 256)];
      real found[Folds::COUNT];
      Folds::evaluate(rows[opaque(unit.entries[0] >> 8)], columns, parameters, lane, found);
#pragma unroll
      for (int s = 0; s < Folds::COUNT; s++)
        if (n < count) folds[(n + lane / (Folds::LANES / UNIT)) * Folds::COUNT + s] = found[s];
    }
  }

  INLINE void evaluate(int n, int first_feature, typename C::Terms& terms) const {
    evaluate(n, entries[n] % FILLER >> 8, first_feature, terms);
  }
  // Evaluates list entry n. `number` is its row among the warp's: a loop over one row passes it, and loads the row
  // once.
  template <class Formula = Exact, class Terms>
  INLINE bool evaluate(int n, int number, int first_feature, Terms& terms) const {
    const Tables& tables = arguments.exact;
    return Formula::evaluate(line_of(tables.rows, task.batch, warp_row + number, Exact::ROW_WIDTH),
                             line_of(tables.columns, task.batch, column_number(n), Exact::COLUMN_WIDTH),
                             line_of(tables.parameters, task.batch), folds + n * Folds::COUNT, first_feature, terms);
  }
};
