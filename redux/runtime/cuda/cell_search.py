"""A search over cells: a threshold from each row's own cell, and a filter over those in its reach (docs/cells.md)."""

from itertools import pairwise

import torch
from torch import Tensor

from ...codegen.cuda.arguments import CELLS, FilterArguments, Output, Progress, TiledArguments
from ..states import State
from .cells import Attempt, Tour
from .ranking import Ranking

MOST_SEATS = 64  # of a row in one split (kernels/seats.cuh)
_SEATS_PER_KEPT = 2  # with fewer, many of the K smallest values would share a seat
_OWN_SHARE = 4 / (3 * CELLS)  # of all the columns, that a row takes of its own cell first
_MOST_SPLITS = 64


def run(attempt: Attempt, least_capacity: int) -> tuple[State, Tensor]:
    """Returns the state, and the rows whose lists of candidates overflowed."""
    problem, spec, stream = attempt.problem, attempt.problem.spec, attempt.stream
    like, kernels = problem.tensors[0], attempt.kernels()
    own = max(int(spec.columns * _OWN_SHARE), 8 * MOST_SEATS)
    attempt.order()
    seats = _seats(attempt, own) if problem.ceilings is None else problem.ceilings
    ranking = Ranking("rank", kernels.plan.reduction, problem, stream, attempt.division.order)
    counts = like.new_empty(ranking.lines, dtype=torch.int32)
    ordered = ranking.start_under(seats, counts)
    undecided = ranking.no_rows()
    del seats

    # The lists may take one and a half times the memory of the coordinates.
    spare = 3 * (spec.rows + spec.columns) * attempt.loaded.survey.features * spec.dtype.itemsize // (8 * spec.rows)
    capacity = max(least_capacity, min(spare, spec.columns // CELLS))
    lists = like.new_empty(ranking.lines * capacity, dtype=torch.int32)
    tour = Tour(attempt, kernels, turns=1, splits=(1, _MOST_SPLITS))
    base = TiledArguments(schedule=tour.schedule(Output(ordered[0], ordered[1], k=spec.k), 0), **tour.inputs)
    arguments = FilterArguments(base, lists, counts, capacity, spec.columns, level=-1)
    # Where the own cell has given a loose threshold, a quarter of the other cells tightens it for the rest.
    steps = [Progress(0, 0), *([] if spec.has_ceilings else [Progress(own, 1)]), Progress(own, 4)]
    for before, after in pairwise(steps):
        tour.plan(0, before, after, found=ordered[0], found_size=spec.k, found_stride=spec.k, is_shared=True)
        tour.reduce(arguments)
        ranking.resume(ordered, lists, counts, undecided if after is steps[-1] else None)
    del lists, arguments, tour
    state = tuple(map(torch.empty_like, ordered))
    attempt.division.deliver(ordered, state, stream)
    return state, undecided


def _seats(attempt: Attempt, own: int) -> Tensor:
    """For each ordered row, upper bounds on its values at different columns: among `own` of its cell's."""
    spec, kernels = attempt.problem.spec, attempt.kernels(bounds_above=True)
    each = min(kernels.geometry.columns, MOST_SEATS)
    splits = -(-_SEATS_PER_KEPT * spec.k // each)
    tour = Tour(attempt, kernels, turns=1, splits=(splits, splits))
    seats = attempt.problem.tensors[0].new_full((spec.batches * spec.rows, splits * each), torch.inf)
    tour.plan(0, Progress(0, 0), Progress(own, 0), least_units=1)
    tour.reduce(TiledArguments(schedule=tour.schedule(Output(seats, None, k=splits), 0), **tour.inputs))
    return seats
