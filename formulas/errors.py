"""How far an engine's product may lie from the sum as written, and how much of that a result may feel."""

import math
from typing import NamedTuple

from .functions import maximum
from .graph import Node, apply, fold
from .norms import largest_magnitude
from .operations import NAN, binade, less, norm, power, where
from .precisions import ACCURATE_HALF, Precision
from .separation import UNDERFLOW, Product

# A product whose error is within so many roundings of its own value has not cancelled: evaluating it as written would
# gain little.
UNCANCELLED = 20
_RANGE = 2.0**-17  # a feature this far below its point's largest loses bits to fp16's range


class Accuracy(NamedTuple):
    """Of an engine's products. The tolerances are relative errors of one term."""

    precision: Precision
    unit: float  # of rounding, in the data's type
    biases: tuple[float, ...]  # for each product: the units by which its accumulator errs, as a share of the dot
    tolerance: float  # for a product that has cancelled
    loose_tolerance: float  # for one that has not

    @property
    def negligible(self) -> float:
        """An error of this share of a row's mean term is accepted, however small its own term is."""
        return self.tolerance / 4


def accuracy(precision: Precision, real_bytes: int, biases: tuple[float, ...], is_loose: bool) -> Accuracy:
    """The contract allows a row 335 units in float32 and 18,000 in float64; a gradient ten times that in float32.

    Most pairs get far less, since a sum of both signs amplifies their errors. Derivatives and softmaxes are loose.
    """
    unit, (tight, loose) = (2.0**-24, (64, 1024 if is_loose else 256)) if real_bytes == 4 else (2.0**-53, (1024, 4096))
    share = unit * (8 if precision is ACCURATE_HALF else 1)  # half data's own tolerance is a hundred times larger
    return Accuracy(precision, unit, biases, tight * share, loose * share)


def random_walk(additions: float) -> float:
    """The units by which so many rounded additions in a row err, as a share of their sum."""
    return math.sqrt(additions) / 4


def term_error(product: Product) -> float:
    """In units, as a share of the row and column terms: of their own sums, by eight lanes, and of adding them."""
    return 1 + random_walk(min(product.features, 2048) / 8)


class Errors(NamedTuple):
    likely: Node
    most: Node  # NaN or inf where nothing is known


def errors(product: Product, value: Node, bias: float, found: Accuracy) -> Errors:
    """For a pair whose product has this value."""
    features = product.left.size
    bound = found.precision.product_error(features) + 2 * found.precision.evaluation_error(features)
    if product.trusts_zero:
        return _of_dot(product, apply("abs", value), bias * found.unit, bound, found.unit)
    gain = term_error(product) * found.unit
    if product.is_distance:
        size = product.row + UNDERFLOW + product.column
        return Errors(apply("abs", value - size) * (bias * found.unit) + size * gain, size * bound)
    likely = apply("abs", value - product.row - product.column) * (bias * found.unit)
    likely += (product.row_terms + UNDERFLOW) * gain + product.column_terms * gain
    likely += _spread(product.left) * (2 * found.unit) * _spread(product.right)
    return Errors(likely, (product.row_size + UNDERFLOW) * bound + product.column_size * bound)


def _of_dot(product: Product, size: Node, bias: float, bound: float, unit: float) -> Errors:
    """Terms of one sign cannot cancel, so the error is then a share of the value, and sparse data keeps its zeros."""

    def exposure(side: Node) -> Node:
        sizes, largest = apply("abs", side), largest_magnitude(side)
        loses_bits = fold("max", less(0, sizes) * less(sizes, largest * _RANGE))
        is_in_range = less(largest, 2.0**48) * (less(2.0**-48, largest) + apply("equal", largest, 0))
        return where(is_in_range, maximum(less(fold("min", side), 0), loses_bits * 2.0**-10), NAN)

    left, right = product.left, product.right
    share = exposure(left) + exposure(right)
    likely = size * bias + share * (_spread(left) * unit) * _spread(right)
    return Errors(likely, (size + share * norm(left) * norm(right)) * bound)


def _spread(side: Node) -> Node:
    """The 4-norm. Those of two sides bound the root of the summed squares of their terms, by which roundings add up."""
    unit = binade(largest_magnitude(side))
    return apply("sqrt", apply("sqrt", fold("sum", power(side / unit, 4)))) * unit
