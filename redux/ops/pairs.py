"""A formula at listed pairs only, differentiably: for selected values, and for entries."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..formulas.graph import COLUMN, ROW, Node
from ..formulas.reductions import summation
from ..formulas.variables import move, variables
from ..runtime.dispatch import WITHOUT_KERNELS
from ..runtime.gathering import take
from ..runtime.problem import Problem, Spec
from .autograd import is_tracked, reduce


def differentiable_selection(values: Tensor, columns: Tensor, formula: Node, problem: Problem) -> Tensor:
    """Give selected values (B, M, E, K) the gradient of `formula` at their columns, at a cost linear in K."""
    if not is_tracked(problem.tensors) or problem.all_columns == 0:
        return values
    batches, rows, width, count = values.shape
    tensors = list(problem.tensors)
    taken = problem.executor.take if problem.executor else take
    for node in variables(formula):
        (index,) = node.data
        if node.axes == ROW and width * count != 1:
            tensors[index] = tensors[index].repeat_interleave(width * count, 1)
        elif node.axes == COLUMN:
            tensors[index] = taken(tensors[index], columns.flatten(2).clamp(min=0)).flatten(1, 2)
    again = at_pairs(formula, [tensor.to(values.dtype) for tensor in tensors], batches, rows * width * count)
    if width > 1:
        again = again.view(batches, rows, width, count, width).diagonal(dim1=2, dim2=4).mT
    selected: Tensor = _WithGradientOf.apply(values, again.reshape(values.shape).where(columns >= 0, 0))
    return selected


def at_pairs(formula: Node, tensors: Sequence[Tensor], batches: int, pairs: int) -> Tensor:
    """The formula as written, for row n with column n: (batches, pairs, features).

    It runs as a sum over one column, in which every pair is a row, so the whole formula is hoisted.
    """
    problem = Problem(Spec(batches, rows=pairs, columns=1, dtype=tensors[0].dtype), tensors)
    return reduce(summation(move(formula, ROW, ROW)), problem, WITHOUT_KERNELS)[0]


class _WithGradientOf(torch.autograd.Function):
    """The first argument's values with the second's gradient.

    The two differ only by rounding, but the second's values could be out of order.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor, again: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, Tensor]:
        return None, cotangent

    @staticmethod
    def jvp(ctx: Any, _: Tensor, tangent: Tensor) -> Tensor:
        return tangent
