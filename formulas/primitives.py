"""The table of element-wise primitives: one row holds what the passes need to know of each.

A new primitive takes a row here, a method on LazyTensor, and a spelling in each back end
(codegen/cuda/kernels/operations.cuh, codegen/cpu/primitives.py and redux/runtime/aten/primitives.py). The keys are a
stored format. Passes name only the primitives whose algebra they use, such as sums, products, `exp` and `where`.

Every product of the chain rule has a strong zero: 0 times anything, even inf or NaN, is 0. So a branch that is not
taken, a masked score or a kernel that has decayed to 0 contributes nothing, whatever its other factors are.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from typing import Literal, NamedTuple

from .accuracy import intervals
from .accuracy.intervals import corners, decreasing, even, if_positive, increasing, increasing_from, monotone
from .graph import ONE, ZERO, Node, apply, spread
from .operations import binade, equal, less, power, sign, strong_div, strong_mul, where

# (cotangent, result, *arguments) -> the cotangent of each argument, or None where it has none. An element-wise Jacobian
# is diagonal, so the same rule serves forward mode. The cotangent is often a scalar where the arguments are vectors, so
# constant factors should multiply it first.
Partials = Callable[..., tuple[Node | None, ...]]

RELATION, SUM, PREFIX, PRODUCT, POWER, ATOM = range(6)  # precedences in mathematical notation, the loosest first


class Template(NamedTuple):
    """How an operation is written as mathematics, with a `{}` for each operand."""

    text: str
    latex: str
    precedence: int = ATOM
    operands: tuple[int, ...] = ()  # the least precedence at which each operand needs no brackets; by default any


class BranchPoint(NamedTuple):
    """A point where f(a) behaves like a square root, so that higher derivatives there are limits (singularities.py)."""

    radicand: Callable[[Node], Node]  # a -> what is 0 at the point. The derivative must take `_inverse_root` of it
    increment: Callable[[Node, Node], Node]  # (a, r) -> how much f changes as the radicand grows from 0 to r²


@dataclass(frozen=True)
class Primitive:
    """The facts about one element-wise function f. Only `partials` is required: every default is safe, if slow."""

    partials: Partials
    # Bounds f over intervals of its arguments (accuracy/intervals.py). With no bound, every pair is repaired.
    interval: intervals.Rule = intervals.unknown
    # Its names in formula text, with spaces between them.
    names: str = ""
    # Where the last bit of an argument can change the answer (analysis/edges.py): nowhere, at a domain that starts at 0
    # or -1, where the divisor is 0, at the steps of a piecewise constant function, or possibly anywhere.
    edge: Literal["none", "at 0", "at -1", "divisor", "steps", "anywhere"] = "anywhere"
    # Bounds the derivative of a function of one argument (accuracy/sensitivity.py), up to a factor near 1:
    #   "exponential"  f > 0 and |f'| ≤ (1 + steepening |a|) f. A sum of such terms may skip pairs (skipping/)
    #   "logarithmic"  |a f'| ≤ 1
    #   "unit slope"   |f'| ≤ 1
    #   "concave"      f has the sign of a, |f'| ≤ 1 and |a f'| ≤ |f|
    #   "saturating"   for a ≥ 0 only, f has the sign of a and |a f'| ≤ min(1, f)
    growth: Literal["exponential", "logarithmic", "unit slope", "concave", "saturating"] | None = None
    # For "exponential" growth: 0 for a tail like that of exp(-a), and 2 for one like that of exp(-a²).
    steepening: float = 0
    # Whether rounding keeps f's order, as correct rounding does. If not, the back ends must be within 8 units of f.
    rounds_monotonically: bool = False
    # Whether its result may be negative.
    is_signed: bool = True
    # Whether a NaN among its arguments shows in its result, so that they may go without guards (analysis/guards.py).
    keeps_nan: bool = False
    # The rule for log |f|, which a divisor needs. It gives the cotangents of log |argument|, but for an exponent that
    # of the argument itself. It uses no values, so the derivative of 1 / r⁶ never forms a 1 / r¹² that would overflow.
    log_partials: Partials | None = None
    branch_point: BranchPoint | None = None
    # The least that f costs: nothing, an instruction, or also a turn of the special function unit, as `exp` does.
    cost: Literal["free", "instruction", "special"] = "instruction"
    # Its operator in C and in Python, if it has one.
    infix: str = ""
    # How `explain` writes it, if not as a call.
    template: Template | None = None
    # For a marker, which only the passes see: from its arguments, the formula that the back ends get in its place.
    stands_for: Callable[..., Node] | None = None

    @property
    def arity(self) -> int:
        return len(signature(self.partials).parameters) - 2


def takes_logarithm(node: Node, index: int) -> bool:
    """Whether the node's `partials` give the cotangent of log |argument| for this argument, in place of its own."""
    if node.op == "rsqrt":  # three multiplications are cheaper than a division, where they cannot overflow too soon
        return node.args[0].op in ("power", "pow", "exp")
    return (node.op, index) in (("div", 1), ("strong_div", 1), ("log", 0))


def squared_sech(a: Node) -> Node:
    """1 - tanh², without its cancellation."""
    return apply("sigmoid", a * 2) * apply("sigmoid", a * -2) * 4


def _inverse_root(a: Node, is_differentiated: bool = False) -> Node:
    """1 / sqrt(a), marked as a pole for singularities.py."""
    return apply("inverse_root", a, data=(int(is_differentiated),))


def _one_minus_square(a: Node) -> Node:
    return (ONE - a) * (a + 1)


def _pow_partials(g: Node, out: Node, a: Node, b: Node) -> tuple[Node, Node]:
    """The partials of aᵇ. For b < 0 the base's is b · aᵇ / a, since aᵇ may fit where aᵇ⁻¹ overflows."""
    scaled = strong_mul(g, b)
    of_base = where(less(b, 0), strong_div(strong_mul(scaled, out), a), strong_mul(scaled, apply("pow", a, b - 1)))
    return of_base, strong_mul(g, out, where(equal(a, 0), 0, apply("log", a)))


def _over_squared_norm(a: Node, b: Node) -> Node:
    """a / (a² + b²) at any scale, and 0 at the origin."""
    gain = ONE / binade(a, b)
    a, b = a * gain, b * gain
    return strong_div(a, a * a + b * b) * gain


def _if_lesser(g: Node, a: Node, b: Node) -> Node:
    """The cotangent of `a` in minimum(a, b). Equal arguments get half each, as in PyTorch."""
    return where(less(b, a), 0, where(equal(a, b), g * 0.5, g))


# Rows with the facts that their kinds share.
_function = partial(Primitive, edge="none", keeps_nan=True)
_arithmetic = partial(_function, rounds_monotonically=True)
_comparison = partial(Primitive, lambda g, out, a, b: (None, None), edge="steps", rounds_monotonically=True)

# "sub", "mul" and "div" share these facts with their guarded forms.
_SUB = _arithmetic(lambda g, out, a, b: (g, -g), intervals.difference)
_MUL = _arithmetic(lambda g, out, a, b: (strong_mul(g, b), strong_mul(g, a)), corners)
_DIV = _arithmetic(lambda g, out, a, b: (strong_div(g, b), strong_mul(-g, out)), intervals.quotient, edge="divisor")

PRIMITIVES = {
    # Arithmetic
    "add": _arithmetic(
        lambda g, out, a, b: (g, g),
        increasing,
        "Add +",
        infix="+",
        template=Template("{} + {}", "{} + {}", SUM, (SUM, PRODUCT)),
    ),
    "sub": replace(_SUB, names="Subtract -", infix="-", template=Template("{} − {}", "{} - {}", SUM, (SUM, PRODUCT))),
    "mul": replace(
        _MUL,
        interval=intervals.product,
        names="Mult *",
        log_partials=lambda g, out, a, b: (g, g),
        infix="*",
        template=Template("{} · {}", r"{} \cdot {}", PRODUCT, (PREFIX, PRODUCT)),
    ),
    "div": replace(
        _DIV,
        names="Divide /",
        log_partials=lambda g, out, a, b: (g, -g),
        infix="/",
        template=Template("{} / {}", "{} / {}", PRODUCT, (PREFIX, POWER)),
    ),
    "sub_shift": _SUB,  # a score less its softmax's shift: 0 between equal infinities
    "strong_mul": _MUL,
    "strong_div": _DIV,
    "neg": _arithmetic(
        lambda g, out, a: (-g,),
        decreasing,
        "Minus",
        log_partials=lambda g, out, a: (g,),
        cost="free",
        template=Template("−{}", "-{}", PREFIX, (PRODUCT,)),
    ),
    "abs": _arithmetic(
        lambda g, out, a: (strong_mul(g, apply("abs_slope", a)),),
        even,
        "Abs",
        is_signed=False,
        log_partials=lambda g, out, a: (g,),
        cost="free",
        template=Template("|{}|", r"\lvert {} \rvert"),
    ),
    # Powers and roots
    "power": _arithmetic(  # to the whole exponent in its data
        lambda g, out, a: (strong_mul(g * out.data[0], power(a, out.data[0] - 1)),),
        lambda f, a: increasing(f, a) if f.data[0] % 2 else even(f, a),
        log_partials=lambda g, out, a: (g * out.data[0],),
    ),
    "pow": Primitive(
        _pow_partials,
        if_positive(corners),
        edge="at 0",
        log_partials=lambda g, out, a, b: (strong_mul(g, b), strong_mul(g, apply("log", a))),
        template=Template("{}^{}", "{{{}}}^{{{}}}", POWER, (ATOM, ATOM)),
    ),
    "sqrt": _function(
        lambda g, out, a: (strong_mul(g * 0.5, _inverse_root(a)),),
        increasing_from(0),
        "Sqrt",
        edge="at 0",
        is_signed=False,
        log_partials=lambda g, out, a: (g * 0.5,),
        branch_point=BranchPoint(lambda a: a, lambda a, r: r),
        cost="special",
        template=Template("√{}", r"\sqrt{{{}}}", POWER, (ATOM,)),
    ),
    "rsqrt": _function(
        lambda g, out, a: (
            strong_mul(g * -0.5, out) if takes_logarithm(out, 0) else strong_mul(g * -0.5, out, out, out),
        ),
        if_positive(decreasing),
        "Rsqrt",
        edge="at 0",
        log_partials=lambda g, out, a: (g * -0.5,),
        cost="special",
    ),
    # Exponentials and logarithms
    "exp": _function(
        lambda g, out, a: (strong_mul(g, out),),
        increasing,
        "Exp",
        growth="exponential",
        is_signed=False,
        log_partials=lambda g, out, a: (g,),
        cost="special",
    ),
    "expm1": _function(lambda g, out, a: (strong_mul(g, apply("exp", a)),), increasing, "Expm1"),
    "log": _function(
        lambda g, out, a: (g,), increasing_from(0), "Log", edge="at 0", growth="logarithmic", cost="special"
    ),
    "log1p": _function(
        lambda g, out, a: (strong_div(g, a + 1),), increasing_from(-1), "Log1p", edge="at -1", growth="saturating"
    ),
    "xlogx": _function(
        lambda g, out, a: (strong_mul(g, apply("log", a) + 1),), intervals.xlogx, "XLogX", edge="at 0", cost="special"
    ),
    "sigmoid": _function(
        lambda g, out, a: (strong_mul(g, out * apply("sigmoid", -a)),),
        increasing,
        "Sigmoid",
        growth="exponential",
        is_signed=False,
        cost="special",
    ),
    "tanh": _function(lambda g, out, a: (strong_mul(g, squared_sech(a)),), increasing, "Tanh", growth="concave"),
    "acosh": _function(
        lambda g, out, a: (strong_mul(g, _inverse_root(a - 1), apply("rsqrt", a + 1)),),
        increasing_from(1),
        "Acosh",
        edge="anywhere",
        branch_point=BranchPoint(lambda a: a - 1, lambda a, r: apply("log1p", r * (r + apply("sqrt", r * r + 2)))),
    ),
    "erf": _function(
        lambda g, out, a: (strong_mul(g * (2 / math.sqrt(math.pi)), apply("exp", -(a * a))),),
        increasing,
        "Erf",
        growth="concave",
    ),
    "erfc": _function(
        lambda g, out, a: (strong_mul(g * (-2 / math.sqrt(math.pi)), apply("exp", -(a * a))),),
        decreasing,
        "Erfc",
        growth="exponential",
        steepening=2,
        is_signed=False,
        cost="special",
    ),
    # Trigonometry
    "sin": _function(
        lambda g, out, a: (strong_mul(g, apply("cos", a)),), intervals.unit_slope, "Sin", growth="unit slope"
    ),
    "cos": _function(
        lambda g, out, a: (strong_mul(-g, apply("sin", a)),), intervals.unit_slope, "Cos", growth="unit slope"
    ),
    "asin": Primitive(
        lambda g, out, a: (strong_mul(g, apply("rsqrt", _one_minus_square(a))),), monotone, "Asin", keeps_nan=True
    ),
    "acos": Primitive(
        lambda g, out, a: (strong_mul(-g, _inverse_root(_one_minus_square(a))),),
        monotone,
        "Acos",
        keeps_nan=True,
        branch_point=BranchPoint(_one_minus_square, lambda a, r: strong_mul(a, apply("asin", r))),
    ),
    "atan": _function(lambda g, out, a: (strong_div(g, a * a + 1),), increasing, "Atan", growth="concave"),
    "atan2": _function(
        lambda g, out, a, b: (strong_mul(g, _over_squared_norm(b, a)), strong_mul(-g, _over_squared_norm(a, b))),
        intervals.atan2,
        "Atan2",
    ),
    # Comparisons, choices and whole numbers
    "less": _comparison(intervals.is_less, "LessThan <", template=Template("[{} < {}]", r"[{} \lt {}]")),
    "equal": _comparison(intervals.is_equal, "Equal ==", template=Template("[{} = {}]", "[{} = {}]")),
    "where": _arithmetic(lambda g, out, test, a, b: (None, where(test, g, 0), where(test, 0, g)), intervals.choice),
    "minimum": _arithmetic(lambda g, out, a, b: (_if_lesser(g, a, b), _if_lesser(g, b, a)), increasing, "Minimum"),
    "floor": _arithmetic(lambda g, out, a: (None,), increasing, "Floor", edge="steps"),
    "mod": _arithmetic(
        lambda g, out, a, n, offset: (g, strong_mul(-g, apply("floor", (a - out) / n + 0.5)), None),
        intervals.remainder,
        edge="anywhere",
    ),
    "binade": _arithmetic(lambda g, out, a: (None,), if_positive(increasing), keeps_nan=False),
    "int64": _arithmetic(lambda g, out, *digits: (None,) * len(digits), edge="steps"),  # see library/digits.py
    # Markers: the poles of singularities.py, and the two forms of a norm in library/norms.py
    "inverse_root": _function(
        lambda g, out, a: (strong_mul(g * -0.5, *[_inverse_root(a, is_differentiated=True)] * 3),),
        stands_for=partial(apply, "rsqrt"),
    ),
    "abs_slope": _function(lambda g, out, a: (strong_mul(g, apply("kink", a), ONE - out * out),), stands_for=sign),
    "kink": _function(
        lambda g, out, a: (strong_mul(-g, apply("abs_slope", a), out, out),), stands_for=lambda a: spread(ZERO, a.size)
    ),
    "ranked_by": _function(lambda g, out, safe, quick, largest: (g, None, None), stands_for=lambda safe, *_: safe),
}

# Stands in for the row of a leaf, a fold, a rearrangement or a lowered instruction. Passes treat those by name.
_NO_PRIMITIVE = _arithmetic(lambda g, out: ())


def facts(node: Node) -> Primitive:
    """The row of the node's operation. If that is no primitive, a row with no edge and no rule."""
    return PRIMITIVES.get(node.op, _NO_PRIMITIVE)


def hides_nan(node: Node) -> bool:
    """Whether a NaN among the node's arguments may turn into a wrong number.

    One in a branch of a `where` never does. Nor does one in a power or beside a strong zero, where any number would
    give the same.
    """
    return not facts(node).keeps_nan or node.op in ("argmin", "argmax")
