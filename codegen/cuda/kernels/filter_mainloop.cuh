// The mainloop of a search, for one warpgroup. The products give only lower bounds, which go to C::Epilogue:
//
//   expect   precedes a tile's products.
//   take     sees its bounds, while its stage is held.
//   record   follows once the stage is free.
//   finish   follows the last tile.
#pragma once
#include "products.cuh"

// The base of a search's epilogues, whose estimate is one number for each pair.
template <class C>
struct ScalarEstimates : Estimates<C> {
  INLINE real at(typename Products<C>::Dots& dots, const real* table, int r, int k, real threshold = 0) const {
    typename C::Terms terms;
    const auto& own = this->thread;
    this->template evaluate<typename C::Estimate>(dots, own.rows[r], table, own.parameters, r, k, threshold, terms);
    return terms.value(0);
  }
  // The mainloop calls these before and after each tile's `take`. An epilogue that needs them defines its own.
  INLINE void expect(const Tile<C::COLUMNS>&) {}
  INLINE void record(const Tile<C::COLUMNS>&) {}
};

template <class C, class Pipeline>
INLINE void mainloop(const typename C::Arguments& arguments, const Assignment& task, Pipeline& pipeline, u32 shared,
                     int warp) {
  using L = Layout<C>;
  const typename C::template Multiplier<C> products(L::packed_rows(arguments, task, warp / 4));
  ThreadState<C, typename C::Estimate> thread(task, arguments.estimate, L::first_row(task, warp), blockIdx.y);
  typename C::template Epilogue<C> epilogue(thread, arguments, shared + L::LISTS + warp * L::LIST_BYTES);

  for (auto tile = Tile<C::COLUMNS>::first_of(task); tile.exists(); tile = tile.next(task)) {
    typename Products<C>::Dots dots;
    epilogue.expect(tile);
    const u32 stage = products.take(dots, pipeline, warp / 4);
    epilogue.take(dots, L::table(arguments, task, tile, stage), tile);
    pipeline.release_tail();
    epilogue.record(tile);
  }
  epilogue.finish();
}
