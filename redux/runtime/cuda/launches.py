"""The grid and the tasks of a kernel over the pairs. They depend on sizes or a pattern alone.

A dense launch keeps no memory on the GPU between calls: a CUDA graph could outlive it, or own it.
"""

from functools import lru_cache
from typing import NamedTuple

import torch

from ...codegen.cuda.tiling import Tiling
from ..sparsity import BlockCSR
from . import driver, schedule
from .kernels import Kernels, scheduling
from .schedule import Dense, Interval, Schedule

_CACHED_ROW_BYTES = 2**24  # of the rows that concurrent blocks stream: a share of the second-level cache
_MOST_CHUNKS = 2**16 - 1  # a grid's y axis
_SCHEDULE_THREADS = 256


class Launch(NamedTuple):
    splits: int  # of the output
    schedule: list[int]  # the fields of kernels/tasks.cuh's struct, up to the output
    grid: tuple[int, int, int]  # and the threads
    memory: object  # that the job points to


def over(
    kernels: Kernels, batches: int, rows: int, columns: Interval, overhead: int, device: torch.device, stream: int
) -> Launch:
    """All the rows against an interval of columns, in as many parts as fill the GPU.

    A task costs as much as `overhead` further columns.
    """
    work, grid = _dense(kernels, batches, rows, columns, overhead)
    count = work.row_blocks * work.splits
    memory = torch.empty(4 * (count + work.splits), dtype=torch.int32, device=device)
    tasks = memory.data_ptr()
    scheduling(device)(-(-count // _SCHEDULE_THREADS), 1, _SCHEDULE_THREADS, driver.struct((tasks, *work)), stream)
    return Launch(1 if work.is_shared else work.splits, [tasks, tasks + 16 * count, count, batches, rows], grid, memory)


@lru_cache(maxsize=1024)
def _dense(
    kernels: Kernels, batches: int, rows: int, columns: Interval, overhead: int
) -> tuple[Dense, tuple[int, int, int]]:
    geometry, plan = kernels.geometry, kernels.plan
    threads, block_rows = _block(kernels, rows)
    blocks = -(-rows // block_rows) * batches * geometry.block_chunks
    concurrent = kernels.reduce.concurrent_blocks(threads)
    least = min(concurrent * block_rows, rows * batches) * geometry.streamed_row_bytes // _CACHED_ROW_BYTES
    splits = schedule.best_splits(blocks, columns[1] - columns[0], concurrent, overhead, least)
    is_search = plan.reduction.kind == "smallest"
    is_filter = isinstance(geometry, Tiling) and is_search and not plan.keeps_one  # its tasks share their rows' lists
    is_by_rows = not is_search or geometry.streamed_row_bytes > 0
    work = schedule.dense(rows, block_rows, columns, splits, is_filter, is_by_rows)
    return work, _grid(kernels, work.row_blocks * work.splits * batches, threads)


def of_csr(kernels: Kernels, batches: int, csr: BlockCSR, overhead: int | None = None) -> Launch:
    """Blocks are as high as a typical band. A tiled engine's start where a warpgroup's packed rows do.

    With the `overhead` of a task, the bands are split into as many parts as balance the GPU.
    """
    work, threads = csr.derived(_sparse, kernels, batches, overhead)
    job = [work.tasks.data_ptr(), work.intervals.data_ptr(), len(work.tasks), batches, int(csr.edges[-1])]
    return Launch(work.splits, job, _grid(kernels, len(work.tasks) * batches, threads), work)


def _sparse(csr: BlockCSR, kernels: Kernels, batches: int, overhead: int | None) -> tuple[Schedule, int]:
    geometry = kernels.geometry
    alignment = geometry.rows_per_group if isinstance(geometry, Tiling) else 1
    threads, block_rows = _block(kernels, max(round(csr.typical_height), 1) + alignment // 2)
    concurrent, copies = kernels.reduce.concurrent_blocks(threads), batches * geometry.block_chunks
    splits = schedule.sparse_splits(csr, copies, block_rows, concurrent, overhead) if overhead else 1
    return schedule.sparse(csr, block_rows, alignment, splits), threads


def _grid(kernels: Kernels, blocks: int, threads: int) -> tuple[int, int, int]:
    chunks, width = kernels.geometry.block_chunks, kernels.plan.reduction.width
    if chunks > _MOST_CHUNKS:
        raise ValueError(
            f"on a GPU, this result or gradient may have up to {_MOST_CHUNKS * width // chunks:,} features, "
            f"not {width:,}: split its variable, or use engine='torch'"
        )
    return blocks, chunks, threads


def _block(kernels: Kernels, rows: int) -> tuple[int, int]:
    """Its threads and its rows: no more thread groups than it takes."""
    geometry = kernels.geometry
    row_blocks = -(-rows // geometry.most_block_rows)
    groups = -(-rows // (row_blocks * geometry.rows_per_group))
    return geometry.threads(groups), groups * geometry.rows_per_group
