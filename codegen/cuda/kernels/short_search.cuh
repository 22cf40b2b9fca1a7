// The direct engine's search for a few values of a scalar formula. A block is one warp, and each lane has one row.
//
// Among a few thousand columns, a row admits a new entry so often that some lane nearly always would. So the lanes take
// 32 columns at once, and mark those that may enter. Each then goes through its own, at its own pace.
#pragma once
#include "as_written.cuh"
#include "ranked.cuh"

template <class C>
struct ShortSearch {
  static_assert(C::COLUMNS % 32 == 0 && 32 % C::BATCH == 0, "a batch may pass the last column, but not the tile");
  static constexpr int WIDTH = C::Exact::COLUMN_WIDTH;
  typename C::Exact::Row row;
  typename C::Exact::Parameters parameters;
  SharedHeap<C::NAN_FIRST> best;
  real* values;  // at 32 columns, with the lanes interleaved

  // Evaluates `count` staged columns, and gives a bit for each that may enter.
  INLINE u32 mark(const real* lines, int count) const {
    const real worst = best.top.value();  // columns ascend, so one that equals it cannot enter
    u32 marked = 0;
#pragma unroll 1
    for (int q = 0; q < count; q += C::BATCH) {
      typename C::Terms terms[C::BATCH];
#pragma unroll
      for (int k = 0; k < C::BATCH; k++)
        C::Exact::evaluate(row, Line{lines + (q + k) * WIDTH}, parameters, nullptr, 0, terms[k]);
      u32 batch = 0;
#pragma unroll
      for (int k = 0; k < C::BATCH; k++) {
        values[32 * (q + k)] = terms[k].value(0);
        batch |= u32(!(terms[k].value(0) >= worst)) << k;
      }
      marked |= batch << q;
    }
    return marked & ~0u >> (32 - count);
  }

  INLINE void admit(u32 marked, int first_column) {
    for (; marked; marked &= marked - 1) {
      const int k = __ffs(marked) - 1;
      best.offer(values[32 * k], first_column + k);
    }
    __syncwarp();
  }
};

template <class C>
INLINE void reduce_block(const Arguments& arguments) {
  constexpr int WIDTH = C::Exact::COLUMN_WIDTH;
  extern __shared__ __align__(128) real staged[];
  const Assignment task(arguments.schedule);
  const auto fetch = [&](const Tile<C::COLUMNS>& tile) {
    const real* lines = reals_of(arguments.exact.columns, task.batch) + (i64)tile.first * WIDTH;
    __syncwarp();
    start_copy(shared_address(staged), (const char*)lines, tile.count() * WIDTH * sizeof(real), 32);
  };
  auto tile = Tile<C::COLUMNS>::first_of(task);
  fetch(tile);

  const int row = task.first_row + lane_number();
  ShortSearch<C> search;
  search.row.open(reals_of(arguments.exact.rows, task.batch), task.line(row));
  search.parameters.open(reals_of(arguments.exact.parameters, task.batch), 0);
  search.values = staged + C::COLUMNS * WIDTH + lane_number();
  search.best.open(task.schedule.output.k, staged + C::COLUMNS * WIDTH + 32 * 32);
  while (tile.exists()) {
    const auto next = tile.next(task);
    finish_copies(32);
#pragma unroll 1
    for (int q = 0; q < tile.count(); q += 32) {
      const u32 marked = search.mark(staged + q * WIDTH, min(tile.count() - q, 32));
      if (q + 32 >= tile.count()) fetch(next);  // it arrives while the heaps take the last columns
      search.admit(marked, tile.first + q);
    }
    tile = next;
  }
  const i64 line = (task.split * task.schedule.batches + task.batch) * task.schedule.rows + row;
  search.best.finish({task.schedule.output, line, row < task.end_row});
}
