"""The pattern of a ragged batch, whose blocks cover the rows in order, each with one interval of columns.

Such a pattern is usually new at each call, and its reduction is short. So it is built in as few steps as can be.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .cuda import patterns
from .cuda.availability import has_kernels
from .sparsity import BlockCSR


def build(blocks: Tensor, ends: Tensor | None, intervals: Tensor, rows: int, columns: int) -> BlockCSR | None:
    """The pattern of some blocks and as many intervals, each (count, 2); or None if they are no ragged batch.

    The `ends` of ranges, if there are any, must give each block the interval of its own number.
    """
    if has_kernels(blocks.device):
        return patterns.ragged(blocks, ends, intervals, rows, columns)
    top, bottom = blocks.unbind(1)
    first, end = intervals.unbind(1)
    edges = pad(bottom.long(), (1, 0))
    is_valid = (top == edges[:-1]) & (top < bottom) & (first >= 0) & (first <= end) & (end <= columns)
    if ends is not None:
        is_valid &= ends == torch.arange(1, len(ends) + 1, device=ends.device)
    return BlockCSR.ragged(edges, intervals.long()) if is_valid.all() and edges[-1] == rows else None
