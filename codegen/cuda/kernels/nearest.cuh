// The search for one smallest value, in a single pass: each lane finds its least lower bound, and the next.
#pragma once
#include "filter_mainloop.cuh"

// A row's state: the least and the second least of a lane's lower bounds.
//
// A lane's columns form a grid: groups of SEATS, and a seat in the group. Two columns differ in one or the other, so
// the minima of the groups and of the seats hold both answers, for little more than two comparisons a pair.
template <class C>
struct LeastTwo {
  static constexpr int SEATS = C::COLUMNS == 128 ? 16 : C::COLUMNS < 32 ? 4 : 8;
  static constexpr u32 NUMBER = 3;  // masks a minimum's last bits, which hold its group's number
  float seats[SEATS];               // a NaN stays in its seat
  float least = infinity(), second = infinity();
  int corner = -1;  // the first column of the tile that holds the least group

  INLINE void open(const Slot&) {
#pragma unroll
    for (int s = 0; s < SEATS; s++) seats[s] = infinity();
  }

  INLINE void add(const float (&lows)[SEATS], int number) {
    float group = lows[0];
#pragma unroll
    for (int s = 0; s < SEATS; s++) {
      seats[s] = op::least(seats[s], lows[s]);
      group = s ? fminf(group, lows[s]) : group;
    }
    group = __uint_as_float(__float_as_uint(group) & ~NUMBER | number);
    second = fminf(second, fmaxf(least, group));
    least = fminf(least, group);
  }

  INLINE Candidate candidate() const {
    const u32 bits = __float_as_uint(second);
    float low = infinity(), others = __uint_as_float(second < 0 ? bits | NUMBER : bits & ~NUMBER);
    int seat = 0;
#pragma unroll
    for (int s = 0; s < SEATS; s++) {
      others = op::least(others, fmaxf(low, seats[s]));
      seat = seats[s] < low ? s : seat;
      low = op::least(low, seats[s]);
    }
    const int k = (__float_as_uint(least) & NUMBER) * SEATS + seat;
    return {low, others, corner < 0 ? -1 : corner + Products<C>::Dots::column(k)};
  }
};

template <class C>
struct Nearest : ScalarEstimates<C> {
  using Dots = typename Products<C>::Dots;
  using Estimates<C>::thread;
  static constexpr int SEATS = LeastTwo<C>::SEATS;

  INLINE Nearest(ThreadState<C, typename C::Estimate>& thread, const Arguments& arguments, u32)
      : ScalarEstimates<C>{{thread, arguments}} {}

  INLINE void take(Dots& dots, const real* table, const Tile<C::COLUMNS>& tile) {
    if (tile.count() == C::COLUMNS)
      take(dots, table, tile.corner(), ~0u);
    else
      take(dots, table, tile.corner(), columns_inside<C>(tile));
  }
  INLINE void take(Dots& dots, const real* table, int corner, u32 inside) {
    float before[C::ROWS];
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) before[r] = thread.states[r].least;
#pragma unroll
    for (int first = 0; first < Dots::COLUMNS; first += SEATS)
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) {
        float lows[SEATS];
#pragma unroll
        for (int s = 0; s < SEATS; s++) {
          const real low = this->at(dots, table, r, first + s);
          lows[s] = inside >> (first + s) & 1 ? IS_DOUBLE ? __double2float_rd(low) : low : LARGEST_FLOAT;
        }
        thread.states[r].add(lows, first / SEATS);
      }
#pragma unroll
    for (int r = 0; r < C::ROWS; r++)
      if (thread.states[r].least < before[r]) thread.states[r].corner = corner;
  }

  INLINE void finish() {
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) {
      const Slot slot = thread.slot(r);
      if (slot.writes)
        ((Candidate*)slot.output.first)[4 * slot.index + lane_number() % 4] = thread.states[r].candidate();
    }
  }
};
