"""Formulas as the CUDA structs that the kernels call."""

from ...formulas.analysis.lowering import lowered_summands
from ...formulas.analysis.plan import Plan
from ...formulas.graph import COLUMN, ROW, Node, fold, substitute, supplied
from .printer import Body
from .tables import Tables
from .tiling import Tiling

_REPAIR_REGISTERS = 104  # for a repair's loads in flight, and the rows that are held meanwhile


def formula(name: str, roots: tuple[Node, ...], tables: Tables, chunk: int) -> str:
    """`roots` are the value, the weight, and any tests that make the function return false if one is 0."""
    rows, columns, parameters = tables
    body = Body(tables.places, depth=2, unrolls_fully=tables.holds_vectors)
    body.compute_scalars(roots)
    value, weight, *tests = roots
    _assign(body, "out.values", value, chunk)
    _assign(body, "out.weights", weight, chunk)
    result = " & ".join(f"({body.value(test, '0')} != 0)" for test in tests) or "true"
    return f"""struct {name} {{
  using Row = {rows.access}<{rows.width}>;
  using Parameters = {parameters.access}<{parameters.width}>;
  static constexpr int ROW_WIDTH = {rows.width}, COLUMN_WIDTH = {columns.width};

  template <class R, class C, class P, class Out>
  static INLINE bool evaluate(const R& row, const C& column, const P& parameter, const real* given, int first,
                              Out& out) {{
{body}
    return {result};
  }}
}};"""


def repaired_folds(tiling: Tiling, real_bytes: int) -> str:
    """Each fold, for one row against a unit of columns."""
    repair = tiling.repair
    rows, columns, parameters = repair.tables
    places, copies = rows.places("row") | parameters.places("parameter"), []
    for number in range(repair.unit):
        own = {node: supplied(f"column {number}", n, COLUMN, node.size) for n, node in enumerate(columns.inputs)}
        places |= {own[node]: place for node, place in columns.places(f"columns[{number}]").items()}
        copies.append(substitute(repair.folds, own))
    rounds = max((_REPAIR_REGISTERS - tiling.held_registers) // (4 * (repair.unit + 1)), 2)
    body = Body(places, depth=2, lanes=repair.lanes, piece=16 // real_bytes, unrolled_rounds=rounds)
    for index, folds in enumerate(zip(*copies, strict=True)):
        body.emit(f"out[{index}] = {body.scatter(folds)};")
    ordered = Body(repair.tables.places, depth=2)
    for index, node in enumerate(repair.folds if repair.tests or tiling.retakes else ()):
        ordered.compute_scalars([node])
        ordered.emit(f"out[{index}] = {ordered.value(node, '0')};")
    return f"""struct FoldFormula {{
  static constexpr int COUNT = {len(repair.folds)}, LANES = {repair.lanes}, UNIT = {repair.unit};
  static constexpr int ROW_WIDTH = {rows.width}, COLUMN_WIDTH = {columns.width};

  static INLINE void evaluate(SharedLine row, const SharedLine* columns, SharedLine parameter, int lane, real* out) {{
{body}
  }}
  static INLINE void in_order(Pieces row, Pieces column, Pieces parameter, real* out) {{
{ordered}
  }}
}};"""


def _assign(body: Body, array: str, term: Node, chunk: int) -> None:
    """A scalar, or the chunk of a vector that starts at feature `first`."""
    if term.size == 1:
        body.emit(f"{array}[0] = {body.value(term, '0')};")
        return
    with body.loop(chunk, unrolled=True) as c:
        feature = f"((first / 4u + {c} / 4) * 4 + {c} % 4)" if chunk % 4 == 0 else f"(first + {c})"  # whole loads
        if term.size % (4 * chunk) and term.size != chunk:  # the last feature is repeated into the output's padding
            feature = f"min(first + {c}, {term.size - 1})"
        body.emit(f"{array}[{c}] = {body.value(term, feature)};")


def tiled_folds(plan: Plan, real_bytes: int) -> str:
    """What kernels/fma.cuh takes in the place of an instruction."""
    members = []
    for number, ((op, features, _, left, right), summand) in enumerate(
        zip(plan.tiled, lowered_summands(plan, real_bytes), strict=True)
    ):
        places = {supplied("left", n, ROW): ("row", n) for n in range(len(left))}
        body = Body(places | {supplied("right", n, COLUMN): ("column", n) for n in range(len(right))}, depth=2)
        body.add("state", fold(op, summand), "0", "0")
        members.append(f"""
  static INLINE constexpr int features(Number<{number}>) {{ return {features}; }}
  static INLINE constexpr bool is_sum(Number<{number}>) {{ return {op == "sum":d}; }}
  static INLINE real start(Number<{number}>) {{ return fold::{op}{{}}.result(); }}
  static INLINE real add(Number<{number}>, real before, const real* row, const real* column) {{
    fold::{op} state{{before}};
{body}
    return state.result();
  }}""")
    return f"struct FirstMma {{\n  using Accumulator = real;{''.join(members)}\n}};"
