"""The methods of a LazyTensor whose result is a list of pairs."""

from __future__ import annotations

from typing import Any, Literal, Unpack, overload

from torch import Tensor

from ..formulas.graph import ONE
from ..ops import nonzero
from ..ops.nonzero import Edges
from ..ops.options import PairKeywords
from ..ops.sparse import sparse_csr
from .matrices import Matrix
from .recording import breaks_graph
from .signatures import Array, Operand


class Pairs(Matrix[Array]):
    """Lists of the pairs that pass a mask. Their length depends on the data, so they run between traced graphs."""

    __slots__ = ()

    @overload
    def nonzero(self, as_tuple: Literal[False] = False, **options: Unpack[PairKeywords]) -> Array: ...

    @overload
    def nonzero(self, as_tuple: Literal[True], **options: Unpack[PairKeywords]) -> tuple[Array, ...]: ...

    @breaks_graph
    def nonzero(self, as_tuple: bool = False, **options: Unpack[PairKeywords]) -> Any:
        """The indices at which this scalar formula (*B, M, N) is not 0, as `torch.nonzero` lists them.

        The result is int64 (pairs, len(B) + 2), or with `as_tuple` one vector for each axis.

        >>> x = torch.tensor([[0.0], [1.0], [5.0]])
        >>> (Vi(x) < Vj(x)).nonzero()
        tensor([[0, 1],
                [0, 2],
                [1, 2]])
        """
        shape = self._expression.shape[:-1]
        indices = nonzero.indices(nonzero.at_nonzero(self._expression, ONE, options, 2 * len(shape)), shape)
        return self._exported(indices.unbind() if as_tuple else indices.T)

    @breaks_graph
    def to_sparse_csr(self, mask: Operand | None = None, **options: Unpack[PairKeywords]) -> Tensor:
        """This formula (M, N) or (M, N, D) as a sparse CSR tensor, with gradients, at the pairs where `mask` is not 0.

        The mask is a scalar formula, and by default this one.

        >>> x = torch.tensor([[0.0], [1.0], [5.0]])
        >>> kernel = 1 / (1 + Vi(x).sqdist(Vj(x)))
        >>> kernel.to_sparse_csr(kernel > 0.1).to_dense()
        tensor([[1.0000, 0.5000, 0.0000],
                [0.5000, 1.0000, 0.0000],
                [0.0000, 0.0000, 1.0000]])
        """
        mask = self if mask is None else mask
        _, joint, (formula, _) = self._unite(mask)
        if joint.batch:
            raise ValueError(
                "a sparse CSR tensor needs as many pairs in each batch, and this formula has the batch axes "
                f"{joint.batch}: select one batch, or put the points end to end and give labels"
            )
        shape = joint.shape[:2] if formula.size == 1 else (*joint.shape[:2], formula.size)
        return sparse_csr(self._at_nonzero(mask, **options), shape)

    @breaks_graph
    def _at_nonzero(self, mask: Operand, **options: Any) -> Edges:
        """The pairs where the mask is not 0, with this formula's values there."""
        _, joint, (formula, test) = self._unite(mask)
        return nonzero.at_nonzero(joint._replace(formula=test), formula, options)
