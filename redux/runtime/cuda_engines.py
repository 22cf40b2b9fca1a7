"""The compiled engines: the launch over the pairs, and the merge of its parts."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from . import driver, operands, schedule, states
from .kernels import Kernels
from .operands import Workspace
from .problem import Problem
from .schedule import Band, Schedule
from .states import State

_MOST_POINTS = 2**31 - 2**12  # a kernel numbers rows and columns with 32 bits, and runs a block past the end
_CACHED_ROW_BYTES = 2**24  # of the rows that concurrent blocks stream: a share of the second-level cache


class _Launch(NamedTuple):
    workspace: Workspace
    work: Schedule
    job: list[int]  # the fields of kernels/work.cuh's struct, up to the output
    grid: tuple[int, int, int]  # and the threads


def run(kernels: Kernels, problem: Problem, bands: Sequence[Band] | None = None) -> State:
    """Reduce over the pairs that `bands` lists, or over all of them."""
    tensors, batches, rows, columns, kept, _ = problem
    is_batched = tuple(batches > 1 and tensor.shape[0] > 1 for tensor in tensors)
    device = tensors[0].device
    with driver.Current(device) as stream:
        plan = _launch if bands is None else _launch.__wrapped__
        launch = plan(kernels, batches, rows, columns, kept, is_batched, device, stream, bands)
        inputs, memory = operands.prepare(launch.workspace, tensors, stream)
        output = _output(kernels, problem, launch.work.parts)
        arguments = driver.struct([*launch.job, output[0].data_ptr(), output[-1].data_ptr(), kept, *inputs])
        kernels.reduce(*launch.grid, arguments, stream)
        del memory  # the merge may take it
        return _merged(kernels, output, tensors[0].dtype)


@lru_cache(maxsize=256)
def _launch(
    kernels: Kernels,
    batches: int,
    rows: int,
    columns: int,
    kept: int,
    is_batched: tuple[bool, ...],
    device: torch.device,
    stream: int,  # a schedule belongs to the stream that it was copied on
    bands: Sequence[Band] | None,
) -> _Launch:
    if max(rows, columns) > _MOST_POINTS:
        raise ValueError(f"a GPU reduction takes up to {_MOST_POINTS:,} points a side, not {(rows, columns)}")
    geometry = kernels.geometry
    row_blocks = -(-rows // (geometry.teams * geometry.team_rows))
    teams = -(-rows // (row_blocks * geometry.team_rows))
    threads, block_rows = geometry.threads(teams), teams * geometry.team_rows
    if bands is None:
        blocks, concurrent = row_blocks * batches * geometry.block_chunks, kernels.reduce.concurrent_blocks(threads)
        # Each part writes its own state, and finds its own smallest values from nothing.
        overhead = 256 + 32 * geometry.chunk + 512 * kept
        least = min(concurrent * block_rows, rows * batches) * geometry.streamed_row_bytes // _CACHED_ROW_BYTES
        bands = schedule.dense(rows, columns, schedule.best_parts(blocks, columns, concurrent, overhead, least))
        bands = [schedule.ramped(band, kept) for band in bands] if kept and kernels.plan.products else bands
    work = schedule.build(bands, block_rows, device)
    job = [work.tasks.data_ptr(), work.intervals.data_ptr(), len(work.tasks), batches, rows]
    workspace = operands.lay_out(kernels, batches, rows, columns, is_batched)
    return _Launch(workspace, work, job, (len(work.tasks) * batches, geometry.block_chunks, threads))


def _output(kernels: Kernels, problem: Problem, parts: int) -> State:
    """A state for each part, with its features padded to whole chunks (kernels/reductions.cuh)."""
    reduction, geometry, like = kernels.plan.reduction, kernels.geometry, problem.tensors[0]
    lines = (parts, problem.batches, problem.rows) if parts > 1 else (problem.batches, problem.rows)
    width = geometry.chunks * geometry.chunk
    if reduction.kind == "smallest":
        shape = *lines, width, problem.kept
        return like.new_empty(shape), like.new_empty(shape, dtype=torch.int64)
    totals = like.new_empty((*lines, width), dtype=torch.float64 if geometry.total_bytes else None)
    if reduction.kind == "exp_sum":
        return totals, like.new_empty((*lines, geometry.chunks if reduction.value.size == 1 else width))
    return (totals,)


def _merged(kernels: Kernels, output: State, dtype: torch.dtype) -> State:
    reduction, factor = kernels.plan.reduction, kernels.plan.factor
    axis, blocks = -2 if reduction.kind == "smallest" else -1, factor.blocks if factor else 1
    widths = blocks * reduction.width, reduction.value.size
    state = tuple(t if t.shape[axis] == w else t.narrow(axis, 0, w) for t, w in zip(output, widths, strict=False))
    first, *rest = states.merge(reduction, state) if output[0].dim() + axis > 2 else state
    if blocks > 1:
        first = torch.unflatten(first, -1, (blocks, -1)).sum(-2)
    return first.to(dtype), *rest
