// The wmma engine: each warp multiplies by itself, and all of them copy the stages.
//
// Which lane holds which entry of a WMMA fragment is not documented, and differs between GPUs. So fragments are only
// loaded from memory, multiplied, added entry by entry, and stored. A warp stores its products to a small tile of its
// own in shared memory, from which each thread takes the pairs that layouts.py gives it.
#pragma once
#include "pipeline.cuh"
#include "products.cuh"

// `Instruction` is from codegen/cuda/hardware.py. It multiplies SIDE rows by SIDE columns, over one of a step's PARTS.
template <class Instruction, int WIDTH>
struct Wmma : ByWarps<typename Instruction::Sum, WIDTH> {
  static_assert(PADS_STEPS, "wmma.load needs a point's step in one piece");
  using Accumulator = typename Wmma::ByWarps::Accumulator;
  using Sums = typename Wmma::ByWarps::Sums;
  using Words = typename Instruction::Words;
  static constexpr int SIDE = Instruction::SIDE, PARTS = Instruction::PARTS;
  static constexpr int BLOCKS = 16 / SIDE, BLOCK_SUMS = SIDE * SIDE / 32;  // along a side of 16, and in each block

  // A step of a warp's 16 rows in one layer.
  struct Held {
    Words words[BLOCKS][PARTS];
  };

  static INLINE u32 own_tile() {
    return shared_memory() + BARRIER_BYTES + threadIdx.x / 32 * 16 * TILE_PITCH * sizeof(Accumulator);
  }

  // `Address` is a pointer to global memory, or an address in shared memory.
  template <class Address>
  static INLINE Held load(Address rows) {
    Held held;
#pragma unroll
    for (int n = 0; n < BLOCKS * PARTS; n++)
      Instruction::load_rows(held.words[n / PARTS][n % PARTS],
                             rows + n / PARTS * SIDE * PITCH + n % PARTS * HALF_BYTES);
    return held;
  }
  template <int POINTS, class Address>
  static INLINE Held hold(Address plane, int layer) {
    return load(plane + (layer * LAYER_ROWS + threadIdx.x % WARPGROUP_THREADS / 32 * 16) * PITCH);
  }

  template <bool ADDS, int LAYERS, int POINTS>
  static INLINE void multiply(Sums* sums, const Held* rows, u32 columns) {
#pragma unroll
    for (int n = 0; n < WIDTH / SIDE * PARTS; n++) {
      Words right;
      Instruction::load_columns(right, columns + n / PARTS * SIDE * PITCH + n % PARTS * HALF_BYTES);
#pragma unroll
      for (int m = 0; m < LAYERS * BLOCKS; m++) {
        Accumulator* block = &sums[m / BLOCKS][(n / PARTS * BLOCKS + m % BLOCKS) * BLOCK_SUMS];
        Instruction::multiply(block, rows[m / BLOCKS].words[m % BLOCKS][n % PARTS], right);
      }
    }
  }
  template <bool ADDS, int LAYERS, int POINTS>
  static INLINE void multiply(Sums* sums, Staged rows, u32 columns) {
    Held loaded[LAYERS];
#pragma unroll
    for (int m = 0; m < LAYERS; m++) loaded[m] = hold<0>(rows.address, m);
    multiply<ADDS, LAYERS, POINTS>(sums, loaded, columns);
  }
  // A second product's left side comes from the threads' registers, and passes through the warp's tile.
  template <bool ADDS, int LAYERS, int POINTS>
  static INLINE void multiply(Sums* sums, const Fragment* rows, u32 columns) {
    constexpr bool IS_F64 = sizeof(Accumulator) == 8;  // a lane then has the two words of one double
    const u32 own = own_tile() + lane_number() / 4 * PITCH + lane_number() % 4 * (IS_F64 ? 8 : 4);
    Held loaded[LAYERS];
#pragma unroll
    for (int m = 0; m < LAYERS; m++) {
#pragma unroll
      for (int w = 0; w < 4; w++)
        *at_shared<u32>(own + w % 2 * 8 * PITCH + w / 2 * (IS_F64 ? 4 : HALF_BYTES)) = rows[m].words[w];
      __syncwarp();
      loaded[m] = load(own_tile());
      __syncwarp();
    }
    multiply<ADDS, LAYERS, POINTS>(sums, loaded, columns);
  }

  template <int LAYERS>
  static INLINE void arrange(Sums* sums) {
    struct alignas(2 * sizeof(Accumulator)) Two {
      Accumulator first, second;
    };
    const Accumulator* own =
        at_shared<Accumulator>(own_tile()) + layout::first_row(0, lane_number()) * TILE_PITCH + lane_number() % 4 * 2;
#pragma unroll
    for (int n = 0; n < LAYERS * WIDTH / 16; n++) {
      Accumulator* square = &sums[n / (WIDTH / 16)][n % (WIDTH / 16) * 8];
#pragma unroll
      for (int b = 0; b < BLOCKS * BLOCKS; b++) {
        const u32 corner = (b % BLOCKS * TILE_PITCH + b / BLOCKS) * SIDE * sizeof(Accumulator);
        Instruction::store(own_tile() + corner, square + b * BLOCK_SUMS);
      }
      __syncwarp();
#pragma unroll
      for (int e = 0; e < 4; e++) {
        const int r = e % 2, k = e / 2 * 2;
        const Two two = *(const Two*)(own + layout::row_offset(r) * TILE_PITCH + layout::column(0, k));
        square[layout::accumulator(r, k)] = two.first, square[layout::accumulator(r, k + 1)] = two.second;
      }
      __syncwarp();
    }
  }
};
