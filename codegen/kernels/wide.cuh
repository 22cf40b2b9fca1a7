// Wide results as a second product: Σ_j s_ij (left_i right_j + row_i) = left_i Σ_j s_ij right_j + row_i Σ_j s_ij.
//
// The scalars s never leave the registers. Each lane of a quad ends up with another chunk of the features. The methods
// are those of narrow.cuh; an estimate's value is s, or its logarithm, and its weight the scale of the packed right_j.
#pragma once
#include "narrow.cuh"

template <class C>
struct WideSums : Estimates<C> {
  using Dots = typename Products<C>::Dots;
  using Mma = typename C::SecondMma;
  using Estimates<C>::share;
  static constexpr int LAYERS = C::ROWS / 2, WIDTH = 4 * C::CHUNK;
  static constexpr bool IS_SCALED = sizeof(typename Mma::Accumulator) == 4;  // fp16, where the other format is fp64
  static constexpr int STEPS = C::COLUMNS / (IS_SCALED ? 16 : 4);
  using Operands = Fragment[STEPS][C::PLANES][LAYERS];

  real masses[C::ROWS] = {};  // Σ_j s_ij, over this lane's columns

  INLINE void take(Dots& dots, const real* table, u32 factor, u32 (&open)[C::ROWS]) {
    real scalars[C::ROWS][Dots::COLUMNS], scales[Dots::COLUMNS], units[C::ROWS];
    Terms<1, 1> terms;
#pragma unroll
    for (int k = 0; k < Dots::COLUMNS; k++)
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) {
        bool is_trusted = this->estimate(dots, table, r, k, terms);
        if constexpr (C::IS_GUARDED && !C::IS_EXP_SUM) is_trusted &= fabs(terms.values[0]) < infinity();
        scalars[r][k] = is_trusted ? terms.values[0] : C::IS_EXP_SUM ? -infinity() : 0;
        set_unless(is_trusted, open[r], 1u << k);
      }
#pragma unroll
    for (int k = 0; k < Dots::COLUMNS; k++) this->estimate(dots, table, 0, k, terms), scales[k] = terms.weights[0];
    Operands operands;
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) {
      if constexpr (C::IS_EXP_SUM) exponentiate(r, scalars[r]);
      units[r] = convert(r, scalars[r], scales, operands);
      open[r] = units[r] == 0 ? ~0u : open[r];
    }
    multiply(operands, factor, units);
  }

  INLINE void exponentiate(int r, real (&scores)[Dots::COLUMNS]) {
    auto& state = share.states[r];
    real top = state.shift[0];
#pragma unroll
    for (int k = 0; k < Dots::COLUMNS; k++) top = fmax(top, scores[k]);
    masses[r] *= state.raise(0, largest_of_lanes<4>(top));
#pragma unroll
    for (int k = 0; k < Dots::COLUMNS; k++) scores[k] = op::exp(scores[k] - state.shift[0]);
  }

  // Brings a row of the tile to the top of fp16's range, and returns what 1 is then worth in the product.
  // Returns 0 if the row is too large for that, or has a score of inf: all its pairs are then left open.
  INLINE real convert(int r, real (&scalars)[Dots::COLUMNS], const real (&scales)[Dots::COLUMNS], Operands& operands) {
    real mass = 0, largest = 0, unit = 1;
#pragma unroll
    for (int k = 0; k < Dots::COLUMNS; k++) {
      mass += scalars[k];
      if constexpr (IS_SCALED) scalars[k] *= scales[k];
      largest = fmax(largest, fabs(scalars[k]));
    }
    largest = largest_of_lanes<4>(largest);
    if constexpr (IS_SCALED) {
      const real scale = op::scale(largest), gain = op::inverse(scale);
      unit = scale * (real(1) / (1 << TOP));
#pragma unroll
      for (int k = 0; k < Dots::COLUMNS; k += 2) {
        float both[] = {float(scalars[k] * gain), float(scalars[k + 1] * gain)};
#pragma unroll
        for (int plane = 0; plane < C::PLANES; plane++)
          operands[k / 4][plane][r / 2].words[k / 2 % 2 * 2 + r % 2] = take_halves(both);
      }
    } else {
#pragma unroll
      for (int k = 0; k < Dots::COLUMNS; k++) {
        operands[k][0][r / 2].words[r % 2] = __double2loint(scalars[k]);
        operands[k][0][r / 2].words[r % 2 + 2] = __double2hiint(scalars[k]);
      }
    }
    bool fits = largest < op::SCALABLE;
    if constexpr (C::IS_EXP_SUM) fits &= share.states[r].shift[0] != infinity();
    if constexpr (C::HAS_ROW_TERM) masses[r] += fits ? mass : 0;
    return fits ? unit : 0;
  }

  // Two values rounded to fp16. What the rounding missed stays behind.
  static INLINE u32 take_halves(float (&both)[2]) {
    u32 word;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(both[0]), "f"(both[1]));
#else
    word = f16::round(both[0]) | (u32)f16::round(both[1]) << 16;
#endif
    unsigned short low, high;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
    both[0] -= f16::widen(low), both[1] -= f16::widen(high);
    return word;
  }

  // Each tile has sums of its own, since the accumulator truncates.
  INLINE void multiply(Operands& operands, u32 factor, const real (&units)[C::ROWS]) {
#pragma unroll
    for (int first = 0; first < WIDTH; first += Mma::COLUMNS) {
      typename Mma::Accumulator sums[LAYERS][Mma::COLUMNS / 2];
      Mma::pin(operands);
      Mma::template start<false, LAYERS>(sums);
      multiply_steps<Mma, C::PLANES, STEPS, false, LAYERS, WIDTH>(
          sums, [&](int step, int plane) { return &operands[step][plane][0]; }, factor + first * HALF_BYTES);
      Mma::template finish<LAYERS>(sums);
#pragma unroll
      for (int r = 0; r < C::ROWS; r++)
#pragma unroll
        for (int c = 0; c < Mma::COLUMNS / 4; c++) {
          real& recent = share.states[r].recent[first / 4 + c];
          const real sum = recent + sums[r / 2][layout::accumulator(r, c)] * units[r];
          recent = units[r] != 0 ? sum : recent;
        }
    }
  }

  // A close pair's weight is not expanded, so it goes straight to the output.
  INLINE void repair(Repair<C>& list) {
#pragma unroll 1
    for (int r = 0; r < C::ROWS; r++) {
      if (list.first(r) == list.end(r)) continue;
      const Slot slot = share.slot(r);
      const int first_feature = anew(share.chunk) * C::CHUNK;
      typename C::template State<C> state;
#pragma unroll 1
      for (int n = list.first(r); n < list.end(r); n++) {
        typename C::Terms terms;
        list.evaluate(n, C::row_offset(r) + lane_number() / 4, first_feature, terms);
        state.take_guarded(terms);
      }
      state.settle(slot);
    }
  }

  // The value of C::Outer is left_i, and its weight row_i.
  INLINE void settle(const Tables& tables) {
    using Outer = typename C::Outer;
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) {
      const i64 row = min(anew(share.row(r)), share.task.end_row - 1);
      const Line line{tables.rows.reals(share.task.batch) + row * Outer::ROW_WIDTH};
      const Line parameters{tables.parameters.reals(share.task.batch)};
      Terms<C::CHUNK, C::CHUNK> outer;
      Outer::evaluate(line, line, parameters, nullptr, anew(share.chunk) * C::CHUNK, outer);
      const real mass = C::HAS_ROW_TERM ? sum_of_lanes<4>(masses[r]) : 0;
      masses[r] = 0;
#pragma unroll
      for (int c = 0; c < C::CHUNK; c++) {
        real& recent = share.states[r].recent[c];
        recent = (recent == 0 ? 0 : recent * outer.values[c]) + (mass == 0 ? 0 : mass * outer.weights[c]);
      }
    }
  }
};
