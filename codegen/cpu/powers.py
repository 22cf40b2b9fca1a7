"""`pow` on vectors. An error in b log a is the power's relative error, so that product needs ten bits to spare."""

import math
from typing import Any

from .approximation import exact, polynomial
from .builder import Value, Variable, intrinsic, multiply_add, where
from .functions import exp, exp2_to_float32, exponent_and_rest, ln2, mended, with_sign

_HUGE = 2.0**64  # such an exponent makes the power of any base but ±1 infinite or 0


def pow(a: Value, b: Value) -> Value:
    """Small multiples of a half, as in gravity, take a root and products, unless those might leave the range."""
    size, result = abs(b), Variable(a)
    is_quick = intrinsic("floor", 2 * size).equals(2 * size) & (size <= 2.5) & (a > 2.0**-40) & (a < 2.0**40)
    with a.builder.when(is_quick.any()):
        power = where(intrinsic("floor", size) < size, intrinsic("sqrt", a), 1)
        for least in (1, 2):
            power = where(size >= least, power * a, power)
        result.set(where(b < 0, 1 / power, power))
    return mended(result.get(), ~is_quick, lambda: a.builder.call_shared("any_power", _any_power, a, b))


def _any_power(a: Value, b: Value) -> Value:
    size = (_in_two_parts if a.type.element == "double" else _through_float64)(abs(a), b)
    is_ordinary = (a > 0) & (a < math.inf) & (abs(b) < _HUGE)
    return mended(size, ~is_ordinary, lambda: _at_edges(a, b, size))


def _at_edges(a: Value, b: Value, size: Value) -> Value:
    """`size` is |a|^b where a is finite and not 0, and b is not huge."""
    is_extreme = a.equals(0) | ~(abs(a) < math.inf) | ~(abs(b) < _HUGE)
    growth = where(abs(a) < 1, -b, where(a.is_nan(), a, b))  # has the sign of b log |a|
    size = where(is_extreme, where(growth < 0, 0, growth * math.inf), size)
    size = where(b.equals(0) | (abs(a).equals(1) & ~b.is_nan()), 1, size)
    is_whole = intrinsic("floor", b).equals(b)
    is_odd = is_whole & intrinsic("floor", b * 0.5).differs(b * 0.5)
    is_undefined = (a < 0) & (a > -math.inf) & ~is_whole
    return where(a.equals(1), 1, where(is_undefined, math.nan, where(is_odd, with_sign(size, a), size)))


def _log2_ratio(square: Any) -> Any:
    s = exact.sqrt(square)
    return 2 * exact.atanh(s) / (s * exact.ln2)


def _through_float64(a: Value, b: Value) -> Value:
    """2^(b log₂ a), where the logarithm has only as many terms as float32 needs."""
    n, f = (part.to("double") for part in exponent_and_rest(a))
    s = f / (2 + f)
    logarithm = multiply_add(s, polynomial(s * s, _log2_ratio, 0, 0.0295, (5, 5)), n)
    return exp2_to_float32(b.to("double") * logarithm)


# float64 has no wider type, so it keeps a number as a sum of two. Products of few bits are exact without an FMA.


def _leading(x: Value, bits: int) -> Value:
    return (x.bits() & -(1 << 53 - bits)).as_real()


def _in_two_parts(a: Value, b: Value) -> Value:
    high, low = _long_log(a)
    b_high = _leading(b, 26)
    product, rest = b_high * high, multiply_add(b - b_high, high, b * low)
    exponent = product + rest
    power = exp(exponent)
    return where((power > 0) & (power < math.inf), multiply_add(power, (product - exponent) + rest, power), power)


def _atanh_tail(square: Any) -> Any:
    h = exact.sqrt(square)
    return 2 * (exact.atanh(h) - h - h**3 / 3) / h**5


def _long_log(x: Value) -> tuple[Value, Value]:
    """The leading 26 bits of the logarithm, and the rest.

    With x = 2ⁿ (1 + f) and s = f / (2 + f), log(1 + f) = 2 atanh(h) + 2 atanh(u), where u = (s - h) / (1 - s h).
    h is s cut to 17 bits, so that its cube is exact.
    """
    n, f = exponent_and_rest(x)
    s = f / (2 + f)
    h, f_high = _leading(s, 17), _leading(f, 36)
    u = (f - 2 * h - h * f_high - h * (f - f_high)) / ((2 + f) - h * f)
    square = h * h
    cube = square * h
    cubic = _leading(cube * (2 / 3), 50)
    ln2_high, ln2_low = ln2(x)
    small = multiply_add(2 * cube - 3 * cubic, 1 / 3, n * ln2_low) + u * multiply_add(u * u, 2 / 3, 2)
    tail = multiply_add(cube * square, polynomial(square, _atanh_tail, 0, 0.0295, (8, 8)), small)
    high = _leading(n * ln2_high + 2 * h + cubic + tail, 26)
    return high, n * ln2_high - high + 2 * h + cubic + tail
