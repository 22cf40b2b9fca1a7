"""Elementary functions on vectors of float32 or float64. Each is within 4 ulps, as the bounds of skipping need.

Each reduces its argument to a short interval, and takes a polynomial there. Rare arguments take a branch.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .approximation import exact, pieces, polynomial
from .builder import Value, Variable, capped, floored, intrinsic, multiply_add, where


class Format(NamedTuple):
    fraction: int  # bits
    bias: int  # of the exponent

    @property
    def least_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def largest(self) -> float:
        return (2 - 2.0**-self.fraction) * 2.0**self.bias

    @property
    def lift(self) -> float:
        """A factor that makes every subnormal number normal, and its products with modest numbers too (lifts.py)."""
        return 2.0 ** (self.fraction + 33)

    @property
    def rounder(self) -> float:
        """Adding this rounds a modest number to an integer, which the sum's lowest bits then hold."""
        return 1.5 * 2.0**self.fraction


def format_of(x: Value) -> Format:
    return Format(23, 127) if x.type.element == "float" else Format(52, 1023)


def mended(result: Value, is_rare: Value, careful: Callable[[], Value]) -> Value:
    """The result, but for the rare lanes, which take the careful one. That is computed only if a lane needs it."""
    variable = Variable(result)
    with result.builder.when(is_rare.any(), is_rare=True):
        variable.set(where(is_rare, careful(), result))
    return variable.get()


def with_sign(magnitude: Value | float, of: Value) -> Value:
    return intrinsic("copysign", magnitude, of)


# Exponentials. With x = n ln 2 + r, exp(x) = 2ⁿ (1 + r P(r)).


def _expm1_ratio(r: Any) -> Any:
    return exact.expm1(r) / r


def _exp2_ratio(r: Any) -> Any:
    return exact.expm1(r * exact.ln2) / r


def _expm1_rest(r: Any) -> Any:
    return (exact.expm1(r) - r) / r**2


def _less_multiple(x: Value, n: Value, constant: list[float]) -> Value:
    for piece in constant:
        x = multiply_add(n, -piece, x)
    return x


def ln2(x: Value) -> list[float]:
    return pieces(exact.ln2, format_of(x).fraction - 10, 2)


def _exponential(
    x: Value, is_binary: bool, subnormal_bits: int, factor: Value | None = None, terms: tuple[int, int] = (6, 12)
) -> Value:
    """The power of two is built 2^subnormal_bits times too large, so that one last product rounds a subnormal result.

    Below those bits it is 0, and no product underflows: on some processors that takes a hundred times as long.
    """
    form = format_of(x)
    unit = 1 if is_binary else math.log(2)

    def times(factor: Value | None, x: Value, excess: int) -> Value:
        rounder = form.rounder + form.bias + excess
        rounded = x + rounder if is_binary else multiply_add(x, 1 / unit, rounder)
        n = rounded - rounder
        if is_binary:
            r = x - n
            ratio = polynomial(r, _exp2_ratio, -0.5, 0.5, terms, 2.0**-excess)
        else:
            r = _less_multiple(x, n, ln2(x))
            ratio = polynomial(r, _expm1_ratio, -0.347, 0.347, terms, 2.0**-excess)
        step, one = (r, 2.0**-excess) if factor is None else (r * factor, factor * 2.0**-excess)
        return multiply_add(ratio, step, one) * (rounded.bits() << form.fraction).as_real()

    def large(x: Value) -> Value:
        return times(None, capped(x, (form.bias + 2) * unit), -2)

    def careful() -> Value:
        result = x.builder.call_shared(f"large_exp{is_binary:d}", large, x)
        return result if factor is None else result * factor

    result = times(factor, floored(x, -(form.bias + subnormal_bits) * unit), subnormal_bits)
    return mended(result, x > 64 * unit, careful) if subnormal_bits else result


def exp(x: Value) -> Value:
    return _exponential(x, False, format_of(x).fraction + 2)


def exp2(x: Value) -> Value:
    return _exponential(x, True, format_of(x).fraction + 2)


def exp_of_negative(x: Value) -> Value:
    """For x up to 0. Results near the least normal number, and below it, may be 0."""
    return _exponential(x, False, subnormal_bits=0)


def exp2_to_float32(x: Value) -> Value:
    """2^x for a float64 x, with a polynomial just long enough that a result which float32 can hold is exact."""
    beyond_float32 = 200
    return _exponential(capped(x, beyond_float32), True, subnormal_bits=0, terms=(7, 7)).to("float")


def lifted_exp(x: Value, lift: Value, is_binary: bool = False) -> Value:
    """exp(x) times a power of two, up to the format's `lift`. It is 0 wherever exp(x) rounds to 0."""
    return _exponential(x, is_binary, format_of(x).fraction, lift)


def _modest_expm1(x: Value) -> Value:
    form = format_of(x)
    rounded = multiply_add(x, 1 / math.log(2), form.rounder + form.bias)
    r = _less_multiple(x, rounded - (form.rounder + form.bias), ln2(x))
    power = (rounded.bits() << form.fraction).as_real()
    small = multiply_add(r * r, polynomial(r, _expm1_rest, -0.347, 0.347, (6, 12)), r)
    return multiply_add(power, small, power - 1)


def expm1(x: Value) -> Value:
    result = with_sign(_modest_expm1(floored(x, -40)), x)
    return mended(result, x > 40, lambda: x.builder.call_shared("exp", exp, x))


def tanh(x: Value) -> Value:
    grown = _modest_expm1(2 * capped(abs(x), 20))
    return with_sign(grown / (grown + 2), x)


def sigmoid(x: Value) -> Value:
    small = exp(-abs(x))
    return where(x < 0, small, 1) / (1 + small)


# Logarithms. With x = 2ⁿ (1 + f) and s = f / (2 + f), log(1 + f) = 2 atanh(s) = f - s (f - s² P(s²)).


def _atanh_rest(square: Any) -> Any:
    s = exact.sqrt(square)
    return 2 * (exact.atanh(s) - s) / (s * square)


def exponent_and_rest(x: Value) -> tuple[Value, Value]:
    """n and f such that a positive, finite x is 2ⁿ (1 + f), with 1 + f between √½ and √2."""
    form = format_of(x)
    is_subnormal = x < form.least_normal
    bits = where(is_subnormal, x * 2.0**form.fraction, x).bits()
    exponent = (bits - x.builder.value(0.5**0.5, x.type).bits()) >> form.fraction
    f = (bits - (exponent << form.fraction)).as_real() - 1
    n = exponent.to("i32").to(x.type.element)
    return where(is_subnormal, n - form.fraction, n), f


def log(x: Value) -> Value:
    n, f = exponent_and_rest(x)
    s = f / (2 + f)
    square = s * s
    rest = multiply_add(-square, polynomial(square, _atanh_rest, 0, 0.0295, (3, 7)), f)
    high, low = ln2(x)
    result = multiply_add(n, high, f - multiply_add(s, rest, n * -low))
    edge = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, edge)


def log1p(x: Value) -> Value:
    """The second term restores what rounding 1 + x has lost."""
    near = 1 + x
    lost = (x - (near - 1)) / near
    return with_sign(log(near) + where(lost.is_nan(), 0, lost), x)


def acosh(x: Value) -> Value:
    t = x - 1
    is_large = x > 2**30
    result = log1p(where(is_large, t, t + intrinsic("sqrt", t * (x + 1))))
    return where(t < 0, math.nan, where(is_large, result + math.log(2), result))


# Angles.


def _sine_rest(square: Any) -> Any:
    r = exact.sqrt(square)
    return (exact.sin(r) - r) / (r * square)


def _cosine_rest(square: Any) -> Any:
    return (exact.cos(exact.sqrt(square)) - 1) / square


def _atan_rest(square: Any) -> Any:
    r = exact.sqrt(square)
    return (exact.atan(r) - r) / (r * square)


def _wave(x: Value, name: str) -> Value:
    """With x = n π/2 + r, it is ± the sine or the cosine of r. Huge angles go to the C library."""
    form = format_of(x)
    turn_bits = 13 if x.type.element == "float" else 22  # of n
    rounded = multiply_add(x, 2 / math.pi, form.rounder)
    r = _less_multiple(x, rounded - form.rounder, pieces(exact.pi / 2, form.fraction + 1 - turn_bits, 4))
    square = r * r
    sine = multiply_add(r * square, polynomial(square, _sine_rest, 0, 0.62, (4, 7)), r)
    cosine = multiply_add(square, polynomial(square, _cosine_rest, 0, 0.62, (4, 7)), 1)
    quadrant = rounded.bits() + int(name == "cos")
    result = where((quadrant & 1).equals(0), sine, cosine)
    result = where((quadrant & 2).equals(0), result, -result)
    return mended(result, abs(x) > 2**turn_bits, lambda: x.builder.call_shared(name, lambda x: intrinsic(name, x), x))


def sin(x: Value) -> Value:
    return where(x.equals(0), x, _wave(x, "sin"))


def cos(x: Value) -> Value:
    return _wave(x, "cos")


def atan2(y: Value, x: Value) -> Value:
    """The angle is folded into an octant, and its upper part is measured from the diagonal."""
    is_steep = abs(y) > abs(x)
    rise, run = where(is_steep, abs(x), abs(y)), where(is_steep, abs(y), abs(x))
    slope = where(rise.equals(run), capped(where(rise > 0, 1, rise), 1), rise / run)
    is_upper = slope > 0.5
    r = where(is_upper, (slope - 1) / (slope + 1), slope)
    square = r * r
    angle = multiply_add(r * square, polynomial(square, _atan_rest, 0, 0.25, (6, 13)), r)
    angle = where(is_upper, angle + math.pi / 4, angle)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return with_sign(where(x.bits() < 0, math.pi - angle, angle), y)


def atan(x: Value) -> Value:
    return atan2(x, x.builder.value(1, x.type))


def asin(x: Value) -> Value:
    return atan2(x, intrinsic("sqrt", (1 - x) * (1 + x)))


def acos(x: Value) -> Value:
    return atan2(intrinsic("sqrt", (1 - x) * (1 + x)), x)


# The error function.

_MIDDLE = 0.5625  # of the range of 1 / x, in which erfc(x) exp(x²) is nearly a polynomial


def _erf_rest(square: Any) -> Any:
    x = exact.sqrt(square)
    return exact.erf(x) / x - 1


def _scaled_erfc(shifted: Any) -> Any:
    x = 1 / (shifted + _MIDDLE)
    return exact.erfc(x) * exact.exp(x * x)


def erf(x: Value) -> Value:
    near = multiply_add(x, polynomial(x * x, _erf_rest, 0, 1, (7, 13)), x)
    size = capped(floored(abs(x), 1), 6)
    tail = polynomial(1 / size - _MIDDLE, _scaled_erfc, 1 / 6 - _MIDDLE, 1 - _MIDDLE, (9, 24))
    return where(abs(x) < 1, near, with_sign(1 - tail * exp_of_negative(-size * size), x))


# Its complement. For a ≥ 0, erfc(a) = exp(-a²) (1 + u P(u - ½)) / (1 + 2a), where u = a / (a + c).
# u P stays below 0.3, so its roundings count for little.

_PIVOT = 2.5  # c


def _erfc_rest(shifted: Any) -> Any:
    u = shifted + 0.5
    a = _PIVOT * u / (1 - u)
    return (exact.erfc(a) * exact.exp(a * a) * (1 + 2 * a) - 1) / u


def _square_and_loss(a: Value) -> tuple[Value, Value]:
    """a² as rounded, and what that lacks. Halves of a's digits have exact products, so it needs no fused operation."""
    high = (a.bits() & -(1 << (format_of(a).fraction // 2 + 1))).as_real()
    square, low = a * a, a - high
    return square, multiply_add(low, a + high, multiply_add(high, high, -square))


def erfc(x: Value) -> Value:
    """The exponential would magnify the rounding of a² by a² itself, so a factor restores what that has lost."""
    vanishes = 11 if x.type.element == "float" else 28
    a = capped(abs(x), vanishes)
    u = a / (a + _PIVOT)
    rest = u * polynomial(u - 0.5, _erfc_rest, -0.5, vanishes / (vanishes + _PIVOT) - 0.5, (11, 24))
    square, lost = _square_and_loss(a)
    ratio = (1 + multiply_add(1 + rest, -lost, rest)) / (1 + 2 * a)
    tail = _exponential(-square, False, format_of(x).fraction + 2, ratio)
    return where(x < 0, 2 - tail, tail)
