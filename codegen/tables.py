"""Where a kernel finds the hoisted inputs of a formula: side by side, in one table for each of i, j and neither."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

from ..formulas.graph import COLUMN, PARAMETER, ROW, Node
from ..formulas.plan import hoisted

_LINE_ALIGNMENT = 16  # bytes: the widest load, and the unit of a copy to shared memory
_HELD_PARAMETERS = 16  # registers

Access = Literal["Held", "InPlace", "Transposed"]  # the classes of kernels/memory.cuh


@dataclass(frozen=True)
class Table:
    inputs: tuple[Node, ...]
    offsets: tuple[int, ...]
    width: int  # of a line, with its padding
    access: Access


class Tables(NamedTuple):
    rows: Table
    columns: Table
    parameters: Table

    @property
    def holds_vectors(self) -> bool:
        """Registers have no run-time index, so every loop over such a vector must be unrolled."""
        return any(node.size > 1 for table in self if table.access == "Held" for node in table.inputs)


def arrange(roots: tuple[Node, ...], real_bytes: int, row_registers: int, is_chunked: bool) -> Tables:
    """Tables for the loop over all pairs. Rows go to registers if that many hold them.

    A result cut into chunks reads its vectors at an offset known only at run time, which rules registers out.
    """

    def table(axes: int, registers: int, otherwise: Access) -> Table:
        inputs, offsets, width = _line(roots, axes, real_bytes)
        fits = width * real_bytes <= 4 * registers and not (is_chunked and any(n.size > 1 for n in inputs))
        return Table(inputs, offsets, width, "Held" if fits else otherwise)

    columns = Table(*_line(roots, COLUMN, real_bytes), "InPlace")
    return Tables(table(ROW, row_registers, "Transposed"), columns, table(PARAMETER, _HELD_PARAMETERS, "InPlace"))


def in_place(roots: tuple[Node, ...], real_bytes: int) -> Tables:
    """Tables for scattered pairs, which take no registers."""
    return Tables(*(Table(*_line(roots, axes, real_bytes), "InPlace") for axes in (ROW, COLUMN, PARAMETER)))


def _line(roots: tuple[Node, ...], axes: int, real_bytes: int) -> tuple[tuple[Node, ...], tuple[int, ...], int]:
    """Vectors that keep the alignment come first, then the longest."""
    unit = _LINE_ALIGNMENT // real_bytes
    inputs = sorted((n for n in hoisted(roots) if n.axes == axes), key=lambda n: (n.size % unit > 0, -n.size))
    *offsets, width = accumulate((node.size for node in inputs), initial=0)
    return tuple(inputs), tuple(offsets), -(-width // unit) * unit
