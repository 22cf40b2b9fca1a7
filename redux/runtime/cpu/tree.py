"""The tree of boxes that a CPU's kernel walks (docs/skipping.md)."""

from functools import lru_cache

import torch
from torch import Tensor

from ...codegen.cpu.boxes import Arguments, boxes_source
from ...codegen.cpu.builder import REALS
from ...codegen.cpu.layout import Layout
from ...codegen.cpu.processor import Processor
from ...formulas.graph import COLUMN
from . import threads
from .compiler import Kernel
from .ordering import Order

_HEIGHT = 5  # of the subtree that one task builds from the columns
_SECONDS_PER_COLUMN, _SECONDS_PER_FEATURE = 5e-9, 5e-10


def tree(
    layout: Layout, processor: Processor, inputs: list[Tensor], ordered: Order
) -> tuple[list[Tensor], dict[str, Tensor | int]]:
    """The inputs with their columns in order, and the tree's part of a reduction's `Arguments`."""
    batches, count = ordered.columns.shape
    depth, features = (-(-count // layout.leaf) - 1).bit_length(), layout.features(COLUMN)
    boxes = inputs[0].new_empty(batches, 2 << depth, 2 * features)
    lowest_columns = boxes.new_empty((batches, 2 << depth), dtype=torch.int32)
    ordered_inputs = list(inputs)
    words: list[Tensor | int] = []
    sizes = []
    for n, (node, tensor) in enumerate(zip(layout.inputs, inputs, strict=True)):
        if node.axes == COLUMN:
            assert tensor.shape[1:] == (count, node.size) and tensor.dtype == boxes.dtype, "a kernel checks no bounds"
            ordered_inputs[n] = tensor.new_empty(batches, count, node.size)
            words += tensor, count * node.size if len(tensor) > 1 else 0, ordered_inputs[n]
            sizes.append(node.size)

    kernel = _kernel(boxes.element_size(), tuple(sizes), layout.leaf, processor)
    seconds = batches * count * (_SECONDS_PER_COLUMN + features * _SECONDS_PER_FEATURE)
    for bottom, top in [(0, _HEIGHT), (_HEIGHT + 1, depth)] if depth > _HEIGHT else [(0, depth)]:
        arguments = Arguments(bottom, top, count, depth, ordered.columns, boxes, lowest_columns)
        threads.run(kernel, [*arguments, *words], threads.Work(batches << (depth - top), 0 if bottom else seconds))
    orders = {"row_order": ordered.rows, "column_order": ordered.columns, "homes": ordered.homes}
    return ordered_inputs, {"depth": depth, "boxes": boxes, "lowest_columns": lowest_columns, **orders}


@lru_cache(maxsize=128)
def _kernel(real_bytes: int, sizes: tuple[int, ...], leaf: int, processor: Processor) -> Kernel:
    return Kernel(boxes_source(REALS[real_bytes], sizes, leaf), processor)
