// A team's walk over the tiles of a task, on either tensor-core engine.
#pragma once
#include "wide.cuh"

struct Engine {
  static INLINE constexpr int row_offset(int r) { return r / 2 * LAYER_ROWS + r % 2 * 8; }
};

// No estimate trusts a NaN, so that is the product of the columns outside a ragged tile. Returns those inside.
template <class C>
INLINE u32 blank_outside(typename Products<C>::Dots& dots, const Tile<C::COLUMNS>& tile) {
  using Dots = typename Products<C>::Dots;
  u32 inside = ~0u >> (32 - Dots::COLUMNS);
  if (tile.count() == C::COLUMNS) return inside;
  const u32 skipped = tile.first - tile.corner(), count = tile.count();
#pragma unroll
  for (int k = 0; k < Dots::COLUMNS; k++) {
    if (Dots::column(k) - skipped < count) continue;
    inside &= ~(1u << k);
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) dots.at(0, r, k) = not_a_number();
  }
  return inside;
}

// `warp` counts among the warps of all the teams.
template <class C, class Feed>
INLINE void reduce_team(const Arguments& arguments, const Assignment& task, Feed& feed, u32 shared, int warp) {
  using L = Layout<C>;
  const int team = warp / 4, first_row = (L::first_team(task) + team) * L::TEAM_ROWS + warp % 4 * 16 + lane_number() / 4;
  const int chunk = C::FACTOR_BYTES ? blockIdx.y * 4 + lane_number() % 4 : blockIdx.y;
  const Products<C> products(L::packed_rows(arguments, task, team));
  Share<C, typename C::Estimate> share(task, arguments.estimate, first_row, chunk);
  typename C::template Finisher<C> finisher{share};

  for (auto tile = Tile<C::COLUMNS>::first_of(task); tile.exists();) {
    typename Products<C>::Dots dots;
    const u32 stage = products.take(dots, feed, team), inside = blank_outside<C>(dots, tile);
    const real* table = C::STAGES_COLUMNS ? at_shared<real>(stage + L::TABLE)
                                          : arguments.estimate.columns.reals(task.batch) +
                                                (i64)tile.corner() * C::Estimate::COLUMN_WIDTH;
    u32 open[C::ROWS] = {};
    finisher.take(dots, table, stage + L::FACTOR, open);
    feed.release();

    if (Repair<C>::is_needed(open)) {
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) open[r] &= share.is_live(r) ? inside : 0;
      Repair<C> list(arguments, task, shared + L::LISTS + warp * C::LIST_BYTES, first_row, tile.corner());
      while (Repair<C>::is_needed(open)) list.list(open), finisher.repair(list);
    }
    tile = tile.next(task);
    if (share.ends_run(tile)) finisher.settle(arguments.outer), share.settle();
  }
  share.finish();
}
