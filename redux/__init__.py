"""Symbolic kernel reductions for PyTorch, on tensor cores, with float32 accuracy.

The names below are the public interface. So are `redux.numpy` and `redux.sklearn`; every other submodule is internal.

The examples in docstrings assume `import torch`, `import numpy as np`, `import redux` and `from redux import *`.
In their shapes, *B stands for any batch axes, M and N count the rows i and the columns j, and D the features.
"""

from pathlib import Path

# `formulas` and `codegen` install inside this package. In a source tree they lie beside it, with links to them here,
# which an sdist or a clone on Windows lacks.
if not Path(__file__).with_name("formulas").is_dir():
    __path__.append(str(Path(__file__).parents[1]))

from . import cluster
from .compat import install_as_pykeops
from .complexes import ComplexLazyTensor
from .genred import Genred, KernelSolve, generic_argkmin, generic_argmin, generic_logsumexp, generic_sum
from .lazytensor import LazyTensor, Pm, Vi, Vj, column_index, row_index
from .neighbours import knn, radius
from .ops.options import precision

__version__ = "0.2.0"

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
    "install_as_pykeops",
    "knn",
    "precision",
    "radius",
    "row_index",
]
