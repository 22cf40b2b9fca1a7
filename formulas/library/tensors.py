"""Features as matrices and tensors, flattened by rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..graph import PARAMETER, Node, apply, collect, concat, permute, positions, spread, window
from ..operations import NAN, equal, less, where


def outer(op: str, a: Node, b: Node) -> Node:
    """The matrix op(a[m], b[n])."""
    size = a.size * b.size
    return apply(op, spread(a, size, b.size), spread(b, size))


def cross(a: Node, b: Node) -> Node:
    if (a.size, b.size) != (3, 3):
        raise ValueError(f"a cross product takes two vectors of 3 features, not of {a.size} and {b.size}")
    (a0, a1, a2), (b0, b1, b2) = ([window(vector, k, 1) for k in range(3)] for vector in (a, b))
    return concat(a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0)


def looked_up(table: Node, *indices: Node, shape: Sequence[int]) -> Node:
    """table[indices], for the leading axes of a table of this shape. Negative indices count from the end.

    An index that is out of range or no whole number gives NaN. Each takes a pass over what is left of the table, so
    one of the rows or the columns alone is hoisted if it comes first.
    """
    for index, length in zip(indices, shape, strict=False):
        if index.size != 1:
            raise ValueError(f"a table's index has one number for each pair, and this one has {index.size} features")
        table = Lookup(table, equal(positions(length), where(less(index, 0), index + length, index))).value
    return table


class Lookup(NamedTuple):
    """One step of `looked_up`. The table has a line for each feature of `is_chosen`, of which one at most is 1."""

    table: Node
    is_chosen: Node

    @property
    def line(self) -> Node:
        """The chosen line, or zeros."""
        size = self.table.size // self.is_chosen.size
        return collect(where(spread(self.is_chosen, self.table.size, size), self.table, 0), size)

    @property
    def value(self) -> Node:
        return where(collect(self.is_chosen, 1), self.line, NAN)


def lookup(node: Node) -> Lookup | None:
    """The `Lookup` whose value the node is, if any. Such a node holds only its table's entries, or NaN."""
    if node.op != "where" or node.args[2] is not NAN:
        return None
    is_chosen, terms = (arg.args[0] if arg.op in ("sum", "collect") else arg for arg in node.args[:2])
    is_one_hot = is_chosen.op == "equal" and is_chosen.args[0].op == "positions" and is_chosen.args[1].size == 1
    if not is_one_hot or terms.op != "where" or terms.args[1].size % is_chosen.size:
        return None
    found = Lookup(terms.args[1], is_chosen)
    return found if found.value is node else None


def matrix_times_vector(matrix: Node, vector: Node) -> Node:
    return _matrix_product(matrix, vector, _inner_size(matrix, vector))


def vector_times_matrix(vector: Node, matrix: Node) -> Node:
    return _matrix_product(vector, matrix, _inner_size(matrix, vector))


class MatrixProduct(NamedTuple):
    """matrix · vector, or with `is_on_the_right` vector · matrix. The matrix is flattened by rows."""

    matrix: Node
    vector: Node
    is_on_the_right: bool


def matrix_product(node: Node) -> MatrixProduct | None:
    """The node as a product with a matrix of parameters, as this module and the derivatives write one."""
    if node.op != "collect" or (terms := node.args[0]).op not in ("mul", "strong_mul"):
        return None
    for matrix, repeated in (terms.args, terms.args[::-1]):
        if matrix.axes != PARAMETER or repeated.op != "spread" or not matrix.size == repeated.size == terms.size:
            continue
        (vector,) = repeated.args
        strides = (*repeated.data, *node.data)
        if vector.size * node.size == matrix.size and strides in ((1, vector.size), (node.size, 1)):
            return MatrixProduct(matrix, vector, is_on_the_right=node.data == (1,))
    return None


def _inner_size(matrix: Node, vector: Node) -> int:
    if matrix.size % vector.size:
        raise ValueError(f"a matrix of {matrix.size} entries has no side of {vector.size}, the size of the vector")
    return vector.size


def _matrix_product(a: Node, b: Node, inner: int) -> Node:
    """The product of a matrix with `inner` columns and one with `inner` rows."""
    rows, columns = a.size // inner, b.size // inner
    terms = spread(a, a.size * columns, columns) * spread(b, a.size * columns)
    if rows == 1:
        return collect(terms, columns)
    return collect(permute(terms, (rows, inner, columns), (0, 2, 1)), rows * columns, inner)


def tensordot(
    a: Node,
    b: Node,
    shape_a: Sequence[int],
    shape_b: Sequence[int],
    axes_a: Sequence[int],
    axes_b: Sequence[int],
    destinations: Sequence[int] | None = None,
) -> Node:
    """Contracts `axes_a` of a with `axes_b` of b. The k-th remaining axis becomes axis `destinations[k]`."""
    kept_a, kept_b = _other_axes(a, shape_a, axes_a), _other_axes(b, shape_b, axes_b)
    inner_a, inner_b = [shape_a[axis] for axis in axes_a], [shape_b[axis] for axis in axes_b]
    if inner_a != inner_b:
        raise ValueError(f"the contracted axes have the sizes {inner_a} and {inner_b}, which must be equal")
    left, right = permute(a, shape_a, [*kept_a, *axes_a]), permute(b, shape_b, [*axes_b, *kept_b])
    result = _matrix_product(left, right, math.prod(inner_a))
    if not destinations:
        return result
    shape = [*(shape_a[axis] for axis in kept_a), *(shape_b[axis] for axis in kept_b)]
    if sorted(destinations) != list(range(len(shape))):
        raise ValueError(f"{list(destinations)} is no permutation of the {len(shape)} axes of the result")
    return permute(result, shape, sorted(range(len(shape)), key=destinations.__getitem__))


def kron(a: Node, b: Node, shape_a: Sequence[int], shape_b: Sequence[int]) -> Node:
    rank = len(shape_a)
    if rank != len(shape_b):
        raise ValueError(f"a Kronecker product needs shapes of one rank, not {list(shape_a)} and {list(shape_b)}")
    return tensordot(a, b, shape_a, shape_b, (), (), [*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)])


def _other_axes(vector: Node, shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    """The axes of `shape` that are not among `axes`. Raises unless both fit the vector."""
    if math.prod(shape) != vector.size or min(shape, default=1) < 1:
        raise ValueError(f"a vector of size {vector.size} is no tensor of shape {list(shape)}")
    others = [axis for axis in range(len(shape)) if axis not in axes]
    if len(others) + len(axes) != len(shape):
        raise ValueError(f"{list(axes)} are not distinct axes of a tensor of shape {list(shape)}")
    return others
