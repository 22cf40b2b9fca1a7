// A block whose threads all copy the stages, and then all work on them.
#pragma once
#include "stages.cuh"

// While one stage is in use, the next one arrives in the other slot.
template <class C>
struct SharedFeed {
  static_assert(C::SLOTS == 2, "one barrier for each stage guards two slots");
  Stages<C> stages;
  u32 slots, arriving;
  int threads;

  INLINE void fetch() {
    if (!stages.tile.exists()) return;
    stages.fetch(
        [&](int offset, const char* from, int bytes) { start_copy(slots + arriving + offset, from, bytes, threads); });
  }
  INLINE u32 acquire() {
    finish_copies(threads);
    const u32 stage = slots + arriving;
    arriving = C::SLOT_BYTES - arriving;
    fetch();
    return stage;
  }
  INLINE void release() {}
  INLINE void release_tail() {}
};

template <class C>
INLINE void reduce_block(const typename C::Arguments& arguments) {
  const Assignment task(arguments.job);
  const u32 shared = shared_memory();
  const int warp = warp_number(), teams = C::TEAMS == 1 ? 1 : Layout<C>::live_teams(task);
  if (warp / 4 >= teams) return;
  SharedFeed<C> feed{{arguments, task}, shared + Layout<C>::SLOTS, 0, teams * TEAM_THREADS};
  feed.fetch();
  walk_team<C>(arguments, task, feed, shared, warp);
}
