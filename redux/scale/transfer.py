"""Copies from the host to a GPU that overlap its kernels, in a thread and on a CUDA stream of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import Tensor

# Pageable memory goes through pinned slabs: all the host's cores fill one while the GPU fetches the one before.
_SLAB_BYTES = 2**25

Arrival = Callable[[], list[Tensor]]  # waits for the copies, and returns them ready for the current stream
Start = Callable[[Sequence[Tensor]], Arrival]


@contextmanager
def copier(source: torch.device, device: torch.device) -> Iterator[Start]:
    """Yields a function that starts to copy some tensors from `source` to `device`, and returns their `Arrival`."""
    if source.type != "cpu" or device.type != "cuda":
        yield lambda tensors: lambda: [tensor.to(device) for tensor in tensors]
        return
    own = torch.cuda.Stream(device)
    current = torch.cuda.current_stream(device)
    thread = ThreadPoolExecutor(1)

    def copy(tensors: Sequence[Tensor], copies: Sequence[Tensor], is_free: torch.cuda.Event) -> torch.cuda.Event:
        with torch.cuda.device(device), torch.cuda.stream(own), torch.inference_mode():
            # Wait for the kernels that last used this memory. That also keeps the host from running ahead.
            is_free.synchronize()
            for tensor, target in zip(tensors, copies, strict=True):
                for slab, part in _slabs(tensor, target):
                    part.copy_(_pinned(slab), non_blocking=True)
            done: torch.cuda.Event = own.record_event()
            return done

    def start(tensors: Sequence[Tensor]) -> Arrival:
        copies = [torch.empty(tensor.shape, dtype=tensor.dtype, device=device) for tensor in tensors]
        done = thread.submit(copy, tensors, copies, current.record_event())

        def arrival() -> list[Tensor]:
            current.wait_event(done.result())
            return copies

        return arrival

    try:
        yield start
    finally:
        thread.shutdown()
        own.synchronize()


def _slabs(source: Tensor, target: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Cuts both tensors alike, into pairs of views of at most `_SLAB_BYTES`."""
    if source.nbytes <= _SLAB_BYTES:
        yield source, target
    elif len(source) == 1:
        yield from _slabs(source[0], target[0])
    else:
        step = max(_SLAB_BYTES * len(source) // source.nbytes, 1)
        for both in zip(source.split(step), target.split(step), strict=True):
            yield from _slabs(*both)


def _pinned(slab: Tensor) -> Tensor:
    if slab.is_pinned() and slab.is_contiguous() and not slab.is_neg():
        return slab
    return torch.empty(slab.shape, dtype=slab.dtype, device="cpu", pin_memory=True).copy_(slab)
