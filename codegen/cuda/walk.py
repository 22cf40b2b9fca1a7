"""The geometry of kernels/walk.cuh, in which a warp takes 32 rows down a tree of boxes of columns."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

from ...formulas.analysis.plan import Plan
from ...formulas.graph import ONE, Node
from ...formulas.operations import NAN
from ...formulas.skipping.bounds import bounds, box_ends
from ...formulas.skipping.coordinates import coordinates, ordering_vectors
from ..terms import evaluated, operations, power_of_two
from .geometry import Geometry, cut
from .tables import Tables, arrange, of_boxes

MOST_KEPT = 160  # smallest values: the heaps of a warp's rows must fit in 64 KB of shared memory, in float64 too

_LEAF = 32  # columns: one for each lane to copy
_CHUNK_REGISTERS = 16  # for a leaf's sums. The totals and the kept magnitudes take three times as many
_ROW_REGISTERS = 64  # a row's inputs are held in registers if they fit in this many
_UNROLLED_OPERATIONS = 256  # in one iteration of the loop over a leaf's columns
_STAGED_LINE_BYTES = 96  # longer lines are read through the L1 cache
_INLINED_OPERATIONS = 256  # longer bounds are compiled once, as a function


@dataclass(frozen=True, kw_only=True)
class Walk(Geometry):
    """A block is one warp, and its tiles of columns are the leaves of the tree."""

    bounded: tuple[Node, ...]  # the terms without their plain forms, which change no bit
    bounds: tuple[Node, ...]  # the bounds on `bounded`, for a row and a box (formulas/skipping/bounds.py)
    box: Tables  # the inputs of `bounds`. A box has the least of each feature of a column's line, and then the greatest
    coordinates: tuple[Node, Node]  # of a row and of a column, from the inputs in `exact`
    is_sparse: bool  # whether the kernel follows a block-sparse pattern

    @property
    def inlines_bounds(self) -> bool:
        return operations(self.bounds, self.chunk) <= _INLINED_OPERATIONS


@lru_cache(maxsize=1024)
def walk(plan: Plan, real_bytes: int, is_sparse: bool = False) -> Walk:
    """The geometry for a plan that has no `skipping.obstacle`."""
    reduction = plan.reduction
    found = coordinates(reduction)
    assert not isinstance(found, str), found
    terms, guarded, is_guarded = evaluated(plan, real_bytes, has_plain_forms=True)
    bounded = evaluated(plan, real_bytes).terms
    chunk, chunks, _ = cut(reduction, real_bytes, _CHUNK_REGISTERS)
    # The bounds use NAN, which is a slow division unless a table holds it.
    exact = arrange(
        (*terms, *bounded, *guarded, *chain(*found), NAN), real_bytes, _ROW_REGISTERS, is_chunked=chunks > 1
    )
    columns = exact.columns
    line = columns.width * real_bytes
    leaf_bytes = _LEAF * line if line <= _STAGED_LINE_BYTES else 0
    entry_bytes = 32 * (real_bytes + 4) if reduction.kind == "smallest" and not plan.lists_pairs else 0
    return Walk(
        engine="walk",
        thread_groups=1,
        rows=1,
        columns=_LEAF,
        batch=power_of_two(_UNROLLED_OPERATIONS // operations(terms, chunk), 16),
        chunk=chunk,
        chunks=chunks,
        stages_columns=leaf_bytes > 0,
        shared_bytes=leaf_bytes + MOST_KEPT * entry_bytes,
        terms=terms,
        exact=exact,
        is_guarded=is_guarded,
        guarded=guarded,
        bounded=bounded,
        bounds=bounds(
            (bounded[0], ONE) if plan.lists_pairs else bounded, reduction.kind, box_ends(columns.inputs), real_bytes
        ),
        box=exact._replace(columns=of_boxes(columns, columns.width)),
        coordinates=ordering_vectors(found),
        most_kept=MOST_KEPT,
        entry_bytes=entry_bytes,
        is_sparse=is_sparse,
    )
