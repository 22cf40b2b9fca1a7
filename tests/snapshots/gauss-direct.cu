// sum over j of exp((-sum((x0_i - y1_j)^2))), with weight y2_j
using real = float;
#include "direct.cuh"

struct ExactFormula {
  using Row = Held<4>;
  using Parameters = Held<0>;
  static constexpr int ROW_WIDTH = 4, COLUMN_WIDTH = 4;

  template <class R, class C, class P, class Out>
  static INLINE bool evaluate(const R& row, const C& column, const P& parameter, const real* given, int first,
                              Out& out) {
    fold::sum state0;
    #pragma unroll
    for (int k1 = 0; k1 < 3; k1++) {
      const real r2 = row[0 + k1];
      const real c3 = column[0 + k1];
      const real v4 = r2 - c3;
      state0.add_product(v4, v4);
    }
    const real v5 = state0.result();
    const real v6 = op::neg(v5);
    const real v7 = op::exp(v6);
    const real c8 = column[3];
    out.values[0] = v7;
    out.weights[0] = c8;
    return true;
  }
};

struct Config : Engine {
  using Terms = ::Terms<1, 1>;
  using Total = double;
  static constexpr int ROWS = 4;
  static constexpr int COLUMNS = 256;
  static constexpr int BATCH = 16;
  static constexpr int CHUNK = 1;
  static constexpr int CHUNKS = 1;
  static constexpr int VALUES = 1;
  static constexpr bool HAS_WEIGHT = true;
  static constexpr bool STAGES_COLUMNS = true;
  static constexpr bool NAN_FIRST = false;
  static constexpr bool IS_GUARDED = false;
  static constexpr bool HAS_STRONG_ZERO = false;
  static constexpr bool BY_CELLS = false;
  using Arguments = ::Arguments;
  using Exact = ExactFormula;
  template <class C> using State = Sum<C>;
  static constexpr int LANES = 1;
  static constexpr int FLUSH_TILES = 2;
  static constexpr bool HAS_GUARDED_FORM = false;
};

extern "C" __global__ __launch_bounds__(128, 2) void reduce(const __grid_constant__ Config::Arguments arguments) {
  reduce_block<Config>(arguments);
}
