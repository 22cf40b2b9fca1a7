"""The smallest values on the `torch` engine: a tile's lower bounds are sifted in groups, and few pairs evaluated."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...formulas.accuracy.bounds import float64_errors
from ...formulas.graph import COLUMN
from ...formulas.variables import variables
from .. import states
from ..states import State
from .tiles import GROUP, Tile, TileGrid

_ROWS = 64  # of a float64 product at a time
_GROUPS_PER_KEPT = 4  # with fewer groups, the best columns too often share one
_PASSING_PER_KEPT = 2  # beyond this many groups, it pays to tighten the threshold first


class Sharpener:
    def __init__(self, grid: TileGrid) -> None:
        self._surplus = _surplus_columns(grid)

    def lower_bounds(self, tile: Tile) -> Tensor:
        """As `Tile.estimates` gives them. Those of surplus columns are inf."""
        for product, low, (left, right) in zip(tile.plan.products, tile.products, tile.block.operands, strict=True):
            if not product.is_distance:
                continue
            if low.dtype == torch.float32 and tile.plan.precision.name == "accurate":  # or the operands are rounded
                _raise(low, left[..., : product.features], right[:, tile.columns, : product.features])
            low.clamp_(min=0)
        lower, surplus = tile.estimates()[0], self._surplus[tile.block.batches, None, tile.columns, None]
        return torch.where(surplus, torch.inf, lower) if surplus.any() else lower


def _raise(low: Tensor, left: Tensor, right: Tensor) -> None:
    """The lower ends of squared distances, by a float64 product of the same sides."""
    a, b = left.double(), right.double()
    share, slack, floor = float64_errors(a.shape[-1])
    row, column = (side.square().sum(-1, keepdim=True) * (1 - slack) for side in (a, b / 2))
    a = torch.cat([a, row - floor, torch.ones_like(row)], -1) * (1 - share)
    b = torch.cat([b, torch.ones_like(column), column], -1)
    for rows, part in zip(a.split(_ROWS, 1), low.split(_ROWS, 1), strict=True):
        torch.maximum(part, (rows @ b.mT).float(), out=part)


def _surplus_columns(grid: TileGrid) -> Tensor:
    """(batches, columns): whether a column has as many earlier copies as a row keeps, so that it cannot be kept."""
    tensors, spec = grid.problem.tensors, grid.problem.spec
    own = [tensors[node.data[0]] for node in variables(grid.plan.reduction.value) if node.axes == COLUMN]
    copies = max(len(tensor) for tensor in own)
    numbers = torch.arange(copies, dtype=torch.int32, device="cpu")[:, None, None]
    lines = torch.cat(
        [t.expand(copies, spec.columns, -1) for t in (numbers, *(t.contiguous().view(torch.int32) for t in own))], -1
    )
    kinds, order = lines.flatten(0, 1).unique(dim=0, return_inverse=True)[1].sort(stable=True)
    earlier = torch.arange(len(kinds), device="cpu") - torch.searchsorted(kinds, kinds)
    surplus: Tensor = torch.empty_like(order, dtype=torch.bool).scatter_(0, order, earlier >= spec.k)
    return surplus.view(copies, spec.columns).expand(spec.batches, -1)


class Search:
    def __init__(self) -> None:
        self._sharpener: Sharpener | None = None  # once a tile has needed it, the others take it at once

    def smallest(self, tiles: Iterator[Tile], state: State) -> State:
        shape = state[0].shape
        best = tuple(tensor.reshape(-1, shape[-1]) for tensor in state)
        for tile in tiles:
            sifted = _Filter(tile, self._sharpener.lower_bounds(tile) if self._sharpener else tile.estimates()[0], best)
            if not self._sharpener and tile.plan.products and tile.grid.like.is_cpu and sifted.is_crowded():
                self._sharpener = Sharpener(tile.grid)
                sifted = _Filter(tile, self._sharpener.lower_bounds(tile), best)
            best = sifted.finish()
        return tuple(tensor.view(shape) for tensor in best)


class _Filter:
    """A line is one feature of one row. Its column g + m · groups is member m of group g."""

    def __init__(self, tile: Tile, lower: Tensor, best: State) -> None:
        self.tile, (self.values, self.columns) = tile, best
        (lines, self.k), columns = self.values.shape, tile.shape[2]
        members = math.gcd(columns, GROUP, 1 << (columns // (2 * _GROUPS_PER_KEPT * self.k)).bit_length())
        self.lower = lower.expand(*tile.shape, -1).mT.reshape(lines, members, -1)
        self.least = self.lower.amin(1) if members > 1 else self.lower[:, 0]  # of the members not yet taken
        self.numbers = torch.arange(columns, device=self.lower.device).view(members, -1) + tile.columns.start
        self.taken: Tensor | None = None  # the member of each group that has been evaluated, or -1
        self.passing = ~(self.least > self._thresholds())
        if self.is_crowded():
            self._take_the_most_promising()
            self.passing = ~(self.least > self._thresholds())

    def is_crowded(self, times: int = 1) -> bool:
        return bool(self.passing.count_nonzero() > times * _PASSING_PER_KEPT * self.values.numel())

    def finish(self) -> State:
        """A crowd that is left is of ties, or of a loose bound. The first columns go first, since they win the ties."""
        times = 1
        while self.is_crowded(times):
            first = self.passing & (self.passing.cumsum(1) <= times * _PASSING_PER_KEPT * self.k)
            self._take_groups(first)
            self.passing &= ~first & _may_enter(self.least, self.numbers[0], self._thresholds(), self.columns[:, -1:])
            times *= 4
        self._take_groups(self.passing)
        return self.values, self.columns

    def _thresholds(self) -> Tensor:
        """NaN rules nothing out. Where it ranks first, only another can beat it, whose bound is NaN or -inf."""
        last = self.values[:, -1:]
        if not self.tile.plan.reduction.nan_first:
            return last
        return last.masked_fill(last.isnan() & (self.columns[:, -1:] >= 0), -torch.inf)

    def _take_the_most_promising(self) -> None:
        groups = self.least.topk(self.k, largest=False, sorted=False).indices
        lines = torch.arange(len(groups), device=groups.device)[:, None].expand_as(groups)
        lower = self.lower.mT[lines, groups]
        members = lower.argmin(-1)
        self.least = self.least.scatter(1, groups, lower.scatter_(2, members[..., None], torch.inf).amin(-1))
        self.taken = torch.full_like(self.least, -1, dtype=torch.int8).scatter_(1, groups, members.to(torch.int8))
        self._merge(self._exact(lines.flatten(), members.flatten(), groups.flatten()), self.numbers[members, groups])

    def _take_groups(self, passing: Tensor) -> None:
        lines, groups = passing.nonzero().unbind(1)
        pair, members = (~(self.lower.mT[lines, groups] > self._thresholds()[lines])).nonzero().unbind(1)
        lines, groups = lines[pair], groups[pair]
        lower, numbers = self.lower[lines, members, groups], self.numbers[members, groups]
        enters = _may_enter(lower, numbers, self._thresholds()[lines, 0], self.columns[lines, -1])
        if self.taken is not None:
            enters &= self.taken[lines, groups] != members
        lines, members, groups = torch.stack([lines, members, groups])[:, enters]
        if not len(lines):
            return
        slots = torch.arange(len(lines), device=lines.device) - torch.searchsorted(lines, lines)
        values = self.values.new_full((len(self.values), int(slots.max()) + 1), torch.nan)
        columns = torch.full_like(values, -1, dtype=torch.int64)
        values[lines, slots], columns[lines, slots] = self._exact(lines, members, groups), self.numbers[members, groups]
        self._merge(values, columns)

    def _exact(self, lines: Tensor, members: Tensor, groups: Tensor) -> Tensor:
        tile, value = self.tile, self.tile.plan.reduction.value
        if not tile.plan.products:
            return self.lower[lines, members, groups]
        rows, columns = lines // value.size, members * self.least.shape[1] + groups
        if value.size == 1:
            return tile.exact(value, (rows // tile.shape[1], rows % tile.shape[1], columns))[:, 0]
        pairs, which = (rows * tile.shape[2] + columns).unique(return_inverse=True)  # each gives all its features
        return tile.exact(value, torch.unravel_index(pairs, tile.shape))[which, lines % value.size]

    def _merge(self, values: Tensor, columns: Tensor) -> None:
        found = values.view(columns.shape), columns
        self.values, self.columns = states.join(self.tile.plan.reduction, (self.values, self.columns), found)


def _may_enter(lower: Tensor, columns: Tensor, threshold: Tensor, last_column: Tensor) -> Tensor:
    return ~((lower > threshold) | ((lower == threshold) & (columns > last_column)))
