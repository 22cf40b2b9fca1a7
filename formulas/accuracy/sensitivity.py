"""Bounds on how fast a formula changes with one product P, as sums of powers of |P| with coefficients.

The coefficients are hoisted wherever that is possible, so that a test of them costs a pair nothing.
"""

from collections.abc import Collection
from typing import NamedTuple

from ..analysis.edges import DISCRETE
from ..graph import ONE, PAIR, ZERO, Node, apply, is_hoisted, walk
from ..library.norms import largest_magnitude
from ..operations import INFINITY, NAN, at_most, less, plus, sign, sums_by_key, times, where
from ..primitives import facts

Bound = dict[float, Node] | None  # the coefficient of each power; None if no bound is known
_MOST_POWERS = 4
_LINEAR = frozenset({"add", "sub", "neg", "mul", "div", "where"})
_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5}


class Sensitivity(NamedTuple):
    size: Bound  # of |f|
    slope: Bound  # of |df / dP|
    relative: Bound  # of |df / dP| / |f|
    sign: Node | None  # f's: a value free of P, or NaN for the pairs where f has both


_UNKNOWN = Sensitivity(None, None, None, None)


def sensitivity(formula: Node, product: Node, is_positive: bool, splits_sums: bool = False) -> Sensitivity:
    """With `splits_sums`, the addends of the formula count as terms of their own, which cannot cancel.

    Comparisons and floors count as constants: whether they are is another test (crossings.py).
    """
    order = walk([formula], stop=is_hoisted)
    inner = set(walk(n.args[-1] if n.op == "div" else n for n in order if n.op == "div" or n.op not in _LINEAR))
    found = {product: Sensitivity({1: ONE}, {0: ONE}, {-1: ONE}, ONE if is_positive else None)}

    def of(node: Node) -> Sensitivity:
        if node in found:
            return found[node]
        size = None if node.axes == PAIR and node.size > 1 else {0.0: _largest(node)}
        return Sensitivity(size, {}, {}, sign(node) if node.size == 1 else None)

    for node in order:
        if node.op not in DISCRETE and not found.keys().isdisjoint(node.args):
            found[node] = _completed(node, _combined(node, [*map(of, node.args)], splits_sums and node not in inner))
    return of(formula)


def _completed(node: Node, known: Sensitivity) -> Sensitivity:
    """Where powers of P bound nothing, a scalar's own value does. Each pair then has its own coefficient."""
    if node.size > 1:
        return known
    own = abs(node)
    size = known.size or {0: own}
    relative = _product(known.slope, {0: ONE / own}) if known.relative is None else known.relative
    return Sensitivity(size, _product(size, relative) if known.slope is None else known.slope, relative, known.sign)


def _combined(node: Node, args: list[Sensitivity], is_split: bool) -> Sensitivity:
    a, b = args[0], args[-1]
    signs = a.sign and b.sign and a.sign * b.sign
    match facts(node).growth or node.op:
        case "neg":
            return a._replace(sign=a.sign and -a.sign)
        case "abs":
            return a._replace(sign=ONE)
        case "mul" | "strong_mul":
            slope = bound_sum(_product(a.slope, b.size), _product(a.size, b.slope))
            return Sensitivity(_product(a.size, b.size), slope, bound_sum(a.relative, b.relative), signs)
        case "div" | "strong_div":
            inverse = _raised(b.size, -1) if b.slope == {} and node.args[1].size == 1 else None
            relative = bound_sum(a.relative, b.relative)
            return Sensitivity(_product(a.size, inverse), _product(a.slope, inverse), relative, signs)
        case "add" | "sub" | "sub_shift":
            total = _either(a, b)
            if is_split:
                return total
            if a.sign is None or b.sign is None or node.op != "add":
                return total._replace(relative=None)
            is_alike, joint = at_most(ZERO, a.sign * b.sign), sign(a.sign + b.sign)
            return total._replace(relative=_only_if(is_alike, total.relative), sign=where(is_alike, joint, NAN))
        case "where" if a.slope == {}:
            return _either(_only_where(node.args[0], args[1], True), _only_where(node.args[0], b, False))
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
            return a
        case "power" | "sqrt" | "rsqrt":
            exponent = _ROOTS.get(node.op) or node.data[0]
            size = _raised(a.size, exponent) if exponent > 0 else None
            relative = _product(a.relative, {0: ONE * abs(exponent)})
            return Sensitivity(size, _product(size, relative), relative, a.sign if exponent % 2 == 1 else ONE)
        case "pow" if b.slope == {}:
            return _UNKNOWN._replace(relative=_product(a.relative, b.size))
    return _UNKNOWN


def _either(a: Sensitivity, b: Sensitivity) -> Sensitivity:
    return Sensitivity(bound_sum(a.size, b.size), bound_sum(a.slope, b.slope), bound_sum(a.relative, b.relative), None)


def _only_where(test: Node, branch: Sensitivity, is_true: bool) -> Sensitivity:
    """A pair's own coefficients count only in the branch that it takes."""

    def gated(bound: Bound) -> Bound:
        return bound and {
            exponent: c if c.axes != PAIR or test.size > 1 else where(test, c, 0) if is_true else where(test, 0, c)
            for exponent, c in bound.items()
        }

    return Sensitivity(gated(branch.size), gated(branch.slope), gated(branch.relative), branch.sign)


def _only_if(test: Node, bound: Bound) -> Bound:
    return bound and {exponent: where(test, coefficient, INFINITY) for exponent, coefficient in bound.items()}


def independent_addends(score: Node, products: Collection[Node]) -> Node:
    """The summed magnitudes of the finite terms that are added to the products on the way to a score."""
    found: dict[Node, Node] = dict.fromkeys(products, ZERO)

    def size(node: Node) -> Node:
        magnitude = abs(node)
        return found.get(node) or _largest(where(less(magnitude, INFINITY), magnitude, 0))

    for node in walk([score], stop=is_hoisted):
        if node in found or found.keys().isdisjoint(node.args):
            continue
        sizes = [size(arg) for arg in node.args[-2:]]
        if node.op in ("add", "sub", "neg", "where"):
            found[node] = sizes[0] if sizes[-1] is ZERO or node.op == "neg" else plus(*sizes)
        elif node.op in ("mul", "div") and ZERO not in sizes and (node.op == "mul" or node.args[1] not in found):
            found[node] = apply(node.op, *sizes)
        else:
            found[node] = ZERO
    return found.get(score, ZERO)


def _largest(node: Node) -> Node:
    return abs(node) if node.size == 1 else largest_magnitude(node)


def bound_sum(a: Bound, b: Bound) -> Bound:
    if a is None or b is None or len(a | b) > _MOST_POWERS:
        return None
    return sums_by_key([*a.items(), *b.items()])


def _product(a: Bound, b: Bound) -> Bound:
    if {} in (a, b):
        return {}
    if a is None or b is None:
        return None
    total: Bound = {}
    for m, c in a.items():
        total = bound_sum(total, {m + n: times(c, d) for n, d in b.items()})
    return total


def _raised(bound: Bound, exponent: float) -> Bound:
    """A bound to the power `exponent`, or None unless the bound has a single term."""
    if bound is None or len(bound) != 1:
        return None
    ((power, coefficient),) = bound.items()
    return {power * exponent: raised(coefficient, exponent)}


def raised(node: Node, exponent: float) -> Node:
    if node is ONE or exponent == 1:
        return node
    cheaper = {-1: ONE / node, 2: node * node, 0.5: apply("sqrt", node)}
    return cheaper.get(exponent) or apply("pow", node, exponent)
