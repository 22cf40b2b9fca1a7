// A packet is the rows that one warp walks with: up to 32 that are consecutive in their order.
//
// Under a block-sparse pattern, they are of one band and may take only its columns. Points are then ordered only within
// the pattern's blocks, so its intervals hold for places in the order as they do for the points' own numbers.
#pragma once
#include "arguments.cuh"

struct Packet {
  static constexpr int BEYOND = 0x7fffffff;
  int batch, first_row, end_row, columns;
  const Interval* intervals = nullptr;  // of the band, or none if the problem is dense
  int count = 1;                        // of intervals
  Interval latest = {0, 0};             // that a search found. The next one most often ends there too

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
  // The first interval that ends after this place; if there is none, an empty one beyond all columns.
  INLINE Interval first_after(u32 place) {
    if (place - latest.first < (u32)(latest.end - latest.first)) return latest;
    int low = 0;
#pragma unroll 1
    for (int high = count; low < high;) {
      const int middle = (low + high) / 2;
      if (interval(middle).end > place)
        high = middle;
      else
        low = middle + 1;
    }
    return low < count ? latest = interval(low) : Interval{BEYOND, BEYOND};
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
