// One row's state under the sums of formulas/reductions.py, for one chunk of C::CHUNK features.
//
//   open          starts with no columns.
//   resume        goes on from what the output holds. A softmax is also given the shift that its row has in any split.
//   update        takes some pairs as written, but without their guards. If they needed them, `is_finite` fails.
//   take_guarded  takes one pair as written, with its guards (formulas/analysis/guards.py).
//   expect        sees the estimates of some pairs, before each of them is offered.
//   offer         takes a pair's estimate, and says whether that has dealt with the pair.
//   flush         adds what C::LANES lanes have gathered to the output: now and then, and after the last column.
//   finish        leaves the output as redux/runtime/states.py merges it.
#pragma once
#include "arguments.cuh"

// Where a row's state lies in the output. One thread writes it, and none if the row is outside the task.
struct Slot {
  const Output& output;
  i64 index;
  bool writes;
};

// A pair's value and weight. Each is a scalar, or has an entry for each feature of the chunk.
template <int VALUES, int WEIGHTS>
struct Terms {
  real values[VALUES], weights[WEIGHTS];
  INLINE real value(int c) const { return values[VALUES == 1 ? 0 : c]; }
  INLINE real weight(int c) const { return weights[WEIGHTS == 1 ? 0 : c]; }
  INLINE bool has_zero(int c) const { return value(c) == 0 | weight(c) == 0; }
};

template <class C>
struct Sum {
  using Terms = typename C::Terms;
  using Total = typename C::Total;
  real recent[C::CHUNK] = {};

  static INLINE real plus(real sum, real value, real weight) {
    return C::HAS_WEIGHT ? fma(value, weight, sum) : sum + value;
  }
  static INLINE Total* totals(const Slot& slot) {
    constexpr int ALIGNMENT = C::CHUNK * sizeof(Total) % 16 ? (C::CHUNK % 2 ? sizeof(Total) : 8) : 16;
    return (Total*)__builtin_assume_aligned((Total*)slot.output.first + slot.index * C::CHUNK, ALIGNMENT);
  }

  INLINE void open(const Slot& slot) {
    if (!slot.writes) return;
    Total* total = totals(slot);
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) total[c] = 0;
  }
  INLINE void resume(const Slot&, real) {}
  template <int COUNT>
  INLINE void update(const Terms (&terms)[COUNT], int, const Slot&) {
#pragma unroll
    for (int k = 0; k < COUNT; k++) offer(terms[k], true);
  }
  template <int COUNT>
  INLINE void expect(const Terms (&)[COUNT], const bool (&)[COUNT]) {}
  INLINE bool offer(const Terms& terms, bool is_trusted) {
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) {
      const real sum = plus(recent[c], terms.value(c), terms.weight(c));
      recent[c] = is_trusted ? sum : recent[c];
    }
    return is_trusted;
  }
  INLINE void take_guarded(const Terms& terms, bool is_own = true) {
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) {
      const bool is_zero = C::HAS_STRONG_ZERO && terms.has_zero(c);
      recent[c] = is_own & !is_zero ? plus(recent[c], terms.value(c), terms.weight(c)) : recent[c];
    }
  }
  // Whether a pair's estimate can do without the guards.
  static INLINE bool is_plain(const Terms& terms) {
    real sum = 0;
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) sum = plus(sum, terms.value(c), terms.weight(c));
    return !C::IS_GUARDED || fabs(sum) < infinity();
  }
  INLINE bool is_finite() const {
    real sum = 0;
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) sum += recent[c];
    return fabs(sum) < infinity();
  }
  // After a speculation (narrow.cuh): whether it was right to offer every pair as trusted, with no `is_plain` or
  // `expect`.
  INLINE bool is_sound() const { return !C::IS_GUARDED || is_finite(); }
  INLINE void clear() {
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) recent[c] = 0;
  }
  INLINE void flush(const Slot& slot) { flush_features<C::CHUNK>(slot, 0, 1); }
  template <int COUNT>
  INLINE void flush_features(const Slot& slot, int first, real old_factor) {
#pragma unroll
    for (int c = first; c < first + COUNT; c++) recent[c] = sum_of_lanes<C::LANES>(recent[c]);
    if (slot.writes) {
      Total* total = totals(slot);
#pragma unroll
      for (int c = first; c < first + COUNT; c++) total[c] = fma(total[c], Total(old_factor), Total(recent[c]));
    }
#pragma unroll
    for (int c = first; c < first + COUNT; c++) recent[c] = 0;
  }
  INLINE void finish(const Slot&) {}
};

// An online softmax. The shift is never -inf, so a score of -inf adds 0. One of inf makes the shift inf, and only
// guards can take it.
template <class C>
struct ExpSum : Sum<C> {
  using Terms = typename C::Terms;
  static constexpr int SHIFTS = C::VALUES, PER_SHIFT = C::CHUNK / SHIFTS;
  real shift[SHIFTS];

  INLINE ExpSum() {
#pragma unroll
    for (int s = 0; s < SHIFTS; s++) shift[s] = -LARGEST;
  }
  // Beside a row's largest term, which is 1, a subnormal one can be felt only if it has a much larger weight.
  static INLINE real exp(real a) { return C::HAS_WEIGHT ? op::exp(a) : op::quick_exp(a); }

  static INLINE real* flushed(const Slot& slot) { return (real*)slot.output.second + slot.index * SHIFTS; }

  INLINE void open(const Slot& slot) {
    Sum<C>::open(slot);
#pragma unroll 1
    for (int s = 0; slot.writes && s < SHIFTS; s++) flushed(slot)[s] = -LARGEST;
  }
  INLINE void resume(const Slot& slot, real known) {
#pragma unroll
    for (int s = 0; s < SHIFTS; s++) shift[s] = largest_of_lanes<C::LANES>(slot.writes ? flushed(slot)[s] : -LARGEST);
    if constexpr (C::HAS_FLOORS) shift[0] = fmax(shift[0], known);  // only a scalar score has floors
  }
  template <int COUNT>
  INLINE void update(const Terms (&terms)[COUNT], int, const Slot&) {
    bool is_trusted[COUNT];
#pragma unroll
    for (int k = 0; k < COUNT; k++) is_trusted[k] = true;
    expect(terms, is_trusted);
#pragma unroll
    for (int k = 0; k < COUNT; k++) offer(terms[k], true);
  }
  template <int COUNT>
  INLINE void expect(const Terms (&terms)[COUNT], const bool (&is_trusted)[COUNT]) {
    real tops[SHIFTS];
    bool rises = false;
#pragma unroll
    for (int s = 0; s < SHIFTS; s++) {
      tops[s] = shift[s];
#pragma unroll
      for (int k = 0; k < COUNT; k++) tops[s] = fmax(tops[s], is_trusted[k] ? terms[k].values[s] : -infinity());
      rises |= tops[s] > shift[s];
    }
    // A branch keeps the columns from overlapping, which only pays if there is much to rescale.
    if ((SHIFTS == 1 && C::CHUNK <= 4) || rises) {
#pragma unroll
      for (int s = 0; s < SHIFTS; s++) raise(s, tops[s]);
    }
  }
  INLINE bool offer(Terms terms, bool is_trusted) {
#pragma unroll
    for (int s = 0; s < SHIFTS; s++) terms.values[s] = exp((is_trusted ? terms.values[s] : -infinity()) - shift[s]);
    Sum<C>::offer(terms, is_trusted || !C::HAS_WEIGHT);
    return is_trusted;
  }
  INLINE void take_guarded(const Terms& terms, bool is_own = true) {
    expect<1>({terms}, {is_own});
    real factors[SHIFTS];
#pragma unroll
    for (int s = 0; s < SHIFTS; s++) factors[s] = exp(op::sub_shift(terms.values[s], shift[s]));
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) {
      const real sum = this->plus(this->recent[c], factors[c / PER_SHIFT], terms.weight(c));
      this->recent[c] = is_own & (terms.value(c) != -infinity()) ? sum : this->recent[c];
    }
  }
  static INLINE bool is_plain(const Terms& terms) {
    bool is_plain = true;
    real weights = 0;
#pragma unroll
    for (int s = 0; s < SHIFTS; s++) is_plain &= terms.values[s] < infinity();
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) weights += terms.weight(c);
    return is_plain & (!C::HAS_WEIGHT || fabs(weights) < infinity());
  }
  // Without weights, `expect` may be left out as long as this holds: no score has then passed its shift by more than 9.
  INLINE bool is_sound() const {
    bool is_near = true;
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) is_near &= this->recent[c] < 0x1p13f;
    return is_near;
  }
  // Moves shift number s up to `to`, and rescales its sums. Returns their factor.
  INLINE real raise(int s, real to) {
    const real factor = exp(op::sub_shift(shift[s], to));
    shift[s] = to;
#pragma unroll
    for (int c = 0; c < PER_SHIFT; c++) this->recent[s + c] *= factor;
    return factor;
  }
  INLINE void flush(const Slot& slot) {
#pragma unroll
    for (int s = 0; s < SHIFTS; s++) {
      const real old = slot.writes ? flushed(slot)[s] : -LARGEST;
      raise(s, largest_of_lanes<C::LANES>(fmax(shift[s], old)));
      if (slot.writes) flushed(slot)[s] = shift[s];
      this->template flush_features<PER_SHIFT>(slot, s, exp(op::sub_shift(old, shift[s])));
    }
  }
};
