"""Interval rules for boxes, where they differ from those of accuracy/intervals.py.

Those serve narrow intervals around a product, in a formula as written. A box is wide, and its formula is lowered.
"""

from functools import partial

from ..accuracy import intervals
from ..accuracy.enclosures import moved, outwards
from ..accuracy.intervals import Ends, Interval, Rule, excludes_zero, hull, unknown_unless
from ..graph import ONE, PAIR, ZERO, Node, apply, derived, fold
from ..operations import at_most, less, where

_ROUGHNESS = 16  # the short forms of functions may err by so many times the units of the others


def rules(unit: float) -> dict[str, Rule]:
    """The rules by operation, for arithmetic with this unit of rounding."""

    def approximate(rule: Rule) -> Rule:
        return lambda f, *args: outwards(rule(f, *args), unit)

    def rough(rule: Rule) -> Rule:
        return lambda f, *args: outwards(rule(f, *args), _ROUGHNESS * unit)

    def by_slope(f: Node, a: Interval) -> Ends:
        low, high = intervals.unit_slope(f, a)
        return low - _ROUGHNESS * unit, high + _ROUGHNESS * unit

    return {
        "abs": _even,
        "power": lambda f, a: intervals.increasing(f, a) if f.data[0] % 2 else _even(f, a),
        "pow": _pow,
        "sum": partial(_sum, unit),
        "mod": partial(_mod, unit),
        "abs_mod": partial(_abs_mod, unit),
        "fma": _fma,
        "exp2": approximate(intervals.increasing),
        "quick_sqrt": approximate(intervals.increasing_from(0)),
        "quick_rsqrt": approximate(intervals.if_positive(intervals.decreasing)),
        "quick_div": approximate(intervals.quotient),
        "quick_log": rough(intervals.increasing_from(0)),
        "quick_pow": rough(_pow),
        "quick_sin": by_slope,
        "quick_cos": by_slope,
        "strong_div": approximate(intervals.quotient),
        "reciprocal": approximate(_reciprocal),
        # A boost is 1 wherever the plain reciprocal is a number, and they come in one product.
        "boosted_reciprocal": approximate(_reciprocal),
        "boost": lambda f, a: (ONE, ONE),
    }


def greatest_magnitude(a: Interval) -> Node:
    """The greatest magnitude of a value in the interval, or NaN if either end is."""
    if a.is_point:
        return a.low if a.low is ONE else abs(a.low)
    return -apply("minimum", a.low, -a.high)


def _least_magnitude(a: Interval) -> Node:
    return abs(apply("minimum", apply("minimum", -a.low, a.high), ZERO))


def _even(f: Node, a: Interval) -> Ends:
    """Both ends keep the form of f, so a sum over features fuses a square as it does in the term itself."""
    return f.with_args(_least_magnitude(a)), f.with_args(greatest_magnitude(a))


def _pow(f: Node, base: Interval, exponent: Interval) -> Ends:
    """A positive power is also monotone from a base of 0, which a compact bump has everywhere outside."""
    is_monotone = less(0, base.low) + at_most(ZERO, base.low) * less(0, exponent.low)
    return unknown_unless(is_monotone, intervals.corners(f, base, exponent))


def _sum(unit: float, f: Node, a: Interval) -> Ends:
    """A sum fuses its terms' last product. Their ends are rounded apart, so these move out by more than that saves."""
    (summand,) = f.args
    while summand.op == "window" and summand.axes == PAIR:
        (summand,) = summand.args
    if summand.op != "mul":
        return intervals.increasing(f, a)
    share = (2 * f.args[0].size + 4) * unit
    underflow = f.args[0].size * (2.0**-148 if unit == 2.0**-24 else 2.0**-1073)
    return fold("sum", moved(a.low, -share)) - underflow, fold("sum", moved(a.high, share)) + underflow


def _fma(f: Node, a: Interval, b: Interval, c: Interval) -> Ends:
    first, second, _ = f.args
    if first is second or first is -second:
        near, far = _least_magnitude(b), greatest_magnitude(b)
        low, high = ((near, near), (far, far)) if first is second else ((-far, far), (-near, near))
        return f.with_args(*low, c.low), f.with_args(*high, c.high)
    lows, highs = ([f.with_args(x, y, end) for x in a.ends for y in b.ends] for end in c)
    return hull(lows)[0], hull(highs)[1]


def _reciprocal(f: Node, a: Interval) -> Ends:
    return unknown_unless(excludes_zero(a), intervals.monotone(derived("reciprocal", f.args, (), f.size), a))


def _pieces(unit: float, a: Interval, modulus: Interval, offset: Interval) -> tuple[Interval, Interval]:
    """Two intervals that together hold every value of `mod`: before it wraps around, and after."""
    first, last = (apply("mod", end, modulus.low, offset.low) for end in a)
    margin = (greatest_magnitude(modulus) + greatest_magnitude(offset)) * (16 * unit)
    margin += (first + last) * 0  # NaN unless the argument is finite
    least, greatest = hull([*offset.ends, offset.low + modulus.low, offset.high + modulus.high])
    least, greatest = least - margin, greatest + margin
    if not (modulus.is_point and offset.is_point):
        period = Interval(*unknown_unless(excludes_zero(modulus), (least, greatest)))
        return period, period
    # A short interval wraps once if its ends are reversed, and else never.
    is_short = less((a.high - a.low) * 2, abs(modulus.low))
    is_whole = is_short * at_most(first, last)
    before = Interval(where(is_short, first, least), where(is_whole, last, greatest))
    after = Interval(where(is_whole, first, least), where(is_short, last, greatest))
    return before, after


def _mod(unit: float, f: Node, *args: Interval) -> Ends:
    before, after = _pieces(unit, *args)
    return after.low, before.high


def _abs_mod(unit: float, f: Node, *args: Interval) -> Ends:
    """|mod|. In a periodic box it wraps where points are furthest apart, and the hull of both pieces would hold 0."""
    before, after = _pieces(unit, *args)
    low = apply("minimum", _least_magnitude(before), _least_magnitude(after))
    return low, greatest_magnitude(Interval(after.low, before.high))
