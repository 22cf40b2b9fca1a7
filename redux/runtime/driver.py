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
def current(device: torch.device) -> Iterator[torch.cuda.Stream]:
    """PyTorch's stream, with the device's context current: on a thread that has launched nothing, it may not be."""
    from cupy.cuda import runtime

    with torch.cuda.device(device.index):
        runtime.setDevice(device.index)
        yield torch.cuda.current_stream(device.index)


class Function:
    """A kernel on the current device. Its one argument is a struct of 8-byte fields."""

    def __init__(self, cubin: bytes, name: str, threads: int, shared_bytes: int, device: torch.device) -> None:
        from cupy.cuda import driver

        self._handle, self._launch = driver.moduleGetFunction(_module(cubin, device), name), driver.launchKernel
        self._threads, self._shared_bytes = threads, shared_bytes
        driver.funcSetAttribute(self._handle, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
        per_processor = driver.occupancyMaxActiveBlocksPerMultiprocessor(self._handle, threads, shared_bytes)
        self.concurrent_blocks: int = per_processor * torch.cuda.get_device_properties(device).multi_processor_count

    def __call__(self, grid: tuple[int, int], fields: Sequence[int], stream: torch.cuda.Stream) -> None:
        struct = (ctypes.c_int64 * len(fields))(*fields)
        arguments = ctypes.c_void_p(ctypes.addressof(struct))
        geometry = *grid, 1, self._threads, 1, 1, self._shared_bytes
        self._launch(self._handle, *geometry, stream.cuda_stream, ctypes.addressof(arguments), 0)


@cache
def _module(cubin: bytes, device: torch.device) -> int:
    """A module on the current device. It stays loaded, since a launch may still be queued."""
    from cupy.cuda import driver

    module: int = driver.moduleLoadData(cubin)
    return module
