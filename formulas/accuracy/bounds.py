"""Lower bounds on a formula, from products that are only roughly right. docs/neighbours.md derives them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from ..analysis.plan import Plan, product_value
from ..analysis.precisions import Precision
from ..analysis.separation import Product
from ..graph import ONE, PAIR, Node, apply, rewrite, substitute, supplied, walk
from ..library.norms import largest_magnitude
from ..operations import NAN, less, row_and_column, sign, where
from .enclosures import enclosure
from .intervals import Interval

_UNDERFLOW_SLACK = 2.0**-120  # far more than all that float32's subnormal numbers can lose
_INVERTIBLE = 2.0**60  # two numbers within this factor of 1 have a normal product, and so have their reciprocals


def slacks(product: Product, precision: Precision) -> tuple[Node, Node]:
    """A row's and a column's share of the most by which the product may differ from direct evaluation."""
    features = product.left.size
    sides = 0.5 if product.is_distance else 1.0  # |left| |right| is at most this share of row_size + column_size
    error = sides * precision.product_error(features) + precision.evaluation_error(features)
    row, column = (size * error for size in (product.row_size, product.column_size))
    if not product.is_distance:
        return row + _UNDERFLOW_SLACK, column
    # A point at the centre is exactly 0 and cannot underflow, so its copies get no slack.
    row_floor, column_floor = (less(0, largest_magnitude(side)) for side in (product.left, product.right))
    return row + row_floor * _UNDERFLOW_SLACK, column + column_floor * _UNDERFLOW_SLACK


def value_bounds(plan: Plan, products: Sequence[Interval]) -> Interval:
    """Formulas that enclose what direct evaluation gives, while each product lies in its interval; or NaN."""
    (value,) = rewrite(plan.estimates[:1], _by_reciprocals)
    return enclosure(value, {product_value(index): ends for index, ends in enumerate(products)})


@lru_cache(maxsize=1024)
def with_lower_bound(plan: Plan) -> Plan:
    """The plan whose estimate is a lower bound of the value.

    Each product's slack moves into its row and column terms, so the engine computes an end of the product's interval. A
    distance still counts as one only if that is the lower end.
    """
    ends = [Interval(supplied("low", n, PAIR), supplied("high", n, PAIR)) for n in range(len(plan.products))]
    bound = value_bounds(plan, ends).low
    used = set(walk([bound]))
    products = []
    values: dict[Node, Node] = {}
    for index, (product, (low, high)) in enumerate(zip(plan.products, ends, strict=True)):
        row, column = slacks(product, plan.precision)
        op = "sub" if low in used else "add"
        value = product_value(index)
        row_end, column_end = apply(op, product.row, row), apply(op, product.column, column)
        products.append(
            replace(product, row=row_end, column=column_end, is_distance=product.is_distance and low in used)
        )
        values |= {low: value, high: value + row * 2 + column * 2} if low in used else {high: value}
    return replace(plan, products=tuple(products), estimates=(*substitute([bound], values), ONE))


def _by_reciprocals(node: Node) -> Node:
    """p / (r_i · c_j) = p · (1 / r_i) (1 / c_j), for a multiple p of a product, whose slack covers the roundings.

    A single hoisted divisor becomes a multiplication by its reciprocal too.
    """
    if node.op != "div":
        return node
    multiple, divisor = node.args
    paired = [arg for arg in (multiple.args if multiple.op in ("mul", "neg") else [multiple]) if arg.axes == PAIR]
    if [arg.op for arg in paired] != ["supplied"]:
        return node
    if divisor.axes != PAIR:
        return multiple * (_reciprocal(abs(divisor)) * sign(divisor))
    if divisor.op != "mul" or not row_and_column(divisor):
        return node
    return multiple * apply("mul", *map(_reciprocal, divisor.args))


def _reciprocal(value: Node) -> Node:
    """1 / value, or NaN unless the value is positive and moderate. With a known sign, one end of a product suffices."""
    return abs(where(less(1 / _INVERTIBLE, value) * less(value, _INVERTIBLE), ONE / value, NAN))
