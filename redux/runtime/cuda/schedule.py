"""The tasks of a launch: which rows each block reduces, over which intervals of columns (kernels/tasks.cuh)."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..sparsity import BlockCSR

Interval = tuple[int, int]  # half open

_COLUMN_UNIT = 128  # a part ends on a tile's edge
_MOST_WAVES = 16  # beyond this many waves of blocks, a ragged last one costs little
_TAIL = 0.25  # blocks drift apart, so the last of several waves takes this much longer (gauss-d64 on an H200)
_LONGEST_TASKS = 4  # a block-sparse launch should last as long as so many of its longest task
_OVERHEADS = 2  # and its mean task as long as so many starts


class Schedule(NamedTuple):
    tasks: Tensor
    intervals: Tensor
    splits: int


class Dense(NamedTuple):
    """All the rows against each part of the columns, as kernels/schedule.cuh lists them."""

    rows: int
    block_rows: int
    row_blocks: int
    first_column: int
    end_column: int
    corner: int  # part n has the columns from corner + n · step on
    step: int
    splits: int
    is_shared: bool  # whether the parts have one output
    is_by_rows: bool  # whether tasks that share rows run at about the same time, or else those of one part


def dense(rows: int, block_rows: int, columns: Interval, most_splits: int, is_shared: bool, is_by_rows: bool) -> Dense:
    first, end = columns
    corner = first - first % _COLUMN_UNIT
    step = -(-(end - corner) // (most_splits * _COLUMN_UNIT)) * _COLUMN_UNIT
    splits = -(-(end - corner) // step)
    return Dense(rows, block_rows, -(-rows // block_rows), first, end, corner, step, splits, is_shared, is_by_rows)


def sparse(csr: BlockCSR, block_rows: int, alignment: int, splits: int = 1) -> Schedule:
    """A block's rows start at a multiple of `alignment`, and its task has those of one band. Long tasks go first."""
    corners = csr.edges[:-1] - csr.edges[:-1] % alignment
    counts = -((corners - csr.edges[1:]) // block_rows)
    band = np.arange(len(counts)).repeat(counts)
    corner = corners[band] + block_rows * (np.arange(len(band)) - (counts.cumsum() - counts)[band])
    first, end = np.maximum(corner, csr.edges[band]), np.minimum(corner + block_rows, csr.edges[band + 1])
    place = csr.starts[band] if splits == 1 else band * splits
    listed = np.stack([first, end, place, 0 * band], 1)[np.argsort(-csr.lengths[band], kind="stable")]
    listed = listed.astype(np.int32).repeat(splits, 0)
    listed[:, 3] = np.tile(np.arange(splits), len(band))
    listed[:, 2] += listed[:, 3]
    tasks, intervals = torch.from_numpy(listed).to(csr.intervals.device, non_blocking=True), csr.intervals
    if splits > 1:
        starts, intervals = csr.split(splits)
        tasks[:, 2] = starts.flatten()[tasks[:, 2]]
    return Schedule(tasks, intervals, splits)


def sparse_splits(csr: BlockCSR, batches: int, block_rows: int, concurrent_blocks: int, overhead: int) -> int:
    """Into how many parts to split each band, so that the longest task is a small share of the launch."""
    blocks = batches * -(-csr.heights // block_rows)
    work = int(blocks @ csr.lengths)
    wanted = -(-_LONGEST_TASKS * concurrent_blocks * int(csr.lengths.max()) // work)
    useful = work // (_OVERHEADS * overhead * int(blocks.sum()))
    return max(min(wanted, useful, _MOST_WAVES * concurrent_blocks // int(blocks.sum())), 1)


def best_splits(blocks: int, columns: int, concurrent_blocks: int, overhead: int, least: int) -> int:
    """Into how many parts to split the columns, so that the blocks fill the GPU in whole waves.

    Each block costs its columns, and `overhead` columns' worth for starting and for its share of the merge.
    """

    def cost(splits: int) -> float:
        waves = -(-blocks * splits // concurrent_blocks)
        return (waves + _TAIL * (waves > 1)) * (columns / splits + overhead)

    useful = max(columns // overhead, 1)
    least = min(max(least, 1), useful)
    return min(range(least, min(least + _MOST_WAVES * concurrent_blocks // blocks, useful) + 1), key=cost)
