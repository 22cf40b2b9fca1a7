"""Points of many features as a few coordinates, along the axes in which a sample of the columns varies most.

Only the order of a walk depends on them. A sum's last bits follow that order, so the products are not left to BLAS,
whose rounding may change with the number of threads.
"""

from array import array
from functools import lru_cache

import torch
from torch import Tensor

from ...codegen.cpu.builder import REALS
from ...codegen.cpu.layout import Processor
from ...codegen.cpu.source import AXES, projection_source
from .compiler import Kernel

_SAMPLE = 255  # columns, from which the axes are found
_ITERATIONS = 3  # of the power method
# An outlier would take an axis for itself. So the furthest few points of the sample are left out, and the others count
# as no further from the centre than some times their median distance.
_LEFT_OUT, _FURTHEST = 5, 4
_PROBES, _SPARSITY = 15, 16  # the points whose neighbours are sought, among one column in so many
_CLOSE = 0.5  # a neighbour is close if it lies within this share of the point's median distance
_GOLDEN = (5**0.5 - 1) / 2  # the fractional parts of its multiples spread evenly, and have no period


def has_close_points(columns: Tensor) -> bool:
    """Whether most columns have a much closer neighbour than usual. Otherwise no box of them is far from any point."""
    probes, others = _sample(columns, _PROBES + len(columns) // _SPARSITY + 1).tensor_split([_PROBES])
    distances = torch.cdist(probes, others, compute_mode="donot_use_mm_for_euclid_dist")
    return bool((distances.amin(1) <= _CLOSE * distances.median(1).values).sum() > _PROBES // 2)


def projected(rows: Tensor, columns: Tensor, processor: Processor) -> Tensor:
    """One batch's rows and then its columns, as (points, AXES)."""
    axes = _principal_axes(_sample(columns, _SAMPLE), processor)
    return torch.cat([_product(side, axes, processor) for side in (rows, columns)])


def _sample(points: Tensor, count: int) -> Tensor:
    """Finite points from all over the tensor. Even steps could meet one class only, where classes alternate."""
    places = torch.arange(count, dtype=torch.float64, device=points.device) * _GOLDEN % 1 * len(points)
    return points[places.long()].nan_to_num_(0, 0, 0)


def _principal_axes(sample: Tensor, processor: Processor) -> Tensor:
    """Orthonormal columns (features, AXES), by subspace iteration from the sample's furthest points."""
    sample = sample - sample.median(0).values
    distances, nearest = sample.abs().amax(1, keepdim=True).topk(len(sample) - _LEFT_OUT, 0, largest=False)
    typical = distances.masked_fill(distances == 0, torch.nan).nanmedian()
    sample = (sample[nearest[:, 0]] / distances.clamp(min=_FURTHEST * typical)).nan_to_num(0, 0, 0)
    transposed = sample.T.contiguous()
    axes = transposed[:, -AXES:]
    for _ in range(_ITERATIONS):
        axes, _ = torch.linalg.qr(_product(transposed, _product(sample, axes, processor), processor))
    return axes


def _product(points: Tensor, axes: Tensor, processor: Processor) -> Tensor:
    points, axes = points.resolve_neg().contiguous(), axes.contiguous()
    assert len(points) and axes.shape == (points.shape[1], AXES), "a kernel checks no bounds"
    products = points.new_empty(len(points), AXES)
    words = array("q", (*points.shape, points.data_ptr(), axes.data_ptr()))
    _kernel(points.element_size(), processor).run(words.buffer_info()[0], products.data_ptr())
    return products


@lru_cache(maxsize=16)
def _kernel(real_bytes: int, processor: Processor) -> Kernel:
    return Kernel(projection_source(REALS[real_bytes]), processor)
