"""Gives a sum's half-precision data to a back end: with no copy where it reads such data, and else in float32."""

import torch
from torch import Tensor

from ..formulas.analysis.halves import reading_words
from ..formulas.reductions import Reduction
from ..formulas.variables import variables
from ..runtime.backend import Backend
from ..runtime.dispatch import backend_for
from ..runtime.problem import HALVES, Options, Problem
from . import autograd, matrices
from .operators import is_traced


def as_read(
    reduction: Reduction, problem: Problem, options: Options, backend: Backend | None = None
) -> tuple[Reduction, Problem]:
    """The same sum on float32 tensors, from a problem whose rows and columns have kept their dtypes.

    The back end is that of their device, unless one is given.
    """
    tensors, spec = problem.tensors, problem.spec
    words = {}
    if _is_plain(reduction, problem):
        backend = backend or backend_for(tensors[0].device, options.engine)
        own = tuple(n for n in variables(*reduction.terms) if spec.halves[n.data[0]] and _has_words(tensors[n.data[0]]))
        if own and backend.reads_halves(reduction, spec, options):
            reduction = reading_words(reduction, own, spec.halves)
            words = {node.data[0]: _words(tensors[node.data[0]]) for node in own}
    return reduction, problem._replace(tensors=[words.get(n, each).to(spec.dtype) for n, each in enumerate(tensors)])


def _is_plain(reduction: Reduction, problem: Problem) -> bool:
    """Whether the problem goes straight to its back end. Words have no derivatives, and no stored format."""
    return not (autograd.is_tracked(problem.tensors) or is_traced(problem.tensors) or matrices.has_products(reduction))


def _words(tensor: Tensor) -> Tensor:
    *lines, features = tensor.shape
    return tensor.contiguous().view(-1).view(torch.float32).view(*lines, features // 2)


def _has_words(tensor: Tensor) -> bool:
    is_aligned = tensor.shape[-1] % 2 == 0 and tensor.storage_offset() % 2 == 0
    return tensor.dtype in HALVES and tensor.shape[-1] > 2 and is_aligned and not tensor.is_neg()
