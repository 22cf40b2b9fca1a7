"""The kernels that run before the pairs (kernels/prepare.cuh): what they read and write."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ...formulas.analysis.plan import Plan
from ...formulas.graph import COLUMN, PAIR, PARAMETER, ROW, STATISTICS, Node, pad, spread, walk
from ...formulas.variables import variables
from .geometry import Geometry, power_of_two
from .hardware import INSTRUCTIONS
from .packing import packed, second_format, second_product
from .tables import Table, table_of
from .tiling import Tiling

THREADS = 256
SAMPLED = PAIR  # the statistics' place among the sides
_MOST_VARIABLES = 2000  # a kernel's arguments take 32,764 bytes at most


class Store(NamedTuple):
    """A vector of a point, with the call that writes its feature `start + k`; {} stands for the output's number."""

    node: Node
    call: str
    start: int


class Output(NamedTuple):
    axes: int
    line_bytes: int
    stores: tuple[Store, ...]


class Side(NamedTuple):
    lanes: int  # that share a point; 0 if there is nothing to write
    tile: int  # the points are padded to a multiple of this
    variables: tuple[int, ...]  # if any of these has batches, the side has


@dataclass(frozen=True)
class Preparation:
    variables: tuple[Node, ...]
    outputs: tuple[Output, ...]  # the first holds the statistics
    operands: tuple[Output | Node | None, ...]  # of the kernel over the pairs; a variable serves as it lies
    sides: tuple[Side, ...]  # by their axes, and then SAMPLED
    statistics: Table
    levels: tuple[tuple[Node, ...], ...]  # the statistics, each after those that it needs
    scrambles: bool  # whether the columns are in the order of a search (kernels/order.cuh)
    changed: int | None = None  # if only what this variable enters is written

    def writes(self, node: Node) -> bool:
        return self.changed is None or any(each.data[0] == self.changed for each in variables(node))

    def stores(self, axes: int) -> list[tuple[int, Store]]:
        """With the numbers of their outputs."""
        own = [(number, output.stores) for number, output in enumerate(self.outputs) if output.axes == axes]
        return [(number, store) for number, stores in own for store in stores if self.writes(store.node)]


def preparation(plan: Plan, geometry: Geometry, real_bytes: int) -> Preparation:
    operands = [_tabulated(table, real_bytes) for tables in geometry.tables for table in tables]
    tiles = {PARAMETER: 1, ROW: 1, COLUMN: 1, SAMPLED: 1}
    if isinstance(geometry, Tiling):
        tiles |= {ROW: geometry.rows_per_group, COLUMN: geometry.columns}
        operands += _operands(plan, geometry) if plan.tiled else _packed(plan, geometry)
    outputs = list(dict.fromkeys(operand for operand in operands if isinstance(operand, Output)))
    roots = [store.node for output in outputs for store in output.stores]
    inputs = variables(*roots)
    if len(inputs) > _MOST_VARIABLES:
        raise ValueError(
            f"on a GPU a formula takes up to {_MOST_VARIABLES:,} tensors and numbers, not {len(inputs):,}: "
            "join them, and index their features"
        )

    depths: dict[Node, int] = {}
    for node in walk(roots):
        depths[node] = max((depths[arg] for arg in node.args), default=0) + (node.op in STATISTICS)
    sampled = [node for node in depths if node.op in STATISTICS]
    levels = (tuple(n for n in sampled if depths[n] == depth + 1) for depth in range(max(depths.values(), default=0)))
    statistics = table_of(sampled, PARAMETER, real_bytes)

    def side(axes: int) -> Side:
        nodes = sampled if axes == SAMPLED else [s.node for o in outputs if o.axes == axes for s in o.stores]
        needed = walk(nodes, is_statistic)
        # Up to 8 lanes add the features in one order, so a sum has the same bits whichever side computes it.
        most_lanes = 8 if axes or any(node.op == "sum" for node in needed) else 32
        lanes = power_of_two(max(node.size for node in needed), most_lanes) if nodes else 0
        return Side(lanes, tiles[axes], tuple(node.data[0] for node in variables(*nodes)))

    outputs.insert(0, Output(SAMPLED, statistics.width * real_bytes, ()))
    scrambles = isinstance(geometry, Tiling) and plan.reduction.kind == "smallest"
    sides = tuple(map(side, tiles))
    return Preparation(inputs, tuple(outputs), tuple(operands), sides, statistics, tuple(levels), scrambles)


def refreshing(whole: Preparation, changed: int) -> Preparation:
    """Its outputs lie where the whole preparation's do."""
    part = replace(whole, changed=changed)
    levels = (tuple(filter(part.writes, level)) for level in whole.levels)
    sides = (side if part.stores(axes) else side._replace(lanes=0) for axes, side in enumerate(whole.sides))
    return replace(part, levels=tuple(filter(None, levels)), sides=tuple(sides))


def is_statistic(node: Node) -> bool:
    return node.op in STATISTICS


def _tabulated(table: Table, real_bytes: int) -> Output | Node | None:
    if not table.inputs:
        return None
    if table.is_one_input and table.inputs[0].op == "variable":
        return table.inputs[0]
    order = {"Transposed": "_transposed", "Tiled": "_tiled"}.get(table.access, "")
    call = f"tabulate{order}<{{}}, {table.width}>"
    stores = tuple(Store(node, call, offset) for node, offset in zip(table.inputs, table.offsets, strict=True))
    return Output(table.inputs[0].axes, table.width * real_bytes, stores)


def _packed(plan: Plan, tiling: Tiling) -> list[Output | None]:
    """The rows, the columns, and a second product's factor."""
    form, planes, steps = plan.precision.format, plan.precision.planes, tiling.first_steps
    depth = INSTRUCTIONS[form].depth

    def side(axes: int, points: int, nodes: list[Node]) -> Output:
        call = f"pack<{{}}, {form}, {planes}, {points}, {steps[-1]}>"
        stores = (
            Store(pad(packed(node, plan.precision), 0, (end - first) * depth), call, first * depth)
            for node, first, end in zip(nodes, steps, steps[1:], strict=False)
        )
        return Output(axes, tiling.line_bytes, tuple(stores))

    factor = None
    if second := second_product(plan):
        call = f"pack_factor<{{}}, {second_format(plan)}, {planes}, {tiling.columns}, {tiling.chunk}, {tiling.chunks}>"
        store = Store(pad(second.packed, 0, tiling.chunk * tiling.chunks), call, 0)
        factor = Output(COLUMN, tiling.factor_bytes * tiling.block_chunks, (store,))
    return [
        side(ROW, tiling.rows_per_group, [product.left for product in plan.products]),
        side(COLUMN, tiling.columns, [product.right for product in plan.products]),
        factor,
    ]


def _operands(plan: Plan, tiling: Tiling) -> list[Output | None]:
    """Likewise for folds, with each operand in a plane of its own."""
    planes, steps, depth = plan.precision.planes, tiling.first_steps, INSTRUCTIONS[plan.precision.format].depth

    def side(axes: int, points: int, operands: list[tuple[Node, ...]]) -> Output:
        stores = (
            Store(
                spread(node, fold.features), f"pack<{{}}, plain, {planes}, {points}, {steps[-1]}, {n}>", first * depth
            )
            for fold, nodes, first in zip(plan.tiled, operands, steps, strict=False)
            for n, node in enumerate(nodes)
        )
        return Output(axes, tiling.line_bytes, tuple(stores))

    lefts, rights = [fold.left for fold in plan.tiled], [fold.right for fold in plan.tiled]
    return [side(ROW, tiling.rows_per_group, lefts), side(COLUMN, tiling.columns, rights), None]
