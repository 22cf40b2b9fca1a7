// Builds the pattern of a ragged batch, and the tasks of any pattern, each in one launch (redux/runtime/sparsity.py).
#pragma once
#include "arguments.cuh"

INLINE i64 integer_at(const Integers& array, i64 line, int place = 0) {
  const i64 n = line * array.stride + place * array.inner_stride;
  return array.is_wide ? ((const i64*)array.data)[n] : ((const int*)array.data)[n];
}

// Joins the warp's counts, which are not negative, to a total or to a maximum.
template <bool IS_TOTAL>
INLINE void report(i64* word, unsigned long long count) {
  for (int distance = 16; distance; distance /= 2) {
    const unsigned long long other = __shfl_xor_sync(~0u, count, distance);
    count = IS_TOTAL ? count + other : max(count, other);
  }
  if (threadIdx.x % 32 == 0 && count)
    IS_TOTAL ? atomicAdd((unsigned long long*)word, count) : atomicMax((unsigned long long*)word, count);
}

// A thread takes one block of rows. It is valid if it starts where the one before ends, and has one interval.
extern "C" __global__ void build_ragged(const __grid_constant__ RaggedArguments given) {
  const i64 band = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  i64 height = 0, length = 0;
  bool is_valid = true;
  if (band < given.bands) {
    const i64 top = integer_at(given.blocks, band), bottom = integer_at(given.blocks, band, 1);
    const i64 first = integer_at(given.intervals, band), end = integer_at(given.intervals, band, 1);
    is_valid = top == (band ? integer_at(given.blocks, band - 1, 1) : 0) && top < bottom &&
               (band + 1 < given.bands || bottom == given.rows) && 0 <= first && first <= end && end <= given.columns &&
               (!given.ends.data || integer_at(given.ends, band) == band + 1);
    height = bottom - top, length = end - first;
    given.edges[band + 1] = bottom, given.starts[band] = 2 * band, given.lengths[band] = length;
    given.listed[2 * band] = {(int)first, (int)end};
  }
  report<true>(given.sizes, height * length), report<true>(given.sizes + 1, length);
  report<true>(given.sizes + 2, height), report<false>(given.sizes + 3, length);
  report<false>(given.sizes + 4, height), report<false>(given.sizes + 5, !is_valid);
}

// A thread writes one task. Band b has the tasks from edges[b] / divisor + spare · b on, which is room enough without a
// sum over the bands before it. A task that is left over has no rows and no columns.
extern "C" __global__ void list_tasks(const __grid_constant__ TaskArguments given) {
  const i64 n = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (n >= given.task_count) return;
  const auto first_task = [&](i64 band) { return (u32)given.edges[band] / (u32)given.divisor + given.spare * band; };
  i64 band = 0;
  for (i64 end = given.bands; band + 1 < end;) {
    const i64 middle = (band + end) / 2;
    (first_task(middle) <= n ? band : end) = middle;
  }
  const i64 top = given.edges[band], bottom = given.edges[band + 1];
  const i64 corner = top - top % given.alignment + (n - first_task(band)) * given.block_rows;
  const bool exists = corner < bottom;
  given.tasks[n] =
      exists ? Task{(int)max(corner, top), (int)min(corner + given.block_rows, bottom), (int)given.starts[band], 0}
             : Task{1, 1, (int)given.empty_interval, 0};
  if (given.lengths_of_tasks) given.lengths_of_tasks[n] = exists ? given.lengths[band] : 0;
}
