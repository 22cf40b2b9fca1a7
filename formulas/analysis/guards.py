"""A reduction's terms in two forms: guarded, which is right for every pair, and plain, which is fast.

The guards are the strong zeros of derivatives, the limits at distance 0 (singularities.py), and a rescaling against
overflow. Wherever one of them matters, the plain form gives inf or NaN. So engines evaluate the plain form, and
return to the guarded one only for what is not finite.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ..graph import ONE, PAIR, REARRANGEMENTS, ZERO, Node, derived, is_hoisted, rewrite, walk
from ..operations import INFINITY, NAN, less, where
from ..primitives import facts, hides_nan
from ..reductions import Reduction, joined, joined_sums
from ..singularities import is_at_pole, poles, with_limits

_PLAIN = {"strong_mul": "mul", "strong_div": "div", "sub_shift": "sub"}
_MOST_GATES = 4  # nested gates that `_relaxed` moves out of one product
_HEADROOM = 2.0**64  # by which a value that overflows is scaled down, and its weight up


class _Gate(NamedTuple):
    """A choice between a value and 0."""

    test: Node
    if_true: bool  # whether a true test chooses the value
    value: Node

    def around(self, value: Node) -> Node:
        """The same choice, between another value and 0."""
        return where(self.test, value, 0) if self.if_true else where(self.test, 0, value)


@lru_cache(maxsize=1024)
def guarded_terms(reduction: Reduction) -> tuple[Node, ...]:
    """The value and the weight with all their guards."""
    if sums := joined_sums(reduction):
        return joined(_with_terms(each, guarded_terms(each), each.has_strong_zero) for each in sums).terms
    value, weight = map(with_limits, reduction.terms)
    if reduction.kind == "sum":
        value, weight = _without_overflow(value, weight)
    return rewrite((value, weight), unmarked)


@lru_cache(maxsize=1024)
def plain_terms(reduction: Reduction) -> tuple[Node, ...]:
    """The value and the weight without the guards that cost time for each pair.

    Only a "sum" drops any, since only its result shows every NaN among its terms. What is hoisted costs little, and
    keeps its guards.
    """
    if sums := joined_sums(reduction):
        return joined(_with_terms(each, plain_terms(each), has_strong_zero=False) for each in sums).terms
    value, weight = reduction.terms
    if reduction.kind != "sum" or PAIR not in (value.axes, weight.axes):
        return guarded_terms(reduction)
    for term in reduction.terms:
        value = where(is_at_pole(term), NAN, value) if poles(term) else value
    terms = rewrite((value, weight), unmarked)
    order = walk(terms)
    if not any(node.op in _PLAIN for node in order):
        return terms
    tested = [node.args[0] for node in order if node.op == "where"]
    kept = set(walk([*tested, *filter(hides_nan, order)]))
    return rewrite(terms, lambda node: node if node.axes != PAIR or node in kept else _relaxed(node))


def _with_terms(reduction: Reduction, terms: tuple[Node, ...], has_strong_zero: bool) -> Reduction:
    return replace(reduction, value=terms[0], weight=terms[1], has_strong_zero=has_strong_zero)


def is_guarded(reduction: Reduction) -> bool:
    """Whether a result that is not finite must be computed again with guards. An "exp_sum" guards infinite scores."""
    if reduction.kind == "sum":
        return reduction.has_strong_zero or plain_terms(reduction) != guarded_terms(reduction)
    return reduction.kind == "exp_sum"


def unmarked(node: Node) -> Node:
    """A rule for `rewrite` that replaces each marker by what it stands for."""
    stands_for = facts(node).stands_for
    return stands_for(*node.args) if stands_for else node


def _relaxed(node: Node) -> Node:
    """The node without its guard, and with gates moved outwards: where(t, g, 0) · d becomes where(t, g · d, 0).

    A branch that is not taken then leaves no NaN, at no cost.
    """
    op = _PLAIN.get(node.op, node.op)
    inner, *others = node.args
    first, second = map(_gate, node.args) if op == "add" and node.size == 1 else (None, None)
    if first and second and first.test is second.test and first.if_true == second.if_true:
        return first.around(first.value + second.value)
    is_scaling = node.op in ("strong_mul", "strong_div", "neg") or (op == "mul" and others[0].op == "constant")
    gates: list[_Gate] = []
    while is_scaling and node.size == 1 and len(gates) < _MOST_GATES and (gate := _gate(inner)):
        gates.append(gate)
        inner = gate.value
    result = derived(op, (inner, *others), node.data, node.size)
    for gate in reversed(gates):
        result = gate.around(result)
    return result


def _gate(node: Node) -> _Gate | None:
    if node.op != "where" or node.axes != PAIR:
        return None
    test, yes, no = node.args
    return _Gate(test, True, yes) if no is ZERO else _Gate(test, False, no) if yes is ZERO else None


def _without_overflow(value: Node, weight: Node) -> tuple[Node, Node]:
    """The terms, with a factor moved from the value to the weight where the value would overflow.

    The gradient of 1 / r is (1 / r³) · (x - y), whose first factor overflows long before the product does.
    """
    smaller = _scaled_down(value) if weight is ONE or weight.axes == PAIR else None
    if smaller is None:
        return value, weight
    fits = less(abs(value), INFINITY)
    if weight is ONE:
        return where(fits, value, smaller * _HEADROOM), weight
    return where(fits, value, smaller), weight * where(fits, 1, _HEADROOM)


def _scaled_down(formula: Node) -> Node | None:
    """formula / _HEADROOM, divided before its quotients are formed. None if it has no quotient of a derivative."""
    found: dict[Node, Node] = {}

    def scaled(node: Node) -> Node:
        return found.get(node) or node * (1 / _HEADROOM)

    for node in walk([formula], stop=is_hoisted):
        args = list(node.args)
        holds = [arg in found for arg in args]
        is_quotient = node.op == "strong_div" or (node.op == "strong_mul" and args[1].op == "rsqrt")
        if node.axes != PAIR or not (any(holds) or is_quotient):
            continue
        if node.op in ("add", "sub", "where"):
            args[-2:] = map(scaled, args[-2:])
        elif node.op in ("mul", "strong_mul") and holds[1] and not holds[0]:
            args[1] = scaled(args[1])
        elif node.op in ("mul", "strong_mul", "div", "strong_div", "neg", "sum", *REARRANGEMENTS):
            args[0] = scaled(args[0])
        else:
            continue
        found[node] = node.with_args(*args)
    return found.get(formula)
