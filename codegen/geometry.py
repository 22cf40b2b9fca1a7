"""The shape of a kernel's tiles, chosen from the plan and the GPU. Row and column counts play no part."""

from dataclasses import dataclass
from itertools import accumulate, product

from ..formulas.graph import Node
from ..formulas.plan import Plan, per_pair
from ..formulas.reductions import Reduction
from .estimates import from_packed
from .gpus import Gpu
from .instructions import INSTRUCTIONS, STEP_BYTES
from .tables import Tables, arrange, in_place

# A thread has 255 registers. These shares of them leave room for addresses, fragments in flight and the formula.
_CHUNK_REGISTERS = 68  # a softmax over 64 features, and its mass, are one chunk
_REGISTERS = 200  # for the rows' inputs and states, and fragments
_FRAGMENT_REGISTERS = 160
_WMMA_ROW_REGISTERS = 72
_LOADS_IN_FLIGHT = 32  # for a row that is not held

_UNROLLED_OPERATIONS = 512  # per pass of the loop over columns: more only lengthens the compilation
_STAGED_LINE_BYTES = 1024  # longer lines of columns are read through the first-level cache
_DIRECT_STAGE_BYTES = 16384
_STREAMED_LINE_BYTES = 128
_STRIP = 16
_SYSTEM_SHARED_BYTES = 1024  # that each block takes besides its own
_MODES = (True, 2), (True, 1), (False, 1)  # whether the rows stay in registers, and how many a thread has

# Steps summed in the truncating accumulator, by the number of planes. On clusters whose pairs lie just above the
# limit of repair, a Gaussian product's error was 1.1e-5 with groups of 4 split steps, and 4.9e-6 with 2 (H200).
_GROUP = {1: 8, 2: 2}


@dataclass(frozen=True)
class Geometry:
    """A block of `threads` threads, each with `rows` rows, walks over tiles of `columns` columns."""

    threads: int
    rows: int
    columns: int
    unroll: int
    chunk: int  # features of the result that one block computes
    chunks: int
    stages_columns: bool
    shared_bytes: int
    exact: Tables

    @property
    def block_rows(self) -> int:
        return self.threads * self.rows

    @property
    def tables(self) -> tuple[Tables, ...]:
        """In the order of the kernel's arguments."""
        return (self.exact,)


@dataclass(frozen=True)
class WmmaGeometry(Geometry):
    estimate: Tables
    first_steps: tuple[int, ...]  # where each product starts in a packed line, and where the last one ends
    stage_steps: int
    is_resident: bool
    group: int
    padding: int
    line_bytes: int

    @property
    def tables(self) -> tuple[Tables, ...]:
        return self.exact, self.estimate


def direct(plan: Plan, real_bytes: int) -> Geometry:
    terms = plan.reduction.terms
    line, staged = _column_line(terms, real_bytes)
    chunk, chunks, state = _chunks(plan.reduction, real_bytes, staged)
    tables = arrange(terms, real_bytes, _REGISTERS - state, chunks > 1)
    # A thread's rows share each load of a column.
    per_row = state + tables.rows.width * real_bytes // 4
    rows = _power_of_two(min(64 // per_row, _UNROLLED_OPERATIONS // _operations(terms, chunk)), 4)
    columns = _power_of_two(_DIRECT_STAGE_BYTES // max(line, 1), 256) if staged else 256
    unroll = _power_of_two(_UNROLLED_OPERATIONS // (rows * _operations(terms, chunk)), 4)
    return Geometry(128, rows, columns, unroll, chunk, chunks, staged, staged * columns * line, tables)


def wmma(plan: Plan, real_bytes: int, gpu: Gpu) -> WmmaGeometry:
    """The best candidate that fits in shared memory; or, with fewer columns, one of which two blocks fit.

    On an H200, from D = 16 to 784, two blocks of four warps ran between 3% slower and 10% faster than one of eight.
    """
    fitting = [c for c in wmma_candidates(plan, real_bytes) if c.shared_bytes <= gpu.shared_bytes]
    best = fitting[0]
    alike = (c for c in fitting if (c.is_resident, c.rows, c.threads) == (best.is_resident, best.rows, best.threads))
    return next((c for c in alike if 2 * c.shared_bytes + _SYSTEM_SHARED_BYTES <= gpu.shared_bytes), best)


def wmma_candidates(plan: Plan, real_bytes: int) -> list[WmmaGeometry]:
    """Every shape that fits in the registers, best first."""
    instruction, planes, roots = INSTRUCTIONS[plan.precision.format], plan.precision.planes, from_packed(plan)
    table_line, staged = _column_line(roots, real_bytes)
    chunk, chunks, state = _chunks(plan.reduction, real_bytes, staged)
    estimate = arrange(roots, real_bytes, _WMMA_ROW_REGISTERS, chunks > 1)
    exact = in_place(plan.reduction.terms, real_bytes)
    per_row = state + (estimate.rows.width * real_bytes // 4 if estimate.rows.access == "Held" else _LOADS_IN_FLIGHT)
    step_bytes, padding = planes * STEP_BYTES, max(16, 4 * instruction.element_bytes)
    steps = [-(-p.left.size // instruction.depth) for p in plan.products]
    sums = len(steps) * instruction.accumulator_bytes  # bytes per pair

    candidates = []
    for threads, (is_resident, rows), columns in product((128, 64), _MODES, (128, 64, 32, 16)):
        stage_steps = sum(steps) if is_resident else _STREAMED_LINE_BYTES // step_bytes
        whole = 1 if is_resident else stage_steps
        first_steps = tuple(accumulate((-(-n // whole) * whole for n in steps), initial=0))
        fragments = (stage_steps * step_bytes + (0 if is_resident else columns * sums)) // 4
        fits = rows * fragments <= _FRAGMENT_REGISTERS and rows * (fragments + per_row) <= _REGISTERS
        if not fits and (is_resident or columns > _STRIP):  # the smallest streamed tile serves, even if it spills
            continue
        lines = columns + (0 if is_resident else threads * rows)
        stage = lines * (stage_steps * step_bytes + padding) + staged * columns * table_line
        shared_bytes = 2 * stage + threads // 32 * _STRIP * (32 * rows + 4) * sums
        unroll = _power_of_two(_UNROLLED_OPERATIONS // (rows * _operations(roots, chunk)), _STRIP)
        candidates.append(
            WmmaGeometry(
                *(threads, rows, columns, unroll, chunk, chunks, staged, shared_bytes, exact),
                estimate=estimate,
                first_steps=first_steps,
                stage_steps=stage_steps,
                is_resident=is_resident,
                group=_GROUP[planes],
                padding=padding,
                line_bytes=first_steps[-1] * step_bytes,
            )
        )
    return candidates


def _column_line(roots: tuple[Node, ...], real_bytes: int) -> tuple[int, bool]:
    """The bytes that the formula reads of a column, and whether they are staged in shared memory."""
    line = in_place(roots, real_bytes).columns.width * real_bytes
    return line, line <= _STAGED_LINE_BYTES


def _chunks(reduction: Reduction, real_bytes: int, staged: bool) -> tuple[int, int, int]:
    """The features in a chunk of the result, the number of chunks, and the registers of one row's state."""
    has_own_shifts = reduction.kind == "exp_sum" and reduction.value.size > 1
    registers = real_bytes // 4 * (4 if has_own_shifts or reduction.kind == "smallest" else 1)
    # Loads from global memory stay in flight for longer, and take as many registers again.
    chunks = -(-reduction.width * registers * (1 if staged else 2) // _CHUNK_REGISTERS)
    chunk = reduction.width if chunks == 1 else -(-reduction.width // (4 * chunks)) * 4  # keeps the loads aligned
    return chunk, -(-reduction.width // chunk), chunk * registers + 4


def _operations(roots: tuple[Node, ...], chunk: int) -> int:
    """Roughly, the instructions that one pair takes."""
    return 2 * chunk + sum(node.size for node in per_pair(roots))


def _power_of_two(most: int, limit: int) -> int:
    return 1 << max(min(most, limit), 1).bit_length() - 1
