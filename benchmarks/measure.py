"""Time, error and memory of one call, and their place in a Markdown table."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .data import Data
from .formulas import Formula

_CHECKED_ROWS = 256
_TIMED_SECONDS, _LEAST_CALLS, _MOST_CALLS = 0.5, 3, 200


class Measurement(NamedTuple):
    first_seconds: float  # with the analysis, and the compilation unless the disk cache has the kernel
    seconds: float  # the median of the warm calls
    error: float  # relative, or for neighbours the share of false ones
    extra_bytes: int | None  # at the peak, beyond the inputs; on a GPU only


def timed(call: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


def warm_seconds(call: Callable[[], object], device: torch.device) -> float:
    times = list[float]()
    while len(times) < _LEAST_CALLS or (sum(times) < _TIMED_SECONDS and len(times) < _MOST_CALLS):
        times.append(timed(call, device))
    return statistics.median(times)


def measure(call: Callable[..., Tensor], formula: Formula, data: Data) -> Measurement:
    device = data[0].device
    first, seconds = (timer(lambda: call(*data), device) for timer in (timed, warm_seconds))
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = call(*data)
        extra = torch.cuda.max_memory_allocated() - before
    else:
        result, extra = call(*data), None
    return Measurement(first, seconds, error(result, formula, data), extra)


def error(result: Tensor, formula: Formula, data: Data) -> float:
    """Against float64, on evenly spaced rows."""
    batches = data[0].shape[:-2].numel()
    rows = slice(None, None, max(data[0].shape[-2] // max(_CHECKED_ROWS // batches, 16), 1))
    exact = formula.exact(data[0][..., rows, :].double(), *(tensor.double() for tensor in data[1:]))
    result = result[..., rows, :]
    if result.is_floating_point():
        return float((result - exact).norm() / exact.norm())
    result = result[:, : exact.shape[1]]
    last = exact.topk(result.shape[1], largest=False).values[:, -1:]
    is_false = exact.gather(1, result.long()) > last + 2e-6 * last.abs()  # beyond float32's rounding
    return float(is_false.double().mean())


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
