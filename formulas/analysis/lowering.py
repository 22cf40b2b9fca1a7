"""A formula in a GPU's cheaper instructions: fused multiply-adds, reciprocals, and approximate division and roots.

The compiler fuses nothing by itself, so the graph alone decides a value's bits. Each rule looks only at a node and what
is under it, so a score comes out alike in the forward and the backward pass. What feeds an edge stays as written.
"""

import math
from collections.abc import Iterable

from ..graph import FOLDS, ONE, PAIR, Node, apply, constant, rewrite, walk
from ..operations import is_square
from .edges import beneath, edges, pinned, scores, shifted
from .plan import Plan, product_value

_MODEST = 256  # a larger divisor could make a small scalar underflow
_QUICK = ("div", "sqrt", "rsqrt")
_TERM_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "fma": (0, 0, 1)}  # of the arguments; 0 for a factor

_Products = dict[int, set[frozenset[Node]]]  # the factors of each product that a sum adds (1) or subtracts (-1)


def lowered(
    roots: tuple[Node, ...], kind: str, real_bytes: int, is_guarded: bool = False, exact: Iterable[Node] | None = None
) -> tuple[Node, ...]:
    """The `exact` nodes keep their arguments: by default the edges of the value and the weight, which come first.

    Unless it `is_guarded`, a subnormal divisor gives NaN. The two forms agree to the bit everywhere else.
    """
    if kind == "smallest":
        return roots
    exact = frozenset(edges(roots[:2]) if exact is None else exact)
    in_scores, unfused = beneath(scores(roots[:2], kind)), shifted(roots[:2])
    # Tiles compute a fold only once, so one that a score holds is as written, in case an edge holds it too.
    kept = (beneath(exact) - exact - in_scores) | {node for node in in_scores if node.op in FOLDS}

    new: dict[Node, Node] = {}
    products: dict[Node, _Products] = {}
    for node in walk(roots, stop=lambda node: node.axes != PAIR or node in kept or node in exact):
        if node.axes != PAIR or node in kept or not node.args:
            new[node] = node
            continue
        result = node if node in exact else node.with_args(*(new[arg] for arg in node.args))
        if real_bytes == 4:
            result = _base_two(_joined_factors(_quick(result, is_guarded)))
        new[node] = result if node in unfused else _fused(result, products)
    return tuple(new[root] for root in roots)


def lowered_summands(plan: Plan, real_bytes: int) -> list[Node]:
    """The lowered summands of the `fma` engine's folds. A pair whose fold is NaN is evaluated again with guards."""
    kind = plan.reduction.kind
    kept = pinned(plan.estimates, kind)
    return [
        fold.summand
        if kind == "smallest" or product_value(n) in kept
        else lowered((fold.summand,), "sum", real_bytes)[0]
        for n, fold in enumerate(plan.tiled)
    ]


def with_hoisted_reciprocals(roots: tuple[Node, ...]) -> tuple[Node, ...]:
    """Moves reciprocals into the per-point tables. Only for terms whose guarded form does not read those tables."""
    return rewrite(roots, lambda node: apply(node.op, *node.args) if node.op == "reciprocal" else node)


def with_last_product_apart(roots: tuple[Node, ...], kind: str) -> tuple[Node, ...]:
    """A sum's value a · b as the value a and the weight b, which one instruction multiplies and adds."""
    value, weight, *rest = roots
    is_product = kind == "sum" and weight is ONE and (value.op, value.size, value.axes) == ("mul", 1, PAIR)
    return (*value.args, *rest) if is_product else roots


def needs_guards(roots: tuple[Node, ...]) -> bool:
    """Whether lowered terms may be NaN where their guarded form is not."""
    return any(node.op == "reciprocal" for node in walk(roots))


def _quick(node: Node, is_guarded: bool) -> Node:
    if node.op != "div" or node.args[1].axes == PAIR:
        return apply(f"quick_{node.op}", *node.args) if node.op in _QUICK else node
    dividend, divisor = node.args
    if divisor.op == "constant" and 2.0**-100 < abs(divisor.data[0]) < 2.0**100:
        return dividend * constant(1 / divisor.data[0])

    def of_divisor(op: str) -> Node:
        """It counts as the pair's, so that the tables hold only the divisor. The compiler takes it out of the loops."""
        return Node(op, (divisor,), (), divisor.size, PAIR)

    if is_guarded:
        return dividend * of_divisor("boost") * of_divisor("boosted_reciprocal")
    return dividend * of_divisor("reciprocal")


def _with_shared_scalar(node: Node) -> tuple[Node, Node] | None:
    """A product as the pair's own factor, and a scalar that many pairs share."""
    for own, scalar in (node.args, node.args[::-1]) if node.op == "mul" else ():
        if scalar.size == 1 and (scalar.axes != PAIR or scalar.op in ("reciprocal", "boosted_reciprocal")):
            return own, scalar
    return None


def _joined_factors(node: Node) -> Node:
    """(a · s) · c = a · (s · c), for a hoisted s and a constant c that cannot make it overflow, in either order."""
    if (outer := _with_shared_scalar(node)) and (inner := _with_shared_scalar(outer[0])):
        for scalar, factor in ((outer[1], inner[1]), (inner[1], outer[1])):
            if factor.op == "constant" and 1 / _MODEST <= abs(factor.data[0]) <= 1 and scalar.axes != PAIR:
                return inner[0] * (scalar * factor)
    return node


def _base_two(node: Node) -> Node:
    """exp(a · s) = 2^(a · (s / ln 2)), which saves each pair a multiplication."""
    if node.op != "exp":
        return node
    (argument,), coefficient = node.args, 1 / math.log(2)
    if argument.op == "neg":
        (argument,), coefficient = argument.args, -coefficient
    found = _with_shared_scalar(argument)
    return apply("exp2", found[0] * (found[1] * constant(coefficient))) if found else node


def _fused(node: Node, known: dict[Node, _Products]) -> Node:
    """a · b + c in one instruction, unless c subtracts a · b: the two cancel only if both are rounded alike."""
    if node.op not in ("add", "sub"):
        return node
    first, second = node.args[0], node.args[1] if node.op == "add" else -node.args[1]
    for term, other in ((first, second), (second, first)):
        product, sign = _unsigned(term)
        if product.axes != PAIR or not _is_product(product):
            continue
        own, others = _products(term, known), _products(other, known)
        if own[1].isdisjoint(others[-1]) and own[-1].isdisjoint(others[1]):
            return apply("fma", -product.args[0] if sign < 0 else product.args[0], product.args[-1], other)
    return node


def _unsigned(node: Node) -> tuple[Node, int]:
    """The node under its minus signs, and the sign that they give it."""
    sign = 1
    while node.op == "neg":
        node, sign = node.args[0], -sign
    return node, sign


def _is_product(node: Node) -> bool:
    return node.op == "mul" or is_square(node)


def _products(total: Node, known: dict[Node, _Products]) -> _Products:
    """The products among the terms of a sum. `known` keeps those of its partial sums, so that each is walked once."""
    for node in walk([total], stop=lambda node: node in known or node.op not in _TERM_SIGNS):
        if node in known:
            continue
        found = known[node] = {1: set(), -1: set()}
        if node.op == "fma" or _is_product(node):
            (left, left_sign), (right, right_sign) = map(_unsigned, (node.args[0], node.args[:2][-1]))
            found[left_sign * right_sign].add(frozenset((left, right)))
        for arg, sign in zip(node.args, _TERM_SIGNS.get(node.op, ()), strict=False):
            if sign:
                found[1] |= known[arg][sign]
                found[-1] |= known[arg][-sign]
    return known[total]
