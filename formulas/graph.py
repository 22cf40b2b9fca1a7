"""The formula graph: immutable interned nodes, their constructors, and walks that never recurse."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from itertools import accumulate
from operator import add
from typing import Any

# Which indices a node depends on. They combine with `|`.
PARAMETER, ROW, COLUMN, PAIR = 0, 1, 2, 3
CATEGORIES = {0: ROW, 1: COLUMN, 2: PARAMETER}  # by the numbers that KeOps gives to Vi, Vj and Pm

FOLDS = frozenset({"sum", "min", "max", "argmin", "argmax"})
REARRANGEMENTS = frozenset({"window", "pad", "spread", "collect", "permute"})  # linear maps of the features
SCANS = frozenset({"soft_dtw", "sweep"})  # recurrences over a table of features (scans.py)
# Parameters that the engines estimate from a sample of the points.
STATISTICS = frozenset({"median", "balance", "has_both_signs"})

MOST_FEATURES = 2**24  # so that float32 holds every feature's position exactly


class Node:
    """A vector of `size` features for each pair (i, j). Equal structures are one object, so `is` compares them."""

    __slots__ = ("__weakref__", "args", "axes", "data", "op", "size")
    op: str
    args: tuple[Node, ...]
    data: tuple[Any, ...]
    size: int
    axes: int

    def __new__(cls, op: str, args: tuple[Node, ...], data: tuple[Any, ...], size: int, axes: int) -> Node:
        if size > MOST_FEATURES:
            raise ValueError(f"a vector in a formula may have {MOST_FEATURES:,} features, not {size:,}")
        key = (op, args, data, size, axes)
        with _interning:
            node = _interned.get(key)
            if node is None:
                node = _interned[key] = object.__new__(cls)
                node.op, node.args, node.data, node.size, node.axes = key
        return node

    def __reduce__(self) -> tuple[Any, ...]:
        return unflatten, (flatten(self),)

    def __add__(self, other: Node | float) -> Node:
        return apply("add", self, other)

    def __sub__(self, other: Node | float) -> Node:
        return apply("sub", self, other)

    def __mul__(self, other: Node | float) -> Node:
        return apply("mul", self, other)

    def __truediv__(self, other: Node | float) -> Node:
        return apply("div", self, other)

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __abs__(self) -> Node:
        return apply("abs", self)

    def with_args(self, *args: Node) -> Node:
        """The same operation, with the same data and size, on other arguments."""
        return self if args == self.args else derived(self.op, args, self.data, self.size)


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()
_interning = threading.RLock()
if sys.platform != "win32":  # a forked process would never see another thread release the lock
    os.register_at_fork(
        before=_interning.acquire, after_in_parent=_interning.release, after_in_child=_interning.release
    )


def nodes_in_use() -> list[Node]:
    """Every node that is still referenced."""
    with _interning:
        return list(_interned.values())


def flatten(formula: Node) -> list[Any]:
    """The formula as plain values, a stored format: a row for each node, which names its arguments by row number."""
    number = {node: n for n, node in enumerate(walk([formula]))}
    return [(node.op, [number[a] for a in node.args], node.data, node.size, node.axes) for node in number]


def unflatten(rows: list[Any]) -> Node:
    """The formula that `flatten` gave these rows for. Lists may stand for tuples, as in JSON."""
    nodes: list[Node] = []
    for op, args, data, size, axes in rows:
        data = tuple(tuple(item) if isinstance(item, list) else item for item in data)
        nodes.append(Node(op, tuple(nodes[a] for a in args), data, size, axes))
    return nodes[-1]


def derived(op: str, args: tuple[Node, ...], data: tuple[Any, ...], size: int) -> Node:
    """A node that depends on whichever of i and j its arguments depend on."""
    axes = PARAMETER
    for arg in args:
        axes |= arg.axes
    return Node(op, args, data, size, axes)


@lru_cache(maxsize=4096)
def variable(index: int, size: int, axes: int) -> Node:
    """The leaf that stands for the caller's array number `index`."""
    return Node("variable", (), (index,), size, axes)


def supplied(name: str, index: int, axes: int, size: int = 1) -> Node:
    """A leaf whose value an engine supplies, such as an entry of a matrix product."""
    return Node("supplied", (), (name, index), size, axes)


def constant(value: float) -> Node:
    return Node("constant", (), (float(value),), 1, PARAMETER)


ZERO, ONE = constant(0), constant(1)


@lru_cache(maxsize=4096)
def apply(op: str, *operands: Node | float, data: tuple[Any, ...] = ()) -> Node:
    """The element-wise primitive `op` (primitives.py) on these operands. Those of size 1 broadcast."""
    args = tuple(a if isinstance(a, Node) else constant(a) for a in operands)
    size = max(a.size for a in args)
    if any(a.size not in (1, size) for a in args):
        sizes = " and ".join(str(a.size) for a in args)
        raise ValueError(f"cannot combine vectors of sizes {sizes}: the last axes must be equal, or 1")
    return derived(op, args, data, size)


@lru_cache(maxsize=4096)
def fold(op: str, vector: Node) -> Node:
    """The scalar that `op`, one of FOLDS, makes of a vector's features."""
    return derived(op, (vector,), (), 1)


def positions(size: int) -> Node:
    """The vector 0, 1, ..., size - 1."""
    return Node("positions", (), (), size, PARAMETER)


def window(vector: Node, start: int, size: int) -> Node:
    """out[k] = vector[start + k]."""
    return vector if size == vector.size else derived("window", (vector,), (start,), size)


def pad(vector: Node, start: int, size: int) -> Node:
    """The adjoint of `window`: the vector at `start`, among zeros."""
    return vector if size == vector.size else derived("pad", (vector,), (start,), size)


def spread(vector: Node, size: int, stride: int = 1) -> Node:
    """out[k] = vector[k // stride % vector.size]. It broadcasts a scalar, or a vector along one axis of a matrix."""
    return vector if size == vector.size else derived("spread", (vector,), (stride,), size)


def collect(vector: Node, size: int, stride: int = 1) -> Node:
    """The adjoint of `spread`: out[m] is the sum of the vector[k] with k // stride % size == m."""
    if size == vector.size:
        return vector
    return fold("sum", vector) if size == 1 else derived("collect", (vector,), (stride,), size)


def permute(vector: Node, shape: Sequence[int], order: Sequence[int]) -> Node:
    """Transposes a vector that holds a row-major array of this shape: axis n of the result is axis order[n]."""
    moved = [axis for axis in order if shape[axis] > 1]
    if moved == sorted(moved):
        return vector
    return derived("permute", (vector,), (tuple(shape), tuple(order)), vector.size)


def concat(*vectors: Node) -> Node:
    """The vectors end to end, as a sum of padded vectors."""
    *starts, size = accumulate((vector.size for vector in vectors), initial=0)
    return reduce(add, (pad(vector, start, size) for vector, start in zip(vectors, starts, strict=True)))


def segments(vector: Node) -> list[Node]:
    """The vectors of a pair that `concat` has made this one from; or else only itself."""
    padded = []
    rest = vector
    while rest.op == "add" and rest.args[1].op == "pad":
        rest, last = rest.args
        padded.append(last)
    if rest.op != "pad" or not padded:
        return [vector]
    found = [each.args[0] for each in (rest, *reversed(padded))]
    return found if all(each.axes == PAIR for each in found) and concat(*found) is vector else [vector]


def is_hoisted(node: Node) -> bool:
    """Whether the node depends on at most one of i and j, so that it is computed once and not for each pair."""
    return node.axes != PAIR


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """Every node once, arguments first. A node where `stop` holds is listed, but not entered."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not stop(node):
                stack.extend((arg, False) for arg in reversed(node.args))
    return order


def rewrite(roots: Iterable[Node], rule: Callable[[Node], Node]) -> tuple[Node, ...]:
    """Rebuild from the leaves up, passing each node, with its new arguments, through `rule`."""
    roots = tuple(roots)
    new: dict[Node, Node] = {}
    for node in walk(roots):
        new[node] = rule(node.with_args(*(new[arg] for arg in node.args)))
    return tuple(new[root] for root in roots)


def substitute(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> tuple[Node, ...]:
    """The roots with these nodes replaced. Of two nested nodes that have replacements, the outer one counts."""
    roots = tuple(roots)
    new = dict(replacements)
    for node in walk(roots, stop=replacements.__contains__):
        if node not in replacements:
            new[node] = node.with_args(*(new[arg] for arg in node.args))
    return tuple(new[root] for root in roots)
