"""A formula as a kernel evaluates it for each pair, on any target: its lowered forms, and what they cost."""

from functools import lru_cache
from typing import NamedTuple

from ..formulas.analysis.edges import beneath
from ..formulas.analysis.expansions import with_spreads_per_pair
from ..formulas.analysis.guards import plain_terms
from ..formulas.analysis.lowering import lowered, needs_guards, with_last_product_apart
from ..formulas.analysis.plain_forms import PLAIN_FORMS, with_flushing_forms, with_plain_forms
from ..formulas.analysis.plan import Plan, per_pair
from ..formulas.graph import FOLDS, ONE, PAIR, SCANS, Node, concat, segments, walk

_LONGEST_TWICE = 256  # a formula of more nodes has only its guarded form, since both take 4 times as long to compile
_GUARDED_UPDATE = 8  # the further operations that it takes to add a guarded term to one feature of a state
_FUNCTION_INSTRUCTIONS = 12  # that an inlined sine, logarithm or power takes on a GPU
_GUARD_OPERATIONS = {"strong_mul": 3, "strong_div": 3, **dict.fromkeys(PLAIN_FORMS, 8)}  # beyond the plain form's


class Evaluated(NamedTuple):
    """The one or two forms in which a kernel evaluates a value and a weight."""

    terms: tuple[Node, ...]  # the form that every pair takes
    guarded: tuple[Node, ...] = ()  # the form for what `terms` leave not finite; empty unless those lack their guards
    is_guarded: bool = False  # whether the formula has any guards


def evaluated(plan: Plan, real_bytes: int, has_plain_forms: bool = False) -> Evaluated:
    """The plan's terms as written. `has_plain_forms` says that the target has those of analysis/plain_forms.py."""
    kind = plan.reduction.kind
    terms = unguarded(plain_terms(plan.reduction), kind, real_bytes, has_plain_forms)
    if not plan.is_guarded and not needs_guards(terms):
        return Evaluated(terms)
    guarded = with_spreads_per_pair(lowered(plan.terms, kind, real_bytes, is_guarded=True))
    if _pays_twice(terms, guarded, plan.reduction.width):
        return Evaluated(terms, guarded, is_guarded=True)
    return Evaluated(guarded, is_guarded=True)


def unguarded(terms: tuple[Node, ...], kind: str, real_bytes: int, has_plain_forms: bool) -> tuple[Node, ...]:
    """A value and a weight in their cheapest instructions. They are right wherever they are finite."""
    terms = lowered(terms, kind, real_bytes)
    if has_plain_forms and kind != "smallest" and len(per_pair(terms)) <= _LONGEST_TWICE:
        terms = with_plain_forms(terms)
        terms = with_flushing_forms(terms) if kind == "sum" else terms
    return with_spreads_per_pair(with_last_product_apart(terms, kind))


def with_vector_product_apart(forms: Evaluated, kind: str) -> Evaluated:
    """As `with_last_product_apart`, for two vectors. The guarded form's weight is then as wide as the plain one's."""
    (value, weight), guarded, is_guarded = forms
    if kind != "sum" or weight is not ONE or (is_guarded and not guarded):
        return forms
    factors = [_factors(segment) for segment in segments(value)]
    if all(second is ONE for _, second in factors):
        return forms
    guarded = guarded and (guarded[0], _spread_per_pair(guarded[1], value.size))
    if len(factors) == 1:
        return Evaluated(factors[0], guarded, is_guarded)
    sizes = [segment.size for segment in segments(value)]
    terms = tuple(concat(*map(_spread_per_pair, side, sizes)) for side in zip(*factors, strict=True))
    return Evaluated(terms, guarded, is_guarded)


def segment_terms(terms: tuple[Node, ...], kind: str) -> list[tuple[Node, ...]]:
    """The value and the weight of each of the sums that are joined in this one, or else only its own."""
    found = segments(terms[0]) if kind == "sum" and terms[1] is ONE else []
    return [_factors(segment) for segment in found] if len(found) > 1 else [terms]


def _factors(summand: Node) -> tuple[Node, ...]:
    return summand.args if (summand.op, summand.axes) == ("mul", PAIR) else (summand, ONE)


def _spread_per_pair(vector: Node, size: int) -> Node:
    """A `spread` that is not hoisted, so that no table repeats its argument."""
    return Node("spread", (vector,), (1,), size, PAIR)


def _pays_twice(terms: tuple[Node, ...], guarded: tuple[Node, ...], width: int) -> bool:
    """Whether a kernel gains from both forms of a formula. Beside long sums over features, the guards cost nothing."""
    guards = sum(_GUARD_OPERATIONS.get(node.op, 0) * node.size for node in per_pair(guarded))
    is_cheap = operations(guarded, width) + guards + _GUARDED_UPDATE * width < 1.05 * operations(terms, width)
    return len(per_pair(guarded)) <= _LONGEST_TWICE and not is_cheap


@lru_cache(maxsize=4096)
def operations(roots: tuple[Node, ...], chunk: int) -> int:
    """An estimate of the arithmetic operations that one pair takes, for one chunk of the result."""
    free = {node for root in roots for node in _joints(root)}
    nodes = [n for n in per_pair(roots) if n.op not in ("reciprocal", "flushing_reciprocal") and n not in free]
    folded = beneath(node for node in nodes if node.op in (*FOLDS, *SCANS, "collect"))
    sizes = (node.size if node in folded else min(node.size, max(chunk, 1)) for node in nodes)
    return 2 * chunk + sum(2 * size if node.op == "fma" else size for node, size in zip(nodes, sizes, strict=True))


def _joints(vector: Node) -> list[Node]:
    """The nodes that only lay a vector's segments end to end. They cost nothing once the features are unrolled."""
    found = segments(vector)
    nodes = walk([vector], stop=found.__contains__) if len(found) > 1 else []
    return [node for node in nodes if node not in found or node.op == "spread"]


def instructions(roots: tuple[Node, ...], chunk: int) -> int:
    """The length of one pair's code on a GPU, where the plain forms of functions are written out."""
    written_out = (node for node in per_pair(roots) if node.op in (*PLAIN_FORMS.values(), "quick_log", "flushing_log"))
    return operations(roots, chunk) + sum(_FUNCTION_INSTRUCTIONS * node.size for node in written_out)


def has_fold(roots: tuple[Node, ...], features: int) -> bool:
    """Whether each pair folds at least so many features."""
    return any(node.op in FOLDS and node.args[0].size >= features for node in per_pair(roots))


def power_of_two(most: int, limit: int) -> int:
    """The largest power of two that exceeds neither argument, or else 1."""
    return 1 << max(min(most, limit), 1).bit_length() - 1
