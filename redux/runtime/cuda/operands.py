"""The inputs of the kernel over the pairs: where they lie in a call's workspace, and the launches that fill it."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...codegen.cuda.arguments import CellOrder, Operand, PrepareArguments, Side, Tables
from ...codegen.cuda.preparation import SAMPLED, THREADS, VISITING, Array, Preparation
from ...codegen.cuda.tables import PIECE_BYTES
from ...formulas.graph import ROW, Node
from ..problem import Problem, Spec
from .driver import Function, Step, aligned, packed
from .kernels import Preparing, refreshing

_ROW_GROUP = 32  # a table of rows is padded to whole groups, which `Transposed` in kernels/memory.cuh interleaves
_MOST_POINTS = 2**31 - 2**12  # a kernel numbers rows and columns with 32 bits, and runs a block past the end


class Extent(NamedTuple):
    """Which points a preparation takes, where those are not simply all."""

    strides: tuple[int, int] = (1, 1)  # of a sample of the rows and the columns
    visiting_lines: int = 0  # of scratch memory, for the rows that blocks prepare for themselves


_WHOLE = Extent()
_NO_ORDER = tuple(packed(CellOrder(), []))


class Workspace(NamedTuple):
    """The layout of a call's scratch memory, and the launches that fill it. They depend on the sizes alone."""

    size: int
    has_visits: bool
    outputs: list[tuple[int, int]]  # the offset of each, and the bytes between its batches
    sides: tuple[int, ...]  # the packed `Side` records
    launches: list[tuple[Function, int]]  # with their blocks
    variables: list[int]  # the numbers of those that the preparation reads, and then of those read in place
    batch_bytes: list[int]  # between the batches of each of those
    # For each argument of the kernel over the pairs, by name: what picks its words from those of all the arrays.
    operands: dict[str, Callable[[list[int]], tuple[int, ...]]]


def prepared(
    kernels: Preparing,
    problem: Problem,
    stream: int,
    order: Any = _NO_ORDER,
    extent: Extent = _WHOLE,
    superseded: Tensor | None = None,
) -> tuple[dict[str, Any], list[Tensor]]:
    """Launches the preparation. Returns the operands by their names as arguments, and the memory behind them.

    `order`, which is packed, and `superseded` are those of `PrepareArguments`. A kernel over cells also gets the
    operand "preparation", to prepare its rows by.
    """
    tensors, spec = problem.tensors, problem.spec
    like, reuse = tensors[0], problem.reuse
    scratch = reuse.cached.get(kernels) if reuse else None
    if reuse and scratch is not None:
        kernels = refreshing(kernels, reuse.changing, like.element_size(), like.device)
    workspace = lay_out(kernels, spec, batched(problem), extent)
    if scratch is None:
        scratch = like.new_empty(workspace.size // spec.dtype.itemsize)
        if reuse:
            reuse.cached[kernels] = scratch
    memory = [readable(tensors[index]) for index in workspace.variables]
    launches, operands = steps(workspace, scratch.data_ptr(), [each.data_ptr() for each in memory], order, superseded)
    for step in launches:
        step.run(stream)
    return operands, [*memory, scratch]


@lru_cache(maxsize=256)
def lay_out(kernels: Preparing, spec: Spec, batched: tuple[int, ...], extent: Extent = _WHOLE) -> Workspace:
    """The workspace of a problem whose variables with the numbers `batched` have a batch axis."""
    if max(sizes := (spec.rows, spec.columns)) > _MOST_POINTS:
        raise ValueError(f"a GPU reduction takes up to {_MOST_POINTS:,} points a side, not {sizes}")
    preparation = kernels.preparation
    counts = 1, spec.rows, spec.columns, preparation.statistics_lines, extent.visiting_lines  # the points of each side
    sides, blocks = _sides(preparation, spec.batches, batched, counts, extent.strides)
    outputs, size = _outputs(preparation, sides, counts)
    warps = [
        sides[SAMPLED].batches * counts[SAMPLED] * sum(node.size for node in level) for level in preparation.levels
    ]
    launches = [(function, -(-32 * count // THREADS)) for function, count in zip(kernels.sample, warps, strict=True)]
    if blocks:
        launches.append((kernels.prepare, blocks))
    in_place = [array for own in preparation.tables.values() for array in own if isinstance(array, Node)]
    variables = list(dict.fromkeys([*preparation.variables, *in_place]))
    return Workspace(
        size=size,
        has_visits=extent.visiting_lines > 0,
        outputs=outputs,
        sides=tuple(packed(sides, [])),
        launches=launches,
        variables=[node.data[0] for node in variables],
        batch_bytes=[
            counts[node.axes] * node.size * spec.dtype.itemsize if node.data[0] in batched else 0 for node in variables
        ],
        operands=_pickers(preparation, [*preparation.outputs, *variables, None]),
    )


def _sides(
    preparation: Preparation, batches: int, batched: tuple[int, ...], counts: Sequence[int], strides: tuple[int, int]
) -> tuple[list[Side], int]:
    """A `Side` for each of the preparation's, and the thread blocks that the kernel `prepare` takes for them all."""
    sides = []
    blocks = 0
    for axes, (side, points, stride) in enumerate(zip(preparation.sides, counts, (1, *strides, 1, 1), strict=True)):
        is_batched = preparation.numbering == "BY_CELLS" or any(index in batched for index in side.variables)
        own_batches = batches if is_batched and axes != VISITING else 1
        padded = -(-points // side.tile) * side.tile // stride
        sides.append(Side(first_block=blocks, batches=own_batches, points=points, padded=padded, stride=stride))
        if axes not in (SAMPLED, VISITING):
            blocks += -(-own_batches * padded * side.lanes // THREADS)
    return sides, blocks


def _outputs(preparation: Preparation, sides: list[Side], counts: Sequence[int]) -> tuple[list[tuple[int, int]], int]:
    """Each output's offset and the bytes between its batches; and the bytes of them all."""
    outputs = []
    size = 0
    for output in preparation.outputs:
        side = sides[output.axes]
        lines = max(side.padded, counts[output.axes])
        if output.axes in (ROW, VISITING):
            lines += -lines % _ROW_GROUP
        outputs.append((size, lines * output.line_bytes if side.batches > 1 else 0))
        size += aligned(side.batches * lines * output.line_bytes)
    return outputs, size


def _pickers(preparation: Preparation, arrays: list[Array]) -> dict[str, Callable[[list[int]], tuple[int, ...]]]:
    """For `Workspace.operands`. Array n has word 2 n for its address, and the next for the bytes between batches."""

    def indices(array: Array) -> Operand:
        return Operand(data=2 * arrays.index(array), batch_bytes=2 * arrays.index(array) + 1)

    records: dict[str, Any] = {name: Tables(*map(indices, own)) for name, own in preparation.tables.items()}
    records |= {name: indices(array) for name, array in preparation.packed.items()}
    return {name: itemgetter(*packed(record, [])) for name, record in records.items()}


def steps(
    workspace: Workspace,
    scratch: int,
    variables: Sequence[int],
    order: Any = _NO_ORDER,
    superseded: Tensor | None = None,
) -> tuple[list[Step], dict[str, Any]]:
    """The launches that fill a workspace at this address, from the variables at theirs; and the operands."""
    words: list[int] = []  # each array's address, and then the bytes between its batches
    for offset, batch_bytes in workspace.outputs:
        words += scratch + offset, batch_bytes
    for each in zip(variables, workspace.batch_bytes, strict=True):
        words += each
    arguments = PrepareArguments(workspace.sides, order, superseded, tuple(words))
    words += 0, 0  # an empty array
    operands: dict[str, Any] = {name: pick(words) for name, pick in workspace.operands.items()}
    if workspace.has_visits:
        operands["preparation"] = arguments
    return [Step(function, blocks, 1, THREADS, arguments) for function, blocks in workspace.launches], operands


def batched(problem: Problem) -> tuple[int, ...]:
    """The numbers of the variables that have a batch axis."""
    return () if problem.batches == 1 else tuple(n for n, tensor in enumerate(problem.tensors) if len(tensor) > 1)


def readable(tensor: Tensor) -> Tensor:
    """The tensor itself if a kernel can read it, and else a contiguous, aligned copy."""
    if tensor.is_contiguous() and not tensor.data_ptr() % PIECE_BYTES and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
