"""An H100 on the CPU: the CUDA back end with its own kernels, which g++ compiles for the host.

It checks their logic where there is no GPU: indices, barriers and the order of the launches. It shows nothing of a
GPU's rounding, its memory model or its speed. It takes about a second for four million pairs, and has the tensor
cores' instructions for fp16 and fp64, and wgmma for bf16. A fault in a kernel ends the process.
"""

import ctypes
import hashlib
import subprocess
import sys
from array import array
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch

from redux.codegen.cuda.hardware import GPUS
from redux.codegen.cuda.headers import headers
from redux.runtime.cuda import availability, compiler, driver

from .translation import for_the_host

_GPU = GPUS[90]
_FLAGS = "-O1 -std=c++17 -march=native -ffp-contract=off -fno-strict-aliasing -fpermissive -w -Wno-narrowing"
# Each library keeps its own threads, and jumps between their stacks.
_LIBRARY_FLAGS = "-shared -fPIC -fno-gnu-unique -Wl,-Bsymbolic -U_FORTIFY_SOURCE"


class _Function:
    processors = 2

    def __init__(self, module, name, shared_bytes=0):
        self._launch, self._entry, self._shared_bytes = module.launch, getattr(module, f"call_{name}"), shared_bytes

    def concurrent_blocks(self, *_):
        return self.processors

    def __call__(self, x, y, threads, arguments, stream, shared_bytes=None):
        words = array("q", driver.packed(arguments, []))
        shared = self._shared_bytes if shared_bytes is None else shared_bytes
        self._launch(self._entry, x, y, threads, shared, ctypes.c_void_p(words.buffer_info()[0]))

    def launch(self, x, y, threads, pointers, stream):
        self._launch(self._entry, x, y, threads, self._shared_bytes, ctypes.c_void_p.from_address(pointers))


def _library(source, folder):
    """The path of the compiled source, which is built unless the folder has it."""
    path = folder / f"{hashlib.sha256(repr((source, headers())).encode()).hexdigest()}.so"
    if not path.exists():
        with TemporaryDirectory(dir=folder) as scratch:
            for name, text in headers().items():
                Path(scratch, name).write_text(text, encoding="utf-8")
            expanded = _gxx(source, "-E", "-P", "-undef", "-D__CUDA_ARCH__=900", f"-I{scratch}")
            built = Path(scratch, "built.so")
            _gxx(
                for_the_host(expanded), *f"{_FLAGS} {_LIBRARY_FLAGS}".split(), f"-I{Path(__file__).parent}", "-o", built
            )
            built.rename(path)
    return str(path)


def _gxx(source, *arguments):
    done = subprocess.run(["g++", "-x", "c++", "-", *arguments], input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextmanager
def emulated_gpu(folder):
    """Within it, reductions of CPU tensors take the CUDA back end. Memory that should be written first holds litter."""
    new_empty = torch.Tensor.new_empty

    def littered(like, *arguments, **options):
        tensor = new_empty(like, *arguments, **options)
        tensor.view(-1).view(torch.uint8).fill_(0x7B)
        return tensor

    stand_ins = {"Module": lambda path, _: ctypes.CDLL(path), "Function": _Function}
    with ExitStack() as patches:
        for patch in (
            mock.patch.object(availability, "target", lambda *_: _GPU),
            mock.patch.object(compiler, "cubin", lambda source, *_: _library(source, folder)),
            mock.patch.multiple(
                driver, Current=lambda _: nullcontext(0), gpu=lambda _: _GPU, beside_captures=nullcontext
            ),
            mock.patch.object(torch.Tensor, "new_empty", littered),
        ):
            patches.enter_context(patch)
        for name, module in [*sys.modules.items()]:
            for attribute in stand_ins.keys() & vars(module) if name.startswith("redux.runtime.cuda.") else ():
                patches.enter_context(mock.patch.object(module, attribute, stand_ins[attribute]))
        yield
