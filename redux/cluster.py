"""Clusters of points, and the block-sparse `ranges` that keep some pairs of them."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .runtime.devices import as_float64
from .runtime.ranges import Ranges

__all__ = [
    "cluster_centroids",
    "cluster_ranges",
    "cluster_ranges_centroids",
    "from_matrix",
    "grid_cluster",
    "sort_clusters",
    "swap_axes",
]

Points = TypeVar("Points", bound=Tensor | tuple[Tensor, ...] | list[Tensor])


def grid_cluster(x: Tensor, size: float | Sequence[float] | Tensor) -> Tensor:
    """The int32 labels (M,) of the grid cells that hold the points (M, D), from 0 in lexicographic order.

    Cells start at the least coordinates, and have the side `size`, a number or one for each axis.

    >>> cluster.grid_cluster(torch.tensor([[0.0], [5.0], [0.5]]), size=1.0)
    tensor([0, 1, 0], dtype=torch.int32)
    """
    return _labels(x, size, is_anchored=True).int()


def _labels(x: Tensor, size: Any, is_anchored: bool) -> Tensor:
    """The int64 labels of the cells, in a grid that starts at the least coordinates if it is anchored, or else at 0."""
    if x.dim() != 2:
        raise ValueError(f"grid_cluster takes points of shape (M, D), not {tuple(x.shape)}")
    if not len(x):
        return x.new_zeros(0, dtype=torch.int64)
    sides = torch.as_tensor(size, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device).detach()
    origin = x.detach().amin(0) if is_anchored else 0
    cells = as_float64(((x.detach() - origin) / sides).floor())
    cells = cells - cells.amin(0)
    *extents, least_side = torch.cat([cells.amax(0) + 1, as_float64(sides.min()[None])]).tolist()
    if not least_side > 0 or not all(extent * len(x) < 2**62 for extent in extents):
        raise ValueError(f"grid_cluster needs finite points, and a size above 0 that is not lost beside them: {size}")
    labels = cells.new_zeros(len(x), dtype=torch.int64)
    count = 1  # a bound on the labels so far
    for axis, extent in zip(cells.long().T, map(int, extents), strict=True):
        if count * extent >= 2**62:  # renumber the occupied cells, so that int64 does not overflow
            labels = labels.unique(return_inverse=True)[1]
            count = len(x)
        labels = labels * extent + axis
        count *= extent
    dense: Tensor = labels.unique(return_inverse=True)[1]
    return dense.to(x.device)


def sort_clusters(x: Points, lab: Tensor) -> tuple[Points, Tensor]:
    """The points (M, ...) in the order of their labels (M,), and those. `x` may be a tuple or a list of tensors."""
    labels, order = lab.reshape(-1).sort(stable=True)
    for tensor in x if isinstance(x, tuple | list) else [x]:
        _check_labels(tensor, labels)
    ordered: Any = type(x)(tensor[order] for tensor in x) if isinstance(x, tuple | list) else x[order]
    return ordered, labels


def cluster_ranges(lab: Tensor, Nlab: Tensor | None = None) -> Tensor:
    """The interval (C, 2) of each cluster among the sorted points, from the labels (M,) or the sizes `Nlab` (C,)."""
    counts = (_counts(lab) if Nlab is None else Nlab).long()
    ends = counts.cumsum(0)
    return torch.stack([ends - counts, ends], 1)


def cluster_centroids(
    x: Tensor, lab: Tensor, Nlab: Tensor | None = None, weights: Tensor | None = None, weights_c: Tensor | None = None
) -> Tensor:
    """The mean (C, D) of each cluster of the points (M, D), by the labels (M,) and under optional `weights` (M,).

    `Nlab` and `weights_c`, both (C,), hold the clusters' sizes and total weights, if they are known.
    """
    _check_labels(x, lab)
    counts = _counts(lab) if Nlab is None else Nlab
    if weights is None:
        return _totals(x, lab, len(counts)) / counts[:, None]
    totals = _totals(weights.reshape(-1), lab, len(counts)) if weights_c is None else weights_c
    return _totals(x * weights.reshape(-1, 1), lab, len(counts)) / totals.reshape(-1, 1)


def cluster_ranges_centroids(
    x: Tensor, lab: Tensor, weights: Tensor | None = None, min_weight: float = 1e-9
) -> tuple[Tensor, Tensor, Tensor]:
    """Each cluster's interval (C, 2), centroid (C, D) and total weight or size (C,), for points (M, D) and labels (M,).

    A weight below `min_weight` counts as that much.
    """
    counts = _counts(lab)
    weights = None if weights is None else weights.reshape(-1).clamp(min=min_weight)
    totals = counts.float() if weights is None else _totals(weights, lab, len(counts))
    return cluster_ranges(lab, counts), cluster_centroids(x, lab, counts, weights, totals), totals


def from_matrix(ranges_i: Tensor, ranges_j: Tensor, keep: Tensor) -> tuple[Tensor, ...]:
    """The block-sparse `ranges` that keep the pairs of clusters where the mask `keep` (Ci, Cj) is true.

    `ranges_i` (Ci, 2) and `ranges_j` (Cj, 2) hold the clusters' intervals of rows and of columns.

    >>> blocks = torch.tensor([[0, 1], [1, 3]])
    >>> ones = Vi(torch.ones(3, 1)) * Vj(torch.ones(3, 1))
    >>> ones.ranges = cluster.from_matrix(blocks, blocks, torch.eye(2, dtype=torch.bool))
    >>> ones.sum(dim=1).flatten()
    tensor([1., 2., 2.])
    """
    if keep.shape != (len(ranges_i), len(ranges_j)):
        clusters = f"{len(ranges_i)} and {len(ranges_j)} clusters"
        raise ValueError(f"keep has the shape {tuple(keep.shape)}, and the two ranges have {clusters}")
    keep = keep.bool()
    sides = ((ranges_i, ranges_j, keep), (ranges_j, ranges_i, keep.T))
    return Ranges([a for own, other, mask in sides for a in (own, mask.sum(1).cumsum(0), other[mask.nonzero()[:, 1]])])


def swap_axes(ranges: Any) -> Any:
    """The `ranges` of the transposed formula, with the roles of rows and columns swapped. None gives None."""
    return None if ranges is None else Ranges(ranges).swapped()


def _counts(lab: Tensor) -> Tensor:
    if lab.is_floating_point():
        raise TypeError(f"labels are integers from 0, not {lab.dtype}")
    return lab.reshape(-1).bincount()


def _totals(values: Tensor, lab: Tensor, count: int) -> Tensor:
    """The sum of each label's values, in float64 so that the order of a GPU's atomic additions hardly shows."""
    _check_labels(values, lab)
    wide = as_float64(values)
    totals = wide.new_zeros((count, *values.shape[1:])).index_add(0, lab.reshape(-1).long().to(wide.device), wide)
    dtype = values.dtype if values.is_floating_point() else torch.get_default_dtype()
    return totals.to(dtype).to(values.device)


def _check_labels(values: Tensor, lab: Tensor) -> None:
    if len(values) != lab.numel():
        raise ValueError(f"there are {lab.numel()} labels for a tensor of shape {tuple(values.shape)}")
