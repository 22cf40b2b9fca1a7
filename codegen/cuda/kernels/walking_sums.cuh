// The walker of both kinds of sum (walk.cuh).
//
// The largest terms come first, and a running float32 sum would swallow the many small ones that follow. So each leaf
// is summed from 0, and the leaves are added in float64.
#pragma once
#include "walk.cuh"

INLINE float add_rounding_down(float a, float b) { return __fadd_rd(a, b); }
INLINE double add_rounding_down(double a, double b) { return __dadd_rd(a, b); }
INLINE float add_rounding_up(float a, float b) { return __fadd_ru(a, b); }
INLINE double add_rounding_up(double a, double b) { return __dadd_ru(a, b); }

template <class C>
struct SumWalker {
  using Terms = typename C::Terms;
  using Leaf = ::Leaf<C::Exact::COLUMN_WIDTH>;
  using State = typename C::template State<C>;
  // One over the unit of rounding, twice for the two ways to be negligible, and twice for the errors of those tests.
  static constexpr real MARGIN = IS_DOUBLE ? 0x1p55 : 0x1p26, PART = real(1) / 16;
  State state;  // of one leaf. In an "exp_sum", its shift lasts, and `totals` and `kept` are relative to it
  double totals[C::CHUNK] = {};
  real kept[C::CHUNK] = {};  // the magnitudes of the leaves' sums: at most those of the terms
  real skipped[C::CHUNK] = {};  // at least the magnitudes of the skipped terms, times MARGIN
  real per_column;              // an even share of `kept`

  INLINE SumWalker(const Slot&, int columns, real*) : per_column(1 / real(columns)) {}

  struct Weighed : Verdict {
    real masses[C::CHUNK];  // at least the magnitudes of the box's terms, times MARGIN
  };

  // A box is negligible if it fits into its columns' share of `kept`, or into a part of what is left of `kept`.
  INLINE Weighed judge(Terms bounds, real columns, u32) const {
    const real share = fmin(per_column * columns, real(1));
    Weighed verdict{{false, bounds.values[0]}};
#pragma unroll
    for (int s = 0; s < C::VALUES; s++) {
      verdict.priority = fmax(verdict.priority, bounds.values[s]);
      if constexpr (C::IS_EXP_SUM) bounds.values[s] = State::exp(op::sub_shift(bounds.values[s], state.shift[s]));
      bounds.values[s] *= MARGIN * columns;
    }
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) {
      verdict.masses[c] = bounds.value(c) * bounds.weight(c);
      verdict.is_needed |= !(verdict.masses[c] <= fmax(kept[c] * share, (kept[c] - skipped[c]) * PART));
    }
    return verdict;
  }
  INLINE void skip(const Weighed& verdict) {
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) skipped[c] = add_rounding_up(skipped[c], verdict.masses[c]);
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
        totals[c] *= factor, kept[c] *= factor, skipped[c] *= factor;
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
