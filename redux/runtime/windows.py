"""Slabs of the rows of a block-sparse problem above autograd, where each must still have a transpose."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..formulas.graph import Node
from .grouping import sorted_tensors
from .problem import Chunk, Problem, slices
from .pytorch_internals import outside_transforms
from .ranges import NAMES
from .sparsity import BlockCSR, Blocks, Pattern, Stored


@dataclass(frozen=True, eq=False)
class Window(Pattern):
    """The pairs of a larger pattern within some rows and columns. Its transpose is built only if it is needed."""

    whole: Callable[[], BlockCSR]
    whole_transpose: Callable[[], BlockCSR]
    rows: slice
    columns: slice

    option = "ranges or labels"

    def blocks(self, rows: int, columns: int, device: torch.device) -> Blocks:
        return Blocks(self._csr())

    def transposed(self) -> Window:
        return Window(self.whole_transpose, self.whole, self.columns, self.rows)

    def stored(self) -> Stored:
        with outside_transforms():
            return Stored([*_as_ranges(self._csr()), *_as_ranges(self.transposed()._csr())], NAMES)

    def _csr(self) -> BlockCSR:
        return self.whole().part(self.rows, self.columns)


def _as_ranges(csr: BlockCSR) -> tuple[Tensor, Tensor, Tensor]:
    """A pattern as one half of the option `ranges`."""
    return csr.edges.unfold(0, 2, 1), pad(csr.starts[1:], (0, 1), value=len(csr.intervals)), csr.intervals


def row_slabs(problem: Problem, nodes: Sequence[Node], batches: Sequence[slice], length: int) -> Iterator[Problem]:
    """Problems that together have all the pairs, for a formula that reads these variables.

    Each has one slice of the `batches`, up to `length` rows in the pattern's order, and the columns that those span.
    """
    blocks = problem.blocks()
    assert blocks
    whole = problem.with_tensors(sorted_tensors(problem.tensors, blocks, nodes))._replace(pattern=None)

    @cache
    def transpose() -> BlockCSR:
        found = problem.transposed().csr()
        assert found
        return found

    for rows in slices(problem.rows, length):
        with outside_transforms():
            columns = blocks.csr.span(rows)
        window = Window(lambda: blocks.csr, transpose, rows, columns)
        for own in batches:
            yield whole.part(nodes, Chunk(own, rows, columns))._replace(pattern=window)
