"""The geometry of kernels/two_phase.cuh, whose warps share the costly part of each pair, and split a wide result."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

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
_CHUNK = 16  # a thread takes only so many rows that each has registers for this many features
_WARPS = 4  # a block's usual number of warps
_MOST_WARPS = 8  # its number where shared memory has room for only one block
_COLUMNS = 128  # the widest tile. A warp takes several chunks in turn only at this width, since it then flushes each
_FOLD_COLUMNS = 8  # the most columns that share each load of a row in the first phase
_CODE = 1024  # the most operations of the first phase, times the pairs that a thread takes at once
_BATCH_CODE = 512  # the most operations in one iteration of the second phase
_RESERVED_BYTES = 1024  # the shared memory that the driver keeps for each block
_SECOND_PHASE = 4  # a block takes so many features that its second phase is up to this many times its first
_LEAST_SAVED = 0.25  # two phases are worthwhile if they save this share of the operations of `direct`


@dataclass(frozen=True, kw_only=True)
class TwoPhase(Geometry):
    """A block is one thread group: all its warps have the same rows."""

    warps: int
    turns: int  # the chunks that each warp takes, one after another
    first_batch: int  # the columns that a thread takes at once in the first phase
    stored: frozenset[Node]  # the vectors that the first phase computes whole
    shared: dict[Node, Place]  # what it leaves for the second, in a pair's line
    line: int  # the features of that line, with its padding
    is_worthwhile: bool  # whether it saves enough operations to be chosen over `direct`

    def threads(self, thread_groups: int) -> int:
        return 32 * self.warps

    @property
    def block_chunks(self) -> int:
        return -(-self.chunks // (self.warps * self.turns))


class _Costs(NamedTuple):
    first: int  # the operations of a pair's first phase
    second: int  # the operations of its second phase, for one feature
    held: int  # the registers that one feature of a row takes in the second phase: its sum, and the row's vectors


@lru_cache(maxsize=1024)
def two_phase(plan: Plan, real_bytes: int, gpu: Gpu, direct_chunks: int, most_rows: int = MOST_ROWS) -> TwoPhase | None:
    """None unless the reduction is a wide sum whose pairs have something to share, and a block has room for that."""
    reduction, width = plan.reduction, plan.reduction.width
    if reduction.kind == "smallest" or (reduction.kind == "exp_sum" and reduction.value.size > 1) or width <= _NARROW:
        return None
    forms = evaluated(plan, real_bytes, has_plain_forms=True)
    terms, guarded, is_guarded = with_vector_product_apart(forms, reduction.kind)
    inputs = set(hoisted(terms))
    stored = stored_vectors(terms, inputs)
    shared = tuple(crossing(terms, stored, inputs))
    *offsets, features = accumulate((node.size for node in shared), initial=0)
    line = features | 1  # the lanes' lines then start in different banks
    pairs = (gpu.shared_bytes - _RESERVED_BYTES) // (line * real_bytes)  # that a block has room for
    if not shared or pairs < 32 * _WARPS:
        return None

    first = per_pair(shared)
    first_cost, second_cost, held = _costs(terms, inputs, shared, real_bytes)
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
    first_batch = 1
    if any(node.op in FOLDS for node in first):
        first_batch = power_of_two(min(at_once // rows, columns // warps), _FOLD_COLUMNS * 4 // real_bytes)
    saved = (direct_chunks - blocks) * first_cost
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
        first_batch=first_batch,
        stored=frozenset(stored),
        shared={node: Place("given", offset) for node, offset in zip(shared, offsets, strict=True)},
        line=line,
        is_worthwhile=saved > _LEAST_SAVED * (direct_chunks * first_cost + width * second_cost),
    )


def _costs(terms: tuple[Node, ...], inputs: set[Node], shared: tuple[Node, ...], real_bytes: int) -> _Costs:
    """The costs of the terms, if the first phase computes the `shared` nodes from the `inputs`."""
    second = walk(terms, stop=lambda node: node in inputs or node in shared)
    return _Costs(
        first=sum(node.size for node in per_pair(shared) if node.op not in (*REARRANGEMENTS, *FOLDS)),
        second=1 + sum(node.op not in REARRANGEMENTS for node in second if node not in inputs and node not in shared),
        held=real_bytes // 4 * (1 + sum(node.size > 1 for node in second if node in inputs and node.axes == ROW)),
    )
