"""A GPU's short forms of some lowered functions, which give NaN outside their usual range, and else the same bits.

They have no branch and no call. As with the other guards (guards.py), a sum that is not finite is taken again.
Flushing forms are shorter still: they take a subnormal argument for 0, and so give an infinity.
"""

from ..graph import PAIR, Node, apply, walk
from ..operations import times
from ..primitives import facts
from .edges import beneath
from .plan import per_pair

PLAIN_FORMS = {"quick_sin": "plain_sin", "quick_cos": "plain_cos", "quick_pow": "plain_pow", "mod": "plain_mod"}
FLUSHING_FORMS = {"quick_log": "flushing_log", "reciprocal": "flushing_reciprocal"}
_KEEP_INFINITY = ("add", "sub", "mul", "fma", "neg", "abs", "power", "sum", "collect", "spread", "window", "pad")
_MAY_DROP_NAN = ("where", "window", "pad", "strong_mul", "strong_div", "quick_pow")


def with_plain_forms(roots: tuple[Node, ...], divides: bool = True) -> tuple[Node, ...]:
    """The lowered roots of a sum, with a plain form wherever its NaN cannot change a result and leave it finite.

    With `divides`, a pair's own divisor becomes a `reciprocal` too, as a hoisted one does in lowering.py.
    """
    nodes, hidden = per_pair(roots), hidden_by_choices(roots)
    new: dict[Node, Node] = {}
    for node in nodes:
        own = new[node] = node.with_args(*(new.get(arg, arg) for arg in node.args))
        if node in hidden:
            continue
        if node.op in PLAIN_FORMS:
            new[node] = apply(PLAIN_FORMS[node.op], *own.args)
        elif node.op == "quick_div" and divides:
            new[node] = times(own.args[0], apply("reciprocal", own.args[1]))
    return tuple(new.get(root, root) for root in roots)


def hidden_by_choices(roots: tuple[Node, ...]) -> frozenset[Node]:
    """The nodes of a sum whose NaN could change a result and leave it finite, as in the test of a `where`."""
    nodes = per_pair(roots)
    tests = [node.args[0] for node in nodes if node.op == "where"]
    return beneath([*tests, *(arg for node in nodes if _hides_nan(node) for arg in node.args)]) - _shown(roots)


def with_flushing_forms(roots: tuple[Node, ...]) -> tuple[Node, ...]:
    """The roots of a plain sum, with a flushing form wherever no result that reads its infinity can be finite.

    What many pairs share keeps its form, since the compiler takes that out of the loop.
    """
    nodes = per_pair(roots)
    hidden = beneath(arg for node in nodes if node.op not in _KEEP_INFINITY for arg in node.args)
    new: dict[Node, Node] = {}
    for node in nodes:
        own = new[node] = node.with_args(*(new.get(arg, arg) for arg in node.args))
        if node.op in FLUSHING_FORMS and node.args[0].axes == PAIR and node not in hidden:
            new[node] = apply(FLUSHING_FORMS[node.op], *own.args)
    return tuple(new.get(root, root) for root in roots)


def _hides_nan(node: Node) -> bool:
    """Whether a NaN among its arguments may turn into a wrong number.

    One in a branch of a choice never does. Nor does one in a power or beside a strong zero, where any number would
    give the same.
    """
    return not facts(node).keeps_nan or node.op in ("argmin", "argmax")


def _shown(roots: tuple[Node, ...]) -> set[Node]:
    """The nodes whose NaN is sure to reach every feature of the term."""

    def is_last(node: Node) -> bool:
        return node.axes != PAIR or node.op in _MAY_DROP_NAN or _hides_nan(node)

    return set(walk([node for node in walk(roots[:2], is_last) if node.size == 1], is_last))
