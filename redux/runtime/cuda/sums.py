"""A reduction in one launch over the pairs, and the merge of its splits: any sum, and a search on `direct`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...codegen.cuda.arguments import (
    MOST_RIDERS,
    BoundedArguments,
    CarrierArguments,
    DirectArguments,
    Interval,
    MergeArguments,
    Output,
    RetakeArguments,
    Schedule,
    TiledArguments,
)
from ...codegen.cuda.bounded import Bounded
from ...codegen.cuda.tiling import TABLES, Tiling
from ...codegen.terms import power_of_two
from .. import states
from ..problem import Problem, Spec
from ..sparsity import BlockCSR
from ..states import State
from . import driver, launches, operands, schedule
from .driver import Function, Step
from .kernels import Kernels, merging
from .launches import Launch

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
        overhead = schedule.task_overhead(kernels.geometry, spec.k)
        if csr is None:
            launch = launches.over(kernels, spec, Interval(0, spec.columns), overhead, like, stream, over_budget)
        else:
            launch = launches.of_csr(kernels, spec, csr, overhead)
        output = empty_output(kernels, problem, launch.splits)
        if kernels.riders:
            return _with_riders(kernels, problem, launch, output, inputs, stream)
        arguments = arguments_of(kernels, launch.schedule(spec, Output(output[0], output[-1], k=spec.k)), inputs)
        kernels.reduce(*launch.grid, arguments, stream, kernels.geometry.launch_bytes(spec.k))
        if kernels.retake is None:
            del memory  # the merge may take it
        return finished(kernels, arguments, output, spec, launch.splits, stream)


def _with_riders(
    kernels: Kernels, problem: Problem, launch: Launch, output: State, inputs: dict[str, Any], stream: int
) -> State:
    """The rest of `run` for a sum with riders: its result, followed by theirs."""
    spec = problem.spec

    def arguments_for(own: State, number: int | str) -> TiledArguments:
        tables = (inputs[f"{name}{number}"] for name in TABLES)
        packed = {name: inputs[name] for name in ("left", "right", "factor")}
        return TiledArguments(launch.schedule(spec, Output(own[0], own[-1], k=0)), *tables, **packed)

    outputs = [empty_output(rider, problem, launch.splits) for rider in kernels.riders]
    riders = [arguments_for(own, number) for number, own in enumerate(outputs)]
    arguments = arguments_for(output, "")
    filled = riders + riders[:1] * (MOST_RIDERS - len(riders))
    kernels.reduce(*launch.grid, CarrierArguments(arguments, tuple(driver.packed(filled, []))), stream)
    others = [merged(rider, own, spec, stream)[0] for rider, own in zip(kernels.riders, outputs, strict=True)]
    return (torch.cat([finished(kernels, arguments, output, spec, launch.splits, stream)[0], *others], -1),)


def arguments_of(kernels: Kernels, tasks: Schedule, inputs: dict[str, Any]) -> tuple[Any, ...]:
    """The record that this kind of kernel takes, from its tasks and its prepared operands."""
    if isinstance(kernels.geometry, Bounded):
        return BoundedArguments(DirectArguments(tasks, inputs["exact"]), inputs["bounded"])
    return (TiledArguments if isinstance(kernels.geometry, Tiling) else DirectArguments)(tasks, **inputs)


def finished(kernels: Kernels, arguments: Any, output: State, spec: Spec, splits: int, stream: int) -> State:
    """Merges the output of a launch with these arguments, and retakes the rows that have cancelled most."""
    state = merged(kernels, output, spec, stream)
    if kernels.retake:
        retaking_step(kernels.retake, spec, splits, arguments, state[0], row_stride(state[0], spec)).run(stream)
    return state


def retaking_step(retake: Function, spec: Spec, splits: int, arguments: Any, result: Tensor | int, stride: int) -> Step:
    blocks = min(spec.batches * spec.rows, _RETAKE_BLOCKS)
    return Step(retake, blocks, 1, _RETAKE_THREADS, RetakeArguments(arguments, result, stride, splits))


def row_stride(tensor: Tensor, spec: Spec) -> int:
    """The distance between the rows of a state's tensor, which run on evenly through its batches."""
    return tensor.stride(1 if spec.rows > 1 else 0)


def output_shapes(kernels: Kernels, spec: Spec, splits: int) -> list[tuple[torch.Size, torch.dtype]]:
    """A state for each split, with its features padded to whole chunks (kernels/reductions.cuh)."""
    reduction, geometry = kernels.plan.reduction, kernels.geometry
    lines = torch.Size((splits, spec.batches, spec.rows) if splits > 1 else (spec.batches, spec.rows))
    width = geometry.chunks * geometry.chunk
    if reduction.kind == "smallest":
        return [(torch.Size((*lines, width, spec.k)), dtype) for dtype in (spec.dtype, torch.int64)]
    totals = torch.Size((*lines, width)), torch.float64 if geometry.total_bytes else spec.dtype
    shifts = width if reduction.kind == "exp_sum" and reduction.value.size > 1 else geometry.chunks
    second = torch.Size((*lines, shifts))
    return [totals, (second, spec.dtype)] if reduction.kind == "exp_sum" or kernels.retake else [totals]


def empty_output(kernels: Kernels, problem: Problem, splits: int) -> State:
    like = problem.tensors[0]
    return tuple([like.new_empty(shape, dtype=dtype) for shape, dtype in output_shapes(kernels, problem.spec, splits)])


def state_shapes(kernels: Kernels, spec: Spec) -> list[tuple[int, ...]]:
    """The shapes of a sum's merged state."""
    reduction = kernels.plan.reduction
    widths = (reduction.width, reduction.value.size) if reduction.kind == "exp_sum" else (reduction.width,)
    return [(spec.batches, spec.rows, width) for width in widths]


def merged(kernels: Kernels, output: State, spec: Spec, stream: int) -> State:
    """Cuts off the padding, merges the splits, and adds up the blocks of a second product's factor."""
    reduction, factor, totals = kernels.plan.reduction, kernels.plan.factor, output[0]
    if reduction.kind == "smallest":
        state = tuple(
            [tensor[..., : reduction.width, :] if tensor.shape[-2] > reduction.width else tensor for tensor in output]
        )
        return states.merge(reduction, state) if totals.dim() > 4 else state
    shapes = state_shapes(kernels, spec)
    if totals.dim() == 3 and totals.dtype == spec.dtype and not (factor and factor.blocks > 1):
        return tuple(
            [own[..., : shape[-1]] if own.shape != shape else own for own, shape in zip(output, shapes, strict=False)]
        )
    state = tuple([totals.new_empty(shape, dtype=spec.dtype) for shape in shapes])
    merging_step(kernels, spec, len(totals) if totals.dim() > 3 else 1, output, state, totals.device).run(stream)
    return state


def merging_step(
    kernels: Kernels,
    spec: Spec,
    splits: int,
    output: Sequence[Tensor | int],
    state: Sequence[Tensor | int],
    device: torch.device,
) -> Step:
    """The launch that merges a sum's `output` into its `state`. Either holds tensors or their addresses."""
    reduction, factor = kernels.plan.reduction, kernels.plan.factor
    (totals, dtype), *others = output_shapes(kernels, spec, splits)
    lines, width = spec.batches * spec.rows, reduction.width
    lanes = power_of_two(min(splits // _SPLITS_PER_LANE, _BUSY_THREADS // (lines * width)), 32)
    shifts = (others[0][0][-1], reduction.value.size) if reduction.kind == "exp_sum" else (0, 0)
    sizes = splits, lines, totals[-1], factor.blocks if factor else 1, width, *shifts, lanes
    arguments = MergeArguments(output[0], output[-1], state[0], state[-1], dtype == torch.float64, *sizes)
    blocks = -(-lines * width * lanes // _MERGE_THREADS)
    return Step(merging(spec.dtype.itemsize, device), blocks, 1, _MERGE_THREADS, arguments)
