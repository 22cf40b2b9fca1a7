"""The review, a second test of a flagged pair's estimate: whether its error matters in its row. It suits any formula.

Interval arithmetic carries each product's largest error through the formula. If no interval crosses an edge, the term's
likely error is the same share of its interval as the products' is of theirs. The pair is excused if that error is
within the term's tolerance, or negligible beside the terms that its row has had so far.
"""

from collections.abc import Mapping
from functools import lru_cache, reduce
from typing import NamedTuple

from ..analysis.edges import edges, scores
from ..analysis.factors import factor
from ..analysis.plan import Plan, product_value
from ..graph import COLUMN, ONE, PAIR, ZERO, Node, apply, constant, fold, supplied, walk
from ..library.functions import maximum, minimum
from ..operations import at_most, less, times
from .crossings import crossings, everywhere
from .enclosures import enclosures
from .errors import LARGEST_ADDEND, UNCANCELLED, Accuracy, errors, unit_roundoff
from .intervals import Interval
from .screening import expands_a_weight
from .sensitivity import independent_addends

_LEAST_EXPONENTS = {unit_roundoff(4): -87, unit_roundoff(8): -708}  # below these, exp underflows


class Review(NamedTuple):
    """A pair is excused if no test is 0, and no feature of `excess` is above its row's allowance.

    In a "sum", the allowance is `Accuracy.negligible` times the row's mean `contribution`, taken in its least feature.
    In an "exp_sum", it is `negligible` over the number of terms, and `excess` is relative to `top(plan)`, the row's
    largest `contribution`.
    """

    excess: Node  # the term's likely error, less its tolerance
    contribution: Node  # a lower bound of the term's magnitude, or in an "exp_sum" of its logarithm
    tests: tuple[Node, ...]
    exact: frozenset[Node]  # what must be rounded as written


class _Weights(NamedTuple):
    """What a pair's weight counts for in a review. An expanded one has either a `cancellation` or `tests`."""

    least: Node  # the magnitude with which it adds to its row's contribution
    largest: Node  # the magnitude with which it scales the value's error
    cancellation: Node | None  # the excess from the cancellation of an expanded difference, in tolerances
    tests: list[Node]  # they pass if no expanded difference has cancelled


def top(plan: Plan) -> Node:
    """The leaf for which an engine supplies the largest contribution so far in the row of an "exp_sum"."""
    return supplied("top", len(plan.products), PAIR)


@lru_cache(maxsize=1024)
def review(plan: Plan, accuracy: Accuracy) -> Review:
    ends, finite, uncrossed, exact = crossings(plan, accuracy, edges(plan.estimates))
    tests = [*finite, *uncrossed.values(), *plan.conditions]
    likely_share = _likely_share(plan, accuracy)
    value, weight = plan.estimates
    kind = plan.reduction.kind
    if kind == "sum" and weight.size == 1:
        value, weight = times(value, weight), ONE
    found = enclosures((value, weight), ends, accuracy.unit, fixed=uncrossed)

    tolerance = constant(accuracy.tolerance)
    for score in scores(plan.estimates, kind):
        if (addends := independent_addends(score, ends)) is not ZERO:
            tolerance -= addends * (accuracy.tolerance / LARGEST_ADDEND)
    if weight in found:
        tests.append(everywhere(at_most(found[weight].width * likely_share, _least(found[weight]) * tolerance)))
    least_weight, largest_weight, cancellation, more_tests = _weights(plan, weight, ends)

    if kind == "exp_sum":
        low, high = interval = found.get(value, Interval(value, value))
        relative = interval.width * likely_share - tolerance
        relative = relative if cancellation is None else maximum(relative, cancellation * accuracy.tolerance)
        excess = times(relative * apply("exp", high - top(plan)), largest_weight)
        least_exponent = constant(_LEAST_EXPONENTS[accuracy.unit])
        contribution = low if least_weight is ONE else low + maximum(apply("log", least_weight), least_exponent)
    else:
        core, scale = _peeled(value, found)
        low, high = interval = found.get(core, Interval(core, core))
        least = low if core.op == "exp" else _least(interval)
        width = high - low
        excess = width * likely_share - least * tolerance
        if cancellation is not None:
            excess = maximum(excess, (least + width) * cancellation * accuracy.tolerance)
        excess = times(excess, times(scale, largest_weight))
        contribution = times(least, times(scale, least_weight))
    return Review(excess, contribution, (*tests, *more_tests), exact)


def _likely_share(plan: Plan, accuracy: Accuracy) -> Node:
    """The share of the products' intervals that counts as error.

    The part of an error that the formula as written would have too counts only under the loose tolerance.
    """
    shares = []
    used = set(walk(plan.estimates))
    for number, (product, bias) in enumerate(zip(plan.products, accuracy.biases, strict=True)):
        if (value := product_value(number)) in used:
            likely, coherent, most = errors(product, value, bias, accuracy)
            excess = likely - abs(value) * (UNCANCELLED * accuracy.unit)
            counted = maximum(excess, coherent * (accuracy.tolerance / accuracy.loose_tolerance))
            shares.append(counted * (ONE / (most + 2.0**-126 if product.trusts_zero else most)))
    return reduce(maximum, shares) * 0.5 if shares else ZERO


def _weights(plan: Plan, weight: Node, ends: Mapping[Node, Interval]) -> _Weights:
    """How a review counts this weight, where each product lies within its `ends`.

    Every entry of a wide result keeps its own digits, so a pair is negligible only beside the least entries of the
    others. A difference of points counts as one vector instead, by its length.
    """
    expanded = [
        (product, product_value(n)) for n, product in enumerate(plan.products) if expands_a_weight(plan, product)
    ]
    found = factor(weight) if weight.size > 1 and weight.axes == PAIR else None
    for number, product in enumerate(plan.products):
        if found and found.is_difference and found.differences[0] in product.squares:
            length = apply("sqrt", maximum(ends[product_value(number)].low, ZERO))
            limit = apply("sqrt", product.row_limit) * apply("sqrt", product.column_limit)
            cancellation = ONE - length * 2 / (length + limit) if expanded else None
            return _Weights(length, length + limit, cancellation, [])
    tests = [less(product.row_limit * product.column_limit, value) for product, value in expanded]
    magnitudes = abs(weight)
    if not weight.axes & COLUMN:
        return _Weights(ONE, ONE, None, tests)
    if weight.axes == COLUMN:
        return _Weights(fold("min", magnitudes), fold("max", magnitudes), None, tests)
    if weight.size == 1:
        return _Weights(magnitudes, magnitudes, None, tests)
    if found and found.blocks == 1 and found.row is ZERO:
        return _Weights(fold("min", abs(found.right)), fold("max", abs(found.right)), None, tests)
    return _Weights(ZERO, ONE, None, tests)


def _peeled(value: Node, varying: Mapping[Node, Interval]) -> tuple[Node, Node]:
    """(core, scale) with |value| = |core| · scale, where the scale has the factors that no product enters.

    Factors that are the same throughout a row are dropped, since they scale its allowance alike.
    """
    factors: list[Node] = []
    divisors: list[Node] = []
    while value.op in ("neg", "mul", "div") and value in varying:
        first, last = value.args[0], value.args[-1]
        if value.op == "neg":
            value = first
        elif last not in varying:
            (factors if value.op == "mul" else divisors).append(last)
            value = first
        elif value.op == "mul" and first not in varying:
            factors.append(first)
            value = last
        else:
            break
    magnitudes = [abs(node) for node in factors] + [ONE / abs(node) for node in divisors]
    return value, reduce(times, sorted((s for s in magnitudes if s.axes & COLUMN), key=lambda s: s.axes), ONE)


def _least(interval: Interval) -> Node:
    """The least magnitude of a value in the interval."""
    return maximum(-minimum(-interval.low, interval.high), ZERO)
