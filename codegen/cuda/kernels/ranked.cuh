// A row's best entries in shared memory, for the kernels in which each lane searches for one row.
#pragma once
#include "heap.cuh"
#include "reductions.cuh"

template <class Real>
struct BitsOf {
  using Type = u32;
  static INLINE Type from(float value) { return __float_as_uint(value); }
  static INLINE float to(Type bits) { return __uint_as_float(bits); }
};
template <>
struct BitsOf<double> {
  using Type = unsigned long long;
  static INLINE Type from(double value) { return __double_as_longlong(value); }
  static INLINE double to(Type bits) { return __longlong_as_double(bits); }
};

// A value and its column, as two integers that sort as a search ranks them.
template <bool NAN_FIRST>
struct Ranked {
  using Bits = BitsOf<real>;
  using Rank = Bits::Type;
  static constexpr Rank LAST = ~Rank(0), SIGN = LAST / 2 + 1;
  Rank rank;
  u32 tag;  // twice the column, plus the value's sign bit: -0 ranks as 0 does

  static INLINE Ranked missing() { return {LAST, ~0u}; }
  static INLINE Ranked of(real value, u32 column) {
    const Rank bits = Bits::from(value), magnitude = bits & ~SIGN;
    const Rank rank = value != value ? (NAN_FIRST ? 0 : LAST - 1) : bits & SIGN ? SIGN - magnitude : SIGN + magnitude;
    return {rank, 2 * column + (bits >= SIGN)};
  }
  INLINE unsigned long long joined() const { return (unsigned long long)rank << 32 | tag; }  // in float32
  INLINE bool is_worse_than(const Ranked& other) const {
    if constexpr (!IS_DOUBLE) return joined() > other.joined();
    return rank > other.rank | (rank == other.rank & tag > other.tag);
  }
  INLINE real value() const {
    if (rank == 0 || rank >= LAST - 1) return not_a_number();
    return Bits::to((rank < SIGN ? SIGN - rank : rank - SIGN) | (tag % 2 ? SIGN : 0));
  }
  INLINE i64 column() const { return rank == LAST ? -1 : (i64)(tag / 2); }
};

// A heap with the worst entry on top. The heaps of a warp's lanes are interleaved.
template <bool NAN_FIRST>
struct SharedHeap {
  using Entry = Ranked<NAN_FIRST>;
  unsigned long long* words;  // an entry of float32 is one. In float64 they are the ranks, and `tags` follow them all
  u32* tags;
  int size;
  Entry top;

  INLINE void open(int entries, real* shared) {
    words = (unsigned long long*)shared + lane_number(), tags = (u32*)(shared + 32 * entries) + lane_number();
    size = entries, top = Entry::missing();
    for (int k = 0; k < size; k++) put(k, top);
  }
  INLINE Entry at(int k) const {
    using Rank = typename Entry::Rank;
    return IS_DOUBLE ? Entry{Rank(words[32 * k]), tags[32 * k]} : Entry{Rank(words[32 * k] >> 32), u32(words[32 * k])};
  }
  INLINE void put(int k, Entry entry) const {
    if constexpr (IS_DOUBLE)
      words[32 * k] = entry.rank, tags[32 * k] = entry.tag;
    else
      words[32 * k] = entry.joined();
  }
  INLINE void admit(Entry entry) { replace_top(*this, entry), top = at(0); }
  INLINE void offer(real value, u32 column) {
    if (const Entry entry = Entry::of(value, column); top.is_worse_than(entry)) admit(entry);
  }

  // Empties the heap into the output, in order.
  INLINE void finish(const Slot& slot) {
    const i64 start = slot.index * size;
    while (slot.writes && size-- > 0) {
      ((real*)slot.output.first)[start + size] = top.value();
      ((i64*)slot.output.second)[start + size] = top.column();
      admit(at(size));
    }
  }
};
