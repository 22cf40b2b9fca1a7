"""The sort of a walk's lists of pairs (codegen/cpu/lists.py)."""

from functools import cache

from torch import Tensor

from ...codegen.cpu import lists
from ...codegen.cpu.builder import REALS
from ...codegen.cpu.processor import Processor
from ..backend import LONGEST_SORTED
from . import threads
from .compiler import Kernel

_SECONDS_PER_ENTRY = 1e-8


def sort(processor: Processor, offsets: Tensor, entries: Tensor, columns: Tensor, weights: Tensor) -> None:
    lines = len(offsets) - 1
    work = threads.Work(
        tasks=-(-lines // lists.SORTED_LINES),
        seconds=_SECONDS_PER_ENTRY * len(entries),
        scratch_bytes=4 * (LONGEST_SORTED + lists.SORT_LANES),
    )
    arguments = lists.SortArguments(lines, offsets, entries, columns, weights)
    threads.run(_sorting(entries.element_size(), processor), arguments, work)


@cache
def _sorting(real_bytes: int, processor: Processor) -> Kernel:
    return Kernel(lists.sort_source(REALS[real_bytes]), processor)
