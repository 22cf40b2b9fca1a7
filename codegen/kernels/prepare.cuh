// Before the pairs: one kernel for the rows and one for the columns compute what is hoisted, fill the tables and
// pack the products' sides. A few lanes share each point, and stride over its features.
#pragma once
#include "formats.cuh"
#include "memory.cuh"

namespace op {

// The power of two that brings a point's largest feature to [2^14, 2^15), the top of fp16's range.
INLINE real scale(real largest) {
  constexpr int EXPONENTS = IS_DOUBLE ? 1000 : 110;
  return ldexp(real(1), max(-EXPONENTS, min(ilogb(largest), EXPONENTS)) - 14);
}

}  // namespace op

template <class Side>
struct PrepareArguments {
  i64 batches, points;
  Operand parameters;
  char* outputs[Side::OUTPUTS];  // each has all the batches
  Operand variables[Side::VARIABLES];
};

template <class Side>
struct Point {
  const PrepareArguments<Side>& arguments;
  i64 line, batch, number;
  int lane;

  // Lanes past the last point repeat it, so that every lane of a warp takes part in its shuffles.
  INLINE Point(const PrepareArguments<Side>& arguments) : arguments(arguments), lane(threadIdx.x % Side::LANES) {
    line = min(((i64)blockIdx.x * blockDim.x + threadIdx.x) / Side::LANES, arguments.batches * arguments.points - 1);
    batch = arguments.batches == 1 ? 0 : line / arguments.points;
    number = line - batch * arguments.points;
  }

  INLINE const real* parameters() const { return arguments.parameters.reals(batch); }
  INLINE const real* variable(int index, int size) const {
    return arguments.variables[index].reals(batch) + number * size;
  }

  // The fold of all the point's lanes, in each of them.
  template <class Fold>
  static INLINE void join(Fold& fold) {
#pragma unroll
    for (int distance = Side::LANES / 2; distance; distance /= 2) fold.merge_lane(distance);
  }

  template <int OUTPUT, int WIDTH, bool IS_TRANSPOSED>
  INLINE void tabulate(int k, real value) const {
    const i64 place = IS_TRANSPOSED ? (batch * WIDTH + k) * arguments.points + number : line * WIDTH + k;
    ((real*)arguments.outputs[OUTPUT])[place] = value;
  }

  // Feature k of the packed line, counted over all the products. `gain` is one over the point's scale.
  template <int OUTPUT, class Format, int PLANES, int LINE_BYTES>
  INLINE void pack(int k, real value, real gain) const {
    using Stored = typename Format::Stored;
    constexpr int PER_STEP = STEP_BYTES / sizeof(Stored);
    const bool vanishes = value != 0 && fabs(value * gain) < Format::FLOOR;
    const real scaled = vanishes ? copysign(Format::FLOOR, value) : value * gain;
    Stored* step = (Stored*)(arguments.outputs[OUTPUT] + line * LINE_BYTES) + k / PER_STEP * PLANES * PER_STEP;
    const Stored high = Format::round(scaled);
    step[k % PER_STEP] = high;
    if constexpr (PLANES == 2) step[PER_STEP + k % PER_STEP] = Format::round(scaled - Format::widen(high));
  }
};
