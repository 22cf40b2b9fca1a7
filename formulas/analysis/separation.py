"""Separation: Σ_k p(a_k, b_k) = ⟨left_i, right_j⟩ + row_i + column_j, for a polynomial p."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import add

import sympy

from ..graph import COLUMN, ONE, PAIR, PARAMETER, ZERO, Node, apply, collect, concat, constant, fold, permute, spread
from ..library.tensors import matrix_product, matrix_times_vector
from ..operations import binade, dot, norm, power, quadratic_form, squared_norm
from .centring import centred, is_centred_difference
from .polynomials import Atoms, Difference, NotPolynomialError

MOST_RANK = 4  # pairs of vectors that one product may join

# A product's error is a few roundings of |left| |right|. Below these shares of that, its value has cancelled.
CANCELLATION = 1 / 64  # an expanded square: keeps the relative error within 64 times a product's
_RANGE_SHARE = 2.0**-18  # a plain product: features this far below a row's largest lose bits to fp16's range
UNDERFLOW = 2.0**-100  # float32 has lost no bits to underflow above this


@dataclass(frozen=True)
class Product:
    """The value ⟨left, right⟩ + row + column, which has cancelled unless it exceeds row_limit · column_limit in size.

    Data that is not finite makes the value or the limit fail that test too.
    """

    features: int  # the summand's size; `left` and `right` may join several vectors of that size
    left: Node
    right: Node
    row: Node
    column: Node
    row_limit: Node
    column_limit: Node
    row_size: Node  # row_size + column_size bounds the summed magnitudes of all the terms
    column_size: Node
    row_terms: Node = ZERO  # for an expansion, the magnitude with which the rounding error of `row` grows
    column_terms: Node = ZERO
    is_distance: bool = False  # Σ (a - b)²: never negative, and its column_limit is 1
    trusts_zero: bool = False  # nothing was expanded, so a zero is that of sparse data
    squares: frozenset[Difference] = frozenset()  # its squared differences: pairs are flagged where these are small
    metric: Node | None = None  # the parameter w, if the product is Σ w (a - b)²


@lru_cache(maxsize=1024)
def separate(summand: Node) -> tuple[Product, list[Node]] | str:
    """The sum of `summand` over its features, as a product and the scalars that multiply it; or why it is none."""
    if form := _quadratic_form(summand):
        return form, []
    atoms = Atoms(summand.size)
    try:
        polynomial = atoms.polynomial(summand)
    except NotPolynomialError as error:
        return str(error)
    coefficient, factors = sympy.factor_list(polynomial)
    scalars: list[Node] = []
    vectors: list[sympy.Expr] = []
    for factor, exponent in factors:
        if factor.is_Symbol and atoms.is_scalar(atoms.nodes[factor]):
            scalars += [atoms.nodes[factor]] * int(exponent)
        elif -factor in atoms.differences:
            coefficient *= (-1) ** exponent
            vectors += [-factor] * int(exponent)
        else:
            vectors += [factor] * int(exponent)
    if coefficient != 1:
        scalars.append(constant(float(coefficient)))

    is_distance = len(vectors) == 2 and vectors[0] == vectors[1] and vectors[0] in atoms.differences
    product = distance(*atoms.differences[vectors[0]]) if is_distance else _expansion(atoms, vectors)
    return product if isinstance(product, str) else (product, scalars)


def distance(a: Node, b: Node) -> Product:
    """Σ (a - b)² = ⟨a, -2b⟩ + |a|² + |b|². It cancels only where |b| is near |a|, so the limit needs no b."""
    row, column = squared_norm(a), nan_unless_finite(squared_norm(b))
    limit = row * (2 * CANCELLATION) + UNDERFLOW
    sizes = row * 2, column * 2
    squares = frozenset([(a, b)])
    return Product(a.size, a, b * -2, row, column, limit, ONE, *sizes, is_distance=True, squares=squares, metric=ONE)


def _quadratic_form(summand: Node) -> Product | None:
    """(a - b)ᵀ W (a - b) = ⟨a, -(W + Wᵀ) b⟩ + aᵀ W a + bᵀ W b, for a matrix W of parameters."""
    for vector, other in (summand.args, summand.args[::-1]) if summand.op == "mul" else ():
        if (found := matrix_product(other)) and found.vector is vector and vector.size == other.size:
            difference = centred(vector)
            difference = difference.args[0] if difference.op == "neg" else difference
            if is_centred_difference(difference):
                return _under_a_matrix(found.matrix, *(spread(side, vector.size) for side in difference.args))
    return None


def _under_a_matrix(matrix: Node, a: Node, b: Node) -> Product:
    size = a.size

    def symmetrised(entries: Node) -> Node:
        return entries + permute(entries, (size, size), (1, 0))

    # By |a_k b_l| ≤ (a_k² + b_l²) / 2, the rows of |W| + |Wᵀ| bound the magnitudes of all the terms, also of those
    # within W b. Their independent roundings add up as the rows' 2-norms do.
    scale = binade(fold("max", abs(matrix)))
    sums = collect(symmetrised(abs(matrix)), size, size)
    norms = apply("sqrt", collect(symmetrised(power(matrix * (ONE / scale), 2)), size, size)) * scale
    left, right = _balanced(a, -matrix_times_vector(symmetrised(matrix), b))
    row, column = (nan_unless_finite(quadratic_form(side, matrix)) for side in (a, b))
    limits = (norm(left) + math.sqrt(UNDERFLOW)) * CANCELLATION, norm(right) + math.sqrt(UNDERFLOW)
    sizes = squared_norm(left) * 0.5 + dot(sums, a * a) * 2, squared_norm(right) * 0.5 + dot(sums, b * b) * 2
    terms = abs(row) + _scaled_norm(norms * (a * a)) * 2, abs(column) + _scaled_norm(norms * (b * b)) * 2
    return Product(size, left, right, row, column, *limits, *sizes, *terms)


def _scaled_norm(magnitudes: Node) -> Node:
    """The norm of a vector that is not negative, with no overflow or underflow on the way."""
    scale = binade(fold("max", magnitudes))
    return norm(magnitudes * (ONE / scale)) * scale


def _expansion(atoms: Atoms, factors: list[sympy.Expr]) -> Product | str:
    """The product for the sum of these polynomial factors multiplied out, or why there is none."""
    polynomial = sympy.expand(sympy.Mul(*factors))
    if any(atoms.axes(symbol) == PAIR for symbol in polynomial.free_symbols):
        return "a scalar that depends on both i and j enters its summand other than as a factor"
    terms: dict[int, list[sympy.Expr]] = defaultdict(list)
    for term in polynomial.as_ordered_terms():
        terms[atoms.axes(term)].append(term)
    pairs = fewest_pairs(atoms, terms.pop(PAIR, []))
    if not pairs:
        return "no term of its summand multiplies a row by a column"
    if len(pairs) > MOST_RANK:
        return f"it would join {len(pairs)} pairs of vectors, and a product takes up to {MOST_RANK}"

    def total_and_sizes(side: list[sympy.Expr]) -> tuple[Node, Node, Node]:
        """One side's sum, its terms' summed magnitudes, and the scale of its rounding error.

        The magnitudes are taken term by term, since terms may cancel within a feature.
        """
        if not side:
            return ZERO, ZERO, ZERO
        total = nan_unless_finite(fold("sum", atoms.vector(sympy.Add(*side))))
        magnitudes = reduce(add, (abs(atoms.vector(term)) for term in side))
        return total, fold("sum", magnitudes), abs(total) + _scaled_norm(magnitudes)

    left, right = _balanced(*(concat(*map(atoms.vector, side)) for side in zip(*pairs, strict=True)))
    column, column_size, column_terms = total_and_sizes(terms.pop(COLUMN, []))
    row, row_size, row_terms = total_and_sizes([term for side in terms.values() for term in side])
    sums = [factor for factor in factors if factor.is_Add]
    if not sums:
        share = _RANGE_SHARE
    elif len(sums) == 1 and sums[0] in atoms.differences:
        share = CANCELLATION / math.sqrt(left.size)  # terms of either sign: the value and its error both walk randomly
    else:
        share = CANCELLATION
    limits = (norm(left) + math.sqrt(UNDERFLOW)) * share, norm(right) + math.sqrt(UNDERFLOW)
    sizes = squared_norm(left) * 0.5 + row_size, squared_norm(right) * 0.5 + column_size, row_terms, column_terms
    squares = frozenset(atoms.differences[s] for s in sums if s in atoms.differences and sums.count(s) > 1)
    weights = sympy.Mul(*(factor for factor in factors if not factor.is_Add))
    metric = atoms.vector(weights) if squares and len(sums) == 2 and atoms.axes(weights) == PARAMETER else None
    return Product(
        atoms.width, left, right, row, column, *limits, *sizes, trusts_zero=not sums, squares=squares, metric=metric
    )


def fewest_pairs(atoms: Atoms, terms: list[sympy.Expr]) -> list[tuple[sympy.Expr, sympy.Expr]]:
    """Write Σ terms as Σ_r f_r(i) g_r(j), by collecting on one side's monomials, whichever are fewer."""
    columns = [symbol for symbol, node in atoms.nodes.items() if node.axes == COLUMN]
    by_column: dict[sympy.Expr, sympy.Expr] = defaultdict(int)
    by_row: dict[sympy.Expr, sympy.Expr] = defaultdict(int)
    for term in terms:
        f, g = term.as_independent(*columns, as_Add=False)
        coefficient, monomial = f.as_coeff_Mul()
        by_column[g] += f
        by_row[monomial] += coefficient * g
    return min([(f, g) for g, f in by_column.items()], list(by_row.items()), key=len)


def _balanced(left: Node, right: Node) -> tuple[Node, Node]:
    """⟨f, g⟩ = ⟨f s, g / s⟩, with s a power of two per feature that gives both sides the same typical size."""
    scale = Node("balance", (left, right), (), left.size, PARAMETER)
    return left * scale, right * (ONE / scale)


def nan_unless_finite(term: Node) -> Node:
    """The term, or NaN if it is not finite or so large that a product which holds it could overflow.

    An overflow must not pass for a large value, since a scalar factor may bring the true value back in range.
    """
    return term + term * 4 * 0
