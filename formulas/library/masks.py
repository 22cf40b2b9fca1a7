"""Masks, which are formulas whose values are 0 or 1, and the logic on them."""

from collections.abc import Collection

from ..graph import ONE, REARRANGEMENTS, ZERO, Node, walk
from ..operations import compared_sides, dot, equal, less
from .functions import unequal
from .tensors import lookup


def is_mask(formula: Node, bools: Collection[int] = ()) -> bool:
    """Whether the formula's operations show it to be 0 or 1. `bools` numbers the variables that hold bool data."""
    parts = [formula]
    seen = {formula}
    for node in parts:
        operands = _mask_if_these_are(node, bools)
        if operands is None:
            return False
        parts += set(operands) - seen
        seen.update(operands)
    return True


def _mask_if_these_are(node: Node, bools: Collection[int]) -> tuple[Node, ...] | None:
    """The nodes that must be masks for this one to be, or None if it need not be one even then."""
    match node.op, node.args:
        case ("less" | "equal", _):
            return ()
        case "add", _ if compared_sides(node):
            return ()
        case "add", (_, b) if b.op == "pad" and _is_concatenation(node):
            return node.args
        case "sub", (a, b) if a is ONE:
            return (b,)
        case "neg", (a,) if a.op == "minimum" and all(arg.op == "neg" for arg in a.args):  # a maximum
            return tuple(arg.args[0] for arg in a.args)
        case "where", (_, yes, no):
            # The NaN of a bad index must not reach what relies on 0 or 1, so only bool data's logic takes a table.
            return (found.table,) if bools and (found := lookup(node)) else (yes, no)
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
    """`a | b`: the logical or of two masks if one is a scalar, and otherwise the dot product."""
    is_logic = 1 in (a.size, b.size) and is_mask(a, bools) and is_mask(b, bools)
    return logical_or(a, b) if is_logic else dot(a, b)
