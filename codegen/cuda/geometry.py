"""What the launch of any engine's kernel depends on, and the shapes of the kernels that take no tiles of products."""

from dataclasses import dataclass, field

from ...formulas.analysis.edges import beneath
from ...formulas.analysis.guards import plain_terms
from ...formulas.analysis.lowering import lowered, needs_guards, with_last_product_apart
from ...formulas.analysis.plan import Plan, per_pair
from ...formulas.graph import FOLDS, ONE, Node
from ...formulas.reductions import Reduction
from .tables import Tables, arrange, in_place, unpadded

MOST_ROWS = 4  # of a thread of `direct`

# A thread has 255 registers. These shares of them leave room for addresses and the formula.
_CHUNK_REGISTERS = 68  # a softmax over 64 features, and its mass, are one chunk
_REGISTERS = 200  # for the rows' inputs and states

_UNROLLED_OPERATIONS = 768  # per pass of the loop over columns: more only lengthens the compilation
_LONGEST_TWICE = 256  # nodes: a longer formula has only its guarded form, since both take 4 times as long to compile
_GUARDED_UPDATE = 8  # further operations, to add a guarded term to one feature of a state
_STAGED_LINE_BYTES = 1024  # longer lines of columns are read through the first-level cache
_STAGE_BYTES = 16384
_RANKING_BYTES = 32768  # a block's buffer for 2,048 float32 values; larger ones lie in global memory


@dataclass(frozen=True)
class Geometry:
    """A block has up to `thread_groups` groups of threads, each with rows of its own. A launch says how many.

    A group is one warp here, and a warpgroup of four warps in a `Tiling`.
    """

    engine: str
    thread_groups: int
    rows: int  # of a thread
    columns: int
    batch: int  # columns whose terms a thread has at once
    chunk: int  # features of the result that a thread computes
    chunks: int
    stages_columns: bool
    shared_bytes: int
    terms: tuple[Node, ...]  # the exact value and weight, as the kernel evaluates them
    exact: Tables
    is_guarded: bool = field(default=False, kw_only=True)  # whether what is not finite must be evaluated again
    # The guarded form of `terms`, if those lack their guards (formulas/analysis/guards.py). It reads the same tables.
    guarded: tuple[Node, ...] = field(default=(), kw_only=True)

    @property
    def has_weight(self) -> bool:
        return self.terms[1] is not ONE

    @property
    def rows_per_group(self) -> int:
        return 32 * self.rows

    @property
    def most_block_rows(self) -> int:
        return self.thread_groups * self.rows_per_group

    def threads(self, thread_groups: int) -> int:
        return 32 * thread_groups

    @property
    def block_chunks(self) -> int:
        """How many blocks share the features of a row."""
        return self.chunks

    @property
    def total_bytes(self) -> int | None:
        """Of a sum's total in the output; None for the size of the data's own type."""
        return 8

    @property
    def streamed_row_bytes(self) -> int:
        """What a block reads of each of its rows for every tile."""
        return 0

    @property
    def tables(self) -> tuple[Tables, ...]:
        """In the order of the kernel's arguments."""
        return (self.exact,)


def direct(plan: Plan, real_bytes: int, most_rows: int = MOST_ROWS) -> Geometry:
    kind = plan.reduction.kind
    terms = with_last_product_apart(lowered(plain_terms(plan.reduction), kind, real_bytes), kind)
    is_guarded = plan.is_guarded or needs_guards(terms)
    guarded = lowered(plan.terms, kind, real_bytes, is_guarded=True) if is_guarded else ()
    if guarded and not _pays_twice(terms, guarded, plan.reduction.width):
        terms, guarded = guarded, ()
    line = in_place(terms + guarded, real_bytes).columns.width * real_bytes
    staged = line <= _STAGED_LINE_BYTES
    # Loads from global memory stay in flight for longer, and take as many registers again.
    chunk, chunks, state = cut(plan.reduction, real_bytes, _CHUNK_REGISTERS // (1 if staged else 2))
    tables = arrange(terms + guarded, real_bytes, _REGISTERS - state - 4, chunks > 1)
    # A thread's rows share each load of a column.
    per_row, cost = state + 4 + tables.rows.width * real_bytes // 4, operations(terms, chunk)
    rows = power_of_two(min(64 // per_row, _UNROLLED_OPERATIONS // cost), most_rows)
    columns = power_of_two(_STAGE_BYTES // max(line, 1), 256) if staged else 256
    batch = power_of_two(min(_UNROLLED_OPERATIONS // (rows * cost), 64 // (rows * state)), 16)
    shape = 4, rows, columns, batch, chunk, chunks, staged, staged * columns * line
    return Geometry("direct", *shape, terms, tables, is_guarded=is_guarded, guarded=guarded)


def _pays_twice(terms: tuple[Node, ...], guarded: tuple[Node, ...], width: int) -> bool:
    """Whether a kernel gains from both forms of a formula. Beside long sums over features, the guards cost nothing."""
    is_cheap = operations(guarded, width) + _GUARDED_UPDATE * width < 1.05 * operations(terms, width)
    return len(per_pair(guarded)) <= _LONGEST_TWICE and not is_cheap


def ranking(kernel: str, plan: Plan, real_bytes: int) -> Geometry:
    """For kernels/rank.cuh and confirm.cuh, whose threads take single pairs."""
    terms = plan.terms
    rows, columns, parameters = in_place(terms, real_bytes)
    tables = Tables(unpadded(rows), unpadded(columns), parameters)
    return Geometry(kernel, 8, 1, 1, 1, 1, plan.reduction.width, False, _RANKING_BYTES, terms, tables)


def cut(reduction: Reduction, real_bytes: int, most_registers: int) -> tuple[int, int, int]:
    """The features in a chunk of the result, the number of chunks, and the registers of one row's state."""
    has_own_shifts = reduction.kind == "exp_sum" and reduction.value.size > 1
    registers = real_bytes // 4 * (4 if has_own_shifts or reduction.kind == "smallest" else 1)
    chunks = -(-reduction.width * registers // most_registers)
    chunk = reduction.width
    if chunks > 1:
        chunk = -(-reduction.width // chunks)
        chunk = -(-chunk // 4) * 4 if chunk > 2 else chunk  # keeps the loads aligned
    return chunk, -(-reduction.width // chunk), chunk * registers


def operations(roots: tuple[Node, ...], chunk: int) -> int:
    """Roughly, the arithmetic of one pair, for one chunk of the result."""
    nodes = [node for node in per_pair(roots) if node.op != "reciprocal"]
    folded = beneath(node for node in nodes if node.op in FOLDS or node.op == "collect")
    sizes = (node.size if node in folded else min(node.size, max(chunk, 1)) for node in nodes)
    return 2 * chunk + sum(size * (1 + (node.op == "fma")) for node, size in zip(nodes, sizes, strict=True))


def power_of_two(most: int, limit: int) -> int:
    return 1 << max(min(most, limit), 1).bit_length() - 1
