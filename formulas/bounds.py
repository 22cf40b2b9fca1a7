"""Lower bounds on a formula, from products that are only roughly right. docs/neighbours.md derives them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from .graph import COLUMN, ONE, PAIR, ROW, ZERO, Node, apply, rewrite
from .intervals import Interval, enclosure
from .operations import less, where
from .plan import Plan, product_value
from .precisions import Precision
from .separation import Product

_UNDERFLOW = 2.0**-120  # far more than all that float32's subnormal numbers can lose
_INVERTIBLE = 2.0**60  # two numbers within this factor of 1 have a normal product, and so have their reciprocals


def slacks(product: Product, precision: Precision) -> tuple[Node, Node]:
    """A row's and a column's share of the most by which the product may differ from direct evaluation."""
    features = product.left.size
    sides = 0.5 if product.is_distance else 1.0  # |left| |right| is at most this share of the sizes
    error = sides * precision.product_error(features) + precision.evaluation_error(features)
    return product.row_size * error + _UNDERFLOW, product.column_size * error


def lower_bound(plan: Plan, products: Sequence[Interval]) -> Node:
    """At most what direct evaluation gives, wherever each product lies in its interval; or NaN."""
    (value,) = rewrite(plan.estimates[:1], _by_reciprocals)
    return enclosure(value, {product_value(index): ends for index, ends in enumerate(products)}).low


@lru_cache(maxsize=1024)
def bounded(plan: Plan) -> Plan:
    """The plan whose estimate is that lower bound."""
    products = []
    for index, product in enumerate(plan.products):
        row, column = slacks(product, plan.precision)
        products.append(Interval(product_value(index) - (row + column), product_value(index) + (row + column)))
    return replace(plan, estimates=(lower_bound(plan, products), ONE))


def _by_reciprocals(node: Node) -> Node:
    """p / (r_i · c_j) = p · (1 / r_i) (1 / c_j), for a multiple p of a product, whose slack covers the roundings."""
    if node.op != "div" or node.args[1].op != "mul" or {arg.axes for arg in node.args[1].args} != {ROW, COLUMN}:
        return node
    multiple, divisor = node.args
    paired = [arg for arg in (multiple.args if multiple.op == "mul" else [multiple]) if arg.axes == PAIR]
    if [arg.op for arg in paired] != ["supplied"]:
        return node
    return multiple * apply("mul", *map(_reciprocal, divisor.args))


def _reciprocal(value: Node) -> Node:
    """Unknown unless it is positive, so that one end of the product is enough."""
    return apply("abs", where(less(1 / _INVERTIBLE, value) * less(value, _INVERTIBLE), ONE / value, ZERO / ZERO))
