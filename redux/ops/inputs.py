"""What users may wrap in a LazyTensor, or pass for its placeholders."""

from collections.abc import Sequence
from numbers import Complex, Integral, Real
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import SymFloat, SymInt, Tensor

from ..formulas.graph import CATEGORIES, COLUMN, PARAMETER, ROW, constant, variable
from .expression import Binding, Expression, Indices, Placeholder, unite
from .options import as_integer, check_integer

_NO_PAIRS = "Stored values for each pair, as in K * matrix, are not supported"
_MOST_CONSTANT = 16  # larger integers, such as numbers of points, are parameters: a new one compiles nothing


def from_numpy(x: Any) -> Any:
    """An array as a tensor, on the same memory if PyTorch can share it. It converts each item of a tuple or a list."""
    if isinstance(x, tuple | list):
        return type(x)([*map(from_numpy, x)])
    if not isinstance(x, np.ndarray):
        return x
    check_unmasked(x)
    if not x.dtype.isnative or any(stride < 0 or stride % x.itemsize for stride in x.strides):
        x = x.astype(x.dtype.newbyteorder("="), order="C")
    elif not x.flags.writeable:  # such as a memory map. PyTorch has no read-only tensors, and redux only reads
        interface = x.__array_interface__ | {"data": (x.ctypes.data, False)}
        x = np.asarray(SimpleNamespace(__array_interface__=interface, owner=x))
    return torch.from_numpy(x)


def check_unmasked(x: Any) -> None:
    if np.ma.is_masked(x):
        raise ValueError(
            f"this array has {np.ma.count_masked(x):,} masked entries, and a reduction would read what lies beneath "
            "them: use x.filled(value), or pass the mask to `where`"
        )


def from_lists(x: Any) -> Any:
    """As `from_numpy`, but a list is read as one array, not as several arguments."""
    return from_numpy(np.ma.asarray(x) if isinstance(x, list) else x)


def to_numpy(x: Any) -> Any:
    if isinstance(x, tuple | list):
        return getattr(x, "_make", type(x))([*map(to_numpy, x)])  # a named tuple has `_make`
    return x.numpy(force=True) if isinstance(x, Tensor) else x


def holds_complex(x: Any) -> bool:
    if isinstance(x, Tensor):
        return x.is_complex()
    if isinstance(x, list):
        return any(map(holds_complex, x))
    return not isinstance(x, float | int | Real) and isinstance(x, Complex)


def bind(x: Any, axis: int | None = None) -> Expression:
    """Wrap a tensor, a number, a list of numbers or a placeholder. Complex data has its parts interleaved."""
    if axis is not None and as_integer(axis) not in CATEGORIES:
        raise ValueError(f"axis must be 0 (indexed by i), 1 (indexed by j) or 2 (a parameter), not {axis!r}")
    axis = None if axis is None else as_integer(axis)
    if isinstance(x, Tensor):
        return _bind_tensor(x, axis)
    if isinstance(x, tuple):
        return _bind_placeholder(x, axis)
    if isinstance(x, Integral) and abs(int(x)) <= _MOST_CONSTANT:
        return Expression(constant(int(x)))
    numbers = x if isinstance(x, list) else [x]
    if not numbers or not all(isinstance(number, float | SymInt | SymFloat | Complex) for number in numbers):
        advice = ": for arrays, use redux.numpy" if isinstance(x, np.ndarray) else ""
        raise TypeError(
            f"a LazyTensor holds a tensor, a number or a list of numbers, not this {type(x).__name__}{advice}"
        )
    if axis not in (None, 2):
        raise ValueError(f"numbers and lists are parameters, so axis must be None or 2, not {axis}")
    if holds_complex(x):
        numbers = [part for number in numbers for part in (number.real, number.imag)]
    values: Any = tuple(n if isinstance(n, SymInt | SymFloat) else _python_number(n) for n in numbers)
    return _leaf(Binding(values, len(numbers)))


def _python_number(number: Any) -> float:
    """The number as a Python float or int. An integer stays one, so that arithmetic with integer data is exact."""
    return float(number) if isinstance(number, float) or not isinstance(number, Integral) else int(number)


def bind_flattened(x: Tensor) -> Expression:
    """A parameter with all the entries of a tensor, by rows. Flattening it now could copy it, and miss later edits."""
    return _of_tensor(x, PARAMETER, (), 1, is_flattened=True)


def as_argument(binding: Binding) -> Any:
    """A variable's data as it was given, or flattened if it came from `bind_flattened`."""
    data = binding.data
    is_shared = binding.axes == PARAMETER and not binding.batch
    return data.flatten() if is_shared and isinstance(data, Tensor) and data.shape[:-1].numel() > 1 else data


def bind_indices(axes: int, size: int | None) -> Expression:
    """The expression of `row_index` or `column_index`."""
    if size is not None and not isinstance(size, SymInt):
        size = check_integer("the size of an index", size)
    return _leaf(Binding(Indices(), 1, axes), size)


def _leaf(binding: Binding, points: int | None = None, device: torch.device | None = None) -> Expression:
    """The expression that is this one variable."""
    axes = binding.axes
    rows = points if axes == ROW else None
    columns = points if axes == COLUMN else None
    return Expression(variable(0, binding.size, axes), (binding,), binding.batch, rows, columns, device)


def _bind_placeholder(x: tuple[Any, ...], axis: int | None) -> Expression:
    position, size, category = map(as_integer, x) if len(x) == 3 else (None, None, None)
    if position is None or position < 0 or size is None or size < 1 or category not in CATEGORIES:
        raise ValueError(f"a placeholder is (position from 0, size from 1, category 0, 1 or 2), not {x!r}")
    if axis not in (None, category):
        raise ValueError(f"the placeholder {x} has the category {category}, so axis cannot be {axis}")
    return _leaf(Binding(Placeholder(position), size, CATEGORIES[category]))


def _bind_tensor(x: Tensor, axis: int | None) -> Expression:
    shape = tuple(x.shape)
    if len(shape) >= 3:
        rows, columns = shape[-3:-1]
        if axis is not None and (axis, rows, columns) != (2, 1, 1):
            raise ValueError(
                f"axis (and Vi, Vj) are for 2-D tensors, not for the shape {shape}: for batches (B, n, D), write "
                "LazyTensor(x[:, :, None]) for i and LazyTensor(y[:, None]) for j"
            )
        if rows != 1 and columns != 1:
            raise ValueError(
                f"the shape {shape} varies with both i and j: expected (..., M, 1, D) or (..., 1, N, D). {_NO_PAIRS}"
            )
        axes = ROW if rows != 1 else COLUMN if columns != 1 else PARAMETER
        points = rows * columns
    elif len(shape) == 2:
        if axis not in (0, 1):
            raise ValueError(
                f"a tensor of shape {shape} could be indexed by i or by j: use Vi(x) or Vj(x), axis=0 or axis=1, "
                f"or x[:, None] or x[None]. {_NO_PAIRS}"
            )
        axes = CATEGORIES[axis]
        points = shape[0]
    else:
        if axis not in (None, 2):
            raise ValueError(f"a tensor of shape {shape} is a parameter: to index it by i or j, pass x.reshape(-1, 1)")
        axes, points = PARAMETER, 1
    return _of_tensor(x, axes, shape[:-3], points)


def _of_tensor(x: Tensor, axes: int, batch: tuple[int, ...], points: int, is_flattened: bool = False) -> Expression:
    shape = x.shape
    size = int(shape[-1] if shape and not is_flattened else x.numel())  # a traced program is specialised on it
    if x.layout != torch.strided:
        raise TypeError(f"a LazyTensor holds dense data, not a tensor of layout {x.layout}")
    if size == 0:
        raise ValueError(f"a tensor of shape {tuple(shape)} has no features: its last axis is empty")
    device = x.device if shape or not x.is_cpu else None  # as in PyTorch, a scalar on the host goes with any device
    return _leaf(Binding(x, 2 * size if x.is_complex() else size, axes, batch, points), points, device)


def fill(expression: Expression, arguments: Sequence[Any]) -> Expression:
    """The expression with argument k in the place of placeholder k.

    An argument is (*batch, points, size) for i or j, and (*batch, size) for a parameter.
    """
    waiting = [(binding, binding.data) for binding in expression.bindings if isinstance(binding.data, Placeholder)]
    expected = max((placeholder.position + 1 for _, placeholder in waiting), default=0)
    if len(arguments) != expected:
        raise ValueError(f"this formula takes {expected} arguments, and was given {len(arguments)}")
    rank = len(expression.batch)
    for binding, placeholder in waiting:
        x = arguments[placeholder.position]
        if not isinstance(x, Tensor):
            raise TypeError(f"{_named(placeholder)} must be a tensor, not this {type(x).__name__}")
        rank = rank if binding.axes == PARAMETER else max(rank, x.dim() - 2)
    leaves = {b: _argument(arguments[placeholder.position], b, placeholder, rank) for b, placeholder in waiting}
    bindings = tuple(leaves[b].bindings[0] if b in leaves else b for b in expression.bindings)
    return unite(expression._replace(bindings=bindings), *leaves.values())[0]


def as_arguments(expression: Expression) -> tuple[Expression, list[Tensor]]:
    """The expression with a new placeholder for each tensor, and those tensors in the shapes that `fill` takes."""
    first = max((b.data.position + 1 for b in expression.bindings if isinstance(b.data, Placeholder)), default=0)
    bindings = list(expression.bindings)
    tensors: list[Tensor] = []
    for number, binding in enumerate(expression.bindings):
        if isinstance(data := as_argument(binding), Tensor):
            bindings[number] = Binding(Placeholder(first + len(tensors)), binding.size, binding.axes)
            points = () if binding.axes == PARAMETER else (binding.points,)
            tensors.append(data.reshape((*binding.batch, *points, *data.shape[-1:])))
    counted = {b.axes for b in bindings if isinstance(b.data, Placeholder)}
    rows = None if ROW in counted else expression.rows
    columns = None if COLUMN in counted else expression.columns
    batch = (1,) * len(expression.batch)
    return expression._replace(bindings=tuple(bindings), batch=batch, rows=rows, columns=columns, device=None), tensors


def _argument(x: Tensor, binding: Binding, placeholder: Placeholder, rank: int) -> Expression:
    """Binds an argument, and checks it against its placeholder.

    A parameter may have no more than the `rank` batch axes of the other variables, but for leading ones of size 1.
    """
    shape = tuple(x.shape)
    is_parameter = binding.axes == PARAMETER
    batch, points = (shape[:-1], 1) if is_parameter else (shape[:-2], shape[-2] if len(shape) > 1 else 0)
    extra = max(len(batch) - rank, 0)
    width = (shape[-1] if shape else 1) * (2 if x.is_complex() else 1)
    if width != binding.size or set(batch[:extra]) - {1} or (len(shape) < 2 and not is_parameter):
        layout = f"{'*batch, ' if rank else ''}{'' if is_parameter else 'points, '}{binding.size}"
        raise ValueError(f"{_named(placeholder)} is declared with the shape ({layout}), and was given {shape}")
    return _of_tensor(x, binding.axes, batch[extra:], points)


def _named(placeholder: Placeholder) -> str:
    return f"argument {placeholder.position}" + (f" ({placeholder.name})" if placeholder.name else "")
