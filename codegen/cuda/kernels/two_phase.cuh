// A wide sum as written, with each pair's folds, scalars and stored vectors computed once for all of its features.
//
// All the warps of a block have the same rows. In a tile's first phase they divide its columns, and leave what each
// pair shares in shared memory. In the second they divide the result's chunks, and each goes through all the columns.
#pragma once
#include "as_written.cuh"

template <class C>
struct TwoPhases {
  static constexpr int BLOCK_ROWS = 32 * C::ROWS, WIDTH = C::Exact::COLUMN_WIDTH;
  using Columns = Tile<C::COLUMNS>;
  ThreadState<C, typename C::Exact>& thread;
  const real* lines;  // of the columns
  real* shared;       // the line of this lane's first row, for the tile's first column

  INLINE real* line(int r, int column) const { return shared + (column * BLOCK_ROWS + 32 * r) * C::LINE; }

  INLINE void share(const Columns& tile, int warp) const {
#pragma unroll 1
    for (int q = warp * C::FIRST_BATCH; q < tile.count(); q += C::WARPS * C::FIRST_BATCH) {
      Pieces columns[C::FIRST_BATCH];
#pragma unroll
      for (int k = 0; k < C::FIRST_BATCH; k++)
        columns[k] = {lines + (i64)min(tile.first + q + k, tile.end() - 1) * WIDTH};
      C::First::evaluate(thread.rows, columns, thread.parameters, line(0, q));
    }
  }

  template <int COUNT>
  INLINE void take(const Columns& tile, int q) const {
#pragma unroll
    for (int k = q; k < q + COUNT; k++) {
      const Pieces column{lines + (i64)(tile.first + k) * WIDTH};
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) {
        typename C::Terms terms[1];
        C::Exact::evaluate(thread.rows[r], column, thread.parameters, line(r, k), thread.chunk, terms[0]);
        add_terms<C>(thread, r, terms, tile.first + k);
      }
    }
  }
  INLINE void take(const Columns& tile) const {
    int q = 0;
#pragma unroll 1
    for (; q + C::BATCH <= tile.count(); q += C::BATCH) take<C::BATCH>(tile, q);
#pragma unroll 1
    for (; C::BATCH > 1 && q < tile.count(); q++) take<1>(tile, q);
  }
};

template <class C>
INLINE void reduce_block(const Arguments& arguments) {
  extern __shared__ __align__(128) real pairs[];
  const Assignment task(arguments.schedule);
  const int warp = warp_number(), first_chunk = blockIdx.y * C::WARPS * C::TURNS + warp;
  const int end_chunk = min(first_chunk + C::WARPS * C::TURNS, C::CHUNKS);
  // A warp with no chunk opens the last one again, which is its own block's, before any warp adds to it.
  ThreadState<C, typename C::Exact> thread(task, arguments.exact, task.first_row + lane_number(),
                                           min(first_chunk, C::CHUNKS - 1));
  const TwoPhases<C> phases{thread, reals_of(arguments.exact.columns, task.batch), pairs + lane_number() * C::LINE};
  if constexpr (C::TURNS > 1)
    for (thread.chunk = first_chunk + C::WARPS; thread.chunk < end_chunk; thread.chunk += C::WARPS)
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) thread.states[r].open(thread.slot(r));

  auto unflushed = Tile<C::COLUMNS>::first_of(task);
  for (auto tile = unflushed; tile.exists();) {
    __syncthreads();
    phases.share(tile, warp);
    __syncthreads();
    const auto next = tile.next(task);
    const bool flushes = C::TURNS > 1 || next.template starts_run<C::FLUSH_TILES>();
#pragma unroll 1
    for (int chunk = first_chunk; chunk < end_chunk; chunk += C::WARPS) {
      thread.chunk = chunk;
      phases.take(tile);
      if (!flushes) continue;
      if constexpr (C::HAS_GUARDED_FORM) retake_guarded<C>(thread, phases.lines, unflushed, next);
      thread.flush();
    }
    if (flushes) unflushed = next;
    tile = next;
  }
}
