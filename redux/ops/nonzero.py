"""Pairs as a result: those that pass a mask, and a formula's values there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formulas.graph import ONE, Node
from ..formulas.limits import check_reduced
from ..runtime import listing
from ..runtime.devices import available_bytes, is_capturing
from ..runtime.listing import Pairs, rows_of
from .autograd import is_tracked
from .expression import Expression
from .operators import is_traced
from .options import refuse
from .pairs import at_listed_pairs, with_gradient_of
from .request import place

REFUSED_OPTIONS = "out", "group", "memory", "progress", "call"
_WORKING_BYTES = 24  # for each pair, beside the result: its entry before the sort, its row, and the sort's keys


class Edges(NamedTuple):
    """Pairs in CSR, over the rows of all the batches in turn, with a formula's values. A row's columns ascend."""

    offsets: Tensor
    columns: Tensor
    values: Tensor  # (pairs, features)


def at_nonzero(expression: Expression, formula: Node, keywords: Any, index_axes: int = 1) -> Edges:
    """The pairs where the expression is not 0, with the values of `formula`, which has the same variables.

    The user's result has `index_axes` integers for each pair, which must fit in memory too.
    """
    if expression.formula.size != 1:
        raise ValueError(f"a mask has one value for each pair, and this one has {expression.formula.size}")
    if expression.is_deferred:
        raise ValueError("pairs can be listed only for a formula that has all its data, with no placeholder")
    refuse(keywords, REFUSED_OPTIONS, "a list of pairs")
    check_reduced(expression.formula, formula)
    request = place(expression, keywords, is_sum=False, weight=formula).with_exact_integers(is_search=True)
    problem = request.problem(k=0)
    mask, formula = request.expression.formula, request.weight
    like = problem.tensors[0]
    if like.is_meta or is_traced(problem.tensors) or is_capturing(like.device):
        raise RuntimeError("the number of pairs depends on the data, so their list cannot be traced or captured")

    def admit(count: int) -> None:
        size = count * (8 * index_axes + (0 if formula is ONE else formula.size * like.element_size()))
        for device, needed in {request.home: size, like.device: size + _WORKING_BYTES * count}.items():
            if needed > (free := available_bytes(device, needed)):
                raise MemoryError(
                    f"the result has {count:,} pairs, which take {size / 1e9:,.1f} GB, and {needed / 1e9:,.1f} GB to "
                    f"assemble, and {device} has {free / 1e9:,.1f} GB free: keep fewer pairs, or take fewer rows"
                )

    def run(*tensors: Tensor) -> Pairs:
        return listing.run(mask, formula, problem._replace(tensors=tensors), request.options, admit)

    offsets, columns, values = (
        _Untracked.apply(run, *problem.tensors) if is_tracked(problem.tensors) else run(*problem.tensors)
    )
    if formula is ONE:
        values = like.new_ones(()).expand(len(columns), 1)
    elif values is None or is_tracked(problem.tensors):
        again = at_listed_pairs(formula, problem, rows_of(offsets, len(columns)), columns)
        values = again if values is None else with_gradient_of(values, again)
    dtype = None if formula is ONE else request.expression.ranked_dtype
    return Edges(offsets.to(request.home), columns.to(request.home), values.to(request.home, dtype))


class _Untracked(torch.autograd.Function):
    """Lists pairs below autograd and `torch.func`, whose tensors a kernel cannot read."""

    @staticmethod
    def forward(run: Callable[..., Pairs], *tensors: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(run(*(tensor.detach() for tensor in tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor | None, ...]) -> None:
        ctx.mark_non_differentiable(*(tensor for tensor in output if tensor is not None))

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> tuple[None, ...]:
        return None, None, None

    @staticmethod
    def vmap(*_: Any) -> Any:
        raise RuntimeError("torch.vmap cannot list pairs, since their number differs by sample: use batch axes")


def indices(edges: Edges, shape: tuple[int, ...]) -> Tensor:
    """Each pair's index on every axis of `shape`, which is (*batch, rows, columns), as (axes, pairs)."""
    rows = rows_of(edges.offsets, len(edges.columns))
    return torch.stack([*(torch.unravel_index(rows, shape[:-1]) if len(shape) > 2 else [rows]), edges.columns])
