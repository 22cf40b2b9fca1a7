"""Bounds on how fast a formula changes with one product P, as sums of powers of |P| with coefficients.

The coefficients are hoisted wherever that is possible, so that a test of them costs a pair nothing.
"""

from collections.abc import Collection
from typing import NamedTuple

from ..analysis.edges import DISCRETE
from ..graph import ONE, PAIR, ZERO, Node, apply, constant, is_hoisted, walk
from ..library.functions import maximum
from ..library.norms import largest_magnitude
from ..operations import INFINITY, NAN, at_most, less, plus, sign, sums_by_key, times, where
from ..primitives import facts

Bound = dict[float, Node] | None  # the coefficient of each power of |P|; None if no bound is known
_MOST_POWERS = 4
_DISTRIBUTIVE = ("add", "sub", "neg", "mul", "div", "where")  # a sum under only these splits into terms of the formula
_STEADY = 2.0**-16  # a change of a quarter, times this, is the tolerance of float32
_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5}


class Sensitivity(NamedTuple):
    magnitude: Bound  # of |f|
    slope: Bound  # of |df / dP|
    relative: Bound  # of |df / dP| / |f|
    sign: Node | None  # the sign of f, as a formula free of P. It is NaN for pairs where f has both, None if unknown
    least: Node = ZERO  # a hoisted lower bound on |f|, for the pairs where `sign` is not NaN


_UNKNOWN = Sensitivity(None, None, None, None)


def sensitivity(
    formula: Node, product: Node, is_positive: bool, splits_sums: bool = False, is_near: bool = False
) -> Sensitivity:
    """Bounds on a formula f and on its derivative for the `product` P.

    With `splits_sums`, the addends of the formula count as terms of their own, which cannot cancel; but a distance may
    still cancel a number, as in a residual. Comparisons and floors count as constants, which crossings.py tests.

    The relative change of c + P is at most 1 / P, and also 1 / c. `is_near` takes the second, which suits a small P.
    """
    order = walk([formula], stop=is_hoisted)
    inner = set(walk(n.args[-1] if n.op == "div" else n for n in order if n.op == "div" or n.op not in _DISTRIBUTIVE))
    found = {product: Sensitivity({1: ONE}, {0: ONE}, {-1: ONE}, ONE if is_positive else None)}

    def of(node: Node) -> Sensitivity:
        if node in found:
            return found[node]
        magnitude = None if node.axes == PAIR and node.size > 1 else {0.0: largest_magnitude(node)}
        if node.size > 1:
            return Sensitivity(magnitude, {}, {}, None)
        return Sensitivity(magnitude, {}, {}, sign(node), abs(node) if is_near and node.axes != PAIR else ZERO)

    estimated = {}  # for each magnitude that only a pair's own estimate gives, its relative change
    for node in order:
        if node.op not in DISCRETE and not found.keys().isdisjoint(node.args):
            is_residual = is_positive and not all(arg in found for arg in node.args)
            known = _combined(node, [*map(of, node.args)], splits_sums and node not in inner and not is_residual)
            found[node] = _completed(node, known)
            if known.magnitude is None and node.size == 1:
                estimated[abs(node)] = found[node].relative
    whole = of(formula)
    return whole._replace(
        slope=_where_steady(whole.slope, estimated), relative=_where_steady(whole.relative, estimated)
    )


def _where_steady(bound: Bound, estimated: dict[Node, Bound]) -> Bound:
    """The bound, raised so that no pair passes unless the `estimated` magnitudes in it are near their true values.

    An estimate far out in the tail of a steep sigmoid would else report a slope of 0, on the wrong side of the step.
    """
    for own, change in reversed(estimated.items()):
        if bound and own in walk(bound.values()):
            bound = bound_sum(bound, _bound_product(change, {0: constant(_STEADY)}))
    return bound


def _completed(node: Node, known: Sensitivity) -> Sensitivity:
    """Fills in a scalar's missing bounds from its own value. Each pair then has its own coefficient."""
    if node.size > 1:
        return known
    own = abs(node)
    magnitude = known.magnitude or {0: own}
    relative = _bound_product(known.slope, {0: ONE / own}) if known.relative is None else known.relative
    slope = _bound_product(magnitude, relative) if known.slope is None else known.slope
    return known._replace(magnitude=magnitude, slope=slope, relative=relative)


def _combined(node: Node, args: list[Sensitivity], is_split: bool) -> Sensitivity:
    """The node's sensitivity, from those of its arguments."""
    a, b = args[0], args[-1]
    signs = a.sign and b.sign and a.sign * b.sign
    match facts(node).growth or node.op:
        case "neg":
            return a._replace(sign=a.sign and -a.sign)
        case "abs":
            return a._replace(sign=ONE, least=ZERO)
        case "mul" | "strong_mul":
            slope = bound_sum(_bound_product(a.slope, b.magnitude), _bound_product(a.magnitude, b.slope))
            return Sensitivity(
                _bound_product(a.magnitude, b.magnitude), slope, bound_sum(a.relative, b.relative), signs
            )
        case "div" | "strong_div":
            relative = bound_sum(a.relative, b.relative)
            if b.slope != {}:
                return Sensitivity(None, None, relative, signs)
            inverse = _bound_power(b.magnitude, -1) if node.args[1].size == 1 else None
            return Sensitivity(_bound_product(a.magnitude, inverse), _bound_product(a.slope, inverse), relative, signs)
        case "add" | "sub" | "sub_shift":
            return _of_sum(a, b, node.op == "add", is_split)
        case "where" if a.slope == {}:
            return _either(_only_where(node.args[0], args[1], True), _only_where(node.args[0], b, False))
        case "exponential" if steepening := facts(node).steepening:
            rate = bound_sum({0: ONE}, _bound_product(a.magnitude, {0: constant(steepening)}))
            return Sensitivity(None, None, _bound_product(a.slope, rate), ONE)
        case "exponential":
            return Sensitivity(None, None, a.slope, ONE)
        case "logarithmic":
            return _UNKNOWN._replace(slope=a.relative)
        case "saturating" if a.sign:
            relative = _only_if(at_most(ZERO, a.sign), a.relative)
            return Sensitivity(None, relative, relative, a.sign)
        case "unit slope":
            return _UNKNOWN._replace(slope=a.slope)
        case "concave":
            return a._replace(least=ZERO)
        case "power" | "sqrt" | "rsqrt":
            exponent = _ROOTS.get(node.op) or node.data[0]
            magnitude = _bound_power(a.magnitude, exponent) if exponent > 0 else None
            relative = _bound_product(a.relative, {0: ONE * abs(exponent)})
            return Sensitivity(
                magnitude, _bound_product(magnitude, relative), relative, a.sign if exponent % 2 == 1 else ONE
            )
        case "pow" if b.slope == {}:
            return _UNKNOWN._replace(relative=_bound_product(a.relative, b.magnitude))
    return _UNKNOWN


def _of_sum(a: Sensitivity, b: Sensitivity, is_added: bool, is_split: bool) -> Sensitivity:
    """The sensitivity of a + b, or else of a - b. Unless it is split, its addends must be known not to cancel."""
    total, least = _either(a, b), plus(a.least, b.least)
    if a.sign is None or b.sign is None or not is_added:
        return total if is_split else total._replace(relative=None)
    if is_split and least is ZERO:
        return total
    is_alike = at_most(ZERO, a.sign * b.sign)
    relative = total.relative if least is ZERO else _bound_product(total.slope, {0: ONE / least})
    joint = where(is_alike, sign(a.sign + b.sign), NAN)
    return total._replace(relative=_only_if(is_alike, relative), sign=joint, least=least)


def _either(a: Sensitivity, b: Sensitivity) -> Sensitivity:
    """Bounds that hold for a and for b, and for their sum if it does not cancel.

    The relative change of such a sum is a weighted mean of its addends', so it is at most the larger.
    """
    relative = _bound_max(a.relative, b.relative)
    return Sensitivity(bound_sum(a.magnitude, b.magnitude), bound_sum(a.slope, b.slope), relative, None)


def _only_where(test: Node, branch: Sensitivity, is_true: bool) -> Sensitivity:
    """A branch's sensitivity, with each pair's own coefficients set to 0 where it takes the other branch."""

    def gated(bound: Bound) -> Bound:
        return bound and {
            exponent: c if c.axes != PAIR or test.size > 1 else where(test, c, 0) if is_true else where(test, 0, c)
            for exponent, c in bound.items()
        }

    return Sensitivity(gated(branch.magnitude), gated(branch.slope), gated(branch.relative), branch.sign)


def _only_if(test: Node, bound: Bound) -> Bound:
    """The bound where the test holds, and inf elsewhere."""
    return bound and {exponent: where(test, coefficient, INFINITY) for exponent, coefficient in bound.items()}


def independent_addends(score: Node, products: Collection[Node]) -> Node:
    """The summed magnitudes of the finite terms that are added to the products on the way to a score."""
    found: dict[Node, Node] = dict.fromkeys(products, ZERO)

    def addends(node: Node) -> Node:
        magnitude = abs(node)
        return found.get(node) or largest_magnitude(where(less(magnitude, INFINITY), magnitude, 0))

    for node in walk([score], stop=is_hoisted):
        if node in found or found.keys().isdisjoint(node.args):
            continue
        magnitudes = [addends(arg) for arg in node.args[-2:]]
        if node.op in ("add", "sub", "neg", "where"):
            found[node] = magnitudes[0] if magnitudes[-1] is ZERO or node.op == "neg" else plus(*magnitudes)
        elif node.op in ("mul", "div") and ZERO not in magnitudes and (node.op == "mul" or node.args[1] not in found):
            found[node] = apply(node.op, *magnitudes)
        else:
            found[node] = ZERO
    return found.get(score, ZERO)


def bound_sum(a: Bound, b: Bound) -> Bound:
    """The sum of two bounds, or None if either is unknown or it would have too many powers."""
    if a is None or b is None or len(a | b) > _MOST_POWERS:
        return None
    return sums_by_key([*a.items(), *b.items()])


def _bound_max(a: Bound, b: Bound) -> Bound:
    """A bound on the larger of two, or None where `bound_sum` is."""
    if a is None or b is None or len(a | b) > _MOST_POWERS:
        return None
    return a | b | {power: maximum(a[power], b[power]) for power in a if power in b and a[power] is not b[power]}


def _bound_product(a: Bound, b: Bound) -> Bound:
    if {} in (a, b):
        return {}
    if a is None or b is None:
        return None
    total: Bound = {}
    for m, c in a.items():
        total = bound_sum(total, {m + n: times(c, d) for n, d in b.items()})
    return total


def _bound_power(bound: Bound, exponent: float) -> Bound:
    """A bound to the power `exponent`, or None unless the bound has a single term."""
    if bound is None or len(bound) != 1:
        return None
    ((power, coefficient),) = bound.items()
    return {power * exponent: raised(coefficient, exponent)}


def raised(node: Node, exponent: float) -> Node:
    """node^exponent, by the cheapest primitive."""
    if node is ONE or exponent == 1:
        return node
    cheaper = {-1: ONE / node, 2: node * node, 0.5: apply("sqrt", node)}
    return cheaper.get(exponent) or apply("pow", node, exponent)
