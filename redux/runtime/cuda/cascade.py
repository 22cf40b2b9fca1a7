"""Which of a search's filters pay at a problem's sizes."""

from functools import lru_cache

from ...codegen.cuda.geometry import MOST_IN_HEAPS, short_search
from ...codegen.terms import operations
from ...formulas.analysis.plan import exactly, keeping_one, per_pair, with_heaps
from ...formulas.reductions import Reduction
from ..backend import Pass
from ..problem import Options, Spec

SCAN = "scan"  # what `explain` calls the engine of a search with no filter, which ranks every pair

_SCANNED_ROWS = 2  # packing the columns for a filter takes as long as scanning them for this many rows
_SCANNED_OPERATIONS = 2**28  # a filter's launches take as long as a scan of this many operations
_UNDECIDED_COST = 8  # the GPU idles through the launches for undecided rows, and those often need several filters
_ONE_PASS = 16  # for k = 1, beyond this many columns a row, packing them again for near ties costs more than levels
_NARROW_LEAST = 12  # up to this many features, `direct` finds a single value, since no data can slow it down
_MANY_LINES, _BUSY_LINES = 2**13, 2**15  # `direct` has a thread a line: the first keeps a GPU busy, the second fills it
# The filter `bytes` needs this many columns for each kept value, and this many pairs times features.
_CODED_COLUMNS, _CODED_TERMS = 1000, 3 * 10**11
_MOST_SEATED = 32  # the largest k that takes its thresholds from seats, of which a row has up to 64
# Beyond this many columns for each kept value, the second pass costs what seats save (16 to 256 features, H200).
_SEATED_COLUMNS = 1500
# In operations of `direct`: a filter's launches, which a pattern's levels multiply, and the candidates of a value.
_FILTER_OPERATIONS, _SPARSE_LAUNCHES, _OPERATIONS_PER_KEPT = 8e9, 4, 15_000


def filters(offered: tuple[Pass, ...], spec: Spec, options: Options) -> tuple[Pass, ...]:
    """The filters in their order; or else a single pass, of a scan or of `direct`."""
    if offered[0].engine == "bytes":
        exact = filters(offered[1:], spec, options)
        return offered if exact[0].engine == "fma" and _bytes_pay(offered[0], spec) else exact
    first, plan = offered[0], offered[0].plan
    is_automatic = (options.engine, options.precision) == ("auto", "accurate")
    if is_automatic and not spec.is_sparse and is_scanned(plan.reduction, spec):
        reason = "the search is so small that no filter pays, and every pair is evaluated as written"
        return (Pass(SCAN, exactly(plan.reduction), reason),)
    if first.engine == "direct":
        return (unfiltered(plan.reduction, spec, first.reason),)
    features = sum(product.features for product in plan.products) + sum(fold.features for fold in plan.tiled)
    has_seats = _takes_seats(first, spec)
    if is_automatic and _is_short(plan.reduction, spec, has_seats or spec.has_ceilings):
        return (unfiltered(plan.reduction, spec, "each row has so few columns that no filter pays"),)
    if is_automatic and (spec.k == 1 or spec.is_sparse) and features <= _NARROW_LEAST:
        return (unfiltered(plan.reduction, spec, f"up to {_NARROW_LEAST} features, no filter pays for this search"),)
    if spec.k == 1 and not spec.is_sparse and plan.products and spec.columns <= _ONE_PASS * spec.batches * spec.rows:
        return first._replace(plan=keeping_one(plan)), *offered[1:]
    return first._replace(has_seats=has_seats), *offered[1:]


def unfiltered(reduction: Reduction, spec: Spec, reason: str = "") -> Pass:
    """The search on `direct`, which evaluates every pair."""
    plan = exactly(reduction)
    if 1 < spec.k <= MOST_IN_HEAPS and reduction.width == 1:
        plan = with_heaps(plan)
    return Pass("direct", keeping_one(plan) if spec.k == 1 else plan, reason)


def _bytes_pay(step: Pass, spec: Spec) -> bool:
    """Whether the exact filter takes long enough to pay for the sample and the further candidates of `bytes`."""
    is_long = spec.columns >= _CODED_COLUMNS * spec.k and spec.pairs * step.plan.products[0].features >= _CODED_TERMS
    return is_long and not (spec.is_sparse or spec.has_ceilings)


def _takes_seats(step: Pass, spec: Spec) -> bool:
    """Whether a second pass over a row's columns costs less than the candidates of the levels that it replaces."""
    plan = step.plan
    columns = spec.band[1] if spec.is_sparse else spec.columns
    if not plan.products or plan.tiled or plan.precision.is_integer or plan.reduction.width > 1:
        return False
    is_busy = spec.is_sparse or spec.batches * spec.rows >= _MANY_LINES
    return is_busy and 1 < spec.k <= _MOST_SEATED and columns <= _SEATED_COLUMNS * spec.k


def _is_short(reduction: Reduction, spec: Spec, has_no_levels: bool) -> bool:
    """Whether `direct` takes all of a row's columns in less time than a filter's launches and its candidates take."""
    lines = spec.batches * spec.rows
    columns = spec.band[1] if spec.is_sparse else spec.columns
    if spec.k > MOST_IN_HEAPS or reduction.width > 1 or (lines < _MANY_LINES and not spec.is_sparse):
        return False
    if not short_search(exactly(reduction), spec.dtype.itemsize):
        return False
    rounds = _SPARSE_LAUNCHES if spec.is_sparse and not has_no_levels else 1
    launches = _FILTER_OPERATIONS * rounds / max(lines, _BUSY_LINES)
    candidates = _OPERATIONS_PER_KEPT * spec.k / (3 if has_no_levels else 1)
    return columns * operations(reduction.terms, 1) * spec.dtype.itemsize / 4 <= candidates + launches


def is_scanned(reduction: Reduction, spec: Spec, is_undecided: bool = False) -> bool:
    """Whether evaluating every pair is faster than any filter. `is_undecided` is for rows that a filter has left."""
    work = spec.pairs * reduction.width * _operations(reduction) // (_UNDECIDED_COST if is_undecided else 1)
    return spec.rows * reduction.width <= _SCANNED_ROWS or work <= _SCANNED_OPERATIONS


@lru_cache(maxsize=1024)
def _operations(reduction: Reduction) -> int:
    """Roughly, the instructions that a scan spends on one pair."""
    return 32 + sum(node.size for node in per_pair(reduction.terms)) // 2
