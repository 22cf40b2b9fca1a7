"""The bound of cells in a tree of boxes, whose nodes are shells about every centre (docs/skipping.md).

Each point has a table of its distances from the centres. That of a column is boxed as any other input is, and the
triangle inequality then bounds a pair's distance from below.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ..accuracy.errors import sum_error, unit_roundoff
from ..accuracy.intervals import Interval
from ..analysis.plan import hoisted, per_pair
from ..analysis.separation import UNDERFLOW
from ..graph import COLUMN, PARAMETER, ROW, Node, apply, fold, substitute, variable
from ..operations import NAN, base_of_square, power, relu, row_and_column, squared_norm
from ..reductions import Reduction
from ..variables import next_number, variables
from .bounds import Limit
from .cells import NEAR, dots

CENTRES = 16  # on photo patches, twice as many rule out no more
LEAST_FEATURES = 32  # the tables of shorter points would outweigh them


class Shells(NamedTuple):
    """`distance` is a norm of the difference of `row` and `column`, or the square of the 2-norm."""

    bounded: Node  # the formula's own fold: that distance, or the points' dot product
    distance: Node
    row: Node
    column: Node
    scale: Node | None  # what multiplies or divides the difference, unless that is a constant
    tables: tuple[Node, Node]  # variables beyond the formula's own, for a row and for a column

    @property
    def is_squared(self) -> bool:
        return base_of_square(self.distance.args[0]) is not None

    def measuring(self) -> Reduction:
        """Gives the distances from its rows to each of its columns, which carry the rows of an identity matrix.

        Its variables are the points, the centres, that matrix and any scale.
        """
        size = self.row.size
        renamed = {self.row: variable(0, size, ROW), self.column: variable(1, size, COLUMN)}
        renamed |= {self.scale: variable(3, self.scale.size, PARAMETER)} if self.scale else {}
        return Reduction("sum", substitute([self.distance], renamed)[0], variable(2, CENTRES, COLUMN))

    def inputs(self, real_bytes: int) -> tuple[Node, ...]:
        """The hoisted nodes that the formulas of `limit` read."""
        if self.bounded is self.distance:
            return self.tables
        norms = hoisted((self._greatest_dot(Interval(NEAR, NEAR), real_bytes),))
        return *self.tables, squared_norm(self.column), *norms

    def limit(self, box: Mapping[Node, Interval], real_bytes: int) -> Limit:
        """A lower bound on the distance, or an upper one on the dot product, for any column in the box."""
        error = self._error(real_bytes)
        own, (least, most) = self.tables[0], box[self.tables[1]]
        gaps = -apply("minimum", most - own * (1 - error), own - least * (1 - error))
        near = relu(fold("max", gaps) * (1 - error) - UNDERFLOW**0.5)
        if self.bounded is self.distance:
            return self.bounded, Interval(power(near, 2) if self.is_squared else near, NAN)
        greatest = self._greatest_dot(box[squared_norm(self.column)], real_bytes)
        return self.bounded, Interval(NAN, substitute([greatest], {NEAR: near})[0])

    def _greatest_dot(self, column_squares: Interval, real_bytes: int) -> Node:
        return dots(self.row, column_squares, self._error(real_bytes), unit_roundoff(real_bytes)).high

    def _error(self, real_bytes: int) -> float:
        """A bound on the summed relative errors of two distances."""
        return 2 * sum_error(self.row.size) * unit_roundoff(real_bytes)


def shells(reduction: Reduction, terms: tuple[Node, ...], ordered_by: Node) -> Shells | None:
    """The shells of a kernel's terms. None unless those hold a long distance or dot product of the ordered columns."""
    first = next_number(*reduction.terms)
    tables = variable(first, CENTRES, ROW), variable(first + 1, CENTRES, COLUMN)
    folds = (node for node in per_pair(terms) if node.op in ("sum", "max") and node.args[0].size >= LEAST_FEATURES)
    found = filter(None, (_of_distance(node, tables) or _of_dot(node, tables) for node in folds))
    ordering = {node for node in variables(ordered_by) if node.axes == COLUMN}
    fitting = (each for each in found if ordering <= set(variables(each.column)))
    return min(fitting, key=lambda each: each.bounded is not each.distance, default=None)


def _of_distance(node: Node, tables: tuple[Node, Node]) -> Shells | None:
    (summand,) = node.args
    squared = base_of_square(summand) if node.op == "sum" else None
    difference = summand.args[0] if summand.op == "abs" else squared
    if difference is None:
        return None
    scale = None
    if difference.op in ("mul", "div") and difference.args[1].axes == PARAMETER:
        difference, scale = difference.args
    elif difference.op == "mul" and difference.args[0].axes == PARAMETER:
        scale, difference = difference.args
    scale = scale if scale and scale.op != "constant" else None
    sides = difference.op == "sub" and _sides(difference, summand.size)
    return Shells(node, node, *sides, scale, tables) if sides else None


def _of_dot(node: Node, tables: tuple[Node, Node]) -> Shells | None:
    (summand,) = node.args
    sides = (node.op, summand.op) == ("sum", "mul") and _sides(summand, summand.size)
    return Shells(node, squared_norm(sides[0] - sides[1]), *sides, None, tables) if sides else None


def _sides(node: Node, size: int) -> tuple[Node, Node] | None:
    """The node's arguments, if they are a row's and a column's vector of this size."""
    return row_and_column(node) if all(arg.size == size for arg in node.args) else None
