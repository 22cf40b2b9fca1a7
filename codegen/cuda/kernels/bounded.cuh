// The direct engine for a sum that has a bounded form (formulas/accuracy/bounded.py). A block takes that form if all
// its rows and columns allow it, and else the formula as written. C::Form has the constants of the former.
#pragma once
#include "direct.cuh"
#include "exponentials.cuh"

// The configuration under which the bounded form is evaluated.
template <class C, class Form = typename C::Form>
struct Bounded : C {
  using Exact = typename Form::Formula;
  using Terms = typename Form::Terms;
  static constexpr int ROWS = Form::ROWS, BATCH = Form::BATCH, LANES = Form::FEATURES ? 4 : 1;
  static constexpr int FLUSH_TILES = LANES * C::FLUSH_TILES, WARP_ROWS = ROWS * 32 / LANES;
  static constexpr bool HAS_WEIGHT = Form::HAS_WEIGHT, IS_GUARDED = false, HAS_GUARDED_FORM = false;
  static INLINE constexpr int row_offset(int r) { return r * 32 / LANES; }
};

// Whether none of the block's rows and columns is marked by NaN.
template <class Form>
INLINE bool is_within_bounds(const Assignment& task, const Tables& tables) {
  const auto sum = [&](const Operand& table, int width, int offset, int first, int end) {
    real marks = 0;
#pragma unroll 4
    for (int n = first + threadIdx.x; n < end; n += blockDim.x)
      marks += __ldg(reals_of(table, task.batch) + (i64)n * width + offset);
    return marks;
  };
  if (!Tile<1>::first_of(task).exists()) return false;  // a walk has taken the pairs, and the tables are not filled
  real marks = sum(tables.rows, Form::Formula::ROW_WIDTH, Form::ROW, task.first_row, task.end_row);
  if (!__syncthreads_and(marks == marks)) return false;
  for (int n = task.first_interval;; n++) {
    const Interval columns = task.schedule.intervals[n];
    if (columns.first >= columns.end) return __syncthreads_and(marks == marks);
    marks += sum(tables.columns, Form::Formula::COLUMN_WIDTH, Form::COLUMN, columns.first, columns.end);
  }
}

// Evaluates a thread's rows against its share of COUNT groups of 8 columns, of which only the first `count` exist.
template <class C, int COUNT>
INLINE void take_groups(ThreadState<C, typename C::Exact>& thread, const Exponentials<C>& exponentials,
                        const real* lines, int count = 8 * COUNT) {
  repeat<COUNT>([&](auto group) {
    const auto line = [&](int column) {
      column += 8 * group.value;
      return lines + (count < 8 * COUNT ? min(column, count - 1) : column) * C::Exact::COLUMN_WIDTH;
    };
    exponentials.each(line, [&](int r, int column, real exponential) {
      typename C::Terms terms;
      C::Exact::evaluate(thread.rows[r], Line{line(column)}, thread.parameters, &exponential, 0, terms);
      thread.states[r].offer(terms, count == 8 * COUNT || 8 * group.value + column < count);
    });
  });
}

// Reduces some of each warp's rows, from `first_row` on, and returns whether all of this thread's sums were finite.
template <class C>
INLINE bool take_rows(const Assignment& task, const Tables& tables, int first_row) {
  ThreadState<C, typename C::Exact> thread(task, tables, first_row + lane_number() / C::LANES, 0);
  if constexpr (C::Form::FEATURES == 0) {
    return take_tiles<C, true>(thread, tables, first_row, InBatches<C>{thread});
  } else {
    const Exponentials<C> exponentials(thread, tables);
    return take_tiles<C, true>(thread, tables, first_row, [&](const real* lines, int, int count) {
      constexpr int WIDTH = C::Exact::COLUMN_WIDTH, GROUPS = C::BATCH / 2;
      int q = 0;
#pragma unroll 1
      for (; q + 8 * GROUPS <= count; q += 8 * GROUPS) take_groups<C, GROUPS>(thread, exponentials, lines + q * WIDTH);
#pragma unroll 1
      for (; q < count; q += 8) take_groups<C, 1>(thread, exponentials, lines + q * WIDTH, min(count - q, 8));
    });
  }
}

template <class C>
INLINE void reduce_block(const BoundedArguments& arguments) {
  const Assignment task(arguments.schedule);
  if (is_within_bounds<typename C::Form>(task, arguments.bounded)) {
    bool is_finite = true;  // it is not if a weight needs the guards
#pragma unroll 1
    for (int row = 0; row < 32 * C::ROWS; row += Bounded<C>::WARP_ROWS)
      is_finite &= take_rows<Bounded<C>>(task, arguments.bounded, first_row_of_warp<C>(task) + row);
    if (__syncthreads_and(is_finite)) return;
  }
  take_task<C>(task, arguments.exact);
}
