"""One filter of a search, level by level. Each level has four times the columns of the one before (kernels/order.cuh).

The filter (filter.cuh) lists the columns that a row's threshold does not rule out, and rank.cuh evaluates those and
tightens the threshold for the next level. Level 0 is the last and the largest.
"""

import torch
from torch import Tensor

from ...codegen.cuda.arguments import FilterArguments, Interval, Output, TiledArguments
from .. import states
from ..backend import Pass
from ..problem import Problem
from ..sparsity import BlockCSR
from ..states import State
from . import codes, launches, operands
from .kernels import kernels
from .order import permuted_csr
from .ranking import TASK_OVERHEAD, Ranking

_ANY_LEVEL = -1  # in the place of a level's number: the columns may be of any level
_FIRST_COLUMNS = 16  # at least so many are evaluated to find the first thresholds
# A list has room beyond what an exact filter needs: as much as is cheaper to evaluate than to take the next filter.
PAIRS_PER_CANDIDATE, SPARE_CANDIDATES = 48, 2**25
_FREE_CANDIDATES = 2**22  # beyond these, that room is at most one and a half times the inputs

# The filter `bytes` takes the last levels. The exact one takes those before, while the host queues the codes' sample.
_CODED_LEVELS = 3
CODED_ROOM = 4  # the lists of `bytes` are longer by this factor
_CODED_SHARE = 64  # `bytes` loses if a level lists over 1/64 of all the columns: a candidate costs 16 exact pairs
_GROWTH = 2  # a list is taken to grow by this factor from one level to the next, until that is measured
_SAMPLED_LINES = 256  # the host reads the lengths of about this many lists to judge `bytes`
_FEW_LINES = 50  # up to one line in this many may overflow


def least_capacity(k: int) -> int:
    """The least room in a line's list of survivors.

    Under an exact filter, a level's candidates number 3 K, with a standard deviation of sqrt(12 K).
    """
    return 5 * k + 96


def capacity_of(problem: Problem, lines: int) -> int:
    """The room in each line's list of survivors, when the problem has this many lines."""
    affordable = max(3 * sum(tensor.numel() for tensor in problem.tensors) // 2, _FREE_CANDIDATES)
    spare = min(problem.columns // PAIRS_PER_CANDIDATE, min(affordable, SPARE_CANDIDATES) // lines)
    return max(least_capacity(problem.spec.k), spare)


def run(
    step: Pass, problem: Problem, stream: int, guess: State = (), csr: BlockCSR | None = None, coded: Pass | None = None
) -> tuple[State, Tensor | None]:
    """Returns the state, and the undecided rows if a list can overflow.

    After a `guess`, which holds one column for each line, all the columns are taken at once. Under `csr`, the first
    columns too go through the filter, which has no thresholds yet. `coded` stands in for `step` where it pays.
    """
    columns, k = problem.columns, problem.spec.k
    levels, first = ([(_ANY_LEVEL, Interval(0, columns))], 0) if guess else _levels(columns, k, csr)
    if csr:
        guess = states.initial(step.plan.reduction, problem)
    exact = _Filter(step, problem, stream, csr)
    cheaper = None  # the filter of `coded`, prepared at its first level
    ranking = Ranking("rank", step.plan.reduction, problem, stream)
    longest = max((end - start for _, (start, end) in levels), default=0)
    capacity = min(max(capacity_of(problem, ranking.lines), CODED_ROOM * least_capacity(k) if coded else 0), longest)
    like = problem.tensors[0]
    lists = like.new_empty(ranking.lines * capacity, dtype=torch.int32)
    counts = (like.new_zeros if guess else like.new_empty)(ranking.lines, dtype=torch.int32)
    state = guess or ranking.start(first, counts)
    undecided = ranking.no_rows() if capacity < longest else None
    median = 0  # of the lengths of the last level's lists under `coded`
    for level, permuted in reversed(levels):
        is_listed = False
        if coded and level < _CODED_LEVELS:
            cheaper = cheaper or _Filter(coded, codes.with_scale(coded.plan.reduction, problem), stream)
            before = counts.clone()  # the count of a line that has overflowed stays
            cheaper.launch(level, permuted, state, lists, counts)
            is_listed = True
            if level > 0:
                lengths = sorted(counts[:: len(counts) // _SAMPLED_LINES | 1].tolist())  # this waits for the GPU
                is_listed, goes_on = _verdict(lengths, median, level, capacity, columns)
                median = lengths[len(lengths) // 2]
                coded = coded if goes_on else None
            counts = counts if is_listed else before
        if not is_listed:
            exact.launch(level, permuted, state, lists, counts)
        ranking.resume(state, lists, counts, None if level > 0 else undecided)
    return state, undecided


def _levels(columns: int, k: int, csr: BlockCSR | None) -> tuple[list[tuple[int, Interval]], int]:
    """Each level's number and permuted columns, from level 0; and how many columns come before all the levels.

    Those first columns give the first thresholds. Under a pattern they are listed too, as one more level.
    """
    levels: list[tuple[int, Interval]] = []
    first = columns
    most = csr.sizes.longest if csr else columns  # of the first columns, that one row has
    while most // 4 >= max(k, _FIRST_COLUMNS):
        levels.append((len(levels), Interval(first // 4, first)))
        first, most = first // 4, most // 4
    if csr:
        levels.append((_ANY_LEVEL, Interval(0, first)))
    return levels, first


def _verdict(lengths: list[int], previous: int, level: int, capacity: int, columns: int) -> tuple[bool, bool]:
    """Whether to keep the lists that `bytes` has made of a level, and whether it should take the next one too.

    `lengths` is a sorted sample of the lists' lengths, and `previous` their median at the level before, or 0. A line
    that overflows is searched again whole, so few may do so while the exact filter might still take over.
    """
    median = lengths[len(lengths) // 2]
    most = min(capacity, columns // _CODED_SHARE)
    few_overflow = lengths[-1 - len(lengths) // _FEW_LINES] <= capacity
    growth = max(median / previous, 1) if previous else _GROWTH if few_overflow else _GROWTH**2
    goes_on = median * growth <= most
    return (few_overflow and median <= most) or (goes_on and level == 1), goes_on


class _Filter:
    """A filter's kernel, with its operands prepared."""

    def __init__(self, step: Pass, problem: Problem, stream: int, csr: BlockCSR | None = None) -> None:
        self._like = like = problem.tensors[0]
        self._spec, self._stream, self._csr = problem.spec, stream, csr
        self._kernels = kernels(step.engine, step.plan, like.element_size(), like.device)
        self._inputs, self._memory = operands.prepared(self._kernels.preparing, problem, stream)

    def launch(self, level: int, permuted: Interval, state: State, lists: Tensor, counts: Tensor) -> None:
        """Lists the columns of a level that the state's thresholds do not rule out."""
        loaded, spec = self._kernels, self._spec
        if self._csr:
            tasks = launches.of_csr(loaded, spec, self._csr.derived(permuted_csr, spec.columns, permuted))
        else:
            tasks = launches.over(loaded, spec, permuted, TASK_OVERHEAD, self._like, self._stream)
        base = TiledArguments(schedule=tasks.schedule(spec, Output(state[0], state[1], k=spec.k)), **self._inputs)
        arguments = FilterArguments(base, lists, counts, len(lists) // len(counts), spec.columns, level)
        loaded.reduce(*tasks.grid, arguments, self._stream)
