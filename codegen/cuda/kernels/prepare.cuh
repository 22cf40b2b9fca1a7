// Before the pairs: the kernels that estimate centres and balances from a sample, and the one that computes what is
// hoisted, fills the tables and packs the products' sides. They all take the same arguments.
#pragma once
#include "formats.cuh"
#include "memory.cuh"
#include "order.cuh"

// Statistics of a sample. A warp takes one feature of one batch, and its lanes take evenly spaced points.
template <class Arguments>
struct Sample {
  const Arguments& arguments;
  i64 batch;
  int feature;

  INLINE Sample(const Arguments& arguments, int features) : arguments(arguments) {
    const i64 warp = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / 32;
    batch = warp / features, feature = warp % features;
  }
  INLINE const real* variable(int index, int size, int axes) const {
    const i64 number = (2 * lane_number() + 1) * arguments.sides[axes].points / 64;
    return reals_of(arguments.arrays[index], batch) + number * size;
  }
  INLINE real* statistics() const { return (real*)reals_of(arguments.arrays[0], batch); }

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
// the lanes past the end: every lane of a warp takes part in its shuffles. The columns of a search are permuted.
template <class Arguments, int AXES, int LANES, bool IS_PERMUTED>
struct Point {
  const Arguments& arguments;
  i64 batch;
  u32 position, number;

  INLINE Point(const Arguments& arguments) : arguments(arguments) {
    const Side& side = arguments.sides[AXES];
    const i64 line =
        min(((blockIdx.x - side.first_block) * blockDim.x + threadIdx.x) / LANES, side.batches * side.padded - 1);
    batch = side.batches == 1 ? 0 : line / side.padded;
    position = line - batch * side.padded;
    number = min((i64)position, side.points - 1);
    if constexpr (IS_PERMUTED) number = column_at(number, side.points);
  }

  INLINE const real* variable(int index, int size, int axes) const {
    return reals_of(arguments.arrays[index], batch) + (axes ? (i64)number * size : 0);
  }
  INLINE char* output(int index) const { return (char*)bytes_of(arguments.arrays[index], batch); }
  INLINE const real* statistics() const { return (const real*)output(0); }

  template <int OUTPUT, int WIDTH>
  INLINE void tabulate(int k, real value) const {
    ((real*)output(OUTPUT))[(i64)position * WIDTH + k] = value;
  }
  template <int OUTPUT, int WIDTH>
  INLINE void tabulate_transposed(int k, real value) const {
    ((real*)output(OUTPUT))[k * arguments.sides[AXES].points + number] = value;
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
    char* tile =
        output(OUTPUT) + ((i64)(position / COLUMNS) * (CHUNKS / 4) + k / WIDTH) * WIDTH * COLUMNS * PLANES * BYTES;
    const u32 depth = BYTES == 8 ? j / 8 * 8 + j % 2 * 4 + j % 8 / 2 : j;
    store_packed<Format, PLANES, WIDTH>(tile, layout::column(k / CHUNK, c), depth, value);
  }
};
