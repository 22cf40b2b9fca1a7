"""The `direct` and `wmma` engines: a plan's kernel, its operands, its launch and the merge of its parts."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..codegen import geometry as geometries
from ..codegen.estimates import before_packing, scale
from ..codegen.geometry import Geometry, WmmaGeometry
from ..codegen.source import source
from ..formulas.graph import COLUMN, ROW, Node
from ..formulas.plan import Plan
from ..formulas.reductions import Reduction
from . import compiler, driver, operands, schedule, states
from .driver import Function
from .evaluate import evaluate, hoist
from .operands import Operand
from .problem import Problem
from .schedule import Band, Schedule
from .states import State

_MOST_POINTS = 2**31 - 2**12  # a kernel numbers rows and columns with 32 bits, and runs a block past the end


class Kernel(NamedTuple):
    geometry: Geometry
    reduce: Function
    pack: Function | None


def run(engine: str, plan: Plan, problem: Problem, bands: Sequence[Band] | None = None) -> State:
    """Reduce over the pairs that `bands` lists, or over all of them."""
    if max(problem.rows, problem.columns) > _MOST_POINTS:
        raise ValueError(f"a GPU reduction takes up to {_MOST_POINTS:,} points a side, not {problem[2:4]}")
    like = problem.tensors[0]
    with driver.current(like.device):
        kernel = _kernel(engine, plan, like.element_size(), like.device)
        geometry = kernel.geometry
        work = _dense(kernel, problem) if bands is None else schedule.build(bands, geometry.block_rows, like.device)
        inputs = _operands(kernel, plan, problem)
        output = _output(plan.reduction, geometry, problem, work.parts)
        job = work.tasks.data_ptr(), work.intervals.data_ptr(), len(work.tasks), problem.batches, problem.rows
        fields = [*job, output[0].data_ptr(), output[-1].data_ptr(), problem.kept]
        fields += [field for operand in inputs for field in operand.fields]
        kernel.reduce((len(work.tasks) * problem.batches, geometry.chunks), fields)
        del inputs
        return _merged(plan.reduction, output, like.dtype)


@lru_cache(maxsize=1024)
def _kernel(engine: str, plan: Plan, real_bytes: int, device: torch.device) -> Kernel:
    gpu = driver.gpu(device)
    geometry = geometries.wmma(plan, real_bytes, gpu) if engine == "wmma" else geometries.direct(plan, real_bytes)
    module = _module(source(plan, geometry, real_bytes), device)
    pack = Function(module, "pack", operands.PACK_THREADS, 0) if engine == "wmma" else None
    return Kernel(geometry, Function(module, "reduce", geometry.threads, geometry.shared_bytes), pack)


@cache
def _module(text: str, device: torch.device) -> int:
    return driver.load(compiler.cubin(text, driver.gpu(device).capability))


def _dense(kernel: Kernel, problem: Problem) -> Schedule:
    geometry = kernel.geometry
    blocks = -(-problem.rows // geometry.block_rows) * problem.batches * geometry.chunks
    overhead = 256 + 512 * problem.kept  # each part finds its own smallest values from nothing
    parts = schedule.best_parts(blocks, problem.columns, kernel.reduce.concurrent_blocks, overhead)
    return schedule.dense(problem.rows, problem.columns, parts, geometry.block_rows, torch.cuda.current_stream())


def _operands(kernel: Kernel, plan: Plan, problem: Problem) -> list[Operand]:
    """In the order of the kernel's arguments."""
    geometry = kernel.geometry
    tables, sides = list(geometry.exact), []
    if isinstance(geometry, WmmaGeometry):
        tables += geometry.estimate
        sides = [(ROW, [p.left for p in plan.products]), (COLUMN, [p.right for p in plan.products])]
    inputs = tuple(node for table in tables for node in table.inputs)
    ready = before_packing(inputs)
    values = hoist((*ready, *(node for _, nodes in sides for node in nodes)), problem.tensors)
    packed = [_pack(kernel, axes, nodes, values) for axes, nodes in sides]
    for node in {node for _, nodes in sides for node in nodes}.difference(ready):
        del values[node]
    values.update(zip(inputs, evaluate(inputs, values, problem.tensors[0]), strict=True))
    return [*(operands.table(table, values) for table in tables), *packed]


def _pack(kernel: Kernel, axes: int, nodes: list[Node], values: dict[Node, Tensor]) -> Operand:
    """Packs one side, and adds its scales to `values`."""
    assert isinstance(kernel.geometry, WmmaGeometry) and kernel.pack is not None
    operand, scales = operands.packed([values[node] for node in nodes], kernel.geometry, kernel.pack)
    values.update((scale(index, axes), value) for index, value in enumerate(scales))
    return operand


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
