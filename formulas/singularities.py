"""Higher derivatives of functions of a distance r, at r = 0.

The derivative of r = sqrt(s) divides by r, and is taken as 0 at 0. That is right for a gradient, but a curvature keeps
a term F'(r) / r, whose limit is F''(0). So where a distance is 0, a higher derivative is expanded as a Laurent series
in r, with the difference vector held at 0. If no negative power is left, the derivative exists, and is the constant
term. Otherwise it does not, and the convention stands.

The derivatives in primitives.py leave markers at these poles. "inverse_root" is the 1 / sqrt(s) in a root's derivative,
"abs_slope" is the sign of u in that of |u|, and "kink" is the derivative of that sign: 1 / r at u = 0, and 0 elsewhere.
"""

import math
from functools import lru_cache, reduce
from operator import add

from .derivatives import tangent
from .graph import ONE, PARAMETER, REARRANGEMENTS, ZERO, Node, apply, derived, fold, rewrite, spread, supplied, walk
from .operations import at_most, base_of_square, equal, sign, strong_div, strong_mul, sums_by_key, where
from .primitives import facts

_R = supplied("distance", 0, PARAMETER)
_ROUNDING = 2.0**-16  # a coefficient this small beside its terms has cancelled
_LINEAR = REARRANGEMENTS | {"sum", "neg"}
_PRODUCTS = "mul", "strong_mul"
_QUOTIENTS = "div", "strong_div"

# A Laurent series. The key (n, squares) holds the coefficient of 1 / rⁿ, which is 0 unless all those squared
# distances are. A coefficient is itself a formula of r, with no pole.
Key = tuple[int, frozenset[Node]]
Series = dict[Key, Node]
_REGULAR: Key = 0, frozenset()  # the key of the part with no pole


@lru_cache(maxsize=1024)
def poles(formula: Node) -> tuple[Node, ...]:
    """The nodes that divide by a distance. A first derivative needs no limit, and so counts as having none."""
    found = tuple(node for node in walk([formula]) if node.op in ("inverse_root", "kink"))
    return found if any(node.op == "kink" or node.data[0] for node in found) else ()


def varies_with_distance(part: Node, formula: Node) -> bool:
    """Whether the formula's limit depends on how this part of it varies near r = 0."""
    radicands = {pole.args[0] for pole in poles(formula)}
    return bool(radicands) and any(_argument_of_pole(node) in radicands for node in walk([part]))


def with_poles_marked(formula: Node) -> Node:
    """The formula with every pole marked as a higher derivative's, so that each term alone still takes its limit."""
    if not poles(formula):
        return formula
    return rewrite([formula], lambda n: apply(n.op, *n.args, data=(1,)) if n.op == "inverse_root" else n)[0]


def is_at_pole(formula: Node) -> Node:
    """A scalar that is not 0 where the formula needs its limit."""
    zeros = dict.fromkeys(equal(pole.args[0], 0) for pole in poles(formula))
    return reduce(add, (zero if zero.size == 1 else fold("sum", zero) for zero in zeros))


def with_limits(formula: Node) -> Node:
    """The formula, but equal to its limit where a distance is 0 and that limit exists."""
    return _Expansion(formula).limit(formula) if poles(formula) else formula


def _argument_of_pole(node: Node) -> Node | None:
    """The value at whose zero the node or its derivative has a pole, or None if neither has one."""
    if branch_point := facts(node).branch_point:
        return branch_point.radicand(*node.args)
    return node.args[0] if node.op in ("abs", "inverse_root", "kink") else None


def _square_and_factor(node: Node) -> tuple[Node, Node]:
    """Splits a radicand such as 3 s / l² into its squared distance s and the factor 3 / l².

    The roots of all multiples of one squared distance vanish together.
    """
    factor = ONE
    while node.op in ("mul", "div"):
        square, other = node.args
        if node.op == "mul" and square.axes < other.axes:
            square, other = other, square
        if other.axes == node.axes or square.size != node.size:
            break
        node, factor = square, apply(node.op, factor, other)
    return node, factor


def _differences(square: Node) -> list[Node]:
    """The vectors whose squares add up to `square`, and so are 0 where it is. Empty unless it is a sum of squares."""
    order = walk([square], stop=lambda node: node.op not in ("sum", "add"))
    bases = [base_of_square(node) for node in order if node.op not in ("sum", "add")]
    return [] if None in bases else [base for base in bases if base]


class _Expansion:
    """The Laurent series in r of every node of a formula."""

    def __init__(self, formula: Node) -> None:
        self._roots = [pole.args[0] for pole in poles(formula) if pole.op == "inverse_root"]
        self._kinks = {pole.args[0] for pole in poles(formula) if pole.op == "kink"}
        self._squares = dict(map(_square_and_factor, self._roots))
        self._vanishing: dict[Node, frozenset[Node]] = {}  # for a coefficient, the squares with which it is 0
        for square in self._squares:
            for vector in _differences(square) if square.size == 1 else ():
                self._vanishing[vector] = self._vanishing.get(vector, frozenset()) | {square}
        self._series: dict[Node, Series] = {}
        for node in walk([formula]):
            self._series[node] = self._expand(node)

    def limit(self, node: Node) -> Node:
        """The constant term of the node's series where its poles cancel, and elsewhere the value by convention."""
        series = self._series[node]
        plain = _at_zero(series.get(_REGULAR, ZERO))
        coefficients: dict[int, list[Node]] = {}  # by the power of 1 / r
        for (degree, _), coefficient in series.items():
            for order, term in enumerate(_taylor(coefficient, degree) if degree else ()):
                coefficients.setdefault(degree - order, []).append(term)
        if 0 not in coefficients:
            return spread(plain, node.size)
        constant = reduce(add, coefficients.pop(0), plain)
        cancels = (_is_rounding(reduce(add, terms)) for terms in coefficients.values())
        return spread(where(reduce(Node.__mul__, cancels), constant, plain), node.size)

    def _expand(self, node: Node) -> Series:
        """The node's series, from those of its arguments."""
        args = [self._series[arg] for arg in node.args]
        if node.op == "inverse_root":
            square, factor = _square_and_factor(node.args[0])
            zeros = frozenset([square] if square.size == 1 else [])
            regular = apply("rsqrt", self._finite(node.args[0]))
            self._vanishing[regular] = zeros
            return {_REGULAR: regular, (1, zeros): equal(square, 0) * apply("rsqrt", abs(factor))}
        if node.op == "kink":
            return {(1, frozenset()): equal(node.args[0], 0)}
        if all(arg.keys() == {_REGULAR} for arg in args):
            return {_REGULAR: self._near_zero(node)}
        if node.op in _LINEAR:
            return {key: node.with_args(spread(term, node.args[0].size)) for key, term in args[0].items()}
        if node.op in _PRODUCTS:
            return self._product(*args)
        if node.op in ("add", "sub"):
            return sums_by_key([*args[0].items(), *((k, t if node.op == "add" else -t) for k, t in args[1].items())])
        if node.op in _QUOTIENTS:
            return {key: strong_div(term, self._finite(node.args[1])) for key, term in args[0].items()}
        if node.op == "where":
            test = self._finite(node.args[0])
            _, yes, no = args
            return {key: where(test, yes.get(key, ZERO), no.get(key, ZERO)) for key in yes | no}
        return {_REGULAR: self._near_zero(node)}

    def _finite(self, node: Node) -> Node:
        """The node as a formula with no pole, fit to be the argument of a nonlinear function."""
        series = self._series[node]
        return spread(series[_REGULAR], node.size) if series.keys() == {_REGULAR} else self.limit(node)

    def _near_zero(self, node: Node) -> Node:
        """The node as a function of r, where a distance in it is 0."""
        value = node.with_args(*map(self._finite, node.args))
        pole = _argument_of_pole(node)
        if node.op == "abs" and pole in self._kinks:
            value = value + strong_mul(equal(node.args[0], 0), _R)
        elif (branch_point := facts(node).branch_point) and pole and pole in self._roots:
            square, factor = _square_and_factor(pole)
            root = strong_mul(equal(square, 0) * apply("sqrt", abs(factor)), _R)
            value = value + branch_point.increment(node.args[0], root)
        if node in self._squares:
            value = value + strong_mul(equal(node, 0) * sign(self._squares[node]), _R, _R)
        return value

    def _product(self, a: Series, b: Series) -> Series:
        """The product of two series, without the terms that vanish where their pole lies. That keeps series short."""
        terms = []
        for (m, left_zeros), left in a.items():
            for (n, right_zeros), right in b.items():
                term = strong_mul(left, right)
                zeros = left_zeros | right_zeros
                if zeros.isdisjoint(self._vanishes_with(term)):
                    terms.append(((m + n, zeros), term))
        return sums_by_key(terms)

    def _vanishes_with(self, coefficient: Node) -> frozenset[Node]:
        """The squared distances at whose zeros the coefficient is 0 too."""
        known = self._vanishing
        for node in walk([coefficient], stop=known.__contains__):
            if node in known:
                continue
            if node.op in _PRODUCTS:
                known[node] = known[node.args[0]] | known[node.args[1]]
            elif node.op in (*_LINEAR, *_QUOTIENTS, "power"):
                known[node] = known[node.args[0]]
            elif node.op in ("add", "sub", "where"):
                terms = [known[arg] for arg in node.args[-2:] if arg is not ZERO]
                known[node] = frozenset.intersection(*terms) if terms else frozenset()
            else:
                known[node] = frozenset()
        return known[coefficient]


def _taylor(formula: Node, most: int) -> list[Node]:
    """The formula's Taylor coefficients of r⁰ to r^most, or up to the last that it has."""
    derivatives = [formula]
    while len(derivatives) <= most and (step := tangent(derivatives[-1], {_R: ONE})):
        derivatives.append(step)
    return [_at_zero(each) / math.factorial(n) if n > 1 else _at_zero(each) for n, each in enumerate(derivatives)]


def _at_zero(formula: Node) -> Node:
    """The formula at r = 0, without the terms that then vanish."""

    def without_r(node: Node) -> Node:
        zeros = [arg is ZERO or (arg.op == "spread" and arg.args[0] is ZERO) for arg in node.args]
        if node is _R or (node.op == "strong_mul" and any(zeros)):
            return spread(ZERO, node.size)
        return spread(node.args[0 if zeros[1] else 1], node.size) if node.op == "add" and any(zeros) else node

    return rewrite([formula], without_r)[0]


def _is_rounding(total: Node) -> Node:
    """Whether a sum of products is 0 but for the rounding of its terms."""
    magnitudes: dict[Node, Node] = {}
    passing = {*_LINEAR, *_PRODUCTS, *_QUOTIENTS, "add", "sub", "where"}
    for node in walk([total], stop=lambda node: node.op not in passing):
        if node.op not in passing:
            magnitudes[node] = abs(node)
        elif node.op == "neg":
            magnitudes[node] = magnitudes[node.args[0]]
        elif node.op in _QUOTIENTS:
            magnitudes[node] = strong_div(magnitudes[node.args[0]], abs(node.args[1]))
        elif node.op == "where":
            magnitudes[node] = where(node.args[0], *(magnitudes[arg] for arg in node.args[1:]))
        else:
            op = "add" if node.op == "sub" else node.op
            magnitudes[node] = derived(op, tuple(magnitudes[arg] for arg in node.args), node.data, node.size)
    return at_most(abs(total), magnitudes[total] * _ROUNDING)
