"""The operations of a LazyTensor across its features: indexing, norms, tensors and symbolic derivatives."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from ..formulas import graph, operations
from ..formulas.graph import Node
from ..formulas.library import calculus, functions, norms, tensors
from ..formulas.text import language, parser
from ..formulas.variables import variables
from ..ops import indexing
from ..ops.options import as_integer
from .elementwise import Elementwise


class Features(Elementwise):
    __slots__ = ()

    def __getitem__(self, key: Any) -> Self:
        """`x[k]` and `x[a:b]` take features. A tuple has a key for each axis of `shape`, or of `_shape`, or a `...`."""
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

    def __iter__(self) -> Any:
        raise TypeError("a LazyTensor cannot be iterated: index its features, or reduce it to a tensor")

    def elem(self, i: int) -> Self:
        return self.extract(i, 1)

    def extract(self, i: int, d: int) -> Self:
        """The `d` features from number `i` on."""
        return self._map(partial(language.extract, start=operator.index(i), size=operator.index(d)))

    def concat(self, other: Any) -> Self:
        return self._map(graph.concat, other)

    @staticmethod
    def concatenate(tuple_of_lt: Sequence[Any], axis: int = -1) -> Any:
        """Join along the features."""
        if isinstance(tuple_of_lt, tuple | list) and any(getattr(x, "is_complex", None) is True for x in tuple_of_lt):
            return next(x for x in tuple_of_lt if x.is_complex is True).concatenate(tuple_of_lt, axis)
        if not isinstance(tuple_of_lt, tuple | list) or not tuple_of_lt or not isinstance(tuple_of_lt[0], Features):
            raise ValueError("concatenate takes a tuple of LazyTensors, with one at least")
        joined = tuple_of_lt[0]._map(graph.concat, *tuple_of_lt[1:])
        joined._check_last_axis("vectors are joined along", axis)
        return joined

    @staticmethod
    def cat(tuple_of_lt: Sequence[Any], dim: int) -> Any:
        return Features.concatenate(tuple_of_lt, dim)

    def _check_last_axis(self, what: str, axis: int) -> None:
        if axis not in (-1, self.dim() - 1):
            raise ValueError(f"{what} the last axis (-1 or {self.dim() - 1}), not axis {axis}")

    def one_hot(self, D: int) -> Self:
        """1 at the position nearest to this scalar. Zeros if that is none of the D."""
        return self._map(partial(functions.one_hot, size=operator.index(D)))

    def bspline(self, x: Any, k: int = 0) -> Self:
        """The B-splines of degree k on these knots, at the scalar x."""
        return self._map(partial(functions.bspline, degree=operator.index(k)), x)

    def softdtw_sqdist(self, other: Any, gamma: Any) -> Self:
        """Soft dynamic time warping of two scalar series, with squared differences for costs."""
        return self._map(functions.soft_dtw, other, gamma)

    # Norms and distances

    def sqnorm2(self) -> Self:
        return self._map(operations.squared_norm)

    def norm2(self) -> Self:
        return self._map(operations.norm)

    def norm(self, dim: int) -> Self:
        self._check_last_axis("a norm is taken over", dim)
        return self.norm2()

    def normalize(self) -> Self:
        return self._map(operations.normalize)

    def sqdist(self, other: Any) -> Self:
        return self._apply("sub", other).sqnorm2()

    def _direction(self) -> Self:
        """`normalize` at any scale."""
        return self._map(norms.direction)

    def _norm(self, p: float) -> Self:
        """The norm of a finite order, at any scale."""
        if p == 2:
            return self._map(norms.euclidean)
        if language.is_plain_exponent(float(p)):
            return self._map(partial(norms.minkowski, raised=partial(language.plain_power, exponent=p)), 1 / p)
        return self._map(
            lambda a, root, order: norms.minkowski(a, root, lambda b: graph.apply("pow", b, order)), 1 / p, p
        )

    def weightedsqnorm(self, other: Any) -> Self:
        """The quadratic form with weights `other`, of size 1, D (a diagonal) or D · D (a matrix, row by row)."""
        return self._map(operations.quadratic_form, other)

    def weightedsqdist(self, g: Any, s: Any) -> Self:
        """`weightedsqnorm` of the difference with `g`, with weights `s`."""
        return self._apply("sub", g).weightedsqnorm(s)

    # Matrices and tensors, flattened by rows

    def matvecmult(self, other: Any) -> Self:
        return self._map(tensors.matrix_times_vector, other)

    def vecmatmult(self, other: Any) -> Self:
        return self._map(tensors.vector_times_matrix, other)

    def tensorprod(self, other: Any) -> Self:
        return self._map(partial(tensors.outer, "mul"), other)

    def difference_matrix(self, other: Any) -> Self:
        return self._map(partial(tensors.outer, "sub"), other)

    def keops_tensordot(self, other: Any, dimfa: Any, dimfb: Any, contfa: Any, contfb: Any, *args: Any) -> Self:
        """Shapes, the axes to contract, and optionally the destination of each axis of the result."""
        return self._map(language.with_lists("TensorDot", dimfa, dimfb, contfa, contfb, *args), other)

    def keops_kron(self, other: Any, dimfself: Any, dimfother: Any) -> Self:
        return self._map(language.with_lists("Kron", dimfself, dimfother), other)

    # Derivatives for a variable of the formula

    def _derivative(self, build: Callable[..., Node], variable: Any, *others: Any) -> Self:
        kind, joint, (formula, leaf, *rest) = self._unite(variable, *others)
        joint = joint._replace(formula=formula).with_one_copy(leaf)
        return kind._of(joint._replace(formula=build(joint.formula, leaf, *rest)))

    def grad(self, other: Any, gradin: Any) -> Self:
        """The vector-Jacobian product with `gradin`."""
        return self._derivative(calculus.grad, other, gradin)

    def diff(self, other: Any, diffin: Any) -> Self:
        """The Jacobian-vector product with `diffin`."""
        return self._derivative(calculus.diff, other, diffin)

    def grad_matrix(self, other: Any) -> Self:
        """The Jacobian, with a row for each feature of this formula."""
        return self._derivative(calculus.jacobian, other)

    def divergence(self, var: Any) -> Self:
        return self._derivative(calculus.divergence, var)

    def laplacian(self, var: Any) -> Self:
        return self._derivative(calculus.laplacian, var)

    def trace_operator(self, var: Any) -> Self:
        """Of a formula that is linear in `var`, which then needs no data."""
        kind, joint, (trace, leaf) = self.divergence(var)._unite(var)
        if leaf in variables(trace):
            raise ValueError(f"a trace needs a formula that is linear in the variable, and {self.formula} is not")
        return kind._of(joint._replace(formula=trace).without(leaf))

    # Equal subformulas are always computed once, so these hints change nothing.

    def factorize(self, other: Any) -> Self:
        return self

    def auto_factorize(self) -> Self:
        return self

    # Operators by their names in formula text. They know their own sizes, so `dimres` and `dimcheck` are not read.

    def _operator(self, name: str, others: list[Any], numbers: list[Any], place: int = 3, step: int = 1) -> Self:
        """The numbers go in after `place` operands."""
        if name not in language.OPERATORS:
            raise parser.unknown("operator", name, language.OPERATORS)

        def build(*operands: Node) -> Node:
            return language.OPERATORS[name](name, [*operands[::step][:place], *numbers, *operands[::step][place:]])

        return self._map(build, *others)

    def unary(
        self, operation: str, dimres: Any = None, opt_arg: Any = None, opt_arg2: Any = None, is_complex: Any = None
    ) -> Any:
        result = self._operator(operation, [], _numbers(opt_arg) + _numbers(opt_arg2))
        return self._complex._of(result) if is_complex else result

    def binary(
        self,
        other: Any,
        operation: str,
        is_operator: bool = False,
        dimres: Any = None,
        dimcheck: Any = "sameor1",
        opt_arg: Any = None,
        opt_pos: str = "last",
        rversion: bool = False,
        is_complex: Any = None,
    ) -> Any:
        lazy, numbers = ([opt_arg], []) if isinstance(opt_arg, Features) else ([], _numbers(opt_arg))
        others = [*lazy, other] if opt_pos == "middle" else [other, *lazy]
        result = self._operator(operation, others, numbers, 1 if opt_pos == "middle" else 3, -1 if rversion else 1)
        return self._complex._of(result) if is_complex else result

    def ternary(
        self,
        other1: Any,
        other2: Any,
        operation: str,
        dimres: Any = None,
        dimcheck: Any = "sameor1",
        opt_arg: Any = None,
    ) -> Self:
        return self._operator(operation, [other1, other2], _numbers(opt_arg))


def _numbers(given: Any) -> list[Any]:
    return [] if given is None else parser.parse_arguments(str(given), {})
