"""Differentiation of a formula, in both modes. The result is a formula, so it can be differentiated again."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

from . import scans
from .graph import SCANS, ZERO, Node, collect, fold, pad, permute, positions, spread, walk, window
from .operations import equal, strong_div, where
from .primitives import PRIMITIVES, Partials, facts, takes_logarithm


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
    of_logarithms: dict[Node, Node] = {}  # cotangents of log |node|, which divisors take so that no power overflows
    for node in filter(varying.__contains__, reversed(order)):
        if node in of_logarithms and (rule := facts(node).log_partials):
            for index, share in _shares(rule, node, of_logarithms[node]):
                _add(cotangents if _is_exponent(node, index) else of_logarithms, node.args[index], share)
        elif node in of_logarithms:
            _add(cotangents, node, strong_div(of_logarithms[node], node))
        if node in cotangents and node.args:
            rule = facts(node).partials if node.op in PRIMITIVES else _structural_shares
            for index, share in _shares(rule, node, cotangents[node]):
                _add(of_logarithms if takes_logarithm(node, index) else cotangents, node.args[index], share)
    return spread(cotangents[variable], variable.size) if variable in varying & cotangents.keys() else None


def _is_exponent(node: Node, index: int) -> bool:
    """Whether the node's `log_partials` give the cotangent of this argument itself, and not of its logarithm."""
    return (node.op, index) in (("exp", 0), ("pow", 1))


def _add(totals: dict[Node, Node], node: Node, share: Node) -> None:
    totals[node] = totals[node] + share if node in totals else share


def _shares(rule: Partials, node: Node, g: Node) -> Iterator[tuple[int, Node]]:
    """Each argument's index and its share of the cotangent g. A broadcast scalar takes the sum over its copies."""
    for index, share in enumerate(rule(g, node, *node.args)):
        if share is None:
            continue
        if node.op in PRIMITIVES and node.args[index].size != node.size:
            share = share * node.size if share.size == 1 else fold("sum", share)
        yield index, share


def _structural_shares(g: Node, node: Node, *_: Node) -> tuple[Node | None, ...]:
    return tuple(scans.shares(node, g)) if node.op in SCANS else (_structural_share(node, g),)


def _structural_share(node: Node, g: Node) -> Node | None:
    """The cotangent of the argument of a fold or a rearrangement, or None where it has none."""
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
    return where(equal(positions(arg.size), fold("arg" + node.op, arg)), vector, 0)


def tangent(formula: Node, directions: Mapping[Node, Node]) -> Node | None:
    """The Jacobian-vector product for these variables' directions, or None where the formula varies with none."""
    tangents = {variable: spread(direction, variable.size) for variable, direction in directions.items()}
    of_logarithms: dict[Node, Node] = {}

    def of_logarithm(root: Node) -> Node | None:
        """The tangent of log |root|."""
        for node in walk([root], stop=lambda node: node in of_logarithms or not facts(node).log_partials):
            if node in of_logarithms or node not in tangents:
                continue
            if not (rule := facts(node).log_partials):
                of_logarithms[node] = strong_div(tangents[node], node)
                continue
            given = [(tangents if _is_exponent(node, n) else of_logarithms).get(a) for n, a in enumerate(node.args)]
            of_logarithms[node] = _pushed(rule, node, given) or ZERO
        return of_logarithms.get(root)

    for node in walk([formula]):
        if tangents.keys().isdisjoint(node.args) or node.op in ("argmin", "argmax"):
            continue
        if node.op in PRIMITIVES:
            given = [of_logarithm(a) if takes_logarithm(node, n) else tangents.get(a) for n, a in enumerate(node.args)]
            if total := _pushed(facts(node).partials, node, given):
                tangents[node] = total
        elif node.op in SCANS:
            tangents[node] = scans.tangent(node, [*map(tangents.get, node.args)])
        elif node.op in ("min", "max"):
            tangents[node] = fold("sum", _at_extreme(node, tangents[node.args[0]]))
        else:
            tangents[node] = node.with_args(tangents[node.args[0]])
    return tangents.get(formula)


def _pushed(rule: Partials, node: Node, tangents: Sequence[Node | None]) -> Node | None:
    """The node's tangent, from those of its arguments."""
    shares = (rule(t, node, *node.args)[index] for index, t in enumerate(tangents) if t)
    terms = [share for share in shares if share]
    return spread(reduce(Node.__add__, terms), node.size) if terms else None
