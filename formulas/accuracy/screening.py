"""The first test of a pair's estimate, in about one comparison: whether its product is too small for this formula.

A product's error is absolute, so it is felt most where the product is small. From the formula's sensitivity, each row
gets the least product at which its terms keep their tolerance. Wide kernels get next to none. Pairs that fail are
evaluated as written, unless they are many: a review (review.py) then excuses those that cannot be felt.
"""

from functools import lru_cache, reduce
from operator import mul
from typing import NamedTuple

from ..analysis.edges import scores
from ..analysis.plan import Plan, per_pair, product_value
from ..analysis.rewrites import only_exponential
from ..analysis.separation import UNDERFLOW, Product
from ..graph import COLUMN, ONE, PAIR, PARAMETER, ROW, ZERO, Node, constant, walk
from ..library.functions import maximum, minimum
from ..operations import INFINITY, at_most, less, norm, squared_norm, times, where
from .crossings import crossings
from .errors import LARGEST_ADDEND, UNCANCELLED, Accuracy, Bias, most_error, term_error
from .sensitivity import Bound, bound_sum, independent_addends, raised, sensitivity

_LEAST = 2.0**-16  # a product below this share of its size may be all error
_OWN_ROUNDINGS = 4  # of a score as written, and of the larger point's squared norm


class Screen(NamedTuple):
    """A pair passes if each product's magnitude exceeds its limits, and no condition is 0.

    A positive product must do so itself. A dot product has no limits here, but always those of its range.
    """

    limits: tuple[tuple[Node, ...], ...]
    conditions: tuple[Node, ...] = ()
    exact: frozenset[Node] | None = None  # what they need rounded as written, if more than the formula's edges


def is_positive(product: Product) -> bool:
    """Whether the exact product is expected to be positive: a squared distance, perhaps with weights."""
    return bool(product.squares)


def is_derivative(plan: Plan) -> bool:
    reduction = plan.reduction
    return reduction.has_strong_zero or any(node.op.startswith("strong") for node in walk(reduction.terms))


def is_loose(plan: Plan) -> bool:
    return plan.is_part or is_derivative(plan) or bool(scores(plan.estimates, plan.reduction.kind))


@lru_cache(maxsize=1024)
def screen(plan: Plan, accuracy: Accuracy) -> Screen:
    """The tests that a pair's estimate must pass. Under a lower precision, only a product that has cancelled fails."""
    if not plan.precision.keeps_the_contract:
        return cancellation_screen(plan)
    own_scores, values = scores(plan.estimates, plan.reduction.kind), [*map(product_value, range(len(plan.products)))]
    addends = (independent_addends(score, values) for score in own_scores)
    conditions = [*plan.conditions, *(less(size, LARGEST_ADDEND) for size in addends if size is not ZERO)]
    _, finite, uncrossed, exact = crossings(plan, accuracy, per_pair(plan.estimates))
    conditions += [*finite, *uncrossed.values()] if uncrossed else []
    limits: list[list[Node]] = []
    for product, value, bias in zip(plan.products, values, accuracy.biases, strict=True):
        bound = _relative_change(plan, value, is_positive(product))
        limits.append([_cancelled(product)] if expands_a_weight(plan, product) else [])
        if bound is None or any(power < -1 if product.trusts_zero else power > 0 for power in bound):
            conditions.append(ZERO)
        elif product.trusts_zero:
            conditions += _small_dots(product, bound, (bias.coherent + 1) * accuracy.unit / accuracy.loose_tolerance)
        elif bound:
            likely, coherent = (_sides(product, each, accuracy.unit) for each in (bias.likely, bias.coherent))
            sides = zip(likely, coherent, (product.row_size, product.column_size), strict=False)
            own = [_limit(bound, *side, accuracy) for side in sides]
            if product.is_distance and (found := only_exponential(plan.estimates, value)):
                own = [minimum(own[0], _underflowing(product, found[1], bias, accuracy))]
            limits[-1] += own
            if product.is_distance and own_scores:  # a score must hold for far pairs too
                error = product.column * ((bias.likely + _OWN_ROUNDINGS) * accuracy.unit)
                is_possible, limit = _requirements(bound, error / accuracy.loose_tolerance)
                conditions.append(is_possible)
                limits[-1] += [limit] * (limit is not ZERO)
    if ZERO in conditions:
        return Screen(((),) * len(limits), (ZERO,))
    return _with_fewest_tests(limits, conditions)._replace(exact=exact if uncrossed else None)


def cancellation_screen(plan: Plan, share: float = 1) -> Screen:
    """For any formula: it fails the products that have cancelled to this share of their usual limit."""
    limits = (_cancelled(p) if share == 1 else _cancelled(p) * share + UNDERFLOW for p in plan.products)
    own = (() if product.trusts_zero else (limit,) for product, limit in zip(plan.products, limits, strict=True))
    return Screen(tuple(own), plan.conditions)


def expands_a_weight(plan: Plan, product: Product) -> bool:
    """Whether it is small where a second product's difference has cancelled."""
    return plan.factor is not None and not product.squares.isdisjoint(plan.factor.differences)


def _cancelled(product: Product) -> Node:
    return times(product.row_limit, product.column_limit)


def _relative_change(plan: Plan, product: Node, is_positive: bool) -> Bound:
    """A bound on a term's relative change when the product changes by 1."""
    value, weight = (sensitivity(term, product, is_positive, is_derivative(plan)) for term in plan.estimates)
    return bound_sum(value.slope if plan.reduction.kind == "exp_sum" else value.relative, weight.relative)


def _sides(product: Product, bias: float, unit: float) -> list[Node]:
    """The error of a product between two points like this row; and like this column, unless close points are alike."""
    if product.is_distance:
        return [product.row * (2 * (bias + term_error(product)) * unit)]
    return [
        squared_norm(side) * ((bias + 1) * unit) + terms * (2 * term_error(product) * unit)
        for side, terms in ((product.left, product.row_terms), (product.right, product.column_terms))
    ]


def _limit(bound: dict[float, Node], likely: Node, coherent: Node, size: Node, accuracy: Accuracy) -> Node:
    """The least product at which a term keeps its tolerances; inf where the product could overflow."""

    def least_product(error: Node, tolerance: float) -> Node:
        is_possible, limit = _requirements(bound, error * (1 / tolerance))
        return where(is_possible, limit, INFINITY)

    tight = minimum(least_product(likely, accuracy.tolerance), likely * (1 / (UNCANCELLED * accuracy.unit)))
    return maximum(maximum(tight, least_product(coherent, accuracy.loose_tolerance)), size * 2 * _LEAST + UNDERFLOW)


def _underflowing(product: Product, gain: Node, bias: Bias, accuracy: Accuracy) -> Node:
    """The distance beyond which exp(gain · distance) is 0 in spite of any error. The column's squared norm is at most
    twice the row's and twice the distance."""
    error, exponent = most_error(product, bias, accuracy), 104 if accuracy.unit > 2.0**-53 else 746
    least = (constant(-exponent) / gain + product.row_size * 2 * error + UNDERFLOW) * (1 / (1 - 3 * error))
    return where(less(gain, 0), least, INFINITY)


def _requirements(bound: dict[float, Node], error: Node) -> tuple[Node, Node]:
    """For each term of the bound times `error` to stay within 1: a condition, and the least product."""
    limits = [raised(coefficient * error, -1 / power) for power, coefficient in bound.items() if power]
    return at_most(bound[0] * error, ONE) if 0 in bound else ONE, reduce(maximum, limits) if limits else ZERO


def _small_dots(product: Product, bound: dict[float, Node], error: float) -> list[Node]:
    """A dot product errs by a share of the most it can be. Each term of the bound times that must be within 1."""
    conditions = []
    for power, coefficient in bound.items():
        if power == -1:
            conditions.append(at_most(coefficient * error, ONE))
        elif (gain := raised(coefficient * error, 1 / (power + 1))).axes == PARAMETER:  # the sides are balanced
            conditions += [less(gain * squared_norm(side), ONE) for side in (product.left, product.right)]
        else:
            conditions.append(less(gain * norm(product.left), ONE / norm(product.right)))
    return conditions


def _with_fewest_tests(limits: list[list[Node]], conditions: list[Node]) -> Screen:
    """What a row decides becomes one limit for each product, and what a column decides one condition."""
    of_rows = [condition for condition in conditions if not condition.axes & COLUMN and condition is not ONE]
    joined = []
    for own in limits:
        sides = [[limit for limit in own if limit.axes | ROW == axes] for axes in (ROW, PAIR)]
        rows = [reduce(maximum, sides[0])] if sides[0] else []
        if rows and of_rows:
            rows, of_rows = [where(reduce(mul, of_rows), rows[0], INFINITY)], []
        joined.append((*rows, *sides[1]))
    groups = of_rows, [condition for condition in conditions if condition.axes == COLUMN]
    of_pairs = (condition for condition in conditions if condition.axes == PAIR)
    return Screen(tuple(joined), (*(reduce(mul, group) for group in groups if group), *of_pairs))
