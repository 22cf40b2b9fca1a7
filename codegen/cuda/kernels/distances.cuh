// The geometry of cells: squared distances to their centres, and the extents of their shells (docs/cells.md).
#pragma once
#include "cells.cuh"
#include "memory.cuh"

static_assert(CELLS == 64 && SHELLS == 32, "a lane takes two cells, or one shell");
constexpr int GROUP = 8;   // points whose distances a warp takes at once
constexpr int UNIT = 128;  // columns: every tile's width divides this

// Extents and boxes have a value of each field for each node: for the shells of every cell, and then for the cells.
// Every field is a maximum over the node's columns, and a minimum is stored as the maximum of the negatives.
constexpr int CELL_NODES = CELLS * SHELLS, NODES = CELL_NODES + CELLS;
// The fields of the extents. Field PLANES + I bounds |y - its centre|² - |y - centre I|².
enum { INNER_RADIUS, OUTER_RADIUS, PLANES, EXTENTS = PLANES + CELLS };

INLINE real greater(real a, real b) { return op::least<-1>(a, b); }

// The maximum over a warp. A NaN wins.
INLINE real greatest_of_lanes(real value) {
  fold::max all{value};
  fold::join<32>(all);
  return all.result();
}

// A shell is a run of whole units, except where its cell ends. The last shells of a cell may be empty.
INLINE int shell_start(Interval cell, int shell) {
  const int corner = cell.first & -UNIT, step = (cell.end - corner + UNIT * SHELLS - 1) / (UNIT * SHELLS) * UNIT;
  return min(max((i64)corner + (i64)shell * step, (i64)cell.first), (i64)cell.end);
}

// Bounds on a true squared distance, from the computed one. They leave room for the roundings of a few more operations.
struct Rounding {
  static constexpr real TINY = IS_DOUBLE ? 0x1p-1000 : 0x1p-120;
  real share;
  INLINE Rounding(int features) : share((features + 16) * real(IS_DOUBLE ? 0x1p-52 : 0x1p-23)) {}
  INLINE real below(real square) const { return greater(square * (1 - share) - TINY, 0); }
  INLINE real above(real square) const { return square * (1 + share) + TINY; }
};

// The squared distances from GROUP points to all the centres. Lane l has those to centres 2 l and 2 l + 1.
// One that is not far below overflow is NaN.
struct Distances {
  struct alignas(16) Staged {
    real points[GROUP];
  };
  struct alignas(2 * sizeof(real)) Pair {
    real centres[2];
  };
  real to[GROUP][2] = {};

  // point(p) gives the first feature of point p, and the others lie `stride` apart. `staged` has 32 entries.
  template <class Point>
  INLINE Distances(Point point, int stride, int features, const real* centres, Staged* staged) {
    const real* lines[GROUP];
#pragma unroll
    for (int p = 0; p < GROUP; p++) lines[p] = point(p);
    const Pair* own = (const Pair*)centres + lane_number();
#pragma unroll 1
    for (int first = 0; first < features; first += 32) {
      Staged loaded;
#pragma unroll
      for (int p = 0; p < GROUP; p++) loaded.points[p] = lines[p][min(first + lane_number(), features - 1) * stride];
      __syncwarp();
      staged[lane_number()] = loaded;
      __syncwarp();
      const int count = min(features - first, 32);
#pragma unroll 8
      for (int k = 0; k < count; k++) add(staged[k], own[(first + k) * 32]);
    }
#pragma unroll
    for (int n = 0; n < 2 * GROUP; n++)
      to[n / 2][n % 2] = to[n / 2][n % 2] < LARGEST / 8 ? to[n / 2][n % 2] : not_a_number();
  }

  INLINE void add(Staged feature, Pair centre) {
#pragma unroll
    for (int n = 0; n < 2 * GROUP; n++) {
      const real difference = feature.points[n / 2] - centre.centres[n % 2];
      to[n / 2][n % 2] = fma(difference, difference, to[n / 2][n % 2]);
    }
  }
};

// In every lane, the entry for one cell of what the lanes hold two of.
INLINE real of_cell(const real (&own)[2], int cell) { return __shfl_sync(~0u, cell % 2 ? own[1] : own[0], cell / 2); }

// One batch of the cells' arrays.
struct Geometry {
  const Cells& cells;
  i64 batch = blockIdx.y;

  INLINE const real* point(int axes, u32 number) const {
    const Operand& table = axes == ROW ? cells.coordinates.rows : cells.coordinates.columns;
    return reals_of(table, batch) + (i64)number * cells.features;
  }
  INLINE real* centres() const { return cells.centres + batch * cells.features * CELLS; }
  INLINE real* gaps() const { return cells.gaps + batch * CELLS * CELLS; }
  INLINE real* extents(int field) const { return cells.extents + (batch * EXTENTS + field) * NODES; }
  INLINE Sorted sorted(int axes) const { return {cells.order, batch, axes}; }

  template <int WARPS, class Point>
  INLINE Distances distances(Point point, const real* centres, int stride = 1) const {
    __shared__ Distances::Staged staged[WARPS][32];
    return {point, stride, (int)cells.features, centres, staged[threadIdx.x / 32]};
  }
};
