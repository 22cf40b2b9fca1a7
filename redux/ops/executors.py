"""The options `group`, `memory` and `progress`: the executor by which a reduction's parts reach the engines."""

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
_SMALL_BYTES = 2**26  # less host data goes to the GPU without a look at its free memory
_COPIES = 4  # of the data that a call may hold there: itself, packed forms and a gradient


def in_ring(request: Request, group: Any, asked: object) -> Request:
    """With indices that count over all the ranks."""
    expression, (rows, columns) = request.expression, request.expression.shape[-3:-1]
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
    own = [(_known_axes(b), _count(b, rows if b.axes == ROW else columns)) for b in expression.bindings]
    all_rows, all_columns, everyones = zip(*agree(group, terms, (rows, columns, own)), strict=True)

    bindings, moved = list(expression.bindings), {}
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
    """A share of one point, as x[:, None] or y[None], looks like a parameter."""
    is_unknown = binding.axes == PARAMETER and isinstance(binding.data, Tensor) and binding.data.dim() >= 3
    return None if is_unknown else binding.axes


def _count(binding: Binding, extent: int) -> int:
    """How far this rank's indices count."""
    indices = binding.data
    return indices.selected_from if isinstance(indices, Indices) and indices.selected is not None else extent


def _common_axes(number: int, axes: tuple[int | None, ...], extents: dict[int, tuple[int, ...]]) -> int:
    """The other ranks tell what a single point is. If all have one, it lies on the side that has one everywhere."""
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
    """`asked` describes the reduction to the other ranks."""
    group, memory, progress = keywords.get("group"), _budget(keywords.get("memory")), bool(keywords.get("progress"))
    device, is_traced = request.expression.device or request.home, has_dispatch_mode()
    if device.type == "meta":
        return request
    if group is None and memory is None and not progress:
        is_streamed = (
            not is_traced and not request.expression.ranges and _is_too_large(request.expression, request.home, device)
        )
        return _streamed(request, Stream(device)) if is_streamed else request
    option = "group" if group is not None else "memory" if memory else "progress"
    if request.expression.ranges:
        raise ValueError(f"{option} does not go with ranges: mask the formula with `where`")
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
    if home.type != "cpu" or device.type != "cuda":
        return False
    size = sum(
        b.data.numel() * max(b.data.element_size(), 4) for b in expression.bindings if isinstance(b.data, Tensor)
    )
    return size > _SMALL_BYTES and _COPIES * size > free_bytes(device)


def _streamed(request: Request, stream: Stream) -> Request:
    return request._replace(
        expression=request.expression._replace(device=request.home), executor=stream, keeps_dtypes=True
    )
