"""The three reductions over j that the engines know, and their gradients. Every public reduction is one of them."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from .derivatives import gradient, tangent
from .graph import COLUMN, ONE, PAIR, ROW, Node, apply, variable
from .variables import transpose


@dataclass(frozen=True)
class Reduction:
    """For each row i and each feature:

    - "sum": Σ_j value · weight.
    - "exp_sum": the shift m = max_j value, held to the finite range, and Σ_j exp(value - m) · weight.
    - "smallest": the smallest values in order, with their columns, the lowest column first among equals.
      NaN ranks after inf, or before everything if `nan_first`. How many is a run-time argument.
    """

    kind: Literal["sum", "exp_sum", "smallest"]
    value: Node
    weight: Node = ONE
    nan_first: bool = False
    is_logged: bool = False  # each feature's logarithm is taken, so even the smallest needs all its digits

    @property
    def terms(self) -> tuple[Node, Node]:
        return self.value, self.weight

    @property
    def width(self) -> int:
        return max(self.value.size, self.weight.size)


@lru_cache(maxsize=1024)
def summation(formula: Node) -> Reduction:
    """Σ_j formula. A scalar times a vector or a column's factor stays apart: the sum is then a matrix product."""
    negated = formula.op == "neg"
    product = formula.args[0] if negated else formula
    if product.op == "mul":
        for scalar, factor in (product.args, product.args[::-1]):
            if scalar.size == 1 and scalar.axes == PAIR and (factor.size > 1 or factor.axes == COLUMN):
                return Reduction("sum", -scalar if negated else scalar, factor)
    return Reduction("sum", formula)


@lru_cache(maxsize=1024)
def adjoint(reduction: Reduction, of: Node, cotangent: int) -> Reduction | None:
    """The sum that gives the gradient for the variable `of`, or None where that is zero.

    Variable number `cotangent` holds the result's cotangent, and the next one an "exp_sum"'s shift, which
    counts as a constant. For a column variable, rows and columns trade places.
    """
    formula = gradient(_summand(reduction, cotangent + 1), of, variable(cotangent, reduction.width, ROW))
    if formula is None:
        return None
    return summation(transpose(formula) if of.axes == COLUMN else formula)


@lru_cache(maxsize=1024)
def directional(reduction: Reduction, of: Node, direction: int) -> Reduction | None:
    """Likewise, the sum that gives the result's derivative along the variable number `direction`."""
    formula = tangent(_summand(reduction, direction + 1), {of: variable(direction, of.size, of.axes)})
    return None if formula is None else summation(formula)


def _summand(reduction: Reduction, shift: int) -> Node:
    summand = reduction.value
    if reduction.kind == "exp_sum":
        summand = apply("exp", summand - variable(shift, summand.size, ROW))
    return summand if reduction.weight is ONE else summand * reduction.weight
