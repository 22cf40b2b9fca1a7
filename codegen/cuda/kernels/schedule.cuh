// Writes the tasks of a dense launch. A copy from the host could not be captured in a CUDA graph.
#pragma once
#include "work.cuh"

// As in redux/runtime/cuda/schedule.py. The intervals follow the tasks.
struct Dense {
  Task* tasks;
  i64 rows, block_rows, row_blocks, first_column, end_column, corner, step, parts, is_shared, is_by_rows;
};

extern "C" __global__ void schedule(const __grid_constant__ Dense dense) {
  const i64 n = (i64)blockIdx.x * blockDim.x + threadIdx.x, count = dense.row_blocks * dense.parts;
  if (n >= count) return;
  const int part = dense.is_by_rows ? n % dense.parts : n / dense.row_blocks;
  const i64 row = dense.block_rows * (dense.is_by_rows ? n / dense.parts : n % dense.row_blocks);
  dense.tasks[n] = {(int)row, (int)min(row + dense.block_rows, dense.rows), 2 * part, dense.is_shared ? 0 : part};
  if (row > 0) return;
  Interval* intervals = (Interval*)(dense.tasks + count) + 2 * part;
  const i64 corner = dense.corner + part * dense.step;
  intervals[0] = {(int)max(corner, dense.first_column), (int)min(corner + dense.step, dense.end_column)};
  intervals[1] = {0, 0};
}
