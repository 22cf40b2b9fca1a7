"""The element-wise primitives of formulas/primitives.py, and those that lowering adds, on vectors."""

import math
import operator
from collections.abc import Callable
from functools import partial

from ...formulas.library.digits import BITS, COUNT, Operation
from . import functions, powers
from .builder import Value, capped, floored, intrinsic, multiply_add, where
from .functions import format_of, mended


def least(a: Value, b: Value) -> Value:
    """The lesser of the two, or NaN if either is."""
    return where(a.is_nan(), a, where(a < b, a, b))


def greatest(a: Value, b: Value) -> Value:
    return where(a.is_nan(), a, where(a > b, a, b))


def sub_shift(score: Value, shift: Value) -> Value:
    return where(score.equals(shift), 0, score - shift)


def _soft_minimum(a: Value, b: Value, c: Value, gamma: Value) -> Value:
    """The step of soft-DTW. The least of the three adds exactly 1 under the logarithm."""
    low = least(a, b)
    lowest = least(low, c)
    gain = 1 / gamma
    first, second = (functions.exp((lowest - other) * gain) for other in (greatest(a, b), greatest(low, c)))
    return lowest - gamma * functions.log(1 + first + second)


def _rsqrt(a: Value) -> Value:
    return where(a.equals(0), 0, 1 / intrinsic("sqrt", a))


def _power(a: Value, exponent: int) -> Value:
    if exponent == 1:
        return a
    return a * _power(a, exponent - 1) if exponent % 2 else _power(a * a, exponent // 2)


def _binade(a: Value) -> Value:
    """The power of two at or below |a|, or 1 for 0. Both it and its reciprocal are normal numbers."""
    form = format_of(a)
    power = (abs(a).bits() & -(1 << form.fraction)).as_real()
    return where(a.equals(0), 1, capped(floored(power, form.least_normal), 1 / form.least_normal))


def _past_offset(a: Value, n: Value, offset: Value) -> Value:
    return (a - offset) * functions.with_sign(1, n)


def _mod(a: Value, n: Value, offset: Value) -> Value:
    """A rough quotient is the right one if it leaves a remainder between offset and offset + n."""
    rest = intrinsic("fma", -intrinsic("floor", (a - offset) / n), n, a)
    past = _past_offset(rest, n, offset)
    is_right = (past >= 0) & (past < abs(n))
    return mended(rest, ~is_right, lambda: a.builder.call_shared("careful_mod", _careful_mod, a, n, offset))


def _careful_mod(a: Value, n: Value, offset: Value) -> Value:
    a = a % n  # exact
    quotient = intrinsic("floor", (a - offset) / n)
    below, above = (_past_offset(intrinsic("fma", -q, n, a), n, offset) for q in (quotient, quotient + 1))
    quotient = where(above >= 0, quotient + 1, quotient)
    quotient = where(below < 0, quotient - 1, quotient)
    return where(quotient.equals(0), a, intrinsic("fma", -quotient, n, a))


def _int64(operation: int, place: int, *digits: Value) -> Value:
    """One digit of an int64 product, quotient or remainder (formulas/library/digits.py). Division by 0 gives NaN."""
    a, b = (sum(d.to("i32").to("i64") << BITS * k for k, d in enumerate(s)) for s in (digits[:COUNT], digits[COUNT:]))
    assert isinstance(a, Value) and isinstance(b, Value)
    result = a * b
    if operation != Operation.MULTIPLY:
        quotient = where(b.equals(-1), -a, a / where(b.equals(0) | b.equals(-1), 1, b))  # those two would trap
        rest = a - quotient * b
        is_rounded_up = rest.differs(0) & ((rest ^ b) < 0)
        if operation == Operation.QUOTIENT:
            result = where(is_rounded_up, quotient - 1, quotient)
        else:
            result = where(is_rounded_up, rest + b, rest)
    digit = result >> BITS * place
    real = (digit if place == COUNT - 1 else digit & (1 << BITS) - 1).to("i32").to(digits[0].type.element)
    return real if operation == Operation.MULTIPLY else where(b.equals(0), math.nan, real)


# The primitives that take dozens of instructions, and then the others.
LONG: dict[str, Callable[..., Value]] = {
    "exp": functions.exp,
    "exp2": functions.exp2,
    "expm1": functions.expm1,
    "tanh": functions.tanh,
    "sigmoid": functions.sigmoid,
    "log": functions.log,
    "log1p": functions.log1p,
    "xlogx": lambda a: where(a.equals(0), 0, a * functions.log(a)),
    "acosh": functions.acosh,
    "pow": powers.pow,
    "sin": functions.sin,
    "cos": functions.cos,
    "asin": functions.asin,
    "acos": functions.acos,
    "atan": functions.atan,
    "atan2": functions.atan2,
    "erf": functions.erf,
    "erfc": functions.erfc,
    "mod": _mod,
    "soft_minimum": _soft_minimum,
}
LONG |= {f"quick_{op}": LONG[op] for op in ("log", "pow", "sin", "cos")}
SHORT: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "fma": multiply_add,
    "sign": lambda a: where(a > 0, 1, where(a < 0, a.builder.value(-1, a.type), 0.0)),
    "relu": lambda a: floored(a, 0),
    "minimum": least,
    "floor": partial(intrinsic, "floor"),
    **dict.fromkeys(("div", "quick_div"), operator.truediv),
    **dict.fromkeys(("sqrt", "quick_sqrt"), partial(intrinsic, "sqrt")),
    **dict.fromkeys(("rsqrt", "quick_rsqrt"), _rsqrt),
    "inverse": lambda a: 1 / a,
    "strong_mul": lambda a, b: where(a.equals(0) | b.equals(0), 0, a * b),
    "strong_div": lambda a, b: where(a.equals(0) | abs(b).equals(math.inf), 0, a / b),
    "sub_shift": sub_shift,
    "binade": _binade,
    # These take their integer parameters first.
    "power": lambda exponent, a: _power(a, exponent),
    "int64": _int64,
}
