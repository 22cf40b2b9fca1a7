"""The option `ranges`: six arrays, of which three list the blocks of a reduction over j, and three their transpose."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import ragged
from .pytorch_internals import edit_count, raw_stream
from .sparsity import BlockCSR, Blocks, Pattern, Stored, as_tensor

NAMES = ("ranges_i", "slices_i", "redranges_j"), ("ranges_j", "slices_j", "redranges_i")


class Half:
    """Three arrays as the user gave them: intervals of rows (blocks), their `ends`, and intervals of columns.

    Block p visits the intervals of columns from ends[p - 1] up to ends[p].
    """

    def __init__(self, arrays: Sequence[Any], names: Sequence[str]) -> None:
        self.arrays, self.names = arrays, tuple(names)
        self._last: tuple[Hashable, BlockCSR] | None = None

    def was_used(self, rows: int, columns: int, device: torch.device) -> bool:
        """Whether a reduction of these sizes has taken this half as it now stands."""
        return self._last is not None and self._last[0] == self._key(rows, columns, device)

    def csr(self, rows: int, columns: int, device: torch.device, other: Half) -> BlockCSR:
        """The checked arrays as a `BlockCSR`.

        The last result is reused on the same stream, if no array can have been edited. So is that of the `other` half,
        if it consists of the same tensors.
        """
        key = self._key(rows, columns, device)
        is_same = all(a is b for a, b in zip(self.arrays, other.arrays, strict=True))
        if all(map(_counts_edits, self.arrays)):
            for last in (self._last, other._last if is_same else None):
                if last and last[0] == key:
                    self._last = last
                    return last[1]
        self._last = last = key, self._translate(rows, columns, device)
        return last[1]

    def _key(self, rows: int, columns: int, device: torch.device) -> Hashable:
        stream = raw_stream(device.index) if device.type == "cuda" else None
        return rows, columns, device, stream, tuple(map(edit_count, filter(_counts_edits, self.arrays)))

    def _translate(self, rows: int, columns: int, device: torch.device) -> BlockCSR:
        blocks, ends = self._integers(0, 2, device), self._integers(1, 1, device)
        intervals = blocks if self.arrays[2] is self.arrays[0] else self._integers(2, 2, device)
        is_one_to_one = blocks.shape[0] == ends.shape[0] == intervals.shape[0] > 0
        if is_one_to_one and (found := ragged.build(blocks, ends, intervals, rows, columns)):
            return found

        blocks, ends, intervals = blocks.long(), ends.long(), intervals.long()
        counts = pad(ends, (1, 0)).diff()
        if len(ends) != len(blocks) or ((counts < 0) | (ends > len(intervals))).any():
            raise ValueError(
                f"ranges: {self.names[1]} must hold an offset for each of the {len(blocks)} blocks of "
                f"{self.names[0]}, ascending from 0 to the {len(intervals)} blocks of {self.names[2]} at most"
            )
        _, ordered = self._check(0, blocks, torch.zeros_like(ends), rows)
        edges = pad(pad(ordered.flatten(), (1, 0)), (0, 1), value=rows).unique_consecutive()
        first, end = blocks.T.contiguous()
        owners = torch.where(first < end, torch.searchsorted(edges, first), -1).repeat_interleave(counts)
        return BlockCSR.of(edges, *self._check(2, intervals[: len(owners)], owners, columns))

    def _integers(self, which: int, rank: int, device: torch.device) -> Tensor:
        """Array number `which` as int32 or int64, checked to be (count,) for `rank` 1, or (count, 2) for `rank` 2."""
        tensor = as_tensor(self.arrays[which])
        if not tensor.numel():
            return torch.zeros((0, 2)[:rank], dtype=torch.int64, device=device)
        if tensor.is_floating_point() or tensor.is_complex() or tensor.shape[1:] != (2,) * (rank - 1):
            shape = "(count,)" if rank == 1 else "(count, 2)"
            found = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
            raise ValueError(f"ranges: {self.names[which]} must hold integers, in the shape {shape}, not {found}")
        return (tensor if tensor.dim() else tensor[None]).to(
            device, None if tensor.dtype == torch.int32 else torch.int64
        )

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


def _counts_edits(array: Any) -> bool:
    return isinstance(array, Tensor) and not array.is_inference()


@dataclass(frozen=True, eq=False)
class Halves(Pattern):
    """The pattern of `ranges`: the half that this reduction takes, and the half of its transpose.

    Many programs fill in only the half that they need. So the two must agree only once both are used.
    """

    own: Half
    other: Half
    checks_halves: bool = False  # whether this reduction is a derivative of one that took the other half

    option = "ranges"

    @classmethod
    def restored(cls, stored: Stored) -> Halves:
        arrays, (own, other), checks_halves = stored
        return cls(Half(arrays[:3], own), Half(arrays[3:], other), checks_halves)

    def stored(self) -> Stored:
        return Stored([*self.own.arrays, *self.other.arrays], (self.own.names, self.other.names), self.checks_halves)

    def transposed(self) -> Halves:
        return Halves(self.other, self.own, checks_halves=True)

    def blocks(self, rows: int, columns: int, device: torch.device) -> Blocks:
        needs_both = columns > 0 and (self.checks_halves or self.other.was_used(columns, rows, device))
        own = self.own.csr(rows, columns, device, self.other)
        other = self.other.csr(columns, rows, device, self.own) if needs_both else None
        if other and not self._is_swapped(own, other) and not own.derived(_is_transpose, weakref.ref(other)):
            self.own._last = None  # so that the other half alone still serves
            first, second = (", ".join(half.names) for half in (self.other, self.own))
            counts = other.sizes.pairs, own.sizes.pairs
            listed = f"{counts[0]:,} and {counts[1]:,} pairs" if counts[0] != counts[1] else "different pairs"
            raise ValueError(
                f"ranges: the halves ({first}) and ({second}) disagree, and both are needed: they list {listed}. "
                "One must be the transpose of the other, as cluster.from_matrix makes them"
            )
        return Blocks(own)

    def _is_swapped(self, own: BlockCSR, other: BlockCSR) -> bool:
        """Whether both halves pair block p with interval p, and each one's blocks are the other's intervals."""
        mine, theirs = self.own.arrays, self.other.arrays
        return own.is_ragged and other.is_ragged and mine[0] is theirs[2] and mine[2] is theirs[0]


def _is_transpose(one: BlockCSR, reference: weakref.ref[BlockCSR]) -> bool:
    """Freivalds's test: it compares the sums of u_i v_j over the pairs, for random integers, modulo 2⁶⁴.

    The integers are the differences of random marks, so an interval's sum is the difference of the marks at its ends.
    The answer is cached with `one`, which must not keep the other alive.
    """
    other = reference()
    assert other
    if one.sizes.pairs != other.sizes.pairs:
        return False
    device, counts = one.edges.device, [one.sizes.rows + 1, other.sizes.rows + 1]
    generator = torch.Generator(device).manual_seed(0)
    row_marks, column_marks = torch.randint(2**62, (sum(counts),), generator=generator, device=device).split(counts)

    def total(csr: BlockCSR, owners: Tensor, own: Tensor, across: Tensor) -> Tensor:
        return (own[csr.edges].diff()[owners] * across[csr.intervals].diff()[:, 0]).sum()

    owners = one.owners
    transposed = total(other, owners if other is one else other.owners, column_marks, row_marks)
    return total(one, owners, row_marks, column_marks).equal(transposed)


class Ranges(tuple[Any, ...]):
    """The user's six arrays. Its `pattern` caches what the engines derive, so one that is reused costs nothing."""

    pattern: Halves

    def __new__(cls, arrays: Any) -> Ranges:
        if isinstance(arrays, Ranges):
            return arrays
        if not isinstance(arrays, tuple | list) or len(arrays) != 6:
            found = f"{len(arrays)} items" if isinstance(arrays, tuple | list) else f"this {type(arrays).__name__}"
            raise ValueError(f"ranges is a tuple ({', '.join(NAMES[0] + NAMES[1])}), not {found}")
        made = super().__new__(cls, arrays)
        made.pattern = Halves.restored(Stored(arrays, NAMES))
        return made

    def swapped(self) -> Ranges:
        """The pattern of the transposed formula, which shares this one's caches."""
        made = tuple.__new__(Ranges, self[3:] + self[:3])
        made.pattern = Halves(self.pattern.other, self.pattern.own)
        return made


def common(a: Ranges | None, b: Ranges | None) -> Ranges | None:
    """The pattern of a formula that combines two others. Raises if both have one, and the two differ."""
    if a is None or b is None:
        return a or b
    if not all(x is y or as_tensor(x).cpu().equal(as_tensor(y).cpu()) for x, y in zip(a, b, strict=True)):
        raise ValueError("cannot combine LazyTensors with different ranges: give the pattern to the reduction")
    return a
