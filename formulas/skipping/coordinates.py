"""The coordinates by which points are ordered, so that the pairs that matter lie in few boxes.

They are a guess from the formula's shape. A poor one costs time, but no accuracy: the bounds hold for any order.
"""

from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ..analysis.edges import beneath
from ..analysis.guards import unmarked
from ..analysis.plan import per_pair
from ..graph import COLUMN, FOLDS, ONE, PAIR, PARAMETER, ZERO, Node, apply, concat, rewrite, spread, substitute
from ..operations import INFINITY, base_of_square, compared_sides, row_and_column, times
from ..primitives import facts
from ..reductions import Reduction
from ..variables import variables

MOST_FEATURES = 8  # the Hilbert curve takes up to so many. Longer points are first projected on their principal axes
_FEW_FEATURES = 4


class Coordinate(NamedTuple):
    """A row's and a column's vector that the formula compares. `gain` converts them to units of its bandwidth."""

    row: Node
    column: Node
    gain: Node

    @property
    def size(self) -> int:
        return max(self.row.size, self.column.size)


@lru_cache(maxsize=1024)
def coordinates(reduction: Reduction, may_project: bool = False) -> tuple[Coordinate, ...] | str:
    """The coordinates, or the reason why the formula has none.

    Distances come first. Bare comparisons, as of indices or labels, count only without them: a mask on the diagonal
    must not order a cloud by its indices. With `may_project`, a formula that has no short coordinate takes one of more
    than MOST_FEATURES: a difference, or else the sides of a dot product.
    """
    if exclusions := _exclusions(reduction.value):
        value, weight = substitute(reduction.terms, dict.fromkeys(exclusions, ONE))
        if not isinstance(others := coordinates(replace(reduction, value=value, weight=weight), may_project), str):
            return others
    nodes = per_pair(reduction.terms)
    cutoffs = [node for node in nodes if facts(node).growth == "exponential" or node.op in ("less", "equal", "minimum")]
    deciding = beneath(cutoffs if reduction.kind == "sum" else [reduction.value, *cutoffs])
    if not deciding:
        return "no exponential or threshold makes its terms negligible"
    measured = beneath(node for node in deciding if node.op in ("power", "abs", *FOLDS) or base_of_square(node))
    compared = beneath(node for node in deciding if node.op in ("less", "equal"))
    meetings = {
        node: sides for node in nodes if node.op in ("sub", "less", "equal") and (sides := row_and_column(node))
    }
    candidates = [node for node in meetings if node in measured] or [node for node in meetings if node in compared]
    if not candidates:
        dots = [sides for node in nodes if node in deciding and (sides := _sides_of_long_dot(node))]
        if may_project and dots:
            row, column = rewrite(dots[0], unmarked)
            return (Coordinate(row, column, ONE),)
        return "it does not fall with a difference between a row's and a column's data"

    users: dict[Node, list[Node]] = defaultdict(list)
    for node in filter(deciding.__contains__, nodes):
        for arg in node.args:
            users[arg].append(node)

    def coordinate(node: Node) -> Coordinate:
        return Coordinate(*rewrite([*meetings[node], _gain(node, users)], unmarked))

    found: dict[tuple[Node, ...], Coordinate] = {}
    for node in sorted(candidates, key=lambda node: -node.size):
        if meetings[node] not in found and sum(each.size for each in found.values()) + node.size <= MOST_FEATURES:
            found[meetings[node]] = coordinate(node)
    if may_project and not found:
        return (coordinate(max(candidates, key=lambda node: node.size)),)
    return tuple(found.values()) or f"its points have more than {MOST_FEATURES} features"


def ordering_vectors(found: tuple[Coordinate, ...]) -> tuple[Node, Node]:
    """A row's and a column's coordinates, end to end and in units of their bandwidths."""
    row, column = (concat(*(spread(times(each[side], each.gain), each.size) for each in found)) for side in (0, 1))
    return row, column


@lru_cache(maxsize=1024)
def is_sure_to_gain(reduction: Reduction) -> bool:
    """Whether skipping pays on any data: in a search that reads nothing of a column but a few coordinates.

    Unlike a sum, it has no bandwidth that could be too wide.
    """
    found = coordinates(reduction)
    if reduction.kind != "smallest" or isinstance(found, str):
        return False
    features = sum(node.size for node in variables(reduction.value) if node.axes == COLUMN)
    return features <= sum(each.size for each in found) <= _FEW_FEATURES


def _exclusions(value: Node) -> list[Node]:
    """The masks that the value or a score in it must pass, and that leave out only close pairs, as |i - j| > 5 does.

    The pairs that they keep lie everywhere, so their differences are coordinates only if the formula has no other.
    """
    factors = [value, *(node for node in per_pair((value,)) if node.op == "where" and node.args[2] is INFINITY)]
    for node in factors:
        if node.op == "mul":
            factors += [arg for arg in node.args if arg not in factors]
        elif node.op == "where" and node.args[2] in (ZERO, INFINITY):
            factors += [arg for arg in node.args[:2] if arg not in factors]
    return [node for node in factors if node.size == 1 and _keeps_far_pairs(node)]


def _keeps_far_pairs(mask: Node) -> bool:
    """Whether the mask says that a distance is above some bound, or that it is not below one."""
    is_negated = mask.op == "equal" and mask.args[1] is ZERO
    sides = compared_sides(mask.args[0] if is_negated else mask)
    if not sides:
        return False
    bound, distance = sides[::-1] if is_negated else sides
    while distance.op in ("sqrt", "sum", "max"):
        distance = distance.args[0]
    base = distance.args[0] if distance.op == "abs" else base_of_square(distance)
    return bound.axes != PAIR and base is not None and base.op == "sub" and bool(row_and_column(base))


def _sides_of_long_dot(node: Node) -> tuple[Node, Node] | None:
    """The row's and the column's vector, if the node is their dot product and too long for a curve."""
    summand = node.args[0]
    is_long_dot = node.op == "sum" and summand.op == "mul" and summand.size > MOST_FEATURES
    return row_and_column(summand) if is_long_dot else None


def _gain(difference: Node, users: dict[Node, list[Node]]) -> Node:
    """The parameters that scale a difference, as one factor: for Σ w (d / s)², it is √|w| / |s|."""
    gain = ONE
    degree = 1.0  # the power of the difference that `node` is
    node = difference
    while users[node]:
        user = users[node][0]
        other = user.args[-1] if user.args[0] is node else user.args[0]
        is_scaled = other.axes == PARAMETER and other.size in (1, node.size) and node.size in (1, difference.size)
        if user.op in ("power", "sqrt") or base_of_square(user):
            degree *= user.data[0] if user.op == "power" else 0.5 if user.op == "sqrt" else 2
        elif is_scaled and (user.op == "mul" or (user.op == "div" and other is user.args[1])):
            gain = times(gain, apply("pow", abs(other), (1 if user.op == "mul" else -1) / degree))
        elif user.op not in ("neg", "abs", "sum", "max", "mod"):
            break
        node = user
    return gain
