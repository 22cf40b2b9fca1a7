// The search for one smallest value, in a single pass: each lane keeps its two least lower bounds.
#pragma once
#include "finalists.cuh"
#include "sieve.cuh"

// A bound's last bits give way to its column's number in the tile, so a minimum carries that along.
template <class C>
struct LeastTwo {
  static constexpr u32 NUMBER = 31;
  float least = infinity(), second = infinity();  // a NaN stays in the first
  int corner = -1;

  INLINE void open(const Slot&) {}
  static INLINE float numbered(real low, int k) {
    const float rounded = IS_DOUBLE ? __double2float_rd(low) : low;
    return __uint_as_float(__float_as_uint(rounded) & ~NUMBER | k);
  }
  static INLINE float unnumbered(float low) {
    return __uint_as_float(__float_as_int(low) < 0 ? __float_as_uint(low) | NUMBER : __float_as_uint(low) & ~NUMBER);
  }
  INLINE void add(float low) { second = fminf(second, fmaxf(least, low)), least = op::least(least, low); }
};

template <class C>
struct Nearest : LowerBounds<C> {
  using Dots = typename Products<C>::Dots;
  using State = LeastTwo<C>;
  using Estimates<C>::share;

  INLINE Nearest(Share<C, typename C::Estimate>& share, const Arguments&, u32) : LowerBounds<C>{{share}} {}

  INLINE void take(Dots& dots, const real* table, const Tile<C::COLUMNS>& tile) {
    if (tile.count() == C::COLUMNS)
      take(dots, table, tile.corner(), ~0u);
    else
      take(dots, table, tile.corner(), columns_inside<C>(tile));
  }
  INLINE void take(Dots& dots, const real* table, int corner, u32 inside) {
    float before[C::ROWS];
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) before[r] = share.states[r].least;
#pragma unroll
    for (int k = 0; k < Dots::COLUMNS; k++)
#pragma unroll
      for (int r = 0; r < C::ROWS; r++)
        share.states[r].add(inside >> k & 1 ? State::numbered(this->at(dots, table, r, k), k) : (float)infinity());
#pragma unroll
    for (int r = 0; r < C::ROWS; r++)
      if (share.states[r].least < before[r]) share.states[r].corner = corner;
  }
  INLINE void expect(const Tile<C::COLUMNS>&) {}
  INLINE void record(const Tile<C::COLUMNS>&) {}

  INLINE void finish() {
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) {
      const auto [least, second, corner] = share.states[r];
      const Slot slot = share.slot(r);
      const int place = corner < 0 ? -1 : corner + Dots::column(__float_as_uint(least) & State::NUMBER);
      Finalist* finalists = (Finalist*)slot.output.first + 4 * slot.index;
      if (slot.writes) finalists[lane_number() % 4] = {State::unnumbered(least), State::unnumbered(second), place};
    }
  }
};
