"""`Request`: the device and dtype in which an expression is reduced, and its conversion to a `Problem` and back."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formulas.graph import ONE, PARAMETER, Node
from ..formulas.reductions import Reduction
from ..formulas.variables import transpose
from ..runtime.cuda.availability import has_kernels
from ..runtime.devices import has_float64, is_capturing
from ..runtime.dispatch import may_take_kernels
from ..runtime.labels import Labels
from ..runtime.problem import HALVES, Executor, Options, Problem, Spec
from ..runtime.pytorch_internals import is_bad_fork
from ..runtime.ranges import Ranges
from ..runtime.sparsity import Pattern
from ..runtime.states import State
from ..scale.ring import Ring
from . import autograd, halves
from .expression import BYTES, NOTHING, Binding, Expression, Indices
from .integers import holds_integers, numbers_of, with_exact_integers
from .options import BACKENDS, Keywords, as_integer, check_choice, resolve, wants_float64

_HOST = torch.device("cpu")


@dataclass
class _HostData:
    """Where host data is reduced under backend="auto". PyKeOps's module-level flags set this."""

    uses_gpu: bool = True
    device_id: int | None = None  # None for the current device


host_data = _HostData()


class Request(NamedTuple):
    """A reduction over the columns of an expression, with its options resolved and its device chosen."""

    expression: Expression  # its device is where the problem's tensors go
    options: Options
    home: torch.device  # the device of the user's data, and of the result
    in_float64: bool = False  # whether to compute in float64, whatever the data's dtype
    weight: Node = ONE  # over the same variables as the formula
    executor: Executor | None = None
    keeps_dtypes: bool = False  # whether the executor or halves.py converts the data later
    labels: Labels | None = None

    @property
    def pattern(self) -> Pattern | None:
        return self.expression.ranges.pattern if self.expression.ranges else self.labels

    def problem(self, k: int | None = None) -> Problem:
        """The problem for a back end: of a sum, or of a search for the `k` smallest values."""
        given = torch.float64 if self.in_float64 else None
        expression = self.expression
        if given and expression.device and not has_float64(expression.device):
            expression = expression._replace(device=_HOST)
        if k is None:
            problem = problem_of(expression, given, self.keeps_dtypes)
        else:
            problem = ranked_problem(expression, k, given, self.keeps_dtypes)
        if pattern := self.pattern:
            problem = problem.with_spec(is_sparse=True)._replace(pattern=pattern)
        return problem._replace(executor=self.executor) if self.executor else problem

    @property
    def may_read_halves(self) -> bool:
        """Whether a sum may give its half-precision data to the back end as it is (halves.py)."""
        return self.expression.dtype in HALVES and not self.executor and not self.in_float64

    def sum_of(self, reduction: Reduction) -> State:
        """The state of a sum over the expression's variables, under autograd."""
        if not self.may_read_halves:
            return autograd.reduce(reduction, self.problem(), self.options)
        unconverted = self._replace(keeps_dtypes=True).problem()
        return autograd.reduce(*halves.as_read(reduction, unconverted, self.options), self.options)

    def with_exact_integers(self, is_search: bool = False, unknown: int | None = None) -> Request:
        """The request with its integer arithmetic made exact (integers.py).

        Call it once the executor is set, since the ranks of a ring number their rows and columns together.
        """
        if not any(map(holds_integers, self.expression.bindings)):
            return self
        is_shared = isinstance(self.executor, Ring)
        expression, weight, needs_float64 = with_exact_integers(
            self.expression, self.weight, is_search, is_shared, unknown
        )
        return self._replace(expression=expression, weight=weight, in_float64=self.in_float64 or needs_float64)

    def delivered(self, result: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """An engine's result as the user gets it: with the batch axes, contiguous, in the data's dtype and device."""
        batch = self.expression.batch
        result = result.reshape(*batch, *result.shape[1:]) if batch else result.squeeze(0)
        dtype = dtype or self.expression.dtype if result.is_floating_point() else None
        if dtype not in (None, result.dtype) or result.device != self.home:
            result = result.to(dtype or result.dtype).to(self.home)
        return result.contiguous()


def place(
    expression: Expression, keywords: Keywords, over_rows: bool = False, is_sum: bool = True, weight: Node = ONE
) -> Request:
    """The request for an expression and the user's options. A reduction `over_rows` is that of the transpose."""
    options = resolve(keywords)
    home = expression.device or _HOST
    ranges = keywords.get("ranges")
    device = _device(home, keywords.get("backend") or expression.backend or "auto", keywords.get("device_id"), options)
    if device is not expression.device or ranges is not None:
        expression = expression._replace(device=device, ranges=expression.ranges if ranges is None else Ranges(ranges))
    labels = Labels.of(keywords["labels"], *expression.shape[-3:-1]) if "labels" in keywords else None
    if labels and expression.ranges:
        raise ValueError("labels do not go with ranges: give one of them, and mask the formula with `where`")
    if over_rows:
        expression, weight, labels = expression.transposed(), transpose(weight), labels and labels.transposed()
    in_float64 = bool(keywords) and wants_float64(keywords, is_sum)
    return Request(expression, options, home, in_float64, weight, labels=labels)


@cache
def has_gpu() -> bool:
    """Whether the current CUDA device can run the generated kernels."""
    return torch.cuda.is_available() and has_kernels(torch.device("cuda", torch.cuda.current_device()))


def _device(home: torch.device, backend: str, device_id: int | None, options: Options) -> torch.device:
    """The device that computes, for data on `home` and PyKeOps's options `backend` and `device_id`."""
    number = -1 if device_id is None else as_integer(device_id)
    if number is None or number < -1:
        raise ValueError(f"device_id is the number of a GPU, or -1 to follow the data, not {device_id!r}")
    device_id = None if number == -1 else number
    kind = home.type
    if check_choice("backend", backend, BACKENDS) == "CPU" and kind != "meta":
        return _HOST
    if kind == "meta" or (kind == "cuda" and device_id is None):
        return home
    if backend == "auto" and kind != "cuda" and not (home == _HOST and _host_data_may_use_gpu(options)):
        return home
    if not torch.cuda.is_available():
        raise ValueError(f"backend={backend!r} needs a GPU, and PyTorch sees none: use 'auto' or 'CPU'")
    number = next(n for n in (device_id, host_data.device_id, torch.cuda.current_device()) if n is not None)
    if number >= torch.cuda.device_count():
        raise ValueError(f"there is no GPU number {number}: PyTorch sees {torch.cuda.device_count()}")
    return torch.device("cuda", number)


def _host_data_may_use_gpu(options: Options) -> bool:
    """A forked process cannot use its parent's GPU, and a DataLoader's worker should not."""
    is_wanted = host_data.uses_gpu and may_take_kernels(options.engine) and torch.utils.data.get_worker_info() is None
    return is_wanted and not is_bad_fork() and has_gpu()


def problem_of(expression: Expression, given: torch.dtype | None = None, keeps_dtypes: bool = False) -> Problem:
    """The expression's data as a `Problem`, by differentiable steps. `given` overrides the data's dtype.

    Half types are computed in float32. With `keeps_dtypes`, rows and columns are not converted, since that is
    done later. Those that need a gradient still are: autograd adds up its parts in the tensor's dtype.
    """
    given = given or expression.dtype or torch.get_default_dtype()
    rows, columns = expression.shape[-3:-1]
    dtype = torch.float64 if given == torch.float64 else torch.float32
    tensors = [
        _tensor(expression, binding, dtype, keeps_dtypes) for binding in expression.bindings or (Binding(NOTHING, 1),)
    ]
    halves = tuple(map(_half_format, expression.bindings)) if given in HALVES else ()
    return Problem(Spec(math.prod(expression.batch), rows, columns, dtype, halves=halves), tensors)


def _half_format(binding: Binding) -> str:
    return HALVES.get(binding.data.dtype, "") if isinstance(binding.data, Tensor) else ""


def ranked_problem(
    expression: Expression, k: int, given: torch.dtype | None = None, keeps_dtypes: bool = False
) -> Problem:
    """As `problem_of`, for a search of the `k` smallest values. A back end may multiply 8-bit data as integers."""
    dtypes = [b.data.dtype if isinstance(b.data, Tensor) else None for b in expression.bindings]
    has_bytes = any(dtype in (*BYTES, torch.bool) for dtype in dtypes)
    types = tuple(str(dtype).removeprefix("torch.") for dtype in dtypes) if has_bytes else ()
    return problem_of(expression, given or expression.ranked_dtype, keeps_dtypes).with_spec(k=k, types=types)


def _tensor(expression: Expression, binding: Binding, dtype: torch.dtype, keeps_dtype: bool) -> Tensor:
    """A variable's data as (batches or 1, points, features), on the expression's device."""
    data: Any = binding.data
    if type(data) is tuple:
        return _numbers(data, dtype, expression.device)
    if type(data) is Indices:
        return numbers_of(expression, binding).to(dtype).view(1, -1, 1)
    shape = binding.points, binding.size
    if keeps_dtype and binding.axes != PARAMETER and not _is_differentiated(data):
        dtype = data.dtype.to_real()
    if data.dtype != dtype or data.device != expression.device:
        data = _moved(data, dtype, expression.device)
    tensor: Tensor = data
    if math.prod(binding.batch) == 1:
        return tensor.unsqueeze(0) if tensor.shape == shape else tensor.reshape(1, *shape)
    if binding.batch != expression.batch:
        tensor = tensor.reshape(*binding.batch, *shape).expand(*expression.batch, *shape)
    return tensor.reshape(math.prod(expression.batch), *shape)


def _is_differentiated(data: Tensor) -> bool:
    return data.dtype.to_real().is_floating_point and autograd.is_tracked([data])


def _numbers(values: tuple[float, ...], dtype: torch.dtype, device: torch.device | None) -> Tensor:
    """Python numbers as a tensor (1, 1, features).

    A copy from the host stalls the stream, and no CUDA graph captures it. So one number is written by a fill, and so
    are several during a capture.
    """
    values = tuple([float(value) if type(value) is int else value for value in values])
    if len(values) == 1 and type(values[0]) is float:
        return torch.full((1, 1, 1), _in_range(values[0], dtype), dtype=dtype, device=device)
    if len(values) == 1:  # a traced program's symbol
        return torch.ones((1, 1, 1), dtype=dtype, device=device) * values[0]
    if {*map(type, values)} != {float} or (device and is_capturing(device)):
        return torch.cat([_numbers((value,), dtype, device) for value in values], -1)
    return torch.tensor([[values]], dtype=dtype, device=device)


def _moved(data: Tensor, dtype: torch.dtype, device: torch.device | None) -> Tensor:
    """The data as real numbers of this dtype, on this device. A host scalar goes as a kernel's argument, not a copy."""
    if data.is_complex():
        data = torch.view_as_real(data.resolve_conj())
    if not data.dim() and data.is_cpu and data.device != device:
        return torch.ones(1, dtype=dtype, device=device) * data
    return data.to(device, dtype) if has_float64(data.device) else data.to(device).to(dtype)


def _in_range(value: float, dtype: torch.dtype) -> float:
    """The value, or ±inf if it overflows the dtype, where `torch.full` would raise."""
    return math.copysign(math.inf, value) if abs(value) > torch.finfo(dtype).max else value
