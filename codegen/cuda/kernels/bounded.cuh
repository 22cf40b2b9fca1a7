// The direct engine for a sum that has a bounded form (formulas/accuracy/bounded.py). A block takes that form if all
// its rows and columns allow it, and else the formula as written.
#pragma once
#include "direct.cuh"

// The configuration under which direct.cuh evaluates the bounded form.
template <class C>
struct Bounded : C {
  using Exact = typename C::BoundedFormula;
  using Terms = typename C::BoundedTerms;
  static constexpr int BATCH = C::BOUNDED_BATCH;
  static constexpr bool HAS_WEIGHT = C::BOUNDED_HAS_WEIGHT, IS_GUARDED = false, HAS_GUARDED_FORM = false;
};

// Whether the terms are finite for each of the block's rows with one column, and for each column with one row.
template <class C>
INLINE bool is_within_bounds(const Assignment& task, const Tables& tables) {
  const ThreadState<C, typename C::Exact> thread = direct_thread<C>(task, tables);
  Sum<C> sum;
  const auto add = [&](int r, int j) {
    typename C::Terms terms;
    const Pieces column{reals_of(tables.columns, task.batch) + (i64)j * C::Exact::COLUMN_WIDTH};
    C::Exact::evaluate(thread.rows[r], column, thread.parameters, nullptr, 0, terms);
    sum.offer(terms, true);
  };
  auto tile = Tile<C::COLUMNS>::first_of(task);
  if (!tile.exists()) return false;
#pragma unroll
  for (int r = 0; r < C::ROWS; r++) add(r, tile.first);
  if (!__syncthreads_and(sum.is_finite())) return false;
#pragma unroll 1
  for (; tile.exists(); tile = tile.next(task))
#pragma unroll 2
    for (int j = tile.first + threadIdx.x; j < tile.end(); j += blockDim.x) add(0, j);
  return __syncthreads_and(sum.is_finite());
}

template <class C>
INLINE void reduce_block(const BoundedArguments& arguments) {
  const Assignment task(arguments.schedule);
  // A mask can hide a point from the test, and a weight can need the guards. The sums then show it.
  if (is_within_bounds<Bounded<C>>(task, arguments.bounded) &&
      __syncthreads_and(take_task<Bounded<C>, true>(task, arguments.bounded)))
    return;
  take_task<C>(task, arguments.exact);
}
