"""How far an engine's product may lie from the sum as written, and how much of that a result may feel."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..analysis.precisions import ACCURATE_HALF, SUM_BLOCK, SUM_RUN, Precision
from ..analysis.separation import UNDERFLOW, Product
from ..graph import ONE, Node, apply, fold
from ..library.functions import maximum
from ..library.norms import largest_magnitude
from ..operations import NAN, binade, equal, less, norm, power, where

# A product whose error is within so many roundings of its own value has not cancelled: evaluating it as written would
# gain little.
UNCANCELLED = 20
LARGEST_ADDEND = 512  # of a score: beyond this, the rounding of their sum is felt
_RANGE = 2.0**-17  # a feature this far below its point's largest loses bits to fp16's range


class Bias(NamedTuple):
    """The units by which an accumulator errs, as a share of its dot product."""

    likely: float
    coherent: float  # if the terms are equal, as in binary or padded data, and so all round the same way
    most: float  # as a share of the terms' summed magnitudes

    @classmethod
    def of(cls, additions: float, truncation: float = 0, truncated: int = 0) -> Bias:
        """The bias of `additions` rounded additions, each of a sum of `truncated` terms that has lost `truncation`."""
        likely = 1 + truncation + math.sqrt(additions) / 4
        return cls(likely, max(likely, 1 + truncation + additions / 4.5), 2 + 2.5 * truncated + additions)


class Accuracy(NamedTuple):
    """The error model of an engine's products, and the relative errors that one term of a sum may have."""

    precision: Precision
    unit: float  # of rounding, in the data's type
    biases: tuple[Bias, ...]  # of each product
    tolerance: float  # for what a product's cancellation is likely to cost
    loose_tolerance: float  # for all of its error, were that coherent

    @property
    def negligible(self) -> float:
        """An error of this share of a row's mean term is accepted, however small its own term is."""
        return self.tolerance / 4


def accuracy(precision: Precision, real_bytes: int, biases: tuple[Bias, ...], is_loose: bool) -> Accuracy:
    """The contract allows a row 335 units in float32 and 18,000 in float64; a gradient ten times that in float32.

    Most pairs get far less, since a sum of both signs amplifies their errors. Derivatives and softmaxes are loose.
    """
    unit, (tight, loose) = (2.0**-24, (64, 1024 if is_loose else 256)) if real_bytes == 4 else (2.0**-53, (1024, 4096))
    share = unit * (8 if precision is ACCURATE_HALF else 1)  # half data's own tolerance is a hundred times larger
    return Accuracy(precision, unit, biases, tight * share, loose * share)


def term_error(product: Product) -> float:
    """The likely relative error of a product's row and column terms, in units of rounding. Eight lanes sum each."""
    return Bias.of(min(product.features / 8, SUM_BLOCK)).likely


def sum_error(features: int) -> float:
    """The most units by which a sum as written errs, with a few roundings of each term, as a share of their sizes."""
    return 16 + min(features, SUM_BLOCK) + min(features, SUM_RUN) / SUM_BLOCK


def most_error(product: Product, bias: Bias, found: Accuracy) -> float:
    """A bound on a product's error, as a share of its size, or for a distance of half that. It covers the operands,
    the accumulator, the row and column terms, and the sum as written."""
    precision = found.precision
    operands = 0 if precision is ACCURATE_HALF else 1.01 * (precision.planes + 1) * 2.0**-precision.bits
    return operands + (bias.most + 4 * sum_error(product.left.size)) * found.unit


class Errors(NamedTuple):
    likely: Node
    coherent: Node
    most: Node  # NaN or inf where nothing is known


def errors(product: Product, value: Node, bias: Bias, found: Accuracy) -> Errors:
    """Formulas for the absolute errors of one pair's product, given its estimated value."""
    unit, gain = found.unit, term_error(product) * found.unit
    bound = most_error(product, bias, found)
    left, right = product.left, product.right
    if product.is_distance:
        size = product.row + UNDERFLOW + product.column
        dot, others, most = abs(value - size), size * gain, size * bound
    elif product.trusts_zero:  # terms of one sign cannot cancel, so sparse data keeps its zeros
        dot, exposure = abs(value), _exposure(left) + _exposure(right)
        others = exposure * (_spread(left) * unit) * _spread(right)
        most = (dot + exposure * norm(left) * norm(right)) * bound
    else:
        dot = abs(value - product.row - product.column)
        others = (product.row_terms + UNDERFLOW) * gain + product.column_terms * gain
        others += _spread(left) * (2 * unit) * _spread(right)
        most = (product.row_size + UNDERFLOW) * bound + product.column_size * bound
    return Errors(dot * (bias.likely * unit) + others, dot * (bias.coherent * unit) + others, most)


def _exposure(side: Node) -> Node:
    """1 for a point with a negative feature, a little for one that loses bits, and NaN for one that is out of range."""
    loses_bits = has_features_below(side, largest_magnitude(side) * _RANGE)
    return where(is_in_range(side, 2.0**48), maximum(less(fold("min", side), 0), loses_bits * 2.0**-10), NAN)


def has_features_below(point: Node, limit: Node) -> Node:
    """Whether some feature other than 0 is smaller than the limit in magnitude."""
    sizes = abs(point)
    return fold("max", less(0, sizes) * less(sizes, limit))


def is_in_range(point: Node, reach: float) -> Node:
    """Whether the point is 0, or its largest feature lies between 1 / reach and reach in magnitude."""
    largest = largest_magnitude(point)
    return less(largest, reach) * (less(1 / reach, largest) + equal(largest, 0))


def _spread(side: Node) -> Node:
    """The 4-norm. Those of two sides bound the root of the summed squares of their terms, by which roundings add up."""
    unit = binade(largest_magnitude(side))
    return apply("sqrt", apply("sqrt", fold("sum", power(side * (ONE / unit), 4)))) * unit
