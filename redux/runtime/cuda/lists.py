"""Lists of pairs on a GPU, by the kernels that evaluate a mask as written (kernels/lists.cuh)."""

from functools import cache

import torch
from torch import Tensor

from ...codegen.cuda.arguments import Interval, ListArguments, Output
from ...codegen.cuda.source import sort_lists_source
from ..backend import Listing
from ..problem import Problem
from ..sparsity import BlockCSR
from . import driver, launches, operands, schedule, sums
from .driver import Function
from .kernels import Kernels, load_source
from .skipping import Attempt

_SORT_THREADS = 256


def by_direct(kernels: Kernels, problem: Problem, csr: BlockCSR | None) -> Listing:
    """Counts the pairs on `direct`. Each split of the columns then fills its own part of a row's list."""
    spec, like = problem.spec, problem.tensors[0]
    with driver.Current(like.device) as stream:
        inputs, memory = operands.prepared(kernels.preparing, problem, stream)
        overhead = schedule.task_overhead(kernels.geometry, 0)
        if csr is None:
            launch = launches.over(kernels, spec, Interval(0, spec.columns), overhead, like, stream)
        else:
            launch = launches.of_csr(kernels, spec, csr, overhead)

    def run(entries: Tensor | None, numbers: Tensor, _held: object = memory) -> None:
        """Counts into `numbers`, or fills `entries` from those starts. `_held` keeps the operands alive."""
        with driver.Current(like.device) as stream:
            tasks = launch.schedule(spec, Output(entries, numbers, 0))
            kernels.reduce(*launch.grid, sums.arguments_of(kernels, tasks, inputs), stream)

    counts = like.new_empty((launch.splits, spec.batches, spec.rows), dtype=torch.int64)
    run(None, counts)
    if launch.splits == 1:
        return Listing(counts[0], run)
    return Listing(counts.sum(0), lambda entries, starts: run(entries, counts.cumsum(0) - counts + starts))


def by_walk(attempt: Attempt, problem: Problem) -> Listing | None:
    """None if the pilot finds that the walk does not pay. This waits for its verdict."""
    counts = problem.tensors[0].new_empty((problem.batches, problem.rows), dtype=torch.int64)
    attempt.walk_into(Output(None, counts, 0))
    if int(attempt.over_budget) >= 0:
        return None
    return Listing(counts, lambda entries, starts: attempt.walk_into(Output(entries, starts, 0)), _sort)


def _sort(offsets: Tensor, entries: Tensor, columns: Tensor, weights: Tensor) -> None:
    lines = len(offsets) - 1
    with driver.Current(entries.device) as stream:
        arguments = ListArguments(lines, offsets, entries, columns, weights)
        kernel = _sorting(entries.element_size(), entries.device)
        kernel(-(-32 * lines // _SORT_THREADS), 1, _SORT_THREADS, arguments, stream)


@cache
def _sorting(real_bytes: int, device: torch.device) -> Function:
    return Function(load_source(sort_lists_source(real_bytes), device), "sort_lists")
