"""The operations of a LazyTensor across its features: indexing, norms, tensors and symbolic derivatives."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NoReturn, Self, TypeVar, cast

from ..formulas import graph, operations
from ..formulas.graph import Node
from ..formulas.library import calculus, functions, norms, tensors
from ..formulas.text import language, parser
from ..formulas.variables import variables
from ..ops import indexing
from ..ops.options import as_integer
from .elementwise import Elementwise
from .recording import builds
from .signatures import Operand
from .steps import Recordable

Formula = TypeVar("Formula", bound=Recordable)


class Features(Elementwise):
    """Operations along the last axis of (*B, M, N, D). Their docstrings give the number of features of the result."""

    __slots__ = ()

    @builds
    def __getitem__(self, key: Any) -> Self:
        """`x[k]` and `x[a:b]` take features. `x[rows, columns]` has a key for each axis of `shape`, or a `...`.

        A key for a batch axis, i or j is a slice, an integer, a list or a mask.
        Each selects on its own, and keeps its axis.

        >>> differences = Vi(torch.zeros(5, 3)) - Vj(torch.zeros(7, 3))
        >>> differences[:2].shape, differences[1:, [0, 6], :].shape
        ((5, 7, 2), (4, 2, 3))
        """
        if not isinstance(key, tuple):
            return self._features(key)
        gaps = [place for place, each in enumerate(key) if each is ...]
        if len(gaps) == 1:
            key = (*key[: gaps[0]], *[slice(None)] * (len(self.shape) - len(key) + 1), *key[gaps[0] + 1 :])
        if len(gaps) > 1 or len(key) not in (len(self.shape), self.dim()):
            raise ValueError(f"a formula of shape {self.shape} takes {len(self.shape)} keys, not {key}")
        selected = self._of(indexing.select(self._expression, key[: self.dim() - 1]))
        return selected._features(key[-1]) if len(key) == self.dim() else selected

    def _features(self, key: Any) -> Self:
        if (number := as_integer(key)) is not None:
            return self.elem(number)
        if not isinstance(key, slice) or key.step not in (None, 1):
            raise ValueError(f"features are indexed by an integer or a slice with no step, not by {key!r}")
        start = 0 if key.start is None else operator.index(key.start)
        return self.extract(start, (self.ndim if key.stop is None else operator.index(key.stop)) - start)

    def __iter__(self) -> NoReturn:
        raise TypeError("a LazyTensor cannot be iterated: index its features, or reduce it to a tensor")

    def elem(self, i: int) -> Self:
        """Feature number `i`, as a scalar formula. It is also written `x[i]`."""
        return self.extract(i, 1)

    @builds
    def extract(self, i: int, d: int) -> Self:
        """The `d` features from number `i` on. It is also written `x[i : i + d]`."""
        return self._map(partial(language.extract, start=operator.index(i), size=operator.index(d)))

    def concat(self, other: Operand) -> Self:
        """This formula's D features, followed by the E of `other`: D + E features."""
        return self._map(graph.concat, other)

    @staticmethod
    def concatenate(tuple_of_lt: Sequence[Formula], axis: int = -1) -> Formula:
        """Join formulas along their features, whose numbers add up. `axis` must be the last one."""
        parts: list[Any] = list(tuple_of_lt) if isinstance(tuple_of_lt, (tuple, list)) else []
        for part in parts:
            if isinstance(part, Recordable) and Features._is_complex(part):
                return cast(Formula, cast(Any, part).concatenate(parts, axis))
        if not parts or not isinstance(parts[0], Features):
            raise ValueError("concatenate takes a tuple of LazyTensors, with one at least")
        joined = parts[0]._map(graph.concat, *parts[1:])
        joined._check_last_axis("vectors are joined along", axis)
        return cast(Formula, joined)

    @staticmethod
    def cat(tuple_of_lt: Sequence[Formula], dim: int) -> Formula:
        """`concatenate` under PyTorch's name: join formulas along their features. `dim` must be the last axis."""
        return Features.concatenate(tuple_of_lt, dim)

    def _check_last_axis(self, what: str, axis: int) -> None:
        if axis != -1 and axis != self.dim() - 1:
            raise ValueError(f"{what} the last axis (-1 or {self.dim() - 1}), not axis {axis}")

    @builds
    def one_hot(self, D: int) -> Self:
        """D features, with a 1 at the position nearest to this scalar. All are 0 if that lies outside 0 to D - 1."""
        return self._map(partial(functions.one_hot, size=operator.index(D)))

    @builds
    def bspline(self, x: Operand, k: int = 0) -> Self:
        """The B-splines of degree `k` on this formula's D knots, at the scalar `x`: D - k - 1 features."""
        return self._map(partial(functions.bspline, degree=operator.index(k)), x)

    def softdtw_sqdist(self, other: Operand, gamma: Operand) -> Self:
        """The soft dynamic time warping distance to `other`, with smoothing `gamma`: a scalar formula.

        Each operand's features are a series in time, and the cost of matching two is their squared difference.
        """
        return self._map(functions.soft_dtw, other, gamma)

    # Norms and distances

    def sqnorm2(self) -> Self:
        """The sum of the squares of the features: a scalar formula."""
        return self._map(operations.squared_norm)

    def norm2(self) -> Self:
        """The Euclidean norm of the features: a scalar formula, whose gradient at 0 is 0."""
        return self._map(operations.norm)

    def norm(self, dim: int) -> Self:
        """`norm2` under PyTorch's name: a scalar formula. `dim` must be the last axis."""
        self._check_last_axis("a norm is taken over", dim)
        return self.norm2()

    def normalize(self) -> Self:
        """The D features, divided by their Euclidean norm."""
        return self._map(operations.normalize)

    def sqdist(self, other: Operand) -> Self:
        """The squared Euclidean distance to `other`: a scalar formula, (*B, M, N).

        >>> x, y = torch.tensor([[0.0, 0.0]]), torch.tensor([[3.0, 4.0], [1.0, 0.0]])
        >>> Vi(x).sqdist(Vj(y)).to_dense()
        tensor([[25.,  1.]])
        """
        return self._apply("sub", other).sqnorm2()

    def _direction(self) -> Self:
        """`normalize`, scaled so that no square overflows or underflows."""
        return self._map(norms.direction)

    @builds
    def _norm(self, p: float) -> Self:
        """The norm of a finite order `p`, scaled so that no power overflows or underflows."""
        if p == 2:
            return self._map(norms.euclidean)
        if language.is_plain_exponent(float(p)):
            return self._map(partial(norms.minkowski, raised=partial(language.plain_power, exponent=p)), 1 / p)
        return self._map(
            lambda a, root, order: norms.minkowski(a, root, lambda b: graph.apply("pow", b, order)), 1 / p, p
        )

    def weightedsqnorm(self, other: Operand) -> Self:
        """The quadratic form xᵀ S x, a scalar formula. `other` is S: a scalar, a diagonal (D) or a matrix (D · D)."""
        return self._map(operations.quadratic_form, other)

    def weightedsqdist(self, g: Operand, s: Operand) -> Self:
        """`weightedsqnorm` of the difference with `g`, under the weights `s`: a scalar formula."""
        return self._apply("sub", g).weightedsqnorm(s)

    # Matrices and tensors, stored in the features in row-major order

    def matvecmult(self, other: Operand) -> Self:
        """This P × Q matrix, held in P · Q features, times the vector `other` of Q features: P features."""
        return self._map(tensors.matrix_times_vector, other)

    def vecmatmult(self, other: Operand) -> Self:
        """This vector of P features, times the P × Q matrix `other`, held in P · Q features: Q features."""
        return self._map(tensors.vector_times_matrix, other)

    def cross(self, other: Operand, dim: int = -1) -> Self:
        """The cross product of two vectors of 3 features: 3 features. `dim` must be the last axis."""
        if dim != -1:
            self._check_last_axis("a cross product is taken over", dim)
        return self._map(tensors.cross, other)

    @builds
    def _looked_up(self, shape: tuple[int, ...], *indices: Any) -> Self:
        """This formula's features are a table of that shape."""
        return self._map(partial(tensors.looked_up, shape=shape), *indices)

    @builds
    def tensorprod(self, other: Operand) -> Self:
        """The outer product with the E features of `other`: D · E features, x[m] · other[n] at m · E + n."""
        return self._map(partial(tensors.outer, "mul"), other)

    @builds
    def difference_matrix(self, other: Operand) -> Self:
        """All differences with the E features of `other`: D · E features, x[m] - other[n] at m · E + n."""
        return self._map(partial(tensors.outer, "sub"), other)

    @builds
    def keops_tensordot(
        self,
        other: Operand,
        dimfa: Sequence[int],
        dimfb: Sequence[int],
        contfa: Sequence[int],
        contfb: Sequence[int],
        *args: Any,
    ) -> Self:
        """As `numpy.tensordot`, on features that are tensors of shapes `dimfa` and `dimfb`.

        The axes `contfa` of this one are contracted with the axes `contfb` of `other`. The result's features are a
        tensor of the remaining axes, and one more argument may give the destination of each.
        """
        return self._map(language.with_lists("TensorDot", dimfa, dimfb, contfa, contfb, *args), other)

    @builds
    def keops_kron(self, other: Operand, dimfself: Sequence[int], dimfother: Sequence[int]) -> Self:
        """The Kronecker product of features that are tensors of shapes `dimfself` and `dimfother`: D · E features."""
        return self._map(language.with_lists("Kron", dimfself, dimfother), other)

    # Derivatives for a variable of the formula

    @builds
    def _derivative(self, build: Callable[..., Node], variable: Any, *others: Any) -> Self:
        kind, joint, (formula, leaf, *rest) = self._unite(variable, *others)
        joint = joint._replace(formula=formula).with_one_copy(leaf)
        return kind._of(joint._replace(formula=build(joint.formula, leaf, *rest)))

    def grad(self, other: Features, gradin: Operand) -> Self:
        """The vector-Jacobian product for the variable `other`, with the D features of `gradin` as the cotangent.

        It is a formula, with as many features as the variable.

        >>> x, y = Vi(torch.tensor([[1.0, 2.0]])), Vj(torch.zeros(1, 2))
        >>> x.sqdist(y).grad(x, 1).sum(dim=1)
        tensor([[2., 4.]])
        """
        return self._derivative(calculus.grad, other, gradin)

    def diff(self, other: Features, diffin: Operand) -> Self:
        """The Jacobian-vector product for the variable `other`, in the direction `diffin`, of its size: D features."""
        return self._derivative(calculus.diff, other, diffin)

    def grad_matrix(self, other: Features) -> Self:
        """The Jacobian for the variable `other`, of E features: D · E features, in D rows of E."""
        return self._derivative(calculus.jacobian, other)

    def divergence(self, var: Features) -> Self:
        """The trace of the Jacobian for the variable `var`, which has D features too: a scalar formula."""
        return self._derivative(calculus.divergence, var)

    def laplacian(self, var: Features) -> Self:
        """The trace of the Hessian of this scalar formula, for the variable `var`: a scalar formula."""
        return self._derivative(calculus.laplacian, var)

    @builds
    def trace_operator(self, var: Features) -> Self:
        """The trace of this formula as a linear map of `var`, which then needs no data: a scalar formula."""
        kind, joint, (trace, leaf) = self.divergence(var)._unite(var)
        if leaf in variables(trace):
            raise ValueError(f"a trace needs a formula that is linear in the variable, and {self.formula} is not")
        return kind._of(joint._replace(formula=trace).without(leaf))

    # PyKeOps's hints

    def factorize(self, other: Operand) -> Self:
        """This formula, unchanged: equal subformulas such as `other` are always computed once."""
        return self

    def auto_factorize(self) -> Self:
        """This formula, unchanged: equal subformulas are always computed once."""
        return self

    # Operators by their names in formula text. Each knows its sizes, so `dimres` and `dimcheck` are ignored.

    @builds
    def _operator(self, name: str, others: list[Any], texts: list[Any], place: int = 3, step: int = 1) -> Self:
        """`texts` hold its numeric arguments, which follow the first `place` operands. `step=-1` reverses those."""
        numbers = [number for text in texts if text is not None for number in parser.parse_arguments(str(text), {})]
        if name not in language.OPERATORS:
            raise parser.unknown("operator", name, language.OPERATORS)

        def build(*operands: Node) -> Node:
            return language.OPERATORS[name](name, [*operands[::step][:place], *numbers, *operands[::step][place:]])

        return self._map(build, *others)

    def unary(
        self, operation: str, dimres: Any = None, opt_arg: Any = None, opt_arg2: Any = None, is_complex: Any = None
    ) -> Any:
        """The operator named `operation` in formula text (docs/formulas.md), applied to this formula.

        `opt_arg` and `opt_arg2` are its numeric arguments. With `is_complex`, the result's features are read as
        interleaved real and imaginary parts.
        """
        result = self._operator(operation, [], [opt_arg, opt_arg2])
        return self._complex._of(result) if is_complex else result

    def binary(
        self,
        other: Operand,
        operation: str,
        is_operator: bool = False,
        dimres: Any = None,
        dimcheck: Any = "sameor1",
        opt_arg: Any = None,
        opt_pos: Literal["last", "middle"] = "last",
        rversion: bool = False,
        is_complex: Any = None,
    ) -> Any:
        """The operator named `operation` in formula text (docs/formulas.md), applied to this formula and `other`.

        `opt_arg` is a further argument, which goes last or between the two, as `opt_pos` says. `rversion` reverses the
        operands. With `is_complex`, the result's features are read as interleaved real and imaginary parts.
        """
        lazy, numbers = ([opt_arg], []) if isinstance(opt_arg, Features) else ([], [opt_arg])
        others = [*lazy, other] if opt_pos == "middle" else [other, *lazy]
        result = self._operator(operation, others, numbers, 1 if opt_pos == "middle" else 3, -1 if rversion else 1)
        return self._complex._of(result) if is_complex else result

    def ternary(
        self,
        other1: Operand,
        other2: Operand,
        operation: str,
        dimres: Any = None,
        dimcheck: Any = "sameor1",
        opt_arg: Any = None,
    ) -> Self:
        """The operator named `operation` in formula text, applied to this formula, `other1`, `other2` and `opt_arg`."""
        return self._operator(operation, [other1, other2], [opt_arg])
