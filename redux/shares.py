"""A formula of which each rank of a group holds a share of the rows and of the columns."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .bindings import Binding, Indices
from .formulas.graph import COLUMN, PARAMETER, ROW, substitute, variable
from .placement import Work
from .scale.agreement import agree
from .scale.ring import Ring

_VARIES = {ROW: "rows", COLUMN: "columns", PARAMETER: "a parameter"}


def in_ring(work: Work, group: Any, asked: object) -> Work:
    """With indices that count over all the ranks."""
    bound, (rows, columns) = work.bound, work.bound.shape[-3:-1]
    terms = {
        "the step": "starting a reduction",
        "the reduction": asked,
        "the widths of the formula's variables": [binding.size for binding in bound.bindings],
        "the batch axes": bound.batch,
        "the dtype": bound.dtype,
        "which variables need gradients": [
            torch.is_grad_enabled() and isinstance(b.data, Tensor) and b.data.requires_grad for b in bound.bindings
        ],
    }
    own = [(_known_axes(b), _count(b, rows if b.axes == ROW else columns)) for b in bound.bindings]
    all_rows, all_columns, everyones = zip(*agree(group, terms, (rows, columns, own)), strict=True)

    bindings, moved = list(bound.bindings), {}
    for number, (binding, reports) in enumerate(zip(bound.bindings, zip(*everyones, strict=True), strict=True)):
        axes, counts = zip(*reports, strict=True)
        common = _common_axes(number, axes, {ROW: all_rows, COLUMN: all_columns})
        if common != binding.axes:
            bindings[number] = replace(binding, axes=common)
            moved[variable(number, binding.size, PARAMETER)] = variable(number, binding.size, common)
            bound = bound._replace(rows=1) if common == ROW else bound._replace(columns=1)
        if isinstance(indices := binding.data, Indices):
            local = torch.arange(counts[group.rank()], device="cpu") if indices.selected is None else indices.selected
            bindings[number] = replace(binding, data=Indices(sum(counts[: group.rank()]) + local, sum(counts)))
    formula, weight = substitute([bound.formula, work.weight], moved)
    ring = Ring(group, all_rows, all_columns, work.route)
    return work._replace(bound=bound._replace(formula=formula, bindings=tuple(bindings)), weight=weight, route=ring)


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
