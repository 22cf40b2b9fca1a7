"""A plan's estimates in terms of what the tensor cores give: the dot products of packed, scaled points."""

from functools import lru_cache

from ..formulas.graph import COLUMN, PAIR, ROW, ZERO, Node, substitute, supplied, walk
from ..formulas.plan import Plan, product_value
from ..formulas.separation import Product


def scale(index: int, axes: int) -> Node:
    """The scale that packing gives each row, or each column, of product `index`."""
    return supplied("row_scale" if axes == ROW else "column_scale", index, axes)


def from_packed(plan: Plan) -> tuple[Node, ...]:
    """The value, the weight, and then the tests that must all hold for the two to be trusted."""
    values = [_value(index, product) for index, product in enumerate(plan.products)]
    terms = substitute(plan.estimates, {product_value(index): value for index, value in enumerate(values)})
    if plan.reduction.kind == "smallest":
        return terms
    return *terms, *(product.trusted(value) for product, value in zip(plan.products, values, strict=True))


@lru_cache(maxsize=1024)
def before_packing(inputs: tuple[Node, ...]) -> tuple[Node, ...]:
    """The largest parts of a kernel's inputs that need no scale. They share their work with the points to pack."""
    scaled: set[Node] = set()
    for node in walk(inputs):
        if node.op == "supplied" or not scaled.isdisjoint(node.args):
            scaled.add(node)
    return tuple(node for node in walk(inputs, stop=lambda node: node not in scaled) if node not in scaled)


def _value(index: int, product: Product) -> Node:
    value, row_scale = supplied("dot", index, PAIR) * scale(index, COLUMN), scale(index, ROW)
    if product.is_distance:  # two fused multiply-adds; |a|² over the scale of a cannot overflow
        return (value + product.row / row_scale) * row_scale + product.column
    value = value * row_scale
    for term in (product.row, product.column):
        value = value if term is ZERO else value + term
    return value
