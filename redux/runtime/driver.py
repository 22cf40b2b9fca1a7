"""Loading and launching kernels through CuPy's driver binding. PyTorch owns the memory and the stream."""

from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from ..codegen.gpus import Gpu


@cache
def gpu(device: torch.device) -> Gpu:
    properties: Any = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.shared_memory_per_block_optin)


class Current:
    """Makes a device and its context current, and gives PyTorch's stream there.

    On a thread that has launched nothing, the context may not be current although the device is.
    """

    def __init__(self, device: torch.device) -> None:
        self._index = device.index

    def __enter__(self) -> int:
        runtime = _cupy().runtime
        self._before = runtime.getDevice()
        runtime.setDevice(self._index)
        return torch._C._cuda_getCurrentRawStream(self._index)

    def __exit__(self, *_: object) -> None:
        if self._before != self._index:
            _cupy().runtime.setDevice(self._before)


def struct(fields: Sequence[int]) -> "array[int]":
    """A kernel's one argument: a struct of 8-byte fields."""
    return array("q", fields)


class Function:
    """A kernel on the current device."""

    def __init__(self, cubin: bytes, name: str, device: torch.device, shared_bytes: int = 0) -> None:
        driver = _cupy().driver
        self._handle, self._launch = driver.moduleGetFunction(_module(cubin, device), name), driver.launchKernel
        self._shared_bytes = shared_bytes
        self._processors: int = torch.cuda.get_device_properties(device).multi_processor_count
        driver.funcSetAttribute(self._handle, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)

    def concurrent_blocks(self, threads: int, shared_bytes: int | None = None) -> int:
        shared = self._shared_bytes if shared_bytes is None else shared_bytes
        each: int = _cupy().driver.occupancyMaxActiveBlocksPerMultiprocessor(self._handle, threads, shared)
        return each * self._processors

    def __call__(
        self, x: int, y: int, threads: int, argument: "array[int]", stream: int, shared_bytes: int | None = None
    ) -> None:
        shared = self._shared_bytes if shared_bytes is None else shared_bytes
        pointers = array("Q", argument.buffer_info()[:1])
        self._launch(self._handle, x, y, 1, threads, 1, 1, shared, stream, pointers.buffer_info()[0], 0)


@cache
def _cupy() -> Any:
    import cupy.cuda

    return cupy.cuda


@cache
def _module(cubin: bytes, device: torch.device) -> int:
    """A module on the current device. It stays loaded, since a launch may still be queued."""
    module: int = _cupy().driver.moduleLoadData(cubin)
    return module
