"""Where a kernel finds the hoisted inputs of a formula: side by side, in one table for each of i, j and neither."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal, NamedTuple

from ...formulas.analysis.plan import hoisted
from ...formulas.graph import COLUMN, PARAMETER, ROW, Node
from ..loop_lowering import Place

_LINE_ALIGNMENT = 16  # bytes: the widest load, and the unit of a copy to shared memory
_CACHE_LINE = 128  # bytes
_HELD_PARAMETERS = 16  # registers
_SHORT_LINE = 8  # features, as in kernels/memory.cuh

Access = Literal["Held", "InPlace", "Transposed", "Tiled"]  # classes of kernels/memory.cuh


@dataclass(frozen=True)
class Table:
    inputs: tuple[Node, ...]
    offsets: tuple[int, ...]
    width: int  # of a line, with its padding
    access: Access

    def places(self, array: str) -> dict[Node, Place]:
        return {node: Place(array, offset) for node, offset in zip(self.inputs, self.offsets, strict=True)}

    @property
    def is_one_input(self) -> bool:
        """Whether its only input, as it stands, is the table."""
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
        """Registers have no run-time index, so every loop over such a vector must be unrolled."""
        return any(node.size > 1 for table in self if table.access == "Held" for node in table.inputs)


def arrange(roots: tuple[Node, ...], real_bytes: int, row_registers: int, is_chunked: bool) -> Tables:
    """Tables for the loop over all pairs. Rows go to registers if that many hold them.

    A result cut into chunks reads its vectors at an offset known only at run time, which rules registers out.
    """

    def held(table: Table, registers: int, otherwise: Access) -> Table:
        fits = table.width * real_bytes <= 4 * registers and not (is_chunked and any(n.size > 1 for n in table.inputs))
        return replace(table, access="Held" if fits else otherwise)

    rows, columns, parameters = in_place(roots, real_bytes)
    return Tables(held(rows, row_registers, "Transposed"), columns, held(parameters, _HELD_PARAMETERS, "InPlace"))


def in_place(roots: tuple[Node, ...], real_bytes: int) -> Tables:
    """Tables for scattered pairs, which take no registers."""
    return Tables(*(table_of(hoisted(roots), axes, real_bytes) for axes in (ROW, COLUMN, PARAMETER)))


def unpadded(table: Table) -> Table:
    """A lone input needs no copy, for a kernel that reads lines at any alignment."""
    return replace(table, width=table.inputs[0].size) if len(table.inputs) == 1 else table


def tiled(table: Table) -> Table:
    """The table in whole tiles of columns. Short lines need no padding there."""
    width = sum(node.size for node in table.inputs)
    return replace(table, width=width if width <= _SHORT_LINE else table.width, access="Tiled")


def in_whole_lines(table: Table, real_bytes: int) -> Table:
    """A long line that is copied anyway starts a line of the cache."""
    unit = _CACHE_LINE // real_bytes
    return table if table.is_one_input or table.width < unit else replace(table, width=-(-table.width // unit) * unit)


def table_of(nodes: Iterable[Node], axes: int, real_bytes: int) -> Table:
    """Those of the nodes that have these axes. Vectors that keep the alignment come first, then the longest."""
    unit = _LINE_ALIGNMENT // real_bytes
    inputs = sorted((n for n in nodes if n.axes == axes), key=lambda n: (n.size % unit > 0, -n.size))
    *offsets, width = accumulate((node.size for node in inputs), initial=0)
    return Table(tuple(inputs), tuple(offsets), -(-width // unit) * unit, "InPlace")
