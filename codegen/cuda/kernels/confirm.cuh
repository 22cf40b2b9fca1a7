// After nearest.cuh: a thread evaluates one line's finalists, the most promising first, until the bounds settle it.
#pragma once
#include "entries.cuh"
#include "finalists.cuh"

struct Arguments {
  Search search;
  const Finalist* finalists;  // four for each part and line
  i64 parts;
  Tables exact;
};

template <class C>
INLINE void reduce_block(const Arguments& arguments) {
  constexpr int MOST_ROUNDS = 4;
  const Search& search = arguments.search;
  const i64 line = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (line >= search.lines) return;
  const Pairs<C> pairs(search, arguments.exact, line);

  auto best = Entry<C::NAN_FIRST>::missing();
  Finalist taken{-LARGEST_FLOAT, 0, -1};
  const auto is_before = [](Finalist a, Finalist b) { return a.low < b.low || (a.low == b.low && a.place < b.place); };
#pragma unroll 1
  for (int round = 0;; round++) {
    Finalist next{LARGEST_FLOAT, 0, -1};
    float others = LARGEST_FLOAT;
    for (int part = 0; part < arguments.parts; part++)
#pragma unroll
      for (int lane = 0; lane < 4; lane++) {
        const Finalist finalist = arguments.finalists[(part * search.lines + line) * 4 + lane];
        others = op::least(others, finalist.low >= -LARGEST_FLOAT ? finalist.others : finalist.low);
        if (is_before(taken, finalist) && is_before(finalist, next)) next = finalist;
      }
    if (next.low > best.value() && others > best.value()) break;
    if (next.place < 0 || next.low > best.value() || round == MOST_ROUNDS) {
      pairs.leave_undecided();
      break;
    }
    const auto entry = pairs.template at<true>(column_at(min((i64)next.place, search.points - 1), search.points));
    best = entry < best ? entry : best, taken = next;
  }
  search.values[line] = best.value(), search.columns[line] = (int)best.column;
}
