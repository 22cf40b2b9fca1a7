// One row's state under each reduction of formulas/reductions.py, for one chunk of C::CHUNK features.
//
//   open     starts with no columns. A row that is not live writes nothing.
//   update   takes a pair's exact terms.
//   offer    takes a pair's estimate, and says whether that has dealt with the pair.
//   settle   is called every SETTLE_COLUMNS columns or sooner, and after the last.
//   finish   leaves the state in the output, where redux/runtime/states.py merges the parts.
#pragma once
#include "operations.cuh"

// Sums run in `real` over this many columns, and in double beyond: their error does not grow with their length.
constexpr int SETTLE_COLUMNS = 512;

struct Output {
  void *first, *second;  // the two tensors of the state
  i64 count;             // how many smallest values a row keeps
};

// A pair's value and weight. Each is a scalar, or has an entry for each feature of the chunk.
template <int VALUES, int WEIGHTS>
struct Terms {
  real values[VALUES], weights[WEIGHTS];
  INLINE real value(int c) const { return values[VALUES == 1 ? 0 : c]; }
  INLINE real weight(int c) const { return weights[WEIGHTS == 1 ? 0 : c]; }
};

template <class C>
struct Sum {
  real recent[C::CHUNK];
  double* totals;  // null unless the row is live

  INLINE void open(const Output& output, i64 slot, bool is_live) {
    totals = is_live ? (double*)output.first + slot * C::CHUNK : nullptr;
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) recent[c] = 0;
#pragma unroll 1
    for (int c = 0; totals && c < C::CHUNK; c++) totals[c] = 0;
  }
  INLINE void update(const typename C::Terms& terms, int) { offer(terms, true); }
  INLINE bool offer(const typename C::Terms& terms, bool is_trusted) {
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) {
      const real sum = recent[c] + terms.value(c) * terms.weight(c);
      recent[c] = is_trusted ? sum : recent[c];
    }
    return is_trusted;
  }
  INLINE void settle() {
    if (!totals) return;
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) totals[c] += recent[c], recent[c] = 0;
  }
  INLINE void finish() {}
};

// The shift stays finite, so scores of -inf and inf need no case of their own: they add 0 and inf.
template <class C>
struct ExpSum {
  static constexpr int SHIFTS = C::VALUES;
  Sum<C> sum;
  real shift[SHIFTS];
  real* settled_shift;

  INLINE void open(const Output& output, i64 slot, bool is_live) {
    sum.open(output, slot, is_live);
    settled_shift = (real*)output.second + slot * SHIFTS;
#pragma unroll
    for (int s = 0; s < SHIFTS; s++) {
      shift[s] = -LARGEST;
      if (is_live) settled_shift[s] = -LARGEST;
    }
  }
  INLINE void update(const typename C::Terms& terms, int) { offer(terms, true); }
  INLINE bool offer(typename C::Terms terms, bool is_trusted) {
#pragma unroll
    for (int s = 0; s < SHIFTS; s++) {
      const real score = is_trusted ? terms.values[s] : -infinity();
      // A branch keeps the columns from overlapping, which only pays if there is much to rescale.
      if (C::CHUNK / SHIFTS <= 4 || score > shift[s]) raise(s, fmin(fmax(shift[s], score), LARGEST));
      terms.values[s] = op::exp(score - shift[s]);
    }
    return sum.offer(terms, is_trusted);
  }
  INLINE void raise(int s, real to) {
    const real factor = op::exp(shift[s] - to);
    shift[s] = to;
#pragma unroll
    for (int c = 0; c < C::CHUNK / SHIFTS; c++) sum.recent[s + c] *= factor;
  }
  INLINE void settle() {
#pragma unroll
    for (int s = 0; s < SHIFTS; s++) {
      if (!sum.totals || settled_shift[s] == shift[s]) continue;
      const real factor = op::exp(settled_shift[s] - shift[s]);
      settled_shift[s] = shift[s];
#pragma unroll 1
      for (int c = 0; c < C::CHUNK / SHIFTS; c++) sum.totals[s + c] *= factor;
    }
    sum.settle();
  }
  INLINE void finish() {}
};

// The entries that one feature of one row keeps, in the output: a heap with the worst on top.
// Few columns ever enter it, so only its top lives in a register, and its size need not be compiled in.
template <bool NAN_FIRST>
struct Heap {
  struct Entry {
    real value;
    i64 column;
    INLINE int grade() const { return column < 0 ? 2 : value == value ? 0 : NAN_FIRST ? -1 : 1; }
    INLINE bool is_worse_than(const Entry& other) const {
      if (grade() != other.grade()) return grade() > other.grade();
      return grade() == 0 && value != other.value ? value > other.value : column > other.column;
    }
  };
  real* values;
  i64* columns;
  int size;

  INLINE Entry at(int k) const { return {values[k], columns[k]}; }
  INLINE void put(int k, Entry entry) const { values[k] = entry.value, columns[k] = entry.column; }
  INLINE void replace_top(Entry entry) const {
    int k = 0;
    for (int child = 1; child < size; k = child, child = 2 * k + 1) {
      Entry worse = at(child);
      const Entry sibling = at(min(child + 1, size - 1));
      if (sibling.is_worse_than(worse)) worse = sibling, child++;
      if (!worse.is_worse_than(entry)) break;
      put(k, worse);
    }
    put(k, entry);
  }
  // Returns the new top's value.
  static OUTLINE real admit(Heap heap, real value, int column) {
    if (heap.at(0).is_worse_than({value, column})) heap.replace_top({value, column});
    return heap.values[0];
  }
  static OUTLINE void sort(Heap heap) {
    while (--heap.size > 0) {
      const Entry last = heap.at(heap.size);
      heap.put(heap.size, heap.at(0));
      heap.replace_top(last);
    }
  }
};

// Columns arrive in ascending order, so one that equals the bound cannot enter.
template <class C>
struct Smallest {
  using Kept = Heap<C::NAN_FIRST>;
  real bound[C::CHUNK];  // NaN, which rules nothing out, until the heap is full
  Kept first;            // of size 0 unless the row is live

  INLINE Kept heap(int c) const {
    return {first.values + (i64)c * first.size, first.columns + (i64)c * first.size, first.size};
  }

  INLINE void open(const Output& output, i64 slot, bool is_live) {
    const i64 start = slot * C::CHUNK * output.count;
    first = {(real*)output.first + start, (i64*)output.second + start, is_live ? (int)output.count : 0};
    for (int k = 0; k < C::CHUNK * first.size; k++) first.put(k, {not_a_number(), -1});
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) bound[c] = is_live ? not_a_number() : -infinity();
  }
  INLINE void update(const typename C::Terms& terms, int column) {
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++)
      if (!(terms.value(c) >= bound[c]) && first.size) bound[c] = Kept::admit(heap(c), terms.value(c), column);
  }
  INLINE bool offer(const typename C::Terms& lower_bounds, bool) const {
    bool is_ruled_out = true;
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) is_ruled_out &= lower_bounds.value(c) >= bound[c];
    return is_ruled_out;
  }
  INLINE void settle() {}
  INLINE void finish() {
#pragma unroll 1
    for (int c = 0; c < C::CHUNK; c++) Kept::sort(heap(c));
  }
};
