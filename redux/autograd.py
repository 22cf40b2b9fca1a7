"""Reductions under PyTorch's autograd. A gradient is another reduction, so every order is differentiable."""

from typing import Any

import torch
from torch import Tensor

from .formulas.graph import COLUMN, ROW, Node
from .formulas.reductions import Reduction, adjoint, summation
from .formulas.variables import move, variables
from .runtime import engines
from .runtime.choice import Options
from .runtime.problem import Problem
from .runtime.states import State


def reduce(reduction: Reduction, problem: Problem, options: Options) -> State:
    """The state of a "sum" or an "exp_sum", whose total is differentiable."""
    if not _needs_gradient(problem):
        return engines.run(reduction, problem, options)
    state: State = _Total.apply(reduction, problem._replace(tensors=()), options, *problem.tensors)
    return state


def differentiable_selection(values: Tensor, columns: Tensor, formula: Node, problem: Problem) -> Tensor:
    """Give selected values (B, M, E, K) the gradient of `formula` at their columns, at a cost linear in K."""
    if not _needs_gradient(problem) or problem.columns == 0:
        return values
    batches, rows, width, count = values.shape
    batch = torch.arange(batches, device=values.device)[:, None]
    tensors = list(problem.tensors)
    for node in variables(formula):
        (index,) = node.data
        if node.axes == ROW:
            tensors[index] = tensors[index].repeat_interleave(width * count, 1)
        elif node.axes == COLUMN:
            tensors[index] = tensors[index].expand(batches, -1, -1)[batch, columns.flatten(1).clamp(min=0)]
    # Each selected pair is now a row of its own, against one column. Nothing is left to do per pair.
    pairs = Problem(tensors, batches, rows * width * count, 1)
    (again,) = reduce(summation(move(formula, ROW, ROW)), pairs, Options("torch", "accurate"))
    again = again.view(batches, rows, width, count, width).diagonal(dim1=2, dim2=4).mT
    selected: Tensor = _WithGradientOf.apply(values, again.masked_fill(columns < 0, 0))
    return selected


def _needs_gradient(problem: Problem) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in problem.tensors)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reduction: Reduction, sizes: Problem, options: Options, *tensors: Tensor) -> State:
        total, *shift = engines.run(reduction, sizes._replace(tensors=tensors), options)
        total = total.clone() if total._is_view() else total  # autograd forbids editing a view returned from here
        # The backward pass runs on another thread, outside any `redux.precision`: the options go with the graph.
        ctx.call = reduction, sizes, options._replace(is_gradient=True), len(tensors)
        ctx.mark_non_differentiable(*shift)
        ctx.save_for_backward(*tensors, *shift)
        return total, *shift

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        reduction, sizes, options, count = ctx.call
        saved = ctx.saved_tensors
        problem = sizes._replace(tensors=(*saved[:count], cotangent, *saved[count:]))
        transposed = problem._replace(rows=problem.columns, columns=problem.rows)
        nodes = {node.data[0]: node for node in variables(*reduction.terms)}
        gradients: list[Tensor | None] = []
        for index, needed in enumerate(ctx.needs_input_grad[3:]):
            step = adjoint(reduction, nodes[index], count) if needed and index in nodes else None
            if step is None:
                gradients.append(torch.zeros_like(saved[index]) if needed else None)
            else:
                (total,) = reduce(step, transposed if nodes[index].axes == COLUMN else problem, options)
                gradients.append(total.sum_to_size(saved[index].shape))
        return None, None, None, *gradients


class _WithGradientOf(torch.autograd.Function):
    """The first argument's values with the second's gradient. They differ by rounding, which could upset the order."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, again: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, Tensor]:
        return None, cotangent
