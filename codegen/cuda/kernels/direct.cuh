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

template <class C>
INLINE ThreadState<C, typename C::Exact> direct_thread(const Assignment& task, const Tables& tables) {
  return {task, tables, task.first_row + layout::direct_row(C::ROWS, warp_number(), lane_number(), 0), (int)blockIdx.y};
}

// Reduces a block's task. With WATCHES, it returns whether all of this thread's sums were finite.
template <class C, bool WATCHES = false>
INLINE bool take_task(const Assignment& task, const Tables& tables) {
  constexpr int WIDTH = C::Exact::COLUMN_WIDTH;
  extern __shared__ __align__(128) real staged[];

  const int warp_row = task.first_row + layout::direct_row(C::ROWS, warp_number(), 0, 0);
  auto thread = direct_thread<C>(task, tables);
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
    int q = 0;
#pragma unroll 1
    for (; q + C::BATCH <= count; q += C::BATCH) take_columns<C, C::BATCH>(thread, lines + (i64)q * WIDTH, first + q);
#pragma unroll 1
    for (; C::BATCH > 1 && q < count; q++) take_columns<C, 1>(thread, lines + (i64)q * WIDTH, first + q);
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
INLINE void reduce_block(const Arguments& arguments) {
  take_task<C>(Assignment(arguments.schedule), arguments.exact);
}
