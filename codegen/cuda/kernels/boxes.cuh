// The ordered columns, in leaves of C::COLUMNS, under a binary tree of boxes.
//
// Node 1 is the root, and node n has the children 2n and 2n + 1. A box holds the least and the greatest value of each
// feature of its columns' lines, or NaN if one of them is, and the lowest of their numbers.
#pragma once
#include "hilbert.cuh"

// The columns of one leaf. Every line can be read, but only those from `first` up to `end` are to be taken.
template <int WIDTH>
struct Leaf {
  const real* lines;
  const u32* order;
  int rows, first, end;
  INLINE const real* line(int k) const { return lines + k * WIDTH; }
  INLINE u32 number(int k) const { return order[k] - rows; }
};

// One batch's part of the tree.
template <class C>
struct Boxes {
  static constexpr int WIDTH = C::Exact::COLUMN_WIDTH, LEAF = C::COLUMNS;
  const Tree& tree;
  i64 batch;
  real* boxes = tree.boxes + 2 * batch * first_leaf() * (2 * WIDTH);
  real* lines = tree.lines + batch * tree.leaves * LEAF * WIDTH;

  INLINE u32 first_leaf() const { return 1u << tree.depth; }
  // The first leaf under a node, whose height is 0 if it is one itself.
  INLINE u32 leaf_under(u32 node, int height) const { return (node << height) - first_leaf(); }
  INLINE bool exists(u32 node, int height) const { return leaf_under(node, height) < (u32)tree.leaves; }

  INLINE real* box(u32 node) const { return boxes + (i64)node * (2 * WIDTH); }
  INLINE u32& lowest_column(u32 node) const { return tree.lowest_columns[2 * batch * first_leaf() + node]; }
  INLINE real* line(i64 place) const { return lines + place * WIDTH; }
  // A place among the sorted keys: those of the rows come first.
  INLINE i64 sorted(i64 place) const { return batch * (tree.rows + tree.columns) + place; }

  INLINE Leaf<WIDTH> leaf(u32 number) const {
    return {line(number * LEAF), tree.order + sorted(tree.rows + number * LEAF), (int)tree.rows};
  }
  // The leaf in which the row at this place would lie if it were a column.
  INLINE u32 home(i64 place) const {
    const i64 key = tree.keys[sorted(place)] | COLUMN_KEY;
    const i64* keys = tree.keys + sorted(tree.rows);
    u32 leaf = 0;
    for (u32 stride = first_leaf() / 2; stride; stride /= 2)
      if (leaf + stride < tree.leaves && keys[(i64)(leaf + stride) * LEAF - 1] < key) leaf += stride;
    return leaf;
  }
};

// Each warp copies one leaf's columns into their order, and writes its box. The last column pads the last leaf.
template <class C>
INLINE void fill_leaves(const WalkArguments& arguments) {
  static_assert(C::COLUMNS == 32, "each lane takes one column");
  constexpr int WIDTH = C::Exact::COLUMN_WIDTH;
  const Tree& tree = arguments.tree;
  if (blockIdx.x == 0 && threadIdx.x == 0) *arguments.over_budget = -arguments.budget;
  const Boxes<C> boxes{tree, blockIdx.x / arguments.blocks};
  const u32 leaf = blockIdx.x % arguments.blocks * (blockDim.x / 32) + threadIdx.x / 32;
  if (leaf >= tree.leaves) return;
  const u32 node = boxes.first_leaf() + leaf;
  const i64 place = leaf * C::COLUMNS + lane_number();
  const u32 number = tree.order[boxes.sorted(tree.rows + min(place, tree.columns - 1))] - tree.rows;

  u32 lowest = number;
  for (int distance = 16; distance; distance /= 2) lowest = min(lowest, __shfl_xor_sync(~0u, lowest, distance));
  if (lane_number() == 0) boxes.lowest_column(node) = lowest;

  const Piece* line = (const Piece*)line_of(arguments.exact.columns, boxes.batch, number, WIDTH).values;
#pragma unroll 2
  for (int first = 0; first < WIDTH; first += Line::PER_PIECE) {
    const Piece piece = *(Piece*)(boxes.line(place) + first) = __ldg(line++);
#pragma unroll
    for (int k = 0; k < Line::PER_PIECE; k++) {
      fold::min low{feature_of(piece, k)};
      fold::max high{feature_of(piece, k)};
      fold::join<32>(low), fold::join<32>(high);
      real* ends = boxes.box(node) + first + k;
      if (lane_number() == 0) ends[0] = low.result(), ends[WIDTH] = high.result();
    }
  }
}

// Each block writes the boxes of one subtree, whose nodes of height `arguments.height` are done, up to its root.
template <class C>
INLINE void enclose_children(const WalkArguments& arguments) {
  constexpr int WIDTH = C::Exact::COLUMN_WIDTH;
  const Boxes<C> boxes{arguments.tree, blockIdx.x / arguments.blocks};
  const u32 root = arguments.blocks + blockIdx.x % arguments.blocks;
  int height = arguments.height;
  for (u32 count = (boxes.first_leaf() >> height) / arguments.blocks / 2; count; count /= 2, height++) {
    for (u32 n = threadIdx.x; n < count * WIDTH; n += blockDim.x) {
      const u32 node = root * count + n / WIDTH, k = n % WIDTH;
      if (!boxes.exists(node, height + 1)) break;
      const u32 first = 2 * node, second = first + boxes.exists(first + 1, height);
      boxes.box(node)[k] = op::least(boxes.box(first)[k], boxes.box(second)[k]);
      boxes.box(node)[WIDTH + k] = op::least<-1>(boxes.box(first)[WIDTH + k], boxes.box(second)[WIDTH + k]);
      if (k == 0) boxes.lowest_column(node) = min(boxes.lowest_column(first), boxes.lowest_column(second));
    }
    __syncthreads();
  }
}
