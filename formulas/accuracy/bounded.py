"""The bounded form of a sum: a shorter formula, for points that lie within a few bandwidths of the cloud's centre.

Between such points, exp(c · distance) cannot underflow, and cannot feel the error of an expanded square.
docs/accuracy.md has the bound.
"""

import math
from functools import lru_cache, reduce
from operator import add, mul
from typing import NamedTuple

from ..analysis.edges import pinned
from ..analysis.guards import plain_terms
from ..analysis.plain_forms import hidden_by_choices
from ..analysis.plan import FEW_FEATURES, per_pair
from ..analysis.precisions import PRECISIONS
from ..analysis.rewrites import only_exponential
from ..analysis.separation import Product, separate
from ..graph import ONE, PAIR, PARAMETER, ZERO, Node, apply, substitute, supplied, window
from ..library.functions import maximum
from ..operations import NAN, at_most, binade, less, where
from ..reductions import Reduction
from .errors import Bias, accuracy, term_error
from .sensitivity import bound_sum, sensitivity

_MOST_FACTORS, _REACH = 3, 2.0**40  # so many factors within this range of 1 have a product that float32 holds
# The limit on a point's size (see `Product`) times the exponent's gain. Within it, no term is below exp(-48).
_LARGEST_SIZE = 24
_FEW_FOR_TENSOR_CORES = 3  # up to so many features, multiply-adds take less time than two tensor-core instructions


class BoundedForm(NamedTuple):
    """With `sides`, the terms are supplied with 2 to the power ⟨left, right⟩ + row + column."""

    terms: tuple[Node, ...]
    row: Node  # NaN for a row that lies too far out
    column: Node  # NaN for a column that lies too far out
    sides: tuple[Node, ...] = ()  # left and right, for tensor cores; empty if the terms compute their own exponent


@lru_cache(maxsize=1024)
def bounded_form(reduction: Reduction, bias: Bias | None) -> BoundedForm | None:
    """The form in float32, for tensor cores with this bias, or else for a GPU without them.

    It is None unless a short squared distance enters only through an exponential.
    """
    terms = plain_terms(reduction)
    kept = pinned(terms, reduction.kind) | hidden_by_choices(terms)
    for node in per_pair(terms) if reduction.kind == "sum" else ():
        if node.op != "sum" or node.args[0].size > FEW_FEATURES or node in kept:
            continue
        exponential, separated = only_exponential(terms, node), separate(node.args[0])
        if exponential and not isinstance(separated, str) and separated[0].metric:
            product, scalars = separated
            if len(scalars) < _MOST_FACTORS and all(scalar.axes == PARAMETER for scalar in scalars):
                return _bounded(terms, node, *exponential, product, scalars, bias)
    return None


def _bounded(
    terms: tuple[Node, ...],
    distance: Node,
    exponential: Node,
    gain: Node,
    product: Product,
    scalars: list[Node],
    bias: Bias | None,
) -> BoundedForm:
    """`exponential` is exp(gain · distance), and the distance is the product times the scalars."""
    in_range = reduce(mul, (less(1 / _REACH, abs(each)) * less(abs(each), _REACH) for each in (gain, *scalars)))
    scale = reduce(mul, scalars, ONE)

    def within(size: float, rate: Node, row: Node, column: Node) -> tuple[Node, Node]:
        """The two, or NaN for a point that lies too far out for terms that change at this rate with the distance.

        A distance cancels only where the column is like the row, so only the row is held to `size`.
        """
        unit = where(in_range, ONE / abs(rate * scale), NAN)
        fits = at_most(product.row_size, unit * size), at_most(product.column_size, unit * _LARGEST_SIZE)
        return where(fits[0], row, NAN), where(fits[1], column, NAN)

    def with_exponent(exponent: Node) -> tuple[Node, ...]:
        return substitute(terms, {exponential: apply("quick_exp2", exponent)})

    change = bound_sum(*(sensitivity(term, distance, is_positive=True).relative for term in terms))
    rate = change[0] if change and list(change) == [0] and change[0].axes == PARAMETER else None
    # A gradient takes the differences anyway, and their squares then cost no more than an expansion.
    if rate is None or not set(per_pair(with_exponent(ZERO))).isdisjoint(per_pair(distance.args)):
        return BoundedForm(
            with_exponent(distance * (gain * (1 / math.log(2)))), *within(_LARGEST_SIZE, gain, ZERO, ZERO)
        )
    binary = gain * scale * (1 / math.log(2))
    bias = bias if product.features > _FEW_FOR_TENSOR_CORES else None
    size = _most_size(product, bias or Bias.of(product.features + 1))
    row, column = within(size, maximum(rate, abs(gain)), product.row * binary, product.column * binary)
    if bias is None:
        features = (window(product.left, k, 1) * window(product.right * binary, k, 1) for k in range(product.features))
        return BoundedForm(with_exponent(reduce(add, features, row + column)), row, column)
    root = binade(apply("sqrt", abs(binary)))  # both sides then have about the size of the exponent's root
    sides = product.left * root, product.right * (binary / root)
    return BoundedForm(substitute(terms, {exponential: supplied("exponential", 0, PAIR)}), row, column, sides)


def _most_size(product: Product, bias: Bias) -> float:
    """The greatest size of a row times the terms' rate of change, at which an expanded term keeps its tolerance."""
    model = accuracy(PRECISIONS["accurate"], 4, (bias,), is_loose=False)
    return min(model.tolerance / model.unit / (bias.likely + term_error(product)), _LARGEST_SIZE)
