"""The inputs of the kernel over the pairs: its tables (codegen/tables.py), and the packed points."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..codegen.geometry import Geometry, WmmaGeometry
from ..codegen.preparation import THREADS, Side
from ..codegen.tables import Table
from ..formulas.graph import Node
from .driver import Function
from .evaluate import hoist_parameters
from .kernels import Kernels
from .problem import Problem


class Operand(NamedTuple):
    """The struct of kernels/memory.cuh. It keeps its memory alive."""

    data: Tensor | None = None
    batch_bytes: int = 0


def fields(operands: list[Operand]) -> list[int]:
    return [field for data, stride in operands for field in (0 if data is None else data.data_ptr(), stride)]


def prepare(kernels: Kernels, problem: Problem, stream: torch.cuda.Stream) -> list[Operand]:
    """In the order of the kernel's arguments."""
    geometry, preparation = kernels.geometry, kernels.preparation
    layouts = dict.fromkeys([preparation.parameters, *(tables.parameters for tables in geometry.tables)])
    values = hoist_parameters(tuple(node for layout in layouts for node in layout.inputs), problem.tensors)
    made = {layout: _parameters(layout, values) for layout in layouts}
    packed = []
    for side, function in zip(preparation.sides, kernels.prepare, strict=True):
        outputs = _prepare_side(side, function, made[preparation.parameters], geometry, problem, stream)
        made.update(zip(side.tables, outputs, strict=False))
        packed += outputs[len(side.tables) :]
    return [made.get(table) or _variable(table, problem) for tables in geometry.tables for table in tables] + packed


def _prepare_side(
    side: Side, function: Function, parameters: Operand, geometry: Geometry, problem: Problem, stream: torch.cuda.Stream
) -> list[Operand]:
    tensors = [problem.tensors[node.data[0]] for node in side.variables]
    inputs, points = [_as_it_lies(tensor) for tensor in tensors], tensors[0].shape[1]
    batches = problem.batches if any(operand.batch_bytes for operand in (parameters, *inputs)) else 1

    def lines(line_bytes: int, slack: int = 0) -> Operand:
        data = torch.empty((batches * points + slack) * line_bytes, dtype=torch.uint8, device=tensors[0].device)
        return Operand(data, 0 if batches == 1 else points * line_bytes)

    outputs = [lines(table.width * tensors[0].element_size()) for table in side.tables]
    if isinstance(geometry, WmmaGeometry):
        outputs.append(lines(geometry.line_bytes, slack=32 * geometry.rows))  # a warp loads all its rows, live or not
    blocks = -(-batches * points * side.lanes // THREADS)
    function((blocks, 1), [batches, points, *fields([parameters]), *fields(outputs)[::2], *fields(inputs)], stream)
    return outputs


def _parameters(layout: Table, values: dict[Node, Tensor]) -> Operand:
    parts = [values[node] for node in layout.inputs]
    if not parts:
        return Operand()
    if layout.is_one_input:
        return _as_it_lies(parts[0])
    batches = max(len(part) for part in parts)
    parts.append(parts[0].new_empty(1, 1, layout.width - sum(node.size for node in layout.inputs)))
    return _as_it_lies(torch.cat([part.expand(batches, 1, -1) for part in parts], 2))


def _variable(table: Table, problem: Problem) -> Operand:
    """A table that needs no copy: it is empty, or one of the caller's tensors."""
    return _as_it_lies(problem.tensors[table.inputs[0].data[0]]) if table.inputs else Operand()


def _as_it_lies(tensor: Tensor) -> Operand:
    if not tensor.is_contiguous() or tensor.data_ptr() % 16 or tensor.is_neg():
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return Operand(tensor, 0 if len(tensor) == 1 else tensor.nbytes // len(tensor))
