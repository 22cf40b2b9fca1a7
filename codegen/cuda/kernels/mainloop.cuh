// The mainloop of a sum, for one warpgroup. For each tile it takes the products, lets the epilogue (narrow.cuh or
// wide.cuh) add the pairs whose estimates suffice, and repairs the flagged ones.
#pragma once
#include "wide.cuh"

template <class... Configs>
struct Riders {};

// Masks out-of-range columns with NaN, which fails every accuracy test.
template <class C>
INLINE void blank_outside(typename Products<C>::Dots& dots, const Tile<C::COLUMNS>& tile) {
  const u32 inside = columns_inside<C>(tile);
#pragma unroll
  for (int k = 0; k < Products<C>::Dots::COLUMNS; k++)
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) dots.at(0, r, k) = inside >> k & 1 ? dots.at(0, r, k) : not_a_number();
}

// Calls loop(take, settle, flush_before) with one sum's three steps on a tile. `take` reduces the tile's products, and
// alone may read its stage. `settle` repairs the flagged pairs. `flush_before` flushes the sums as a run starts.
// The sum's variables are no struct, since those that a loop indexes would take all the others to memory with them.
template <class C, class Loop>
INLINE void with_sum(const Arguments& arguments, const Assignment& task, int first_row, u32 list, Loop loop) {
  using L = Layout<C>;
  const int chunk = C::LANES == 1 ? blockIdx.y * 4 + lane_number() % 4 : blockIdx.y;
  ThreadState<C, typename C::Estimate> thread(task, arguments.estimate, first_row, chunk);
  typename C::template Epilogue<C> epilogue{{thread, arguments}};
  typename C::template Epilogue<C>::Repaired repaired;
  if constexpr (!C::BY_CELLS) epilogue.open();
  epilogue.raise_floors();
  Reviews<C> reviews;
  History<C> history;
  u32 flagged[C::ROWS];
  bool is_reviewed;

  const auto take = [&](const Tile<C::COLUMNS>& tile, typename Products<C>::Dots& dots, u32 stage) {
    const real* table = L::table(arguments, task, tile, stage);
#pragma unroll
    for (u32& columns : flagged) columns = 0;
    is_reviewed = reviews.is_due(epilogue, tile, dots, table, history);
    epilogue.take(tile, dots, table, stage + L::FACTOR, list, history, is_reviewed, flagged);
  };
  const auto settle = [&](const Tile<C::COLUMNS>& tile) {
    if (Repair<C>::is_needed(flagged)) {
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) flagged[r] &= thread.is_live(r) ? columns_inside<C>(tile) : 0;
      reviews.note(is_reviewed, history, flagged);
      Repair<C> repair(arguments, task, tile, list, thread.first_row);
      while (Repair<C>::is_needed(flagged)) {
        repair.list(flagged);
        epilogue.repair(repair, repaired);
      }
      epilogue.raise_floors();
    } else {
      reviews.note_none_flagged(is_reviewed);
    }
  };
  const auto flush_before = [&](const Tile<C::COLUMNS>& tile) {
    if (!tile.template starts_run<C::FLUSH_TILES>()) return;
    epilogue.flush(repaired);
    thread.flush();
  };
  loop(take, settle, flush_before);
  thread.finish();
}

// Like `with_sum`, with steps that serve all the riders of a sum (formulas/analysis/riders.py) from number N on. Where
// several blocks share the features of the carrier's result, the first block takes the riders.
template <int N, class Given, class Loop>
INLINE void with_riders(Riders<>, const Given&, int, u32, Loop loop) {
  const auto nothing = [](auto&&...) {};
  loop(nothing, nothing, nothing);
}
template <int N, class Rider, class... Others, class Given, class Loop>
INLINE void with_riders(Riders<Rider, Others...>, const Given& arguments, int first_row, u32 list, Loop loop) {
  Assignment task(arguments.riders[N].schedule);
  const bool is_taken = blockIdx.y == 0;
  if (!is_taken) task.first_row = task.end_row;
  with_sum<Rider>(arguments.riders[N], task, first_row, list, [&](auto take, auto settle, auto flush_before) {
    with_riders<N + 1>(Riders<Others...>{}, arguments, first_row, list, [&](auto takes, auto settles, auto flushes) {
      loop(
          [&](const auto& tile, auto& dots, u32 stage) {
            if (is_taken) take(tile, dots, stage), takes(tile, dots, stage);
          },
          [&](const auto& tile) {
            if (is_taken) settle(tile), settles(tile);
          },
          [&](const auto& tile) { flush_before(tile), flushes(tile); });
    });
  });
}

template <class C, class Pipeline>
INLINE void mainloop(const typename C::Arguments& arguments, const Assignment& task, Pipeline& pipeline, u32 shared,
                     int warp) {
  using L = Layout<C>;
  const int warpgroup = warp / 4, first_row = L::first_row(task, warp);
  const typename C::template Multiplier<C> products(L::packed_rows(arguments, task, warpgroup));
  const u32 list = shared + L::LISTS + warp * L::LIST_BYTES;
  with_sum<C>(arguments, task, first_row, list, [&](auto take, auto settle, auto flush_before) {
    with_riders<0>(typename C::Riders{}, arguments, first_row, list, [&](auto takes, auto settles, auto flushes) {
      for (auto tile = Tile<C::COLUMNS>::first_of(task); tile.exists();) {
        typename Products<C>::Dots dots;
        const u32 stage = products.take(dots, pipeline, warpgroup);
        if (tile.count() < C::COLUMNS) blank_outside<C>(dots, tile);
        takes(tile, dots, stage), take(tile, dots, stage);
        pipeline.release_tail();
        settle(tile), settles(tile);
        tile = tile.next(task);
        flush_before(tile), flushes(tile);
      }
    });
  });
}
