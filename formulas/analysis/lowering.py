"""A formula in a GPU's cheaper instructions: fused multiply-adds, reciprocals, and approximate functions.

The compiler fuses nothing by itself, so the graph alone decides a value's bits. Each rule looks only at a node and what
is under it, so a score comes out alike in the forward and the backward pass. What feeds an edge stays as written.
"""

import math
from collections.abc import Iterable

from ..graph import FOLDS, ONE, PAIR, Node, apply, constant, rewrite, walk
from ..operations import is_square
from .edges import beneath, edges, pinned, scores, shifted
from .plain_forms import FLUSHING_FORMS, PLAIN_FORMS, with_plain_forms
from .plan import Plan, product_value

_MODEST = 256  # a constant factor below 1 / _MODEST could make a small scalar underflow
_QUICK = ("div", "sqrt", "rsqrt", "log", "pow", "sin", "cos")  # these have approximate forms
_TERM_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "fma": (0, 0, 1)}  # each argument's sign; 0 for a factor

_Products = dict[int, set[frozenset[Node]]]  # the factors of each product that a sum adds (1) or subtracts (-1)


def lowered(
    roots: tuple[Node, ...], kind: str, real_bytes: int, is_guarded: bool = False, exact: Iterable[Node] | None = None
) -> tuple[Node, ...]:
    """The roots in cheaper instructions. The first two are the value and the weight of a reduction of this kind.

    The `exact` nodes, by default the edges of those two, keep their arguments as written. Without `is_guarded`, a
    subnormal divisor gives NaN; the two forms agree to the bit everywhere else.
    """
    if kind == "smallest":
        return roots
    terms = roots[:2]
    exact = frozenset(edges(terms) if exact is None else exact)
    in_scores = beneath(scores(terms, kind))
    unfused = shifted(terms)
    # A fold in a score stays as written: tiles compute each fold only once, and an edge may use it too.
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
        else with_plain_forms(lowered((fold.summand,), "sum", real_bytes), divides=False)[0]
        for n, fold in enumerate(plan.tiled)
    ]


def with_hoisted_reciprocals(roots: tuple[Node, ...]) -> tuple[Node, ...]:
    """Moves reciprocals into the per-point tables. Only for terms whose guarded form does not read those tables."""
    return rewrite(roots, lambda node: apply(node.op, *node.args) if node.op == "reciprocal" else node)


def with_last_product_apart(roots: tuple[Node, ...], kind: str) -> tuple[Node, ...]:
    """Splits a sum's value a · b into the value a and the weight b, which one instruction multiplies and adds.

    The weight stays a scalar.
    """
    value, weight, *rest = roots
    if kind != "sum" or weight is not ONE or (value.op, value.axes) != ("mul", PAIR):
        return roots
    first, second = sorted(value.args, key=lambda factor: -factor.size)
    return (first, second, *rest) if second.size == 1 else roots


def needs_guards(roots: tuple[Node, ...]) -> bool:
    """Whether lowered terms may be NaN or infinite where their guarded form is not."""
    short = "reciprocal", *PLAIN_FORMS.values(), *FLUSHING_FORMS.values()
    return any(node.op in short for node in walk(roots))


def _quick(node: Node, is_guarded: bool) -> Node:
    """The approximate form of a function. A hoisted divisor becomes a multiplication by its reciprocal."""
    if node.op != "div" or node.args[1].axes == PAIR:
        return apply(f"quick_{node.op}", *node.args) if node.op in _QUICK else node
    dividend, divisor = node.args
    if divisor.op == "constant" and 2.0**-100 < abs(divisor.data[0]) < 2.0**100:
        return dividend * constant(1 / divisor.data[0])

    def of_divisor(op: str) -> Node:
        """A node marked as per pair, so that tables hold only the divisor. The compiler hoists it out of loops."""
        return Node(op, (divisor,), (), divisor.size, PAIR)

    if is_guarded:
        return dividend * of_divisor("boost") * of_divisor("boosted_reciprocal")
    return dividend * of_divisor("reciprocal")


def _with_shared_scalar(node: Node) -> tuple[Node, Node] | None:
    """Splits a product into the pair's own factor and a scalar that many pairs share. None if it has no such scalar."""
    for own, scalar in (node.args, node.args[::-1]) if node.op == "mul" else ():
        if scalar.size == 1 and (scalar.axes != PAIR or scalar.op in ("reciprocal", "boosted_reciprocal")):
            return own, scalar
    return None


def _joined_factors(node: Node) -> Node:
    """(a · s) · c = a · (s · c), for a hoisted s and a constant c that cannot make it overflow, in either order."""
    if outer := _with_shared_scalar(node):
        product, last = outer
        if inner := _with_shared_scalar(product):
            own, first = inner
            for scalar, factor in ((last, first), (first, last)):
                if factor.op == "constant" and 1 / _MODEST <= abs(factor.data[0]) <= 1 and scalar.axes != PAIR:
                    return own * (scalar * factor)
    return node


def _base_two(node: Node) -> Node:
    """exp(a · s) = 2^(a · (s / ln 2)), which saves each pair a multiplication."""
    if node.op != "exp":
        return node
    (argument,) = node.args
    is_negated = argument.op == "neg"
    if not (found := _with_shared_scalar(argument.args[0] if is_negated else argument)):
        return node
    own, scalar = found
    return apply("exp2", own * (scalar * ((-1 if is_negated else 1) / math.log(2))))


def _fused(node: Node, known: dict[Node, _Products]) -> Node:
    """a · b + c in one instruction, unless c subtracts a · b: the two cancel only if both are rounded alike."""
    if node.op not in ("add", "sub"):
        return node
    first, second = node.args
    second = second if node.op == "add" else -second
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
            left, left_sign = _unsigned(node.args[0])
            right, right_sign = _unsigned(node.args[0 if is_square(node) else 1])
            found[left_sign * right_sign].add(frozenset((left, right)))
        for arg, sign in zip(node.args, _TERM_SIGNS.get(node.op, ()), strict=False):
            if sign:
                found[1] |= known[arg][sign]
                found[-1] |= known[arg][-sign]
    return known[total]
