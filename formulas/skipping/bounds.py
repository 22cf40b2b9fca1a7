"""Bounds on a row's terms over a box of columns, by interval arithmetic. docs/skipping.md has the proof.

They hold for the terms as a kernel computes them, after lowering (analysis/lowering.py). That matters for a softmax,
where one rounding of a large score changes a weight many times over.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add

from ..accuracy.enclosures import enclosures
from ..accuracy.errors import unit_roundoff
from ..accuracy.intervals import Interval, is_never_negative
from ..analysis.plan import per_pair
from ..graph import COLUMN, PAIR, Node, derived, fold, rewrite, supplied
from ..operations import NAN, base_of_square, equal, less, power, where
from .rules import greatest_magnitude, rules

_SAFE_ON_INFINITIES = ("less", "equal", "where", "minimum")  # of the operations with several arguments

Limit = tuple[Node, Interval]  # what else is known of one node. An end that is NaN says nothing


def box_ends(inputs: Sequence[Node]) -> dict[Node, Interval]:
    """For each input of the columns, the nodes that stand for its least and greatest value in a box."""
    return {
        node: Interval(supplied("low", n, COLUMN, node.size), supplied("high", n, COLUMN, node.size))
        for n, node in enumerate(inputs)
    }


def bounds(
    terms: tuple[Node, ...], kind: str, box: Mapping[Node, Interval], real_bytes: int, limit: Limit | None = None
) -> tuple[Node, Node]:
    """Bounds on the value and the weight of a reduction of this kind, for any column in the box.

    The first is the largest magnitude of the value in a "sum", its greatest value in an "exp_sum", and its least in a
    search. The second is the largest magnitude of the weight. If a term may be NaN, the first is NaN.
    """
    terms = rewrite(terms, _with_even_functions_marked)
    unit = unit_roundoff(real_bytes)
    if limit:
        (node,) = rewrite(limit[:1], _with_even_functions_marked)
        box = enclosures([node], box, unit, rules=rules(unit))
        box[node] = _within(box[node], limit[1])
    found = enclosures(terms, box, unit, rules=rules(unit))
    value, weight = (found.get(term, Interval(term, term)) for term in terms)
    if kind == "sum":
        bound = value.high if is_never_negative(terms[0]) else greatest_magnitude(value)
    else:
        bound = value.high if kind == "exp_sum" else value.low

    # An operation that may give NaN has an end that is NaN, or the ends -inf and inf. Either makes their sum NaN.
    sums = [add(*found[node]) for node in per_pair(terms) if node in found and _may_make_nan(node)]
    if sums:
        total = reduce(add, (fold("sum", abs(each)) if each.size > 1 else abs(each) for each in sums))
        bound = where(equal(total, total), bound, NAN)
    return bound, greatest_magnitude(weight)


def _within(ends: Interval, limits: Interval) -> Interval:
    """The interval, narrowed to the limits. An end that is NaN stays so."""
    low = ends.low if limits.low is NAN else where(less(ends.low, limits.low), limits.low, ends.low)
    high = ends.high if limits.high is NAN else where(less(limits.high, ends.high), limits.high, ends.high)
    return Interval(low, high)


def _with_even_functions_marked(node: Node) -> Node:
    """Writes a · a as a², and marks a `mod` whose sign is dropped. The bits are the same, and the bounds tighter."""
    if node.axes != PAIR:
        return node
    if base := base_of_square(node):
        node = power(base, 2)
    is_even = node.op == "abs" or (node.op == "power" and node.data[0] % 2 == 0)
    if is_even and (inner := node.args[0]).op == "mod":
        return node.with_args(derived("abs_mod", inner.args, (), inner.size))
    return node


def _may_make_nan(node: Node) -> bool:
    """Whether infinite arguments can give NaN. The rules of functions with a domain see to their own NaN."""
    if node.op in ("sum", "collect"):
        return not is_never_negative(node.args[0])
    return node.op in ("sin", "cos", "quick_sin", "quick_cos") or (
        len(node.args) > 1 and node.op not in _SAFE_ON_INFINITIES
    )
