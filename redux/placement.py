"""Where a reduction runs and in which dtype, and how its result comes back."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .bindings import Bound
from .conversion import problem_of, ranked_problem
from .formulas.graph import ONE, Node
from .formulas.variables import transpose
from .integers import holds_integers, with_exact_integers
from .options import BACKENDS, Keywords, as_integer, check_choice, resolve, wants_float64
from .ranges import Ranges
from .runtime.availability import has_kernels
from .runtime.choice import Options
from .runtime.float64 import has_float64
from .runtime.problem import Problem, Route
from .scale.ring import Ring

_HOST = torch.device("cpu")


@dataclass
class _HostData:
    """Where it runs under backend="auto". PyKeOps's module-level flags set this."""

    uses_gpu: bool = True
    device_id: int | None = None  # or else the current device


host_data = _HostData()


class Work(NamedTuple):
    """A formula on the device where it is reduced over its columns."""

    bound: Bound
    options: Options
    home: torch.device  # of the data and the result
    in_float64: bool = False
    weight: Node = ONE  # over the same variables as the formula
    route: Route | None = None
    keeps_dtypes: bool = False

    def problem(self, kept: int | None = None) -> Problem:
        """With `kept`, for the smallest values."""
        given, bound = torch.float64 if self.in_float64 else None, self.bound
        if given and bound.device and not has_float64(bound.device):
            bound = bound._replace(device=_HOST)
        if kept is None:
            problem = problem_of(bound, given, self.keeps_dtypes)
        else:
            problem = ranked_problem(bound, kept, given, self.keeps_dtypes)
        return problem._replace(route=self.route) if self.route else problem

    def with_exact_integers(self, is_search: bool = False, unknown: int | None = None) -> Work:
        """After its route is known, since ranks number the rows and columns together."""
        if not any(map(holds_integers, self.bound.bindings)):
            return self
        is_shared = isinstance(self.route, Ring)
        bound, weight, needs_float64 = with_exact_integers(self.bound, self.weight, is_search, is_shared, unknown)
        return self._replace(bound=bound, weight=weight, in_float64=self.in_float64 or needs_float64)

    def delivered(self, result: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """With the formula's batch axes, contiguous, and in the data's dtype and place."""
        result = result.reshape(*self.bound.batch, *result.shape[1:])
        dtype = dtype or self.bound.dtype if result.is_floating_point() else None
        if dtype not in (None, result.dtype) or result.device != self.home:
            result = result.to(dtype or result.dtype).to(self.home)
        return result.contiguous()


def place(bound: Bound, keywords: Keywords, over_rows: bool = False, is_sum: bool = True, weight: Node = ONE) -> Work:
    options, home, ranges = resolve(keywords), bound.device or _HOST, keywords.get("ranges")
    device = _device(home, keywords.get("backend") or bound.backend or "auto", keywords.get("device_id"), options)
    if device is not bound.device or ranges is not None:
        bound = bound._replace(device=device, ranges=bound.ranges if ranges is None else Ranges(ranges))
    if over_rows:
        bound, weight = bound.transposed(), transpose(weight)
    return Work(bound, options, home, bool(keywords) and wants_float64(keywords, is_sum), weight)


@cache
def has_gpu() -> bool:
    return torch.cuda.is_available() and has_kernels(torch.device("cuda", torch.cuda.current_device()))


def _device(home: torch.device, backend: str, device_id: int | None, options: Options) -> torch.device:
    number = -1 if device_id is None else as_integer(device_id)
    if number is None or number < -1:
        raise ValueError(f"device_id is the number of a GPU, or -1 to follow the data, not {device_id!r}")
    device_id = None if number == -1 else number
    if check_choice("backend", backend, BACKENDS) == "CPU" and home.type != "meta":
        return _HOST
    if home.type == "meta" or (home.type == "cuda" and device_id is None):
        return home
    if backend == "auto" and home.type != "cuda" and not (home == _HOST and _lends_gpu(options)):
        return home
    if not torch.cuda.is_available():
        raise ValueError(f"backend={backend!r} needs a GPU, and PyTorch sees none: use 'auto' or 'CPU'")
    number = next(n for n in (device_id, host_data.device_id, torch.cuda.current_device()) if n is not None)
    if number >= torch.cuda.device_count():
        raise ValueError(f"there is no GPU number {number}: PyTorch sees {torch.cuda.device_count()}")
    return torch.device("cuda", number)


def _lends_gpu(options: Options) -> bool:
    """A forked process cannot use its parent's GPU, and a DataLoader's worker should not."""
    is_wanted = host_data.uses_gpu and options.engine != "torch" and torch.utils.data.get_worker_info() is None
    return is_wanted and not torch.cuda._is_in_bad_fork() and has_gpu()
