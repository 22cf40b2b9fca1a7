"""A plan's survey of cells: the source of its pilot, its boxes and its itineraries, and the tables that they read."""

from dataclasses import dataclass
from functools import lru_cache

from ...formulas.accuracy import floors
from ...formulas.accuracy.errors import Accuracy
from ...formulas.analysis.factors import factor
from ...formulas.analysis.plan import Plan
from ...formulas.graph import COLUMN, ONE, PAIR, PARAMETER, ROW, Node
from ...formulas.operations import NAN
from ...formulas.skipping import cells
from ...formulas.skipping.bounds import box_ends
from ..terms import operations
from .printer import REALS, header_source
from .structs import constants_of, formula
from .tables import Table, Tables, in_place, of_boxes, table_of, unpadded

# Beyond these, the terms have no bounds, and the cells only centre them.
_MOST_OPERATIONS = 256  # of the terms
_MOST_BOUNDING_OPERATIONS = 1024  # of their bounds: 7,000 take over 20 s to compile
_MOST_BOXED = 32  # features of a column

_KERNELS = """
extern "C" __global__ __launch_bounds__(PILOT_COLUMNS) void pilot(const __grid_constant__ PilotArguments arguments) {
  Pilot<Config>{arguments}.run();
}

extern "C" __global__ __launch_bounds__(32 * SHELLS) void boxes(const __grid_constant__ BoxArguments arguments) {
  fill_boxes<Config>(arguments);
}

extern "C" __global__ __launch_bounds__(Itinerary<Config>::THREADS, IS_DOUBLE ? 1 : 2) void itinerary(
    const __grid_constant__ ItineraryArguments arguments) {
  Itinerary<Config>{arguments}.run();
}
"""


@dataclass(frozen=True, eq=False)
class Survey:
    lead: cells.Lead
    tables: dict[str, Tables]  # by their names as arguments. A search's "lines" have all that it reads of a column
    sampled: dict[str, Tables]  # those that the pilot reads
    boxed: int  # the features of a column that a box encloses
    source: str

    @property
    def features(self) -> int:
        return self.lead.row.size


@lru_cache(maxsize=1024)
def survey(plan: Plan, accuracy: Accuracy, real_bytes: int) -> Survey:
    """The survey of a plan that has a lead. `accuracy` is that of its kernel without cells."""
    lead = cells.lead(plan)
    kind = plan.reduction.kind
    assert not isinstance(lead, str), lead
    columns, bounds = _bounds(plan, cells.terms_to_bound(plan, real_bytes), lead, real_bytes)
    boxed = sum(node.size for node in columns.inputs)
    doubt = cells.doubts(plan, lead, accuracy)

    def alone(node: Node, axes: int) -> Table:
        return unpadded(table_of([node], axes, real_bytes))

    nothing = table_of((), PARAMETER, real_bytes)
    tables = {
        "coordinates": Tables(alone(lead.row, ROW), alone(lead.column, COLUMN), nothing),
        "bounds": in_place(bounds, real_bytes)._replace(columns=columns),
    }
    sampled = tables | {"doubt": in_place(doubt, real_bytes)}
    if kind == "smallest":
        tables["lines"] = Tables(nothing, unpadded(in_place(plan.terms, real_bytes).columns), nothing)
    weight = plan.estimates[1]
    found = factor(weight) if weight.size > 1 and weight.axes == PAIR else None
    constants = constants_of(
        FEATURES=lead.row.size,
        BOXED=boxed,
        BOXED_WIDTH=columns.width,
        IS_SEARCH=kind == "smallest",
        IS_EXP_SUM=kind == "exp_sum",
        IS_ONE_VECTOR=bool(found and found.is_difference),  # as in a review, its entries share one floor
        FLOOR_SHARE=floors.SHARE,
    )
    source = f"""using real = {REALS[real_bytes]};
#include "itinerary.cuh"

{formula("BoundsFormula", bounds, tables["bounds"]._replace(columns=of_boxes(columns, boxed)), 1)}

{formula("DoubtFormula", doubt, sampled["doubt"], 1)}

struct Config {{
  using Bounds = BoundsFormula;
  using Doubt = DoubtFormula;
{constants}
}};
{_KERNELS}"""
    return Survey(lead, tables, sampled, boxed, source)


def _bounds(plan: Plan, terms: tuple[Node, Node], lead: cells.Lead, real_bytes: int) -> tuple[Table, tuple[Node, Node]]:
    """What a box encloses of the columns, and the terms' bounds over it. Those that would be too long are unknown."""
    inputs = cells.column_inputs(plan, terms, lead)
    if operations(terms, 1) <= _MOST_OPERATIONS and sum(node.size for node in inputs) <= _MOST_BOXED:
        columns = table_of(inputs, COLUMN, real_bytes)
        bounds = cells.cell_bounds(plan, terms, lead, box_ends(columns.inputs), real_bytes)
        if operations(bounds, 1) <= _MOST_BOUNDING_OPERATIONS:
            return columns, bounds
    return table_of((), COLUMN, real_bytes), (NAN, ONE)


def division_source(real_bytes: int) -> str:
    """The source of the kernels that divide points into cells, whatever the formula."""
    return header_source("division", real_bytes)
