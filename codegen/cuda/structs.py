"""Formulas as the CUDA structs that the kernels call. Each function's body is lowered to the loop IR and rendered."""

from itertools import product

from ...formulas.analysis.lowering import lowered_summands
from ...formulas.analysis.plan import Plan, per_pair
from ...formulas.graph import COLUMN, FOLDS, ONE, PAIR, ROW, ZERO, Node, fold, substitute, supplied
from ..indices import SCALAR, Index
from ..loop_lowering import Lowering, Place, Sharing
from ..loops import Accumulator, Address
from ..statements import rolled, written_out
from .printer import Printer
from .segments import SegmentPrinter
from .tables import PIECE_BYTES, Tables
from .tiling import Tiling
from .two_phase import TwoPhase

_LONGEST_RARE = 768  # operations: a longer formula that seldom runs keeps its loops rolled, to compile quickly
_REPAIR_REGISTERS = 104  # a thread's budget for a repair's loads in flight, and for the packed rows that it holds


def formula(
    name: str,
    roots: tuple[Node, ...],
    tables: Tables,
    chunk: int,
    given: dict[Node, Place] | None = None,
    is_rare: bool = False,
) -> str:
    """A struct whose `evaluate` gives one pair's value and weight, for the chunk of features that starts at `first`.

    `roots` are the value, the weight, and any number of tests. The function returns false if a test is 0.
    `given` has the places of what a first phase has computed, and with it `first` counts chunks instead of features.
    A long formula that `is_rare` keeps its loops rolled, so that it compiles quickly.
    """
    rows, columns, parameters = tables
    value, weight, *tests = roots
    lowering = Lowering(tables.places | (given or {}), unrolls_fully=tables.holds_vectors)
    lowering.compute_shared(roots, share=min(chunk / max(value.size, weight.size), 1))
    first = Index("leaf", "first") * (chunk if given else 1)
    for term, array in ((value, "out.values"), (weight, "out.weights")):
        lowering.store_chunk(term, array, first, chunk)
    printer = SegmentPrinter()

    def condition(test: Node) -> str:
        """A choice between tests is written as logic, which the compiler keeps in predicates."""
        if test.op == "where" and test.axes == PAIR and (test.args[1] is ONE or test.args[2] is ZERO):
            first, yes, no = test.args
            return f"({condition(first)} {f'| {condition(no)}' if yes is ONE else f'& {condition(yes)}'})"
        return f"({printer.value(lowering.value(test))} != 0)"

    result = " & ".join(map(condition, tests)) or "true"
    statements = lowering.statements
    statements = rolled(statements) if is_rare and written_out(statements) > _LONGEST_RARE else statements
    return f"""struct {name} {{
  using Row = {rows.access}<{rows.width}>;
  using Parameters = {parameters.access}<{parameters.width}>;
  static constexpr int ROW_WIDTH = {rows.width}, COLUMN_WIDTH = {columns.width};

  template <class R, class C, class P, class Out>
  static INLINE bool evaluate(const R& row, const C& column, const P& parameter, const real* given, int first,
                              Out& out) {{
{printer.body(statements) if tests else printer.routine(statements)}
    return {result};
  }}
}};"""


def first_phase(shape: TwoPhase) -> str:
    """The struct that writes what some pairs share (kernels/two_phase.cuh). They take each fold in one loop."""
    tables = shape.exact
    pairs = [*product(range(shape.rows), range(shape.first_batch))]
    nodes = per_pair(tuple(shape.shared))
    places = tables.parameters.places("parameter")
    copies = []  # for each pair, its own copy of every node
    for r, k in pairs:
        own = tables.rows.places(f"rows[{r}]") | tables.columns.places(f"columns[{k}]")
        leaves = {node: supplied(place.array, place.offset, node.axes, node.size) for node, place in own.items()}
        places |= {leaves[node]: place for node, place in own.items()}
        copies.append(dict(zip(nodes, substitute(nodes, leaves), strict=True)))
    lowering = Lowering(places)
    for node in nodes:
        if node.op in FOLDS and len(pairs) > 1:
            lowering.compute_together([copy[node] for copy in copies])
    for (r, k), copy in zip(pairs, copies, strict=True):
        lowering.compute_with(map(copy.__getitem__, shape.shared), {copy[node] for node in shape.stored})
        for node, (_, offset) in shape.shared.items():
            lowering.store(copy[node], Place("out", (k * shape.rows + r) * 32 * shape.line + offset))
    return f"""struct FirstPhase {{
  template <class R, class P>
  static INLINE void evaluate(const R* rows, const Pieces* columns, const P& parameter, real* out) {{
{Printer().body(lowering.statements)}
  }}
}};"""


def repaired_folds(tiling: Tiling, real_bytes: int) -> str:
    """The struct that computes the folds of flagged pairs (kernels/repair.cuh).

    In `evaluate`, several lanes share the features of one row against a unit of columns. In `in_order`, one thread
    takes one pair, and adds its features in the order that every other kernel does.
    """
    repair = tiling.repair
    rows, columns, parameters = repair.tables
    places = rows.places("row") | parameters.places("parameter")
    copies = []  # of the folds, for each column of the unit
    for number in range(repair.unit):
        own = {node: supplied(f"column {number}", n, COLUMN, node.size) for n, node in enumerate(columns.inputs)}
        places |= {own[node]: place for node, place in columns.places(f"columns[{number}]").items()}
        copies.append(substitute(repair.folds, own))
    rounds = max((_REPAIR_REGISTERS - tiling.held_registers) // (4 * (repair.unit + 1)), 2)
    shared = Lowering(places, sharing=Sharing(repair.lanes, piece=PIECE_BYTES // real_bytes, unrolled_rounds=rounds))
    for index, folds in enumerate(zip(*copies, strict=True)):
        shared.scatter(folds, Address("out", index))
    ordered = Lowering(repair.tables.places)
    for index, node in enumerate(repair.folds if repair.tests or tiling.retakes else ()):
        ordered.compute_shared([node])
        ordered.store_scalar(node, Address("out", index))
    return f"""struct FoldFormula {{
  static constexpr int COUNT = {len(repair.folds)}, LANES = {repair.lanes}, UNIT = {repair.unit};
  static constexpr int ROW_WIDTH = {rows.width}, COLUMN_WIDTH = {columns.width};

  static INLINE void evaluate(SharedLine row, const SharedLine* columns, SharedLine parameter, int lane, real* out) {{
{Printer().body(shared.statements)}
  }}
  static INLINE void in_order(Pieces row, Pieces column, Pieces parameter, real* out) {{
{Printer().body(ordered.statements)}
  }}
}};"""


def tiled_folds(plan: Plan, real_bytes: int) -> str:
    """The struct that stands for a tensor-core instruction in kernels/fma.cuh. Its `add` folds in one feature."""
    members = []
    for number, (tiled, summand) in enumerate(zip(plan.tiled, lowered_summands(plan, real_bytes), strict=True)):
        op = tiled.op
        places = {supplied("left", n, ROW): Place("row", n) for n in range(len(tiled.left))}
        places |= {supplied("right", n, COLUMN): Place("column", n) for n in range(len(tiled.right))}
        lowering = Lowering(places)
        lowering.update(Accumulator("state", op), fold(op, summand), feature=SCALAR, position=SCALAR)
        members.append(f"""
  static INLINE constexpr int features(Number<{number}>) {{ return {tiled.features}; }}
  static INLINE constexpr bool is_sum(Number<{number}>) {{ return {op == "sum":d}; }}
  static INLINE real start(Number<{number}>) {{ return fold::{op}{{}}.result(); }}
  static INLINE real add(Number<{number}>, real before, const real* row, const real* column) {{
    fold::{op} state{{before}};
{Printer().body(lowering.statements)}
    return state.result();
  }}""")
    return f"struct FirstMma : KnownLayout {{\n  using Accumulator = real;{''.join(members)}\n}};"


def constants_of(**values: float) -> str:
    """The lines that declare these values as a struct's constants."""
    return "\n".join(
        f"  static constexpr {type(value).__name__} {name} = {str(value).lower()};" for name, value in values.items()
    )
