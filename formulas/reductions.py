"""The three reductions over j that the engines know, and their gradients. Every public reduction is one of them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from .derivatives import gradient, tangent
from .graph import COLUMN, ONE, PAIR, ROW, Node, apply, concat, segments, variable
from .operations import INFINITY, strong_mul, where
from .singularities import varies_with_distance
from .variables import transpose


@dataclass(frozen=True)
class Reduction:
    """A reduction over j. For each row i and each feature, its kind gives:

    - "sum": Σ_j value · weight.
    - "exp_sum": the shift m = max_j value, never -inf, and Σ_j exp(value - m) · weight. Where m is inf, the values of
      inf count as equal to it. A value of -inf adds nothing, whatever its weight.
    - "smallest": the smallest values in order, with their columns, the lowest column first among equals.
      NaN ranks after inf, or before everything if `nan_first`. How many is a run-time argument.
    """

    kind: Literal["sum", "exp_sum", "smallest"]
    value: Node
    weight: Node = ONE
    nan_first: bool = False
    is_logged: bool = False  # each feature's logarithm is taken, so even the smallest needs all its digits
    has_strong_zero: bool = False  # in a "sum", value · weight is 0 if either is, as in a derivative (primitives.py)

    @property
    def terms(self) -> tuple[Node, Node]:
        return self.value, self.weight

    @property
    def width(self) -> int:
        return max(self.value.size, self.weight.size)

    @property
    def ranked(self) -> Reduction:
        """The reduction that a search runs first: for a norm, on the plain sum under its root (library/norms.py)."""
        return replace(self, value=self.value.args[1].args[0]) if self.value.op == "ranked_by" else self

    @property
    def product(self) -> Node:
        """The summand of a "sum"."""
        if self.weight is ONE:
            return self.value
        return apply("strong_mul" if self.has_strong_zero else "mul", self.value, self.weight)


@lru_cache(maxsize=1024)
def summation(formula: Node) -> Reduction:
    """Σ_j formula. A scalar times a vector or a column's factor stays apart: the sum is then a matrix product."""
    is_negated = formula.op == "neg"
    product = formula.args[0] if is_negated else formula
    if product.op in ("mul", "strong_mul"):
        for scalar, factor in (product.args, product.args[::-1]):
            stays_apart = scalar.size == 1 and scalar.axes == PAIR and (factor.size > 1 or factor.axes == COLUMN)
            if stays_apart and not varies_with_distance(factor, formula):
                value = -scalar if is_negated else scalar
                return Reduction("sum", value, factor, has_strong_zero=product.op == "strong_mul")
    return Reduction("sum", formula)


@lru_cache(maxsize=1024)
def adjoint(reduction: Reduction, of: Node, cotangent: int, is_transposed: bool = False) -> Reduction | None:
    """The sum that gives the gradient for the variable `of`, or None where that is zero.

    Variable number `cotangent` holds the result's cotangent, and the next one an "exp_sum"'s shift, which
    counts as a constant. For a column variable, rows and columns trade places. A parameter may take either order.
    """
    formula = gradient(_summand(reduction, cotangent + 1), of, variable(cotangent, reduction.width, ROW))
    if formula is None:
        return None
    return summation(transpose(formula) if of.axes == COLUMN or is_transposed else formula)


def joined(sums: Iterable[Reduction]) -> Reduction:
    """One sum whose result has those of all these, end to end."""
    return Reduction("sum", concat(*(each.product for each in sums)))


def joined_sums(reduction: Reduction) -> list[Reduction]:
    """The inverse of `joined`. It is empty for any other reduction."""
    found = segments(reduction.value) if reduction.kind == "sum" and reduction.weight is ONE else []
    return list(map(summation, found)) if len(found) > 1 else []


@lru_cache(maxsize=1024)
def directional(reduction: Reduction, of: Node, direction: int) -> Reduction | None:
    """The sum that gives the result's derivative as `of` moves along variable number `direction`, or None for zero.

    The next variable holds an "exp_sum"'s shift, which counts as a constant.
    """
    formula = tangent(_summand(reduction, direction + 1), {of: variable(direction, of.size, of.axes)})
    return None if formula is None else summation(formula)


def _summand(reduction: Reduction, shift: int) -> Node:
    """The term of one pair, to be differentiated. Variable number `shift` holds the shift of an "exp_sum"."""
    if reduction.kind == "sum":
        return reduction.product
    score, weight = reduction.terms
    if score.op == "where" and score is where(weight, score.args[1], -INFINITY):
        score = score.args[1]  # without the mask on weights of 0, since those do have a gradient
    term = apply("exp", apply("sub_shift", score, variable(shift, score.size, ROW)))
    return term if weight is ONE else strong_mul(term, weight)
