"""The grid and the tasks of a kernel over the pairs. They depend on sizes or a pattern alone, and are cached."""

from functools import lru_cache
from typing import NamedTuple

import torch

from ..codegen.tiling import Tiling
from . import schedule
from .bands import Bands
from .kernels import Kernels
from .schedule import Interval, Schedule

_CACHED_ROW_BYTES = 2**24  # of the rows that concurrent blocks stream: a share of the second-level cache


class Launch(NamedTuple):
    work: Schedule
    job: list[int]  # the fields of kernels/work.cuh's struct, up to the output
    grid: tuple[int, int, int]  # and the threads


@lru_cache(maxsize=1024)
def over(
    kernels: Kernels,
    batches: int,
    rows: int,
    columns: Interval,
    overhead: int,  # of a task, in columns
    device: torch.device,
    stream: int,  # a schedule belongs to the stream that it was copied on
) -> Launch:
    """All the rows against an interval of columns, in as many parts as fill the GPU."""
    geometry, plan = kernels.geometry, kernels.plan
    threads, block_rows = _block(kernels, rows)
    blocks = -(-rows // block_rows) * batches * geometry.block_chunks
    concurrent = kernels.reduce.concurrent_blocks(threads)
    least = min(concurrent * block_rows, rows * batches) * geometry.streamed_row_bytes // _CACHED_ROW_BYTES
    parts = schedule.best_parts(blocks, columns[1] - columns[0], concurrent, overhead, least)
    is_search = plan.reduction.kind == "smallest"
    is_filter = isinstance(geometry, Tiling) and is_search and not plan.keeps_one  # its tasks share their rows' lists
    is_by_rows = not is_search or geometry.streamed_row_bytes > 0
    work = schedule.dense(rows, block_rows, schedule.split(columns, parts), is_filter, is_by_rows, device)
    return _launch(kernels, work, batches, rows, threads)


def of_bands(kernels: Kernels, batches: int, bands: Bands, stream: int, overhead: int | None = None) -> Launch:
    """Blocks are as high as a typical band. A tiled engine's start where a team's packed rows do.

    With the `overhead` of a task, the bands are split into as many parts as balance the GPU.
    """
    key = kernels, batches, overhead, stream
    if key not in bands.derived:
        geometry = kernels.geometry
        alignment = geometry.team_rows if isinstance(geometry, Tiling) else 1
        threads, block_rows = _block(kernels, max(round(bands.typical_height), 1) + alignment // 2)
        concurrent, copies = kernels.reduce.concurrent_blocks(threads), batches * geometry.block_chunks
        parts = schedule.sparse_parts(bands, copies, block_rows, concurrent, overhead) if overhead else 1
        bands.derived[key] = schedule.sparse(bands, block_rows, alignment, parts), threads
    work, threads = bands.derived[key]
    return _launch(kernels, work, batches, int(bands.edges[-1]), threads)


def _launch(kernels: Kernels, work: Schedule, batches: int, rows: int, threads: int) -> Launch:
    job = [work.tasks.data_ptr(), work.intervals.data_ptr(), len(work.tasks), batches, rows]
    return Launch(work, job, (len(work.tasks) * batches, kernels.geometry.block_chunks, threads))


def _block(kernels: Kernels, rows: int) -> tuple[int, int]:
    """Its threads and its rows: no more teams than it takes."""
    geometry = kernels.geometry
    row_blocks = -(-rows // (geometry.teams * geometry.team_rows))
    teams = -(-rows // (row_blocks * geometry.team_rows))
    return geometry.threads(teams), teams * geometry.team_rows
