"""A formula in two phases, so that a result of any width takes each pair's scalars only once.

The first phase stores, for each column of a tile, the scalars that the terms read and the vectors that are too costly
to evaluate again. The second gives one feature of the terms from those.
"""

from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple

from ...formulas.graph import ONE, Node, walk
from .. import loops
from ..indices import Index
from ..loop_lowering import Lowering, Place
from ..loops import Address, Statement
from ..storage import crossing, stored_vectors
from .primitives import LONG

STORED, FEATURE = "stored", "feature"  # the names of the array and the index that a kernel supplies

_MOST_INLINED = 4  # a routine with more long functions calls them, and does not write each out


class Segment(NamedTuple):
    """The second phase for some features of the result. Only a joined sum has several."""

    size: int
    statements: tuple[Statement, ...]
    terms: tuple[loops.Value, ...]  # at FEATURE, which counts from the segment's start
    has_weight: bool


class Routine(NamedTuple):
    first: tuple[Statement, ...]
    segments: tuple[Segment, ...]
    stored: int  # the features that the first phase stores for each pair
    length: int  # the number of operations in its code
    inlines: bool  # whether it has few enough long functions to write each out


def routine(inputs: Mapping[Node, Place], *segments: tuple[Node, ...]) -> Routine:
    """Lowers the terms of each of the result's `segments`, whose hoisted inputs lie at these places."""
    terms = tuple(chain(*segments))
    nodes = [node for node in walk(terms, stop=inputs.__contains__) if node.args and node not in inputs]
    kept = stored_vectors(terms, inputs)
    kept.update(crossing(terms, kept, inputs))
    first = Lowering(inputs)
    places = dict(inputs)
    stored = 0
    for node in nodes:
        if node in kept:
            places[node] = Place(STORED, stored)
            stored += node.size
        if node.size == 1:
            first.value(node)
            if node in kept:
                first.store_scalar(node, Address(STORED, places[node].offset))
        elif node in kept:
            first.keep(node, places[node])
    inlines = sum(node.op in LONG for node in nodes) <= _MOST_INLINED
    return Routine(first.statements, tuple(_segment(own, places) for own in segments), stored, len(nodes), inlines)


def _segment(terms: tuple[Node, ...], places: Mapping[Node, Place]) -> Segment:
    second = Lowering(places)
    values = tuple(second.value(term, Index("leaf", FEATURE)) for term in terms)
    return Segment(max(term.size for term in terms), second.statements, values, terms[1:] != (ONE,))
