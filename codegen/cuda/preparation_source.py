"""The CUDA source of the kernels that run before the pairs."""

from ...formulas.graph import COLUMN, PARAMETER, ROW, Node, walk
from ..indices import Index
from ..loop_lowering import Lowering, Place, Sharing
from .preparation import SAMPLED, VISITING, FactorLayout, Layout, PackedLayout, Preparation, TableLayout, is_statistic
from .printer import REALS, Printer, instance

_TABULATORS = {"InPlace": "tabulate", "Transposed": "tabulate_transposed", "Tiled": "tabulate_tiled"}
_VISITING_LANES = 8  # the lanes that share a row on a visit, as in kernels/visits.cuh
_VISITING_ROUNDS = 24  # a visit unrolls so many rounds of features, since few other warps hide its loads


def preparation_source(preparation: Preparation, real_bytes: int) -> str:
    """Source for the kernels `sample0`, `sample1`, ..., one for each level of statistics, and `prepare`."""
    sampling = "".join(_sampling(number, level, preparation) for number, level in enumerate(preparation.levels))
    sides = "".join(_side(axes, preparation) for axes in (COLUMN, ROW, PARAMETER) if preparation.sides[axes].lanes)
    return f"""using real = {REALS[real_bytes]};
{padding(preparation.pads_steps)}#include "prepare.cuh"

using Arguments = PrepareArguments<{arrays(preparation)}>;
{sampling}
extern "C" __global__ void prepare(const __grid_constant__ Arguments arguments) {{
  if (is_needless(arguments)) return;{sides}
}}
"""


def padding(pads_steps: bool) -> str:
    """The line that tells kernels/formats.cuh how a plane is laid out."""
    return f"constexpr bool PADS_STEPS = {str(pads_steps).lower()};\n"


def arrays(preparation: Preparation) -> int:
    return len(preparation.outputs) + len(preparation.variables)


def visiting_rows(preparation: Preparation) -> str:
    """The struct by which a kernel over cells prepares a row about a cell's centre (kernels/visits.cuh)."""
    return f"""struct VisitingRows {{
  using Row = Point<PrepareArguments<{arrays(preparation)}>, VISITING, {_VISITING_LANES}, BY_CELLS>;
  static INLINE void prepare(const Row& point) {{
{_point(VISITING, _VISITING_LANES, preparation)}
  }}
}};"""


def _lowering(
    roots: list[Node], axes: int, preparation: Preparation, sharing: Sharing | None = None
) -> tuple[Lowering, str]:
    """A lowering that has computed the roots' scalars, and the lines that declare the arrays which it reads."""
    resting = preparation.resting if axes == VISITING else {}
    needed = set(walk(roots, stop=lambda node: is_statistic(node) or node in resting))
    numbers = {node: preparation.outputs.index(output) for node, output in resting.items()}
    numbers |= {node: n for n, node in enumerate(preparation.variables, len(preparation.outputs)) if node in needed}
    places = preparation.statistics.places("statistics")
    inputs = ""
    for node, n in numbers.items():
        places[node] = Place(f"input{n}")
        method = "tabulated" if node in resting else "variable"
        inputs += f"    const Constant input{n}{{point.{method}({n}, {node.size}, {node.axes})}};\n"
    lowering = Lowering(places, sharing=sharing)
    lowering.compute_shared(roots)
    return lowering, inputs


def _sampling(number: int, level: tuple[Node, ...], preparation: Preparation) -> str:
    """The kernel for one level of statistics, in which each warp takes one feature k of one statistic."""
    cases = []
    for node in level:
        lowering, inputs = _lowering(list(node.args), SAMPLED, preparation)
        values = Printer().values(lowering.value(arg, Index("leaf", "k")) for arg in node.args)
        cases.append(f"""  if (k >= 0 && k < {node.size}) {{
    const auto point = sample.pair({str(node.op == "median").lower()});
    const real* statistics = point.statistics();
{inputs}{Printer().body(lowering.statements)}
    sample.statistics(sample.line)[{lowering.places[node].offset} + k] = sample.{node.op}({values});
  }}
  k -= {node.size};
""")
    kind = instance("Sample", "Arguments", preparation.statistics_lines, preparation.statistics.width)
    return f"""
extern "C" __global__ void sample{number}(const __grid_constant__ Arguments arguments) {{
  const {kind} sample(arguments, {sum(node.size for node in level)});
  if (sample.batch >= arguments.sides[{SAMPLED}].batches || is_needless(arguments)) return;
  int k = sample.feature;
{"".join(cases)}}}
"""


def _side(axes: int, preparation: Preparation) -> str:
    """The branch of `prepare` whose blocks take the parameters, the rows or the columns."""
    lanes, numbering = preparation.sides[axes].lanes, preparation.numbering
    if axes == PARAMETER or (axes, numbering) == (ROW, "PERMUTED"):
        numbering = "AS_GIVEN"
    return f"""
  if (blockIdx.x >= arguments.sides[{axes}].first_block) {{
    const Point<Arguments, {axes}, {lanes}, {numbering}> point(arguments);
{_point(axes, lanes, preparation)}
    return;
  }}"""


def _point(axes: int, lanes: int, preparation: Preparation) -> str:
    """The statements that write all of one side's outputs for `point`."""
    stores = preparation.stores(axes)
    sharing = Sharing(lanes, unrolled_rounds=_VISITING_ROUNDS) if axes == VISITING else Sharing(lanes)
    lowering, inputs = _lowering([store.node for _, store in stores], axes, preparation, sharing)
    writers: dict[str, str] = {}
    for output, store in stores:
        array = f"output{len(writers)}"
        writers[array] = _writer(output, store.layout)
        lowering.store(store.node, Place(array, store.start))
    return f"""    const Constant statistics{{point.statistics({preparation.statistics.width})}};
    const int lane = threadIdx.x % {lanes};
{inputs}{Printer(writers).body(lowering.statements)}"""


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
