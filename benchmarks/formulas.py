"""What the workloads compute: each formula for any LazyTensor class, and its dense reference."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Formula(NamedTuple):
    run: Callable[..., Any]  # takes a LazyTensor class, then the data
    exact: Callable[..., Tensor]  # takes the data in one dtype; for a search, it gives the scores of all pairs
    is_search: bool = False
    # For a result that is no tensor with a line for each row: from it, what `exact` gave for the checked rows, and all
    # the row points, the error of the whole and of the worst row.
    judge: Callable[[Any, Tensor, Tensor], tuple[float, float]] | None = None


def options_of(lazy: Any) -> dict[str, Any]:
    """The options that a LazyTensor class adds to its reductions, for the calls that it cannot add them to."""
    return getattr(lazy, "options", {})


def _square(lazy: Any, x: Tensor, y: Tensor, area: Tensor | None = None) -> Any:
    """The lazy squared distances, divided by `area` if the data includes one."""
    square = ((lazy(x[..., None, :]) - lazy(y[..., None, :, :])) ** 2).sum(-1)
    return square if area is None else square / lazy(area)


def exact_square(x: Tensor, y: Tensor, area: Tensor | float = 1) -> Tensor:
    return torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist") ** 2 / area


def _product(kernel: Callable[[Any], Any]) -> Formula:
    """The formula `kernel(squared distances) @ b`. `kernel` must work on lazy and on dense tensors."""
    return Formula(
        lambda lazy, x, y, b, *area: kernel(_square(lazy, x, y, *area)) @ b,
        lambda x, y, b, *area: kernel(exact_square(x, y, *area)) @ b,
    )


def _matern(square: Any) -> Any:
    r = square.sqrt()
    return (1 + r) * (-r).exp()


def _attention(lazy: Any, q: Tensor, k: Tensor, v: Tensor) -> Any:
    return ((lazy(q[:, :, None]) | lazy(k[:, None])) / 8).sumsoftmaxweight(lazy(v[:, None]), dim=2)


def softmin(eps: float) -> Formula:
    return Formula(
        lambda lazy, x, y, g, *area: (lazy(g[None]) - _square(lazy, x, y, *area) / eps).logsumexp(1),
        lambda x, y, g, *area: (g.T - exact_square(x, y, *area) / eps).logsumexp(1, keepdim=True),
    )


def _second_moments(lazy: Any, x: Tensor, y: Tensor) -> Any:
    squares = (lazy(x[:, None]) - lazy(y[None])) ** 2
    return ((-squares.sum(-1)).exp() * squares).sum(1)


def _exact_second_moments(x: Tensor, y: Tensor) -> Tensor:
    squares = ((row - y) ** 2 for row in x)
    return torch.stack([((-own.sum(1, keepdim=True)).exp() * own).sum(0) for own in squares])


GAUSS = _product(lambda square: (-square).exp())
MATERN = _product(_matern)
SOFTMIN = softmin(0.05)
NARROW_GAUSS = _product(lambda square: (-30 * square).exp())
CUT_GAUSS = _product(lambda square: (square < 1.2) * (-square).exp())
SECOND_MOMENTS = Formula(_second_moments, _exact_second_moments)  # the sum that a lengthscale's gradient takes
ATTENTION = Formula(_attention, lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v)


def with_gradient(formula: Formula) -> Formula:
    """The formula that sums this one's result, and gives the gradient for the row points."""

    def gradient(function: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x, *others).sum(), x)[0]

    def exact(x: Tensor, *others: Tensor) -> Tensor:
        return torch.cat([gradient(formula.exact, rows, *others) for rows in x.split(32)])

    return Formula(lambda lazy, *data: gradient(partial(formula.run, lazy), *data), exact)


def with_all_gradients(formula: Formula) -> Formula:
    """As `with_gradient`, but it takes the gradients for all the data. Only that of the rows is checked."""

    def run(lazy: Any, *data: Tensor) -> Tensor:
        leaves = [tensor.detach().requires_grad_() for tensor in data]
        return torch.autograd.grad(formula.run(lazy, *leaves).sum(), leaves)[0]

    return Formula(run, with_gradient(formula).exact)


def _matern_5_2(r: Any) -> Any:
    return (1 + 5**0.5 * r + 5 / 3 * r**2) * (-(5**0.5) * r).exp()


def _gravity(lazy: Any, x: Tensor, y: Tensor) -> Any:
    difference = lazy(x[:, None]) - lazy(y[None])
    return (difference * ((difference**2).sum(-1) + 1e-4) ** -1.5).sum(1)


def _exact_gravity(x: Tensor, y: Tensor) -> Tensor:
    return ((x[:, None] - y) * (exact_square(x, y)[..., None] + 1e-4) ** -1.5).sum(1)


def _within_groups(lazy: Any, x: Tensor, y: Tensor, b: Tensor, ends: Tensor) -> Any:
    blocks = torch.nn.functional.pad(ends.int(), (1, 0)).unfold(0, 2, 1).contiguous()
    side = blocks, torch.arange(1, len(ends) + 1, dtype=torch.int32), blocks
    kernel = (-_square(lazy, x[:, :3].contiguous(), y[:, :3].contiguous())).exp()
    return (kernel * lazy(b[None])).sum(1, ranges=(*side, *side))


MATERN_WITH_LENGTHSCALES = Formula(
    lambda lazy, x, y, b, lengths: _matern_5_2(_square(lazy, x / lengths, y / lengths).sqrt()) @ b,
    lambda x, y, b, lengths: _matern_5_2(exact_square(x / lengths, y / lengths).sqrt()) @ b,
)
GRAVITY = Formula(_gravity, _exact_gravity)
GAUSS_WITHIN_GROUPS = Formula(
    _within_groups, lambda x, y, b, _: ((x[:, 3:] == y[:, 3]) * (-exact_square(x[:, :3], y[:, :3])).exp()) @ b
)

_METRICS = {
    "euclidean": Formula(lambda x, y: x.sqdist(y), exact_square),
    "cosine": Formula(lambda x, y: -(x | y), lambda x, y: -x @ y.T),
    "l1": Formula(lambda x, y: (x - y).abs().sum(-1), partial(torch.cdist, p=1)),
    "chebyshev": Formula(lambda x, y: (x - y).abs().max(-1), partial(torch.cdist, p=torch.inf)),
    "minkowski3": Formula(lambda x, y: ((x - y).abs() ** 3).sum(-1), lambda x, y: torch.cdist(x, y, p=3) ** 3),
    "min-plus": Formula(lambda x, y: (x + y).min(-1), lambda x, y: torch.stack([(row + y).amin(1) for row in x])),
    "hyperbolic": Formula(
        lambda x, y: x.sqdist(y) / (x[0] * y[0]), lambda x, y: exact_square(x, y) / (x[:, :1] * y[:, 0])
    ),
}


def neighbours(k: int, metric: str) -> Formula:
    def run(lazy: Any, x: Tensor, y: Tensor, *_: Tensor) -> Any:
        scores = _METRICS[metric].run(lazy(x[..., None, :]), lazy(y[..., None, :, :]))
        return scores.argmin(dim=x.dim() - 1) if k == 1 else scores.argKmin(k, dim=x.dim() - 1)

    return Formula(run, lambda x, y, *_: _METRICS[metric].exact(x, y), is_search=True)


CHAMFER = with_gradient(
    Formula(lambda lazy, x, y: _square(lazy, x, y).min(1), lambda x, y: exact_square(x, y).amin(1, keepdim=True))
)


def laplace(metric: str) -> Formula:
    run, exact, *_ = _METRICS[metric]
    return Formula(
        lambda lazy, x, y, b: (-run(lazy(x[:, None]), lazy(y[None]))).exp() @ b,
        lambda x, y, b: (-exact(x, y)).exp() @ b,
    )
