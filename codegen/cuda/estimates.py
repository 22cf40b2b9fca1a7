"""A plan's estimates in terms of what the tensor cores give: the dot products of packed, scaled points."""

import math
from collections.abc import Iterable
from functools import lru_cache, reduce

from ...formulas.accuracy.bounds import lower_bound, slacks
from ...formulas.accuracy.errors import Accuracy, has_features_below, is_in_range
from ...formulas.accuracy.intervals import Interval
from ...formulas.accuracy.review import review
from ...formulas.accuracy.screening import is_positive, screen
from ...formulas.analysis.lowering import lowered, with_hoisted_reciprocals, with_last_product_apart
from ...formulas.analysis.plan import Plan, per_pair, product_value
from ...formulas.analysis.precisions import Precision
from ...formulas.analysis.rewrites import only_exponential
from ...formulas.analysis.separation import Product, nan_unless_finite
from ...formulas.graph import COLUMN, ONE, PAIR, ZERO, Node, apply, substitute, supplied, walk
from ...formulas.operations import NAN, less, plus, where
from .packing import integer_side, scale_of, second_product

_LONGEST_REVIEW = 768  # nodes: a longer one takes seconds to compile, and about as long to run as the repairs


@lru_cache(maxsize=1024)
def from_packed(plan: Plan, accuracy: Accuracy, real_bytes: int) -> tuple[Node, ...]:
    """The value, the weight, and the tests of the screen, which must all hold for the two to be trusted.

    Under a second product, the weight is that product's scale. For the smallest values, the value is a lower bound or
    a threshold's margin over it, and there are no tests.
    """
    if plan.reduction.kind == "smallest":
        ends = [_ends(_dot(n), product, plan.precision) for n, product in enumerate(plan.products)]
        low = _with_quick_roots(lower_bound(plan, ends)) if ends else plan.estimates[0]
        return low if plan.keeps_one else _margin(low, supplied("threshold", len(ends) + len(plan.tiled), PAIR)), ONE
    second, (limits, conditions, exact) = second_product(plan), screen(plan, accuracy)
    if ZERO in conditions:
        return _as_terms(plan, (*substitute(plan.estimates, _values(plan)), ZERO), real_bytes)
    # A column that fails a condition makes its first product NaN, which costs its pairs no test of their own.
    of_columns = [where(test, 0, NAN) for test in conditions if test.axes == COLUMN and plan.products]
    of_rows = [test for test in conditions if not test.axes & COLUMN]
    values, tests = {}, [test for test in conditions if test.axes == PAIR or (test.axes == COLUMN and not of_columns)]
    if plan.tiled:
        tests.append(apply("equal", product_value(0), product_value(0)))  # NaN marks a tile's padding
    for index, (product, own) in enumerate(zip(plan.products, limits, strict=True)):
        dot, stand_in = _dot(index), product_value(index)
        poison = reduce(plus, of_columns, second.poison if second else ZERO) if index == 0 else ZERO
        found = product.is_distance and real_bytes == 4 and only_exponential(plan.estimates, stand_in)
        if product.trusts_zero:  # its test is on the packed product
            row_limit, column_limit = (_range_limit(side, plan.precision) for side in (product.left, product.right))
            row_limit, of_rows = reduce(lambda limit, test: where(test, limit, NAN), of_rows, row_limit), []
            tests.append(less(row_limit + plus(column_limit, poison), apply("abs", dot)))
            values[stand_in] = _value(dot, product, ZERO)
        elif found:
            gain = found[1] * (1 / math.log(2))  # goes into the tables, which spares each pair a multiplication
            exponent = _distance(dot, product, poison, gain)
            values[found[0]] = apply("exp2", exponent)
            tests += [less(limit * apply("abs", gain), apply("abs", exponent)) for limit in own]
        else:
            value = values[stand_in] = (_distance if product.is_distance else _value)(dot, product, poison)
            tested = value if is_positive(product) else apply("abs", value)
            tests += [less(limit, tested) for limit in own] or [apply("equal", value, value)]
    values = _values(plan) | values
    roots = substitute((*plan.estimates, *tests, *of_rows), values)
    return _as_terms(plan, roots, real_bytes, exact and substitute(exact, values))


@lru_cache(maxsize=1024)
def unscreened(plan: Plan, real_bytes: int) -> tuple[Node, ...]:
    """The value and the weight alone, for a review. Under a second product, the value."""
    value, weight = _as_terms(plan, substitute(plan.estimates, _values(plan)), real_bytes)
    return value, ONE if plan.factor else weight


def _as_terms(
    plan: Plan, roots: tuple[Node, ...], real_bytes: int, exact: Iterable[Node] | None = None
) -> tuple[Node, ...]:
    kind, second = plan.reduction.kind, second_product(plan)
    if second:
        roots = roots[0], second.scale, *roots[2:]
    roots = with_hoisted_reciprocals(lowered(roots, kind, real_bytes, exact=exact))
    return roots if second else with_last_product_apart(roots, kind)


@lru_cache(maxsize=1024)
def reviewed(plan: Plan, accuracy: Accuracy, real_bytes: int) -> tuple[Node, ...]:
    """The review's excess, worth and tests (formulas/accuracy/review.py), from packed products. Empty if there is no review."""
    if plan.reduction.kind == "smallest" or not plan.products or not plan.precision.keeps_the_contract:
        return ()
    excess, worth, tests, exact = review(plan, accuracy)
    roots = substitute((excess, worth, *tests), _values(plan))
    roots = with_hoisted_reciprocals(lowered(roots, "sum", real_bytes, exact=substitute(exact, _values(plan))))
    return roots if len(per_pair(roots)) <= _LONGEST_REVIEW else ()


def _dot(index: int) -> Node:
    return supplied("dot", index, PAIR)


def _values(plan: Plan) -> dict[Node, Node]:
    second = second_product(plan)
    return {
        product_value(n): (_distance if product.is_distance else _value)(
            _dot(n), product, second.poison if second and n == 0 else ZERO
        )
        for n, product in enumerate(plan.products)
    }


def _with_quick_roots(bound: Node) -> Node:
    """Takes approximate roots in a search's bound: intervals.py has widened them by more than their error."""
    varying, roots = set[Node](), []
    for node in walk([bound]):
        if node.op == "supplied" or not varying.isdisjoint(node.args):
            varying.add(node)
            roots += [node] * (node.op == "sqrt")
    quick: dict[Node, Node] = {}
    for root in roots:
        quick[root] = apply("quick_sqrt", *substitute(root.args, quick))
    return substitute([bound], quick)[0]


def _ends(dot: Node, product: Product, precision: Precision) -> Interval:
    """The product less and plus its slack, each in two fused multiply-adds."""
    sides = product.left, product.right
    row_scale, column_scale = (integer_side(side)[1] if precision.is_integer else scale_of(side) for side in sides)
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
    unpacked = dot * scale_of(product.right) * scale_of(product.left)
    return plus(plus(unpacked, product.row), plus(product.column, poison))


def _distance(dot: Node, product: Product, poison: Node, gain: Node = ONE) -> Node:
    """Times `gain`, in two fused multiply-adds. |a|² over the scale of a cannot overflow."""
    row_scale, column = scale_of(product.left), plus(product.column, poison)
    inner = apply("fma", dot, scale_of(product.right), product.row / row_scale)
    if gain is ONE:
        return apply("fma", inner, row_scale, column)
    return apply("fma", inner, row_scale * gain, nan_unless_finite(column * gain))


def _range_limit(side: Node, precision: Precision) -> Node:
    """A point's share of the limit on a packed product that cannot cancel more than the formula as written.

    It is negative unless some feature is so far below the largest that it loses bits to fp16's range. Each such
    feature is off by 2^-25 at most, against one of 2^15. A point whose products could leave the range of its type
    has the limit NaN.
    """
    smallest, reach = 2.0**-3 if precision.planes == 2 else 2.0**-14, 2.0 ** (480 if precision.format == "f64" else 48)
    loses_bits = has_features_below(side, scale_of(side) * smallest)
    return where(is_in_range(side, reach), where(loses_bits, 2.0**12 * side.size, -1), NAN)
