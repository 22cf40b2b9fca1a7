// A packet is the rows that one warp walks with: up to 32 that are consecutive in their order.
//
// Under a block-sparse pattern, they are of one band and may take only its columns. Points are then ordered only within
// the pattern's blocks, so its intervals hold for places in the order as they do for the points' own numbers.
#pragma once
#include "arguments.cuh"

// A packet that may take every column.
struct DensePacket {
  int batch, first_row, end_row, columns;

  INLINE DensePacket(const WalkArguments& arguments, u32 number)
      : batch(number / (u32)arguments.blocks),
        first_row(number % (u32)arguments.blocks * 32),
        end_row(min(first_row + 32ll, arguments.tree.rows)),
        columns(arguments.tree.columns) {}

  // Whether it may take any of `count` consecutive places.
  INLINE bool reaches(u32 first, u32) const { return first < (u32)columns; }
  // Calls `take` with each run that it may take of `count` consecutive places, counted from the first of those.
  template <class Take>
  INLINE void each_run(int first, int count, Take take) const {
    take(0, min(columns - first, count));
  }
  // The place of its column number `offset`.
  INLINE u32 place_of(int offset) const { return offset; }
};

// A packet under a block-sparse pattern, with the same methods.
struct SparsePacket : DensePacket {
  static constexpr int BEYOND = 0x7fffffff;
  const Interval* intervals;  // those of the packet's band
  int count = 0;              // the number of intervals
  Interval latest = {0, 0};   // the last that `first_after` found. Its next call most often ends there too

  INLINE SparsePacket(const WalkArguments& arguments, u32 number) : DensePacket(arguments, number) {
    const Task task = arguments.tasks[number % (u32)arguments.blocks];
    first_row = task.first_row, end_row = task.end_row, intervals = arguments.intervals + task.first_interval;
    for (columns = 0; intervals[count].first < intervals[count].end; count++)
      columns += intervals[count].end - intervals[count].first;
  }

  // The first interval that ends after this place; if there is none, an empty one beyond all columns.
  INLINE Interval first_after(u32 place) {
    if (place - latest.first < (u32)(latest.end - latest.first)) return latest;
    int low = 0;
#pragma unroll 1
    for (int high = count; low < high;) {
      const int middle = (low + high) / 2;
      if (intervals[middle].end > place)
        high = middle;
      else
        low = middle + 1;
    }
    return low < count ? latest = intervals[low] : Interval{BEYOND, BEYOND};
  }

  INLINE bool reaches(u32 first, u32 places) { return first_after(first).first < min(first + places, (u32)BEYOND); }
  template <class Take>
  INLINE void each_run(int first, int places, Take take) {
#pragma unroll 1
    for (int end = 0; end < places;) {
      const Interval allowed = first_after(first + end);
      const int start = allowed.first > first ? allowed.first - first : 0;
      end = min(allowed.end - first, places);
      if (start >= end) break;
      take(start, end);
    }
  }
  INLINE u32 place_of(int offset) const {
    for (int n = 0;; n++) {
      const auto [first, end] = intervals[n];
      if (offset < end - first) return first + offset;
      offset -= end - first;
    }
  }
};
