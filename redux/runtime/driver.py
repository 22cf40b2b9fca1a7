"""Loading and launching kernels through CuPy's driver binding. PyTorch owns the memory and the stream."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from ..codegen.gpus import Gpu


@cache
def gpu(device: torch.device) -> Gpu:
    properties: Any = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.shared_memory_per_block_optin)


@contextmanager
def current(device: torch.device) -> Iterator[None]:
    """Make the device's context current. PyTorch alone may not have, on a thread that has launched nothing yet."""
    from cupy.cuda import runtime

    with torch.cuda.device(device):
        runtime.setDevice(device.index)
        yield


class Function:
    """A kernel on the current device. Its one argument is a struct of 8-byte fields."""

    def __init__(self, module: int, name: str, threads: int, shared_bytes: int) -> None:
        from cupy.cuda import driver

        self._handle, self._launch = driver.moduleGetFunction(module, name), driver.launchKernel
        self._threads, self._shared_bytes = threads, shared_bytes
        driver.funcSetAttribute(self._handle, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
        per_processor = driver.occupancyMaxActiveBlocksPerMultiprocessor(self._handle, threads, shared_bytes)
        self.concurrent_blocks: int = per_processor * torch.cuda.get_device_properties().multi_processor_count

    def __call__(self, grid: tuple[int, int], fields: Sequence[int]) -> None:
        struct = (ctypes.c_int64 * len(fields))(*fields)
        arguments = ctypes.c_void_p(ctypes.addressof(struct))
        stream = torch.cuda.current_stream().cuda_stream
        geometry = *grid, 1, self._threads, 1, 1, self._shared_bytes
        self._launch(self._handle, *geometry, stream, ctypes.addressof(arguments), 0)


def load(cubin: bytes) -> int:
    """A module on the current device. It stays loaded, since a launch may still be queued."""
    from cupy.cuda import driver

    module: int = driver.moduleLoadData(cubin)
    return module
