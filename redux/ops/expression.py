"""`Expression`: a formula with the data of its variables, and how the shapes of several combine."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ..formulas.analysis.integers import FLOAT32_FEATURES
from ..formulas.graph import COLUMN, PARAMETER, ROW, Node, substitute, variable
from ..formulas.variables import renumber, transpose
from ..runtime.ranges import Ranges, common

BYTES = (torch.uint8, torch.int8)
_TRANSPOSED = {PARAMETER: PARAMETER, ROW: COLUMN, COLUMN: ROW}


@dataclass(frozen=True)
class Placeholder:
    """Stands for data that a later call passes as an argument, as in `Genred`."""

    position: int  # among the arguments of a deferred call
    name: str = ""


@dataclass(frozen=True, eq=False)
class Indices:
    """The data of `row_index` or `column_index`: the numbers of the rows or of the columns."""

    selected: Tensor | None = None  # the numbers that indexing has left; None for all of them
    selected_from: int = 0  # the length of the axis before that indexing


@dataclass(eq=False, slots=True)
class Binding:
    """One variable's data, held by reference and read when a reduction runs."""

    data: Tensor | tuple[float, ...] | Placeholder | Indices
    size: int  # the number of features
    axes: int = PARAMETER  # ROW, COLUMN or PARAMETER
    batch: tuple[int, ...] = ()
    points: int = 1


NOTHING = (0.0,)  # the data of a variable that the formula does not read


class Expression(NamedTuple):
    """A formula whose variable k is `bindings[k]`. It stands for an array (*batch, rows, columns, formula.size)."""

    formula: Node
    bindings: tuple[Binding, ...] = ()
    batch: tuple[int, ...] = ()
    rows: int | None = None  # None if no variable depends on i
    columns: int | None = None
    device: torch.device | None = None
    ranges: Ranges | None = None
    backend: str | None = None  # the default of the option `backend`, as in PyKeOps

    @property
    def shape(self) -> tuple[int, ...]:
        rows, columns = self.rows, self.columns
        return *self.batch, 1 if rows is None else rows, 1 if columns is None else columns, self.formula.size

    @property
    def dtype(self) -> torch.dtype | None:
        """The real dtype of the result, or None if there are no tensors.

        It follows PyTorch's promotion: a tensor with no axes counts only if no other holds floats.
        """
        tensors = [b.data for b in self.bindings if isinstance(b.data, Tensor)]
        found = {tensor.dtype for tensor in tensors}
        if len(found) == 1 and (only := found.pop()).is_floating_point:
            return only
        floats = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
        dtypes = {tensor.dtype for tensor in floats if tensor.dim()} or {tensor.dtype for tensor in floats}
        if dtypes:
            return reduce(torch.promote_types, dtypes).to_real()
        return torch.get_default_dtype() if tensors else None

    @property
    def ranked_dtype(self) -> torch.dtype | None:
        """The dtype of a search: `dtype`, or float64 for 8-bit data too wide for exact distances in float32."""
        tensors = [b.data for b in self.bindings if isinstance(b.data, Tensor)]
        is_wide = any(t.dtype in BYTES and t.dim() and t.shape[-1] > FLOAT32_FEATURES for t in tensors)
        return torch.float64 if is_wide and not any(t.is_floating_point() for t in tensors) else self.dtype

    @property
    def bools(self) -> set[int]:
        """The numbers of the variables that hold bool data."""
        return {n for n, b in enumerate(self.bindings) if isinstance(b.data, Tensor) and b.data.dtype == torch.bool}

    @property
    def is_deferred(self) -> bool:
        """Whether a reduction must wait for arguments: to fill its placeholders, or because it has no data at all."""
        kinds = {type(binding.data) for binding in self.bindings}
        return Placeholder in kinds or kinds <= {tuple}

    def transposed(self) -> Expression:
        """The expression with i and j swapped. A variable that changes its index is a new one: `K + K.T` holds both."""
        bindings = tuple(Binding(b.data, b.size, _TRANSPOSED[b.axes], b.batch, b.points) for b in self.bindings)
        ranges = self.ranges and self.ranges.swapped()
        return Expression(
            transpose(self.formula), bindings, self.batch, self.columns, self.rows, self.device, ranges, self.backend
        )

    def with_one_copy(self, leaf: Node) -> Expression:
        """The expression with `leaf` in place of every variable that wraps the same data, or the same placeholder."""
        if leaf.op != "variable":
            raise ValueError("a derivative or an unknown needs a variable, not a formula or a constant")
        own = self.bindings[leaf.data[0]]
        copies = [n for n, other in enumerate(self.bindings) if _is_copy(own, other)]
        (formula,) = substitute([self.formula], {variable(n, own.size, own.axes): leaf for n in copies})
        return self._replace(formula=formula)

    def without(self, leaf: Node) -> Expression:
        """The expression without the data of the variable `leaf` and of its copies, which it must no longer read."""
        own = self.bindings[leaf.data[0]]
        return self._replace(bindings=tuple(replace(b, data=NOTHING) if _is_copy(own, b) else b for b in self.bindings))


def _is_copy(a: Binding, b: Binding) -> bool:
    if isinstance(a.data, Placeholder) and isinstance(b.data, Placeholder):
        return (a.data.position, a.size, a.axes) == (b.data.position, b.size, b.axes)
    return a.data is b.data and a.axes == b.axes


def unite(*operands: Expression) -> tuple[Expression, list[Node]]:
    """An expression with the data and the extent of all the operands, and each one's formula over its variables.

    The operand with the most variables keeps their numbers, and gives the expression its formula.
    """
    joint = operands[0]
    for operand in operands:
        joint = operand if len(operand.bindings) > len(joint.bindings) else joint
    # Every operation comes here, so the record is unpacked, and made again without its constructor.
    own, bindings, batch, rows, columns, device, ranges, backend = joint
    formulas = []
    for operand in operands:
        formula = operand.formula
        if operand is not joint and operand.bindings:
            for binding in operand.bindings:
                if binding not in bindings:
                    bindings += (binding,)
            formula = renumber(formula, tuple(map(bindings.index, operand.bindings)))
            if operand.batch:
                batch = _broadcast(batch, operand.batch, operands)
            if operand.rows is not None:
                rows = _same(rows, operand.rows, "rows (index i)", operands)
            if operand.columns is not None:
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
    return tuple.__new__(Expression, (own, bindings, batch, rows, columns, device, ranges, backend)), formulas


def _same(a: int | None, b: int, what: str, operands: tuple[Expression, ...]) -> int | None:
    if a is not None and a != b:
        raise _mismatch(operands, f"they have {a} and {b} {what}")
    return b if a is None else a


def _broadcast(a: tuple[int, ...], b: tuple[int, ...], operands: tuple[Expression, ...]) -> tuple[int, ...]:
    if a == b:
        return a
    try:
        return tuple(torch.broadcast_shapes(a, b))
    except RuntimeError:
        raise _mismatch(operands, f"their batch axes {a} and {b} do not broadcast") from None


def _mismatch(operands: tuple[Expression, ...], reason: str) -> ValueError:
    shapes = " and ".join(str(operand.shape) for operand in operands)
    return ValueError(f"cannot combine LazyTensors of shapes {shapes}: {reason}")
