// Sorts short lists of pairs (lists.cuh) by their columns. A warp takes a list, and an entry's place is the number of
// lower columns in it.
#pragma once
#include "lists.cuh"

extern "C" __global__ void sort_lists(const __grid_constant__ ListArguments arguments) {
  const i64 line = (i64)blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  if (line >= arguments.lines) return;
  const i64 start = arguments.offsets[line];
  const int count = arguments.offsets[line + 1] - start;
  const Listed* __restrict__ list = (const Listed*)arguments.entries + start;
  for (int n = threadIdx.x % 32; n < count; n += 32) {
    const Listed own = list[n];
    int place = 0;
#pragma unroll 8
    for (int other = 0; other < count; other++) place += list[other].column < own.column;
    arguments.columns[start + place] = own.column, arguments.weights[start + place] = own.weight;
  }
}
