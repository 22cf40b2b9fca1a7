// Keys that order rows and columns along one Hilbert curve, so that consecutive points are close.
#pragma once
#include "memory.cuh"
#include "reductions.cuh"

constexpr int KEY_BITS = 62;
constexpr i64 COLUMN_KEY = 1ll << KEY_BITS;  // this bit sorts the columns behind the rows

// Maps all of space into a cube, from a sample of 32 columns. The map is about uniform over the bulk of the points, and
// has one scale for all features. Far points crowd towards the faces, so that an outlier costs the others nothing.
template <int FEATURES>
struct Grid {
  static constexpr int BITS = KEY_BITS / FEATURES < 24 ? KEY_BITS / FEATURES : 24;
  real centre[FEATURES], scale;

  // Each lane gives the coordinates of one sampled column.
  INLINE Grid(const real* sampled) {
    real distance = 0;
#pragma unroll
    for (int d = 0; d < FEATURES; d++) {
      centre[d] = ranked_of_lanes(sampled[d], 16);
      distance = fmax(distance, fabs(sampled[d] - centre[d]));
    }
    const int uninformative = __popc(__ballot_sync(~0u, distance == 0 || distance > LARGEST));
    scale = 4 * ranked_of_lanes(distance, (uninformative + 32) / 2);
  }
  // NaN goes to the last cell.
  INLINE u32 cell(int d, real coordinate) const {
    const real offset = coordinate - centre[d], share = offset / (scale + fabs(offset));
    return fmax(fmin((share + 1) * (1 << (BITS - 1)), real((1 << BITS) - 1)), real(0));
  }

  // The point's position on the curve, by Skilling's method: undo each level's reflection and exchange of axes, take
  // the Gray code, and interleave the bits.
  INLINE i64 key(const real* coordinates) const {
    u32 cells[FEATURES];
#pragma unroll
    for (int d = 0; d < FEATURES; d++) cells[d] = cell(d, coordinates[d]);
#pragma unroll
    for (int bit = BITS - 1; bit > 0; bit--) {
      const u32 below = (1u << bit) - 1;
#pragma unroll
      for (int d = 0; d < FEATURES; d++) {
        const bool reflects = cells[d] >> bit & 1;
        const u32 exchanged = reflects ? 0 : (cells[0] ^ cells[d]) & below;
        cells[d] ^= exchanged;
        cells[0] ^= reflects ? below : exchanged;
      }
    }
    i64 key = 0;
#pragma unroll
    for (int bit = BITS - 1; bit >= 0; bit--)
#pragma unroll
      for (int d = 0; d < FEATURES; d++) key = key << 1 | (cells[d] >> bit & 1);
#pragma unroll
    for (int shift = 1; shift < 64; shift *= 2) key ^= key >> shift;
    return key;
  }
};

// Writes the keys of each batch's rows, and then of its columns. `arguments.blocks` blocks share a batch.
template <class C>
INLINE void write_keys(const WalkArguments& arguments) {
  const Tree& tree = arguments.tree;
  const i64 batch = blockIdx.x / arguments.blocks, points = tree.rows + tree.columns;
  typename C::Exact::Parameters parameters;
  parameters.open(reals_of(arguments.exact.parameters, batch), 0);

  const auto coordinates_of = [&](i64 point) {
    Terms<C::FEATURES, 1> found;
    if (point < tree.rows) {
      typename C::Exact::Row row;
      row.open(reals_of(arguments.exact.rows, batch), point);
      C::RowCoordinates::evaluate(row, row, parameters, nullptr, 0, found);
    } else {
      const Pieces column = line_of(arguments.exact.columns, batch, point - tree.rows, C::Exact::COLUMN_WIDTH);
      C::ColumnCoordinates::evaluate(column, column, parameters, nullptr, 0, found);
    }
    return found;
  };
  const Grid<C::FEATURES> grid(coordinates_of(tree.rows + (2 * lane_number() + 1) * tree.columns / 64).values);
  const i64 first = blockIdx.x % arguments.blocks * blockDim.x + threadIdx.x;
#pragma unroll 1
  for (i64 point = first; point < points; point += arguments.blocks * blockDim.x)
    tree.keys[batch * points + point] = grid.key(coordinates_of(point).values) | (point < tree.rows ? 0 : COLUMN_KEY);
}
