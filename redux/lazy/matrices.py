"""A LazyTensor as a matrix: its products, its linear systems and its entries."""

from __future__ import annotations

from typing import Any, TypeVar, Unpack, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..formulas import graph
from ..formulas.graph import COLUMN, ROW
from ..ops import entries
from ..ops.calls import Call
from ..ops.expression import NOTHING, Binding, Expression, unite
from ..ops.inputs import bind, fill, from_numpy, to_numpy
from ..ops.options import Keywords, SolveKeywords
from ..ops.solve.system import System
from ..scale.agreement import collective
from .recording import measures, reduces
from .reductions import Reductions
from .signatures import Array
from .symbolic import Symbolic

Vector = TypeVar("Vector", Tensor, NDArray[Any])

_NEEDS_A_SCALAR = "A product over i or j needs one number per pair: take sum(-1) first, or use * and then sum"


class Matrix(Reductions[Array]):
    """Products, linear systems and entries.

    The private methods take the matrix as `kernel`, so that a complex one can borrow them from its real part.
    """

    __slots__ = ()

    def __matmul__(self, v: Array, **options: Unpack[Keywords]) -> Array:
        """The product of this scalar formula with `v`: (N,) gives (M,), and (*B, N, E) gives (*B, M, E).

        A formula of D > 1 features multiplies those instead: (D, E) gives a formula of E features, and (D,) one of 1.

        >>> differences = Vi(torch.ones(2, 3)) - Vj(torch.zeros(4, 3))
        >>> (differences @ torch.ones(3, 5)).shape
        (2, 4, 5)
        """
        return self._matmul(self, v, options)

    def _matmul(self, kernel: Any, v: Any, options: Any) -> Array:
        if options or self._is_scalar():
            return self._product(kernel, v, **options)
        return cast(Array, self._times_matrix(kernel, self._array(v)))

    @measures
    def _is_scalar(self) -> bool:
        return self._expression.formula.size == 1

    def _times_matrix(self, kernel: Any, matrix: Any) -> Any:
        """The features of `kernel` times a matrix (D, E) or a vector (D,). The result is a formula."""
        if not isinstance(matrix, Tensor):
            raise TypeError(
                f"f @ W takes a torch.Tensor, or in redux.numpy an array, not this {type(matrix).__name__}: for a "
                "matrix that is a formula, flattened by rows, use f.vecmatmult(W)"
            )
        features = self.ndim
        if matrix.dim() not in (1, 2) or matrix.shape[0] != features:
            raise ValueError(
                f"f @ W: f of shape {self.shape} has {features} features, so it takes W of shape ({features},) or "
                f"({features}, E), not {tuple(matrix.shape)}. {_NEEDS_A_SCALAR}"
            )
        kernel = kernel.real2complex() if matrix.is_complex() and not kernel.is_complex else kernel
        if matrix.t().is_contiguous():  # as for `weight.T`: its transpose flattens without a copy
            wrap = self._complex if kernel.is_complex else self._as_formula
            return wrap(matrix.t().reshape(-1)).matvecmult(kernel)
        entries = self._flattened(matrix)
        return kernel.vecmatmult(self._complex._of(entries) if matrix.is_complex() else entries)

    @reduces
    @collective
    def _product(self, kernel: Any, v: Any, is_transposed: bool = False, /, **options: Any) -> Array:
        """`kernel @ v`, or its transpose's. The options number the rows and columns as `kernel` does, either way."""
        v = self._array(v)
        if not isinstance(v, Tensor):
            raise TypeError(f"K @ v takes a torch.Tensor, or in redux.numpy an array, not this {type(v).__name__}")
        expression = self._expression
        length = expression.rows if is_transposed else expression.columns
        if expression.formula.size != 1:
            raise ValueError(f"K has the shape {self.shape}. {_NEEDS_A_SCALAR}")
        if v.dim() == 0 or length not in (None, v.shape[max(v.dim() - 2, 0)]):
            columns = "N" if length is None else length
            name, shape = ("K.T", self.T.shape) if is_transposed else ("K", self.shape)
            raise ValueError(
                f"{name} @ v: {name} of shape {shape} does not go with v of shape {tuple(v.shape)}. With one "
                f"feature, {name} is a matrix, and takes ({columns},) or (*batch, {columns}, E). For a layer on that "
                "feature, use torch.nn.functional.linear(K, weight)"
            )
        factor = self._of(bind(v.unsqueeze(-3)) if v.dim() > 2 else bind(v if v.dim() == 2 else v[:, None], 1))
        factor = factor.T if is_transposed else factor
        terms = kernel._arithmetic("mul", self._complex._of(factor) if v.is_complex() else factor)
        reals = terms._reals if terms.is_complex else terms
        product = reals._run(Call("sum", is_transposed, is_complex=terms.is_complex).run, reals._expression, options)
        return cast(Array, product.reshape(-1) if v.dim() == 1 and not isinstance(product, Symbolic) else product)

    def __rmatmul__(self, v: Array) -> Array:
        """The product of `v` with this scalar formula: (M,) gives (N,), and (*B, E, M) gives (*B, E, N)."""
        return self._left_product(self, v)

    @reduces
    def _left_product(self, kernel: Any, v: Any) -> Array:
        v = self._array(v)
        is_vector = getattr(v, "ndim", 0) < 2
        product = self._product(kernel, v if is_vector else v.swapaxes(-1, -2), True)
        if not is_vector and isinstance(product, Symbolic):
            raise TypeError("v @ K takes a formula with all its data, unless v is a vector: defer K.rmatvec(v.mT)")
        return cast(Array, product if is_vector else cast(Any, product).swapaxes(-1, -2))

    def matvec(self, v: Vector, **options: Unpack[Keywords]) -> Vector:
        """`self @ v`, with options: (N,) gives (M,), and (*B, N, E) gives (*B, M, E).

        A NumPy array gives an array, as SciPy's `aslinearoperator` needs.

        >>> kernel = Vi(torch.tensor([[1.0], [2.0]])) * Vj(torch.ones(3, 1))
        >>> kernel.matvec(torch.ones(3), engine="torch")
        tensor([3., 6.])
        """
        return self._matvec(self, v, False, **options)

    @reduces
    @collective
    def _matvec(self, kernel: Any, v: Vector, is_transposed: bool, /, **options: Any) -> Vector:
        if isinstance(v, np.ndarray):
            tensor = from_numpy(v).to(self._expression.device)
            return cast(Vector, to_numpy(self._product(kernel, tensor, is_transposed, **options)))
        return cast(Vector, self._product(kernel, v, is_transposed, **options))

    def rmatvec(self, v: Vector, **options: Unpack[Keywords]) -> Vector:
        """The adjoint of `matvec` with the same options: (M,) gives (N,), and (*B, M, E) gives (*B, N, E)."""
        return self._matvec(self, v, True, **options)

    @reduces
    def solve(
        self, other: Array | Symbolic, var: Symbolic | None = None, call: bool = True, **options: Unpack[SolveKeywords]
    ) -> Array:
        """The a with (K + alpha) a = b, for this symmetric positive definite K, by conjugate gradients.

        `other` is b: (M,), (*B, M, E) or a variable, and a has its shape. With `var`, a placeholder, this formula is
        itself the product, and linear in that unknown. The options, such as `alpha` and `eps`, are in docs/solve.md.

        >>> x, b = torch.rand(50, 2), torch.randn(50)
        >>> kernel = (-Vi(x).sqdist(Vj(x))).exp()
        >>> a = kernel.solve(b, alpha=1.0)
        >>> torch.allclose(kernel @ a + a, b, atol=1e-3)
        True
        """
        b = self._array(other)
        is_flat = isinstance(b, Tensor) and b.dim() == 1
        if isinstance(b, Tensor) and b.dim() and not b.is_complex():
            b = self._of(bind(b.unsqueeze(-2)) if b.dim() > 2 else bind(b[:, None] if is_flat else b, 0))
        if not isinstance(b, Symbolic) or b._expression.formula.op != "variable":
            raise ValueError("solve takes a real tensor (M,) or (*batch, M, E), or a variable that is indexed by i")
        if var is None and None not in (self.ni, self.nj) and self.ni != self.nj:
            raise ValueError(f"solve needs a square kernel, and this one has {self.ni} rows and {self.nj} columns")
        product = self
        if var is None:
            var = self._of(Expression(graph.variable(0, b.ndim, COLUMN), (Binding(NOTHING, b.ndim, COLUMN),)))
            product = self * var
        joint, (formula, unknown, right) = unite(product._expression, self._operand(var), b._expression)
        joint = joint._replace(formula=formula).with_one_copy(unknown)
        system = System(unknown.data[0], right.data[0], unknown.axes == ROW, self._exported, is_flat)
        return self._run(system.run, joint if unknown is right else joint.without(unknown), {**options, "call": call})

    @reduces
    def to_dense(self) -> Array:
        """Every entry, as an array of this formula's `shape`. Raises MemoryError unless twice its size is free.

        >>> (10 * row_index(2) + column_index(3) + Vi(torch.zeros(2, 1))).to_dense()
        tensor([[ 0.,  1.,  2.],
                [10., 11., 12.]])
        """
        return cast(Array, self._exported(entries.whole(fill(self._expression, ())).squeeze(-1)))

    @reduces
    def diagonal(self) -> Array:
        """The entries with i = j: (*B, min(M, N)), with a last axis D unless that is 1."""
        return cast(Array, self._exported(entries.diagonal(fill(self._expression, ())).squeeze(-1)))
