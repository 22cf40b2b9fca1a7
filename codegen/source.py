"""The CUDA source of a plan: its constants, its formula and its entry points. The rest is in kernels/*.cuh."""

import textwrap
from functools import cache
from importlib.resources import files

from ..formulas.graph import Node
from ..formulas.plan import Plan
from ..formulas.text import describe
from .estimates import from_packed
from .geometry import Geometry, WmmaGeometry
from .instructions import INSTRUCTIONS, wrapper
from .printer import Body
from .tables import Tables

REALS = {4: "float", 8: "double"}
_STATES = {"sum": "Sum", "exp_sum": "ExpSum", "smallest": "Smallest"}


@cache
def headers() -> dict[str, str]:
    entries = sorted(files(f"{__package__}.kernels").iterdir(), key=lambda entry: entry.name)
    return {entry.name: entry.read_text(encoding="utf-8") for entry in entries if entry.name.endswith(".cuh")}


def source(plan: Plan, geometry: Geometry, real_bytes: int) -> str:
    """Defines the kernel `reduce`."""
    reduction, is_wmma = plan.reduction, isinstance(geometry, WmmaGeometry)
    title = f"{reduction.kind} over j of {describe(reduction.value)}, with weight {describe(reduction.weight)}"
    comment = textwrap.fill(title, 120, initial_indent="// ", subsequent_indent="// ")
    real, header = REALS[real_bytes], "wmma" if is_wmma else "direct"
    values, weights = (1 if term.size == 1 else geometry.chunk for term in reduction.terms)
    exact = _formula("ExactFormula", reduction.terms, geometry.exact, geometry.chunk)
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
    estimate = _formula("EstimateFormula", from_packed(plan), geometry.estimate, geometry.chunk)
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

extern "C" __global__ __launch_bounds__(Config::THREADS, 1) void reduce(const WmmaArguments arguments) {{
  WmmaBlock<WmmaConfig>(arguments).reduce();
}}"""


def _formula(name: str, roots: tuple[Node, ...], tables: Tables, chunk: int) -> str:
    """`roots` are the value, the weight, and any tests that make the function return false if one is 0."""
    rows, columns, parameters = tables
    places = rows.places("row") | columns.places("column") | parameters.places("parameter")
    body = Body(places, depth=2, unrolls_fully=tables.holds_vectors)
    body.compute_scalars(roots)
    value, weight, *tests = roots
    _assign(body, "out.values", value, chunk)
    _assign(body, "out.weights", weight, chunk)
    result = " & ".join(f"({body.value(test, '0')} != 0)" for test in tests) or "true"
    return f"""struct {name} {{
  using Row = {rows.access}<{rows.width}>;
  using Parameters = {parameters.access}<{parameters.width}>;
  static constexpr int COLUMN_WIDTH = {columns.width};

  template <class Column>
  static INLINE bool evaluate(const Row& row, const Column& column, const Parameters& parameter, const real* dot,
                              int first, PairTerms& out) {{
{body}
    return {result};
  }}
}};"""


def _assign(body: Body, array: str, term: Node, chunk: int) -> None:
    """A scalar, or the chunk of a vector that starts at feature `first`."""
    if term.size == 1:
        body.emit(f"{array}[0] = {body.value(term, '0')};")
        return
    with body.loop(chunk, unrolled=True) as c:
        feature = c if chunk == term.size else f"(first + {c})"
        if term.size % chunk:  # the last chunk repeats the last feature, into the output's padding
            feature = f"min({feature}, {term.size - 1})"
        body.emit(f"{array}[{c}] = {body.value(term, feature)};")


def _constants(**values: int) -> str:
    return "\n".join(
        f"  static constexpr {type(value).__name__} {name} = {str(value).lower()};" for name, value in values.items()
    )
