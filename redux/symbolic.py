"""The operations of a LazyTensor that stay symbolic."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

from .bindings import Bound, bind, unite
from .formulas import graph, operations
from .formulas.graph import Node
from .formulas.text import describe


class Symbolic:
    """A formula with its data. Each method builds a larger formula, and computes nothing."""

    __slots__ = ("__weakref__", "_bound")
    __array_ufunc__ = None  # so that `numpy_scalar * lazy` comes here
    _bound: Bound

    @classmethod
    def _of(cls, bound: Bound) -> Self:
        made = object.__new__(cls)
        made._bound = bound
        return made

    def _unite(self, *others: Any) -> tuple[Bound, list[Node]]:
        return unite(self._bound, *[other._bound if isinstance(other, Symbolic) else bind(other) for other in others])

    def _map(self, build: Callable[..., Node], *others: Any) -> Self:
        joint, formulas = self._unite(*others) if others else (self._bound, [self._bound.formula])
        return self._of(Bound(build(*formulas), *joint[1:]))

    def _apply(self, op: str, *others: Any) -> Self:
        return self._map(partial(graph.apply, op), *others)

    # Attributes

    @property
    def _shape(self) -> tuple[int, ...]:
        return self._bound.shape

    @property
    def shape(self) -> tuple[int, ...]:
        """(*batch, M, N, D), without D when it is 1. An absent index shows as 1."""
        return self._shape[:-1] if self.ndim == 1 else self._shape

    @property
    def ndim(self) -> int:
        """The vector size D, as in PyKeOps. `dim()` is the number of axes."""
        return self._bound.formula.size

    def dim(self) -> int:
        return len(self._shape)

    @property
    def dtype(self) -> str | None:
        """A name such as "float32", or None while the formula holds no tensor."""
        dtype = self._bound.dtype
        return None if dtype is None else str(dtype).removeprefix("torch.")

    @property
    def batchdims(self) -> tuple[int, ...] | None:
        return self._bound.batch or None

    @property
    def nbatchdims(self) -> int:
        return len(self._bound.batch)

    @property
    def ni(self) -> int | None:
        return self._bound.rows

    @property
    def nj(self) -> int | None:
        return self._bound.columns

    def __repr__(self) -> str:
        return f"{type(self).__name__}({describe(self._bound.formula)}, shape={self.shape})"

    def __bool__(self) -> bool:
        raise TypeError("a LazyTensor is a formula and has no truth value: reduce it to a tensor first, as in K.sum(1)")

    def t(self) -> Self:
        """Swap i and j."""
        return self._of(self._bound.transposed())

    @property
    def T(self) -> Self:
        return self.t()

    # Arithmetic. As in PyKeOps, the integers 0 and 1 simplify, and a product with the integer 0 is that integer.

    def __add__(self, other: Any) -> Self:
        return self if _is_integer(other, 0) else self._apply("add", other)

    def __radd__(self, other: Any) -> Self:
        return self if _is_integer(other, 0) else self._map(lambda a, b: b + a, other)

    def __sub__(self, other: Any) -> Self:
        return self if _is_integer(other, 0) else self._apply("sub", other)

    def __rsub__(self, other: Any) -> Self:
        return self._map(lambda a, b: b - a, other)

    def __mul__(self, other: Any) -> Any:
        return 0 if _is_integer(other, 0) else self if _is_integer(other, 1) else self._apply("mul", other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Self:
        return self if _is_integer(other, 1) else self._apply("div", other)

    def __rtruediv__(self, other: Any) -> Any:
        return 0 if _is_integer(other, 0) else self._map(lambda a, b: b / a, other)

    def __neg__(self) -> Self:
        return self._apply("neg")

    def power(self, other: Any) -> Self:
        if isinstance(other, int | Real):
            exponent = float(other)
            if exponent.is_integer() and abs(exponent) < 2**31:
                return self._map(lambda a: operations.power(a, int(exponent)))
            if abs(exponent) == 0.5:
                return self.sqrt() if exponent > 0 else self.rsqrt()
        return self._apply("pow", other)

    __pow__ = power

    def __or__(self, other: Any) -> Self:
        """The dot product."""
        return self._map(operations.dot, other)

    def __ror__(self, other: Any) -> Self:
        return self._map(operations.dot, other)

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
        return self._apply("equal", other)

    def __ne__(self, other: Any) -> Self:  # type: ignore[override]
        return self._apply("equal", other)._apply("equal", 0)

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
        return self.power(2)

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

    # Features

    def __getitem__(self, key: Any) -> Self:
        """`x[k]`, `x[a:b]`, or either after full slices for the batch axes, i and j."""
        if isinstance(key, tuple):
            if len(key) != self.dim() or not all(isinstance(k, slice) and k == slice(None) for k in key[:-1]):
                raise ValueError(f"only the last axis of {self._shape} can be indexed, not with {key}")
            key = key[-1]
        if isinstance(key, Integral):
            return self.elem(int(key))
        if not isinstance(key, slice) or key.step not in (None, 1):
            raise ValueError(f"features are indexed by an integer or a slice with no step, not by {key!r}")
        start = 0 if key.start is None else key.start
        return self.extract(start, (self.ndim if key.stop is None else key.stop) - start)

    def __iter__(self) -> Any:
        raise TypeError("a LazyTensor cannot be iterated: index its features, or reduce it to a tensor")

    def elem(self, i: int) -> Self:
        return self.extract(i, 1)

    def extract(self, i: int, d: int) -> Self:
        """The `d` features from number `i` on."""
        start, size = operator.index(i), operator.index(d)
        if start < 0 or size < 1 or start + size > self.ndim:
            raise ValueError(f"the features {start}:{start + size} are not within the 0:{self.ndim} of this vector")
        return self._map(lambda a: graph.window(a, start, size))

    def concat(self, other: Any) -> Self:
        return self._map(graph.concat, other)

    # Norms and distances

    def sqnorm2(self) -> Self:
        return self._map(operations.squared_norm)

    def norm2(self) -> Self:
        return self._map(operations.norm)

    def norm(self, dim: int) -> Self:
        if dim not in (-1, self.dim() - 1):
            raise ValueError(f"a norm is taken over the last axis (-1 or {self.dim() - 1}), not over axis {dim}")
        return self.norm2()

    def normalize(self) -> Self:
        return self._map(operations.normalize)

    def sqdist(self, other: Any) -> Self:
        return self._apply("sub", other).sqnorm2()

    def weightedsqnorm(self, other: Any) -> Self:
        """The quadratic form with weights `other`, of size 1, D (a diagonal) or D · D (a matrix, row by row)."""
        return self._map(operations.quadratic_form, other)

    def weightedsqdist(self, g: Any, s: Any) -> Self:
        """`weightedsqnorm` of the difference with `g`, with weights `s`."""
        return self._apply("sub", g).weightedsqnorm(s)


def _is_integer(operand: Any, value: int) -> bool:
    """A float never simplifies: its value must not decide which kernel is compiled."""
    return isinstance(operand, int) and operand == value
