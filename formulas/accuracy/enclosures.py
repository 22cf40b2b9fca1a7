"""Interval arithmetic on a whole formula: from bounds on some of its nodes, formulas that bound the others.

Correctly rounded operations are monotone, so their ends stay as computed. The other functions are off by a few units,
and may fall where they should rise. Their ends move outwards by more than that.
"""

from collections.abc import Collection, Iterable, Mapping

from ..graph import FOLDS, REARRANGEMENTS, ZERO, Node, constant, spread, walk
from ..primitives import facts
from .intervals import Ends, Interval, Rule, increasing

_OUTWARDS = 16  # units of rounding: twice the error of the least accurate function


def enclosure(formula: Node, known: Mapping[Node, Interval]) -> Interval:
    """The interval that holds the formula's value while each `known` node lies in its own."""
    return enclosures([formula], known).get(formula, Interval(formula, formula))


def enclosures(
    roots: Iterable[Node],
    known: Mapping[Node, Interval],
    unit: float = 2.0**-24,
    fixed: Collection[Node] = (),
    rules: Mapping[str, Rule] | None = None,
) -> dict[Node, Interval]:
    """The interval of every node that depends on a `known` one, other than through the `fixed` ones.

    `rules` replaces the usual rule of some operations.
    """
    found = dict(known)
    for node in walk(roots, stop=known.__contains__):
        if node not in known and node not in fixed and not found.keys().isdisjoint(node.args):
            rule = (rules or {}).get(node.op, _ends)
            ends = rule(node, *(found.get(arg, Interval(arg, arg)) for arg in node.args))
            low, high = ends if facts(node).rounds_monotonically else outwards(ends, unit)
            found[node] = Interval(spread(low, node.size), spread(high, node.size))
    return found


def _ends(node: Node, *args: Interval) -> Ends:
    if node.op in ("argmin", "argmax"):
        return ZERO, constant(node.args[0].size - 1)
    if node.op == "soft_dtw" and args[1].is_point:
        return _of_soft_dtw(node, *args)
    rule = increasing if node.op in FOLDS | REARRANGEMENTS else facts(node).interval
    return rule(node, *args)


def _of_soft_dtw(node: Node, costs: Interval, gamma: Interval) -> Ends:
    """Soft-DTW rises with every cost. Its ends move outwards by the roundings along the longest path.

    Each step of a path rounds one entry, which is at most the last entry plus 2 gamma for each step in magnitude.
    """
    steps: int = node.data[0] + node.args[0].size // node.data[0]
    low, high = increasing(node, costs, gamma)

    def margin(end: Node) -> Node:
        return (abs(end) + abs(gamma.low) * (2 * steps)) * (steps * _OUTWARDS * 2.0**-24)

    return low - margin(low), high + margin(high)


def outwards(ends: Ends, unit: float) -> Ends:
    """The ends of a function that is not correctly rounded, moved apart by more than its error."""
    low, high = ends
    return moved(low, -_OUTWARDS * unit), moved(high, _OUTWARDS * unit)


def moved(end: Node, share: float) -> Node:
    """The end, plus this share of its magnitude."""
    return end + abs(end) * share if facts(end).is_signed else end * (1 + share)
