"""The permuted order in which a search visits the columns (kernels/order.cuh), for block-sparse searches."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...codegen.cuda.arguments import Interval
from ..sparsity import BlockCSR

_WORD = 2**32 - 1


def permuted_csr(csr: BlockCSR, columns: int, permuted: Interval) -> BlockCSR:
    """The pattern over permuted columns, within an interval of whole levels. A level's columns ascend."""
    levels = [(first, own) for first, own in _levels(columns, csr.intervals.device) if first in range(*permuted)]
    intervals = torch.cat([first + torch.searchsorted(own, csr.intervals.long()) for first, own in levels[::-1]])
    owners, order = csr.owners.repeat(len(levels)).sort(stable=True)
    return BlockCSR.of(csr.edges, owners, intervals[order])


def _levels(columns: int, device: torch.device) -> Iterator[tuple[int, Tensor]]:
    """For each level from 0: its first permuted column, and its original columns."""
    members, level = torch.arange(columns, device=device), 0
    while len(members):
        groups = torch.arange(len(members) // 4, device=device)[:, None]
        mixed = (groups + level * 0x632BE5AB) * 0x9E3779B1 & _WORD
        promoted = ((mixed ^ mixed >> 15) * 0x85EBCA6B & _WORD) >> 30
        digits = torch.arange(3, device=device)
        staying = (4 * groups + digits + (digits >= promoted)).flatten()
        yield len(groups), torch.cat([members[staying], members[4 * len(groups) :]])
        members, level = members[(4 * groups + promoted)[:, 0]], level + 1
