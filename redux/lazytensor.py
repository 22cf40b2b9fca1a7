"""`LazyTensor` and its constructors. Its operations and reductions are in the base classes of `redux/lazy`."""

from __future__ import annotations

from typing import Any, Self

import torch
from torch import Tensor

from . import pickles
from .formulas.graph import COLUMN, ROW
from .lazy import overrides, recording
from .lazy.pairs import Pairs
from .lazy.recording import breaks_graph, builds, reduces
from .lazy.reductions import Action
from .lazy.signatures import Array
from .ops.expression import Expression
from .ops.inputs import as_arguments, bind, bind_indices, fill, holds_complex
from .scale.agreement import together


class LazyTensor(Pairs[Array]):
    """An array (*B, M, N, D) that is given by a formula, and never stored: batch axes, rows i, columns j and features.

    `x` is a tensor (*B, M, 1, D) indexed by i, or (*B, 1, N, D) indexed by j, or (n, D) with `axis` 0 for i or 1 for j.
    Anything smaller, a number or a list is a parameter. A tuple (position, D, axis) is a placeholder for an argument.
    Complex data gives a ComplexLazyTensor.

    Operations broadcast as in PyTorch, and only build a larger formula. A reduction over i or j computes a tensor. It
    takes that axis as `axis` or `dim`, len(B) for i or len(B) + 1 for j, and the options of docs/api.md.

    >>> x, y, b = torch.randn(100, 3), torch.randn(200, 3), torch.randn(200, 5)
    >>> x_i, y_j = LazyTensor(x[:, None]), LazyTensor(y[None])
    >>> kernel = (-((x_i - y_j) ** 2).sum(-1)).exp()
    >>> kernel.shape
    (100, 200)
    >>> (kernel @ b).shape
    torch.Size([100, 5])
    """

    __slots__ = ()

    def __new__(cls, x: Any = None, axis: int | None = None, is_complex: bool = False) -> Any:
        return cls._complex(x, axis) if is_complex or holds_complex(cls._imported(x)) else object.__new__(cls)

    def __init__(self, x: Any = None, axis: int | None = None, is_complex: bool = False) -> None:
        x = self._imported(x)
        self._held = self._wrap(x, axis)._held if torch.compiler.is_dynamo_compiling() else bind(x, axis)

    @classmethod
    @builds
    def _indices(cls, axes: int, size: int | None) -> Self:
        return cls._of(bind_indices(axes, size))

    @classmethod
    def _variable(cls, axis: int, x_or_ind: Any, dim: int | None) -> Self:
        return cls(x_or_ind, axis) if dim is None else cls((x_or_ind, dim, axis))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return overrides.dispatch(cls, recording.name_of(function), args, kwargs or {})

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Only a deferred reduction can be called, so this raises."""
        raise ValueError(
            "only a reduction can be called, and this LazyTensor is not reduced: reduce it with call=False"
        )


class Deferred(LazyTensor[Any]):
    """A reduction that runs when it is called, with an argument for each placeholder. Options given then persist.

    A reduction gives one with `call=False`, or if its formula has placeholders.

    >>> total = (Vi(0, 1) * Vj(1, 1)).sum(dim=1)
    >>> total(torch.ones(1, 1), torch.ones(5, 1))
    tensor([[5.]])
    """

    _held: Any = None  # a Step if it was made under `torch.compile`, until it is used outside

    def __new__(cls, *_: Any) -> Deferred:
        return object.__new__(cls)

    def __init__(self, kind: type[LazyTensor[Any]], action: Action, expression: Expression, options: Any) -> None:
        self._formula = kind._of(expression)
        self._action = action
        self._options = dict(options)

    @property
    def _expression(self) -> Expression:
        raise ValueError("this LazyTensor is a reduction, and takes no further operation: call it for its result")

    def _as_step(self) -> Any:
        return self._held

    def __getattr__(self, name: str) -> Any:
        """One that holds a record gets its attributes when they are first read."""
        if name not in ("_formula", "_action", "_options") or self._held is None:
            raise AttributeError(name)
        vars(self).update(vars(recording.built(self._held)), _held=None)
        return getattr(self, name)

    @property
    @breaks_graph
    def variables(self) -> tuple[Any, ...]:
        """The arrays that the formula holds, shaped as a `Genred` takes them."""
        return tuple(map(self._formula._exported, as_arguments(self._formula._expression)[1]))

    @property
    @breaks_graph
    def callfun(self) -> Deferred:
        """The same reduction as a `Genred` is called: with the placeholders' arguments, and then `variables`."""
        return Deferred(type(self._formula), self._action, as_arguments(self._formula._expression)[0], self._options)

    def __getstate__(self) -> pickles.State:
        action = pickles.action_state(self._action.__self__)  # type: ignore[attr-defined]
        return {"version": pickles.VERSION, "formula": self._formula, "action": action, "options": self._options}

    def __setstate__(self, state: pickles.State) -> None:
        """Version 1 has no state: it calls `Deferred(kind, action.run, expression, options)`."""
        pickles.version_of(state)
        self._formula = state["formula"]
        self._action = pickles.restore_action(state["action"], self._formula._exported).run
        self._options = state["options"]

    def __bool__(self) -> bool:
        return True  # as for any function

    @breaks_graph
    def __repr__(self) -> str:
        return f"<a deferred reduction of {self._formula!r}>"

    @reduces
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Run the reduction. Argument k fills placeholder k: (*B, n, D) for i or j, and (*B, D) for a parameter."""
        formula = self._formula
        options = self._options | options
        with together(options.get("group")):
            result = self._action(fill(formula._expression, [*map(formula._array, arguments)]), options)
        self._options = options
        return formula._exported(result)


LazyTensor._deferred = Deferred


def Vi(x_or_ind: Tensor | int, dim: int | None = None) -> LazyTensor:
    """A variable indexed by i, (M, 1, D), from a tensor (M, D). `Vi(k, D)` is a placeholder for argument k.

    >>> Vi(torch.zeros(5, 3)).shape
    (5, 1, 3)
    """
    return LazyTensor._variable(0, x_or_ind, dim)


def Vj(x_or_ind: Tensor | int, dim: int | None = None) -> LazyTensor:
    """A variable indexed by j, (1, N, D), from a tensor (N, D). `Vj(k, D)` is a placeholder for argument k.

    >>> Vj(torch.zeros(7, 3)).shape
    (1, 7, 3)
    """
    return LazyTensor._variable(1, x_or_ind, dim)


def Pm(x_or_ind: Tensor | float | list[float], dim: int | None = None) -> LazyTensor:
    """A parameter, (1, 1, D), from a tensor (D,) or (), a number or a list. `Pm(k, D)` is a placeholder for argument k.

    >>> Pm([1.0, 2.0]).shape
    (1, 1, 2)
    """
    return LazyTensor._variable(2, x_or_ind, dim)


def row_index(size: int | None = None) -> LazyTensor:
    """The number i as an exact integer, (M, 1). `size` is M, and may be left out if other data varies with i."""
    return LazyTensor._indices(ROW, size)


def column_index(size: int | None = None) -> LazyTensor:
    """The number j as an exact integer, (1, N). `size` is N, and may be left out if other data varies with j."""
    return LazyTensor._indices(COLUMN, size)
