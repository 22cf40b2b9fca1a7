"""What an engine is asked to reduce."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .bands import Bands
from .blocks import Blocks


class Reuse(NamedTuple):
    """For a series of problems that differ in the values of one variable: what the engines keep of the others."""

    changing: int
    kept: dict[Hashable, Any]


class Problem(NamedTuple):
    """The data of one reduction over the columns.

    `tensors[k]` holds variable k as (batches or 1, points, features); a parameter has one point.
    There is at least one, and all have the same device and dtype, float32 or float64.
    """

    tensors: Sequence[Tensor]
    batches: int
    rows: int
    columns: int
    kept: int = 0  # how many smallest values a row keeps
    is_half: bool = False  # the user's data was of a half type
    types: tuple[str, ...] = ()  # for the smallest values, if any data was of 8 bits: the names of the user's dtypes
    pattern: tuple[Blocks, Blocks] | None = None  # the pairs that count in every batch, and their transpose
    reuse: Reuse | None = None

    def transposed(self) -> Problem:
        return self._replace(rows=self.columns, columns=self.rows, pattern=self.pattern and self.pattern[::-1])

    def bands(self) -> Bands | None:
        if self.pattern is None or self.tensors[0].is_meta or not self.rows:
            return None
        return self.pattern[0].bands(self.rows, self.columns, self.tensors[0].device)
