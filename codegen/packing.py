"""How a point is scaled for the tensor cores."""

from ..formulas.graph import ONE, Node, apply
from ..formulas.norms import largest_magnitude
from ..formulas.precisions import Precision


def packed(side: Node, precision: Precision) -> Node:
    return integer_side(side)[0] if precision.is_integer else side * (ONE / scale_of(side))


def integer_side(side: Node) -> tuple[Node, ...]:
    """A variable, and the constant that multiplies it."""
    return side.args or (side, ONE)


def scale_of(side: Node) -> Node:
    """A point is its packed line times this power of two."""
    return apply("scale", largest_magnitude(side))
