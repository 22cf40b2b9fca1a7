"""Scans: tables in which each entry follows from those above it, to its left, and diagonally between the two.

A table of `width` columns is a vector, flattened by rows. There are two scans, and their derivatives are scans again.

- "soft_dtw" of (costs, gamma): each entry is its cost plus a soft minimum of the three before it. A node of size 1 is
  the last entry. Any other is the whole table, after a margin of width + 1 zeros.
- "sweep" of (sources, above, left, diagonal): each entry is its source plus the three before it, each times that
  entry's weight for it. With `is_adjoint` it is the transposed map, which runs from the last entry to the first.

A weight for an entry that lies outside the table counts for nothing. Products with weights have strong zeros.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add

from .graph import ONE, ZERO, Node, apply, derived, fold, pad, positions, spread, window
from .operations import less, strong_mul, where


def soft_dtw(costs: Node, gamma: Node, width: int) -> Node:
    """The last entry, for a table of at least two rows and two columns."""
    return derived("soft_dtw", (costs, gamma), (width,), 1)


def shares(node: Node, g: Node) -> Sequence[Node]:
    """The cotangents of a scan's arguments, from its own."""
    size, width = node.args[0].size, node.data[0]
    if node.op == "soft_dtw":
        weights, slope = _linearised(node)
        given = pad(g, size - 1, size) if node.size == 1 else window(spread(g, node.size), width + 1, size)
        swept = _sweep(given, weights, width, is_adjoint=True)
        return swept, fold("sum", strong_mul(swept, slope))
    is_adjoint = node.data[1]
    swept = _sweep(spread(g, size), node.args[1:], width, not is_adjoint)
    forwards, backwards = (swept, node) if is_adjoint else (node, swept)
    return swept, *(strong_mul(backwards, _earlier(forwards, lag, width)) for lag in _lags(width))


def tangent(node: Node, tangents: Sequence[Node | None]) -> Node:
    """A scan's tangent, from those of its arguments."""
    size, width = node.args[0].size, node.data[0]
    first, *others = tangents
    sources = [first] if first else []
    if node.op == "soft_dtw":
        weights, slope = _linearised(node)
        sources += (strong_mul(each, slope) for each in others if each)
        swept = _sweep(reduce(add, sources), weights, width, is_adjoint=False)
        return window(swept, size - 1, 1) if node.size == 1 else pad(swept, width + 1, node.size)
    is_adjoint = node.data[1]
    for each, lag in zip(others, _lags(width), strict=True):
        if each and is_adjoint:
            sources.append(pad(window(_inside(strong_mul(each, node), lag, width), lag, size - lag), 0, size))
        elif each:
            sources.append(strong_mul(each, _earlier(node, lag, width)))
    return _sweep(reduce(add, sources), node.args[1:], width, is_adjoint)


def _sweep(sources: Node, weights: Sequence[Node], width: int, is_adjoint: bool) -> Node:
    return derived("sweep", (sources, *weights), (width, int(is_adjoint)), sources.size)


def _lags(width: int) -> tuple[int, int, int]:
    """How far back the entries above, to the left and on the diagonal lie."""
    return width, 1, width + 1


def _linearised(node: Node) -> tuple[list[Node], Node]:
    """The derivatives of each entry of soft-DTW for the three before it, and for gamma."""
    (costs, gamma), (width,) = node.args, node.data
    size = costs.size
    table = derived(node.op, node.args, node.data, size + width + 1)
    before = [window(table, width + 1 - lag, size) for lag in _lags(width)]
    least = reduce(lambda a, b: apply("minimum", a, b), before)
    scores = [(least - each) / gamma for each in before]
    masses = [apply("exp", score) for score in scores]
    total = reduce(add, masses)
    weights = [mass * (ONE / total) for mass in masses]
    slope = reduce(add, map(strong_mul, weights, scores)) - apply("log", total)
    is_inner = _has_left(size, width) * less(width, positions(size))  # any other entry has one before it, or none
    return [where(is_inner, weight, 1) for weight in weights], where(is_inner, slope, 0)


def _has_left(size: int, width: int) -> Node:
    return less(0, apply("mod", positions(size), width, 0))


def _inside(table: Node, lag: int, width: int) -> Node:
    """The table, with 0 where a step back by `lag` would cross its left edge."""
    return table if lag == width else where(_has_left(table.size, width), table, ZERO)


def _earlier(table: Node, lag: int, width: int) -> Node:
    """For each entry, the one that lies `lag` back, or 0 if that is outside the table."""
    return _inside(pad(window(table, 0, table.size - lag), lag, table.size), lag, width)
