"""Gathering points by their indices, and its adjoint: an accurate and deterministic scatter-add."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .devices import as_float64, like

_FAN_IN = 128  # terms that one thread adds up: few enough for float32, and for speed where all rows chose one point


def gather(tensor: Tensor, columns: Tensor, index: Callable[[Tensor, Tensor], Tensor] = operator.getitem) -> Tensor:
    """A column variable's features at `columns` (batches, rows, count), as (batches, rows, count, features)."""
    batches, points, features = tensor.shape
    if batches > 1:
        columns = columns + points * torch.arange(batches, device=columns.device)[:, None, None]
    return index(tensor.flatten(0, 1), columns.flatten()).view(*columns.shape, features)


def take(tensor: Tensor, columns: Tensor) -> Tensor:
    """As `gather`, with the deterministic `sum_by_point` for its gradient."""
    return gather(tensor, columns, _Take.apply)


def sum_by_point(values: Tensor, points: Tensor, count: int) -> Tensor:
    """For each of `count` points, the sum of the `values` (n, features) that `points` (n,) assigns to it."""
    if not values.is_cuda:  # on the host, this adds in order
        wide = as_float64(values)
        return like(wide.new_zeros(count, values.shape[1]).index_add_(0, points.to(wide.device), wide), values)
    # Atomic additions would come in any order, and wait for each other. So the values are sorted by point, and each
    # point's segment is summed as a tree.
    keys = torch.uint8 if count < 2**8 else torch.int16 if count < 2**15 else torch.int32 if count < 2**31 else None
    ordered, order = points.to(keys or torch.int64).sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(count + 1, dtype=ordered.dtype, device=values.device))
    values = values[order]
    longest = len(values)  # a bound on the length of a segment
    while longest > 2 * _FAN_IN:
        cuts = torch.arange(0, len(values), _FAN_IN, device=values.device)
        pieces = starts.new_empty(len(starts) + len(cuts))  # the starts and the cuts, merged in order
        pieces[torch.searchsorted(starts, cuts, right=True) + cuts // _FAN_IN] = cuts
        new_starts = (starts + (_FAN_IN - 1)) // _FAN_IN + torch.arange(count + 1, device=values.device)
        pieces[new_starts] = starts
        values, starts = _segment_sums(values, pieces), new_starts
        longest = longest // _FAN_IN + 2
    return _segment_sums(values, starts)


def _segment_sums(values: Tensor, offsets: Tensor) -> Tensor:
    return torch.segment_reduce(values, "sum", offsets=offsets, unsafe=True)


# An operator hides the sum from tracers, which would fix the depth of its tree, and might turn the sum on the host into
# atomic additions.
_traced_sum: Callable[..., Tensor] = torch.library.custom_op("redux::sum_by_point", sum_by_point, mutates_args=())
_traced_sum.register_fake(lambda values, points, count: values.new_empty(count, values.shape[1]))  # type: ignore[attr-defined]


def _merged(size: int, axes: tuple[int | None, ...], data: Tensor, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Concatenates the samples of a `torch.vmap`, and offsets their indices so that each has `count` points."""
    data, points = (
        tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        for tensor, axis in zip((data, points), axes, strict=False)
    )
    return data.flatten(0, 1), (points + count * torch.arange(size, device=points.device)[:, None]).flatten()


class _Take(torch.autograd.Function):
    """`table[points]`. It and `_SumByPoint` are each other's adjoints, so both are differentiable to any order."""

    @staticmethod
    def forward(table: Tensor, points: Tensor) -> Tensor:
        return table[points]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.count = len(inputs[0])
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return _SumByPoint.apply(cotangent, *ctx.saved_tensors, ctx.count), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Any:
        return _Take.apply(tangent, *ctx.saved_tensors)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], table: Tensor, points: Tensor) -> tuple[Tensor, int]:
        if axes[0] is None:
            taken = _Take.apply(table, points.movedim(axes[1] or 0, 0).flatten())
        else:
            taken = _Take.apply(*_merged(info.batch_size, axes, table, points, table.shape[1 if axes[0] == 0 else 0]))
        return taken.view(info.batch_size, len(taken) // info.batch_size, taken.shape[1]), 0


class _SumByPoint(torch.autograd.Function):
    @staticmethod
    def forward(values: Tensor, points: Tensor, count: int) -> Tensor:
        return (sum_by_point if type(values) is Tensor else _traced_sum)(values, points, count)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
        ctx.count = inputs[2]
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        return _Take.apply(cotangent, *ctx.saved_tensors), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return _SumByPoint.apply(tangent, *ctx.saved_tensors, ctx.count)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], values: Tensor, points: Tensor, count: int) -> tuple[Tensor, int]:
        sums = _SumByPoint.apply(*_merged(info.batch_size, axes, values, points, count), info.batch_size * count)
        return sums.view(info.batch_size, count, sums.shape[1]), 0
