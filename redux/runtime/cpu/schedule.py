"""A problem's tasks: packets of rows, and splits of the columns where the packets alone are too few to share."""

from functools import lru_cache

import numpy as np
import torch

from ..problem import Spec
from ..pytorch_internals import outside_transforms
from ..sparsity import BlockCSR
from ..tasks import SparseSchedule, sparse_schedule

_TASKS = 128  # enough for any number of threads
_PACKET = 64  # rows that count as one task here, so that the splits do not depend on the processor
MOST_SPLIT_ROWS = _TASKS * _PACKET  # rows times splits, if there are several
_LEAST_SPLIT, _PER_NEIGHBOUR = 4096, 256  # columns. Each split of a search finds its own neighbours from nothing


def schedule(spec: Spec, csr: BlockCSR | None, packet_rows: int, may_split: bool = True) -> SparseSchedule:
    packets, columns = -(-spec.rows // _PACKET), int(csr.lengths.max()) if csr else spec.columns
    useful = columns // (_LEAST_SPLIT + _PER_NEIGHBOUR * spec.k)
    splits = max(min(_TASKS // (spec.batches * packets), useful), 1) if may_split else 1
    with outside_transforms():
        if csr is None:
            return _dense(spec.rows, spec.columns, packet_rows, splits)
        return csr.derived(sparse_schedule, packet_rows, 1, splits)


@lru_cache(maxsize=16)
def _dense(rows: int, columns: int, packet_rows: int, splits: int) -> SparseSchedule:
    intervals = torch.tensor([[0, columns], [0, 0]], dtype=torch.int32, device="cpu")
    whole = BlockCSR(np.array([0, rows]), np.array([0]), np.array([columns]), intervals)
    return sparse_schedule(whole, packet_rows, 1, splits)
