"""The smallest values on a GPU: filters rule pairs out, and the rest are evaluated exactly (docs/neighbours.md).

A search goes down a ladder of filters. The rows that one cannot settle go on to the next, and at last to a scan.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ..formulas.graph import ROW
from ..formulas.plan import Plan, per_pair
from ..formulas.reductions import Reduction
from ..formulas.variables import variables
from . import driver, launches, operands
from .kernels import Kernels, kernels
from .problem import Problem
from .ranking import Ranking
from .schedule import Interval
from .states import State

Filter = tuple[str, Plan]  # with its engine

_SCANNED_ROWS = 2  # packing the columns takes as long as scanning them this often
_SCANNED_OPERATIONS = 2**27  # and a filter's launches as long as a scan of so many
_FIRST_COLUMNS = 16  # at least so many are evaluated to find the first thresholds
_MANY_ROWS = 2**17
_FEW, _EXPECTED = 16, 64  # one row in so many
_TASK_OVERHEAD = 768  # in columns
# A list has room beyond what an exact filter needs: as much as is cheaper to evaluate than to take the next filter.
_PAIRS_PER_CANDIDATE, _SPARE_CANDIDATES = 48, 2**25


def run(reduction: Reduction, ladder: Sequence[Filter], problem: Problem) -> State:
    """The first filter runs at any size."""
    with driver.Current(problem.tensors[0].device) as stream, torch.no_grad():
        values, columns = _search(reduction, ladder, problem, stream)
    return values, columns.long()


def is_scanned(reduction: Reduction, problem: Problem) -> bool:
    """Whether evaluating every pair is faster than any filter."""
    pairs = problem.batches * problem.rows * problem.columns * reduction.width
    return problem.rows * reduction.width <= _SCANNED_ROWS or pairs * _operations(reduction) <= _SCANNED_OPERATIONS


@lru_cache(maxsize=1024)
def _operations(reduction: Reduction) -> int:
    return 32 + sum(node.size for node in per_pair(reduction.terms)) // 2


def _search(
    reduction: Reduction, ladder: Sequence[Filter], problem: Problem, stream: int, guess: State | None = None
) -> State:
    """A `guess` holds one column for each line, with its value."""
    if not ladder:
        return Ranking("rank", reduction, problem, stream).scan()
    (engine, plan), like = ladder[0], problem.tensors[0]
    loaded = kernels(engine, plan, like.element_size(), like.device)
    state, undecided = _one_pass(loaded, problem, stream) if plan.keeps_one else _by_levels(loaded, problem, stream, guess)
    if undecided is None:
        return state

    def redo(first: int, count: int) -> None:
        """Some of the listed rows. One pass leaves few with near ties, for which its column is a good guess."""
        place = torch.arange(problem.batches, device=like.device)[:, None], undecided[:, 1 + first : 1 + first + count]
        rest = _of_rows(reduction, problem, *place)
        guess = tuple(tensor[place] for tensor in state) if plan.keeps_one and _FEW * count <= problem.rows else None
        again = _search(reduction, () if is_scanned(reduction, rest) else ladder[1:], rest, stream, guess)
        for tensor, part in zip(state, again, strict=True):
            tensor.index_put_(place, part)

    # Among many rows one pass always leaves some, so their search is queued before their number is known.
    expected = problem.rows // _EXPECTED if plan.keeps_one and problem.rows >= _MANY_ROWS else 0
    if expected:
        redo(0, expected)
    count = int(undecided[:, 0].max() if problem.batches > 1 else undecided[0, 0]) - expected
    count += -count % (1 << max(count.bit_length() - 3, 0))  # few sizes, so that their launch plans are reused
    if count >= problem.rows - expected:
        return _search(reduction, () if is_scanned(reduction, problem) else ladder[1:], problem, stream)
    if count > 0:
        redo(expected, count)
    return state


def _of_rows(reduction: Reduction, problem: Problem, batches: Tensor, rows: Tensor) -> Problem:
    tensors = list(problem.tensors)
    for node in variables(reduction.value):
        if node.axes == ROW:
            tensors[node.data[0]] = tensors[node.data[0]].expand(problem.batches, -1, -1)[batches, rows]
    return problem._replace(tensors=tensors, rows=rows.shape[1])


def _one_pass(loaded: Kernels, problem: Problem, stream: int) -> tuple[State, Tensor]:
    """kernels/nearest.cuh, and then confirm.cuh."""
    like = problem.tensors[0]
    inputs, _memory = operands.prepared(loaded, problem, stream)
    launch = launches.over(loaded, *problem[1:3], (0, problem.columns), _TASK_OVERHEAD, like.device, stream)
    lines = problem.batches * problem.rows * loaded.plan.reduction.width
    finalists = like.new_empty((launch.work.parts, lines, 4, 3), dtype=torch.int32)
    loaded.reduce(*launch.grid, driver.struct([*launch.job, finalists.data_ptr(), 0, 1, *inputs]), stream)
    return Ranking("confirm", loaded.plan.reduction, problem, stream).confirm(finalists)


def _by_levels(loaded: Kernels, problem: Problem, stream: int, guess: State | None) -> tuple[State, Tensor | None]:
    """kernels/filter.cuh and rank.cuh in turn, on four times as many columns each time (order.cuh), or after a guess
    on all of them at once."""
    like, columns, kept, first = problem.tensors[0], problem.columns, problem.kept, problem.columns
    levels: list[tuple[int, Interval]] = [(-1, (0, columns))] if guess else []
    while not guess and first // 4 >= max(kept, _FIRST_COLUMNS):
        levels.append((len(levels), (first // 4, first)))
        first //= 4
    inputs, _memory = operands.prepared(loaded, problem, stream)
    ranking = Ranking("rank", loaded.plan.reduction, problem, stream)
    # Under an exact filter, a level's candidates number 3 K, with a standard deviation of sqrt(12 K).
    spare = min(columns // _PAIRS_PER_CANDIDATE, _SPARE_CANDIDATES // ranking.lines)
    longest = max((end - start for _, (start, end) in levels), default=0)
    capacity = min(max(5 * kept + 96, spare), longest)
    lists = like.new_empty(ranking.lines * capacity, dtype=torch.int32)
    counts = (like.new_zeros if guess else like.new_empty)(ranking.lines, dtype=torch.int32)
    state = guess or ranking.start(first, counts)
    undecided = ranking.no_rows() if capacity < longest else None
    fields = [*(tensor.data_ptr() for tensor in state), kept, *inputs, lists.data_ptr(), counts.data_ptr(), capacity]
    for level, places in reversed(levels):
        launch = launches.over(loaded, *problem[1:3], places, _TASK_OVERHEAD, like.device, stream)
        loaded.reduce(*launch.grid, driver.struct([*launch.job, *fields, columns, level]), stream)
        ranking.resume(state, lists, counts, None if level > 0 else undecided)
    return state, undecided
