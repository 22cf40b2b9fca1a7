"""The places where a formula turns the last bit of a value into a different answer.

An edge is a comparison, a floor or the end of a function's domain. Users take a threshold from a search and compare
with it in a sum, so what feeds an edge is rounded as written, and alike in every kernel.

A score is what a softmax exponentiates after it subtracts a shift. One unit in the last place of a score of 1e8 is a
factor of 3,000, so a score has the same bits in the forward and the backward pass.
"""

from collections.abc import Iterable
from functools import lru_cache

from ..graph import ONE, PAIR, Node, is_hoisted, walk
from ..operations import INFINITY
from ..primitives import PRIMITIVES, facts

DISCRETE = {"argmin", "argmax", *(op for op, row in PRIMITIVES.items() if row.edge == "steps")}  # piecewise constant


@lru_cache(maxsize=1024)
def edges(roots: tuple[Node, ...]) -> tuple[Node, ...]:
    """The edges among the nodes computed per pair. A comparison that only makes a kink, as in `relu`, is not one."""
    order = _of_pairs(roots)
    used = {*roots, *(arg for node in order for arg in (node.args[1:] if _is_kink(node) else node.args))}
    return tuple(node for node in order if node in used and _is_edge(node))


@lru_cache(maxsize=1024)
def shifted(roots: tuple[Node, ...]) -> tuple[Node, ...]:
    """The differences between a score and its shift, under an exponential."""
    exponents = (node.args[0] for node in _of_pairs(roots) if node.op == "exp")
    return tuple(node for node in exponents if node.op in ("sub", "sub_shift") and node.args[1].axes != PAIR)


def scores(roots: tuple[Node, ...], kind: str) -> tuple[Node, ...]:
    """The softmax scores in the terms of a reduction of this kind, whose value is the first of the `roots`."""
    under_exponentials = tuple(node.args[0] for node in shifted(roots))
    return (roots[0], *under_exponentials) if kind == "exp_sum" else under_exponentials


def beneath(nodes: Iterable[Node]) -> frozenset[Node]:
    """These nodes and all that they are computed from, leaving out what is hoisted."""
    return frozenset(_of_pairs(nodes))


def pinned(roots: tuple[Node, ...], kind: str) -> frozenset[Node]:
    """The nodes that feed an edge or a score, and so must have the same bits in every kernel."""
    return beneath([*edges(roots), *scores(roots, kind)])


def _of_pairs(roots: Iterable[Node]) -> list[Node]:
    return [node for node in walk(roots, stop=is_hoisted) if node.axes == PAIR]


def _is_edge(node: Node) -> bool:
    match facts(node).edge:
        case "at 0":
            return _may_cancel(node.args[0], ("add", "sub"))
        case "at -1":
            return node.args[0].op == "neg"
        case "divisor":
            return _may_cancel(node.args[1], ("sub",))
        case edge:
            return (edge == "anywhere" or node.op in DISCRETE) and INFINITY not in node.args


def _may_cancel(node: Node, sums: tuple[str, ...]) -> bool:
    """Whether a factor of the node is one of the operations `sums`, computed per pair. Adding 1 does not count."""
    scaling = ("mul", "div", "neg", "abs", "power")
    factors = walk([node], stop=lambda inner: inner.op not in scaling or inner.axes != PAIR)
    return any(f.axes == PAIR and f.op in sums and not (f.op == "add" and ONE in f.args) for f in factors)


def _is_kink(node: Node) -> bool:
    """Whether the node is a `where` that picks one of the two values that it compares, or a `clamp`."""
    if node.op != "where" or node.args[0].op != "less":
        return False
    test, yes, no = node.args
    is_clamp = no.op == "where" and no.args[0].op == "less" and no.args[0].args == no.args[1:]
    return {yes, no.args[2] if is_clamp else no} == set(test.args)
