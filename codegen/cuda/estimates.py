"""A plan's estimates in terms of what the tensor cores give: the dot products of packed, scaled points."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, reduce

from ...formulas.accuracy import floors
from ...formulas.accuracy.bounds import slacks, value_bounds
from ...formulas.accuracy.errors import Accuracy, has_features_below, is_in_range
from ...formulas.accuracy.intervals import Interval
from ...formulas.accuracy.review import review
from ...formulas.accuracy.screening import Screen, feels_absolute_error, is_positive, screen
from ...formulas.analysis.edges import beneath, edges
from ...formulas.analysis.lowering import lowered, with_hoisted_reciprocals, with_last_product_apart
from ...formulas.analysis.plain_forms import with_plain_forms
from ...formulas.analysis.plan import Plan, per_pair, product_value
from ...formulas.analysis.precisions import Precision
from ...formulas.analysis.rewrites import only_exponential
from ...formulas.analysis.separation import Product, nan_unless_finite
from ...formulas.graph import COLUMN, ONE, PAIR, ZERO, Node, apply, rewrite, substitute, supplied, walk
from ...formulas.operations import NAN, less, plus, times, where
from .packing import integer_side, scale_of, second_product

_REACH = 2.0**48  # points within this factor of 1 have products that float32 holds
_LONGEST_REVIEW = 768  # a review of more nodes takes seconds to compile, and runs no faster than the repairs


@lru_cache(maxsize=1024)
def from_packed(plan: Plan, accuracy: Accuracy, real_bytes: int) -> tuple[Node, ...]:
    """The value, the weight, and the tests of the screen, which must all hold for the two to be trusted.

    With floors, the last test is a choice between the strict screen and the floor (see `without_floors`).
    Under a second product, the weight is that product's scale. A search has no tests, and its value is a bound.
    """
    if plan.reduction.kind == "smallest":
        return _search_bound(plan), ONE
    second = second_product(plan)
    is_in_score = second and second.is_in_score
    is_small = floor_test(plan)
    limits, conditions, exact = screen(plan, accuracy, floors.SLACK if is_small else 1)
    if ZERO in conditions:
        return _as_terms(plan, (*substitute(plan.estimates, _values(plan)), ZERO), real_bytes)
    # A column that fails a condition makes its first product NaN, which costs its pairs no test of their own.
    of_columns = [where(test, 0, NAN) for test in conditions if test.axes == COLUMN and plan.products]
    of_rows = [test for test in conditions if not test.axes & COLUMN]
    values = {}
    tested: list[tuple[Node, Node]] = []  # for each product: what must exceed a limit, and that limit's factor
    tests = [test for test in conditions if test.axes == PAIR or (test.axes == COLUMN and not of_columns)]
    # With floors, the tests against the products' limits are kept apart. Otherwise they go into `tests` itself.
    limited = [] if is_small else tests
    if plan.tiled:
        tests.append(apply("equal", product_value(0), product_value(0)))  # NaN marks a tile's padding
    for index, (product, own) in enumerate(zip(_marking_overflow(plan), limits, strict=True)):
        dot = _dot(index)
        stand_in = product_value(index)
        if index and not own and not is_small and stand_in not in per_pair(plan.estimates):
            continue  # a rider has all its carrier's products, also those that its own terms never read
        poison = reduce(plus, of_columns, second.poison if second else ZERO) if index == 0 else ZERO
        found = product.is_distance and real_bytes == 4 and only_exponential(plan.estimates, stand_in)
        if product.trusts_zero and is_in_score and feels_absolute_error(plan, index):
            # A small product may lose bits to fp16's range, which a score cannot feel. So no pair is tested for it.
            row_scale = reduce(lambda scale, test: where(test, scale, NAN), of_rows, _scale_in_range(product.left))
            of_rows = []
            value = values[stand_in] = dot * plus(_scale_in_range(product.right), poison) * row_scale
            tested.append((apply("abs", value), ONE))
            if not _shows_nan(plan.estimates[0], stand_in):
                tests.append(apply("equal", value, value))
        elif product.trusts_zero:  # the test compares the packed product itself, before it is scaled back
            row_limit, column_limit = (_range_limit(side, plan.precision) for side in (product.left, product.right))
            row_limit = reduce(lambda limit, test: where(test, limit, NAN), of_rows, row_limit)
            of_rows = []  # a row that fails one now has the limit NaN
            tests.append(less(row_limit + plus(column_limit, poison), apply("abs", dot)))
            values[stand_in] = _value(dot, product, ZERO)
            tested.append((apply("abs", values[stand_in]), ONE))
        elif found:
            exponential, coefficient = found
            op, base = ("exp4", 4) if plan.precision.keeps_the_contract else ("quick_exp2", 2)
            gain = coefficient * (1 / math.log(base))  # it goes into the tables, and spares each pair a multiplication
            exponent = _distance(dot, product, poison, gain)
            values[exponential] = apply(op, exponent)
            tested.append((apply("abs", exponent), apply("abs", gain)))
            limited += _exceeds(*tested[-1], own)
        else:
            value = values[stand_in] = _value(dot, product, poison)
            tested.append((value if is_positive(product) else apply("abs", value), ONE))
            if own:
                limited += _exceeds(*tested[-1], own)
            else:
                tests.append(apply("equal", value, value))
    tests += of_rows
    if is_small:
        strictly = _passes_strictly(screen(plan, accuracy), conditions, tested)
        tests.append(where(strictly, 1, _all_of([*limited, is_small])))
    values = _values(plan) | values
    roots = substitute((*plan.estimates, *tests), values)
    return _as_terms(plan, roots, real_bytes, exact and substitute(exact, values))


def _search_bound(plan: Plan) -> Node:
    """What a search's epilogue reads of a pair: its upper bound, its lower one, or the threshold less that."""
    if plan.enclosure:
        ends = [Interval(*plan.enclosure)]
    else:
        ends = [_ends(_dot(n), product, plan.precision) for n, product in enumerate(plan.products)]
    if plan.bounds_above:  # where the lower bound is unknown, the value may be NaN
        low, high = value_bounds(plan, ends)
        return _with_quick_roots(apply("fma", low, 0, high))
    low = _with_quick_roots(value_bounds(plan, ends).low) if ends else plan.estimates[0]
    return low if plan.keeps_one else _margin(low, supplied("threshold", len(ends) + len(plan.tiled), PAIR))


def without_floors(plan: Plan, estimates: tuple[Node, ...]) -> tuple[Node, ...]:
    """The roots of `from_packed` with the strict screen alone, which is cheaper. Empty if they have no floors."""
    if not floor_test(plan) or ZERO in estimates[2:]:
        return ()
    return *estimates[:-1], estimates[-1].args[0]


@lru_cache(maxsize=1024)
def floor_test(plan: Plan) -> Node | None:
    """Whether a pair's term is below its row's floor, which the kernel supplies. None if the plan has no floors."""
    if not (plan.by_cells and plan.precision.keeps_the_contract) or plan.reduction.kind == "smallest":
        return None
    return floors.is_below_floor(plan, supplied("floor", len(plan.products), PAIR))


@lru_cache(maxsize=1024)
def unscreened(plan: Plan, real_bytes: int) -> tuple[Node, ...]:
    """The value and the weight without the screen's tests, for a reviewed tile. A second product leaves weight 1."""
    value, weight = _as_terms(plan, substitute(plan.estimates, _values(plan)), real_bytes)
    return value, ONE if plan.factor else weight


def _as_terms(
    plan: Plan, roots: tuple[Node, ...], real_bytes: int, exact: Iterable[Node] | None = None
) -> tuple[Node, ...]:
    """Lowers a value, a weight and any tests to cheaper instructions. A second product's scale replaces the weight."""
    kind = plan.reduction.kind
    second = second_product(plan)
    if second:
        value, _, *tests = roots
        roots = value, ONE if second.is_in_score else second.scale, *tests
    roots = _lowered(plan, roots, kind, real_bytes, exact)
    if second and second.is_in_score:
        score, logarithm = roots[0], apply("log", second.scale)
        roots = apply("fma", *score.args, logarithm) if score.op == "mul" else score + logarithm, *roots[1:]
    roots = with_plain_forms(roots, divides=False) if real_bytes == 4 else roots
    return roots if second else with_last_product_apart(roots, kind)


@lru_cache(maxsize=1024)
def reviewed(plan: Plan, accuracy: Accuracy, real_bytes: int) -> tuple[Node, ...]:
    """The review's excess, contribution and tests (formulas/accuracy/review.py), in terms of the packed products.

    The result is empty if the plan has no review.
    """
    if plan.reduction.kind == "smallest" or not plan.products or not plan.precision.keeps_the_contract:
        return ()
    excess, contribution, tests, exact = review(plan, accuracy)
    roots = substitute((excess, contribution, *tests), _values(plan))
    roots = _lowered(plan, roots, "sum", real_bytes, substitute(exact, _values(plan)))
    return roots if len(per_pair(roots)) <= _LONGEST_REVIEW else ()


def _lowered(
    plan: Plan, roots: tuple[Node, ...], kind: str, real_bytes: int, exact: Iterable[Node] | None
) -> tuple[Node, ...]:
    """Beside tensor cores each instruction counts, so exponentials that feed no edge take their cheaper forms.

    Those of the `fma` engine are not estimates: they keep the bits that they have on `direct`.
    """
    roots = lowered(roots, kind, real_bytes, exact=exact)
    as_written = beneath([*edges(roots[:2]), *(exact or ())])

    def cheaper(node: Node) -> Node:
        if node.op not in ("exp", "exp2") or node.axes != PAIR or node in as_written:
            return node
        if not plan.precision.keeps_the_contract:
            return apply(f"quick_{node.op}", *node.args)
        if node.op == "exp":
            return apply("squared_exp", *node.args)
        own, scalar = node.args[0].args  # lowering makes an `exp2` only of such a product
        return apply("exp4", own * (scalar * 0.5))

    return with_hoisted_reciprocals(rewrite(roots, cheaper) if plan.products and real_bytes == 4 else roots)


def _dot(index: int) -> Node:
    """The dot product of two packed points, as the tensor cores give it."""
    return supplied("dot", index, PAIR)


def _values(plan: Plan) -> dict[Node, Node]:
    """Maps each product's stand-in to its value in terms of the packed dot product."""
    second = second_product(plan)
    poison = second.poison if second else ZERO
    return {product_value(n): _value(_dot(n), each, ZERO if n else poison) for n, each in enumerate(plan.products)}


def _marking_overflow(plan: Plan) -> list[Product]:
    """The products, with NaN for a row's squared norm that overflows, where no limit of the row would catch that."""
    return [replace(p, row=nan_unless_finite(p.row)) if plan.by_cells and p.is_distance else p for p in plan.products]


def _scale_in_range(side: Node) -> Node:
    """A point's scale, or NaN if its products could leave the range of float32."""
    return where(is_in_range(side, _REACH), scale_of(side), NAN)


def _shows_nan(root: Node, leaf: Node) -> bool:
    """Whether the root is sure to be NaN if the leaf is."""
    spoilt = {leaf}
    for node in walk([root]):
        if node.op in ("add", "sub", "mul", "div", "neg") and not spoilt.isdisjoint(node.args):
            spoilt.add(node)
    return root in spoilt


def _exceeds(magnitude: Node, factor: Node, limits: Iterable[Node]) -> list[Node]:
    return [less(times(limit, factor), magnitude) for limit in limits]


def _passes_strictly(strict: Screen, known: tuple[Node, ...], tested: list[tuple[Node, Node]]) -> Node:
    """One test for all of a screen but the `known` conditions. Those of a column join one of its limits."""
    conditions = [test for test in strict.conditions if test not in known]
    tests = []
    for (magnitude, factor), own in zip(tested, strict.limits, strict=True):
        for limit in own:
            joined = [test for test in conditions if test.axes == limit.axes == COLUMN]
            conditions = [test for test in conditions if test not in joined]
            tests += _exceeds(magnitude, factor, [reduce(lambda own, test: where(test, own, NAN), joined, limit)])
    return _all_of([*conditions, *tests])


def _all_of(tests: list[Node]) -> Node:
    return reduce(lambda first, second: where(first, second, 0), tests or [ONE])


def _with_quick_roots(bound: Node) -> Node:
    """Takes approximate roots in a search's bound: enclosures.py has widened them by more than their error."""
    varying = set[Node]()
    quick: dict[Node, Node] = {}
    for node in walk([bound]):
        if node.op == "supplied" or not varying.isdisjoint(node.args):
            varying.add(node)
            if node.op == "sqrt":
                quick[node] = apply("quick_sqrt", *substitute(node.args, quick))
    return substitute([bound], quick)[0]


def _ends(dot: Node, product: Product, precision: Precision) -> Interval:
    """An interval around the exact product: the estimate ± its slack, each end in two fused multiply-adds."""
    sides = product.left, product.right
    row_scale, column_scale = (integer_side(side)[1] if precision.is_integer else scale_of(side) for side in sides)
    row_slack, column_slack = slacks(product, precision)

    def end(op: str) -> Node:
        inner = apply("fma", dot, row_scale, nan_unless_finite(apply(op, product.column, column_slack) / column_scale))
        return apply("fma", inner, column_scale, apply(op, product.row, row_slack))

    return Interval(end("sub"), end("add"))


def _margin(low: Node, threshold: Node) -> Node:
    """threshold - low. If `low` ends in a fused multiply-add, the threshold joins its addend, which is the row's."""
    if low.op == "fma":
        return apply("fma", -low.args[0], low.args[1], threshold - low.args[2])
    if low.op == "neg" and (high := low.args[0]).op == "fma":
        return apply("fma", *high.args[:2], threshold + high.args[2])
    return threshold - low


def _value(dot: Node, product: Product, poison: Node) -> Node:
    """A product's value from its packed dot product. `poison` is NaN for a column to be flagged, and otherwise 0."""
    if product.is_distance:
        return _distance(dot, product, poison)
    unpacked = dot * scale_of(product.right) * scale_of(product.left)
    return plus(plus(unpacked, product.row), plus(product.column, poison))


def _distance(dot: Node, product: Product, poison: Node, gain: Node = ONE) -> Node:
    """A squared distance times `gain`, in two fused multiply-adds.

    The row's term is divided by the row's scale, which is safe: |a|² over the scale of a cannot overflow.
    """
    row_scale = scale_of(product.left)
    column = plus(product.column, poison)
    inner = apply("fma", dot, scale_of(product.right), product.row / row_scale)
    if gain is ONE:
        return apply("fma", inner, row_scale, column)
    return apply("fma", inner, row_scale * gain, nan_unless_finite(column * gain))


def _range_limit(side: Node, precision: Precision) -> Node:
    """A point's term in the limit that a packed product must exceed, if it cancels no more than the sum as written.

    The term is negative, so that any product passes, unless some feature is so far below the largest that it loses bits
    to fp16's range. Each such feature is off by 2^-25 at most, and multiplies one of up to 2^15. A point whose products
    could leave the range of its type has the term NaN, so that none passes.
    """
    smallest = 2.0**-3 if precision.planes == 2 else 2.0**-14
    reach = _REACH**10 if precision.format == "f64" else _REACH
    loses_bits = has_features_below(side, scale_of(side) * smallest)
    return where(is_in_range(side, reach), where(loses_bits, 2.0**12 * side.size, -1), NAN)
