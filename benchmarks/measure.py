"""Time, error and memory of one call, and their place in a Markdown table."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .data import Data
from .formulas import Formula

_CHECKED_ROWS, _LEAST_JUDGED = 256, 1e-30
_TIMED_SECONDS, _LEAST_CALLS, _MOST_CALLS = 0.5, 3, 200


class Errors(NamedTuple):
    """Relative, or for neighbours the share of false ones."""

    whole: float
    worst_row: float


class Measurement(NamedTuple):
    first_seconds: float  # with the analysis, and the compilation unless the disk cache has the kernel
    seconds: float  # the median of the warm calls
    errors: Errors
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
    return Measurement(first, seconds, errors(result, formula, data), extra)


def errors(result: Tensor, formula: Formula, data: Data) -> Errors:
    """Against float64, on evenly spaced rows."""
    result, exact = _checked_rows(result), _dense(formula, data, torch.float64)
    if result.is_floating_point():
        return Errors(float((result - exact).norm() / exact.norm()), worst_row(result, exact))
    result = result[:, : exact.shape[1]]
    last = exact.topk(result.shape[1], largest=False).values[:, -1:]
    is_false = exact.gather(1, result.long()) > last + 2e-6 * last.abs()  # beyond float32's rounding
    return Errors(float(is_false.double().mean()), float(is_false.double().mean(1).max()))


def dense_worst_row(formula: Formula, data: Data) -> float | None:
    """That of the formula as written in float32, by which the accuracy contract judges a sum."""
    if formula.is_search or data[0].dtype == torch.float64:
        return None
    return worst_row(_dense(formula, data, torch.float32).to(data[0].dtype), _dense(formula, data, torch.float64))


def _dense(formula: Formula, data: Data, dtype: torch.dtype) -> Tensor:
    return formula.exact(*(tensor.to(dtype) for tensor in (_checked_rows(data[0]), *data[1:])))


def _checked_rows(tensor: Tensor) -> Tensor:
    rows = max(_CHECKED_ROWS // tensor.shape[:-2].numel(), 16)
    return tensor[..., :: max(tensor.shape[-2] // rows, 1), :]


def worst_row(result: Tensor, exact: Tensor) -> float:
    """As in the contract, rows whose terms underflow in float32 are not judged."""
    sizes = exact.norm(dim=-1)
    return float(((result - exact).norm(dim=-1) / sizes).where(sizes > _LEAST_JUDGED, 0).max())


def scientific(error: float | None) -> str:
    return "" if error is None else f"{error:.0e}" if error else "0"


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
