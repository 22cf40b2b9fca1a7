"""The grid and the tasks of a kernel over the pairs. They depend on sizes alone, and are cached."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from ..codegen.tiling import Tiling
from . import schedule
from .kernels import Kernels
from .schedule import Band, Interval, Schedule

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
    bands = schedule.dense(rows, columns, parts)
    if isinstance(geometry, Tiling) and plan.reduction.kind == "smallest" and not plan.keeps_one:
        bands = [band._replace(part=0) for band in bands]  # a filter's tasks share their rows' lists
    return of_bands(kernels, batches, rows, bands, device)


def of_bands(kernels: Kernels, batches: int, rows: int, bands: Sequence[Band], device: torch.device) -> Launch:
    threads, block_rows = _block(kernels, rows)
    is_by_rows = kernels.plan.reduction.kind != "smallest" or kernels.geometry.streamed_row_bytes > 0
    work = schedule.build(bands, block_rows, is_by_rows, device)
    job = [work.tasks.data_ptr(), work.intervals.data_ptr(), len(work.tasks), batches, rows]
    return Launch(work, job, (len(work.tasks) * batches, kernels.geometry.block_chunks, threads))


def _block(kernels: Kernels, rows: int) -> tuple[int, int]:
    """Its threads and its rows: no more teams than it takes."""
    geometry = kernels.geometry
    row_blocks = -(-rows // (geometry.teams * geometry.team_rows))
    teams = -(-rows // (row_blocks * geometry.team_rows))
    return geometry.threads(teams), teams * geometry.team_rows
