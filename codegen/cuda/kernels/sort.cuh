// A stable merge sort of each batch's keys, which also gives their places before it.
//
// A pass merges each group of WAYS sorted runs. Every key finds its own place in the group, by a binary search in the
// other runs. So a pass is one launch with no scratch memory, and the first five take place within a block.
#pragma once
#include "cells.cuh"

constexpr u32 WAYS = 4, BLOCK_KEYS = 1024;

// Where a pass puts key number `own` of `count`. The length of a run is a power of two.
INLINE u32 merged_place(const i64* keys, u32 count, u32 own, u32 run) {
  const i64 corner = own & -(WAYS * (i64)run), key = keys[own];
  const u32 own_run = (own - corner) >> (__ffs(run) - 1);
  u32 place = own - own_run * run, found[WAYS - 1], ends[WAYS - 1];
  i64 limits[WAYS - 1];  // for each other run, the greatest key that would come before this one
#pragma unroll
  for (u32 n = 0; n < WAYS - 1; n++) {
    const bool is_later = n >= own_run;
    found[n] = min(corner + (n + is_later) * (i64)run, (i64)count);
    ends[n] = found[n] + min(count - found[n], run);
    limits[n] = key - is_later;
    place -= found[n];
  }
  for (u32 step = run; step; step /= 2) {
    u32 probes[WAYS - 1];
    i64 probed[WAYS - 1];  // all are loaded before any is compared, so that the loads overlap
#pragma unroll
    for (u32 n = 0; n < WAYS - 1; n++) {
      probes[n] = found[n] + min(ends[n] - found[n], step);
      probed[n] = (keys - 1)[probes[n]];
    }
#pragma unroll
    for (u32 n = 0; n < WAYS - 1; n++) found[n] = probed[n] <= limits[n] ? probes[n] : found[n];
  }
#pragma unroll
  for (u32 n = 0; n < WAYS - 1; n++) place += found[n];
  return place;
}

// Sorts each run of BLOCK_KEYS keys, with a thread for each. It may write over the keys that it reads.
extern "C" __global__ __launch_bounds__(BLOCK_KEYS) void sort_runs(const __grid_constant__ SortArguments arguments) {
  __shared__ i64 keys[BLOCK_KEYS];
  __shared__ u32 order[BLOCK_KEYS];
  if (is_called_off(arguments.verdict)) return;
  const u32 corner = blockIdx.x % (u32)arguments.blocks * BLOCK_KEYS, own = threadIdx.x;
  const u32 count = min((u32)arguments.length - corner, BLOCK_KEYS);
  const i64 at = blockIdx.x / (u32)arguments.blocks * arguments.length + corner + own;
  const bool is_live = own < count;
  if (is_live) keys[own] = arguments.keys[at], order[own] = corner + own;
#pragma unroll
  for (u32 run = 1; run < BLOCK_KEYS; run *= WAYS) {
    __syncthreads();
    const u32 read = min(own, count - 1), number = order[read], place = merged_place(keys, count, read, run);
    const i64 key = keys[read];
    __syncthreads();
    if (is_live) keys[place] = key, order[place] = number;
  }
  __syncthreads();
  if (is_live) arguments.sorted_keys[at] = keys[own], arguments.sorted_order[at] = order[own];
}

extern "C" __global__ __launch_bounds__(256, 4) void merge_runs(const __grid_constant__ SortArguments arguments) {
  const u32 own = blockIdx.x % (u32)arguments.blocks * blockDim.x + threadIdx.x;
  if (own >= arguments.length || is_called_off(arguments.verdict)) return;
  const i64 start = blockIdx.x / (u32)arguments.blocks * arguments.length;
  const i64* keys = arguments.keys + start;
  asm("" : "+l"(keys));  // or the batch's offset would be computed again for each load
  __builtin_assume(__isGlobal(keys));
  const i64 to = start + merged_place(keys, arguments.length, own, arguments.run);
  arguments.sorted_keys[to] = keys[own];
  arguments.sorted_order[to] = arguments.order[start + own];
}
