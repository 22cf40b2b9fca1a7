"""Symbolic kernel reductions for PyTorch, on tensor cores, with float32 accuracy.

The names below are the public interface. So is `redux.sklearn`; every other submodule is internal.
"""

from .lazytensor import LazyTensor, Pm, Vi, Vj
from .neighbours import knn
from .options import precision

__all__ = ["LazyTensor", "Pm", "Vi", "Vj", "knn", "precision"]
