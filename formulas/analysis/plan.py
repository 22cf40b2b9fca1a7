"""The analysis of a reduction into a `Plan`, which every engine runs."""

from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from itertools import accumulate
from operator import add, mul
from typing import NamedTuple

from ..graph import COLUMN, FOLDS, PAIR, Node, is_hoisted, rewrite, supplied, walk
from ..operations import NAN, equal, less, strong_mul, where
from ..reductions import Reduction
from ..singularities import varies_with_distance, with_poles_marked
from .factors import Factor, factor, scalars_times_vectors
from .guards import guarded_terms, is_guarded, plain_terms
from .precisions import PRECISIONS, Precision
from .rewrites import unrolled_sum
from .separation import Product, distance, separate

MOST_PRODUCTS = 4  # each costs an engine a tile of accumulators; further sums stay folds
FEW_FEATURES = 8  # up to here, a GPU evaluates a sum as written faster than it takes and repairs a product
NARROW = 4  # a result of so few features is cheaper pair by pair than as a second product


class Fold(NamedTuple):
    """A sum, minimum or maximum over the features of `summand`, a scalar formula of one feature of each operand."""

    op: str
    features: int
    summand: Node
    left: tuple[Node, ...]  # the operands of a row, and the parameters
    right: tuple[Node, ...]  # the operands of a column


@dataclass(frozen=True, eq=False)
class Plan:
    """How the engines compute a reduction.

    A pair's terms can be had in two ways: exactly, from `terms`, or by `estimates`, which take the products and lack
    the guards (guards.py). In a sum, an estimate stands for the term wherever it is finite and its error cannot matter
    (accuracy/screening.py, accuracy/review.py). For the smallest values it only rules pairs out (accuracy/bounds.py).
    All other pairs are evaluated exactly.
    """

    reduction: Reduction
    precision: Precision
    products: tuple[Product, ...]
    estimates: tuple[Node, ...]
    factor: Factor | None = None  # the weight, if a second product is to take it
    tiled: tuple[Fold, ...] = ()  # the folds that the `fma` engine takes instead of products
    verdicts: tuple[int | str, ...] = ()  # for each fold: its index in `products` or `tiled`, or why it has none
    conditions: tuple[Node, ...] = ()  # hoisted tests that the scalars factored out of sums are in range
    enclosure: tuple[Node, Node] | None = None  # bounds on its one fold, in terms of a sum over bytes (manhattan.py)
    is_part: bool = False  # whether it is one of a sum's parts, which may cancel and so must round products alike
    riders: tuple["Plan", ...] = ()  # further sums that its kernel takes from the same products (riders.py)

    # The rest select a variant of the kernel. Plans compare by identity, so the functions that set these are cached.
    by_cells: bool = False  # it centres each cell of columns by itself (docs/cells.md)
    is_bounded: bool = False  # a sum also has its bounded form (accuracy/bounded.py)
    keeps_one: bool = False  # a search finds only the single smallest value
    bounds_above: bool = False  # a search finds only upper bounds on some of the smallest values
    is_permuted: bool = True  # a tiled search takes the columns in a permuted order, and not as given
    has_heaps: bool = False  # a search keeps each row's values in shared memory, and not in its output
    lists_pairs: bool = False  # it lists the pairs whose value is 0 (masks.py), and ranks none

    @property
    def terms(self) -> tuple[Node, ...]:
        return guarded_terms(self.reduction)

    @property
    def is_guarded(self) -> bool:
        return is_guarded(self.reduction)

    @property
    def folds(self) -> list[Node]:
        """The sums, minima and maxima over features that are left for each pair."""
        return [node for node in per_pair(self.estimates) if node.op in FOLDS]


def product_value(index: int) -> Node:
    """What stands for the value of `products[index]`, or of `tiled[index]`, in the estimates."""
    return supplied("product", index, PAIR)


@lru_cache(maxsize=4096)
def per_pair(roots: tuple[Node, ...]) -> tuple[Node, ...]:
    """The nodes that must be computed for each pair, arguments first."""
    return tuple(node for node in walk(roots, stop=is_hoisted) if node.axes == PAIR)


@lru_cache(maxsize=4096)
def hoisted(roots: tuple[Node, ...]) -> tuple[Node, ...]:
    """The largest subformulas that depend on i alone, on j alone or on neither: the inputs of the work per pair."""
    return tuple(node for node in walk(roots, stop=is_hoisted) if is_hoisted(node) and node.op != "constant")


@lru_cache(maxsize=1024)
def as_written(reduction: Reduction, precision: Precision) -> Plan:
    """The plan that takes no products: every sum over the features is a fold."""
    return Plan(reduction, precision, (), plain_terms(reduction))


def exactly(reduction: Reduction) -> Plan:
    """The plan by which a search evaluates its candidates: as written, whatever the precision."""
    return as_written(reduction, PRECISIONS["accurate"])


@lru_cache(maxsize=1024)
def with_unrolled_sums(plan: Plan, most: int) -> Plan:
    """The same plan, with each fold that sums up to `most` features written out as scalars."""
    return replace(plan, estimates=rewrite(plan.estimates, lambda node: unrolled_sum(node, most)))


@lru_cache(maxsize=1024)
def analyse(reduction: Reduction, precision: Precision) -> Plan:
    """The plan that takes each sum over a pair's features as a matrix product, where it separates."""
    products: list[Product] = []
    verdicts: list[int | str] = []
    conditions: list[Node] = []

    def as_product(node: Node) -> Node:
        if node.op not in FOLDS or node.axes != PAIR:
            return node
        found = separate(node.args[0]) if node.op == "sum" else f"only a sum can be one, not {node.op}"
        if not isinstance(found, str) and found[0] not in products and len(products) == MOST_PRODUCTS:
            found = f"a formula has up to {MOST_PRODUCTS} products"
        if isinstance(found, str):
            verdicts.append(found)
            return node
        product, scalars = found
        if product not in products:
            products.append(product)
        verdicts.append(products.index(product))
        is_strong = any(inner.op in ("strong_mul", "strong_div") for inner in per_pair(node.args))
        scalars, in_range = _joined(scalars)
        conditions.extend(in_range)
        return reduce(strong_mul if is_strong else mul, scalars, product_value(products.index(product)))

    estimates = rewrite(plain_terms(reduction), as_product)
    return Plan(
        reduction, precision, tuple(products), estimates, verdicts=tuple(verdicts), conditions=tuple(conditions)
    )


def _joined(scalars: list[Node]) -> tuple[list[Node], list[Node]]:
    """The scalars of a product with the hoisted ones multiplied together, and tests that these stay in range.

    Multiplying the product by each in turn could overflow on the way. The joint factor is NaN where a test fails.
    """
    shared = sorted((s for s in scalars if s.axes != PAIR and s.op != "constant"), key=lambda scalar: scalar.axes)
    if len(set(shared)) < 2:
        return scalars, []
    of_rows = [scalar for scalar in shared if scalar.axes != COLUMN]
    of_columns = [scalar for scalar in shared if scalar.axes == COLUMN]
    sides = [side for side in (of_rows, of_columns) if side]
    reach = 2.0 ** (120 // len(sides))
    factors, conditions = [], []
    for side in sides:
        magnitudes = map(abs, accumulate(side, mul))
        has_zero = reduce(add, (equal(scalar, 0) for scalar in side))
        conditions.append(reduce(mul, (less(m, reach) * (less(1 / reach, m) + has_zero) for m in magnitudes)))
        factors.append(where(conditions[-1], reduce(mul, side), NAN))
    return [reduce(mul, factors), *(scalar for scalar in scalars if scalar not in shared)], conditions


@lru_cache(maxsize=1024)
def keeping_one(plan: Plan) -> Plan:
    """The same plan, for a search that finds only the single smallest value."""
    return replace(plan, keeps_one=True)


@lru_cache(maxsize=1024)
def with_heaps(plan: Plan) -> Plan:
    """The same plan, for a search that keeps each row's values in shared memory."""
    return replace(plan, has_heaps=True)


@lru_cache(maxsize=1024)
def with_bounded_form(plan: Plan) -> Plan:
    """The same plan, for a sum that first tries its bounded form."""
    return replace(plan, is_bounded=True)


@lru_cache(maxsize=1024)
def listing_pairs(reduction: Reduction) -> Plan:
    """The plan that lists the pairs of a reduction from `masks.listing`."""
    return replace(exactly(reduction), lists_pairs=True)


@lru_cache(maxsize=1024)
def in_given_order(plan: Plan, bounds_above: bool) -> Plan:
    """The same plan, for a search that takes all the columns at once."""
    return replace(plan, is_permuted=False, keeps_one=False, bounds_above=bounds_above)


@lru_cache(maxsize=1024)
def over_cells(plan: Plan, bounds_above: bool = False) -> Plan:
    """The same plan, for points that are ordered by cells."""
    return replace(plan, by_cells=True, keeps_one=False, bounds_above=bounds_above)


@lru_cache(maxsize=1024)
def with_second_products(plan: Plan) -> tuple[Plan, ...]:
    """Plans whose results add up to this one's, and that take a wide result as second products where they can.

    A weight that the columns do not enter needs no product: it multiplies the sum of the values.
    """
    reduction = plan.reduction
    if reduction.width <= NARROW or reduction.kind == "smallest" or reduction.is_logged:
        return (plan,)
    if reduction.kind == "exp_sum":
        return (_with_factor(plan) if reduction.value.size == 1 else plan,)
    summand = with_poles_marked(reduction.product)
    terms = scalars_times_vectors(summand, plan.is_guarded)
    if terms is None or any(varies_with_distance(vector, summand) for vector in terms):
        return (plan,)
    parts = [Reduction("sum", scalar, vector, has_strong_zero=plan.is_guarded) for vector, scalar in terms.items()]
    if len(parts) > 1 and not all(factor(plain_terms(part)[1]) for part in parts if part.weight.axes & COLUMN):
        return (plan,)
    return tuple(_with_factor(replace(analyse(part, plan.precision), is_part=len(parts) > 1)) for part in parts)


def _with_factor(plan: Plan) -> Plan:
    """The plan with its weight taken by a second product, or unchanged if that cannot be done.

    An expanded difference cancels for close pairs. Unless a product already finds those, their distance is added as
    one. Sums over few features are cheap as written, and then need no repair. One of them stays a product, since a tile
    needs one.
    """
    weight = plain_terms(plan.reduction)[1]
    found = factor(weight) if plan.products and weight.axes & COLUMN else None
    if found is None:
        return plan
    taken = plan
    if plan.precision.name == "accurate" and all(product.features <= FEW_FEATURES for product in plan.products):
        taken = replace(plan, products=plan.products[:1], estimates=plain_terms(plan.reduction), conditions=())
    distances = [distance(*d) for d in found.differences if not any(d in p.squares for p in taken.products)]
    products = (*taken.products, *distances)
    return replace(taken, products=products, factor=found) if len(products) <= MOST_PRODUCTS else plan
