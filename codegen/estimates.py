"""A plan's estimates in terms of what the tensor cores give: the dot products of packed, scaled points."""

from typing import NamedTuple

from ..formulas.graph import ONE, PAIR, PARAMETER, ZERO, Node, apply, fold, spread, substitute, supplied
from ..formulas.operations import less, where
from ..formulas.plan import Plan, product_value
from ..formulas.precisions import Precision
from ..formulas.separation import Product

_TOP = 2.0**14  # a packed point's largest feature is at least this, and less than twice it (kernels/formats.cuh)
_SCALABLE = 2.0**110
_NAN = ZERO / ZERO


class SecondProduct(NamedTuple):
    """A factor's right side as it is packed, what multiplies each of its columns, and its other sides to match."""

    packed: Node
    scale: Node
    poison: Node  # NaN for a column that cannot be packed, and else 0
    left: Node
    row: Node


class Estimates(NamedTuple):
    """Under a second product, the weight is that product's scale."""

    unpacked: tuple[Node, ...]  # of each dot product: what the terms take in its place
    terms: tuple[Node, ...]  # the value, the weight, and the tests that must all hold for the two to be trusted


def packed(side: Node) -> Node:
    return side * (ONE / _scale(side))


def second_product(plan: Plan) -> SecondProduct | None:
    """Each feature is brought to a typical size of 1, and then each column to the top of fp16's range."""
    if plan.factor is None:
        return None
    left, right, is_scaled = plan.factor.left, plan.factor.right, plan.precision.format != "f64"
    if is_scaled:
        typical = Node("balance", (ONE / right, right), (), right.size, PARAMETER)
        left, right = left * typical, right * (ONE / typical)
    fits = less(_largest(right), _SCALABLE)
    return SecondProduct(
        where(fits, packed(right) if is_scaled else right, 0),
        where(fits, _scale(right) * _TOP, 0) if is_scaled else ONE,
        where(fits, 0, _NAN),
        spread(left, right.size),
        spread(plan.factor.row, right.size),
    )


def from_packed(plan: Plan, caution: float = 1) -> Estimates:
    """`caution` multiplies the limits of cancellation."""
    second = second_product(plan)
    unpacked, values, tests = [], {}, []
    for index, product in enumerate(plan.products):
        poison = second.poison if second and index == 0 else ZERO
        dot, given = supplied("dot", index, PAIR), supplied("unpacked", index, PAIR)
        if product.trusts_zero:  # its test is on the packed product
            limit = _range_limit(product.left, plan.precision) + _plus(
                _range_limit(product.right, plan.precision), poison
            )
            unpacked.append(dot)
            values[product_value(index)] = _value(given, product, ZERO)
        else:
            limit = product.row_limit * caution
            limit = limit if product.is_distance else limit * product.column_limit
            unpacked.append(_value(dot, product, poison))
            values[product_value(index)] = given
        tests.append(less(limit, given if product.is_distance else apply("abs", given)))
    value, weight = substitute(plan.estimates, values)
    tests = [] if plan.reduction.kind == "smallest" else tests
    return Estimates(tuple(unpacked), (value, second.scale if second else weight, *tests))


def _value(dot: Node, product: Product, poison: Node) -> Node:
    value, row_scale = dot * _scale(product.right), _scale(product.left)
    if product.is_distance:  # two fused multiply-adds; |a|² over the scale of a cannot overflow
        return (value + product.row / row_scale) * row_scale + _plus(product.column, poison)
    return _plus(_plus(value * row_scale, product.row), _plus(product.column, poison))


def _range_limit(side: Node, precision: Precision) -> Node:
    """A point's share of the limit on a packed product that cannot cancel more than the formula as written.

    It is negative unless some feature is so far below the largest that it loses bits to fp16's range. Each such
    feature is off by 2^-25 at most, against one of 2^15. A point whose products could leave the range of its type
    has the limit NaN.
    """
    smallest, reach = 2.0**-3 if precision.planes == 2 else 2.0**-14, 2.0 ** (480 if precision.format == "f64" else 48)
    size, largest = apply("abs", side), _largest(side)
    loses_bits = fold("max", less(0, size) * less(size, _scale(side) * smallest))
    is_in_range = less(largest, reach) * (less(1 / reach, largest) + apply("equal", largest, 0))
    return where(is_in_range, where(loses_bits, 2.0**12 * side.size, -1), _NAN)


def _plus(value: Node, term: Node) -> Node:
    return value if term is ZERO else value + term


def _largest(side: Node) -> Node:
    return fold("max", apply("abs", side))


def _scale(side: Node) -> Node:
    """A point is its packed line times this power of two."""
    return apply("scale", _largest(side))
