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
from .precisions import ACCURATE_HALF, PRECISIONS, Precision
from .rewrites import unrolled_sum
from .separation import Product, distance, separate

MAX_PRODUCTS = 4  # each costs an engine a tile of accumulators; further sums stay folds
FEW_FEATURES = 8  # up to here, a GPU evaluates a sum as written faster than it takes and repairs a product
_NARROW = 4  # a result of so few features is cheaper pair by pair than as a second product


class Fold(NamedTuple):
    """A sum, minimum or maximum over the features of `summand`, a scalar formula of one feature of each operand."""

    op: str
    features: int
    summand: Node
    left: tuple[Node, ...]  # the operands of a row, and the parameters
    right: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    """A pair's terms can be had in two ways: exactly, from `terms`, or by `estimates`, which take the products and
    lack the guards (guards.py).

    In a sum, an estimate stands for the term wherever it is finite and its error cannot be felt (screening.py,
    review.py). For the smallest values it only rules pairs out (bounds.py). All other pairs are evaluated exactly.
    """

    reduction: Reduction
    precision: Precision
    products: tuple[Product, ...]
    estimates: tuple[Node, ...]
    factor: Factor | None = None  # the weight, if a second product is to take it
    tiled: tuple[Fold, ...] = ()  # for the `fma` engine, in the place of products
    keeps_one: bool = False  # its kernel is for the one smallest value
    verdicts: tuple[int | str, ...] = ()  # for each fold as written: its number among those taken, or why it is left
    conditions: tuple[Node, ...] = ()  # hoisted: where one is 0, a scalar that left a sum is out of range
    is_part: bool = False  # of a sum whose parts may cancel, and must then agree on their products' errors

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
    """As a search evaluates its candidates, under any precision."""
    return as_written(reduction, PRECISIONS["accurate"])


@lru_cache(maxsize=1024)
def with_unrolled_sums(plan: Plan, most: int) -> Plan:
    """The same plan, with each fold that sums up to `most` features written out as scalars."""
    return replace(plan, estimates=rewrite(plan.estimates, lambda node: unrolled_sum(node, most)))


@lru_cache(maxsize=1024)
def analyse(reduction: Reduction, precision: Precision) -> Plan:
    products: list[Product] = []
    verdicts: list[int | str] = []
    conditions: list[Node] = []

    def as_product(node: Node) -> Node:
        if node.op not in FOLDS or node.axes != PAIR:
            return node
        found = separate(node.args[0]) if node.op == "sum" else f"only a sum can be one, not {node.op}"
        if not isinstance(found, str) and found[0] not in products and len(products) == MAX_PRODUCTS:
            found = f"a formula has up to {MAX_PRODUCTS} products"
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
    """A product times unlike scalars in turn may overflow on the way, so they are multiplied first. That is NaN unless
    the conditions hold."""
    shared = sorted((s for s in scalars if s.axes != PAIR and s.op != "constant"), key=lambda scalar: scalar.axes)
    if len(set(shared)) < 2:
        return scalars, []
    sides = [
        side for side in ([s for s in shared if s.axes != COLUMN], [s for s in shared if s.axes == COLUMN]) if side
    ]
    reach, factors, conditions = 2.0 ** (120 // len(sides)), [], []
    for side in sides:
        sizes = [abs(partial) for partial in accumulate(side, mul)]
        has_zero = reduce(add, (equal(scalar, 0) for scalar in side))
        conditions.append(reduce(mul, (less(size, reach) * (less(1 / reach, size) + has_zero) for size in sizes)))
        factors.append(where(conditions[-1], reduce(mul, side), NAN))
    return [reduce(mul, factors), *(scalar for scalar in scalars if scalar not in shared)], conditions


@lru_cache(maxsize=1024)
def keeping_one(plan: Plan) -> Plan:
    return replace(plan, keeps_one=True)


def on_half_data(plan: Plan) -> Plan:
    """Half types have no bits for a low plane. Products of the data as it stands are then exact without one."""
    is_exact = plan.precision.name == "accurate" and all(product.is_of_variables for product in plan.products)
    return analyse(plan.reduction, ACCURATE_HALF) if is_exact else plan


@lru_cache(maxsize=1024)
def with_second_products(plan: Plan) -> tuple[Plan, ...]:
    """Plans whose results add up to this one's, and that take a wide result as second products where they can.

    A weight that the columns do not enter needs no product: it multiplies the sum of the values.
    """
    reduction = plan.reduction
    if reduction.width <= _NARROW or reduction.kind == "smallest" or reduction.is_logged:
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
    """An expanded difference loses close pairs. Unless a product tells which those are, their distance is added.

    Sums over few features are cheap as written, and then need no repair. One stays a product, which carries the tile.
    """
    weight = plain_terms(plan.reduction)[1]
    found = factor(weight) if plan.products and weight.axes & COLUMN else None
    if found is None:
        return plan
    taken = plan
    if plan.precision.name == "accurate" and all(product.features <= FEW_FEATURES for product in plan.products):
        taken = replace(plan, products=plan.products[:1], estimates=plain_terms(plan.reduction), conditions=())
    guards = [distance(*d) for d in found.differences if not any(d in p.squares for p in taken.products)]
    products = (*taken.products, *guards)
    return replace(taken, products=products, factor=found) if len(products) <= MAX_PRODUCTS else plan
