"""Skipping on a CPU: the order of the points, and the tree of boxes that a kernel walks (docs/skipping.md)."""

from array import array
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...codegen.cpu.layout import Layout, Processor
from ...codegen.cpu.source import CURVE_LANES, curve_source
from ...formulas.analysis.plan import Plan
from ...formulas.graph import COLUMN, Node
from ...formulas.reductions import Reduction
from ...formulas.skipping.coordinates import MOST_FEATURES, coordinates, ordering_vectors
from ..aten.evaluate import hoist
from ..ordering import COLUMN_KEY, KEY_BITS, within_blocks
from ..problem import Problem
from ..sparsity import BlockCSR
from .compiler import Kernel
from .projection import has_close_points, projected

_SAMPLE = 255  # columns, from which the grid is placed
_MOST_BITS = 24  # of one coordinate


class Order(NamedTuple):
    """For each batch, the points along the curve."""

    rows: Tensor
    columns: Tensor
    homes: Tensor  # for each ordered row, the place that it would have among the columns


def has_structure(plan: Plan, problem: Problem) -> bool:
    """A quick test of the first batch, which spares noise in many dimensions the ordering and the pilot."""
    _, column = _ordering_vectors(plan.reduction)
    return column.size <= MOST_FEATURES or has_close_points(hoist((column,), problem.tensors)[column][0])


def order(layout: Layout, processor: Processor, problem: Problem, csr: BlockCSR | None) -> Order:
    """The steps of a solve share it."""
    cached = problem.reuse.cached if problem.reuse else {}
    if layout not in cached:
        keys = _keys(_coordinates(layout, processor, problem), problem.rows, processor)
        if csr:
            keys[:, problem.rows :] |= COLUMN_KEY
            keys = within_blocks(keys, csr)
        rows, columns = (side.sort(stable=True) for side in keys.split([problem.rows, problem.columns], 1))
        cached[layout] = Order(rows.indices, columns.indices, torch.searchsorted(columns.values, rows.values))
    ordered: Order = cached[layout]
    return ordered


def tree(layout: Layout, inputs: list[Tensor], ordered: Order) -> tuple[list[Tensor], dict[str, Tensor | int]]:
    """The inputs with their columns in order, and the tree's `Arguments`."""
    batches, count = ordered.columns.shape
    inputs = [
        _in_order(tensor, ordered.columns) if node.axes == COLUMN else tensor
        for node, tensor in zip(layout.inputs, inputs, strict=True)
    ]
    of_columns = [tensor for node, tensor in zip(layout.inputs, inputs, strict=True) if node.axes == COLUMN]
    depth = (-(-count // layout.leaf) - 1).bit_length()
    # With the greatest values negated, every node has the least of its children's.
    ends = [_leaves(tensor, layout.leaf, depth) for tensor in of_columns]
    boxes = _levels(torch.cat([*(low for low, _ in ends), *(-high for _, high in ends)], -1))
    boxes[..., boxes.shape[-1] // 2 :].neg_()
    lowest_columns = _levels(_leaves(ordered.columns.view(batches, count, 1), layout.leaf, depth)[0])
    arrays = {"row_order": ordered.rows, "column_order": ordered.columns, "homes": ordered.homes}
    return inputs, {"depth": depth, "boxes": boxes, "lowest_columns": lowest_columns, **arrays}


@lru_cache(maxsize=1024)
def _ordering_vectors(reduction: Reduction) -> tuple[Node, Node]:
    found = coordinates(reduction, may_project=True)
    assert not isinstance(found, str), found
    return ordering_vectors(found)


def _coordinates(layout: Layout, processor: Processor, problem: Problem) -> Tensor:
    """For each batch, the rows and then the columns, with up to MOST_FEATURES coordinates."""
    sides = hoist(_ordering_vectors(layout.reduction), problem.tensors).values()
    rows, columns = (side.expand(problem.batches, -1, -1) for side in sides)
    if rows.shape[-1] <= MOST_FEATURES:
        return torch.cat([rows, columns], 1)
    return torch.stack([projected(*batch, processor) for batch in zip(rows, columns, strict=True)])


def _keys(points: Tensor, rows: int, processor: Processor) -> Tensor:
    """Each point's place on a Hilbert curve. Far points crowd towards the cube's faces, so outliers do no harm."""
    batches, count, features = points.shape
    bits = min(KEY_BITS // features, _MOST_BITS)
    sample = points[:, rows :: -(-(count - rows) // _SAMPLE)].nan_to_num(0, 0, 0)
    centre = sample.median(1, keepdim=True).values
    distances = (sample - centre).abs().amax(2, keepdim=True)
    scale = 4 * distances.masked_fill_(distances == 0, torch.nan).nanmedian(1, keepdim=True).values.nan_to_num(1)
    shares = points.sub_(centre).div_(points.abs().add_(scale)).nan_to_num_(1)
    vectors = -(-batches * count // CURVE_LANES)
    cells = points.new_zeros((features, vectors * CURVE_LANES), dtype=torch.int32)
    cells[:, : batches * count] = shares.add_(1).mul_(2 ** (bits - 1)).clamp_(0, 2**bits - 1).flatten(0, 1).T
    keys = points.new_empty(vectors * CURVE_LANES, dtype=torch.int64)
    words = array("q", (vectors, cells.data_ptr()))
    kernel = _curve(features, bits, processor)
    kernel.run(words.buffer_info()[0], keys.data_ptr())
    return keys[: batches * count].view(batches, count)


@lru_cache(maxsize=16)
def _curve(features: int, bits: int, processor: Processor) -> Kernel:
    return Kernel(curve_source(features, bits), processor)


def _in_order(tensor: Tensor, columns: Tensor) -> Tensor:
    batches, count = columns.shape
    if len(tensor) > 1:
        columns = columns + count * torch.arange(batches, device=columns.device)[:, None]
    return tensor.flatten(0, 1).index_select(0, columns.flatten()).view(batches, count, -1)


def _leaves(tensor: Tensor, leaf: int, depth: int) -> tuple[Tensor, Tensor]:
    """The least and the greatest of each leaf's features, or NaN. The last leaf stands for those that do not exist."""
    whole = (tensor.shape[1] - 1) // leaf
    body, last = torch.unflatten(tensor[:, : whole * leaf], 1, (whole, leaf)), tensor[:, whole * leaf :]
    low, high = (
        torch.cat([extreme(body, 2), extreme(last, 1, True).expand(-1, (1 << depth) - whole, -1)], 1)
        for extreme in (torch.amin, torch.amax)
    )
    return low, high


def _levels(leaves: Tensor) -> Tensor:
    """All the nodes by their numbers, each with the least of its children's values."""
    count = leaves.shape[1]
    nodes = torch.cat([leaves, leaves], 1)
    while count := count // 2:
        children = nodes[:, 2 * count : 4 * count]
        nodes[:, count : 2 * count] = torch.minimum(children[:, ::2], children[:, 1::2])
    return nodes
