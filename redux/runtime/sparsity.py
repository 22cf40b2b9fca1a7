"""Block-sparse patterns: which pairs a reduction visits.

The user's `ranges` are six arrays (`Ranges`): three for a reduction over j and three for its transpose (`Blocks`).
A back end gets the half that it needs, checked and converted to block CSR (`BlockCSR`).
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .devices import is_capturing
from .pytorch_internals import edit_count, outside_transforms

Integers = NDArray[np.int64]
T = TypeVar("T")

_MOST_DERIVED = 64  # entries in a pattern's cache, which is emptied when it is full

_NAMES = ("ranges_i", "slices_i", "redranges_j"), ("ranges_j", "slices_j", "redranges_i")


@dataclass(frozen=True, eq=False)
class BlockCSR:
    """A pattern in block CSR: the rows are cut into block rows, and each has sorted, disjoint intervals of columns.

    Every row lies in one block row. The arrays over the block rows are on the host, and the intervals on the device.
    """

    edges: Integers  # block row b has the rows from edges[b] up to edges[b + 1]
    starts: Integers  # the index of each block row's first interval
    lengths: Integers  # the number of columns of each block row
    intervals: Tensor  # (count, 2), int32. An empty interval ends each block row's list (tasks.cuh)
    _derived: dict[Hashable, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, edges: Integers, owners: Tensor, intervals: Tensor) -> BlockCSR:
        """Builds a pattern from disjoint intervals, sorted by their block rows (`owners`) and then by column.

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
        starts, lengths = torch.stack([torch.searchsorted(owners, numbers) + numbers, lengths]).cpu()
        return cls(edges, starts.numpy(), lengths.numpy(), listed)

    def derived(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """`make(self, *arguments)`, such as a schedule, cached with the pattern."""
        found: T | None = self._derived.get((make, *arguments))
        if found is None:
            if len(self._derived) >= _MOST_DERIVED:
                self._derived.clear()
            found = self._derived[make, *arguments] = make(self, *arguments)
        return found

    @property
    def heights(self) -> Integers:
        """The number of rows of each block row."""
        return np.diff(self.edges)

    @property
    def pairs(self) -> int:
        return int(self.heights @ self.lengths)

    @property
    def typical_height(self) -> float:
        """The harmonic mean of the heights, over the pairs: a short block row costs as much as a full thread block."""
        return self.pairs / max(int(self.lengths.sum()), 1)

    @property
    def owners(self) -> Tensor:
        """The block row of each interval."""
        is_last = (self.intervals[:, 0] == self.intervals[:, 1]).long()
        return is_last.cumsum(0) - is_last

    def split(self, splits: int) -> tuple[Tensor, Tensor]:
        """Divides each block row's columns into equal splits, and returns (starts, intervals).

        `starts` (block rows, splits) has each split's first index in the new `intervals`. Offsets count the listed
        columns of all the block rows in turn. The intervals are cut twice at a split's first offset, which leaves the
        empty interval that ends the split before. An empty split starts at that empty interval.
        """
        before = self.lengths.cumsum() - self.lengths
        offsets = before[:, None] + self.lengths[:, None] * np.arange(splits + 1) // splits
        listed = np.stack([offsets[:, :-1], 1 + (np.diff(offsets) == 0)])
        cuts, back = torch.from_numpy(listed).to(self.intervals.device, non_blocking=True)
        first, end = self.intervals.unbind(1)
        ends = (end - first).cumsum(0)
        edges = torch.cat([ends, cuts.flatten(), cuts.flatten()]).sort().values
        old = torch.searchsorted(ends, edges[:-1], right=True).clamp_(max=len(ends) - 1)
        intervals = edges.unfold(0, 2, 1) + (end - ends)[old, None]
        starts = torch.searchsorted(edges, cuts, right=True) - back
        return starts.clamp_(max=len(old) - 1), intervals.int().contiguous()

    def columns_per_row(self) -> Tensor:
        return torch.from_numpy(self.lengths.repeat(self.heights)).to(self.intervals.device)

    def listed(self) -> Iterator[tuple[slice, Tensor]]:
        """Yields the rows and the column indices of each block row that has any columns."""
        lengths = (self.intervals[:, 1] - self.intervals[:, 0]).long()
        offsets = self.intervals[:, 1] - lengths.cumsum(0)
        ends = [*self.starts[1:], len(lengths)]
        before = self.lengths.cumsum() - self.lengths
        for block_row in self.lengths.nonzero()[0]:
            own = slice(self.starts[block_row], ends[block_row])
            count = int(self.lengths[block_row])
            positions = torch.arange(before[block_row], before[block_row] + count, device=lengths.device)
            rows = slice(int(self.edges[block_row]), int(self.edges[block_row + 1]))
            yield rows, offsets[own].repeat_interleave(lengths[own], output_size=count) + positions

    def holds(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Whether the pattern holds each pair of `rows` and `columns`, which broadcast together."""
        first, end = self.intervals.long().unbind(1)
        keys = torch.stack([first, end], 1)[first < end] + (self.owners[first < end, None] << 32)
        block_rows = torch.bucketize(rows, torch.from_numpy(self.edges).to(rows.device), right=True) - 1
        return torch.searchsorted(keys.flatten(), (block_rows << 32) + columns, right=True) % 2 == 1


def as_tensor(array: Any) -> Tensor:
    """A tensor as it is, and anything else as a copy on the host, whatever PyTorch's default device."""
    if isinstance(array, Tensor):
        return array
    return torch.tensor(array.copy() if isinstance(array, np.ndarray) else array, device="cpu")


class Blocks:
    """One half of `ranges`, as the user gave it: intervals of rows (blocks), their `ends`, and intervals of columns.

    Block p visits the intervals of columns from ends[p - 1] up to ends[p].
    """

    def __init__(self, arrays: Sequence[Any], names: Sequence[str]) -> None:
        self.arrays, self.names = arrays, tuple(names)
        self._last: tuple[Hashable, BlockCSR] | None = None

    def csr(self, rows: int, columns: int, device: torch.device) -> BlockCSR:
        """The pattern in block CSR. The last result is reused on the same stream, if no array can have been edited."""
        if is_capturing(device):
            raise RuntimeError("a CUDA graph cannot capture a reduction with ranges, since the host reads the pattern")
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
        versions = tuple(edit_count(a) for a in self.arrays if isinstance(a, Tensor) and not a.is_inference())
        key = rows, columns, device, stream, versions
        last = self._last
        if last is None or last[0] != key or len(versions) < len(self.arrays):
            with outside_transforms():
                self._last = last = key, self._translate(rows, columns, device)
        return last[1]

    def _translate(self, rows: int, columns: int, device: torch.device) -> BlockCSR:
        blocks, ends = self._integers(0, 2).cpu().numpy(), self._integers(1, 1).cpu().numpy()
        intervals = self._integers(2, 2).to(device)
        counts = np.diff(ends, prepend=0)
        if len(ends) != len(blocks) or (counts < 0).any() or counts.sum() > len(intervals):
            raise ValueError(
                f"ranges: {self.names[1]} must hold an offset for each of the {len(blocks)} blocks of "
                f"{self.names[0]}, ascending from 0 to the {len(intervals)} blocks of {self.names[2]} at most"
            )
        self._check(0, torch.from_numpy(blocks), torch.from_numpy(0 * ends), rows)
        edges = np.unique(np.concatenate([blocks[blocks[:, 0] < blocks[:, 1]].ravel(), [0, rows]]))
        own = np.where(blocks[:, 0] < blocks[:, 1], edges.searchsorted(blocks[:, 0]), -1)
        owners, repeats = torch.from_numpy(np.stack([own, counts])).to(device)
        owners = owners.repeat_interleave(repeats, output_size=int(counts.sum()))
        return BlockCSR.of(edges, *self._check(2, intervals[: len(owners)], owners, columns))

    def _integers(self, which: int, rank: int) -> Tensor:
        """Array number `which` as int64, checked to be (count,) for `rank` 1, or (count, 2) for `rank` 2."""
        tensor = as_tensor(self.arrays[which])
        if not tensor.numel():
            return tensor.new_zeros((0, 2)[:rank], dtype=torch.int64)
        if tensor.is_floating_point() or tensor.is_complex() or tensor.shape[1:] != (2,) * (rank - 1):
            shape = "(count,)" if rank == 1 else "(count, 2)"
            found = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
            raise ValueError(f"ranges: {self.names[which]} must hold integers, in the shape {shape}, not {found}")
        return tensor.long()

    def _check(self, which: int, intervals: Tensor, owners: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """Checks that the intervals of array `which` lie within `size`, and that those of one owner are disjoint.

        Returns the owners and the intervals in order, without the empty ones and those of owner -1.
        """

        def name(number: Tensor) -> str:
            return f"block {int(number)} of {self.names[which]}, {intervals[number].tolist()},"

        first, end = intervals.unbind(1)
        if len(outside := ((first < 0) | (end < first) | (end > size)).nonzero()):
            raise ValueError(f"ranges: {name(outside[0, 0])} is no interval of the {size} points on its axis")
        numbers = ((first < end) & (owners >= 0)).nonzero()[:, 0]
        keys = intervals[numbers] + (owners[numbers, None] << 32)
        if (keys[1:, 0] < keys[:-1, 1]).any():
            order = keys[:, 0].argsort()
            numbers, keys = numbers[order], keys[order]
            if len(overlaps := (keys[1:, 0] < keys[:-1, 1]).nonzero()):
                one, other = numbers[overlaps[0, 0]], numbers[overlaps[0, 0] + 1]
                raise ValueError(f"ranges: {name(one)} and {name(other)} overlap, so some pairs would count twice")
        return owners[numbers], intervals[numbers]


class Ranges(tuple[Any, ...]):
    """The user's six arrays. Its `sides` cache what the engines derive, so a pattern that is reused costs nothing."""

    sides: tuple[Blocks, Blocks]

    def __new__(cls, arrays: Any) -> Ranges:
        if isinstance(arrays, Ranges):
            return arrays
        if not isinstance(arrays, tuple | list) or len(arrays) != 6:
            found = f"{len(arrays)} items" if isinstance(arrays, tuple | list) else f"this {type(arrays).__name__}"
            raise ValueError(f"ranges is a tuple ({', '.join(_NAMES[0] + _NAMES[1])}), not {found}")
        made = super().__new__(cls, arrays)
        made.sides = Blocks(arrays[:3], _NAMES[0]), Blocks(arrays[3:], _NAMES[1])
        return made

    def swapped(self) -> Ranges:
        """The pattern of the transposed formula, which shares this one's caches."""
        made = tuple.__new__(Ranges, self[3:] + self[:3])
        made.sides = self.sides[::-1]
        return made


def common(a: Ranges | None, b: Ranges | None) -> Ranges | None:
    """The pattern of a formula that combines two others. Raises if both have one, and the two differ."""
    if a is None or b is None:
        return a or b
    if not all(x is y or as_tensor(x).cpu().equal(as_tensor(y).cpu()) for x, y in zip(a, b, strict=True)):
        raise ValueError("cannot combine LazyTensors with different ranges: give the pattern to the reduction")
    return a
