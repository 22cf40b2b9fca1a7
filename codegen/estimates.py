"""A plan's estimates in terms of what the tensor cores give: the dot products of packed, scaled points."""

from ..formulas.graph import COLUMN, PAIR, ROW, ZERO, Node, substitute, supplied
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


def _value(index: int, product: Product) -> Node:
    value = supplied("dot", index, PAIR) * scale(index, COLUMN) * scale(index, ROW)
    for term in (product.row, product.column):
        value = value if term is ZERO else value + term
    return value
