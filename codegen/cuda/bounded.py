"""The geometry of kernels/bounded.cuh: `direct`, with a second form of the terms that has tables of its own."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ...formulas.accuracy.bounded import BoundedForm, bounded_form
from ...formulas.accuracy.errors import Bias
from ...formulas.analysis.plan import Plan, hoisted
from ...formulas.graph import ROW
from ..terms import Evaluated, instructions, power_of_two, unguarded, with_vector_product_apart
from .geometry import MOST_ROWS, Geometry, batch_of, direct
from .hardware import MMA_CAPABILITY, Gpu
from .tables import Tables, arrange

_MOST_OPERATIONS = 64  # beside more, the few instructions that a bounded form saves do not count
_MOST_ROW_INPUTS = 64  # a row's inputs are held in registers
_REGISTERS = 112  # for the rows of a thread, with their states
_FRAGMENT_REGISTERS = 6  # a row's share of the tensor cores' operands and accumulators


@dataclass(frozen=True, kw_only=True)
class Bounded(Geometry):
    form: BoundedForm  # the plan's bounded form, with its terms as the kernel evaluates them
    bounded: Tables  # the inputs of `form`
    form_rows: int  # a thread's rows in the bounded form. On tensor cores, a quad of lanes has the same rows
    form_batch: int  # the columns that a thread takes at a time in the bounded form

    @property
    def tables(self) -> dict[str, Tables]:
        return {"exact": self.exact, "bounded": self.bounded}


@lru_cache(maxsize=1024)
def bounded(plan: Plan, gpu: Gpu, most_rows: int = MOST_ROWS) -> Bounded | None:
    """The geometry in float32. None unless the plan has a bounded form that saves enough to be worth compiling."""
    whole = direct(plan, 4, most_rows)
    # Tensor cores give a thread two rows or more. Where `direct` has registers for only one, they would not fit.
    has_tensor_cores = gpu.capability >= MMA_CAPABILITY and whole.rows > 1
    bias = Bias.of(0, 2 * gpu.truncation) if has_tensor_cores else None  # an exponent passes two truncating MMAs
    form = bounded_form(plan.reduction, bias)
    if form is None or whole.chunks > 1 or not whole.stages_columns:
        return None
    terms = with_vector_product_apart(Evaluated(unguarded(form.terms, "sum", 4, has_plain_forms=True)), "sum").terms
    cost = instructions(terms, whole.chunk)
    tables = arrange((*terms, form.row, form.column, *form.sides), 4, _MOST_ROW_INPUTS, is_chunked=False)
    if cost > _MOST_OPERATIONS or tables.rows.access != "Held":
        return None
    rows, batch = whole.rows, batch_of(whole.rows, cost, whole.chunk)
    if form.sides:
        per_row = whole.chunk + sum(node.size for node in hoisted(terms) if node.axes == ROW) + _FRAGMENT_REGISTERS
        rows = max(power_of_two(_REGISTERS // per_row, 4 * whole.rows), 2)
        batch = max(batch_of(rows, cost, 1), 2)
    shared_bytes = max(whole.shared_bytes, whole.columns * tables.columns.width * 4)
    fields: dict[str, Any] = vars(whole) | {"engine": "bounded", "shared_bytes": shared_bytes}
    return Bounded(
        **fields,
        form=form._replace(terms=terms),
        bounded=tables,
        form_rows=rows,
        form_batch=batch,
    )
