// The direct engine's search for a few values of a scalar formula. A block is one warp, and each lane has one row.
//
// Among a few thousand columns, a row admits a new entry so often that some lane nearly always would. So the lanes take
// 32 columns at once, and mark those that may enter. Each then goes through its own, at its own pace.
#pragma once
#include "as_written.cuh"
#include "ranked.cuh"

template <class C>
INLINE void reduce_block(const Arguments& arguments) {
  static_assert(C::COLUMNS % 32 == 0 && 32 % C::BATCH == 0, "a batch may pass the last column, but not the tile");
  constexpr int WIDTH = C::Exact::COLUMN_WIDTH;
  extern __shared__ __align__(128) real staged[];
  real* const values = staged + C::COLUMNS * WIDTH + lane_number();  // of 32 columns, with the lanes interleaved

  const Assignment task(arguments.schedule);
  const int number = task.first_row + lane_number();
  typename C::Exact::Row row;
  typename C::Exact::Parameters parameters;
  row.open(reals_of(arguments.exact.rows, task.batch), task.line(number));
  parameters.open(reals_of(arguments.exact.parameters, task.batch), 0);
  SharedHeap<C::NAN_FIRST> best(task.schedule.output.k, staged + C::COLUMNS * WIDTH + 32 * 32);

  for (auto tile = Tile<C::COLUMNS>::first_of(task); tile.exists(); tile = tile.next(task)) {
    const real* lines = reals_of(arguments.exact.columns, task.batch) + (i64)tile.first * WIDTH;
    __syncwarp();
    start_copy(shared_address(staged), (const char*)lines, tile.count() * WIDTH * sizeof(real), 32);
    finish_copies(32);
#pragma unroll 1
    for (int first = 0; first < tile.count(); first += 32) {
      const int count = min(tile.count() - first, 32);
      const real worst = best.top.value();  // columns ascend, so one that equals it cannot enter
      u32 marked = 0;
#pragma unroll 1
      for (int q = 0; q < count; q += C::BATCH) {
        typename C::Terms terms[C::BATCH];
#pragma unroll
        for (int k = 0; k < C::BATCH; k++)
          C::Exact::evaluate(row, Line{staged + (first + q + k) * WIDTH}, parameters, nullptr, 0, terms[k]);
        u32 batch = 0;
#pragma unroll
        for (int k = 0; k < C::BATCH; k++) {
          values[32 * (q + k)] = terms[k].value(0);
          batch |= u32(!(terms[k].value(0) >= worst)) << k;
        }
        marked |= batch << q;
      }
      for (marked &= ~0u >> (32 - count); marked; marked &= marked - 1) {
        const int k = __ffs(marked) - 1;
        best.offer(values[32 * k], tile.first + first + k);
      }
      __syncwarp();
    }
  }
  const i64 line = (task.split * task.schedule.batches + task.batch) * task.schedule.rows + number;
  best.finish({task.schedule.output, line, number < task.end_row});
}
