"""A reduction's terms in two forms: guarded, which is right for every pair, and plain, which is fast.

The guards are the strong zeros of derivatives, the limits at distance 0 (singularities.py), and a rescaling against
overflow. Wherever one of them matters, the plain form gives inf or NaN. So engines evaluate the plain form, and
return to the guarded one only for what is not finite.
"""

from functools import lru_cache

from ..graph import ONE, PAIR, REARRANGEMENTS, ZERO, Node, derived, is_hoisted, rewrite, walk
from ..operations import INFINITY, NAN, less, where
from ..primitives import facts
from ..reductions import Reduction
from ..singularities import is_at_pole, poles, with_limits

_PLAIN = {"strong_mul": "mul", "strong_div": "div", "sub_shift": "sub"}
_MOST_GATES = 4  # that one product moves outwards
_HEADROOM = 2.0**64


@lru_cache(maxsize=1024)
def guarded_terms(reduction: Reduction) -> tuple[Node, ...]:
    value, weight = map(with_limits, reduction.terms)
    if reduction.kind == "sum":
        value, weight = _without_overflow(value, weight)
    return rewrite((value, weight), _unmarked)


@lru_cache(maxsize=1024)
def plain_terms(reduction: Reduction) -> tuple[Node, ...]:
    """Only a sum shows every NaN among its terms. What is hoisted costs little, and keeps its guards."""
    value, weight = reduction.terms
    if reduction.kind != "sum" or PAIR not in (value.axes, weight.axes):
        return guarded_terms(reduction)
    for term in reduction.terms:
        value = where(is_at_pole(term), NAN, value) if poles(term) else value
    terms = rewrite((value, weight), _unmarked)
    order = walk(terms)
    if not any(node.op in _PLAIN for node in order):
        return terms
    tested = [node.args[0] for node in order if node.op == "where"]
    kept = set(
        walk([*tested, *(node for node in order if node.op in ("argmin", "argmax") or not facts(node).keeps_nan)])
    )
    return rewrite(terms, lambda node: node if node.axes != PAIR or node in kept else _relaxed(node))


def is_guarded(reduction: Reduction) -> bool:
    """Whether a total that is not finite must be taken again. An "exp_sum" has guards for infinite scores."""
    if reduction.kind == "sum":
        return reduction.has_strong_zero or plain_terms(reduction) != guarded_terms(reduction)
    return reduction.kind == "exp_sum"


def _unmarked(node: Node) -> Node:
    """A rule for `rewrite` that replaces each marker by what it stands for."""
    stands_for = facts(node).stands_for
    return stands_for(*node.args) if stands_for else node


def _relaxed(node: Node) -> Node:
    """where(t, g, 0) · d = where(t, g · d, 0). At no cost, a branch that is not taken then leaves no NaN."""
    op, args = _PLAIN.get(node.op, node.op), node.args
    first, second = map(_gate, args) if op == "add" and node.size == 1 else (None, None)
    if first and second and first[:2] == second[:2]:
        return _gated(*first[:2], first[2] + second[2])
    is_scaling = node.op in ("strong_mul", "strong_div", "neg") or (op == "mul" and args[1].op == "constant")
    inner, gates = args[0], list[tuple[Node, bool]]()
    while is_scaling and node.size == 1 and len(gates) < _MOST_GATES and (gate := _gate(inner)):
        gates.append(gate[:2])
        inner = gate[2]
    result = derived(op, (inner, *args[1:]), node.data, node.size)
    for test, if_true in reversed(gates):
        result = _gated(test, if_true, result)
    return result


def _gate(node: Node) -> tuple[Node, bool, Node] | None:
    """For a choice between a value and 0: its test, whether the value goes with a true test, and the value."""
    if node.op != "where" or node.axes != PAIR or ZERO not in node.args[1:]:
        return None
    test, yes, no = node.args
    return (test, True, yes) if no is ZERO else (test, False, no)


def _gated(test: Node, if_true: bool, value: Node) -> Node:
    return where(test, value, 0) if if_true else where(test, 0, value)


def _without_overflow(value: Node, weight: Node) -> tuple[Node, Node]:
    """The force of 1 / r is (1 / r³) · (x - y), whose first factor overflows long before the product does."""
    smaller = _scaled_down(value) if weight is ONE or weight.axes == PAIR else None
    if smaller is None:
        return value, weight
    fits = less(abs(value), INFINITY)
    if weight is ONE:
        return where(fits, value, smaller * _HEADROOM), weight
    return where(fits, value, smaller), weight * where(fits, 1, _HEADROOM)


def _scaled_down(formula: Node) -> Node | None:
    """formula / _HEADROOM, divided before its quotients are formed. None if it is no derivative that has any."""
    found: dict[Node, Node] = {}

    def scaled(node: Node) -> Node:
        return found.get(node) or node * (1 / _HEADROOM)

    for node in walk([formula], stop=is_hoisted):
        args, holds = list(node.args), [arg in found for arg in node.args]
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
