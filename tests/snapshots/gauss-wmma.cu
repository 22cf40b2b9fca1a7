// sum over j of exp((-sum((x0_i - y1_j)^2))), with weight y2_j
using real = float;
#include "wmma.cuh"
#include "team.cuh"

struct ExactFormula {
  using Row = InPlace<0>;
  using Parameters = InPlace<0>;
  static constexpr int ROW_WIDTH = 0, COLUMN_WIDTH = 4;

  template <class R, class C, class P, class Out>
  static INLINE bool evaluate(const R& row, const C& column, const P& parameter, const real* given, int first,
                              Out& out) {
    const real v0 = op::neg(given[0]);
    const real v1 = op::exp(v0);
    const real c2 = column[0];
    out.values[0] = v1;
    out.weights[0] = c2;
    return true;
  }
};

struct FoldFormula {
  static constexpr int COUNT = 1, LANES = 8, UNIT = 4;
  static constexpr int ROW_WIDTH = 32, COLUMN_WIDTH = 32;

  static INLINE void evaluate(SharedLine row, const SharedLine* columns, SharedLine parameter, int lane, real* out) {
    fold::sum states0[4];
    #pragma unroll 1
    for (int k1 = 0; k1 < 1; k1++) {
      #pragma unroll
      for (int k2 = 0; k2 < 4; k2++) {
        const real r3 = row.after(k1 * 8)[0 + k2];
        const real c4 = columns[0].after(k1 * 8)[0 + k2];
        const real v5 = r3 - c4;
        const real v6 = op::power<2>(v5);
        states0[0].add(v6, ((k1 * 8 + lane) * 4 + k2));
        const real c7 = columns[1].after(k1 * 8)[0 + k2];
        const real v8 = r3 - c7;
        const real v9 = op::power<2>(v8);
        states0[1].add(v9, ((k1 * 8 + lane) * 4 + k2));
        const real c10 = columns[2].after(k1 * 8)[0 + k2];
        const real v11 = r3 - c10;
        const real v12 = op::power<2>(v11);
        states0[2].add(v12, ((k1 * 8 + lane) * 4 + k2));
        const real c13 = columns[3].after(k1 * 8)[0 + k2];
        const real v14 = r3 - c13;
        const real v15 = op::power<2>(v14);
        states0[3].add(v15, ((k1 * 8 + lane) * 4 + k2));
      }
    }
    out[0] = fold::scatter<8, 4>(states0);
  }
};

struct EstimateFormula {
  using Row = Held<4>;
  using Parameters = Held<0>;
  static constexpr int ROW_WIDTH = 4, COLUMN_WIDTH = 3;

  template <class R, class C, class P, class Out>
  static INLINE bool evaluate(const R& row, const C& column, const P& parameter, const real* given, int first,
                              Out& out) {
    const real c0 = column[0];
    const real v1 = given[0] * c0;
    const real r2 = row[0];
    const real v3 = v1 + r2;
    const real r4 = row[1];
    const real v5 = v3 * r4;
    const real c6 = column[1];
    const real v7 = v5 + c6;
    const real v8 = op::exp2(v7);
    const real c9 = column[2];
    const real r10 = row[2];
    const real v11 = op::abs(v7);
    const real v12 = op::less(r10, v11);
    out.values[0] = v8;
    out.weights[0] = c9;
    return (v12 != 0);
  }
};

using FirstMma = WarpMma<f16, float, 64>;

struct SharedMemory {
  static constexpr int LISTS = 128;
  static constexpr int LIST_BYTES = 3648;
  static constexpr int RING = 14720;
  static constexpr int SLOTS = 2;
  static constexpr int SLOT_BYTES = 8960;
  static constexpr int LEFT = 8192;
  static constexpr int TEAM_BYTES = 0;
  static constexpr int FACTOR = 8192;
  static constexpr int FACTOR_BYTES = 0;
  static constexpr int TABLE = 8192;
  static constexpr int TABLE_BYTES = 768;
};

struct Config : Engine {
  using Terms = ::Terms<1, 1>;
  using Total = double;
  static constexpr int ROWS = 4;
  static constexpr int COLUMNS = 64;
  static constexpr int BATCH = 1;
  static constexpr int CHUNK = 1;
  static constexpr int CHUNKS = 1;
  static constexpr int VALUES = 1;
  static constexpr bool HAS_WEIGHT = true;
  static constexpr bool STAGES_COLUMNS = true;
  static constexpr bool NAN_FIRST = false;
  static constexpr bool IS_GUARDED = false;
  static constexpr bool HAS_STRONG_ZERO = false;
  using Arguments = ::Arguments;
  using Exact = ExactFormula;
  using Folds = FoldFormula;
  using Mma = FirstMma;
  using Estimate = EstimateFormula;
  using Shared = SharedMemory;
  template <class C> using State = Sum<C>;
  template <class C> using Finisher = NarrowSums<C>;
  template <class C> using Multiplier = Products<C>;
  static constexpr int LANES = 4;
  static constexpr int SETTLE_TILES = 32;
  static constexpr bool IS_EXP_SUM = false;
  static constexpr bool HAS_ROW_TERM = false;
  static constexpr bool SPECULATES = true;
  static constexpr int LISTED = 16;
  static constexpr int TEAMS = 1;
  static constexpr int REGISTERS = 0;
  static constexpr int PRODUCER_REGISTERS = 0;
  static constexpr int PRODUCTS = 1;
  static constexpr bool TAKES_PRODUCTS = true;
  static constexpr int PLANES = 2;
  static constexpr int STEPS = 2;
  static constexpr int STAGE_STEPS = 2;
  static constexpr bool IS_RESIDENT = true;
  static constexpr int GROUP = 0;
  static INLINE constexpr int first_step(int product) { return product == 0 ? 0 : STEPS; }
};

extern "C" __global__ __launch_bounds__(128, 1) void reduce(const __grid_constant__ Config::Arguments arguments) {
  reduce_block<Config>(arguments);
}
