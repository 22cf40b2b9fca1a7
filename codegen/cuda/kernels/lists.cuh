// One row's list of the pairs whose value is 0, each with its weight (redux/runtime/listing.py).
//
// The kernel runs twice. Without a first output, it writes each row's count to the second. With one, it reads from the
// second where each row's list starts in the first.
#pragma once
#include "reductions.cuh"

struct alignas(2 * sizeof(real)) Listed {
  int column;
  real weight;
};

// The state on the direct engine, where a list ascends. reductions.cuh describes its methods.
template <class C>
struct List {
  Listed* next = nullptr;  // none while counting, or in a thread that does not write
  int count = 0;

  INLINE void open(const Slot& slot) {
    if (slot.writes && slot.output.first) next = (Listed*)slot.output.first + ((i64*)slot.output.second)[slot.index];
  }
  template <int COUNT>
  INLINE void update(const typename C::Terms (&terms)[COUNT], int first_column, const Slot&) {
#pragma unroll
    for (int k = 0; k < COUNT; k++) {
      if (next && terms[k].value(0) == 0) next[count] = {first_column + k, terms[k].weight(0)};
      count += terms[k].value(0) == 0;
    }
  }
  INLINE void flush(const Slot&) {}
  INLINE void finish(const Slot& slot) const {
    if (slot.writes && !next) ((i64*)slot.output.second)[slot.index] = count;
  }
};
