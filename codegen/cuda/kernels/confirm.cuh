// After nearest.cuh: a thread evaluates one line's candidates, the most promising first, until the lower bounds rule
// out all the others. A line that takes too many rounds is left undecided.
#pragma once
#include "entries.cuh"

using Arguments = ConfirmArguments;

template <class C>
INLINE void reduce_block(const Arguments& arguments) {
  constexpr int MOST_ROUNDS = 4;
  const Search& search = arguments.search;
  const i64 line = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (line >= search.lines) return;
  const Pairs<C> pairs(search, arguments.exact, line);

  auto best = Entry<C::NAN_FIRST>::missing();
  Candidate taken{-LARGEST_FLOAT, 0, -1};
  const auto is_before = [](Candidate a, Candidate b) {
    return a.low < b.low || (a.low == b.low && a.permuted < b.permuted);
  };
#pragma unroll 1
  for (int round = 0;; round++) {
    Candidate next{LARGEST_FLOAT, 0, -1};
    float others = LARGEST_FLOAT;
    for (int split = 0; split < arguments.splits; split++)
#pragma unroll
      for (int lane = 0; lane < 4; lane++) {
        const Candidate candidate = arguments.candidates[(split * search.lines + line) * 4 + lane];
        others = op::least(others, candidate.low >= -LARGEST_FLOAT ? candidate.others : candidate.low);
        if (is_before(taken, candidate) && is_before(candidate, next)) next = candidate;
      }
    if (next.low > best.value() && others > best.value()) break;
    if (next.permuted < 0 || next.low > best.value() || round == MOST_ROUNDS) {
      pairs.leave_undecided();
      break;
    }
    const auto entry = pairs.template at<true>(column_at(min((i64)next.permuted, search.points - 1), search.points));
    best = entry < best ? entry : best;
    taken = next;
  }
  search.values[line] = best.value(), search.columns[line] = (int)best.column;
}
