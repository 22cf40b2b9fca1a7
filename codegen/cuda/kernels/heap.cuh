// A binary heap of a search's best entries, with the worst on top.
#pragma once
#include "operations.cuh"

// Puts an entry in the place of the top. `heap` has `size`, `at` and `put`, and an entry has `is_worse_than`.
template <class Heap, class Entry>
INLINE void replace_top(const Heap& heap, Entry entry) {
  int k = 0;
  for (int child = 1; child < heap.size; k = child, child = 2 * k + 1) {
    Entry worse = heap.at(child);
    const Entry sibling = heap.at(min(child + 1, heap.size - 1));
    if (sibling.is_worse_than(worse)) worse = sibling, child++;
    if (!worse.is_worse_than(entry)) break;
    heap.put(k, worse);
  }
  heap.put(k, entry);
}
