"""Reverse-mode differentiation of a formula. The result is a formula, so it can be differentiated again."""

from .graph import Node, apply, collect, fold, pad, permute, positions, spread, walk, window
from .operations import ELEMENTWISE, where


def gradient(formula: Node, variable: Node, cotangent: Node) -> Node | None:
    """The vector-Jacobian product for `variable`, or None where the formula does not vary with it.

    A cotangent of size 1 stands for the same value in every feature. Keeping it scalar for as long as
    possible gives gradients the form scalar × vector.
    """
    order = walk([formula])
    varying = {variable}
    for node in order:
        if not varying.isdisjoint(node.args):
            varying.add(node)

    cotangents = {formula: cotangent}
    for node in reversed(order):
        if node not in cotangents or node not in varying or not node.args:
            continue
        for arg, share in zip(node.args, _shares(node, cotangents[node]), strict=True):
            if share is not None and arg in varying:
                cotangents[arg] = cotangents[arg] + share if arg in cotangents else share
    return spread(cotangents[variable], variable.size) if variable in cotangents else None


def _shares(node: Node, g: Node) -> list[Node | None]:
    if node.op not in ELEMENTWISE:
        return [_structural_share(node, g)]
    shares = ELEMENTWISE[node.op](g, node, *node.args)
    return [
        share if share is None or arg.size == node.size else _sum_of_copies(share, node.size)
        for arg, share in zip(node.args, shares, strict=True)
    ]


def _sum_of_copies(share: Node, size: int) -> Node:
    """The share of a scalar that was broadcast to `size` features."""
    return share * size if share.size == 1 else fold("sum", share)


def _structural_share(node: Node, g: Node) -> Node | None:
    (arg,) = node.args
    whole = spread(g, node.size)
    match node.op:
        case "sum":
            return g
        case "min" | "max":
            return where(apply("equal", positions(arg.size), fold("arg" + node.op, arg)), g, 0)
        case "argmin" | "argmax":
            return None
        case "window":
            return pad(whole, node.data[0], arg.size)
        case "pad":
            return window(whole, node.data[0], arg.size)
        case "spread":
            return collect(whole, arg.size, node.data[0])
        case "collect":
            return spread(whole, arg.size, node.data[0])
        case "permute":
            shape, order = node.data
            return permute(whole, [shape[axis] for axis in order], [order.index(axis) for axis in range(len(order))])
    raise NotImplementedError(f"{node.op} has no derivative")
