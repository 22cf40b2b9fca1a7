"""The table of element-wise primitives with their derivatives, and the operations built from them.

Each primitive is spelled once per target: in `codegen/kernels/operations.cuh` and in `redux/runtime/evaluate.py`.
"""

import math
from collections.abc import Callable

from .graph import ONE, Node, apply, fold, spread

# (cotangent, result, *arguments) -> each argument's share of the cotangent, or None where it has none.
# The cotangent is often a scalar where the arguments are vectors, so it takes the constant factors.
Derivative = Callable[..., tuple[Node | None, ...]]

ELEMENTWISE: dict[str, Derivative] = {
    "add": lambda g, out, a, b: (g, g),
    "sub": lambda g, out, a, b: (g, -g),
    "mul": lambda g, out, a, b: (g * b, g * a),
    "div": lambda g, out, a, b: (g / b, -g / b * out),
    "neg": lambda g, out, a: (-g,),
    "power": lambda g, out, a: (g * out.data[0] * power(a, out.data[0] - 1),),  # data: an integer exponent, from 2
    "pow": lambda g, out, a, b: (
        g * _zero_at_zero(b, b * apply("pow", a, b - 1)),
        g * _zero_at_zero(a, out * apply("log", a)),
    ),
    "exp": lambda g, out, a: (g * out,),
    "log": lambda g, out, a: (g / a,),
    "sqrt": lambda g, out, a: (g * 0.5 * apply("rsqrt", a),),
    "rsqrt": lambda g, out, a: (g * -0.5 * out * out * out,),  # rsqrt(0) is 0, so distances have gradient 0 at 0
    "sin": lambda g, out, a: (g * apply("cos", a),),
    "cos": lambda g, out, a: (-g * apply("sin", a),),
    "asin": lambda g, out, a: (g * apply("rsqrt", (ONE - a) * (a + 1)),),
    "acos": lambda g, out, a: (-g * apply("rsqrt", (ONE - a) * (a + 1)),),
    "atan": lambda g, out, a: (g / (a * a + 1),),
    "atan2": lambda g, out, a, b: (g * _over_squared_norm(b, a), -g * _over_squared_norm(a, b)),
    "acosh": lambda g, out, a: (g * apply("rsqrt", a - 1) * apply("rsqrt", a + 1),),
    "tanh": lambda g, out, a: (g * 4 * apply("sigmoid", a * 2) * apply("sigmoid", a * -2),),  # 1 - out² would cancel
    "sigmoid": lambda g, out, a: (g * out * apply("sigmoid", -a),),
    "erf": lambda g, out, a: (g * (2 / math.sqrt(math.pi)) * apply("exp", -(a * a)),),
    "log1p": lambda g, out, a: (g / (a + 1),),
    "expm1": lambda g, out, a: (g * apply("exp", a),),
    "xlogx": lambda g, out, a: (g * (apply("log", a) + 1),),
    "floor": lambda g, out, a: (None,),
    "abs": lambda g, out, a: (g * sign(a),),
    "minimum": lambda g, out, a, b: (_if_lesser(g, a, b), _if_lesser(g, b, a)),  # propagates NaN
    "less": lambda g, out, a, b: (None, None),
    "equal": lambda g, out, a, b: (None, None),
    "where": lambda g, out, test, a, b: (None, where(test, g, 0), where(test, 0, g)),
}


def less(a: Node | float, b: Node | float) -> Node:
    return apply("less", a, b)


def at_most(a: Node, b: Node) -> Node:
    return less(a, b) + apply("equal", a, b)


def where(test: Node, a: Node | float, b: Node | float) -> Node:
    return apply("where", test, a, b)


def _zero_at_zero(test: Node, value: Node) -> Node:
    return where(apply("equal", test, 0), 0, value)


def _over_squared_norm(a: Node, b: Node) -> Node:
    """a / (a² + b²), and 0 at the origin."""
    inverse = apply("rsqrt", a * a + b * b)
    return a * inverse * inverse


def _if_lesser(g: Node, a: Node, b: Node) -> Node:
    """Equal arguments share, as in PyTorch."""
    return where(less(b, a), 0, where(apply("equal", a, b), g * 0.5, g))


def power(base: Node, exponent: int) -> Node:
    if exponent < 0:
        return ONE / power(base, -exponent)
    if exponent == 0:
        return spread(ONE, base.size)
    return base if exponent == 1 else apply("power", base, data=(exponent,))


def sign(a: Node) -> Node:
    return less(0, a) - less(a, 0)


def step(a: Node) -> Node:
    return where(less(a, 0), 0, 1)


def relu(a: Node) -> Node:
    return where(less(a, 0), 0, a)


def clamp(a: Node, low: Node, high: Node) -> Node:
    return where(less(a, low), low, where(less(high, a), high, a))


def dot(a: Node, b: Node) -> Node:
    if a.size != b.size:
        raise ValueError(f"a dot product needs vectors of one size, got {a.size} and {b.size}")
    return fold("sum", a * b)


def squared_norm(a: Node) -> Node:
    return fold("sum", power(a, 2))


def norm(a: Node) -> Node:
    return apply("sqrt", squared_norm(a))


def normalize(a: Node) -> Node:
    return a * apply("rsqrt", squared_norm(a))


def quadratic_form(a: Node, weights: Node) -> Node:
    """The weights are a scalar, a diagonal, or a whole matrix flattened by rows."""
    if weights.size == 1:
        return weights * squared_norm(a)
    if weights.size == a.size:
        return fold("sum", weights * power(a, 2))
    if weights.size == a.size**2:
        return fold("sum", weights * spread(a, weights.size, stride=a.size) * spread(a, weights.size))
    raise ValueError(
        f"the weights of a vector of size {a.size} have size 1, {a.size} or {a.size**2}, not {weights.size}"
    )
