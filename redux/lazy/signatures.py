"""Types for the methods whose result depends on their arguments. Each set of overloads is written once, here.

The decorators return the method itself, and only tell a type checker which overloads it has.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, Unpack, cast, overload

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..ops.options import Keywords, NanKeywords
from .symbolic import Symbolic

# What reductions give: a Tensor, or an ndarray in `redux.numpy`. A TypeVar has a default only from Python 3.13.
if TYPE_CHECKING:
    import typing_extensions

    Array = typing_extensions.TypeVar("Array", default=Tensor)
else:
    Array = TypeVar("Array")

Axis = int | None  # of a reduction
Axes = Axis | Sequence[int]  # of a sum or a mean
FeatureAxis = Literal[-1] | None
PointAxis = Literal[0, 1] | None
_TwoAxes = tuple[int, int] | None
Operand = (
    Symbolic | Tensor | NDArray[Any] | float | np.integer[Any] | np.floating[Any] | list[Any] | tuple[int, int, int]
)

Formula = TypeVar("Formula", covariant=True)
Result = TypeVar("Result", covariant=True)


class _Arithmetic(Protocol[Formula]):
    @overload
    def __call__(self, other: Operand) -> Formula: ...
    @overload
    def __call__(self, other: complex) -> Any: ...


class _ArithmeticMethod(Protocol):
    def __get__(self, instance: Formula, owner: Any) -> _Arithmetic[Formula]: ...  # type: ignore[misc]


def arithmetic(method: Callable[..., Any]) -> _ArithmeticMethod:
    """With a real operand the result is a formula of the same class, and with a complex number it is not."""
    return cast(_ArithmeticMethod, method)


class _OverAnyAxis(Protocol[Formula, Result]):
    @overload
    def __call__(self, axis: FeatureAxis = None, dim: FeatureAxis = None, *, keepdim: bool = True) -> Formula: ...
    @overload
    def __call__(self, axis: PointAxis = None, dim: PointAxis = None, **options: Unpack[NanKeywords]) -> Result: ...
    @overload
    def __call__(self, axis: Axis = None, dim: Axis = None, **options: Unpack[NanKeywords]) -> Any: ...


class _Reducible(Protocol[Formula, Result]):
    def t(self) -> Formula: ...
    def to_dense(self) -> Result: ...


class _OverAnyAxisMethod(Protocol):
    def __get__(self, instance: _Reducible[Formula, Result], owner: Any) -> _OverAnyAxis[Formula, Result]: ...


def over_any_axis(method: Callable[..., Any]) -> _OverAnyAxisMethod:
    """Axis -1 gives a formula, and axes 0 and 1 an array. What any other gives depends on the number of batch axes."""
    return cast(_OverAnyAxisMethod, method)


class _OverSeveralAxes(Protocol[Formula, Result]):
    @overload
    def __call__(self, axis: FeatureAxis = None, dim: FeatureAxis = None, *, keepdim: bool = True) -> Formula: ...
    @overload
    def __call__(self, axis: PointAxis = None, dim: PointAxis = None, **options: Unpack[Keywords]) -> Result: ...
    @overload
    def __call__(self, axis: Axis = None, dim: Axis = None, **options: Unpack[Keywords]) -> Any: ...
    @overload
    def __call__(
        self, axis: _TwoAxes = None, dim: _TwoAxes = None, *, keepdim: bool = False, **options: Unpack[Keywords]
    ) -> Result: ...
    @overload
    def __call__(
        self, axis: Axes = None, dim: Axes = None, *, keepdim: bool = False, **options: Unpack[Keywords]
    ) -> Any: ...


class _OverSeveralAxesMethod(Protocol):
    def __get__(self, instance: _Reducible[Formula, Result], owner: Any) -> _OverSeveralAxes[Formula, Result]: ...


def over_several_axes(method: Callable[..., Any]) -> _OverSeveralAxesMethod:
    """As `over_any_axis`, and it takes a sequence of axes too. Two always give an array."""
    return cast(_OverSeveralAxesMethod, method)
