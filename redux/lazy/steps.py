"""A record of the calls that build a formula, in a form that a traced graph can hold, and its execution.

`recording.py` writes these records while Dynamo traces.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import SymFloat, SymInt, Tensor

from ..ops.expression import Binding, Expression, Indices, Placeholder
from ..runtime.ranges import Ranges

# A graph's arguments are tensors and plain values, so a record holds functions, classes and formula nodes by key.
CONSTANTS: dict[str, Any] = {}
GIVEN = "given"  # in place of a function's key: the step stands for a formula that was built outside the graph

# A dynamic size or float stays symbolic as an operand of these methods, so that a new value compiles nothing.
# Anywhere else it may decide the formula's structure, and the graph is specialised on it.
_TAKE_OPERANDS = ("_wrap", "_map", "_reflected", "_arithmetic")

Listed = tuple[str, tuple[Any, ...], dict[str, Any]]  # a Step, with {"step": position} in place of each earlier one


class Step:
    """One call: its function's key, and its arguments, among which earlier steps stand for formulas."""

    def __init__(self, key: str, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.key, self.args, self.options = key, args, options


class Recordable:
    """A class whose methods use the decorators of `recording.py`. A formula's class method `_of` takes a Step too."""

    __slots__ = ()

    def _as_step(self) -> Step | None:
        """The step that gives this object, or None if no record can stand for it."""
        return None


def register(constant: Any) -> str:
    """Keep an object for good, and return its key in `CONSTANTS`."""
    key = f"{getattr(constant, '__name__', '')}@{id(constant)}"
    CONSTANTS[key] = constant
    return key


def function_name(function: Any) -> str:
    """A tensor's method goes by the name of PyTorch's function, but for `where`, which has its operands reordered."""
    return "Tensor.where" if function is Tensor.where else str(function.__name__)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to the leaves of nested lists, tuples and slices."""
    if isinstance(value, slice):
        return slice(function(value.start), function(value.stop), function(value.step))
    if not isinstance(value, (list, tuple)):
        return function(value)
    items = [mapped(function, item) for item in value]
    return items if isinstance(value, list) else tuple(items)


def listed(last: Step) -> list[Listed]:
    """The steps that lead to `last`, each once, in topological order."""
    positions: dict[Step, int] = {}
    order: list[Listed] = []
    stack = [last]

    def numbered(value: Any) -> Any:
        if not isinstance(value, Step):
            return value
        if value not in positions:
            stack.append(value)
        return {"step": positions.get(value)}

    while stack:
        step, depth = stack[-1], len(stack)
        args = mapped(numbered, step.args)
        options = {name: mapped(numbered, value) for name, value in step.options.items()}
        is_ready = len(stack) == depth  # no argument had to be pushed
        if is_ready and stack.pop() not in positions:
            positions[step] = len(order)
            order.append((step.key, args, options))
    return order


def perform(record: Sequence[Listed]) -> Any:
    """Make the calls of a record, and return the last one's result."""
    results: list[Any] = []
    bindings: dict[tuple[int, int], Binding] = {}

    def resolved(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return results[value["step"]] if "step" in value else CONSTANTS[value["constant"]]

    for key, args, options in record:
        if key == GIVEN:
            results.append(_restored(bindings, *args))
            continue
        if CONSTANTS[key].__name__ not in _TAKE_OPERANDS:
            args = mapped(_specialised, args)
        options = {name: mapped(resolved, mapped(_specialised, value)) for name, value in options.items()}
        results.append(CONSTANTS[key](*mapped(resolved, args), **options))
    return results[-1]


def _specialised(value: Any) -> Any:
    return int(value) if isinstance(value, SymInt) else float(value) if isinstance(value, SymFloat) else value


def given(kind: str, formula: str, expression: Expression) -> Step:
    """The step for a formula that was built outside the graph, from the keys of its class and of its node.

    The graph is specialised on the formula's structure, and reads its data anew at each call.
    """
    bindings = [(_plain(b.data), b.size, b.axes, b.batch, b.points) for b in expression.bindings]
    ranges = None if expression.ranges is None else tuple(expression.ranges)
    extent = expression.batch, expression.rows, expression.columns, expression.device
    return Step(GIVEN, (kind, formula, bindings, extent, ranges, expression.backend), {})


def _plain(data: Any) -> Any:
    if isinstance(data, Placeholder):
        return ["placeholder", data.position, data.name]
    return ["indices", data.selected, data.selected_from] if isinstance(data, Indices) else data


def _restored(shared: dict[tuple[int, int], Binding], kind: str, formula: str, *fields: Any) -> Any:
    """The inverse of `given`. The formulas of one record share a variable wherever they hold the same data."""
    variables, extent, ranges, backend = fields
    bindings = []
    for data, size, axes, batch, points in variables:
        if isinstance(data, list):
            data = (Placeholder if data[0] == "placeholder" else Indices)(*mapped(_specialised, data[1:]))
        binding = Binding(data, int(size), int(axes), batch, points)
        known = shared.setdefault((id(data), binding.axes), binding)
        bindings.append(binding if known in bindings else known)
    expression = Expression(CONSTANTS[formula], tuple(bindings), *extent)
    return CONSTANTS[kind]._of(expression._replace(ranges=ranges and Ranges(ranges), backend=backend))
