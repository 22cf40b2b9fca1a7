"""`redux.cluster` on NumPy arrays."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from .. import cluster
from ..ops.inputs import from_lists, from_numpy, to_numpy

__all__ = cluster.__all__


def _imported(x: Any) -> Any:
    """Convert an argument to tensors. A list of arrays stays a list, as `sort_clusters` takes it."""
    is_of_arrays = isinstance(x, list) and any(isinstance(item, np.ndarray) for item in x)
    return from_numpy(x) if is_of_arrays else from_lists(x)


def _on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function and docstring, with arrays converted to tensors and back."""

    @wraps(function)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return to_numpy(function(*map(_imported, arguments), **{key: _imported(x) for key, x in options.items()}))

    return wrapped


@_on_arrays
def grid_cluster(x: Any, size: Any) -> Any:
    """The int64 labels (M,) of the grid cells of side `size` that hold the points (M, D).

    As in PyKeOps's NumPy interface, the grid starts at the origin, and not at the least coordinates.
    """
    return cluster._labels(x, size, is_anchored=False)


@_on_arrays
def cluster_ranges_centroids(x: Any, lab: Any, weights: Any = None) -> Any:
    """Each cluster's interval (C, 2), centroid (C, D) and total weight or size (C,), for points (M, D).

    As in PyKeOps's NumPy interface, no floor is put under the weights.
    """
    return cluster.cluster_ranges_centroids(x, lab, weights, min_weight=-float("inf"))


cluster_centroids = _on_arrays(cluster.cluster_centroids)
cluster_ranges = _on_arrays(cluster.cluster_ranges)
from_matrix = _on_arrays(cluster.from_matrix)
sort_clusters = _on_arrays(cluster.sort_clusters)
swap_axes = cluster.swap_axes
