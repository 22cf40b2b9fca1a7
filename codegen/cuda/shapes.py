"""Every shape of tile that fits a GPU, and the choice among them."""

from collections.abc import Iterator
from itertools import product

from ...formulas.analysis.plan import Plan
from ...formulas.analysis.precisions import SUM_BLOCK
from ...formulas.graph import PAIR
from ..terms import operations
from .geometry import cut
from .hardware import INSTRUCTIONS, MMA_CAPABILITY, Gpu
from .tiling import CHUNK_REGISTERS, TRAITS, WARPGROUP_REGISTERS, Shape, Tiling, steps_of, tiling_of

_THREAD_REGISTERS = 255  # the hardware's limit
_BLACKWELL = 100
_BLACKWELL_FOLD_REGISTERS = 184  # from sm_100 on, NVRTC 13.5 spills the `fma` kernels that are estimated at 188
_COLUMNS = (128, 64, 32, 16)  # the widths that a tile may have
_HELD_FOLD_WORDS = 8  # a row's operands stay in registers if they take no more than these
_UNROLLED_OPERATIONS = 2400  # a thread's share of a tile is unrolled whole, and more only lengthens the compilation
_SHORT_LINE_BYTES = 1024  # for packed points up to this size, small stages cost no time, and leave more cache
_HELD_BYTE_STEPS = 8  # the filter `bytes` keeps rows of up to so many steps in registers
_CACHED_INSTRUCTIONS = 1800  # a longer loop of `bytes` is a fifth slower, as if it had left the instruction cache
_BY_WARPS = "mma", "wmma"  # the engines on which each warp multiplies by itself
_RESIDENT_PLANES = 16  # holding more planes of each row leaves `mma` or `wmma` too few registers for its tile


def choose(engine: str, plan: Plan, real_bytes: int, gpu: Gpu) -> Tiling:
    """The best candidate: first the fewest passes over the pairs, and then the most warps with a tile of fair size."""

    def merit(tiling: Tiling) -> tuple[int, ...]:
        warpgroups, layers, columns, stage_steps, group, width = tiling.shape
        if engine == "fma":  # with more rows each load of a column serves more pairs; small blocks hide barriers
            return -tiling.chunks, not stage_steps, layers * columns, layers, -warpgroups, stage_steps
        if engine == "bytes" and stage_steps:  # as on `fma`, but more than 64 sums leave too few warps on a processor
            return -abs(layers * columns - 128), layers, -warpgroups
        if engine == "bytes":  # a pair takes 8 instructions for each step, and 16 for its bound
            is_cached = layers * columns // 2 * (8 * tiling.first_steps[-1] + 16) <= _CACHED_INSTRUCTIONS
            return is_cached, -layers, columns, -warpgroups
        if engine in _BY_WARPS:  # a warp loads every column itself, so it wants rows; several blocks share a processor
            is_resident = not stage_steps and tiling.line_bytes <= _RESIDENT_PLANES * tiling.traits.pitch
            fit = -abs(layers * columns - 128), layers, -warpgroups
            is_fair = columns * (layers if engine == "wmma" else 1) >= 32
            return -tiling.chunks, is_fair, is_resident, *fit, stage_steps, group or 8
        if plan.reduction.kind == "smallest":
            return columns >= 64, not stage_steps, columns, warpgroups, layers, stage_steps
        is_resident = not stage_steps and (warpgroups > 2 or width > 0)
        busy = warpgroups * (columns if stage_steps or tiling.speculates else min(columns, 64))
        # Streamed rows are long, so repairs are costly. Short groups halve the limit below which a pair is flagged.
        grouping = -group if stage_steps else group or 8
        stage = stage_steps if tiling.line_bytes > _SHORT_LINE_BYTES else -stage_steps
        return -tiling.chunks, columns >= 64, is_resident, -layers, busy, columns, stage, grouping

    return max(candidates(engine, plan, real_bytes, gpu), key=merit)


def candidates(engine: str, plan: Plan, real_bytes: int, gpu: Gpu) -> list[Tiling]:
    """The tilings that fit in shared memory and in the registers. If none does, the one that spills least."""
    tilings = (tiling_of(engine, plan, real_bytes, gpu, shape) for shape in _shapes(engine, plan, real_bytes))
    fitting = [tiling for tiling in tilings if tiling.shared_bytes <= gpu.shared_bytes]

    def is_comfortable(tiling: Tiling) -> bool:
        most = _BLACKWELL_FOLD_REGISTERS if engine == "fma" and gpu.capability >= _BLACKWELL else _THREAD_REGISTERS
        if tiling.traits.has_producer:
            most, _ = WARPGROUP_REGISTERS[tiling.shape.warpgroups]
        pairs = tiling.rows * tiling.columns // 4
        code = pairs * (sum(own.operations for own in (tiling, *tiling.riders)) + _fold_operations(plan, real_bytes))
        return (code <= _UNROLLED_OPERATIONS or pairs == 8) and registers(tiling, plan, real_bytes, gpu) <= most

    comfortable = [*filter(is_comfortable, fitting)]
    if not comfortable:
        return [min(fitting, key=lambda tiling: (registers(tiling, plan, real_bytes, gpu), tiling.shape.warpgroups))]
    largest = max(tiling.rows * tiling.columns for tiling in comfortable)
    return [tiling for tiling in comfortable if 4 * tiling.rows * tiling.columns >= largest]


def _held_words(plan: Plan, real_bytes: int) -> int:
    """The registers that the operands of one row's folds would take."""
    return sum(fold.features * len(fold.left) for fold in plan.tiled) * real_bytes // 4


def _fold_operations(plan: Plan, real_bytes: int) -> int:
    """The unrolled operations of one pair's folds: for 16 bytes of features, or for 32 where the rows are held."""
    most = (32 if _held_words(plan, real_bytes) <= _HELD_FOLD_WORDS else 16) // real_bytes
    return sum(min(fold.features, most) * operations((fold.summand,), 0) for fold in plan.tiled)


def _shapes(engine: str, plan: Plan, real_bytes: int) -> Iterator[Shape]:
    """Every shape that is worth trying, whether or not it fits."""
    planes = plan.precision.planes
    steps = steps_of(plan)
    # A split product's steps are grouped to limit the accumulator's truncations. A search's bound allows for those.
    is_grouped = plan.precision.is_split and max(steps) > 2 and plan.reduction.kind != "smallest"
    if not is_grouped:
        groups = [0]
    elif plan.is_part:  # the parts of a sum must round their products alike
        groups = [2]
    else:
        groups = [2, 0] if max(steps) <= 4 else [2, 4]
    if engine == "bytes":
        stages = [0 if steps[0] <= _HELD_BYTE_STEPS else 4]
    elif engine == "fma":
        stages = [0] if _held_words(plan, real_bytes) <= _HELD_FOLD_WORDS else sorted({1, max(4 // planes, 1)})
    else:
        stages = [0] if sum(steps) * planes <= 8 else [0, 4 // planes, 8 // planes]
    size = plan.factor.right.size if plan.factor else 0
    widths = [width for width, smaller in ((128, 80), (80, 32), (32, 0)) if size > smaller] or [0]
    choices = product(TRAITS[engine].warpgroups, (1, 2), _COLUMNS, stages, groups, widths)
    for warpgroups, layers, columns, stage_steps, group, width in choices:
        if not (is_grouped and stage_steps) or 0 < group <= stage_steps:
            yield Shape(warpgroups, layers, columns, stage_steps, group, width)


def registers(tiling: Tiling, plan: Plan, real_bytes: int, gpu: Gpu) -> int:
    """An estimate of the registers that a thread needs, fitted to the compiler's reports of spills.

    It adds the rows that are `held`, the values `passing` through a tile, each row's `state` and inputs, and the rest.
    It leaves out any riders, whose spills cost less than a warpgroup would.
    """
    _, layers, columns, stage_steps, group, _ = tiling.shape
    planes = plan.precision.planes
    steps = steps_of(plan)
    words = real_bytes // 4
    is_by_warps = tiling.engine in _BY_WARPS
    sum_words = INSTRUCTIONS[plan.precision.format].accumulator_bytes // 4
    sums = columns // 2 * sum_words
    passing = len(steps) * layers * sums
    if group and (stage_steps or group < max(steps)):
        passing += (layers if is_by_warps else 1) * sums
    if any(fold.op == "sum" and fold.features > SUM_BLOCK for fold in plan.tiled):
        passing += layers * sums
    if is_by_warps:  # a warp keeps the columns' high plane, which two of a split's three products use
        loaded = stage_steps - 1 if stage_steps else min(max(steps), 4)
        passing += columns // 4 * (loaded if planes == 2 else 1)
    if plan.factor:
        state = (tiling.chunk + 2) * words + (16 if plan.reduction.kind == "exp_sum" else 0)
        second_sums = tiling.second_columns // 2 * sum_words
        passing = max(passing + columns // 4, layers * (columns // 4 * planes * sum_words**2 + second_sums))
    elif plan.keeps_one:
        state = 3 + max(columns // 8, 8)
    elif plan.reduction.kind == "smallest":
        state = 19 if plan.bounds_above else words + 2
    else:
        state = cut(plan.reduction, real_bytes, CHUNK_REGISTERS).registers
        if any(term.axes == PAIR and term.size > 4 for term in plan.estimates):  # a vector, and its operands
            passing += (2 + tiling.rows) * tiling.chunk * words
    held = 8 * layers if is_by_warps and stage_steps else tiling.held_registers
    if gpu.capability < MMA_CAPABILITY:  # Volta holds each entry of an operand in two lanes
        held, passing = 2 * held, passing + columns // 2
    if tiling.engine == "bytes":
        held, passing = (4 * (tiling.rows + 2), passing) if stage_steps else (8 * steps[0] * tiling.rows, 16)
    if plan.tiled:
        held = (tiling.rows + 2) * (4 * planes if stage_steps else _held_words(plan, real_bytes))
    row = tiling.estimate.rows
    inputs = sum(node.size for node in row.inputs) * words if row.access == "Held" else 8
    others = tiling.traits.other_registers + 18 * (words - 1) + 8 * min((tiling.operations - 2) // 16, 6)
    return held + passing + tiling.rows * (state + inputs + 1) + others
