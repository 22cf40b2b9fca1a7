"""The grid and the tasks of a kernel over the pairs. They depend on sizes or a pattern alone.

A dense launch keeps no memory on the GPU between calls: a CUDA graph could outlive it, or own it.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...codegen.cuda.arguments import Interval, Output, Schedule, ScheduleArguments, Task
from ...codegen.cuda.tiling import Tiling
from ..problem import Spec
from ..sparsity import BlockCSR
from ..tasks import SparseSchedule, sparse_schedule
from . import patterns, schedule
from .driver import Step, packed
from .kernels import Kernels, scheduling

_CACHED_ROW_BYTES = 2**24  # the rows that concurrent blocks stream should fit in this much of the L2 cache
_SPLIT_BYTES = 2**27  # for the states of all the splits
_MOST_CHUNKS = 2**16 - 1  # the limit of a grid's y axis
_SCHEDULE_THREADS = 256


class Launch(NamedTuple):
    """The grid of a kernel over the pairs, and where its tasks lie on the device."""

    grid: tuple[int, int, int]  # the blocks along x and y, and the threads of each
    splits: int  # of the output
    task_count: int
    tasks: Tensor | int
    intervals: Tensor | int  # or their address, if they lie behind the tasks

    def schedule(self, spec: Spec, output: Output) -> Schedule:
        return Schedule(
            tasks=self.tasks,
            intervals=self.intervals,
            task_count=self.task_count,
            batches=spec.batches,
            rows=spec.rows,
            output=output,
        )


class Dense(NamedTuple):
    """A dense launch whose tasks are yet to be listed, in `words` of the device's memory."""

    launch: Launch
    schedule: Any  # a packed `DenseSchedule`
    task_words: int  # the size of the tasks, in words of 32 bits
    words: int  # the size of the tasks and the intervals behind them

    def at(self, address: int, device: torch.device, over_budget: Tensor | None = None) -> tuple[Step, Launch]:
        """The step that lists the tasks at this address, and the launch that reads them."""
        arguments = ScheduleArguments(self.schedule, address, over_budget)
        blocks = -(-self.launch.task_count // _SCHEDULE_THREADS)
        step = Step(scheduling(device), blocks, 1, _SCHEDULE_THREADS, arguments)
        return step, Launch(*self.launch[:3], address, address + 4 * self.task_words)


def over(
    kernels: Kernels,
    spec: Spec,
    columns: Interval,
    overhead: int,
    like: Tensor,
    stream: int,
    over_budget: Tensor | None = None,
) -> Launch:
    """All the rows against an interval of columns, in as many splits as fill the GPU.

    A task costs as much as `overhead` further columns. The tasks are listed on the device of `like`. They are empty
    if `over_budget` is negative there, since a walk then takes their place (skipping.py).
    """
    whole = dense(kernels, spec, columns, overhead)
    tasks = like.new_empty(whole.words)  # a real has at least the 32 bits of a word
    step, launch = whole.at(tasks.data_ptr(), like.device, over_budget)
    step.run(stream)
    return launch._replace(tasks=tasks)


@lru_cache(maxsize=1024)
def dense(kernels: Kernels, spec: Spec, columns: Interval, overhead: int) -> Dense:
    """The launch of all the rows against an interval of columns. `over` has the arguments."""
    batches, rows = spec.batches, spec.rows
    geometry, plan = kernels.geometry, kernels.plan
    is_search = plan.reduction.kind == "smallest"
    is_tiled = isinstance(geometry, Tiling)
    threads, block_rows = block(kernels, rows)
    concurrent = kernels.reduce.concurrent_blocks(threads, geometry.launch_bytes(spec.k))
    own = schedule.dense(
        rows,
        block_rows,
        columns,
        most_splits=_most_splits(kernels, spec, columns.end - columns.first, overhead, block_rows, concurrent),
        is_shared=is_tiled and is_search and not plan.keeps_one,  # a filter's tasks share lists
        is_by_rows=not is_search or geometry.streamed_row_bytes > 0,
        is_probed=isinstance(geometry, Tiling) and bool(geometry.reviewed),
        unit=schedule.split_unit(geometry, overhead),
    )
    is_light = geometry.chunks * geometry.chunk == 1 and not geometry.streamed_row_bytes  # so splits cost little
    if own.most_segments and is_light and batches == 1:
        own = schedule.tapered(own, concurrent)
    count = own.row_blocks * own.splits
    task_words = len(Task._fields) * count
    interval_words = len(Interval._fields) * 2 * (own.most_segments + 1) * own.splits
    launch = Launch(grid(kernels, count * batches, threads), 1 if own.is_shared else own.splits, count, 0, 0)
    return Dense(launch, tuple(packed(own, [])), task_words, task_words + interval_words)


def _most_splits(kernels: Kernels, spec: Spec, columns: int, overhead: int, block_rows: int, concurrent: int) -> int:
    """The splits of a dense launch of `concurrent` blocks at a time: as many as fill the GPU, if their states fit."""
    geometry, plan = kernels.geometry, kernels.plan
    if plan.bounds_above:  # splits would race for a row's seats
        return 1
    is_search = plan.reduction.kind == "smallest"
    is_tiled = isinstance(geometry, Tiling)
    lines = spec.batches * spec.rows
    blocks = -(-spec.rows // block_rows) * spec.batches * geometry.block_chunks
    least = min(concurrent * block_rows, lines) * geometry.streamed_row_bytes // _CACHED_ROW_BYTES
    unit = None if is_search else schedule.split_unit(geometry, overhead)
    drift = not is_search and not is_tiled
    splits = schedule.best_splits(blocks, columns, concurrent, overhead, least, unit, drift, plan.factor is not None)
    if is_search and is_tiled:  # a filter's splits have no states of their own
        return splits
    state_bytes = lines * geometry.chunks * geometry.chunk * (12 * spec.k or 8)
    return min(splits, max(_SPLIT_BYTES // state_bytes, least, 1))


def of_csr(kernels: Kernels, spec: Spec, csr: BlockCSR, overhead: int | None = None) -> Launch:
    """The pairs of a block-sparse pattern. Given the `overhead` of a task, its bands are split to balance the GPU."""
    batches = spec.batches
    (tasks, intervals, splits), threads = csr.derived(_sparse, kernels, batches, spec.k, overhead)
    return Launch(grid(kernels, tasks.shape[0] * batches, threads), splits, tasks.shape[0], tasks, intervals)


def _sparse(csr: BlockCSR, kernels: Kernels, batches: int, k: int, overhead: int | None) -> tuple[SparseSchedule, int]:
    """Blocks are as high as a typical band. Those of a tiled engine start where a warpgroup's packed rows do."""
    geometry = kernels.geometry
    alignment = geometry.rows_per_group if isinstance(geometry, Tiling) else 1
    threads, block_rows = block(kernels, max(round(csr.typical_height), 1) + alignment // 2)
    concurrent = kernels.reduce.concurrent_blocks(threads, geometry.launch_bytes(k))
    copies = batches * geometry.block_chunks
    splits = schedule.sparse_splits(csr, copies, block_rows, concurrent, overhead) if overhead else 1
    if splits == 1:
        return csr.derived(patterns.whole_bands, block_rows, alignment), threads
    return csr.derived(sparse_schedule, block_rows, alignment, splits), threads


def grid(kernels: Kernels, blocks: int, threads: int) -> tuple[int, int, int]:
    chunks, width = kernels.geometry.block_chunks, kernels.plan.reduction.width
    if chunks > _MOST_CHUNKS:
        raise ValueError(
            f"on a GPU, this result or gradient may have up to {_MOST_CHUNKS * width // chunks:,} features, "
            f"not {width:,}: split its variable, or use engine='torch'"
        )
    return blocks, chunks, threads


def block(kernels: Kernels, rows: int) -> tuple[int, int]:
    """The threads and the rows of a block, which has no more thread groups than these rows need."""
    geometry = kernels.geometry
    row_blocks = -(-rows // geometry.most_block_rows)
    groups = -(-rows // (row_blocks * geometry.rows_per_group))
    return geometry.threads(groups), groups * geometry.rows_per_group
