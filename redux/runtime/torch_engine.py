"""The `torch` engine: each reduction's update, on tiles of PyTorch operations. It needs no compiler."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..formulas.bounds import bounded
from ..formulas.plan import Plan
from ..formulas.reductions import Reduction
from . import states
from .evaluate import Scratch
from .problem import Problem
from .states import State
from .tiles import Tile, Tiling, matmul

_FAN_IN = 64  # states merged at once: this bounds their memory, and the rounding of a long sum
_CANDIDATES_PER_KEPT = 4  # beyond this many in a tile, it pays to tighten the bound first


def run(plan: Plan, problem: Problem) -> State:
    with torch.autocast(problem.tensors[0].device.type, enabled=False):
        return _run(plan, problem)


def _run(plan: Plan, problem: Problem) -> State:
    tiling = Tiling(bounded(plan) if plan.reduction.kind == "smallest" else plan, problem)
    result = states.initial(plan.reduction, problem)
    for block in tiling.blocks():
        targets = tuple(tensor[block.batches, block.rows] for tensor in result)
        tiles = tiling.tiles(block)
        is_sum = plan.reduction.kind != "smallest"
        found = _total(plan.reduction, tiles, tiling.scratch) if is_sum else _smallest(tiles, targets)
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


def _smallest(tiles: Iterator[Tile], state: State) -> State:
    """Evaluate exactly only the pairs whose lower bound does not rule them out."""
    values, columns = state
    count = values.shape[-1]
    for tile in tiles:
        lower = tile.estimates()[0].expand(*tile.shape, -1).mT  # (batches, rows, features, columns)
        candidates = ~(lower >= values[..., -1:])
        if tile.shape[2] > count and candidates.count_nonzero() > _CANDIDATES_PER_KEPT * values.numel():
            candidates &= ~(lower > _reached(tile, lower, count))
        place = candidates.nonzero().unbind(1)
        if len(place[0]):
            new_values, new_columns = _side_by_side(tile, lower, place)
            joined = torch.cat([values, new_values], -1), torch.cat([columns, new_columns], -1)
            values, columns = states.keep_smallest(*joined, count, tile.plan.reduction.nan_first)
    return values, columns


def _exact_values(tile: Tile, lower: Tensor, place: tuple[Tensor, ...]) -> Tensor:
    if not tile.plan.products:
        return lower[place]
    batch, row, feature, column = place
    return tile.exact(tile.plan.reduction.value, (batch, row, column)).gather(1, feature[:, None])[:, 0]


def _reached(tile: Tile, lower: Tensor, count: int) -> Tensor:
    """For each row, a value that `count` of the tile's columns do not exceed."""
    best = lower.topk(count, largest=False, sorted=False).indices
    leading = torch.ones_like(best, dtype=torch.bool).nonzero().unbind(1)[:3]
    return _exact_values(tile, lower, (*leading, best.flatten())).view(best.shape).amax(-1, keepdim=True)


def _side_by_side(tile: Tile, lower: Tensor, place: tuple[Tensor, ...]) -> State:
    """The candidates of each row, in the order of their columns, padded with missing entries."""
    batch, row, feature, column = place
    line = (batch * lower.shape[1] + row) * lower.shape[2] + feature
    slot = torch.arange(len(line), device=line.device) - torch.searchsorted(line, line)
    values = lower.new_full((*lower.shape[:3], int(slot.max()) + 1), torch.nan)
    columns = torch.full_like(values, -1, dtype=torch.int64)
    values[batch, row, feature, slot] = _exact_values(tile, lower, place)
    columns[batch, row, feature, slot] = column + tile.first_column
    return values, columns
