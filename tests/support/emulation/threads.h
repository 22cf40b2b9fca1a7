// CUDA's threads as coroutines. Blocks run one after another, and a thread runs until it must wait for another.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

struct Index {
  unsigned x, y;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulated {

constexpr int MOST_THREADS = 1024, STACK_BYTES = 1 << 17, WORDS = 16;

alignas(1024) static char shared[1 << 18];
static char stacks[MOST_THREADS][STACK_BYTES];
static jmp_buf scheduler, threads[MOST_THREADS];
static bool has_stack[MOST_THREADS], is_done[MOST_THREADS];
static int running;
static uint64_t steps;  // counts whatever could end another thread's wait
static void (*kernel)(const void*);
static const void* arguments;

[[noreturn]] inline void fail(const char* what) {
  fprintf(stderr, "emulated GPU: %s, in thread %u of block (%u, %u)\n", what, threadIdx.x, blockIdx.x, blockIdx.y);
  abort();
}

inline int lane() { return threadIdx.x % 32; }

[[gnu::noinline]] inline void yield() {
  if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

static struct Warp {
  int arrived;
  unsigned round;
  uint64_t words[2][32][WORDS];
} warps[MOST_THREADS / 32];

// Waits for the whole warp, and gives every lane's words.
inline auto& exchange(const uint64_t* own, int count) {
  Warp& warp = warps[threadIdx.x / 32];
  const unsigned round = warp.round;
  memcpy(warp.words[round % 2][lane()], own, 8 * count), steps++;
  if (++warp.arrived == 32) warp.arrived = 0, warp.round++;
  while (warp.round == round) yield();
  return warp.words[round % 2];
}

static struct Barrier {
  int arrived, sum, sums[2];
  unsigned round;
} barriers[16];

// A named barrier for `count` threads, or with 0 for all that have not returned. Gives the sum of their values.
inline int arrive(int name, int count, bool waits = true, int value = 0) {
  Barrier& barrier = barriers[name];
  const unsigned round = barrier.round;
  barrier.arrived++, barrier.sum += value, steps++;
  while (barrier.round == round) {
    if (barrier.arrived >= (count ? count : running))
      barrier.sums[round % 2] = barrier.sum, barrier.arrived = barrier.sum = 0, barrier.round++, steps++;
    else if (waits)
      yield();
    else
      break;
  }
  return barrier.sums[round % 2];
}

// Hopper's barriers in shared memory, by their addresses. Copies are done at once, so no bytes are ever awaited.
static struct Mbarrier {
  int count, pending, phase;
  void arrive(int threads) {
    steps++, pending -= threads;
    if (pending < 0) fail("too many arrivals at an mbarrier");
    if (pending == 0) pending = count, phase ^= 1;
  }
} mbarriers[16];

inline void serve() {
  for (;;) {
    kernel(arguments);
    is_done[threadIdx.x] = true, running--, steps++;
    yield();
  }
}

[[gnu::noinline]] inline void resume(unsigned thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (has_stack[thread]) _longjmp(threads[thread], 1);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[thread],
  context.uc_stack.ss_size = STACK_BYTES - 64 * (thread % 61);  // spreads them over the cache
  makecontext(&context, serve, 0);
  has_stack[thread] = true;
  setcontext(&context);
}

// Each warp runs as far ahead of the others as it can: in even blocks the first warp leads, and in odd ones the last.
inline void run_block(unsigned shared_bytes) {
  memset(shared, 0xff, shared_bytes), memset(is_done, 0, sizeof(is_done));
  const unsigned count = (blockDim.x + 31) / 32;
  for (running = blockDim.x; running;) {
    const uint64_t at_start = steps;
    for (unsigned n = 0; n < count; n++)
      for (uint64_t before = steps - 1; before != steps;) {
        const unsigned first = 32 * (blockIdx.x % 2 ? count - 1 - n : n);
        before = steps;
        for (unsigned thread = first; thread < first + 32 && thread < blockDim.x; thread++)
          if (!is_done[thread]) resume(thread);
      }
    if (steps == at_start) fail("a deadlock");
  }
  for (const Barrier& barrier : barriers)
    if (barrier.arrived) fail("a barrier is left half full");
}

}  // namespace emulated

extern "C" void launch(void (*kernel)(const void*), unsigned x, unsigned y, unsigned threads, unsigned shared_bytes,
                       const void* arguments) {
  emulated::kernel = kernel, emulated::arguments = arguments;
  gridDim = {x, y}, blockDim = {threads, 1};
  for (blockIdx.y = 0; blockIdx.y < y; blockIdx.y++)
    for (blockIdx.x = 0; blockIdx.x < x; blockIdx.x++) emulated::run_block(shared_bytes);
}
