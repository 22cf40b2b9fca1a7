"""Points of many features as a few coordinates, along the axes in which a sample of the columns varies most.

Only the order of a walk depends on them. A sum's last bits follow that order, so the products are not left to BLAS,
whose rounding may change with the number of threads.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ...codegen.cpu.builder import REALS
from ...codegen.cpu.ordering import AXES, PROJECTED_POINTS, ProjectionArguments, projection_source
from ...codegen.cpu.processor import Processor
from . import threads
from .compiler import Kernel

_SAMPLE = 255  # columns, from which the axes are found
_ITERATIONS = 3  # of the power method
# An outlier would take an axis for itself. So the furthest few points of the sample are left out, and the others count
# as no further from the centre than some times their median distance.
_LEFT_OUT, _FURTHEST = 5, 4
_SECONDS_PER_FEATURE = 3e-10
_GOLDEN = (5**0.5 - 1) / 2  # the fractional parts of its multiples spread evenly, and have no period


def projected(rows: Tensor, columns: Tensor, processor: Processor) -> list[Tensor]:
    """One batch's rows and its columns, as (points, AXES)."""
    axes = _principal_axes(sample(columns, _SAMPLE), processor)
    return [_product(side, axes, processor) for side in (rows, columns)]


def sample(points: Tensor, count: int) -> Tensor:
    """Finite points from all over the tensor."""
    return points.index_select(-2, sampled_places(points.shape[-2], count)).nan_to_num_(0)


def sampled_places(length: int, count: int) -> Tensor:
    """`count` indices spread over `length`. Equal steps could meet one class only, where classes alternate."""
    return torch.from_numpy((np.arange(count) * _GOLDEN % 1 * length).astype(np.int64))


def _principal_axes(points: Tensor, processor: Processor) -> Tensor:
    """Orthonormal columns (features, AXES), by subspace iteration from the furthest of the points."""
    points = points - points.median(0).values
    distances, nearest = points.abs().amax(1, keepdim=True).topk(len(points) - _LEFT_OUT, 0, largest=False)
    typical = distances.masked_fill(distances == 0, torch.nan).nanmedian()
    points = (points[nearest[:, 0]] / distances.clamp(min=_FURTHEST * typical)).nan_to_num(0, 0, 0)
    transposed = points.T.contiguous()
    axes = transposed[:, -AXES:]
    for _ in range(_ITERATIONS):
        axes, _ = torch.linalg.qr(_product(transposed, _product(points, axes, processor), processor))
    return axes


def _product(points: Tensor, axes: Tensor, processor: Processor) -> Tensor:
    points, axes = points.resolve_neg().contiguous(), axes.contiguous()
    assert len(points) and axes.shape == (points.shape[1], AXES), "a kernel checks no bounds"
    products = points.new_empty(len(points), AXES)
    work = threads.Work(-(-len(points) // PROJECTED_POINTS), points.numel() * _SECONDS_PER_FEATURE)
    arguments = ProjectionArguments(len(points), len(axes), points, axes, products)
    threads.run(_kernel(points.element_size(), processor), arguments, work)
    return products


@lru_cache(maxsize=16)
def _kernel(real_bytes: int, processor: Processor) -> Kernel:
    return Kernel(projection_source(REALS[real_bytes]), processor)
