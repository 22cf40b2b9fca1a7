"""Whether a problem is worth ordering, and how few of its pairs the walk must then visit. It needs no GPU.

Times are an H200's. Only their ratios count, which other GPUs roughly share.
"""

from functools import lru_cache

from ...codegen.cuda import walk as walks
from ...codegen.cuda.roofline import by_unit
from ...codegen.skipping import obstacle as formula_obstacle
from ...formulas.analysis.plan import Plan, exactly
from ...formulas.reductions import Reduction
from ...formulas.skipping.coordinates import is_sure_to_gain
from ..backend import Pass
from ..problem import Options, Spec
from ..sparsity import BlockCSR

_LEAST_PAIRS = 2**27  # no formula that can skip takes long enough for fewer

_ABOVE_FLOOR = 1.6  # a dense pass's time over that of its products or its ordinary instructions
_UNHIDDEN = 0.9  # a dense pass's time over that of its exponentials plus its instructions, which overlap little
# A dense search for several neighbours also takes a fixed time for its filter, and a time for each neighbour it keeps.
_FILTER_SECONDS, _SECONDS_PER_KEPT = 5e-4, 5e-10
_SECONDS_PER_HEAP_ENTRY = 5e-11  # the same on `direct`
_WALK_COST = 2.5  # a visited pair's time over its time on `direct`: twice, and more where a few packets finish late
# Fewer rows leave the GPU partly idle, since the walk does not split the columns. A search waits longer for each leaf.
_FULL_ROWS, _FULL_SEARCH_ROWS = 2**16, 2**17
_ORDERING_SECONDS, _SECONDS_PER_POINT = 1.5e-4, 3e-10
_LEAST_RATIO = 20  # of the dense time to the ordering's, which is lost if the walk does not pay
_LEAST_SURE_RATIO = 4  # for a walk that `is_sure_to_gain`


def may_skip(reduction: Reduction, spec: Spec, options: Options) -> bool:
    """A quick test, which spares small calls the analysis. `most_share` has the last word."""
    return spec.pairs >= _LEAST_PAIRS and obstacle(reduction, spec, options) is None


def obstacle(reduction: Reduction, spec: Spec, options: Options) -> str | None:
    """Why the formula or the options rule skipping out at any size, if they do."""
    if not options.skips:
        return "skip=False"
    if options.engine not in ("auto", "direct") or options.precision != "accurate":
        return "it needs the default precision, and the engine 'auto' or 'direct'"
    if spec.k > walks.MOST_KEPT:
        return f"it serves up to {walks.MOST_KEPT} neighbours"
    return formula_obstacle(exactly(reduction))


def most_share(passes: tuple[Pass, ...], spec: Spec, csr: BlockCSR | None) -> float:
    """The share of the pairs up to which a walk is faster than the passes; 0 if ordering the points costs too much."""
    plan = passes[0].skipping
    return _most_share(plan, passes, spec, spec.pairs_within(csr)) if plan else 0


@lru_cache(maxsize=1024)
def _most_share(plan: Plan, passes: tuple[Pass, ...], spec: Spec, pairs: int) -> float:
    geometry = walks.walk(plan, spec.dtype.itemsize)
    is_search = plan.reduction.kind == "smallest"
    rows = spec.batches * spec.rows * geometry.chunks
    dense = pairs * sum(pair_seconds(step.plan) for step in passes[: 1 if is_search else None])
    if passes[0].plan.has_heaps:
        dense += _SECONDS_PER_HEAP_ENTRY * rows * spec.k
    elif is_search and spec.k > 1:
        dense += _FILTER_SECONDS + _SECONDS_PER_KEPT * rows * spec.k
    ordering = _ORDERING_SECONDS + _SECONDS_PER_POINT * spec.batches * (spec.rows + spec.columns)
    if not pairs or dense < ordering * (_LEAST_SURE_RATIO if is_sure_to_gain(plan.reduction) else _LEAST_RATIO):
        return 0
    busy = min(rows / (_FULL_SEARCH_ROWS if is_search else _FULL_ROWS), 1)
    return min(busy * dense / (_WALK_COST * pairs * pair_seconds(plan)), 1)


def pair_seconds(plan: Plan) -> float:
    """About how long a pair takes without skipping."""
    products, specials, instructions = (each.seconds for each in by_unit(plan, pairs=1))
    return max(_ABOVE_FLOOR * max(products, instructions), _UNHIDDEN * (specials + instructions))
