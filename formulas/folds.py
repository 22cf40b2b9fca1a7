"""The folds over features that the `fma` engine takes on tiles, as it would take matrix products."""

from dataclasses import replace
from functools import lru_cache

from .graph import COLUMN, PAIR, ROW, Node, derived, rewrite, supplied, walk
from .operations import ELEMENTWISE
from .plan import MAX_PRODUCTS, Fold, Plan, as_written, hoisted, per_pair, product_value
from .precisions import PLAIN, Precision
from .reductions import Reduction
from .rewrites import window_of_operands

_MOST_OPERANDS = 4  # of one side: each takes a plane of every stage, and registers


@lru_cache(maxsize=1024)
def on_tiles(reduction: Reduction, real_bytes: int) -> Plan:
    """No sum is expanded: a distance or a dot product is a fold like any other."""
    found: list[Fold] = []

    def tiled(node: Node) -> Node:
        fold = _as_fold(node) if node.op in ("sum", "min", "max") and node.axes == PAIR else None
        if fold is None or len(found) == MAX_PRODUCTS:
            return node
        found.append(fold)
        return product_value(len(found) - 1)

    estimates = rewrite(reduction.terms, tiled)
    planes = max((len(side) for fold in found for side in (fold.left, fold.right)), default=1)
    precision = Precision("accurate", PLAIN[real_bytes], planes, 24 if real_bytes == 4 else 53)
    return replace(as_written(reduction, precision), estimates=estimates, tiled=tuple(found))


def _as_fold(node: Node) -> Fold | None:
    """For an element-wise function of hoisted operands. Parameters travel with the rows."""
    roots = rewrite(node.args, window_of_operands)
    left = tuple(operand for operand in hoisted(roots) if operand.axes != COLUMN)
    right = tuple(operand for operand in hoisted(roots) if operand.axes == COLUMN)
    if max(len(left), len(right)) > _MOST_OPERANDS or any(inner.op not in ELEMENTWISE for inner in per_pair(roots)):
        return None
    scalars = {operand: supplied("left", n, ROW) for n, operand in enumerate(left)}
    scalars |= {operand: supplied("right", n, COLUMN) for n, operand in enumerate(right)}
    for inner in walk(roots, stop=scalars.__contains__):
        if inner not in scalars:
            scalars[inner] = derived(inner.op, tuple(scalars[arg] for arg in inner.args), inner.data, 1)
    return Fold(node.op, roots[0].size, scalars[roots[0]], left, right)
