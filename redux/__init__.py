"""Symbolic kernel reductions for PyTorch, on tensor cores, with float32 accuracy.

The names below are the public interface. Every submodule is internal.
"""

from .lazytensor import LazyTensor, Pm, Vi, Vj
from .options import precision

__all__ = ["LazyTensor", "Pm", "Vi", "Vj", "precision"]
