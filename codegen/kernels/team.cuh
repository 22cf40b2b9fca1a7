// A team's walk over the tiles of a task, on either tensor-core engine.
#pragma once
#include "wide.cuh"

struct Engine {
  static INLINE constexpr int row_offset(int r) { return r / 2 * LAYER_ROWS + r % 2 * 8; }
};

// A bit for each of this thread's columns that the tile holds.
template <class C>
INLINE u32 columns_inside(const Tile<C::COLUMNS>& tile) {
  using Dots = typename Products<C>::Dots;
  const auto before = [](int column) {
    const int count = column / 8 * 2 + min(max(column % 8 - Dots::column(0), 0), 2);
    return (u32)((1ull << count) - 1);
  };
  return before(tile.end() - tile.corner()) & ~before(tile.first - tile.corner());
}

// No estimate trusts a NaN, so that is the product of the columns outside a ragged tile.
template <class C>
INLINE void blank_outside(typename Products<C>::Dots& dots, const Tile<C::COLUMNS>& tile) {
  const u32 inside = columns_inside<C>(tile);
#pragma unroll
  for (int k = 0; k < Products<C>::Dots::COLUMNS; k++)
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) dots.at(0, r, k) = inside >> k & 1 ? dots.at(0, r, k) : not_a_number();
}

// `warp` counts among the warps of all the teams.
template <class C, class Feed>
INLINE void reduce_team(const Arguments& arguments, const Assignment& task, Feed& feed, u32 shared, int warp) {
  using L = Layout<C>;
  const int team = warp / 4,
            first_row = (L::first_team(task) + team) * L::TEAM_ROWS + warp % 4 * 16 + lane_number() / 4;
  const int chunk = C::FACTOR_BYTES ? blockIdx.y * 4 + lane_number() % 4 : blockIdx.y;
  const Products<C> products(L::packed_rows(arguments, task, team));
  Share<C, typename C::Estimate> share(task, arguments.estimate, first_row, chunk);
  typename C::template Finisher<C> finisher{share};

  for (auto tile = Tile<C::COLUMNS>::first_of(task); tile.exists();) {
    typename Products<C>::Dots dots;
    const u32 stage = products.take(dots, feed, team);
    if (tile.count() < C::COLUMNS) blank_outside<C>(dots, tile);
    const real* table = C::STAGES_COLUMNS ? at_shared<real>(stage + L::TABLE)
                                          : arguments.estimate.columns.reals(task.batch) +
                                                (i64)tile.corner() * C::Estimate::COLUMN_WIDTH;
    u32 open[C::ROWS] = {};
    finisher.take(dots, table, stage + L::FACTOR, open);
    feed.release_tail();

    if (Repair<C>::is_needed(open)) {
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) open[r] &= share.is_live(r) ? columns_inside<C>(tile) : 0;
      Repair<C> list(arguments, task, tile, shared + L::LISTS + warp * C::LIST_BYTES, share.first_row);
      while (Repair<C>::is_needed(open)) list.list(open), finisher.repair(list);
    }
    const int previous = tile.first;
    tile = tile.next(task);
    if (tile.template starts_run<C::SETTLE_TILES>(previous)) finisher.settle(arguments.outer), share.settle();
  }
  share.finish();
}
