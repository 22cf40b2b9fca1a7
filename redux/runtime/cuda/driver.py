"""Loading and launching kernels through CuPy's driver binding. PyTorch owns the memory and the stream."""

import ctypes
import sys
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import torch

from ...codegen.cuda.hardware import Gpu
from ..devices import is_capturing
from ..pytorch_internals import enter_device, leave_device, raw_stream

_OUT_OF_MEMORY = 2  # the driver's status

_unused: deque[tuple[int, torch.device]] = deque()  # modules that wait to be unloaded
_captured: set["Module"] = set()  # a CUDA graph may replay these at any time


@cache
def gpu(device: torch.device) -> Gpu:
    properties: Any = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.shared_memory_per_block_optin)


def version() -> tuple[int, int]:
    """The latest version of CUDA that the driver supports."""
    number = _cupy().runtime.driverGetVersion()
    return number // 1000, number % 1000 // 10


class Current:
    """Makes a device current, and gives PyTorch's stream there. The thread's context is left as it was found.

    A context that is current on that device stays so, such as a green one, unless the primary one is asked for.
    On a thread that has launched nothing, no context may be current although the device is.
    """

    def __init__(self, device: torch.device, is_primary: bool = False) -> None:
        self._index, self._is_primary = device.index, is_primary

    def __enter__(self) -> int:
        self._context = _cupy().driver.ctxGetCurrent()
        self._before = enter_device(self._index)
        self._switches = self._is_primary or not self._context or self._before != self._index
        if self._switches:
            _cupy().runtime.setDevice(self._index)
        return raw_stream(self._index)

    def __exit__(self, *_: object) -> None:
        leave_device(self._before)
        if self._switches and self._context:
            _cupy().driver.ctxSetCurrent(self._context)


def aligned(size: int) -> int:
    """The bytes that an array takes in a workspace, where each starts at a multiple of 256."""
    return -(-size // 256) * 256


def packed(record: Sequence[Any], words: list[int]) -> list[int]:
    """Appends the fields of a record of codegen/cuda/arguments.py, as the 8-byte words of its C++ struct.

    A plain tuple stands for a record that is packed already, which spares small calls the recursion.
    """
    for field in record:
        if isinstance(field, int):
            words.append(field)
        elif type(field) is tuple:
            words += field
        elif isinstance(field, tuple):
            packed(field, words)
        else:
            words.append(0 if field is None else field.data_ptr())
    return words


class Module:
    """Compiled code on a device. Once nothing holds it, a later module's loading unloads it."""

    def __init__(self, cubin: bytes, device: torch.device) -> None:
        if not is_capturing(device):
            _unload_the_unused()
        with Current(device, is_primary=True):  # it outlasts any green context
            self.handle: int = _with_memory(_cupy().driver.moduleLoadData, cubin)
        self.device = device
        weakref.finalize(self, _unused.append, (self.handle, device))


def _unload_the_unused() -> None:
    """The driver itself waits for a module's launches. Synchronising the device would spoil any thread's capture."""
    with suppress(IndexError):
        while True:
            handle, device = _unused.popleft()
            with Current(device, is_primary=True), beside_captures():
                _cupy().driver.moduleUnload(handle)


@contextmanager
def beside_captures() -> Iterator[None]:
    """In CUDA's relaxed mode, this thread's calls leave other threads' graph captures alone. CuPy lacks the switch."""
    exchange = _library().cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(_cupy().runtime.streamCaptureModeRelaxed)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


def _with_memory(call: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the driver. If it lacks memory for code or spilled registers, PyTorch's cache is emptied for a retry."""
    for is_last in (False, True):
        try:
            return call(*arguments)
        except _cupy().driver.CUDADriverError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            if is_last:
                raise torch.OutOfMemoryError("CUDA out of memory: the driver has no room for a kernel") from error
            torch.cuda.empty_cache()


class Function:
    """A loaded kernel. Call it only while its device is `Current`."""

    def __init__(self, module: Module, name: str, shared_bytes: int = 0) -> None:
        driver = _cupy().driver
        self._module = module
        self._launch = driver.launchKernel
        self._shared_bytes = shared_bytes
        self.processors: int = torch.cuda.get_device_properties(module.device).multi_processor_count
        with Current(module.device, is_primary=True):
            self._handle = _with_memory(driver.moduleGetFunction, module.handle, name)
            attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.funcSetAttribute(self._handle, attribute, shared_bytes)

    def concurrent_blocks(self, threads: int, shared_bytes: int | None = None) -> int:
        shared = self._shared_bytes if shared_bytes is None else shared_bytes
        each: int = _cupy().driver.occupancyMaxActiveBlocksPerMultiprocessor(self._handle, threads, shared)
        return each * self.processors

    def __call__(
        self, x: int, y: int, threads: int, arguments: tuple[Any, ...], stream: int, shared_bytes: int | None = None
    ) -> None:
        """Launches a grid of x × y blocks, with one record of codegen/cuda/arguments.py."""
        words = array("q", packed(arguments, [0]))  # the driver takes a list of pointers: here one, to what follows it
        address, _ = words.buffer_info()
        words[0] = address + 8
        self.launch(x, y, threads, address, stream, shared_bytes)

    def launch(self, x: int, y: int, threads: int, pointers: int, stream: int, shared_bytes: int | None = None) -> None:
        """As a call, given the address of a pointer to the packed arguments."""
        shared = self._shared_bytes if shared_bytes is None else shared_bytes
        if torch.cuda.is_current_stream_capturing():
            _captured.add(self._module)
        _with_memory(self._launch, self._handle, x, y, 1, threads, 1, 1, shared, stream, pointers, 0)


class Step(NamedTuple):
    """A launch that is yet to be made."""

    function: Function
    x: int
    y: int
    threads: int
    arguments: tuple[Any, ...]

    def run(self, stream: int) -> None:
        self.function(self.x, self.y, self.threads, self.arguments, stream)


@cache
def _library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@cache
def _cupy() -> Any:
    import cupy.cuda

    return cupy.cuda
