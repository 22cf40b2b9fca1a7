"""Runs a reduction's kernel over a problem's tasks, which do not depend on the number of threads."""

from collections.abc import Sequence
from functools import lru_cache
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

_HOST = torch.device("cpu")
_VISITED = Arguments._fields.index("visited")


class Launched(NamedTuple):
    output: State  # with an axis for the splits
    visited: int  # leaves


@lru_cache(maxsize=512)
def _compiled(layout: Layout, processor: Processor) -> tuple[Kernel, int]:
    text, scratch_bytes = reduction_source(layout)
    return Kernel(text, processor), scratch_bytes


class _Sizes(NamedTuple):
    """What a launch needs that does not depend on the data."""

    inputs: list[tuple[int, int]]  # points and features
    outputs: list[tuple[tuple[int, ...], torch.dtype]]
    work: threads.Work


def launch(
    layout: Layout,
    processor: Processor,
    spec: Spec,
    inputs: Sequence[Tensor],
    schedule: SparseSchedule,
    pairs: int,
    **tree: Tensor | int,
) -> Launched:
    """`inputs` are the layout's, and contiguous. `pairs` is the number that the tasks have, in all batches."""
    tasks, intervals, splits = schedule
    count = tasks.shape[0]
    sizes = _sizes(layout, processor, spec, count, splits, pairs)
    output = tuple([torch.empty(shape, dtype=dtype, device=_HOST) for shape, dtype in sizes.outputs])
    counts = spec.batches, spec.rows, spec.columns, spec.k, count
    arguments = [*Arguments(0, *counts, tasks, intervals, output[0], output[-1], **tree)]
    for tensor, expected in zip(inputs, sizes.inputs, strict=True):
        batches, points, features = tensor.shape
        assert (points, features) == expected and tensor.dtype == spec.dtype, "a kernel checks no bounds"
        arguments += tensor, points * features if batches > 1 else 0
    return Launched(output, threads.run(_compiled(layout, processor)[0], arguments, sizes.work)[_VISITED])


@lru_cache(maxsize=1024)
def _sizes(layout: Layout, processor: Processor, spec: Spec, count: int, splits: int, pairs: int) -> _Sizes:
    reduction, lanes, lines = layout.reduction, layout.type.lanes, (splits, spec.batches, spec.rows)
    outputs: list[tuple[tuple[int, ...], torch.dtype]]
    if reduction.kind == "smallest":
        outputs = [((*lines, reduction.width, spec.k), dtype) for dtype in (spec.dtype, torch.int64)]
    else:
        widths = (reduction.width, reduction.value.size) if reduction.kind == "exp_sum" else (reduction.width,)
        outputs = [((*lines, width), spec.dtype) for width in widths]
    points = {ROW: spec.rows, COLUMN: spec.columns}
    work = threads.Work(
        tasks=spec.batches * count,
        seconds=choice.seconds(layout.plan, spec, spec.batches * min(spec.rows, count * lanes), pairs),
        longest_seconds=choice.seconds(layout.plan, spec, lanes, lanes * spec.columns // splits),
        scratch_bytes=_compiled(layout, processor)[1] + search.scratch_bytes(layout.type, reduction.width, spec.k),
    )
    return _Sizes([(points.get(node.axes, 1), node.size) for node in layout.inputs], outputs, work)
