"""Whether a pass is worth a pilot for cells, and how much they must then save. It needs no GPU.

Times are an H200's. Only their ratios count, which other GPUs roughly share.
"""

from functools import lru_cache

from ...codegen.cuda.arguments import CELLS
from ...codegen.cuda.roofline import INSTRUCTION_RATE
from ...formulas.analysis.plan import Plan
from ...formulas.graph import COLUMN, ROW
from ...formulas.skipping.cells import lead
from ...formulas.variables import variables
from ..backend import Pass
from ..problem import Options, Problem, Spec
from .choice import TENSOR_ENGINES
from .skipping_choice import pair_seconds

LEAST_PAIRS = 2**27  # no pass takes long enough for fewer, so small calls are spared the analysis

_LEAST_COLUMNS = 128 * CELLS  # a cell should fill a tile
_CELL_COLUMNS = 1536  # the mean number of columns in a cell that `count` aims for
_LEAST_CELLS = 16
_LEAST_ROWS = 1024
_MOST_KEPT = 256
_MOST_BATCHES = 2**16 - 1  # the limit of a grid's y axis
_COLUMNS_PER_KEPT = 8 * CELLS  # a row's own cell should hold several times the values that a search keeps
# Where the pilot declines, a sum loses its time and that of the launches that find no work. A search makes none of
# those, but waits for the verdict.
_LEAST_SUM_SECONDS, _LEAST_SEARCH_SECONDS = 2.5e-3, 1.5e-3
_FIXED_SECONDS, _SECONDS_PER_POINT = 4e-4, 1e-9
_TABLE_INSTRUCTIONS = 8 * CELLS  # for each feature of a point: two tables of distances, at half the peak rate
_OVERHEAD = 0.2  # a pass over cells takes this much longer than a dense one over the same pairs


def obstacle(step: Pass, spec: Spec, options: Options) -> str | None:
    """Why the pass or the options rule cells out at any size, if they do."""
    if not options.skips:
        return "skip=False"
    if spec.batches > _MOST_BATCHES:
        return f"cells take up to {_MOST_BATCHES:,} batches"
    if spec.is_sparse:
        return "cells take no ranges or labels"
    if step.engine not in TENSOR_ENGINES or step.plan.precision.is_integer:
        return "cells need a product of floats on tensor cores"
    if _seated(spec) > _MOST_KEPT or (spec.k and step.plan.reduction.width > 1):
        return f"cells serve searches of one feature, for up to {_MOST_KEPT} neighbours"
    found = lead(step.plan)
    return found if isinstance(found, str) else None


def _seated(spec: Spec) -> int:
    """How many values a row must find in its own cell for a first threshold."""
    return 0 if spec.has_ceilings else spec.k


@lru_cache(maxsize=1024)
def cost(plan: Plan, spec: Spec) -> float | None:
    """What cells add to a pass, as a share of its time on noise. None if the problem is too small to try them."""
    least_columns = max(_LEAST_COLUMNS, _COLUMNS_PER_KEPT * _seated(spec))
    # Rows under ceilings are those with many close columns, which no filter may tell apart without cells.
    is_brief = not spec.has_ceilings and spec.pairs < least_pairs(plan)
    if is_brief or spec.rows < _LEAST_ROWS or spec.columns < least_columns:
        return None
    dense = spec.pairs * pair_seconds(plan)
    point = (
        _SECONDS_PER_POINT + _TABLE_INSTRUCTIONS * max(product.features for product in plan.products) / INSTRUCTION_RATE
    )
    return _OVERHEAD + (_FIXED_SECONDS + point * spec.batches * (spec.rows + spec.columns)) / dense


def trial_cost(step: Pass, problem: Problem) -> float | None:
    """The `cost` of cells for a pass that should try them. None for any other."""
    added = cost(step.plan, problem.spec) if step.may_take_cells else None
    return added if added is not None and fits(step.plan, problem) else None


def fits(plan: Plan, problem: Problem) -> bool:
    """Whether ordering each batch by itself takes at most twice the points of a dense pass, which may share a side."""
    spec = problem.spec
    if spec.batches == 1:
        return True
    batched = {node.axes for node in variables(*plan.terms) if len(problem.tensors[node.data[0]]) > 1}
    dense = sum(
        count * (spec.batches if axes in batched else 1) for axes, count in ((ROW, spec.rows), (COLUMN, spec.columns))
    )
    return spec.batches * (spec.rows + spec.columns) <= 2 * dense


def least_pairs(plan: Plan) -> float:
    """The fewest pairs for which a dense pass takes long enough to be worth a pilot."""
    return (_LEAST_SEARCH_SECONDS if plan.reduction.kind == "smallest" else _LEAST_SUM_SECONDS) / pair_seconds(plan)


def count(spec: Spec) -> int:
    """The number of cells. More of them give tighter bounds and nearer centres, but each costs a visit."""
    return min(max(spec.columns // _CELL_COLUMNS, _LEAST_CELLS), CELLS)
