// The mainloop of a sum, for one warpgroup. For each tile it takes the products, lets the epilogue (narrow.cuh or
// wide.cuh) add the pairs whose estimates suffice, and repairs the flagged ones.
#pragma once
#include "wide.cuh"

// Masks out-of-range columns with NaN, which fails every accuracy test.
template <class C>
INLINE void blank_outside(typename Products<C>::Dots& dots, const Tile<C::COLUMNS>& tile) {
  const u32 inside = columns_inside<C>(tile);
#pragma unroll
  for (int k = 0; k < Products<C>::Dots::COLUMNS; k++)
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) dots.at(0, r, k) = inside >> k & 1 ? dots.at(0, r, k) : not_a_number();
}

template <class C, class Pipeline>
INLINE void mainloop(const typename C::Arguments& arguments, const Assignment& task, Pipeline& pipeline, u32 shared,
                     int warp) {
  using L = Layout<C>;
  const int warpgroup = warp / 4, first_row = L::first_row(task, warp);
  const int chunk = L::FACTOR_BYTES ? blockIdx.y * 4 + lane_number() % 4 : blockIdx.y;
  const typename C::template Multiplier<C> products(L::packed_rows(arguments, task, warpgroup));
  ThreadState<C, typename C::Estimate> thread(task, arguments.estimate, first_row, chunk);
  typename C::template Epilogue<C> epilogue{{thread, arguments}};
  typename C::template Epilogue<C>::Repaired repaired;
  if constexpr (!C::BY_CELLS) epilogue.open();
  epilogue.raise_floors();
  Reviews<C> reviews;
  History<C> history;
  const u32 own_list = shared + L::LISTS + warp * L::LIST_BYTES;

  for (auto tile = Tile<C::COLUMNS>::first_of(task); tile.exists();) {
    typename Products<C>::Dots dots;
    const u32 stage = products.take(dots, pipeline, warpgroup);
    if (tile.count() < C::COLUMNS) blank_outside<C>(dots, tile);
    const real* table = L::table(arguments, task, tile, stage);
    u32 flagged[C::ROWS] = {};
    const bool is_reviewed = reviews.is_due(epilogue, tile, dots, table, history);
    epilogue.take(tile, dots, table, stage + L::FACTOR, own_list, history, is_reviewed, flagged);
    pipeline.release_tail();

    if (Repair<C>::is_needed(flagged)) {
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) flagged[r] &= thread.is_live(r) ? columns_inside<C>(tile) : 0;
      reviews.note(is_reviewed, history, flagged);
      Repair<C> list(arguments, task, tile, own_list, thread.first_row);
      while (Repair<C>::is_needed(flagged)) {
        list.list(flagged);
        epilogue.repair(list, repaired);
      }
      epilogue.raise_floors();
    } else {
      reviews.note_none_flagged(is_reviewed);
    }
    tile = tile.next(task);
    if (tile.template starts_run<C::FLUSH_TILES>()) {
      epilogue.flush(repaired);
      thread.flush();
    }
  }
  thread.finish();
}
