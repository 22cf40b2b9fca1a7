"""Sums and means over several axes at once, which count as on an array of the formula's `shape`."""

from collections.abc import Sequence
from typing import Any, Literal

import torch

from ..ops.options import as_integer
from .signatures import Axes
from .steps import Recordable


def several(axis: Axes, dim: Axes) -> Sequence[int] | None:
    """The axes of a method's call, if they were given as a tuple or a list."""
    given = axis if dim is None else dim
    if not isinstance(given, (tuple, list)):
        return None
    if axis is not None and axis != given:
        raise ValueError(f"axis and dim are one argument, and were given as {axis} and {dim}")
    return given


def over_axes(formula: Any, name: Literal["sum", "mean"], dim: Axes, keepdim: bool = False, **options: Any) -> Any:
    """The sum or the mean of a real or complex formula. Over the features alone it is a formula, which keeps that axis.

    The formula folds its features, one reduction takes j or else i, and PyTorch takes the other axes from its result.
    """
    shape, i = formula.shape, formula.nbatchdims
    axes = _distinct_axes(name, shape, i, dim)
    reals = formula._reals if formula.is_complex else formula
    dtype = options.pop("dtype") if isinstance(options.get("dtype"), torch.dtype) else None
    if dtype is not None:
        if not (dtype.is_complex if formula.is_complex else dtype.is_floating_point) or axes == [i + 2]:
            raise ValueError(
                f"this {name} takes no dtype={dtype}: a reduction over i or j gives floats, or complex numbers for a "
                "complex formula, and a formula has the dtype of its data"
            )
        formula = _promoted(formula, "float64" if dtype in (torch.float64, torch.complex128) else "float32")
    if axes == [i + 2]:
        return getattr(formula, name)(-1, **options)
    first = i + 1 if i + 1 in axes else i
    if any(axis not in (first, i + 2) for axis in axes):
        _check_options_of_two_stages(name, reals, first, options)
        if reals.dtype in ("float16", "bfloat16"):  # the first stage's sums may overflow, or cancel in the second
            half = getattr(torch, reals.dtype)
            formula, dtype = _promoted(formula, "float32"), dtype or (None if formula.is_complex else half)
    terms = getattr(formula, name)(-1) if i + 2 in axes else formula
    partial = getattr(terms, name)(first, **options)
    if isinstance(partial, Recordable):
        raise TypeError(
            f"this {name} cannot be deferred, and takes a formula with all its data: defer K.{name}({first}), and "
            "reduce what its call returns"
        )
    partial = reals._imported(partial).unsqueeze(first)
    partial = partial if partial.dim() > i + 2 else partial[..., None]  # an `out` may lack the axis of one feature
    partial = partial if len(shape) > i + 2 else partial[..., 0]
    result = getattr(partial, name)(axes, keepdim=keepdim)
    return reals._exported(result if dtype is None else result.to(dtype))


def _promoted(formula: Any, dtype: str) -> Any:
    return formula._of(formula._reals._promoted(dtype)) if formula.is_complex else formula._promoted(dtype)


def _distinct_axes(name: str, shape: tuple[int, ...], i: int, dim: Axes) -> list[int]:
    """The axes, ascending and counted from 0. `i` is that of the rows."""
    given = range(len(shape)) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    numbers = [axis if type(axis) is int else as_integer(axis) for axis in given]
    axes = sorted({axis % len(shape) for axis in numbers if axis is not None and -len(shape) <= axis < len(shape)})
    if len(axes) != len(given) or not any(axis >= i for axis in axes):
        raise ValueError(f"a {name} of shape {shape} takes distinct axes, with one from {i} on among them, not {dim}")
    if axes[0] < i and i not in axes and i + 1 not in axes:
        raise ValueError(f"a {name} of shape {shape} over a batch axis must take axis {i} (i) or {i + 1} (j) too")
    return axes


def _check_options_of_two_stages(name: str, reals: Any, first: int, options: dict[str, Any]) -> None:
    """Refuses what would make the second stage wrong."""
    if options.get("out") is not None:
        raise ValueError(f"a {name} over several axes takes no out: copy its result")
    if options.get("group") is not None:
        raise ValueError(
            f"a {name} over several axes takes no group, since each rank holds only its own part of the result: take "
            f"K.{name}({first}, group=group), and join the parts with torch.distributed.all_reduce"
        )
    if name == "mean" and (any(options.get(key) is not None for key in ("ranges", "labels")) or reals._has_ranges()):
        raise ValueError(
            "a mean over several axes takes all the pairs, and no ranges or labels: divide the sum by the number of "
            "pairs that they keep"
        )
