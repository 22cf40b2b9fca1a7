"""Interval arithmetic: from bounds on some nodes of a formula, formulas that bound the whole.

An end that is NaN is unknown. Every rule keeps to that, so a bound that is a number can be relied on.

Correctly rounded operations are monotone, so they take their ends as they come. The other functions are off by a few
units, and may fall where they should rise. Their ends move outwards by more than that.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from functools import reduce
from typing import NamedTuple

from ..graph import ONE, REARRANGEMENTS, ZERO, Node, apply, constant, derived, spread, walk
from ..operations import NAN, at_most, less, relu, where

_INCREASING = {"add", "exp", "expm1", "atan", "tanh", "sigmoid", "erf", "floor", "minimum", "sum", "min", "max"}
_INCREASING |= REARRANGEMENTS
_DOMAIN_STARTS = {"log": 0, "sqrt": 0, "log1p": -1, "acosh": 1}  # of the other increasing functions
_APPROXIMATE = {"exp", "expm1", "atan", "tanh", "sigmoid", "erf", "pow", "asin", "acos", "atan2", "xlogx", "rsqrt"}
_APPROXIMATE |= {"sin", "cos", *_DOMAIN_STARTS}
_OUTWARDS = 16  # units of rounding: twice the error of the worst of them


class Interval(NamedTuple):
    low: Node
    high: Node

    @property
    def ends(self) -> tuple[Node, ...]:
        return (self.low,) if self.low is self.high else (self.low, self.high)

    @property
    def width(self) -> Node:
        """0 between equal infinities."""
        return apply("sub_shift", self.high, self.low)


def enclosure(formula: Node, known: Mapping[Node, Interval]) -> Interval:
    return enclosures([formula], known).get(formula, Interval(formula, formula))


def enclosures(
    roots: Iterable[Node], known: Mapping[Node, Interval], unit: float = 2.0**-24, fixed: Collection[Node] = ()
) -> dict[Node, Interval]:
    """Of every node that depends on a known one, other than through the `fixed` ones."""
    found = dict(known)
    for node in walk(roots, stop=known.__contains__):
        if node not in known and node not in fixed and not found.keys().isdisjoint(node.args):
            low, high = _enclose(node, [found.get(arg, Interval(arg, arg)) for arg in node.args])
            if node.op in _APPROXIMATE:
                low, high = _moved(low, -_OUTWARDS * unit), _moved(high, _OUTWARDS * unit)
            found[node] = Interval(spread(low, node.size), spread(high, node.size))
    return found


def _moved(end: Node, share: float) -> Node:
    return end * (1 + share) if end.op in ("exp", "sqrt", "sigmoid") else end + apply("abs", end) * share


def _enclose(node: Node, args: list[Interval]) -> tuple[Node, Node]:
    def at(*operands: Node) -> Node:
        return derived(node.op, operands, node.data, node.size)

    a, b = args[0], args[-1]
    if node.op in _INCREASING or (node.op == "power" and node.data[0] % 2):
        return at(*(arg.low for arg in args)), at(*(arg.high for arg in args))
    match node.op:
        case "neg":
            return -a.high, -a.low
        case "sub":
            return a.low - b.high, a.high - b.low
        case "mul" if len(a.ends) == 1 and is_never_negative(a.low):
            return at(a.low, b.low), at(a.low, b.high)
        case "mul" | "div" if len(b.ends) == 1 and is_never_negative(b.low):
            return at(a.low, b.low), at(a.high, b.low)
        case "mul" | "div" | "pow" | "strong_mul" | "strong_div":  # monotone, away from a pole and a negative base
            hull = _hull([at(x, y) for x in a.ends for y in b.ends])
            if node.op in ("div", "strong_div") and len(b.ends) == 2:
                return _unknown_unless(_excludes_zero(b), hull)
            return _unknown_unless(less(0, a.low), hull) if node.op == "pow" else hull
        case op if op in _DOMAIN_STARTS:
            return at(a.low), where(at_most(constant(_DOMAIN_STARTS[op]), a.low), at(a.high), NAN)
        case "asin" | "acos":  # outside their domain an end is NaN, and then so is the hull
            return _hull([at(a.low), at(a.high)])
        case "atan2":  # monotone in each argument within a half-plane that the cut does not enter
            return _unknown_unless(
                _excludes_zero(a) + less(0, b.low), _hull([at(y, x) for y in a.ends for x in b.ends])
            )
        case "xlogx":  # convex, with its minimum at 1 / e
            low, high = _hull([at(a.low), at(a.high)])
            return apply("minimum", low, where(less(a.low, 0.37) * less(0.36, a.high), -1 / math.e - 1e-6, low)), high
        case "rsqrt":
            return _unknown_unless(less(0, a.low), (at(a.high), at(a.low)))
        case "abs" | "power":
            return at(relu(a.low) + relu(-a.high)), _hull([at(a.low), at(a.high)])[1]
        case "sin" | "cos":  # their slope is at most 1
            return at(a.low) - (a.high - a.low), at(a.low) + (a.high - a.low)
        case "less":
            return less(a.high, b.low), ONE - at_most(b.high, a.low)
        case "equal":
            return at_most(a.high, b.low) * at_most(b.high, a.low), ONE - less(a.high, b.low) - less(b.high, a.low)
        case "where" if len(a.ends) == 1:
            return at(a.low, args[1].low, b.low), at(a.low, args[1].high, b.high)
        case "where":
            test, yes, no = args
            is_no = apply("equal", test.low, 0) * apply("equal", test.high, 0)
            either = _hull([*yes.ends, *no.ends])
            low, high = (where(_excludes_zero(test), yes[k], where(is_no, no[k], either[k])) for k in (0, 1))
            return low, high
        case "sub_shift":
            return at(a.low, b.high), at(a.high, b.low)
        case "binade":
            return _unknown_unless(less(0, a.low), (at(a.low), at(a.high)))
        case "mod" if all(len(arg.ends) == 1 for arg in args[1:]):  # increasing within one period
            low, high = (at(end, args[1].low, b.low) for end in a)
            return _unknown_unless(
                at_most(low, high) * less((a.high - a.low) * 2, apply("abs", args[1].low)), (low, high)
            )
        case "mod" | "int64":
            return NAN, NAN
        case "argmin" | "argmax":
            return ZERO, constant(node.args[0].size - 1)
    raise NotImplementedError(f"{node.op} has no interval form")


def is_never_negative(node: Node) -> bool:
    """Nor -0, as far as its last operations tell."""

    def is_factor(inner: Node) -> bool:
        return inner.op != "mul" or inner.args[0] is inner.args[1]

    return all(
        factor.op in ("abs", "exp", "mul")
        or (factor.op == "power" and factor.data[0] % 2 == 0)
        or (factor.op == "constant" and factor.data[0] > 0)
        for factor in filter(is_factor, walk([node], stop=is_factor))
    )


def _hull(values: list[Node]) -> tuple[Node, Node]:
    def least(nodes: list[Node]) -> Node:
        return reduce(lambda a, b: apply("minimum", a, b), nodes)

    return least(values), -least([-value for value in values])


def _excludes_zero(interval: Interval) -> Node:
    return less(0, interval.low) + less(interval.high, 0)


def _unknown_unless(test: Node, ends: tuple[Node, Node]) -> tuple[Node, Node]:
    return where(test, ends[0], NAN), where(test, ends[1], NAN)
