// Wide results as a second product: Σ_j s_ij (left_i right_j + row_i) = left_i Σ_j s_ij right_j + row_i Σ_j s_ij.
//
// The scalars s never leave the registers. Each lane of a quad ends up with another chunk of the features. The methods
// are those of narrow.cuh; an estimate's value is s, or its logarithm, and its weight the scale of the packed right_j.
#pragma once
#include "narrow.cuh"
#include "small_entries.cuh"
#include "turns.cuh"

template <class C>
struct WideSums : Estimates<C> {
  using Dots = typename Products<C>::Dots;
  using Mma = typename C::SecondMma;
  using Estimates<C>::thread;
  static constexpr int LAYERS = C::ROWS / 2, WIDTH = 4 * C::CHUNK;
  static constexpr bool IS_SCALED = sizeof(typename Mma::Accumulator) == 4;  // fp16, where the other format is fp64
  static constexpr bool IS_SPLIT = IS_SCALED && C::PLANES == 2;
  static constexpr int STEPS = C::COLUMNS / (IS_SCALED ? 16 : 4);
  static constexpr float DEPTH = 160;    // a score this far below its row's shift has an exponential of 0
  static constexpr float MODEST = 2048;  // up to this size, a score keeps the digits that half data needs
  using Operands = Fragment[STEPS][C::PLANES][LAYERS];

  real masses[C::ROWS] = {};  // Σ_j s_ij, over this lane's columns
  const Turns<C> turns{thread.task};

  // The states of a run's repaired pairs, in memory. In the output, each of their tiles would round the whole total.
  struct alignas(16) Repaired {
    real totals[C::ROWS][C::CHUNK], shifts[C::ROWS];
    bool exists[C::ROWS] = {};
  };

  using Scalars = real[C::ROWS][Dots::COLUMNS];
  // The estimate that stands for a flagged pair, and adds nothing.
  static INLINE real nothing() { return C::IS_EXP_SUM ? -infinity() : 0; }

  // For retake.cuh, the output also sums the size of each run's expanded terms.
  INLINE void open() const {
#pragma unroll
    for (int r = 0; r < C::ROWS; r++)
      if (const Slot slot = thread.slot(r); C::RETAKES && slot.writes) ((real*)slot.output.second)[slot.index] = 0;
  }

  INLINE void raise_floors() const {}

  INLINE void take(const Tile<C::COLUMNS>& tile, Dots& dots, const real* table, u32 factor, u32 list,
                   History<C>& history, bool is_reviewed, u32 (&flagged)[C::ROWS]) {
    // A tile that may take long gives up its turn at once, since the other warpgroup would run out of products.
    bool keeps_turn = C::TAKES_TURNS && !is_reviewed;
    if constexpr (IS_SPLIT) keeps_turn = keeps_turn && !__any_sync(~0u, SmallEntries<C>{*this, dots, table}.marks());
    turns.wait();
    if (!keeps_turn) turns.pass();

    Scalars scalars;
    if (!is_reviewed) {
      screen(dots, table, scalars, flagged);
    } else if constexpr (C::REVIEWS) {
      const auto take = [&](int, const Terms<1, 1>& terms, bool is_trusted, real& scalar) {
        is_trusted &= is_plain(terms.values[0]);
        scalar = is_trusted ? terms.values[0] : nothing();
        return is_trusted;
      };
      Review<C> review{{list}};
      review.template each_pair<Terms<1, 1>>(*this, tile, dots, history, flagged, take);
      review.collect(scalars);
    }
    if constexpr (IS_SPLIT) SmallEntries<C>{*this, dots, table}.take(tile, list, scalars, flagged);

    real units[C::ROWS];
    Operands operands;
    if constexpr (C::SCALE_IS_IN_SCORE) {
      convert_scores(scalars, operands, units, flagged);
    } else {
      real scales[Dots::COLUMNS];
#pragma unroll
      for (int k = 0; k < Dots::COLUMNS; k++) scales[k] = scale(dots, table, k);
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) {
        if constexpr (C::IS_EXP_SUM) raise_shift(r, scalars[r]);
#pragma unroll
        for (real& scalar : scalars[r]) scalar = exponential(r, scalar);
        units[r] = convert(r, scalars[r], scales, operands);
        flagged[r] = units[r] == 0 ? ~0u : flagged[r];
      }
    }
    if constexpr (C::TAKES_TURNS) Mma::pin(operands);
    if (keeps_turn) turns.pass();
    multiply(operands, factor, units);
  }

  INLINE void screen(Dots& dots, const real* table, Scalars& scalars, u32 (&flagged)[C::ROWS]) const {
    if constexpr (C::HAS_FLOORS)
      if (this->seems_strict(dots, table)) return screen_with<typename C::Strict>(dots, table, scalars, flagged);
    screen_with<typename C::Estimate>(dots, table, scalars, flagged);
  }
  template <class Formula>
  INLINE void screen_with(Dots& dots, const real* table, Scalars& scalars, u32 (&flagged)[C::ROWS]) const {
#pragma unroll
    for (int k = 0; k < Dots::COLUMNS; k++)
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) {
        Terms<1, 1> terms;
        bool is_trusted = this->template estimate<Formula>(dots, table, r, k, terms);
        if constexpr (C::SCALE_IS_IN_SCORE) {
          scalars[r][k] = is_trusted ? terms.values[0] : not_a_number();  // `convert_scores` flags it
        } else {
          is_trusted &= is_plain(terms.values[0]);
          scalars[r][k] = is_trusted ? terms.values[0] : nothing();
          set_unless(is_trusted, flagged[r], 1u << k);
        }
      }
  }

  // Whether an estimate can do without the guards.
  static INLINE bool is_plain(real value) {
    return C::IS_EXP_SUM ? !C::HAS_RECIPROCAL || value < infinity() : !C::IS_GUARDED || fabs(value) < infinity();
  }

  INLINE real scale(Dots& dots, const real* table, int k) const {
    Terms<1, 1> terms;
    this->estimate(dots, table, 0, k, terms);
    return terms.weights[0];
  }

  INLINE void raise_shift(int r, const real (&scores)[Dots::COLUMNS]) {
    real top = thread.states[r].shift[0];
#pragma unroll
    for (real score : scores) top = fmax(top, score);
    masses[r] *= thread.states[r].raise(0, largest_of_lanes<4>(top));
  }

  // A pair's scalar s: its estimate, or in an "exp_sum" the exponential of that less the shift.
  INLINE real exponential(int r, real value) const {
    if constexpr (C::IS_EXP_SUM) {
      value -= thread.states[r].shift[0];
      value = C::PLANES == 2 ? op::exp(value) : op::quick_exp(value);  // one plane has no range for subnormal terms
    }
    return value;
  }

  // Scales a row of the tile to the top of fp16's range, and returns the factor that undoes this after the product.
  // Returns 0 if the row is too large for that, or has a score of inf: all its pairs are then flagged.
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
      for (int k = 0; k < Dots::COLUMNS; k += 2) pack(operands, r, k, scalars[k] * gain, scalars[k + 1] * gain);
    } else {
#pragma unroll
      for (int k = 0; k < Dots::COLUMNS; k++) {
        operands[k][0][r / 2].words[r % 2] = __double2loint(scalars[k]);
        operands[k][0][r / 2].words[r % 2 + 2] = __double2hiint(scalars[k]);
      }
    }
    bool fits = largest < op::SCALABLE;
    if constexpr (C::IS_EXP_SUM) fits &= thread.states[r].shift[0] != infinity();
    if constexpr (C::HAS_ROW_TERM) masses[r] += fits ? mass : 0;
    return fits ? unit : 0;
  }

  // Does the work of `raise_shift`, `exponential` and `convert` for scores that hold the logarithm of their column's
  // scale. A row's largest in the tile then gives its unit too, and a pair takes three instructions.
  INLINE void convert_scores(Scalars& scores, Operands& operands, real (&units)[C::ROWS], u32 (&flagged)[C::ROWS]) {
    constexpr float LOG2_E = 1.4426950408889634f;
    real tops[C::ROWS];
    bool is_usual = true;
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) {
      real chains[] = {thread.states[r].shift[0] - DEPTH, scores[r][0]};
#pragma unroll
      for (int k = 1; k < Dots::COLUMNS; k++) chains[k % 2] = op::least<-1>(chains[k % 2], scores[r][k]);
      tops[r] = op::least<-1>(chains[0], chains[1]);
      is_usual &= fabs(tops[r]) < MODEST;
      tops[r] = largest_of_lanes<4>(tops[r]);
    }
    if (__builtin_expect(!__all_sync(~0u, is_usual), 0))
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) tops[r] = flag_unusual(thread.states[r].shift[0], scores[r], flagged[r]);
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) {
      auto& state = thread.states[r];
      state.raise(0, fmax(state.shift[0], tops[r]));
      // The weights and the values are each packed with a factor of 2^TOP, which the unit takes out.
      units[r] = op::exp(op::sub_shift(tops[r], state.shift[0])) * (real(1) / (1 << 2 * TOP));
      const real offset = fabs(tops[r]) < MODEST ? fma(tops[r], -LOG2_E, float(TOP)) : 0;
      const auto power = [&](int k) { return op::quick_exp2(fma(scores[r][k], LOG2_E, offset)); };
#pragma unroll
      for (int k = 0; k < Dots::COLUMNS; k += 2) pack(operands, r, k, power(k), power(k + 1));
    }
  }

  // Flags a row's scores of NaN and inf, and returns the largest of the others. If that one is beyond MODEST, it also
  // flags every score that adds to the row, since rounding has cost such scores the logarithm of their column's scale.
  static INLINE real flag_unusual(real shift, real (&scores)[Dots::COLUMNS], u32& flagged) {
    real top = shift - DEPTH;
#pragma unroll
    for (real score : scores) top = score < infinity() ? fmax(top, score) : top;
    top = largest_of_lanes<4>(top);
    const bool is_modest = fabs(top) < MODEST;
    const real limit = is_modest ? infinity() : fmax(top, shift) - DEPTH;
#pragma unroll
    for (int k = 0; k < Dots::COLUMNS; k++) {
      set_unless(scores[k] < limit, flagged, 1u << k);
      scores[k] = is_modest && scores[k] < limit ? scores[k] : nothing();
    }
    return top;
  }

  // Stores the scalars of row r with column k and the next.
  static INLINE void pack(Operands& operands, int r, int k, float first, float second) {
    float both[] = {first, second};
#pragma unroll
    for (int plane = 0; plane < C::PLANES; plane++)
      operands[k / 4][plane][r / 2].words[k / 2 % 2 * 2 + r % 2] = C::SecondFormat::take_halves(both);
  }

  // Takes the second product. Each tile starts from 0 and is added in float32, since the accumulator truncates.
  INLINE void multiply(Operands& operands, u32 factor, const real (&units)[C::ROWS]) {
#pragma unroll
    for (int first = 0; first < WIDTH; first += Mma::COLUMNS) {
      typename Mma::Accumulator sums[LAYERS][Mma::COLUMNS / 2];
      Mma::pin(operands);
      Mma::template start<false, LAYERS>(sums);
      multiply_steps<Mma, C::PLANES, STEPS, false, LAYERS, WIDTH>(
          sums, [&](int step, int plane) { return &operands[step][plane][0]; }, factor + point_offset<WIDTH>(first));
      Mma::template finish<LAYERS>(sums);
      Mma::template arrange<LAYERS>(sums);
#pragma unroll
      for (int r = 0; r < C::ROWS; r++)
#pragma unroll
        for (int c = 0; c < Mma::COLUMNS / 4; c++) {
          real& recent = thread.states[r].recent[first / 4 + c];
          const real sum = fma(real(sums[r / 2][layout::accumulator(r, c)]), units[r], recent);
          recent = C::SCALE_IS_IN_SCORE || units[r] != 0 ? sum : recent;
        }
    }
  }

  // A repaired pair's weight is not split into left and right, so it goes to a state of its own.
  INLINE void repair(Repair<C>& list, Repaired& repaired) {
    const Output states{repaired.totals, repaired.shifts};
#pragma unroll 1
    for (int r = 0; r < C::ROWS; r++) {
      if (list.first(r) == list.end(r)) continue;
      const Slot slot{states, r, true};
      const int first_feature = opaque(thread.chunk) * C::CHUNK;
      typename C::template State<C> state;
#pragma unroll 1
      for (int n = list.first(r); n < list.end(r); n++) {
        typename C::Terms terms;
        list.evaluate(n, C::row_offset(r) + lane_number() / 4, first_feature, terms);
        state.take_guarded(terms);
      }
      if (!repaired.exists[r]) state.open(slot);
      state.flush(slot);
      repaired.exists[r] = true;
    }
  }

  // Flushes the repaired states, and applies left_i and row_i, which are the value and the weight of C::Outer.
  INLINE void flush(Repaired& repaired) {
    const Tables& tables = this->arguments.outer;
    using Outer = typename C::Outer;
#pragma unroll 1
    for (int r = 0; r < C::ROWS; r++) {
      if (!repaired.exists[r]) continue;
      repaired.exists[r] = false;
      typename C::template State<C> state;
#pragma unroll
      for (int c = 0; c < C::CHUNK; c++) state.recent[c] = repaired.totals[r][c];
      if constexpr (C::IS_EXP_SUM) state.shift[0] = repaired.shifts[r];
      state.flush(thread.slot(r));
    }
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) {
      const i64 row = thread.task.line(opaque(thread.row(r)));
      const Line line{reals_of(tables.rows, thread.task.batch) + row * Outer::ROW_WIDTH};
      const Line parameters{reals_of(tables.parameters, thread.task.batch)};
      Terms<C::CHUNK, C::CHUNK> outer;
      Outer::evaluate(line, line, parameters, nullptr, opaque(thread.chunk) * C::CHUNK, outer);
      const real mass = C::HAS_ROW_TERM ? sum_of_lanes<4>(masses[r]) : 0;
      masses[r] = 0;
      real expanded = 0;
#pragma unroll
      for (int c = 0; c < C::CHUNK; c++) {
        real& recent = thread.states[r].recent[c];
        recent = recent == 0 ? 0 : recent * outer.values[c];
        expanded = fmax(expanded, fabs(recent));
        recent += mass == 0 ? 0 : mass * outer.weights[c];
      }
      if (const Slot slot = thread.slot(r); C::RETAKES && slot.writes)
        ((real*)slot.output.second)[slot.index] += expanded;
    }
  }
};
