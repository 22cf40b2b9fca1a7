"""The tiles of the tensor-core and `fma` engines: all that follows from a shape."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ...formulas.accuracy.errors import Accuracy, Bias, accuracy
from ...formulas.accuracy.screening import is_loose
from ...formulas.analysis.lowering import needs_guards
from ...formulas.analysis.plan import Plan
from ...formulas.graph import ONE, ZERO, Node, pad
from .estimates import from_packed, reviewed, unscreened
from .geometry import Geometry, cut, operations, power_of_two
from .hardware import INSTRUCTIONS, Gpu
from .layouts import LAYER_ROWS, STEP_BYTES, WARPGROUP_THREADS
from .packing import second_product
from .repairs import Repair, repair
from .shared_memory import Shared, two_slots
from .tables import Tables, arrange, in_place, tiled

# The registers of a thread and of the producer's, by the number of warpgroups. A block has 65,536.
WARPGROUP_REGISTERS = {2: (232, 40), 3: (160, 32), 4: (112, 32)}
PRODUCT_RUN = 64  # steps, after which a long product's sums join their totals in float64
_ROW_REGISTERS = 12  # a row with more inputs reads them from global memory
CHUNK_REGISTERS = 16  # for the state of one row
_SPECULATED_OPERATIONS = 20  # in a longer formula, the masks hardly count
_STAGED_LINE_BYTES = 512  # longer lines of the columns' table are read through the first-level cache
_MOST_SLOTS = 4
_STASHED_BYTES = 128  # of a thread
_QUEUE_ENTRY_BYTES = 12  # kernels/filter.cuh
_RING_BYTES = 72 * 1024  # what is left of the shared memory is the cache that repairs read through


class Shape(NamedTuple):
    warpgroups: int
    layers: int  # of 64 rows in a warpgroup
    columns: int
    stage_steps: int  # 0 keeps the rows in registers, and all of a tile's steps in one stage
    group: int  # the steps of a split product that one accumulator takes; 0 for all
    width: int  # the most features of a second product that a block takes; 0 without one


@dataclass(frozen=True)
class Tiling(Geometry):
    shape: Shape
    accuracy: Accuracy
    estimates: tuple[Node, ...]
    operations: int  # of an estimate
    speculates: bool  # whether a tile is first tried without masks (kernels/narrow.cuh)
    estimate: Tables
    reviewed: tuple[Node, ...]  # empty if there is no review
    unscreened: tuple[Node, ...]  # the estimates that go with a review
    review: Tables
    stashed_groups: int  # of four columns, whose products a thread parks at a time (kernels/review.cuh)
    right: Node | None  # of a split second product, unpacked, for kernels/small_entries.cuh
    outer: Tables  # for the other sides of a second product
    repair: Repair
    retakes: bool  # whether a second kernel takes the rows that have cancelled most again (kernels/retake.cuh)
    shared: Shared
    first_steps: tuple[int, ...]  # where each product starts among the packed steps, and where the last one ends
    step_bytes: int
    factor_bytes: int  # of a column, in one block's chunks

    @property
    def has_weight(self) -> bool:
        return any(weight is not ONE for weight in (*self.terms[1:], self.estimates[1], *self.unscreened[1:]))

    @property
    def rows_per_group(self) -> int:
        return LAYER_ROWS * self.shape.layers

    def threads(self, thread_groups: int) -> int:
        return WARPGROUP_THREADS * (thread_groups + (self.engine == "wgmma"))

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
        return self.exact, self.estimate, self.review, self.outer, self.repair.tables


def steps_of(plan: Plan) -> list[int]:
    widths = [product.left.size for product in plan.products] + [fold.features for fold in plan.tiled]
    return [-(-width // INSTRUCTIONS[plan.precision.format].depth) for width in widths]


def tiling_of(engine: str, plan: Plan, real_bytes: int, gpu: Gpu, shape: Shape) -> Tiling:
    warpgroups, layers, columns, stage_steps, group, _ = shape
    planes, steps, words, rows = plan.precision.planes, steps_of(plan), real_bytes // 4, 2 * layers
    errors = _accuracy(plan, real_bytes, gpu, group)
    estimates, review_roots = from_packed(plan, errors, real_bytes), reviewed(plan, errors, real_bytes)
    second, kind = second_product(plan), plan.reduction.kind
    value, weight = plan.terms
    if second:
        weight = pad(weight, 0, second.packed.size)
        chunk, chunks = _wide_chunks(engine, weight.size, shape.width)
        factor_bytes = 4 * chunk * (8 if plan.precision.format == "f64" else 2 * planes)
    elif kind == "smallest":
        chunk, chunks, factor_bytes = 1, value.size, 0
    else:
        (chunk, chunks, _), factor_bytes = cut(plan.reduction, real_bytes, CHUNK_REGISTERS), 0
    estimate = arrange(estimates, real_bytes, _ROW_REGISTERS * words, chunks > 1 and not second)
    estimate = estimate._replace(columns=tiled(estimate.columns))
    plain = unscreened(plan, real_bytes) if review_roots else ()
    review = in_place(review_roots + plain, real_bytes)
    table_line = estimate.columns.width * real_bytes
    staged = table_line <= _STAGED_LINE_BYTES

    repairs = repair(() if kind == "smallest" else (value, weight), kind, errors._replace(biases=()), real_bytes)
    list_bytes = 32 * (rows + 1) * _QUEUE_ENTRY_BYTES if kind == "smallest" else repairs.list_bytes
    right = pad(second.right, 0, chunk * chunks) if second and plan.precision.is_split else None
    # A review parks all of a thread's products in its warp's list, or else half. So do small entries on the right.
    groups, group_bytes = columns // 16, len(plan.products) * rows * 4 * real_bytes
    stashed_groups = groups if groups * group_bytes <= _STASHED_BYTES else max(groups // 2, 1)
    list_bytes = max(list_bytes, 32 * stashed_groups * group_bytes * bool(review_roots or right))
    step_bytes = planes * STEP_BYTES
    packed = columns * (stage_steps or sum(steps)) * step_bytes, LAYER_ROWS * layers * stage_steps * step_bytes
    shared = two_slots(warpgroups, list_bytes, *packed, columns * factor_bytes, columns * staged * table_line)
    if engine == "wgmma":
        wanted = _MOST_SLOTS if kind == "smallest" else max(_RING_BYTES // shared.slot_bytes, 3)
        room = (gpu.shared_bytes - shared.ring) // shared.slot_bytes
        shared = shared._replace(slots=max(min(wanted, room, _MOST_SLOTS), 2))

    cost = operations(estimates, 1 if second else chunk)
    outer = (second.left, second.row, *filter(None, [right])) if second else ()
    batch = power_of_two((32 if weight is ONE else 8) // chunk, columns // 4) if kind == "exp_sum" else 1
    is_plain_sum = not second and (kind == "sum" or (kind == "exp_sum" and weight is ONE))
    return Tiling(
        *(engine, warpgroups, rows, columns, batch, chunk, chunks, staged, shared.size),
        shape=shape,
        accuracy=errors,
        estimates=estimates,
        operations=cost,
        speculates=is_plain_sum and real_bytes == 4 and cost <= _SPECULATED_OPERATIONS and ZERO not in estimates[2:],
        is_guarded=plan.is_guarded or needs_guards(estimates),
        estimate=estimate,
        reviewed=review_roots,
        stashed_groups=stashed_groups,
        unscreened=plain,
        review=review._replace(columns=tiled(review.columns)),
        right=right,
        outer=in_place(outer, real_bytes),
        terms=repairs.terms,
        exact=in_place(repairs.terms + repairs.tests, real_bytes),
        repair=repairs,
        retakes=kind == "sum" and plan.precision.keeps_the_contract and bool(plan.factor and plan.factor.differences),
        shared=shared,
        first_steps=tuple(accumulate(steps, initial=0)),
        step_bytes=step_bytes,
        factor_bytes=factor_bytes,
    )


def _accuracy(plan: Plan, real_bytes: int, gpu: Gpu, group: int) -> Accuracy:
    """An accumulator truncates at each step of a group, and the groups join with rounding (kernels/products.cuh)."""

    def bias(steps: int) -> Bias:
        if plan.precision.format == "f64":
            return Bias.of(4 * steps)
        held = min(group or steps, steps)
        return Bias.of(max(min(steps, PRODUCT_RUN) // held - 1, 0), gpu.truncation * held, 18 * held)

    return accuracy(plan.precision, real_bytes, tuple(map(bias, steps_of(plan)[: len(plan.products)])), is_loose(plan))


def _wide_chunks(engine: str, features: int, most: int) -> tuple[int, int]:
    """A block's features are those of one or two instructions, and a quarter of them is a lane's chunk."""
    blocks = -(-features // most)
    share = -(-features // blocks)
    unit = (8 if engine == "wgmma" else 16) * (1 if share <= 80 else 2)
    chunk = -(-share // unit) * unit // 4
    return chunk, 4 * -(-features // (4 * chunk))
