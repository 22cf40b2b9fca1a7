// sum over j of exp((-sum((x0_i - y1_j)^2))), with weight y2_j
using real = float;
constexpr bool PADS_STEPS = false;
#include "mma.cuh"
#include "mainloop.cuh"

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
        states0[0].add_product(v5, v5);
        const real c6 = columns[1].after(k1 * 8)[0 + k2];
        const real v7 = r3 - c6;
        states0[1].add_product(v7, v7);
        const real c8 = columns[2].after(k1 * 8)[0 + k2];
        const real v9 = r3 - c8;
        states0[2].add_product(v9, v9);
        const real c10 = columns[3].after(k1 * 8)[0 + k2];
        const real v11 = r3 - c10;
        states0[3].add_product(v11, v11);
      }
    }
    out[0] = fold::scatter<8, 4>(states0);
  }
  static INLINE void in_order(Pieces row, Pieces column, Pieces parameter, real* out) {

  }
};

struct ReviewFormula {
  using Row = InPlace<4>;
  using Parameters = InPlace<4>;
  static constexpr int ROW_WIDTH = 4, COLUMN_WIDTH = 5;

  template <class R, class C, class P, class Out>
  static INLINE bool evaluate(const R& row, const C& column, const P& parameter, const real* given, int first,
                              Out& out) {
    const real r0 = row[0];
    const real c1 = column[0];
    const real v2 = r0 + c1;
    const real v3 = op::neg(v2);
    const real c4 = column[1];
    const real r5 = row[1];
    const real v6 = op::fma(given[0], c4, r5);
    const real r7 = row[2];
    const real v8 = op::fma(v6, r7, c1);
    const real v9 = op::fma(v3, real(1.7888545989990235e-05), v8);
    const real v10 = op::neg(v9);
    const real v11 = op::squared_exp(v10);
    const real v12 = op::fma(v2, real(1.7888545989990235e-05), v8);
    const real v13 = op::neg(v12);
    const real v14 = op::squared_exp(v13);
    const real v15 = v14 * real(0.9999990463256836);
    const real v16 = op::neg(v15);
    const real v17 = op::fma(v11, real(1.0000009536743164), v16);
    const real v18 = op::abs(v8);
    const real v19 = op::neg(v18);
    const real v20 = v8 - v2;
    const real v21 = op::abs(v20);
    const real v22 = v2 * real(8.940696716308594e-08);
    const real v23 = op::fma(v21, real(2.980232238769531e-07), v22);
    const real v24 = op::fma(v19, real(1.1920928955078125e-06), v23);
    const real v25 = op::neg(v24);
    const real v26 = v23 * real(0.25);
    const real v27 = op::neg(v26);
    const real v28 = op::minimum(v25, v27);
    const real v29 = op::neg(v28);
    const real v30 = v2 * real(1.7888545989990235e-05);
    const real v31 = op::quick_div(real(1.0), v30);
    const real v32 = v29 * v31;
    const real v33 = v32 * real(0.5);
    const real p34 = parameter[0];
    const real v35 = v14 * p34;
    const real v36 = op::neg(v35);
    const real v37 = op::fma(v17, v33, v36);
    const real c38 = column[2];
    const real v39 = v37 * c38;
    const real c40 = column[3];
    const real v41 = v14 * c40;
    const real v42 = op::abs(v12);
    const real p43 = parameter[1];
    const real v44 = op::less(v42, p43);
    out.values[0] = v39;
    out.weights[0] = v41;
    return (v44 != 0);
  }
};

struct UnscreenedFormula {
  using Row = InPlace<4>;
  using Parameters = InPlace<4>;
  static constexpr int ROW_WIDTH = 4, COLUMN_WIDTH = 5;

  template <class R, class C, class P, class Out>
  static INLINE bool evaluate(const R& row, const C& column, const P& parameter, const real* given, int first,
                              Out& out) {
    const real c0 = column[1];
    const real r1 = row[1];
    const real v2 = op::fma(given[0], c0, r1);
    const real r3 = row[2];
    const real c4 = column[0];
    const real v5 = op::fma(v2, r3, c4);
    const real v6 = op::neg(v5);
    const real v7 = op::squared_exp(v6);
    const real c8 = column[4];
    out.values[0] = v7;
    out.weights[0] = c8;
    return true;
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
    const real r1 = row[0];
    const real v2 = op::fma(given[0], c0, r1);
    const real r3 = row[1];
    const real c4 = column[1];
    const real v5 = op::fma(v2, r3, c4);
    const real v6 = op::exp4(v5);
    const real c7 = column[2];
    const real r8 = row[2];
    const real v9 = op::abs(v5);
    const real v10 = op::less(r8, v9);
    out.values[0] = v6;
    out.weights[0] = c7;
    return (v10 != 0);
  }
};

using FirstMma = WarpMma<f16, float, 64>;

struct SharedMemory {
  static constexpr int LISTS = 128;
  static constexpr int LIST_BYTES = 4096;
  static constexpr int RING = 16512;
  static constexpr int SLOTS = 2;
  static constexpr int SLOT_BYTES = 8960;
  static constexpr int LEFT = 8192;
  static constexpr int WARPGROUP_BYTES = 0;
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
  static constexpr bool BY_CELLS = false;
  using Arguments = ::Arguments;
  using Exact = ExactFormula;
  using Folds = FoldFormula;
  using Reviewed = ReviewFormula;
  using Unscreened = UnscreenedFormula;
  using Verdict = ::Terms<1, 1>;
  using Riders = ::Riders<>;
  using Mma = FirstMma;
  using Estimate = EstimateFormula;
  using Shared = SharedMemory;
  template <class C> using Route = WholeTask<C>;
  template <class C> using State = Sum<C>;
  template <class C> using Epilogue = NarrowSums<C>;
  template <class C> using Multiplier = Products<C>;
  static constexpr int LANES = 4;
  static constexpr int FLUSH_TILES = 32;
  static constexpr bool IS_EXP_SUM = false;
  static constexpr bool HAS_ROW_TERM = false;
  static constexpr bool SCALE_IS_IN_SCORE = false;
  static constexpr bool HAS_FLOORS = false;
  static constexpr float FLOOR_SHARE = 0.000244140625;
  static constexpr bool SPECULATES = true;
  static constexpr int LISTED = 16;
  static constexpr bool CHECKS_ORDER = false;
  static constexpr bool HAS_RECIPROCAL = false;
  static constexpr bool REVIEWS = true;
  static constexpr bool RETAKES = false;
  static constexpr int RESULT_SIZE = 1;
  static constexpr int STASHED_GROUPS = 2;
  static constexpr int RIGHT_SIZE = 0;
  static constexpr int RIGHT_FEATURES = 1;
  static constexpr int BREAK_EVEN = 100;
  static constexpr float NEGLIGIBLE = 9.5367431640625e-07;
  static constexpr float LEAST_KEPT = 0.0625;
  static constexpr int WARPGROUPS = 1;
  static constexpr int REGISTERS = 0;
  static constexpr int PRODUCER_REGISTERS = 0;
  static constexpr int PRODUCTS = 1;
  static constexpr bool TAKES_PRODUCTS = true;
  static constexpr int PLANES = 2;
  static constexpr int STEPS = 2;
  static constexpr int STAGE_STEPS = 2;
  static constexpr bool IS_RESIDENT = true;
  static constexpr int GROUP = 0;
  static constexpr bool TAKES_TURNS = false;
  static constexpr int RUN_STEPS = 64;
  static INLINE constexpr int first_step(int product) { return product == 0 ? 0 : STEPS; }
};

extern "C" __global__ __launch_bounds__(128, 1) void reduce(const __grid_constant__ Config::Arguments arguments) {
  reduce_block<Config>(arguments);
}
