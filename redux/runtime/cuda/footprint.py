"""Bounds on the memory that the compiled engines hold."""

from functools import lru_cache

from ...codegen.cuda.arguments import CELLS
from ...codegen.cuda.geometry import Geometry
from ...codegen.cuda.hardware import Gpu
from ...codegen.cuda.preparation import SAMPLED, VISITING, Preparation, of_tables, preparation
from ...codegen.cuda.walk import walk as walk_geometry
from ...formulas.analysis.guards import guarded_terms
from ...formulas.analysis.manhattan import on_bytes
from ...formulas.analysis.plan import exactly, hoisted, over_cells
from ...formulas.graph import COLUMN, PARAMETER, ROW, walk
from ...formulas.reductions import Reduction
from ...formulas.variables import variables
from ..backend import Memory, Pass, total_size
from . import cell_choice, division, levels, schedule
from .kernels import geometry_of, survey_of

_SCANNING_BLOCKS = 2**13  # more than any GPU runs at once
_VISITING_ROWS = 160 * 512  # more than any GPU's blocks hold at once
_FILLING_BYTES = 2**25  # more than the states of all the blocks that any GPU runs at once
_TASK_BYTES = 2**21  # of a pass over cells with few rows
_VISIT_BYTES = 96  # for a point of such a pass: its key and place twice, its needs and floors, and its block's lists
_SORT_BYTES = 56  # for a point: 24 in the sort, and the rest while a pattern's blocks are written into the keys


@lru_cache(maxsize=1024)
def of_pass(step: Pass, real_bytes: int, gpu: Gpu) -> list[Memory]:
    """The workspace, and a state for each split of the columns: for the usual ones, and those that fill an idle GPU."""
    geometry = geometry_of(step.engine, step.plan, real_bytes, gpu)
    prepared = preparation(step.plan, geometry, real_bytes)
    row, column = (_line_bytes(prepared, axes) for axes in (ROW, COLUMN))
    if step.row_factor:
        row += real_bytes * total_size(walk([step.row_factor]))
    part = _state_bytes(step, geometry)
    batch = _line_bytes(prepared, SAMPLED) + _line_bytes(prepared, PARAMETER)
    overhead = schedule.task_overhead(geometry, 0)
    filling = Memory(pair=part / schedule.split_unit(geometry, overhead), most=_FILLING_BYTES)
    return [Memory(batch, row + 2 * part, column, part / overhead), filling]


@lru_cache(maxsize=1024)
def of_cells(step: Pass, k: int, real_bytes: int, gpu: Gpu) -> Memory:
    """The survey, the division and a pass over cells. Its splits or lists take up to 1.5 times the coordinates."""
    dense = geometry_of(step.engine, step.plan, real_bytes, gpu)
    own, plan = survey_of(step.engine, step.plan, real_bytes, gpu), over_cells(step.plan)
    prepared = preparation(plan, geometry_of(step.engine, plan, real_bytes, gpu), real_bytes)
    surveyed = of_tables(own.tables | own.sampled, real_bytes)
    point = _VISIT_BYTES + 1.5 * own.features * real_bytes
    states = 256 + 32 * k if k else 4 * _state_bytes(step, dense)
    row, column = (point + _line_bytes(prepared, axes) + _line_bytes(surveyed, axes) for axes in (ROW, COLUMN))
    batch = division.batch_bytes(own.features, real_bytes) + 2 * own.boxed * division.NODES * real_bytes
    batch += CELLS * (_line_bytes(prepared, SAMPLED) + _line_bytes(prepared, PARAMETER))
    scratch = _TASK_BYTES + _VISITING_ROWS * _line_bytes(prepared, VISITING)
    return Memory(batch, row + states, column, scratch / cell_choice.least_pairs(step.plan), scratch)


def _line_bytes(prepared: Preparation, axes: int) -> int:
    return sum(each.line_bytes for each in prepared.outputs if each.axes == axes)


def _state_bytes(step: Pass, geometry: Geometry) -> int:
    """The bytes of one row's state in one split, with what its merge takes."""
    return geometry.chunks * geometry.chunk * {"sum": 8, "exp_sum": 32, "smallest": 64}[step.plan.reduction.kind]


def of_walk(reduction: Reduction, real_bytes: int) -> Memory:
    """The tables, the sort, the tree and the result of skipping."""
    geometry = walk_geometry(exactly(reduction), real_bytes)
    row, column, parameters = (table.width * real_bytes for table in geometry.exact)
    result = 32 * geometry.chunks * geometry.chunk
    return Memory(parameters, row + _SORT_BYTES + result, 2.5 * column + _SORT_BYTES)


def of_search(reduction: Reduction, k: int, real_bytes: int) -> list[Memory]:
    """The exact side's tables, each filter's undecided rows, the lists of candidates, and the splits of a scan."""
    tables = Memory.of_points({node: node.size * real_bytes for node in hoisted(guarded_terms(reduction))})
    rows = 3 * real_bytes * total_size(node for node in variables(reduction.value) if node.axes == ROW)
    width = reduction.width
    lists = Memory(
        row=rows + 4 * width * levels.least_capacity(k) * (levels.CODED_ROOM if on_bytes(reduction.ranked) else 1),
        pair=4 * width / levels.PAIRS_PER_CANDIDATE,
        most=4 * levels.SPARE_CANDIDATES,
    )
    return [tables, lists, Memory(pair=16 * width, most=64 * k * _SCANNING_BLOCKS)]
