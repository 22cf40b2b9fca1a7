"""The `direct` and `wmma` engines: the launch over the pairs, and the merge of its parts."""

from collections.abc import Sequence

import torch

from ..codegen.geometry import Geometry
from ..formulas.plan import Plan
from ..formulas.reductions import Reduction
from . import driver, operands, schedule, states
from .kernels import Kernels, kernels
from .problem import Problem
from .schedule import Band, Schedule
from .states import State

_MOST_POINTS = 2**31 - 2**12  # a kernel numbers rows and columns with 32 bits, and runs a block past the end


def run(engine: str, plan: Plan, problem: Problem, bands: Sequence[Band] | None = None) -> State:
    """Reduce over the pairs that `bands` lists, or over all of them."""
    if max(problem.rows, problem.columns) > _MOST_POINTS:
        raise ValueError(f"a GPU reduction takes up to {_MOST_POINTS:,} points a side, not {problem[2:4]}")
    like = problem.tensors[0]
    with driver.current(like.device) as stream:
        loaded = kernels(engine, plan, like.element_size(), like.device)
        geometry = loaded.geometry
        inputs = operands.prepare(loaded, problem, stream)
        work = (
            _dense(loaded, problem, stream)
            if bands is None
            else schedule.build(bands, geometry.block_rows, like.device)
        )
        output = _output(plan.reduction, geometry, problem, work.parts)
        job = work.tasks.data_ptr(), work.intervals.data_ptr(), len(work.tasks), problem.batches, problem.rows
        fields = [*job, output[0].data_ptr(), output[-1].data_ptr(), problem.kept, *operands.fields(inputs)]
        loaded.reduce((len(work.tasks) * problem.batches, geometry.chunks), fields, stream)
        del inputs  # the merge may take their memory
        return _merged(plan.reduction, output, like.dtype)


def _dense(loaded: Kernels, problem: Problem, stream: torch.cuda.Stream) -> Schedule:
    geometry = loaded.geometry
    blocks = -(-problem.rows // geometry.block_rows) * problem.batches * geometry.chunks
    # Each part writes its own state, and finds its own smallest values from nothing.
    overhead = 256 + 32 * geometry.chunk + 512 * problem.kept
    parts = schedule.best_parts(blocks, problem.columns, loaded.reduce.concurrent_blocks, overhead)
    return schedule.dense(problem.rows, problem.columns, parts, geometry.block_rows, stream)


def _output(reduction: Reduction, geometry: Geometry, problem: Problem, parts: int) -> State:
    """A state for each part, with its features padded to whole chunks (kernels/reductions.cuh)."""
    like, lines, width = problem.tensors[0], (parts, problem.batches, problem.rows), geometry.chunks * geometry.chunk
    if reduction.kind == "smallest":
        shape = *lines, width, problem.kept
        return like.new_empty(shape), like.new_empty(shape, dtype=torch.int64)
    totals = like.new_empty(*lines, width, dtype=torch.float64)
    if reduction.kind == "exp_sum":
        return totals, like.new_empty(*lines, geometry.chunks if reduction.value.size == 1 else width)
    return (totals,)


def _merged(reduction: Reduction, output: State, dtype: torch.dtype) -> State:
    widths = reduction.width, reduction.value.size
    first, *rest = states.merge(reduction, tuple(t.narrow(3, 0, w) for t, w in zip(output, widths, strict=False)))
    return first.to(dtype, copy=True), *rest  # autograd forbids editing a view that a custom function returned
