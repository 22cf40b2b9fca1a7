// The walker of both kinds of sum (walk.cuh).
//
// The largest terms come first, and a running float32 sum would swallow the many small ones that follow. So each leaf
// is summed from 0, and the leaves are added in float64.
#pragma once
#include "walk.cuh"

INLINE float add_rounding_down(float a, float b) { return __fadd_rd(a, b); }
INLINE double add_rounding_down(double a, double b) { return __dadd_rd(a, b); }

template <class C>
struct SumWalker {
  using Terms = typename C::Terms;
  using Leaf = ::Leaf<C::Exact::COLUMN_WIDTH>;
  using State = typename C::template State<C>;
  State state;  // of one leaf. In an "exp_sum", its shift lasts, and `totals` and `kept` are relative to it
  double totals[C::CHUNK] = {};
  real kept[C::CHUNK] = {};  // the magnitudes of the leaves' sums: at most those of the terms
  // A term is negligible if this many of it are at most `kept`. A factor of two leaves room for that test's errors.
  real copies;

  INLINE SumWalker(const Slot&, int columns, real*) : copies(real(columns) * real(IS_DOUBLE ? 0x1p54 : 0x1p25)) {}

  INLINE Verdict judge(const Terms& bounds, u32) const {
    Terms scaled = bounds;
    real promise = bounds.values[0];
#pragma unroll
    for (int s = 0; s < C::VALUES; s++) {
      promise = fmax(promise, bounds.values[s]);
      if constexpr (C::IS_EXP_SUM) scaled.values[s] = State::exp(op::sub_shift(bounds.values[s], state.shift[s]));
      scaled.values[s] *= copies;
    }
    bool is_negligible = true;
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) is_negligible &= scaled.value(c) * scaled.weight(c) <= kept[c];
    return {!is_negligible, promise};
  }

  template <int COUNT>
  INLINE void take_some(const RowInputs<C>& inputs, const Leaf& leaf, int first, const Slot& slot) {
    Terms terms[COUNT];
#pragma unroll
    for (int k = 0; k < COUNT; k++) terms[k] = inputs.template evaluate<typename C::Exact>(leaf.line(first + k));
    if constexpr (C::IS_GUARDED && !C::HAS_GUARDED_FORM) {  // the terms have their guards already
#pragma unroll
      for (int k = 0; k < COUNT; k++) state.take_guarded(terms[k]);
    } else {
      state.update(terms, 0, slot);
    }
  }

  INLINE void take(const RowInputs<C>& inputs, const Leaf& leaf, const Slot& slot) {
    state.clear();
    const State before = state;
    int k = leaf.first;
#pragma unroll 1
    for (; k + C::BATCH <= leaf.end; k += C::BATCH) take_some<C::BATCH>(inputs, leaf, k, slot);
#pragma unroll 1
    for (; C::BATCH > 1 && k < leaf.end; k++) take_some<1>(inputs, leaf, k, slot);
    if constexpr (C::HAS_GUARDED_FORM) {
      if (!state.is_finite()) {
        state = before;
#pragma unroll 1
        for (k = leaf.first; k < leaf.end; k++)
          state.take_guarded(inputs.template evaluate<typename C::Guarded>(leaf.line(k)));
      }
    }
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) {
      if constexpr (C::IS_EXP_SUM) {
        const int s = c / State::PER_SHIFT;
        const real factor = State::exp(op::sub_shift(before.shift[s], state.shift[s]));
        totals[c] *= factor, kept[c] *= factor;
      }
      totals[c] += state.recent[c];
      kept[c] = fmin(add_rounding_down(kept[c], fabs(state.recent[c])), LARGEST);  // so no infinite term is skipped
    }
  }

  INLINE void finish(const Slot& slot) const {
    if (!slot.writes) return;
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) State::totals(slot)[c] = totals[c];
    if constexpr (C::IS_EXP_SUM) {
#pragma unroll
      for (int s = 0; s < C::VALUES; s++) State::flushed(slot)[s] = state.shift[s];
    }
  }
};
