"""The tasks of a block-sparse pattern: which rows each takes, over which intervals of columns."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..codegen.cuda.arguments import Task
from .sparsity import BlockCSR

SHORT = 256  # columns. Tasks with no more take too little time for their order to matter


class SparseSchedule(NamedTuple):
    """The `Task` records and the intervals of columns that they index, both int32, and each band's splits."""

    tasks: Tensor
    intervals: Tensor
    splits: int


def sparse_schedule(csr: BlockCSR, block_rows: int, alignment: int, splits: int = 1) -> SparseSchedule:
    """The tasks of a pattern, the longest first. Each has the rows of one band that fall in one block of `block_rows`.

    A block's rows start at a multiple of `alignment`.
    """
    first, end, starts = csr.edges[:-1], csr.edges[1:], csr.starts
    band = None if csr.sizes.longest <= SHORT else csr.lengths.argsort(descending=True, stable=True)
    if band is not None:
        first, end = first[band], end[band]
    if csr.sizes.tallest + alignment - 1 > block_rows:
        first, end, whole = _cut(first, end, block_rows, alignment)
        band = whole if band is None else band[whole]
    starts, intervals = (starts[:, None], csr.intervals) if splits == 1 else csr.split(splits)
    split = torch.arange(splits, device=starts.device)
    fields = Task(first[:, None], end[:, None], first_interval=starts if band is None else starts[band], split=split)
    return SparseSchedule(torch.stack(torch.broadcast_tensors(*fields), 2).int().flatten(0, 1), intervals, splits)


def _cut(first: Tensor, end: Tensor, block_rows: int, alignment: int) -> tuple[Tensor, Tensor, Tensor]:
    """Cuts intervals of rows into blocks. Returns each block's first row, its end, and the interval that it is from."""
    corners = first if alignment == 1 else first - first % alignment
    counts = (end - corners + (block_rows - 1)) // block_rows
    whole = torch.repeat_interleave(counts)
    # Numbered through all the intervals, block n ends at origin + block_rows · (n + 1), with its interval's origin.
    origins = corners.add(counts - counts.cumsum(0), alpha=block_rows)
    first, end, origins = torch.stack([first, end, origins])[:, whole]
    corners = origins + torch.arange(0, block_rows * len(whole), block_rows, device=whole.device)
    return corners.maximum(first), (corners + block_rows).minimum(end), whole
