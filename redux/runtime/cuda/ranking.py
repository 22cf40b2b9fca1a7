"""The launches that evaluate a search's candidates exactly (kernels/rank.cuh, confirm.cuh)."""

from typing import Any

import torch
from torch import Tensor

from ...codegen.cuda.arguments import ConfirmArguments, RankArguments, Search
from ...formulas.analysis.plan import exactly
from ...formulas.reductions import Reduction
from ..problem import Problem
from ..states import State
from . import operands
from .kernels import kernels

TASK_OVERHEAD = 768  # the fixed cost of a filter's task, in columns

_MOST_THREADS = 256
_MANY_LINES = 2048  # with this many, one warp for each line fills the GPU
_WAVES = 8  # of blocks, which take turns at the lines


class Ranking:
    """The kernel "rank" or "confirm", with its operands prepared. A line is one feature of one row.

    In a search over cells, `order` is their packed `CellOrder`, by which lines and candidates are numbered.
    """

    def __init__(self, kernel: str, reduction: Reduction, problem: Problem, stream: int, order: Any = None) -> None:
        self._like = like = problem.tensors[0]
        self._spec = spec = problem.spec
        self._stream = stream
        self._shape = spec.batches, spec.rows, reduction.width
        self.lines = spec.batches * spec.rows * reduction.width
        self._kernels = kernels(kernel, exactly(reduction), like.element_size(), like.device)
        self._inputs, self._memory = operands.prepared(self._kernels.preparing, problem, stream)
        if order:
            self._inputs["order"] = order

        self._threads = _MOST_THREADS if spec.k > 256 else 32 if spec.k <= 32 and self.lines >= _MANY_LINES else 128
        self._room = 1 << (spec.k + max(spec.k, 2 * self._threads) - 1).bit_length()
        buffer_bytes = self._room * 2 * like.element_size()
        self._shared_bytes = buffer_bytes if buffer_bytes <= self._kernels.geometry.shared_bytes else 0
        self._concurrent = self._kernels.reduce.concurrent_blocks(self._threads, self._shared_bytes)

    def no_rows(self) -> Tensor:
        """For each batch, a count of 0 and an empty list of undecided rows. The unused part of a list names row 0."""
        return self._like.new_zeros((self._spec.batches, 1 + self.lines // self._spec.batches), dtype=torch.int32)

    def start(self, length: int, counts: Tensor) -> State:
        """Ranks the first `length` permuted columns (kernels/order.cuh), and clears the filter's counts."""
        state = self._state(1)
        self._rank(self._search(state), length=length, counts=counts, is_permuted=True)
        return state

    def start_under(self, bounds: Tensor, counts: Tensor) -> State:
        """A state with only a threshold for each line. Clears the counts.

        `bounds` are the problem's ceilings if it has any, and else upper bounds on a line's values at distinct columns.
        """
        state = self._state(1)
        if self._spec.has_ceilings:
            self._rank(self._search(state), length=0, ceilings=bounds.contiguous(), counts=counts)
        else:
            self._rank(self._search(state), length=bounds.shape[1], known=bounds, counts=counts)
        return state

    def resume(
        self, state: State, lists: Tensor, counts: Tensor, undecided: Tensor | None, is_permuted: bool = True
    ) -> None:
        """Merges the survivors of a filter into the state."""
        search, capacity = self._search(state, undecided), lists.numel() // self.lines
        self._rank(search, length=capacity, lists=lists, counts=counts, resumes=True, is_permuted=is_permuted)

    def scan(self) -> State:
        """Ranks every column, in as many splits as fill the GPU; and then the splits' results, until one is left."""
        length = self._spec.columns
        known = lists = None
        while True:
            splits = max(min(self._concurrent // self.lines, length // (4 * max(self._spec.k, self._threads))), 1)
            state = self._state(splits)
            self._rank(self._search(state), splits, length=length, lists=lists, known=known)
            if splits == 1:
                return state
            known, lists = state
            length = splits * self._spec.k

    def confirm(self, candidates: Tensor) -> tuple[State, Tensor]:
        """The best of each line's candidates from kernels/nearest.cuh, and the rows that they leave undecided."""
        state, undecided = self._state(1), self.no_rows()
        search = self._search(state, undecided)
        arguments = ConfirmArguments(search=search, candidates=candidates, splits=len(candidates), **self._inputs)
        self._kernels.reduce(-(-self.lines // self._threads), 1, self._threads, arguments, self._stream, 0)
        return state, undecided

    def _state(self, splits: int) -> State:
        shape = *self._shape, splits * self._spec.k
        return self._like.new_empty(shape), self._like.new_empty(shape, dtype=torch.int64)

    def _search(self, state: State, undecided: Tensor | None = None) -> Search:
        return Search(
            lines=self.lines,
            rows=self._spec.rows,
            points=self._spec.columns,
            kept=self._spec.k,
            values=state[0],
            columns=state[1],
            undecided=undecided,
        )

    def _rank(self, search: Search, splits: int = 1, **candidates: Any) -> None:
        blocks = min(self.lines * splits, self._concurrent * (_WAVES if self._shared_bytes else 1))
        buffers = None if self._shared_bytes else self._like.new_empty((blocks, self._room, 2))
        arguments = RankArguments(
            search=search, room=self._room, buffers=buffers, splits=splits, **candidates, **self._inputs
        )
        self._kernels.reduce(blocks, 1, self._threads, arguments, self._stream, self._shared_bytes)
