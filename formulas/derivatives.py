"""Differentiation of a formula, in both modes. The result is a formula, so it can be differentiated again."""

from collections.abc import Mapping
from functools import reduce

from .graph import Node, apply, collect, derived, fold, pad, permute, positions, spread, walk, window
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
            return _at_extreme(node, g)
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


def _at_extreme(node: Node, vector: Node) -> Node:
    """The vector at the feature that a "min" or a "max" takes, and 0 elsewhere."""
    (arg,) = node.args
    return where(apply("equal", positions(arg.size), fold("arg" + node.op, arg)), vector, 0)


def tangent(formula: Node, directions: Mapping[Node, Node]) -> Node | None:
    """The Jacobian-vector product for these variables' directions, or None where the formula varies with none."""
    tangents = {variable: spread(direction, variable.size) for variable, direction in directions.items()}
    for node in walk([formula]):
        moving = [(place, tangents[arg]) for place, arg in enumerate(node.args) if arg in tangents]
        if node.op in ELEMENTWISE:  # its Jacobian is diagonal, so one rule serves both modes
            shares = [ELEMENTWISE[node.op](t, node, *node.args)[place] for place, t in moving]
            if terms := [share for share in shares if share is not None]:
                tangents[node] = spread(reduce(Node.__add__, terms), node.size)
        elif moving and node.op in ("min", "max"):
            tangents[node] = fold("sum", _at_extreme(node, moving[0][1]))
        elif moving and node.op not in ("argmin", "argmax"):
            tangents[node] = derived(node.op, (moving[0][1],), node.data, node.size)
    return tangents.get(formula)
