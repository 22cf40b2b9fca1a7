"""Measure the time, error and memory of one call, and format such figures for a Markdown table."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .data import Data
from .formulas import Formula

_CHECKED_ROWS = 256
_CHECKED_PAIRS = 2**29  # a larger cloud against itself has fewer rows checked
_LEAST_JUDGED = 1e-30  # the terms of a smaller row underflow in float32
# A warm call is repeated for this long, but within these numbers of calls.
_TIMED_SECONDS = 0.5
_LEAST_CALLS, _MOST_CALLS = 3, 200


class Errors(NamedTuple):
    """Relative errors in the 2-norm. For a search, they are the shares of false neighbours."""

    whole: float
    worst_row: float


class Measurement(NamedTuple):
    first_seconds: float  # with the analysis, and the compilation unless the disk cache has the kernel
    seconds: float  # the median of the warm calls
    errors: Errors
    extra_bytes: int | None  # the peak of GPU memory beyond the inputs; None on the CPU

    def figures(self) -> dict[str, float | None]:
        """The figures that are stored for redux and for a peer alike."""
        return {"ms": self.seconds * 1e3, "error": self.errors.whole, "worst_row": self.errors.worst_row}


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


def measure(call: Callable[..., Any], formula: Formula, data: Data) -> Measurement:
    device = data[0].device
    first = timed(lambda: call(*data), device)
    seconds = warm_seconds(lambda: call(*data), device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = call(*data)
        extra = torch.cuda.max_memory_allocated() - before
    else:
        result = call(*data)
        extra = None
    return Measurement(first, seconds, errors(result, formula, data), extra)


def errors(result: Any, formula: Formula, data: Data) -> Errors:
    """The result's errors against the dense formula in float64, on evenly spaced rows."""
    exact = _dense(formula, data, torch.float64)
    if formula.judge:
        return Errors(*formula.judge(result, exact, data[0]))
    result = checked_rows(result, data[0])
    if result.is_floating_point():
        return Errors(float((result - exact).norm() / exact.norm()), worst_row(result, exact))
    return false_neighbours(result, exact)


def false_neighbours(result: Tensor, exact: Tensor) -> Errors:
    """The share of each row's indices that are not among its least `exact` scores."""
    exact = exact.flatten(0, -2)
    result = result.flatten(0, -2)[:, : exact.shape[1]]
    last = exact.topk(result.shape[1], largest=False).values[:, -1:]
    is_false = exact.gather(1, result.long()) > last + 2e-6 * last.abs()  # worse than the K-th, beyond rounding
    return Errors(float(is_false.double().mean()), float(is_false.double().mean(1).max()))


def dense_worst_row(formula: Formula, data: Data) -> float | None:
    """The worst row's error of the dense formula in float32, by which the accuracy contract judges a sum."""
    if formula.is_search or data[0].dtype == torch.float64:
        return None
    return worst_row(_dense(formula, data, torch.float32).to(data[0].dtype), _dense(formula, data, torch.float64))


def _dense(formula: Formula, data: Data, dtype: torch.dtype) -> Tensor:
    return formula.exact(*(tensor.to(dtype) for tensor in (checked_rows(data[0], data[0]), *data[1:])))


def checked_rows(tensor: Tensor, points: Tensor) -> Tensor:
    """Of a tensor with a line for each of these row points."""
    most = min(_CHECKED_ROWS, _CHECKED_PAIRS // points.shape[-2])
    rows = max(most // points.shape[:-2].numel(), 16)
    return tensor[..., :: max(points.shape[-2] // rows, 1), :]


def worst_row(result: Tensor, exact: Tensor) -> float:
    """The largest relative error of a row. As in the contract, rows whose terms underflow in float32 do not count."""
    sizes = exact.norm(dim=-1)
    return float(((result - exact).norm(dim=-1) / sizes).where(sizes > _LEAST_JUDGED, 0).max())


def scientific(error: float | None) -> str:
    return "" if error is None else f"{error:.0e}" if error else "0"


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def markdown_header(*titles: str) -> str:
    return f"{markdown_row(*titles)}\n{'|---' * len(titles)}|"


def markdown_row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def print_header(*titles: str) -> None:
    print(markdown_header(*titles))


def print_row(*cells: object) -> None:
    print(markdown_row(*cells), flush=True)
