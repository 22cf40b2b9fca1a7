"""Masks, which are formulas whose values are 0 or 1, and the logic on them."""

from collections.abc import Collection

from ..graph import ONE, REARRANGEMENTS, ZERO, Node, walk
from ..operations import dot, equal, less
from .functions import unequal


def is_mask(formula: Node, bools: Collection[int] = ()) -> bool:
    """As far as its operations tell. `bools` numbers the variables that hold bool data."""
    parts, seen = [formula], {formula}
    for node in parts:
        operands = _mask_if_these_are(node, bools)
        if operands is None:
            return False
        parts += set(operands) - seen
        seen.update(operands)
    return True


def _mask_if_these_are(node: Node, bools: Collection[int]) -> tuple[Node, ...] | None:
    first, last = node.args[:1], node.args[-1:]
    match node.op, [arg.op for arg in node.args]:
        case ("less" | "equal", _):
            return ()
        case "add", ["less", "equal"] if first[0].args == last[0].args:  # at most
            return ()
        case "add", [_, "pad"] if _is_concatenation(node):
            return node.args
        case "sub", _ if first == (ONE,):
            return last
        case "neg", ["minimum"] if all(arg.op == "neg" for arg in first[0].args):  # a maximum
            return tuple(arg.args[0] for arg in first[0].args)
        case "where", _:
            return node.args[1:]
        case op, _ if op in ("mul", "minimum", "min", "max", *REARRANGEMENTS) and op != "collect":
            return node.args
    is_bool = node.op == "variable" and node.data[0] in bools
    return () if is_bool or node in (ZERO, ONE) else None


def _is_concatenation(node: Node) -> bool:
    pieces = [part for part in walk([node], stop=lambda part: part.op != "add") if part.op != "add"]
    return all(piece.op == "pad" for piece in pieces) and sum(piece.args[0].size for piece in pieces) == node.size


def _truth(a: Node) -> Node:
    return a if is_mask(a) else unequal(a, ZERO)


def logical_and(a: Node, b: Node) -> Node:
    return _truth(a) * _truth(b)


def logical_or(a: Node, b: Node) -> Node:
    return less(0, _truth(a) + _truth(b))


def logical_xor(a: Node, b: Node) -> Node:
    return unequal(_truth(a), _truth(b))


def logical_not(a: Node) -> Node:
    return equal(a, 0)


def or_else_dot(a: Node, b: Node, bools: Collection[int] = ()) -> Node:
    """`a | b`. Between two vectors it is always the dot product, which for masks counts."""
    is_logic = 1 in (a.size, b.size) and is_mask(a, bools) and is_mask(b, bools)
    return logical_or(a, b) if is_logic else dot(a, b)
