"""The same interface on NumPy arrays, which share their memory with the tensors behind it. It has no gradients."""

from functools import partial
from typing import Any

import numpy as np

from .. import complexes, genred, lazytensor, neighbours
from ..lazytensor import column_index, row_index
from ..ops.inputs import from_lists, from_numpy, to_numpy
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
    "row_index",
]


class LazyTensor(lazytensor.LazyTensor):
    __slots__ = ()
    _array, _exported = staticmethod(from_lists), staticmethod(to_numpy)

    @staticmethod
    def _imported(x: Any) -> Any:
        """A flat list is a parameter, and a nested one an array."""
        is_nested = isinstance(x, list) and any(np.ndim(item) for item in x[:1])
        return from_lists(x) if is_nested else from_numpy(x)


class ComplexLazyTensor(complexes.ComplexLazyTensor):
    __slots__ = ()
    _real = LazyTensor


class Genred(genred.Genred):
    _kind = LazyTensor


class KernelSolve(genred.KernelSolve):
    _kind = LazyTensor


def knn(queries: Any, points: Any, *arguments: Any, **options: Any) -> neighbours.Neighbours:
    """As `redux.knn`."""
    found = neighbours.knn(from_lists(queries), from_lists(points), *arguments, **options)
    return neighbours.Neighbours(*map(to_numpy, found))


LazyTensor._complex = ComplexLazyTensor
Vi, Vj, Pm = (partial(lazytensor.variable, LazyTensor, axis) for axis in range(3))
generic_sum, generic_logsumexp, generic_argmin, generic_argkmin = (
    partial(Genred._generic, name) for name in ("Sum", "LogSumExp", "ArgMin", "ArgKMin")
)
