"""The base of a LazyTensor: a formula with its data, and its attributes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import torch

from .. import pickles
from ..formulas import graph
from ..formulas.graph import CATEGORIES, Node
from ..formulas.text.describe import describe
from ..ops.expression import Expression, Indices, Placeholder, unite
from ..ops.inputs import bind, holds_complex
from ..ops.options import BACKENDS, check_choice
from ..runtime.sparsity import Ranges

_CATEGORY = {axes: category for category, axes in CATEGORIES.items()}


class Symbolic:
    """Each operation builds a larger formula, and computes nothing. Of its operands' classes, the most derived wins."""

    __slots__ = ("__weakref__", "_expression")
    __array_ufunc__ = None  # so that `numpy_scalar * lazy` comes here
    _expression: Expression
    _complex: ClassVar[Any]  # the class of the same formulas over complex numbers
    is_complex = False

    @staticmethod
    def _imported(x: Any) -> Any:
        """From the user's kind of array to a tensor."""
        return x

    _array = _imported  # the same, where a list cannot be a parameter

    @staticmethod
    def _exported(x: Any) -> Any:
        return x

    @classmethod
    def _of(cls, expression: Expression) -> Self:
        made = object.__new__(cls)
        made._expression = expression
        return made

    def _operand(self, other: Any) -> Expression:
        if isinstance(other, Symbolic):
            return other._expression
        if type(other) is not float and self._is_complex(other):
            raise TypeError("this operation takes real operands, and was given a complex one")
        return bind(self._imported(other))

    @classmethod
    def _is_complex(cls, operand: Any) -> bool:
        return getattr(operand, "is_complex", None) is True or holds_complex(cls._imported(operand))

    def _unite(self, *others: Any) -> tuple[type[Self], Expression, list[Node]]:
        kind, operands = type(self), [self._expression]
        for other in others:
            kind = type(other) if isinstance(other, kind) else kind
            operands.append(self._operand(other))
        return kind, *unite(*operands)

    def _map(self, build: Callable[..., Node], *others: Any) -> Self:
        kind, joint, formulas = (
            self._unite(*others) if others else (type(self), self._expression, [self._expression.formula])
        )
        made = object.__new__(kind)  # this runs for every operation, so it calls as little as it can
        made._expression = tuple.__new__(Expression, (build(*formulas), *joint[1:]))
        return made

    def _apply(self, op: str, *others: Any) -> Self:
        return self._map(partial(graph.apply, op), *others)

    def __getstate__(self) -> pickles.State:
        expression = pickles.expression_state(self._expression)
        return {"version": pickles.VERSION, "expression": expression, "attributes": getattr(self, "__dict__", {})}

    def __setstate__(self, state: Any) -> None:
        if pickles.version_of(state) == 1:
            self._expression, attributes = pickles.slots_of_version_1(state, "_bound")
        else:
            self._expression, attributes = pickles.restore_expression(state["expression"]), state["attributes"]
        if attributes:
            vars(self).update(attributes)

    # Attributes

    @property
    def _shape(self) -> tuple[int, ...]:
        return self._expression.shape

    @property
    def shape(self) -> tuple[int, ...]:
        """(*batch, M, N, D), without D when it is 1. An absent index shows as 1."""
        return self._shape[:-1] if self.ndim == 1 else self._shape

    @property
    def ndim(self) -> int:
        """The vector size D, as in PyKeOps. `dim()` is the number of axes."""
        return self._expression.formula.size

    def dim(self) -> int:
        return len(self._shape)

    @property
    def dtype(self) -> str | None:
        """A name such as "float32", or None while the formula holds no tensor."""
        dtype = self._expression.dtype
        return None if dtype is None else str(dtype).removeprefix("torch.")

    @property
    def batchdims(self) -> tuple[int, ...] | None:
        return self._expression.batch or None

    @batchdims.setter
    def batchdims(self, batch: tuple[int, ...] | None) -> None:
        """For placeholders, it tells how many batch axes a reduction's `axis` counts."""
        batch, held = tuple(batch or ()), [binding.batch for binding in self._expression.bindings]
        if any(len(own) > len(batch) or torch.broadcast_shapes(own, batch) != batch for own in held):
            raise ValueError(f"the data of this formula, of shape {self.shape}, has no batch axes {batch}")
        self._expression = self._expression._replace(batch=batch)

    @property
    def nbatchdims(self) -> int:
        return len(self._expression.batch)

    @property
    def ni(self) -> int | None:
        return self._expression.rows

    @property
    def nj(self) -> int | None:
        return self._expression.columns

    @property
    def axis(self) -> int | None:
        """Of a variable or a constant: 0 for i, 1 for j, and 2 for neither."""
        formula = self._expression.formula
        return None if formula.args else _CATEGORY[formula.axes]

    @property
    def ranges(self) -> Any:
        """The blocks of pairs that reductions visit. Formulas that are built from this one inherit it."""
        return self._expression.ranges

    @ranges.setter
    def ranges(self, ranges: Any) -> None:
        self._expression = self._expression._replace(ranges=None if ranges is None else Ranges(ranges))

    @property
    def backend(self) -> str | None:
        """The default of the option, which is inherited likewise."""
        return self._expression.backend

    @backend.setter
    def backend(self, name: str | None) -> None:
        self._expression = self._expression._replace(
            backend=None if name is None else check_choice("backend", name, BACKENDS)
        )

    @property
    def formula(self) -> str:
        return describe(self._expression.formula)

    @property
    def variables(self) -> tuple[Any, ...]:
        held = (
            binding.data for binding in self._expression.bindings if not isinstance(binding.data, Placeholder | Indices)
        )
        return tuple(list(data) if isinstance(data, tuple) else self._exported(data) for data in held)

    @property
    def symbolic_variables(self) -> tuple[tuple[int, int, int], ...]:
        """The placeholders, as (position, size, category)."""
        waiting = ((b.data, b) for b in self._expression.bindings)
        return tuple((p.position, b.size, _CATEGORY[b.axes]) for p, b in waiting if isinstance(p, Placeholder))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.formula}, shape={self.shape})"

    def __bool__(self) -> bool:
        raise TypeError(
            "a LazyTensor is a formula and has no truth value: reduce it, as in K.sum(1), or call to_dense()"
        )

    def t(self) -> Self:
        """Swap i and j."""
        return self._of(self._expression.transposed())

    @property
    def T(self) -> Self:
        return self.t()
