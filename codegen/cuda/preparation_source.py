"""The CUDA source of the kernels that run before the pairs."""

from ...formulas.graph import COLUMN, PARAMETER, ROW, Node, walk
from ..loop_lowering import Lowering, Place, Sharing
from ..loops import Index
from .preparation import SAMPLED, FactorLayout, Layout, PackedLayout, Preparation, TableLayout, is_statistic
from .printer import Printer, instance
from .source import REALS

_TABULATORS = {"InPlace": "tabulate", "Transposed": "tabulate_transposed", "Tiled": "tabulate_tiled"}


def preparation_source(preparation: Preparation, real_bytes: int) -> str:
    """Source for the kernels `sample0`, `sample1`, ..., one for each level of statistics, and `prepare`."""
    sampling = "".join(_sampling(number, level, preparation) for number, level in enumerate(preparation.levels))
    sides = "".join(_side(axes, preparation) for axes in (COLUMN, ROW, PARAMETER) if preparation.sides[axes].lanes)
    return f"""using real = {REALS[real_bytes]};
#include "prepare.cuh"

using Arguments = PrepareArguments<{len(preparation.outputs) + len(preparation.variables)}>;
{sampling}
extern "C" __global__ void prepare(const __grid_constant__ Arguments arguments) {{{sides}
}}
"""


def _lowering(roots: list[Node], preparation: Preparation, sharing: Sharing | None = None) -> tuple[Lowering, str]:
    """A lowering that has computed the roots' scalars, and the lines that declare the variables which it reads."""
    needed = set(walk(roots, is_statistic))
    places = preparation.statistics.places("statistics")
    inputs = ""
    for n, node in enumerate(preparation.variables, start=len(preparation.outputs)):
        if node in needed:
            places[node] = Place(f"input{n}")
            inputs += f"    const real* __restrict__ input{n} = point.variable({n}, {node.size}, {node.axes});\n"
    lowering = Lowering(places, sharing=sharing)
    lowering.compute_scalars(roots)
    return lowering, inputs


def _sampling(number: int, level: tuple[Node, ...], preparation: Preparation) -> str:
    """The kernel for one level of statistics, in which each warp takes one feature k of one statistic."""
    cases = []
    for node in level:
        lowering, inputs = _lowering(list(node.args), preparation)
        values = Printer().values(lowering.value(arg, Index("leaf", "k")) for arg in node.args)
        cases.append(f"""  if (k >= 0 && k < {node.size}) {{
{inputs}{Printer().body(lowering.statements)}
    statistics[{lowering.places[node].offset} + k] = point.{node.op}({values});
  }}
  k -= {node.size};
""")
    return f"""
extern "C" __global__ void sample{number}(const __grid_constant__ Arguments arguments) {{
  const Sample<Arguments> point(arguments, {sum(node.size for node in level)});
  if (point.batch >= arguments.sides[{SAMPLED}].batches) return;
  real* statistics = point.statistics();
  int k = point.feature;
{"".join(cases)}}}
"""


def _side(axes: int, preparation: Preparation) -> str:
    """The branch of `prepare` whose blocks take the parameters, the rows or the columns."""
    lanes = preparation.sides[axes].lanes
    stores = preparation.stores(axes)
    lowering, inputs = _lowering([store.node for _, store in stores], preparation, Sharing(lanes))
    writers: dict[str, str] = {}
    for output, store in stores:
        array = f"output{len(writers)}"
        writers[array] = _writer(output, store.layout)
        lowering.store(store.node, Place(array, store.start))
    return f"""
  if (blockIdx.x >= arguments.sides[{axes}].first_block) {{
    const Point<Arguments, {axes}, {lanes}, {int(preparation.permutes and axes == COLUMN)}> point(arguments);
    const real* __restrict__ statistics = point.statistics();
    const int lane = threadIdx.x % {lanes};
{inputs}{Printer(writers).body(lowering.statements)}
    return;
  }}"""


def _writer(output: int, layout: Layout) -> str:
    """The method of `Point` (kernels/prepare.cuh) that writes one feature in this layout."""
    match layout:
        case TableLayout(order, width):
            return instance(f"point.{_TABULATORS[order]}", output, width)
        case PackedLayout(form, planes, points, steps, plane):
            whole = output, form, planes, points, steps
            return instance("point.pack", *whole) if plane is None else instance("point.pack", *whole, plane)
        case FactorLayout(form, planes, columns, chunk, chunks):
            return instance("point.pack_factor", output, form, planes, columns, chunk, chunks)
