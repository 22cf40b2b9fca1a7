"""Integer data, and the numbers of rows and columns: their ranges, and the digits that keep them exact."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import SymFloat, SymInt, Tensor

from ..formulas.graph import PARAMETER, ROW, Node
from ..formulas.library.digits import BITS, COUNT, INT64, Range, Source, exact_integers, split
from ..formulas.variables import variables
from ..runtime.devices import is_capturing
from ..runtime.pytorch_internals import is_transformed
from .expression import NOTHING, Binding, Expression, Indices
from .operators import is_traced

_FLOAT32, _FLOAT64 = 2**24, 2**53  # each type holds every integer up to this exactly


class Rewritten(NamedTuple):
    """A formula and its weight with exact integer arithmetic."""

    expression: Expression
    weight: Node
    needs_float64: bool


def with_exact_integers(
    expression: Expression, weight: Node, is_search: bool, is_shared: bool, unknown: int | None
) -> Rewritten:
    """The formula and weight rewritten for exact integers, with new variables for digits (formulas/library/digits.py).

    If ranks share the formula (`is_shared`), the rewrite must not depend on one rank's values. Variable number
    `unknown`, of a solve, will take other values than its data's.
    """
    ranges = tuple(
        None if number == unknown else _range(expression, binding, is_search, is_shared)
        for number, binding in enumerate(expression.bindings)
    )
    terms = expression.formula, weight
    is_float64 = expression.dtype == torch.float64
    exact = exact_integers(terms, ranges, _FLOAT64 if is_float64 else _FLOAT32)
    # In float32, a search would tie large integers, and a large index would round to that of another point.
    is_index_rounded = any(isinstance(expression.bindings[number].data, Indices) for number in exact.rounded)
    if needs_float64 := not is_float64 and (is_index_rounded or (is_search and exact.is_large)):
        exact = exact_integers(terms, ranges, _FLOAT64)
    unused = {source.number for source in exact.sources} - {node.data[0] for node in variables(*exact.terms)}
    own = (replace(b, data=NOTHING) if number in unused else b for number, b in enumerate(expression.bindings))
    added = (_digits_binding(expression, source, ranges[source.number]) for source in exact.sources)
    return Rewritten(
        expression._replace(formula=exact.terms[0], bindings=(*own, *added)), exact.terms[1], needs_float64
    )


def numbers_of(expression: Expression, binding: Binding) -> Tensor:
    """The indices that a variable of `row_index` or `column_index` stands for, as a tensor."""
    indices: Any = binding.data
    if indices.selected is not None:
        selected: Tensor = indices.selected.to(expression.device)
        return selected
    return torch.arange(_extent(expression, binding), device=expression.device)


def _extent(expression: Expression, binding: Binding) -> int:
    extent = expression.rows if binding.axes == ROW else expression.columns
    if extent is None and any(map(_may_be_one_point, expression.bindings)):
        return 1
    if extent is None:
        name = "row_index" if binding.axes == ROW else "column_index"
        raise ValueError(f"nothing in this formula tells how far {name}() counts: give it a size")
    return extent


def _may_be_one_point(binding: Binding) -> bool:
    """A single row or column has the shape (..., 1, 1, D), and so is held as a parameter."""
    return binding.axes == PARAMETER and isinstance(binding.data, Tensor) and binding.data.shape[-3:-1] == (1, 1)


def holds_integers(binding: Binding) -> bool:
    data = binding.data
    return not (data.is_floating_point() or data.is_complex()) if isinstance(data, Tensor) else type(data) is Indices


def _range(expression: Expression, binding: Binding, is_search: bool, is_shared: bool) -> Range | None:
    """Bounds on a variable's values, or None for a tensor of floats and for numbers that int64 may not hold."""
    data = binding.data
    if isinstance(data, Indices):
        count = _extent(expression, binding) if data.selected is None else data.selected_from
        return _rounded_out(0, count - 1)
    if isinstance(data, tuple):
        if any(isinstance(n, SymFloat) or (not isinstance(n, SymInt) and not abs(n) < INT64) for n in data):
            return None
        if any(isinstance(n, SymInt) for n in data):
            most: Any = sum(map(abs, data))
            return _rounded_out(-most, most)
        return _rounded_out(math.floor(min(data)), math.ceil(max(data)))._replace(is_whole=not any(n % 1 for n in data))
    if not isinstance(data, Tensor) or not holds_integers(binding):
        return None
    if data.dtype == torch.bool:
        return Range(0, 1)
    limits = torch.iinfo(data.dtype)
    digits = COUNT if data.dtype == torch.uint32 else data.element_size() * 8 // BITS  # `_signed` widens uint32
    whole = _rounded_out(limits.min, limits.max)._replace(digits=digits)
    # The true range is mostly small enough to need no digits. Reading it waits for a GPU, as only a search does anyway.
    may_look = data.is_cpu or (is_search and not data.is_meta and not is_capturing(data.device))
    if digits < 2 or not may_look or not data.numel() or is_shared or is_transformed() or is_traced([data]):
        return whole
    low, high = map(int, _signed(data).aminmax())
    return whole if low < limits.min else _rounded_out(low, high)._replace(digits=whole.digits)


def _rounded_out(low: int, high: int) -> Range:
    """The range widened to powers of two, so that similar data shares one formula.

    A symbolic size is only tested for being small, so that a traced program serves many sizes.
    """

    def above(value: int) -> int:
        if isinstance(value, SymInt):
            return 0 if value <= 0 else _FLOAT32 // 2 if value <= _FLOAT32 // 2 else INT64
        return 1 << (value - 1).bit_length() if value > 0 else 0

    return Range(-above(-low), above(high))


def _signed(data: Tensor) -> Tensor:
    """The data in a signed dtype, since PyTorch has few operations on wide unsigned ones. uint64 keeps its bits."""
    return data.long() if data.dtype == torch.uint32 else data.view(torch.int64) if data.dtype == torch.uint64 else data


def _digits_binding(expression: Expression, source: Source, held: Any) -> Binding:
    """The data of an added variable: the fractions of its source, or its 16-bit digits for the range `held`."""
    binding = expression.bindings[source.number]
    data: Any = binding.data
    if source.is_fraction:
        return replace(binding, data=tuple(n % 1 for n in data))
    size = binding.size * held.digits
    if isinstance(data, tuple):
        wholes: Any = (n if isinstance(n, SymInt) else math.floor(n) for n in data)
        return replace(binding, data=tuple(digit for n in wholes for digit in split(n)), size=size)
    integers = numbers_of(expression, binding) if isinstance(data, Indices) else _signed(data)
    points = len(integers) if isinstance(data, Indices) else binding.points
    if is_transformed():  # in PyTorch 2.11, torch.vmap cannot view a tensor as another dtype
        digits = torch.stack([integers >> BITS * k for k in range(held.digits)], -1).to(torch.int16)
    else:
        digits = integers.unsqueeze(-1).view(torch.int16)
    digits = digits.flatten(-2) if isinstance(data, Tensor) and data.dim() else digits
    return replace(binding, data=digits, size=size, points=points)
