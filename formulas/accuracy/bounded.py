"""The bounded form of a sum: a shorter formula, for points that lie within a few bandwidths of the cloud's centre.

Between such points, exp(c · distance) cannot underflow, and cannot feel the error of an expanded square. Any other
point makes its terms NaN. docs/accuracy.md has the bound.
"""

import math
from functools import lru_cache, reduce
from operator import add, mul

from ..analysis.edges import pinned
from ..analysis.guards import plain_terms
from ..analysis.plain_forms import hidden_by_choices
from ..analysis.plan import per_pair
from ..analysis.precisions import PRECISIONS
from ..analysis.rewrites import only_exponential
from ..analysis.separation import Product, separate
from ..graph import ONE, PARAMETER, ZERO, Node, apply, substitute, window
from ..library.functions import maximum
from ..operations import NAN, at_most, less, where
from ..reductions import Reduction
from .errors import Bias, accuracy, term_error
from .sensitivity import bound_sum, sensitivity

_MOST_FEATURES = 16
_MOST_FACTORS, _REACH = 3, 2.0**40  # so many factors within this range of 1 have a product that float32 holds


@lru_cache(maxsize=1024)
def bounded_terms(reduction: Reduction) -> tuple[Node, ...] | None:
    """The value and the weight, in float32. None unless a short squared distance enters only through an exponential."""
    terms = plain_terms(reduction)
    kept = pinned(terms, reduction.kind) | hidden_by_choices(terms)
    for node in per_pair(terms) if reduction.kind == "sum" else ():
        if node.op != "sum" or node.args[0].size > _MOST_FEATURES or node in kept:
            continue
        exponential, separated = only_exponential(terms, node), separate(node.args[0])
        if exponential and not isinstance(separated, str) and separated[0].metric:
            product, scalars = separated
            if len(scalars) < _MOST_FACTORS and all(scalar.axes == PARAMETER for scalar in scalars):
                return _bounded(terms, node, *exponential, product, scalars)
    return None


def _bounded(
    terms: tuple[Node, ...], distance: Node, exponential: Node, gain: Node, product: Product, scalars: list[Node]
) -> tuple[Node, ...]:
    """`exponential` is exp(gain · distance), and the distance is the product times the scalars."""
    in_range = reduce(mul, (less(1 / _REACH, abs(each)) * less(abs(each), _REACH) for each in (gain, *scalars)))
    scale = reduce(mul, scalars, ONE)

    def with_exponent(exponent: Node) -> tuple[Node, ...]:
        return substitute(terms, {exponential: apply("quick_exp2", exponent)})

    def within(rate: Node, row: Node, column: Node) -> tuple[Node, Node]:
        """The two, or NaN for a point that lies too far out for terms that change at this rate with the distance."""
        reach = where(in_range, ONE * _most_size(product) / abs(rate * scale), NAN)
        fits = at_most(product.row_size, reach), at_most(product.column_size, reach)
        return where(fits[0], row, NAN), where(fits[1], column, NAN)

    change = bound_sum(*(sensitivity(term, distance, is_positive=True).relative for term in terms))
    rate = change[0] if change and list(change) == [0] and change[0].axes == PARAMETER else None
    # A gradient takes the differences anyway, and their squares then cost no more than an expansion.
    if rate is None or not set(per_pair(with_exponent(ZERO))).isdisjoint(per_pair(distance.args)):
        row, column = within(gain, gain * (1 / math.log(2)), ZERO)
        return with_exponent(distance * row + column)
    binary = gain * scale * (1 / math.log(2))
    row, column = within(maximum(rate, abs(gain)), product.row * binary, product.column * binary)
    features = (window(product.left, k, 1) * window(product.right * binary, k, 1) for k in range(product.left.size))
    return with_exponent(reduce(add, features, row + column))


def _most_size(product: Product) -> float:
    """The greatest size of a point (see `Product`) times the rate, at which an expanded term keeps its tolerances."""
    bias = Bias.of(product.features + 1)
    model = accuracy(PRECISIONS["accurate"], 4, (bias,), is_loose=False)
    return model.tolerance / model.unit / (bias.likely + term_error(product))
