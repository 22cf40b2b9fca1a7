"""A small sum's launches, worked out once for its sizes. A call then allocates twice, and fills in a few addresses.

For small problems the host is slower than the GPU, and deriving the launches anew would take most of its time.
"""

from array import array
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from ...codegen.cuda.arguments import Interval, Output
from ..problem import Problem, Spec
from ..sparsity import BlockCSR
from ..states import State
from . import driver, launches, operands, schedule, sums
from .driver import Step, packed
from .kernels import Kernels
from .launches import Dense, Launch

MOST_PAIRS = 2**30  # a larger sum hides the host's time
_MOST_BYTES = 2**25  # of the workspace, which is held whole until the result is written
# In a script, an address is an offset into buffer number n, plus (n + 1) << _SHIFT. No size comes near that.
_SHIFT = 48
_WORDS, _WORKSPACE, _TOTALS, _SHIFTS, _TASKS, _INTERVALS, _FIRST_VARIABLE = range(7)


class Script(NamedTuple):
    """The packed arguments of a sum's launches, with offsets in the place of addresses."""

    words: array  # type: ignore[type-arg]  # for each launch: the address of its arguments, and then those
    addresses: list[tuple[int, int]]  # the words that hold offsets, each with its buffer
    launches: list[tuple[Any, int, int, int, int]]  # what starts a kernel, its grid, and the offset of its words
    workspace: int  # in reals
    results: list[tuple[int, ...]]  # their shapes
    variables: list[int]

    def run(self, problem: Problem, tasks: int = 0, intervals: int = 0) -> State:
        """Under a pattern, it takes the addresses of the launch's tasks and intervals."""
        like = problem.tensors[0]
        memory = [operands.readable(problem.tensors[index]) for index in self.variables]
        workspace, state = like.new_empty(self.workspace), tuple(map(like.new_empty, self.results))
        words = self.words[:]
        first = words.buffer_info()[0]
        bases = [first, workspace.data_ptr(), state[0].data_ptr(), state[-1].data_ptr(), tasks, intervals]
        bases += map(torch.Tensor.data_ptr, memory)
        for index, buffer in self.addresses:
            words[index] += bases[buffer]
        with driver.Current(like.device) as stream:
            for launch, x, y, threads, offset in self.launches:
                launch(x, y, threads, first + offset, stream)
        return state


def run(kernels: Kernels, problem: Problem, csr: BlockCSR | None) -> State | None:
    """The sum by its script; None if it has none."""
    spec, device = problem.spec, problem.tensors[0].device
    if csr is None:
        found = script(kernels, spec, operands.batched(problem), device)
        return found and found.run(problem)
    with driver.Current(device):
        launch = launches.of_csr(kernels, spec, csr, schedule.task_overhead(kernels.geometry, 0))
    shape = Launch(*launch[:3], _address(_TASKS), _address(_INTERVALS))
    found = script(kernels, spec, operands.batched(problem), device, shape)
    return found and found.run(problem, *packed(launch[3:], []))


@lru_cache(maxsize=1024)
def script(
    kernels: Kernels, spec: Spec, batched: tuple[int, ...], device: torch.device, sparse: Launch | None = None
) -> Script | None:
    """The script of a sum whose variables with the numbers `batched` have a batch axis; None if it takes much memory.

    It is dense, unless it is given a pattern's launch.
    """
    prepared = operands.lay_out(kernels.preparing, spec, batched)
    with driver.Current(device):
        overhead = schedule.task_overhead(kernels.geometry, 0)
        launch = sparse or launches.dense(kernels, spec, Interval(0, spec.columns), overhead)
    splits, task_bytes = (launch.launch.splits, 4 * launch.words) if isinstance(launch, Dense) else (launch.splits, 0)
    outputs = [shape.numel() * dtype.itemsize for shape, dtype in sums.output_shapes(kernels, spec, splits)]
    sizes = (driver.aligned(size) for size in (prepared.size, task_bytes, *outputs))
    scratch, tasks, *output, end = accumulate(sizes, initial=_address(_WORKSPACE))
    if end - scratch > _MOST_BYTES:
        return None

    variables = [_address(_FIRST_VARIABLE + n) for n in range(len(prepared.variables))]
    steps, inputs = operands.steps(prepared, scratch, variables)
    if isinstance(launch, Dense):
        scheduling, launch = launch.at(tasks, device)
        steps.append(scheduling)
    arguments = sums.arguments_of(kernels, launch.schedule(spec, Output(output[0], output[-1], k=0)), inputs)
    results = sums.state_shapes(kernels, spec)
    merging = sums.merging_step(
        kernels, spec, splits, output[: len(results)], [*map(_address, (_TOTALS, _SHIFTS))], device
    )
    steps += Step(kernels.reduce, *launch.grid, arguments), merging
    if kernels.retake:
        steps.append(sums.retaking_step(kernels.retake, spec, splits, arguments, _address(_TOTALS), results[0][-1]))

    words: list[int] = []
    listed = []
    for function, x, y, threads, record in steps:
        listed.append((function.launch, x, y, threads, 8 * len(words)))
        words.append(_address(_WORDS) + 8 * (len(words) + 1))
        packed(record, words)
    addresses = [(index, (word >> _SHIFT) - 1) for index, word in enumerate(words) if word >> _SHIFT > 0]
    for index, buffer in addresses:
        words[index] -= _address(buffer)
    reals = (end - scratch) // spec.dtype.itemsize
    return Script(array("q", words), addresses, listed, reals, results, prepared.variables)


def _address(buffer: int) -> int:
    return (buffer + 1) << _SHIFT
