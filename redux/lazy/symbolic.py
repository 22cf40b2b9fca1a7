"""The base of a LazyTensor: a formula with its data, and its attributes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self, cast

import torch

from .. import pickles
from ..formulas import graph
from ..formulas.graph import CATEGORIES, Node
from ..formulas.text.describe import describe
from ..ops.expression import Expression, Indices, Placeholder, unite
from ..ops.inputs import as_argument, bind, bind_flattened, holds_complex
from ..ops.options import BACKENDS, BackendName, check_choice
from ..runtime.ranges import Ranges
from . import recording
from .recording import Setting, breaks_graph, builds, measures
from .steps import Recordable, Step

_CATEGORY = {axes: category for category, axes in CATEGORIES.items()}


class Symbolic(Recordable):
    """Each operation builds a larger formula, and computes nothing. Its class is the most derived of its operands'."""

    __slots__ = ("__weakref__", "_held")
    __array_ufunc__ = None  # so that NumPy leaves `numpy_scalar * formula` to `__rmul__`
    _held: Expression | Step  # a Step if the formula was built under `torch.compile`, until it is used outside
    _complex: ClassVar[Any]  # the class of the same formulas over complex numbers
    is_complex = False

    @staticmethod
    def _imported(x: Any) -> Any:
        """Convert an operand from the user's kind of array to a tensor. `redux.numpy` overrides these three."""
        return x

    _array = _imported  # the same for an argument that must be an array, so that a list is no parameter

    @staticmethod
    def _exported(x: Any) -> Any:
        """Convert a result from tensors to the user's kind of array."""
        return x

    @property
    def _expression(self) -> Expression:
        held = self._held
        if isinstance(held, Step):
            self._held = held = recording.built(held)._expression
        return held

    @classmethod
    def _of(cls, held: Expression | Step) -> Self:
        made = object.__new__(cls)
        made._held = held
        return made

    def _as_step(self) -> Step | None:
        return self._held if isinstance(self._held, Step) else recording.given(type(self), self._held)

    @classmethod
    @builds
    def _wrap(cls, x: Any, axis: int | None) -> Self:
        return cls._of(bind(x, axis))

    @classmethod
    @builds
    def _flattened(cls, tensor: torch.Tensor) -> Self:
        return cls._of(bind_flattened(tensor))

    @builds
    def _promoted(self, dtype: str) -> Self:
        """The same formula, with at least the float dtype of this name. It gets that from a tensor it never reads."""
        expression = self._expression
        promoted = torch.promote_types(getattr(torch, dtype), expression.dtype or torch.bool)
        return self._map(lambda formula, _: formula, torch.zeros(1, dtype=promoted, device=expression.device))

    def _operand(self, other: Any) -> Expression:
        if isinstance(other, Symbolic):
            return other._expression
        if type(other) not in (float, int) and self._is_complex(other):
            raise TypeError("this operation takes real operands, and was given a complex one")
        return bind(self._imported(other))

    @builds
    def _as_formula(self, other: Any) -> Self:
        return self._of(self._operand(other))

    @classmethod
    def _is_complex(cls, operand: Any) -> bool:
        if isinstance(operand, Recordable):
            return getattr(operand, "is_complex", False)
        return holds_complex(cls._imported(operand))

    def _unite(self, *others: Any) -> tuple[type[Self], Expression, list[Node]]:
        """The class of a result, the joint data of this formula and the operands, and each one's node over it."""
        kind = type(self)
        operands = [self._expression]
        for other in others:
            kind = type(other) if isinstance(other, kind) else kind
            operands.append(self._operand(other))
        return kind, *unite(*operands)

    @builds
    def _map(self, build: Callable[..., Node] | str, *others: Any) -> Self:
        """The formula `build(this, *others)`, where a string names an element-wise primitive.

        A record cannot hold a closure or a partial, so a caller that passes one needs `@builds` itself. Every operation
        comes through here, which is why this spells out `_of` and `_replace`, and avoids `_unite` where it can.
        """
        if others or type(joint := self._held) is not Expression:
            kind, joint, nodes = self._unite(*others)
        else:
            kind, nodes = type(self), [joint.formula]
        formula = graph.apply(build, *nodes) if isinstance(build, str) else build(*nodes)
        made = object.__new__(kind)
        made._held = tuple.__new__(Expression, (formula, *joint[1:]))
        return made

    _apply = _map  # its name where `build` is a primitive

    def __getstate__(self) -> pickles.State:
        expression = pickles.expression_state(self._expression)
        return {"version": pickles.VERSION, "expression": expression, "attributes": getattr(self, "__dict__", {})}

    def __setstate__(self, state: Any) -> None:
        if pickles.version_of(state) == 1:
            self._held, attributes = pickles.slots_of_version_1(state, "_bound")
        else:
            self._held, attributes = pickles.restore_expression(state["expression"]), state["attributes"]
        if attributes:
            vars(self).update(attributes)

    # Attributes

    @property
    @measures
    def _shape(self) -> tuple[int, ...]:
        """(*B, M, N, D), also when D is 1."""
        return self._expression.shape

    @property
    def shape(self) -> tuple[int, ...]:
        """(*B, M, N, D), without D when it is 1. M or N is 1 if no data varies with that index."""
        shape = self._shape
        return shape[:-1] if shape[-1] == 1 else shape

    @property
    def ndim(self) -> int:
        """The number of features D, as in PyKeOps. `dim()` is the number of axes."""
        return self._shape[-1]

    def dim(self) -> int:
        """The number of axes of (*B, M, N, D). The features count even when D is 1."""
        return len(self._shape)

    @property
    @measures
    def dtype(self) -> str | None:
        """The name of the results' dtype, such as "float32", or None while the formula holds no tensor."""
        dtype = self._expression.dtype
        return None if dtype is None else str(dtype).removeprefix("torch.")

    @property
    @breaks_graph
    def device(self) -> torch.device | None:
        """Where the formula's data lies, or None while it holds no tensor."""
        return self._expression.device

    @Setting
    def batchdims(self) -> tuple[int, ...] | None:
        """The batch axes B, or None. Assign them to tell how many a reduction's `axis` counts, with placeholders."""
        return self._shape[:-3] or None

    @builds
    def _with_batchdims(self, batch: tuple[int, ...] | None) -> Self:
        batch = tuple(batch or ())
        held = [binding.batch for binding in self._expression.bindings]
        if any(len(own) > len(batch) or torch.broadcast_shapes(own, batch) != batch for own in held):
            raise ValueError(f"the data of this formula, of shape {self.shape}, has no batch axes {batch}")
        return self._of(self._expression._replace(batch=batch))

    @property
    def nbatchdims(self) -> int:
        """The number of batch axes. It is also the `axis` of i, and j's is the next."""
        return len(self._shape) - 3

    @property
    @measures
    def ni(self) -> int | None:
        """The number of rows M, or None if no data varies with i."""
        return self._expression.rows

    @property
    @measures
    def nj(self) -> int | None:
        """The number of columns N, or None if no data varies with j."""
        return self._expression.columns

    @property
    @measures
    def axis(self) -> int | None:
        """What a variable or a constant varies with: 0 for i, 1 for j, 2 for neither. None for any other formula."""
        formula = self._expression.formula
        return None if formula.args else _CATEGORY[formula.axes]

    @Setting
    @breaks_graph
    def ranges(self) -> Any:
        """The block-sparse pattern of the pairs that reductions visit, or None for all of them.

        Assign it what `redux.cluster.from_matrix` gives. Formulas that are built from this one inherit it.
        """
        return self._expression.ranges

    @measures
    def _has_ranges(self) -> bool:
        return self._expression.ranges is not None

    @builds
    def _with_ranges(self, ranges: Any) -> Self:
        return self._of(self._expression._replace(ranges=None if ranges is None else Ranges(ranges)))

    @Setting
    @breaks_graph
    def backend(self) -> BackendName | None:
        """The default of a reduction's `backend` option. It can be assigned, and later formulas inherit it."""
        return cast(BackendName | None, self._expression.backend)

    @builds
    def _with_backend(self, name: str | None) -> Self:
        checked = None if name is None else check_choice("backend", name, BACKENDS)
        return self._of(self._expression._replace(backend=checked))

    @property
    @breaks_graph
    def formula(self) -> str:
        """The formula as text, for reading."""
        return describe(self._expression.formula)

    @property
    @breaks_graph
    def variables(self) -> tuple[Any, ...]:
        """The data that the formula holds: its arrays as they were given, and a list for each parameter of numbers."""
        held = [as_argument(b) for b in self._expression.bindings if not isinstance(b.data, Placeholder | Indices)]
        return tuple(list(data) if isinstance(data, tuple) else self._exported(data) for data in held)

    @property
    @breaks_graph
    def symbolic_variables(self) -> tuple[tuple[int, int, int], ...]:
        """The placeholders, each as (position among the arguments, number of features, `axis`)."""
        bindings = self._expression.bindings
        return tuple((b.data.position, b.size, _CATEGORY[b.axes]) for b in bindings if isinstance(b.data, Placeholder))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.formula}, shape={self.shape})"

    def __bool__(self) -> bool:
        raise TypeError(
            f"a LazyTensor is a formula and has no truth value: reduce it, as in K.sum({self.nbatchdims + 1}), or "
            "call to_dense()"
        )

    @builds
    def detach(self) -> Self:
        """The same formula on the same data, through which no gradient flows."""
        bindings = self._expression.bindings
        if any(isinstance(binding.data, Placeholder) for binding in bindings):
            raise ValueError("detach takes a formula with all its data: detach the arguments of its placeholders")
        detached = (replace(b, data=b.data.detach()) if isinstance(b.data, torch.Tensor) else b for b in bindings)
        return self._of(self._expression._replace(bindings=tuple(detached)))

    @builds
    def t(self) -> Self:
        """The transpose, with i and j swapped: (*B, N, M, D)."""
        return self._of(self._expression.transposed())

    @property
    def T(self) -> Self:
        """The transpose, as from `t()`: (*B, N, M, D)."""
        return self.t()
