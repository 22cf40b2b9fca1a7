// What the tiled engines read, and how it passes through shared memory.
#pragma once
#include "formats.cuh"
#include "tasks.cuh"

using Arguments = TiledArguments;

// Shared memory holds the barriers, a list for each warp (repair.cuh, filter.cuh), and a ring of slots, each for one
// stage.
//
// Where the rows stay in registers, a tile is one stage: its columns' steps, and then its tail, which is their table
// and the second product's factor. Otherwise it is several stages with a few steps of the columns and of each
// warpgroup's rows, and a last one with the tail, unless a fold has none. The offsets are from
// codegen/cuda/shared_memory.py.
template <class C>
struct Layout : C::Shared {
  using S = typename C::Shared;
  static constexpr int LAYERS = C::ROWS / 2, WARPGROUP_ROWS = LAYERS * LAYER_ROWS;
  static constexpr int COLUMN_STEP = C::PLANES * C::COLUMNS * PITCH, ROW_STEP = C::PLANES * WARPGROUP_ROWS * PITCH;
  static constexpr bool HAS_TAIL = S::FACTOR_BYTES + S::TABLE_BYTES > 0 || C::TAKES_PRODUCTS;
  static_assert(S::RING % 128 == 0 && S::SLOT_BYTES % 128 == 0, "slots are aligned");

  // A block starts at the warpgroup that holds its first row. Warpgroups past its last row do nothing.
  static INLINE int first_warpgroup(const Task& task) { return task.first_row / WARPGROUP_ROWS; }
  static INLINE int live_warpgroups(const Task& task) {
    return (task.end_row - 1) / WARPGROUP_ROWS + 1 - first_warpgroup(task);
  }
  static INLINE const char* packed_rows(const Arguments& arguments, const Assignment& task, int warpgroup) {
    const int first = task.is_visit ? (u32)*task.first_line / WARPGROUP_ROWS : first_warpgroup(task);
    return bytes_of(arguments.left, task.batch) + (i64)(first + warpgroup) * C::STEPS * ROW_STEP;
  }
  // This thread's first row, where `warp` counts among the warps of all the warpgroups.
  static INLINE int first_row(const Task& task, int warp) {
    return (first_warpgroup(task) + warp / 4) * WARPGROUP_ROWS + layout::first_row(warp, lane_number());
  }
  static INLINE const real* table(const Arguments& arguments, const Assignment& task, Tile<C::COLUMNS> tile,
                                  u32 stage) {
    if constexpr (C::STAGES_COLUMNS) return at_shared<real>(stage + S::TABLE);
    return reals_of(arguments.estimate.columns, task.batch) + (i64)tile.corner() * C::Estimate::COLUMN_WIDTH;
  }
};

// Whether a block has nothing to do. Only a filter can tell (filter.cuh).
template <class C>
INLINE bool is_idle(const Arguments&, const Assignment&) {
  return false;
}

// How a block goes through its task: at once, as here, or visit by visit (visits.cuh).
//
//   is_empty        tells that the block may return at once.
//   open            is called by one thread, before a barrier of the block.
//   each            calls body(part) for each part of the task.
//   each_with_rows  does so for a consumer warp, whose rows it has made ready for that part.
template <class C>
struct WholeTask {
  const Arguments& arguments;
  const Assignment& task;
  u32 shared;

  INLINE bool is_empty() const { return false; }
  INLINE void open(int) const {}
  template <class Body>
  INLINE void each(Body body) const {
    body(task);
  }
  template <class Body>
  INLINE void each_with_rows(int, Body body) const {
    body(task);
  }
};

// Defined in mainloop.cuh or filter_mainloop.cuh. An engine's `reduce_block` calls it with its pipeline.
template <class C, class Pipeline>
INLINE void mainloop(const typename C::Arguments& arguments, const Assignment& task, Pipeline& pipeline, u32 shared,
                     int warp);

// A block's stages, in the order in which it takes them.
template <class C>
struct Stages {
  using L = Layout<C>;
  const Arguments& arguments;
  const Assignment& task;
  Tile<C::COLUMNS> tile;
  int step = 0;

  INLINE Stages(const Arguments& arguments, const Assignment& task)
      : arguments(arguments), task(task), tile(Tile<C::COLUMNS>::first_of(task)) {}

  // Calls copy(offset in the slot, source, bytes) for each part of the next stage.
  template <class Copy>
  INLINE void fetch(Copy copy) {
    const i64 number = (u32)tile.first / C::COLUMNS;
    const char* columns = bytes_of(arguments.right, task.batch) + number * C::STEPS * L::COLUMN_STEP;
    if constexpr (C::IS_RESIDENT) {
      copy(0, columns, L::LEFT);
    } else if (step < C::STEPS) {
      int steps = C::STAGE_STEPS;
      repeat<C::PRODUCTS>([&](auto p) {
        constexpr int END = C::first_step(p.value + 1);
        steps = step < END ? min(steps, END - step) : steps;
      });
      copy(0, columns + step * L::COLUMN_STEP, steps * L::COLUMN_STEP);
#pragma unroll 1
      for (int warpgroup = 0; warpgroup < L::live_warpgroups(task); warpgroup++) {
        const char* rows = L::packed_rows(arguments, task, warpgroup) + step * L::ROW_STEP;
        copy(L::LEFT + warpgroup * L::WARPGROUP_BYTES, rows, steps * L::ROW_STEP);
      }
      step += steps;
      if (L::HAS_TAIL || step < C::STEPS) return;
    }
    if constexpr (L::FACTOR_BYTES > 0) {
      const i64 piece = number * gridDim.y + blockIdx.y;
      copy(L::FACTOR, bytes_of(arguments.factor, task.batch) + piece * L::FACTOR_BYTES, L::FACTOR_BYTES);
    }
    if constexpr (L::TABLE_BYTES > 0)
      copy(L::TABLE, bytes_of(arguments.estimate.columns, task.batch) + number * L::TABLE_BYTES, L::TABLE_BYTES);
    step = 0, tile = tile.next(task);
  }
};
