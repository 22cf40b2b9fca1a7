"""The inputs of the kernel over the pairs: where they lie in a call's workspace, and the launches that fill it."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...codegen.cuda.arguments import Operand, PrepareArguments, Side, Tables
from ...codegen.cuda.preparation import SAMPLED, THREADS, Array
from ...formulas.graph import Node
from ..problem import Problem
from .driver import Function, packed
from .kernels import Kernels, refreshing

_ALIGNMENT = 256
_MOST_POINTS = 2**31 - 2**12  # a kernel numbers rows and columns with 32 bits, and runs a block past the end


class _Workspace(NamedTuple):
    """The layout of a call's scratch memory, and the launches that fill it. They depend on the sizes alone."""

    size: int
    has_batches: bool
    outputs: list[tuple[int, int]]  # the offset of each, and the bytes between its batches
    sides: tuple[int, ...]  # the packed `Side` records
    launches: list[tuple[Function, int]]  # with their blocks
    variables: list[int]  # the numbers of those that the preparation reads, and then of those read in place
    # For each argument of the kernel over the pairs, by name: what picks its words from those of all the arrays.
    operands: dict[str, Callable[[list[int]], tuple[int, ...]]]


def prepared(kernels: Kernels, problem: Problem, stream: int) -> tuple[dict[str, Any], list[Tensor]]:
    """Launches the preparation. Returns the operands by their names as arguments, and the memory behind them."""
    tensors, spec = problem.tensors, problem.spec
    batched = () if spec.batches == 1 else tuple(n for n, tensor in enumerate(tensors) if tensor.shape[0] > 1)
    like, reuse = tensors[0], problem.reuse
    scratch = reuse.cached.get(kernels) if reuse else None
    if reuse and scratch is not None:
        kernels = refreshing(kernels, reuse.changing, like.element_size(), like.device)
    workspace = _lay_out(kernels, spec.batches, spec.rows, spec.columns, batched)
    if scratch is None:
        scratch = like.new_empty(workspace.size // spec.dtype.itemsize)
        if reuse:
            reuse.cached[kernels] = scratch
    return _fill(workspace, scratch, tensors, stream)


@lru_cache(maxsize=256)
def _lay_out(kernels: Kernels, batches: int, rows: int, columns: int, batched: tuple[int, ...]) -> _Workspace:
    if max(rows, columns) > _MOST_POINTS:
        raise ValueError(f"a GPU reduction takes up to {_MOST_POINTS:,} points a side, not {(rows, columns)}")
    preparation = kernels.preparation
    sides, blocks = [], 0
    for axes, (side, points) in enumerate(zip(preparation.sides, (1, rows, columns, 1), strict=True)):
        own_batches = batches if any(index in batched for index in side.variables) else 1
        padded = -(-points // side.tile) * side.tile
        sides.append(Side(first_block=blocks, batches=own_batches, points=points, padded=padded))
        blocks += 0 if axes == SAMPLED else -(-own_batches * padded * side.lanes // THREADS)

    outputs, size = [], 0
    for output in preparation.outputs:
        own_batches, padded = sides[output.axes].batches, sides[output.axes].padded
        outputs.append((size, padded * output.line_bytes * (own_batches > 1)))
        size += -(-own_batches * padded * output.line_bytes // _ALIGNMENT) * _ALIGNMENT

    warps = [sides[SAMPLED].batches * sum(node.size for node in level) for level in preparation.levels]
    launches = [(function, -(-32 * count // THREADS)) for function, count in zip(kernels.sample, warps, strict=True)]
    if blocks:
        launches.append((kernels.prepare, blocks))
    in_place = [array for own in preparation.tables.values() for array in own if isinstance(array, Node)]
    variables = list(dict.fromkeys([*preparation.variables, *in_place]))
    arrays = [*preparation.outputs, *variables, None]

    def indices(array: Array) -> Operand:
        return Operand(data=2 * arrays.index(array), batch_bytes=2 * arrays.index(array) + 1)

    operands: dict[str, Any] = {name: Tables(*map(indices, own)) for name, own in preparation.tables.items()}
    operands |= {name: indices(array) for name, array in preparation.packed.items()}
    return _Workspace(
        size=size,
        has_batches=bool(batched),
        outputs=outputs,
        sides=tuple(packed(sides, [])),
        launches=launches,
        variables=[node.data[0] for node in variables],
        operands={name: itemgetter(*packed(record, [])) for name, record in operands.items()},
    )


def _fill(
    workspace: _Workspace, scratch: Tensor, tensors: Sequence[Tensor], stream: int
) -> tuple[dict[str, Any], list[Tensor]]:
    memory = [_readable(tensors[index]) for index in workspace.variables]
    base = scratch.data_ptr()
    words: list[int] = []  # each array's address, and then the bytes between its batches
    for offset, batch_bytes in workspace.outputs:
        words += base + offset, batch_bytes
    for tensor in memory:
        is_shared = not workspace.has_batches or tensor.shape[0] == 1
        words += tensor.data_ptr(), 0 if is_shared else tensor.nbytes // tensor.shape[0]
    arguments = PrepareArguments(sides=workspace.sides, arrays=tuple(words))
    for function, blocks in workspace.launches:
        function(blocks, 1, THREADS, arguments, stream)
    words += 0, 0  # an empty array
    return {name: pick(words) for name, pick in workspace.operands.items()}, [*memory, scratch]


def _readable(tensor: Tensor) -> Tensor:
    """The tensor itself if a kernel can read it, and else a contiguous, aligned copy."""
    if tensor.is_contiguous() and not tensor.data_ptr() % 16 and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
