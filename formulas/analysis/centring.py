"""Centring: a_i - b_j = (a_i - c) - (b_j - c). With c near both points, an expansion cancels far fewer digits.

The centre c is a statistic, the median of some columns' b, and any value of it leaves the formula the same. An engine
samples all the columns for it, or those of each cell (docs/cells.md). The pass acts at the subtraction that the user
wrote, where direct evaluation is exact too.
"""

from functools import lru_cache
from typing import NamedTuple

from ..graph import COLUMN, PAIR, PARAMETER, STATISTICS, ZERO, Node, rewrite, walk


class _Sides(NamedTuple):
    """A vector that equals row - column. The parameters count with the row, and a side that is absent is None."""

    row: Node | None
    column: Node | None


@lru_cache(maxsize=1024)
def centred(vector: Node) -> Node:
    """The vector, with every difference of a row's and a column's features taken about a centre.

    The pair's scalars are left as they are: each sum over features is centred by itself.
    """

    def is_operand(node: Node) -> bool:
        return node.axes != PAIR or node.size < vector.size or not node.args

    new: dict[Node, Node] = {}
    sides: dict[Node, _Sides | None] = {}
    for node in walk([vector], stop=is_operand):
        if is_operand(node):
            new[node], sides[node] = node, _of_operand(node)
            continue
        new[node] = node.with_args(*(new[arg] for arg in node.args))
        sides[node] = found = _combined(node, [sides[arg] for arg in node.args])
        if node.op in ("add", "sub") and found and found.row and found.column:
            new[node], sides[node] = _about_a_centre(found.row, found.column)
    return new[vector]


def is_centred_difference(node: Node) -> bool:
    """Whether the node is (a - c) - (b - c), as `centred` writes it."""
    return node.op == "sub" and node.axes == PAIR and all(map(_is_less_a_centre, node.args))


def uncentred(side: Node) -> Node:
    """A hoisted formula with all its centres at 0."""
    return rewrite([side], lambda node: node.args[0] if _is_less_a_centre(node) else node)[0]


def moving_with_centres(roots: list[Node]) -> set[Node]:
    """The nodes under the roots that change with a centre. Other statistics are the same for every centre."""
    moving = set[Node]()
    for node in walk(roots, stop=lambda node: node.op in STATISTICS):
        if node.op == "median" or (node.op not in STATISTICS and not moving.isdisjoint(node.args)):
            moving.add(node)
    return moving


def centre_of(column: Node) -> Node:
    return Node("median", (column,), (), column.size, PARAMETER)


def _is_less_a_centre(node: Node) -> bool:
    return node.op == "sub" and node.args[1].op == "median"


def _of_operand(node: Node) -> _Sides | None:
    if node.axes == PAIR:
        return None
    return _Sides(None, _negated(node)) if node.axes == COLUMN else _Sides(None if node is ZERO else node, None)


def _combined(node: Node, args: list[_Sides | None]) -> _Sides | None:
    """The node's sides, from those of its arguments. None if a term of it depends on both i and j."""
    first, last = args[0], args[-1]
    if first is None or last is None:
        return None
    match node.op:
        case "neg":
            return _Sides(*(side and _negated(side) for side in first))
        case "add":
            return _Sides(*map(_sum, first, last))
        case "sub":
            return _Sides(*map(_sum, first, (side and _negated(side) for side in last)))
        case "mul" | "strong_mul" | "div" | "strong_div" if node.args[1].axes == PARAMETER:
            return _scaled(first, node.op.removeprefix("strong_"), node.args[1])
        case "mul" | "strong_mul" if node.args[0].axes == PARAMETER:
            return _scaled(last, "mul", node.args[0])
    return None


def _scaled(sides: _Sides, op: str, parameter: Node) -> _Sides:
    return _Sides(*(side and (side * parameter if op == "mul" else side / parameter) for side in sides))


def _about_a_centre(row: Node, column: Node) -> tuple[Node, _Sides]:
    """row - column about a centre, and its new sides. x - y and y - x share one difference, and so one product."""
    is_negated = row.op == "neg"
    a, b = (_negated(row), _negated(column)) if is_negated else (row, column)
    a, b = a - centre_of(b), b - centre_of(b)
    return (-(a - b), _Sides(-a, -b)) if is_negated else (a - b, _Sides(a, b))


def _sum(a: Node | None, b: Node | None) -> Node | None:
    if a is None or b is None:
        return a or b
    return -(a.args[0] + _negated(b)) if a.op == "neg" else a + b


def _negated(node: Node) -> Node:
    return node.args[0] if node.op == "neg" else -node
