"""The scans of formulas/scans.py as PyTorch operations. The entries of an antidiagonal do not depend on each other."""

from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor

from .primitives import strong_mul


def soft_dtw(costs: Tensor, gamma: Tensor, width: int, is_whole: bool) -> Tensor:
    table = _bordered(torch.inf, width, costs, gamma)
    table[..., 0] = 0
    for entries, own, *earlier in _antidiagonals(costs.shape[-1] // width, width):
        before = [table[..., each] for each in earlier]
        least = reduce(torch.minimum, before)
        total = reduce(torch.add, (((least - each) / gamma).exp() for each in before))
        table[..., own] = costs[..., entries] + (least - gamma * total.log())
    return torch.nn.functional.pad(_inner(table, width), (width + 1, 0)) if is_whole else table[..., -1:].clone()


def sweep(sources: Tensor, weights: list[Tensor], width: int, is_adjoint: bool) -> Tensor:
    table = _bordered(0, width, sources, *weights)
    steps = list(_antidiagonals(sources.shape[-1] // width, width))
    for entries, own, *earlier in reversed(steps) if is_adjoint else steps:
        table[..., own] += sources[..., entries]
        for weight, other in zip(weights, earlier, strict=True):
            target, source = (other, own) if is_adjoint else (own, other)
            table[..., target] += strong_mul(weight[..., entries], table[..., source])
    return _inner(table, width)


def _bordered(value: float, width: int, first: Tensor, *others: Tensor) -> Tensor:
    """A flattened table with one more row above, and one more column on the left."""
    leading = torch.broadcast_shapes(*(each.shape[:-1] for each in (first, *others)))
    return first.new_full((*leading, (first.shape[-1] // width + 1) * (width + 1)), value)


def _inner(bordered: Tensor, width: int) -> Tensor:
    return torch.unflatten(bordered, -1, (-1, width + 1))[..., 1:, 1:].flatten(-2)


def _antidiagonals(height: int, width: int) -> Iterator[list[slice]]:
    """Each one's entries in a plain table; and in a bordered one, those and the three sets that lie before them."""
    for total in range(height + width - 1):
        first, last = max(total - width + 1, 0), min(total, height - 1)  # rows
        start, end = (total + width + 2 + row * width for row in (first, last))
        plain = slice(total + first * (width - 1), total + last * (width - 1) + 1, width - 1)
        yield [plain, *(slice(start - lag, end - lag + 1, width) for lag in (0, width + 1, 1, width + 2))]
