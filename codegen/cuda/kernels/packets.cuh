// A packet is the rows that one warp walks with: up to 32 that are consecutive in their order.
//
// Under a block-sparse pattern, they are of one band and may take only its columns. Points are then ordered only within
// the pattern's blocks, so its intervals hold for places in the order as they do for the points' own numbers.
#pragma once
#include "arguments.cuh"

struct Packet {
  int batch, first_row, end_row, columns;
  const Interval* intervals = nullptr;  // of the band, or none if the problem is dense
  int count = 1;                        // of intervals

  INLINE Packet(const WalkArguments& arguments, u32 number)
      : batch(number / (u32)arguments.blocks), columns(arguments.tree.columns) {
    number %= (u32)arguments.blocks;
    if (!arguments.tasks) {
      first_row = 32 * number, end_row = min(first_row + 32ll, arguments.tree.rows);
      return;
    }
    const Task task = arguments.tasks[number];
    first_row = task.first_row, end_row = task.end_row, intervals = arguments.intervals + task.first_interval;
    for (count = columns = 0; intervals[count].first < intervals[count].end; count++)
      columns += intervals[count].end - intervals[count].first;
  }

  INLINE Interval interval(int n) const { return intervals ? intervals[n] : Interval{0, columns}; }
  // The number of the first interval that ends after this place, or `count` if none does.
  INLINE int first_after(u32 place) const {
    if (!intervals) return place >= columns;
    int low = 0;
    for (int high = count; low < high;) {
      const int middle = (low + high) / 2;
      if (intervals[middle].end > place)
        high = middle;
      else
        low = middle + 1;
    }
    return low;
  }
  // Whether the packet may take any column from `first` up to `end`.
  INLINE bool meets(u32 first, u32 end) const {
    const int n = first_after(first);
    return n < count && interval(n).first < end;
  }
  // The place of the packet's column number `offset`.
  INLINE u32 place_of(int offset) const {
    for (int n = 0;; n++) {
      const auto [first, end] = interval(n);
      if (offset < end - first) return first + offset;
      offset -= end - first;
    }
  }
};
