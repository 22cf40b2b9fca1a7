// Writes the tasks of a dense launch on the device, since a CUDA graph could not capture a copy from the host.
#pragma once
#include "arguments.cuh"

// Lists one split's intervals, and the empty one that ends them.
//
// A review weighs a pair against what its row has gathered so far. Over sorted columns, that is almost nothing until
// the row's own neighbours come. So one unit of columns is first probed at the end of each of some equal segments, from
// coarse to fine, and the rest of the segments follow in order.
INLINE void list_intervals(const DenseSchedule& dense, int split, Interval* next) {
  constexpr int LEAST_UNITS = 4;  // in a segment
  i64 corner = dense.corner + split * dense.step, end = min(corner + dense.step, dense.end_column);
  for (int n = 0; dense.step == 0 && n <= split; n++) {
    corner = end;
    end = n + 1 < dense.splits ? end + (dense.end_column - end) / (3 * dense.unit) * dense.unit : dense.end_column;
  }
  const int last_unit = (end - 1 - corner) / dense.unit;
  const auto list = [&](int first_unit, int end_unit) {
    *next++ = {(int)max(corner + first_unit * dense.unit, dense.first_column),
               (int)min(corner + end_unit * dense.unit, end)};
  };
  int segments = dense.most_segments;
  while (segments * LEAST_UNITS > last_unit) segments /= 2;
  if (segments == 0) {
    list(0, last_unit + 1);
  } else {
    const auto probe = [&](int number) { return number * last_unit / segments; };
    list(0, 1);
    for (int stride = segments; stride > 0; stride /= 2)
      for (int n = stride; n <= segments; n += 2 * stride) list(probe(n), probe(n) + 1);
    for (int n = 0; n < segments; n++) list(probe(n) + 1, probe(n + 1));
  }
  *next = {0, 0};
}

extern "C" __global__ void schedule(const __grid_constant__ ScheduleArguments dense) {
  const i64 n = (i64)blockIdx.x * blockDim.x + threadIdx.x, count = dense.row_blocks * dense.splits;
  if (n >= count) return;
  const int split = dense.is_by_rows ? n % dense.splits : n / dense.row_blocks;
  const i64 row = dense.block_rows * (dense.is_by_rows ? n / dense.splits : n % dense.row_blocks);
  const int first_interval = split * 2 * (dense.most_segments + 1);
  dense.tasks[n] = {(int)row, (int)min(row + dense.block_rows, dense.rows), first_interval,
                    dense.is_shared ? 0 : split};
  if (row != 0) return;
  Interval* intervals = (Interval*)(dense.tasks + count) + first_interval;
  if (dense.over_budget && *dense.over_budget < 0)
    *intervals = {0, 0};
  else
    list_intervals(dense, split, intervals);
}
