"""Shares a kernel's tasks among PyTorch's number of threads, so that the call can be interrupted.

PyTorch's OpenMP threads spin for milliseconds after each of its operations, and would take the cores from any others.
So they take the tasks themselves, and return to Python at intervals. Long tasks go to threads of their own instead,
as do all where PyTorch has no such team.
"""

import ctypes
import multiprocessing
import os
import time
from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from threading import Thread
from typing import NamedTuple

import torch
from torch import Tensor

from ...codegen.cpu.worker import ALIGNMENT, Queue, team_source, worker_source
from .compiler import Kernel, host

_SECONDS_PER_THREAD = 1e-4  # less work does not pay for waking one
_BRIEF_SECONDS = 0.02  # by the estimate, which may be ten times too low: the most for which an interrupt must wait
_ROUND_NANOSECONDS = 200_000_000  # after which a team returns to Python
_WAKING_SECONDS = 0.1  # on Windows, Ctrl-C does not end a wait
_TAKEN, _JOINED, _DEADLINE, _IS_STOPPED = map(Queue._fields.index, ("taken", "joined", "deadline", "is_stopped"))

# OpenMP's threads do not survive a fork, and a child would wait for them for ever, in PyTorch's operations too. So they
# end before it, and start again when they are needed. A worker that was forked before this import cannot trust them.
_WAS_FORKED = multiprocessing.parent_process() is not None and multiprocessing.get_start_method() == "fork"
_PROCESS = ctypes.pythonapi  # it has the symbols of the whole process, and so of PyTorch's OpenMP library
_HAS_TEAM = hasattr(_PROCESS, "GOMP_parallel") and hasattr(_PROCESS, "omp_pause_resource_all") and not _WAS_FORKED
_SOFT_PAUSE = 1
if _HAS_TEAM:
    os.register_at_fork(before=lambda: _PROCESS.omp_pause_resource_all(_SOFT_PAUSE))


class Work(NamedTuple):
    """The times are rough estimates, on one thread."""

    tasks: int
    seconds: float
    longest_seconds: float = 0  # of one task
    scratch_bytes: int = 0  # for each thread


def run(kernel: Kernel, arguments: Iterable[Tensor | int], work: Work) -> Sequence[int]:
    """The kernel gets the arguments as 8-byte words, a tensor as its address. Returns the words as it leaves them."""
    held = list(arguments)
    words = array("q", [each if isinstance(each, int) else each.data_ptr() for each in held])
    team = torch.get_num_threads()
    threads = min(team, work.tasks, 1 + int(work.seconds / _SECONDS_PER_THREAD))
    own_bytes = _aligned(work.scratch_bytes)
    scratch = torch.empty(threads * own_bytes + ALIGNMENT, dtype=torch.uint8, device="cpu")
    addresses = kernel.address, words.buffer_info()[0], _aligned(scratch.data_ptr())
    queue = array("q", Queue(0, 0, work.tasks, threads, *addresses, own_bytes, 0, 0))
    address = queue.buffer_info()[0]
    if threads == 1 and work.seconds <= _BRIEF_SECONDS:
        _worker().run(address, 0)
    elif _HAS_TEAM and min(work.seconds, work.longest_seconds) <= _BRIEF_SECONDS:
        while queue[_TAKEN] < work.tasks:
            queue[_JOINED], queue[_DEADLINE] = 0, time.clock_gettime_ns(time.CLOCK_MONOTONIC) + _ROUND_NANOSECONDS
            _team().run(address, team)  # a smaller team would end the other threads
    else:
        # A thread holds all that the kernel reads, since an interrupt may end this call before it.
        worker, held_by_threads = _worker(), (kernel, held, words, scratch, queue)
        helpers = [Thread(target=lambda *_: worker.run(address, 0), args=held_by_threads) for _ in range(threads)]
        try:
            _start_and_join(helpers)
        finally:
            queue[_IS_STOPPED] = 1
    return words


def _start_and_join(helpers: list[Thread]) -> None:
    for helper in helpers:
        helper.start()
    for helper in helpers:
        while helper.is_alive():
            helper.join(_WAKING_SECONDS)


def _aligned(number: int) -> int:
    return -(-number // ALIGNMENT) * ALIGNMENT


@lru_cache(maxsize=1)
def _worker() -> Kernel:
    return Kernel(worker_source(), host())


@lru_cache(maxsize=1)
def _team() -> Kernel:
    return Kernel(team_source(time.CLOCK_MONOTONIC), host())
