"""The tiles of the tensor-core engines: every shape that fits a GPU, and the choice among them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, product
from typing import NamedTuple

from ..formulas.graph import FOLDS, ONE, PAIR, Node, pad, substitute, supplied, walk
from ..formulas.plan import Plan
from .estimates import from_packed, second_product
from .geometry import Geometry, cut, lowered, operations, power_of_two
from .gpus import Gpu
from .instructions import INSTRUCTIONS, STEP_BYTES
from .tables import Tables, arrange, in_place, in_whole_lines, tiled

# The registers of a thread and of the producer's, by the number of teams. A block has 65,536.
TEAM_REGISTERS = {2: (232, 40), 3: (160, 32), 4: (112, 32)}
_WARP_REGISTERS = 255
_OTHER_REGISTERS = {"wgmma": 18, "wmma": 64}  # addresses, counters and the formula's values
_ROW_REGISTERS = 12  # a row with more inputs reads them from global memory
_CHUNK_REGISTERS = 16

_UNROLLED_OPERATIONS = 2400  # a thread's share of a tile is one run of code: more only lengthens the compilation
_SCREENED_OPERATIONS = 20  # in a longer formula, the masks hardly count
_STAGED_LINE_BYTES = 512  # longer lines of the columns' table are read through the first-level cache
_BARRIER_BYTES = 128
_RING_BYTES = 72 * 1024  # what is left of the shared memory is the cache that repairs read through
_MOST_FOLDS = 8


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
    unpacked: tuple[Node, ...]
    estimates: tuple[Node, ...]
    screens: bool  # whether a tile without doubt has code of its own
    estimate: Tables
    outer: Tables  # for the other sides of a second product
    folds: tuple[Node, ...]  # a warp shares their repair, and gives them to the terms
    folded: Tables
    fold_lanes: int  # that share a fold
    unit: int  # the pairs of a row that they take at once
    listed: int
    list_bytes: int
    first_steps: tuple[int, ...]  # where each product starts among the packed steps, and where the last one ends
    step_bytes: int
    factor_bytes: int  # of a column, in one block's chunks
    slots: int
    slot_bytes: int
    registers: int  # an estimate

    @property
    def team_rows(self) -> int:
        return 64 * self.shape.layers

    def threads(self, teams: int) -> int:
        return 128 * (teams + (self.engine == "wgmma"))

    @property
    def block_chunks(self) -> int:
        return self.chunks // 4 if self.factor_bytes else self.chunks

    @property
    def total_bytes(self) -> int | None:
        return None if self.factor_bytes else 8

    @property
    def line_bytes(self) -> int:
        return self.first_steps[-1] * self.step_bytes

    @property
    def streamed_row_bytes(self) -> int:
        return self.line_bytes if self.shape.stage_steps else 0

    @property
    def tables(self) -> tuple[Tables, ...]:
        return self.exact, self.estimate, self.outer, self.folded


def choose(engine: str, plan: Plan, real_bytes: int, gpu: Gpu) -> Tiling:
    """The fewest passes over the pairs, and then the most warps that have a tile of some size."""

    def merit(tiling: Tiling) -> tuple[int, ...]:
        teams, layers, columns, stage_steps, group, width = tiling.shape
        if engine == "wmma":  # a warp loads every column itself, so it wants rows; several blocks share a processor
            size = layers * columns
            return -tiling.chunks, size >= 64, not stage_steps, min(size, 128), layers, -teams, stage_steps, group or 8
        is_resident = not stage_steps and (teams > 2 or width > 0)
        busy = teams * columns if stage_steps else teams * min(columns, 64)
        return -tiling.chunks, columns >= 64, is_resident, -layers, busy, columns, stage_steps, group or 8

    return max(candidates(engine, plan, real_bytes, gpu), key=merit)


def candidates(engine: str, plan: Plan, real_bytes: int, gpu: Gpu) -> list[Tiling]:
    """The tilings that fit in shared memory and in the registers. If none does, the one that spills least."""
    tilings = (_tiling(engine, plan, real_bytes, gpu, shape) for shape in _shapes(engine, plan))
    fitting = [tiling for tiling in tilings if tiling.shared_bytes <= gpu.shared_bytes]
    cost = operations(fitting[0].unpacked + fitting[0].estimates, 1 if plan.factor else fitting[0].chunk)

    def is_comfortable(tiling: Tiling) -> bool:
        registers = TEAM_REGISTERS[tiling.teams][0] if engine == "wgmma" else _WARP_REGISTERS
        pairs = tiling.rows * tiling.columns // 4
        return tiling.registers <= registers and (pairs * cost <= _UNROLLED_OPERATIONS or pairs == 8)

    comfortable = [*filter(is_comfortable, fitting)] or [min(fitting, key=lambda t: (t.registers, t.teams))]
    largest = max(tiling.rows * tiling.columns for tiling in comfortable)
    return [tiling for tiling in comfortable if 4 * tiling.rows * tiling.columns >= largest]


def _steps(plan: Plan) -> list[int]:
    return [-(-product.left.size // INSTRUCTIONS[plan.precision.format].depth) for product in plan.products]


def _shapes(engine: str, plan: Plan) -> Iterator[Shape]:
    is_split, longest = plan.precision.planes == 2, max(_steps(plan))
    stages = (0, 2, 4) if is_split else (0, 4, 8)
    stages = (0,) if sum(_steps(plan)) * plan.precision.planes <= 8 else stages
    groups = (0,) if not is_split or longest <= 2 else (2, 0) if longest <= 4 else (2, 4)
    size = plan.factor.right.size if plan.factor else 0
    widths = [width for width, smaller in ((128, 80), (80, 32), (32, 0)) if size > smaller] or [0]
    teams = TEAM_REGISTERS if engine == "wgmma" else (1, 2)
    for shape in map(Shape._make, product(teams, (1, 2), (128, 64, 32, 16), stages, groups, widths)):
        if not (is_split and shape.stage_steps) or 0 < shape.group <= shape.stage_steps or longest <= 2:
            yield shape


def _tiling(engine: str, plan: Plan, real_bytes: int, gpu: Gpu, shape: Shape) -> Tiling:
    teams, layers, columns, stage_steps, group, _ = shape
    planes, steps, words, rows = plan.precision.planes, _steps(plan), real_bytes // 4, 2 * layers
    sum_words = INSTRUCTIONS[plan.precision.format].accumulator_bytes // 4
    # The accumulator truncates at each step. On clusters whose pairs lie just above the limit of repair, a Gaussian
    # product's error was 4.9e-6 with groups of 2 split steps, and 1.1e-5 with 4: the limit grows with the group.
    caution = max(min(group or max(steps), max(steps)) / 2, 1) if planes == 2 else 1
    (unpacked, estimates), second = from_packed(plan, caution), second_product(plan)
    estimates, is_ranked = lowered(estimates, plan.reduction, real_bytes), plan.reduction.kind == "smallest"
    value, weight = plan.reduction.terms
    if second:
        weight = pad(weight, 0, second.packed.size)
        chunk, chunks = _wide_chunks(engine, weight.size, shape.width)
        state, factor_bytes = (chunk + 2) * words, 4 * chunk * (8 if sum_words == 2 else 2 * planes)
    else:
        (chunk, chunks, state), factor_bytes = cut(plan.reduction, real_bytes, _CHUNK_REGISTERS), 0
    estimate = arrange(unpacked + estimates, real_bytes, _ROW_REGISTERS * words, chunks > 1 and not second)
    estimate = estimate._replace(columns=tiled(estimate.columns))
    table_line = estimate.columns.width * real_bytes
    staged = table_line <= _STAGED_LINE_BYTES

    folds = tuple(n for n in walk((value, weight), _is_leaf) if n.op in FOLDS and n.axes == PAIR)
    folds = folds if len(folds) <= _MOST_FOLDS else ()
    terms = substitute((value, weight), {node: supplied("fold", n, PAIR) for n, node in enumerate(folds)})
    listed = 16 // power_of_two(max(len(folds), 1) * words, 8)
    # Neighbours are ranked by sums in the order of their features, which one lane takes alone.
    longest = max((node.args[0].size for node in folds), default=1)
    fold_lanes = 1 if is_ranked else power_of_two(longest * real_bytes // 16, 8)
    unit = min(fold_lanes, 4)
    list_bytes = 32 * (listed + unit - 1) * (len(folds) * real_bytes + 2)

    step_bytes, tail = planes * STEP_BYTES, columns * (factor_bytes + staged * table_line)
    if stage_steps:
        slot_bytes = max((columns + teams * layers * 64) * stage_steps * step_bytes, tail)
    else:
        slot_bytes = columns * sum(steps) * step_bytes + tail
    slot_bytes = -(-slot_bytes // 128) * 128
    fixed_bytes = _BARRIER_BYTES + 4 * teams * list_bytes
    room = (gpu.shared_bytes - fixed_bytes) // slot_bytes
    slots = 2 if engine == "wmma" else max(min(room, 4 if stage_steps else max(_RING_BYTES // slot_bytes, 3), 4), 2)

    sums = columns // 2 * sum_words
    regrouped = (1 if engine == "wgmma" else layers) * sums if group and (stage_steps or group < max(steps)) else 0
    passing = len(steps) * layers * sums + regrouped
    if engine == "wmma":  # it loads the columns' high plane once, for two products
        passing += columns // 4 * (min(stage_steps or max(steps), 4) if planes == 2 else 1)
    if second:
        second_sums = 2 * chunk // (1 if chunk <= 20 else 2) * sum_words
        passing = max(passing + columns // 4, layers * (columns // 4 * planes * sum_words**2 + second_sums))
    held = sum(steps) * planes * 4 * layers if not stage_steps else 0 if engine == "wgmma" else 8 * layers
    inputs = sum(node.size for node in estimate.rows.inputs) * words if estimate.rows.access == "Held" else 8
    registers = held + passing + rows * (state + inputs + 1) + _OTHER_REGISTERS[engine] + 18 * (words - 1)
    cost = operations(unpacked + estimates, 0 if second else chunk)
    registers += 32 * bool(second and plan.reduction.kind == "exp_sum") + min(cost // 16, 6) * 8

    batch = power_of_two((32 if weight is ONE else 8) // chunk, columns // 4) if plan.reduction.kind == "exp_sum" else 1
    return Tiling(
        *(engine, teams, rows, columns, batch, chunk, chunks, staged, fixed_bytes + slots * slot_bytes),
        shape=shape,
        unpacked=unpacked,
        estimates=estimates,
        screens=not is_ranked and real_bytes == 4 and cost <= _SCREENED_OPERATIONS,
        estimate=estimate,
        outer=in_place((second.left, second.row) if second else (), real_bytes),
        terms=terms,
        exact=in_place(terms, real_bytes),
        folds=folds,
        folded=Tables(*(in_whole_lines(table, real_bytes) for table in in_place(folds, real_bytes))),
        fold_lanes=fold_lanes,
        unit=unit,
        listed=listed,
        list_bytes=list_bytes,
        first_steps=tuple(accumulate(steps, initial=0)),
        step_bytes=step_bytes,
        factor_bytes=factor_bytes,
        slots=slots,
        slot_bytes=slot_bytes,
        registers=registers,
    )


def _is_leaf(node: Node) -> bool:
    return node.op in FOLDS or node.axes != PAIR


def _wide_chunks(engine: str, features: int, most: int) -> tuple[int, int]:
    """A block's features are those of one or two instructions, and a quarter of them is a lane's chunk."""
    blocks = -(-features // most)
    share = -(-features // blocks)
    unit = (8 if engine == "wgmma" else 16) * (1 if share <= 80 else 2)
    chunk = -(-share // unit) * unit // 4
    return chunk, 4 * -(-features // (4 * chunk))
