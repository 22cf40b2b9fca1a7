"""A plan's estimates in terms of what the tensor cores give: the dot products of packed, scaled points."""

from ..formulas.graph import PAIR, ZERO, Node, apply, fold, substitute, supplied
from ..formulas.plan import Plan, product_value
from ..formulas.separation import Product


def scale(side: Node) -> Node:
    """A point of one side of a product is its packed line times this power of two (kernels/prepare.cuh)."""
    return apply("scale", fold("max", apply("abs", side)))


def from_packed(plan: Plan) -> tuple[Node, ...]:
    """The value, the weight, and then the tests that must all hold for the two to be trusted."""
    values = [_value(index, product) for index, product in enumerate(plan.products)]
    terms = substitute(plan.estimates, {product_value(index): value for index, value in enumerate(values)})
    if plan.reduction.kind == "smallest":
        return terms
    return *terms, *(product.trusted(value) for product, value in zip(plan.products, values, strict=True))


def _value(index: int, product: Product) -> Node:
    value, row_scale = supplied("dot", index, PAIR) * scale(product.right), scale(product.left)
    if product.is_distance:  # two fused multiply-adds; |a|² over the scale of a cannot overflow
        return (value + product.row / row_scale) * row_scale + product.column
    value = value * row_scale
    for term in (product.row, product.column):
        value = value if term is ZERO else value + term
    return value
