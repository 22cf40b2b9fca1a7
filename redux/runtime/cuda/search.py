"""The smallest values on a GPU: filters rule pairs out, and the rest are evaluated exactly (docs/neighbours.md).

A search goes down a cascade of filters. The rows that one cannot decide go on to the next, and at last to a scan.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...codegen.cuda.arguments import Candidate, FilterArguments, Interval, Output, TiledArguments
from ...formulas.graph import ROW
from ...formulas.reductions import Reduction
from ...formulas.variables import variables
from .. import states
from ..backend import NO_CAPTURE, Pass
from ..devices import is_capturing
from ..problem import Problem
from ..sparsity import BlockCSR
from ..states import State
from . import cell_search, codes, driver, launches, operands, thresholds
from .cascade import is_scanned
from .cells import Attempt
from .kernels import Kernels, kernels
from .order import permuted_csr
from .ranking import TASK_OVERHEAD, Ranking

RowIndex = tuple[Tensor, Tensor]  # selects some rows of each batch


_FIRST_COLUMNS = 16  # at least so many are evaluated to find the first thresholds
_MANY_ROWS = 2**17
_EXPECTED = 64  # one row in so many is expected to have a near tie: twice the rate of noise in 128 dimensions
# A list has room beyond what an exact filter needs: as much as is cheaper to evaluate than to take the next filter.
PAIRS_PER_CANDIDATE, SPARE_CANDIDATES = 48, 2**25
# The filter `bytes` costs a fifth of the exact one after it, and three quarters of that in its last level. So rows that
# would overflow there should do so earlier, in lists that are shorter by this factor; and if so large a share of the
# rows has, it gives up.
CODED_ROOM, _HOPELESS = 4, 0.6
_FREE_CANDIDATES = 2**22  # beyond these, that room is at most one and a half times the inputs


def run(reduction: Reduction, cascade: Sequence[Pass], problem: Problem) -> State:
    """A dense search. The first filter runs at any size, and an empty cascade is a scan."""
    with driver.Current(problem.tensors[0].device) as stream, torch.no_grad():
        return _search(reduction, cascade, problem, stream)


def within(cascade: Sequence[Pass], problem: Problem, csr: BlockCSR) -> State | None:
    """A block-sparse search, by the first filter that decides every row. None if none does."""
    with driver.Current(problem.tensors[0].device) as stream, torch.no_grad():
        for step in cascade:
            state, undecided = _filtered(step, problem, stream, csr)
            if undecided is None or not any(_longest([undecided])):
                return state
    return None


def least_capacity(k: int) -> int:
    """The least room in a line's list of survivors.

    Under an exact filter, a level's candidates number 3 K, with a standard deviation of sqrt(12 K).
    """
    return 5 * k + 96


def _capacity(problem: Problem, lines: int) -> int:
    affordable = max(3 * sum(tensor.numel() for tensor in problem.tensors) // 2, _FREE_CANDIDATES)
    spare = min(problem.columns // PAIRS_PER_CANDIDATE, min(affordable, SPARE_CANDIDATES) // lines)
    return max(least_capacity(problem.spec.k), spare)


def _filtered(step: Pass, problem: Problem, stream: int, csr: BlockCSR | None = None) -> tuple[State, Tensor | None]:
    """The state by one filter of a cascade, and the undecided rows if there can be any."""
    if step.engine == "bytes":
        problem = codes.with_scale(step.plan.reduction, problem)
    if step.has_seats or problem.spec.has_ceilings:
        capacity = min(_capacity(problem, problem.batches * problem.rows), problem.columns)
        return thresholds.run(step, problem, csr, capacity, stream)
    return _by_levels(_loaded(step, problem), problem, stream, csr=csr)


def _search(reduction: Reduction, cascade: Sequence[Pass], problem: Problem, stream: int) -> State:
    if not cascade:
        return Ranking("rank", reduction, problem, stream).scan()
    by_cells = _by_cells(cascade[0], problem, stream)
    keeps_one = cascade[0].plan.keeps_one and not by_cells
    state, undecided = (
        _one_pass(_loaded(cascade[0], problem), problem, stream)
        if keeps_one
        else by_cells or _filtered(cascade[0], problem, stream)
    )
    if undecided is None:
        return state

    done = 0  # undecided rows that have had their second look
    lists = [undecided]
    if keeps_one and len(cascade) > 1 and problem.rows >= _MANY_ROWS:
        # Some rows are sure to have near ties. Their second look is queued before their number is known.
        done = problem.rows // _EXPECTED
        index, rest = _listed_rows(reduction, problem, undecided, 0, done)
        guess = tuple(tensor[index] for tensor in state)
        again, overflowed = _by_levels(_loaded(cascade[1], rest), rest, stream, guess)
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


def _loaded(step: Pass, problem: Problem) -> Kernels:
    like = problem.tensors[0]
    return kernels(step.engine, step.plan, like.element_size(), like.device)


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
    return cell_search.run(attempt, least_capacity(problem.spec.k))


def _one_pass(loaded: Kernels, problem: Problem, stream: int) -> tuple[State, Tensor]:
    """Searches for k = 1 with kernels/nearest.cuh and confirm.cuh. Returns the state, and the undecided rows."""
    like = problem.tensors[0]
    inputs, _memory = operands.prepared(loaded.preparing, problem, stream)
    launch = launches.over(loaded, problem.spec, Interval(0, problem.columns), TASK_OVERHEAD, like, stream)
    lines = problem.batches * problem.rows * loaded.plan.reduction.width
    candidates = like.new_empty((launch.splits, lines, 4, len(Candidate._fields)), dtype=torch.int32)
    schedule = launch.schedule(problem.spec, Output(candidates, None, k=1))
    loaded.reduce(*launch.grid, TiledArguments(schedule=schedule, **inputs), stream)
    return Ranking("confirm", loaded.plan.reduction, problem, stream).confirm(candidates)


def _by_levels(
    loaded: Kernels, problem: Problem, stream: int, guess: State = (), csr: BlockCSR | None = None
) -> tuple[State, Tensor | None]:
    """Runs kernels/filter.cuh and rank.cuh in turn, on four times as many columns each time (order.cuh).

    After a `guess`, which holds one column for each line, they take all the columns at once. Under `csr`, the first
    columns too go through the filter, which has no thresholds yet. Returns the state, and the undecided rows if a list
    can overflow.
    """
    like = problem.tensors[0]
    columns, k = problem.columns, problem.spec.k
    first = columns  # the permuted columns below this are ranked with no filter
    levels: list[tuple[int, Interval]] = [(-1, Interval(0, columns))] if guess else []
    most = csr.sizes.longest if csr else columns
    while not guess and most // 4 >= max(k, _FIRST_COLUMNS):
        levels.append((len(levels), Interval(first // 4, first)))
        first, most = first // 4, most // 4
    if csr:
        levels.append((-1, Interval(0, first)))
        guess = states.initial(loaded.plan.reduction, problem)
    inputs, _memory = operands.prepared(loaded.preparing, problem, stream)
    ranking = Ranking("rank", loaded.plan.reduction, problem, stream)
    longest = max((end - start for _, (start, end) in levels), default=0)
    is_coded = loaded.geometry.engine == "bytes"
    capacity = min(max(_capacity(problem, ranking.lines), CODED_ROOM * least_capacity(k) * is_coded), longest)
    lists = like.new_empty(ranking.lines * capacity, dtype=torch.int32)
    counts = (like.new_zeros if guess else like.new_empty)(ranking.lines, dtype=torch.int32)
    state = guess or ranking.start(first, counts)
    undecided = ranking.no_rows() if capacity < longest else None
    best = Output(state[0], state[1], k=k)
    for level, permuted in reversed(levels):
        room = capacity // CODED_ROOM if is_coded and level > 0 and undecided is not None else capacity
        if is_coded and level in (0, 1) and undecided is not None and (counts > room).float().mean() > _HOPELESS:
            return state, undecided.fill_(problem.rows)
        if csr:
            launch = launches.of_csr(loaded, problem.batches, csr.derived(permuted_csr, columns, permuted))
        else:
            launch = launches.over(loaded, problem.spec, permuted, TASK_OVERHEAD, like, stream)
        base = TiledArguments(schedule=launch.schedule(problem.spec, best), **inputs)
        arguments = FilterArguments(base, survivors=lists, counts=counts, capacity=room, columns=columns, level=level)
        loaded.reduce(*launch.grid, arguments, stream)
        ranking.resume(state, lists[: ranking.lines * room], counts, None if level > 0 else undecided)
    return state, undecided
