"""A GPU's short forms of some lowered functions, which give NaN outside their usual range, and else the same bits.

They have no branch and no call. As with the other guards (guards.py), a sum that is not finite is taken again.
Flushing forms are shorter still: they take a subnormal argument for 0, and so give an infinity.
"""

from collections.abc import Callable, Container

from ..graph import PAIR, Node, apply, walk
from ..operations import times
from ..primitives import hides_nan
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

    def plain(node: Node) -> Node:
        if node.op == "quick_div" and divides:
            return times(node.args[0], apply("reciprocal", node.args[1]))
        return apply(PLAIN_FORMS[node.op], *node.args) if node.op in PLAIN_FORMS else node

    return _rewritten(roots, plain, kept=hidden_by_choices(roots))


def with_flushing_forms(roots: tuple[Node, ...]) -> tuple[Node, ...]:
    """The roots of a plain sum, with a flushing form wherever no result that reads its infinity can be finite.

    What many pairs share keeps its form, since the compiler takes that out of the loop.
    """

    def flushing(node: Node) -> Node:
        has_form = node.op in FLUSHING_FORMS and node.args[0].axes == PAIR
        return apply(FLUSHING_FORMS[node.op], *node.args) if has_form else node

    hidden = beneath(arg for node in per_pair(roots) if node.op not in _KEEP_INFINITY for arg in node.args)
    return _rewritten(roots, flushing, kept=hidden)


def hidden_by_choices(roots: tuple[Node, ...]) -> frozenset[Node]:
    """The nodes of a sum whose NaN could change a result and leave it finite, as in the test of a `where`."""
    nodes = per_pair(roots)
    tests = [node.args[0] for node in nodes if node.op == "where"]
    return beneath([*tests, *(arg for node in nodes if hides_nan(node) for arg in node.args)]) - _shown(roots)


def _rewritten(roots: tuple[Node, ...], rule: Callable[[Node], Node], kept: Container[Node]) -> tuple[Node, ...]:
    """As `graph.rewrite`, but the rule sees neither what is hoisted nor the `kept` nodes."""
    new: dict[Node, Node] = {}
    for node in per_pair(roots):
        rebuilt = node.with_args(*(new.get(arg, arg) for arg in node.args))
        new[node] = rebuilt if node in kept else rule(rebuilt)
    return tuple(new.get(root, root) for root in roots)


def _shown(roots: tuple[Node, ...]) -> set[Node]:
    """The nodes whose NaN is sure to reach every feature of the term."""

    def is_last(node: Node) -> bool:
        return node.axes != PAIR or node.op in _MAY_DROP_NAN or hides_nan(node)

    return set(walk([node for node in walk(roots[:2], is_last) if node.size == 1], is_last))
