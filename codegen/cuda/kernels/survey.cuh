// What a formula says of cells: the pilot's verdict on them, and the boxes of what its bounds read of the columns.
// The grid's y axis runs over the batches.
#pragma once
#include "distances.cuh"
#include "reductions.cuh"

// A row, which bounds its terms over a box of columns at distances from `near` to `far` (formulas/skipping/cells.py).
template <class C>
struct BoundingRow {
  Pieces row, parameters;

  INLINE BoundingRow(const Tables& tables, u32 number)
      : row(line_of(tables.rows, blockIdx.y, number, C::Bounds::ROW_WIDTH)),
        parameters(line_of(tables.parameters, blockIdx.y)) {}

  template <class Box>
  INLINE Terms<1, 1> bounds(Box box, real near, real far) const {
    const real given[] = {near, far};
    Terms<1, 1> found;
    C::Bounds::evaluate(row, box, parameters, given, 0, found);
    return found;
  }
};

// A box has the least of each of C::BOXED features, and then the greatest.
template <class C>
struct NodeBox {
  const real* fields;
  INLINE real operator[](int k) const { return k < C::BOXED ? -fields[k * NODES] : fields[k * NODES]; }
};

template <class C>
struct ColumnBox {
  Pieces line;
  INLINE real operator[](int k) const { return line[k < C::BOXED ? k : k - C::BOXED]; }
};

// A block for each cell, and a warp for each shell. It also encloses the shells' extents in the cell's.
template <class C>
INLINE void fill_boxes(const BoxArguments& arguments) {
  if (is_called_off(arguments.order.verdict)) return;
  const Geometry cells{arguments};
  const Sorted columns = cells.sorted(COLUMN);
  const int cell = blockIdx.x, shell = threadIdx.x / 32, end = shell_start(columns.of_cell(cell), shell + 1);
  real* boxes = arguments.boxes + cells.batch * 2 * C::BOXED * NODES;
#pragma unroll 1
  for (int k = 0; k < C::BOXED; k++) {
    real low = -infinity(), high = low;
#pragma unroll 4
    for (int n = shell_start(columns.of_cell(cell), shell) + lane_number(); n < end; n += 32) {
      const real value = line_of(arguments.bounds.columns, cells.batch, columns.original(n), C::BOXED_WIDTH).values[k];
      low = greater(low, -value), high = greater(high, value);
    }
    low = greatest_of_lanes(low), high = greatest_of_lanes(high);
    if (lane_number() < 2)
      boxes[(lane_number() * C::BOXED + k) * NODES + cell * SHELLS + shell] = lane_number() ? high : low;
  }
  __syncthreads();
  for (int field = shell; field < EXTENTS + 2 * C::BOXED; field += SHELLS) {
    real* nodes = field < EXTENTS ? cells.extents(field) : boxes + (field - EXTENTS) * NODES;
    const real enclosing = greatest_of_lanes(nodes[cell * SHELLS + lane_number()]);
    if (lane_number() == 0) nodes[CELL_NODES + cell] = enclosing;
  }
}

// The most that a row skips, as a share of its magnitude: a quarter of a rounding.
constexpr real SKIPPED_SHARE = IS_DOUBLE ? 0x1p-55 : 0x1p-26;

// The pilot has a block for each sampled row, and a thread for each sampled column. It subtracts from the verdict what
// cells would save: a repair for each pair that needs a nearer centre, and one pair's time for each that they could
// skip, or spare a review.
template <class C>
struct Pilot {
  static constexpr int WARPS = PILOT_COLUMNS / 32;
  // The nearest of CELLS columns is about a cell's radius away, and the bound on a distance loses a little more.
  static constexpr real LOOSENESS = 1.4;
  static constexpr real NEGLIGIBLE = SKIPPED_SHARE / PILOT_COLUMNS;  // of the sample's largest term
  const PilotArguments& arguments;

  // The greatest of the first `warps` warps' values. It ignores NaN.
  static INLINE real largest_of_warps(real value, int warps) {
    __shared__ real of_warps[WARPS];
    value = largest_of_lanes<32>(value);
    __syncthreads();
    if (lane_number() == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    for (int warp = 0; warp < warps; warp++) value = warp ? fmax(value, of_warps[warp]) : of_warps[0];
    return value;
  }

  // What grows with a term's bearing on its row: in a sum or a softmax, the logarithm of its magnitude.
  static INLINE real importance(Terms<1, 1> bounds) {
    if constexpr (C::IS_SEARCH) return -bounds.values[0];
    return (C::IS_EXP_SUM ? bounds.values[0] : op::log(bounds.values[0])) + op::log(bounds.weights[0]);
  }

  INLINE real distance(u32 row, u32 column) const {
    const real* x = reals_of(arguments.coordinates.rows, blockIdx.y) + (i64)row * C::FEATURES;
    const real* y = reals_of(arguments.coordinates.columns, blockIdx.y) + (i64)column * C::FEATURES;
    real square = 0;
#pragma unroll 16
    for (int k = 0; k < C::FEATURES; k++) {
      const real difference = C::FEATURES % Line::PER_PIECE ? x[k] - y[k] : Line{x}[k] - Line{y}[k];
      square = fma(difference, difference, square);
    }
    return op::sqrt(square);
  }

  INLINE void run() const {
    const u32 number = __brev(threadIdx.x) / (0x100000000 / PILOT_COLUMNS) % arguments.columns;
    const u32 row = sampled(blockIdx.x, arguments.row_stride, ROW),
              column = sampled(number, arguments.column_stride, COLUMN);
    const real apart = distance(row, column), lost = -LOOSENESS * largest_of_warps(-apart, CELLS / 32);
    const BoundingRow<C> own(arguments.bounds, row);
    const ColumnBox<C> box{line_of(arguments.bounds.columns, blockIdx.y, column, C::BOXED_WIDTH)};
    const real best = largest_of_warps(importance(own.bounds(box, apart, apart)), WARPS);
    const real most = importance(own.bounds(box, fmax(apart - lost, real(0)), apart + lost));
    const bool is_skipped = C::IS_SEARCH ? most < best : most <= best + op::log(NEGLIGIBLE);

    using Doubt = typename C::Doubt;
    const Tables& tables = arguments.doubt;
    Terms<1, 1> doubt;
    Doubt::evaluate(line_of(tables.rows, blockIdx.y, row, Doubt::ROW_WIDTH),
                    line_of(tables.columns, blockIdx.y, column, Doubt::COLUMN_WIDTH),
                    line_of(tables.parameters, blockIdx.y), &apart, 0, doubt);
    const int skipped = __syncthreads_count(is_skipped | (doubt.weights[0] != 0 && arguments.repair_cost));
    const int doubted = __syncthreads_count(doubt.values[0] != 0);
    if (threadIdx.x == 0) atomicAdd(arguments.verdict, -(skipped + doubted * (int)arguments.repair_cost) / PILOT_UNIT);
  }
};
