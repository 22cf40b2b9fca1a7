// The exact side of a search: the formula as written at single pairs, and the order of their values.
#pragma once
#include "memory.cuh"
#include "order.cuh"
#include "reductions.cuh"

struct Engine {};

template <int BYTES>
struct Unsigned {
  using Type = u32;
};
template <>
struct Unsigned<8> {
  using Type = unsigned long long;
};

// A value and its column. The value is kept as an unsigned integer, its grade, which sorts in the order of the ranking.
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

// A line of a table without padding. Whole pieces are loaded all the same, and the features picked from them.
template <int WIDTH, bool DIFFERS_BY_LANE>
struct Unpadded {
  static constexpr int PER_PIECE = Line::PER_PIECE;
  static constexpr bool OVERREADS = WIDTH % PER_PIECE && WIDTH > 2 * PER_PIECE;  // into the next line
  const real* values;
  u32 shift = 0;

  INLINE Unpadded(const real* line) : values(line) {
    if constexpr (WIDTH % PER_PIECE) shift = (i64)values / sizeof(real) % PER_PIECE, values -= shift;
  }
  INLINE real load(u32 piece, u32 k) const { return feature_of(__ldg((const Piece*)values + piece), k); }
  // Returns at(number), for a run-time number below COUNT. Every case is computed, so that each has constant offsets.
  template <int COUNT, class At>
  static INLINE real pick(u32 number, At at, u32 first = 0) {
    if constexpr (COUNT == 1) {
      return at(first);
    } else {
      const real lower = pick<COUNT / 2>(number, at, first), upper = pick<COUNT / 2>(number, at, first + COUNT / 2);
      return number & COUNT / 2 ? upper : lower;
    }
  }

  INLINE real operator[](u32 k) const {
    constexpr u32 TURNS = 4;
    const u32 piece = k / PER_PIECE, place = k % PER_PIECE;
    if constexpr (DIFFERS_BY_LANE && WIDTH % (TURNS * PER_PIECE) == 0) {
      // The same piece of such lines lies in the same banks of the cache, so lanes load theirs in different orders.
      const u32 turn = threadIdx.x % TURNS, run = k / (TURNS * PER_PIECE), own = k % (TURNS * PER_PIECE) / PER_PIECE;
      return pick<TURNS>(turn, [&](u32 t) {
        return feature_of(__ldg((const Piece*)values + (own ^ t ^ turn) + (i64)run * TURNS), place);
      });
    } else if constexpr (WIDTH % PER_PIECE == 0) {
      return load(piece, place);
    } else if constexpr (!OVERREADS) {
      return __ldg(values + shift + k);
    } else {
      const u32 last = (WIDTH - 1 + shift) / PER_PIECE;
      return pick<PER_PIECE>(shift, [&](u32 s) { return load(min(piece + (place + s) / PER_PIECE, last), place + s); });
    }
  }
};

// Evaluates single pairs of one line, which is one feature of one row.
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
    batch = line < search.rows ? 0 : line / search.rows;
    row = line - batch * search.rows;
  }

  // One thread adds up all the features, in their order, as the direct engine does.
  template <bool ROWS_DIFFER>
  INLINE Entry<C::NAN_FIRST> at(u32 column) const {
    using Row = Unpadded<Exact::ROW_WIDTH, ROWS_DIFFER>;
    using Column = Unpadded<Exact::COLUMN_WIDTH, true>;
    const real* x = reals_of(tables.rows, batch) + row * Exact::ROW_WIDTH;
    const real* y = reals_of(tables.columns, batch) + (i64)column * Exact::COLUMN_WIDTH;
    const Pieces parameters{reals_of(tables.parameters, batch)};
    typename C::Terms terms;
    // Whole pieces of a table's last line would reach past its end, so that line is read feature by feature.
    if ((Row::OVERREADS && row + 1 == search.rows) || (Column::OVERREADS && column + 1 == search.points))
      Exact::evaluate(x, y, parameters, nullptr, feature, terms);
    else
      Exact::evaluate(Row(x), Column(y), parameters, nullptr, feature, terms);
    return Entry<C::NAN_FIRST>::of(terms.value(0), column);
  }

  INLINE void leave_undecided() const {
    u32* list = search.undecided + batch * (1 + search.rows * C::CHUNKS);
    list[1 + atomicAdd(list, 1)] = row;
  }
};
