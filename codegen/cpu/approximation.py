"""The polynomials and the split constants of functions.py, which are derived here and not tabulated."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import mpmath

from .builder import Value, multiply_add

exact = mpmath.mp.clone()  # the functions and constants of mpmath, with digits to spare
exact.prec = 200


def polynomial(
    x: Value, function: Callable[[Any], Any], low: float, high: float, terms: tuple[int, int], scale: float = 1
) -> Value:
    """Approximates a function of `exact` numbers from `low` to `high`. `terms` are for float32 and for float64."""
    *others, last = _coefficients(function, low, high, terms[x.type.element == "double"])
    result = x.builder.value(scale * last, x.type)
    for coefficient in reversed(others):
        result = multiply_add(result, x, scale * coefficient)
    return result


@lru_cache(maxsize=64)
def _coefficients(function: Callable[[Any], Any], low: float, high: float, terms: int) -> list[float]:
    """Interpolation at Chebyshev's nodes is nearly the best. They are shifted a little, so that none is 0."""
    nodes = [low + (high - low) * (1 + exact.cospi((k + 0.50001) / terms)) / 2 for k in range(terms)]
    found = [function(node) for node in nodes]
    for order in range(1, terms):  # Newton's divided differences
        for k in reversed(range(order, terms)):
            found[k] = (found[k] - found[k - 1]) / (nodes[k] - nodes[k - order])
    for order in reversed(range(terms - 1)):  # multiplied out
        for k in range(order, terms - 1):
            found[k] -= nodes[order] * found[k + 1]
    return list(map(float, found))


def pieces(constant: Any, bits: int, count: int) -> list[float]:
    """Numbers that add up to the constant. All but the last have so few bits that small multiples are exact."""
    found = []
    for _ in range(count - 1):
        fraction, exponent = exact.frexp(constant)
        found.append(float(exact.ldexp(exact.nint(exact.ldexp(fraction, bits)), exponent - bits)))
        constant -= found[-1]
    return [*found, float(constant)]
