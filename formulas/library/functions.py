"""Special functions, built from the primitives. They take no code of their own in any engine, and no derivative."""

import math
from functools import reduce

from .. import scans
from ..graph import ONE, Node, apply, concat, constant, fold, positions, window
from ..limits import check_nodes
from ..operations import at_most, clamp, equal, less, power, sign, where
from .tensors import outer

# Below this argument, so many terms of the series of sin(x) / x give it and its derivative to float64's rounding.
_SERIES_BELOW = 0.5
_SERIES_TERMS = 8
_MOST_DECIMALS = 300  # float64 holds such a power of ten


def minimum(a: Node, b: Node) -> Node:
    return apply("minimum", a, b)


def maximum(a: Node, b: Node) -> Node:
    return -minimum(-a, -b)


def clamp_by_any_bounds(a: Node, low: Node, high: Node) -> Node:
    """A clamp whose bounds may cross, which gives `high`, or be NaN, which gives NaN."""
    least = where(less(high, low), high, where(equal(high, high), low, high))
    return _unless_nan(least, clamp(a, least, high))


def clamp_below(a: Node, low: Node) -> Node:
    return _unless_nan(low, where(less(a, low), low, a))


def clamp_above(a: Node, high: Node) -> Node:
    return _unless_nan(high, where(less(high, a), high, a))


def _unless_nan(bound: Node, clamped: Node) -> Node:
    return clamped if bound.op == "constant" else where(equal(bound, bound), clamped, bound)


def unequal(a: Node, b: Node) -> Node:
    return equal(equal(a, b), 0)


def ifelse(test: Node, a: Node, b: Node) -> Node:
    """a where the test is at least 0, and b elsewhere, as in KeOps."""
    return where(at_most(constant(0), test), a, b)


def within(a: Node, low: Node, high: Node) -> Node:
    return at_most(low, a) * at_most(a, high)


def softplus(a: Node) -> Node:
    negative = less(a, 0)
    return where(negative, 0, a) + apply("log1p", apply("exp", where(negative, a, -a)))


def silu(a: Node) -> Node:
    return a * apply("sigmoid", a)


def gelu(a: Node) -> Node:
    """1 + erf(z) is written as erfc(-z), which does not cancel."""
    return a * 0.5 * apply("erfc", a * -math.sqrt(0.5))


def tanh_gelu(a: Node) -> Node:
    """The usual approximation, with (1 + tanh z) / 2 written as sigmoid 2z, which does not cancel."""
    return a * apply("sigmoid", (a + power(a, 3) * 0.044715) * (2 * math.sqrt(2 / math.pi)))


def leaky_relu(a: Node, slope: Node) -> Node:
    return where(less(0, a), a, a * slope)


def sinxdivx(a: Node) -> Node:
    """sin(a) / a. Near 0 it is a series, since the quotient's derivatives would cancel."""
    is_small = less(abs(a), _SERIES_BELOW)
    square = power(a, 2)
    coefficients = (constant((-1) ** n / math.factorial(2 * n + 1)) for n in reversed(range(_SERIES_TERMS)))
    return where(is_small, reduce(lambda total, c: total * square + c, coefficients), apply("sin", a) / a)


def rounded(a: Node, decimals: int = 0) -> Node:
    """a, rounded to this many decimals. Halves go away from zero."""
    if abs(decimals) > _MOST_DECIMALS:
        raise ValueError(f"rounding takes from -{_MOST_DECIMALS} to {_MOST_DECIMALS} decimals, not {decimals}")
    scaled = abs(a) * 10.0**decimals if decimals else abs(a)
    below = apply("floor", scaled)
    whole = sign(a) * (below + at_most(constant(0.5), scaled - below))
    return whole / 10.0**decimals if decimals else whole


def mod(a: Node, modulus: Node, offset: Node | float = 0) -> Node:
    """a less the multiple of the modulus that puts it between offset and offset + modulus. Exact for any quotient."""
    return apply("mod", a, modulus, offset)


def one_hot(a: Node, size: int) -> Node:
    if a.size != 1 or size < 1:
        raise ValueError(f"one_hot takes a scalar to a size from 1, not a vector of size {a.size} to size {size}")
    return equal(positions(size), apply("floor", a + 0.5))


def product(a: Node) -> Node:
    """The product of the features, as a tree that multiplies the vector's halves."""
    while a.size > 1:
        a = concat(a, ONE) if a.size % 2 else a
        a = window(a, 0, a.size // 2) * window(a, a.size // 2, a.size // 2)
    return a


def bspline(knots: Node, x: Node, degree: int) -> Node:
    """The B-spline basis at x, by the Cox–de Boor recursion on half-open intervals. A repeated knot's term is 0."""
    if x.size != 1 or not 0 <= degree < knots.size - 1:
        raise ValueError(
            f"a B-spline on {knots.size} knots takes a scalar and a degree from 0 to {knots.size - 2}, "
            f"not a vector of size {x.size} and degree {degree}"
        )
    check_nodes(16 * degree, "a B-spline of this degree")
    size = knots.size - 1
    basis = where(less(x, window(knots, 0, size)), 0, less(x, window(knots, 1, size)))
    for step in range(1, degree + 1):
        first, last = window(knots, 0, basis.size), window(knots, step, basis.size)
        scaled = basis * where(equal(first, last), 0, ONE / (last - first))
        basis = window((x - first) * scaled, 0, size - step) + window((last - x) * scaled, 1, size - step)
    return basis


def soft_dtw(x: Node, y: Node, gamma: Node) -> Node:
    """Soft dynamic time warping of two scalar series. It is symmetric, and a kernel keeps a row of the shorter."""
    if gamma.size != 1:
        raise ValueError(f"soft-DTW takes a scalar gamma, not a vector of size {gamma.size}")
    x, y = (x, y) if x.size >= y.size else (y, x)
    costs = power(outer("sub", x, y), 2)
    return fold("sum", costs) if y.size == 1 else scans.soft_dtw(costs, gamma, y.size)
