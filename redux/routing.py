"""The options `group`, `memory` and `progress`: the route by which a reduction's parts reach the engines."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .bindings import Bound
from .options import Keywords
from .placement import Work
from .runtime.driver import free_bytes, is_capturing
from .scale.ring import wire
from .scale.stream import Stream
from .shares import in_ring

_SMALL_BYTES = 2**26  # less host data goes to the GPU without a look at its free memory
_COPIES = 4  # of the data that a call may hold there: itself, packed forms and a gradient


def routed(work: Work, keywords: Keywords, asked: object) -> Work:
    """`asked` describes the reduction to the other ranks."""
    group, memory, progress = keywords.get("group"), _budget(keywords.get("memory")), bool(keywords.get("progress"))
    device, is_traced = work.bound.device or work.home, torch._C._len_torch_dispatch_stack() > 0
    if device.type == "meta":
        return work
    if group is None and memory is None and not progress:
        is_streamed = not is_traced and not work.bound.ranges and _is_too_large(work.bound, work.home, device)
        return _streamed(work, Stream(device)) if is_streamed else work
    option = "group" if group is not None else "memory" if memory else "progress"
    if work.bound.ranges:
        raise ValueError(f"{option} does not go with ranges: mask the formula with `where`")
    if is_traced or is_capturing(device):
        raise RuntimeError(f"a reduction with {option} cannot be traced or captured, since the host runs it in parts")
    if memory or progress:
        if group is not None and wire(group, work.home).type == "cuda" != work.home.type:
            raise ValueError("to stream host data, the group must send from the host: use Gloo, alone or beside NCCL")
        work = _streamed(work, Stream(device, memory, progress))
    return work if group is None else in_ring(work, group, asked)


def _budget(memory: Any) -> int | None:
    if memory is None:
        return None
    if isinstance(memory, bool) or not isinstance(memory, Real) or not 1 <= float(memory) < math.inf:
        raise ValueError(f"memory is a number of bytes, such as 4e9, not {memory!r}")
    return int(float(memory))


def _is_too_large(bound: Bound, home: torch.device, device: torch.device) -> bool:
    if home.type != "cpu" or device.type != "cuda":
        return False
    size = sum(b.data.numel() * max(b.data.element_size(), 4) for b in bound.bindings if isinstance(b.data, Tensor))
    return size > _SMALL_BYTES and _COPIES * size > free_bytes(device)


def _streamed(work: Work, stream: Stream) -> Work:
    return work._replace(bound=work.bound._replace(device=work.home), route=stream, keeps_dtypes=True)
