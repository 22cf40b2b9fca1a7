"""The common operations on nodes, which the table of primitives and every pass build their formulas from."""

import math
from collections.abc import Iterable
from functools import reduce
from typing import TypeVar

from .graph import COLUMN, ONE, ROW, ZERO, Node, apply, collect, fold, spread

NAN = ZERO / ZERO
INFINITY = ONE / ZERO

_Key = TypeVar("_Key")


def less(a: Node | float, b: Node | float) -> Node:
    """1 where a < b, and 0 elsewhere."""
    return apply("less", a, b)


def equal(a: Node, b: Node | float) -> Node:
    return apply("equal", a, b)


def at_most(a: Node, b: Node) -> Node:
    return less(a, b) + equal(a, b)


def compared_sides(node: Node) -> tuple[Node, ...]:
    """The a and b of a node that is `less(a, b)` or `at_most(a, b)`. Empty for any other."""
    if node.op == "add" and node.args[0].op == "less" and node is at_most(*node.args[0].args):
        return node.args[0].args
    return node.args if node.op == "less" else ()


def row_and_column(node: Node) -> tuple[Node, Node] | None:
    """The node's two arguments, the row's first, if one depends on i alone and the other on j alone."""
    by_axes = {arg.axes: arg for arg in node.args}
    return (by_axes[ROW], by_axes[COLUMN]) if len(node.args) == 2 and by_axes.keys() == {ROW, COLUMN} else None


def where(test: Node, a: Node | float, b: Node | float) -> Node:
    """a where the test is not 0, and b elsewhere."""
    return apply("where", test, a, b)


def plus(a: Node, b: Node) -> Node:
    """a + b, with no node for an addition of the constant 0."""
    return b if a is ZERO else a if b is ZERO else a + b


def times(a: Node, b: Node) -> Node:
    """a · b, with no node for a multiplication by the constant 1."""
    return b if a is ONE else a if b is ONE else a * b


def sums_by_key(terms: Iterable[tuple[_Key, Node]]) -> dict[_Key, Node]:
    """For each key, the sum of the nodes that come with it."""
    sums: dict[_Key, Node] = {}
    for key, term in terms:
        sums[key] = sums[key] + term if key in sums else term
    return sums


def strong_mul(first: Node, *others: Node) -> Node:
    """A product that is 0 if any factor is, even if another is inf or NaN."""

    def multiply(a: Node, b: Node) -> Node:
        return b if a is ONE else apply("mul" if _is_ordinary(a) or _is_ordinary(b) else "strong_mul", a, b)

    return reduce(multiply, others, first)


def strong_div(a: Node, b: Node) -> Node:
    """A quotient that is 0 if a is 0 or b is infinite, whatever the other is."""
    return apply("div" if _is_ordinary(b) else "strong_div", a, b)


def _is_ordinary(node: Node) -> bool:
    """Whether the node is a finite constant other than 0, beside which a strong zero changes nothing."""
    return node.op == "constant" and 0 < abs(node.data[0]) < math.inf


def binade(*values: Node) -> Node:
    """The power of two at or below the values' largest magnitude. Dividing by it is exact, and brings that into [1, 2).

    It is 1 for 0, and is clamped so that both it and its reciprocal are normal numbers.
    """
    return apply("binade", reduce(lambda a, b: -apply("minimum", -abs(a), -abs(b)), values))


def power(base: Node, exponent: int) -> Node:
    if exponent < 0:
        return ONE / power(base, -exponent)
    if exponent == 0:
        return spread(ONE, base.size)
    return base if exponent == 1 else apply("power", base, data=(exponent,))


def is_square(node: Node) -> bool:
    """Whether the node is `power(a, 2)`."""
    return node.op == "power" and node.data == (2,)


def base_of_square(node: Node) -> Node | None:
    """The a of a node that is a² or a · a, or None for any other."""
    return node.args[0] if is_square(node) or (node.op == "mul" and node.args[0] is node.args[1]) else None


def sign(a: Node) -> Node:
    return less(0, a) - less(a, 0)


def step(a: Node) -> Node:
    return where(less(a, 0), 0, 1)


def relu(a: Node) -> Node:
    return where(less(a, 0), 0, a)


def clamp(a: Node, low: Node, high: Node) -> Node:
    return where(less(a, low), low, where(less(high, a), high, a))


def dot(a: Node, b: Node) -> Node:
    if a.size != b.size:
        raise ValueError(f"a dot product needs vectors of one size, got {a.size} and {b.size}")
    return fold("sum", a * b)


def squared_norm(a: Node) -> Node:
    return fold("sum", power(a, 2))


def norm(a: Node) -> Node:
    return apply("sqrt", squared_norm(a))


def normalize(a: Node) -> Node:
    return a * apply("rsqrt", squared_norm(a))


def quadratic_form(a: Node, weights: Node) -> Node:
    """aᵀ W a, where the weights W are a scalar, a diagonal, or a whole matrix flattened by rows."""
    if weights.size == 1:
        return weights * squared_norm(a)
    if weights.size == a.size:
        return fold("sum", weights * power(a, 2))
    if weights.size == a.size**2:
        return dot(a, collect(weights * spread(a, weights.size), a.size, a.size))
    raise ValueError(
        f"the weights of a vector of size {a.size} have size 1, {a.size} or {a.size**2}, not {weights.size}"
    )
