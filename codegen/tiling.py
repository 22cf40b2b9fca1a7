"""The tiles of the tensor-core and `fma` engines: every shape that fits a GPU, and the choice among them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, product
from typing import NamedTuple

from ..formulas.graph import ONE, Node, pad
from ..formulas.plan import Plan
from .estimates import from_packed, second_product
from .geometry import Geometry, cut, lowered, operations, power_of_two
from .gpus import Gpu
from .instructions import INSTRUCTIONS
from .layouts import LAYER_ROWS, STEP_BYTES, TEAM_THREADS
from .repairs import Repair, repair
from .stages import Shared, two_slots
from .tables import Tables, arrange, in_place, tiled

# The registers of a thread and of the producer's, by the number of teams. A block has 65,536.
TEAM_REGISTERS = {2: (232, 40), 3: (160, 32), 4: (112, 32)}
_WARP_REGISTERS = 255
_BLACKWELL, _BLACKWELL_FOLD_REGISTERS = 100, 192  # from sm_100 on, NVRTC 13.5 spills the folds estimated at 200
_OTHER_REGISTERS = {"wgmma": 18, "wmma": 64, "fma": 40}  # addresses, counters and the formula's values
_ROW_REGISTERS = 12  # a row with more inputs reads them from global memory
_CHUNK_REGISTERS = 16
_HELD_FOLD_WORDS = 8  # a row's operands stay in registers if they take no more

_UNROLLED_OPERATIONS = 2400  # a thread's share of a tile is one run of code: more only lengthens the compilation
_SPECULATED_OPERATIONS = 20  # in a longer formula, the masks hardly count
_STAGED_LINE_BYTES = 512  # longer lines of the columns' table are read through the first-level cache
_SHORT_LINE_BYTES = 1024  # of a packed point: up to here, small stages cost no time, and leave more cache
_RESIDENT_LINE_BYTES = 512  # longer ones leave a warp of `wmma` too few registers for its tile
_MOST_SLOTS = 4
_QUEUE_ENTRY_BYTES = 12  # kernels/filter.cuh
_RING_BYTES = 72 * 1024  # what is left of the shared memory is the cache that repairs read through


class Shape(NamedTuple):
    teams: int
    layers: int  # of 64 rows in a team
    columns: int
    stage_steps: int  # 0 keeps the rows in registers, and all of a tile's steps in one stage
    group: int  # the steps of a split product that one accumulator takes; 0 for all
    width: int  # the most features of a second product that a block takes; 0 without one


@dataclass(frozen=True)
class Tiling(Geometry):
    shape: Shape
    estimates: tuple[Node, ...]
    operations: int  # of an estimate
    speculates: bool  # whether a tile is first tried without masks (kernels/narrow.cuh)
    estimate: Tables
    outer: Tables  # for the other sides of a second product
    repair: Repair
    shared: Shared
    first_steps: tuple[int, ...]  # where each product starts among the packed steps, and where the last one ends
    step_bytes: int
    factor_bytes: int  # of a column, in one block's chunks

    @property
    def team_rows(self) -> int:
        return LAYER_ROWS * self.shape.layers

    def threads(self, teams: int) -> int:
        return TEAM_THREADS * (teams + (self.engine == "wgmma"))

    @property
    def block_chunks(self) -> int:
        return self.chunks // 4 if self.factor_bytes else self.chunks

    @property
    def total_bytes(self) -> int | None:
        return None if self.factor_bytes else 8

    @property
    def second_columns(self) -> int:
        """Of a second product's instruction, which takes all of a block's features or half of them."""
        return 4 * self.chunk if self.chunk <= 20 else 2 * self.chunk

    @property
    def line_bytes(self) -> int:
        return self.first_steps[-1] * self.step_bytes

    @property
    def streamed_row_bytes(self) -> int:
        return self.line_bytes if self.shape.stage_steps else 0

    @property
    def held_registers(self) -> int:
        """Of a thread, for the packed rows."""
        return 0 if self.shape.stage_steps else self.line_bytes * self.shape.layers // 8

    @property
    def tables(self) -> tuple[Tables, ...]:
        return self.exact, self.estimate, self.outer, self.repair.tables


def choose(engine: str, plan: Plan, real_bytes: int, gpu: Gpu) -> Tiling:
    """The fewest passes over the pairs, and then the most warps that have a tile of some size."""

    def merit(tiling: Tiling) -> tuple[int, ...]:
        teams, layers, columns, stage_steps, group, width = tiling.shape
        if engine == "fma":  # a column's load serves more rows, and small blocks hide each other's barriers
            return -tiling.chunks, not stage_steps, layers * columns, layers, -teams, stage_steps
        if engine == "wmma":  # a warp loads every column itself, so it wants rows; several blocks share a processor
            is_resident, size = not stage_steps and tiling.line_bytes <= _RESIDENT_LINE_BYTES, layers * columns
            fit = -abs(size - 128), layers, -teams
            return -tiling.chunks, columns >= 32, is_resident, *fit, stage_steps, group or 8
        if plan.reduction.kind == "smallest":
            return columns >= 64, not stage_steps, columns, teams, layers, stage_steps
        is_resident = not stage_steps and (teams > 2 or width > 0)
        busy = teams * (columns if stage_steps or tiling.speculates else min(columns, 64))
        # Streamed rows are long, so repairs are dear, and short groups halve their limit.
        grouping = -group if stage_steps else group or 8
        stage = stage_steps if tiling.line_bytes > _SHORT_LINE_BYTES else -stage_steps
        return -tiling.chunks, columns >= 64, is_resident, -layers, busy, columns, stage, grouping

    return max(candidates(engine, plan, real_bytes, gpu), key=merit)


def candidates(engine: str, plan: Plan, real_bytes: int, gpu: Gpu) -> list[Tiling]:
    """The tilings that fit in shared memory and in the registers. If none does, the one that spills least."""
    tilings = (_tiling(engine, plan, real_bytes, gpu, shape) for shape in _shapes(engine, plan, real_bytes))
    fitting = [tiling for tiling in tilings if tiling.shared_bytes <= gpu.shared_bytes]

    def is_comfortable(tiling: Tiling) -> bool:
        most = TEAM_REGISTERS[tiling.teams][0] if engine == "wgmma" else _WARP_REGISTERS
        most = _BLACKWELL_FOLD_REGISTERS if engine == "fma" and gpu.capability >= _BLACKWELL else most
        pairs = tiling.rows * tiling.columns // 4
        is_short = (
            pairs * (tiling.operations + _fold_operations(plan, real_bytes)) <= _UNROLLED_OPERATIONS or pairs == 8
        )
        return is_short and registers(tiling, plan, real_bytes) <= most

    comfortable = [*filter(is_comfortable, fitting)]
    comfortable = comfortable or [min(fitting, key=lambda tiling: (registers(tiling, plan, real_bytes), tiling.teams))]
    largest = max(tiling.rows * tiling.columns for tiling in comfortable)
    return [tiling for tiling in comfortable if 4 * tiling.rows * tiling.columns >= largest]


def _steps(plan: Plan) -> list[int]:
    widths = [product.left.size for product in plan.products] + [fold.features for fold in plan.tiled]
    return [-(-width // INSTRUCTIONS[plan.precision.format].depth) for width in widths]


def _held_words(plan: Plan, real_bytes: int) -> int:
    """The operands of one row's folds."""
    return sum(fold.features * len(fold.left) for fold in plan.tiled) * real_bytes // 4


def _fold_operations(plan: Plan, real_bytes: int) -> int:
    """What one pair adds to the code: a piece of 16 bytes, or up to two where the rows are held."""
    most = (32 if _held_words(plan, real_bytes) <= _HELD_FOLD_WORDS else 16) // real_bytes
    return sum(min(fold.features, most) * operations((fold.summand,), 0) for fold in plan.tiled)


def _shapes(engine: str, plan: Plan, real_bytes: int) -> Iterator[Shape]:
    planes, longest = plan.precision.planes, max(_steps(plan))
    if engine == "fma":
        held = (0,) if _held_words(plan, real_bytes) <= _HELD_FOLD_WORDS else {1, max(4 // planes, 1)}
        yield from map(Shape._make, product((1, 2), (1, 2), (128, 64, 32, 16), held, [0], [0]))
        return
    # A search's bound allows for the accumulator's truncations.
    is_grouped = plan.precision.is_split and longest > 2 and plan.reduction.kind != "smallest"
    stages = (0,) if sum(_steps(plan)) * planes <= 8 else (0, 4 // planes, 8 // planes)
    groups = (0,) if not is_grouped else (2, 0) if longest <= 4 else (2, 4)
    size = plan.factor.right.size if plan.factor else 0
    widths = [width for width, smaller in ((128, 80), (80, 32), (32, 0)) if size > smaller] or [0]
    teams = TEAM_REGISTERS if engine == "wgmma" else (1, 2)
    for shape in map(Shape._make, product(teams, (1, 2), (128, 64, 32, 16), stages, groups, widths)):
        if not (is_grouped and shape.stage_steps) or 0 < shape.group <= shape.stage_steps:
            yield shape


def _tiling(engine: str, plan: Plan, real_bytes: int, gpu: Gpu, shape: Shape) -> Tiling:
    teams, layers, columns, stage_steps, group, _ = shape
    planes, steps, words, rows = plan.precision.planes, _steps(plan), real_bytes // 4, 2 * layers
    # The accumulator truncates at each step. On clusters whose pairs lie just above the limit of repair, a Gaussian
    # product's error was 4.9e-6 with groups of 2 split steps, and 1.1e-5 with 4: the limit grows with the group.
    caution = max(min(group or max(steps), max(steps)) / 2, 1) if plan.precision.is_split else 1
    estimates = lowered(from_packed(plan, caution, real_bytes), plan.reduction, real_bytes)
    second, kind = second_product(plan), plan.reduction.kind
    value, weight = plan.reduction.terms
    if second:
        weight = pad(weight, 0, second.packed.size)
        chunk, chunks = _wide_chunks(engine, weight.size, shape.width)
        factor_bytes = 4 * chunk * (8 if plan.precision.format == "f64" else 2 * planes)
    elif kind == "smallest":
        chunk, chunks, factor_bytes = 1, value.size, 0
    else:
        (chunk, chunks, _), factor_bytes = cut(plan.reduction, real_bytes, _CHUNK_REGISTERS), 0
    estimate = arrange(estimates, real_bytes, _ROW_REGISTERS * words, chunks > 1 and not second)
    estimate = estimate._replace(columns=tiled(estimate.columns))
    table_line = estimate.columns.width * real_bytes
    staged = table_line <= _STAGED_LINE_BYTES

    repairs = repair(() if kind == "smallest" else (value, weight), real_bytes)
    list_bytes = 32 * (rows + 1) * _QUEUE_ENTRY_BYTES if kind == "smallest" else repairs.list_bytes
    step_bytes = planes * STEP_BYTES
    packed = columns * (stage_steps or sum(steps)) * step_bytes, LAYER_ROWS * layers * stage_steps * step_bytes
    shared = two_slots(teams, list_bytes, *packed, columns * factor_bytes, columns * staged * table_line)
    if engine == "wgmma":
        wanted = _MOST_SLOTS if kind == "smallest" else max(_RING_BYTES // shared.slot_bytes, 3)
        room = (gpu.shared_bytes - shared.ring) // shared.slot_bytes
        shared = shared._replace(slots=max(min(wanted, room, _MOST_SLOTS), 2))

    cost = operations(estimates, 1 if second else chunk)
    batch = power_of_two((32 if weight is ONE else 8) // chunk, columns // 4) if kind == "exp_sum" else 1
    is_plain_sum = not second and (kind == "sum" or (kind == "exp_sum" and weight is ONE))
    return Tiling(
        *(engine, teams, rows, columns, batch, chunk, chunks, staged, shared.size),
        shape=shape,
        estimates=estimates,
        operations=cost,
        speculates=is_plain_sum and real_bytes == 4 and cost <= _SPECULATED_OPERATIONS,
        estimate=estimate,
        outer=in_place((second.left, second.row) if second else (), real_bytes),
        terms=repairs.terms,
        exact=in_place(repairs.terms, real_bytes),
        repair=repairs,
        shared=shared,
        first_steps=tuple(accumulate(steps, initial=0)),
        step_bytes=step_bytes,
        factor_bytes=factor_bytes,
    )


def registers(tiling: Tiling, plan: Plan, real_bytes: int) -> int:
    """An estimate of what a thread needs, fitted to the compiler's reports of spills."""
    _, layers, columns, stage_steps, group, _ = tiling.shape
    planes, steps, words, is_wmma = plan.precision.planes, _steps(plan), real_bytes // 4, tiling.engine == "wmma"
    sum_words = INSTRUCTIONS[plan.precision.format].accumulator_bytes // 4
    sums = columns // 2 * sum_words
    passing = len(steps) * layers * sums
    if group and (stage_steps or group < max(steps)):
        passing += (layers if is_wmma else 1) * sums
    if is_wmma:  # it loads the columns' high plane once, for two products
        loaded = stage_steps - 1 if stage_steps else min(max(steps), 4)
        passing += columns // 4 * (loaded if planes == 2 else 1)
    if plan.factor:
        state = (tiling.chunk + 2) * words + 16 * (plan.reduction.kind == "exp_sum")
        second_sums = tiling.second_columns // 2 * sum_words
        passing = max(passing + columns // 4, layers * (columns // 4 * planes * sum_words**2 + second_sums))
    elif plan.reduction.kind == "smallest":
        state = 3 + max(columns // 8, 8) if plan.keeps_one else words + 2
    else:
        *_, state = cut(plan.reduction, real_bytes, _CHUNK_REGISTERS)
    held = 8 * layers * is_wmma if stage_steps else tiling.held_registers
    if plan.tiled:
        held = (tiling.rows + 2) * (4 * planes if stage_steps else _held_words(plan, real_bytes))
    row = tiling.estimate.rows
    inputs = sum(node.size for node in row.inputs) * words if row.access == "Held" else 8
    others = _OTHER_REGISTERS[tiling.engine] + 18 * (words - 1) + 8 * min((tiling.operations - 2) // 16, 6)
    return held + passing + tiling.rows * (state + inputs + 1) + others


def _wide_chunks(engine: str, features: int, most: int) -> tuple[int, int]:
    """A block's features are those of one or two instructions, and a quarter of them is a lane's chunk."""
    blocks = -(-features // most)
    share = -(-features // blocks)
    unit = (8 if engine == "wgmma" else 16) * (1 if share <= 80 else 2)
    chunk = -(-share // unit) * unit // 4
    return chunk, 4 * -(-features // (4 * chunk))
