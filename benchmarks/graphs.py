"""Neighbour graphs, and sums within small groups of points: their data, and their formulas."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

import redux
from redux.cli import samples

from . import data
from .data import Data, Maker
from .formulas import Formula, exact_square, neighbours, options_of
from .measure import checked_rows, false_neighbours

# How a call says which points belong together: by the blocks of a pattern, or by each point's label.
Grouping = Literal["ranges", "labels"]

_SOFTENING = 0.25
_NEAREST = 20
_SAMPLED_ROWS = 8192  # from which a radius is chosen
_ROUNDING = 2e-6  # a pair this near to the radius, relatively, may be listed or not


def _groups(count: int, least: int, most: int, features: tuple[int, ...], is_shuffled: bool) -> Maker:
    """A cloud for each number of features; then the points' labels, and the blocks and slices of `ranges`.

    The first cloud comes twice, as rows and as columns. The blocks describe the points before any shuffle.
    """

    def make(device: torch.device) -> Data:
        sizes = torch.randint(least, most + 1, (count,), device=device)
        labels = torch.arange(count, device=device).repeat_interleave(sizes)
        own = [*(data.noise(len(labels), each, device) for each in features), labels]
        if is_shuffled:
            order = torch.randperm(len(labels), device=device)
            own = [tensor[order] for tensor in own]
        ends = sizes.cumsum(0)
        return own[0], *own, torch.stack([ends - sizes, ends], 1).int(), torch.arange(1, count + 1, device=device).int()

    return make


def molecules(count: int, is_shuffled: bool = False) -> Maker:
    """The places and the charges of groups of 9 to 29 atoms."""
    return _groups(count, 9, 29, (3, 1), is_shuffled)


def ragged_clouds(count: int, is_shuffled: bool = False) -> Maker:
    """Clouds of 300 to 2,000 points, each with 3 features and with 64, as two layers of a network have them."""
    return _groups(count, 300, 2000, (3, 64), is_shuffled)


def _options(lazy: Any, grouping: Grouping, labels: Tensor, blocks: Tensor, slices: Tensor) -> dict[str, Any]:
    """The pattern is a new plain tuple at each call, so no work on it can be kept."""
    pattern = labels if grouping == "labels" else (blocks, slices, blocks, blocks, slices, blocks)
    return {grouping: pattern, **options_of(lazy)}


def _are_together(labels: Tensor) -> Tensor:
    """For each checked row and each column, whether they are in one group."""
    return checked_rows(labels[:, None], labels[:, None]) == labels


def coulomb(grouping: Grouping) -> Formula:
    """The softened electrostatic energy within each group. The result is its gradient, through rows and columns."""

    def run(lazy: Any, x: Tensor, _: Tensor, q: Tensor, *groups: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        terms = lazy(q[:, None]) * lazy(q[None]) * (lazy(x[:, None]).sqdist(lazy(x[None])) + _SOFTENING).rsqrt()
        return torch.autograd.grad(terms.sum(1, **_options(lazy, grouping, *groups)).sum(), x)[0]

    return Formula(run, _exact_coulomb_gradient)


def _exact_coulomb_gradient(x: Tensor, y: Tensor, q: Tensor, labels: Tensor, *_: Tensor) -> Tensor:
    """Each pair counts twice in the energy."""
    rows, columns = _are_together(labels).nonzero().unbind(1)
    difference, charges = x[rows] - y[columns], checked_rows(q, y)[rows] * q[columns]
    terms = -2 * charges * difference * (difference.square().sum(1, keepdim=True) + _SOFTENING) ** -1.5
    return torch.zeros_like(x).index_add(0, rows, terms)


def ragged_neighbours(grouping: Grouping) -> Formula:
    """Two searches within each group: by the points' 3 features, and by their 64."""

    def run(lazy: Any, x: Tensor, _: Tensor, wide: Tensor, *groups: Tensor) -> list[Tensor]:
        squares = (lazy(points[:, None]).sqdist(lazy(points[None])) for points in (x, wide))
        return [square.argKmin(_NEAREST, dim=1, **_options(lazy, grouping, *groups)) for square in squares]

    def exact(x: Tensor, y: Tensor, wide: Tensor, labels: Tensor, *_: Tensor) -> Tensor:
        squares = torch.stack([exact_square(x, y), exact_square(checked_rows(wide, y), wide)])
        return squares.masked_fill_(~_are_together(labels), torch.inf)

    def judge(found: list[Tensor], squares: Tensor, points: Tensor) -> tuple[float, float]:
        return false_neighbours(checked_rows(torch.stack(found), points), squares)

    return Formula(run, exact, is_search=True, judge=judge)


def at_unit_radius(cloud: Callable[[torch.device], Tensor], degree: int = 32) -> Maker:
    """The cloud against itself, scaled so that on average `degree` points lie within 1 of a point, itself included."""

    def make(device: torch.device) -> Data:
        points = cloud(device)
        columns = points.double()
        rows = columns[torch.randperm(len(points), device=device)[:_SAMPLED_ROWS]]
        least = columns.new_full((degree * len(rows),), torch.inf)  # the least distances from those rows, ascending
        for part in rows.split(64):
            distances = torch.cdist(part, columns)
            least = torch.cat([least, distances[distances < least[-1]]]).topk(len(least), largest=False).values
        scaled = points / least[-1].item()
        return scaled, scaled

    return make


def scan(points: int) -> Maker:
    return at_unit_radius(lambda device: data.scan(points, device))


def patches(points: int) -> Maker:
    return at_unit_radius(lambda device: samples.photo_patches(points, device))


def _wrong_edges(graph: Any, squares: Tensor, points: Tensor) -> tuple[float, float]:
    """The edges that are false, missing or repeated, as a share of the true ones: of all rows, and of the worst.

    `graph` is an `edge_index`, or has one.
    """
    columns, rows = getattr(graph, "edge_index", graph)
    numbers = torch.arange(len(points), device=points.device)[:, None]
    checked = checked_rows(numbers, points)[:, 0].contiguous()
    is_checked = torch.isin(rows, checked)
    places = torch.searchsorted(checked, rows[is_checked]), columns[is_checked]
    times = torch.zeros_like(squares, dtype=torch.int32)
    times.index_put_(places, times.new_ones(()), accumulate=True)
    is_due, is_allowed = squares <= 1 - 2 * _ROUNDING, squares <= 1 + 2 * _ROUNDING
    wrong, due = ((times > is_allowed) | (times < is_due)).sum(1), is_due.sum(1)
    return float(wrong.sum() / due.sum()), float((wrong / due).max())


RADIUS = Formula(
    lambda lazy, x, y: redux.radius(x, y, 1.0, **options_of(lazy)), exact_square, is_search=True, judge=_wrong_edges
)
TEN_NEAREST = neighbours(10, "euclidean")._replace(
    run=lambda lazy, x, y: redux.knn(x, y, 10, **options_of(lazy)).indices
)
