"""The element-wise operations of a LazyTensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, Self

from ..formulas import graph, operations
from ..formulas.library import complexes, functions, masks
from ..formulas.text import language
from .symbolic import Symbolic

_REAL = Symbolic, float, int


class Elementwise(Symbolic):
    __slots__ = ()

    # Arithmetic. As in PyKeOps, the integers 0 and 1 simplify.

    def _arithmetic(self, op: str, other: Any, is_reflected: bool = False) -> Any:
        if not isinstance(other, _REAL) and self._is_complex(other):
            return self._complex._of(self._complex._interleaved(other))._arithmetic(op, self, not is_reflected)
        return self._map((lambda a, b: graph.apply(op, b, a)) if is_reflected else partial(graph.apply, op), other)

    def __add__(self, other: Any) -> Any:
        return self if _is_integer(other, 0) else self._arithmetic("add", other)

    def __radd__(self, other: Any) -> Any:
        return self if _is_integer(other, 0) else self._arithmetic("add", other, is_reflected=True)

    def __sub__(self, other: Any) -> Any:
        return self if _is_integer(other, 0) else self._arithmetic("sub", other)

    def __rsub__(self, other: Any) -> Any:
        return self._arithmetic("sub", other, is_reflected=True)

    def __mul__(self, other: Any) -> Any:
        if _is_integer(other, 0):
            return self._zeros()
        return self if _is_integer(other, 1) else self._arithmetic("mul", other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self if _is_integer(other, 1) else self._arithmetic("div", other)

    def __rtruediv__(self, other: Any) -> Any:
        return self._zeros() if _is_integer(other, 0) else self._arithmetic("div", other, is_reflected=True)

    def _zeros(self) -> Self:
        return self._map(lambda a: graph.spread(graph.ZERO, a.size))

    def __neg__(self) -> Self:
        return self._apply("neg")

    def power(self, other: Any) -> Any:
        if isinstance(other, (int, Real)) and language.is_plain_exponent(float(other)):
            return self._map(partial(language.plain_power, exponent=float(other)))
        return self.real2complex() ** other if self._is_complex(other) else self._apply("pow", other)

    __pow__ = power

    def __rpow__(self, other: Any) -> Any:
        if self._is_complex(other):
            return other ** self.real2complex()
        return self._map(lambda a, b: graph.apply("pow", b, a), other)

    # Comparisons give 0 or 1, with no gradient.

    def __lt__(self, other: Any) -> Self:
        return self._map(operations.less, other)

    def __gt__(self, other: Any) -> Self:
        return self._map(lambda a, b: operations.less(b, a), other)

    def __le__(self, other: Any) -> Self:
        return self._map(operations.at_most, other)

    def __ge__(self, other: Any) -> Self:
        return self._map(lambda a, b: operations.at_most(b, a), other)

    def __eq__(self, other: Any) -> Self:  # type: ignore[override]
        return self.real2complex() == other if self._is_complex(other) else self._apply("equal", other)

    def __ne__(self, other: Any) -> Self:  # type: ignore[override]
        return self.real2complex() != other if self._is_complex(other) else self._map(functions.unequal, other)

    # Logic. The operators take masks, such as comparisons and bool data. The methods take any number but 0 as true.

    def __or__(self, other: Any) -> Self:
        """Of a scalar mask and another mask, "or". Of anything else, the dot product."""
        kind, joint, (a, b) = self._unite(other)
        return kind._of(joint._replace(formula=masks.or_else_dot(a, b, joint.bools)))

    def __and__(self, other: Any) -> Self:
        return self._logic("&", masks.logical_and, other)

    def __xor__(self, other: Any) -> Self:
        return self._logic("^", masks.logical_xor, other)

    def __invert__(self) -> Self:
        return self._logic("~", masks.logical_not)

    __ror__, __rand__, __rxor__ = __or__, __and__, __xor__

    def _logic(self, sign: str, build: Callable[..., graph.Node], *others: Any) -> Self:
        kind, joint, operands = self._unite(*others)
        if not all(masks.is_mask(operand, joint.bools) for operand in operands):
            raise TypeError(
                f"{sign} takes masks, such as comparisons or bool data: mind the brackets in (a < b) & (b < c), or use "
                f"{build.__name__}, for which any number but 0 is true"
            )
        return kind._of(joint._replace(formula=build(*operands)))

    def logical_and(self, other: Any) -> Self:
        return self._map(masks.logical_and, other)

    def logical_or(self, other: Any) -> Self:
        return self._map(masks.logical_or, other)

    def logical_xor(self, other: Any) -> Self:
        return self._map(masks.logical_xor, other)

    def logical_not(self) -> Self:
        return self._map(masks.logical_not)

    # Element-wise functions

    def exp(self) -> Self:
        return self._apply("exp")

    def log(self) -> Self:
        return self._apply("log")

    def sqrt(self) -> Self:
        """Its gradient at 0 is 0, so that the distance from a point to itself can be differentiated."""
        return self._apply("sqrt")

    def rsqrt(self) -> Self:
        """1 / sqrt(x), and 0 at 0."""
        return self._apply("rsqrt")

    def square(self) -> Self:
        return self._map(partial(operations.power, exponent=2))

    def sin(self) -> Self:
        return self._apply("sin")

    def cos(self) -> Self:
        return self._apply("cos")

    def abs(self) -> Self:
        return self._apply("abs")

    __abs__ = abs

    def sign(self) -> Self:
        return self._map(operations.sign)

    def step(self) -> Self:
        """0 below 0, else 1."""
        return self._map(operations.step)

    def relu(self) -> Self:
        return self._map(operations.relu)

    def clamp(self, other1: Any, other2: Any) -> Self:
        """Held between a lower and an upper bound."""
        return self._map(operations.clamp, other1, other2)

    def asin(self) -> Self:
        return self._apply("asin")

    def acos(self) -> Self:
        return self._apply("acos")

    def atan(self) -> Self:
        return self._apply("atan")

    def acosh(self) -> Self:
        return self._apply("acosh")

    def tanh(self) -> Self:
        return self._apply("tanh")

    def sigmoid(self) -> Self:
        return self._apply("sigmoid")

    def erf(self) -> Self:
        return self._apply("erf")

    def log1p(self) -> Self:
        return self._apply("log1p")

    def expm1(self) -> Self:
        return self._apply("expm1")

    def floor(self) -> Self:
        return self._apply("floor")

    def xlogx(self) -> Self:
        """x · log(x), and 0 at 0."""
        return self._apply("xlogx")

    def atan2(self, other: Any) -> Self:
        return self._apply("atan2", other)

    def softplus(self) -> Self:
        return self._map(functions.softplus)

    def sinxdivx(self) -> Self:
        return self._map(functions.sinxdivx)

    def sinc(self) -> Self:
        """sin(πx) / (πx)."""
        return self._map(lambda a: functions.sinxdivx(a * math.pi))

    def round(self, other: int = 0) -> Self:
        """To so many decimals, with halves away from zero."""
        return self._map(partial(functions.rounded, decimals=operator.index(other)))

    def mod(self, modulus: Any, offset: Any = 0) -> Self:
        """Brought into [offset, offset + modulus)."""
        return self._map(functions.mod, modulus, offset)

    def minimum(self, other: Any) -> Self:
        return self._map(functions.minimum, other)

    def maximum(self, other: Any) -> Self:
        return self._map(functions.maximum, other)

    def ifelse(self, other1: Any, other2: Any) -> Any:
        """The first where this is 0 or more, and else the second. For a mask of 0 and 1, see `where`."""
        return self._map(partial(operations.at_most, graph.ZERO))._choose(other1, other2)

    def where(self, condition: Any, other: Any) -> Any:
        """As in PyTorch: this where the condition is not 0, and else the other."""
        return self._of(self._operand(condition))._choose(self, other)

    def _choose(self, yes: Any, no: Any) -> Any:
        """The first where this is not 0. Either may be complex."""
        if self._is_complex(yes) or self._is_complex(no):
            return self._complex._chosen(self, yes, no)
        return self._apply("where", yes, no)

    # To complex numbers

    def real2complex(self) -> Any:
        return self._complex._of(self._map(complexes.from_real))

    def imag2complex(self) -> Any:
        return self._complex._of(self._map(complexes.from_imaginary))

    def exp1j(self) -> Any:
        return self._complex._of(self._map(complexes.exp1j))


def _is_integer(operand: Any, value: int) -> bool:
    """A float never simplifies: its value must not decide which kernel is compiled."""
    return isinstance(operand, int) and operand == value
