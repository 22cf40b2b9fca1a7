"""The same interface on NumPy arrays, which share their memory with the tensors behind it. It has no gradients."""

from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import complexes, genred, lazytensor, neighbours
from ..lazy.recording import breaks_graph
from ..lazytensor import column_index, row_index
from ..metrics import Metric
from ..ops.inputs import from_lists, from_numpy, to_numpy
from ..ops.options import Keywords
from . import cluster

__all__ = [
    "ComplexLazyTensor",
    "Genred",
    "KernelSolve",
    "LazyTensor",
    "Pm",
    "Vi",
    "Vj",
    "cluster",
    "column_index",
    "generic_argkmin",
    "generic_argmin",
    "generic_logsumexp",
    "generic_sum",
    "knn",
    "radius",
    "row_index",
]


class LazyTensor(lazytensor.LazyTensor[NDArray[Any]]):
    """`redux.LazyTensor` on NumPy arrays: a formula (*B, M, N, D) whose reductions give arrays.

    >>> from redux.numpy import LazyTensor
    >>> x = np.array([[1.0], [2.0]])
    >>> (LazyTensor(x[:, None]) * LazyTensor(x[None])) @ np.ones(2)
    array([3., 6.])
    """

    __slots__ = ()
    _array, _exported = staticmethod(from_lists), staticmethod(to_numpy)

    @staticmethod
    @breaks_graph
    def _imported(x: Any) -> Any:
        """A flat list is a parameter, and a nested one an array."""
        is_nested = isinstance(x, list) and any(np.ndim(item) for item in x[:1])
        return from_lists(x) if is_nested else from_numpy(x)


class ComplexLazyTensor(complexes.ComplexLazyTensor[NDArray[Any]]):
    """`redux.ComplexLazyTensor` on NumPy arrays: a complex formula (*B, M, N, D) whose reductions give arrays."""

    __slots__ = ()
    _real = LazyTensor


class Genred(genred.Genred[NDArray[Any]]):
    """`redux.Genred` on NumPy arrays: a reduction of formula text, which takes and gives arrays."""

    _kind = LazyTensor


class KernelSolve(genred.KernelSolve[NDArray[Any]]):
    """`redux.KernelSolve` on NumPy arrays: a linear system in formula text, which takes and gives arrays."""

    _kind = LazyTensor


LazyTensor._complex = ComplexLazyTensor


def knn(
    queries: ArrayLike,
    points: ArrayLike,
    k: int,
    metric: Metric = "euclidean",
    exclude_self: bool = False,
    *,
    p: float = 2,
    box: ArrayLike | None = None,
    mask: lazytensor.LazyTensor[Any] | None = None,
    **options: Unpack[Keywords],
) -> neighbours.Neighbours[NDArray[Any]]:
    """`redux.knn` on arrays: for queries (*B, M, D) and points (*B, N, D), distances and indices (*B, M, k)."""
    tensors = from_lists(queries), from_lists(points)
    found = neighbours.knn(*tensors, k, metric, exclude_self, p=p, box=box, mask=mask, **options)
    arrays = neighbours.Neighbours(*map(to_numpy, found))
    vars(arrays).update(vars(found))
    return arrays


def radius(
    queries: ArrayLike,
    points: ArrayLike,
    r: ArrayLike,
    metric: Metric = "euclidean",
    exclude_self: bool = False,
    *,
    p: float = 2,
    max_neighbours: int | None = None,
    box: ArrayLike | None = None,
    mask: lazytensor.LazyTensor[Any] | None = None,
    **options: Unpack[Keywords],
) -> neighbours.Graph[NDArray[Any]]:
    """`redux.radius` on arrays: for queries (*B, M, D) and points (*B, N, D), the pairs within `r`, in CSR form."""
    tensors = from_lists(queries), from_lists(points)
    found = neighbours.radius(
        *tensors, r, metric, exclude_self, p=p, max_neighbours=max_neighbours, box=box, mask=mask, **options
    )
    return neighbours.Graph(to_numpy(found.distances), to_numpy(found.indices), to_numpy(found.offsets), found.shape)


def Vi(x_or_ind: ArrayLike, dim: int | None = None) -> LazyTensor:
    """A variable indexed by i, (M, 1, D), from an array (M, D). `Vi(k, D)` is a placeholder for argument k."""
    return LazyTensor._variable(0, x_or_ind, dim)


def Vj(x_or_ind: ArrayLike, dim: int | None = None) -> LazyTensor:
    """A variable indexed by j, (1, N, D), from an array (N, D). `Vj(k, D)` is a placeholder for argument k."""
    return LazyTensor._variable(1, x_or_ind, dim)


def Pm(x_or_ind: ArrayLike, dim: int | None = None) -> LazyTensor:
    """A parameter, (1, 1, D), from an array (D,), a number or a list. `Pm(k, D)` is a placeholder for argument k."""
    return LazyTensor._variable(2, x_or_ind, dim)


def generic_sum(formula: str, output: str, /, *aliases: str, **options: Unpack[Keywords]) -> Genred:
    """`redux.generic_sum` on arrays. With the alias `output` as "a = Vi(E)", it gives (*B, M, E)."""
    return Genred._generic("Sum", formula, output, *aliases, **options)


def generic_logsumexp(formula: str, output: str, /, *aliases: str, **options: Unpack[Keywords]) -> Genred:
    """`redux.generic_logsumexp` on arrays. With the alias `output` as "a = Vi(1)", it gives (*B, M, 1)."""
    return Genred._generic("LogSumExp", formula, output, *aliases, **options)


def generic_argmin(formula: str, output: str, /, *aliases: str, **options: Unpack[Keywords]) -> Genred:
    """`redux.generic_argmin` on arrays. With the alias `output` as "a = Vi(1)", it gives (*B, M, 1)."""
    return Genred._generic("ArgMin", formula, output, *aliases, **options)


def generic_argkmin(formula: str, output: str, /, *aliases: str, **options: Unpack[Keywords]) -> Genred:
    """`redux.generic_argkmin` on arrays. With the alias `output` as "a = Vi(K)", it gives (*B, M, K)."""
    return Genred._generic("ArgKMin", formula, output, *aliases, **options)
