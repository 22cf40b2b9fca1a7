"""The `torch` engine: each reduction's update, on tiles of PyTorch operations. It needs no compiler."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...formulas.analysis.plan import Plan
from ...formulas.analysis.precisions import SUM_RUN
from ...formulas.graph import ONE, PAIR, PARAMETER, ROW
from ...formulas.reductions import Reduction
from ...formulas.variables import variables
from .. import states
from ..devices import is_capturing
from ..problem import Problem
from ..sparsity import BlockCSR
from ..states import State
from .evaluate import Scratch, hoist
from .flagging import Flagger
from .primitives import strong_mul, sub_shift
from .selection import smallest
from .tiles import Pairs, Tile, TileGrid, matmul

_FAN_IN = 64  # states merged at once: this bounds their memory, and the rounding of a long sum


def run(plan: Plan, problem: Problem, csr: BlockCSR | None) -> State:
    with torch.no_grad(), torch.autocast(problem.tensors[0].device.type, enabled=False):
        return _run(plan, problem) if csr is None else _by_block_rows(plan, problem, csr)


def _by_block_rows(plan: Plan, problem: Problem, csr: BlockCSR) -> State:
    """Reduces each block row of a sparse pattern as a dense problem, on a copy of its columns."""
    result = states.initial(plan.reduction, problem)
    used = variables(*plan.reduction.terms)
    for rows, columns in csr.listed():
        tensors = list(problem.tensors)
        for node in used:
            whole = problem.tensors[node.data[0]]
            if node.axes != PARAMETER:
                tensors[node.data[0]] = whole[:, rows] if node.axes == ROW else whole.index_select(1, columns)
        spec = problem.spec._replace(rows=rows.stop - rows.start, columns=len(columns), is_sparse=False)
        found = _run(plan, Problem(spec, tensors))
        if plan.reduction.kind == "smallest":
            values, local = found
            found = values, torch.where(local < 0, -1, columns[local])
        for tensor, own in zip(result, found, strict=True):
            tensor[:, rows] = own
    return result


def _run(plan: Plan, problem: Problem) -> State:
    value, weight = plan.terms
    # A sum over one column of a formula of the rows alone, as `at_pairs` makes, needs no tiles.
    if plan.reduction.kind == "sum" and problem.columns == 1 and value.axes == ROW and weight is ONE:
        total = hoist((value,), problem.tensors)[value].expand(problem.batches, -1, -1)
        return (total.clone(memory_format=torch.contiguous_format),)
    grid = TileGrid(plan, problem)
    result = states.initial(plan.reduction, problem)
    is_sum = plan.reduction.kind != "smallest"
    flagger = Flagger(grid) if is_sum and plan.products else None
    for block in grid.blocks():
        targets = tuple(tensor[block.batches, block.rows] for tensor in result)
        tiles = grid.tiles(block)
        found = _total(plan.reduction, tiles, grid.scratch, flagger) if is_sum else smallest(tiles, targets)
        for target, tensor in zip(targets, found, strict=True):
            target.copy_(tensor)
    return result


def _total(reduction: Reduction, tiles: Iterator[Tile], scratch: Scratch, flagger: Flagger | None) -> State:
    def merged(parts: list[State]) -> State:
        return states.merge(reduction, tuple(torch.stack(tensors) for tensors in zip(*parts, strict=True)))

    parts: list[State] = []
    for tile in tiles:
        if len(parts) == _FAN_IN:
            parts = [merged(parts)]
        parts.append(_tile_total(tile, scratch, flagger.pairs(tile) if flagger else None))
    return merged(parts)


def _tile_total(tile: Tile, scratch: Scratch, flagged: Pairs | None) -> State:
    """A tile's state, from the plain terms, or from the guarded ones if it is not finite (analysis/guards.py)."""
    plan = tile.plan
    terms = _repaired(tile, tile.estimates(), flagged)
    if plan.is_guarded and is_capturing(terms[0].device):  # the estimates are then the guarded terms
        return _guarded_state(tile, terms)
    value, weight = terms[0].expand(*tile.shape, -1), terms[1]
    if plan.reduction.kind == "sum":
        state: State = (_contract(value, weight, scratch),)
    else:
        shift = _shift(value)
        exponentials = torch.sub(value, shift[:, :, None], out=scratch["exponentials"]).exp_()
        state = _contract(exponentials, weight, scratch), shift
    if not plan.is_guarded or math.isfinite(state[0].sum()):
        return state
    if plan.reduction.kind == "sum":
        is_finite = value.isfinite().all(-1) & weight.isfinite().all(-1)
        terms = _repaired(tile, terms, (~is_finite).nonzero(as_tuple=True))
    return _guarded_state(tile, terms)


def _repaired(tile: Tile, terms: list[Tensor], pairs: Pairs | None) -> list[Tensor]:
    """The tile's terms, with the values at `pairs` evaluated as written. It may overwrite `terms`."""
    if pairs is None:
        return terms
    repaired = []
    for term, estimate, exact in zip(terms, tile.plan.estimates, tile.plan.terms, strict=True):
        if estimate is not exact:
            is_whole = estimate.axes == PAIR and term.shape[:3] == tile.shape  # the batches may share a term
            whole = term.contiguous() if is_whole else term.expand(*tile.shape, -1).clone()
            term = whole.index_put_(pairs, tile.exact(exact, pairs))
        repaired.append(term)
    return repaired


def _shift(scores: Tensor) -> Tensor:
    """Each row's largest score, with 0 for NaN and the least finite number for -inf."""
    return scores.amax(2).nan_to_num(0, torch.inf, torch.finfo(scores.dtype).min)


def _guarded_state(tile: Tile, terms: list[Tensor]) -> State:
    """A tile's state with guarded products. It takes a few rows at a time, since it stores every pair's product."""
    reduction = tile.plan.reduction
    value, weight = (term.expand(*tile.shape, -1) for term in terms)
    step = max(tile.shape[1] * value.shape[-1] // reduction.width, 1)
    slabs = zip(value.split(step, 1), weight.split(step, 1), strict=True)
    if reduction.kind == "sum":
        multiply = strong_mul if reduction.has_strong_zero else torch.mul
        return (torch.cat([multiply(*slab).sum(2) for slab in slabs], 1),)
    shift = _shift(value)
    totals = []
    for (scores, weights), top in zip(slabs, shift.split(step, 1), strict=True):
        weighted = sub_shift(scores, top[:, :, None]).exp_() * weights
        totals.append(weighted.masked_fill_(scores == -torch.inf, 0).sum(2))
    return torch.cat(totals, 1), shift


def _contract(value: Tensor, weight: Tensor, scratch: Scratch) -> Tensor:
    """Σ_j value · weight. A scalar times a vector is a matrix product."""
    if weight.shape[2] == 1:
        return value.sum(2) * weight[:, :, 0]
    if value.shape[-1] == weight.shape[-1] or weight.shape[-1] == 1:
        return torch.mul(value, weight, out=scratch["weighted"]).sum(2)
    if weight.shape[1] == 1:
        return _matmul_in_runs(value[..., 0], weight[:, 0])
    return _matmul_in_runs(value.mT, weight)[:, :, 0]


def _matmul_in_runs(a: Tensor, b: Tensor) -> Tensor:
    """a @ b as a sum of short products: BLAS would add the many columns of a wide tile in turn, and lose digits."""
    if a.shape[-1] <= 2 * SUM_RUN:
        return matmul(a, b)
    whole = a.shape[-1] // SUM_RUN * SUM_RUN
    left = torch.unflatten(a[..., :whole], -1, (-1, SUM_RUN)).movedim(-2, -3)
    right = torch.unflatten(b[..., :whole, :], -2, (-1, SUM_RUN))
    return matmul(left, right).sum(-3) + matmul(a[..., whole:], b[..., whole:, :])
