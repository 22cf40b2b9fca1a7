"""LazyTensors under `torch.compile`.

Dynamo cannot follow the building of a formula. So while it traces, the public methods only record their calls, and a
reduction puts the record in the graph as one call of `replay`. Importing this module wraps those methods.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch.compiler import is_dynamo_compiling

from ..complexes import ComplexLazyTensor
from ..genred import Genred, KernelSolve
from ..lazytensor import Deferred, LazyTensor
from ..ops.expression import Expression
from ..ops.options import defaults
from . import steps
from .steps import Step

Function = Callable[..., Any]

_BINARY = ("add", "sub", "mul", "truediv", "pow", "or", "and", "xor", "matmul")
_OPERATORS = (*_BINARY, *(f"r{name}" for name in _BINARY), "lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert")
_SPECIAL = (*(f"__{name}__" for name in _OPERATORS), "__getitem__", "__call__", "_shape", "_norm", "_direction")
_STATIC = ("cat", "concatenate", "_indices")
_SETTINGS = ("ranges", "backend", "batchdims")
_REDUCTIONS = frozenset(vars(LazyTensor))  # only what the class itself defines may give a tensor


def _either(plain: Function, traced: Function) -> Function:
    """Where Dynamo gives up on the caller, it compiles nothing below this."""

    def call(*args: Any, **options: Any) -> Any:
        return (traced if is_dynamo_compiling() else plain)(*args, **options)

    set_code_exec_strategy(call.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return wraps(plain)(call)


class Recorded(LazyTensor):
    """A formula of any kind, as the calls that build it. Outside a compiled function, each use builds it."""

    __slots__ = ("_step",)
    _step: Step

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self._built()]),)

    def __bool__(self) -> bool:
        """Dynamo tests an empty instance before it calls one."""
        return not hasattr(self, "_step") or super().__bool__()

    def _built(self) -> Any:
        return steps.perform(steps.listed(self._step))

    @property
    def _expression(self) -> Expression:
        return LazyTensor(0)._operand(self._built())

    @_expression.setter
    def _expression(self, expression: Expression) -> None:
        self._step = steps.given(expression)


_RECORDED_KINDS = LazyTensor, ComplexLazyTensor, Recorded  # the methods of other classes run between graphs


def _operand(value: Any) -> Any:
    if type(value) is Recorded:
        return value._step
    if type(value) is ComplexLazyTensor:
        return Step("complex", "", (_operand(value._reals),), {})
    return steps.given(value._expression) if type(value) is LazyTensor else value


def _step(action: str, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Step:
    return Step(action, name, steps.mapped(_operand, args), {k: steps.mapped(_operand, v) for k, v in options.items()})


def _outcome(step: Step, may_reduce: bool = False) -> Any:
    result = _replayed(step) if may_reduce else None
    if result is None:
        result = object.__new__(Recorded)
        result._step = step
    return result


def _replayed(step: Step) -> Any:
    from .replay import replay

    return replay(steps.listed(step), defaults.precision)


def _untraced(function: Function, *args: Any, **options: Any) -> Any:
    from .replay import untraced

    return untraced(function, *args, **options)


def _between_graphs(plain: Function) -> Function:
    return _either(plain, lambda *args, **options: _untraced(plain, *args, **options))


def _needs_the_host(is_solve: bool, options: dict[str, Any]) -> bool:
    if is_solve:
        return bool(options.get("return_info"))
    return options.get("group") is not None or options.get("memory") is not None or bool(options.get("progress"))


def _method(name: str, plain: Function) -> Function:
    may_reduce = name in _REDUCTIONS

    def traced(self: Any, *args: Any, **options: Any) -> Any:
        if type(self) not in _RECORDED_KINDS or name == "explain" or _needs_the_host(name == "solve", options):
            return _untraced(plain, self, *args, **options)
        return _outcome(_step("method", name, (self, *args), options), may_reduce)

    return _either(plain, traced)


def _forwarded(name: str) -> Function:
    def on_built(self: Recorded, *args: Any, **options: Any) -> Any:
        return getattr(self._built(), name)(*args, **options)

    on_built.__name__ = name  # Dynamo looks a method up by it
    return _method(name, on_built)


def _static(name: str, plain: Function) -> Any:
    return staticmethod(_either(plain, lambda *args, **options: _outcome(_step("static", name, args, options))))


def _constructor(kind: type, plain: Function) -> Any:
    def traced(cls: type, *args: Any, **options: Any) -> Any:
        if cls not in _RECORDED_KINDS:
            return _untraced(plain, cls, *args, **options)
        return _outcome(_step("new", kind.__name__, args, options))

    return staticmethod(_either(plain, traced))


def _torch_function(plain: Function) -> Any:
    def traced(_: type, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        from .replay import name_of

        name = name_of(function)
        return _outcome(_step("function", name, args, kwargs or {}), "matmul" in name)

    @wraps(plain)
    def on_built(cls: type, *args: Any, **options: Any) -> Any:
        return plain(LazyTensor if cls is Recorded else cls, *args, **options)

    return classmethod(_either(on_built, traced))


def _routine(kind: Any, *fields: str) -> Function:
    plain = kind.__call__

    def traced(self: Any, *args: Any, **options: Any) -> Any:
        if type(self) is not kind or _needs_the_host(kind is KernelSolve, {**self._options, **options}):
            return _untraced(plain, self, *args, **options)
        given = {field: getattr(self, field) for field in ("formula", "aliases", "axis", *fields)}
        routine = _step("new", kind.__name__, (), {**given, **self._options})
        return _replayed(_step("method", "__call__", (routine, *args), options))

    return _either(plain, traced)


def _attribute(name: str, plain: Function) -> property:
    def traced(self: Any) -> Any:
        if type(self) in _RECORDED_KINDS and name in ("T", "real", "imag"):
            return _outcome(_step("get", name, (self,), {}))
        if type(self) in _RECORDED_KINDS and name in steps.MEASURED:
            return steps.measurement(name, _replayed(_step("measure", name, (self,), {})))
        return _untraced(plain, self)

    return property(_either(plain, traced))


def _forwarded_attribute(name: str) -> property:
    return _attribute(name, lambda self: getattr(self._built(), name))


class _Setting:
    """In PyTorch 2.11, Dynamo would put off a property's setter until the end of the graph."""

    def __init__(self, get: property, assign: Function) -> None:
        self._get: Any = get.fget
        self._assign = assign

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else self._get(instance)

    def __set__(self, instance: Any, value: Any) -> None:
        self._assign(instance, value)


def _recorded_setting(name: str) -> _Setting:
    def assign(self: Recorded, value: Any) -> None:
        self._step = _step("set", name, (self, value), {})

    return _Setting(_forwarded_attribute(name), assign)


def _wrappers(kind: Any) -> list[tuple[type, str, Any]]:
    found: list[tuple[type, str, Any]] = []
    for name in dir(kind):
        member: Any = getattr(kind, name)
        if name in _STATIC:
            found += [(kind, name, _static(name, member))]
        elif name in _SETTINGS:
            own = _Setting(_attribute(name, member.fget), _between_graphs(member.fset))
            found += [(kind, name, own), (Recorded, name, _recorded_setting(name))]
        elif name == "dim" or (name.startswith("_") and name not in _SPECIAL):  # dim() only counts `_shape`
            continue
        elif callable(member):
            found += [(kind, name, _method(name, member)), (Recorded, name, _forwarded(name))]
        else:
            found += [(kind, name, _attribute(name, member.fget))] if hasattr(member, "fget") else []
            found += [(Recorded, name, _forwarded_attribute(name))]
    return found


for _wrapper in [
    *_wrappers(LazyTensor),
    *_wrappers(ComplexLazyTensor),
    (LazyTensor, "__new__", _constructor(LazyTensor, LazyTensor.__new__)),
    (ComplexLazyTensor, "__new__", _constructor(ComplexLazyTensor, lambda cls, *_, **__: object.__new__(cls))),
    (LazyTensor, "__init__", _between_graphs(LazyTensor.__init__)),
    (ComplexLazyTensor, "__init__", _between_graphs(ComplexLazyTensor.__init__)),
    (LazyTensor, "__torch_function__", _torch_function(vars(LazyTensor)["__torch_function__"].__func__)),
    (ComplexLazyTensor, "__torch_function__", _torch_function(vars(ComplexLazyTensor)["__torch_function__"].__func__)),
    (Deferred, "__call__", _between_graphs(Deferred.__call__)),
    (Genred, "__call__", _routine(Genred, "reduction_op", "opt_arg", "formula2")),
    (KernelSolve, "__call__", _routine(KernelSolve, "varinvalias")),
]:
    setattr(*_wrapper)
