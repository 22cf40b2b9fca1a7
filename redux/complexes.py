"""`ComplexLazyTensor`: complex arithmetic on a real formula that interleaves the real and imaginary parts."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, partialmethod
from numbers import Integral
from typing import Any, ClassVar, Self

import torch

from .formulas import complexes
from .formulas.graph import Node, apply
from .inputs import bind, holds_complex
from .lazytensor import Deferred, LazyTensor
from .scale.agreement import collective

_ARITHMETIC = {"add": complexes.add, "sub": complexes.subtract, "mul": complexes.multiply, "div": complexes.divide}


class ComplexLazyTensor:
    """As in PyKeOps, `shape` counts complex entries, and `ndim` and `_shape` count reals.

    A method that is not defined here acts on the reals. Its result is complex if it has an even size.
    """

    __slots__ = ("_reals",)
    __array_ufunc__ = None
    _real: ClassVar[type[LazyTensor]] = LazyTensor
    _reals: LazyTensor
    is_complex = True

    def __init__(self, x: Any = None, axis: int | None = None, is_complex: bool = True) -> None:
        """A placeholder's size counts complex entries. Real data has imaginary part 0."""
        x = self._real._imported(x)
        is_placeholder = isinstance(x, tuple) and len(x) == 3
        reals = self._real._of(bind((x[0], 2 * x[1], x[2]) if is_placeholder else x, axis))
        self._reals = reals if is_placeholder or holds_complex(x) else reals._map(complexes.from_real)

    @classmethod
    def _of(cls, reals: LazyTensor) -> Self:
        made: Self = object.__new__(reals._complex)
        made._reals = reals
        return made

    def _map(self, build: Callable[..., Node], *others: Any) -> Self:
        return self._of(self._reals._map(build, *others))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_reals":
            raise AttributeError(name)
        found = getattr(self._reals, name)

        def method(*arguments: Any, **options: Any) -> Any:
            result = found(*(a._reals if isinstance(a, ComplexLazyTensor) else a for a in arguments), **options)
            is_formula = isinstance(result, LazyTensor) and not isinstance(result, Deferred)
            return self._of(result) if is_formula and result.ndim % 2 == 0 else result

        return method if callable(found) else found

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self if name == "_reals" else self._reals, name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.formula}, shape={self.shape})"

    def __bool__(self) -> bool:
        return bool(self._reals)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.real.shape

    @property
    def dtype(self) -> str | None:
        return self._reals.dtype and ("complex128" if self._reals.dtype == "float64" else "complex64")

    @property
    def T(self) -> Self:
        return self._of(self._reals.T)

    @property
    def real(self) -> LazyTensor:
        return self._reals._map(complexes.real)

    @property
    def imag(self) -> LazyTensor:
        return self._reals._map(complexes.imaginary)

    def __getitem__(self, key: Any) -> Any:
        """As for a real formula of this `shape`."""
        last = key[-1] if isinstance(key, tuple) else key
        if isinstance(key, tuple) and len(key) < self.dim() and (self.ndim == 2 or last is ...):
            return self._of(self._reals[(*key, slice(None))])
        selected = self._of(self._reals[(*key[:-1], slice(None))]) if isinstance(key, tuple) else self
        return self._of(selected.real[last]._map(complexes.join, selected.imag[last]))

    def __iter__(self) -> Any:
        return iter(self._reals)

    def _arithmetic(self, op: str, other: Any, is_reflected: bool = False) -> Self:
        other = type(self)(other) if holds_complex(self._real._imported(other)) else other
        is_real = not isinstance(other, ComplexLazyTensor)

        def build(z: Node, w: Node) -> Node:
            if is_real and (op == "mul" or (op == "div" and not is_reflected)):
                return complexes.join(*(apply(op, part, w) for part in complexes.parts(z)))
            w = complexes.from_real(w) if is_real else w
            return _ARITHMETIC[op](w, z) if is_reflected else _ARITHMETIC[op](z, w)

        return self._map(build, other if is_real else other._reals)

    __add__ = __radd__ = partialmethod(_arithmetic, "add")
    __mul__ = __rmul__ = partialmethod(_arithmetic, "mul")
    __sub__, __rsub__ = partialmethod(_arithmetic, "sub"), partialmethod(_arithmetic, "sub", is_reflected=True)
    __truediv__, __rtruediv__ = partialmethod(_arithmetic, "div"), partialmethod(_arithmetic, "div", is_reflected=True)

    def __neg__(self) -> Self:
        return self._map(lambda z: complexes.join(*(-part for part in complexes.parts(z))))

    def power(self, other: Any) -> Any:
        """The principal value."""
        if isinstance(other, Integral):
            return self._map(partial(complexes.integer_power, exponent=int(other)))
        return self.angle()._apply("mul", other).exp1j() * self.abs() ** other

    __pow__ = power

    def square(self) -> Any:
        return self.power(2)

    def conj(self) -> Self:
        return self._map(complexes.conjugate)

    def exp(self) -> Self:
        return self._map(complexes.exp)

    def angle(self) -> LazyTensor:
        return self._reals._map(complexes.angle)

    def abs(self) -> LazyTensor:
        return self._reals._map(complexes.modulus)

    __abs__ = abs

    def sum(self, axis: int | None = None, dim: int | None = None, **options: Any) -> Any:
        if self._reals._is_over_features(axis, dim, options):
            return self._map(complexes.total)
        return self.sum_reduction(axis, dim, **options)

    def mean(self, axis: int | None = None, dim: int | None = None, **options: Any) -> Any:
        if self._reals._is_over_features(axis, dim, options):
            return self.sum() / (self.ndim // 2)
        return self._reals.reduction("Mean", axis=axis, dim=dim, is_complex=True, **options)

    def sum_reduction(self, axis: int | None = None, dim: int | None = None, **options: Any) -> Any:
        return self._reals.reduction("Sum", axis=axis, dim=dim, is_complex=True, **options)

    @collective
    def __matmul__(self, v: Any, **options: Any) -> Any:
        return self.real._product(self, v, options)

    @collective
    def matvec(self, v: Any, **options: Any) -> Any:
        return self.real._matvec(self, v, options)

    def rmatvec(self, v: Any, **options: Any) -> Any:
        """The conjugate transpose's product, as SciPy defines it."""
        return self.T.conj().matvec(v, **options)

    def to_dense(self) -> Any:
        return self._as_complex(self._reals.to_dense())

    def diagonal(self) -> Any:
        return self._as_complex(self._reals.diagonal())

    def _as_complex(self, reals: Any) -> Any:
        pairs = torch.unflatten(self._real._imported(reals), -1, (-1, 2)).contiguous()
        return self._real._exported(torch.view_as_complex(pairs).squeeze(-1))


LazyTensor._complex = ComplexLazyTensor
