"""The CUDA source of the kernels that run before the pairs."""

from ...formulas.graph import COLUMN, PARAMETER, ROW, Node, walk
from .preparation import SAMPLED, Preparation, is_statistic
from .printer import Body
from .source import REALS


def preparation_source(preparation: Preparation, real_bytes: int) -> str:
    """Defines the kernels `sample0`, `sample1`, ..., one for each level of statistics, and `prepare`."""
    sampling = "".join(_sampling(number, level, preparation) for number, level in enumerate(preparation.levels))
    sides = "".join(_side(axes, preparation) for axes in (COLUMN, ROW, PARAMETER) if preparation.sides[axes].lanes)
    return f"""using real = {REALS[real_bytes]};
#include "prepare.cuh"

using Arguments = PrepareArguments<{len(preparation.outputs) + len(preparation.variables)}>;
{sampling}
extern "C" __global__ void prepare(const __grid_constant__ Arguments arguments) {{{sides}
}}
"""


def _body(roots: list[Node], preparation: Preparation, lanes: int) -> Body:
    needed = set(walk(roots, is_statistic))
    inputs = {node: len(preparation.outputs) + n for n, node in enumerate(preparation.variables) if node in needed}
    places = preparation.statistics.places("statistics") | {node: (f"input{n}", 0) for node, n in inputs.items()}
    body = Body(places, depth=2, lanes=lanes)
    for node, number in inputs.items():
        body.emit(f"const real* __restrict__ input{number} = point.variable({number}, {node.size}, {node.axes});")
    body.compute_scalars(roots)
    return body


def _sampling(number: int, level: tuple[Node, ...], preparation: Preparation) -> str:
    cases = []
    for node in level:
        body = _body(list(node.args), preparation, lanes=0)
        values = ", ".join(body.value(arg, "k") for arg in node.args)
        _, offset = preparation.statistics.places("")[node]
        body.emit(f"statistics[{offset} + k] = point.{node.op}({values});")
        cases.append(f"  if (k >= 0 && k < {node.size}) {{\n{body}\n  }}\n  k -= {node.size};\n")
    return f"""
extern "C" __global__ void sample{number}(const __grid_constant__ Arguments arguments) {{
  const Sample<Arguments> point(arguments, {sum(node.size for node in level)});
  if (point.batch >= arguments.sides[{SAMPLED}].batches) return;
  real* statistics = point.statistics();
  int k = point.feature;
{"".join(cases)}}}
"""


def _side(axes: int, preparation: Preparation) -> str:
    lanes, stores = preparation.sides[axes].lanes, preparation.stores(axes)
    body = _body([store.node for _, store in stores], preparation, lanes)
    for number, (node, call, start) in stores:
        for k in body.shares(node.size):
            body.emit(f"point.{call.format(number)}({start} + {k}, {body.value(node, k)});")
    return f"""
  if (blockIdx.x >= arguments.sides[{axes}].first_block) {{
    const Point<Arguments, {axes}, {lanes}, {int(preparation.scrambles and axes == COLUMN)}> point(arguments);
    const real* __restrict__ statistics = point.statistics();
    const int lane = threadIdx.x % {lanes};
{body}
    return;
  }}"""
