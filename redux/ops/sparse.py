"""A list of pairs as a sparse CSR tensor, with a gradient that never passes through a dense matrix."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.listing import rows_of
from .nonzero import Edges


def sparse_csr(edges: Edges, shape: tuple[int, ...]) -> Tensor:
    """The pairs of a formula without batch axes as a sparse tensor, of the shape (rows, columns[, features])."""
    values = edges.values if len(shape) > 2 else edges.values[:, 0]
    result: Tensor = _SparseCsr.apply(values.contiguous(), edges.offsets, edges.columns, shape)
    return result


class _SparseCsr(torch.autograd.Function):
    """`torch.sparse_csr_tensor`, whose own gradient passes through a dense matrix."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, offsets: Tensor, columns: Tensor, shape: tuple[int, ...]) -> Tensor:
        ctx.save_for_backward(values, offsets, columns)
        return torch.sparse_csr_tensor(offsets, columns, values, shape, device=values.device, check_invariants=False)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        values, offsets, columns = ctx.saved_tensors
        gradient = _entries(cotangent, offsets, columns)
        if torch.is_grad_enabled() and cotangent.layout != torch.strided and not cotangent.requires_grad:
            gradient = _LastDerivative.apply(gradient, values)
        return gradient, None, None, None


class _LastDerivative(torch.autograd.Function):
    """PyTorch detaches the cotangent of a CSR tensor's `values()`, so a second derivative would silently lack terms."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, values: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        raise RuntimeError(
            "PyTorch has no second derivative through the values of a sparse CSR tensor: multiply by it with `@`, or "
            "index the data by mask.nonzero() and compute on those tensors"
        )


def _entries(matrix: Tensor, offsets: Tensor, columns: Tensor) -> Tensor:
    """The entries of a matrix of any layout at the pairs of a CSR pattern."""
    is_csr = matrix.layout == torch.sparse_csr
    if is_csr and matrix.crow_indices().equal(offsets) and matrix.col_indices().equal(columns):
        return matrix.values()
    rows = rows_of(offsets, len(columns))
    if matrix.layout == torch.strided:
        return matrix[rows, columns]
    listed = matrix.to_sparse_coo().coalesce()
    keys, wanted = (i * matrix.shape[1] + j for i, j in (listed.indices(), (rows, columns)))
    first, end = (torch.searchsorted(keys, wanted, right=right) for right in (False, True))
    values = listed.values()
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])[first.where(first < end, -1)]
