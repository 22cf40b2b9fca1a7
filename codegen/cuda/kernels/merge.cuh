// Merges the splits of a sum's output into its state (redux/runtime/states.py), whatever the formula.
#pragma once
#include "arguments.cuh"

// `lanes` neighbouring threads take one feature of one line, and divide its splits. Those past the end repeat the last.
extern "C" __global__ void merge(const __grid_constant__ MergeArguments arguments) {
  const int lanes = arguments.lanes, lane = threadIdx.x % lanes;
  const i64 lines = arguments.lines, width = arguments.width;
  const i64 entry = min(((i64)blockIdx.x * blockDim.x + threadIdx.x) / lanes, lines * width - 1);
  const i64 line = entry / width, c = entry - line * width, s = arguments.shift_count > 1 ? c : 0;
  const auto shift_of = [&](i64 split) {
    return arguments.shifts[(split * lines + line) * arguments.shift_stride + s];
  };

  real shift = -LARGEST;
  if (arguments.shift_count) {
    for (i64 split = lane; split < arguments.splits; split += lanes) shift = op::least<-1>(shift, shift_of(split));
    for (int distance = lanes / 2; distance; distance /= 2)
      shift = op::least<-1>(shift, __shfl_xor_sync(~0u, shift, distance));
    if (lane == 0 && c == s) arguments.merged_shifts[line * arguments.shift_count + s] = shift;
  }
  double total = 0;
#pragma unroll 4
  for (i64 split = lane; split < arguments.splits; split += lanes) {
    double own = 0;
    for (i64 block = 0, at = (split * lines + line) * arguments.stride + c; block < arguments.blocks;
         block++, at += width)
      own += arguments.are_doubles ? ((const double*)arguments.totals)[at] : ((const float*)arguments.totals)[at];
    total += arguments.shift_count ? own * ::exp(op::sub_shift(shift_of(split), shift)) : own;
  }
  for (int distance = lanes / 2; distance; distance /= 2) total += __shfl_xor_sync(~0u, total, distance);
  if (lane == 0) arguments.merged[entry] = total;
}
