"""Chooses a request's executor from the options `group`, `memory` and `progress`: a ring, a stream, both or none."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..formulas.graph import COLUMN, PARAMETER, ROW, substitute, variable
from ..runtime.devices import free_bytes, is_capturing
from ..runtime.pytorch_internals import has_dispatch_mode
from ..scale.agreement import agree
from ..scale.ring import Ring, wire
from ..scale.stream import Stream
from .expression import Binding, Expression, Indices
from .options import Keywords
from .request import Request

_VARIES = {ROW: "rows", COLUMN: "columns", PARAMETER: "a parameter"}
_SMALL_BYTES = 2**26  # host data up to this size goes to the GPU whole, with no query of its free memory
_COPIES = 4  # of the data that a call may hold on the GPU: the data itself, packed forms and a gradient


def in_ring(request: Request, group: Any, asked: object) -> Request:
    """The request with a `Ring` for its executor, and with `row_index` and `column_index` counting over all ranks.

    It raises on every rank unless all agree on the reduction, which `asked` describes.
    """
    expression = request.expression
    rows, columns = expression.shape[-3:-1]
    terms = {
        "the step": "starting a reduction",
        "the reduction": asked,
        "the widths of the formula's variables": [binding.size for binding in expression.bindings],
        "the batch axes": expression.batch,
        "the dtype": expression.dtype,
        "which variables need gradients": [
            torch.is_grad_enabled() and isinstance(b.data, Tensor) and b.data.requires_grad for b in expression.bindings
        ],
    }
    own = [(_known_axes(b), _index_count(b, rows if b.axes == ROW else columns)) for b in expression.bindings]
    all_rows, all_columns, everyones = zip(*agree(group, terms, (rows, columns, own)), strict=True)

    bindings = list(expression.bindings)
    moved = {}
    for number, (binding, reports) in enumerate(zip(expression.bindings, zip(*everyones, strict=True), strict=True)):
        axes, counts = zip(*reports, strict=True)
        common = _common_axes(number, axes, {ROW: all_rows, COLUMN: all_columns})
        if common != binding.axes:
            bindings[number] = replace(binding, axes=common)
            moved[variable(number, binding.size, PARAMETER)] = variable(number, binding.size, common)
            expression = expression._replace(rows=1) if common == ROW else expression._replace(columns=1)
        if isinstance(indices := binding.data, Indices):
            local = torch.arange(counts[group.rank()], device="cpu") if indices.selected is None else indices.selected
            bindings[number] = replace(binding, data=Indices(sum(counts[: group.rank()]) + local, sum(counts)))
    formula, weight = substitute([expression.formula, request.weight], moved)
    ring = Ring(group, all_rows, all_columns, request.executor)
    return request._replace(
        expression=expression._replace(formula=formula, bindings=tuple(bindings)), weight=weight, executor=ring
    )


def _known_axes(binding: Binding) -> int | None:
    """A variable's axes, or None if it may be a rank's only point: x[:, None] then looks like a parameter."""
    is_unknown = binding.axes == PARAMETER and isinstance(binding.data, Tensor) and binding.data.dim() >= 3
    return None if is_unknown else binding.axes


def _index_count(binding: Binding, extent: int) -> int:
    """How many indices this rank has for a variable, before any selection among them."""
    indices = binding.data
    return indices.selected_from if isinstance(indices, Indices) and indices.selected is not None else extent


def _common_axes(number: int, axes: tuple[int | None, ...], extents: dict[int, tuple[int, ...]]) -> int:
    """The axes of variable `number` on all the ranks, from each rank's `_known_axes`. Raises if they differ.

    If no rank knows, the variable lies on the side that has one point on every rank, if just one side does.
    """
    sides = [side for side, counts in extents.items() if set(counts) == {1}]
    known = ((rank, each) for rank, each in enumerate(axes) if each is not None)
    first, common = next(known, (0, sides[0] if len(sides) == 1 else PARAMETER))
    for rank, each in enumerate(axes):
        if each != common and (each is not None or (common != PARAMETER and extents[common][rank] != 1)):
            raise ValueError(
                f"the ranks disagree on variable {number} of the formula: it holds {_VARIES[common]} on rank {first}, "
                f"and {_VARIES[each or PARAMETER]} on rank {rank}"
            )
    return common


def with_executor(request: Request, keywords: Keywords, asked: object) -> Request:
    """The request with the executor that its options need, or its size. `asked` describes it to the other ranks."""
    group = keywords.get("group")
    memory = _budget(keywords.get("memory"))
    progress = bool(keywords.get("progress"))
    device = request.expression.device or request.home
    is_traced = has_dispatch_mode()
    if device.type == "meta":
        return request
    if group is None and memory is None and not progress:
        if not is_traced and not request.pattern and _is_too_large(request.expression, request.home, device):
            return _streamed(request, Stream(device))
        return request
    option = "group" if group is not None else "memory" if memory else "progress"
    if request.pattern:
        raise ValueError(f"{option} does not go with {request.pattern.option}: mask the formula with `where`")
    if is_traced or is_capturing(device):
        raise RuntimeError(f"a reduction with {option} cannot be traced or captured, since the host runs it in parts")
    if memory or progress:
        if group is not None and wire(group, request.home).type == "cuda" != request.home.type:
            raise ValueError("to stream host data, the group must send from the host: use Gloo, alone or beside NCCL")
        request = _streamed(request, Stream(device, memory, progress))
    return request if group is None else in_ring(request, group, asked)


def _budget(memory: Any) -> int | None:
    if memory is None:
        return None
    if isinstance(memory, bool) or not isinstance(memory, Real) or not 1 <= float(memory) < math.inf:
        raise ValueError(f"memory is a number of bytes, such as 4e9, not {memory!r}")
    return int(float(memory))


def _is_too_large(expression: Expression, home: torch.device, device: torch.device) -> bool:
    """Whether host data must be streamed, because the GPU may not hold all of it."""
    if home.type != "cpu" or device.type != "cuda":
        return False
    size = sum(
        b.data.numel() * max(b.data.element_size(), 4) for b in expression.bindings if isinstance(b.data, Tensor)
    )
    return size > _SMALL_BYTES and _COPIES * size > free_bytes(device)


def _streamed(request: Request, stream: Stream) -> Request:
    """The request with `stream` for its executor. The data stays on its device and in its dtypes."""
    return request._replace(
        expression=request.expression._replace(device=request.home), executor=stream, keeps_dtypes=True
    )
