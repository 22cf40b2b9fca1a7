"""What differs between devices: float64, free memory, graph capture and asynchronous copies.

Apple's GPUs have no float64, so what needs it is done on the host.
"""

import math

import psutil
import torch
from torch import Tensor

_WITHOUT = ("mps",)  # the types of device that have no float64
_SMALL_BYTES = 2**26  # up to this much memory is taken to be free


def has_float64(device: torch.device) -> bool:
    return device.type not in _WITHOUT


def as_float64(tensor: Tensor) -> Tensor:
    """The tensor in float64, on the host if its device has none."""
    return (tensor if has_float64(tensor.device) else tensor.cpu()).double()


def like(wide: Tensor, original: Tensor) -> Tensor:
    """The inverse of `as_float64`: `wide` in the original's dtype, and then on its device."""
    return wide.to(original.dtype).to(original.device)


def free_bytes(device: torch.device) -> int:
    """The bytes that PyTorch could still allocate on a GPU, within the process's share of its memory."""
    free, total = torch.cuda.mem_get_info(device)
    allocated = torch.cuda.memory_allocated(device)
    allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    return max(min(free + torch.cuda.memory_reserved(device), allowed) - allocated, 0)


def available_bytes(device: torch.device, wanted: int) -> float:
    """The memory that is free on any device. Asking takes time, so a small amount that is `wanted` counts as free."""
    if wanted <= _SMALL_BYTES or device.type == "meta":
        return math.inf
    return free_bytes(device) if device.type == "cuda" else psutil.virtual_memory().available


class Readback:
    """An integer on its way from a device to the host, which never waits for it. In a capture it never arrives."""

    def __init__(self, scalar: Tensor) -> None:
        self._arrival = None
        if not is_capturing(scalar.device):
            module = torch.get_device_module(scalar.device)
            self._copy, self._arrival = scalar.to("cpu", non_blocking=True), module.Event()
            self._arrival.record(module.current_stream(scalar.device))

    def peek(self) -> int | None:
        return int(self._copy) if self._arrival and self._arrival.query() else None


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured on the device's current stream."""
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
