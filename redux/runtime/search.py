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
from .states import State

Filter = tuple[str, Plan]  # with its engine

_SCANNED_ROWS = 2  # packing the columns takes as long as scanning them this often
_SCANNED_OPERATIONS = 2**27  # and a filter's launches as long as a scan of so many
_FIRST_COLUMNS = 16  # at least so many are evaluated to find the first thresholds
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


def _search(reduction: Reduction, ladder: Sequence[Filter], problem: Problem, stream: int) -> State:
    if not ladder:
        return Ranking("rank", reduction, problem, stream).scan()
    (engine, plan), like = ladder[0], problem.tensors[0]
    loaded = kernels(engine, plan, like.element_size(), like.device)
    state, undecided = (_one_pass if plan.keeps_one else _by_levels)(loaded, problem, stream)
    count = 0 if undecided is None else int(undecided[:, 0].max() if problem.batches > 1 else undecided[0, 0])
    if undecided is None or count == 0:
        return state
    count += -count % (1 << max(count.bit_length() - 3, 0))  # few sizes, so that their launch plans are reused
    if count >= problem.rows:
        del state, undecided
        return _search(reduction, () if is_scanned(reduction, problem) else ladder[1:], problem, stream)
    place = torch.arange(problem.batches, device=like.device)[:, None], undecided[:, 1 : 1 + count].long()
    rest = _of_rows(reduction, problem, *place)
    again = _search(reduction, () if is_scanned(reduction, rest) else ladder[1:], rest, stream)
    return tuple(tensor.index_put_(place, part) for tensor, part in zip(state, again, strict=True))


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


def _by_levels(loaded: Kernels, problem: Problem, stream: int) -> tuple[State, Tensor | None]:
    """kernels/filter.cuh and rank.cuh in turn, on four times as many columns each time (order.cuh)."""
    like, columns, kept, top = problem.tensors[0], problem.columns, problem.kept, 0
    while columns >> 2 * (top + 1) >= max(kept, _FIRST_COLUMNS):
        top += 1
    inputs, _memory = operands.prepared(loaded, problem, stream)
    ranking = Ranking("rank", loaded.plan.reduction, problem, stream)
    # Under an exact filter, a level's candidates number 3 K, with a standard deviation of sqrt(12 K).
    spare = min(columns // _PAIRS_PER_CANDIDATE, _SPARE_CANDIDATES // ranking.lines)
    capacity = min(max(5 * kept + 96, spare), columns - columns // 4) if top else 0
    lists, counts = (like.new_empty(size, dtype=torch.int32) for size in (ranking.lines * capacity, ranking.lines))
    state = ranking.start(columns >> 2 * top, counts)
    undecided = ranking.no_rows() if 0 < capacity < columns - columns // 4 else None
    fields = [*(tensor.data_ptr() for tensor in state), kept, *inputs, lists.data_ptr(), counts.data_ptr(), capacity]
    for level in reversed(range(top)):
        places = columns >> 2 * (level + 1), columns >> 2 * level
        launch = launches.over(loaded, *problem[1:3], places, _TASK_OVERHEAD, like.device, stream)
        loaded.reduce(*launch.grid, driver.struct([*launch.job, *fields, columns, level]), stream)
        ranking.resume(state, lists, counts, None if level else undecided)
    return state, undecided
