"""How far an engine's product may lie from the sum as written, and how much error a term may have."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..analysis.precisions import SUM_BLOCK, SUM_RUN, Precision
from ..analysis.separation import UNDERFLOW, Product
from ..graph import ONE, Node, apply, fold
from ..library.functions import maximum
from ..library.norms import largest_magnitude
from ..operations import NAN, binade, equal, less, norm, power, where

# A product has not cancelled if its error is within this many roundings of its own value. Evaluating it as written
# would then gain little.
UNCANCELLED = 20
LARGEST_ADDEND = 512  # if a score's other addends are larger than this, the rounding of their sum matters
_FP16_RANGE = 2.0**-17  # a feature this far below its point's largest loses bits to fp16's range


class Bias(NamedTuple):
    """The error of an engine's accumulator, in units of rounding of its dot product."""

    likely: float  # if its roundings are independent
    coherent: float  # if the terms are equal, as in binary or padded data, and so all round the same way
    most: float  # a proven bound, in units of the terms' summed magnitudes

    @classmethod
    def of(cls, additions: float, truncation: float = 0, truncated: int = 0) -> Bias:
        """The bias of `additions` rounded additions, each of a sum of `truncated` terms that has lost `truncation`."""
        likely = 1 + truncation + math.sqrt(additions) / 4
        return cls(likely, max(likely, 1 + truncation + additions / 4.5), 2 + 2.5 * truncated + additions)


class Accuracy(NamedTuple):
    """The error model of an engine's products, and the relative errors that one term of a sum may have."""

    precision: Precision
    unit: float  # the unit of rounding of the data's type
    biases: tuple[Bias, ...]  # one for each product
    tolerance: float  # bounds the likely error that a product's cancellation adds to a term
    loose_tolerance: float  # bounds a term's whole error if all roundings go one way

    @property
    def negligible(self) -> float:
        """An error of this share of a row's mean term is accepted, however small its own term is."""
        return self.tolerance / 4


def accuracy(
    precision: Precision, real_bytes: int, biases: tuple[Bias, ...], is_loose: bool, is_logged: bool = False
) -> Accuracy:
    """The error model and the tolerances for one plan. Derivatives and softmaxes are loose.

    The contract allows a row 335 units in float32, and more in a gradient or in float64. Most pairs get far less: a sum
    of both signs amplifies their errors, and must still stay within ten times the dense formula's, in either type.
    Where the sum `is_logged`, their errors are absolute ones of a result that may lie near 0.
    """
    unit = unit_roundoff(real_bytes)
    tight, loose = (16 if is_logged else 64), (1024 if is_loose else 256)
    share = unit * (8 if precision.is_half else 1)  # half data's own tolerance is a hundred times larger
    return Accuracy(precision, unit, biases, tight * share, loose * share)


def term_error(product: Product) -> float:
    """The likely relative error of a product's row and column terms, in units of rounding. Eight lanes sum each."""
    return Bias.of(min(product.features / 8, SUM_BLOCK)).likely


def unit_roundoff(real_bytes: int) -> float:
    """The greatest relative error of one rounding."""
    return 2.0**-24 if real_bytes == 4 else 2.0**-53


def sum_error(features: int) -> float:
    """A bound on the error of a sum as written, in units of rounding of its terms' summed magnitudes.

    It allows for a few roundings within each term.
    """
    return 16 + min(features, SUM_BLOCK) + min(features, SUM_RUN) / SUM_BLOCK


def most_error(product: Product, bias: Bias, model: Accuracy) -> float:
    """A bound on a product's error, as a share of row_size + column_size, or for a distance of half that.

    It covers the operands, the accumulator, the row and column terms, and the sum as written.
    """
    precision = model.precision
    operands = 0 if precision.is_half else 1.01 * (precision.planes + 1) * 2.0**-precision.bits
    return operands + (bias.most + 4 * sum_error(product.left.size)) * model.unit


class Errors(NamedTuple):
    likely: Node
    coherent: Node
    most: Node  # a proven bound, which is NaN or inf where nothing is known


def errors(product: Product, value: Node, bias: Bias, model: Accuracy) -> Errors:
    """Formulas for the absolute errors of one pair's product, given its estimated value."""
    unit = model.unit
    gain = term_error(product) * unit
    bound = most_error(product, bias, model)
    left, right = product.left, product.right
    if product.is_distance:
        size = product.row + UNDERFLOW + product.column
        dot = abs(value - size)
        others = size * gain
        most = size * bound
    elif product.trusts_zero:  # terms of one sign cannot cancel, so sparse data keeps its zeros
        dot = abs(value)
        exposure = _exposure(left) + _exposure(right)
        others = exposure * (_four_norm(left) * unit) * _four_norm(right)
        most = (dot + exposure * norm(left) * norm(right)) * bound
    else:
        # Where the sides join several vectors, their products cancel each other within the accumulator.
        dot = norm(left) * norm(right) if left.size > product.features else abs(value - product.row - product.column)
        others = (product.row_terms + UNDERFLOW) * gain + product.column_terms * gain
        others += _four_norm(left) * (2 * unit) * _four_norm(right)
        most = (product.row_size + UNDERFLOW) * bound + product.column_size * bound
    return Errors(dot * (bias.likely * unit) + others, dot * (bias.coherent * unit) + others, most)


def _exposure(side: Node) -> Node:
    """How far a point lets a dot product's error exceed a share of its value.

    It is 1 with a negative feature, small with a feature that loses bits, NaN out of range, and otherwise 0.
    """
    loses_bits = has_features_below(side, largest_magnitude(side) * _FP16_RANGE)
    return where(is_in_range(side, 2.0**48), maximum(less(fold("min", side), 0), loses_bits * 2.0**-10), NAN)


def has_features_below(point: Node, limit: Node) -> Node:
    """Whether some feature other than 0 is smaller than the limit in magnitude."""
    return fold("max", less(0, abs(point)) * less(abs(point), limit))


def is_in_range(point: Node, reach: float) -> Node:
    """Whether the point is 0, or its largest feature lies between 1 / reach and reach in magnitude."""
    largest = largest_magnitude(point)
    return less(largest, reach) * (less(1 / reach, largest) + equal(largest, 0))


def _four_norm(side: Node) -> Node:
    """The product of two sides' 4-norms bounds the 2-norm of their terms, with which random roundings add up."""
    scale = binade(largest_magnitude(side))
    return apply("sqrt", apply("sqrt", fold("sum", power(side * (ONE / scale), 4)))) * scale
