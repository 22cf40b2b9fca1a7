"""How a CPU's kernel takes a plan: its vectors, its tiles of columns, and where its inputs lie."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Literal, NamedTuple

from ...formulas.accuracy.bounds import with_lower_bound
from ...formulas.analysis import precisions
from ...formulas.analysis.expansions import with_cheap_expansions_per_pair
from ...formulas.analysis.plan import Plan, analyse, hoisted, product_value
from ...formulas.graph import COLUMN, ONE, ROW, Node, rewrite, substitute
from ...formulas.operations import NAN, dot, equal, less, where
from ...formulas.reductions import Reduction
from ...formulas.skipping.bounds import bounds, box_ends
from ...formulas.skipping.coordinates import MOST_FEATURES, coordinates
from ...formulas.skipping.shells import Shells, shells
from ..loop_lowering import Place
from ..terms import evaluated, has_fold, power_of_two, segment_terms
from .builder import REALS, Type
from .lifts import can_lift
from .processor import Processor
from .routine import Routine, Segment, routine

ROWS, BOX = "rows", "box"  # arrays: a packet's inputs, transposed; and the least and then the greatest of a box's

LEAF, LONG_LEAF = 32, 64  # the columns of a leaf: more under a long fold, whose boxes are costly to test
_MOST_VECTORS = 4  # enough independent sums to hide the latency of an addition
_LONG_FOLD = 16  # a fold of so many features takes a register tile: two vectors of rows by several columns
_BATCH = 8  # the most columns of that tile
_FILTERED_FOLD = 48  # a shorter fold does not pay for the copies that a filter's product needs
_SHORT = 12  # if a feature of the result takes at most so many statements, several are added up at a time
_WALKING_ROWS = {"sum": 32, "exp_sum": 32, "smallest": 16}  # the most in a packet, since more rows need more boxes
_CODE = 400  # the most operations times vectors: more only lengthens the compilation
_TILE = 64  # the most columns in a tile. Their terms are added in the data's precision, and the tiles in float64
_STORED_FEATURES = 256  # the most that a tile stores for each row, so that they stay in the first two caches
_HELD_FEATURES = 16384  # the most features of a row's inputs and state, times vectors


# What a packet's lanes are. "few rows" come in bands of a few vectors at most, and "walking rows" go down a tree of
# boxes. With "columns", a packet has one row, and each lane takes every so many of its columns.
Lanes = Literal["rows", "few rows", "walking rows", "columns"]


class Form(NamedTuple):
    routine: Routine
    is_guarded: bool


@dataclass(frozen=True, eq=False)
class Layout:
    """A packet is the rows that one thread takes together: as many as `vectors` of the processor's have lanes."""

    plan: Plan
    lanes_hold: Lanes
    native: Type
    vectors: int
    inputs: tuple[Node, ...]
    places: dict[Node, Place]  # the input number n is an array of its own, `input{n}`, unless it is a row's
    forms: tuple[Form, ...]  # a tile whose sum is not finite by the first is taken again by the second
    lifts: bool  # whether the formula's exponentials are lifted, or those of an "exp_sum" (lifts.py)
    sums: int  # the vectors of partial sums that the registers have room for
    tile: int  # columns, for each lane
    batch: int  # the columns whose scalars are evaluated together
    is_sorted: bool  # for a search: whether its entries are a sorted list, and not a heap
    filter: Routine | None  # for a search: a lower bound that takes half the arithmetic, if there is one
    bounds: Routine | None  # if the kernel walks a tree of boxes
    shells: Shells | None  # if those are also shells about some centres. Its tables are among the inputs
    leaf: int  # the columns in the tree's smallest boxes

    @property
    def reduction(self) -> Reduction:
        return self.plan.reduction

    @cached_property
    def type(self) -> Type:
        return self.native._replace(lanes=self.native.lanes * self.vectors)

    def features_abreast(self, form: Form, segment: Segment) -> int:
        """The features of a result that one loop over a tile adds up. The last loop may repeat a feature."""
        most = self.sums // self.vectors if len(segment.statements) <= _SHORT and form.routine.inlines else 1
        return -(-segment.size // -(-segment.size // most))

    def features(self, axes: int) -> int:
        return sum(node.size for node in self.inputs if node.axes == axes)


@lru_cache(maxsize=1024)
def layout(
    plan: Plan,
    real_bytes: int,
    processor: Processor,
    lanes: Lanes,
    is_sorted: bool = True,
    may_filter: bool = False,
    spares_memory: bool = False,
) -> Layout:
    """The layout of a plan that is evaluated as written.

    `is_sorted` and `may_filter` concern a search: whether its entries are a list, and whether a filter would pay.
    With `spares_memory`, each pair evaluates the cheap expansions (analysis/expansions.py) for itself.
    """
    reduction = plan.reduction
    walks = lanes == "walking rows"
    plain, guarded, is_guarded = evaluated(plan, real_bytes)
    plain, guarded = (rewrite(terms, _with_reciprocals_hoisted) for terms in (plain, guarded))
    if spares_memory:
        plain, guarded = map(with_cheap_expansions_per_pair, (plain, guarded))
    lower = _lower_bound(plan.reduction, real_bytes) if may_filter and not (spares_memory or plan.lists_pairs) else ()
    shelled = _shells(reduction, plain) if walks else None
    inputs = hoisted(plain + guarded + lower + (shelled.inputs(real_bytes) if shelled else ()))
    rows = [node for node in inputs if node.axes == ROW]
    places = {node: Place(f"input{n}") for n, node in enumerate(inputs)} | _side_by_side(rows, ROWS)
    forms = [Form(routine(places, *segment_terms(plain, reduction.kind)), is_guarded and not guarded)]
    if guarded:
        forms.append(Form(routine(places, *segment_terms(guarded, reduction.kind)), True))

    native = Type(REALS[real_bytes], processor.vector_bytes // real_bytes)
    leaf = leaf_of(plan)
    sums = processor.registers // 2
    stored = max(form.routine.stored for form in forms)
    if lanes == "columns":  # a tile's inputs are transposed
        stored += sum(node.size for node in inputs if node.axes == COLUMN)
    tile = power_of_two(_STORED_FEATURES // max(stored, 1), leaf if walks else _TILE)

    held = sum(node.size for node in rows) + 3 * reduction.width + stored
    most_vectors = _CODE // (1 + sum(form.routine.length for form in forms))
    vectors = min(most_vectors, _HELD_FEATURES // held)
    if walks:
        vectors = min(vectors, _WALKING_ROWS[reduction.kind] // native.lanes)
    is_batched = lanes != "columns" and has_fold(plain, _LONG_FOLD) and most_vectors >= _MOST_VECTORS
    widest = 2 if is_batched or lanes == "columns" else _MOST_VECTORS
    vectors = 1 if lanes == "few rows" or not is_sorted else power_of_two(vectors, widest)
    is_linear = all(can_lift(terms, places) for terms in (plain, guarded) if terms)
    return Layout(
        plan=plan,
        lanes_hold=lanes,
        native=native,
        vectors=vectors,
        inputs=inputs,
        places=places,
        forms=tuple(forms),
        lifts=is_linear if reduction.kind == "sum" else reduction.weight is not ONE,
        sums=sums,
        tile=tile,
        batch=power_of_two(min(tile, sums // vectors, most_vectors), _BATCH) if is_batched else 1,
        is_sorted=is_sorted,
        filter=routine(places, lower) if lower else None,
        bounds=_box_bounds(plan, plain, inputs, places, shelled, real_bytes) if walks else None,
        shells=shelled,
        leaf=leaf,
    )


def _box_bounds(
    plan: Plan,
    terms: tuple[Node, ...],
    inputs: tuple[Node, ...],
    places: dict[Node, Place],
    shelled: Shells | None,
    real_bytes: int,
) -> Routine:
    """The routine that bounds the terms over a box, which lies in the array BOX."""
    ends = box_ends([node for node in inputs if node.axes == COLUMN])
    boxed = _side_by_side([interval[end] for end in (0, 1) for interval in ends.values()], BOX)
    limit = shelled.limit(ends, real_bytes) if shelled else None
    terms = (terms[0], ONE) if plan.lists_pairs else terms
    return routine(places | boxed, bounds(terms, plan.reduction.kind, ends, real_bytes, limit))


def _shells(reduction: Reduction, terms: tuple[Node, ...]) -> Shells | None:
    found = coordinates(reduction, may_project=True)
    assert not isinstance(found, str), found
    return shells(reduction, terms, found[0].column) if found[0].size > MOST_FEATURES else None


def leaf_of(plan: Plan) -> int:
    """The number of columns in a leaf of the plan's tree."""
    return LONG_LEAF if has_fold(plan.estimates, _LONG_FOLD) else LEAF


def _lower_bound(reduction: Reduction, real_bytes: int) -> tuple[Node, ...]:
    """A search's value with its long sums expanded into products, less their slack (docs/neighbours.md); or nothing."""
    if reduction.kind != "smallest" or reduction.width > 1 or not has_fold(reduction.terms, _FILTERED_FOLD):
        return ()
    plan = with_lower_bound(analyse(reduction, precisions.resolve("accurate", real_bytes == 8)))
    saves = any(not p.trusts_zero and p.left.size == p.features >= _FILTERED_FOLD for p in plan.products)
    products = {product_value(n): dot(p.left, p.right) + p.row + p.column for n, p in enumerate(plan.products)}
    return substitute(plan.estimates[:1], products) if saves and not plan.folds else ()


def _side_by_side(nodes: list[Node], array: str) -> dict[Node, Place]:
    offsets = accumulate((node.size for node in nodes), initial=0)
    return {node: Place(array, offset) for node, offset in zip(nodes, offsets, strict=False)}


def _with_reciprocals_hoisted(node: Node) -> Node:
    """Writes lowering's reciprocals (analysis/lowering.py) in primitives, which are then taken once for each point."""
    if node.op not in ("reciprocal", "boost", "boosted_reciprocal"):
        return node
    (divisor,) = node.args
    boost = where(less(abs(divisor), 2.0**-126), 2.0**24, where(less(2.0**126, abs(divisor)), 0.25, 1))
    if node.op == "reciprocal":
        return where(equal(boost, 1), ONE / divisor, NAN)
    return boost if node.op == "boost" else ONE / (divisor * boost)
