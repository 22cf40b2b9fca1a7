"""The tiled engines (`TRAITS`): from a tile's shape to a kernel's formulas, tables and memory."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from ...formulas.accuracy.errors import Accuracy, Bias
from ...formulas.accuracy.screening import accuracy_of
from ...formulas.analysis.lowering import needs_guards
from ...formulas.analysis.plan import Plan
from ...formulas.graph import ONE, ZERO, Node, pad, spread
from ..terms import operations, power_of_two
from .estimates import from_packed, reviewed, unscreened, without_floors
from .geometry import Geometry, cut
from .hardware import INSTRUCTIONS, Gpu
from .layouts import LAYER_ROWS, PADDED_BYTES, STEP_BYTES, TILE_PITCH, WARPGROUP_THREADS
from .packing import SecondProduct, second_product
from .repairs import Repair, repair
from .shared_memory import Shared, two_slots
from .tables import Table, Tables, arrange, in_place, tiled

# The registers of a consumer's thread and of the producer's, by the number of consumer warpgroups. A block has 65,536.
WARPGROUP_REGISTERS = {2: (232, 40), 3: (160, 32), 4: (112, 32)}
PRODUCT_RUN = 64  # after this many steps, a long product's sums are flushed to totals in float64
# The names of a sum's tables. A rider's tables have these names too, followed by the rider's number.
TABLES = "exact", "estimate", "review", "outer", "folded"
CHUNK_REGISTERS = 16  # the most that one row's state may take; a wider result is cut into chunks
_ROW_REGISTERS = 12  # a row with more inputs than this reads them from global memory
_SPECULATED_OPERATIONS = 20  # a longer formula gains little from trying a tile without masks
_TURN_COLUMNS = 128  # the width of a tile for which turns pay
_TURN_OPERATIONS = 20  # the longest formula for which turns pay
_STAGED_LINE_BYTES = 512  # longer lines of the columns' table skip shared memory, and are read through the L1 cache
_MOST_SLOTS = 4  # the deepest pipeline
_STASHED_BYTES = 128  # the most of its products that a thread stashes in shared memory at a time
_QUEUE_ENTRY_BYTES = 12  # the size of a candidate in a warp's queue (kernels/filter.cuh)
_RING_BYTES = 72 * 1024  # the pipeline's usual size: what it leaves is the L1 cache that repairs read through


class Traits(NamedTuple):
    """What tells the tiled engines apart."""

    has_producer: bool  # whether a further warpgroup fills the pipeline, and gives its registers to the consumers
    warpgroups: tuple[int, ...]  # the numbers of consumer warpgroups that a block may have
    other_registers: int  # what a thread needs for addresses, counters and the formula's values
    column_unit: int = 16  # the columns of a second product's instruction are a multiple of this
    is_opaque: bool = False  # whether its fragments have no known layout, so that steps are padded and sums are stored

    @property
    def pitch(self) -> int:
        """The bytes that one plane of a step takes for each point."""
        return PADDED_BYTES if self.is_opaque else STEP_BYTES


TRAITS = {
    "wgmma": Traits(has_producer=True, warpgroups=tuple(WARPGROUP_REGISTERS), other_registers=18, column_unit=8),
    "mma": Traits(has_producer=False, warpgroups=(1, 2), other_registers=64),
    "wmma": Traits(has_producer=False, warpgroups=(1, 2), other_registers=56, is_opaque=True),
    "bytes": Traits(has_producer=False, warpgroups=(1, 2), other_registers=32),
    "fma": Traits(has_producer=False, warpgroups=(1, 2), other_registers=40),
}


class Shape(NamedTuple):
    """The free choices of a tiling. A step is 32 bytes of a point's features: the depth of one instruction."""

    warpgroups: int  # the consumers in a block
    layers: int  # a warpgroup has this many times 64 rows
    columns: int  # the width of a tile
    stage_steps: int  # the steps in one pipeline stage; 0 keeps the rows in registers, with a whole tile in each stage
    group: int  # the steps of a split product that one accumulator takes; 0 for all
    width: int  # the most features of a second product that a block takes; 0 without one


@dataclass(frozen=True, kw_only=True)
class Tiling(Geometry):
    """The geometry of a tiled engine, with the formulas and tables that its mainloop and epilogue use."""

    shape: Shape
    accuracy: Accuracy
    estimates: tuple[Node, ...]  # the value, the weight and the screen's tests, in terms of the products
    strict: tuple[Node, ...]  # the same without the rows' floors; empty if the plan has none
    operations: int  # the arithmetic of one pair's estimate
    speculates: bool  # whether a tile is first tried without masks (kernels/narrow.cuh)
    estimate: Tables  # the inputs of `estimates`
    reviewed: tuple[Node, ...]  # the review's formulas; empty if there is no review
    unscreened: tuple[Node, ...]  # the value and the weight that a reviewed tile uses
    review: Tables  # the inputs of `reviewed` and `unscreened`
    stashed_groups: int  # a thread stashes the products of this many times four columns at once (kernels/review.cuh)
    right: Node | None  # a split second product's right side before packing, for kernels/small_entries.cuh
    signs: Node | None  # for each feature of `right`, whether it has both signs
    has_scale_in_score: bool  # whether a softmax's scores take the logarithm of their column's scale
    outer: Tables  # the inputs of a second product's unpacked sides
    repair: Repair
    retakes: bool  # whether a second kernel recomputes the rows that have cancelled most (kernels/retake.cuh)
    riders: tuple["Tiling", ...]  # a tiling for each of `plan.riders`. All read the carrier's `estimate.columns`
    shared: Shared
    first_steps: tuple[int, ...]  # where each product starts among the packed steps, and where the last one ends
    step_bytes: int  # the size of one step of a packed point, over all its planes
    factor_bytes: int  # the size of one block's share of a column of the second product; 0 without one

    @property
    def traits(self) -> Traits:
        return TRAITS[self.engine]

    @property
    def has_weight(self) -> bool:
        return any(weight is not ONE for weight in (*self.terms[1:], self.estimates[1], *self.unscreened[1:]))

    @property
    def rows_per_group(self) -> int:
        return LAYER_ROWS * self.shape.layers

    def threads(self, thread_groups: int) -> int:
        return WARPGROUP_THREADS * (thread_groups + self.traits.has_producer)

    @property
    def block_chunks(self) -> int:
        return self.chunks // 4 if self.factor_bytes else self.chunks

    @property
    def total_bytes(self) -> int | None:
        return None if self.factor_bytes else 8

    @property
    def second_columns(self) -> int:
        """The columns of a second product's instruction, which takes all of a block's features or half of them."""
        return 4 * self.chunk if self.chunk <= 20 else 2 * self.chunk

    @property
    def takes_turns(self) -> bool:
        """Whether two warpgroups take turns at a second product's epilogue (kernels/turns.cuh).

        That gains 4% to 15% on an H200 where the products last about as long as the epilogue. It gains nothing, or
        loses, with narrower tiles, streamed rows, three warpgroups, or one plane under a long epilogue.
        """
        is_pair = self.traits.has_producer and self.shape.warpgroups == 2
        is_balanced = self.right is not None or self.has_scale_in_score
        has_wide_tiles = self.columns == _TURN_COLUMNS and not self.shape.stage_steps
        return is_pair and is_balanced and has_wide_tiles and self.operations <= _TURN_OPERATIONS

    @property
    def line_bytes(self) -> int:
        """The size of one packed point."""
        return self.first_steps[-1] * self.step_bytes

    @property
    def streamed_row_bytes(self) -> int:
        return self.line_bytes if self.shape.stage_steps else 0

    @property
    def held_registers(self) -> int:
        """The registers in which a thread keeps its share of the packed rows."""
        return 0 if self.shape.stage_steps else self.line_bytes // self.traits.pitch * 4 * self.shape.layers

    @property
    def tables(self) -> dict[str, Tables]:
        own = dict(zip(TABLES, (self.exact, self.estimate, self.review, self.outer, self.repair.tables), strict=True))
        return own | {f"{name}{n}": rider.tables[name] for n, rider in enumerate(self.riders) for name in TABLES}


def steps_of(plan: Plan) -> list[int]:
    """The number of instruction steps that each product or tiled fold takes."""
    widths = [product.left.size for product in plan.products] + [fold.features for fold in plan.tiled]
    return [-(-width // INSTRUCTIONS[plan.precision.format].depth) for width in widths]


def tiling_of(engine: str, plan: Plan, real_bytes: int, gpu: Gpu, shape: Shape) -> Tiling:
    """All that follows from one shape. It may not fit the GPU, which shapes.py checks."""
    kind = plan.reduction.kind
    traits = TRAITS[engine]
    second = second_product(plan)
    value, weight = plan.terms
    weight = pad(weight, 0, second.packed.size) if second else weight
    chunk, chunks = _wide_chunks(traits, weight.size, shape.width) if second else _narrow_chunks(plan, real_bytes)
    right, signs = _unpacked_factor(second, chunk * chunks) if second and plan.precision.is_split else (None, None)
    outer = (second.left, second.row, *filter(None, [right, signs])) if second else ()

    errors = _accuracy(plan, real_bytes, gpu, shape.group)
    estimates = from_packed(plan, errors, real_bytes)
    strict = without_floors(plan, estimates)
    estimate = arrange(estimates, real_bytes, _ROW_REGISTERS * real_bytes // 4, is_chunked=chunks > 1 and not second)
    riders = [tiling_of(engine, own, real_bytes, gpu, shape._replace(width=0)) for own in plan.riders]
    columns = tiled(in_place((*estimates, *(root for own in riders for root in own.estimates)), real_bytes).columns)
    review_roots = reviewed(plan, errors, real_bytes)
    plain = unscreened(plan, real_bytes) if review_roots else ()
    review = in_place(review_roots + plain, real_bytes)
    repairs, exact = _repairs(plan, (value, weight), errors, real_bytes)

    stashed_groups, list_bytes = _lists(plan, shape, repairs, real_bytes, stashes=bool(review_roots or right))
    list_bytes = max([list_bytes, *(own.shared.list_bytes for own in riders)])
    factor_bytes = _factor_bytes(plan, traits, chunk) if second else 0
    table_line = columns.width * real_bytes
    stages_columns = table_line <= _STAGED_LINE_BYTES
    shared = _shared(plan, traits, shape, gpu, list_bytes, factor_bytes, table_line if stages_columns else 0)

    cost = operations(strict or estimates, 1 if second else chunk)
    is_plain_sum = not second and (kind == "sum" or (kind == "exp_sum" and weight is ONE))
    return Tiling(
        engine=engine,
        thread_groups=shape.warpgroups,
        rows=2 * shape.layers,
        columns=shape.columns,
        batch=power_of_two((32 if weight is ONE else 8) // chunk, shape.columns // 4) if kind == "exp_sum" else 1,
        chunk=chunk,
        chunks=chunks,
        stages_columns=stages_columns,
        shared_bytes=shared.size,
        shape=shape,
        accuracy=errors,
        estimates=estimates,
        strict=strict,
        operations=cost,
        speculates=is_plain_sum and real_bytes == 4 and cost <= _SPECULATED_OPERATIONS and ZERO not in estimates[2:],
        is_guarded=plan.is_guarded or needs_guards(estimates),
        estimate=estimate._replace(columns=columns),
        reviewed=review_roots,
        stashed_groups=stashed_groups,
        unscreened=plain,
        review=review._replace(columns=tiled(review.columns)),
        right=right,
        signs=signs,
        has_scale_in_score=bool(second and second.is_in_score),
        outer=in_place(outer, real_bytes),
        terms=repairs.terms,
        exact=exact,
        repair=repairs,
        retakes=kind == "sum" and plan.precision.keeps_the_contract and bool(plan.factor and plan.factor.differences),
        riders=tuple(_riding(own, columns, stages_columns, shared, real_bytes) for own in riders),
        shared=shared,
        first_steps=tuple(accumulate(steps_of(plan), initial=0)),
        step_bytes=plan.precision.planes * traits.pitch,
        factor_bytes=factor_bytes,
    )


def _riding(rider: Tiling, columns: Table, stages_columns: bool, shared: Shared, real_bytes: int) -> Tiling:
    """A rider's tiling within its carrier's. It reads its rows' inputs for each tile, since registers are scarce."""
    estimate = in_place(rider.estimates, real_bytes)._replace(columns=columns)
    return replace(rider, estimate=estimate, stages_columns=stages_columns, shared=shared)


def _repairs(plan: Plan, terms: tuple[Node, ...], errors: Accuracy, real_bytes: int) -> tuple[Repair, Tables]:
    """How flagged pairs are repaired, and the inputs of what is left of their terms once the folds are known."""
    kind = plan.reduction.kind
    repairs = repair(() if kind == "smallest" else terms, kind, errors._replace(biases=()), real_bytes)
    exact = in_place(repairs.terms + repairs.tests, real_bytes)
    if not plan.by_cells:
        return repairs, exact
    # Over cells every table is an ordered copy, so those of the folds give way to any that hold all their inputs.
    sides = zip(repairs.tables, exact, strict=True)
    tables = Tables(*(other if own.inputs and {*own.inputs} <= {*other.inputs} else own for own, other in sides))
    return replace(repairs, tables=tables), exact


def _lists(plan: Plan, shape: Shape, repairs: Repair, real_bytes: int, stashes: bool) -> tuple[int, int]:
    """`Tiling.stashed_groups`, and the bytes of a warp's list of its flagged pairs or of a search's candidates.

    A kernel with a review or a test for small entries also `stashes` a thread's products there: all of them if they
    fit, and otherwise half at a time.
    """
    rows = 2 * shape.layers
    list_bytes = 32 * (rows + 1) * _QUEUE_ENTRY_BYTES if plan.reduction.kind == "smallest" else repairs.list_bytes
    groups = shape.columns // 16
    group_bytes = len(plan.products) * rows * 4 * real_bytes
    stashed_groups = groups if groups * group_bytes <= _STASHED_BYTES else max(groups // 2, 1)
    return stashed_groups, max(list_bytes, 32 * stashed_groups * group_bytes) if stashes else list_bytes


def _shared(
    plan: Plan, traits: Traits, shape: Shape, gpu: Gpu, list_bytes: int, factor_bytes: int, table_bytes: int
) -> Shared:
    """A block's shared memory. `factor_bytes` and `table_bytes` are those of one column."""
    step_bytes = plan.precision.planes * traits.pitch
    accumulator_bytes = INSTRUCTIONS[plan.precision.format].accumulator_bytes
    shared = two_slots(
        shape.warpgroups,
        tile_bytes=16 * TILE_PITCH * accumulator_bytes if traits.is_opaque else 0,
        list_bytes=list_bytes,
        column_bytes=shape.columns * (shape.stage_steps or sum(steps_of(plan))) * step_bytes,
        warpgroup_bytes=LAYER_ROWS * shape.layers * shape.stage_steps * step_bytes,
        factor_bytes=shape.columns * factor_bytes,
        table_bytes=shape.columns * table_bytes,
    )
    if not traits.has_producer:
        return shared
    wanted = _MOST_SLOTS if plan.reduction.kind == "smallest" else max(_RING_BYTES // shared.slot_bytes, 3)
    room = (gpu.shared_bytes - shared.ring) // shared.slot_bytes
    return shared._replace(slots=max(min(wanted, room, _MOST_SLOTS), 2))


def _accuracy(plan: Plan, real_bytes: int, gpu: Gpu, group: int) -> Accuracy:
    """The error model of the plan's products.

    An accumulator truncates at each step of a group, and the groups are added with rounding (kernels/products.cuh).
    """

    def bias(steps: int) -> Bias:
        if plan.precision.format == "f64":
            return Bias.of(4 * steps)
        held = min(group or steps, steps)
        return Bias.of(max(min(steps, PRODUCT_RUN) // held - 1, 0), gpu.truncation * held, 18 * held)

    return accuracy_of(plan, real_bytes, tuple(map(bias, steps_of(plan)[: len(plan.products)])))


def _narrow_chunks(plan: Plan, real_bytes: int) -> tuple[int, int]:
    """The size and the number of the chunks without a second product. A search takes each feature by itself."""
    if plan.reduction.kind == "smallest":
        return 1, plan.terms[0].size
    chunk, chunks, _ = cut(plan.reduction, real_bytes, CHUNK_REGISTERS)
    return chunk, chunks


def _wide_chunks(traits: Traits, features: int, most: int) -> tuple[int, int]:
    """The size and the number of a second product's chunks, where a block takes up to `most` features.

    A block's features are the columns of one or two instructions, and each lane of a quad gets a quarter as its chunk.
    """
    blocks = -(-features // most)
    share = -(-features // blocks)
    unit = traits.column_unit * (1 if share <= 80 else 2)
    chunk = -(-share // unit) * unit // 4
    return chunk, 4 * -(-features // (4 * chunk))


def _factor_bytes(plan: Plan, traits: Traits, chunk: int) -> int:
    """`Tiling.factor_bytes`: a block takes four chunks, in float64 or in planes of fp16."""
    entry_bytes = 8 if plan.precision.format == "f64" else 2 * plan.precision.planes
    return 4 * chunk * entry_bytes * traits.pitch // STEP_BYTES


def _unpacked_factor(second: SecondProduct, features: int) -> tuple[Node, Node]:
    """`Tiling.right` and `Tiling.signs`, padded to the features of all the chunks."""
    return pad(second.right, 0, features), pad(spread(second.is_signed, second.right.size), 0, features)
