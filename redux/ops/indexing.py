"""Indexing: restricts an expression to some of its batches, rows and columns."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..formulas.graph import COLUMN, ROW
from ..runtime.sparsity import as_tensor
from .expression import Binding, Expression, Indices
from .inputs import from_numpy
from .operators import is_traced
from .options import as_integer


def select(expression: Expression, keys: Sequence[Any]) -> Expression:
    """The expression indexed by a key for each batch axis, for i and for j. Each selects alone, and keeps its axis."""
    for axis, key in enumerate(keys):
        if not (isinstance(key, slice) and key == slice(None)):
            expression = _select(expression, axis, key)
    return expression


def _select(expression: Expression, axis: int, key: Any) -> Expression:
    rank = len(expression.batch)
    size = expression.shape[axis]
    axes = {rank: ROW, rank + 1: COLUMN}.get(axis)
    if axes and expression.ranges:
        raise ValueError("ranges number the rows and columns as they are: select first, and then set a pattern")
    if (axes == ROW and expression.rows is None) or (axes == COLUMN and expression.columns is None):
        raise ValueError(
            f"no data in this formula of shape {expression.shape} varies along axis {axis}: select with ':'"
        )
    key = _checked(key, axis, size)
    count = len(range(size)[key]) if isinstance(key, slice) else len(key)

    def selected(binding: Binding) -> Binding:
        data = binding.data
        own_axis = axis - rank + len(binding.batch)
        varies = binding.axes == axes if axes else own_axis >= 0 and binding.batch[own_axis] != 1
        if not varies:
            return binding
        if isinstance(data, Indices):
            numbers = torch.arange(size, device="cpu") if data.selected is None else data.selected
            numbers = numbers[key if isinstance(key, slice) else key.cpu()]
            return replace(binding, data=Indices(numbers, max(size, data.selected_from)))
        if not isinstance(data, Tensor):
            raise ValueError("rows and columns cannot be selected from a placeholder: select from its argument")
        data = data.reshape(*binding.batch, binding.points, data.shape[-1])
        before = (slice(None),) * min(own_axis, len(binding.batch))
        data = data[*before, key if isinstance(key, slice) else key.to(data.device)]
        return replace(binding, data=data, batch=tuple(data.shape[:-2]), points=data.shape[-2])

    expression = expression._replace(bindings=tuple(map(selected, expression.bindings)))
    if axes:
        return expression._replace(rows=count) if axes == ROW else expression._replace(columns=count)
    return expression._replace(batch=(*expression.batch[:axis], count, *expression.batch[axis + 1 :]))


def _checked(key: Any, axis: int, size: int) -> slice | Tensor:
    """The key as a slice with a positive step, which is all that PyTorch takes, or else as a tensor of indices."""
    if isinstance(key, slice):
        is_forward = key.step is None or operator.index(key.step) > 0
        return key if is_forward else torch.tensor(range(size)[key], dtype=torch.int64, device="cpu")
    is_listed = isinstance(key, bool | list | range) or hasattr(key, "shape")
    given = from_numpy(key) if is_listed else as_integer(key)
    numbers = None if given is None else as_tensor(given)
    if numbers is not None and numbers.dtype == torch.bool and numbers.shape == (size,):
        return numbers.nonzero()[:, 0]
    is_listing = numbers is not None and numbers.dim() <= 1 and numbers.dtype != torch.bool
    if numbers is None or not is_listing or (numbers.numel() and (numbers.is_floating_point() or numbers.is_complex())):
        raise ValueError(f"axis {axis} takes a slice, an integer, a list of integers or a mask of {size}, not {key!r}")
    numbers = numbers.long().reshape(-1)
    if isinstance(key, Tensor) and is_traced([key]):  # it has no values yet, and indexing by it checks them
        return numbers
    suspects = key if isinstance(key, list | range) else numbers[(numbers < -size) | (numbers >= size)]
    if (outside := next((number for number in suspects if not -size <= number < size), None)) is not None:
        raise IndexError(f"index {int(outside)} is outside axis {axis}, which has the size {size}")
    return numbers
