"""The folds over features that the `fma` engine takes on tiles, as it would take matrix products."""

from functools import lru_cache

from ..graph import COLUMN, FOLDS, PAIR, ROW, Node, derived, rewrite, supplied, walk
from ..primitives import PRIMITIVES
from ..reductions import Reduction
from .guards import plain_terms
from .plan import MOST_PRODUCTS, Fold, Plan, hoisted, per_pair, product_value
from .precisions import PLAIN, Precision
from .rewrites import window_of_operands

_MOST_OPERANDS = 4  # on each side of a fold: each takes a plane of every stage, and registers


@lru_cache(maxsize=1024)
def on_tiles(reduction: Reduction, real_bytes: int) -> Plan:
    """The plan of the `fma` engine. It expands no sum: a distance or a dot product is a fold like any other."""
    found: list[Fold] = []
    verdicts: list[int | str] = []

    def tiled(node: Node) -> Node:
        if node.op not in FOLDS or node.axes != PAIR:
            return node
        fold = _as_fold(node) if len(found) < MOST_PRODUCTS else f"tiles take up to {MOST_PRODUCTS} folds"
        verdicts.append(fold if isinstance(fold, str) else len(found))
        if isinstance(fold, str):
            return node
        found.append(fold)
        return product_value(len(found) - 1)

    estimates = rewrite(plain_terms(reduction), tiled)
    planes = max((len(side) for fold in found for side in (fold.left, fold.right)), default=1)
    precision = Precision("accurate", PLAIN[real_bytes], planes, 24 if real_bytes == 4 else 53)
    return Plan(reduction, precision, (), estimates, tiled=tuple(found), verdicts=tuple(verdicts))


def _as_fold(node: Node) -> Fold | str:
    """The node as a `Fold` of hoisted operands, or why it is none. Parameters count among the row's operands."""
    if node.op.startswith("arg"):
        return "tiles keep no positions"
    roots = rewrite(node.args, window_of_operands)
    left = tuple(operand for operand in hoisted(roots) if operand.axes != COLUMN)
    right = tuple(operand for operand in hoisted(roots) if operand.axes == COLUMN)
    if max(len(left), len(right)) > _MOST_OPERANDS:
        return f"it has more than {_MOST_OPERANDS} operands on one side"
    if any(inner.op not in PRIMITIVES for inner in per_pair(roots)):
        return "it is not element-wise in the features of a row and of a column"
    scalars = {operand: supplied("left", n, ROW) for n, operand in enumerate(left)}
    scalars |= {operand: supplied("right", n, COLUMN) for n, operand in enumerate(right)}
    for inner in walk(roots, stop=scalars.__contains__):
        if inner not in scalars:
            scalars[inner] = derived(inner.op, tuple(scalars[arg] for arg in inner.args), inner.data, 1)
    return Fold(node.op, roots[0].size, scalars[roots[0]], left, right)
