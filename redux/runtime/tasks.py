"""The tasks of a block-sparse pattern: which rows each takes, over which intervals of columns."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..codegen.cuda.arguments import Task
from .sparsity import BlockCSR


class SparseSchedule(NamedTuple):
    tasks: Tensor
    intervals: Tensor
    splits: int


def sparse_schedule(csr: BlockCSR, block_rows: int, alignment: int, splits: int = 1) -> SparseSchedule:
    """A block's rows start at a multiple of `alignment`, and its task has those of one band. Long tasks go first."""
    corners = csr.edges[:-1] - csr.edges[:-1] % alignment
    counts = -((corners - csr.edges[1:]) // block_rows)
    band = np.arange(len(counts)).repeat(counts)
    corner = corners[band] + block_rows * (np.arange(len(band)) - (counts.cumsum() - counts)[band])
    order = np.argsort(-csr.lengths[band], kind="stable").repeat(splits)
    band, corner = band[order], corner[order]
    split = np.arange(len(order)) % splits
    fields = Task(
        first_row=np.maximum(corner, csr.edges[band]),
        end_row=np.minimum(corner + block_rows, csr.edges[band + 1]),
        first_interval=csr.starts[band] if splits == 1 else band * splits + split,
        split=split,
    )
    tasks = torch.from_numpy(np.stack(fields, 1).astype(np.int32)).to(csr.intervals.device, non_blocking=True)
    if splits == 1:
        return SparseSchedule(tasks, csr.intervals, 1)
    starts, intervals = csr.split(splits)
    first_interval = Task._make(tasks.unbind(1)).first_interval
    first_interval.copy_(starts.flatten()[first_interval])
    return SparseSchedule(tasks, intervals, splits)
