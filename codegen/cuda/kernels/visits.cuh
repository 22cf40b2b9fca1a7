// A task over cells is a list of visits, each to some columns of one cell (docs/cells.md).
//
// The columns were packed about their own cells' centres. Before a visit, each warp prepares its rows about that
// cell's centre. They go to scratch memory, of which a block holds one slot while it runs.
#pragma once
#include "prepare.cuh"
#include "stages.cuh"

template <class Base, int ARRAYS>
struct VisitingArguments : Base {
  Visits visits;
  PrepareArguments<ARRAYS> preparation;
};

// The methods are those of `WholeTask` (stages.cuh).
template <class C>
struct VisitByVisit {
  using L = Layout<C>;
  static constexpr int LANES = 8;  // so many share a row, as in codegen/cuda/preparation_source.py
  const typename C::Arguments& arguments;
  const Assignment& task;
  u32 shared;

  // These lie just before the warps' lists, where they take no registers: behind the pipeline's barriers, or on wmma in
  // the padding of the last row of the last warp's tile.
  INLINE int& slot() const { return *at_shared<int>(shared + L::LISTS - sizeof(int)); }
  INLINE int& first_line() const { return *at_shared<int>(shared + L::LISTS - 2 * sizeof(int)); }
  static INLINE void fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

  INLINE bool is_empty() const {
    return is_called_off(arguments.preparation.order.verdict) || !Tile<C::COLUMNS>::first_of(task).exists();
  }

  // There are as many slots as blocks can run at once. A slot counts the warps that still use it.
  INLINE void open(int warps) const {
    const Visits& visits = arguments.visits;
    u32 processor;
    asm("mov.u32 %0, %%smid;" : "=r"(processor));
    u32 number = processor * (u32)visits.slots_per_processor % (u32)visits.slot_count;
    while (atomicCAS(visits.slots + number, 0, warps)) number = (number + 1) % (u32)visits.slot_count;
    fence();
    slot() = number, first_line() = number * visits.block_rows;
  }

  template <class Body>
  INLINE void each(Body body) const {
    Assignment visit = task;
    visit.is_visit = true, visit.visits = &arguments.visits, visit.first_line = &first_line();
#pragma unroll 1
    for (; Tile<C::COLUMNS>::first_of(visit).exists(); visit.first_interval++) body(visit);
  }

  template <class Body>
  INLINE void each_with_rows(int warp, Body body) const {
    each([&](const Assignment& visit) {
      prepare_rows(visit, warp);
      body(visit);
    });
    __syncwarp();
    if (lane_number() == 0) fence(), atomicAdd(arguments.visits.slots + slot(), -1);
  }

  INLINE void prepare_rows(const Assignment& visit, int warp) const {
    const int first = opaque(visit.first_row + warp / 4 * L::WARPGROUP_ROWS + layout::first_row(warp, 0));
    const auto row = [&](int n) { return first + n / 16 * LAYER_ROWS + n % 16; };
    const auto sorted = [&](int n) { return min(row(n), visit.end_row - 1); };
    // Each lane looks up one row, so that the rounds below do not wait for that in turn.
    const int cell = visit.cell(), own = lane_number() % (16 * L::LAYERS);
    const u32 number = Sorted(arguments.preparation.order, visit.batch, ROW).original(sorted(own));
    __syncwarp();
#pragma unroll 1
    for (int n = lane_number() / LANES; n < 16 * L::LAYERS; n += 32 / LANES)
      C::Rows::prepare(
          {arguments.preparation, visit.batch, visit.line(row(n)), sorted(n), __shfl_sync(~0u, number, n), cell});
    __syncwarp();
  }
};
