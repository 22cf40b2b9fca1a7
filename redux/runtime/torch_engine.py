"""The `torch` engine: each reduction's update, on tiles of PyTorch operations. It needs no compiler."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..formulas.graph import PARAMETER, ROW
from ..formulas.plan import Plan
from ..formulas.reductions import Reduction
from ..formulas.variables import variables
from . import states
from .bands import Bands
from .evaluate import Scratch
from .problem import Problem
from .selection import Selection
from .states import State
from .tiles import Tile, Tiling, matmul

_FAN_IN = 64  # states merged at once: this bounds their memory, and the rounding of a long sum


def run(plan: Plan, problem: Problem, bands: Bands | None) -> State:
    with torch.no_grad(), torch.autocast(problem.tensors[0].device.type, enabled=False):
        return _run(plan, problem) if bands is None else _by_bands(plan, problem, bands)


def _by_bands(plan: Plan, problem: Problem, bands: Bands) -> State:
    """Each band is a dense problem, on a copy of its columns."""
    result, used = states.initial(plan.reduction, problem), variables(*plan.reduction.terms)
    for rows, columns in bands.listed():
        tensors = list(problem.tensors)
        for node in used:
            whole = problem.tensors[node.data[0]]
            if node.axes != PARAMETER:
                tensors[node.data[0]] = whole[:, rows] if node.axes == ROW else whole.index_select(1, columns)
        part = problem._replace(tensors=tensors, rows=rows.stop - rows.start, columns=len(columns), reuse=None)
        found = _run(plan, part)
        if plan.reduction.kind == "smallest":
            found = found[0], torch.where(found[1] < 0, -1, columns[found[1]])
        for tensor, own in zip(result, found, strict=True):
            tensor[:, rows] = own
    return result


def _run(plan: Plan, problem: Problem) -> State:
    tiling = Tiling(plan, problem)
    result, selection = states.initial(plan.reduction, problem), Selection()
    for block in tiling.blocks():
        targets = tuple(tensor[block.batches, block.rows] for tensor in result)
        tiles = tiling.tiles(block)
        is_sum = plan.reduction.kind != "smallest"
        found = _total(plan.reduction, tiles, tiling.scratch) if is_sum else selection.smallest(tiles, targets)
        for target, tensor in zip(targets, found, strict=True):
            target.copy_(tensor)
    return result


def _total(reduction: Reduction, tiles: Iterator[Tile], scratch: Scratch) -> State:
    def merged(parts: list[State]) -> State:
        return states.merge(reduction, tuple(torch.stack(tensors) for tensors in zip(*parts, strict=True)))

    parts: list[State] = []
    for tile in tiles:
        if len(parts) == _FAN_IN:
            parts = [merged(parts)]
        value, weight = _repaired_terms(tile)
        value = value.expand(*tile.shape, -1)
        if reduction.kind == "sum":
            parts.append((_contract(value, weight, scratch),))
        else:
            largest = torch.finfo(value.dtype).max
            shift = value.amax(2).nan_to_num(0, largest, -largest)
            exponentials = torch.sub(value, shift[:, :, None], out=scratch["exponentials"]).exp_()
            parts.append((_contract(exponentials, weight, scratch), shift))
    return merged(parts)


def _repaired_terms(tile: Tile) -> list[Tensor]:
    pairs = tile.doubtful()
    terms = tile.estimates()
    if pairs is not None:
        for n, (estimate, exact) in enumerate(zip(tile.plan.estimates, tile.plan.reduction.terms, strict=True)):
            if estimate is not exact:
                terms[n] = terms[n].contiguous().index_put_(pairs, tile.exact(exact, pairs))
    return terms


def _contract(value: Tensor, weight: Tensor, scratch: Scratch) -> Tensor:
    """Σ_j value · weight. A scalar times a vector is a matrix product."""
    if weight.shape[2] == 1:
        return value.sum(2) * weight[:, :, 0]
    if value.shape[-1] == weight.shape[-1] or weight.shape[-1] == 1:
        return torch.mul(value, weight, out=scratch["weighted"]).sum(2)
    if weight.shape[1] == 1:
        return matmul(value[..., 0], weight[:, 0])
    return matmul(value.mT, weight)[:, :, 0]
