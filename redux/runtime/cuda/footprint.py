"""Bounds on the memory that the compiled engines hold."""

from functools import lru_cache

from ...codegen.cuda.hardware import Gpu
from ...codegen.cuda.preparation import preparation
from ...codegen.cuda.walk import walk as walk_geometry
from ...formulas.analysis.guards import guarded_terms
from ...formulas.analysis.plan import exactly, hoisted
from ...formulas.graph import COLUMN, ROW, walk
from ...formulas.reductions import Reduction
from ...formulas.variables import variables
from ..backend import Memory, Pass, total_size
from . import search, sums
from .kernels import geometry_of

_SCANNING_BLOCKS = 2**13  # more than any GPU runs at once
_SORT_BYTES = 56  # for a point: 24 in the sort, and the rest while a pattern's blocks are written into the keys


@lru_cache(maxsize=1024)
def of_pass(step: Pass, real_bytes: int, gpu: Gpu) -> Memory:
    """The workspace, and a state for each split of the columns."""
    geometry, reduction = geometry_of(step.engine, step.plan, real_bytes, gpu), step.plan.reduction
    outputs = preparation(step.plan, geometry, real_bytes).outputs
    row, column = (sum(each.line_bytes for each in outputs if each.axes == axes) for axes in (ROW, COLUMN))
    if step.row_factor:
        row += real_bytes * total_size(walk([step.row_factor]))
    part = geometry.chunks * geometry.chunk * {"sum": 8, "exp_sum": 32, "smallest": 64}[reduction.kind]
    batch = sum(each.line_bytes for each in outputs if each.axes not in (ROW, COLUMN))
    return Memory(batch, row + 2 * part, column, part / sums.task_overhead(geometry.chunk, 0))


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
        row=rows + 4 * width * search.least_capacity(k),
        pair=4 * width / search.PAIRS_PER_CANDIDATE,
        most=4 * search.SPARE_CANDIDATES,
    )
    return [tables, lists, Memory(pair=16 * width, most=64 * k * _SCANNING_BLOCKS)]
