"""The decorators through which `torch.compile` takes LazyTensors. In a plain call they only pass the arguments on.

Dynamo traces most methods as ordinary Python, but it cannot follow the interning of formula nodes. So every method
that reads `_expression` has one of these decorators, or is only called from one that has. While Dynamo traces, such a
method records its call as a `Step` and does not run. A result enters the graph as one call of `replay` on the record.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, Generic, TypeVar, cast

import torch

from ..ops.expression import Expression
from ..ops.options import defaults
from . import steps
from .steps import Recordable, Step

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

# Only the classes of these modules are recorded. Their subclasses, such as NumPy's, run between graphs.
_MODULES = ("redux.lazytensor", "redux.complexes", "redux.genred")


def builds(method: F) -> F:
    """For a method that gives a formula of its own class. Traced, it gives one that holds the record of the call."""
    return _traceable(method, lambda owner, step: owner._of(step))


def reduces(method: F) -> F:
    """For a method that gives tensors, or a deferred reduction. Traced, it puts the record in the graph."""

    def outcome(owner: Any, step: Step) -> Any:
        from .replay import replay

        result = replay(steps.listed(step), defaults.precision)
        return owner._deferred._of(step) if result is None else result

    return _traceable(method, outcome)


def measures(method: F) -> F:
    """For a method that gives sizes or a dtype's name. Traced, it reads them off the record, and may give SymInts."""

    def outcome(owner: Any, step: Step) -> Any:
        from .replay import decoded, measure

        return decoded(measure(steps.listed(step)))

    return _traceable(method, outcome)


def breaks_graph(function: F) -> F:
    """For a function that no graph can hold. It runs between two graphs."""
    return _traceable(function, None)


def _traceable(function: F, outcome: Callable[[Any, Step], Any] | None) -> F:
    key = steps.register(function)

    @wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        # Dynamo passes over a frame that holds no tensor and does not name `torch`, and would compile its callees.
        if not torch.compiler.is_dynamo_compiling():
            return function(*args, **options)
        from .replay import untraced

        step = None if outcome is None else _record(key, args, options)
        return outcome(args[0], step) if outcome and step else untraced(function, *args, **options)

    return cast(F, call)


def _record(key: str, args: tuple[Any, ...], options: dict[str, Any]) -> Step | None:
    """The step for a method's call, or None if the call must run between graphs."""
    from .replay import key_of

    if options and _needs_the_host(options, is_solve="solve" in key):
        return None
    refused = [] if args[0].__module__ in _MODULES else [args[0]]

    def plain(value: Any) -> Any:
        if not isinstance(value, Recordable):
            return {"constant": key_of(value)} if callable(value) else value
        step = value._as_step() if value.__module__ in _MODULES else None
        if step is None:
            refused.append(value)
        return step

    step = Step(key, steps.mapped(plain, args), {name: steps.mapped(plain, value) for name, value in options.items()})
    return None if refused else step


def _needs_the_host(options: dict[str, Any], is_solve: bool) -> bool:
    """Whether the options ask for Python to run during the reduction, which no operator can hold."""
    if is_solve:
        return bool(options.get("return_info")) or callable(options.get("preconditioner"))
    return options.get("group") is not None or options.get("memory") is not None or bool(options.get("progress"))


def given(kind: type, expression: Expression) -> Step:
    """The step for a formula that was built outside the graph. Dynamo guards on the identity of its node."""
    from .replay import key_of, key_of_node

    return steps.given(key_of(kind), key_of_node(id(expression.formula)), expression)


@breaks_graph
def built(step: Step) -> Any:
    """What a record stands for, once it has left its graph. The result is kept, so it ignores the grad mode."""
    with torch.inference_mode(False):
        return steps.perform(steps.listed(step))


def name_of(function: Any) -> str:
    """The name of the function that `__torch_function__` was given."""
    if torch.compiler.is_dynamo_compiling():
        from .replay import traced_name

        return cast(str, traced_name(function))
    return steps.function_name(function)


class Setting(Generic[T]):
    """A property that can be assigned: `formula.name = value` adopts the result of `formula._with_name(value)`.

    It is no `property`, whose setter Dynamo would put off until the end of the graph in PyTorch 2.11.
    """

    def __init__(self, get: Callable[[Any], T]) -> None:
        self._get = get
        self._changed = f"_with_{get.__name__}"
        self.__doc__ = get.__doc__

    def __get__(self, instance: Any, owner: Any = None) -> T:
        return cast(T, self) if instance is None else self._get(instance)

    def __set__(self, instance: Any, value: T) -> None:
        # A record in a formula from outside the graph would grow at each call, and make each call compile.
        assign = _assign if type(instance._held) is Step else _assign_between_graphs
        assign(instance, self._changed, value)


def _assign(instance: Any, method: str, value: Any) -> None:
    instance._held = getattr(instance, method)(value)._held


_assign_between_graphs = breaks_graph(_assign)
