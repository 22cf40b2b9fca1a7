"""A reduction over the columns of all the ranks. Each rank's block goes round a ring, one step ahead of its use.

The gradient for the columns is a reduction of the transposed problem, so there the rows travel, with their cotangents.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..formulas.graph import COLUMN, ONE, PARAMETER, flatten
from ..formulas.reductions import Reduction
from ..formulas.text.describe import describe
from ..formulas.variables import variables
from ..runtime import dispatch, states
from ..runtime.gathering import sum_by_point
from ..runtime.problem import Executor, Options, Problem
from ..runtime.states import State
from .agreement import agree

_SHOWN_NUMBERS = 8  # an error prints a parameter of up to this many numbers, and a checksum of a longer one
_SAME_NODE = (
    "which reduction to differentiate (if they differentiate the same loss, PyTorch's threads have taken its parts in "
    "different orders: use `with torch.autograd.set_multithreading_enabled(False)`)"
)
_serials = itertools.count(1)
Linear = Callable[[Tensor, Tensor], Tensor]  # linear in its first argument; the second lists columns


@dataclass(frozen=True)
class Ring(Executor):
    """The executor of `group=`: each rank reduces its own rows over every rank's block of columns in turn."""

    group: Any
    rows: tuple[int, ...]  # how many each rank has
    columns: tuple[int, ...]
    inner: Executor | None = None  # reduces each block, such as a `Stream`; None for the back end itself
    _serial: list[int] = field(default_factory=lambda: [0])  # rank 0's number for the last step on this executor

    def branch(self) -> Ring:
        return replace(self, _serial=[*self._serial])

    def transposed(self) -> Ring:
        return replace(self, rows=self.columns, columns=self.rows)

    def all_columns(self, own: int) -> int:
        return sum(self.columns)

    def run(self, reduction: Reduction, problem: Problem, options: Options) -> State:
        """If this rank's engine fails, it still passes the blocks on, so that no other rank hangs, and then raises."""
        self._agree("reducing", _terms(reduction, problem))
        travelling = [node.data[0] for node in variables(*reduction.terms) if node.axes == COLUMN]
        run = self.inner.run if self.inner else dispatch.run
        total = State()
        blocks = self._circulate([problem.tensors[index] for index in travelling], self.columns)
        try:
            for owner, block in blocks:
                part = problem.with_tensors(dict(zip(travelling, block, strict=True)))
                state = run(reduction, part.with_spec(columns=self.columns[owner])._replace(executor=None), options)
                total = states.join(reduction, total, state, sum(self.columns[:owner]))
        except Exception:
            for _ in blocks:
                pass
            raise
        device = problem.tensors[0].device
        return tuple(
            tensor.to(problem.spec.dtype).to(device) if tensor.is_floating_point() else tensor for tensor in total
        )

    def take(self, tensor: Tensor, columns: Tensor) -> Tensor:
        own = self.branch()
        taken: Tensor = _Linear.apply(tensor, columns, own._take, partial(own._put, len(tensor)))
        return taken

    def _agree(self, step: str, terms: dict[str, object]) -> None:
        """Checks that all the ranks are at the same step, with equal terms.

        Two nodes of an autograd graph may have equal formulas, so the ranks also compare the step that each stems from.
        """
        self._serial[0] = agree(self.group, {"the step": step, _SAME_NODE: self._serial[0], **terms}, next(_serials))[0]

    def _take(self, own: Tensor, columns: Tensor) -> Tensor:
        """A column variable's features at `columns`, which count over all the ranks."""
        self._agree("fetching the selected columns", {"their width": own.shape[-1]})
        taken = own.new_empty((*columns.shape, own.shape[-1]))
        for owner, (block,) in self._circulate([own], self.columns):
            is_inside, positions = self._within(owner, columns, len(own))
            taken[is_inside] = block[positions]
        return taken

    def _put(self, batches: int, gradients: Tensor, columns: Tensor) -> Tensor:
        """The adjoint of `_take`: for each of this rank's columns, the sum of all the ranks' gradients for it."""
        self._agree("returning the selected columns' gradients", {"their shape": gradients.shape[2:]})
        rank = self.group.rank()
        count = self.columns[rank]
        total = gradients.new_zeros((batches, count, gradients.shape[-1]))
        for _, (block, listed) in self._circulate([gradients, columns], self.rows):
            is_inside, (batch, point) = self._within(rank, listed, batches)
            total += sum_by_point(block[is_inside], batch * count + point, batches * count).view(total.shape)
        return total

    def _within(self, owner: int, columns: Tensor, batches: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """A mask of the `columns` that rank `owner` holds, and their (batch, point) in its block."""
        local = columns - sum(self.columns[:owner])
        is_inside = (local >= 0) & (local < self.columns[owner])
        return is_inside, (is_inside.nonzero()[:, 0] % batches, local[is_inside])

    def _circulate(self, tensors: Sequence[Tensor], counts: Sequence[int]) -> Iterator[tuple[int, list[Tensor]]]:
        """Yields (rank, its tensors) for every rank, this one first, while the next block is in flight.

        `counts` has the length of the tensors' second axis on each rank.
        """
        rank, size = self.group.rank(), self.group.size()
        homes = [tensor.device for tensor in tensors]
        block = [t.detach().resolve_neg().to(wire(self.group, t.device)).contiguous() for t in tensors]
        for step in range(size):
            owner = (rank - step) % size
            is_last = step == size - 1
            arriving = [] if is_last else [t.new_empty((len(t), counts[owner - 1], *t.shape[2:])) for t in block]
            transfers = [
                dist.P2POp(operation, tensor, group=self.group, tag=number, group_peer=(rank + side) % size)
                for operation, side, listed in ((dist.isend, 1, block), (dist.irecv, -1, arriving))
                for number, tensor in enumerate(listed)
                if tensor.numel() and not is_last
            ]
            requests = dist.batch_isend_irecv(transfers) if transfers else []
            yield owner, [t.to(home) for t, home in zip(block, homes, strict=True)] if step else list(tensors)
            for request in requests:
                request.wait()
            block = arriving


def wire(group: Any, device: torch.device) -> torch.device:
    """The device from which the group sends this device's data. Gloo sends from the host alone, and NCCL from a GPU."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    if backends.get(device.type, "gloo") != "gloo":
        return device
    return torch.device("cpu") if "cpu" in backends else torch.device("cuda", torch.cuda.current_device())


def _terms(reduction: Reduction, problem: Problem) -> dict[str, object]:
    """What the ranks must agree on to run a reduction.

    Parameters must be equal, since a column's gradient is computed on its own rank, for every rank's rows.
    """
    text, structure = _described(reduction)
    used = [(node.axes, problem.tensors[node.data[0]]) for node in variables(*reduction.terms)]
    parameters = [tensor.numpy(force=True).ravel() for axes, tensor in used if axes == PARAMETER]
    return {
        "the formula": text,
        "the formula's structure": structure,
        "the columns' dtypes and batches": [(t.dtype, len(t)) for axes, t in used if axes == COLUMN],
        "the values of the parameters (one point, written x[:, None], is one: use Vi(x) or Vj(x))": [
            str(each.tolist()) if len(each) <= _SHOWN_NUMBERS else _digest(each.tobytes()) for each in parameters
        ],
    }


@lru_cache(maxsize=1024)
def _described(reduction: Reduction) -> tuple[str, str]:
    """The formula's text, and a checksum of its graph."""
    terms = [term for term in reduction.terms if term is not ONE]
    return " times ".join(map(describe, terms)), _digest(repr([*map(flatten, terms)]).encode())


def _digest(data: bytes) -> str:
    return f"checksum {hashlib.sha256(data).hexdigest()[:16]}"


class _Linear(torch.autograd.Function):
    """A linear map, given with its adjoint, that is differentiable to any order."""

    @staticmethod
    def forward(tensor: Tensor, columns: Tensor, apply: Linear, adjoint: Linear) -> Tensor:
        return apply(tensor, columns)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.columns, *ctx.maps = inputs

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return _Linear.apply(cotangent, ctx.columns, *ctx.maps[::-1]), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return _Linear.apply(tangent, ctx.columns, *ctx.maps)
