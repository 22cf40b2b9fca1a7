"""`knn`: exact nearest neighbours under a named metric, as a thin layer over LazyTensor."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, Generic, Literal, NamedTuple, Unpack, get_args

import torch
from torch import Tensor

from .lazy.signatures import Array
from .lazytensor import LazyTensor
from .ops.options import Keywords, check_choice, check_count
from .scale.agreement import agree, collective

MetricName = Literal[
    "euclidean", "sqeuclidean", "cosine", "inner_product", "manhattan", "chebyshev", "hamming", "minkowski"
]
Metric = MetricName | Callable[[LazyTensor, LazyTensor], LazyTensor]
NAMES = get_args(MetricName)


class Neighbours(NamedTuple, Generic[Array]):
    """The result of `knn`: the distances and the int64 indices of the points, each (*B, M, k), nearest first."""

    distances: Array
    indices: Array


class _Metric(NamedTuple):
    """Pairs are ranked by `score`, and `distance` makes the selected scores into distances."""

    score: Callable[[LazyTensor, LazyTensor], LazyTensor]
    distance: Callable[[Tensor], Tensor] = lambda score: score


def _cosine(x: LazyTensor, y: LazyTensor) -> LazyTensor:
    """Twice 1 - cos, without its cancellation. A zero vector is at right angles to everything, itself included."""
    x, y = x._direction(), y._direction()
    return x.sqdist(y) + ((x.sqnorm2() == 0) + (y.sqnorm2() == 0))


METRICS = {
    "euclidean": _Metric(lambda x, y: (x - y)._norm(2)),
    "sqeuclidean": _Metric(lambda x, y: x.sqdist(y)),
    "cosine": _Metric(_cosine, lambda score: score / 2),
    "inner_product": _Metric(lambda x, y: -(x * y).sum(-1)),
    "manhattan": _Metric(lambda x, y: (x - y).abs().sum(-1)),
    "chebyshev": _Metric(lambda x, y: (x - y).abs().max(-1)),
    "hamming": _Metric(lambda x, y: (x != y).sum(-1)),
}
# 8-bit data is ranked by squared distances, which are exact. Their rounded roots could tie.
_EUCLIDEAN_OF_BYTES = _Metric(METRICS["sqeuclidean"].score, torch.sqrt)


@collective
def knn(
    queries: Tensor,
    points: Tensor,
    k: int,
    metric: Metric = "euclidean",
    exclude_self: bool = False,
    *,
    p: float = 2,
    **options: Unpack[Keywords],
) -> Neighbours:
    """The exact `k` nearest of the points (*B, N, D) to each query (*B, M, D): distances and indices, each (*B, M, k).

    `metric` is a name, or a function from two LazyTensors to their distance. `p` is the order of "minkowski".
    With `exclude_self`, query i is point i, and is not its own neighbour. The distances have gradients.

    >>> points = torch.tensor([[0.0, 0.0], [3.0, 4.0], [3.0, 5.0]])
    >>> distances, indices = knn(points, points, 1, exclude_self=True)
    >>> distances.flatten(), indices.flatten()
    (tensor([5., 1., 1.]), tensor([1, 2, 1]))
    """
    count = check_count("k", k)
    chosen = _metric(metric, p)
    _check_shapes(queries, points)
    is_float = queries.is_floating_point() or points.is_floating_point()
    dtype = torch.promote_types(queries.dtype, points.dtype) if is_float else None
    if dtype in (torch.float16, torch.bfloat16):  # compute in float32, since a square may overflow
        distances, indices = knn(queries.float(), points, k, metric, exclude_self, p=p, **options)
        return Neighbours(distances.to(dtype), indices)
    if chosen is METRICS["euclidean"] and queries.element_size() == points.element_size() == 1:
        chosen = _EUCLIDEAN_OF_BYTES
    axes = max(queries.dim(), points.dim()) - 2
    score = chosen.score(LazyTensor(queries.unsqueeze(-2)), LazyTensor(points.unsqueeze(-3)))
    if not isinstance(score, LazyTensor) or score.shape[axes:] != (queries.shape[-2], points.shape[-2]):
        raise ValueError(f"a metric must give a LazyTensor with one number for each query and point, not {score!r}")
    first = _first_query(queries, points, options.get("group")) if exclude_self else 0
    values, indices = score.Kmin_argKmin(count + exclude_self, axes + 1, **options)
    if exclude_self:  # drop the query's own index; or the last one, if k + 1 other points are as near
        is_own = indices[..., :-1] == torch.arange(first, first + queries.shape[-2], device=indices.device)[:, None]
        is_past = is_own.cumsum(-1) > 0
        values, indices = (torch.where(is_past, t[..., 1:], t[..., :-1]) for t in (values, indices))
    return Neighbours(chosen.distance(values), indices)


def _metric(metric: Metric, p: float) -> _Metric:
    if callable(metric):
        return _Metric(metric)
    if check_choice("metric", metric, NAMES) != "minkowski":
        return METRICS[metric]
    if not isinstance(p, Real) or not p > 0:
        raise ValueError(f"p is the order of the Minkowski distance, a number above 0 or inf, not {p!r}")
    named = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}.get(p)
    return METRICS[named] if named else _Metric(lambda x, y: (x - y)._norm(p))


def _check_shapes(queries: Tensor, points: Tensor) -> None:
    for name, tensor in (("queries", queries), ("points", points)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not this {type(tensor).__name__}")
        if tensor.dim() < 2:
            raise ValueError(f"{name} must have the shape (*batch, count, features), not {tuple(tensor.shape)}")
    if queries.shape[-1] != points.shape[-1]:
        raise ValueError(f"{_shapes(queries, points)} differ in their number of features")


def _first_query(queries: Tensor, points: Tensor, group: Any) -> int:
    """The index of this rank's first query among the queries of all ranks; 0 without a group."""
    own = queries.shape[-2], points.shape[-2]
    counts = [own] if group is None else agree(group, {"the step": "numbering the queries, for exclude_self"}, own)
    all_queries, all_points = zip(*counts, strict=True)
    if sum(all_queries) != sum(all_points):
        both = _shapes(queries, points) if group is None else f"the ranks' {all_queries} and {all_points}"
        raise ValueError(f"exclude_self takes query i to be point i, but {both} differ in their count")
    return 0 if group is None else sum(all_queries[: group.rank()])


def _shapes(queries: Tensor, points: Tensor) -> str:
    return f"queries of shape {tuple(queries.shape)} and points of shape {tuple(points.shape)}"
