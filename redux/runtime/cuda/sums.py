"""Sums, and all that `direct` reduces: the launch over the pairs, and the merge of its splits."""

from typing import Any

import torch
from torch import Tensor

from ...codegen.cuda.arguments import DirectArguments, Interval, MergeArguments, Output, RetakeArguments, TiledArguments
from ...codegen.cuda.tiling import Tiling
from ...codegen.terms import power_of_two
from .. import states
from ..problem import Problem, Spec
from ..sparsity import BlockCSR
from ..states import State
from . import driver, launches, operands
from .kernels import Kernels, merging

_RETAKE_BLOCKS = _RETAKE_THREADS = 256  # kernels/retake.cuh
_MERGE_THREADS = 256
_SPLITS_PER_LANE, _BUSY_THREADS = 4, 2**17  # lanes share the splits of an entry until so many threads have work


def run(kernels: Kernels, problem: Problem, csr: BlockCSR | None, over_budget: Tensor | None = None) -> State:
    """Reduce over the pairs that `csr` lists, or over all of them; but over none if `over_budget` is negative."""
    spec = problem.spec
    like = problem.tensors[0]
    # A solve's later steps reuse the first one's operands, and a walk's pilot may then judge otherwise.
    superseded = None if problem.reuse else over_budget
    with driver.Current(like.device) as stream:
        inputs, memory = operands.prepared(kernels.preparing, problem, stream, superseded=superseded)
        overhead = task_overhead(kernels.geometry.chunk, spec.k)
        if csr is None:
            launch = launches.over(kernels, spec, Interval(0, spec.columns), overhead, like, stream, over_budget)
        else:
            launch = launches.of_csr(kernels, spec.batches, csr, overhead)
        output = empty_output(kernels, problem, launch.splits)
        record: Any = TiledArguments if isinstance(kernels.geometry, Tiling) else DirectArguments
        arguments = record(schedule=launch.schedule(spec, Output(output[0], output[-1], k=spec.k)), **inputs)
        kernels.reduce(*launch.grid, arguments, stream)
        if kernels.retake is None:
            del memory  # the merge may take it
        return finished(kernels, arguments, output, spec, launch.splits, stream)


def finished(kernels: Kernels, arguments: Any, output: State, spec: Spec, splits: int, stream: int) -> State:
    """Merges the output of a launch with these arguments, and retakes the rows that have cancelled most."""
    if kernels.retake is None:
        return merged(kernels, output, spec, stream)
    (total,) = merged(kernels, output[:1], spec, stream)
    retaking = RetakeArguments(base=arguments, result=total, stride=row_stride(total, spec), splits=splits)
    kernels.retake(min(spec.batches * spec.rows, _RETAKE_BLOCKS), 1, _RETAKE_THREADS, retaking, stream)
    return (total,)


def row_stride(tensor: Tensor, spec: Spec) -> int:
    """The distance between the rows of a state's tensor, which run on evenly through its batches."""
    return tensor.stride(1 if spec.rows > 1 else 0)


def task_overhead(chunk: int, k: int) -> int:
    """A task's fixed cost, in columns: it writes its own state, and finds its own smallest values from nothing."""
    return 256 + 32 * chunk + 512 * k


def empty_output(kernels: Kernels, problem: Problem, splits: int) -> State:
    """An empty state for each split, with its features padded to whole chunks (kernels/reductions.cuh)."""
    reduction, geometry = kernels.plan.reduction, kernels.geometry
    like = problem.tensors[0]
    lines = (splits, problem.batches, problem.rows) if splits > 1 else (problem.batches, problem.rows)
    width = geometry.chunks * geometry.chunk
    if reduction.kind == "smallest":
        shape = *lines, width, problem.spec.k
        return like.new_empty(shape), like.new_empty(shape, dtype=torch.int64)
    totals = like.new_empty((*lines, width), dtype=torch.float64 if geometry.total_bytes else None)
    if reduction.kind == "exp_sum":
        return totals, like.new_empty((*lines, geometry.chunks if reduction.value.size == 1 else width))
    return (totals, like.new_empty((*lines, geometry.chunks))) if kernels.retake else (totals,)


def merged(kernels: Kernels, output: State, spec: Spec, stream: int) -> State:
    """Cuts off the padding, merges the splits, and adds up the blocks of a second product's factor."""
    reduction, factor = kernels.plan.reduction, kernels.plan.factor
    totals, width = output[0], reduction.width
    if reduction.kind == "smallest":
        state = tuple([tensor if tensor.shape[-2] == width else tensor.narrow(-2, 0, width) for tensor in output])
        return states.merge(reduction, state) if totals.dim() > 4 else state
    shape = totals.shape
    if len(output) == 1 and shape == (spec.batches, spec.rows, width) and totals.dtype == spec.dtype:
        return output
    lines, splits = spec.batches * spec.rows, shape[0] if len(shape) > 3 else 1
    shifts = reduction.value.size if len(output) > 1 else 0
    state = tuple(
        [totals.new_empty((spec.batches, spec.rows, size), dtype=spec.dtype) for size in (width, shifts) if size]
    )
    lanes = power_of_two(min(splits // _SPLITS_PER_LANE, _BUSY_THREADS // (lines * width)), 32)
    sizes = splits, lines, shape[-1], factor.blocks if factor else 1, width, output[-1].shape[-1], shifts, lanes
    arguments = MergeArguments(totals, output[-1], state[0], state[-1], totals.element_size() == 8, *sizes)
    blocks = -(-lines * width * lanes // _MERGE_THREADS)
    merging(spec.dtype.itemsize, totals.device)(blocks, 1, _MERGE_THREADS, arguments, stream)
    return state
