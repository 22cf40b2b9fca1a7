"""Subformulas of one point that are far wider than its data, as outer products and one-hot vectors are.

Hoisting such an expansion whole would take memory out of all proportion, so a kernel's loops take its features in turn.
"""

from functools import lru_cache

from ..graph import COLUMN, FOLDS, PAIR, REARRANGEMENTS, ROW, Node, substitute, walk
from .plan import hoisted

_NARROW = 256  # an expansion has more features than this,
_GROWTH = 3  # and more than this many times those of its variables
_CHEAP = ("add", "sub", "mul", "strong_mul", "neg", "abs", "less", "equal", "where", *(REARRANGEMENTS - {"collect"}))
_MOST_REPEATED = 16  # a table that only repeats a shorter vector may have up to so many features
_MOST_OPERATIONS = 8  # each pair may evaluate an expansion of up to so many operations for itself


@lru_cache(maxsize=1024)
def expansions(roots: tuple[Node, ...]) -> frozenset[Node]:
    """The nodes of a row or of a column that are far wider than the variables which they read."""
    variables: dict[Node, frozenset[Node]] = {}  # for each node of one point, those that it reads
    for node in walk(roots):
        if node.axes in (ROW, COLUMN):
            own = [node] if node.op == "variable" else []
            variables[node] = frozenset(own).union(*(variables.get(arg, ()) for arg in node.args))
    wide = (node for node in variables if node.size > _NARROW)
    return frozenset(node for node in wide if node.size > _GROWTH * sum(each.size for each in variables[node]))


@lru_cache(maxsize=1024)
def contractions(roots: tuple[Node, ...]) -> tuple[Node, ...]:
    """The sums and other folds of expansions, such as a matrix times a point, with the inner ones first.

    One that is only a part of another's expansion is left to that.
    """
    wide = expansions(roots)
    needed = set(roots)
    found = []
    for node in reversed(walk(roots)):
        if node not in needed:
            continue
        if node.op in (*FOLDS, "collect") and node.args[0] in wide:
            found.append(node)
            needed.update(operands(node))
        else:
            needed.update(node.args)
    return tuple(reversed(found))


@lru_cache(maxsize=1024)
def cheap_expansions(terms: tuple[Node, ...]) -> tuple[Node, ...]:
    """The hoisted inputs of the terms that are expansions, and that each pair could evaluate for itself."""
    found = expansions(terms)
    parts = {root: _within(root, found) for root in hoisted(terms) if root in found}
    return tuple(
        root for root, own in parts.items() if len(own) <= _MOST_OPERATIONS and all(node.op in _CHEAP for node in own)
    )


def with_cheap_expansions_per_pair(terms: tuple[Node, ...]) -> tuple[Node, ...]:
    """The terms, where each pair evaluates the cheap expansions, so that no table holds them."""
    return substitute(terms, {root: _per_pair_form(root) for root in cheap_expansions(terms)})


def with_spreads_per_pair(terms: tuple[Node, ...]) -> tuple[Node, ...]:
    """The terms, where a pair indexes a point's vector in place of a table that repeats it, as in an outer product."""
    spreads = (node for node in hoisted(terms) if node.op == "spread" and node.axes and node.size > _MOST_REPEATED)
    return substitute(terms, {node: Node(node.op, node.args, node.data, node.size, PAIR) for node in spreads})


def operands(root: Node) -> list[Node]:
    """What an expansion or a contraction is made from, beyond its own wide part."""
    own = _within(root, expansions((root,)) | {root})
    return list(dict.fromkeys(arg for node in own for arg in node.args if arg not in own))


def _per_pair_form(root: Node) -> Node:
    """An expansion that is not hoisted, though its operands are. A later rewriting may undo that."""
    windows = {node: Node("window", (node,), (0,), node.size, PAIR) for node in operands(root) if node.axes}
    return substitute([root], windows)[0]


def _within(root: Node, found: frozenset[Node]) -> list[Node]:
    return [node for node in walk([root], stop=lambda node: node not in found) if node in found]
