// The wgmma engine, for Hopper: a warpgroup multiplies as one, and a producer warp fills the pipeline with bulk
// copies. While one warpgroup applies the formula, the tensor cores work for another.
#pragma once
#include "products.cuh"
#include "turns.cuh"

// `Instruction` is from codegen/cuda/hardware.py.
template <class Instruction, int WARPGROUP_ROWS>
struct WarpgroupMma : KnownLayout {
  using Accumulator = typename Instruction::Sum;
  static constexpr int COLUMNS = Instruction::COLUMNS;
  using Sums = Accumulator[COLUMNS / 2];
  static constexpr bool SHARES_COLUMNS = false;

  // The matrix descriptor of an unswizzled operand: its address, and the strides to the other half and to the next 8
  // points, in 16 bytes.
  template <int POINTS>
  static INLINE i64 describe(u32 address) {
    return (i64)8 << 32 | (address / 16 + (POINTS << 16));
  }

  // The instructions run in the background. These keep the compiler from moving their registers' other uses in between.
  template <class Operands>
  static INLINE void pin(Operands& operands) {
#pragma unroll
    for (int k = 0; k < sizeof(Operands) / 4; k++) asm volatile("" : "+r"(((u32*)operands)[k]));
  }
  static INLINE void pin_sum(float& sum) { asm volatile("" : "+f"(sum)); }
  static INLINE void pin_sum(int& sum) { asm volatile("" : "+r"(sum)); }
  template <int LAYERS>
  static INLINE void pin_sums(Sums* sums) {
#pragma unroll
    for (int e = 0; e < LAYERS * COLUMNS / 2; e++) pin_sum(sums[e / (COLUMNS / 2)][e % (COLUMNS / 2)]);
  }
  template <bool ADDS, int LAYERS>
  static INLINE void start(Sums* sums) {
    if constexpr (ADDS) pin_sums<LAYERS>(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  }
  template <int LAYERS>
  static INLINE void finish(Sums* sums) {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin_sums<LAYERS>(sums);
  }

  template <bool ADDS, int LAYERS, int POINTS>
  static INLINE void multiply(Sums* sums, const Fragment* rows, u32 columns) {
#pragma unroll
    for (int m = 0; m < LAYERS; m++)
      Instruction::run(Number<ADDS>{}, sums[m], rows[m].words, describe<POINTS>(columns));
  }
  template <bool ADDS, int LAYERS, int POINTS>
  static INLINE void multiply(Sums* sums, Staged rows, u32 columns) {
#pragma unroll
    for (int m = 0; m < LAYERS; m++) {
      const i64 layer = describe<WARPGROUP_ROWS>(rows.address + m * LAYER_ROWS * HALF_BYTES);
      Instruction::run(Number<ADDS>{}, sums[m], layer, describe<POINTS>(columns));
    }
  }
};

// The pipeline: a ring of slots. Each has two barriers: one opens when its stage has arrived, and one when every lane
// has released it. Where rows stream and each visit rewrites them (visits.cuh), one more opens when they are written.
template <class C>
struct Ring {
  static_assert(16 * (C::Shared::SLOTS + 1) <= Layout<C>::LISTS, "the barriers fit");
  static constexpr bool AWAITS_ROWS = C::BY_CELLS && !C::IS_RESIDENT;
  u32 shared, slot = 0, parity = 0, rows_parity = 0;

  INLINE u32 full() const { return shared + 16 * slot; }
  INLINE u32 empty() const { return full() + 8; }
  INLINE u32 rows_written() const { return shared + 16 * C::Shared::SLOTS + 8; }
  INLINE u32 stage() const { return shared + Layout<C>::RING + slot * C::Shared::SLOT_BYTES; }
  INLINE void advance() {
    if (++slot == C::Shared::SLOTS) slot = 0, parity ^= 1;
  }
  static INLINE void wait(u32 barrier, u32 parity) {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(barrier),
        "r"(parity)
        : "memory");
  }
  static INLINE void arrive(u32 barrier, u32 count = 1) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
  }

  INLINE void open(int lanes) {
#pragma unroll
    for (int k = 0; k < 2 * (C::Shared::SLOTS + AWAITS_ROWS); k++)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared + 8 * k), "r"(k % 2 ? lanes : 1) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  // The fence orders a thread's own stores before the bulk copies that read them.
  INLINE void publish_rows() const {
    if constexpr (AWAITS_ROWS) {
      asm volatile("fence.proxy.async.global;" ::: "memory");
      arrive(rows_written());
    }
  }

  INLINE void produce(Stages<C> stages) {
    if constexpr (AWAITS_ROWS) wait(rows_written(), rows_parity), rows_parity ^= 1;
    for (; stages.tile.exists(); advance()) {
      wait(empty(), parity ^ 1);
      stages.fetch([&](int offset, const char* from, int bytes) {
        asm volatile(
            "mbarrier.expect_tx.shared::cta.b64 [%3], %2;"
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(stage() +
                                                                                                            offset),
            "l"(from), "r"(bytes), "r"(full())
            : "memory");
      });
      arrive(full());
    }
  }

  INLINE u32 acquire() const {
    wait(full(), parity);
    return stage();
  }
  INLINE void release() {
    __syncwarp();
    if (lane_number() == 0) arrive(empty(), 32);
    advance();
  }
  // Threads read a tail with ordinary loads, which the next bulk copy could overtake without the fence.
  // Each then arrives by itself, since racecheck does not follow one lane's arrival for the others.
  INLINE void release_tail() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    arrive(empty());
    advance();
  }
};

// Registers are reallocated by whole warpgroups, so the producer has one to itself: the first of the block.
template <class C>
INLINE void reduce_block(const typename C::Arguments& arguments) {
  const Assignment task(arguments.schedule);
  Ring<C> ring{shared_memory()};
  const typename C::template Route<C> route{arguments, task, ring.shared};
  if (route.is_empty() || is_idle<C>(arguments, task)) return;
  const int warp = warp_number() - 4, warps = 4 * Layout<C>::live_warpgroups(task);
  if (threadIdx.x == 0) ring.open(32 * warps), route.open(warps);
  __syncthreads();
  if (warp < 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(C::PRODUCER_REGISTERS));
    if (threadIdx.x == 0) route.each([&](const Assignment& part) { ring.produce({arguments, part}); });
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(C::REGISTERS));
    if (warp >= warps) return;
    const Turns<C> turns(task);
    turns.open();
    route.each_with_rows(warp, [&](const Assignment& part) {
      ring.publish_rows();
      mainloop<C>(arguments, part, ring, ring.shared, warp);
    });
    turns.close();
  }
}
