// A block evaluates some candidates of one line, and keeps the best. How many it keeps is a run-time argument.
#pragma once
#include "cells.cuh"
#include "entries.cuh"

using Arguments = RankArguments;

// Sorts with a bitonic network. The size is a power of two.
template <class Entry>
INLINE void sort(Entry* entries, u32 size) {
  for (u32 run = 2; run <= size; run *= 2)
    for (u32 distance = run / 2; distance; distance /= 2) {
      __syncthreads();
#pragma unroll 2
      for (u32 n = threadIdx.x; n < size / 2; n += blockDim.x) {
        const u32 first = 2 * n - (n & (distance - 1));
        const Entry a = entries[first], b = entries[first + distance];
        if ((b < a) == !(first & run)) entries[first] = b, entries[first + distance] = a;
      }
    }
  __syncthreads();
}

// The entries that beat the last one kept gather behind the others, until the buffer needs sorting.
template <class Entry>
struct BlockSelect {
  Entry* entries;
  u32& next;  // in shared memory
  u32 kept, filled = 0;
  Entry last = Entry::missing();

  INLINE void restart(u32 size) {
    __syncthreads();
    if (threadIdx.x == 0) next = size;
    filled = size, last = size ? entries[kept - 1] : Entry::missing();
    __syncthreads();
  }
  INLINE void offer(Entry entry) {
    if (entry < last) entries[atomicAdd(&next, 1)] = entry;
    filled += __syncthreads_count(entry < last);
  }
  INLINE void flush() {
    const u32 size = 1u << (32 - __clz(max(filled, kept) - 1));
    for (u32 n = filled + threadIdx.x; n < size; n += blockDim.x) entries[n] = Entry::missing();
    sort(entries, size);
    restart(kept);
  }
};

// Ranks one split of a line's candidates, and writes the best. `RankArguments` (codegen/cuda/arguments.py) says where
// the candidates come from.
template <class C>
INLINE void rank_split(const Arguments& arguments, i64 line, i64 split, BlockSelect<Entry<C::NAN_FIRST>> best) {
  using Entry = Entry<C::NAN_FIRST>;
  const Search& search = arguments.search;
  Pairs<C> pairs(search, arguments.exact, line);
  const bool by_cells = arguments.order.keys, has_bounds = arguments.known && !arguments.lists;
  if (by_cells && !has_bounds) pairs.row = Sorted(arguments.order, pairs.batch, ROW).original(pairs.row);
  real* values = search.values + (line * arguments.splits + split) * search.kept;
  i64* columns = search.columns + (line * arguments.splits + split) * search.kept;

  u32 first = 0, end = arguments.resumes ? arguments.counts[line] : arguments.length;
  if (end > arguments.length) {  // an overflow: the count stays, and a threshold of -inf ends the filtering
    if (threadIdx.x == 0) values[search.kept - 1] = -infinity();
    if (threadIdx.x == 0 && search.undecided) pairs.leave_undecided();
    return;
  }
  if (arguments.splits > 1) first = end * split / arguments.splits, end = end * (split + 1) / arguments.splits;
  for (u32 n = threadIdx.x; arguments.resumes && n < best.kept; n += blockDim.x)
    best.entries[n] = Entry::of(values[n], columns[n]);
  best.restart(arguments.resumes ? best.kept : 0);
  if (arguments.counts && threadIdx.x == 0) arguments.counts[line] = 0;

  for (; first < end; first += blockDim.x) {
    Entry entry = Entry::missing();
    if (const u32 n = first + threadIdx.x; n < end) {
      const i64 listed = line * arguments.length + n;
      if (arguments.known) {
        entry =
            Entry::of(arguments.known[listed], has_bounds ? Entry::NONE - 1 : ((const i64*)arguments.lists)[listed]);
      } else {
        const u32 candidate = arguments.lists ? ((const u32*)arguments.lists)[listed] : n;
        const u32 column = by_cells                ? Sorted(arguments.order, pairs.batch, COLUMN).original(candidate)
                           : arguments.is_permuted ? column_at(candidate, search.points)
                                                   : candidate;
        entry = pairs.template at<false>(column);
      }
    }
    best.offer(entry);
    if (best.filled + blockDim.x > arguments.room || first + blockDim.x >= end) best.flush();
  }
  if (arguments.ceilings)
    best.last = Entry::of(arguments.ceilings[pairs.batch * search.rows + pairs.row], Entry::NONE - 1);
  // Bounds leave only a threshold: every entry is the last of them, which any column that ties with it displaces.
  const Entry threshold = best.last.value() < infinity() ? best.last : Entry::missing();
  for (u32 n = threadIdx.x; n < best.kept; n += blockDim.x) {
    const Entry entry = has_bounds || arguments.ceilings ? threshold : best.entries[n];
    values[n] = entry.value(), columns[n] = (int)entry.column;
  }
}

template <class C>
INLINE void reduce_block(const Arguments& arguments) {
  using Entry = Entry<C::NAN_FIRST>;
  extern __shared__ __align__(16) char shared[];
  __shared__ u32 next;
  Entry* buffer = arguments.buffers ? (Entry*)arguments.buffers + blockIdx.x * arguments.room : (Entry*)shared;
  for (i64 line = blockIdx.x % arguments.search.lines, split = blockIdx.x / arguments.search.lines;
       line < arguments.search.lines; line += gridDim.x)
    rank_split<C>(arguments, line, split, {buffer, next, (u32)arguments.search.kept});
}
