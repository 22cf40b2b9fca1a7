"""Half-precision data, which tensor cores take as it is.

A kernel reads it where it lies as a variable of float32 words, each of which holds two features.
"""

from dataclasses import replace
from functools import lru_cache

from ..graph import ONE, PAIR, ZERO, Node, apply, positions, spread, substitute, variable, walk
from ..reductions import Reduction
from .plan import Plan, analyse, hoisted, with_second_products
from .precisions import HALF_PRECISIONS

_ARRANGING = ("half_of", "spread", "positions", "window", "pad")


@lru_cache(maxsize=1024)
def reading_words(reduction: Reduction, variables: tuple[Node, ...], forms: tuple[str, ...]) -> Reduction:
    """The reduction in which these variables, of an even size, are given as words. `forms` has each one's format."""

    def widened(node: Node) -> Node:
        words = spread(variable(node.data[0], node.size // 2, node.axes), node.size, 2)
        return apply("half_of", words, positions(node.size), data=(int(forms[node.data[0]] == "bf16"),))

    value, weight = substitute(reduction.terms, {node: widened(node) for node in variables})
    return replace(reduction, value=value, weight=weight)


def on_half_data(plan: Plan, forms: tuple[str, ...]) -> Plan:
    """The plan with a single plane, if that holds each side of its products exactly; or else the same plan.

    `forms` has the format of each variable that is of a half type.
    """
    if plan.precision.name != "accurate" or not plan.products or not all(p.trusts_zero for p in plan.products):
        return plan
    sides = [side.args[0] for product in plan.products for side in (product.left, product.right)]  # less the balance
    for form, precision in HALF_PRECISIONS.items():
        if all(_is_exact(side, form, forms) for side in sides):
            single = analyse(plan.reduction, precision)
            factors = [part.factor for part in with_second_products(single) if part.factor]
            if all(own.row is ZERO and _is_exact(own.right, form, forms) for own in factors):
                return single
    return plan


def _is_exact(vector: Node, form: str, forms: tuple[str, ...]) -> bool:
    """Whether the vector only arranges ones, and the features of variables in this format."""

    nodes = walk([vector])
    counters = {node.args[1] for node in nodes if node.op == "half_of"}

    def is_kept(node: Node) -> bool:
        if node.op == "positions":
            return node in counters
        if node.op == "variable":
            return forms[node.data[0] : node.data[0] + 1] == (form,)
        if node.op == "add":  # as `concat` writes it: each part starts where the one before it ends
            before, last = (arg.args[1] if arg.op == "add" else arg for arg in node.args)
            is_padded = before.op == last.op == node.args[1].op == "pad"
            return is_padded and before.data[0] + before.args[0].size == last.data[0]
        return node is ONE or node.op in _ARRANGING

    return all(map(is_kept, nodes))


def with_words_per_pair(terms: tuple[Node, ...]) -> tuple[Node, ...]:
    """The terms, where each pair widens the features that it reads, so that no table holds them in float32."""
    own = {}
    for root in hoisted(terms):
        nodes = walk([root])
        if all(node.op in (*_ARRANGING, "variable", "constant", "add") for node in nodes):
            leaves = [arg for node in nodes if node.op == "half_of" for arg in node.args]
            marked = {node: Node(node.op, node.args, node.data, node.size, PAIR) for node in leaves}
            own[root] = substitute([root], marked)[0]
    return substitute(terms, own)
