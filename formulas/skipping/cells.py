"""What cells need of a formula: the points to divide, and bounds on a term from bounds on their distance.

docs/cells.md has the method. The bounds hold for any cells, so a poor choice of points costs only time.
"""

from collections.abc import Mapping
from functools import lru_cache, reduce
from operator import mul
from typing import NamedTuple

from ..accuracy.errors import Accuracy, sum_error, unit_roundoff
from ..accuracy.floors import largest_entry
from ..accuracy.intervals import Interval, unknown_unless
from ..accuracy.screening import screen
from ..analysis.centring import centre_of, uncentred
from ..analysis.edges import beneath
from ..analysis.lowering import lowered
from ..analysis.plan import FEW_FEATURES, Plan, hoisted, per_pair, product_value
from ..analysis.separation import CANCELLATION, UNDERFLOW, Product
from ..graph import COLUMN, ONE, PAIR, ZERO, Node, apply, fold, supplied
from ..library.norms import largest_magnitude
from ..operations import NAN, at_most, binade, less, relu, squared_norm
from ..primitives import facts
from .bounds import bounds

# What a kernel supplies: the least and the greatest distance from a row to some columns.
NEAR, FAR = supplied("near", 0, PAIR), supplied("far", 1, PAIR)

_COORDINATE_ROUNDINGS = 16  # by which coordinates may differ from what the formula as written subtracts
# Squared distances, as shares of the row's squared norm about the common centre.
_SEARCH_CANCELLATION = 1 / 256  # below this, one fp16 product ranks no distances
_CLOSE = 1 / 4  # above this, a pair would hardly lie nearer to a cell's centre than to the common one


class Lead(NamedTuple):
    """The product by whose points a plan's rows and columns are divided into cells."""

    number: int
    row: Node
    column: Node


@lru_cache(maxsize=1024)
def lead(plan: Plan) -> Lead | str:
    """The distance or dot product that decides most about a term's size, or the reason why there is none."""
    cutoffs = (n for n in per_pair(plan.estimates) if facts(n).growth == "exponential" or n.op in ("less", "minimum"))
    deciding = beneath(cutoffs if plan.reduction.kind == "sum" else plan.estimates[:1])
    merits = {
        number: (product_value(number) in deciding, bool(product.squares), product.features)
        for number, product in enumerate(plan.products)
        if product.features > FEW_FEATURES
        and (len(product.squares) == 1 or (product.trusts_zero and product_value(number) in deciding))
    }
    if not merits:
        return "it holds no long distance on tensor cores, and no long dot product that could make a term negligible"
    number = max(merits, key=merits.__getitem__)
    return Lead(number, *_points(plan.products[number]))


def terms_to_bound(plan: Plan, real_bytes: int) -> tuple[Node, Node]:
    """The value and the weight to be bounded. A vector is replaced by its largest entry, or by NaN if that fails."""
    value, weight = plan.estimates
    if value.size > 1:
        value = (plan.reduction.kind == "sum" and largest_entry(value)) or NAN
    value, weight = lowered((value, largest_entry(weight) or NAN), plan.reduction.kind, real_bytes)
    return value, weight


def column_inputs(plan: Plan, terms: tuple[Node, ...], found: Lead) -> tuple[Node, ...]:
    """All that the bounds read of the columns. A box holds the least and the greatest of each."""
    sizes = (_column_sizes(product, number == found.number) for number, product in _used(plan, terms))
    nodes = [*hoisted(terms), *(size for own in sizes for size in own)]
    return tuple(dict.fromkeys(node for node in nodes if node.axes == COLUMN))


def cell_bounds(
    plan: Plan, terms: tuple[Node, ...], found: Lead, box: Mapping[Node, Interval], real_bytes: int
) -> tuple[Node, Node]:
    """Bounds on the terms, as those of bounds.py, for a box's columns at distances from NEAR to FAR."""
    unit = unit_roundoff(real_bytes)
    known = dict(box)
    for number, product in _used(plan, terms):
        is_lead = number == found.number
        sizes = [box.get(size, Interval(size, size)) for size in _column_sizes(product, is_lead)]
        error = 2 * (sum_error(product.left.size) + _COORDINATE_ROUNDINGS) * unit
        if is_lead and product.metric:
            is_metric = ONE if product.is_distance else at_most(ZERO, fold("min", product.metric))
            ends = _squared_distances(found.row, error, unit)
            known[product_value(number)] = ends if is_metric is ONE else Interval(*unknown_unless(is_metric, ends))
        elif is_lead and product.trusts_zero:
            known[product_value(number)] = dots(found.row, sizes[0], error, unit)
        else:
            largest = (_length(product.left) * sizes[0].high + abs(product.row) + sizes[1].high) * (1 + error)
            known[product_value(number)] = Interval(-largest, largest)
    return bounds(terms, plan.reduction.kind, known, real_bytes)


def doubts(plan: Plan, found: Lead, accuracy: Accuracy) -> tuple[Node, Node]:
    """The pilot's two tests of whether a pair at distance NEAR is flagged without cells, and would not be with them.

    The first holds where a nearer centre would spare it the repair. The second holds where its row's floor might, which
    counts only in a softmax without weights, since there the floors rise with the shift.
    """
    product = plan.products[found.number]
    square = NEAR * NEAR
    size = squared_norm(found.row - centre_of(found.column))
    if plan.reduction.kind == "smallest":
        return at_most(square, size * _SEARCH_CANCELLATION), ZERO
    if not product.squares:
        return ZERO, ZERO
    limits, conditions, _ = screen(plan, accuracy)
    if product.metric is None or ZERO in conditions:
        return less(square, size * (2 * CANCELLATION)), ZERO
    tests = [less(limit, square) for limit in limits[found.number] if limit.axes != PAIR]
    fails = ONE - reduce(mul, [*tests, *(test for test in conditions if test.axes != PAIR)], ONE)
    floors_rise = plan.reduction.kind == "exp_sum" and plan.reduction.weight is ONE
    return fails * less(square, size * _CLOSE), fails if floors_rise else ZERO


def _points(product: Product) -> tuple[Node, Node]:
    """A row's and a column's coordinates, without centres or balance."""
    if product.trusts_zero:
        return product.left.args[0], product.right.args[0]
    ((row, column),) = (map(uncentred, sides) for sides in product.squares)
    if product.metric is None or product.metric is ONE:
        return row, column
    gain = apply("sqrt", abs(product.metric))
    return row * gain, column * gain


def _used(plan: Plan, terms: tuple[Node, ...]) -> list[tuple[int, Product]]:
    nodes = per_pair(terms)
    return [(number, product) for number, product in enumerate(plan.products) if product_value(number) in nodes]


def _column_sizes(product: Product, is_lead: bool) -> tuple[Node, ...]:
    """What the interval of a product needs of a column."""
    if is_lead and product.metric:
        return ()
    if is_lead and product.trusts_zero:
        return (squared_norm(_points(product)[1]),)
    return _length(product.right), abs(product.column)


def _squared_distances(row: Node, error: float, unit: float) -> Interval:
    """The interval of the squared distance as written, whose relative error is at most `error`."""
    margin = _length(row) * (_COORDINATE_ROUNDINGS * unit)
    near, far = relu(NEAR - margin), FAR + margin
    return Interval(relu(near * near * (1 - error) - UNDERFLOW), far * far * (1 + error) + UNDERFLOW)


def dots(row: Node, column_squares: Interval, error: float, unit: float) -> Interval:
    """⟨p, q⟩ = (|p|² + |q|² - |p - q|²) / 2."""
    squares, own = _squared_distances(row, error, unit), squared_norm(row)
    slack = (own + column_squares.high) * error + UNDERFLOW
    low, high = own + column_squares.low - squares.high, own + column_squares.high - squares.low
    return Interval(low * 0.5 - slack, high * 0.5 + slack)


def _length(vector: Node) -> Node:
    """The 2-norm, without underflow."""
    scale = binade(largest_magnitude(vector))
    return apply("sqrt", squared_norm(vector * (ONE / scale))) * scale
