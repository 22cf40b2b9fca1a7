"""Runs a kernel over a problem's tasks, on PyTorch's number of threads. The tasks do not depend on that number."""

from array import array
from collections.abc import Sequence
from functools import lru_cache, partial
from threading import Thread
from typing import NamedTuple

import torch
from torch import Tensor

from ...codegen.cpu import search
from ...codegen.cpu.layout import Layout, Processor
from ...codegen.cpu.packet import Arguments
from ...codegen.cpu.source import reduction_source
from ...formulas.graph import COLUMN, ROW
from ..problem import Spec
from ..states import State
from ..tasks import SparseSchedule
from .compiler import Kernel

_SECONDS_PER_THREAD = 3e-4  # less work does not pay for starting one
_LONG_SECONDS = 0.02  # beyond this estimate, the calling thread only waits, so that it can be interrupted
_WAKING_SECONDS = 0.1  # on Windows, Ctrl-C does not end a wait
_ALIGNMENT = 64


class Launched(NamedTuple):
    output: State  # with an axis for the splits
    visited: int  # leaves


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
    seconds: float,
    **tree: Tensor | int,
) -> Launched:
    """`inputs` are the layout's, and contiguous. `seconds` is a rough estimate of the time on one thread."""
    reduction, empty = layout.reduction, partial(torch.empty, dtype=spec.dtype, device="cpu")
    lines = schedule.splits, spec.batches, spec.rows
    if reduction.kind == "smallest":
        shape = *lines, reduction.width, spec.k
        output: State = empty(shape), empty(shape, dtype=torch.int64)
    else:
        widths = (reduction.width, reduction.value.size)[: 1 + (reduction.kind == "exp_sum")]
        output = tuple(empty((*lines, width)) for width in widths)
    count = len(schedule.tasks)
    sizes = 0, 0, 0, spec.batches, spec.rows, spec.columns, spec.k, count
    arguments = Arguments(*sizes, schedule.tasks, schedule.intervals, output[0], output[-1], **tree)
    words = array("q", [each if isinstance(each, int) else each.data_ptr() for each in arguments])
    for node, tensor in zip(layout.inputs, inputs, strict=True):
        points = spec.rows if node.axes == ROW else spec.columns if node.axes == COLUMN else 1
        assert tensor.shape[1:] == (points, node.size) and tensor.dtype == spec.dtype, "a kernel checks no bounds"
        words.extend((tensor.data_ptr(), tensor.shape[1] * tensor.shape[2] if tensor.shape[0] > 1 else 0))

    kernel, scratch_bytes = _compiled(layout, processor)
    scratch_bytes += search.scratch_bytes(layout.type, reduction.width, spec.k) + _ALIGNMENT
    threads = min(torch.get_num_threads(), spec.batches * count, 1 + int(seconds / _SECONDS_PER_THREAD))
    scratch = [empty(scratch_bytes, dtype=torch.uint8) for _ in range(threads)]

    def work(memory: Tensor, *held: object) -> None:
        """A thread holds all that the kernel reads, since an interrupt may end this call before it."""
        kernel.run(words.buffer_info()[0], -(-memory.data_ptr() // _ALIGNMENT) * _ALIGNMENT)

    own = [] if seconds > _LONG_SECONDS * threads else [scratch.pop()]
    helpers = [Thread(target=work, args=(memory, arguments, inputs)) for memory in scratch]
    try:
        for helper in helpers:
            helper.start()
        for memory in own:
            work(memory)
        for helper in helpers:
            while helper.is_alive():
                helper.join(_WAKING_SECONDS)
    finally:
        words[Arguments._fields.index("is_stopped")] = 1
    return Launched(output, words[Arguments._fields.index("visited")])
