"""Which formulas a kernel can walk a tree of boxes for, on any target (docs/skipping.md)."""

from functools import lru_cache

from ..formulas.analysis.plan import Plan, hoisted, per_pair
from ..formulas.graph import COLUMN, FOLDS, SCANS
from ..formulas.skipping.coordinates import coordinates
from .terms import operations

_CHUNK = 16  # a pair's operations are counted for so many features of the result
_MOST_FEATURES = 1024  # the most that the result may have, and that the formula may read of a column
_LONGEST_FOLD = 64  # the most features that a pair may loop over
_MOST_OPERATIONS = 256  # the bounds of a formula are some ten times as long, and take seconds to compile
_MOST_LOOPED = 48  # where folds stay loops, so many operations on vectors of any length are allowed too


@lru_cache(maxsize=1024)
def obstacle(plan: Plan, may_project: bool = False) -> str | None:
    """Why a plan that is evaluated as written can have no walk, if it cannot.

    `may_project` is for a target that takes points of many features: it orders them by their principal axes, and its
    folds stay loops, whose code is short at any length.
    """
    reduction = plan.reduction
    nodes = per_pair(plan.estimates)
    if isinstance(found := coordinates(reduction, may_project), str):
        return found
    if reduction.kind == "smallest" and reduction.width > 1:
        return "it ranks each of several features"
    if any(node.op in SCANS for node in nodes):
        return "each pair has a table of soft-DTW"
    unrolled = ("collect",) if may_project else (*FOLDS, "collect")
    if any(node.op in unrolled and node.args[0].size > _LONGEST_FOLD for node in nodes):
        return f"each pair has a loop over more than {_LONGEST_FOLD} features"
    is_short = may_project and len(nodes) <= _MOST_LOOPED
    if not is_short and operations(plan.estimates, min(reduction.width, _CHUNK)) > _MOST_OPERATIONS:
        return f"a pair takes more than {_MOST_OPERATIONS} operations"
    # Intervals grow with each such product, until they rule nothing out.
    if any(inner.op == "collect" for node in nodes if node.op == "collect" for inner in per_pair(node.args)):
        return "each pair has a chain of matrix products"
    if max(reduction.width, sum(node.size for node in hoisted(plan.estimates) if node.axes == COLUMN)) > _MOST_FEATURES:
        return f"its result or a column has more than {_MOST_FEATURES:,} features"
    return None
