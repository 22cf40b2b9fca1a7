"""What Dynamo is told to leave alone. Importing Dynamo takes seconds, so this module is loaded while it traces."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.variables.builtin import BUILTIN_TO_TENSOR_RFN_MAP

from ..complexes import ComplexLazyTensor
from ..lazytensor import LazyTensor
from ..ops.options import precision
from . import steps

untraced: Callable[..., Any] = torch.compiler.disable(lambda function, *args, **options: function(*args, **options))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def replay(record: Sequence[steps.Listed], default_precision: str) -> Any:
    """The last step's result, or None for a formula. Later stages trace through it, down to operators.py."""
    with precision(default_precision):
        result = untraced(steps.perform, record)
    return None if isinstance(result, LazyTensor | ComplexLazyTensor) else result


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def name_of(function: Any) -> str:
    """Dynamo passes `K @ v` on as `matmul(v, K)`, unless its table of reflected operators has a row for `@`."""
    if function is torch.Tensor.matmul and operator.matmul not in BUILTIN_TO_TENSOR_RFN_MAP:
        BUILTIN_TO_TENSOR_RFN_MAP.update(dict.fromkeys((operator.matmul, operator.imatmul), torch.Tensor.__rmatmul__))
        raise RestartAnalysis(restart_reason="the order of the operands of @")
    return str(function.__name__)
