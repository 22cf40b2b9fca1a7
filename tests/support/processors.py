"""Processors for which the tests compile the `simd` engine's kernels, and those of them that this host can run."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from redux.codegen.cpu.processor import Processor
from redux.runtime.cpu import choice
from redux.runtime.cpu.compiler import host

_X86 = host().triple if host().triple.startswith("x86_64") else "x86_64-unknown-linux-gnu"
PROCESSORS = {
    "avx512": Processor(_X86, "x86-64-v4", "+avx512f,+avx512dq,+avx512bw,+avx512vl"),
    "avx2": Processor(_X86, "x86-64-v3", "+avx2,+fma"),
    "sse2": Processor(_X86, "x86-64", "+sse2"),
    "neon": Processor("aarch64-unknown-linux-gnu", "generic", "+neon"),
}
RUNNABLE = [
    pytest.param(processor, id=name)
    for name, processor in PROCESSORS.items()
    if processor.triple == host().triple and set(processor.features.split(",")) <= set(host().features.split(","))
] or [pytest.param(host(), id="host")]


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def expanding():
    """As on a processor where a product is cheaper than a distance. A search has its filter among few columns too."""
    with mock.patch.object(Processor, "adds_for_free", False), mock.patch.object(choice, "_COLUMNS_PER_NEIGHBOUR", 0):
        yield
