"""`ComplexLazyTensor`: complex arithmetic on a real formula that interleaves the real and imaginary parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NoReturn, Self, Unpack, cast

import torch

from . import pickles
from .explanations import Explanation
from .formulas import graph, operations
from .formulas.graph import Node, apply
from .formulas.library import complexes, tensors
from .formulas.text import language
from .lazy import overrides, recording
from .lazy.axes import over_axes, several
from .lazy.matrices import Vector
from .lazy.recording import builds
from .lazy.signatures import Array, Axes, Axis, Operand, over_several_axes
from .lazy.steps import Recordable, Step, register
from .lazytensor import LazyTensor
from .ops.calls import as_complex
from .ops.inputs import holds_complex
from .ops.options import BackendName, Keywords

_ARITHMETIC: dict[str, Callable[[Node, Node], Node]] = {
    "add": complexes.add,
    "sub": complexes.subtract,
    "mul": complexes.multiply,
    "div": complexes.divide,
}
# The steps between a complex formula and its interleaved parts, for a record of `torch.compile`.
_FROM_REALS = register(lambda reals: ComplexLazyTensor._of(reals))
_TO_REALS = register(lambda z: z._reals)


class ComplexLazyTensor(Recordable, Generic[Array]):
    """A LazyTensor of complex numbers, (*B, M, N, D), with the same arguments. Real data gets the imaginary part 0.

    As in PyKeOps, `shape` and a placeholder's size count complex features, and `ndim` counts reals: it is 2 · D. Every
    method has its complex meaning, and those of a LazyTensor that have none raise a TypeError.

    >>> z = ComplexLazyTensor(torch.tensor([[1 + 2j], [3j]]), axis=0)
    >>> (z * z.conj()).sum(dim=0)
    tensor([[14.+0.j]])
    """

    __slots__ = ("_reals",)
    __array_ufunc__ = None
    _real: ClassVar[type[LazyTensor[Any]]] = LazyTensor
    _reals: LazyTensor[Array]
    is_complex = True

    # These say nothing of the values, so `__getattr__` reads them from `_reals`.
    _shape: tuple[int, ...]
    ndim: int
    dim: Callable[[], int]
    batchdims: tuple[int, ...] | None
    nbatchdims: int
    device: torch.device | None
    ni: int | None
    nj: int | None
    axis: int | None
    ranges: Any
    backend: BackendName | None
    formula: str
    variables: tuple[Any, ...]
    symbolic_variables: tuple[tuple[int, int, int], ...]

    def __init__(self, x: Any = None, axis: int | None = None, is_complex: bool = True) -> None:
        x = self._real._imported(x)
        is_placeholder = isinstance(x, tuple) and len(x) == 3
        reals = self._real._wrap((x[0], 2 * x[1], x[2]) if is_placeholder else x, axis)
        self._reals = reals if is_placeholder or holds_complex(x) else reals._map(complexes.from_real)

    @classmethod
    def _of(cls, held: LazyTensor[Any] | Step) -> Self:
        """From the real formula of the interleaved parts, or from the step that gives a complex formula."""
        reals = cls._real._of(Step(_TO_REALS, (held,), {})) if isinstance(held, Step) else held
        made: Self = object.__new__(reals._complex)
        made._reals = reals
        return made

    def _as_step(self) -> Step:
        return Step(_FROM_REALS, (self._reals._as_step(),), {})

    @classmethod
    def _interleaved(cls, operand: Any) -> LazyTensor[Any]:
        """The real formula that interleaves an operand's real and imaginary parts."""
        if isinstance(operand, LazyTensor):
            return operand._map(complexes.from_real)
        return (operand if isinstance(operand, ComplexLazyTensor) else cls(operand))._reals

    def _to_real(self, build: Callable[..., Node], *others: Any) -> LazyTensor[Array]:
        """The real formula that `build` makes of the interleaved parts of this formula and of every operand."""
        return self._reals._map(build, *[self._interleaved(other) for other in others])

    def _map(self, build: Callable[..., Node], *others: Any) -> Self:
        return self._of(self._to_real(build, *others))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return overrides.dispatch(cls._real, recording.name_of(function), args, kwargs or {})

    if not TYPE_CHECKING:  # a type checker would accept any name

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
        """(*B, M, N, D) for D complex features, without D when it is 1."""
        return self.real.shape

    @property
    def dtype(self) -> str | None:
        """ "complex64" or "complex128", or None while the formula holds no tensor."""
        return self._reals.dtype and ("complex128" if self._reals.dtype == "float64" else "complex64")

    def t(self) -> Self:
        """The transpose, with i and j swapped and no conjugate: (*B, N, M, D)."""
        return self._of(self._reals.T)

    def detach(self) -> Self:
        """The same formula on the same data, through which no gradient flows."""
        return self._of(self._reals.detach())

    @property
    def T(self) -> Self:
        """The transpose, as from `t()`: (*B, N, M, D)."""
        return self.t()

    @property
    def real(self) -> LazyTensor[Array]:
        """The real part of each feature: a real formula of this shape."""
        return self._to_real(complexes.real)

    @property
    def imag(self) -> LazyTensor[Array]:
        """The imaginary part of each feature: a real formula of this shape."""
        return self._to_real(complexes.imaginary)

    # Arithmetic

    @builds
    def _arithmetic(self, op: str, other: Any, is_reflected: bool = False) -> Self:
        if not self._real._is_complex(other) and (op == "mul" or (op == "div" and not is_reflected)):
            return self._of(
                self._reals._map(lambda z, a: complexes.on_parts(lambda part: apply(op, part, a), z), other)
            )
        return self._map(lambda z, w: _ARITHMETIC[op](w, z) if is_reflected else _ARITHMETIC[op](z, w), other)

    def __add__(self, other: ComplexOperand) -> Self:
        return self._arithmetic("add", other)

    def __sub__(self, other: ComplexOperand) -> Self:
        return self._arithmetic("sub", other)

    def __rsub__(self, other: ComplexOperand) -> Self:
        return self._arithmetic("sub", other, is_reflected=True)

    def __mul__(self, other: ComplexOperand) -> Self:
        return self._arithmetic("mul", other)

    def __truediv__(self, other: ComplexOperand) -> Self:
        return self._arithmetic("div", other)

    def __rtruediv__(self, other: ComplexOperand) -> Self:
        return self._arithmetic("div", other, is_reflected=True)

    __radd__, __rmul__ = __add__, __mul__

    @builds
    def __neg__(self) -> Self:
        return self._map(partial(complexes.on_parts, Node.__neg__))

    @builds
    def power(self, other: ComplexOperand) -> Self:
        """The principal value of each feature to the power `other`, also written `z ** other`."""
        if isinstance(other, Real) and language.is_plain_exponent(float(other)):
            return self._map(partial(complexes.plain_power, exponent=float(other)))
        if self._real._is_complex(other):
            return self._map(complexes.complex_power, other)
        phase: Self = self.angle()._apply("mul", other).exp1j()
        return phase._arithmetic("mul", self.abs() ** other)

    __pow__ = pow = power

    @builds
    def __rpow__(self, other: ComplexOperand) -> Self:
        return self._map(lambda z, w: complexes.complex_power(w, z), other)

    def __eq__(self, other: Any) -> LazyTensor[Array]:  # type: ignore[override]
        return self._to_real(complexes.equal, other)

    def __ne__(self, other: Any) -> LazyTensor[Array]:  # type: ignore[override]
        return self._to_real(complexes.equal, other).logical_not()

    def __lt__(self, other: Any) -> NoReturn:
        self._refuse("an order, such as <,")

    def __or__(self, other: Any) -> NoReturn:
        raise TypeError("| takes no complex formula: write (z * w).sum(-1), or (z.conj() * w).sum(-1)")

    __le__ = __gt__ = __ge__ = __lt__
    __ror__ = __or__

    # Element-wise functions

    def conj(self) -> Self:
        """The complex conjugate of each feature."""
        return self._map(complexes.conjugate)

    def exp(self) -> Self:
        """The complex exponential of each feature."""
        return self._map(complexes.exp)

    def log(self) -> Self:
        """The principal logarithm of each feature."""
        return self._map(complexes.log)

    def sin(self) -> Self:
        """The complex sine of each feature."""
        return self._map(complexes.sin)

    def cos(self) -> Self:
        """The complex cosine of each feature."""
        return self._map(complexes.cos)

    def tanh(self) -> Self:
        """The complex hyperbolic tangent of each feature."""
        return self._map(complexes.tanh)

    def square(self) -> Self:
        """z · z for each feature z, with no conjugate."""
        return self.power(2)

    def sqrt(self) -> Self:
        """The principal square root of each feature."""
        return self.power(0.5)

    def rsqrt(self) -> Self:
        """1 / sqrt(z) for each feature z, with the principal root."""
        return self.power(-0.5)

    def angle(self) -> LazyTensor[Array]:
        """The argument of each feature, in [-π, π]: a real formula of this shape."""
        return self._to_real(complexes.angle)

    def abs(self) -> LazyTensor[Array]:
        """The modulus of each feature: a real formula of this shape."""
        return self._to_real(complexes.modulus)

    __abs__ = abs

    def where(self, condition: Operand, other: ComplexOperand) -> Self:
        """This formula where the real `condition` is nonzero, and else `other`, feature by feature."""
        return self._chosen(self._reals._as_formula(condition), self, other)

    @classmethod
    @builds
    def _chosen(cls, condition: LazyTensor[Any], yes: Any, no: Any) -> Self:
        def build(test: Node, z: Node, w: Node) -> Node:
            return complexes.on_parts(partial(operations.where, test), z, w)

        return cls._of(condition._map(build, *map(cls._interleaved, (yes, no))))

    # Features

    @builds
    def __getitem__(self, key: Any) -> Self:
        """Select complex features, batches, rows or columns, as from a LazyTensor of this `shape`."""
        last = key[-1] if isinstance(key, tuple) else key
        if isinstance(key, tuple) and len(key) < self.dim() and (self.ndim == 2 or last is ...):
            return self._of(self._reals[(*key, slice(None))])
        selected = self._of(self._reals[(*key[:-1], slice(None))]) if isinstance(key, tuple) else self
        return self._of(selected.real[last]._map(complexes.join, selected.imag[last]))

    def __iter__(self) -> Any:
        return iter(self._reals)

    def elem(self, i: int) -> Self:
        """Complex feature number `i`, as a scalar formula."""
        return self[i]

    def extract(self, i: int, d: int) -> Self:
        """The `d` complex features from number `i` on."""
        return self._of(self.real.extract(i, d)._map(complexes.join, self.imag.extract(i, d)))

    @builds
    def concat(self, other: ComplexOperand) -> Self:
        """This formula's D features, followed by the E of `other`: D + E complex features."""
        return self._map(partial(complexes.on_parts, graph.concat), other)

    @staticmethod
    def concatenate(tuple_of_lt: Sequence[Any], axis: int = -1) -> ComplexLazyTensor[Any]:
        """Join real or complex formulas along their features, whose numbers add up. `axis` must be the last."""
        kinds = [type(each) for each in tuple_of_lt if isinstance(each, ComplexLazyTensor)]
        kind = kinds[0] if kinds else ComplexLazyTensor
        return kind._of(LazyTensor.concatenate([kind._interleaved(each) for each in tuple_of_lt], axis))

    @staticmethod
    def cat(tuple_of_lt: Sequence[Any], dim: int) -> ComplexLazyTensor[Any]:
        """`concatenate` under PyTorch's name: join formulas along their features. `dim` must be the last axis."""
        return ComplexLazyTensor.concatenate(tuple_of_lt, dim)

    def factorize(self, other: Any = None) -> Self:
        """This formula, unchanged: equal subformulas are always computed once."""
        return self

    auto_factorize = factorize

    # Norms, which are real

    def sqnorm2(self) -> LazyTensor[Array]:
        """The sum of the squared moduli of the features: a real scalar formula."""
        return self._reals.sqnorm2()

    def norm2(self) -> LazyTensor[Array]:
        """The Euclidean norm of the features: a real scalar formula."""
        return self._reals.norm2()

    def norm(self, dim: int) -> LazyTensor[Array]:
        """`norm2` under PyTorch's name: a real scalar formula. `dim` must be the last axis."""
        return self._reals.norm(dim)

    def normalize(self) -> Self:
        """The D features, divided by their Euclidean norm."""
        return self._of(self._reals.normalize())

    def sqdist(self, other: ComplexOperand) -> LazyTensor[Array]:
        """The squared Euclidean distance to `other`: a real scalar formula."""
        return self._difference(other).sqnorm2()

    def weightedsqnorm(self, other: Operand) -> LazyTensor[Array]:
        """A quadratic form with the real weights `other`: a real scalar formula.

        The weights are a scalar, one for each feature, or a diagonal or a matrix for the 2 · D interleaved parts.
        """
        return self._reals._map(complexes.quadratic_form, other)

    def weightedsqdist(self, g: ComplexOperand, s: Operand) -> LazyTensor[Array]:
        """`weightedsqnorm` of the difference with `g`, under the real weights `s`: a real scalar formula."""
        return self._difference(g).weightedsqnorm(s)

    @builds
    def _difference(self, other: Any) -> Self:
        """Operands of one size are subtracted as real vectors, so that their distance becomes one matrix product."""
        return self._map(lambda z, w: z - w if z.size == w.size else complexes.subtract(z, w), other)

    # Matrices and tensors, stored in the features in row-major order

    def _bilinear(self, build: Callable[[Node, Node], Node], other: Any) -> Self:
        return self._map(partial(complexes.bilinear, build), other)

    @builds
    def matvecmult(self, other: ComplexOperand) -> Self:
        """This P × Q matrix, held in P · Q features, times the vector `other`, with no conjugate: P features."""
        return self._bilinear(tensors.matrix_times_vector, other)

    @builds
    def vecmatmult(self, other: ComplexOperand) -> Self:
        """This vector of P features, times the P × Q matrix `other`, with no conjugate: Q features."""
        return self._bilinear(tensors.vector_times_matrix, other)

    @builds
    def tensorprod(self, other: ComplexOperand) -> Self:
        """The outer product with the E features of `other`, with no conjugate: D · E features."""
        return self._bilinear(partial(tensors.outer, "mul"), other)

    @builds
    def difference_matrix(self, other: ComplexOperand) -> Self:
        """All differences with the E features of `other`: D · E features, z[m] - other[n] at m · E + n."""
        return self._map(partial(complexes.on_parts, partial(tensors.outer, "sub")), other)

    @builds
    def keops_tensordot(
        self,
        other: ComplexOperand,
        dimfa: Sequence[int],
        dimfb: Sequence[int],
        contfa: Sequence[int],
        contfb: Sequence[int],
        *args: Any,
    ) -> Self:
        """`LazyTensor.keops_tensordot` on complex features, with no conjugate."""
        return self._bilinear(language.with_lists("TensorDot", dimfa, dimfb, contfa, contfb, *args), other)

    @builds
    def keops_kron(self, other: ComplexOperand, dimfself: Sequence[int], dimfother: Sequence[int]) -> Self:
        """The Kronecker product of features that are tensors of shapes `dimfself` and `dimfother`: D · E features."""
        return self._bilinear(language.with_lists("Kron", dimfself, dimfother), other)

    # Reductions

    @over_several_axes
    def sum(self, axis: Axes = None, dim: Axes = None, **options: Unpack[Keywords]) -> Any:
        """The complex sum over j, (*B, M, D), i or several axes. Over the features, the default, a scalar formula."""
        if (axes := several(axis, dim)) is not None:
            return over_axes(self, "sum", axes, **options)
        axis, dim = cast(Axis, axis), cast(Axis, dim)
        if self._reals._is_over_features(axis, dim, *options):
            return self._map(complexes.total)
        return self.sum_reduction(axis, dim, **options)

    @over_several_axes
    def mean(self, axis: Axes = None, dim: Axes = None, **options: Unpack[Keywords]) -> Any:
        """The complex mean over j, (*B, M, D), i or several axes. Over the features, the default, a scalar formula."""
        if (axes := several(axis, dim)) is not None:
            return over_axes(self, "mean", axes, **options)
        axis, dim = cast(Axis, axis), cast(Axis, dim)
        if self._reals._is_over_features(axis, dim, *options):
            return self.sum() / (self.ndim // 2)
        return self.reduction("Mean", axis=axis, dim=dim, **options)

    def prod(self, axis: Axis = None, dim: Axis = None, **options: Unpack[Keywords]) -> Self:
        """The product of the features: a scalar formula. Over i or j it raises a TypeError."""
        if not self._reals._is_over_features(axis, dim, *options):
            j = self.nbatchdims + 1
            raise TypeError(
                f"prod takes a complex formula over its features only: over j, write z.log().sum({j}).exp()"
            )
        return self._map(complexes.product)

    def sum_reduction(self, axis: Axis = None, dim: Axis = None, **options: Unpack[Keywords]) -> Array:
        """`sum` over i or j, never over the features. Over j it is (*B, M, D)."""
        return cast(Array, self.reduction("Sum", axis=axis, dim=dim, **options))

    def reduction(self, reduction_op: str, *arguments: Any, **options: Any) -> Any:
        """`LazyTensor.reduction`, for "Sum" or "Mean". Over j it is (*B, M, D)."""
        if reduction_op not in ("Sum", "Mean"):
            self._refuse(f"the reduction {reduction_op}")
        return self._reals.reduction(reduction_op, *arguments, **{**options, "is_complex": True})

    def explain(self, reduction: Literal["sum", "mean"] = "sum", *arguments: Any, **options: Any) -> Explanation:
        """`LazyTensor.explain` of a sum or a mean, which runs on the interleaved parts."""
        if reduction not in ("sum", "mean"):
            self._refuse(f"the reduction {reduction}")
        given: Any = {
            name: each._reals if isinstance(each, ComplexLazyTensor) else each for name, each in options.items()
        }
        return self._reals.explain(reduction, *arguments, **given)

    def __matmul__(self, v: Array, **options: Unpack[Keywords]) -> Array:
        """As for a LazyTensor: (*B, N, E) gives (*B, M, E), and for D > 1 features, (D, E) gives a formula of E."""
        return self.real._matmul(self, v, options)

    def __rmatmul__(self, v: Array) -> Array:
        return self.real._left_product(self, v)

    def matvec(self, v: Vector, **options: Unpack[Keywords]) -> Vector:
        """`self @ v`, with options: (N,) gives (M,), and (*B, N, E) gives (*B, M, E). An array gives an array."""
        return self.real._matvec(self, v, False, **options)

    def rmatvec(self, v: Vector, **options: Unpack[Keywords]) -> Vector:
        """`matvec` of the conjugate transpose, as in SciPy: (M,) gives (N,), and (*B, M, E) gives (*B, N, E)."""
        return self.real._matvec(self.conj(), v, True, **options)

    def to_dense(self) -> Array:
        """Every entry, as a complex array of this formula's `shape`."""
        return self._as_complex(self._reals.to_dense())

    def diagonal(self) -> Array:
        """The entries with i = j: (*B, min(M, N)), with a last axis D unless that is 1."""
        return self._as_complex(self._reals.diagonal())

    def _as_complex(self, reals: Array) -> Array:
        return cast(Array, self._real._exported(as_complex(self._real._imported(reals)).squeeze(-1)))


ComplexOperand = ComplexLazyTensor[Any] | Operand | complex
_SHARED = frozenset(ComplexLazyTensor.__annotations__) - {"_real", "_reals"}
LazyTensor._complex = ComplexLazyTensor
