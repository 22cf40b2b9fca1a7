"""The rules of interval arithmetic, which the rows of primitives.py choose from. enclosures.py applies them.

A rule takes a node f and an interval for each of its arguments, and returns formulas for a lower and an upper bound of
f. An end that is NaN is unknown. Every rule keeps to that, so a bound that is a number can be relied on.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

from ..graph import ONE, Node, apply, constant, walk
from ..operations import NAN, at_most, equal, less, relu, where

Ends = tuple[Node, Node]
Rule = Callable[..., Ends]


class Interval(NamedTuple):
    low: Node
    high: Node

    @property
    def is_point(self) -> bool:
        return self.low is self.high

    @property
    def ends(self) -> tuple[Node, ...]:
        """The distinct ends: one for a point."""
        return (self.low,) if self.is_point else self

    @property
    def width(self) -> Node:
        """high - low, and 0 between equal infinities."""
        return apply("sub_shift", self.high, self.low)


# Rules for any function of a given shape


def unknown(f: Node, *args: Interval) -> Ends:
    return NAN, NAN


def increasing(f: Node, *args: Interval) -> Ends:
    """Bounds a function that is defined everywhere, and falls in none of its arguments."""
    return f.with_args(*(arg.low for arg in args)), f.with_args(*(arg.high for arg in args))


def decreasing(f: Node, a: Interval) -> Ends:
    """Bounds a function that is defined everywhere, and never rises."""
    return f.with_args(a.high), f.with_args(a.low)


def increasing_from(start: float) -> Rule:
    """The rule for an increasing function that is NaN below `start`."""
    return lambda f, a: (f.with_args(a.low), where(at_most(constant(start), a.low), f.with_args(a.high), NAN))


def monotone(f: Node, a: Interval) -> Ends:
    """Bounds a function that is monotone on its domain, and NaN outside it. A NaN at one end makes both unknown."""
    return hull([f.with_args(a.low), f.with_args(a.high)])


def corners(f: Node, a: Interval, b: Interval) -> Ends:
    """Bounds a function that is monotone in each of two arguments, so that its extremes lie at corners."""
    return hull([f.with_args(x, y) for x in a.ends for y in b.ends])


def even(f: Node, a: Interval) -> Ends:
    """Bounds a function that increases with |a|."""
    _, high = monotone(f, a)
    return f.with_args(relu(a.low) + relu(-a.high)), high


def unit_slope(f: Node, a: Interval) -> Ends:
    """Bounds a function with |f'| ≤ 1."""
    start = f.with_args(a.low)
    return start - (a.high - a.low), start + (a.high - a.low)


def if_positive(rule: Rule) -> Rule:
    """The `rule` where the first argument is positive, and no bound elsewhere."""
    return lambda f, a, *others: unknown_unless(less(0, a.low), rule(f, a, *others))


# Rules for particular primitives


def difference(f: Node, a: Interval, b: Interval) -> Ends:
    return f.with_args(a.low, b.high), f.with_args(a.high, b.low)


def product(f: Node, a: Interval, b: Interval) -> Ends:
    return increasing(f, a, b) if _keeps_order(a) or _keeps_order(b) else corners(f, a, b)


def quotient(f: Node, a: Interval, b: Interval) -> Ends:
    if f.op == "div" and _keeps_order(b):
        return increasing(f, a, b)
    return corners(f, a, b) if b.is_point else unknown_unless(excludes_zero(b), corners(f, a, b))


def atan2(f: Node, y: Interval, x: Interval) -> Ends:
    """The angle is monotone in each argument, within a half-plane that the branch cut does not enter."""
    return unknown_unless(excludes_zero(y) + less(0, x.low), corners(f, y, x))


def xlogx(f: Node, a: Interval) -> Ends:
    """x log x is convex, with its minimum at 1 / e."""
    low, high = monotone(f, a)
    return apply("minimum", low, where(less(a.low, 0.37) * less(0.36, a.high), -1 / math.e - 1e-6, low)), high


def is_less(f: Node, a: Interval, b: Interval) -> Ends:
    return less(a.high, b.low), ONE - at_most(b.high, a.low)


def is_equal(f: Node, a: Interval, b: Interval) -> Ends:
    return at_most(a.high, b.low) * at_most(b.high, a.low), ONE - less(a.high, b.low) - less(b.high, a.low)


def choice(f: Node, test: Interval, yes: Interval, no: Interval) -> Ends:
    """Bounds `where` by the branch that the test decides on, or else by the hull of both."""
    if test.is_point:
        return increasing(f, test, yes, no)
    is_false = equal(test.low, 0) * equal(test.high, 0)
    ends = zip(yes, no, hull([*yes.ends, *no.ends]), strict=True)
    low, high = (where(excludes_zero(test), a, where(is_false, b, either)) for a, b, either in ends)
    return low, high


def remainder(f: Node, a: Interval, modulus: Interval, offset: Interval) -> Ends:
    """Bounds `mod`, which increases within one period."""
    if not (modulus.is_point and offset.is_point):
        return NAN, NAN
    ends = increasing(f, a, modulus, offset)
    return unknown_unless(at_most(*ends) * less((a.high - a.low) * 2, abs(modulus.low)), ends)


def is_never_negative(node: Node) -> bool:
    """Whether the node is a product of factors that are never negative, nor -0."""

    def is_factor(inner: Node) -> bool:
        return inner.op != "mul" or inner.args[0] is inner.args[1]

    return all(
        factor.op in ("abs", "exp", "erfc", "mul")
        or (factor.op == "power" and factor.data[0] % 2 == 0)
        or (factor.op == "constant" and factor.data[0] > 0)
        for factor in filter(is_factor, walk([node], stop=is_factor))
    )


def _keeps_order(factor: Interval) -> bool:
    """Whether multiplying or dividing another interval by this one leaves its ends in order."""
    return factor.is_point and is_never_negative(factor.low)


def hull(values: list[Node]) -> Ends:
    """The least and the greatest of the values."""
    minimum = partial(apply, "minimum")
    return reduce(minimum, values), -reduce(minimum, [-value for value in values])


def excludes_zero(interval: Interval) -> Node:
    return less(0, interval.low) + less(interval.high, 0)


def unknown_unless(test: Node, ends: Ends) -> Ends:
    low, high = ends
    return where(test, low, NAN), where(test, high, NAN)
