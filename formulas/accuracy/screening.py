"""The screen, a first test of a pair's estimate in about one comparison: whether its product is too small to trust.

A product's error is absolute, so it matters most where the product is small. From the formula's sensitivity, each row
gets the least product at which its terms keep their tolerance. For wide kernels that is close to 0. Pairs that fail are
flagged, and then repaired. Where they are many, a review (review.py) first excuses those whose error cannot matter.
"""

from dataclasses import replace
from functools import lru_cache, reduce
from operator import mul
from typing import NamedTuple

from ..analysis.edges import scores
from ..analysis.plan import Plan, per_pair, product_value
from ..analysis.rewrites import only_exponential
from ..analysis.separation import UNDERFLOW, Product
from ..graph import COLUMN, ONE, PAIR, PARAMETER, ZERO, Node, constant, walk
from ..library.functions import maximum, minimum
from ..operations import INFINITY, at_most, less, norm, squared_norm, times, where
from . import errors
from .crossings import crossings
from .errors import LARGEST_ADDEND, UNCANCELLED, Accuracy, Bias, most_error, term_error
from .sensitivity import Bound, bound_sum, independent_addends, raised, sensitivity

_LEAST = 2.0**-16  # a product below this share of its size may be all error
_MOST_CANCELLED = 32  # a pair is in doubt where an addend of a derivative is so many times their sum
_OWN_ROUNDINGS = 4  # units for the rounding of a score as written, and of the larger point's squared norm


class Screen(NamedTuple):
    """A pair passes if each product's magnitude exceeds its limits, and no condition is 0. Otherwise it is flagged.

    A product that should be positive must exceed them by its signed value. A plain dot product has no limits here, but
    is always tested against those for its range.
    """

    limits: tuple[tuple[Node, ...], ...]
    conditions: tuple[Node, ...] = ()
    exact: frozenset[Node] | None = None  # the nodes to round as written; None for just the formula's edges


def is_positive(product: Product) -> bool:
    """Whether the exact product is expected to be positive: a squared distance, perhaps with weights."""
    return bool(product.squares)


def is_derivative(plan: Plan) -> bool:
    """Whether the plan's terms have strong zeros, which the chain rule leaves."""
    reduction = plan.reduction
    return reduction.has_strong_zero or any(node.op.startswith("strong") for node in walk(reduction.terms))


def accuracy_of(plan: Plan, real_bytes: int, biases: tuple[Bias, ...]) -> Accuracy:
    """The plan's error model. A derivative, a softmax and a part of a sum take the wider loose tolerance."""
    kind = plan.reduction.kind
    is_loose = plan.is_part or is_derivative(plan) or bool(scores(plan.estimates, kind))
    is_logged = kind == "exp_sum" and plan.reduction.value.size == plan.reduction.width  # as in `logsumexp`
    return errors.accuracy(plan.precision, real_bytes, biases, is_loose, is_logged)


@lru_cache(maxsize=1024)
def screen(plan: Plan, accuracy: Accuracy, slack: int = 1) -> Screen:
    """The tests that a pair's estimate must pass, to be within `slack` times the tolerances.

    Under a lower precision, only a product that has cancelled fails.
    """
    if not plan.precision.keeps_the_contract:
        return cancellation_screen(plan)
    accuracy = accuracy._replace(tolerance=accuracy.tolerance * slack, loose_tolerance=accuracy.loose_tolerance * slack)
    own_scores = scores(plan.estimates, plan.reduction.kind)
    values = [*map(product_value, range(len(plan.products)))]
    addends = (independent_addends(score, values) for score in own_scores)
    conditions = [*plan.conditions, *(less(size, LARGEST_ADDEND * slack) for size in addends if size is not ZERO)]
    conditions += _uncancelled_sums(plan, values) if is_derivative(plan) else []
    _, finite, uncrossed, exact = crossings(plan, accuracy, per_pair(plan.estimates))
    if uncrossed:
        conditions += [*finite, *uncrossed.values()]
    limits: list[list[Node]] = []
    for product, value, bias in zip(plan.products, values, accuracy.biases, strict=True):
        bound = _relative_change(plan, value, is_positive(product))
        limits.append([_cancelled(product)] if expands_a_weight(plan, product) else [])
        if bound is None or any(power < -1 if product.trusts_zero else power > 0 for power in bound):
            conditions.append(ZERO)
        elif product.trusts_zero:
            conditions += _small_dots(product, bound, (bias.coherent + 1) * accuracy.unit / accuracy.loose_tolerance)
        elif bound:
            judged = _with_judged_side_first(plan, product)
            limits[-1] += _least_products(plan, judged, value, bound, bias, accuracy)
            if product.is_distance and own_scores:  # a score must hold for far pairs too
                error = judged.column * ((bias.likely + _OWN_ROUNDINGS) * accuracy.unit)
                is_possible, limit = _requirements(bound, error / accuracy.loose_tolerance)
                conditions.append(is_possible)
                if limit is not ZERO:
                    limits[-1].append(limit)
    if ZERO in conditions:
        return Screen(((),) * len(limits), (ZERO,))
    return _with_fewest_tests(limits, conditions)._replace(exact=exact if uncrossed else None)


def _uncancelled_sums(plan: Plan, values: list[Node]) -> list[Node]:
    """Conditions that the outermost sums whose addends hold these products hardly cancel, as `sensitivity` assumes."""
    holding = set(values)
    for node in per_pair(plan.estimates):
        holding |= set() if holding.isdisjoint(node.args) else {node}

    def is_sum(node: Node) -> bool:
        return node.op in ("add", "sub") and node.size == 1 and holding.issuperset(node.args)

    conditions = []
    for total in filter(is_sum, walk(plan.estimates, stop=is_sum)):
        for first, second in (node.args for node in walk([total], stop=lambda node: not is_sum(node)) if is_sum(node)):
            addend = second if first.op == "mul" else first  # the one that a fused multiply-add does not hide
            conditions.append(ONE - less(abs(total) * _MOST_CANCELLED, abs(addend)))
    return conditions


def cancellation_screen(plan: Plan, share: float = 1) -> Screen:
    """A screen that ignores the formula: it flags products that have cancelled to this share of their usual limit."""
    limits = (_cancelled(p) if share == 1 else _cancelled(p) * share + UNDERFLOW for p in plan.products)
    own = (() if product.trusts_zero else (limit,) for product, limit in zip(plan.products, limits, strict=True))
    return Screen(tuple(own), plan.conditions)


def expands_a_weight(plan: Plan, product: Product) -> bool:
    """Whether the product is a distance between the points whose difference a second product expands.

    It is then small exactly where that difference has cancelled.
    """
    return plan.factor is not None and not product.squares.isdisjoint(plan.factor.differences)


def _with_judged_side_first(plan: Plan, product: Product) -> Product:
    """A distance cancels only between like points, so either one's norm bounds the error. The row's is cheaper to test.

    About a cell's centre, however, only the columns' norms are small. They then take the row's place.
    """
    if not (plan.by_cells and product.is_distance):
        return product
    return replace(
        product, row=product.column, column=product.row, row_size=product.column_size, column_size=product.row_size
    )


def _cancelled(product: Product) -> Node:
    """The magnitude at or below which the product has cancelled."""
    return times(product.row_limit, product.column_limit)


def _relative_change(plan: Plan, product: Node, is_positive: bool, is_near: bool = False) -> Bound:
    """A bound on a term's relative change when the product changes by 1."""
    value, weight = (sensitivity(term, product, is_positive, is_derivative(plan), is_near) for term in plan.estimates)
    return bound_sum(value.slope if plan.reduction.kind == "exp_sum" else value.relative, weight.relative)


def feels_absolute_error(plan: Plan, index: int) -> bool:
    """Whether the screen bounds this plain dot product's error by the sides' norms, however small its value is."""
    bound = _relative_change(plan, product_value(index), is_positive=False)
    return list(bound or ()) == [0]


def _least_products(
    plan: Plan, product: Product, value: Node, bound: dict[float, Node], bias: Bias, accuracy: Accuracy
) -> list[Node]:
    """The row's limit for an expanded product, and unless that is a distance also the column's.

    `value` stands for the product in the estimates, whose relative change with it is within `bound`.
    """
    likely, coherent = (_sides(product, each, accuracy.unit) for each in (bias.likely, bias.coherent))
    sides = zip(likely, coherent, (product.row_size, product.column_size), strict=False)
    limits = [_limit(bound, *side, accuracy) for side in sides]
    if not product.is_distance:
        return limits
    if found := only_exponential(plan.estimates, value):
        _, gain = found
        return [minimum(limits[0], _underflowing(product, gain, bias, accuracy))]
    # A kernel that is flat at 0, such as 1 / (1 + distance), has a second bound. It must cost a pair no more to test.
    near = _relative_change(plan, value, is_positive=True, is_near=True)
    if not near or near == bound or max(near) > 0:
        return limits
    other = _limit(near, likely[0], coherent[0], product.row_size, accuracy)
    return [where(less(other, limits[0]), other, limits[0])] if other.axes == limits[0].axes != PAIR else limits


def _sides(product: Product, bias: float, unit: float) -> list[Node]:
    """The product's error between two points like the row, and then between two like the column.

    A distance needs only the first, since it cancels only where the column is like the row.
    """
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
    """The distance beyond which exp(gain · distance) is 0 in spite of any error.

    It bounds the column's squared norm by twice the row's plus twice the distance.
    """
    error = most_error(product, bias, accuracy)
    exponent = 104 if accuracy.unit > 2.0**-53 else 746  # exp(-exponent) is 0 in float32, or in float64
    least = (constant(-exponent) / gain + product.row_size * 2 * error + UNDERFLOW) * (1 / (1 - 3 * error))
    return where(less(gain, 0), least, INFINITY)


def _requirements(bound: dict[float, Node], error: Node) -> tuple[Node, Node]:
    """A condition and a least product, which together keep each term of `bound` times `error` within 1."""
    limits = [raised(coefficient * error, -1 / power) for power, coefficient in bound.items() if power]
    is_possible = at_most(bound[0] * error, ONE) if 0 in bound else ONE
    return is_possible, reduce(maximum, limits) if limits else ZERO


def _small_dots(product: Product, bound: dict[float, Node], error: float) -> list[Node]:
    """Conditions that keep each term of `bound`, times a dot product's error, within 1.

    That error is the share `error` of the dot product's magnitude, which is at most |left| |right|.
    """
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
    """The screen with its tests merged: a row's into one limit for each product, and a column's into one condition."""
    of_rows = [condition for condition in conditions if not condition.axes & COLUMN and condition is not ONE]
    joined = []
    for own in limits:
        row_limits = [limit for limit in own if not limit.axes & COLUMN]
        merged = [reduce(maximum, row_limits)] if row_limits else []
        if merged and of_rows:
            merged = [where(reduce(mul, of_rows), merged[0], INFINITY)]
            of_rows = []
        joined.append((*merged, *(limit for limit in own if limit.axes & COLUMN)))
    groups = of_rows, [condition for condition in conditions if condition.axes == COLUMN]
    of_pairs = (condition for condition in conditions if condition.axes == PAIR)
    return Screen(tuple(joined), (*(reduce(mul, group) for group in groups if group), *of_pairs))
