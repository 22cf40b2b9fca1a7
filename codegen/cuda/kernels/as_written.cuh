// What the kernels share that evaluate every pair as written: direct.cuh, two_phase.cuh and short_search.cuh.
#pragma once
#include "layouts.cuh"
#include "smallest.cuh"
#include "tasks.cuh"

using Arguments = DirectArguments;

struct Engine {
  static INLINE constexpr int row_offset(int r) { return layout::direct_row(1, 0, 0, r); }
};

// Updates the state of row r with the terms of COUNT consecutive columns.
template <class C, int COUNT>
INLINE void add_terms(ThreadState<C, typename C::Exact>& thread, int r, const typename C::Terms (&terms)[COUNT],
                      int first_column) {
  if constexpr (C::IS_GUARDED && !C::HAS_GUARDED_FORM) {  // the terms have their guards already
#pragma unroll
    for (int k = 0; k < COUNT; k++) thread.states[r].take_guarded(terms[k]);
  } else {
    thread.states[r].update(terms, first_column, thread.slot(r));
  }
}

// Takes the tiles from `first` up to `end` again with the formula's guards, for each row that they left not finite.
template <class C>
INLINE void retake_guarded(ThreadState<C, typename C::Exact>& thread, const real* lines, Tile<C::COLUMNS> first,
                           Tile<C::COLUMNS> end) {
#pragma unroll
  for (int r = 0; r < C::ROWS; r++) {
    auto& state = thread.states[r];
    if (state.is_finite()) continue;
    state.clear();
    // Where the formula's loops are not unrolled, only these copies leave the registers.
    const auto row = thread.rows[r];
    const auto parameters = thread.parameters;
#pragma unroll 1
    for (auto tile = first; tile.number != end.number; tile = tile.next(thread.task))
#pragma unroll 1
      for (int j = tile.first; j < tile.end(); j++) {
        typename C::Terms terms;
        const Pieces column{lines + (i64)j * C::Exact::COLUMN_WIDTH};
        C::Guarded::evaluate(row, column, parameters, nullptr, thread.first_feature(), terms);
        state.take_guarded(terms);
      }
  }
}
