// One row's smallest values, on the direct engine. reductions.cuh describes the state's methods.
#pragma once
#include "heap.cuh"
#include "reductions.cuh"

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
  // Inserts an entry if it beats the top, and returns the new top's value.
  static OUTLINE real admit(Heap heap, real value, int column) {
    if (heap.at(0).is_worse_than({value, column})) replace_top(heap, Entry{value, column});
    return heap.values[0];
  }
  static OUTLINE void sort(Heap heap) {
    while (--heap.size > 0) {
      const Entry last = heap.at(heap.size);
      heap.put(heap.size, heap.at(0));
      replace_top(heap, last);
    }
  }
};

template <class C>
struct Smallest {
  using Kept = Heap<C::NAN_FIRST>;
  using Terms = typename C::Terms;
  real bound[C::CHUNK];  // NaN, which rules nothing out, until the heap is full

  static INLINE Kept heap(const Slot& slot, int c) {
    const i64 start = (slot.index * C::CHUNK + c) * slot.output.k;
    return {(real*)slot.output.first + start, (i64*)slot.output.second + start, (int)slot.output.k};
  }

  INLINE void open(const Slot& slot) {
    const Kept first = heap(slot, 0);
    for (int k = 0; slot.writes && k < C::CHUNK * first.size; k++) first.put(k, {not_a_number(), -1});
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) bound[c] = slot.writes ? not_a_number() : -infinity();
  }
  // Columns arrive in ascending order, so one that equals the bound cannot enter.
  INLINE void admit(const Terms& terms, int column, const Slot& slot) {
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++)
      if (!(terms.value(c) >= bound[c]) && slot.writes) bound[c] = Kept::admit(heap(slot, c), terms.value(c), column);
  }
  template <int COUNT>
  INLINE void update(const Terms (&terms)[COUNT], int first_column, const Slot& slot) {
    bool is_ruled_out = true;
#pragma unroll
    for (int n = 0; n < COUNT * C::CHUNK; n++)
      is_ruled_out &= terms[n / C::CHUNK].value(n % C::CHUNK) >= bound[n % C::CHUNK];
    if (is_ruled_out) return;
#pragma unroll
    for (int k = 0; k < COUNT; k++) admit(terms[k], first_column + k, slot);
  }
  INLINE void flush(const Slot&) {}
  INLINE void finish(const Slot& slot) {
#pragma unroll 1
    for (int c = 0; slot.writes && c < C::CHUNK; c++) Kept::sort(heap(slot, c));
  }
};

// The state for k = 1, which needs no heap and stays in registers.
template <class C>
struct Least {
  using Terms = typename C::Terms;
  real best[C::CHUNK];
  int column[C::CHUNK];

  INLINE void open(const Slot&) {
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) best[c] = not_a_number(), column[c] = -1;
  }
  template <int COUNT>
  INLINE void update(const Terms (&terms)[COUNT], int first_column, const Slot&) {
#pragma unroll
    for (int c = 0; c < C::CHUNK; c++) {
      real least = terms[0].value(c);
#pragma unroll
      for (int k = 1; k < COUNT; k++)
        least = C::NAN_FIRST ? op::least(least, terms[k].value(c)) : fmin(least, terms[k].value(c));
      if (least >= best[c] || (column[c] >= 0 && (C::NAN_FIRST ? best[c] != best[c] : least != least))) continue;
      int place = 0;
#pragma unroll
      for (int k = COUNT - 1; k >= 0; k--) {
        const real value = terms[k].value(c);
        place = (value == least) | ((value != value) & (least != least)) ? k : place;
      }
      best[c] = least, column[c] = first_column + place;
    }
  }
  INLINE void flush(const Slot&) {}
  INLINE void finish(const Slot& slot) {
#pragma unroll
    for (int c = 0; slot.writes && c < C::CHUNK; c++) Smallest<C>::heap(slot, c).put(0, {best[c], column[c]});
  }
};
