// The walker of a list of pairs (walk.cuh, lists.cuh). A pair's value is 0 or inf, and a list is in no order.
#pragma once
#include "lists.cuh"
#include "walk.cuh"

template <class C>
struct ListWalker : List<C> {
  INLINE ListWalker(const Slot& slot, int, real*) { this->open(slot); }

  INLINE Verdict judge(const typename C::Terms& bounds, real, u32) const { return {!(bounds.values[0] > 0), 0}; }
  INLINE void skip(const Verdict&) {}

  INLINE void take(const RowInputs<C>& inputs, const Leaf<C::Exact::COLUMN_WIDTH>& leaf, const Slot&) {
    u32 marked = inputs.not_above(0, leaf);
    if (!this->next) this->count += __popc(marked), marked = 0;
    for (; marked; marked &= marked - 1) {
      const int k = __ffs(marked) - 1;
      const real weight = inputs.template evaluate<typename C::Exact>(leaf.line(k)).weight(0);
      this->next[this->count++] = {(int)leaf.number(k), weight};
    }
  }
};
