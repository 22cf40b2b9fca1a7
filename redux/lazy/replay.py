"""The functions that Dynamo must not trace into. Importing Dynamo takes seconds, so this is loaded while it traces."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..formulas.graph import nodes_in_use
from ..ops.options import PrecisionName, precision
from ..runtime import pytorch_internals
from . import steps

untraced: Callable[..., Any] = torch.compiler.disable(lambda function, *args, **options: function(*args, **options))
key_of = torch.compiler.assume_constant_result(lambda constant: steps.register(constant))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def key_of_node(identity: int) -> str:
    return steps.register(next(node for node in nodes_in_use() if id(node) == identity))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def traced_name(function: Any) -> str:
    if function is torch.Tensor.matmul:
        pytorch_internals.keep_order_of_matmul()
    return steps.function_name(function)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def replay(record: Sequence[steps.Listed], default_precision: PrecisionName) -> Any:
    """A reduction's result, or None if it is deferred. AOTAutograd traces through this, down to ops/operators.py."""
    with precision(default_precision):
        result = untraced(steps.perform, record)
    return None if isinstance(result, steps.Recordable) else result


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def measure(record: Sequence[steps.Listed]) -> Any:
    """A call in a graph gives no plain values, so each size or dtype's name travels as that of an empty tensor."""
    return steps.mapped(_encoded, untraced(steps.perform, record))


def _encoded(value: Any) -> torch.Tensor | None:
    if isinstance(value, str):
        return torch.empty(0, dtype=getattr(torch, value))
    return None if value is None else torch.empty(0, value + 0)  # a bool becomes 0 or 1


def decoded(measured: Any) -> Any:
    """The plain values of what `measure` gave."""
    if isinstance(measured, torch.Tensor):
        return measured.shape[1] if measured.dim() == 2 else str(measured.dtype).removeprefix("torch.")
    return None if measured is None else tuple([decoded(each) for each in measured])


def _skip_methods(kind: type[steps.Recordable]) -> None:
    """Where Dynamo gives up on a caller, it would compile each method that it calls, once for every formula."""
    for _, member in inspect.getmembers(kind, inspect.isroutine):
        if hasattr(member, "__code__") and member.__module__.startswith("redux."):
            pytorch_internals.never_compile_from(member.__code__)
    for subclass in kind.__subclasses__():
        _skip_methods(subclass)


_skip_methods(steps.Recordable)
