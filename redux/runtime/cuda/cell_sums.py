"""A sum over cells: each row's nearest columns, and then those that can matter beside them (docs/cells.md)."""

import torch

from ...codegen.cuda.arguments import Output, Progress, TiledArguments
from ..states import State
from . import sums
from .cells import Attempt, Tour
from .sums import row_stride

_LEAST_NEAREST = 512  # columns that the first pass takes, if a row's cell has them
_NEAREST_SHARE = 1 / 256  # of all the columns, if that is more
_MOST_SPLITS = 512


def overwrite(state: State, attempt: Attempt) -> None:
    """Replaces the state by that of the attempt's pass over cells, if its verdict is for them."""
    problem, spec = attempt.problem, attempt.problem.spec
    tour = Tour(attempt, attempt.kernels(), turns=2, splits=(1, _most_splits(attempt)))
    output = sums.empty_output(tour.kernels, problem, tour.splits)
    is_softmax = tour.kernels.plan.reduction.kind == "exp_sum"
    for tensor, start in zip(output, (0, torch.finfo(spec.dtype).min if is_softmax else 0), strict=False):
        tensor.fill_(start)
    both = Output(output[0], output[-1], k=0)
    nearest = max(_LEAST_NEAREST, int(spec.columns * _NEAREST_SHARE))

    tour.plan(0, Progress(0, 0), Progress(nearest, 0))
    tour.reduce(TiledArguments(schedule=tour.schedule(both, 0), **tour.inputs))
    totals, *shifts = sums.merged(tour.kernels, output, spec, attempt.stream)
    found = {"found": totals, "found_size": totals.shape[-1], "found_stride": row_stride(totals, spec)}
    if shifts:
        found |= {"shifts": shifts[0], "shifts_stride": row_stride(shifts[0], spec)}
    tour.plan(1, Progress(nearest, 0), Progress(nearest, 4), **found)
    del totals, shifts, found
    tour.reduce(TiledArguments(schedule=tour.schedule(both, 1), **tour.inputs))

    arguments = TiledArguments(schedule=tour.schedule(both), **tour.inputs)
    ordered = sums.finished(tour.kernels, arguments, output, spec, tour.splits, attempt.stream)
    attempt.division.deliver(ordered, state, attempt.stream)


def _most_splits(attempt: Attempt) -> int:
    """So many that their states take a quarter as much memory as the coordinates do, or else two."""
    spec, geometry = attempt.problem.spec, attempt.kernels().geometry
    coordinates = (spec.rows + spec.columns) * attempt.loaded.survey.features * spec.dtype.itemsize
    state = spec.rows * geometry.chunks * geometry.chunk * (geometry.total_bytes or spec.dtype.itemsize)
    return min(max(coordinates // (4 * state), 2), _MOST_SPLITS)
