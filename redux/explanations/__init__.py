"""`LazyTensor.explain`: how a reduction would run."""

from .inquiry import explain
from .report import Explanation

__all__ = ["Explanation", "explain"]
