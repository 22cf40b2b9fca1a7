"""Conjugate gradients, on tensors (batches, points, columns)."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import LinAlgError  # type: ignore[attr-defined]
from tqdm.auto import tqdm

Linear = Callable[[Tensor], Tensor]
Dot = Callable[[Tensor, Tensor], Tensor]

MOST_ITERATIONS = 10_000  # unless the user sets a limit
_CHECK_EVERY = 50  # iterations between checks of the true residual, each of which costs one more product
# A residual stagnates unless it falls to `_LEAST_FALL` of its size in each window, a twentieth of the iterations
# allowed. On Gaussian kernels in float64, it fell to 0.8 or less over iterations 500 to 1,000 wherever 10,000 solved
# the system, and else to 0.93.
_WINDOWS = 20
_LEAST_FALL = 0.9
_FAR = 0.1  # a solve that ends with a larger relative residual raises
_ADVICE = "raise alpha; a preconditioner or float64 may help too. The kernel must be symmetric and positive definite"


class Convergence(NamedTuple):
    """How a solve ended. The residual is ‖b − (K + alpha) a‖ / ‖b‖, of the worst column and batch."""

    iterations: int
    residual: float


def conjugate_gradients(
    apply: Linear,
    b: Tensor,
    start: Tensor | None,
    precondition: Linear,
    axes: tuple[int, ...],
    eps: float,
    max_iter: int,
    progress: bool,
) -> tuple[Tensor, Convergence, bool]:
    """The best iterate, its convergence, and whether `max_iter` cut the iterations short.

    One system spans `axes`, and the other axes hold independent systems. Each stops when its residual is `eps` times
    its right side, or when it stagnates (`_Smoothing`).
    """

    def dot(u: Tensor, v: Tensor) -> Tensor:
        return (u * v).sum(axes, keepdim=True)

    largest = b.abs().amax(axes, keepdim=True)
    scale = torch.where(largest > 0, largest, 1)  # keeps the squares in range
    b = b / scale
    x = torch.zeros_like(b) if start is None else torch.where(largest > 0, start / scale, 0)
    residual = b if start is None else b - apply(x)
    direction = precondition(residual)
    size = dot(b, b).clamp(min=1)
    square = dot(residual, residual)
    aligned = dot(residual, direction)
    goal = eps**2 * size
    smoothing = _Smoothing(lambda a: b - apply(a), dot, x, residual, square, aligned)
    is_active = square > goal
    window = max(max_iter, MOST_ITERATIONS) // _WINDOWS
    iterations = 0
    with tqdm(desc="solve", disable=not progress) as bar:
        while is_active.any() and iterations < max_iter:
            direction = torch.where(is_active, direction, 0)
            image = apply(direction)
            step = torch.where(is_active, aligned / dot(direction, image), 0)
            x = x.addcmul(step, direction)
            residual = residual.addcmul(step, image, value=-1)
            square = dot(residual, residual)
            preconditioned = precondition(residual)
            before = aligned
            aligned = square if preconditioned is residual else dot(residual, preconditioned)
            direction = preconditioned.addcmul(aligned / before, direction)
            iterations += 1
            is_active &= square > goal
            smoothing.add(x, residual, aligned)
            if iterations % _CHECK_EVERY == 0:
                is_active &= smoothing.check()
            if iterations % window == 0:
                is_active &= smoothing.end_window()
            if progress:
                bar.set_postfix(residual=float((square / size).max().sqrt()), refresh=False)
                bar.update()

    best, square = smoothing.best(x, has_converged=square <= goal)
    solution = torch.where(square.isfinite(), best * scale, torch.nan)
    return solution, Convergence(iterations, float((square / size).max().sqrt())), bool(is_active.any())


class _Smoothing:
    """Minimal residual smoothing, which gives a system that does not converge its result, and tells when it stagnates.

    The residuals of conjugate gradients rise and fall, and are orthogonal. So the best combination of all the iterates
    is their mean, weighted by their inverse squared residuals. `aligned` is such a square under the preconditioner.
    """

    def __init__(
        self, residual_of: Linear, dot: Dot, x: Tensor, residual: Tensor, square: Tensor, aligned: Tensor
    ) -> None:
        self._residual_of, self._dot = residual_of, dot
        self._weights, self._weighted_x, self._weighted_residual = 1 / aligned, x / aligned, residual / aligned
        self._checked, self._checked_square = x, square  # the best iterate whose true residual is known
        self._before_window = torch.full_like(square, torch.inf)

    def add(self, x: Tensor, residual: Tensor, aligned: Tensor) -> None:
        self._weights += aligned.reciprocal()
        self._weighted_x.addcdiv_(x, aligned)
        self._weighted_residual.addcdiv_(residual, aligned)

    def check(self) -> Tensor:
        """Takes the mean's true residual. Returns where rounding has moved the recursion's by less than its size."""
        dot = self._dot
        mean, expected = self._weighted_x / self._weights, self._weighted_residual / self._weights
        true = self._residual_of(mean)
        square, drift = dot(true, true), true - expected
        self._checked = torch.where(square < self._checked_square, mean, self._checked)
        self._checked_square = self._checked_square.fmin(square)
        return dot(drift, drift) < dot(expected, expected)

    def end_window(self) -> Tensor:
        """Returns where the true residual has fallen enough since the last call."""
        has_fallen = self._checked_square < _LEAST_FALL**2 * self._before_window
        self._before_window = self._checked_square
        return has_fallen

    def best(self, last: Tensor, has_converged: Tensor) -> tuple[Tensor, Tensor]:
        """The last iterate or else the mean, unless a checked one is better; and the square of its true residual."""
        best = torch.where(has_converged, last, self._weighted_x / self._weights)
        square = self._true_square(best)
        if (is_better := square <= self._checked_square).all():
            return best, square
        best = torch.where(is_better, best, self._checked)
        return best, self._true_square(best)

    def _true_square(self, x: Tensor) -> Tensor:
        true = self._residual_of(x)
        return self._dot(true, true)


def judge(found: Convergence, eps: float, dtype: torch.dtype, is_cut_short_by_user: bool) -> None:
    """Raises for a system that is far from solved, and warns of a near miss."""
    ended = (
        f"solve ended after {found.iterations:,} iterations with a relative residual of {found.residual:.2g}, "
        f"where eps is {eps:g}"
    )
    if not found.residual < torch.inf:
        raise LinAlgError(f"{ended}: the kernel, alpha or the right side holds inf or NaN")
    if is_cut_short_by_user:
        warnings.warn(f"{ended}: it reached max_iter", RuntimeWarning, stacklevel=2)
    elif found.residual > max(_FAR, 10 * eps):
        raise LinAlgError(f"{ended}. The system is singular, or too ill-conditioned: {_ADVICE}")
    elif found.residual > max(10 * eps, 4 * torch.finfo(dtype).eps ** 0.5):
        warnings.warn(f"{ended}. For a better one, {_ADVICE}", RuntimeWarning, stacklevel=2)
