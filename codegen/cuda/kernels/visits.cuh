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
  static constexpr int LANES = 8;  // that share a row
  const typename C::Arguments& arguments;
  const Assignment& task;
  u32 shared;

  INLINE int& slot() const { return *at_shared<int>(shared + L::LISTS - sizeof(int)); }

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
    __threadfence();
    slot() = number;
  }

  template <class Body>
  INLINE void each(Body body) const {
    Assignment visit = task;
    visit.is_visit = true, visit.visits = &arguments.visits;
#pragma unroll 1
    for (; Tile<C::COLUMNS>::first_of(visit).exists(); visit.first_interval++) {
      visit.first_line = slot() * (int)arguments.visits.block_rows;
      body(visit);
    }
  }

  template <class Body>
  INLINE void each_with_rows(int warp, Body body) const {
    each([&](const Assignment& visit) {
      prepare_rows(visit, warp);
      body(visit);
    });
    __threadfence();
    __syncwarp();
    if (lane_number() == 0) atomicAdd(arguments.visits.slots + slot(), -1);
  }

  INLINE void prepare_rows(const Assignment& visit, int warp) const {
    const int first = opaque(visit.first_row + warp / 4 * L::WARPGROUP_ROWS + layout::first_row(warp, 0));
    __syncwarp();
#pragma unroll 1
    for (int n = lane_number() / LANES; n < 16 * L::LAYERS; n += 32 / LANES) {
      const int row = first + n / 16 * LAYER_ROWS + n % 16;
      C::Rows::prepare(arguments.preparation, visit.batch, visit.line(row), min(row, visit.end_row - 1), visit.cell());
    }
    __syncwarp();
  }
};
