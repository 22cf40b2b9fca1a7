// Before the pairs: the kernels that estimate centres and balances from a sample, and the one that computes what is
// hoisted, fills the tables and packs the products' sides. They all take the same arguments.
#pragma once
#include "cells.cuh"
#include "formats.cuh"
#include "memory.cuh"
#include "order.cuh"

constexpr int VISITING = 4;  // the side of the rows in a block's scratch memory (visits.cuh)

// How a side's lines follow its points: each in its place, as a search permutes them (order.cuh), by cells
// (cells.cuh), or each in its place but only one for every `stride`.
enum Numbering { AS_GIVEN, PERMUTED, BY_CELLS, STRIDED };

// Whether a pilot has decided against the pass that this preparation serves.
template <class Arguments>
INLINE bool is_needless(const Arguments& arguments) {
  return is_called_off(arguments.order.verdict) || (arguments.superseded && *arguments.superseded < 0);
}

// An array that the kernel does not write. The compiler may then load each entry once, and ahead of any store.
struct Constant {
  const real* values;
  INLINE real operator[](int k) const { return __ldg(values + k); }
};

// Statistics of a sample. A warp takes one feature of one batch, and its lanes take evenly spaced points. Over cells
// there is a line of statistics for each. They differ only in their centres, which come from the cells' own columns.
template <class Arguments, int LINES, int WIDTH>
struct Sample {
  const Arguments& arguments;
  i64 batch;
  int feature, line;

  INLINE Sample(const Arguments& arguments, int features) : arguments(arguments) {
    const i64 warp = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / 32;
    batch = warp / features / LINES, line = warp / features % LINES, feature = warp % features;
  }
  INLINE real* statistics(int cell) const { return (real*)reals_of(arguments.arrays[0], batch) + cell * WIDTH; }

  // A row and a column, of the same cell if it has any row.
  struct Pair {
    const Sample& sample;
    i64 row, column;
    int cell;
    INLINE const real* variable(int index, int size, int axes) const {
      return reals_of(sample.arguments.arrays[index], sample.batch) + (axes == ROW ? row : axes ? column : 0) * size;
    }
    INLINE const real* statistics() const { return sample.statistics(cell); }
  };
  static INLINE i64 spaced(i64 first, i64 end) { return first + (2 * lane_number() + 1) * (end - first) / 64; }

  INLINE Pair pair(bool is_centre) const {
    const i64 row_count = arguments.sides[ROW].points, column_count = arguments.sides[COLUMN].points;
    if constexpr (LINES == 1) return {*this, spaced(0, row_count), spaced(0, column_count), 0};
    const Sorted rows(arguments.order, batch, ROW), columns(arguments.order, batch, COLUMN);
    const Interval among = is_centre ? columns.of_cell(line) : Interval{0, columns.count};
    const i64 column = min(spaced(among.first, among.end), column_count - 1);
    const int cell = is_centre ? line : columns.cell(column);
    const i64 row = min(spaced(rows.of_cell(cell).first, rows.of_cell(cell).end), row_count - 1);
    return {*this, rows.original(row), columns.original(column), cell};
  }

  static INLINE real median(real value) { return ranked_of_lanes(value, 16); }
  static INLINE real has_both_signs(real value) { return __any_sync(~0u, value < 0) & __any_sync(~0u, value > 0); }
  // The mean of log2 |value| over the finite values other than 0; NaN if there is none.
  static INLINE float typical_exponent(real value) {
    const bool counts = value != 0 && fabs(value) <= LARGEST;
    return sum_of_lanes<32>(counts ? logb(value) + real(0.5) : 0) / __popc(__ballot_sync(~0u, counts));
  }
  static INLINE real balance(real left, real right) {
    const float exponent = (typical_exponent(right) - typical_exponent(left)) / 2, most = logb(op::SCALABLE);
    return exponent == exponent ? ldexp(real(1), (int)rintf(fmaxf(-most, fminf(exponent, most)))) : 1;
  }
};

// LANES lanes share a point, and stride over its features. The padding of a tile repeats the last point, and so do
// the lanes past the end: every lane of a warp takes part in its shuffles.
template <class Arguments, int AXES, int LANES, Numbering NUMBERING>
struct Point {
  const Arguments& arguments;
  i64 batch;
  u32 position, number;      // in the tables, and among the variables' points
  u32 sorted = 0, cell = 0;  // over cells: the position in their order, and the cell about whose centre it is taken

  INLINE Point(const Arguments& arguments) : arguments(arguments) {
    const Side& side = arguments.sides[AXES];
    const i64 line =
        min(((blockIdx.x - side.first_block) * blockDim.x + threadIdx.x) / LANES, side.batches * side.padded - 1);
    batch = side.batches == 1 ? 0 : line / side.padded;
    position = line - batch * side.padded;
    if constexpr (NUMBERING == STRIDED) position = sampled(position, side.stride, AXES);
    number = min((i64)position, side.points - 1);
    if constexpr (NUMBERING == PERMUTED) number = column_at(number, side.points);
    if constexpr (NUMBERING == BY_CELLS) {
      const Sorted points(arguments.order, batch, AXES);
      cell = points.cell(number), number = points.original(number);
    }
  }
  // A row on a visit.
  INLINE Point(const Arguments& arguments, i64 batch, int line, int sorted, u32 number, int cell)
      : arguments(arguments), batch(batch), position(line), number(number), sorted(sorted), cell(cell) {}

  INLINE const real* variable(int index, int size, int axes) const {
    return reals_of(arguments.arrays[index], batch) + (axes ? (i64)number * size : 0);
  }
  INLINE char* output(int index) const { return (char*)bytes_of(arguments.arrays[index], batch); }
  INLINE const real* statistics(int width) const { return (const real*)output(0) + cell * width; }
  INLINE const real* tabulated(int index, int size, int axes) const {
    return (const real*)output(index) + (axes ? (i64)sorted * size : 0);
  }

  template <int OUTPUT, int WIDTH>
  INLINE void tabulate(int k, real value) const {
    ((real*)output(OUTPUT))[(i64)position * WIDTH + k] = value;
  }
  template <int OUTPUT, int WIDTH>
  INLINE void tabulate_transposed(int k, real value) const {
    ((real*)output(OUTPUT))[Transposed<WIDTH>::index(AXES == VISITING ? position : number, k)] = value;
  }
  template <int OUTPUT, int WIDTH>
  INLINE void tabulate_tiled(int k, real value) const {
    ((real*)output(OUTPUT))[Tiled<WIDTH>::index(position, k)] = value;
  }

  // Stores feature k of a product's side, where k counts over all the products.
  template <int OUTPUT, class Format, int PLANES, int POINTS, int STEPS, int PLANE = -1>
  INLINE void pack(int k, real value) const {
    char* tile = output(OUTPUT) + (i64)(position / POINTS) * plane_offset<POINTS, PLANES>(STEPS);
    store_packed<Format, PLANES, POINTS, PLANE>(tile, position % POINTS, k, value);
  }

  // Stores feature k of a second product's factor, where columns are the depth. Features are placed so that each lane
  // of a quad receives a whole chunk, and columns so that the first product's registers serve as they lie.
  template <int OUTPUT, class Format, int PLANES, int COLUMNS, int CHUNK, int CHUNKS>
  INLINE void pack_factor(u32 k, real value) const {
    constexpr int BYTES = sizeof(typename Format::Stored), WIDTH = 4 * CHUNK;
    const u32 c = k % CHUNK, j = position % COLUMNS;
    char* tile = output(OUTPUT) + ((i64)(position / COLUMNS) * (CHUNKS / 4) + k / WIDTH) *
                                      plane_offset<WIDTH, PLANES>(COLUMNS * BYTES / STEP_BYTES);
    const u32 depth = BYTES == 8 ? j / 8 * 8 + j % 2 * 4 + j % 8 / 2 : j;
    store_packed<Format, PLANES, WIDTH>(tile, layout::column(k / CHUNK, c), depth, value);
  }
};
