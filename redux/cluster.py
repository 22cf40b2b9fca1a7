"""Clusters of points, and the block-sparse `ranges` that keep some pairs of them."""

from typing import Any

import torch
from torch import Tensor

from .runtime.devices import as_float64
from .runtime.sparsity import Ranges

__all__ = [
    "cluster_centroids",
    "cluster_ranges",
    "cluster_ranges_centroids",
    "from_matrix",
    "grid_cluster",
    "sort_clusters",
    "swap_axes",
]


def grid_cluster(x: Tensor, size: Any) -> Tensor:
    """The int32 labels of the cells that hold the points (M, D), from 0 in lexicographic order.

    Cells start at the least coordinates, and have the side `size`, a number or one for each axis.
    """
    return _labels(x, size, is_anchored=True).int()


def _labels(x: Tensor, size: Any, is_anchored: bool) -> Tensor:
    if x.dim() != 2:
        raise ValueError(f"grid_cluster takes points of shape (M, D), not {tuple(x.shape)}")
    if not len(x):
        return x.new_zeros(0, dtype=torch.int64)
    sides = torch.as_tensor(size, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device).detach()
    cells = as_float64(((x.detach() - x.detach().amin(0) * is_anchored) / sides).floor())
    cells = cells - cells.amin(0)
    *extents, least_side = torch.cat([cells.amax(0) + 1, as_float64(sides.min()[None])]).tolist()
    if not least_side > 0 or not all(extent * len(x) < 2**62 for extent in extents):
        raise ValueError(f"grid_cluster needs finite points, and a size above 0 that is not lost beside them: {size}")
    labels, count = cells.new_zeros(len(x), dtype=torch.int64), 1
    for axis, extent in zip(cells.long().T, map(int, extents), strict=True):
        if count * extent >= 2**62:
            labels, count = labels.unique(return_inverse=True)[1], len(x)
        labels, count = labels * extent + axis, count * extent
    dense: Tensor = labels.unique(return_inverse=True)[1]
    return dense.to(x.device)


def sort_clusters(x: Any, lab: Tensor) -> tuple[Any, Tensor]:
    """The points in the order of their labels, and those. `x` may be a tuple or a list of tensors."""
    labels, order = lab.reshape(-1).sort(stable=True)
    for tensor in x if isinstance(x, tuple | list) else [x]:
        _check_labels(tensor, labels)
    return type(x)(tensor[order] for tensor in x) if isinstance(x, tuple | list) else x[order], labels


def cluster_ranges(lab: Tensor, Nlab: Tensor | None = None) -> Tensor:
    """The interval (C, 2) of each cluster, once the points are sorted. `Nlab` holds the clusters' sizes, if known."""
    counts = (_counts(lab) if Nlab is None else Nlab).long()
    ends = counts.cumsum(0)
    return torch.stack([ends - counts, ends], 1)


def cluster_centroids(
    x: Tensor, lab: Tensor, Nlab: Tensor | None = None, weights: Tensor | None = None, weights_c: Tensor | None = None
) -> Tensor:
    """The weighted mean (C, D) of each cluster. `weights_c` holds their total weights, if known."""
    _check_labels(x, lab)
    counts = _counts(lab) if Nlab is None else Nlab
    if weights is None:
        return _totals(x, lab, len(counts)) / counts[:, None]
    totals = _totals(weights.reshape(-1), lab, len(counts)) if weights_c is None else weights_c
    return _totals(x * weights.reshape(-1, 1), lab, len(counts)) / totals.reshape(-1, 1)


def cluster_ranges_centroids(
    x: Tensor, lab: Tensor, weights: Tensor | None = None, min_weight: float = 1e-9
) -> tuple[Tensor, Tensor, Tensor]:
    """The intervals, the centroids, and the total weights or else the sizes. No weight counts below `min_weight`."""
    counts = _counts(lab)
    weights = None if weights is None else weights.reshape(-1).clamp(min=min_weight)
    totals = counts.float() if weights is None else _totals(weights, lab, len(counts))
    return cluster_ranges(lab, counts), cluster_centroids(x, lab, counts, weights, totals), totals


def from_matrix(ranges_i: Tensor, ranges_j: Tensor, keep: Tensor) -> tuple[Tensor, ...]:
    """The `ranges` that keep the pairs of clusters where the mask (Ci, Cj) is true."""
    if keep.shape != (len(ranges_i), len(ranges_j)):
        clusters = f"{len(ranges_i)} and {len(ranges_j)} clusters"
        raise ValueError(f"keep has the shape {tuple(keep.shape)}, and the two ranges have {clusters}")
    keep = keep.bool()
    sides = ((ranges_i, ranges_j, keep), (ranges_j, ranges_i, keep.T))
    return Ranges([a for own, other, mask in sides for a in (own, mask.sum(1).cumsum(0), other[mask.nonzero()[:, 1]])])


def swap_axes(ranges: Any) -> Any:
    """The pattern of the transpose."""
    return None if ranges is None else Ranges(ranges).swapped()


def _counts(lab: Tensor) -> Tensor:
    if lab.is_floating_point():
        raise TypeError(f"labels are integers from 0, not {lab.dtype}")
    return lab.reshape(-1).bincount()


def _totals(values: Tensor, lab: Tensor, count: int) -> Tensor:
    """In float64, so the order of a GPU's atomic additions hardly shows."""
    _check_labels(values, lab)
    wide = as_float64(values)
    totals = wide.new_zeros((count, *values.shape[1:])).index_add(0, lab.reshape(-1).long().to(wide.device), wide)
    dtype = values.dtype if values.is_floating_point() else torch.get_default_dtype()
    return totals.to(dtype).to(values.device)


def _check_labels(values: Tensor, lab: Tensor) -> None:
    if len(values) != lab.numel():
        raise ValueError(f"there are {lab.numel()} labels for a tensor of shape {tuple(values.shape)}")
