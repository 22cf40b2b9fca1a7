"""What a back end is asked to reduce: a hashable `Spec`, and the buffers that make it a `Problem`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formulas.graph import COLUMN, PARAMETER, ROW, Node
from ..formulas.reductions import Reduction
from .devices import is_capturing
from .gathering import take
from .pytorch_internals import outside_transforms
from .sparsity import BlockCSR, Blocks, Pattern

HALVES = {torch.float16: "f16", torch.bfloat16: "bf16"}


class Options(NamedTuple):
    """The user's choices that reach a back end."""

    engine: str
    precision: str
    is_gradient: bool = False
    skips: bool = True  # whether pairs that cannot matter may be skipped


class Spec(NamedTuple):
    """The sizes and types of a problem. It holds no tensor, so it can be the key of a cache."""

    batches: int
    rows: int
    columns: int
    dtype: torch.dtype  # of the computation: float32 or float64
    k: int = 0  # how many smallest values a row keeps
    halves: tuple[str, ...] = ()  # for data of a half type: each variable's format in HALVES, or "" if it has another
    types: tuple[str, ...] = ()  # in a search with any 8-bit data: the name of each variable's dtype
    is_sparse: bool = False  # whether a block-sparse pattern restricts the pairs
    band: tuple[int, int] = (0, 0)  # once the pattern is read: the mean rows of a band, and the mean columns of a row
    has_ceilings: bool = False  # whether a search has `Problem.ceilings`

    @property
    def pairs(self) -> int:
        return self.batches * self.rows * self.columns

    def pairs_within(self, csr: BlockCSR | None) -> int:
        return self.batches * csr.sizes.pairs if csr else self.pairs

    def within(self, csr: BlockCSR | None) -> Spec:
        """The spec with the `band` of this pattern."""
        return self._replace(band=(self.rows // csr.bands, csr.sizes.pairs // self.rows)) if csr else self


class Reuse(NamedTuple):
    """A cache for a series of problems that differ only in the values of one variable, as in a solve."""

    changing: int  # the number of that variable
    cached: dict[Hashable, Any]  # what a back end has derived from the other variables


class Chunk(NamedTuple):
    """A part of a problem."""

    batches: slice
    rows: slice
    columns: slice

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: each.stop - each.start for axis, each in self._asdict().items()}

    def part_of(self, node: Node, tensor: Tensor) -> tuple[slice, slice]:
        """The batches and points of a variable's tensor that this chunk reads."""
        points = {PARAMETER: slice(None), ROW: self.rows, COLUMN: self.columns}[node.axes]
        return self.batches if len(tensor) > 1 else slice(None), points


class Executor(ABC):
    """Partitions a problem (ring, streaming), runs a back end on each part, and merges the states.

    The problem's derivatives go through the same executor.
    """

    @abstractmethod
    def run(self, reduction: Reduction, problem: Problem, options: Options) -> tuple[Tensor, ...]: ...

    def transposed(self) -> Executor:
        """The executor of the problem with rows and columns swapped."""
        return self

    def branch(self) -> Executor:
        """The executor that a new node of the autograd graph keeps."""
        return self

    def all_columns(self, own: int) -> int:
        """The number of columns over all the ranks, where this one has `own`."""
        return own

    def take(self, tensor: Tensor, columns: Tensor) -> Tensor:
        """Gathers a column variable at the given columns, differentiably, wherever they are stored."""
        return take(tensor, columns)


class Problem(NamedTuple):
    """The data of one reduction over the columns.

    `tensors[n]` holds variable n as (batches or 1, points, features); a parameter has one point. There is at least one
    tensor, and all are on one device. A back end gets them in the spec's dtype, but an executor may get others.
    """

    spec: Spec
    tensors: Sequence[Tensor]
    pattern: Pattern | BlockCSR | None = None  # the pairs that count in every batch. A back end gets a `BlockCSR`
    reuse: Reuse | None = None
    executor: Executor | None = None
    # In a search, (batches, rows): a value above its row's ceiling is not wanted. A back end may leave anything in
    # its place, after all the values that are.
    ceilings: Tensor | None = None

    @property
    def batches(self) -> int:
        return self.spec.batches

    @property
    def rows(self) -> int:
        return self.spec.rows

    @property
    def columns(self) -> int:
        return self.spec.columns

    @property
    def all_columns(self) -> int:
        """The number of columns, with those of other ranks."""
        return self.executor.all_columns(self.columns) if self.executor else self.columns

    def with_spec(self, **changed: Any) -> Problem:
        return self._replace(spec=self.spec._replace(**changed))

    def with_tensors(self, changed: Mapping[int, Tensor]) -> Problem:
        return self._replace(tensors=[changed.get(number, tensor) for number, tensor in enumerate(self.tensors)])

    def part(self, nodes: Sequence[Node], chunk: Chunk) -> Problem:
        """The problem of a chunk, for a formula that reads these variables. A `Pattern` allows whole batches only."""
        tensors = {node.data[0]: (own := self.tensors[node.data[0]])[chunk.part_of(node, own)] for node in nodes}
        part = self.with_tensors(tensors).with_spec(**chunk.sizes).with_ceilings_at((chunk.batches, chunk.rows))
        if isinstance(self.pattern, BlockCSR) and (part.rows, part.columns) != (self.rows, self.columns):
            part = part._replace(pattern=self.pattern.part(chunk.rows, chunk.columns))
        return part._replace(reuse=None)

    def with_ceilings_at(self, index: Any) -> Problem:
        return self if self.ceilings is None else self._replace(ceilings=self.ceilings[index])

    def of_rows(self, nodes: Sequence[Node], rows: Tensor) -> Problem:
        """The problem of some ascending rows, below autograd, for a formula that reads these variables."""
        assert not isinstance(self.pattern, Pattern)
        tensors = {node.data[0]: self.tensors[node.data[0]][:, rows] for node in nodes if node.axes == ROW}
        pattern = self.pattern and self.pattern.of_rows(rows)
        part = self.with_tensors(tensors).with_spec(rows=len(rows)).with_ceilings_at((slice(None), rows))
        return part._replace(pattern=pattern, reuse=None)

    def transposed(self) -> Problem:
        assert not isinstance(self.pattern, BlockCSR)
        return self._replace(
            spec=self.spec._replace(rows=self.columns, columns=self.rows),
            pattern=self.pattern and self.pattern.transposed(),
            executor=self.executor and self.executor.transposed(),
        )

    def blocks(self, device: torch.device | None = None) -> Blocks | None:
        """The pattern on a device, by default the tensors'. None if the problem is dense, or has no data to visit."""
        if self.pattern is None or not self.rows:
            return None
        if isinstance(self.pattern, BlockCSR):
            return Blocks(self.pattern)
        device = device or self.tensors[0].device
        if device.type == "meta":
            return None
        if is_capturing(device):
            option = self.pattern.option
            raise RuntimeError(
                f"a CUDA graph cannot capture a reduction with {option}, since the host reads the pattern"
            )
        with outside_transforms():
            return self.pattern.blocks(self.rows, self.columns, device)

    def csr(self) -> BlockCSR | None:
        """The pattern of a problem whose points are in its order (grouping.py)."""
        blocks = self.blocks()
        return blocks.csr if blocks else None

    def host_csr(self) -> BlockCSR | None:
        """The pattern on the host, from which sizes can be read even if the problem has no data."""
        blocks = self.blocks(torch.device("cpu"))
        return blocks.csr if blocks else None


def slices(end: int, step: int, first: int = 0) -> Iterator[slice]:
    return (slice(start, min(start + step, end)) for start in range(first, end, step))
