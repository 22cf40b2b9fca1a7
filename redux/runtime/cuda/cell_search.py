"""A search over cells: ever more of each row's own cell, and then of the cells within its reach (docs/cells.md)."""

from itertools import pairwise

import torch
from torch import Tensor

from ...codegen.cuda.arguments import CELLS, FilterArguments, Output, Progress, TiledArguments
from ..states import State
from .cells import Attempt, Tour
from .ranking import Ranking

_LEAST_WINDOW = 32  # columns that are evaluated to find a row's first threshold
_MOST_SPLITS = 64


def run(attempt: Attempt, least_capacity: int) -> tuple[State, Tensor]:
    """Returns the state, and the rows whose lists of candidates overflowed."""
    problem, spec, stream = attempt.problem, attempt.problem.spec, attempt.stream
    like = problem.tensors[0]
    tour = Tour(attempt, turns=1, most_splits=_MOST_SPLITS)
    window = min(max(_LEAST_WINDOW, 2 * spec.k), spec.columns)
    ranking = Ranking("rank", tour.kernels.plan.reduction, problem, stream, tour.division.order, window)
    # The lists may take one and a half times the memory of the coordinates.
    spare = 3 * (spec.rows + spec.columns) * attempt.loaded.survey.features * spec.dtype.itemsize // (8 * spec.rows)
    capacity = max(least_capacity, min(spare, spec.columns // CELLS))
    lists = like.new_empty(ranking.lines * capacity, dtype=torch.int32)
    counts = like.new_empty(ranking.lines, dtype=torch.int32)
    ordered, undecided = ranking.start(window, counts), ranking.no_rows()

    base = TiledArguments(schedule=tour.schedule(Output(*ordered, k=spec.k), 0), **tour.inputs)
    arguments = FilterArguments(base, lists, counts, capacity, spec.columns, level=-1)
    steps = _steps(window, spec.columns)
    for before, after in pairwise(steps):
        tour.plan(0, before, after, found=ordered[0], found_size=spec.k, found_stride=spec.k)
        tour.reduce(arguments)
        ranking.resume(ordered, lists, counts, undecided if after is steps[-1] else None)
    del lists, arguments
    state = tuple(map(torch.empty_like, ordered))
    for source, target in zip(ordered, state, strict=True):
        tour.division.deliver(source, target, stream)
    return state, undecided


def _steps(window: int, columns: int) -> list[Progress]:
    """Each step sees about four times the columns that the one before has, so it lists about 3 K of them."""
    steps = [Progress(0, 0), Progress(4 * window, 0)]
    while steps[-1].own < columns // CELLS:
        steps.append(Progress(4 * steps[-1].own, 0))
    return [*steps, Progress(4 * steps[-1].own, 1), Progress(columns, 4)]
