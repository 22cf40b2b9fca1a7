"""A formula at listed pairs only, differentiably: for selected values, for lists of pairs, and for entries."""

import functools
from collections.abc import Sequence
from operator import mul
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..formulas.graph import COLUMN, PARAMETER, ROW, Node, substitute, variable, walk
from ..formulas.operations import equal, where
from ..formulas.reductions import summation
from ..formulas.variables import move, variables
from ..runtime.dispatch import WITHOUT_KERNELS
from ..runtime.gathering import take
from ..runtime.problem import Options, Problem, Spec
from ..runtime.pytorch_internals import is_transformed
from ..runtime.slabs import slab_length
from .autograd import is_tracked, reduce

_DIGIT = 2**24  # float32 holds the whole numbers below this
_COPIES = 4  # of a pair's longest vector that its evaluation holds at once


def differentiable_selection(
    values: Tensor, columns: Tensor, formula: Node, problem: Problem, options: Options
) -> Tensor:
    """Give selected values (B, M, E, K) the gradient of `formula` at their columns, at a cost linear in K."""
    if not is_tracked(problem.tensors):
        return values
    if problem.all_columns == 0:  # the gradients are 0
        nothing = functools.reduce(torch.add, (tensor[..., :0].sum() for tensor in problem.tensors))
        return with_gradient_of(values, nothing.to(values).expand_as(values))
    batches, rows, width, count = values.shape
    gathered = width * count * (width + sum(node.size for node in variables(formula)))  # features, for each row
    if width > 1 and problem.executor is None and slab_length(batches * rows, gathered * values.element_size()):
        again = torch.stack([_by_a_mask(formula, own, problem, options) for own in columns.unbind(-1)], -1)
    else:
        again = _by_gathering(formula, columns, problem)
    return with_gradient_of(values, again.where(columns >= 0, 0))


def _by_a_mask(formula: Node, columns: Tensor, problem: Problem, options: Options) -> Tensor:
    """Each feature at its own selected column, as a masked sum over all the columns.

    Its memory is linear in the features, where that of `_by_gathering` is quadratic. The columns' numbers are compared
    as floats, in two digits if one would round.
    """
    first = len(problem.tensors)
    tensors: list[Tensor] = []
    tests = []
    numbers = torch.arange(problem.columns, device=columns.device).view(1, -1, 1)
    for unit in (1, _DIGIT) if problem.columns > _DIGIT else (1,):
        place = first + len(tensors)
        tests.append(equal(variable(place, formula.size, ROW), variable(place + 1, 1, COLUMN)))
        tensors += [(each // unit % _DIGIT).to(problem.spec.dtype) for each in (columns, numbers)]
    masked = problem.with_spec(k=0, types=(), halves=())._replace(tensors=[*problem.tensors, *tensors])
    engine = options.engine if options.engine == WITHOUT_KERNELS.engine else "auto"
    return reduce(summation(where(functools.reduce(mul, tests), formula, 0)), masked, Options(engine, "accurate"))[0]


def _by_gathering(formula: Node, columns: Tensor, problem: Problem) -> Tensor:
    """The whole formula at every selected pair, of which a wide one keeps a single feature."""
    batches, rows, width, count = columns.shape
    tensors = list(problem.tensors)
    taken = problem.executor.take if problem.executor else take
    for node in variables(formula):
        (index,) = node.data
        if node.axes == ROW and width * count != 1:
            tensors[index] = tensors[index].repeat_interleave(width * count, 1)
        elif node.axes == COLUMN:
            tensors[index] = taken(tensors[index], columns.flatten(2).clamp(min=0)).flatten(1, 2)
    again = at_pairs(formula, [tensor.to(problem.spec.dtype) for tensor in tensors], batches, rows * width * count)
    if width > 1:
        again = again.view(batches, rows, width, count, width).diagonal(dim1=2, dim2=4).mT
    return again.reshape(columns.shape)


def at_pairs(formula: Node, tensors: Sequence[Tensor], batches: int, pairs: int) -> Tensor:
    """The formula as written, for row n with column n: (batches, pairs, features).

    It runs as a sum over one column, in which every pair is a row, so the whole formula is hoisted.
    """
    problem = Problem(Spec(batches, rows=pairs, columns=1, dtype=tensors[0].dtype), tensors)
    return reduce(summation(move(formula, ROW, ROW)), problem, WITHOUT_KERNELS)[0]


def at_listed_pairs(formula: Node, problem: Problem, lines: Tensor, columns: Tensor) -> Tensor:
    """The formula at pairs, as (pairs, features). `lines` numbers the rows of all the batches in turn.

    Many pairs are taken in slabs, which the backward pass gathers again, so that memory does not grow with their number
    times the features of their points.
    """
    read = [node for node in variables(formula) if node.axes != PARAMETER or len(problem.tensors[node.data[0]]) > 1]
    (moved,) = substitute([formula], {node: variable(node.data[0], node.size, ROW) for node in read})

    def slab(lines: Tensor, columns: Tensor, *given: Tensor) -> Tensor:
        tensors = list(given)
        for node in read:
            own = given[node.data[0]]
            if len(own) == 1:
                points = columns if node.axes == COLUMN else lines if problem.batches == 1 else lines % problem.rows
            else:
                batches = lines // problem.rows
                points = {PARAMETER: batches, ROW: lines}.get(node.axes, batches * problem.columns + columns)
            tensors[node.data[0]] = take(own.flatten(0, 1)[None], points[None, None])[0]
        return at_pairs(moved, tensors, 1, len(lines))[0]

    each = _COPIES * max(node.size for node in walk([formula])) * problem.spec.dtype.itemsize
    length = slab_length(len(lines), each, spare=sum(tensor.nbytes for tensor in (*problem.tensors, columns)))
    if length is None:
        return slab(lines, columns, *problem.tensors)
    recomputes = is_tracked(problem.tensors) and not is_transformed()
    run = functools.partial(checkpoint, slab, use_reentrant=False, preserve_rng_state=False) if recomputes else slab
    slabs = zip(lines.split(length), columns.split(length), strict=True)
    return torch.cat([run(*pairs, *problem.tensors) for pairs in slabs])


def with_gradient_of(values: Tensor, again: Tensor) -> Tensor:
    """`values`, with the gradient of `again`: the same formula evaluated anew, which may round out of order."""
    result: Tensor = _WithGradientOf.apply(values, again)
    return result


class _WithGradientOf(torch.autograd.Function):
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
