"""Block-sparse patterns: which pairs a reduction visits.

Users give a `Pattern` as ranges (ranges.py) or as labels (labels.py). A back end gets it as a `BlockCSR`, which is
built on the data's device. The host reads only a few sizes of it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

T = TypeVar("T")

_MOST_DERIVED = 64  # entries in a pattern's cache, which is emptied when it is full


class Sizes(NamedTuple):
    """What the host knows of a `BlockCSR`."""

    pairs: int
    columns: int  # of all the bands together
    rows: int
    longest: int  # the most columns of any band
    tallest: int  # the most rows of any band

    @classmethod
    def of(cls, edges: Tensor, lengths: Tensor) -> Sizes:
        """The sizes of the bands with these edges and numbers of columns. Reading them waits for the device."""
        heights = edges.diff()
        counts = torch.stack([heights * lengths, lengths, heights])
        totals, most = torch.stack([counts.sum(1), counts.amax(1)]).tolist()
        return cls(*totals, *most[1:])


class _Bands(NamedTuple):
    """The arguments of `BlockCSR.of`."""

    edges: Tensor
    owners: Tensor
    intervals: Tensor


@dataclass(frozen=True, eq=False)
class BlockCSR:
    """The rows are cut into bands, none of them empty, and each band has sorted, disjoint intervals of columns."""

    edges: Tensor  # band b has the rows from edges[b] up to edges[b + 1]
    starts: Tensor  # the index of each band's first interval
    lengths: Tensor  # the number of columns of each band
    intervals: Tensor  # (count, 2), int32. An empty interval ends each band's list (tasks.cuh)
    sizes: Sizes
    is_ragged: bool = False  # whether it was built from one interval for each band
    _derived: dict[Hashable, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, edges: Tensor, owners: Tensor, intervals: Tensor) -> BlockCSR:
        """Builds a pattern from disjoint intervals, sorted by their bands (`owners`) and then by column.

        Empty intervals are dropped, and those that touch are joined.
        """
        nonempty = (intervals[:, 0] < intervals[:, 1]).nonzero()[:, 0]
        owners = owners[nonempty]
        first, end = intervals[nonempty].unbind(1)
        count = len(edges) - 1
        is_edge = torch.ones(len(nonempty) + 1, dtype=torch.bool, device=owners.device)
        is_edge[1:-1] = (owners[1:] != owners[:-1]) | (first[1:] != end[:-1])
        cuts = is_edge.nonzero()[:, 0]
        owners = owners[cuts[:-1]]
        joined = torch.stack([first[cuts[:-1]], end[cuts[1:] - 1]], 1)
        listed = owners.new_zeros((len(owners) + count, 2), dtype=torch.int32)
        listed[torch.arange(len(owners), device=owners.device) + owners] = joined.int()
        numbers = torch.arange(count, device=owners.device)
        lengths = torch.zeros_like(numbers).index_add_(0, owners, joined[:, 1] - joined[:, 0])
        return cls(edges, torch.searchsorted(owners, numbers) + numbers, lengths, listed, Sizes.of(edges, lengths))

    @classmethod
    def ragged(cls, edges: Tensor, intervals: Tensor) -> BlockCSR:
        """Builds a pattern that has one interval for each band, as a ragged batch does."""
        starts = torch.arange(0, 2 * len(intervals), 2, device=edges.device)
        listed = pad(intervals.int(), (0, 2)).contiguous().view(-1, 2)
        lengths = torch.sub(*intervals.unbind(1)[::-1])
        return cls(edges, starts, lengths, listed, Sizes.of(edges, lengths), is_ragged=True)

    def derived(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """`make(self, *arguments)`, such as a schedule, cached with the pattern."""
        found: T | None = self._derived.get((make, *arguments))
        if found is None:
            if len(self._derived) >= _MOST_DERIVED:
                self._derived.clear()
            found = self._derived[make, *arguments] = make(self, *arguments)
        return found

    @property
    def bands(self) -> int:
        return self.starts.shape[0]

    @property
    def typical_height(self) -> float:
        """The harmonic mean of the heights, over the pairs: a short band costs as much as a full thread block."""
        return self.sizes.pairs / max(self.sizes.columns, 1)

    @property
    def owners(self) -> Tensor:
        """The band of each interval."""
        return torch.bucketize(
            torch.arange(len(self.intervals), device=self.starts.device), self.starts[1:], right=True
        )

    def band_of(self, rows: Tensor) -> Tensor:
        return torch.bucketize(rows, self.edges[1:], right=True)

    def of_rows(self, rows: Tensor) -> BlockCSR:
        """The pattern of some rows alone, which are ascending and at least one."""
        bands, heights = self.band_of(rows).unique_consecutive(return_counts=True)
        edges = pad(heights.cumsum(0), (1, 0))
        places = torch.full_like(self.starts, -1).index_copy_(0, bands, torch.arange(len(bands), device=rows.device))
        owners = places[self.owners]
        return BlockCSR.of(edges, owners, self.intervals * (owners >= 0)[:, None].long())

    def span(self, rows: slice) -> slice:
        """The columns from the first to the last that any of these rows has. Rows with none get column 0."""
        intervals = self._bands(rows).intervals
        intervals = intervals[intervals[:, 0] < intervals[:, 1]]
        return slice(*torch.stack(intervals.aminmax()).tolist()) if len(intervals) else slice(0, 1)

    def part(self, rows: slice, columns: slice) -> BlockCSR:
        """The pattern within some rows and columns, which it numbers from 0."""
        edges, owners, intervals = self._bands(rows)
        return BlockCSR.of(edges, owners, intervals.clamp(columns.start, columns.stop) - columns.start)

    def _bands(self, rows: slice) -> _Bands:
        """The bands of some rows, cut to those. It reads no other band's intervals."""
        first, last = self.band_of(self.edges.new_tensor([rows.start, rows.stop - 1])).tolist()
        start = int(self.starts[first])
        end = int(self.starts[last + 1]) if last + 1 < self.bands else len(self.intervals)
        numbers = torch.arange(start, end, device=self.starts.device)
        return _Bands(
            edges=self.edges[first : last + 2].clamp(rows.start, rows.stop) - rows.start,
            owners=torch.bucketize(numbers, self.starts[first + 1 : last + 1], right=True),
            intervals=self.intervals[start:end].long(),
        )

    def split(self, splits: int) -> tuple[Tensor, Tensor]:
        """Divides each band's columns into equal splits, and returns (starts, intervals).

        `starts` (bands, splits) has each split's first index in the new `intervals`. Offsets count the listed
        columns of all the bands in turn. The intervals are cut twice at a split's first offset, which leaves the
        empty interval that ends the split before. An empty split starts at that empty interval.
        """
        shares = self.lengths[:, None] * torch.arange(splits + 1, device=self.lengths.device) // splits
        offsets = (self.lengths.cumsum(0) - self.lengths)[:, None] + shares
        cuts, back = offsets[:, :-1].contiguous(), 1 + (offsets.diff() == 0)
        first, end = self.intervals.unbind(1)
        ends = (end - first).cumsum(0)
        edges = torch.cat([ends, cuts.flatten(), cuts.flatten()]).sort().values
        old = torch.searchsorted(ends, edges[:-1], right=True).clamp_(max=len(ends) - 1)
        intervals = edges.unfold(0, 2, 1) + (end - ends)[old, None]
        starts = torch.searchsorted(edges, cuts, right=True) - back
        return starts.clamp_(max=len(old) - 1), intervals.int().contiguous()

    def listed(self) -> Iterator[tuple[slice, Tensor]]:
        """Yields the rows and the column indices of each band that has any columns."""
        lengths = (self.intervals[:, 1] - self.intervals[:, 0]).long()
        offsets = self.intervals[:, 1] - lengths.cumsum(0)
        intervals = pairwise([*self.starts.tolist(), len(lengths)])
        before = 0  # the columns of the bands so far
        for rows, own, count in zip(pairwise(self.edges.tolist()), intervals, self.lengths.tolist(), strict=True):
            if count:
                positions = torch.arange(before, before + count, device=lengths.device)
                before += count
                shifts = offsets[slice(*own)].repeat_interleave(lengths[slice(*own)], output_size=count)
                yield slice(*rows), shifts + positions

    def holds(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Whether the pattern holds each pair of `rows` and `columns`, which broadcast together."""
        first, end = self.intervals.long().unbind(1)
        keys = torch.stack([first, end], 1)[first < end] + (self.owners[first < end, None] << 32)
        return torch.searchsorted(keys.flatten(), (self.band_of(rows) << 32) + columns, right=True) % 2 == 1


class Blocks(NamedTuple):
    """A pattern as a back end can take it. An order lists the points as `csr` numbers them; None leaves them be."""

    csr: BlockCSR
    row_order: Tensor | None = None
    column_order: Tensor | None = None

    def columns_per_row(self) -> Tensor:
        rows = torch.arange(self.csr.sizes.rows, device=self.csr.edges.device)
        return self.csr.lengths[self.csr.band_of(_places(self.row_order, rows))]

    def holds(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self.csr.holds(_places(self.row_order, rows), _places(self.column_order, columns))


def _places(order: Tensor | None, points: Tensor) -> Tensor:
    return points if order is None else order.argsort()[points]


class Pattern(ABC):
    """The pairs that count in every batch, as seen by a reduction over the columns."""

    option: str  # by which users give it

    @abstractmethod
    def blocks(self, rows: int, columns: int, device: torch.device) -> Blocks:
        """Checks the pattern and translates it, for at least one row. This may wait for the device."""

    @abstractmethod
    def transposed(self) -> Pattern:
        """The same pairs with rows and columns swapped, for a derivative of the same reduction."""

    @abstractmethod
    def stored(self) -> Stored:
        """The pattern as an operator's arguments."""


class Stored(NamedTuple):
    """A pattern as an operator takes it: its arrays, and the plain values that go in the job (ops/jobs.py)."""

    arrays: Sequence[Any]
    names: tuple[Any, ...]  # for ranges, those of each half's arrays. Labels have none
    checks_halves: bool = False  # whether the two halves of ranges must agree


def as_tensor(array: Any) -> Tensor:
    """A tensor as it is, and anything else as a copy on the host, whatever PyTorch's default device."""
    if isinstance(array, Tensor):
        return array
    return torch.tensor(array.copy() if isinstance(array, np.ndarray) else array, device="cpu")
