"""Diagrams of a kernel's tile, element by element, from the functions that it indexes by (codegen/cuda/layouts.py)."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from itertools import product
from os import PathLike
from pathlib import Path

from ..codegen.cuda import layouts
from ..codegen.cuda.geometry import Geometry
from ..codegen.cuda.hardware import INSTRUCTIONS
from ..codegen.cuda.layouts import HALF_BYTES, LANES, STEP_BYTES, WARPGROUP_WARPS
from ..codegen.cuda.tiling import Tiling
from ..codegen.cuda.two_phase import TwoPhase
from ..formulas.analysis.plan import Plan
from . import pictures

_BANKS, _BANK_BYTES = 32, 4
_DRAWN_ROWS, _DRAWN_COLUMNS = 64, 128  # the most that a picture shows, by default

Record = tuple[int, ...]


@dataclass(frozen=True)
class Diagram:
    """The layout of a tile, with one record for each element. A notebook draws it.

    `records` are tuples of integers, and `fields` names their entries. Making a diagram checks that each element has
    exactly one owner, or one place in memory.
    """

    title: str
    fields: tuple[str, ...]
    records: list[Record] = field(repr=False)
    _grid: tuple[int, int] = field(repr=False)
    _cells: list[tuple[int, int]] = field(repr=False)  # where each record lies in the grid
    _axes: tuple[str, str] = field(repr=False)

    def __post_init__(self) -> None:
        owners = Counter[tuple[int, ...]](self._cells)
        for cell in [*product(*map(range, self._grid)), *owners]:
            is_inside = all(0 <= n < size for n, size in zip(cell, self._grid, strict=True))
            if owners[cell] != is_inside:
                raise RuntimeError(f"{self.title}: element {cell} has {owners[cell]} owners, in a tile of {self._grid}")

    def csv(self) -> str:
        """The diagram as CSV text: a header of `fields`, and a line for each record."""
        return "".join(",".join(map(str, line)) + "\n" for line in (self.fields, *self.records))

    def svg(self, rows: int = _DRAWN_ROWS, columns: int = _DRAWN_COLUMNS) -> str:
        """A picture of the tile's first `rows` rows and `columns` columns, as SVG text.

        Pairs are coloured by warp and numbered by lane. An operand's elements show their bank of shared memory.
        """
        colour, label = ("warp", "lane") if "warp" in self.fields else ("bank", "bank")
        hue, text = map(self.fields.index, (colour, label))
        shown = min(rows, self._grid[0]), min(columns, self._grid[1])
        cells = {cell: (record[hue], record[text]) for cell, record in zip(self._cells, self.records, strict=True)}
        meaning, legend = ("Numbers are lanes", "warp") if colour == "warp" else ("Numbers are banks", "")
        corner = "" if shown == self._grid else ". The first {} × {} of {} × {}".format(*shown, *self._grid)
        return pictures.grid(cells, shown, self.title, meaning + corner, self._axes, legend)

    def save(self, path: str | PathLike[str], **window: int) -> None:
        """Writes `svg(**window)` or `csv()` to a file, as its suffix says: .svg or .csv."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".svg", ".csv"):
            raise ValueError(f"a layout is saved as .svg or .csv, and {str(path)!r} is neither")
        Path(path).write_text(self.svg(**window) if suffix == ".svg" else self.csv(), encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self.svg()


def pairs(geometry: Geometry) -> Diagram:
    """The diagram of which thread owns each pair of a block's tile.

    `register` counts among a thread's accumulators of one product, or among its rows on the `direct` engine.
    """
    records = sorted(_tiled_pairs(geometry) if isinstance(geometry, Tiling) else _direct_pairs(geometry))
    grid = geometry.most_block_rows, geometry.columns
    title = f"The pairs of a tile of {geometry.engine}"
    if isinstance(geometry, Tiling) and len({record[2:] for record in records}) < len(records):
        raise RuntimeError(f"{title}: two pairs share a register")
    fields = "row", "column", "warp", "lane", "register"
    return Diagram(title, fields, records, grid, [(row, column) for row, column, *_ in records], ("row", "column"))


def _tiled_pairs(tiling: Tiling) -> list[Record]:
    producers = tiling.threads(0) // LANES  # the producer warps, which come first in a block
    return [
        (
            warp // WARPGROUP_WARPS * tiling.rows_per_group + layouts.first_row(warp, lane) + layouts.row_offset(r),
            layouts.column(lane, k),
            producers + warp,
            lane,
            r // 2 * (tiling.columns // 2) + layouts.accumulator(r, k),
        )
        for warp, lane, r, k in product(
            *map(range, (WARPGROUP_WARPS * tiling.shape.warpgroups, LANES, tiling.rows, tiling.columns // 4))
        )
    ]


def _direct_pairs(geometry: Geometry) -> list[Record]:
    if isinstance(geometry, TwoPhase):  # the owners in the first phase
        return [
            (
                layouts.direct_row(geometry.rows, 0, lane, r),
                column,
                column // geometry.first_batch % geometry.warps,
                lane,
                r,
            )
            for lane, r, column in product(*map(range, (LANES, geometry.rows, geometry.columns)))
        ]
    return [
        (layouts.direct_row(geometry.rows, warp, lane, r), column, warp, lane, r)
        for warp, lane, r, column in product(
            *map(range, (geometry.thread_groups, LANES, geometry.rows, geometry.columns))
        )
    ]


def operand(side: str, plan: Plan, geometry: Geometry, real_bytes: int) -> Diagram:
    """The diagram of an operand in the first stage of shared memory: the "columns", or the first warpgroup's "rows".

    `byte` counts from the start of the block's shared memory.
    """
    has_staged_columns = isinstance(geometry, Tiling) or (geometry.stages_columns and geometry.shared_bytes)
    if not (geometry.streamed_row_bytes if side == "rows" else has_staged_columns):
        place = "in registers, or in global memory" if side == "rows" else "in global memory"
        raise ValueError(f"this kernel's {side} do not pass through shared memory: they lie {place}")
    if isinstance(geometry, Tiling):
        start, size, records = _packed(side, plan, geometry)
    else:
        start, size = 0, real_bytes
        width = geometry.exact.columns.width
        records = [(n, k, 0, (n * width + k) * size) for n in range(geometry.columns) for k in range(width)]
    title = f"The {side} of a tile of {geometry.engine}, in shared memory"
    pitch = geometry.traits.pitch if isinstance(geometry, Tiling) else STEP_BYTES
    end = start + size * len(records) * pitch // STEP_BYTES
    if len({byte for *_, byte in records}.intersection(range(start, end, size))) != len(records):
        raise RuntimeError(f"{title}: elements overlap, or leave their stage")
    points, _, planes, _ = (last + 1 for last in records[-1])
    length = len(records) // points
    cells = [(point, plane * length // planes + feature) for point, feature, plane, _ in records]
    records = [(*where, byte, byte // _BANK_BYTES % _BANKS) for *where, byte in records]
    down = side.removesuffix("s")
    across = "feature" if planes == 1 else f"feature; {planes} planes of {length // planes} follow one another"
    return Diagram(title, (down, "feature", "plane", "byte", "bank"), records, (points, length), cells, (down, across))


def _packed(side: str, plan: Plan, tiling: Tiling) -> tuple[int, int, list[Record]]:
    """A packed operand's first byte, the bytes of an element, and a (point, feature, plane, byte) for each element.

    The two words of a double count as planes, where they lie apart.
    """
    instruction = INSTRUCTIONS[plan.precision.format]
    planes = plan.precision.planes
    shared = tiling.shared
    start, points = (
        (shared.ring + shared.left, tiling.rows_per_group) if side == "rows" else (shared.ring, tiling.columns)
    )
    steps = min(tiling.shape.stage_steps, tiling.first_steps[1]) or tiling.first_steps[-1]
    is_padded = tiling.traits.is_opaque
    is_words = instruction.format == "f64" and not is_padded
    size = 4 if is_words else instruction.element_bytes
    records: list[Record] = []
    for point, step, plane, half, n in product(*map(range, (points, steps, planes, 2, HALF_BYTES // size))):
        byte = start + layouts.plane_start(points, planes, step, plane, tiling.traits.pitch)
        byte += layouts.in_padded_plane(point, half) if is_padded else layouts.in_plane(points, point, half)
        feature = step * instruction.depth + n + (0 if is_words else half * instruction.depth // 2)
        records.append((point, feature, half if is_words else plane, byte + n * size))
    return start, size, sorted(records)
