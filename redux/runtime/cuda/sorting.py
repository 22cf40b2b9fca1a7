"""The sort that orders points for skipping (kernels/sort.cuh).

A call that cannot gain from skipping still pays for its sort, mostly by waiting for the launches. For 200,000 keys,
this one has 5 launches, where `torch.sort` has 22.
"""

from functools import cache

import torch

from ...codegen.cuda.arguments import SortArguments
from ...codegen.cuda.source import SORT
from .driver import Function
from .kernels import load_source

BYTES = 12  # of a key and its place

_WAYS, _BLOCK_KEYS = 4, 1024  # runs that a pass merges, and keys that a block sorts, as in sort.cuh
_THREADS = 256
_RUNS = [_BLOCK_KEYS * _WAYS**power for power in range(11)]  # each pass's run length, for up to 2**32 keys


def sort(keys: int, spare: int, batches: int, count: int, device: torch.device, stream: int, verdict: int = 0) -> None:
    """Sorts each batch's `count` keys, in place and stably. They are int64, and not negative.

    `keys` and `spare` are addresses, each of BYTES for every key. Behind the keys, the sort leaves the places that they
    had, as uint32. The device must be `Current`. If `verdict` is the address of a pilot's, the launches do nothing
    unless that is negative.
    """
    sort_runs, merge_runs = _sort_kernels(device)
    runs = [run for run in _RUNS if run < count]
    final, other = (keys, keys + 8 * batches * count), (spare, spare + 8 * batches * count)
    # The passes alternate between two pairs of arrays, and the last must write to the final one.
    source, target = (other, final) if len(runs) % 2 else (final, other)
    blocks = -(-count // _BLOCK_KEYS)
    sort_runs(batches * blocks, 1, _BLOCK_KEYS, SortArguments(*final, *source, count, 1, blocks, verdict), stream)
    blocks = -(-count // _THREADS)
    for run in runs:
        merge_runs(batches * blocks, 1, _THREADS, SortArguments(*source, *target, count, run, blocks, verdict), stream)
        source, target = target, source


@cache
def _sort_kernels(device: torch.device) -> tuple[Function, Function]:
    module = load_source(SORT, device)
    return Function(module, "sort_runs"), Function(module, "merge_runs")
