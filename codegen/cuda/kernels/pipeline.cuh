// The double-buffered pipeline of every tiled engine but wgmma: all the threads of a block copy each stage, and use it.
#pragma once
#include "stages.cuh"

// While one stage is in use, the next one arrives in the other slot.
template <class C>
struct SharedPipeline {
  static_assert(C::Shared::SLOTS == 2, "one barrier for each stage guards two slots");
  Stages<C> stages;
  u32 slots, arriving;
  int threads;

  // The threads that copy have other work, so copies take as few instructions as they can.
  INLINE void copy(u32 to, const char* from, int bytes) const {
    constexpr int ROUND = WARPGROUP_THREADS * HALF_BYTES, RUN = 4 * ROUND;
    if constexpr (C::WARPGROUPS == 1) {
#pragma unroll 1
      for (; bytes >= RUN; to += RUN, from += RUN, bytes -= RUN)
#pragma unroll
        for (int offset = 0; offset < RUN; offset += ROUND)
          copy_piece(to + threadIdx.x * HALF_BYTES + offset, from + threadIdx.x * HALF_BYTES + offset);
    }
    start_copy(to, from, bytes, threads);
  }
  INLINE void fetch() {
    if (!stages.tile.exists()) return;
    stages.fetch([&](int offset, const char* from, int bytes) { copy(slots + arriving + offset, from, bytes); });
  }
  INLINE u32 acquire() {
    finish_copies(threads);
    const u32 stage = slots + arriving;
    arriving = C::Shared::SLOT_BYTES - arriving;
    fetch();
    return stage;
  }
  INLINE void release() {}
  INLINE void release_tail() {}
};

template <class C>
INLINE void reduce_block(const typename C::Arguments& arguments) {
  const Assignment task(arguments.schedule);
  const u32 shared = shared_memory();
  const typename C::template Route<C> route{arguments, task, shared};
  if (route.is_empty() || is_idle<C>(arguments, task)) return;
  const int warp = warp_number(), warpgroups = C::WARPGROUPS == 1 ? 1 : Layout<C>::live_warpgroups(task);
  const int threads = warpgroups * WARPGROUP_THREADS;
  if constexpr (C::BY_CELLS) {
    if (threadIdx.x == 0) route.open(4 * warpgroups);
    __syncthreads();
  }
  if (warp / 4 >= warpgroups) return;
  route.each_with_rows(warp, [&](const Assignment& part) {
    if constexpr (C::BY_CELLS) finish_copies(threads);  // all the rows are then written, and both slots are free
    SharedPipeline<C> pipeline{{arguments, part}, shared + Layout<C>::RING, 0, threads};
    pipeline.fetch();
    mainloop<C>(arguments, part, pipeline, shared, warp);
  });
}
