// The walker of a search (walk.cuh). Columns come in any order, so it compares their numbers as well as their values.
#pragma once
#include "ranked.cuh"
#include "walk.cuh"

template <class C>
struct SearchWalker : SharedHeap<C::NAN_FIRST> {
  using Entry = Ranked<C::NAN_FIRST>;

  INLINE SearchWalker(const Slot& slot, int, real* shared) { this->open(slot.output.k, shared); }

  INLINE Verdict judge(const typename C::Terms& bounds, real, u32 lowest_column) const {
    const real least = bounds.values[0];
    return {bool(least != least | this->top.is_worse_than(Entry::of(least, lowest_column))), -least};
  }
  INLINE void skip(const Verdict&) {}

  // All lanes first mark the columns that may enter. Each then goes through its own, at its own pace.
  INLINE void take(const RowInputs<C>& inputs, const Leaf<C::Exact::COLUMN_WIDTH>& leaf, const Slot&) {
    for (u32 marked = inputs.not_above(this->top.value(), leaf); marked; marked &= marked - 1) {
      const int k = __ffs(marked) - 1;
      this->offer(inputs.template evaluate<typename C::Exact>(leaf.line(k)).values[0], leaf.number(k));
    }
  }
};
