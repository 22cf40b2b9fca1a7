// Two warpgroups that run in step both want the tensor cores at once, and then both want the ordinary units. So they
// take turns at the epilogue: one applies the formula while the other multiplies.
//
// For each tile, every warp waits for its warpgroup's turn once, and passes it on once.
#pragma once
#include "stages.cuh"

template <class C>
struct Turns {
  static_assert(!C::TAKES_TURNS || C::WARPGROUPS == 2, "each of two consumers has a named barrier");
  bool both_have_rows;  // a warpgroup with no rows takes no part

  INLINE Turns(const Task& task) : both_have_rows(C::TAKES_TURNS && Layout<C>::live_warpgroups(task) == 2) {}

  // A consumer's barrier is 1 or 2, its place in the block: the producer comes first, and barrier 0 is the block's own.
  static INLINE int own_barrier() { return threadIdx.x / WARPGROUP_THREADS; }

  INLINE void wait() const {
    if (both_have_rows) asm volatile("bar.sync %0, %1;" ::"r"(own_barrier()), "n"(2 * WARPGROUP_THREADS) : "memory");
  }
  INLINE void pass() const {
    if (both_have_rows)
      asm volatile("bar.arrive %0, %1;" ::"r"(3 - own_barrier()), "n"(2 * WARPGROUP_THREADS) : "memory");
  }
  // The first consumer has the first turn, and takes the last one back, so that no barrier is left half full.
  INLINE void open() const {
    if (own_barrier() == 2) pass();
  }
  INLINE void close() const {
    if (own_barrier() == 1) wait();
  }
};
