// 2 to the power <left, right> + row + column, for a warp's rows against 8 columns of up to 8 features (bounded.cuh).
//
// Both sides are split into a high and a low half. The three products and the row's term fill two instructions, whose
// accumulators start from the column's term. So a pair's exponent takes no ordinary instruction at all.
#pragma once
#include "mma_sync.cuh"
#include "tasks.cuh"

template <class C, class Form = typename C::Form>
struct Exponentials {
  static constexpr u32 ONES = 0x3c003c00;  // a pair of ones in fp16
  // The left operands of the two instructions, for every 16 rows. `small` has the rows' low and high halves, and gives
  // the two products of a low half with a high one. `large` has their high halves and the row's term.
  Fragment small[C::ROWS / 2], large[C::ROWS / 2];

  // Lane l has features 2 (l % 4) and the next. Past the last one, a row has 0 and a column anything finite.
  static INLINE int feature(int k) { return lane_number() % 4 * 2 + k; }

  INLINE Exponentials(const ThreadState<C, typename C::Exact>& thread, const Tables& tables) {
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) {
      const real* line =
          reals_of(tables.rows, thread.task.batch) + (i64)thread.task.line(thread.row(r)) * C::Exact::ROW_WIDTH;
      float left[2], term[] = {line[Form::ROW], 0};
#pragma unroll
      for (int k = 0; k < 2; k++) left[k] = feature(k) < Form::FEATURES ? line[Form::LEFT + feature(k)] : 0;
      const u32 high = large[r / 2].words[r % 2] = f16::take_halves(left);
      // The shuffle gives this copy a register of its own. The assembler would otherwise copy it before every MMA.
      small[r / 2].words[r % 2 + 2] = __shfl_sync(~0u, high, lane_number());
      small[r / 2].words[r % 2] = f16::take_halves(left);
      u32 piece = 0;  // each lane of the quad has another 11 bits of the term
#pragma unroll
      for (int lane = 0; lane < 3; lane++) {
        const u32 halves = f16::take_halves(term);
        piece = lane_number() % 4 == lane ? halves : piece;
      }
      large[r / 2].words[r % 2 + 2] = piece;
    }
  }

  // Calls take(r, column, exponential) for this thread's pairs. line(column) is a column's line.
  template <class Lines, class Take>
  INLINE void each(Lines line, Take take) const {
    // The columns are interleaved, so that those of a quad's lanes are neighbours, in different banks.
    const int own[] = {lane_number() % 4, lane_number() % 4 + 4};
    const real* operand = line(lane_number() / 8 + lane_number() / 4 % 2 * 4) + Form::RIGHT;
    float right[] = {operand[min(feature(0), Form::FEATURES - 1)], operand[min(feature(1), Form::FEATURES - 1)]};
    const u32 high = f16::take_halves(right), both[] = {high, f16::take_halves(right)}, with_ones[] = {high, ONES};
    float terms[4];  // each is loaded twice, or the assembler would copy it for every instruction
#pragma unroll
    for (int e = 0; e < 4; e++) terms[e] = ((const volatile real*)line(own[e % 2]))[Form::COLUMN];
#pragma unroll
    for (int m = 0; m < C::ROWS / 2; m++) {
      float exponents[] = {terms[0], terms[1], terms[2], terms[3]};
      mma(f16{}, exponents, small[m].words, both);
      mma(f16{}, exponents, large[m].words, with_ones);
#pragma unroll
      for (int e = 0; e < 4; e++) take(2 * m + e / 2, own[e % 2], op::quick_exp2(exponents[e]));
    }
  }
};
