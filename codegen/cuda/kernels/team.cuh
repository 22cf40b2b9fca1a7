// A team's walk over the tiles of a sum.
#pragma once
#include "wide.cuh"

// No estimate trusts a NaN, so that is the product of the columns outside a ragged tile.
template <class C>
INLINE void blank_outside(typename Products<C>::Dots& dots, const Tile<C::COLUMNS>& tile) {
  const u32 inside = columns_inside<C>(tile);
#pragma unroll
  for (int k = 0; k < Products<C>::Dots::COLUMNS; k++)
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) dots.at(0, r, k) = inside >> k & 1 ? dots.at(0, r, k) : not_a_number();
}

template <class C, class Feed>
INLINE void walk_team(const typename C::Arguments& arguments, const Assignment& task, Feed& feed, u32 shared,
                      int warp) {
  using L = Layout<C>;
  const int team = warp / 4, first_row = L::first_row(task, warp);
  const int chunk = L::FACTOR_BYTES ? blockIdx.y * 4 + lane_number() % 4 : blockIdx.y;
  const typename C::template Multiplier<C> products(L::packed_rows(arguments, task, team));
  Share<C, typename C::Estimate> share(task, arguments.estimate, first_row, chunk);
  typename C::template Finisher<C> finisher{{share, arguments}};
  typename C::template Finisher<C>::Repaired repaired;
  finisher.open();
  Reviews<C> reviews;
  History<C> history;
  const u32 own_list = shared + L::LISTS + warp * L::LIST_BYTES;

  for (auto tile = Tile<C::COLUMNS>::first_of(task); tile.exists();) {
    typename Products<C>::Dots dots;
    const u32 stage = products.take(dots, feed, team);
    if (tile.count() < C::COLUMNS) blank_outside<C>(dots, tile);
    const real* table = L::table(arguments, task, tile, stage);
    u32 open[C::ROWS] = {};
    const bool is_reviewed = reviews.is_due(finisher, dots, table, history);
    finisher.take(tile, dots, table, stage + L::FACTOR, own_list, history, is_reviewed, open);
    feed.release_tail();

    if (Repair<C>::is_needed(open)) {
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) open[r] &= share.is_live(r) ? columns_inside<C>(tile) : 0;
      reviews.note(is_reviewed, history, open);
      Repair<C> list(arguments, task, tile, own_list, share.first_row);
      while (Repair<C>::is_needed(open)) list.list(open), finisher.repair(list, repaired);
    } else {
      reviews.note_none_open(is_reviewed);
    }
    const int previous = tile.first;
    tile = tile.next(task);
    if (tile.template starts_run<C::SETTLE_TILES>(previous)) finisher.settle(repaired), share.settle();
  }
  share.finish();
}
