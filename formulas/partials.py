"""The derivative of each element-wise primitive. Its Jacobian is diagonal, so one rule serves both modes.

Every product of the chain rule has a strong zero: 0 times anything, even inf or NaN, is 0. So a branch that is not
taken, a masked score or a kernel that has decayed to 0 contributes nothing, whatever its other factors are.
"""

import math
from collections.abc import Callable

from .graph import ONE, Node, apply
from .operations import binade, less, power, strong_div, strong_mul, where

# (cotangent, result, *arguments) -> each argument's share of the cotangent, or None where it has none.
# The cotangent is often a scalar where the arguments are vectors, so it takes the constant factors.
Rule = Callable[..., tuple[Node | None, ...]]

# Where `takes_logarithm` holds, the share is the cotangent of log |argument|, not of the argument.
PARTIALS: dict[str, Rule] = {
    "add": lambda g, out, a, b: (g, g),
    **dict.fromkeys(("sub", "sub_shift"), lambda g, out, a, b: (g, -g)),
    **dict.fromkeys(("mul", "strong_mul"), lambda g, out, a, b: (strong_mul(g, b), strong_mul(g, a))),
    **dict.fromkeys(("div", "strong_div"), lambda g, out, a, b: (strong_div(g, b), strong_mul(-g, out))),
    "neg": lambda g, out, a: (-g,),
    "power": lambda g, out, a: (strong_mul(g * out.data[0], power(a, out.data[0] - 1)),),
    "pow": lambda g, out, a, b: (_of_base(g, out, a, b), strong_mul(g, out, _log_unless_zero(a))),
    "exp": lambda g, out, a: (strong_mul(g, out),),
    "log": lambda g, out, a: (g,),
    "sqrt": lambda g, out, a: (strong_mul(g * 0.5, _inverse_root(a)),),
    "rsqrt": lambda g, out, a: (strong_mul(g * -0.5, *[out] * (1 if takes_logarithm(out, 0) else 3)),),
    "inverse_root": lambda g, out, a: (strong_mul(g * -0.5, *[_inverse_root(a, is_differentiated=True)] * 3),),
    "sin": lambda g, out, a: (strong_mul(g, apply("cos", a)),),
    "cos": lambda g, out, a: (strong_mul(-g, apply("sin", a)),),
    "asin": lambda g, out, a: (strong_mul(g, apply("rsqrt", radicand(out))),),
    "acos": lambda g, out, a: (strong_mul(-g, _inverse_root(radicand(out))),),
    "atan": lambda g, out, a: (strong_div(g, a * a + 1),),
    "atan2": lambda g, out, a, b: (strong_mul(g, _over_squared_norm(b, a)), strong_mul(-g, _over_squared_norm(a, b))),
    "acosh": lambda g, out, a: (strong_mul(g, _inverse_root(radicand(out)), apply("rsqrt", a + 1)),),
    "tanh": lambda g, out, a: (strong_mul(g, squared_sech(a)),),
    "sigmoid": lambda g, out, a: (strong_mul(g, out * apply("sigmoid", -a)),),
    "erf": lambda g, out, a: (strong_mul(g * (2 / math.sqrt(math.pi)), apply("exp", -(a * a))),),
    "log1p": lambda g, out, a: (strong_div(g, a + 1),),
    "expm1": lambda g, out, a: (strong_mul(g, apply("exp", a)),),
    "xlogx": lambda g, out, a: (strong_mul(g, apply("log", a) + 1),),
    "abs": lambda g, out, a: (strong_mul(g, apply("abs_slope", a)),),
    "abs_slope": lambda g, out, a: (strong_mul(g, apply("kink", a), ONE - out * out),),
    "kink": lambda g, out, a: (strong_mul(-g, apply("abs_slope", a), out, out),),
    "minimum": lambda g, out, a, b: (_if_lesser(g, a, b), _if_lesser(g, b, a)),
    "mod": lambda g, out, a, n, offset: (g, strong_mul(-g, apply("floor", (a - out) / n + 0.5)), None),
    "where": lambda g, out, test, a, b: (None, where(test, g, 0), where(test, 0, g)),
    "ranked_by": lambda g, out, safe, quick, largest: (g, None, None),
    **dict.fromkeys(("floor", "binade", "less", "equal", "int64"), lambda g, out, *args: (None,) * len(args)),
}

# The same for log |result|, which a quotient's divisor needs. Its derivative passes through products and powers
# without their values, so 1 / r⁶ never forms the 1 / r¹² that would overflow. All shares but those of exponents are
# again for log |argument|.
LOGARITHMIC: dict[str, Rule] = {
    "mul": lambda g, out, a, b: (g, g),
    "div": lambda g, out, a, b: (g, -g),
    **dict.fromkeys(("neg", "abs", "exp"), lambda g, out, a: (g,)),
    "power": lambda g, out, a: (g * out.data[0],),
    "pow": lambda g, out, a, b: (strong_mul(g, b), strong_mul(g, apply("log", a))),
    "sqrt": lambda g, out, a: (g * 0.5,),
    "rsqrt": lambda g, out, a: (g * -0.5,),
}


def takes_logarithm(node: Node, place: int) -> bool:
    """Whether the share that `PARTIALS` gives this argument is for its logarithm."""
    if node.op == "rsqrt":  # three multiplications are cheaper than a division, where they cannot overflow too soon
        return node.args[0].op in ("power", "pow", "exp")
    return (node.op, place) in (("div", 1), ("strong_div", 1), ("log", 0))


def is_exponent(node: Node, place: int) -> bool:
    return (node.op, place) in (("exp", 0), ("pow", 1))


def radicand(node: Node) -> Node:
    """The derivative of this "sqrt", "asin", "acos" or "acosh" divides by the square root of the result."""
    (a,) = node.args
    return a if node.op == "sqrt" else a - 1 if node.op == "acosh" else (ONE - a) * (a + 1)


def squared_sech(a: Node) -> Node:
    """1 - tanh², without its cancellation."""
    return apply("sigmoid", a * 2) * apply("sigmoid", a * -2) * 4


def _inverse_root(a: Node, is_differentiated: bool = False) -> Node:
    return apply("inverse_root", a, data=(int(is_differentiated),))


def _of_base(g: Node, out: Node, a: Node, b: Node) -> Node:
    """A negative power of a small base may fit where the next lower power does not."""
    is_quotient = less(b, 0) * less(0, apply("abs", a))
    scaled = strong_mul(g, b)
    return where(is_quotient, strong_div(strong_mul(scaled, out), a), strong_mul(scaled, apply("pow", a, b - 1)))


def _log_unless_zero(a: Node) -> Node:
    return where(apply("equal", a, 0), 0, apply("log", a))


def _over_squared_norm(a: Node, b: Node) -> Node:
    """a / (a² + b²) at any scale, and 0 at the origin."""
    gain = ONE / binade(a, b)
    a, b = a * gain, b * gain
    return strong_div(a, a * a + b * b) * gain


def _if_lesser(g: Node, a: Node, b: Node) -> Node:
    """Equal arguments share, as in PyTorch."""
    return where(less(b, a), 0, where(apply("equal", a, b), g * 0.5, g))
