// The kernels that divide points into cells, whatever the formula. runtime/cuda/division.py launches them in turn.
// The grid's y axis runs over the batches.
#pragma once
#include "distances.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;
#define KERNEL(name) \
  extern "C" __global__ __launch_bounds__(THREADS) void name(const __grid_constant__ DivisionArguments arguments)

// The leading bits of a value that is not negative. They sort as it does, and NaN last.
INLINE u32 grade(real value) { return (IS_DOUBLE ? __double2hiint(value) : __float_as_int(value)) & 0x7fffffff; }

// The least of the grades that the lanes have for their two cells, with its cell in the last bits.
INLINE u32 least_with_cell(u32 even, u32 odd) {
  u32 least = min(even / CELLS * CELLS + 2 * lane_number(), odd / CELLS * CELLS + 2 * lane_number() + 1);
#pragma unroll
  for (int distance = 16; distance; distance /= 2) least = min(least, __shfl_xor_sync(~0u, least, distance));
  return least;
}
INLINE u32 nearest(const real (&to)[2]) { return least_with_cell(grade(to[0]), grade(to[1])); }

// k-means on a sample of the columns, of which every prefix is spread evenly.
struct Draft : Geometry {
  static constexpr int BITS = 10, MOST_MEMBERS = 64;
  static_assert(SAMPLED_COLUMNS == 1 << BITS);
  const DivisionArguments& arguments;

  INLINE Draft(const DivisionArguments& arguments) : Geometry{arguments}, arguments(arguments) {}
  INLINE real* drafts() const { return arguments.drafts + batch * cells.features * CELLS; }
  INLINE Label* labels() const { return arguments.labels + batch * SAMPLED_COLUMNS; }
  INLINE const real* member(u32 number) const {
    const u32 columns = sorted(COLUMN).count;
    return point(COLUMN, sampled(__brev(number) >> (32 - BITS), max(columns / SAMPLED_COLUMNS, 1u), 0) % columns);
  }

  INLINE void put(int cell, int k, real value) const {
    for (; cell < CELLS; cell += arguments.used) drafts()[k * CELLS + cell] = value;
  }
  INLINE void put_at(int cell, u32 number) const {
    for (int k = threadIdx.x; k < cells.features; k += THREADS) {
      const real value = member(number)[k];
      put(cell, k, fabs(value) <= LARGEST ? value : 0);
    }
  }

  // Draws a point with a chance in proportion to its squared distance from its centre, as k-means++ does.
  INLINE u32 drawn(int cell) const {
    __shared__ u32 best;
    if (threadIdx.x == 0) best = 0;
    __syncthreads();
    u32 own = 0;
    for (u32 n = threadIdx.x; n < SAMPLED_COLUMNS; n += THREADS) {
      const real wait = -op::log((mixed(n * CELLS + cell) / 512 + real(0.5)) * real(0x1p-23));
      if (labels()[n].cell >= 0) own = max(own, (grade(labels()[n].square / wait) >> BITS << BITS) + n);
    }
    atomicMax(&best, own);
    __syncthreads();
    return best % SAMPLED_COLUMNS;
  }

  INLINE void move_to_the_mean(int cell) const {
    __shared__ int of_sample[SAMPLED_COLUMNS], members[MOST_MEMBERS], count;
    for (int n = threadIdx.x; n < SAMPLED_COLUMNS; n += THREADS) of_sample[n] = labels()[n].cell;
    __syncthreads();
    if (threadIdx.x < 32) {
      int found = 0;
      for (int n = threadIdx.x; n < SAMPLED_COLUMNS; n += 32) {
        const u32 lanes = __ballot_sync(~0u, of_sample[n] == cell);
        const int place = found + __popc(lanes & ((1u << threadIdx.x) - 1));
        if (of_sample[n] == cell && place < MOST_MEMBERS) members[place] = n;
        found += __popc(lanes);
      }
      if (threadIdx.x == 0) count = min(found, MOST_MEMBERS);
    }
    __syncthreads();
    for (int k = threadIdx.x; k < cells.features && count; k += THREADS) {
      const real old = drafts()[k * CELLS + cell];
      real moved = 0;
#pragma unroll 8
      for (int n = 0; n < count; n++) moved += member(members[n])[k] - old;
      put(cell, k, old + moved / count);
    }
  }
};

// A block for each centre. Round 0 seeds it. Round 1 seeds every fourth anew, to find the clusters that were missed.
KERNEL(move_centres) {
  if (is_called_off(arguments.order.verdict)) return;
  const Draft draft(arguments);
  const int cell = blockIdx.x;
  if (arguments.round == 0)
    draft.put_at(cell, cell);
  else if (arguments.round == 1 && cell % 4 == 3)
    draft.put_at(cell, draft.drawn(cell));
  else
    draft.move_to_the_mean(cell);
}

KERNEL(label_sample) {
  if (is_called_off(arguments.order.verdict)) return;
  const Draft draft(arguments);
  const int first = (blockIdx.x * WARPS + threadIdx.x / 32) * GROUP;
  const auto found = draft.distances<WARPS>([&](int p) { return draft.member(first + p); }, draft.drafts());
#pragma unroll
  for (int p = 0; p < GROUP; p++) {
    const int cell = nearest(found.to[p]) % CELLS;
    const real square = of_cell(found.to[p], cell);
    if (lane_number() == 0) draft.labels()[first + p] = {square, square == square ? cell : -1};
  }
}

// Numbers the centres along a path that always goes on to the nearest one left. A block of rows that spans two cells
// then stays compact.
KERNEL(chain_centres) {
  static_assert(WARPS * GROUP == CELLS);
  if (is_called_off(arguments.order.verdict)) return;
  __shared__ u32 grades[CELLS][CELLS];
  __shared__ int places[CELLS];
  const Draft draft(arguments);
  const int first = threadIdx.x / 32 * GROUP, own = 2 * lane_number();
  const auto found = draft.distances<WARPS>([&](int p) { return draft.drafts() + first + p; }, draft.drafts(), CELLS);
#pragma unroll
  for (int n = 0; n < 2 * GROUP; n++) grades[first + n / 2][own + n % 2] = grade(found.to[n / 2][n % 2]);
  __syncthreads();
  if (threadIdx.x < 32) {
    int cell = least_with_cell(~grades[0][own], ~grades[0][own + 1]) % CELLS;  // the furthest from the first
    u32 taken[2] = {};                                                         // all bits, once on the path
    for (int place = 0; place < CELLS; place++) {
      if (own == 0) places[cell] = place;
#pragma unroll
      for (int c = 0; c < 2; c++) taken[c] |= cell == own + c ? ~0u : 0;
      cell = least_with_cell(grades[cell][own] | taken[0], grades[cell][own + 1] | taken[1]) % CELLS;
    }
  }
  __syncthreads();
  const Rounding rounding(arguments.features);
#pragma unroll
  for (int n = 0; n < 2 * GROUP; n++) {
    const real distance = op::sqrt(rounding.above(found.to[n / 2][n % 2]));
    draft.gaps()[places[first + n / 2] * CELLS + places[own + n % 2]] = 1 / (2 * distance);
  }
#pragma unroll 4
  for (int n = threadIdx.x; n < arguments.features * CELLS; n += THREADS)
    draft.centres()[n / CELLS * CELLS + places[n % CELLS]] = draft.drafts()[n];
}

// Within a cell, points go by their distance from its centre. A search's columns go by a hash of it instead, so that
// every prefix is an even sample, and copies of a point are adjacent.
KERNEL(write_keys) {
  const CellOrder& order = arguments.order;
  const i64 first = ((i64)blockIdx.x * WARPS + threadIdx.x / 32) * GROUP;
  if (is_called_off(order.verdict) || first >= order.entries) return;
  const Geometry cells{arguments};
  const auto is_row = [&](i64 entry) { return order.first_row && entry >= order.first_row; };
  const auto point = [&](int p) {
    const i64 entry = min(first + p, order.entries - 1);
    return is_row(entry) ? cells.point(ROW, entry - order.first_row) : cells.point(COLUMN, entry);
  };
  const auto found = cells.distances<WARPS>(point, cells.centres());
#pragma unroll
  for (int p = 0; p < GROUP; p++) {
    const u32 least = nearest(found.to[p]), hash = mixed(mixed(least) + grade(found.to[p][0]));
    const u32 within = arguments.kept && !is_row(first + p) ? hash : least;
    if (lane_number() == 0 && first + p < order.entries)
      order.keys[cells.batch * order.entries + first + p] =
          is_row(first + p) * ROW_KEY + ((i64)(least % CELLS) << 32) + within;
  }
}

// The lowest index wins a tie, so a search for K values needs only the first K copies of a column. This writes the keys
// for a second sort, in which the other copies go to SPARE_CELL.
KERNEL(mark_copies) {
  const CellOrder& order = arguments.order;
  const i64 entry = (i64)blockIdx.x * THREADS + threadIdx.x;
  const Sorted columns(order, blockIdx.y, COLUMN);  // the rows' entries follow theirs
  const bool is_live = entry < order.entries;
  const i64 key = is_live ? columns.keys[entry] : 0;
  const bool may_be_spare =
      entry >= arguments.kept && entry < columns.count && columns.keys[entry - arguments.kept] == key;
  const auto words = [&](u32 position) {
    return (const u32*)(reals_of(arguments.lines, blockIdx.y) + columns.original(position) * arguments.line_width);
  };
  const int length = arguments.line_size * sizeof(real) / 4;
  bool is_spare = false;
  for (u32 lanes = __ballot_sync(~0u, may_be_spare); lanes; lanes &= lanes - 1) {
    const int owner = __ffs(lanes) - 1, position = entry - lane_number() + owner;
    u32 differences = 0;
#pragma unroll 4
    for (int back = 1; back <= arguments.kept; back++)
      for (int k = lane_number(); k < length; k += 32) differences |= words(position)[k] ^ words(position - back)[k];
    is_spare |= __all_sync(~0u, differences == 0) && lane_number() == owner;
  }
  if (is_live)
    arguments.new_keys[blockIdx.y * order.entries + columns.places[entry]] = is_spare ? (i64)SPARE_CELL << 32 : key;
}

KERNEL(find_starts) {
  if (is_called_off(arguments.order.verdict) || threadIdx.x >= 2 * (CELLS + 1)) return;
  const int cell = threadIdx.x / 2;
  const Sorted points(arguments.order, blockIdx.y, threadIdx.x % 2 ? ROW : COLUMN);
  ((int*)points.starts)[cell] = points.first_from((i64)cell << 32);
}

// A block for each shell writes its extents.
KERNEL(measure_shells) {
  if (is_called_off(arguments.order.verdict)) return;
  __shared__ real of_warps[WARPS][EXTENTS];
  const Geometry cells{arguments};
  const Sorted columns = cells.sorted(COLUMN);
  const Rounding rounding(arguments.features);
  const int cell = blockIdx.x / SHELLS, shell = blockIdx.x % SHELLS, warp = threadIdx.x / 32;
  const int end = shell_start(columns.of_cell(cell), shell + 1);
  real inner = -infinity(), outer = inner, planes[2] = {inner, inner};
  for (int first = shell_start(columns.of_cell(cell), shell) + warp * GROUP; first < end; first += WARPS * GROUP) {
    const auto point = [&](int p) { return cells.point(COLUMN, columns.original(min(first + p, end - 1))); };
    const auto found = cells.distances<WARPS>(point, cells.centres());
#pragma unroll
    for (int p = 0; p < GROUP; p++) {
      const real own = of_cell(found.to[p], cell);
      inner = greater(inner, -op::sqrt(rounding.below(own))), outer = greater(outer, op::sqrt(rounding.above(own)));
#pragma unroll
      for (int c = 0; c < 2; c++) planes[c] = greater(planes[c], rounding.above(own) - rounding.below(found.to[p][c]));
    }
  }
  if (lane_number() == 0) of_warps[warp][INNER_RADIUS] = inner, of_warps[warp][OUTER_RADIUS] = outer;
#pragma unroll
  for (int c = 0; c < 2; c++) of_warps[warp][PLANES + 2 * lane_number() + c] = planes[c];
  __syncthreads();
  if (threadIdx.x >= EXTENTS) return;
  real extent = -infinity();
  for (int other = 0; other < WARPS; other++) extent = greater(extent, of_warps[other][threadIdx.x]);
  cells.extents(threadIdx.x)[blockIdx.x] = extent;
}

// Moves the ordered rows of a result to their own places.
extern "C" __global__ void deliver(const __grid_constant__ DeliveryArguments arguments) {
  if (is_called_off(arguments.order.verdict)) return;
  const Sorted rows(arguments.order, blockIdx.y, ROW);
  const i64 n = (i64)blockIdx.x * blockDim.x + threadIdx.x, row = n / arguments.words, word = n % arguments.words;
  const i64 before = (i64)blockIdx.y * rows.count;
  if (row < rows.count)
    arguments.target[(before + rows.original(row)) * arguments.target_stride + word] =
        arguments.source[(before + row) * arguments.source_stride + word];
}
