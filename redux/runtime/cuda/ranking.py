"""The launches that evaluate a search's candidates exactly (kernels/rank.cuh, confirm.cuh)."""

import torch
from torch import Tensor

from ...formulas.analysis.plan import exactly
from ...formulas.reductions import Reduction
from ..problem import Problem
from ..states import State
from . import driver, operands
from .kernels import kernels

_MOST_THREADS = 256
_MANY_LINES = 2048  # a warp for each then fills the GPU
_WAVES = 8  # of blocks, which take turns at the lines


class Ranking:
    """A line is one feature of one row."""

    def __init__(self, kernel: str, reduction: Reduction, problem: Problem, stream: int) -> None:
        self._like = like = problem.tensors[0]
        self._problem, self._stream = problem, stream
        self._shape = problem.batches, problem.rows, reduction.width
        self.lines = problem.batches * problem.rows * reduction.width
        self._kernels = kernels(kernel, exactly(reduction), like.element_size(), like.device)
        self._inputs, self._memory = operands.prepared(self._kernels, problem, stream)

        k = problem.spec.k
        self._threads = _MOST_THREADS if k > 256 else 32 if k <= 32 and self.lines >= _MANY_LINES else 128
        self._room = 1 << (k + max(k, 2 * self._threads) - 1).bit_length()
        buffer_bytes = self._room * 2 * like.element_size()
        self._shared_bytes = buffer_bytes if buffer_bytes <= self._kernels.geometry.shared_bytes else 0
        self._concurrent = self._kernels.reduce.concurrent_blocks(self._threads, self._shared_bytes)

    def no_rows(self) -> Tensor:
        """For each batch, a count and a list of undecided rows. The rest of a list names row 0."""
        return self._like.new_zeros((self._problem.batches, 1 + self.lines // self._problem.batches), dtype=torch.int32)

    def start(self, places: int, counts: Tensor) -> State:
        """From the first places of kernels/order.cuh. It clears the counts."""
        state = self._state(1)
        self._rank(state, 1, [False, places, 0, 0, counts.data_ptr(), True])
        return state

    def resume(self, state: State, lists: Tensor, counts: Tensor, undecided: Tensor | None) -> None:
        fields = [True, lists.numel() // self.lines, lists.data_ptr(), 0, counts.data_ptr(), True]
        self._rank(state, 1, fields, undecided)

    def scan(self) -> State:
        """Every column, in as many parts as fill the GPU; and then the parts' results, until one is left."""
        length, k, state = self._problem.columns, self._problem.spec.k, State()
        while True:
            splits = max(min(self._concurrent // self.lines, length // (4 * max(k, self._threads))), 1)
            candidates, state = state, self._state(splits)
            known, lists = [tensor.data_ptr() for tensor in candidates] or (0, 0)
            self._rank(state, splits, [False, length, lists, known, 0, 0])
            if splits == 1:
                return state
            length = splits * k

    def confirm(self, candidates: Tensor) -> tuple[State, Tensor]:
        state, undecided = self._state(1), self.no_rows()
        fields = [*self._search(state, undecided), candidates.data_ptr(), len(candidates)]
        arguments = driver.struct(fields + self._inputs)
        self._kernels.reduce(-(-self.lines // self._threads), 1, self._threads, arguments, self._stream, 0)
        return state, undecided

    def _state(self, splits: int) -> State:
        shape = *self._shape, splits * self._problem.spec.k
        return self._like.new_empty(shape), self._like.new_empty(shape, dtype=torch.int64)

    def _search(self, state: State, undecided: Tensor | None) -> list[int]:
        pointers = state[0].data_ptr(), state[1].data_ptr(), 0 if undecided is None else undecided.data_ptr()
        return [self.lines, self._problem.rows, self._problem.columns, self._problem.spec.k, *pointers]

    def _rank(self, state: State, splits: int, candidates: list[int], undecided: Tensor | None = None) -> None:
        blocks = min(self.lines * splits, self._concurrent * (_WAVES if self._shared_bytes else 1))
        buffers = None if self._shared_bytes else self._like.new_empty((blocks, self._room, 2))
        fields = [*self._search(state, undecided), splits, *candidates, self._room]
        arguments = driver.struct([*fields, 0 if buffers is None else buffers.data_ptr(), *self._inputs])
        self._kernels.reduce(blocks, 1, self._threads, arguments, self._stream, self._shared_bytes)
