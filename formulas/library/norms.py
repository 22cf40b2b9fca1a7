"""Norms and directions that neither overflow nor underflow where their value fits."""

from collections.abc import Callable

from ..graph import Node, apply, fold
from ..operations import INFINITY, binade, less, normalize, squared_norm, where


def largest_magnitude(vector: Node) -> Node:
    return abs(vector) if vector.size == 1 else fold("max", abs(vector))


def direction(vector: Node) -> Node:
    """The vector over its norm, or 0."""
    return normalize(vector / binade(largest_magnitude(vector)))


def euclidean(vector: Node) -> Node:
    """The 2-norm."""
    scale = binade(largest_magnitude(vector))
    return _ranked_by(apply("sqrt", squared_norm(vector / scale)) * scale, apply("sqrt", squared_norm(vector)), vector)


def minkowski(vector: Node, inverse_order: Node, raised: Callable[[Node], Node]) -> Node:
    """The p-norm. `inverse_order` is 1 / p, and `raised` takes a node to the power p."""
    magnitudes = abs(vector)
    largest = largest_magnitude(vector)
    scale = where(less(0, largest) * less(largest, INFINITY), largest, 1)
    safe, quick = (apply("pow", fold("sum", raised(each)), inverse_order) for each in (magnitudes / scale, magnitudes))
    return _ranked_by(safe * scale, quick, vector)


def _ranked_by(safe: Node, quick: Node, vector: Node) -> Node:
    """A marker with the value of `safe`, which also offers a search the `quick` form of the same norm.

    The search ranks pairs by the sum under the root of `quick`, for as long as that stays in range
    (redux/runtime/norms.py). The vector's largest magnitude tells a true 0 from an underflow.
    """
    return apply("ranked_by", safe, quick, largest_magnitude(vector))
