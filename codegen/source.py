"""The CUDA source of a plan: its constants, its formula and its entry points. The rest is in kernels/*.cuh."""

import textwrap
from functools import cache
from importlib.resources import files

from ..formulas.plan import Plan
from ..formulas.text import describe
from .estimates import from_packed
from .geometry import Geometry, WmmaGeometry
from .instructions import INSTRUCTIONS, wrapper
from .printer import formula_struct

_STATES = {"sum": "Sum", "exp_sum": "ExpSum", "smallest": "Smallest"}


@cache
def headers() -> dict[str, str]:
    entries = sorted(files(f"{__package__}.kernels").iterdir(), key=lambda entry: entry.name)
    return {entry.name: entry.read_text(encoding="utf-8") for entry in entries if entry.name.endswith(".cuh")}


def source(plan: Plan, geometry: Geometry, real_bytes: int) -> str:
    """Defines the kernel `reduce`, and for the wmma engine also `pack`."""
    reduction, is_wmma = plan.reduction, isinstance(geometry, WmmaGeometry)
    title = f"{reduction.kind} over j of {describe(reduction.value)}, with weight {describe(reduction.weight)}"
    comment = textwrap.fill(title, 120, initial_indent="// ", subsequent_indent="// ")
    real, header = "double" if real_bytes == 8 else "float", "wmma" if is_wmma else "direct"
    values, weights = (1 if term.size == 1 else geometry.chunk for term in reduction.terms)
    exact = formula_struct("ExactFormula", reduction.terms, geometry.exact, geometry.chunk)
    state = _STATES[reduction.kind]
    constants = _constants(
        THREADS=geometry.threads,
        ROWS=geometry.rows,
        COLUMNS=geometry.columns,
        UNROLL=geometry.unroll,
        CHUNK=geometry.chunk,
        CHUNKS=geometry.chunks,
        VALUES=values,
        STAGES_COLUMNS=geometry.stages_columns,
        NAN_FIRST=reduction.nan_first,
    )
    engine = _wmma(plan, geometry) if isinstance(geometry, WmmaGeometry) else _DIRECT
    return f"""{comment}
using real = {real};
#include "{header}.cuh"

using PairTerms = Terms<{values}, {weights}>;

{exact}

struct Config {{
  using Terms = PairTerms;
  using Exact = ExactFormula;
  template <class C> using State = {state}<C>;
{constants}
}};

{engine}
"""


_DIRECT = """extern "C" __global__ __launch_bounds__(Config::THREADS) void reduce(const DirectArguments arguments) {
  reduce_directly<Config>(arguments);
}"""


def _wmma(plan: Plan, geometry: WmmaGeometry) -> str:
    instruction = wrapper(INSTRUCTIONS[plan.precision.format])
    estimate = formula_struct("EstimateFormula", from_packed(plan), geometry.estimate, geometry.chunk)
    products = "ResidentProducts" if geometry.is_resident else "StreamedProducts"
    *starts, steps = geometry.first_steps
    first_step = "".join(f"product == {index} ? {start} : " for index, start in enumerate(starts)) + "STEPS"
    constants = _constants(
        PRODUCTS=len(starts),
        PLANES=plan.precision.planes,
        STEPS=steps,
        STAGE_STEPS=geometry.stage_steps,
        GROUP=geometry.group,
        PADDING=geometry.padding,
        SHARED_BYTES=geometry.shared_bytes,
        IS_RESIDENT=geometry.is_resident,
    )
    return f"""{estimate}

{instruction}

struct WmmaConfig : Config {{
  using Mma = ::Mma;
  using Estimate = EstimateFormula;
  template <class C> using Products = {products}<C>;
{constants}
  static INLINE constexpr int first_step(int product) {{ return {first_step}; }}
}};

extern "C" __global__ void pack(const PackArguments arguments) {{ pack_points<WmmaConfig>(arguments); }}

extern "C" __global__ __launch_bounds__(Config::THREADS, 1) void reduce(const WmmaArguments arguments) {{
  WmmaBlock<WmmaConfig>(arguments).reduce();
}}"""


def _constants(**values: int) -> str:
    return "\n".join(
        f"  static constexpr {type(value).__name__} {name} = {str(value).lower()};" for name, value in values.items()
    )
