// The wmma engine: warps take the products on tensor cores, and each thread finishes the reduction of its rows.
#pragma once
#include "products.cuh"
#include "work.cuh"

struct WmmaArguments {
  Job job;
  Tables exact, estimate;
  Operand left, right;  // packed
};

// One predicated instruction, where the compiler would select and add.
INLINE void set_unless(bool condition, u32& mask, u32 bit) {
  asm("{.reg .pred p; setp.eq.u32 p, %1, 0; @p or.b32 %0, %0, %2;}" : "+r"(mask) : "r"((u32)condition), "r"(bit));
}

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
    char* shared = shared_memory();
    const int warp = warp_number();
    auto* strips = (const typename L::Accumulator*)(shared + 2 * L::STAGE + warp * L::WARP_STRIPS);
    int current = L::STAGE;

    Columns tile = share.first_tile(arguments.job);
    fetch(tile, 0, shared);
    if (share.warp_is_live()) products.open(packed_row(share.warp_row));
    while (tile.count) {
      products.clear();
#pragma unroll 1
      for (int number = 0; number < L::STAGES_PER_TILE; number++) {
        finish_copies();
        const bool is_last = number + 1 == L::STAGES_PER_TILE;
        fetch(is_last ? tile.next(arguments.job, share.task) : tile, is_last ? 0 : number + 1, shared + current);
        current = L::STAGE - current;
        if (share.warp_is_live()) products.absorb(number, shared_address(shared + current), warp);
      }
      if (share.warp_is_live()) finish_tile(tile, shared + current, strips);
      tile = tile.next(arguments.job, share.task);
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
      // No estimate trusts a NaN, so the columns past a ragged end need no test of their own.
      constexpr int WIDTH = Estimate::COLUMN_WIDTH;
#pragma unroll 1
      for (int k = tile.count * WIDTH + threadIdx.x; k < C::COLUMNS * WIDTH; k += C::THREADS)
        ((real*)(stage + L::TABLE))[k] = not_a_number();
    }
  }

  INLINE void finish_tile(const Columns tile, const char* stage, const typename L::Accumulator* strips) {
#pragma unroll 1
    for (int first = 0; first < tile.count; first += STRIP) {
      const int count = min(tile.count - first, STRIP);
      const char* lines = C::STAGES_COLUMNS ? stage + L::TABLE + first * L::TABLE_LINE : table_line(tile.first + first);
      u32 open[C::ROWS] = {};
      products.store(shared_address(stage) + first * L::PITCH, shared_address(strips));
      __syncwarp();
      offer_estimates(strips + threadIdx.x % 32, lines, count, open);
      __syncwarp();
#pragma unroll
      for (int r = 0; r < C::ROWS; r++)
        if (open[r] && share.is_live(r)) evaluate_exactly(r, tile.first + first, open[r] & ((1u << count) - 1));
    }
    share.end_tile(tile);
  }

  // Sets a bit of open[r] for each column of the strip that row r's estimate does not deal with. It has no branch.
  INLINE void offer_estimates(const typename L::Accumulator* dots, const char* lines, int count, u32 (&open)[C::ROWS]) {
#pragma unroll C::UNROLL
    for (int q = 0; q < STRIP; q++) {
      const auto column = column_line(lines, C::STAGES_COLUMNS ? q : min(q, count - 1));
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) {
        real dot[C::PRODUCTS];
#pragma unroll
        for (int p = 0; p < C::PRODUCTS; p++) dot[p] = dots[p * L::STRIP_SIZE + q * L::STRIP_PITCH + r * 32];
        typename C::Terms terms;
        bool is_trusted = Estimate::evaluate(share.rows[r], column, share.parameters, dot, share.first_feature, terms);
        is_trusted &= C::STAGES_COLUMNS || q < count;
        set_unless(share.states[r].offer(terms, is_trusted), open[r], 1u << q);
      }
    }
  }

  static INLINE auto column_line(const char* lines, int q) {
    if constexpr (C::STAGES_COLUMNS && L::TABLE_LINE == 16 && !IS_DOUBLE)
      return read_four(lines + q * 16);
    else
      return Line{(const real*)(lines + (i64)q * L::TABLE_LINE)};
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
