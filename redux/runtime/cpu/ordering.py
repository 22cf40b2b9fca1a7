"""The order in which a CPU's walk takes the rows and the columns: along a Hilbert curve (docs/skipping.md)."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...codegen.cpu.builder import REALS
from ...codegen.cpu.ordering import CURVE_POINTS, CurveArguments, curve_source
from ...codegen.cpu.processor import Processor
from ...codegen.cpu.walk import HOME_STEP
from ...formulas.reductions import Reduction
from ...formulas.skipping.coordinates import MOST_FEATURES
from ..problem import Problem
from ..sparsity import BlockCSR, Integers
from . import threads
from .choice import coordinate_vectors
from .compiler import Kernel
from .hoisting import hoist
from .projection import projected, sample

_SAMPLE, _SPARSITY = 255, 16  # the grid is placed by one column in so many, up to that number
_KEY_BITS, _MOST_BITS = 62, 24  # of a key, and of one coordinate
_RUN = 8  # points in one cell, which are worth telling apart
_SECONDS_PER_KEY = 1e-8


class Order(NamedTuple):
    """For each batch, the points' numbers along the curve."""

    rows: Tensor
    columns: Tensor
    homes: Tensor  # for one ordered row in HOME_STEP: the place that it would have among the columns, in such steps


def order(reduction: Reduction, processor: Processor, problem: Problem, csr: BlockCSR | None) -> Order:
    """With a pattern, no row leaves its band, and no column passes an end of any interval."""
    rows, columns = _coordinates(reduction, processor, problem)
    grid = _grid(columns)
    row_cuts, column_cuts = (csr.edges, np.unique(csr.intervals.numpy())) if csr else (None, None)
    column_order, column_keys = _along_curve(columns, grid, column_cuts, processor)
    if not csr and rows.is_set_to(columns):
        row_order, row_keys = column_order, column_keys
    else:
        row_order, row_keys = _along_curve(rows, grid, row_cuts, processor)
    return Order(row_order, column_order, torch.searchsorted(column_keys, row_keys, out_int32=True))


def _coordinates(reduction: Reduction, processor: Processor, problem: Problem) -> list[Tensor]:
    """The rows and the columns, as (batches, points, features), with up to MOST_FEATURES."""
    sides = hoist(coordinate_vectors(reduction), problem, processor)
    rows, columns = (side.expand(problem.batches, -1, -1) for side in sides)
    if rows.shape[-1] <= MOST_FEATURES:
        return [rows, columns]
    batches = (projected(*batch, processor) for batch in zip(rows, columns, strict=True))
    return [torch.stack(side) for side in zip(*batches, strict=True)]


def _grid(columns: Tensor) -> Tensor:
    """For each batch, the columns' centre and then their scale. Both are medians, which outliers do not move."""
    points = sample(columns, min(columns.shape[1] // _SPARSITY + 1, _SAMPLE))
    centre = points.median(1).values
    distances = (points - centre[:, None]).abs().amax(2)
    scale = 4 * distances.masked_fill_(distances == 0, torch.nan).nanmedian(1, keepdim=True).values.nan_to_num(1)
    return torch.cat([centre, scale], 1)


def _along_curve(points: Tensor, grid: Tensor, cuts: Integers | None, processor: Processor) -> tuple[Tensor, Tensor]:
    """The points' order, and the key at every HOME_STEP places of it. No point passes one of the `cuts`."""
    batches, count, features = points.shape
    blocks = np.diff(cuts, prepend=0, append=count) if cuts is not None else [count]
    block_bits = (len(blocks) - 1).bit_length()
    bits = min((_KEY_BITS - block_bits) // features, _MOST_BITS)
    keys = points.new_empty((batches, count), dtype=torch.int64)
    kernel = _curve(points.element_size(), features, bits, processor)
    work = threads.Work(batches * -(-count // CURVE_POINTS), batches * count * _SECONDS_PER_KEY)
    threads.run(kernel, CurveArguments(count, points, points.stride(0), grid, keys), work)
    if block_bits:
        keys |= torch.from_numpy((np.arange(len(blocks), dtype=np.int64) << features * bits).repeat(blocks))
    found = torch.from_numpy(sorting_order(keys.numpy(), block_bits + features * bits))
    return found, keys.gather(1, found[:, ::HOME_STEP].long())


def sorting_order(keys: Integers, bits: int) -> NDArray[np.int32]:
    """The stable order of each line of keys with so many bits, but for runs of under 2 · _RUN keys that nearly agree.

    NumPy sorts plain integers some fifteen times as fast as PyTorch orders them. So a key gives its lowest bits to its
    number, and these are sorted too only if many keys agree in all the others.
    """
    number_bits = (keys.shape[1] - 1).bit_length()
    dropped = max(bits + number_bits - 63, 0)
    found = _sorted_in_place(keys >> dropped, number_bits)
    if not dropped or np.diff(np.take_along_axis(keys, found[:, ::_RUN], 1) >> dropped).all():
        return found
    found = _sorted_in_place(keys & (1 << dropped) - 1, number_bits)
    upper = np.take_along_axis(keys, found, 1)
    upper >>= dropped
    return np.take_along_axis(found, _sorted_in_place(upper, number_bits), 1)


def _sorted_in_place(keys: Integers, number_bits: int) -> NDArray[np.int32]:
    """The stable order of keys that leave room for their numbers. The keys are lost."""
    keys <<= number_bits
    keys |= np.arange(keys.shape[1], dtype=np.int32)
    keys.sort()
    keys &= (1 << number_bits) - 1
    return keys.astype(np.int32)


@lru_cache(maxsize=64)
def _curve(real_bytes: int, features: int, bits: int, processor: Processor) -> Kernel:
    return Kernel(curve_source(REALS[real_bytes], features, bits), processor)
