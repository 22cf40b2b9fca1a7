"""The smallest values on a GPU: filters rule pairs out, and the rest are evaluated exactly (docs/neighbours.md).

A search goes down a cascade of filters. The rows that one cannot decide go on to the next, and at last to a scan.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...codegen.cuda.arguments import Candidate, Interval, Output, TiledArguments
from ...formulas.graph import ROW
from ...formulas.reductions import Reduction
from ...formulas.variables import variables
from ..backend import NO_CAPTURE, Pass
from ..devices import is_capturing
from ..problem import Problem
from ..sparsity import BlockCSR
from ..states import State
from . import cell_search, driver, launches, levels, operands, thresholds
from .cascade import is_scanned
from .cells import Attempt
from .kernels import kernels
from .ranking import TASK_OVERHEAD, Ranking

RowIndex = tuple[Tensor, Tensor]  # selects some rows of each batch


_MANY_ROWS = 2**17  # from here on, a search for k = 1 is sure to leave some rows with near ties
_EXPECTED = 64  # one row in so many is expected to have a near tie: twice the rate of noise in 128 dimensions


def run(reduction: Reduction, cascade: Sequence[Pass], problem: Problem) -> State:
    """A dense search. The first filter runs at any size, and an empty cascade is a scan."""
    with driver.Current(problem.tensors[0].device) as stream, torch.no_grad():
        return _search(reduction, cascade, problem, stream)


def within(cascade: Sequence[Pass], problem: Problem, csr: BlockCSR) -> State | None:
    """A block-sparse search, by the first filter that decides every row. None if none does."""
    with driver.Current(problem.tensors[0].device) as stream, torch.no_grad():
        for step in cascade:
            state, undecided = _filtered([step], problem, stream, csr)
            if undecided is None or not any(_longest([undecided])):
                return state
    return None


def _filtered(
    cascade: Sequence[Pass], problem: Problem, stream: int, csr: BlockCSR | None = None
) -> tuple[State, Tensor | None]:
    """The state by the first filter of a cascade, and the undecided rows if there can be any."""
    step = cascade[0]
    if step.has_seats or problem.spec.has_ceilings:
        capacity = min(levels.capacity_of(problem, problem.batches * problem.rows), problem.columns)
        return thresholds.run(step, problem, csr, capacity, stream)
    if step.engine == "bytes":
        if is_capturing(problem.tensors[0].device):
            raise RuntimeError(NO_CAPTURE)
        return levels.run(cascade[1], problem, stream, coded=step)
    return levels.run(step, problem, stream, csr=csr)


def _search(reduction: Reduction, cascade: Sequence[Pass], problem: Problem, stream: int) -> State:
    """Runs the first filter, and then the rest of the cascade on the rows that it leaves undecided."""
    if not cascade:
        return Ranking("rank", reduction, problem, stream).scan()
    by_cells = _by_cells(cascade[0], problem, stream)
    keeps_one = cascade[0].plan.keeps_one and not by_cells
    undecided: Tensor | None
    if keeps_one:
        state, undecided = _one_pass(cascade[0], problem, stream)
    else:
        state, undecided = by_cells or _filtered(cascade, problem, stream)
    if undecided is None:
        return state

    done = 0  # undecided rows that have had their second look
    lists = [undecided]
    if keeps_one and len(cascade) > 1 and problem.rows >= _MANY_ROWS:
        # Some rows are sure to have near ties. Their second look is queued before their number is known.
        done = problem.rows // _EXPECTED
        index, rest = _listed_rows(reduction, problem, undecided, 0, done)
        guess = tuple(tensor[index] for tensor in state)
        again, overflowed = levels.run(cascade[1], rest, stream, guess)
        _put(state, index, again)
        if overflowed is not None:
            lists.append(overflowed)
    count, *overflows = _longest(lists)
    if any(overflows):
        done = 0
        count += 1  # for row 0, which pads the lists
    count = max(count - done, 0)
    count += -count % (1 << max(count.bit_length() - 3, 0))  # few sizes, so that their launch plans are reused
    if count >= problem.rows - done:
        return _search(reduction, () if is_scanned(reduction, problem.spec) else cascade[1:], problem, stream)
    if count:
        index, rest = _listed_rows(reduction, problem, undecided, done, count)
        later = () if is_scanned(reduction, rest.spec, is_undecided=True) else cascade[1:]
        _put(state, index, _search(reduction, later, rest, stream))
    return state


def _longest(lists: list[Tensor]) -> list[int]:
    """For each tensor of undecided rows, the longest list of any batch. This waits for the GPU."""
    if is_capturing(lists[0].device):
        raise RuntimeError(NO_CAPTURE)
    if len(lists) == 1 and len(lists[0]) == 1:
        return [int(lists[0][0, 0])]
    return torch.stack([each[:, 0] for each in lists]).amax(1).tolist()


def _listed_rows(
    reduction: Reduction, problem: Problem, lists: Tensor, first: int, count: int
) -> tuple[RowIndex, Problem]:
    """The problem of `count` undecided rows, from entry `first` of each batch's list, and where they belong."""
    index = torch.arange(problem.batches, device=lists.device)[:, None], lists[:, 1 + first : 1 + first + count].long()
    numbers = [node.data[0] for node in variables(reduction.value) if node.axes == ROW]
    listed = {number: problem.tensors[number].expand(problem.batches, -1, -1)[index] for number in numbers}
    return index, problem.with_tensors(listed).with_spec(rows=count).with_ceilings_at(index)


def _put(state: State, index: RowIndex, rows: State) -> None:
    for tensor, part in zip(state, rows, strict=True):
        tensor.index_put_(index, part)


def _by_cells(step: Pass, problem: Problem, stream: int) -> tuple[State, Tensor] | None:
    """The state and the undecided rows, if a pilot finds that cells pay. This waits for its verdict."""
    if not step.may_take_cells or is_capturing(problem.tensors[0].device):
        return None
    attempt = Attempt.of(step, problem, {}, stream)
    if attempt is None or int(attempt.division.verdict) >= 0:
        return None
    return cell_search.run(attempt, levels.least_capacity(problem.spec.k))


def _one_pass(step: Pass, problem: Problem, stream: int) -> tuple[State, Tensor]:
    """Searches for k = 1 with kernels/nearest.cuh and confirm.cuh. Returns the state, and the undecided rows."""
    like = problem.tensors[0]
    loaded = kernels(step.engine, step.plan, like.element_size(), like.device)
    inputs, _memory = operands.prepared(loaded.preparing, problem, stream)
    launch = launches.over(loaded, problem.spec, Interval(0, problem.columns), TASK_OVERHEAD, like, stream)
    lines = problem.batches * problem.rows * loaded.plan.reduction.width
    candidates = like.new_empty((launch.splits, lines, 4, len(Candidate._fields)), dtype=torch.int32)
    schedule = launch.schedule(problem.spec, Output(candidates, None, k=1))
    loaded.reduce(*launch.grid, TiledArguments(schedule=schedule, **inputs), stream)
    return Ranking("confirm", loaded.plan.reduction, problem, stream).confirm(candidates)
