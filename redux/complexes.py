"""`ComplexLazyTensor`: complex arithmetic on a real formula that interleaves the real and imaginary parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, partialmethod
from numbers import Real
from typing import Any, ClassVar, NoReturn, Self

import torch

from . import pickles
from .formulas import graph, operations
from .formulas.graph import Node, apply
from .formulas.library import complexes, masks, tensors
from .formulas.text import language
from .lazy import overrides
from .lazytensor import LazyTensor
from .ops.inputs import bind, holds_complex
from .scale.agreement import collective

_ARITHMETIC: dict[str, Callable[[Node, Node], Node]] = {
    "add": complexes.add,
    "sub": complexes.subtract,
    "mul": complexes.multiply,
    "div": complexes.divide,
}
# These say nothing of the values, and so are those of the real formula.
_SHARED = {"_shape", "ndim", "dim", "batchdims", "nbatchdims", "ni", "nj", "axis", "ranges", "backend", "formula"}
_SHARED |= {"variables", "symbolic_variables"}


class ComplexLazyTensor:
    """As in PyKeOps, `shape` counts complex entries, and `ndim` and `_shape` count reals.

    Every method has its complex meaning. Those of a LazyTensor that have none here raise a TypeError.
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

    @classmethod
    def _interleaved(cls, operand: Any) -> LazyTensor:
        """The real and imaginary parts of any operand."""
        if isinstance(operand, LazyTensor):
            return operand._map(complexes.from_real)
        return (operand if isinstance(operand, ComplexLazyTensor) else cls(operand))._reals

    def _to_real(self, build: Callable[..., Node], *others: Any) -> LazyTensor:
        """`build` takes the interleaved parts of every operand."""
        return self._reals._map(build, *map(self._interleaved, others))

    def _map(self, build: Callable[..., Node], *others: Any) -> Self:
        return self._of(self._to_real(build, *others))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return overrides.dispatch(cls._real, function.__name__, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name in _SHARED:
            return getattr(self._reals, name)
        if name.startswith("_") or not hasattr(self._real, name):
            raise AttributeError(f"a {type(self).__name__} has no attribute {name!r}")
        return partial(self._refuse, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self if name == "_reals" else self._reals, name, value)

    def __getstate__(self) -> pickles.State:
        return {"version": pickles.VERSION, "reals": self._reals}

    def __setstate__(self, state: Any) -> None:
        is_old = pickles.version_of(state) == 1
        self._reals = pickles.slots_of_version_1(state, "_reals")[0] if is_old else state["reals"]

    def _refuse(self, name: str, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"{name} takes no complex formula: apply it to z.real, z.imag or z.abs(), or to torch.view_as_real(z) for "
            "the interleaved parts"
        )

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

    def t(self) -> Self:
        """Swap i and j. It takes no conjugate."""
        return self._of(self._reals.T)

    @property
    def T(self) -> Self:
        return self.t()

    @property
    def real(self) -> LazyTensor:
        return self._to_real(complexes.real)

    @property
    def imag(self) -> LazyTensor:
        return self._to_real(complexes.imaginary)

    # Arithmetic

    def _arithmetic(self, op: str, other: Any, is_reflected: bool = False) -> Self:
        if not self._real._is_complex(other) and (op == "mul" or (op == "div" and not is_reflected)):
            return self._of(
                self._reals._map(lambda z, a: complexes.on_parts(lambda part: apply(op, part, a), z), other)
            )
        return self._map(lambda z, w: _ARITHMETIC[op](w, z) if is_reflected else _ARITHMETIC[op](z, w), other)

    __add__ = __radd__ = partialmethod(_arithmetic, "add")
    __mul__ = __rmul__ = partialmethod(_arithmetic, "mul")
    __sub__, __rsub__ = partialmethod(_arithmetic, "sub"), partialmethod(_arithmetic, "sub", is_reflected=True)
    __truediv__, __rtruediv__ = partialmethod(_arithmetic, "div"), partialmethod(_arithmetic, "div", is_reflected=True)

    def __neg__(self) -> Self:
        return self._map(partial(complexes.on_parts, Node.__neg__))

    def power(self, other: Any) -> Any:
        """The principal value."""
        if isinstance(other, Real) and language.is_plain_exponent(float(other)):
            return self._map(partial(complexes.plain_power, exponent=float(other)))
        if self._real._is_complex(other):
            return self._map(complexes.complex_power, other)
        return self.angle()._apply("mul", other).exp1j() * self.abs() ** other

    __pow__ = power

    def __rpow__(self, other: Any) -> Self:
        return self._map(lambda z, w: complexes.complex_power(w, z), other)

    def __eq__(self, other: Any) -> LazyTensor:  # type: ignore[override]
        return self._to_real(complexes.equal, other)

    def __ne__(self, other: Any) -> LazyTensor:  # type: ignore[override]
        return self._to_real(lambda z, w: masks.logical_not(complexes.equal(z, w)), other)

    def __lt__(self, other: Any) -> NoReturn:
        self._refuse("an order, such as <,")

    def __or__(self, other: Any) -> NoReturn:
        raise TypeError("| takes no complex formula: write (z * w).sum(-1), or (z.conj() * w).sum(-1)")

    __le__ = __gt__ = __ge__ = __lt__
    __ror__ = __or__

    # Element-wise functions. Roots and logarithms are principal values.

    def conj(self) -> Self:
        return self._map(complexes.conjugate)

    def exp(self) -> Self:
        return self._map(complexes.exp)

    def log(self) -> Self:
        return self._map(complexes.log)

    def sin(self) -> Self:
        return self._map(complexes.sin)

    def cos(self) -> Self:
        return self._map(complexes.cos)

    def tanh(self) -> Self:
        return self._map(complexes.tanh)

    def square(self) -> Any:
        return self.power(2)

    def sqrt(self) -> Any:
        return self.power(0.5)

    def rsqrt(self) -> Any:
        return self.power(-0.5)

    def angle(self) -> LazyTensor:
        return self._to_real(complexes.angle)

    def abs(self) -> LazyTensor:
        return self._to_real(complexes.modulus)

    __abs__ = abs

    def where(self, condition: Any, other: Any) -> Self:
        """This where the real condition is not 0, and else the other."""
        return self._chosen(self._reals._of(self._reals._operand(condition)), self, other)

    @classmethod
    def _chosen(cls, condition: LazyTensor, yes: Any, no: Any) -> Self:
        def build(test: Node, z: Node, w: Node) -> Node:
            return complexes.on_parts(partial(operations.where, test), z, w)

        return cls._of(condition._map(build, *map(cls._interleaved, (yes, no))))

    # Features

    def __getitem__(self, key: Any) -> Any:
        """As for a real formula of this `shape`."""
        last = key[-1] if isinstance(key, tuple) else key
        if isinstance(key, tuple) and len(key) < self.dim() and (self.ndim == 2 or last is ...):
            return self._of(self._reals[(*key, slice(None))])
        selected = self._of(self._reals[(*key[:-1], slice(None))]) if isinstance(key, tuple) else self
        return self._of(selected.real[last]._map(complexes.join, selected.imag[last]))

    def __iter__(self) -> Any:
        return iter(self._reals)

    def elem(self, i: int) -> Any:
        return self[i]

    def extract(self, i: int, d: int) -> Any:
        return self._of(self.real.extract(i, d)._map(complexes.join, self.imag.extract(i, d)))

    def concat(self, other: Any) -> Self:
        return self._map(partial(complexes.on_parts, graph.concat), other)

    @staticmethod
    def concatenate(tuple_of_lt: Sequence[Any], axis: int = -1) -> Any:
        kind = next((type(each) for each in tuple_of_lt if isinstance(each, ComplexLazyTensor)), ComplexLazyTensor)
        return kind._of(LazyTensor.concatenate([*map(kind._interleaved, tuple_of_lt)], axis))

    @staticmethod
    def cat(tuple_of_lt: Sequence[Any], dim: int) -> Any:
        return ComplexLazyTensor.concatenate(tuple_of_lt, dim)

    def factorize(self, other: Any = None) -> Self:
        return self

    auto_factorize = factorize

    # Norms, which are real

    def sqnorm2(self) -> LazyTensor:
        return self._reals.sqnorm2()

    def norm2(self) -> LazyTensor:
        return self._reals.norm2()

    def norm(self, dim: int) -> LazyTensor:
        return self._reals.norm(dim)

    def normalize(self) -> Self:
        return self._of(self._reals.normalize())

    def sqdist(self, other: Any) -> LazyTensor:
        return self._difference(other).sqnorm2()

    def weightedsqnorm(self, other: Any) -> LazyTensor:
        """The real weights are a scalar, one for each entry, or a diagonal or a matrix for the interleaved parts."""
        return self._reals._map(complexes.quadratic_form, other)

    def weightedsqdist(self, g: Any, s: Any) -> LazyTensor:
        return self._difference(g).weightedsqnorm(s)

    def _difference(self, other: Any) -> Self:
        """Of the interleaved parts as they lie, where that is the same: a distance is then one matrix product."""
        return self._map(lambda z, w: z - w if z.size == w.size else complexes.subtract(z, w), other)

    # Matrices and tensors, flattened by rows. None takes a conjugate.

    def _bilinear(self, build: Callable[[Node, Node], Node], other: Any) -> Self:
        return self._map(partial(complexes.bilinear, build), other)

    matvecmult = partialmethod(_bilinear, tensors.matrix_times_vector)
    vecmatmult = partialmethod(_bilinear, tensors.vector_times_matrix)
    tensorprod = partialmethod(_bilinear, partial(tensors.outer, "mul"))

    def difference_matrix(self, other: Any) -> Self:
        return self._map(partial(complexes.on_parts, partial(tensors.outer, "sub")), other)

    def keops_tensordot(self, other: Any, dimfa: Any, dimfb: Any, contfa: Any, contfb: Any, *args: Any) -> Self:
        return self._bilinear(language.with_lists("TensorDot", dimfa, dimfb, contfa, contfb, *args), other)

    def keops_kron(self, other: Any, dimfself: Any, dimfother: Any) -> Self:
        return self._bilinear(language.with_lists("Kron", dimfself, dimfother), other)

    # Reductions

    def sum(self, axis: int | None = None, dim: int | None = None, **options: Any) -> Any:
        if self._reals._is_over_features(axis, dim, options):
            return self._map(complexes.total)
        return self.sum_reduction(axis, dim, **options)

    def mean(self, axis: int | None = None, dim: int | None = None, **options: Any) -> Any:
        if self._reals._is_over_features(axis, dim, options):
            return self.sum() / (self.ndim // 2)
        return self.reduction("Mean", axis=axis, dim=dim, **options)

    def prod(self, axis: int | None = None, dim: int | None = None, **options: Any) -> Any:
        if not self._reals._is_over_features(axis, dim, options):
            raise TypeError("prod takes a complex formula over its features only: over j, write z.log().sum(1).exp()")
        return self._map(complexes.product)

    def sum_reduction(self, axis: int | None = None, dim: int | None = None, **options: Any) -> Any:
        return self.reduction("Sum", axis=axis, dim=dim, **options)

    def reduction(self, reduction_op: str, *arguments: Any, **options: Any) -> Any:
        if reduction_op not in ("Sum", "Mean"):
            self._refuse(f"the reduction {reduction_op}")
        return self._reals.reduction(reduction_op, *arguments, **options | {"is_complex": True})

    def explain(self, reduction: str = "sum", *arguments: Any, **options: Any) -> Any:
        if reduction not in ("sum", "mean"):
            self._refuse(f"the reduction {reduction}")
        given: Any = {
            name: each._reals if isinstance(each, ComplexLazyTensor) else each for name, each in options.items()
        }
        return self._reals.explain(reduction, *arguments, **given)

    @collective
    def __matmul__(self, v: Any, **options: Any) -> Any:
        return self.real._product(self, v, options)

    def __rmatmul__(self, v: Any) -> Any:
        return self.real._left_product(self, v)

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
