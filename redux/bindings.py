"""The data behind a formula: what users may wrap, how shapes combine, and the tensors that the engines get."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .formulas.graph import COLUMN, PARAMETER, ROW, Node, constant, variable
from .formulas.integers import FLOAT32_FEATURES
from .formulas.variables import renumber, transpose
from .runtime.problem import Problem

_AXES = {0: ROW, 1: COLUMN, 2: PARAMETER}
_BYTES = (torch.uint8, torch.int8)


@dataclass(eq=False, slots=True)
class Binding:
    """One variable's data, held by reference and read when a reduction runs."""

    data: Tensor | tuple[float, ...]
    batch: tuple[int, ...] = ()
    points: int = 1


class Bound(NamedTuple):
    """A formula whose variable k is `bindings[k]`. It stands for an array (*batch, rows, columns, formula.size)."""

    formula: Node
    bindings: tuple[Binding, ...] = ()
    batch: tuple[int, ...] = ()
    rows: int | None = None
    columns: int | None = None
    device: torch.device | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        formula, _, batch, rows, columns, _ = self
        return *batch, 1 if rows is None else rows, 1 if columns is None else columns, formula.size

    @property
    def dtype(self) -> torch.dtype | None:
        """As PyTorch promotes: a tensor with no axes counts only if no other holds floats."""
        tensors = [b.data for b in self.bindings if isinstance(b.data, Tensor)]
        if len({tensor.dtype for tensor in tensors}) == 1 and tensors[0].is_floating_point():
            return tensors[0].dtype
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        dtypes = {tensor.dtype for tensor in floats if tensor.dim()} or {tensor.dtype for tensor in floats}
        if dtypes:
            return reduce(torch.promote_types, dtypes)
        return torch.get_default_dtype() if tensors else None

    def transposed(self) -> Bound:
        """A variable that changes its index is a new variable: `K + K.T` holds both."""
        bindings = tuple(Binding(b.data, b.batch, b.points) for b in self.bindings)
        return Bound(transpose(self.formula), bindings, self.batch, self.columns, self.rows, self.device)

    @property
    def ranked_dtype(self) -> torch.dtype | None:
        """The same, but float64 for integer data whose 8-bit distances float32 could not hold."""
        tensors = [b.data for b in self.bindings if isinstance(b.data, Tensor)]
        is_wide = any(t.dtype in _BYTES and t.dim() and t.shape[-1] > FLOAT32_FEATURES for t in tensors)
        return torch.float64 if is_wide and not any(t.is_floating_point() for t in tensors) else self.dtype

    def ranked_problem(self, kept: int) -> Problem:
        dtypes = [b.data.dtype if isinstance(b.data, Tensor) else None for b in self.bindings]
        has_bytes = any(dtype in (*_BYTES, torch.bool) for dtype in dtypes)
        types = tuple(str(dtype).removeprefix("torch.") for dtype in dtypes) if has_bytes else ()
        return self.problem(self.ranked_dtype)._replace(kept=kept, types=types)

    def problem(self, given: torch.dtype | None = None) -> Problem:
        """The data in the engines' form, by differentiable steps. Half types are computed in float32."""
        given = given or self.dtype or torch.get_default_dtype()
        dtype = torch.float64 if given == torch.float64 else torch.float32
        tensors = [self._tensor(binding, dtype) for binding in self.bindings or (Binding((0.0,)),)]
        *_, rows, columns, _ = self.shape
        return Problem(tensors, math.prod(self.batch), rows, columns, is_half=given != dtype)

    def _tensor(self, binding: Binding, dtype: torch.dtype) -> Tensor:
        data = binding.data
        if not isinstance(data, Tensor):
            if len(data) == 1:  # a fill, where a copy from the host would stall the stream
                return torch.full((1, 1, 1), _in_range(data[0], dtype), dtype=dtype, device=self.device)
            return torch.tensor([[data]], dtype=dtype, device=self.device)
        shape = binding.points, data.shape[-1] if data.dim() else 1
        if data.dtype != dtype or data.device != self.device:
            data = data.to(self.device, dtype)
        if math.prod(binding.batch) == 1:
            return data.reshape(1, *shape)
        return data.reshape(*binding.batch, *shape).expand(*self.batch, *shape).reshape(math.prod(self.batch), *shape)


def _in_range(value: float, dtype: torch.dtype) -> float:
    return math.copysign(math.inf, value) if abs(value) > torch.finfo(dtype).max else value


def bind(x: Any, axis: int | None = None) -> Bound:
    """Wrap a tensor, a number or a list of numbers."""
    if axis is not None and axis not in _AXES:
        raise ValueError(f"axis must be 0 (indexed by i), 1 (indexed by j) or 2 (a parameter), not {axis!r}")
    if isinstance(x, Tensor):
        return _bind_tensor(x, axis)
    if isinstance(x, Integral):
        return Bound(constant(int(x)))
    numbers = x if isinstance(x, list) else [x]
    if not numbers or not all(isinstance(number, Real) for number in numbers):
        raise TypeError(
            f"a LazyTensor holds a torch.Tensor, a real number or a list of real numbers, not this {type(x).__name__}"
        )
    if axis not in (None, 2):
        raise ValueError(f"numbers and lists are parameters, so axis must be None or 2, not {axis}")
    return Bound(variable(0, len(numbers), PARAMETER), (Binding(tuple(map(float, numbers))),))


def _bind_tensor(x: Tensor, axis: int | None) -> Bound:
    shape = tuple(x.shape)
    if x.is_complex() or x.layout != torch.strided:
        raise TypeError(f"a LazyTensor holds dense real data, not a tensor of dtype {x.dtype} and layout {x.layout}")
    if shape[-1:] == (0,):
        raise ValueError(f"a tensor of shape {shape} has no features: its last axis is empty")
    if len(shape) >= 3:
        rows, columns = shape[-3:-1]
        if axis is not None:
            raise ValueError(f"the shape {shape} already tells i from j: axis (and Vi, Vj) are for 2-D tensors")
        if rows != 1 and columns != 1:
            raise ValueError(f"the shape {shape} varies with both i and j: expected (..., M, 1, D) or (..., 1, N, D)")
        axes, points = ROW if rows != 1 else COLUMN if columns != 1 else PARAMETER, rows * columns
    elif len(shape) == 2:
        if axis not in (0, 1):
            raise ValueError(
                f"a tensor of shape {shape} could be indexed by i or by j: use Vi(x) or Vj(x), axis=0 or axis=1, "
                "or x[:, None] or x[None]"
            )
        axes, points = _AXES[axis], shape[0]
    else:
        if axis not in (None, 2):
            raise ValueError(f"a tensor of shape {shape} is a parameter: to index it by i or j, pass x[:, None]")
        axes, points = PARAMETER, 1
    batch = shape[:-3]
    return Bound(
        variable(0, shape[-1] if shape else 1, axes),
        (Binding(x, batch, points),),
        batch,
        points if axes == ROW else None,
        points if axes == COLUMN else None,
        x.device if shape or not x.is_cpu else None,  # as in PyTorch, a scalar on the host goes with any device
    )


def unite(*operands: Bound) -> tuple[Bound, list[Node]]:
    """The operands' joint data and extent, and their formulas over it. The largest keeps its variables' numbers."""
    joint = operands[0]
    for operand in operands:
        joint = operand if len(operand.bindings) > len(joint.bindings) else joint
    own, bindings, batch, rows, columns, device = joint
    formulas = []
    for operand in operands:
        formula = operand.formula
        if operand is not joint and operand.bindings:
            bindings += tuple([binding for binding in operand.bindings if binding not in bindings])
            formula = renumber(formula, tuple(map(bindings.index, operand.bindings)))
            batch = _broadcast(batch, operand.batch, operands)
            rows = _same(rows, operand.rows, "rows (index i)", operands)
            columns = _same(columns, operand.columns, "columns (index j)", operands)
            if device and operand.device and device != operand.device:
                raise ValueError(f"cannot combine data on {device} with data on {operand.device}: move one of them")
            device = device or operand.device
        formulas.append(formula)
    return Bound(own, bindings, batch, rows, columns, device), formulas


def _same(a: int | None, b: int | None, what: str, operands: tuple[Bound, ...]) -> int | None:
    if a is not None and b is not None and a != b:
        raise _mismatch(operands, f"they have {a} and {b} {what}")
    return b if a is None else a


def _broadcast(a: tuple[int, ...], b: tuple[int, ...], operands: tuple[Bound, ...]) -> tuple[int, ...]:
    if a == b or not b:
        return a
    try:
        return tuple(torch.broadcast_shapes(a, b))
    except RuntimeError:
        raise _mismatch(operands, f"their batch axes {a} and {b} do not broadcast") from None


def _mismatch(operands: tuple[Bound, ...], reason: str) -> ValueError:
    shapes = " and ".join(str(operand.shape) for operand in operands)
    return ValueError(f"cannot combine LazyTensors of shapes {shapes}: {reason}")
