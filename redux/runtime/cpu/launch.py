"""Runs a reduction's kernel over a problem's tasks, which do not depend on the number of threads."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...codegen.cpu import search
from ...codegen.cpu.layout import Layout
from ...codegen.cpu.packet import Arguments
from ...codegen.cpu.processor import Processor
from ...codegen.cpu.source import reduction_source
from ...formulas.graph import COLUMN, ROW
from ..problem import Spec
from ..states import State
from ..tasks import SparseSchedule
from . import choice, threads
from .compiler import Kernel

_VISITED = Arguments._fields.index("visited")


class Launched(NamedTuple):
    output: State  # with an axis for the splits
    visited: int  # the leaves that a walk has visited


@lru_cache(maxsize=512)
def _compiled(layout: Layout, processor: Processor) -> tuple[Kernel, int]:
    text, scratch_bytes = reduction_source(layout)
    return Kernel(text, processor), scratch_bytes


def launch(
    layout: Layout,
    processor: Processor,
    spec: Spec,
    inputs: Sequence[Tensor],
    schedule: SparseSchedule,
    pairs: int,
    tree: dict[str, Tensor | int] | None = None,
    lists: State | None = None,
) -> Launched:
    """Compiles a layout's kernel if it is new, and runs it over the schedule's tasks.

    `inputs` are the layout's, and contiguous. `pairs` is the number that the tasks have, in all batches. A kernel that
    lists pairs counts them, unless `lists` has its entries and their starts (codegen/cpu/lists.py).
    """
    reduction = layout.reduction
    empty = partial(torch.empty, dtype=spec.dtype, device="cpu")
    lines = schedule.splits, spec.batches, spec.rows
    if layout.plan.lists_pairs:
        output: State = lists or (empty(lines, dtype=torch.int64),)
    elif reduction.kind == "smallest":
        shape = *lines, reduction.width, spec.k
        output = empty(shape), empty(shape, dtype=torch.int64)
    elif reduction.kind == "exp_sum":
        output = empty(*lines, reduction.width), empty(*lines, reduction.value.size)
    else:
        output = (empty(*lines, reduction.width),)
    count, lanes = schedule.tasks.shape[0], layout.type.lanes
    sizes = spec.batches, spec.rows, spec.columns, spec.k, count
    first = 0 if layout.plan.lists_pairs and not lists else output[0]
    arguments = [*Arguments(0, *sizes, schedule.tasks, schedule.intervals, first, output[-1], **(tree or {}))]
    for node, tensor in zip(layout.inputs, inputs, strict=True):
        batches, points, features = tensor.shape
        expected = spec.rows if node.axes == ROW else spec.columns if node.axes == COLUMN else 1
        assert (points, features, tensor.dtype) == (expected, node.size, spec.dtype), "a kernel checks no bounds"
        arguments += tensor, points * features if batches > 1 else 0

    kernel, scratch_bytes = _compiled(layout, processor)
    work = threads.Work(
        tasks=spec.batches * count,
        seconds=choice.seconds(layout.plan, spec, spec.batches * min(spec.rows, count * lanes), pairs),
        longest_seconds=choice.seconds(layout.plan, spec, lanes, lanes * spec.columns // schedule.splits),
        scratch_bytes=scratch_bytes + search.scratch_bytes(layout.type, reduction.width, spec.k),
    )
    return Launched(output, threads.run(kernel, arguments, work)[_VISITED])
