// Points in the order of their cells (docs/cells.md), as every kernel reads that order.
#pragma once
#include "arguments.cuh"

constexpr int ROW = 1, COLUMN = 2;  // the axes of formulas/graph.py
// A key holds whether its point is a row, then its cell, and in its low word what orders the points of a cell.
constexpr i64 ROW_KEY = i64(1) << 40;
constexpr int SPARE_CELL = CELLS;  // the cell of the columns that a search can do without

// A sum's host does not wait for the pilot's verdict. The kernels that it launches return if the cells do not pay.
INLINE bool is_called_off(const int* verdict) { return verdict && *verdict >= 0; }

INLINE u32 mixed(u32 bits) {
  bits = (bits ^ bits >> 16) * 0x9e3779b1u;
  bits = (bits ^ bits >> 15) * 0x85ebca6bu;
  return bits ^ bits >> 13;
}

// The point that stands for `stride` consecutive ones in a sample. No period of the data can match the choice.
INLINE u32 sampled(u32 number, u32 stride, int axes) { return number * stride + mixed(4 * number + axes) % stride; }

// One batch's rows or columns, by their positions in the order.
struct Sorted {
  const i64* keys;
  const u32* places;
  const int* starts;
  int skipped, count;

  INLINE Sorted(const CellOrder& order, i64 batch, int axes) : skipped(axes == ROW ? order.first_row : 0) {
    count = axes == COLUMN && order.first_row ? order.first_row : order.entries - skipped;
    keys = order.keys + batch * order.entries + skipped;
    places = order.places + batch * order.entries + skipped;
    starts = order.starts + (2 * batch + (axes == ROW)) * (CELLS + 1);
  }
  INLINE u32 original(u32 position) const { return places[position] - skipped; }
  INLINE int cell(u32 position) const { return min(int(keys[position] % ROW_KEY >> 32), CELLS - 1); }
  INLINE Interval of_cell(int cell) const { return {starts[cell], starts[cell + 1]}; }

  // The first position whose key is at least this one, on either side.
  INLINE int first_from(i64 key) const {
    int first = 0;
    for (int end = count; first < end;) {
      const int middle = first + (end - first) / 2;
      if (keys[middle] % ROW_KEY < key % ROW_KEY)
        first = middle + 1;
      else
        end = middle;
    }
    return first;
  }
};
