"""The kernel that copies the columns in their order, and builds the tree of their boxes. walk.py numbers its nodes."""

from itertools import accumulate
from typing import Any, NamedTuple

from .builder import INT, Array, Type, Value, Variable, capped
from .primitives import greatest, least
from .worker import Task

_WIDEST = 16  # features that are taken at a time


class Arguments(NamedTuple):
    """After these come three words for each input: its address, its batch stride, and the address of its ordered copy.

    A task takes the subtree under one node of height `top`, from height `bottom` up. Leaves have height 0.
    """

    bottom: Any
    top: Any
    columns: Any
    depth: Any
    column_order: Any
    boxes: Any  # for each batch and node: the least of each feature of the inputs, and then the greatest
    lowest_columns: Any  # for each batch and node: the least number that a column of it has in the user's data


def boxes_source(real: str, sizes: tuple[int, ...], leaf: int) -> str:
    """`sizes` are the features of each input. A NaN among a node's values makes both of its ends NaN."""
    tree = _Subtree(Task(), Type(real), sizes)
    builder, given = tree.builder, tree.given
    with builder.loop(given.top - given.bottom + 1) as level:
        height = given.bottom + level
        with builder.loop(1 << (given.top - height)) as n:
            node = (tree.root << (given.top - height)) + n
            with builder.when(height.equals(0)):
                tree.build_leaf(node, leaf)
            with builder.when(height > 0):
                tree.join_children(node)
    return builder.finish("run")


class _Subtree:
    def __init__(self, task: Task, real: Type, sizes: tuple[int, ...]) -> None:
        self.builder = builder = task.builder
        self.given = given = task.arguments(Arguments)
        self._real = real
        self._sizes = sizes
        self._features = sum(sizes)
        self._inputs = task.words.after(len(given))
        roots = 1 << (given.depth - given.top)
        self._batch, self.root = task.number // roots, roots + task.number % roots
        first_node = self._batch << (given.depth + 1)
        self._boxes = builder.array(given.boxes, real).after(2 * self._features * first_node)
        self._lowest = builder.array(given.lowest_columns, INT).after(first_node)

    def build_leaf(self, node: Value, leaf: int) -> None:
        """Copies a leaf's columns, and writes its box. A leaf past the end holds the last column."""
        builder, given = self.builder, self.given
        first = capped((node - (1 << given.depth)) * leaf, given.columns - 1)
        count = capped(given.columns - first, leaf)
        corner = self._batch * given.columns + first
        order = builder.array(given.column_order, INT).after(corner)
        lowest = Variable(order.get(0))
        with builder.loop(count) as j:
            lowest.set(capped(lowest.get(), order.get(j)))
        self._lowest.put(node, lowest.get())
        for n, (size, offset) in enumerate(zip(self._sizes, accumulate(self._sizes, initial=0), strict=False)):
            address, batch_stride, copy_address = (self._inputs.get(3 * n + word) for word in range(3))
            piece = self._real._replace(lanes=min(size, _WIDEST))
            with builder.loop(-(-size // piece.lanes)) as m:
                k = capped(m * piece.lanes, size - piece.lanes)  # the last piece may overlap the one before
                points = builder.array(address, piece).after(self._batch * batch_stride + k)._replace(stride=size)
                copies = builder.array(copy_address, piece).after(corner * size + k)._replace(stride=size)
                low, high = (Variable(points.get(order.get(0).to("i64"))) for _ in range(2))
                with builder.loop(count) as j:
                    copies.put(j, values := points.get(order.get(j).to("i64")))
                    low.set(least(low.get(), values))
                    high.set(greatest(high.get(), values))
                for end, variable in enumerate((low, high)):
                    self._ends(node, offset + k, piece).put(end, variable.get())

    def join_children(self, node: Value) -> None:
        self._lowest.put(node, capped(self._lowest.get(2 * node), self._lowest.get(2 * node + 1)))
        piece = self._real._replace(lanes=min(self._features, _WIDEST))
        with self.builder.loop(-(-self._features // piece.lanes)) as m:
            k = capped(m * piece.lanes, self._features - piece.lanes)
            own, first, second = (self._ends(each, k, piece) for each in (node, 2 * node, 2 * node + 1))
            own.put(0, least(first.get(0), second.get(0)))
            own.put(1, greatest(first.get(1), second.get(1)))

    def _ends(self, node: Value, feature: Value, piece: Type) -> Array:
        """The least and the greatest of a node's features, from this one on."""
        return self._boxes.after(2 * self._features * node + feature, piece)._replace(stride=self._features)
