"""Bounds on the memory that the `torch` engine holds."""

from functools import lru_cache

import torch

from ...formulas.analysis.plan import Plan, hoisted, per_pair
from ...formulas.graph import COLUMN, PAIR, PARAMETER, ROW, Node, walk
from ..backend import Memory, Pass, total_size
from ..devices import has_float64
from . import flagging, tiles
from .evaluate import most_values, peak_features

MOST_STREAMED_PAIRS = 2**28
_TILE_VALUES = 24  # for each pair of a tile, beyond the formula's own: masks, and lists of pairs


@lru_cache(maxsize=1024)
def of_pass(step: Pass, real_bytes: int, device: torch.device) -> tuple[Memory, ...]:
    """The memory of a pass, as if every node were held at once: for the points, a tile, and one step of a repair."""
    plan = tiles.prepared(step.plan)
    reduction = step.plan.reduction
    on_host = device.type == "cpu"
    sides = [node for p in plan.products for node in (p.left, p.right, p.row, p.column, p.row_size, p.column_size)]
    points = Memory.of_points(
        {node: 2 * node.size * real_bytes for node in walk([*plan.terms, *plan.estimates, *sides])}
    )
    lists = _TILE_VALUES * (reduction.width if reduction.kind == "smallest" else max(len(plan.products), 1))
    paired = [term for term in plan.terms if term.axes == PAIR]
    summed = 2 * total_size([reduction.value, *paired]) + reduction.width / 2  # with the states of the tiles before
    pair = real_bytes * (total_size(per_pair(plan.estimates)) + summed + lists)
    parts = [points, Memory(pair=pair, most=pair * tiles.largest_tile(plan, on_host)[0])]
    if plan.products and reduction.kind != "smallest":
        parts += _of_flagging(plan, sides, real_bytes, device)
    for term in paired if plan.products or (plan.is_guarded and reduction.kind == "sum") else ():
        pair = real_bytes * total_size(walk([term], lambda node: node.axes != PAIR))
        least, most = (pair * tiles.repaired_at_once(term, pairs, on_host) for pairs in (0, MOST_STREAMED_PAIRS))
        parts += [Memory(pair=pair, most=least), Memory(pair=pair / tiles.widest((term,)), most=most - least)]
    return tuple(parts)


def _of_flagging(plan: Plan, sides: list[Node], real_bytes: int, device: torch.device) -> list[Memory]:
    """The memory of the screen, and of either the review or the float64 products."""
    tests = flagging.tests_of(plan, real_bytes)
    in_float64 = tests.in_float64 if has_float64(device) else None
    tested = (*tests.screened.roots, *(in_float64.roots if in_float64 else tests.reviewed))
    points = Memory(*(2 * real_bytes * peak_features(hoisted(tested), axes) for axes in (PARAMETER, ROW, COLUMN)))
    pair = real_bytes * min(total_size(per_pair(tested)), 2 * most_values(tested) * tiles.widest(tested))
    parts = [points, Memory(pair=pair, most=pair * tiles.largest_tile(plan, device.type == "cpu")[0])]
    return [*parts, Memory.of_points({node: 8 * node.size for node in walk(sides)})] if in_float64 else parts
