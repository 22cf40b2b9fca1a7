"""Batch axes that only some variables have. A back end has one axis, which a variable has whole or not at all."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..formulas.graph import ROW
from ..runtime.slabs import slab_length
from .expression import Binding, Expression
from .indexing import select
from .request import Request

Results = tuple[Tensor, ...]  # each starts with the batch axes and the rows


def over_batches(run: Callable[[Request], Results], request: Request) -> Results:
    """`run(request)`, without large copies of the variables that lack an axis.

    An axis that only the rows have joins them, so all its batches share the columns' packing and order. If copies
    would still be large, the batches along one axis are reduced in turn.
    """
    expression = request.expression
    if not expression.batch or (request.executor and request.home.type != "meta"):
        return run(request)
    if not request.pattern and (joined := _axes_of_rows(expression)):
        found = over_batches(run, request._replace(expression=_with_longer_rows(expression, joined)))
        return tuple(_with_batch_axes(each, expression, joined) for each in found)
    if request.executor or not _copies_are_large(expression):
        return run(request)
    size, axis = min((size, axis) for axis, size in enumerate(expression.batch) if size > 1)
    parts = (select(expression, [slice(None)] * axis + [slice(n, n + 1)]) for n in range(size))
    found_in_turn = [over_batches(run, request._replace(expression=part)) for part in parts]
    return tuple(torch.cat(each, axis) for each in zip(*found_in_turn, strict=True))


def _sizes(binding: Binding, rank: int) -> tuple[int, ...]:
    """A variable's batch axes, padded on the left to `rank` of them."""
    return (1,) * (rank - len(binding.batch)) + binding.batch


def _axes_of_rows(expression: Expression) -> list[int]:
    """The batch axes that every variable of the rows has, and no other."""
    if expression.rows is None or all(b.batch == expression.batch for b in expression.bindings):
        return []
    rank = len(expression.batch)
    sizes = [(binding.axes == ROW, _sizes(binding, rank)) for binding in expression.bindings]
    has_rows = any(is_row for is_row, _ in sizes)
    return [axis for axis in range(rank) if has_rows and all((own[axis] != 1) == is_row for is_row, own in sizes)]


def _with_longer_rows(expression: Expression, joined: list[int]) -> Expression:
    """The expression with the `joined` batch axes flattened into its rows. They stay as axes of size 1."""
    rank = len(expression.batch)
    rows = math.prod(expression.batch[axis] for axis in joined) * expression.shape[-3]

    def without_joined(sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(1 if axis in joined else size for axis, size in enumerate(sizes))

    def longer(binding: Binding) -> Binding:
        if binding.axes != ROW or not isinstance(data := binding.data, Tensor):
            return binding
        sizes, features = _sizes(binding, rank), data.shape[-1]
        data = data.reshape(*sizes, binding.points, features).movedim(joined, [*range(rank - len(joined), rank)])
        batch = without_joined(sizes)
        return replace(binding, data=data.reshape(*batch, rows, features), batch=batch, points=rows)

    bindings = tuple(map(longer, expression.bindings))
    return expression._replace(bindings=bindings, batch=without_joined(expression.batch), rows=rows)


def _with_batch_axes(result: Tensor, expression: Expression, joined: list[int]) -> Tensor:
    """The inverse of `_with_longer_rows`, for its result."""
    batch, rank = expression.batch, len(expression.batch)
    order = [*(axis for axis in range(rank) if axis not in joined), *joined]
    result = result.reshape(*(batch[axis] for axis in order), expression.shape[-3], *result.shape[rank + 1 :])
    return result.movedim([*range(rank)], order).contiguous()


def _copies_are_large(expression: Expression) -> bool:
    """Whether expanding the variables that have only some of the batch axes would take far more than the inputs."""
    batches = math.prod(expression.batch)
    inputs = copies = 0  # in features
    for binding in expression.bindings:
        own, features = math.prod(binding.batch), binding.points * binding.size
        inputs += own * features
        copies += 0 if own in (1, batches) else batches * features
    return slab_length(copies, 4, spare=4 * inputs) is not None
