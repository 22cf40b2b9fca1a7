"""`knn` and `radius`: exact neighbours under a named metric, as thin layers over LazyTensor."""

import math
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Unpack, cast

import torch
from torch import Tensor

from .lazy.recording import breaks_graph
from .lazy.signatures import Array
from .lazytensor import LazyTensor, column_index, row_index
from .metrics import Metric
from .ops.inputs import from_numpy, to_numpy
from .ops.nonzero import REFUSED_OPTIONS
from .ops.options import Keywords, check_count, refuse
from .radii import Balls, checked_radii
from .runtime.listing import rows_of
from .scale.agreement import collective
from .scores import Numbers, Scores, first_query, scores_of

_SMALL_CAP = 64  # up to this many neighbours a query, a search takes too little memory to count them first


class _Pair(NamedTuple, Generic[Array]):
    distances: Array
    indices: Array


class Neighbours(_Pair[Array]):
    """The result of `knn`: the distances and the int64 indices of the points, each (*B, M, k), nearest first."""

    _points: int | None = None  # N, by which `edge_index` numbers the points of several batches

    @property
    def edge_index(self) -> Array:
        """The edges (2, E) as in PyTorch Geometric: neighbours in row 0, and their queries in row 1.

        Missing neighbours are left out. With batch axes, points and queries are numbered through the batches.
        """
        indices = from_numpy(self.indices)
        *batch, queries, count = indices.shape
        if math.prod(batch) > 1 and self._points is None:
            raise ValueError(
                "edge_index with batch axes needs the result as knn returned it, from a call with no group"
            )
        (places,) = (indices.flatten() >= 0).nonzero(as_tuple=True)
        shape = (*batch, queries, self._points or 0)
        return cast(Array, _edge_index(indices.flatten()[places], places // max(count, 1), shape, self.indices))


@dataclass(frozen=True, eq=False)
class Graph(Generic[Array]):
    """The result of `radius`: E edges in CSR form, over the queries of each batch in turn.

    Query n has the points `indices[offsets[n] : offsets[n + 1]]`, in ascending order, at those `distances`.
    """

    distances: Array  # (E,)
    indices: Array  # (E,), of int64
    offsets: Array  # (prod(B) · M + 1,), of int64
    shape: tuple[int, ...]  # (*B, M, N)

    @property
    def edge_index(self) -> Array:
        """The edges (2, E) as in PyTorch Geometric: neighbours in row 0, and their queries in row 1.

        With batch axes, points and queries are numbered through the batches.
        """
        indices = from_numpy(self.indices)
        rows = rows_of(from_numpy(self.offsets), len(indices))
        return cast(Array, _edge_index(indices, rows, self.shape, self.indices))


def _edge_index(indices: Tensor, rows: Tensor, shape: tuple[int, ...], like: Any) -> Any:
    """The edges from `indices` to `rows` among pairs of the shape (*B, M, N), as the kind of array that `like` is."""
    *batch, queries, points = shape
    if math.prod(batch) > 1:
        indices = indices + rows // max(queries, 1) * points
    edges = torch.stack([indices, rows])
    return edges if isinstance(like, Tensor) else to_numpy(edges)


@collective
def knn(
    queries: Tensor,
    points: Tensor,
    k: int,
    metric: Metric = "euclidean",
    exclude_self: bool = False,
    *,
    p: float = 2,
    box: Numbers | None = None,
    mask: LazyTensor[Any] | None = None,
    **options: Unpack[Keywords],
) -> Neighbours:
    """The exact `k` nearest of the points (*B, N, D) to each query (*B, M, D): distances and indices, each (*B, M, k).

    `metric` is a name, or a function from two LazyTensors to their distance. `p` is the order of "minkowski".
    With `exclude_self`, query i is point i, and is not its own neighbour. The distances have gradients.

    `box` makes space periodic: it is one length, or one for each feature, and inf for a feature that is not periodic.
    `mask` is a LazyTensor (*B, M, N), and pairs where it is 0 are left out. The option `labels`, an integer vector or a
    pair of them for the queries and the points, pairs only equal labels. A missing neighbour has index -1, at inf.

    >>> points = torch.tensor([[0.0, 0.0], [3.0, 4.0], [3.0, 5.0]])
    >>> distances, indices = knn(points, points, 1, exclude_self=True)
    >>> distances.flatten(), indices.flatten()
    (tensor([5., 1., 1.]), tensor([1, 2, 1]))
    >>> knn(points, points, 1, exclude_self=True, box=[3, 6]).edge_index
    tensor([[2, 2, 0],
            [0, 1, 2]])
    """
    count = check_count("k", k)
    if "call" in options:
        raise TypeError("knn has no option 'call': to defer a search, use Kmin_argKmin on a formula")
    scores = scores_of(queries, points, metric, p, box, mask)
    first = first_query(queries, points, options.get("group")) if exclude_self else None
    found = Neighbours(*_nearest(scores, count, first, options))
    if found.indices.dim() > 2 and options.get("group") is None:
        found._points = points.shape[-2]
    return found


def _nearest(scores: Scores, count: int, first: int | None, options: Keywords) -> tuple[Tensor, Tensor]:
    """The distances and indices of each query's neighbours. Unless `first` is None, query i is point `first` + i."""
    formula = scores.masked
    searched = count if first is None else count + 1
    values, indices = formula.Kmin_argKmin(searched, formula.nbatchdims + 1, **options)
    if first is not None:  # drop the query's own index; or the last one, if k + 1 other points are as near
        is_own = indices[..., :-1] == torch.arange(first, first + indices.shape[-2], device=indices.device)[:, None]
        is_past = is_own.cumsum(-1) > 0
        values, indices = (torch.where(is_past, t[..., 1:], t[..., :-1]) for t in (values, indices))
    if scores.mask is not None:
        is_found = values < math.inf
        values, indices = values.where(is_found, math.inf), indices.where(is_found, -1)
    return scores.measure.distance(values).to(scores.dtype), indices


@breaks_graph
def radius(
    queries: Tensor,
    points: Tensor,
    r: Numbers,
    metric: Metric = "euclidean",
    exclude_self: bool = False,
    *,
    p: float = 2,
    max_neighbours: int | None = None,
    box: Numbers | None = None,
    mask: LazyTensor[Any] | None = None,
    **options: Unpack[Keywords],
) -> Graph:
    """The points (*B, N, D) within `r` of each query (*B, M, D): flat `distances` and `indices`, and CSR `offsets`.

    `r` is one radius, or one for each query, (*B, M). A pair is returned exactly if the distance that `knn` would
    report is at most `r`. With `max_neighbours`, a query keeps only that many of its nearest.
    The other arguments are those of `knn`, and so is the option `labels`. The distances have gradients.

    >>> points = torch.tensor([[0.0, 0.0], [3.0, 4.0], [3.0, 5.0]])
    >>> graph = radius(points, points, 5, exclude_self=True)
    >>> graph.distances, graph.offsets
    (tensor([5., 5., 1., 1.]), tensor([0, 1, 3, 4]))
    >>> graph.edge_index
    tensor([[1, 0, 2, 1],
            [0, 1, 1, 2]])
    """
    cap = None if max_neighbours is None else check_count("max_neighbours", max_neighbours)
    refuse(options, REFUSED_OPTIONS, "radius")
    scores = scores_of(queries, points, metric, p, box, mask)
    first = first_query(queries, points, None) if exclude_self else None
    shape = scores.masked.shape
    radii = checked_radii(r, scores, shape[:-1])
    if cap is None or cap > _SMALL_CAP:
        balls = Balls(scores if first is None else _without_diagonal(scores), radii, shape[:-1], options)
        if cap is None or balls.count() <= cap * math.prod(shape[:-1]):  # a list then takes less memory than a search
            edges = balls.edges() if cap is None else balls.edges().nearest(cap)
            return Graph(edges.distances, edges.indices, edges.offsets, shape)
    if first is not None:  # as under the mask of a list, a pair at distance inf is left out
        radii = radii.clamp(max=torch.finfo(radii.dtype).max)
    return Graph(*_cut(*_nearest(scores, cap, first, options), radii), shape)


def _without_diagonal(scores: Scores) -> Scores:
    is_other = row_index(scores.queries.shape[-2]) != column_index(scores.points.shape[-2])
    return scores._replace(mask=is_other if scores.mask is None else is_other.logical_and(scores.mask))


def _cut(distances: Tensor, indices: Tensor, radii: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The neighbours of a search that lie within the radii: their distances and indices, and the CSR offsets."""
    is_inside = (distances <= (radii[..., None] if radii.dim() else radii)) & (indices >= 0)
    last = torch.iinfo(indices.dtype).max
    indices, order = indices.where(is_inside, last).sort()
    (places,) = (indices.flatten() != last).nonzero(as_tuple=True)
    offsets = torch.nn.functional.pad(is_inside.sum(-1).flatten().cumsum(0), (1, 0))
    return distances.gather(-1, order).flatten()[places], indices.flatten()[places], offsets
