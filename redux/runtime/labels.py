"""The option `labels`: an integer for each row and each column, of which only equal ones are paired."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from . import ragged
from .sparsity import Blocks, Pattern, Stored, as_tensor

_ROWS, _COLUMNS = "rows (i)", "columns (j)"


class _Sorted(NamedTuple):
    """One side's groups, in the order of their labels."""

    order: Tensor | None  # of the points, and stable; None if they are sorted already
    labels: Tensor
    edges: Tensor


class _Side:
    """The labels of the rows or of the columns. They are read once, so a later edit cannot change a gradient."""

    def __init__(self, labels: Tensor) -> None:
        self.labels = labels
        self._sorted: dict[torch.device, _Sorted] = {}

    def sorted(self, device: torch.device) -> _Sorted:
        if device not in self._sorted:
            is_signed = self.labels.dtype in (torch.int16, torch.int32)
            labels = self.labels.to(device, None if is_signed else torch.int64)
            order = None
            if (labels[1:] < labels[:-1]).any():
                labels, order = labels.sort(stable=True)
            distinct, counts = labels.unique_consecutive(return_counts=True)
            self._sorted[device] = _Sorted(order, distinct.long(), pad(counts.cumsum(0), (1, 0)))
        return self._sorted[device]


@dataclass(frozen=True, eq=False)
class Labels(Pattern):
    """The pairs with equal labels. Once both sides are sorted by label, each group is one block."""

    rows: _Side
    columns: _Side
    _blocks: dict[tuple[_Side, torch.device], Blocks] = field(default_factory=dict)  # shared with the transpose

    option = "labels"

    @classmethod
    def of(cls, given: Any, rows: int, columns: int) -> Labels | None:
        """From the user's option: one vector for both sides, or a pair. None stands for no labels."""
        is_pair = isinstance(given, tuple | list) and len(given) == 2 and not all(map(_is_number, given))
        own, other = given if is_pair else (given, given)
        if own is None and other is None:
            return None
        of_rows = _vector(own, rows, _ROWS, is_pair)
        of_columns = _vector(of_rows if other is own else other, columns, _COLUMNS, is_pair)
        return cls.restored(Stored([of_rows, of_columns], ()))

    @classmethod
    def restored(cls, stored: Stored) -> Labels:
        own, other = stored.arrays
        rows = _Side(own)
        return cls(rows, rows if other is own else _Side(other))

    def stored(self) -> Stored:
        return Stored([self.rows.labels, self.columns.labels], ())

    def transposed(self) -> Labels:
        return Labels(self.columns, self.rows, self._blocks)

    def blocks(self, rows: int, columns: int, device: torch.device) -> Blocks:
        if (self.rows, device) not in self._blocks:
            for labels, count, side in ((self.rows.labels, rows, _ROWS), (self.columns.labels, columns, _COLUMNS)):
                _vector(labels, count, side, is_pair=True)  # an exported program may get others than it was traced with
            own, other = self.rows.sorted(device), self.columns.sorted(device)
            intervals = blocks = own.edges.unfold(0, 2, 1)
            if own is not other:
                ends = (torch.searchsorted(other.labels, own.labels, right=right) for right in (False, True))
                intervals = other.edges[torch.stack(tuple(ends), 1)]
            csr = ragged.build(blocks, None, intervals, rows, columns)
            assert csr, "sorted groups are a ragged batch"
            self._blocks[self.rows, device] = Blocks(csr, own.order, other.order)
        return self._blocks[self.rows, device]


def _is_number(item: Any) -> bool:
    return np.isscalar(item) or getattr(item, "ndim", None) == 0


def _vector(given: Any, count: int, side: str, is_pair: bool) -> Tensor:
    """The labels of one side's `count` points, checked."""
    name = f"the labels of the {side}" if is_pair else "labels"
    if not isinstance(given, Tensor):
        array = np.asarray(given)
        if array.dtype.kind not in "iu" and array.size:
            raise TypeError(f"{name} must be integers, not {None if given is None else array.dtype}")
        given = as_tensor(array.astype(np.int64))
    labels: Tensor = given[:, 0] if given.dim() == 2 and given.shape[1] == 1 else given
    if (labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool) and labels.numel():
        raise TypeError(f"{name} must be integers, not {labels.dtype}")
    if labels.dim() != 1 or labels.shape[0] != count:
        advice = "" if is_pair else ". For rows and columns that differ, give labels=(row_labels, column_labels)"
        raise ValueError(f"{name} have the shape {tuple(given.shape)}, and there are {count} {side}{advice}")
    return labels
