"""Runs a problem in slabs of its batches, rows and columns, where its tables would far exceed its data.

An outer product or a one-hot vector is hoisted like any other formula of one point, and so takes the tensor cores.
Slabs keep its tables in proportion to the inputs and the result.
"""

from collections.abc import Callable
from itertools import product

from ..formulas.analysis.expansions import expansions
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


def may_grow(reduction: Reduction, problem: Problem) -> bool:
    """Whether a point expands, or many batches share points that are packed anew about the centre of each."""
    if expansions(reduction.terms):
        return True
    if problem.batches == 1 or problem.reuse:
        return False
    tensors = (problem.tensors[node.data[0]] for node in variables(*reduction.terms))
    copies = problem.batches * sum(tensor.nbytes for tensor in tensors if len(tensor) == 1)
    return copies > SLAB_BYTES // 4 + _data_bytes(reduction, problem)


def _data_bytes(reduction: Reduction, problem: Problem) -> int:
    """The bytes of the inputs and of the result."""
    spec = problem.spec
    result = spec.batches * spec.rows * reduction.width * max(spec.k, 1) * spec.dtype.itemsize
    return result + sum(problem.tensors[node.data[0]].nbytes for node in variables(*reduction.terms))


def run(reduction: Reduction, problem: Problem, passes: list[list[Memory]], whole: Callable[[Problem], State]) -> State:
    """Calls `whole` on each slab, and merges the states. `passes` is the back end's `footprint` of the problem."""
    spec, csr = problem.spec, problem.csr()
    nodes = variables(*reduction.terms)
    row = int(max(sum(part.row for part in own) for own in passes))
    column = int(max(sum(part.column for part in own) for own in passes))
    spare = _data_bytes(reduction, problem) // 2
    batches = slab_length(spec.batches, spec.rows * row + spec.columns * column, spare)
    rows = columns = None
    if expansions(reduction.terms):
        lengths = slab_length(spec.rows, row, spare), slab_length(spec.columns, column, spare)
        rows, columns = (length and max(length, _LEAST_POINTS) for length in lengths)
    if not (batches or rows or columns):
        return whole(problem)

    state = states.initial(reduction, problem)
    for own in product(slices(spec.batches, batches or spec.batches), slices(spec.rows, rows or spec.rows)):
        span = csr.span(own[1]) if csr and (rows or columns) else slice(0, spec.columns)
        total = State()
        for chunk in (Chunk(*own, each) for each in slices(span.stop, columns or spec.columns, span.start)):
            part = whole(problem.part(nodes, chunk))
            if reduction.kind == "sum" and total:
                total[0].add_(part[0].to(total[0].device))
            elif columns or span.start:
                total = states.join(reduction, total, part, chunk.columns.start)
            else:
                total = part
        for tensor, found in zip(state, total, strict=True):
            tensor[own] = found.to(tensor.dtype)
    return state
