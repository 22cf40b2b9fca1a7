// The permuted order in which a search visits the columns, in which every prefix is an even sample.
//
// Of each four columns, a hash promotes one to the next level, where the same happens again. Level l has the permuted
// columns from columns / 4^(l + 1) up to columns / 4^l, and within a level the columns ascend.
#pragma once
#include "operations.cuh"

INLINE u32 promoted(u32 group, int level) {
  const u32 mixed = (group + level * 0x632be5abu) * 0x9e3779b1u;
  return (mixed ^ mixed >> 15) * 0x85ebca6bu >> 30;
}

// The original column at a position of the permuted order.
INLINE u32 column_at(u32 permuted, u32 columns) {
  int level = 0;
#pragma unroll 1
  for (; permuted < columns / 4; level++) columns /= 4;
  const u32 groups = columns / 4, group = (permuted - groups) / 3, digit = (permuted - groups) % 3;
  u32 column = group < groups ? 4 * group + digit + (digit >= promoted(group, level)) : permuted;
#pragma unroll 1
  while (level-- > 0) column = 4 * column + promoted(column, level);
  return column;
}

// The permuted column from which on a level holds only columns above the given original one.
INLINE u32 permuted_after(u32 column, u32 columns, int level) {
  return (columns >> 2 * level) / 4 + 3 * ((column >> 2 * level) / 4 + 1);
}
