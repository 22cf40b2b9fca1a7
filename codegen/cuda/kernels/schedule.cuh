// Writes the tasks of a dense launch. A copy from the host could not be captured in a CUDA graph.
#pragma once
#include "tasks.cuh"

// As in redux/runtime/cuda/schedule.py. The intervals follow the tasks.
struct Dense {
  Task* tasks;
  i64 rows, block_rows, row_blocks, first_column, end_column, corner, step, splits, is_shared, is_by_rows;
};

extern "C" __global__ void schedule(const __grid_constant__ Dense dense) {
  const i64 n = (i64)blockIdx.x * blockDim.x + threadIdx.x, count = dense.row_blocks * dense.splits;
  if (n >= count) return;
  const int split = dense.is_by_rows ? n % dense.splits : n / dense.row_blocks;
  const i64 row = dense.block_rows * (dense.is_by_rows ? n / dense.splits : n % dense.row_blocks);
  dense.tasks[n] = {(int)row, (int)min(row + dense.block_rows, dense.rows), 2 * split, dense.is_shared ? 0 : split};
  if (row > 0) return;
  Interval* intervals = (Interval*)(dense.tasks + count) + 2 * split;
  const i64 corner = dense.corner + split * dense.step;
  intervals[0] = {(int)max(corner, dense.first_column), (int)min(corner + dense.step, dense.end_column)};
  intervals[1] = {0, 0};
}
