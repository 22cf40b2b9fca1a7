"""Where a kernel finds the hoisted inputs of a formula: side by side, in one table for each of i, j and neither."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal, NamedTuple

from ...formulas.analysis.plan import hoisted
from ...formulas.graph import COLUMN, PARAMETER, ROW, Node
from ...formulas.skipping.bounds import box_ends
from ..loop_lowering import Place

PIECE_BYTES = 16  # the widest load, and the unit of a copy to shared memory. Lines are aligned to it

_CACHE_LINE = 128  # bytes
_HELD_PARAMETERS = 16  # the most registers that the parameters may take
_SHORT_LINE = 8  # `Tiled` in kernels/memory.cuh interleaves lines of up to this many features

Access = Literal["Held", "InPlace", "Transposed", "Tiled"]  # the class of kernels/memory.cuh that reads a line


@dataclass(frozen=True)
class Table:
    """An array with one line for each point, which holds that point's inputs side by side."""

    inputs: tuple[Node, ...]
    offsets: tuple[int, ...]  # where each input starts in a line
    width: int  # the features in a line, with its padding
    access: Access

    def places(self, array: str) -> dict[Node, Place]:
        return {node: Place(array, offset) for node, offset in zip(self.inputs, self.offsets, strict=True)}

    @property
    def is_one_input(self) -> bool:
        """Whether the table has a single input, and the same layout as an array of that input alone."""
        return bool(self.inputs) and self.inputs[0].size == self.width and self.access in ("Held", "InPlace")


class Tables(NamedTuple):
    rows: Table
    columns: Table
    parameters: Table

    @property
    def places(self) -> dict[Node, Place]:
        return self.rows.places("row") | self.columns.places("column") | self.parameters.places("parameter")

    @property
    def holds_vectors(self) -> bool:
        """Whether a vector is held in registers. They have no run-time index, so loops over it must be unrolled."""
        return any(node.size > 1 for table in self if table.access == "Held" for node in table.inputs)


def arrange(roots: tuple[Node, ...], real_bytes: int, row_registers: int, is_chunked: bool) -> Tables:
    """Tables for the loop over all pairs. A row's inputs are held in registers if `row_registers` suffice.

    A result cut into chunks reads its vectors at an offset known only at run time, which rules registers out.
    """

    def held(table: Table, registers: int, otherwise: Access) -> Table:
        fits = table.width * real_bytes <= 4 * registers and not (is_chunked and any(n.size > 1 for n in table.inputs))
        return replace(table, access="Held" if fits else otherwise)

    rows, columns, parameters = in_place(roots, real_bytes)
    return Tables(held(rows, row_registers, "Transposed"), columns, held(parameters, _HELD_PARAMETERS, "InPlace"))


def in_place(roots: tuple[Node, ...], real_bytes: int) -> Tables:
    """Tables that are read from memory at each use, for code that visits scattered pairs."""
    return Tables(*(table_of(hoisted(roots), axes, real_bytes) for axes in (ROW, COLUMN, PARAMETER)))


def unpadded(table: Table) -> Table:
    """Drops a lone input's padding, so that it needs no copy. The kernel must read lines at any alignment."""
    return replace(table, width=table.inputs[0].size) if len(table.inputs) == 1 else table


def tiled(table: Table) -> Table:
    """The table as it comes with each tile of columns. Short lines are interleaved there, and need no padding."""
    width = sum(node.size for node in table.inputs)
    return replace(table, width=width if width <= _SHORT_LINE else table.width, access="Tiled")


def in_whole_lines(table: Table, real_bytes: int) -> Table:
    """Pads long lines to whole cache lines, unless the table could do without a copy."""
    unit = _CACHE_LINE // real_bytes
    return table if table.is_one_input or table.width < unit else replace(table, width=-(-table.width // unit) * unit)


def of_boxes(columns: Table, features: int) -> Table:
    """The table of boxes of these columns: the least of a line's first `features`, and then the greatest."""
    ends = box_ends(columns.inputs).values()
    offsets = *columns.offsets, *(features + offset for offset in columns.offsets)
    return Table((*(end.low for end in ends), *(end.high for end in ends)), offsets, 2 * features, "InPlace")


def table_of(nodes: Iterable[Node], axes: int, real_bytes: int) -> Table:
    """A table of the nodes that have these axes. Vectors that keep the alignment come first, then the longest."""
    unit = PIECE_BYTES // real_bytes
    inputs = sorted((n for n in nodes if n.axes == axes), key=lambda n: (n.size % unit > 0, -n.size))
    *offsets, width = accumulate((node.size for node in inputs), initial=0)
    return Table(tuple(inputs), tuple(offsets), width=-(-width // unit) * unit, access="InPlace")
