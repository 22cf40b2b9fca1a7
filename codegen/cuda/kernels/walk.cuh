// Skips the pairs that cannot matter (docs/skipping.md). A warp takes a packet of rows down the tree of boxes.cuh, and
// enters a box if any of them needs it.
//
// A walker is one row's state, which also judges boxes (walking_sums.cuh, walking_search.cuh, walking_lists.cuh):
//
//   judge   says from a box's bounds whether the row needs it, and how promising it is.
//   skip    notes that a box is left out.
//   take    takes some columns of a leaf.
//   finish  leaves the output as redux/runtime/states.py has it.
#pragma once
#include "boxes.cuh"
#include "packets.cuh"

using Arguments = WalkArguments;

struct Engine {};

struct Verdict {
  bool is_needed;
  real priority;  // of two boxes, the row would rather enter the one with the greater first
};

// A row's inputs, and its formulas for one chunk of the result.
template <class C>
struct RowInputs {
  typename C::Exact::Row row;
  typename C::Exact::Parameters parameters;
  int first_feature;

  // A short line is loaded before its first use, so that each of its pieces takes one instruction.
  template <class Formula>
  INLINE typename C::Terms evaluate(const real* line) const {
    typename C::Terms terms;
    if constexpr (C::CHUNKS == 1 && Formula::COLUMN_WIDTH <= 16) {
      Held<Formula::COLUMN_WIDTH> held;
      held.open(line, 0);
      Formula::evaluate(row, held, parameters, nullptr, 0, terms);
    } else {
      Formula::evaluate(row, Line{line}, parameters, nullptr, C::CHUNKS == 1 ? 0 : first_feature, terms);
    }
    return terms;
  }

  // A bit for each column of the leaf whose value is not above the bound.
  INLINE u32 not_above(real bound, const Leaf<C::Exact::COLUMN_WIDTH>& leaf) const {
    static_assert(C::COLUMNS == 32, "a word has a bit for each column of a leaf");
    u32 marked = 0;
#pragma unroll 1
    for (int first = 0; first < C::COLUMNS; first += C::BATCH) {
      u32 batch = 0;
#pragma unroll
      for (int k = 0; k < C::BATCH; k++)
        batch |= u32(!(evaluate<typename C::Exact>(leaf.line(first + k)).values[0] > bound)) << k;
      marked |= batch << first;
    }
    return marked & ~0u >> (32 - leaf.end) & ~0u << leaf.first;
  }

  static OUTLINE typename C::Terms call_bounds(RowInputs inputs, const real* box) {
    return inputs.template evaluate<typename C::Bounds>(box);
  }
  INLINE typename C::Terms bounds(const real* box) const {
    if constexpr (C::INLINES_BOUNDS)
      return evaluate<typename C::Bounds>(box);
    else
      return call_bounds(*this, box);
  }
};

// One lane of a packet. Lanes past its last row repeat that row, and write nothing.
template <class C>
struct Lane {
  static constexpr int WIDTH = C::Exact::COLUMN_WIDTH, LEAF_REALS = C::STAGES_COLUMNS ? C::COLUMNS * WIDTH : 0;
  using Packet = typename C::Packet;
  Packet packet;
  const Boxes<C> boxes;
  const i64 place, number;  // of the row: in the order, and as the user gave it
  const u32 home;           // the leaf to try first where the bounds have no preference
  const Slot slot;
  RowInputs<C> inputs;
  typename C::template Walker<C> walker;

  INLINE Lane(const Arguments& arguments, const Packet& packet, int chunk, bool writes, real* shared)
      : packet(packet),
        boxes{arguments.tree, packet.batch},
        place(min(packet.first_row + lane_number(), packet.end_row - 1)),
        number(arguments.tree.order[boxes.sorted(place)]),
        home(C::IS_SPARSE ? 0 : boxes.home(place)),
        slot{arguments.output, (boxes.batch * arguments.tree.rows + number) * C::CHUNKS + chunk,
             writes && place == packet.first_row + lane_number()},
        walker(slot, packet.columns, shared + LEAF_REALS) {
    inputs.row.open(reals_of(arguments.exact.rows, boxes.batch), number);
    inputs.parameters.open(reals_of(arguments.exact.parameters, boxes.batch), 0);
    inputs.first_feature = chunk * C::CHUNK;
  }

  INLINE bool may_enter(u32 node, int height) {
    return packet.reaches(boxes.leaf_under(node, height) * C::COLUMNS, u32(C::COLUMNS) << height);
  }
  INLINE auto judge(u32 node, int height) const {
    return walker.judge(inputs.bounds(boxes.box(node)), real(u32(C::COLUMNS) << height), boxes.lowest_column(node));
  }

  // Takes the packet's columns of a leaf. If the whole warp takes the same one, it may pass through `shared`.
  template <bool IS_STAGED>
  INLINE void take_leaf(u32 number, real* shared = nullptr) {
    auto leaf = boxes.leaf(number);
    if constexpr (IS_STAGED) {
      __syncwarp();
#pragma unroll
      for (int n = 0; n < LEAF_REALS / Line::PER_PIECE; n += 32)
        ((Piece*)shared)[n + lane_number()] = __ldg((const Piece*)leaf.lines + n + lane_number());
      __syncwarp();
      leaf.lines = shared;
    }
    packet.each_run(number * C::COLUMNS, C::COLUMNS, [&](int first, int end) {
      leaf.first = first, leaf.end = end;
      walker.take(inputs, leaf, slot);
    });
  }
};

// The walk is depth first, and needs no stack: bit h of `waiting` says that the sibling of the ancestor of height h is
// still to be entered. Of two children, the rows that need either vote on which comes first. So a row that is far from
// the others leads the way as soon as they are content.
template <class C>
INLINE void reduce_block(const Arguments& arguments) {
  extern __shared__ __align__(16) real staged[];
  if (*arguments.over_budget >= 0) return;
  const typename C::Packet packet(arguments, blockIdx.x);
  Lane<C> lane(arguments, packet, blockIdx.y, true, staged);
  const Boxes<C>& boxes = lane.boxes;
  u32 node = 1, waiting = 0;
  int height = arguments.tree.depth;
  while (true) {
    if (height == 0) {
      lane.template take_leaf<C::STAGES_COLUMNS>(node - boxes.first_leaf(), staged);
    } else {
      node *= 2, height--;
      const bool has_first = !C::IS_SPARSE || lane.may_enter(node, height);
      const bool has_second = lane.may_enter(node + 1, height);
      const auto first = lane.judge(node, height), second = lane.judge(node + has_second, height);
      const u32 need_first = __ballot_sync(~0u, first.is_needed & has_first);
      const u32 need_second = __ballot_sync(~0u, second.is_needed & has_second);
      if (has_first && !need_first) lane.walker.skip(first);
      if (has_second && !need_second) lane.walker.skip(second);
      if (need_first | need_second) {
        const bool is_home = lane.home >= boxes.leaf_under(node + 1, height);
        const bool is_better = is_home ? !(second.priority < first.priority) : second.priority > first.priority;
        const u32 votes = need_second & (~need_first | __ballot_sync(~0u, is_better));
        node += 2 * __popc(votes) > __popc(need_first | need_second);
        waiting |= u32(need_first && need_second) << height;
        continue;
      }
    }
    if (!waiting) break;
    const int next = __ffs(waiting) - 1;
    node = node >> (next - height) ^ 1, height = next;
    waiting &= waiting - 1;
  }
  lane.walker.finish(lane.slot);
}

// The pilot estimates the walk's work from a sample of packets, each with 32 evenly spaced leaves. A row takes the
// leaves at its home and the most promising of those 32. Each of them that the packet then needs adds 1 to
// `over_budget`.
template <class C>
INLINE void count_needed_leaves(const Arguments& arguments) {
  extern __shared__ __align__(16) real staged[];
  const u32 number = (2 * blockIdx.x + 1) * arguments.batches * arguments.blocks / (2 * gridDim.x);
  const typename C::Packet packet(arguments, number);
  if (packet.columns == 0) return;
  Lane<C> lane(arguments, packet, blockIdx.x % C::CHUNKS, false, staged);
  const u32 first_leaf = lane.boxes.first_leaf();
  const i64 phase = blockIdx.x * 157 % gridDim.x;  // so that the leaves do not follow the rows along the curve
  const u32 sampled = packet.place_of((lane_number() * gridDim.x + phase) * packet.columns / (32 * gridDim.x));

  u32 best = lane.home;
  real priority = -infinity();
#pragma unroll 2
  for (int n = 0; n < 32; n++) {
    const u32 leaf = __shfl_sync(~0u, sampled, n) / C::COLUMNS;
    const real own = lane.judge(first_leaf + leaf, 0).priority;
    if (own > priority) best = leaf, priority = own;
  }
  const u32 homes = min(arguments.output.k / C::COLUMNS + 1, arguments.tree.leaves);
  const u32 first_home = min((i64)lane.home, arguments.tree.leaves - homes);
#pragma unroll 1
  for (u32 n = 0; n < homes + (best - first_home >= homes); n++)
    lane.template take_leaf<false>(n < homes ? first_home + n : best);

  int needed = 0;
#pragma unroll 2
  for (int n = 0; n < 32; n++)
    needed += __any_sync(~0u, lane.judge(first_leaf + __shfl_sync(~0u, sampled, n) / C::COLUMNS, 0).is_needed);
  if (lane_number() == 0) atomicAdd(arguments.over_budget, needed);
}
