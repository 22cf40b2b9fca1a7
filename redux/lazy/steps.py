"""A record of calls on LazyTensors, in a form that a traced graph can hold, and its performance (recording.py)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor

from ..complexes import ComplexLazyTensor
from ..formulas.graph import Node, nodes_in_use
from ..genred import Genred, KernelSolve
from ..lazytensor import LazyTensor
from ..ops.expression import Binding, Expression, Indices, Placeholder
from ..runtime.sparsity import Ranges
from . import overrides

MEASURED = ("shape", "_shape", "batchdims", "ndim", "nbatchdims", "ni", "nj", "axis", "is_complex", "dtype")
_TUPLES = MEASURED[:3]
_KINDS = {kind.__name__: kind for kind in (LazyTensor, ComplexLazyTensor, Genred, KernelSolve)}
_ARITHMETIC = {f"__{side}{name}__" for side in ("", "r") for name in ("add", "sub", "mul", "truediv")}
# These take a number that changes from call to call as a parameter. Elsewhere the graph is specialised on it.
_OF_ANY_NUMBER = {*_ARITHMETIC, "__lt__", "__le__", "__gt__", "__ge__", "clamp", "minimum", "maximum"}

Listed = tuple[str, str, tuple[Any, ...], dict[str, Any]]  # a Step, with {"step": number} for each earlier one


class Step:
    def __init__(self, action: str, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.action, self.name, self.args, self.options = action, name, args, options


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Through lists, tuples and slices."""
    if isinstance(value, slice):
        return slice(function(value.start), function(value.stop), function(value.step))
    if not isinstance(value, (list, tuple)):
        return function(value)
    items = [mapped(function, item) for item in value]
    return items if isinstance(value, list) else tuple(items)


def listed(last: Step) -> list[Listed]:
    """Every step once, each after those that it needs."""
    numbers: dict[Step, int] = {}
    order: list[Listed] = []
    stack = [last]

    def numbered(value: Any) -> Any:
        if type(value) is not Step:
            return value
        if value not in numbers:
            stack.append(value)
        return {"step": numbers.get(value)}

    while stack:
        step, waiting = stack[-1], len(stack)
        args, options = mapped(numbered, step.args), {k: mapped(numbered, v) for k, v in step.options.items()}
        if len(stack) == waiting and stack.pop() not in numbers:
            numbers[step] = len(order)
            order.append((step.action, step.name, args, options))
    return order


def given(expression: Expression) -> Step:
    """A formula that was built before. A compiled function keeps to its structure, and reads its data anew."""
    bindings = [(_data(b.data), b.size, b.axes, b.batch, b.points) for b in expression.bindings]
    ranges = None if expression.ranges is None else tuple(expression.ranges)
    rest = expression.batch, expression.rows, expression.columns, expression.device, ranges, expression.backend
    return Step("given", "", (id(expression.formula), bindings, *rest), {})


def _data(data: Any) -> Any:
    if isinstance(data, Placeholder):
        return ["placeholder", data.position, data.name]
    return ["indices", data.selected, data.selected_from] if isinstance(data, Indices) else data


def perform(steps: Sequence[Listed]) -> Any:
    """What the last one gives."""
    results: list[Any] = []
    bindings: dict[tuple[int, int], Binding] = {}

    def resolved(value: Any) -> Any:
        return results[value["step"]] if isinstance(value, dict) else value

    for action, name, args, options in steps:
        is_free = action == "given" or name in _OF_ANY_NUMBER or name == "LazyTensor"
        args = mapped(resolved, args if is_free else mapped(_fixed, args))
        args = (args[0], *mapped(_fixed, args[1:])) if name == "LazyTensor" and args else args
        options = {key: mapped(resolved, mapped(_fixed, value)) for key, value in options.items()}
        results.append(_rebuilt(bindings, *args) if action == "given" else _performed(action, name, args, options))
    return results[-1]


def _fixed(value: Any) -> Any:
    return int(value) if isinstance(value, SymInt) else float(value) if isinstance(value, SymFloat) else value


def _performed(action: str, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    match action:
        case "new":
            return _KINDS[name](*args, **options)
        case "static":
            return getattr(LazyTensor, name)(*args, **options)
        case "complex":
            return ComplexLazyTensor._of(*args)
        case "method":
            return getattr(args[0], name)(*args[1:], **options)
        case "function":
            return overrides.dispatch(LazyTensor, name, args, options)
        case "get":
            return getattr(args[0], name)
        case "measure":
            return _measured(name, getattr(args[0], name))
    before = args[0]  # "set" leaves it as it was, for the steps that came earlier
    changed = before._map(lambda formula: formula)
    setattr(changed, name, args[1])
    return changed


def _rebuilt(shared: dict[tuple[int, int], Binding], identity: int, listed: list[Any], *rest: Any) -> LazyTensor:
    bindings = []
    for data, size, axes, batch, points in listed:
        if isinstance(data, list):
            data = (Placeholder if data[0] == "placeholder" else Indices)(*mapped(_fixed, data[1:]))
        binding = Binding(data, int(size), int(axes), batch, points)
        known = shared.setdefault((id(data), binding.axes), binding)
        bindings.append(binding if known in bindings else known)
    batch, rows, columns, device, ranges, backend = rest
    pattern = None if ranges is None else Ranges(ranges)
    return LazyTensor._of(Expression(_node(identity), tuple(bindings), batch, rows, columns, device, pattern, backend))


@lru_cache(maxsize=1024)
def _node(identity: int) -> Node:
    return next(node for node in nodes_in_use() if id(node) == identity)


def _measured(name: str, value: Any) -> Tensor | None:
    """An attribute as the shape or the dtype of an empty tensor: a call in a graph gives no plain numbers."""
    if value is None:
        return None
    if name == "dtype":
        return torch.empty(0, dtype=getattr(torch, value))
    return torch.empty(0, *(value if name in _TUPLES else [value + 0]))


def measurement(name: str, measured: Tensor | None) -> Any:
    if measured is None:
        return None
    if name == "dtype":
        return str(measured.dtype).removeprefix("torch.")
    numbers = tuple(measured.shape[1:])
    return numbers if name in _TUPLES else numbers[0] == 1 if name == "is_complex" else numbers[0]
