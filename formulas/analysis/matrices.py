"""Products of a vector with a matrix of parameters, which are cheaper for all points at once than in a kernel."""

from functools import lru_cache

from ..graph import COLUMN, PAIR, ROW, Node, walk
from ..library.tensors import MatrixProduct, matrix_product
from ..operations import strong_mul
from ..reductions import Reduction, summation
from ..singularities import poles
from .factors import scalars_times_vectors

_SMALL = 64  # entries: a kernel takes such a matrix itself, since a separate product's launches would cost more


@lru_cache(maxsize=1024)
def first_of_points(reduction: Reduction) -> tuple[Node, MatrixProduct] | None:
    """A product of a large matrix with each row's or each column's vector, that holds no other; and its node.

    One with strong zeros is left to the engines.
    """
    for node in walk(reduction.terms):
        found = matrix_product(node) if node.axes in (ROW, COLUMN) else None
        if found and found.matrix.size > _SMALL and node.args[0].op == "mul":
            return node, found
    return None


@lru_cache(maxsize=1024)
def outside_the_sum(reduction: Reduction) -> tuple[Reduction, list[MatrixProduct]] | None:
    """Σ_j s (A v + B v + ...) = (A + B + ...) Σ_j s v, as in the gradient of a distance under a matrix.

    Gives the inner sum and the products, if the matrices are large and make the vector no shorter.
    """
    if reduction.kind != "sum" or not any(node.op == "collect" and node.axes == PAIR for node in walk(reduction.terms)):
        return None
    summand = reduction.product
    is_strong = any(node.op == "strong_mul" for node in walk([summand]))
    terms = None if poles(summand) else scalars_times_vectors(summand, is_strong)
    products = [found for vector in terms or () if (found := matrix_product(vector))]
    if not terms or len(products) < len(terms) or len({*terms.values()}) > 1 or len({p.vector for p in products}) > 1:
        return None
    scalar, *_ = terms.values()
    vector = products[0].vector
    if vector.size > summand.size or products[0].matrix.size <= _SMALL:
        return None
    return summation(strong_mul(scalar, vector) if is_strong else scalar * vector), products
