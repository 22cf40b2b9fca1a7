// The first pass of a search that has no levels: upper bounds on some of each row's smallest values, with no pair
// evaluated.
//
// A row's columns take turns at its seats, each of which keeps the least upper bound that it has seen. Different seats
// hold different columns, so the K-th least seat is a threshold for the K-th smallest value.
#pragma once
#include "filter_mainloop.cuh"

template <class C>
struct Seats {
  static constexpr int COUNT = C::COLUMNS < 64 ? C::COLUMNS / 4 : 16;  // the seats that one lane has of a row
  float highs[COUNT];

  INLINE void open(const Slot&) {
#pragma unroll
    for (float& high : highs) high = infinity();
  }
  INLINE void resume(const Slot& slot, real) { open(slot); }
};

// The output has a row's seats side by side, for each of its `k` splits.
template <class C>
struct Seating : ScalarEstimates<C> {
  using Dots = typename Products<C>::Dots;
  using Estimates<C>::thread;
  static constexpr int COUNT = Seats<C>::COUNT;

  INLINE Seating(ThreadState<C, typename C::Estimate>& thread, const Arguments& arguments, u32)
      : ScalarEstimates<C>{{thread, arguments}} {}

  INLINE void take(Dots& dots, const real* table, const Tile<C::COLUMNS>& tile) {
    const u32 inside = columns_inside<C>(tile);
#pragma unroll
    for (int k = 0; k < Dots::COLUMNS; k++)
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) {
        const real high = this->at(dots, table, r, k);
        float& seat = thread.states[r].highs[k % COUNT];
        seat = inside >> k & 1 ? fminf(seat, IS_DOUBLE ? __double2float_ru(high) : high) : seat;
      }
  }

  INLINE void finish() {
    const Assignment& task = thread.task;
    const Output& output = task.schedule.output;
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) {
      if (!thread.is_live(r)) continue;
      const i64 line = (task.batch * task.schedule.rows + thread.row(r)) * output.k + task.split;
      real* seats = (real*)__builtin_assume_aligned((real*)output.first + (line * 4 + lane_number() % 4) * COUNT, 16);
#pragma unroll
      for (int s = 0; s < COUNT; s++) seats[s] = fmin(seats[s], real(thread.states[r].highs[s]));
    }
  }
};
