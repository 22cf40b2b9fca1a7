"""The data behind a formula: how shapes combine, and the tensors that the engines get."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .formulas.graph import COLUMN, PARAMETER, ROW, Node, substitute, variable
from .formulas.integers import FLOAT32_FEATURES
from .formulas.variables import renumber, transpose
from .ranges import Ranges, common
from .runtime.driver import is_capturing
from .runtime.problem import Problem

_BYTES = (torch.uint8, torch.int8)
_FLOAT32_INTEGERS = 2**24
_TRANSPOSED = {PARAMETER: PARAMETER, ROW: COLUMN, COLUMN: ROW}


@dataclass(frozen=True)
class Placeholder:
    position: int  # among the arguments of a deferred call
    name: str = ""


@dataclass(frozen=True, eq=False)
class Indices:
    """The numbers of the rows or of the columns."""

    selected: Tensor | None = None  # or else all of them
    selected_from: int = 0


@dataclass(eq=False, slots=True)
class Binding:
    """One variable's data, held by reference and read when a reduction runs."""

    data: Tensor | tuple[float, ...] | Placeholder | Indices
    size: int
    axes: int = PARAMETER
    batch: tuple[int, ...] = ()
    points: int = 1


NOTHING = (0.0,)  # the data of a variable that the formula does not read


class Bound(NamedTuple):
    """A formula whose variable k is `bindings[k]`. It stands for an array (*batch, rows, columns, formula.size)."""

    formula: Node
    bindings: tuple[Binding, ...] = ()
    batch: tuple[int, ...] = ()
    rows: int | None = None
    columns: int | None = None
    device: torch.device | None = None
    ranges: Ranges | None = None
    backend: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        rows, columns = self.rows, self.columns
        return *self.batch, 1 if rows is None else rows, 1 if columns is None else columns, self.formula.size

    @property
    def dtype(self) -> torch.dtype | None:
        """As PyTorch promotes: a tensor with no axes counts only if no other holds floats. It is never complex."""
        tensors = [b.data for b in self.bindings if isinstance(b.data, Tensor)]
        if len({tensor.dtype for tensor in tensors}) == 1 and tensors[0].is_floating_point():
            return tensors[0].dtype
        floats = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
        dtypes = {tensor.dtype for tensor in floats if tensor.dim()} or {tensor.dtype for tensor in floats}
        if dtypes:
            return reduce(torch.promote_types, dtypes).to_real()
        return torch.get_default_dtype() if tensors else None

    @property
    def ranked_dtype(self) -> torch.dtype | None:
        """The same, but float64 for integer data whose 8-bit distances float32 could not hold."""
        tensors = [b.data for b in self.bindings if isinstance(b.data, Tensor)]
        is_wide = any(t.dtype in _BYTES and t.dim() and t.shape[-1] > FLOAT32_FEATURES for t in tensors)
        return torch.float64 if is_wide and not any(t.is_floating_point() for t in tensors) else self.dtype

    @property
    def is_deferred(self) -> bool:
        """Whether a reduction must wait for arguments: to fill its placeholders, or because it has no data at all."""
        kinds = {type(binding.data) for binding in self.bindings}
        return Placeholder in kinds or kinds <= {tuple}

    def transposed(self) -> Bound:
        """A variable that changes its index is a new variable: `K + K.T` holds both."""
        formula, bindings, batch, rows, columns, device, ranges, backend = self
        bindings = tuple(Binding(b.data, b.size, _TRANSPOSED[b.axes], b.batch, b.points) for b in bindings)
        return Bound(transpose(formula), bindings, batch, columns, rows, device, ranges and ranges.swapped(), backend)

    def with_one_copy(self, leaf: Node) -> Bound:
        """Every variable that wraps the same data, or the same placeholder, becomes this one."""
        if leaf.op != "variable":
            raise ValueError("a derivative or an unknown needs a variable, not a formula or a constant")
        own = self.bindings[leaf.data[0]]
        copies = [n for n, other in enumerate(self.bindings) if _is_copy(own, other)]
        (formula,) = substitute([self.formula], {variable(n, own.size, own.axes): leaf for n in copies})
        return self._replace(formula=formula)

    def without(self, leaf: Node) -> Bound:
        """The variable and its copies need no data any more."""
        own = self.bindings[leaf.data[0]]
        return self._replace(bindings=tuple(replace(b, data=NOTHING) if _is_copy(own, b) else b for b in self.bindings))

    def ranked_problem(self, kept: int, keeps_dtypes: bool = False) -> Problem:
        dtypes = [b.data.dtype if isinstance(b.data, Tensor) else None for b in self.bindings]
        has_bytes = any(dtype in (*_BYTES, torch.bool) for dtype in dtypes)
        types = tuple(str(dtype).removeprefix("torch.") for dtype in dtypes) if has_bytes else ()
        return self.problem(self.ranked_dtype, keeps_dtypes)._replace(kept=kept, types=types)

    def problem(self, given: torch.dtype | None = None, keeps_dtypes: bool = False) -> Problem:
        """The data in the engines' form, by differentiable steps.

        Half types are computed in float32, and a formula whose indices float32 could not hold in float64.
        With `keeps_dtypes`, rows and columns are not converted: a route does that, a chunk at a time.
        """
        given = given or self.dtype or torch.get_default_dtype()
        *_, rows, columns, _ = self.shape
        for binding in self.bindings:
            if (
                type(binding.data) is Indices
                and max(binding.data.selected_from, self._extent(binding)) > _FLOAT32_INTEGERS
            ):
                given = torch.float64
        dtype = torch.float64 if given == torch.float64 else torch.float32
        tensors = [self._tensor(binding, dtype, keeps_dtypes) for binding in self.bindings or (Binding(NOTHING, 1),)]
        pattern = self.ranges.sides if self.ranges else None
        problem = Problem(tensors, math.prod(self.batch), rows, columns, is_half=given != dtype, pattern=pattern)
        return problem._replace(computed=dtype) if keeps_dtypes else problem

    def _extent(self, binding: Binding) -> int:
        extent = self.rows if binding.axes == ROW else self.columns
        if extent is None:
            name = "row_index" if binding.axes == ROW else "column_index"
            raise ValueError(f"nothing in this formula tells how far {name}() counts: give it a size")
        return extent

    def _tensor(self, binding: Binding, dtype: torch.dtype, keeps_dtype: bool) -> Tensor:
        data: Any = binding.data
        if type(data) is tuple:
            return _numbers(data, dtype, self.device)
        if type(data) is Indices:
            numbers = (
                torch.arange(self._extent(binding), device=self.device) if data.selected is None else data.selected
            )
            return numbers.to(self.device, dtype).view(1, -1, 1)
        shape = binding.points, binding.size
        if keeps_dtype and binding.axes != PARAMETER:
            dtype = data.dtype.to_real()
        if data.dtype != dtype or data.device != self.device:
            data = _moved(data, dtype, self.device)
        tensor: Tensor = data
        if math.prod(binding.batch) == 1:
            return tensor.reshape(1, *shape)
        return tensor.reshape(*binding.batch, *shape).expand(*self.batch, *shape).reshape(math.prod(self.batch), *shape)


def _is_copy(a: Binding, b: Binding) -> bool:
    if isinstance(a.data, Placeholder) and isinstance(b.data, Placeholder):
        return (a.data.position, a.size, a.axes) == (b.data.position, b.size, b.axes)
    return a.data is b.data and a.axes == b.axes


def _numbers(values: tuple[float, ...], dtype: torch.dtype, device: torch.device | None) -> Tensor:
    """By fills where that is cheap or needed: a copy from the host stalls the stream, and no CUDA graph captures it."""
    if len(values) == 1 and type(values[0]) is float:
        return torch.full((1, 1, 1), _in_range(values[0], dtype), dtype=dtype, device=device)
    if len(values) == 1:  # a traced program's symbol
        return torch.ones((1, 1, 1), dtype=dtype, device=device) * values[0]
    if {*map(type, values)} != {float} or (device and is_capturing(device)):
        return torch.cat([_numbers((value,), dtype, device) for value in values], -1)
    return torch.tensor([[values]], dtype=dtype, device=device)


def _moved(data: Tensor, dtype: torch.dtype, device: torch.device | None) -> Tensor:
    """Likewise, a scalar on the host travels as a kernel's argument."""
    if data.is_complex():
        return torch.view_as_real(data.resolve_conj()).to(device, dtype)
    if not data.dim() and data.is_cpu and data.device != device:
        return torch.ones(1, dtype=dtype, device=device) * data
    return data.to(device, dtype)


def _in_range(value: float, dtype: torch.dtype) -> float:
    return math.copysign(math.inf, value) if abs(value) > torch.finfo(dtype).max else value


def unite(*operands: Bound) -> tuple[Bound, list[Node]]:
    """The operands' joint data and extent, and their formulas over it. The largest keeps its variables' numbers."""
    joint = operands[0]
    for operand in operands:
        joint = operand if len(operand.bindings) > len(joint.bindings) else joint
    own, bindings, batch, rows, columns, device, ranges, backend = joint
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
        if operand.ranges is not ranges:
            ranges = common(ranges, operand.ranges)
        if backend and operand.backend and backend != operand.backend:
            raise ValueError(f"cannot combine LazyTensors with the backends {backend!r} and {operand.backend!r}")
        backend = backend or operand.backend
        formulas.append(formula)
    return Bound(own, bindings, batch, rows, columns, device, ranges, backend), formulas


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
