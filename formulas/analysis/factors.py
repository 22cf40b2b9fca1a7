"""Wide results. A sum of scalar × vector is a second matrix product wherever the vector separates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from operator import mul

import sympy

from ..graph import COLUMN, ONE, PAIR, REARRANGEMENTS, ZERO, Node, apply, concat, pad, spread, walk
from ..operations import strong_mul, sums_by_key
from .polynomials import Atoms, Difference, NotPolynomialError
from .separation import MOST_RANK, fewest_pairs

_MOST_TERMS = 8  # scalar × vector terms of one sum: each takes a pass over all the pairs

Terms = dict[Node, Node]  # for each vector, the scalar that multiplies it


@dataclass(frozen=True)
class Factor:
    """A vector written as left_i · right_j + row_i.

    That expression may be `blocks` times as long as the vector, which is then the sum of its blocks.
    """

    left: Node
    right: Node
    row: Node
    blocks: int = 1
    differences: tuple[Difference, ...] = ()  # those that were expanded, and so cancel for close pairs
    is_difference: bool = False  # the vector is a single difference, times a factor for each feature


@lru_cache(maxsize=1024)
def factor(vector: Node) -> Factor | None:
    """The vector as a `Factor`, or None if it does not separate.

    A square is never expanded, since it would cancel in the features where a pair is close.
    """
    if vector.axes == COLUMN:
        return Factor(ONE, vector, ZERO)
    atoms = Atoms(vector.size)
    try:
        polynomial = atoms.polynomial(vector)
    except NotPolynomialError:
        return None
    if any(atoms.axes(symbol) == PAIR for symbol in polynomial.free_symbols):
        return None
    differenced = set().union(*(difference.free_symbols for difference in atoms.differences))
    if differenced and sympy.total_degree(polynomial, *differenced) > 1:
        return None
    terms = polynomial.as_ordered_terms()
    pairs = fewest_pairs(atoms, [term for term in terms if atoms.axes(term) & COLUMN])
    if not 0 < len(pairs) <= MOST_RANK:
        return None
    left, right = (concat(*map(atoms.vector, side)) for side in zip(*pairs, strict=True))
    rest = [term for term in terms if not atoms.axes(term) & COLUMN]
    row = pad(atoms.vector(sympy.Add(*rest)), 0, left.size) if rest else ZERO
    is_difference = [sympy.rem(polynomial, difference) for difference in atoms.differences] == [0]
    return Factor(left, right, row, len(pairs), tuple(atoms.differences.values()), is_difference)


def scalars_times_vectors(formula: Node, has_strong_zeros: bool) -> Terms | None:
    """The formula as Σ scalar · vector, with no scalar of the pair left in any vector; None if it has no such form.

    Vectors stay as they were written, so close pairs lose nothing.
    """
    found: dict[Node, Terms] = {}
    for node in walk([formula], stop=lambda node: node.size == 1 or node.axes != PAIR):
        if node.size == 1:
            found[node] = {ONE: node}
        elif node.axes != PAIR:
            found[node] = {node: ONE}
        else:
            terms = _combine(node, [found[arg] for arg in node.args], strong_mul if has_strong_zeros else mul)
            if terms is None or len(terms) > _MOST_TERMS:
                return None
            found[node] = terms
    return {spread(vector, formula.size): scalar for vector, scalar in found[formula].items()}


def _combine(node: Node, args: list[Terms], multiply: Callable[[Node, Node], Node]) -> Terms | None:
    """The node's terms, from those of its arguments, or None if it is not linear in them."""

    def times(a: Node, b: Node) -> Node:
        return b if a is ONE else a if b is ONE else multiply(a, b)

    is_whole = [
        terms == {arg: ONE} or (arg.size == 1 and arg.axes != PAIR) for arg, terms in zip(node.args, args, strict=True)
    ]
    if all(is_whole) and not (node.op in ("mul", "strong_mul") and min(arg.size for arg in node.args) == 1):
        return {node: ONE}
    first, last = args[0], args[-1]
    match node.op:
        case "add":
            return sums_by_key([*first.items(), *last.items()])
        case "sub":
            return sums_by_key([*first.items(), *((vector, -scalar) for vector, scalar in last.items())])
        case "neg":
            return {vector: -scalar for vector, scalar in first.items()}
        case "mul" | "strong_mul":
            return sums_by_key([(times(u, v), times(s, t)) for u, s in first.items() for v, t in last.items()])
        case "div" | "strong_div" if node.args[1].size == 1:
            return {vector: apply(node.op, scalar, node.args[1]) for vector, scalar in first.items()}
        case "div" | "strong_div" if is_whole[1]:
            return {apply(node.op, vector, node.args[1]): scalar for vector, scalar in first.items()}
        case op if op in REARRANGEMENTS:
            return {node.with_args(spread(vector, node.args[0].size)): scalar for vector, scalar in first.items()}
    return None
