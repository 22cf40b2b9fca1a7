"""How a warp shares the pairs that their estimates left open (kernels/repair.cuh)."""

from dataclasses import dataclass

from ..formulas.graph import FOLDS, PAIR, Node, substitute, supplied, walk
from .geometry import power_of_two
from .tables import Tables, in_place, in_whole_lines

_MOST_FOLDS = 8  # beyond these, each pair computes its own


@dataclass(frozen=True)
class Repair:
    folds: tuple[Node, ...]  # the warp computes them together
    tables: Tables  # that they read
    terms: tuple[Node, ...]  # the exact value and weight, given the folds
    lanes: int  # that share a fold
    unit: int  # the pairs of a row that they take at once
    listed: int  # by each thread, in one round
    list_bytes: int  # of a warp


def repair(terms: tuple[Node, ...], real_bytes: int) -> Repair:
    reached = walk(terms, stop=lambda node: node.op in FOLDS or node.axes != PAIR)
    folds = tuple(node for node in reached if node.op in FOLDS and node.axes == PAIR)
    folds = folds if len(folds) <= _MOST_FOLDS else ()
    longest = max((node.args[0].size for node in folds), default=1)
    lanes = power_of_two(longest * real_bytes // 16, 8)
    unit, listed = min(lanes, 4), 16 // power_of_two(len(folds) * real_bytes // 4, 8)
    return Repair(
        folds=folds,
        tables=Tables(*(in_whole_lines(table, real_bytes) for table in in_place(folds, real_bytes))),
        terms=substitute(terms, {node: supplied("fold", n, PAIR) for n, node in enumerate(folds)}),
        lanes=lanes,
        unit=unit,
        listed=listed,
        list_bytes=32 * (listed + unit - 1) * (len(folds) * real_bytes + 2),
    )
