"""Which engine takes a problem on a CPU, and whether its points are worth ordering. Only the times' ratios count."""

from functools import lru_cache

from ...codegen import skipping
from ...codegen.cpu.layout import LEAF, LONG_LEAF, leaf_of
from ...codegen.cpu.primitives import LONG
from ...codegen.cpu.processor import Processor
from ...codegen.terms import has_fold, operations
from ...formulas.analysis.edges import pinned, scores
from ...formulas.analysis.expansions import cheap_expansions, expansions
from ...formulas.analysis.guards import plain_terms
from ...formulas.analysis.plan import Plan, analyse, exactly, hoisted, per_pair
from ...formulas.analysis.precisions import PRECISIONS
from ...formulas.graph import COLUMN, ROW, Node
from ...formulas.reductions import Reduction
from ...formulas.skipping.coordinates import MOST_FEATURES, coordinates, is_sure_to_gain, ordering_vectors
from ..aten.backend import plan_of
from ..backend import ASKED, Pass
from ..problem import Options, Spec

# Beyond this share of the pairs, a walk is slower than visiting them all. Long leaves need fewer tests of boxes.
_MOST_SHARES = {LEAF: 0.5, LONG_LEAF: 0.7}
# Among short points, inserting neighbours takes most of the time. A walk meets the best first, and inserts far fewer.
_MOST_NEIGHBOURS_SHARE = 0.8
_BLAS_TIME = 0.5  # BLAS takes at least this share of the time that vector code takes for the same pairs

_MOST_POINTS = 2**30 - 1  # a search keeps twice a column's number in 32 bits
_MANY = 224  # features. From here on, BLAS and a repair are faster than a sum as written
_WIDE = 1024  # features of a right side, whose float64 totals no longer stay in the second cache
_PRODUCT_POINTS = 512  # on either side. With fewer, a product saves less than it takes to copy the points for it
_COLUMNS_PER_NEIGHBOUR = 400  # with fewer, over a quarter of them pass a filter, and are evaluated after all
_SORTED, _SORTED_IN_MANY_LANES = 32, 128  # the most neighbours that are kept in a sorted list
_MOST_EXPANDED_BYTES = 2**25
_LONG_FORMULA, _MOST_NODES = 5000, 50_000  # nodes: the first take seconds to compile, and the second minutes

_SECONDS_PER_OPERATION = 2e-11  # for a pair, on one thread
_SECONDS_PER_NEIGHBOUR = 1e-7
_LONG_OPERATIONS = 16  # a function such as exp takes as long as this many additions
_ORDERING_SECONDS, _SECONDS_PER_POINT, _SECONDS_PER_FEATURE = 1e-3, 1e-7, 3e-9
# The least ratios of the dense time to the ordering's, which is lost if the walk does not pay. A walk may be sure to
# gain, or a sample of its terms may show that it is likely to.
_SURE_RATIO, _LIKELY_RATIO, _RATIO, _CHEAP_RATIO = 2, 8, 20, 200
# A search is sure to gain only among so many columns: a walk meets some hundreds for any K, and inserts fewer of them.
_SURE_COLUMNS, _SURE_COLUMNS_BY_NEIGHBOURS = 512, 5000
_FEWEST_POINTS = 128  # on either side, for a walk


def step(reduction: Reduction, spec: Spec, options: Options, processor: Processor) -> Pass:
    """A problem's only pass, on `simd` or on `torch`.

    The two engines round differently, so `torch` gets nothing whose bits must match another reduction's.
    """
    real_bytes = spec.dtype.itemsize
    is_oversized = _is_oversized(spec)
    if options.engine == "simd":
        if is_oversized:
            raise ValueError(f"engine='simd' takes up to {_MOST_POINTS:,} points a side: use engine='torch'")
        if options.precision != "accurate" and not options.is_gradient and _has_products(reduction):
            raise ValueError(
                f"precision={options.precision!r} describes a matrix product, and engine='simd' takes none: "
                "use engine='torch', or precision='accurate'"
            )
        return Pass("simd", exactly(reduction), ASKED)
    if options.precision != "accurate" and reduction.kind != "smallest" and _has_products(reduction):
        reason = "a precision was asked for, which describes matrix products"
    elif is_oversized:
        reason = f"a side has over {_MOST_POINTS:,} points"
    else:
        reason = _reason_for_torch(reduction, real_bytes, _product_pays(spec, processor))
    if reason:
        return Pass("torch", plan_of(reduction, real_bytes, options.precision, spec.types), reason)
    return Pass("simd", exactly(reduction), "vector code is the fastest on a CPU")


@lru_cache(maxsize=1024)
def _reason_for_torch(reduction: Reduction, real_bytes: int, may_expand: bool) -> str:
    """Why `torch` should take a reduction that `simd` could; empty if it should not.

    Only a sum without edges and scores may round in any way (formulas/analysis/edges.py). `may_expand` says that a long
    distance would be faster as a matrix product.
    """
    is_free = reduction.kind == "sum" and not pinned(plain_terms(reduction), "sum")
    if len(per_pair(reduction.terms)) > (_LONG_FORMULA if is_free else _MOST_NODES):
        return "the formula is too long to compile"
    if not is_free or expansions(reduction.terms):  # the other engine would hoist them whole
        return ""
    products = plan_of(reduction, real_bytes, "accurate", ()).products if has_fold(reduction.terms, _MANY) else ()
    if any(product.features >= _MANY and not product.trusts_zero for product in products):
        return f"BLAS is faster for a distance of {_MANY} features or more" if may_expand else ""
    has_wide_side = reduction.value.size == 1 and reduction.weight.axes == COLUMN and reduction.width >= _WIDE
    return f"BLAS is faster for a right side of {_WIDE} features or more" if has_wide_side else ""


@lru_cache(maxsize=1024)
def _has_products(reduction: Reduction) -> bool:
    """Whether it holds a matrix product. In a softmax only the scores count, so its gradients take the same engine."""
    parts = [Reduction("sum", score) for score in scores(plain_terms(reduction), reduction.kind)] or [reduction]
    return any(analyse(part, PRECISIONS["accurate"]).products for part in parts)


def obstacle(step: Pass, spec: Spec, options: Options) -> str | None:
    """Why a pass cannot skip, whatever its data. A sum that would go to BLAS for its speed first tries a walk."""
    if not options.skips:
        return "skip=False"
    if step.engine != "simd" and (options.precision != "accurate" or _is_oversized(spec)):
        return "this engine visits every pair"
    if has_large_expansions(step.plan.reduction, spec):
        return "its boxes would take far more memory than its data"
    return skipping.obstacle(exactly(step.plan.reduction), may_project=True)


def _is_oversized(spec: Spec) -> bool:
    return max(spec.rows, spec.columns) > _MOST_POINTS


def may_walk(spec: Spec) -> bool:
    """Whether there are points enough for a walk. This quick test spares small calls the analysis."""
    return min(spec.rows, spec.columns) > _FEWEST_POINTS


def _product_pays(spec: Spec, processor: Processor) -> bool:
    """Whether a long distance is worth expanding into a product, which has no subtractions."""
    return min(spec.rows, spec.columns) >= _PRODUCT_POINTS and not processor.adds_for_free


def filter_pays(spec: Spec, processor: Processor) -> bool:
    """Whether a search should first bound its long distances by a product."""
    return spec.columns >= _COLUMNS_PER_NEIGHBOUR * spec.k and _product_pays(spec, processor)


def sorted_list_pays(spec: Spec, processor: Processor) -> bool:
    """Whether a search should keep sorted lists, and not heaps.

    All the lanes insert into their sorted lists at once, in K steps. Into their heaps they insert in turn.
    """
    return spec.k <= _SORTED or (spec.k <= _SORTED_IN_MANY_LANES and processor.vector_bytes >= 8 * spec.dtype.itemsize)


def has_large_expansions(reduction: Reduction, spec: Spec) -> bool:
    """Whether the terms have cheap expansions that, if hoisted, would take much more memory than the result."""
    if not (found := cheap_expansions(reduction.terms)):
        return False
    features = sum(node.size * (spec.rows if node.axes == ROW else spec.columns) for node in found)
    return spec.batches * (features - spec.rows * reduction.width) * spec.dtype.itemsize > _MOST_EXPANDED_BYTES


@lru_cache(maxsize=1024)
def coordinate_vectors(reduction: Reduction) -> tuple[Node, Node]:
    """The coordinates by which a row and a column are ordered, in a reduction that can skip."""
    found = coordinates(reduction, may_project=True)
    assert not isinstance(found, str), found
    return ordering_vectors(found)


def samples_terms(reduction: Reduction, spec: Spec) -> bool:
    """Whether the probe (probes.py) tests the terms of some pairs, which says more than their points do."""
    is_dense_sum = reduction.kind != "smallest" and not spec.is_sparse
    return is_dense_sum and coordinate_vectors(reduction)[1].size <= MOST_FEATURES


def ordering_pays(plan: Plan, spec: Spec, pairs: int) -> bool:
    """Whether the dense pass takes long enough to risk the time of ordering the points."""
    columns = pairs / (spec.batches * spec.rows)
    if is_sure_to_gain(plan.reduction) and columns >= max(_SURE_COLUMNS, _SURE_COLUMNS_BY_NEIGHBOURS / (2 + spec.k)):
        least = _SURE_RATIO
    else:
        least = _LIKELY_RATIO if samples_terms(plan.reduction, spec) else _RATIO
    return _ratio_to_ordering(plan, spec, pairs) >= least


def ordering_is_cheap(plan: Plan, spec: Spec, pairs: int) -> bool:
    return _ratio_to_ordering(plan, spec, pairs) >= _CHEAP_RATIO


def _ratio_to_ordering(plan: Plan, spec: Spec, pairs: int) -> float:
    point = _SECONDS_PER_POINT + _SECONDS_PER_FEATURE * _features(plan)
    ordering = _ORDERING_SECONDS + point * spec.batches * (spec.rows + spec.columns)
    return seconds(plan, spec, spec.batches * spec.rows, pairs) / ordering


def most_share(step: Pass, spec: Spec) -> float:
    """The share of the pairs up to which the pass's walk is faster than the pass itself."""
    assert step.skipping
    leaf = leaf_of(step.skipping)
    if spec.k > 1 and leaf == LEAF:
        return _MOST_NEIGHBOURS_SHARE
    return _MOST_SHARES[leaf] * (1 if step.engine == "simd" else _BLAS_TIME)


def seconds(plan: Plan, spec: Spec, rows: int, pairs: int) -> float:
    """A rough estimate of the time for so many rows and pairs, on one thread."""
    selecting = _SECONDS_PER_NEIGHBOUR * rows * spec.k
    return selecting + _operations(plan) * spec.dtype.itemsize / 4 * _SECONDS_PER_OPERATION * pairs


@lru_cache(maxsize=1024)
def _operations(plan: Plan) -> int:
    long = sum(node.size for node in per_pair(plan.estimates) if node.op in LONG)
    if plan.reduction.kind == "exp_sum":
        long += 1
    return operations(plan.estimates, plan.reduction.width) + _LONG_OPERATIONS * long


@lru_cache(maxsize=1024)
def _features(plan: Plan) -> int:
    """What the formula reads of a column, all of which is ordered and boxed."""
    return sum(node.size for node in hoisted(plan.estimates) if node.axes == COLUMN)
