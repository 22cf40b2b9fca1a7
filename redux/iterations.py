"""Conjugate gradients and their preconditioner, on tensors (batches, points, columns)."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .formulas.graph import COLUMN, PARAMETER, ROW, Node
from .formulas.variables import move, variables
from .pairs import at_pairs
from .runtime.problem import Problem

Linear = Callable[[Tensor], Tensor]


def conjugate_gradients(
    apply: Linear, b: Tensor, precondition: Linear, axes: tuple[int, ...], eps: float, max_iter: int, progress: bool
) -> Tensor:
    """A system spans `axes`. Each has its own steps, and stops when its residual is `eps` times its right side."""

    def dot(u: Tensor, v: Tensor) -> Tensor:
        return (u * v).sum(axes, keepdim=True)

    scale = b.abs().amax(axes, keepdim=True)
    scale = torch.where(scale > 0, scale, 1)  # keeps the squares in range
    residual = b = b / scale
    x, direction, start = torch.zeros_like(b), precondition(b), dot(b, b).clamp(min=1)
    square, aligned, iterations = dot(b, b), dot(b, direction), 0
    with tqdm(desc="solve", disable=not progress) as bar:
        while (is_active := square > eps**2 * start).any() and iterations < max_iter:
            direction = torch.where(is_active, direction, 0)
            image = apply(direction)
            step = torch.where(is_active, aligned / dot(direction, image), 0)
            x, residual = x.addcmul_(step, direction), residual.addcmul(step, image, value=-1)
            square, smoothed, before = dot(residual, residual), precondition(residual), aligned
            aligned = square if smoothed is residual else dot(residual, smoothed)
            direction, iterations = smoothed.addcmul(aligned / before, direction), iterations + 1
            if progress:
                bar.set_postfix(residual=float((square / start).max().sqrt()), refresh=False)
                bar.update()

    x = torch.where(square.isfinite(), x, torch.nan)
    residual = b - apply(x)  # the recursion's own residual falls below what rounding allows
    worst = float((dot(residual, residual) / start).max().sqrt())
    if is_active.any() or not worst <= max(10 * eps, 4 * torch.finfo(b.dtype).eps ** 0.5):
        warnings.warn(
            f"solve ended after {iterations} iterations with a relative residual of {worst:.2g}, where eps is {eps:g}. "
            "The data must be finite, and the kernel symmetric and positive definite; a larger alpha, a "
            "preconditioner, float64 or a larger max_iter may help",
            RuntimeWarning,
            stacklevel=2,
        )
    return x * scale


def low_rank_inverse(kernel: Node, problem: Problem, alpha: Tensor, rank: int) -> Linear:
    """It brings the eigenvalues of a pivoted Cholesky factorisation down to its least, and leaves all else alone.

    Unlike the inverse of L Lᵀ + alpha, this does no harm where alpha is far below what the factorisation misses.
    """
    factor, floor = _pivoted_cholesky(kernel, problem, min(rank, problem.rows))
    _, singular, basis = torch.linalg.svd(factor.nan_to_num(0, 0, 0), full_matrices=False)
    values = singular[..., None].square().maximum(floor[..., None]) + alpha.double().mean(1, keepdim=True).abs()
    removed = (1 - values[:, -1:] / values).nan_to_num(0)
    return lambda r: (r - basis.mT @ (removed * (basis @ r.double()))).to(r.dtype)


def _pivoted_cholesky(kernel: Node, problem: Problem, rank: int) -> tuple[Tensor, Tensor]:
    """Lᵀ as (batches, rank, points), and the pivot below which there is only rounding."""
    tensors, batches, points = problem[:3]
    diagonal = at_pairs(kernel, tensors, batches, points)[..., 0].to(torch.float64, copy=True)
    floor = diagonal.amax(1, keepdim=True) * (64 * torch.finfo(tensors[0].dtype).eps)
    factor, batch = diagonal.new_zeros(batches, rank, points), torch.arange(batches, device=diagonal.device)[:, None]
    for done in range(rank):
        largest, pivot = diagonal.max(1, keepdim=True)
        chosen = list(tensors)
        for index in (node.data[0] for node in variables(kernel) if node.axes == COLUMN):
            chosen[index] = tensors[index].expand(batches, -1, -1)[batch, pivot]
        column = at_pairs(move(kernel, ROW, PARAMETER), chosen, batches, points)[..., 0].double()
        column = column - (factor.mT[batch, pivot][..., :done] @ factor[:, :done])[:, 0]
        factor[:, done] = torch.where(largest > floor, column * largest.rsqrt(), 0)
        diagonal -= factor[:, done].square()
    return factor, floor
