"""The geometry of kernels/two_phase.cuh, whose warps share the costly part of each pair, and split a wide result."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from ...formulas.analysis.plan import Plan, hoisted, per_pair
from ...formulas.graph import FOLDS, REARRANGEMENTS, ROW, Node, walk
from ..loop_lowering import Place
from ..storage import crossing, stored_vectors
from ..terms import evaluated, power_of_two, with_vector_product_apart
from .geometry import MOST_ROWS, Geometry
from .hardware import Gpu
from .tables import arrange

_REGISTERS = 128  # for the sums of a thread's rows, and for what they read of those rows
_NARROW = 8  # a result of so few features stays with the thread that takes the pair
_CHUNK = 16  # features, at the least
_WARPS, _MOST_WARPS = 4, 8  # of a block: usually, and where shared memory has room for only one block
_COLUMNS = 128  # of a tile. A warp may take several chunks in turn only with so many, since it then flushes each
_FOLD_COLUMNS = 8  # that share each load of a row in the first phase
_CODE = 1024  # operations of the first phase, times the pairs that a thread takes at once
_BATCH_CODE = 512  # operations in one iteration of the second phase
_RESERVED_BYTES = 1024  # of shared memory, by the driver for each block
_SECOND_PHASE = 4  # a block takes so many features that its second phase is up to this many times its first
_LEAST_SAVED = 0.25  # of the operations that `direct` would take


@dataclass(frozen=True, kw_only=True)
class TwoPhase(Geometry):
    """A block is one thread group: all its warps have the same rows."""

    warps: int
    turns: int  # the chunks that each warp takes, one after another
    first_batch: int  # the columns that a thread takes at once in the first phase
    stored: frozenset[Node]  # the vectors that the first phase computes whole
    shared: dict[Node, Place]  # what it leaves for the second, in a pair's line
    line: int  # the features of that line, with its padding
    is_worthwhile: bool  # beside `direct`

    def threads(self, thread_groups: int) -> int:
        return 32 * self.warps

    @property
    def block_chunks(self) -> int:
        return -(-self.chunks // (self.warps * self.turns))


@lru_cache(maxsize=1024)
def two_phase(plan: Plan, real_bytes: int, gpu: Gpu, direct_chunks: int, most_rows: int = MOST_ROWS) -> TwoPhase | None:
    """None unless the reduction is a wide sum whose pairs have something to share, and a block has room for that."""
    reduction, width = plan.reduction, plan.reduction.width
    if reduction.kind == "smallest" or (reduction.kind == "exp_sum" and reduction.value.size > 1) or width <= _NARROW:
        return None
    terms, guarded, is_guarded = evaluated(plan, real_bytes, has_plain_forms=True)
    terms, guarded = with_vector_product_apart(terms, guarded, is_guarded, plan.reduction.kind)
    inputs = set(hoisted(terms))
    stored = stored_vectors(terms, inputs)
    shared = tuple(crossing(terms, stored, inputs))
    *offsets, features = accumulate((node.size for node in shared), initial=0)
    line = features | 1  # the lanes' lines then start in different banks
    pairs = (gpu.shared_bytes - _RESERVED_BYTES) // (line * real_bytes)  # that a block has room for
    if not shared or pairs < 32 * _WARPS:
        return None

    first = per_pair(shared)
    second = walk(terms, stop=lambda node: node in inputs or node in shared)
    first_cost = sum(node.size for node in first if node.op not in (*REARRANGEMENTS, *FOLDS))
    second_cost = 1 + sum(node.op not in REARRANGEMENTS for node in second if node not in inputs and node not in shared)
    held = real_bytes // 4 * (1 + sum(node.size > 1 for node in second if node in inputs and node.axes == ROW))
    has_room = pairs >= 2 * 32 * _COLUMNS  # for whole tiles in two blocks
    pairs //= 2 if has_room else 1
    at_once = 1 if stored else max(_CODE // len(first), 1)
    rows = power_of_two(min(_REGISTERS // (held * _CHUNK), pairs // (32 * _COLUMNS), at_once), most_rows)
    columns = power_of_two(pairs // (32 * rows), _COLUMNS)
    warps = _WARPS if has_room else power_of_two(columns, _MOST_WARPS)
    chunk = max(power_of_two(min(_REGISTERS // (2 * rows * real_bytes // 4), width // warps), _REGISTERS // held), 4)
    chunks = -(-width // chunk)
    wanted = -(-_SECOND_PHASE * first_cost // (second_cost * chunk * warps)) if columns == _COLUMNS else 1
    blocks = -(-chunks // (warps * wanted))
    has_fold = any(node.op in FOLDS for node in first)
    return TwoPhase(
        engine="two_phase",
        thread_groups=1,
        rows=rows,
        columns=columns,
        batch=power_of_two(_BATCH_CODE // (rows * chunk * second_cost), 4),
        chunk=chunk,
        chunks=chunks,
        stages_columns=False,
        shared_bytes=32 * rows * columns * line * real_bytes,
        terms=terms,
        exact=arrange(terms + guarded, real_bytes, row_registers=0, is_chunked=True),
        is_guarded=is_guarded,
        guarded=guarded,
        warps=warps,
        turns=-(-chunks // (warps * blocks)),
        first_batch=power_of_two(min(at_once // rows, columns // warps), _FOLD_COLUMNS * 4 // real_bytes)
        if has_fold
        else 1,
        stored=frozenset(stored),
        shared={node: Place("given", offset) for node, offset in zip(shared, offsets, strict=True)},
        line=line,
        is_worthwhile=(direct_chunks - blocks) * first_cost
        > _LEAST_SAVED * (direct_chunks * first_cost + width * second_cost),
    )
