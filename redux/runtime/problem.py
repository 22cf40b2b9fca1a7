"""What an engine is asked to reduce."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formulas.reductions import Reduction
from .gathering import take
from .sparsity import BlockCSR, Blocks


class Options(NamedTuple):
    engine: str
    precision: str
    is_gradient: bool = False


class Reuse(NamedTuple):
    """For a series of problems that differ in the values of one variable: what the engines keep of the others."""

    changing: int
    cached: dict[Hashable, Any]


class Executor(ABC):
    """What takes a problem in the engines' place, such as to give it to them in parts. Derivatives go the same way."""

    @abstractmethod
    def run(self, reduction: Reduction, problem: Problem, options: Options) -> tuple[Tensor, ...]: ...

    def transposed(self) -> Executor:
        return self

    def branch(self) -> Executor:
        """The executor that a new node of the autograd graph keeps."""
        return self

    def all_columns(self, own: int) -> int:
        return own

    def take(self, tensor: Tensor, columns: Tensor) -> Tensor:
        return take(tensor, columns)


class Problem(NamedTuple):
    """The data of one reduction over the columns.

    `tensors[k]` holds variable k as (batches or 1, points, features); a parameter has one point.
    There is at least one, and all have the same device. An engine gets them in one dtype, float32 or float64.
    """

    tensors: Sequence[Tensor]
    batches: int
    rows: int
    columns: int
    k: int = 0  # how many smallest values a row keeps
    is_half: bool = False  # the user's data was of a half type
    types: tuple[str, ...] = ()  # for the smallest values, if any data was of 8 bits: the names of the user's dtypes
    pattern: tuple[Blocks, Blocks] | None = None  # the pairs that count in every batch, and their transpose
    reuse: Reuse | None = None
    executor: Executor | None = None
    computed: torch.dtype | None = None  # that dtype, if the executor converts the tensors

    @property
    def dtype(self) -> torch.dtype:
        return self.computed or self.tensors[0].dtype

    @property
    def all_columns(self) -> int:
        """With those of other ranks."""
        return self.executor.all_columns(self.columns) if self.executor else self.columns

    def with_tensors(self, changed: Mapping[int, Tensor]) -> Problem:
        return self._replace(tensors=[changed.get(number, tensor) for number, tensor in enumerate(self.tensors)])

    def transposed(self) -> Problem:
        pattern, executor = self.pattern and self.pattern[::-1], self.executor and self.executor.transposed()
        return self._replace(rows=self.columns, columns=self.rows, pattern=pattern, executor=executor)

    def csr(self) -> BlockCSR | None:
        if self.pattern is None or self.tensors[0].is_meta or not self.rows:
            return None
        return self.pattern[0].csr(self.rows, self.columns, self.tensors[0].device)


def slices(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))
