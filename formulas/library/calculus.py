"""Differential operators on a formula, for one of its variables. Where it does not vary, they give zeros."""

from functools import reduce

from ..derivatives import gradient, tangent
from ..graph import ONE, ZERO, Node, concat, fold, spread, walk, window
from ..limits import check_nodes, check_size


def grad(formula: Node, variable: Node, cotangent: Node) -> Node:
    """The vector-Jacobian product."""
    _check(variable, "the cotangent", cotangent, formula.size)
    check_size(formula)
    return gradient(formula, variable, cotangent) or spread(ZERO, variable.size)


def diff(formula: Node, variable: Node, direction: Node) -> Node:
    """The Jacobian-vector product."""
    _check(variable, "the direction", direction, variable.size)
    check_size(formula)
    return tangent(formula, {variable: direction}) or spread(ZERO, formula.size)


def jacobian(formula: Node, variable: Node) -> Node:
    """The Jacobian matrix, flattened, with a row for each feature of the formula."""
    return concat(*_rows(formula, variable))


def divergence(formula: Node, variable: Node) -> Node:
    """The trace of the Jacobian."""
    if formula.size != variable.size:
        raise ValueError(f"a divergence or trace needs the variable's size, {variable.size}, not size {formula.size}")
    return reduce(Node.__add__, (window(row, k, 1) for k, row in enumerate(_rows(formula, variable))))


def laplacian(formula: Node, variable: Node) -> Node:
    if formula.size != 1:
        raise ValueError(f"a Laplacian needs a scalar formula, not one of size {formula.size}")
    return divergence(grad(formula, variable, ONE), variable)


def sum_of_entries(formula: Node, variable: Node, left: Node = ONE, right: Node = ONE) -> Node:
    """The sum of the Jacobian's entries, with the weights `left` for its rows and `right` for its columns."""
    return fold("sum", left * diff(formula, variable, right))


def _rows(formula: Node, variable: Node) -> list[Node]:
    check_nodes(formula.size * len(walk([formula])), "a derivative for each of this one's features")
    return [grad(window(formula, k, 1), variable, ONE) for k in range(formula.size)]


def _check(variable: Node, name: str, vector: Node, size: int) -> None:
    if variable.op != "variable":
        raise ValueError("a derivative is taken for a variable, not for a formula or a constant")
    if vector.size not in (1, size):
        raise ValueError(f"{name} must have size {size} or 1, not {vector.size}")
