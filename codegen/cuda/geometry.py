"""How a kernel divides the pairs among its threads, and that choice for the direct and the ranking kernels."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from ...formulas.analysis.expansions import with_spreads_per_pair
from ...formulas.analysis.plan import Plan
from ...formulas.graph import ONE, Node
from ...formulas.reductions import Reduction
from ..terms import evaluated, instructions, power_of_two, with_vector_product_apart
from .tables import Tables, arrange, in_place, unpadded

MOST_ROWS = 4  # the most rows that a thread of `direct` takes
MOST_IN_HEAPS = 64  # the largest k whose values `direct` keeps in shared memory

# A thread has 255 registers. These shares of them leave room for addresses and the formula.
_CHUNK_REGISTERS = 68  # for one row's state: a softmax over 64 features, with its mass, is one chunk
_REGISTERS = 200  # for the rows' inputs and states together

_UNROLLED_OPERATIONS = 768  # in one iteration of the loop over columns: more only lengthens the compilation
_STAGED_LINE_BYTES = 1024  # longer lines of the columns' table skip shared memory, and are read through the L1 cache
_STAGE_BYTES = 16384  # the shared memory for one tile of columns
_WARP_STAGE_BYTES = 2048  # the same for a block of one warp, of which many share a multiprocessor
_RANKING_BYTES = 32768  # a block's buffer for 2,048 float32 values; larger ones lie in global memory


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """A block has up to `thread_groups` groups of threads, each with rows of its own. A launch says how many.

    A group is one warp here, and a warpgroup of four warps in a `Tiling`.
    """

    engine: str
    thread_groups: int
    rows: int  # the rows that a thread takes
    columns: int  # the width of a tile
    batch: int  # the columns whose terms a thread evaluates before it adds them to its state
    chunk: int  # the features of the result that a thread computes
    chunks: int
    stages_columns: bool  # whether a tile's part of the columns' table is copied to shared memory
    shared_bytes: int  # the most that a launch takes
    entry_bytes: int = 0  # the shared memory that a search needs for each of its k values
    most_kept: int = 0  # the largest k that `shared_bytes` has room for
    terms: tuple[Node, ...]  # the exact value and weight, as the kernel evaluates them
    exact: Tables  # the inputs of `terms` and `guarded`
    is_guarded: bool = False  # whether a term that is not finite must be evaluated again, with guards
    guarded: tuple[Node, ...] = ()  # on `direct`, the guarded form of `terms` if those lack their guards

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

    def launch_bytes(self, k: int) -> int:
        """The shared memory of a launch whose rows keep k values."""
        return self.shared_bytes - (self.most_kept - k) * self.entry_bytes

    @property
    def block_chunks(self) -> int:
        """How many blocks share the features of a row."""
        return self.chunks

    @property
    def total_bytes(self) -> int | None:
        """The size of each total that a sum writes out; None for the size of the data's own type."""
        return 8

    @property
    def streamed_row_bytes(self) -> int:
        """The bytes of each of its rows that a block reads again for every tile."""
        return 0

    @property
    def tables(self) -> dict[str, Tables]:
        """All the tables that the kernel reads, by their names in its arguments (arguments.py)."""
        return {"exact": self.exact}


def direct(plan: Plan, real_bytes: int, most_rows: int = MOST_ROWS) -> Geometry:
    """The geometry of kernels/direct.cuh, in which each thread evaluates the formula as written for a few rows."""
    forms = evaluated(plan, real_bytes, has_plain_forms=True)
    terms, guarded, is_guarded = with_vector_product_apart(forms, plan.reduction.kind)
    line = in_place(terms + guarded, real_bytes).columns.width * real_bytes
    staged = line <= _STAGED_LINE_BYTES
    # Loads from global memory stay in flight for longer, so they take half of the state's registers.
    chunk, chunks, state = cut(plan.reduction, real_bytes, _CHUNK_REGISTERS // (1 if staged else 2))
    tables = arrange(terms + guarded, real_bytes, _REGISTERS - state - 4, is_chunked=chunks > 1)
    # A thread's rows share each load of a column, so it takes as many as its registers and the code's size allow.
    per_row = state + 4 + tables.rows.width * real_bytes // 4
    cost = instructions(terms, chunk)
    rows = power_of_two(min(64 // per_row, _UNROLLED_OPERATIONS // cost), most_rows)
    columns = power_of_two(_STAGE_BYTES // max(line, 1), 256) if staged else 256
    return Geometry(
        engine="direct",
        thread_groups=4,
        rows=rows,
        columns=columns,
        batch=batch_of(rows, cost, state),
        chunk=chunk,
        chunks=chunks,
        stages_columns=staged,
        shared_bytes=columns * line if staged else 0,
        terms=terms,
        exact=tables,
        is_guarded=is_guarded,
        guarded=guarded,
    )


def batch_of(rows: int, cost: int, state: int) -> int:
    """`Geometry.batch`, for so many rows, `cost` instructions for a pair, and `state` registers for a row's state."""
    return power_of_two(min(_UNROLLED_OPERATIONS // (rows * cost), 64 // (rows * state)), 16)


@lru_cache(maxsize=1024)
def short_search(plan: Plan, real_bytes: int) -> Geometry | None:
    """The geometry of kernels/short_search.cuh. None if 32 columns would take too much shared memory."""
    whole = direct(plan, real_bytes, most_rows=1)
    line = whole.exact.columns.width * real_bytes
    if not whole.stages_columns or 32 * line > _STAGE_BYTES:
        return None
    columns = max(power_of_two(_WARP_STAGE_BYTES // max(line, 1), 256), 32)
    entry_bytes = 32 * (real_bytes + 4)
    return replace(
        whole,
        engine="short_search",
        thread_groups=1,
        batch=min(whole.batch, 8),  # batches of 16 columns are no faster
        columns=columns,
        shared_bytes=columns * line + 32 * 32 * real_bytes + MOST_IN_HEAPS * entry_bytes,  # a lane marks 32 values
        entry_bytes=entry_bytes,
        most_kept=MOST_IN_HEAPS,
    )


def ranking(kernel: str, plan: Plan, real_bytes: int) -> Geometry:
    """The geometry of kernels/rank.cuh and confirm.cuh, whose threads evaluate one candidate of a search at a time."""
    terms = with_spreads_per_pair(plan.terms)
    rows, columns, parameters = in_place(terms, real_bytes)
    return Geometry(
        engine=kernel,
        thread_groups=8,
        rows=1,
        columns=1,
        batch=1,
        chunk=1,
        chunks=plan.reduction.width,
        stages_columns=False,
        shared_bytes=_RANKING_BYTES,
        terms=terms,
        exact=Tables(unpadded(rows), unpadded(columns), parameters),
    )


class Cut(NamedTuple):
    chunk: int  # the features in each chunk
    chunks: int
    registers: int  # that one row's state takes, for one chunk


def cut(reduction: Reduction, real_bytes: int, most_registers: int) -> Cut:
    """Cuts the result's features into equal chunks, so that a row's state takes about `most_registers` at most."""
    has_own_shifts = reduction.kind == "exp_sum" and reduction.value.size > 1
    registers = real_bytes // 4 * (4 if has_own_shifts or reduction.kind == "smallest" else 1)
    chunks = -(-reduction.width * registers // most_registers)
    chunk = -(-reduction.width // chunks)
    if chunks > 1 and chunk > 2:
        chunk = -(-chunk // 4) * 4  # a multiple of four keeps the loads aligned
    return Cut(chunk, chunks=-(-reduction.width // chunk), registers=chunk * registers)
