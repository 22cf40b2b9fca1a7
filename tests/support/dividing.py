"""Makes small calls take cells, as only large ones would."""

from contextlib import contextmanager
from unittest import mock

import torch

from redux.codegen.cuda.arguments import Interval, Task
from redux.runtime.cuda import cell_choice, cells


@contextmanager
def dividing(cost=-1.0):
    """Calls of any size get a pilot, which a negative `cost` overrules.

    The list that it yields gains, for each pass over cells, the share of the pairs in its tasks.
    """
    shares, plan = [], cells.Tour.plan

    def spy(tour, turn, before, after, **others):
        plan(tour, turn, before, after, **others)
        if not after.quarters or tour._spec.has_ceilings:
            shares.append(0)
        if tour.division.verdict < 0 and not tour.kernels.plan.bounds_above:
            shares[-1] += _pairs(tour, turn) / tour._spec.pairs

    with (
        mock.patch.multiple(cell_choice, LEAST_PAIRS=0, cost=lambda *_: cost),
        mock.patch.object(cells.Tour, "plan", spy),
    ):
        yield shares


def _pairs(tour, turn):
    layout, words = tour._layout, tour.words.cpu()
    tasks, intervals = torch.tensor_split(words, layout.offsets[1:3])[:2]
    tasks = tasks.view(tour._spec.batches, layout.turns, -1, len(Task._fields))[:, turn].flatten(0, 1).tolist()
    intervals = intervals.view(-1, len(Interval._fields)).tolist()
    pairs = 0
    for first_row, end_row, number, _ in tasks:
        while (length := intervals[number][1] - intervals[number][0]) > 0:
            pairs, number = pairs + (end_row - first_row) * length, number + 1
    return pairs
