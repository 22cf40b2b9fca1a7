"""Hoisted values in the layouts that the kernels read: tables (codegen/tables.py) and packed points."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..codegen.geometry import WmmaGeometry
from ..codegen.tables import Table
from ..formulas.graph import Node
from .driver import Function

PACK_THREADS = 256


class Operand(NamedTuple):
    """The struct of kernels/memory.cuh. It keeps its memory alive."""

    data: Tensor | None
    batch_bytes: int = 0

    @property
    def fields(self) -> tuple[int, int]:
        return 0 if self.data is None else self.data.data_ptr(), self.batch_bytes


def table(layout: Table, values: Mapping[Node, Tensor]) -> Operand:
    parts = [values[node] for node in layout.inputs]
    if not parts:
        return Operand(None)
    first, batches = parts[0], max(len(part) for part in parts)
    points = first.shape[1]
    if layout.access != "Transposed" and first.shape[2] == layout.width and _is_plain(first):
        data = first
    else:
        if layout.access == "Transposed":
            data = first.new_empty(batches, layout.width, points).mT
        else:
            data = first.new_empty(batches, points, layout.width)
        for part, offset in zip(parts, layout.offsets, strict=True):
            data.narrow(2, offset, part.shape[2]).copy_(part)
    return Operand(data, 0 if batches == 1 else points * layout.width * data.element_size())


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and not tensor.is_neg()


def packed(sides: Sequence[Tensor], geometry: WmmaGeometry, pack: Function) -> tuple[Operand, list[Tensor]]:
    """One side of every product, packed into shared lines (kernels/pack.cuh), and each product's scales."""
    batches, points = max(len(side) for side in sides), sides[0].shape[1]
    count, slack = batches * points, 32 * geometry.rows  # a warp loads all its rows, live or not
    data = torch.empty(count + slack, geometry.line_bytes, dtype=torch.uint8, device=sides[0].device)
    steps, scales = geometry.first_steps, []
    for side, first, end in zip(sides, steps, steps[1:], strict=False):
        side, scale = side.expand(batches, -1, -1).resolve_neg().contiguous(), side.new_empty(batches, points, 1)
        start = data.data_ptr() + first * geometry.line_bytes // steps[-1]
        blocks = -(-count * 32 // PACK_THREADS)
        pack((blocks, 1), (side.data_ptr(), start, scale.data_ptr(), count, side.shape[2], end - first))
        scales.append(scale)
    return Operand(data, 0 if batches == 1 else points * geometry.line_bytes), scales
