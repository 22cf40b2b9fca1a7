// The direct engine: each thread evaluates the formula as written, for its rows against every column.
#pragma once
#include "work.cuh"

struct DirectArguments {
  Job job;
  Tables exact;
};

template <class C>
INLINE void reduce_directly(const DirectArguments& arguments) {
  using Exact = typename C::Exact;
  constexpr int LINE_BYTES = Exact::COLUMN_WIDTH * sizeof(real);
  extern __shared__ __align__(128) char shared[];

  const Job& job = arguments.job;
  Share<C, Exact> share(job, arguments.exact);
  for (auto tile = share.first_tile(job); tile.count; tile = tile.next(job, share.task)) {
    const char* lines = arguments.exact.columns.bytes(share.batch) + (i64)tile.first * LINE_BYTES;
    if constexpr (C::STAGES_COLUMNS) {
      __syncthreads();
      start_copy<C::THREADS, LINE_BYTES>(shared, lines, tile.count);
      finish_copies();
      lines = shared;
    }
    if (!share.warp_is_live()) continue;
#pragma unroll C::UNROLL
    for (int q = 0; q < tile.count; q++) {
      const Line column{(const real*)(lines + (i64)q * LINE_BYTES)};
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) {
        typename C::Terms terms;
        Exact::evaluate(share.rows[r], column, share.parameters, nullptr, share.first_feature, terms);
        share.states[r].update(terms, tile.first + q);
      }
    }
    share.end_tile(tile);
  }
  share.finish();
}
