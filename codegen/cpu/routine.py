"""A formula in two phases, so that a result of any width takes each pair's scalars only once.

The first phase stores, for each column of a tile, the scalars that the terms read and the vectors that are too costly
to evaluate again. The second gives one feature of the terms from those.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ...formulas.graph import FOLDS, REARRANGEMENTS, Node, walk
from .. import loops
from ..loop_lowering import Lowering, Place
from ..loops import Address, Index, Statement
from .primitives import LONG

STORED, FEATURE = "stored", "feature"  # the names of the array and the index that a kernel supplies

_CHEAP = 8  # operations: a vector whose features take no more is evaluated wherever it is read
_REARRANGING = 3  # operations, for an index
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
    kept = _costly_vectors(nodes)
    scalars = {node for node in nodes if node.size == 1}
    kept |= scalars.intersection(walk(terms, stop=lambda node: node.size == 1 or node in kept or node in inputs))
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
            first.store(node, places[node])
            first.places[node] = places[node]
    second = Lowering(places)
    values = tuple(second.value(term, Index("leaf", FEATURE)) for term in terms)
    inlines = sum(node.op in LONG for node in nodes) <= _MOST_INLINED
    return Routine(first.statements, second.statements, values, stored, len(nodes), inlines)


def _costly_vectors(nodes: list[Node]) -> set[Node]:
    """The vectors to store. A sum's last product never is: it must fuse alike in a formula and in its gradient."""
    readers: dict[Node, set[Node]] = defaultdict(set)
    for node in nodes:
        for arg in node.args:
            readers[arg].add(node)
    found: set[Node] = set()
    costs: dict[Node, int] = {}
    for node in nodes:
        if node.size == 1:
            continue
        own = _CHEAP + 1 if node.op in (*LONG, "collect") else _REARRANGING if node.op in REARRANGEMENTS else 1
        cost = own + sum(costs.get(arg, 0) for arg in set(node.args))
        is_reread = len(readers[node]) > 1 or any(_rereads(reader) for reader in readers[node])
        is_fused = node.op in ("mul", "power") and any(reader.op in FOLDS for reader in readers[node])
        if cost > _CHEAP and is_reread and not is_fused:
            found.add(node)
        else:
            costs[node] = cost
    return found


def _rereads(node: Node) -> bool:
    return node.op in REARRANGEMENTS and node.op != "collect"
