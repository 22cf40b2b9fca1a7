"""Half-precision data as it lies in memory: a variable of float32 words, each of which holds two features."""

from dataclasses import replace
from functools import lru_cache

from ..graph import PAIR, Node, apply, positions, spread, substitute, variable, walk
from ..reductions import Reduction
from .plan import hoisted

_ARRANGING = ("half_of", "variable", "spread", "positions", "constant", "window", "pad", "add")


@lru_cache(maxsize=1024)
def reading_words(reduction: Reduction, variables: tuple[Node, ...], form: str) -> Reduction:
    """The reduction in which these variables, of an even size, are given as words of the format "f16" or "bf16"."""

    def widened(node: Node) -> Node:
        words = spread(variable(node.data[0], node.size // 2, node.axes), node.size, 2)
        return apply("half_of", words, positions(node.size), data=(int(form == "bf16"),))

    value, weight = substitute(reduction.terms, {node: widened(node) for node in variables})
    return replace(reduction, value=value, weight=weight)


def with_words_per_pair(terms: tuple[Node, ...]) -> tuple[Node, ...]:
    """The terms, where each pair widens the features that it reads, so that no table holds them in float32."""
    own = {}
    for root in hoisted(terms):
        nodes = walk([root])
        if all(node.op in _ARRANGING for node in nodes):
            leaves = [arg for node in nodes if node.op == "half_of" for arg in node.args]
            marked = {node: Node(node.op, node.args, node.data, node.size, PAIR) for node in leaves}
            own[root] = substitute([root], marked)[0]
    return substitute(terms, own)
