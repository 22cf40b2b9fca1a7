"""The centres and the step by which the filter `bytes` rounds a problem's features, from a sample of its first batch.

The bound holds whatever they are (formulas/analysis/manhattan.py). They only decide how many pairs it rules out.
"""

import torch
from torch import Tensor

from ...formulas.analysis.manhattan import LAST, MIDDLE, on_bytes
from ...formulas.graph import COLUMN, ROW
from ...formulas.reductions import Reduction
from ...formulas.variables import variables
from ..aten.evaluate import hoist
from ..problem import Problem

_SAMPLED = {ROW: 64, COLUMN: 2048}  # the most points of each side in the sample
_CENTRED = 256  # the centres are the medians of about this many columns
_NEIGHBOUR = 3  # a sampled row is compared with its third nearest column in the sample, since the first may be itself
# The codes that a difference between neighbours should span. The first is for the features that make up most of a
# typical row's distance, however unlike their units are. The second is for a mean feature of a row with far neighbours.
_LEADING_CODES, _MEAN_CODES = 50, 36


def with_scale(reduction: Reduction, problem: Problem) -> Problem:
    """The problem with the two variables that the plan of `on_bytes` reads."""
    coded = on_bytes(reduction)
    assert coded
    sample = [tensor[:1] for tensor in problem.tensors]
    for node in variables(*reduction.terms):
        if count := _SAMPLED.get(node.axes):
            own = sample[node.data[0]]
            sample[node.data[0]] = own[:, :: max(own.shape[1] // count, 1)][:, :count]
    parts = coded.distance.row, coded.distance.column, coded.distance.gain
    known = hoist(tuple(dict.fromkeys(parts)), sample)
    centre, step = _scale(*(known[node][0] for node in parts))
    tensors = [*problem.tensors[: coded.centre.data[0]], centre.view(1, 1, -1), step.view(1, 1, 1)]
    return problem._replace(tensors=tensors)


def _scale(rows: Tensor, columns: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    """Each feature's centre, and the step between codes, for sampled points (count, features)."""
    rows, columns = rows.nan_to_num(0, 0, 0), columns.nan_to_num(0, 0, 0)
    step = _step_between_neighbours(rows * gain, columns * gain)
    ordered = columns[:: max(len(columns) // _CENTRED, 1)].T.contiguous().sort().values
    least, median, most = ordered[:, 0], ordered[:, ordered.shape[1] // 2], ordered[:, -1]

    # Data that lies on a grid of up to 256 values, as 8-bit data does in any unit, is coded with no rounding.
    gaps = ordered.diff(prepend=ordered[:, :1]) * gain.T
    grid = gaps.where(gaps > 0, torch.inf).min()
    spacing = grid / gain[0]
    steps = ((most - least) / spacing).round_()
    is_grid = (steps.max() <= LAST) & (grid < torch.inf)
    centre = torch.where(is_grid, least + spacing * (MIDDLE - (LAST - steps) // 2), median)
    return centre.nan_to_num_(0, 0, 0), torch.where(is_grid, grid, step.where(step > 0, 1))


def _step_between_neighbours(rows: Tensor, columns: Tensor) -> Tensor:
    """The step at which the differences between a row and a near column span the codes that they should."""
    nearest = torch.cdist(rows, columns, p=1).topk(min(_NEIGHBOUR, len(columns)), largest=False).indices[:, -1]
    differences = (rows - columns[nearest]).abs_()
    totals = differences.sum(1)
    leading = (differences.square_().sum(1) / totals).nan_to_num_(0) / _LEADING_CODES
    both = torch.stack([leading, totals / (_MEAN_CODES * rows.shape[1])]).sort().values
    return both[0, len(rows) // 2].maximum(both[1, len(rows) * 3 // 4])
