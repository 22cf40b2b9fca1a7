// The wmma engine: warps take the products on tensor cores, and each thread finishes the reduction of its rows.
#pragma once
#include "products.cuh"
#include "work.cuh"

struct WmmaArguments {
  Job job;
  Tables exact, estimate;
  Operand left, right;  // packed
};

template <class C>
struct WmmaBlock {
  using L = Layout<C>;
  using Exact = typename C::Exact;
  using Estimate = typename C::Estimate;
  using Columns = Tile<C::COLUMNS>;

  const WmmaArguments& arguments;
  Share<C, Estimate> share;
  typename C::template Products<C> products;

  INLINE WmmaBlock(const WmmaArguments& arguments) : arguments(arguments), share(arguments.job, arguments.estimate) {}

  // While one stage is multiplied, the next one arrives in the other half of the buffer.
  INLINE void reduce() {
    extern __shared__ __align__(128) char shared[];
    auto* strips = (typename L::Accumulator*)(shared + 2 * L::STAGE + threadIdx.x / 32 * L::WARP_STRIPS);
    int current = L::STAGE;

    Columns tile = share.first_tile(arguments.job);
    fetch(tile, 0, shared);
    if (share.warp_is_live()) products.open(packed_row(share.warp_row));
    while (tile.count) {
      const Columns next = tile.next(arguments.job, share.task);
      products.clear();
#pragma unroll 1
      for (int number = 0; number < L::STAGES_PER_TILE; number++) {
        finish_copies();
        const bool is_last = number + 1 == L::STAGES_PER_TILE;
        fetch(is_last ? next : tile, is_last ? 0 : number + 1, shared + current);
        current = L::STAGE - current;
        if (share.warp_is_live()) products.absorb(number, shared_address(shared + current));
      }
      if (share.warp_is_live()) finish_tile(tile, shared + current, strips);
      tile = next;
    }
    share.finish();
  }

  INLINE const char* packed_row(i64 row) const { return arguments.left.bytes(share.batch) + row * L::LINE; }
  INLINE const char* table_line(i64 column) const {
    return arguments.estimate.columns.bytes(share.batch) + column * L::TABLE_LINE;
  }

  INLINE void fetch(const Columns tile, int number, char* stage) const {
    constexpr int BYTES = C::STAGE_STEPS * L::STEP;
    if (!tile.count) return;
    const char* columns = arguments.right.bytes(share.batch) + (i64)tile.first * L::LINE;
    start_copy<C::THREADS, BYTES, L::PITCH, L::LINE>(stage, columns + number * BYTES, tile.count);
    if constexpr (!C::IS_RESIDENT) {
      const int first = share.task.first_row, rows = share.task.end_row - first;
      start_copy<C::THREADS, BYTES, L::PITCH, L::LINE>(stage + L::LEFT, packed_row(first) + number * BYTES, rows);
    }
    if constexpr (C::STAGES_COLUMNS) {
      if (number + 1 < L::STAGES_PER_TILE) return;
      start_copy<C::THREADS, L::TABLE_LINE>(stage + L::TABLE, table_line(tile.first), tile.count);
    }
  }

  INLINE void finish_tile(const Columns tile, const char* stage, typename L::Accumulator* strips) {
#pragma unroll 1
    for (int first = 0; first < tile.count; first += STRIP) {
      const int count = min(tile.count - first, STRIP);
      products.store(first / STRIP, shared_address(stage), strips);
      __syncwarp();
      u32 open[C::ROWS];
      const char* lines = C::STAGES_COLUMNS ? stage + L::TABLE + first * L::TABLE_LINE : table_line(tile.first + first);
      offer_estimates(strips + threadIdx.x % 32, lines, count, open);
#pragma unroll
      for (int r = 0; r < C::ROWS; r++)
        if (open[r] && share.is_live(r)) evaluate_exactly(r, tile.first + first, open[r]);
      __syncwarp();
    }
    share.end_tile();
  }

  // Leaves in open[r] a bit for each of the `count` columns that row r's estimate did not deal with.
  INLINE void offer_estimates(typename L::Accumulator* dots, const char* lines, int count, u32 (&open)[C::ROWS]) {
    // No estimate trusts a NaN, so the columns past a ragged end need no test of their own below.
#pragma unroll 1
    for (int q = count; q < STRIP; q++)
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) dots[q * L::STRIP_PITCH + r * 32] = not_a_number();

#pragma unroll
    for (int r = 0; r < C::ROWS; r++) open[r] = 0;
#pragma unroll C::UNROLL
    for (int q = 0; q < STRIP; q++) {
      const Line column{(const real*)(lines + (C::STAGES_COLUMNS ? q : min(q, count - 1)) * L::TABLE_LINE)};
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) {
        real dot[C::PRODUCTS];
#pragma unroll
        for (int p = 0; p < C::PRODUCTS; p++) dot[p] = dots[p * L::STRIP_SIZE + q * L::STRIP_PITCH + r * 32];
        typename C::Terms terms;
        const bool is_trusted = Estimate::evaluate(share.rows[r], column, share.parameters, dot, share.first_feature, terms);
        if (!share.states[r].offer(terms, is_trusted)) open[r] |= 1u << q;
      }
    }
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) open[r] &= (1u << count) - 1;
  }

  // The repair of close pairs, and the ranking of candidate neighbours: the formula as written, on the original values.
  INLINE void evaluate_exactly(int r, int first_column, u32 open) {
    typename Exact::Row row;
    typename Exact::Parameters parameters;
    row.open(arguments.exact.rows.reals(share.batch), share.row(r), arguments.job.rows);
    parameters.open(arguments.exact.parameters.reals(share.batch), 0, 1);
#pragma unroll 1
    for (; open; open &= open - 1) {
      const int j = first_column + __ffs(open) - 1;
      const Line column{arguments.exact.columns.reals(share.batch) + (i64)j * Exact::COLUMN_WIDTH};
      typename C::Terms terms;
      Exact::evaluate(row, column, parameters, nullptr, share.first_feature, terms);
      share.states[r].update(terms, j);
    }
  }
};
