"""How a warp shares the exact evaluation of its flagged pairs (kernels/repair.cuh)."""

from dataclasses import dataclass
from functools import lru_cache

from ...formulas.accuracy.crossings import order_tests
from ...formulas.accuracy.errors import Accuracy
from ...formulas.accuracy.intervals import is_never_negative
from ...formulas.analysis.edges import pinned
from ...formulas.analysis.halves import with_words_per_pair
from ...formulas.analysis.lowering import lowered
from ...formulas.analysis.plan import per_pair
from ...formulas.graph import FOLDS, PAIR, ZERO, Node, substitute, supplied, walk
from ..terms import power_of_two
from .tables import PIECE_BYTES, Tables, in_place, in_whole_lines

_MOST_FOLDS = 8  # in a formula with more folds, one thread computes all of a pair's
_LONGEST_TESTS = 768  # order tests of more nodes compile slowly, so every pair then adds its features again


@dataclass(frozen=True)
class Repair:
    folds: tuple[Node, ...]  # the folds that lanes compute together
    tables: Tables  # the inputs of the folds
    terms: tuple[Node, ...]  # the exact value and weight, given the folds
    tests: tuple[Node, ...]  # if one is 0, the order of summation could change the pair's terms
    lanes: int  # the threads that share one fold
    unit: int  # the pairs of one row that those lanes take at once
    listed: int  # the most flagged pairs that a thread lists in one round
    list_bytes: int  # the size of a warp's list


@lru_cache(maxsize=1024)
def repair(written: tuple[Node, ...], kind: str, accuracy: Accuracy, real_bytes: int) -> Repair:
    """Splits the exact terms into the folds that lanes share, and the rest.

    Lanes add a sum's features in another order than one thread does. A sum whose last bits matter (see
    formulas/analysis/edges.py) is therefore shared only if it cannot cancel, and a pair that could still feel the
    difference adds its features again in order.
    """
    written = with_words_per_pair(written)
    terms = lowered(written, kind, real_bytes, is_guarded=True)
    sensitive = pinned(written, kind)
    reached = walk(terms, stop=lambda node: node.op in FOLDS or node.axes != PAIR)
    folds = tuple(node for node in reached if node.op in FOLDS and node.axes == PAIR)
    folds = tuple(
        node for node in folds if node.op != "sum" or node not in sensitive or is_never_negative(node.args[0])
    )
    folds = folds if len(folds) <= _MOST_FOLDS else ()
    given = {node: supplied("fold", n, PAIR) for n, node in enumerate(folds)}
    tests = order_tests(written, kind, [node for node in folds if node.op == "sum" and node in sensitive], accuracy)
    tests = tests if len(per_pair(tests)) <= _LONGEST_TESTS else (ZERO,)
    longest = max((node.args[0].size for node in folds), default=1)
    lanes = power_of_two(longest * real_bytes // PIECE_BYTES, 8)
    unit = min(lanes, 4)
    listed = 16 // power_of_two(len(folds) * real_bytes // 4, 8)
    return Repair(
        folds=folds,
        tables=Tables(*(in_whole_lines(table, real_bytes) for table in in_place(folds, real_bytes))),
        terms=substitute(terms, given),
        tests=substitute(tests, given),
        lanes=lanes,
        unit=unit,
        listed=listed,
        list_bytes=32 * (listed + unit - 1) * (len(folds) * real_bytes + 2),
    )
