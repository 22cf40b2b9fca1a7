// The exact side of a search: the formula as written at single pairs, and the order of their values.
#pragma once
#include "memory.cuh"
#include "order.cuh"
#include "reductions.cuh"

struct Engine {};

// Each line, one feature of one row, keeps `kept` values in order, with their columns.
struct Search {
  i64 lines, rows, kept;
  real* values;
  i64* columns;
  u32* undecided;  // for each batch: a count, and then the rows that this search could not settle
};

template <int BYTES>
struct Unsigned {
  using Type = u32;
};
template <>
struct Unsigned<8> {
  using Type = unsigned long long;
};

// A value, as an integer that sorts as it must rank, and its column.
template <bool NAN_FIRST>
struct alignas(2 * sizeof(real)) Entry {
  using Grade = Unsigned<sizeof(real)>::Type;
  static constexpr Grade LAST = ~Grade(0), SIGN = ~(LAST / 2);
  static constexpr u32 NONE = ~0u;
  union Bits {
    real value;
    Grade bits;
  };
  Grade grade;
  u32 column;

  static INLINE Entry missing() { return {LAST, NONE}; }
  static INLINE Entry of(real value, u32 column) {
    const Grade bits = Bits{value + 0}.bits, number = bits & SIGN ? ~bits : bits | SIGN;
    return {column == NONE ? LAST : value == value ? number : NAN_FIRST ? 0 : LAST - 1, column};
  }
  INLINE real value() const {
    Bits both;
    both.bits = grade & SIGN ? grade ^ SIGN : ~grade;
    return both.value;
  }
  INLINE bool operator<(const Entry& other) const {
    return (grade < other.grade) | ((grade == other.grade) & (column < other.column));
  }
};

template <class C>
struct Pairs {
  using Exact = typename C::Exact;
  const Search& search;
  const Tables& tables;
  i64 batch, row;
  int feature;

  INLINE Pairs(const Search& search, const Tables& tables, i64 line)
      : search(search), tables(tables), feature(line % C::CHUNKS) {
    line /= C::CHUNKS;
    batch = line < search.rows ? 0 : line / search.rows, row = line - batch * search.rows;
  }

  // One thread adds up all the features, in their order, as the direct engine does.
  INLINE Entry<C::NAN_FIRST> at(u32 column) const {
    typename C::Terms terms;
    Exact::evaluate(Unpadded<Exact::ROW_WIDTH>(tables.rows.reals(batch), row),
                    Unpadded<Exact::COLUMN_WIDTH>(tables.columns.reals(batch), column),
                    Pieces{tables.parameters.reals(batch)}, nullptr, feature, terms);
    return Entry<C::NAN_FIRST>::of(terms.value(0), column);
  }

  INLINE void leave_undecided() const {
    u32* list = search.undecided + batch * (1 + search.rows * C::CHUNKS);
    list[1 + atomicAdd(list, 1)] = row;
  }
};
