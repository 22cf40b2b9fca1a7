// One level of a search (order.cuh): lists the columns whose lower bounds do not rule them out, for rank.cuh.
// The output holds each row's best values so far. Only the last of them is read, so k need not be compiled in.
#pragma once
#include "order.cuh"
#include "filter_mainloop.cuh"

// What a column must beat: the last of a row's best.
template <class C>
struct Threshold {
  real value = -infinity();
  u32 column = 0;

  INLINE void open(const Slot& slot) {
    if (!slot.writes) return;
    const i64 last = (slot.index + 1) * slot.output.k - 1;
    value = ((const real*)slot.output.first)[last], column = ((const i64*)slot.output.second)[last];
    if (C::NAN_FIRST && value != value && column != ~0u) value = -infinity();
  }
  INLINE void resume(const Slot& slot, real) { open(slot); }
};

// Shifts in a bit that says whether the margin is negative. A float32 result that is NaN has no sign.
INLINE u32 push_sign(u32 bits, real margin) {
  return IS_DOUBLE ? 2 * bits + (margin < 0) : __funnelshift_l(__float_as_uint(margin), bits, 1);
}

// A block whose rows have all overflowed leaves them to the next filter.
template <class C>
INLINE bool is_idle(const FilterArguments& arguments, const Assignment& task) {
  bool is_full = true;
  for (int row = task.first_row + threadIdx.x; row < task.end_row; row += blockDim.x)
    is_full &= arguments.counts[(task.batch * task.schedule.rows + row) * C::CHUNKS + blockIdx.y] > arguments.capacity;
  return __syncthreads_and(is_full);
}

// The epilogue of a filter. A pair's estimate is its margin: the row's threshold less the pair's lower bound.
template <class C>
struct Filter : ScalarEstimates<C> {
  using Dots = typename Products<C>::Dots;
  using Estimates<C>::thread;
  // Survivors wait in a warp's queue, so that its lanes share the latency of their atomic additions.
  struct Survivors {
    u32 row, first_permuted, columns;
  };
  static constexpr int FLUSHED = 24;  // the queue is emptied once it holds so many
  static_assert((32 + 32 * C::ROWS) * sizeof(Survivors) <= C::Shared::LIST_BYTES, "a warp's queue fits");

  const FilterArguments& arguments;
  Survivors* queue;
  int queued = 0;
  u32 ties_end[C::ROWS], ruled_out[C::ROWS];

  INLINE Filter(ThreadState<C, typename C::Estimate>& thread, const FilterArguments& arguments, u32 list)
      : ScalarEstimates<C>{{thread, arguments}}, arguments(arguments), queue(at_shared<Survivors>(list)) {
#pragma unroll
    for (int r = 0; r < C::ROWS; r++)
      ties_end[r] =
          arguments.level < 0 ? ~0u : permuted_after(thread.states[r].column, arguments.columns, arguments.level);
  }

  // The lowest column wins a tie, so past the threshold's own column the threshold drops by one ulp.
  INLINE void expect(const Tile<C::COLUMNS>& tile) {
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) {
      real& threshold = thread.states[r].value;
      if (tile.first >= ties_end[r]) threshold = nextafter(threshold, -infinity()) + 0, ties_end[r] = ~0u;
      ruled_out[r] = ~0u;
    }
  }

  INLINE void take(Dots& dots, const real* table, const Tile<C::COLUMNS>&) {
#pragma unroll
    for (int k = 0; k < Dots::COLUMNS; k++)
#pragma unroll
      for (int r = 0; r < C::ROWS; r++)
        ruled_out[r] = push_sign(ruled_out[r], this->at(dots, table, r, k, thread.states[r].value));
  }

  INLINE void record(const Tile<C::COLUMNS>& tile) {
    u32 all = ~0u;
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) all &= ruled_out[r];
    if (__all_sync(~0u, all == ~0u)) return;
    const u32 inside = tile.count() < C::COLUMNS ? columns_inside<C>(tile) : ~0u;
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) {
      const u32 columns = __brev(~ruled_out[r]) >> (32 - Dots::COLUMNS) & (thread.is_idle(r) ? 0 : inside);
      const u32 lanes = __ballot_sync(~0u, columns);
      if (columns)
        queue[queued + __popc(lanes & ((1u << lane_number()) - 1))] = {(u32)thread.row(r),
                                                                       (u32)tile.corner() + Dots::column(0), columns};
      queued += __popc(lanes);
    }
    if (queued >= FLUSHED) finish();
  }

  INLINE void finish() {
    const Assignment& task = thread.task;
    __syncwarp();
#pragma unroll 1
    for (int n = lane_number(); n < queued; n += 32) {
      auto [row, first_permuted, columns] = queue[n];
      if (row < task.first_row || row >= task.end_row) continue;
      const i64 line = (task.batch * task.schedule.rows + row) * C::CHUNKS + thread.chunk;
      u32* survivors = arguments.survivors + line * arguments.capacity;
#pragma unroll 1
      for (u32 at = atomicAdd(arguments.counts + line, __popc(columns)); columns && at < arguments.capacity; at++) {
        const int k = __ffs(columns) - 1;
        survivors[at] = first_permuted + layout::column(0, k), columns &= columns - 1;
      }
    }
    __syncwarp();
    queued = 0;
  }
};
