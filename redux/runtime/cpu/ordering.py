"""The order in which a CPU's walk takes the rows and the columns: along a Hilbert curve (docs/skipping.md)."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...codegen.cpu.builder import REALS
from ...codegen.cpu.layout import Layout
from ...codegen.cpu.ordering import CURVE_POINTS, CurveArguments, curve_source
from ...codegen.cpu.processor import Processor
from ...codegen.cpu.walk import HOME_STEP
from ...formulas.graph import Node
from ...formulas.reductions import Reduction
from ...formulas.skipping.coordinates import MOST_FEATURES
from ...formulas.skipping.shells import CENTRES
from ..problem import Problem
from ..sparsity import BlockCSR
from . import cells, threads
from .choice import coordinate_vectors
from .compiler import Kernel
from .hoisting import hoist
from .projection import projected, sample, sampled_places

_SAMPLE, _SPARSITY = 255, 16  # a sample of one column in 16 places the grid, and has up to 255
_KEY_BITS, _MOST_BITS = 62, 24  # of a key, and of one coordinate
_RUN = 8  # this many points in one cell of the grid are worth a second sort, by their lowest bits
_CENTRE_STEP = 16  # sampled columns for each centre
_SECONDS_PER_KEY = 1e-8


class Order(NamedTuple):
    """For each batch, the points' numbers along the curve."""

    rows: Tensor
    columns: Tensor
    homes: Tensor  # for one ordered row in HOME_STEP: the place that it would have among the columns, in such steps
    tables: list[Tensor]  # under `Shells`, the rows' and the columns' distances from the centres, in the user's order


def order(
    layout: Layout, inputs: Mapping[Node, Tensor], processor: Processor, problem: Problem, csr: BlockCSR | None
) -> Order:
    """Orders the rows and the columns. Under `Shells`, points go by their nearest centre first.

    With a pattern, no row leaves its band, and no column passes an end of any interval.
    """
    rows, columns = _coordinates(layout.reduction, processor, problem)
    grid = _grid(columns)
    tables = cells.tables(layout.shells, inputs, _centres(columns, grid, processor), processor) if layout.shells else []
    row_cells, column_cells = [table.argmin(2) for table in tables] or (None, None)
    row_cuts, column_cuts = (csr.edges.numpy(), np.unique(csr.intervals.numpy())) if csr else (None, None)
    column_order, column_keys = _along_curve(columns, grid, processor, column_cuts, column_cells)
    if not csr and rows.is_set_to(columns):
        row_order, row_keys = column_order, column_keys
    else:
        row_order, row_keys = _along_curve(rows, grid, processor, row_cuts, row_cells)
    return Order(row_order, column_order, torch.searchsorted(column_keys, row_keys, out_int32=True), tables)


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


def _centres(columns: Tensor, grid: Tensor, processor: Processor) -> Tensor:
    """For each batch, the numbers of CENTRES columns, evenly spaced along the curve through a sample."""
    places = sampled_places(columns.shape[1], CENTRES * _CENTRE_STEP)
    along, _ = _along_curve(columns.index_select(1, places), grid, processor)
    return places[along[:, _CENTRE_STEP // 2 :: _CENTRE_STEP]]


def _along_curve(
    points: Tensor,
    grid: Tensor,
    processor: Processor,
    cuts: NDArray[np.int64] | None = None,
    labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The points' order, and the key at every HOME_STEP places of it. No point passes one of the `cuts`."""
    batches, count, features = points.shape
    blocks = np.diff(cuts, prepend=0, append=count) if cuts is not None else [count]
    block_bits = (len(blocks) - 1).bit_length()
    cell_bits = 0 if labels is None else (CENTRES - 1).bit_length()
    bits = min((_KEY_BITS - block_bits - cell_bits) // features, _MOST_BITS)
    own_bits = cell_bits + features * bits
    keys = points.new_empty((batches, count), dtype=torch.int64)
    kernel = _curve(points.element_size(), features, bits, processor)
    work = threads.Work(batches * -(-count // CURVE_POINTS), batches * count * _SECONDS_PER_KEY)
    threads.run(kernel, CurveArguments(count, points, points.stride(0), grid, keys), work)
    if labels is not None:
        keys |= labels << features * bits
    if block_bits:
        keys |= torch.from_numpy((np.arange(len(blocks), dtype=np.int64) << own_bits).repeat(blocks))
    found = torch.from_numpy(sorting_order(keys.numpy(), block_bits + own_bits))
    return found, keys.gather(1, found[:, ::HOME_STEP].long())


def sorting_order(keys: NDArray[np.int64], bits: int) -> NDArray[np.int32]:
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


def _sorted_in_place(keys: NDArray[np.int64], number_bits: int) -> NDArray[np.int32]:
    """The stable order of keys that leave room for their numbers. The keys are lost."""
    keys <<= number_bits
    keys |= np.arange(keys.shape[1], dtype=np.int32)
    keys.sort()
    keys &= (1 << number_bits) - 1
    return keys.astype(np.int32)


@lru_cache(maxsize=64)
def _curve(real_bytes: int, features: int, bits: int, processor: Processor) -> Kernel:
    return Kernel(curve_source(REALS[real_bytes], features, bits), processor)
