"""The kernels that run before the pairs (kernels/prepare.cuh): what each reads and writes, and their source."""

from dataclasses import dataclass

from ..formulas.graph import COLUMN, ONE, PARAMETER, ROW, Node, pad, walk
from ..formulas.plan import Plan
from .estimates import scale
from .geometry import Geometry, WmmaGeometry
from .instructions import INSTRUCTIONS
from .printer import Body
from .source import REALS
from .tables import Table, table_of

THREADS = 256
_MOST_VARIABLES = 240  # a kernel's arguments take 4,096 bytes at most


@dataclass(frozen=True)
class Side:
    """The kernel for the rows, or for the columns. It writes its tables, and then the packed lines if there are any."""

    name: str
    variables: tuple[Node, ...]
    tables: tuple[Table, ...]
    packed: tuple[Node, ...]  # this side of each product
    lanes: int


@dataclass(frozen=True)
class Preparation:
    sides: tuple[Side, ...]  # those that have anything to write
    parameters: Table  # what they need of the parameters, centres and balances included


def needs_no_copy(table: Table) -> bool:
    return not table.inputs or (table.is_one_input and table.inputs[0].op == "variable")


def preparation(plan: Plan, geometry: Geometry, real_bytes: int) -> Preparation:
    products = plan.products if isinstance(geometry, WmmaGeometry) else ()
    sides, needed = [], []
    for name, axes, tables, packed in (
        ("rows", ROW, [group.rows for group in geometry.tables], tuple(p.left for p in products)),
        ("columns", COLUMN, [group.columns for group in geometry.tables], tuple(p.right for p in products)),
    ):
        written = tuple(dict.fromkeys(table for table in tables if not needs_no_copy(table)))
        nodes = walk(_roots(written, packed), stop=lambda node: node.axes == PARAMETER)
        variables = tuple(node for node in nodes if node.op == "variable" and node.axes == axes)
        if len(variables) > _MOST_VARIABLES:
            raise ValueError(
                f"on a GPU a formula takes up to {_MOST_VARIABLES} tensors for each of i and j, not {len(variables)}: "
                "join them, and index their features"
            )
        if variables:
            widest = max(node.size for node in nodes)
            sides.append(Side(name, variables, written, packed, min(1 << (widest - 1).bit_length(), 32)))
            needed += [node for node in nodes if node.op != "constant"]
    return Preparation(tuple(sides), table_of(dict.fromkeys(needed), PARAMETER, real_bytes))


def source(preparation: Preparation, plan: Plan, geometry: Geometry, real_bytes: int) -> str:
    """Defines a kernel for each side, under its name."""
    kernels = "\n\n".join(_kernel(side, preparation.parameters, plan, geometry) for side in preparation.sides)
    return f'using real = {REALS[real_bytes]};\n#include "prepare.cuh"\n\n{kernels}\n'


def _roots(tables: tuple[Table, ...], packed: tuple[Node, ...]) -> list[Node]:
    return [*(node for table in tables for node in table.inputs), *(ONE / scale(node) for node in packed)]


def _kernel(side: Side, parameters: Table, plan: Plan, geometry: Geometry) -> str:
    arrays = {node: (f"input{index}", 0) for index, node in enumerate(side.variables)}
    body = Body(parameters.places("parameter") | arrays, depth=1, lanes=side.lanes)
    for index, node in enumerate(side.variables):
        body.emit(f"const real* input{index} = point.variable({index}, {node.size});")
    body.compute_scalars(_roots(side.tables, side.packed))
    for output, table in enumerate(side.tables):
        tabulate = f"point.tabulate<{output}, {table.width}, {str(table.access == 'Transposed').lower()}>"
        for node, offset in zip(table.inputs, table.offsets, strict=True):
            with body.loop(node.size, shared=True) as k:
                body.emit(f"{tabulate}({offset} + {k}, {body.value(node, k)});")
    if isinstance(geometry, WmmaGeometry):
        _pack(body, side, plan, geometry)
    struct, outputs = side.name.title(), len(side.tables) + bool(side.packed)
    return f"""struct {struct} {{
  static constexpr int LANES = {side.lanes}, OUTPUTS = {outputs}, VARIABLES = {len(side.variables)};
}};

extern "C" __global__ void {side.name}(const PrepareArguments<{struct}> arguments) {{
  const Point<{struct}> point(arguments);
  const real* parameter = point.parameters();
{body}
}}"""


def _pack(body: Body, side: Side, plan: Plan, geometry: WmmaGeometry) -> None:
    precision, steps = plan.precision, geometry.first_steps
    depth = INSTRUCTIONS[precision.format].depth
    pack = f"point.pack<{len(side.tables)}, {precision.format}, {precision.planes}, {geometry.line_bytes}>"
    for node, first, end in zip(side.packed, steps, steps[1:], strict=False):
        padded, gain = pad(node, 0, (end - first) * depth), body.value(ONE / scale(node), "0")
        with body.loop(padded.size, shared=True) as k:
            body.emit(f"{pack}({first * depth} + {k}, {body.value(padded, k)}, {gain});")
