"""A formula as a kernel evaluates it for each pair, on any target: its lowered forms, and what they cost."""

from ..formulas.analysis.edges import beneath
from ..formulas.analysis.expansions import with_spreads_per_pair
from ..formulas.analysis.guards import plain_terms
from ..formulas.analysis.lowering import lowered, needs_guards, with_last_product_apart
from ..formulas.analysis.plan import Plan, per_pair
from ..formulas.graph import FOLDS, SCANS, Node

_LONGEST_TWICE = 256  # a formula of more nodes has only its guarded form, since both take 4 times as long to compile
_GUARDED_UPDATE = 8  # the further operations that it takes to add a guarded term to one feature of a state


def evaluated(plan: Plan, real_bytes: int) -> tuple[tuple[Node, ...], tuple[Node, ...], bool]:
    """The value and the weight; their guarded form, if they lack guards; and whether the formula has any."""
    kind = plan.reduction.kind
    terms = with_last_product_apart(lowered(plain_terms(plan.reduction), kind, real_bytes), kind)
    terms = with_spreads_per_pair(terms)
    if not plan.is_guarded and not needs_guards(terms):
        return terms, (), False
    guarded = with_spreads_per_pair(lowered(plan.terms, kind, real_bytes, is_guarded=True))
    return (terms, guarded, True) if _pays_twice(terms, guarded, plan.reduction.width) else (guarded, (), True)


def _pays_twice(terms: tuple[Node, ...], guarded: tuple[Node, ...], width: int) -> bool:
    """Whether a kernel gains from both forms of a formula. Beside long sums over features, the guards cost nothing."""
    is_cheap = operations(guarded, width) + _GUARDED_UPDATE * width < 1.05 * operations(terms, width)
    return len(per_pair(guarded)) <= _LONGEST_TWICE and not is_cheap


def operations(roots: tuple[Node, ...], chunk: int) -> int:
    """An estimate of the arithmetic operations that one pair takes, for one chunk of the result."""
    nodes = [node for node in per_pair(roots) if node.op != "reciprocal"]
    folded = beneath(node for node in nodes if node.op in (*FOLDS, *SCANS, "collect"))
    sizes = (node.size if node in folded else min(node.size, max(chunk, 1)) for node in nodes)
    return 2 * chunk + sum(2 * size if node.op == "fma" else size for node, size in zip(nodes, sizes, strict=True))


def has_fold(roots: tuple[Node, ...], features: int) -> bool:
    """Whether each pair folds at least so many features."""
    return any(node.op in FOLDS and node.args[0].size >= features for node in per_pair(roots))


def power_of_two(most: int, limit: int) -> int:
    """The largest power of two that exceeds neither argument, or else 1."""
    return 1 << max(min(most, limit), 1).bit_length() - 1
