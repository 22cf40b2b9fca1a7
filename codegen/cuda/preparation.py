"""The kernels that run before the pairs (kernels/prepare.cuh): what they read and write."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal, NamedTuple

from ...formulas.analysis.centring import moving_with_centres
from ...formulas.analysis.plan import Plan
from ...formulas.graph import COLUMN, PAIR, PARAMETER, ROW, STATISTICS, Node, pad, spread, walk
from ...formulas.variables import variables
from ..terms import power_of_two
from .arguments import CELLS
from .geometry import Geometry
from .hardware import INSTRUCTIONS
from .packing import packed, second_format, second_product
from .tables import Access, Table, Tables, table_of
from .tiling import Tiling

THREADS = 256
SAMPLED = PAIR  # sides are numbered by their axes, and the sampling of statistics takes the number that is left
VISITING = 4  # the side of the rows that a kernel over cells prepares for itself, about each cell's centre in turn
_CENTRED_TABLES = ("estimate", "review", "outer")  # the others serve the formula as written
_MOST_VARIABLES = 2000  # a kernel's arguments take 32,764 bytes at most

Numbering = Literal["AS_GIVEN", "PERMUTED", "BY_CELLS", "STRIDED"]  # kernels/prepare.cuh


class TableLayout(NamedTuple):
    """A table of hoisted inputs (tables.py)."""

    access: Access
    width: int


class PackedLayout(NamedTuple):
    """One side of the products or the folds, in tiles of `points` points (layouts.py)."""

    format: str
    planes: int
    points: int
    steps: int
    plane: int | None = None  # the one that a fold's operand takes; a product's side is split over all


class FactorLayout(NamedTuple):
    """The right side of a second product, in tiles of `columns` columns."""

    format: str
    planes: int
    columns: int
    chunk: int
    chunks: int


Layout = TableLayout | PackedLayout | FactorLayout


class Store(NamedTuple):
    """A vector that is written for each point. Its feature k becomes feature `start + k` of the layout."""

    node: Node
    layout: Layout
    start: int


class Output(NamedTuple):
    """An array that the preparation fills, with one line for each point of a side."""

    axes: int
    line_bytes: int
    stores: tuple[Store, ...]


Array = Output | Node | None  # a variable is passed as it is, and None stands for an empty array


class Side(NamedTuple):
    """The work on the parameters, the rows, the columns or the sample."""

    lanes: int  # the threads that share a point; 0 if there is nothing to write
    tile: int  # the points are padded to a multiple of this
    variables: tuple[int, ...]  # the variables that it reads; it has batch axes if any of them has


@dataclass(frozen=True, eq=False)
class Preparation:
    """What the kernels before the pairs read and write: statistics of a sample, hoisted inputs and packed sides."""

    variables: tuple[Node, ...]
    outputs: tuple[Output, ...]  # the first holds the statistics
    tables: dict[str, list[Array]]  # the tables of `reduce` by name, each for the rows, columns and parameters
    packed: dict[str, Array]  # the packed operands of `reduce`, by name
    sides: tuple[Side, ...]  # by their axes, and then SAMPLED and VISITING
    statistics: Table
    levels: tuple[tuple[Node, ...], ...]  # the statistics of each launch, which may use those of earlier ones
    numbering: Numbering  # of the columns, and unless it is "PERMUTED" of the rows too
    resting: dict[Node, Output]  # what the VISITING side reads from tables: of the ordered rows, or of parameters
    pads_steps: bool = False  # whether the packed sides are laid out for `wmma`
    changed: int | None = None  # if set, only what depends on the variable of this number is written

    @property
    def statistics_lines(self) -> int:
        return CELLS if self.numbering == "BY_CELLS" else 1

    def writes(self, node: Node) -> bool:
        return self.changed is None or any(each.data[0] == self.changed for each in variables(node))

    def stores(self, axes: int) -> list[tuple[int, Store]]:
        """The stores that this side performs, each with the number of its output."""
        own = [(number, output.stores) for number, output in enumerate(self.outputs) if output.axes == axes]
        return [(number, store) for number, stores in own for store in stores if self.writes(store.node)]


def preparation(plan: Plan, geometry: Geometry, real_bytes: int) -> Preparation:
    """What a kernel over the pairs needs."""
    is_permuted = isinstance(geometry, Tiling) and plan.reduction.kind == "smallest" and plan.is_permuted
    numbering: Numbering = "BY_CELLS" if plan.by_cells else "PERMUTED" if is_permuted else "AS_GIVEN"
    tables = _tabulated(geometry.tables, real_bytes, is_ordered=plan.by_cells)
    operands: dict[str, Array] = {}
    tiles = {}
    if isinstance(geometry, Tiling):
        tiles = {ROW: geometry.rows_per_group, COLUMN: geometry.columns}
        operands["left"] = _packed(plan, geometry, ROW, tiles[ROW])
        operands["right"] = _packed(plan, geometry, COLUMN, tiles[COLUMN])
        operands["factor"] = _packed_factor(plan, geometry)
    if plan.by_cells:
        operands["left"] = _on_a_visit(operands["left"])
        for name in _CENTRED_TABLES:
            tables[name][0] = _on_a_visit(tables[name][0])
    pads_steps = isinstance(geometry, Tiling) and geometry.traits.is_opaque
    return replace(_assembled(tables, operands, tiles, numbering, real_bytes), pads_steps=pads_steps)


def of_tables(tables: dict[str, Tables], real_bytes: int) -> Preparation:
    """The preparation that fills some tables, for all the points or for a sample of them."""
    return _assembled(_tabulated(tables, real_bytes, is_ordered=False), {}, {}, "STRIDED", real_bytes)


def _assembled(
    tables: dict[str, list[Array]],
    operands: dict[str, Array],
    tiles: dict[int, int],
    numbering: Numbering,
    real_bytes: int,
) -> Preparation:
    outputs = list(dict.fromkeys(a for a in chain(*tables.values(), operands.values()) if isinstance(a, Output)))
    resting = {node: _plain_table(node, real_bytes) for node in _resting_inputs(outputs)}
    outputs = list(dict.fromkeys([*outputs, *resting.values()]))
    roots = [store.node for output in outputs for store in output.stores]
    inputs = variables(*roots)
    if len(inputs) > _MOST_VARIABLES:
        raise ValueError(
            f"on a GPU a formula takes up to {_MOST_VARIABLES:,} tensors and numbers, not {len(inputs):,}: "
            "join them, and index their features"
        )

    sampled = [node for node in walk(roots) if is_statistic(node)]
    statistics = table_of(sampled, PARAMETER, real_bytes)

    def side(axes: int) -> Side:
        nodes = sampled if axes == SAMPLED else [s.node for o in outputs if o.axes == axes for s in o.stores]
        needed = walk(nodes, is_statistic)
        # Up to 8 lanes add the features in one order, so a sum has the same bits whichever side computes it.
        most_lanes = 8 if axes or any(node.op == "sum" for node in needed) else 32
        lanes = power_of_two(max(node.size for node in needed), most_lanes) if nodes else 0
        return Side(lanes, tiles.get(axes, 1), tuple(node.data[0] for node in variables(*nodes)))

    outputs.insert(0, Output(SAMPLED, statistics.width * real_bytes, ()))
    return Preparation(
        variables=inputs,
        outputs=tuple(outputs),
        tables=tables,
        packed=operands,
        sides=tuple(map(side, (PARAMETER, ROW, COLUMN, SAMPLED, VISITING))),
        statistics=statistics,
        levels=_levels(roots),
        numbering=numbering,
        resting=resting,
    )


def _levels(roots: list[Node]) -> tuple[tuple[Node, ...], ...]:
    """The statistics under the roots, grouped so that each depends only on those of earlier groups."""
    depths: dict[Node, int] = {}  # the longest chain of statistics that each node depends on
    for node in walk(roots):
        depths[node] = max((depths[arg] for arg in node.args), default=0) + is_statistic(node)
    levels = range(1, max(depths.values(), default=0) + 1)
    return tuple(tuple(node for node in filter(is_statistic, depths) if depths[node] == level) for level in levels)


def refreshing(whole: Preparation, changed: int) -> Preparation:
    """The part of a preparation that depends on one variable. It writes to the same outputs as the whole does."""
    part = replace(whole, changed=changed)
    levels = (tuple(filter(part.writes, level)) for level in whole.levels)
    sides = (side if part.stores(axes) else side._replace(lanes=0) for axes, side in enumerate(whole.sides))
    return replace(part, levels=tuple(filter(None, levels)), sides=tuple(sides))


def is_statistic(node: Node) -> bool:
    return node.op in STATISTICS


def _on_a_visit(array: Array) -> Array:
    return array._replace(axes=VISITING) if isinstance(array, Output) else array


def _resting_inputs(outputs: list[Output]) -> list[Node]:
    """The largest formulas that visits read and no centre enters. They are computed once, ahead."""
    roots = [store.node for output in outputs if output.axes == VISITING for store in output.stores]
    moving = moving_with_centres(roots)
    reached = walk(roots, stop=lambda node: node not in moving or is_statistic(node))
    return [node for node in reached if node not in moving and node.args and not is_statistic(node)]


def _plain_table(node: Node, real_bytes: int) -> Output:
    return Output(node.axes, node.size * real_bytes, (Store(node, TableLayout("InPlace", node.size), 0),))


def _tabulated(tables: dict[str, Tables], real_bytes: int, is_ordered: bool) -> dict[str, list[Array]]:
    return {name: [_array(table, real_bytes, is_ordered) for table in own] for name, own in tables.items()}


def _array(table: Table, real_bytes: int, is_ordered: bool) -> Array:
    """The array behind a table: none if it is empty, a variable that needs no copy, or else an output."""
    if not table.inputs:
        return None
    if table.is_one_input and table.inputs[0].op == "variable" and not (is_ordered and table.inputs[0].axes):
        return table.inputs[0]
    layout = TableLayout("InPlace" if table.access == "Held" else table.access, table.width)  # both are read by lines
    stores = tuple(Store(node, layout, offset) for node, offset in zip(table.inputs, table.offsets, strict=True))
    return Output(table.inputs[0].axes, table.width * real_bytes, stores)


def _packed(plan: Plan, tiling: Tiling, axes: int, points: int) -> Output:
    """The row or column side of all the products or folds, each of which starts at a whole step."""
    precision = plan.precision
    steps = tiling.first_steps
    starts = [step * INSTRUCTIONS[precision.format].depth for step in steps]
    layout = PackedLayout("plain" if plan.tiled else precision.format, precision.planes, points, steps[-1])
    stores = []
    for product, start, end in zip(plan.products, starts, starts[1:], strict=False):
        side = packed(product.left if axes == ROW else product.right, precision)
        stores.append(Store(pad(side, 0, end - start), layout, start))
    for fold, start in zip(plan.tiled, starts, strict=False):
        for plane, node in enumerate(fold.left if axes == ROW else fold.right):
            stores.append(Store(spread(node, fold.features), layout._replace(plane=plane), start))
    return Output(axes, tiling.line_bytes, tuple(stores))


def _packed_factor(plan: Plan, tiling: Tiling) -> Output | None:
    """The right side of the plan's second product, if it has one."""
    second = second_product(plan)
    if second is None:
        return None
    layout = FactorLayout(second_format(plan), plan.precision.planes, tiling.columns, tiling.chunk, tiling.chunks)
    store = Store(pad(second.packed, 0, tiling.chunk * tiling.chunks), layout, start=0)
    return Output(COLUMN, tiling.factor_bytes * tiling.block_chunks, (store,))
