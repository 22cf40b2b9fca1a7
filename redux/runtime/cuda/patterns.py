"""A pattern and its tasks by one launch each (kernels/patterns.cuh).

PyTorch's operations take some forty launches for the same, which is longer than a reduction over small groups takes.
"""

from functools import cache

import torch
from torch import Tensor

from ...codegen.cuda.arguments import Integers, RaggedArguments, Task, TaskArguments
from ...codegen.cuda.source import PATTERNS
from ..sparsity import BlockCSR, Sizes
from ..tasks import SHORT, SparseSchedule
from . import driver
from .driver import Function
from .kernels import load_source

_THREADS = 256


def ragged(blocks: Tensor, ends: Tensor | None, intervals: Tensor, rows: int, columns: int) -> BlockCSR | None:
    """As `runtime.ragged.build`, for arrays of int32 or int64."""
    bands, device = blocks.shape[0], blocks.device
    parts = len(Sizes._fields) + 1, bands + 1, bands, bands, 2 * bands
    memory = torch.zeros(sum(parts), dtype=torch.int64, device=device)
    sizes, edges, starts, lengths, listed = memory.split_with_sizes(parts)
    given = _integers(blocks), Integers() if ends is None else _integers(ends), _integers(intervals)
    with driver.Current(device) as stream:
        arguments = RaggedArguments(*given, bands, rows, columns, sizes, edges, starts, lengths, listed)
        _kernels(device)[0](-(-bands // _THREADS), 1, _THREADS, arguments, stream)
    *counts, is_invalid = sizes.tolist()
    found = BlockCSR(edges, starts, lengths, listed.view(torch.int32).view(-1, 2), Sizes(*counts), is_ragged=True)
    return None if is_invalid else found


def _integers(array: Tensor) -> Integers:
    return Integers(array, array.stride(0), array.stride(-1), array.dtype == torch.int64)


def whole_bands(csr: BlockCSR, block_rows: int, alignment: int) -> SparseSchedule:
    """As `sparse_schedule` with one split, but with some idle tasks."""
    sizes, device = csr.sizes, csr.edges.device
    fits = sizes.tallest + alignment - 1 <= block_rows
    divisor, spare = (sizes.rows + 1, 1) if fits else (block_rows, 2 if alignment > 1 else 1)
    count = sizes.rows // divisor + spare * csr.bands
    tasks = csr.intervals.new_empty((count, len(Task._fields)))
    lengths = csr.intervals.new_empty(count) if sizes.longest > SHORT else None
    pattern = csr.edges, csr.starts, csr.lengths, csr.bands, csr.intervals.shape[0] - 1
    arguments = TaskArguments(*pattern, block_rows, alignment, divisor, spare, count, tasks, lengths)
    with driver.Current(device) as stream:
        _kernels(device)[1](-(-count // _THREADS), 1, _THREADS, arguments, stream)
    return SparseSchedule(tasks if lengths is None else tasks[lengths.argsort(descending=True)], csr.intervals, 1)


@cache
def _kernels(device: torch.device) -> tuple[Function, Function]:
    module = load_source(PATTERNS, device)
    return Function(module, "build_ragged"), Function(module, "list_tasks")
