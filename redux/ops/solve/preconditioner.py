"""The preconditioner "pivoted_cholesky", on tensors (batches, points, columns)."""

import torch
from torch import Tensor

from ...formulas.graph import COLUMN, PARAMETER, ROW, Node
from ...formulas.variables import move, variables
from ...runtime.devices import as_float64, like
from ...runtime.problem import Problem
from ..pairs import at_pairs
from .iterations import Linear


def low_rank_inverse(kernel: Node, problem: Problem, alpha: Tensor, rank: int) -> Linear:
    """A preconditioner that scales the leading eigenvalues of kernel + alpha down to the least of them.

    They come from a pivoted Cholesky factorisation L Lᵀ of this rank, and all other directions are left alone. Unlike
    the inverse of L Lᵀ + alpha, this does no harm where alpha is far below what the factorisation misses.
    """
    factor, floor = _pivoted_cholesky(kernel, problem, min(rank, problem.rows))
    _, singular, basis = torch.linalg.svd(factor.nan_to_num(0, 0, 0), full_matrices=False)
    values = singular[..., None].square().maximum(floor[..., None]) + as_float64(alpha).mean(1, keepdim=True).abs()
    removed = (1 - values[:, -1:] / values).nan_to_num(0)
    return lambda r: like((wide := as_float64(r)) - basis.mT @ (removed * (basis @ wide)), r)


def _pivoted_cholesky(kernel: Node, problem: Problem, rank: int) -> tuple[Tensor, Tensor]:
    """The factor Lᵀ as (batches, rank, points), and the size below which a pivot is only rounding."""
    tensors = problem.tensors
    batches, points = problem.batches, problem.rows
    diagonal = as_float64(at_pairs(kernel, tensors, batches, points)[..., 0]).clone()
    floor = diagonal.amax(1, keepdim=True) * (64 * torch.finfo(tensors[0].dtype).eps)
    factor = diagonal.new_zeros(batches, rank, points)
    batch = torch.arange(batches, device=diagonal.device)[:, None]
    blocks, rows = problem.blocks(), torch.arange(points, device=tensors[0].device)
    for done in range(rank):
        largest, pivot = diagonal.max(1, keepdim=True)
        chosen = list(tensors)
        for index in (node.data[0] for node in variables(kernel) if node.axes == COLUMN):
            chosen[index] = tensors[index].expand(batches, -1, -1)[batch, pivot]
        column = as_float64(at_pairs(move(kernel, ROW, PARAMETER), chosen, batches, points)[..., 0])
        if blocks:
            column = column.where(blocks.holds(rows, pivot.to(rows.device)).to(column.device), 0)
        column = column - (factor.mT[batch, pivot][..., :done] @ factor[:, :done])[:, 0]
        factor[:, done] = torch.where(largest > floor, column * largest.rsqrt(), 0)
        diagonal -= factor[:, done].square()
    return factor, floor
