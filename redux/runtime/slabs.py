"""Runs a problem in slabs of its batches, rows and columns, where its points expand far beyond their data.

An outer product or a one-hot vector is hoisted like any other formula of one point, and so takes the tensor cores.
Slabs keep its tables in proportion to the inputs and the result.
"""

from collections.abc import Callable
from itertools import product

from ..formulas.reductions import Reduction
from ..formulas.variables import variables
from . import states
from .backend import Memory
from .problem import Chunk, Problem, slices
from .states import State

SLAB_BYTES = 2**26  # what a step may hold, however small its inputs are
_LEAST_POINTS = 32  # fewer would fill no tile


def slab_length(count: int, bytes_each: int, spare: int = 0) -> int | None:
    """How many of `count` items one slab takes, or None if it takes all. A traced program's symbols set no limit."""
    if type(count) is not int or type(bytes_each) is not int or type(spare) is not int:
        return None
    most = max((SLAB_BYTES + spare) // max(bytes_each, 1), 1)
    return -(-count // -(-count // most)) if count > most else None


def run(reduction: Reduction, problem: Problem, passes: list[list[Memory]], whole: Callable[[Problem], State]) -> State:
    """`passes` has the memory that `whole` would hold in each."""
    spec, nodes = problem.spec, variables(*reduction.terms)
    row, column = (int(max(sum(part[axis] for part in own) for own in passes)) for axis in (1, 2))
    result = spec.batches * spec.rows * reduction.width * max(spec.k, 1) * spec.dtype.itemsize
    spare = (result + sum(problem.tensors[node.data[0]].nbytes for node in nodes)) // 2
    batches = slab_length(spec.batches, spec.rows * row + spec.columns * column, spare)
    lengths = slab_length(spec.rows, row, spare), slab_length(spec.columns, column, spare)
    rows, columns = (length and max(length, _LEAST_POINTS) for length in lengths)
    if not (batches or rows or columns):
        return whole(problem)

    state = states.initial(reduction, problem)
    for own in product(slices(spec.batches, batches or spec.batches), slices(spec.rows, rows or spec.rows)):
        total = State()
        for chunk in (Chunk(*own, each) for each in slices(spec.columns, columns or spec.columns)):
            part = whole(problem.part(nodes, chunk))
            if reduction.kind == "sum" and total:
                total[0].add_(part[0].to(total[0].device))
            else:
                total = states.join(reduction, total, part, chunk.columns.start) if columns else part
        for tensor, found in zip(state, total, strict=True):
            tensor[own] = found.to(tensor.dtype)
    return state
