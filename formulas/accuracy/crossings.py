"""Whether a pair's estimate lies safely on one side of each edge (analysis/edges.py), by interval arithmetic."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..analysis.edges import DISCRETE, edges, scores
from ..analysis.plan import Plan, product_value
from ..graph import Node, fold, walk
from ..operations import INFINITY, at_most, equal, less
from .enclosures import enclosures
from .errors import LARGEST_ADDEND, Accuracy, errors, sum_error
from .intervals import Interval
from .sensitivity import independent_addends

_REORDERED = 4  # units of rounding by which two orders of a sum are likely to differ


class Crossings(NamedTuple):
    ends: dict[Node, Interval]  # for each product, the interval that holds its exact value
    finite: tuple[Node, ...]  # for each product, a test that its interval is finite
    uncrossed: dict[Node, Node]  # for each comparison or floor of a product, a test that no error changes its result
    exact: frozenset[Node]  # what must be rounded as written for those tests, and for the estimates


def crossings(plan: Plan, accuracy: Accuracy, candidates: Iterable[Node]) -> Crossings:
    """Tests that the products' errors cannot change the outcome of the comparisons and floors among `candidates`."""
    ends = {}
    for number, (product, bias) in enumerate(zip(plan.products, accuracy.biases, strict=True)):
        value = product_value(number)
        most = errors(product, value, bias, accuracy).most
        ends[value] = Interval(value - most, value + most)
    discrete = [node for node in candidates if node.op in DISCRETE]
    found = enclosures(discrete, ends, accuracy.unit)
    uncrossed = {node: _is_uncrossed(node, found[node]) for node in discrete if node in found}
    exact = {*edges(plan.estimates), *(own for node in uncrossed for own in _operations(node, found))}
    finite = tuple(less(abs(interval.high), INFINITY) for interval in ends.values())
    return Crossings(ends, finite, uncrossed, frozenset(exact))


def order_tests(terms: tuple[Node, ...], kind: str, sums: list[Node], accuracy: Accuracy) -> tuple[Node, ...]:
    """Tests that no edge and no score depends on the order in which these `sums` add their nonnegative terms."""
    most = 2 * accuracy.unit * max((sum_error(node.args[0].size) for node in sums), default=0.0)
    found = enclosures(terms, {s: Interval(s * (1 - most), s * (1 + most)) for s in sums}, accuracy.unit)
    tests = [_is_uncrossed(edge, found[edge]) for edge in edges(terms) if edge in found]
    for score in filter(found.__contains__, scores(terms, kind)):
        likely = found[score].width * (_REORDERED * accuracy.unit / (2 * most))
        tests.append(everywhere(less(likely, accuracy.loose_tolerance)))
        tests.append(less(independent_addends(score, sums), LARGEST_ADDEND))
    return tuple(tests)


def everywhere(test: Node) -> Node:
    """A scalar test that passes where `test` does in every feature."""
    return test if test.size == 1 else fold("min", test)


def _is_uncrossed(edge: Node, interval: Interval) -> Node:
    """A test that the edge's interval has a single result, or stays in the domain: outside it, an end is NaN."""
    return everywhere(equal(*interval) if edge.op in DISCRETE else at_most(*interval))


def _operations(edge: Node, found: Mapping[Node, Interval]) -> list[Node]:
    """The nodes in an edge's interval that act directly on the ends of its arguments."""
    given = {end for arg in edge.args for end in found.get(arg, (arg,))}
    return [node for node in walk(found[edge], stop=given.__contains__) if not given.isdisjoint(node.args)]
