"""The element-wise operations of a LazyTensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, Literal, Self, cast

from ..formulas import graph, operations
from ..formulas.graph import Node
from ..formulas.library import complexes, functions, masks
from ..formulas.text import language
from .recording import builds
from .signatures import Operand, arithmetic
from .symbolic import Symbolic

_REAL = Symbolic, float, int  # operands that cannot be complex, and so skip the slower test


class Elementwise(Symbolic):
    """Operations on each feature. They keep the shape (*B, M, N, D), and an operand with one feature broadcasts."""

    __slots__ = ()

    # Arithmetic. As in PyKeOps, an operation with the integer 0 or 1 is simplified away.

    def _arithmetic(self, op: str, other: Any, is_reflected: bool = False) -> Any:
        if not isinstance(other, _REAL) and self._is_complex(other):
            return self._complex._of(self._complex._interleaved(other))._arithmetic(op, self, not is_reflected)
        return self._reflected(op, other) if is_reflected else self._apply(op, other)

    @builds
    def _reflected(self, op: str, other: Any) -> Self:
        return self._map(lambda a, b: graph.apply(op, b, a), other)

    @arithmetic
    def __add__(self, other: Operand | complex) -> Any:
        return self if _is_integer(other, 0) else self._arithmetic("add", other)

    @arithmetic
    def __radd__(self, other: Operand | complex) -> Any:
        return self if _is_integer(other, 0) else self._arithmetic("add", other, is_reflected=True)

    @arithmetic
    def __sub__(self, other: Operand | complex) -> Any:
        return self if _is_integer(other, 0) else self._arithmetic("sub", other)

    @arithmetic
    def __rsub__(self, other: Operand | complex) -> Any:
        return self._arithmetic("sub", other, is_reflected=True)

    @arithmetic
    def __mul__(self, other: Operand | complex) -> Any:
        if _is_integer(other, 0):
            return self._zeros()
        return self if _is_integer(other, 1) else self._arithmetic("mul", other)

    __rmul__ = __mul__

    @arithmetic
    def __truediv__(self, other: Operand | complex) -> Any:
        return self if _is_integer(other, 1) else self._arithmetic("div", other)

    @arithmetic
    def __rtruediv__(self, other: Operand | complex) -> Any:
        return self._zeros() if _is_integer(other, 0) else self._arithmetic("div", other, is_reflected=True)

    @builds
    def _zeros(self) -> Self:
        return self._map(lambda a: graph.spread(graph.ZERO, a.size))

    def __neg__(self) -> Self:
        return self._apply("neg")

    @arithmetic
    def power(self, other: Operand | complex) -> Any:
        """Each feature to the power `other`, also written `x ** other`. Whole exponents and ±0.5 are compiled in."""
        is_complex = not isinstance(other, _REAL) and self._is_complex(other)
        return self.real2complex().power(other) if is_complex else self._real_power(other)

    @builds
    def _real_power(self, other: Any) -> Self:
        if isinstance(other, (int, Real)) and language.is_plain_exponent(float(other)):
            return self._map(partial(language.plain_power, exponent=float(other)))
        return self._apply("pow", other)

    __pow__ = pow = power

    @arithmetic
    def __rpow__(self, other: Operand | complex) -> Any:
        if self._is_complex(other):
            return self.real2complex().__rpow__(other)
        return self._reflected("pow", other)

    def __mod__(self, other: Operand) -> Self:
        return self.mod(other)

    def __rmod__(self, other: Operand) -> Self:
        return self._map(_reflected_mod, other)

    # Comparisons give a mask, whose values are 0 or 1. It has no gradient.

    def __lt__(self, other: Operand) -> Self:
        return self._map(operations.less, other)

    def __gt__(self, other: Operand) -> Self:
        return self._map(_greater, other)

    def __le__(self, other: Operand) -> Self:
        return self._map(operations.at_most, other)

    def __ge__(self, other: Operand) -> Self:
        return self._map(_at_least, other)

    def __eq__(self, other: Any) -> Self:  # type: ignore[override]
        return self.real2complex() == other if self._is_complex(other) else self._apply("equal", other)

    def __ne__(self, other: Any) -> Self:  # type: ignore[override]
        return self.real2complex() != other if self._is_complex(other) else self._map(functions.unequal, other)

    # Logic. The operators take masks, such as comparisons and bool data. The methods take any number but 0 as true.

    @builds
    def __or__(self, other: Operand) -> Self:
        """The dot product over the features, (*B, M, N); but the logical or, if both are masks and one is scalar."""
        kind, joint, (a, b) = self._unite(other)
        return kind._of(joint._replace(formula=masks.or_else_dot(a, b, joint.bools)))

    def __and__(self, other: Operand) -> Self:
        return self._logic("&", masks.logical_and, other)

    def __xor__(self, other: Operand) -> Self:
        return self._logic("^", masks.logical_xor, other)

    def __invert__(self) -> Self:
        return self._logic("~", masks.logical_not)

    __ror__, __rand__, __rxor__ = __or__, __and__, __xor__

    @builds
    def _logic(self, sign: str, build: Callable[..., Node], *others: Any) -> Self:
        kind, joint, operands = self._unite(*others)
        if not all(masks.is_mask(operand, joint.bools) for operand in operands):
            raise TypeError(
                f"{sign} takes masks, such as comparisons or bool data: mind the brackets in (a < b) & (b < c), or use "
                f"{build.__name__}, for which any number but 0 is true"
            )
        return kind._of(joint._replace(formula=build(*operands)))

    def logical_and(self, other: Operand) -> Self:
        """A mask that is 1 where both operands are nonzero, feature by feature."""
        return self._map(masks.logical_and, other)

    def logical_or(self, other: Operand) -> Self:
        """A mask that is 1 where either operand is nonzero, feature by feature."""
        return self._map(masks.logical_or, other)

    def logical_xor(self, other: Operand) -> Self:
        """A mask that is 1 where exactly one operand is nonzero, feature by feature."""
        return self._map(masks.logical_xor, other)

    def logical_not(self) -> Self:
        """A mask that is 1 for each feature that is 0."""
        return self._map(masks.logical_not)

    # Element-wise functions

    def exp(self) -> Self:
        """The exponential of each feature.

        >>> Vi(torch.zeros(2, 3)).exp().shape
        (2, 1, 3)
        """
        return self._apply("exp")

    def log(self) -> Self:
        """The natural logarithm of each feature."""
        return self._apply("log")

    def sqrt(self) -> Self:
        """The square root of each feature. Its gradient at 0 is 0, so a point's distance to itself has one."""
        return self._apply("sqrt")

    def rsqrt(self) -> Self:
        """1 / sqrt(x) for each feature x, and 0 at 0."""
        return self._apply("rsqrt")

    @builds
    def square(self) -> Self:
        """The square of each feature."""
        return self._map(partial(operations.power, exponent=2))

    def sin(self) -> Self:
        """The sine of each feature, in radians."""
        return self._apply("sin")

    def cos(self) -> Self:
        """The cosine of each feature, in radians."""
        return self._apply("cos")

    def abs(self) -> Self:
        """The absolute value of each feature."""
        return self._apply("abs")

    __abs__ = abs

    def sign(self) -> Self:
        """The sign of each feature: -1, 0 or 1."""
        return self._map(operations.sign)

    def step(self) -> Self:
        """The Heaviside step of each feature: 0 below 0, and else 1."""
        return self._map(operations.step)

    def relu(self) -> Self:
        """max(x, 0) for each feature x."""
        return self._map(operations.relu)

    def leaky_relu(self, negative_slope: Operand = 0.01) -> Self:
        """Each feature where it is positive, and else that times `negative_slope`."""
        return self._map(functions.leaky_relu, negative_slope)

    def silu(self) -> Self:
        """x · sigmoid(x) for each feature x."""
        return self._map(functions.silu)

    def gelu(self, approximate: Literal["none", "tanh"] = "none") -> Self:
        """x times the normal distribution function of x, for each feature; or its approximation by "tanh"."""
        if approximate not in ("none", "tanh"):
            raise ValueError(f"gelu's approximate is 'none' or 'tanh', not {approximate!r}")
        return self._map(functions.gelu if approximate == "none" else functions.tanh_gelu)

    def clamp(
        self,
        other1: Operand | None = None,
        other2: Operand | None = None,
        *,
        min: Operand | None = None,
        max: Operand | None = None,
    ) -> Self:
        """Each feature, held between the lower bound `min` and the upper bound `max`, of which one may be left out.

        `other1` and `other2` are PyKeOps's names for them. Bounds that cross give `max`, and one of NaN gives NaN.
        """
        if (other1 is not None and min is not None) or (other2 is not None and max is not None):
            raise TypeError("clamp was given one of its bounds twice")
        low, high = min if other1 is None else other1, max if other2 is None else other2
        if low is None and high is None:
            raise TypeError("clamp takes min, max or both")
        if low is None or high is None:  # an infinite bound would make integers into floats
            bound = high if low is None else low
            return self._map(functions.clamp_above if low is None else functions.clamp_below, bound)
        are_in_order = isinstance(low, (int, float)) and isinstance(high, (int, float)) and low <= high
        return self._map(operations.clamp if are_in_order else functions.clamp_by_any_bounds, low, high)

    def asin(self) -> Self:
        """The arcsine of each feature, in [-π/2, π/2]."""
        return self._apply("asin")

    def acos(self) -> Self:
        """The arccosine of each feature, in [0, π]."""
        return self._apply("acos")

    def atan(self) -> Self:
        """The arctangent of each feature, in [-π/2, π/2]."""
        return self._apply("atan")

    def acosh(self) -> Self:
        """The inverse hyperbolic cosine of each feature."""
        return self._apply("acosh")

    def tanh(self) -> Self:
        """The hyperbolic tangent of each feature."""
        return self._apply("tanh")

    def sigmoid(self) -> Self:
        """1 / (1 + exp(-x)) for each feature x."""
        return self._apply("sigmoid")

    def erf(self) -> Self:
        """The error function of each feature."""
        return self._apply("erf")

    def erfc(self) -> Self:
        """1 - erf(x) for each feature x, accurate however small it is."""
        return self._apply("erfc")

    def log1p(self) -> Self:
        """log(1 + x) for each feature x, accurate near 0."""
        return self._apply("log1p")

    def expm1(self) -> Self:
        """exp(x) - 1 for each feature x, accurate near 0."""
        return self._apply("expm1")

    def floor(self) -> Self:
        """Each feature, rounded down to a whole number."""
        return self._apply("floor")

    def xlogx(self) -> Self:
        """x · log(x) for each feature x, and 0 at 0."""
        return self._apply("xlogx")

    def atan2(self, other: Operand) -> Self:
        """The angle in [-π, π] of the point with abscissa `other` and this ordinate, feature by feature."""
        return self._apply("atan2", other)

    def softplus(self) -> Self:
        """log(1 + exp(x)) for each feature x, without overflow."""
        return self._map(functions.softplus)

    def sinxdivx(self) -> Self:
        """sin(x) / x for each feature x, and 1 at 0."""
        return self._map(functions.sinxdivx)

    @builds
    def sinc(self) -> Self:
        """sin(πx) / (πx) for each feature x, and 1 at 0."""
        return self._map(lambda a: functions.sinxdivx(a * math.pi))

    @builds
    def round(self, other: int = 0) -> Self:
        """Each feature, rounded to `other` decimals. Halves go away from zero."""
        return self._map(partial(functions.rounded, decimals=operator.index(other)))

    def mod(self, modulus: Operand, offset: Operand = 0) -> Self:
        """Each feature, shifted by a multiple of `modulus` into [offset, offset + modulus)."""
        return self._map(functions.mod, modulus, offset)

    def minimum(self, other: Operand) -> Self:
        """The lesser of this formula and `other`, feature by feature."""
        return self._map(functions.minimum, other)

    def maximum(self, other: Operand) -> Self:
        """The greater of this formula and `other`, feature by feature."""
        return self._map(functions.maximum, other)

    def ifelse(self, other1: Operand, other2: Operand) -> Self:
        """`other1` where this formula is 0 or more, and else `other2`, feature by feature. For a mask, see `where`."""
        return self._map(_at_least, 0)._choose(other1, other2)

    def where(self, condition: Operand, other: Operand) -> Self:
        """This formula where `condition` is nonzero, and else `other`, feature by feature, as in `Tensor.where`.

        >>> ones = Vi(torch.ones(2, 1)) * Vj(torch.ones(3, 1))
        >>> ones.where(row_index() >= column_index(), 0).to_dense()
        tensor([[1., 0., 0.],
                [1., 1., 0.]])
        """
        return self._as_formula(condition)._choose(self, other)

    def _choose(self, yes: Any, no: Any) -> Self:
        """`yes` where this formula is nonzero, and else `no`. If either is complex, so is the result."""
        if self._is_complex(yes) or self._is_complex(no):
            return cast(Self, self._complex._chosen(self, yes, no))
        return self._apply("where", yes, no)

    # To complex numbers

    def real2complex(self) -> Any:
        """The ComplexLazyTensor of this shape whose real part is this formula."""
        return self._complex._of(self._map(complexes.from_real))

    def imag2complex(self) -> Any:
        """The ComplexLazyTensor of this shape whose imaginary part is this formula."""
        return self._complex._of(self._map(complexes.from_imaginary))

    def exp1j(self) -> Any:
        """The ComplexLazyTensor cos(x) + i sin(x), for each feature x."""
        return self._complex._of(self._map(complexes.exp1j))


def _greater(a: Node, b: Node) -> Node:
    return operations.less(b, a)


def _reflected_mod(a: Node, b: Node) -> Node:
    return functions.mod(b, a)


def _at_least(a: Node, b: Node) -> Node:
    return operations.at_most(b, a)


def _is_integer(operand: Any, value: int) -> bool:
    """Whether the operand is that integer. A float never counts: its value must not decide which kernel is compiled."""
    return isinstance(operand, int) and operand == value
