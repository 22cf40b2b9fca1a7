"""A row's floor: the size below which a term is so small a share of the row that it needs few digits.

A sum over cells visits each row's nearest columns first, and so knows a lower bound on the row's magnitude when it
takes the others (docs/cells.md). A pair passes if its term is below the floor, and within SLACK times the tolerance.
"""

from functools import reduce

from ..analysis.centring import centred
from ..analysis.plan import Plan
from ..graph import ONE, PAIR, REARRANGEMENTS, Node, apply, walk
from ..library.norms import largest_magnitude
from ..operations import less, power, times

SLACK = 1024
# The floor, as a share of the row's mean term. The errors below it then add up to `Accuracy.negligible` at most.
SHARE = 1 / (4 * SLACK)


def is_below_floor(plan: Plan, floor: Node) -> Node | None:
    """A test of a pair's estimate, or None if it would take a loop. In an "exp_sum", the floor is a logarithm."""
    value, weight = plan.estimates
    size = largest_entry(weight)
    if size is None or value.size > 1:
        return None
    if plan.reduction.kind == "sum":
        return less(abs(times(value, size)), floor)
    if size.axes == PAIR:
        return None
    return less(value if size is ONE else value + apply("log", size), floor)


def largest_entry(vector: Node) -> Node | None:
    """A bound on the magnitudes of a vector's features, for which no pair loops over them. None if there is none."""

    def is_operand(node: Node) -> bool:
        return node.axes != PAIR or node.size == 1

    vector = vector if is_operand(vector) else centred(vector)
    found: dict[Node, Node] = {}
    for node in walk([vector], stop=is_operand):
        if is_operand(node):
            found[node] = _of_operand(node)
        elif size := _combined(node, [found[arg] for arg in node.args]):
            found[node] = size
        else:
            return None
    return found[vector]


def _of_operand(node: Node) -> Node:
    return node if node is ONE else largest_magnitude(node)


def _combined(node: Node, sizes: list[Node]) -> Node | None:
    match node.op:
        case "add" | "sub" | "where":
            return sizes[-2] + sizes[-1]
        case "mul" | "strong_mul":
            return reduce(times, sizes)
        case "div" | "strong_div" if node.args[1].axes != PAIR or node.args[1].size == 1:
            return sizes[0] * _of_operand(ONE / node.args[1])
        case "power":
            return power(sizes[0], node.data[0])
        case "collect":
            return sizes[0] * (node.args[0].size // node.size)
        case op if op in ("neg", "abs", *REARRANGEMENTS):
            return sizes[0]
    return None
