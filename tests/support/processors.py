"""Processors for which the tests compile the `simd` engine's kernels, and those of them that this host can run."""

import pytest

from redux.codegen.cpu.layout import Processor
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
