// The tiles of a second product (wide.cuh) that fp16's range may not serve.
//
// Split fp16 holds 40 bits below a row's largest scalar, and below a column's largest entry. That serves each entry of
// the result, unless an entry of a column is smaller still, or is 0 and so leaves the result to much smaller scalars.
// Such a column has a mark in its scale, which is otherwise a power of two (codegen/cuda/packing.py).
#pragma once
#include "review.cuh"

template <class C>
struct WideSums;

template <class C>
struct SmallEntries {
  using Dots = typename Products<C>::Dots;
  using Scalars = real[C::ROWS][Dots::COLUMNS];
  WideSums<C>& sums;
  Dots& dots;
  const real* table;

  // Bits of a column's scale, set by `SecondProduct` in packing.py: it has an entry too small for fp16; that is because
  // another entry is a spike, far above its feature's usual size; it has an entry of 0.
  static constexpr u32 HAS_TINY = 3, HAS_SPIKE = 2, HAS_ZERO = 0x80000000;

  // The marks of one group of the tile's columns. The quads of a warp cover all the groups.
  INLINE u32 marks() const {
    constexpr int GROUP = Stash<C, 1>::GROUP;
    const real* own = table + lane_number() / 4 % (Dots::COLUMNS / GROUP) * 4 * GROUP * C::Estimate::COLUMN_WIDTH;
    u32 bits = 0;
#pragma unroll
    for (int k = 0; k < GROUP; k++) bits |= __float_as_uint(sums.scale(dots, own, k));
    return bits & (HAS_TINY | HAS_ZERO);
  }

  INLINE bool is_feature(int c) const { return opaque(sums.thread.chunk) * C::CHUNK + c < C::RIGHT_SIZE; }

  // A feature of both signs needs only the digits of its typical size, which nothing but a spike can cost it.
  INLINE bool has_unsigned_below(const real (&limits)[C::ROWS]) const {
    const Pieces parameters = line_of(sums.arguments.outer.parameters, opaque(sums.thread.task.batch));
    bool is_below = false;
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) {
      Terms<1, 1> is_signed;
      C::Signs::evaluate(parameters, parameters, parameters, nullptr, opaque(sums.thread.chunk) * C::CHUNK + c,
                         is_signed);
#pragma unroll
      for (int r = 0; r < C::ROWS; r++)
        is_below |= is_feature(c) & !is_signed.value(0) & (fabs(sums.thread.states[r].recent[c]) < limits[r]);
    }
    return is_below;
  }

  // If fp16 would lose what an entry could feel, the warp multiplies on the ordinary units, and leaves nothing for the
  // warpgroup's tensor cores.
  INLINE void take(const Tile<C::COLUMNS>& tile, u32 list, Scalars& scalars, u32 (&flagged)[C::ROWS]) const {
    const u32 own_marks = marks();
    if (__builtin_expect(!__any_sync(~0u, own_marks), 1)) return;
    const bool has_tiny = __any_sync(~0u, own_marks & HAS_TINY);
    real limits[C::ROWS];  // an entry below its row's would feel the loss
    bool is_felt = false, fits[C::ROWS];
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) {
      if constexpr (C::IS_EXP_SUM) sums.raise_shift(r, scalars[r]);
      real largest = 0, least = infinity(), least_entry = infinity();
#pragma unroll
      for (int k = 0; k < Dots::COLUMNS; k++) {
        const real size = fabs(sums.exponential(r, scalars[r][k]) * sums.scale(dots, table, k));
        largest = op::least<-1>(largest, size), least = size > 0 ? fmin(least, size) : least;
      }
      largest = sum_of_lanes<4>(largest), fits[r] = largest < op::SCALABLE;
      const bool loses = __any_sync(~0u, has_tiny | (least < largest * 0x1p-21f));
#pragma unroll
      for (int c = 0; c < C::CHUNK; c++)
        if (is_feature(c)) least_entry = fmin(least_entry, fabs(sums.thread.states[r].recent[c]));
      limits[r] = loses ? largest * 0x1p-9f : 0;  // a run's tiles lose 2^-27 of their largest at most
      is_felt |= least_entry < limits[r];
      hold_back_loads();
    }
    if (!__any_sync(~0u, is_felt)) return;
    if (!__any_sync(~0u, own_marks & HAS_SPIKE || has_unsigned_below(limits))) return;

    using Stashed = Stash<C, 1>;
    const Stashed stash{list};
#pragma unroll
    for (int first = 0; first < Dots::COLUMNS; first += C::STASHED_GROUPS * Stashed::GROUP) {
      __syncwarp();
      Stashed::each([&](int n, int, int r, int k) {
        const real scalar = fits[r] ? sums.exponential(r, scalars[r][first + k]) : 0;
        stash.at(0, n) = scalar, sums.masses[r] += scalar, scalars[r][first + k] = sums.nothing();
      });
      __syncwarp();
      multiply_in_float(stash, tile.corner() + 4 * first);
    }
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) flagged[r] = fits[r] ? flagged[r] : ~0u;
  }

  // Multiplies the stashed scalars, whose columns start at `first_column`, with the unpacked right side. A round takes
  // the two that one lane has of eight.
  INLINE void multiply_in_float(const Stash<C, 1>& stash, int first_column) const {
    using Right = typename C::Right;
    constexpr int FEATURES = C::RIGHT_FEATURES, WIDTH = Right::COLUMN_WIDTH;
    const real* right =
        reals_of(sums.arguments.outer.columns, opaque(sums.thread.task.batch)) + (i64)first_column * WIDTH;
#pragma unroll
    for (int first = 0; first < C::CHUNK; first += FEATURES) {
      real totals[C::ROWS][FEATURES] = {};
#pragma unroll 1
      for (int round = 0; round < 8 * C::STASHED_GROUPS; round++) {
        const Stash<C, 1> own{stash.list + round / 4 % 2 * 32 * 16};
#pragma unroll
        for (int k = 0; k < 2; k++) {
          const Pieces line{right + (2 * round + k) * WIDTH};
          Terms<FEATURES, 1> entries;
          Right::evaluate(line, line, line, nullptr, opaque(sums.thread.chunk) * C::CHUNK + first, entries);
#pragma unroll
          for (int r = 0; r < C::ROWS; r++) {
            const real scalar = own.at(round / 8, own.number(0, r, k), lane_number() / 4 * 4 + round % 4);
#pragma unroll
            for (int c = 0; c < FEATURES; c++) totals[r][c] = fma(scalar, entries.values[c], totals[r][c]);
          }
        }
      }
#pragma unroll
      for (int n = 0; n < C::ROWS * FEATURES; n++)
        sums.thread.states[n / FEATURES].recent[first + n % FEATURES] += totals[n / FEATURES][n % FEATURES];
    }
  }
};
