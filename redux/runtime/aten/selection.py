"""The search for the k smallest values on the `torch` engine.

A tile gives a lower bound for each pair. `_Filter` compares those with each row's k-th value so far, a group of
columns at a time, and evaluates as written only the candidates that pass.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import states
from ..states import State
from .tiles import GROUP, Tile

_GROUPS_PER_K = 4  # with fewer than this times k groups, the best columns too often share one
_PASSING_PER_K = 2  # if more than this times k groups of a line pass, it pays to tighten the threshold first


def smallest(tiles: Iterator[Tile], state: State) -> State:
    """A block's state, after all its tiles are merged into `state`."""
    shape = state[0].shape
    best = tuple(tensor.reshape(-1, shape[-1]) for tensor in state)
    for tile in tiles:
        best = _Filter(tile, tile.estimates()[0], best).finish()
    return tuple(tensor.view(shape) for tensor in best)


class _Filter:
    """Merges one tile into the best values so far, given a lower bound for each pair.

    A line is one feature of one row, and has its own k values. Its columns form strided groups, whose least bounds are
    tested first: column g + m · groups is member m of group g.
    """

    def __init__(self, tile: Tile, lower: Tensor, best: State) -> None:
        self.tile = tile
        self.values, self.columns = best
        lines, self.k = self.values.shape
        columns = tile.shape[2]
        members = math.gcd(columns, GROUP, 1 << (columns // (2 * _GROUPS_PER_K * self.k)).bit_length())
        self.lower = lower.expand(*tile.shape, -1).mT.reshape(lines, members, -1)
        self.least = self.lower.amin(1) if members > 1 else self.lower[:, 0]  # each group's, of members not yet taken
        self.numbers = torch.arange(columns, device=self.lower.device).view(members, -1) + tile.columns.start
        self.taken: Tensor | None = None  # the member of each group that has been evaluated, or -1
        self.passing = ~(self.least > self._thresholds())
        if self._is_crowded():
            self._take_the_most_promising()
            self.passing = ~(self.least > self._thresholds())

    def _is_crowded(self, times: int = 1) -> bool:
        """Whether more groups pass than `times` the number that is worth evaluating at once."""
        return bool(self.passing.count_nonzero() > times * _PASSING_PER_K * self.values.numel())

    def finish(self) -> State:
        """Evaluates the groups that pass, and returns the new best values and columns.

        If too many still pass, they are ties or have loose bounds. They are then taken in growing rounds, the first
        columns first, since those win ties and so rule the others out.
        """
        times = 1
        while self._is_crowded(times):
            first = self.passing & (self.passing.cumsum(1) <= times * _PASSING_PER_K * self.k)
            self._take_groups(first)
            self.passing &= ~first & _may_enter(self.least, self.numbers[0], self._thresholds(), self.columns[:, -1:])
            times *= 4
        self._take_groups(self.passing)
        return self.values, self.columns

    def _thresholds(self) -> Tensor:
        """Each line's k-th value so far: a pair whose bound lies above it is ruled out.

        A threshold of NaN rules nothing out. But if NaN ranks first and a line has k of them, only another NaN could
        enter, whose bound is NaN or -inf. The threshold is then -inf.
        """
        last = self.values[:, -1:]
        if not self.tile.plan.reduction.nan_first:
            return last
        return last.masked_fill(last.isnan() & (self.columns[:, -1:] >= 0), -torch.inf)

    def _take_the_most_promising(self) -> None:
        """Tightens the thresholds: evaluates the best member of each of a line's k groups with the least bounds."""
        groups = self.least.topk(self.k, largest=False, sorted=False).indices
        lines = torch.arange(len(groups), device=groups.device)[:, None].expand_as(groups)
        lower = self.lower.mT[lines, groups]
        members = lower.argmin(-1)
        self.least = self.least.scatter(1, groups, lower.scatter_(2, members[..., None], torch.inf).amin(-1))
        self.taken = torch.full_like(self.least, -1, dtype=torch.int8).scatter_(1, groups, members.to(torch.int8))
        self._merge(self._exact(lines.flatten(), members.flatten(), groups.flatten()), self.numbers[members, groups])

    def _take_groups(self, passing: Tensor) -> None:
        """Evaluates and merges those members of the `passing` groups whose own bounds pass too."""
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
        values[lines, slots] = self._exact(lines, members, groups)
        columns[lines, slots] = self.numbers[members, groups]
        self._merge(values, columns)

    def _exact(self, lines: Tensor, members: Tensor, groups: Tensor) -> Tensor:
        """The values of some candidates, as written. Without products, the bounds are those values already."""
        tile = self.tile
        value = tile.plan.reduction.value
        if not tile.plan.products:
            return self.lower[lines, members, groups]
        rows = lines // value.size
        columns = members * self.least.shape[1] + groups
        if value.size == 1:
            return tile.exact(value, (rows // tile.shape[1], rows % tile.shape[1], columns))[:, 0]
        pairs, which = (rows * tile.shape[2] + columns).unique(return_inverse=True)  # each gives all its features
        return tile.exact(value, torch.unravel_index(pairs, tile.shape))[which, lines % value.size]

    def _merge(self, values: Tensor, columns: Tensor) -> None:
        found = values.view(columns.shape), columns
        self.values, self.columns = states.join(self.tile.plan.reduction, (self.values, self.columns), found)


def _may_enter(lower: Tensor, columns: Tensor, threshold: Tensor, last_column: Tensor) -> Tensor:
    """Whether a pair with this lower bound may displace the k-th value so far. A tie goes to the earlier column."""
    return ~((lower > threshold) | ((lower == threshold) & (columns > last_column)))
