"""Bounds on a Manhattan distance from features that are rounded to bytes. docs/neighbours.md derives them."""

from functools import lru_cache, reduce
from operator import add, mul
from typing import NamedTuple

from ..graph import (
    FOLDS,
    ONE,
    PAIR,
    PARAMETER,
    ZERO,
    Node,
    apply,
    fold,
    positions,
    spread,
    substitute,
    supplied,
    variable,
)
from ..operations import NAN, at_most, clamp, equal, less, row_and_column, times, where
from ..reductions import Reduction
from ..variables import next_number
from .guards import plain_terms
from .plan import Plan, per_pair, product_value
from .precisions import CODES
from .separation import Product

MIDDLE, LAST = 128, 255  # the codes of a feature's centre, and of its greatest value

_GROUPS = 4  # the features form so many groups, and a point keeps each group's sum of what lies beyond the codes
_UNIT = 2.0**-24  # float32's unit of rounding, which serves float64 too
_MOST_FEATURES = 2**16  # float32 then holds a sum of codes exactly
_MOST_FACTORS, _REACH = 3, 2.0**20  # so many factors within this range of 1 cannot overflow a moderate difference
_MODERATE = 2.0**50  # a point with a larger feature gets no bound
_UNDERFLOW = 2.0**-80  # more than the terms of a sum can lose to underflow, under such factors


class Manhattan(NamedTuple):
    """A sum over the features that is Σ gain · |row - column|."""

    sum: Node
    row: Node
    column: Node
    gain: Node  # a parameter, which is NaN where the sum's own factors are negative or extreme


class Coded(NamedTuple):
    """A plan that reads two more variables: `centre` has each feature's, and `step` is the distance between codes."""

    plan: Plan
    distance: Manhattan
    centre: Node
    step: Node


@lru_cache(maxsize=1024)
def on_bytes(reduction: Reduction) -> Coded | None:
    """The plan of a search's filter; None unless a Manhattan distance is the only fold of each pair."""
    terms = plain_terms(reduction)
    folds = [node for node in per_pair(terms) if node.op in FOLDS]
    found = _as_manhattan(folds[0]) if len(folds) == 1 and reduction.width == 1 else None
    if found is None:
        return None
    features = found.row.size
    number = next_number(*reduction.terms)
    centre, step = variable(number, features, PARAMETER), variable(number + 1, 1, PARAMETER)
    row, column = (_Point.of(side, centre, found.gain / step) for side in (found.row, found.column))
    product = Product(features, row.codes, column.codes, ZERO, ZERO, ZERO, ONE, ZERO, ZERO)
    estimates = substitute(terms, {found.sum: product_value(0)})
    plan = Plan(reduction, CODES, (product,), estimates, enclosure=_enclosure(row, column, step, features))
    return Coded(plan, found, centre, step)


def _as_manhattan(node: Node) -> Manhattan | None:
    magnitude, outer = _without_factors(node.args[0])
    if node.op != "sum" or magnitude.op != "abs":
        return None
    difference, inner = _without_factors(magnitude.args[0])
    sides = row_and_column(difference) if difference.op == "sub" else None
    features = node.args[0].size
    factors = [*outer, *map(abs, inner)]
    if not sides or len(factors) > _MOST_FACTORS or features > _MOST_FEATURES:
        return None
    tests = [at_most(ZERO, each) * less(each, _REACH) * (less(1 / _REACH, each) + equal(each, 0)) for each in factors]
    gain = where(reduce(mul, tests), reduce(times, factors), NAN) if factors else ONE
    row, column = (spread(side, features) for side in sides)
    return Manhattan(node, row, column, gain)


def _without_factors(node: Node) -> tuple[Node, list[Node]]:
    """What is left of a pair's formula without the parameters that multiply or divide it, and those as factors."""
    factors = []
    while node.op in ("mul", "div"):
        rest, factor = sorted(node.args, key=lambda arg: -arg.axes) if node.op == "mul" else node.args
        if factor.axes != PARAMETER:
            break
        factors.append(factor if node.op == "mul" else ONE / factor)
        node = rest
    return node, factors


class _Point(NamedTuple):
    """One side as codes. Everything is in steps."""

    codes: Node
    error: Node  # bounds the summed distances of the features from their whole numbers
    excess: list[Node]  # for each group of features, the sum of the whole numbers less their codes
    beyond: Node  # the same sum of magnitudes, over all the features

    @classmethod
    def of(cls, side: Node, centre: Node, gain: Node) -> "_Point":
        exact = (side - centre) * gain
        whole = apply("floor", exact + 0.5)
        codes = clamp(whole + MIDDLE, ZERO, ONE * LAST)
        excess = whole - (codes - MIDDLE)
        groups = positions(side.size) - apply("floor", positions(side.size) * (1 / _GROUPS)) * _GROUPS
        # The second term covers the roundings of `exact`, and those of the sums here and in `_enclosure`.
        error = fold("sum", abs(exact - whole) + abs(exact) * (16 * _UNIT) + abs(excess) * _share(side.size))
        is_moderate = less(fold("max", abs(side)), _MODERATE)
        sums = [fold("sum", where(equal(groups, group), excess, 0)) for group in range(_GROUPS)]
        return cls(codes, where(is_moderate, error * (1 + _share(side.size)), NAN), sums, fold("sum", abs(excess)))


def _share(features: int) -> float:
    """Bounds the relative error of a sum of so many terms of one sign, with a few roundings in each and after it."""
    return 2 * (32 + features) * _UNIT


def _enclosure(row: _Point, column: _Point, step: Node, features: int) -> tuple[Node, Node]:
    """The least and the most that direct evaluation may give, from the summed absolute differences of the codes."""
    codes = supplied("dot", 0, PAIR)
    least = reduce(add, (abs(a - b) for a, b in zip(row.excess, column.excess, strict=True)), codes)
    below, above = step * (1 - _share(features)), step * (1 + _share(features))
    low = (least - column.error) * below - (row.error * above + _UNDERFLOW)
    most = codes + (column.error + column.beyond)
    return low, most * above + ((row.error + row.beyond) * above + _UNDERFLOW)
