"""The inputs of the kernel over the pairs: where they lie in a call's workspace, and the launches that fill it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...codegen.cuda.preparation import SAMPLED, THREADS, Output
from ..problem import Problem
from . import driver
from .driver import Function
from .kernels import Kernels, refreshing

_ALIGNMENT = 256
_MOST_POINTS = 2**31 - 2**12  # a kernel numbers rows and columns with 32 bits, and runs a block past the end


class _Workspace(NamedTuple):
    """All that depends on a problem's sizes alone."""

    size: int
    outputs: list[tuple[int, int]]  # the offset of each, and the bytes between its batches
    sides: list[int]  # the fields of the structs `Side` (kernels/prepare.cuh)
    launches: list[tuple[Function, int]]  # with their blocks
    variables: list[int]  # that the preparation reads, and then those that serve as they lie
    operands: list[int]  # where each one's fields are among those of the outputs and the variables; -2 for none


def prepared(kernels: Kernels, problem: Problem, stream: int) -> tuple[list[int], list[Tensor]]:
    """The operands' fields in the order of the kernel's arguments, and the memory that they point to."""
    tensors, (batches, rows, columns, *_) = problem.tensors, problem.spec
    is_batched = tuple(batches > 1 and tensor.shape[0] > 1 for tensor in tensors)
    like, reuse = tensors[0], problem.reuse
    scratch = reuse.cached.get(kernels) if reuse else None
    if reuse and scratch is not None:
        kernels = refreshing(kernels, reuse.changing, like.element_size(), like.device)
    workspace = _lay_out(kernels, batches, rows, columns, is_batched)
    if scratch is None:
        scratch = torch.empty(workspace.size, dtype=torch.uint8, device=like.device)
        if reuse:
            reuse.cached[kernels] = scratch
    return _fill(workspace, scratch, tensors, stream)


@lru_cache(maxsize=256)
def _lay_out(kernels: Kernels, batches: int, rows: int, columns: int, is_batched: tuple[bool, ...]) -> _Workspace:
    if max(rows, columns) > _MOST_POINTS:
        raise ValueError(f"a GPU reduction takes up to {_MOST_POINTS:,} points a side, not {(rows, columns)}")
    preparation = kernels.preparation
    sides, blocks = [], 0
    for axes, (side, points) in enumerate(zip(preparation.sides, (1, rows, columns, 1), strict=True)):
        own_batches = batches if any(is_batched[index] for index in side.variables) else 1
        padded = -(-points // side.tile) * side.tile
        sides.append((blocks, own_batches, points, padded))
        blocks += 0 if axes == SAMPLED else -(-own_batches * padded * side.lanes // THREADS)

    outputs, size = [], 0
    for output in preparation.outputs:
        _, own_batches, _, padded = sides[output.axes]
        outputs.append((size, padded * output.line_bytes * (own_batches > 1)))
        size += -(-own_batches * padded * output.line_bytes // _ALIGNMENT) * _ALIGNMENT

    warps = [sides[SAMPLED][1] * sum(node.size for node in level) for level in preparation.levels]
    launches = [(function, -(-32 * count // THREADS)) for function, count in zip(kernels.sample, warps, strict=True)]
    launches += [(kernels.prepare, blocks)] * (blocks > 0)
    lying = [operand for operand in preparation.operands if operand and not isinstance(operand, Output)]
    variables = list(dict.fromkeys([*preparation.variables, *lying]))
    arrays = [*preparation.outputs, *variables]
    operands = [-2 if operand is None else 2 * arrays.index(operand) for operand in preparation.operands]
    fields = [field for side in sides for field in side]
    return _Workspace(size, outputs, fields, launches, [node.data[0] for node in variables], operands)


def _fill(
    workspace: _Workspace, scratch: Tensor, tensors: Sequence[Tensor], stream: int
) -> tuple[list[int], list[Tensor]]:
    memory = [_as_it_lies(tensors[index]) for index in workspace.variables]
    base, fields = scratch.data_ptr(), list[int]()
    for offset, batch_bytes in workspace.outputs:
        fields += base + offset, batch_bytes
    for tensor in memory:
        batches = tensor.shape[0]
        fields += tensor.data_ptr(), 0 if batches == 1 else tensor.nbytes // batches
    arguments = driver.struct(workspace.sides + fields)
    for function, blocks in workspace.launches:
        function(blocks, 1, THREADS, arguments, stream)
    fields += 0, 0
    return [fields[place + k] for place in workspace.operands for k in (0, 1)], [*memory, scratch]


def _as_it_lies(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and not tensor.data_ptr() % 16 and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
