"""A formula in two phases, so that a result of any width takes each pair's scalars only once.

The first phase stores, for each column of a tile, the scalars that the terms read and the vectors that are too costly
to evaluate again. The second gives one feature of the terms from those.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ...formulas.graph import Node, walk
from .. import loops
from ..indices import Index
from ..loop_lowering import Lowering, Place
from ..loops import Address, Statement
from ..storage import crossing, stored_vectors
from .primitives import LONG

STORED, FEATURE = "stored", "feature"  # the names of the array and the index that a kernel supplies

_MOST_INLINED = 4  # long functions


class Routine(NamedTuple):
    first: tuple[Statement, ...]
    second: tuple[Statement, ...]
    terms: tuple[loops.Value, ...]  # at FEATURE, after `second`
    stored: int  # features, for each pair
    length: int  # of the code, in operations
    inlines: bool  # whether it has few enough long functions to write each out


def routine(terms: tuple[Node, ...], inputs: Mapping[Node, Place]) -> Routine:
    nodes = [node for node in walk(terms, stop=inputs.__contains__) if node.args and node not in inputs]
    kept = stored_vectors(terms, inputs)
    kept.update(crossing(terms, kept, inputs))
    first, places, stored = Lowering(inputs), dict(inputs), 0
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
    second = Lowering(places)
    values = tuple(second.value(term, Index("leaf", FEATURE)) for term in terms)
    inlines = sum(node.op in LONG for node in nodes) <= _MOST_INLINED
    return Routine(first.statements, second.statements, values, stored, len(nodes), inlines)
