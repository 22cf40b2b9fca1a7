"""Identities that make a formula cheaper. Those on single nodes are rules for `graph.rewrite`."""

from functools import reduce
from operator import add

from ..graph import ONE, PAIR, PARAMETER, Node, apply, derived, walk, window
from ..primitives import PRIMITIVES


def window_of_operands(node: Node) -> Node:
    """f(a, b)[s:t] = f(a[s:t], b[s:t]) for an element-wise f."""
    if node.op != "window" or node.axes != PAIR:
        return node

    def is_operand(inner: Node) -> bool:
        return inner.op not in PRIMITIVES or inner.axes != PAIR or inner.size == 1

    cut: dict[Node, Node] = {}
    for inner in walk(node.args, stop=is_operand):
        if is_operand(inner):
            cut[inner] = inner if inner.size == 1 else window(inner, node.data[0], node.size)
        else:
            cut[inner] = derived(inner.op, tuple(cut[a] for a in inner.args), inner.data, node.size)
    return cut[node.args[0]]


def unrolled_sum(node: Node, most: int) -> Node:
    """Σ_k f(a, b)[k] = f(a[0], b[0]) + f(a[1], b[1]) + ..., for up to `most` features."""
    if node.op != "sum" or node.axes != PAIR or node.args[0].size > most:
        return node
    (summand,) = node.args
    return reduce(add, (window_of_operands(window(summand, k, 1)) for k in range(summand.size)))


def only_exponential(roots: tuple[Node, ...], scalar: Node) -> tuple[Node, Node] | None:
    """The node exp(g · scalar) and its parameter g, if the roots use the scalar in no other way."""
    gains = {scalar: ONE}  # for each multiple of the scalar, its factor
    found = []
    for node in walk(roots):
        if not any(arg in gains for arg in node.args):
            continue
        multiple, *others = node.args[::-1] if node.op == "mul" and node.args[1] in gains else node.args
        if node.op == "exp":
            found.append((node, gains[multiple]))
        elif node.op in ("neg", "mul", "div") and node.size == 1 and all(arg.axes == PARAMETER for arg in others):
            gains[node] = apply(node.op, gains[multiple], *others)
        else:
            return None
    return found[0] if len(found) == 1 and not any(root in gains for root in roots) else None
