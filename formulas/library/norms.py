"""Norms and directions that neither overflow nor underflow where their value fits."""

from collections.abc import Callable

from ..graph import Node, apply, fold
from ..operations import INFINITY, binade, less, normalize, squared_norm, where


def largest_magnitude(vector: Node) -> Node:
    return fold("max", abs(vector))


def direction(vector: Node) -> Node:
    """The vector over its norm, or 0."""
    return normalize(vector / binade(largest_magnitude(vector)))


def euclidean(vector: Node) -> Node:
    unit = binade(largest_magnitude(vector))
    return _ranked_by(apply("sqrt", squared_norm(vector / unit)) * unit, apply("sqrt", squared_norm(vector)), vector)


def minkowski(vector: Node, inverse_order: Node, raised: Callable[[Node], Node]) -> Node:
    """`raised` takes the power of the norm's order."""
    sizes, largest = abs(vector), largest_magnitude(vector)
    unit = where(less(0, largest) * less(largest, INFINITY), largest, 1)
    safe, quick = (apply("pow", fold("sum", raised(each)), inverse_order) for each in (sizes / unit, sizes))
    return _ranked_by(safe * unit, quick, vector)


def _ranked_by(safe: Node, quick: Node, vector: Node) -> Node:
    """The value of `safe`. A search may rank pairs by the sum under the root of `quick` instead, for as long as that
    stays in range (runtime/norms.py). The last argument tells a true 0 from an underflow."""
    return apply("ranked_by", safe, quick, largest_magnitude(vector))
