"""A plan's estimates in terms of what the tensor cores give: the dot products of packed, scaled points."""

import math
from typing import NamedTuple

from ..formulas.bounds import lower_bound, slacks
from ..formulas.graph import ONE, PAIR, PARAMETER, ZERO, Node, apply, fold, spread, substitute, supplied
from ..formulas.intervals import Interval
from ..formulas.operations import NAN, less, where
from ..formulas.plan import Plan, product_value
from ..formulas.precisions import Precision
from ..formulas.rewrites import only_exponential
from ..formulas.separation import Product, nan_unless_finite

_TOP = 2.0**14  # a packed point's largest feature is at least this, and less than twice it (kernels/formats.cuh)
_SCALABLE = 2.0**110


class SecondProduct(NamedTuple):
    """A factor's right side as it is packed, what multiplies each of its columns, and its other sides to match."""

    packed: Node
    scale: Node
    poison: Node  # NaN for a column that cannot be packed, and else 0
    left: Node
    row: Node


def packed(side: Node, precision: Precision) -> Node:
    return _integer_side(side)[0] if precision.is_integer else side * (ONE / _scale(side))


def _integer_side(side: Node) -> tuple[Node, ...]:
    """A variable, and the constant that multiplies it."""
    return side.args or (side, ONE)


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
        where(fits, packed(right, plan.precision) if is_scaled else right, 0),
        where(fits, _scale(right) * _TOP, 0) if is_scaled else ONE,
        where(fits, 0, NAN),
        spread(left, right.size),
        spread(plan.factor.row, right.size),
    )


def second_format(plan: Plan) -> str:
    """Scaling gives fp16 the range of the other formats, and it has their bits at least."""
    return "f64" if plan.precision.format == "f64" else "f16"


def from_packed(plan: Plan, caution: float, real_bytes: int) -> tuple[Node, ...]:
    """The value, the weight, and the tests that must all hold for the two to be trusted.

    Under a second product, the weight is that product's scale. `caution` multiplies the limits of cancellation.
    For the smallest values, the value is a lower bound or a threshold's margin over it, and there are no tests.
    """
    if plan.reduction.kind == "smallest":
        ends = [_ends(supplied("dot", n, PAIR), product, plan.precision) for n, product in enumerate(plan.products)]
        low = lower_bound(plan, ends) if ends else plan.estimates[0]
        return low if plan.keeps_one else _margin(low, supplied("threshold", len(ends) + len(plan.tiled), PAIR)), ONE
    second, values = second_product(plan), {}
    tests = [apply("equal", product_value(0), product_value(0))] if plan.tiled else []  # NaN marks a tile's padding
    for index, product in enumerate(plan.products):
        poison = second.poison if second and index == 0 else ZERO
        dot, stand_in = supplied("dot", index, PAIR), product_value(index)
        limit = product.row_limit * caution
        if product.trusts_zero:  # its test is on the packed product
            column_limit = _plus(_range_limit(product.right, plan.precision), poison)
            limit, tested = _range_limit(product.left, plan.precision) + column_limit, apply("abs", dot)
            values[stand_in] = _value(dot, product, ZERO)
        elif not product.is_distance:
            values[stand_in] = _value(dot, product, poison)
            limit, tested = limit * product.column_limit, apply("abs", values[stand_in])
        elif real_bytes == 4 and (found := only_exponential(plan.estimates, stand_in)):
            gain = found[1] * (1 / math.log(2))  # goes into the tables, which spares each pair a multiplication
            exponent = _distance(dot, product, poison, gain)
            values[found[0]] = apply("exp2", exponent)
            limit, tested = limit * apply("abs", gain), apply("abs", exponent)
        else:
            tested = values[stand_in] = _distance(dot, product, poison, ONE)
        tests.append(less(limit, tested))
    value, weight = substitute(plan.estimates, values)
    return value, second.scale if second else weight, *tests


def _ends(dot: Node, product: Product, precision: Precision) -> Interval:
    """The product less and plus its slack, each in two fused multiply-adds."""
    sides = product.left, product.right
    row_scale, column_scale = (_integer_side(side)[1] if precision.is_integer else _scale(side) for side in sides)
    row_slack, column_slack = slacks(product, precision)

    def end(op: str) -> Node:
        inner = apply("fma", dot, row_scale, nan_unless_finite(apply(op, product.column, column_slack) / column_scale))
        return apply("fma", inner, column_scale, apply(op, product.row, row_slack))

    return Interval(end("sub"), end("add"))


def _margin(low: Node, threshold: Node) -> Node:
    """threshold - low. Where that is an end of a product, the threshold joins its row's term."""
    if low.op == "fma":
        return apply("fma", -low.args[0], low.args[1], threshold - low.args[2])
    if low.op == "neg" and (high := low.args[0]).op == "fma":
        return apply("fma", *high.args[:2], threshold + high.args[2])
    return threshold - low


def _value(dot: Node, product: Product, poison: Node) -> Node:
    return _plus(_plus(dot * _scale(product.right) * _scale(product.left), product.row), _plus(product.column, poison))


def _distance(dot: Node, product: Product, poison: Node, gain: Node) -> Node:
    """Times `gain`, in two fused multiply-adds. |a|² over the scale of a cannot overflow."""
    row_scale, column = _scale(product.left), _plus(product.column, poison)
    inner = dot * _scale(product.right) + product.row / row_scale
    return inner * row_scale + column if gain is ONE else inner * (row_scale * gain) + nan_unless_finite(column * gain)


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
    return where(is_in_range, where(loses_bits, 2.0**12 * side.size, -1), NAN)


def _plus(value: Node, term: Node) -> Node:
    return value if term is ZERO else value + term


def _largest(side: Node) -> Node:
    return fold("max", apply("abs", side))


def _scale(side: Node) -> Node:
    """A point is its packed line times this power of two."""
    return apply("scale", _largest(side))
