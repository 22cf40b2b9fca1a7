"""A problem's tasks: packets of rows, and splits of the columns where the packets alone are too few to share."""

from functools import lru_cache, partial
from itertools import pairwise

import torch

from ...codegen.cpu.layout import Layout
from ...formulas.graph import COLUMN
from ..problem import Spec
from ..pytorch_internals import outside_transforms
from ..sparsity import BlockCSR
from ..tasks import SparseSchedule, sparse_schedule

_LOW_BAND = 128  # with fewer rows than this, a packet is a single vector
_TASKS = 128  # enough for any number of threads
_PACKET = 64  # rows that count as one task here, so that the splits do not depend on the processor
MOST_SPLIT_ROWS = _TASKS * _PACKET  # rows times splits, if there are several
LEAST_SPLIT, _PER_NEIGHBOUR = 4096, 256  # columns. Each split of a search finds its own neighbours from nothing
_LEAST_COLUMN_SPLIT = 2**15  # for each neighbour, if the lanes are columns: each lane then has a state to merge
_LEAST_TRANSPOSING, _MOST_TRANSPOSING = 3, 12  # a transposed pair's cost in plain pairs, for few and many features
_MOST_TRANSPOSED = 256  # features. Longer points come from memory no faster than one lane takes them


def schedule(spec: Spec, csr: BlockCSR | None, packet_rows: int, may_split: bool = True) -> SparseSchedule:
    packets, columns = -(-spec.rows // _PACKET), csr.sizes.longest if csr else spec.columns
    useful = columns // (LEAST_SPLIT + _PER_NEIGHBOUR * spec.k)
    splits = max(min(_TASKS // (spec.batches * packets), useful), 1) if may_split else 1
    if csr is None:
        return _dense(spec.rows, spec.columns, packet_rows, splits)
    with outside_transforms():
        return csr.derived(sparse_schedule, packet_rows, 1, splits)


def has_few_rows(spec: Spec, csr: BlockCSR | None, lanes: int) -> bool:
    """Whether packets of several vectors would leave too many lanes idle.

    Each packet reads all the columns. So with many columns, a packet of one vector is faster only if the rows fit it.
    """
    if csr:
        return csr.typical_height < _LOW_BAND
    return spec.rows <= lanes if spec.columns >= LEAST_SPLIT else spec.rows < _LOW_BAND


def takes_columns(spec: Spec, layout: Layout) -> bool:
    """Whether a layout's lanes would be better filled with columns, which must be transposed again for each row."""
    features = layout.features(COLUMN)
    if spec.is_sparse or spec.columns < LEAST_SPLIT * max(spec.k, 1) or features > _MOST_TRANSPOSED:
        return False
    cost = min(max(features / 1.5, _LEAST_TRANSPOSING), _MOST_TRANSPOSING)
    return cost * spec.rows <= layout.native.lanes


def of_columns(spec: Spec, lanes: int) -> tuple[SparseSchedule, int]:
    """The tasks of packets whose lanes are columns, and how many of the output's first splits are to be left out.

    The first task is the last whole vector of columns. Some of its lanes repeat columns that the other tasks have.
    """
    useful = spec.columns // (_LEAST_COLUMN_SPLIT * max(spec.k, 1))
    splits = max(min(_TASKS // (spec.batches * spec.rows), useful), 1)
    with outside_transforms():
        return _of_columns(spec.rows, spec.columns, lanes, splits), lanes - spec.columns % lanes


@lru_cache(maxsize=16)
def _of_columns(rows: int, columns: int, lanes: int, splits: int) -> SparseSchedule:
    cuts = [lanes * (columns // lanes * n // splits) for n in range(splits + 1)]
    intervals = [[*own, 0, 0] for own in [(columns - lanes, columns), *pairwise(cuts)]]
    tasks = [[row, row + 1, 2 * split, split] for split in range(splits + 1) for row in range(rows)]
    integers = partial(torch.tensor, dtype=torch.int32, device="cpu")
    return SparseSchedule(integers(tasks), integers(intervals).view(-1, 2), lanes * (splits + 1))


@lru_cache(maxsize=16)
def _dense(rows: int, columns: int, packet_rows: int, splits: int) -> SparseSchedule:
    with outside_transforms():
        edges, interval = torch.tensor([[0, rows], [0, columns]], device="cpu")
        return sparse_schedule(BlockCSR.ragged(edges, interval[None]), packet_rows, 1, splits)
