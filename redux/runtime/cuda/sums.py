"""Sums, and all that `direct` reduces: the launch over the pairs, and the merge of its splits."""

from typing import Any

import torch
from torch import Tensor

from ...codegen.cuda.arguments import DirectArguments, Interval, Output, RetakeArguments, TiledArguments
from ...codegen.cuda.tiling import Tiling
from .. import states
from ..problem import Problem, Spec
from ..sparsity import BlockCSR
from ..states import State
from . import driver, launches, operands
from .kernels import Kernels

_RETAKE_BLOCKS = _RETAKE_THREADS = 256  # kernels/retake.cuh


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
        return merged(kernels, output, spec.dtype)
    (total,) = merged(kernels, output[:1], spec.dtype)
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


def merged(kernels: Kernels, output: State, dtype: torch.dtype) -> State:
    """Cuts off the padding, merges the splits, and adds up the blocks of a second product's factor."""
    reduction, factor = kernels.plan.reduction, kernels.plan.factor
    axis = -2 if reduction.kind == "smallest" else -1
    blocks = factor.blocks if factor else 1
    widths = blocks * reduction.width, reduction.value.size
    state = tuple([t if t.shape[axis] == w else t.narrow(axis, 0, w) for t, w in zip(output, widths, strict=False)])
    first, *rest = states.merge(reduction, state) if output[0].dim() + axis > 2 else state
    if blocks > 1:
        first = torch.unflatten(first, -1, (blocks, -1)).sum(-2)
    return first if first.dtype == dtype else first.float(), *rest
