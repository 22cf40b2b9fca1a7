"""Which of a search's filters are worth taking at a problem's sizes."""

from functools import lru_cache

from ...formulas.analysis.plan import exactly, keeping_one, per_pair
from ...formulas.reductions import Reduction
from ..problem import Options, Problem
from .choice import Pass

_SCANNED_ROWS = 2  # packing the columns takes as long as scanning them this often
_SCANNED_OPERATIONS = 2**28  # and a filter's launches as long as a scan of so many
_ONE_PASS = 16  # with more columns for each row, packing them again for the near ties costs more than levels do
_NARROW_LEAST = 12  # features: up to here, one value is found by `direct`, which no data can slow down


def filters(offered: tuple[Pass, ...], problem: Problem, options: Options) -> tuple[Pass, ...]:
    """None at all for a scan of every pair, or else the filters in order, or one pass of `direct`."""
    first, keeps_one, is_sparse = offered[0], problem.k == 1, problem.pattern is not None
    plan, is_automatic = first.plan, (options.engine, options.precision) == ("auto", "accurate")
    if is_automatic and not is_sparse and is_scanned(plan.reduction, problem):
        return ()
    if first.engine == "direct":
        return (unfiltered(plan.reduction, problem, first.reason),)
    features = sum(product.features for product in plan.products) + sum(fold.features for fold in plan.tiled)
    if is_automatic and (keeps_one or is_sparse) and features <= _NARROW_LEAST:
        return (unfiltered(plan.reduction, problem, f"up to {_NARROW_LEAST} features, no filter pays for this search"),)
    if keeps_one and not is_sparse and plan.products and problem.columns <= _ONE_PASS * problem.batches * problem.rows:
        return first._replace(plan=keeping_one(plan)), *offered[1:]
    return offered


def unfiltered(reduction: Reduction, problem: Problem, reason: str = "") -> Pass:
    plan = exactly(reduction)
    return Pass("direct", keeping_one(plan) if problem.k == 1 else plan, reason)


def is_scanned(reduction: Reduction, problem: Problem) -> bool:
    """Whether evaluating every pair is faster than any filter."""
    pairs = problem.batches * problem.rows * problem.columns * reduction.width
    return problem.rows * reduction.width <= _SCANNED_ROWS or pairs * _operations(reduction) <= _SCANNED_OPERATIONS


@lru_cache(maxsize=1024)
def _operations(reduction: Reduction) -> int:
    return 32 + sum(node.size for node in per_pair(reduction.terms)) // 2
