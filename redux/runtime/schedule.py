"""The tasks of a launch: which rows each block reduces, over which intervals of columns (kernels/work.cuh)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Interval = tuple[int, int]  # half open

_COLUMN_UNIT = 128  # a part ends on a tile's edge
_MOST_WAVES = 16  # beyond this many waves of blocks, a ragged last one costs little
_TAIL = 0.25  # blocks drift apart, so the last of several waves takes this much longer (gauss-d64 on an H200)


class Band(NamedTuple):
    """Some rows against ascending intervals of columns. Within a part, each row lies in exactly one band."""

    rows: Interval
    columns: Sequence[Interval]
    part: int = 0


class Schedule(NamedTuple):
    tasks: Tensor
    intervals: Tensor
    parts: int


def build(bands: Sequence[Band], block_rows: int, is_by_rows: bool, device: torch.device) -> Schedule:
    """A task's rows lie between two multiples of `block_rows`.

    Tasks that share rows run at about the same time, or else those of one band.
    """
    tasks: list[tuple[int, ...]] = []
    intervals: list[Interval] = []
    for (first, end), columns, part in bands:
        first_interval = len(intervals)
        intervals += [interval for interval in columns if interval[0] < interval[1]] + [(0, 0)]
        corners = range(first - first % block_rows, end, block_rows)
        tasks += [(max(row, first), min(row + block_rows, end), first_interval, part) for row in corners]
    if is_by_rows:
        tasks.sort()
    tensors = (torch.tensor(rows, dtype=torch.int32).to(device, non_blocking=True) for rows in (tasks, intervals))
    return Schedule(next(tensors), next(tensors), max(band.part for band in bands) + 1)


def dense(rows: int, columns: Interval, parts: int) -> list[Band]:
    """All the rows against those columns."""
    first, end = columns
    corner = first - first % _COLUMN_UNIT
    step = -(-(end - corner) // (parts * _COLUMN_UNIT)) * _COLUMN_UNIT
    return [Band((0, rows), [(max(j, first), min(j + step, end))], n) for n, j in enumerate(range(corner, end, step))]


def best_parts(blocks: int, columns: int, concurrent_blocks: int, overhead: int, least: int) -> int:
    """Into how many parts to split the columns, so that the blocks fill the GPU in whole waves.

    Each block costs its columns, and `overhead` columns' worth for starting and for its share of the merge.
    """

    def cost(parts: int) -> float:
        waves = -(-blocks * parts // concurrent_blocks)
        return (waves + _TAIL * (waves > 1)) * (columns / parts + overhead)

    useful = max(columns // overhead, 1)
    least = min(max(least, 1), useful)
    return min(range(least, min(least + _MOST_WAVES * concurrent_blocks // blocks, useful) + 1), key=cost)
