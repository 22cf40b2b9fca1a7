// The direct engine: each thread evaluates the formula as written, for its rows against every column.
#pragma once
#include "as_written.cuh"

// Evaluates this thread's rows against COUNT consecutive columns, and updates their states.
template <class C, int COUNT>
INLINE void take_columns(ThreadState<C, typename C::Exact>& thread, const real* lines, int first_column) {
  typename C::Terms terms[C::ROWS][COUNT];
#pragma unroll
  for (int k = 0; k < COUNT; k++) {
    const Line column{lines + k * C::Exact::COLUMN_WIDTH};
#pragma unroll
    for (int r = 0; r < C::ROWS; r++)
      C::Exact::evaluate(thread.rows[r], column, thread.parameters, nullptr, thread.first_feature(), terms[r][k]);
  }
#pragma unroll
  for (int r = 0; r < C::ROWS; r++) add_terms<C>(thread, r, terms[r], first_column);
}

// Takes the `count` columns of a tile, from number `first` on, whose lines lie at `lines`.
template <class C>
struct InBatches {
  ThreadState<C, typename C::Exact>& thread;

  INLINE void operator()(const real* lines, int first, int count) const {
    constexpr i64 WIDTH = C::Exact::COLUMN_WIDTH;
    int q = 0;
#pragma unroll 1
    for (; q + C::BATCH <= count; q += C::BATCH) take_columns<C, C::BATCH>(thread, lines + q * WIDTH, first + q);
#pragma unroll 1
    for (; C::BATCH > 1 && q < count; q++) take_columns<C, 1>(thread, lines + q * WIDTH, first + q);
  }
};

// Stages each tile of the task for `take`, which is like `InBatches`. The warp's rows start at `warp_row`. With
// WATCHES, it returns whether all of this thread's sums were finite.
template <class C, bool WATCHES, class Take>
INLINE bool take_tiles(ThreadState<C, typename C::Exact>& thread, const Tables& tables, int warp_row, Take take) {
  constexpr int WIDTH = C::Exact::COLUMN_WIDTH;
  extern __shared__ __align__(128) real staged[];

  const Assignment& task = thread.task;
  bool is_finite = true;
  auto unflushed = Tile<C::COLUMNS>::first_of(task);
  for (auto tile = unflushed; tile.exists();) {
    const real* lines = reals_of(tables.columns, task.batch) + (i64)tile.first * WIDTH;
    const int first = tile.first, count = tile.count();
    if constexpr (C::STAGES_COLUMNS) {
      __syncthreads();
      start_copy(shared_address(staged), (const char*)lines, count * WIDTH * sizeof(real), blockDim.x);
      finish_copies(blockDim.x);
      lines = staged;
    }
    tile = tile.next(task);
    if (warp_row >= task.end_row) continue;
    take(lines, first, count);
    if (!tile.template starts_run<C::FLUSH_TILES>()) continue;
    if constexpr (C::HAS_GUARDED_FORM) retake_guarded<C>(thread, reals_of(tables.columns, task.batch), unflushed, tile);
    if constexpr (WATCHES)
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) is_finite &= thread.states[r].is_finite();
    thread.flush();
    unflushed = tile;
  }
  thread.finish();
  return is_finite;
}

template <class C>
INLINE int first_row_of_warp(const Assignment& task) {
  return task.first_row + layout::direct_row(C::ROWS, warp_number(), 0, 0);
}

template <class C>
INLINE void take_task(const Assignment& task, const Tables& tables) {
  const int warp_row = first_row_of_warp<C>(task);
  ThreadState<C, typename C::Exact> thread(task, tables, warp_row + lane_number(), blockIdx.y);
  take_tiles<C, false>(thread, tables, warp_row, InBatches<C>{thread});
}

template <class C>
INLINE void reduce_block(const Arguments& arguments) {
  take_task<C>(Assignment(arguments.schedule), arguments.exact);
}
