"""From the data of a formula to the tensors that the engines get."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .autograd import is_tracked
from .bindings import BYTES, NOTHING, Binding, Bound, Indices
from .formulas.graph import PARAMETER
from .integers import numbers_of
from .runtime.driver import is_capturing
from .runtime.float64 import has_float64
from .runtime.problem import Problem


def ranked_problem(bound: Bound, kept: int, given: torch.dtype | None = None, keeps_dtypes: bool = False) -> Problem:
    dtypes = [b.data.dtype if isinstance(b.data, Tensor) else None for b in bound.bindings]
    has_bytes = any(dtype in (*BYTES, torch.bool) for dtype in dtypes)
    types = tuple(str(dtype).removeprefix("torch.") for dtype in dtypes) if has_bytes else ()
    return problem_of(bound, given or bound.ranked_dtype, keeps_dtypes)._replace(kept=kept, types=types)


def problem_of(bound: Bound, given: torch.dtype | None = None, keeps_dtypes: bool = False) -> Problem:
    """The data in the engines' form, by differentiable steps.

    Half types are computed in float32.
    With `keeps_dtypes`, rows and columns are not converted: a route does that, a chunk at a time. Differentiated ones
    still are, since autograd adds up the parts of a tensor's gradient in that tensor's dtype.
    """
    given = given or bound.dtype or torch.get_default_dtype()
    *_, rows, columns, _ = bound.shape
    dtype = torch.float64 if given == torch.float64 else torch.float32
    tensors = [_tensor(bound, binding, dtype, keeps_dtypes) for binding in bound.bindings or (Binding(NOTHING, 1),)]
    pattern = bound.ranges.sides if bound.ranges else None
    problem = Problem(tensors, math.prod(bound.batch), rows, columns, is_half=given != dtype, pattern=pattern)
    return problem._replace(computed=dtype) if keeps_dtypes else problem


def _tensor(bound: Bound, binding: Binding, dtype: torch.dtype, keeps_dtype: bool) -> Tensor:
    data: Any = binding.data
    if type(data) is tuple:
        return _numbers(data, dtype, bound.device)
    if type(data) is Indices:
        return numbers_of(bound, binding).to(dtype).view(1, -1, 1)
    shape = binding.points, binding.size
    if keeps_dtype and binding.axes != PARAMETER and not _is_differentiated(data):
        dtype = data.dtype.to_real()
    if data.dtype != dtype or data.device != bound.device:
        data = _moved(data, dtype, bound.device)
    tensor: Tensor = data
    if math.prod(binding.batch) == 1:
        return tensor.reshape(1, *shape)
    return tensor.reshape(*binding.batch, *shape).expand(*bound.batch, *shape).reshape(math.prod(bound.batch), *shape)


def _is_differentiated(data: Tensor) -> bool:
    return data.dtype.to_real().is_floating_point and is_tracked([data])


def _numbers(values: tuple[float, ...], dtype: torch.dtype, device: torch.device | None) -> Tensor:
    """By fills where that is cheap or needed: a copy from the host stalls the stream, and no CUDA graph captures it."""
    values = tuple([float(value) if type(value) is int else value for value in values])
    if len(values) == 1 and type(values[0]) is float:
        return torch.full((1, 1, 1), _in_range(values[0], dtype), dtype=dtype, device=device)
    if len(values) == 1:  # a traced program's symbol
        return torch.ones((1, 1, 1), dtype=dtype, device=device) * values[0]
    if {*map(type, values)} != {float} or (device and is_capturing(device)):
        return torch.cat([_numbers((value,), dtype, device) for value in values], -1)
    return torch.tensor([[values]], dtype=dtype, device=device)


def _moved(data: Tensor, dtype: torch.dtype, device: torch.device | None) -> Tensor:
    """Likewise, a scalar on the host travels as a kernel's argument."""
    if data.is_complex():
        data = torch.view_as_real(data.resolve_conj())
    if not data.dim() and data.is_cpu and data.device != device:
        return torch.ones(1, dtype=dtype, device=device) * data
    return data.to(device, dtype) if has_float64(data.device) else data.to(device).to(dtype)


def _in_range(value: float, dtype: torch.dtype) -> float:
    return math.copysign(math.inf, value) if abs(value) > torch.finfo(dtype).max else value
