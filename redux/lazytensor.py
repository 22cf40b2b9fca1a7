"""`LazyTensor`: its construction, and the reductions that turn it into a tensor."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any, Unpack

import numpy as np
from torch import Tensor

from . import pickles
from .explanations import Explanation, explain
from .formulas import graph
from .formulas.graph import COLUMN, ROW, Node
from .formulas.library import functions
from .lazy import overrides
from .lazy.features import Features
from .ops import entries
from .ops.calls import Call, TopK
from .ops.expression import NOTHING, Binding, Expression, unite
from .ops.inputs import as_arguments, bind, bind_indices, fill, from_numpy, holds_complex, to_numpy
from .ops.options import Keywords, as_integer, check_choice, check_count
from .ops.solve.system import System
from .scale.agreement import collective, together

Action = Callable[[Expression, Any], Any]  # of a formula with all its data, and the options

_SUM, _COMPLEX_SUM = Call("sum", False), Call("sum", False, is_complex=True)
_OVER_FEATURES: dict[str, Callable[[Node], Node]] = {
    **{op: partial(graph.fold, op) for op in graph.FOLDS},
    "mean": lambda a: graph.fold("sum", a) / a.size,
    "prod": functions.product,
}


class LazyTensor(Features):
    """An array (*batch, M, N, D) given by a formula, and never stored.

    `x` is a tensor (*batch, M, 1, D) indexed by i, or (*batch, 1, N, D) indexed by j, or (n, D) with `axis` 0 for
    i or 1 for j. Anything smaller, a number or a list is a parameter. A tuple (position, size, axis) is a placeholder.
    Complex data gives a ComplexLazyTensor.

    A reduction over i or j takes that axis as `axis` or `dim`, and the options of docs/api.md.
    """

    __slots__ = ()

    def __new__(cls, x: Any = None, axis: int | None = None, is_complex: bool = False) -> Any:
        return cls._complex(x, axis) if is_complex or holds_complex(cls._imported(x)) else object.__new__(cls)

    def __init__(self, x: Any = None, axis: int | None = None, is_complex: bool = False) -> None:
        self._expression = bind(self._imported(x), axis)

    @staticmethod
    def _indices(axes: int, size: int | None) -> LazyTensor:
        return LazyTensor._of(bind_indices(axes, size))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return overrides.dispatch(cls, function.__name__, args, kwargs or {})

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        raise ValueError("only a reduction can be called, and this LazyTensor is not reduced: use sum(1, call=False)")

    def _run(self, action: Action, expression: Expression, options: Any) -> Any:
        if options.get("call", True) and not expression.is_deferred:
            return self._exported(action(expression, options))
        return Deferred(type(self), action, expression, options)

    def _axis(self, axis: int | None, dim: int | None) -> int | None:
        if dim is not None and axis is not None and axis != dim:
            raise ValueError(f"axis and dim are one argument, and were given as {axis} and {dim}")
        given = axis if dim is None else dim
        number = as_integer(given)
        return given if number is None else number

    def _is_over_features(self, axis: int | None, dim: int | None, options: Any) -> bool:
        over_features = self._axis(axis, dim) in (None, -1, self.nbatchdims + 2)
        if over_features and (names := ", ".join(name for name in options if name != "keepdim")):  # they always stay
            raise ValueError(f"{names}: only a reduction over i or j takes options; over the features it is symbolic")
        return over_features

    def _is_over_rows(self, axis: int | None, dim: int | None) -> bool:
        axis, i = self._axis(axis, dim), self.nbatchdims
        if not isinstance(axis, int) or axis not in (i, i + 1):
            raise ValueError(f"this reduction of shape {self.shape} takes axis {i} (i) or {i + 1} (j), not {axis!r}")
        return axis == i

    @collective
    def _reduce(
        self, name: str, axis: int | None = None, dim: int | None = None, *, nan: str = "propagate", **options: Any
    ) -> Any:
        check_choice("nan", nan, ("propagate", "omit") if "min" in name or "max" in name else ("propagate",))
        return self._run(Call(name, self._is_over_rows(axis, dim), nan=nan).run, self._expression, options)

    def _fold_or_reduce(
        self, name: str, axis: int | None, dim: int | None, options: Any, nan: str = "propagate"
    ) -> Any:
        if not self._is_over_features(axis, dim, options):
            return self._reduce(name, axis, dim, nan=nan, **options)
        if nan != "propagate":
            raise ValueError(f"over the features a NaN always propagates: nan={nan!r} is for a reduction over i or j")
        return self._map(_OVER_FEATURES[name])

    def _weighted(self, name: str, weight: Any, axis: int | None, dim: int | None, options: Any) -> Any:
        kind, joint, (score, weights) = self._unite(weight)
        scores = kind._of(joint._replace(formula=score))
        return scores._run(Call(name, self._is_over_rows(axis, dim), weights).run, scores._expression, options)

    @collective
    def reduction(
        self,
        reduction_op: str,
        other: Any = None,
        opt_arg: int | None = None,
        axis: int | None = None,
        dim: int | None = None,
        call: bool = True,
        is_complex: bool | None = None,
        **options: Any,
    ) -> Any:
        """By its name in `Genred`, with the weight `other` and K as `opt_arg`."""
        _, joint, (formula, *weight) = self._unite(*[] if other is None else [other])
        named = Call.named(reduction_op, self._is_over_rows(axis, dim), weight[0] if weight else None, opt_arg)
        named = named._replace(is_complex=bool(is_complex))
        return self._run(named.run, joint._replace(formula=formula), {**options, "call": call})

    # Sums

    def sum(self, axis: int | None = None, dim: int | None = None, **options: Unpack[Keywords]) -> Any:
        """Over the features (the default), a LazyTensor. Over j, a tensor (*batch, M, D); over i, (*batch, N, D)."""
        return self._fold_or_reduce("sum", axis, dim, options)

    def mean(self, axis: int | None = None, dim: int | None = None, **options: Unpack[Keywords]) -> Any:
        return self._fold_or_reduce("mean", axis, dim, options)

    def prod(self, axis: int | None = None, dim: int | None = None, **options: Unpack[Keywords]) -> Any:
        return self._fold_or_reduce("prod", axis, dim, options)

    @collective
    def logsumexp(
        self,
        axis: int | None = None,
        dim: int | None = None,
        weight: Any = None,
        *,
        other: Any = None,
        **options: Unpack[Keywords],
    ) -> Any:
        """log Σ weight · exp(self), without overflow. `other` is another name for the weight."""
        weight = _one_weight(weight, other)
        return self._weighted("logsumexp", 1 if weight is None else weight, axis, dim, options)

    @collective
    def sumsoftmaxweight(
        self,
        weight: Any = None,
        axis: int | None = None,
        dim: int | None = None,
        *,
        other: Any = None,
        **options: Unpack[Keywords],
    ) -> Any:
        """The mean of `weight`, or `other`, under the softmax of this scalar formula."""
        if (weight := _one_weight(weight, other)) is None:
            raise TypeError("sumsoftmaxweight needs a weight")
        return self._weighted("sumsoftmaxweight", weight, axis, dim, options)

    # Extrema. Over i or j, `nan` is "propagate", as in torch.min, or "omit". The lowest index wins a tie.

    def min(
        self, axis: int | None = None, dim: int | None = None, *, nan: str = "propagate", **options: Unpack[Keywords]
    ) -> Any:
        """Over the features (the default), a LazyTensor. Over i or j, a tensor of each feature's minimum."""
        return self._fold_or_reduce("min", axis, dim, options, nan)

    def max(
        self, axis: int | None = None, dim: int | None = None, *, nan: str = "propagate", **options: Unpack[Keywords]
    ) -> Any:
        return self._fold_or_reduce("max", axis, dim, options, nan)

    def argmin(
        self, axis: int | None = None, dim: int | None = None, *, nan: str = "propagate", **options: Unpack[Keywords]
    ) -> Any:
        return self._fold_or_reduce("argmin", axis, dim, options, nan)

    def argmax(
        self, axis: int | None = None, dim: int | None = None, *, nan: str = "propagate", **options: Unpack[Keywords]
    ) -> Any:
        return self._fold_or_reduce("argmax", axis, dim, options, nan)

    @collective
    def _smallest(self, name: str, K: int, axis: int | None = None, dim: int | None = None, **options: Any) -> Any:
        """The K smallest values, ascending, or their indices: (*batch, M, K), with a last axis D unless that is 1."""
        call = Call(name, self._is_over_rows(axis, dim), k=check_count("K", K), nan="last")
        return self._run(call.run, self._expression, options)

    Kmin = Kmin_reduction = partialmethod(_smallest, "Kmin")
    argKmin = argKmin_reduction = partialmethod(_smallest, "argKmin")
    Kmin_argKmin = Kmin_argKmin_reduction = partialmethod(_smallest, "Kmin_argKmin")
    min_argmin = min_argmin_reduction = partialmethod(_reduce, "min_argmin")
    max_argmax = max_argmax_reduction = partialmethod(_reduce, "max_argmax")

    # The same, but never over the features

    sum_reduction = partialmethod(_reduce, "sum")
    min_reduction, max_reduction = partialmethod(_reduce, "min"), partialmethod(_reduce, "max")
    argmin_reduction, argmax_reduction = partialmethod(_reduce, "argmin"), partialmethod(_reduce, "argmax")
    logsumexp_reduction, sumsoftmaxweight_reduction = logsumexp, sumsoftmaxweight

    @collective
    def topk(
        self, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, **options: Unpack[Keywords]
    ) -> Any:
        """As `torch.topk` on an array of this one's `shape`, over i or j. The result is always sorted."""
        count, axis = check_count("k", k), self._axis(dim, None)
        axis = axis + len(self.shape) if isinstance(axis, int) and axis < 0 else axis
        return self._run(TopK(count, self._is_over_rows(axis, None), largest).run, self._expression, options)

    # Linear algebra

    @collective
    def __matmul__(self, v: Any, **options: Unpack[Keywords]) -> Any:
        """The product of this scalar formula with a tensor (N,) or (*batch, N, E)."""
        return self._product(self, v, options)

    def _product(self, kernel: Any, v: Any, options: Any) -> Any:
        """For a kernel of this shape, real or complex."""
        v = self._array(v)
        if not isinstance(v, Tensor):
            raise TypeError(f"K @ v takes a torch.Tensor, not this {type(v).__name__}")
        if self.ndim != 1:
            raise ValueError(f"K @ v needs one number per pair, and K has shape {self.shape}: sum its features first")
        if v.dim() == 0 or self.nj not in (None, v.shape[max(v.dim() - 2, 0)]):
            raise ValueError(f"K @ v: K of shape {self.shape} does not go with v of shape {tuple(v.shape)}")
        factor = self._of(bind(v.unsqueeze(-3)) if v.dim() > 2 else bind(v if v.dim() == 2 else v[:, None], 1))
        terms = kernel._arithmetic("mul", self._complex._of(factor) if v.is_complex() else factor)
        reals = terms._reals if terms.is_complex else terms
        product = reals._run((_COMPLEX_SUM if terms.is_complex else _SUM).run, reals._expression, options)
        return product.reshape(-1) if v.dim() == 1 and not isinstance(product, Deferred) else product

    def __rmatmul__(self, v: Any) -> Any:
        return self._left_product(self, v)

    def _left_product(self, kernel: Any, v: Any) -> Any:
        v = self._array(v)
        return kernel.T @ v if getattr(v, "ndim", 0) < 2 else (kernel.T @ v.swapaxes(-1, -2)).swapaxes(-1, -2)

    @collective
    def matvec(self, v: Any, **options: Unpack[Keywords]) -> Any:
        """`self @ v`, with options. An array gives an array, as SciPy's `aslinearoperator` needs."""
        return self._matvec(self, v, options)

    def _matvec(self, kernel: Any, v: Any, options: Any) -> Any:
        if isinstance(v, np.ndarray):
            return to_numpy(self._product(kernel, from_numpy(v).to(self._expression.device), options))
        return self._product(kernel, v, options)

    def rmatvec(self, v: Any, **options: Unpack[Keywords]) -> Any:
        """`self.T @ v`, likewise."""
        return self.T.matvec(v, **options)

    def solve(self, other: Any, var: Any = None, call: bool = True, **options: Any) -> Any:
        """The a with (K + alpha) a = b, for a symmetric positive definite K, by conjugate gradients.

        With `var`, a placeholder, this formula is itself linear in the unknown. The options are in docs/solve.md.
        """
        b = self._array(other)
        is_flat = isinstance(b, Tensor) and b.dim() == 1
        if isinstance(b, Tensor) and b.dim() and not b.is_complex():
            b = self._of(bind(b.unsqueeze(-2)) if b.dim() > 2 else bind(b[:, None] if is_flat else b, 0))
        if not isinstance(b, LazyTensor) or b._expression.formula.op != "variable":
            raise ValueError("solve takes a real tensor (M,) or (*batch, M, E), or a variable that is indexed by i")
        if var is None and None not in (self.ni, self.nj) and self.ni != self.nj:
            raise ValueError(f"solve needs a square kernel, and this one has {self.ni} rows and {self.nj} columns")
        product = self
        if var is None:
            var = self._of(Expression(graph.variable(0, b.ndim, COLUMN), (Binding(NOTHING, b.ndim, COLUMN),)))
            product = self * var
        joint, (formula, unknown, right) = unite(product._expression, self._operand(var), b._expression)
        joint = joint._replace(formula=formula).with_one_copy(unknown)
        system = System(unknown.data[0], right.data[0], unknown.axes == ROW, self._exported, is_flat)
        return self._run(system.run, joint if unknown is right else joint.without(unknown), {**options, "call": call})

    def explain(
        self,
        reduction: str = "sum",
        axis: int | None = None,
        dim: int | None = None,
        *,
        weight: Any = None,
        K: int | None = None,
        gradient: Any = None,
        sizes: tuple[int, int] | None = None,
        gpu: str | None = None,
        **options: Unpack[Keywords],
    ) -> Explanation:
        """How a reduction, named as its method, would run: by default over j. It needs no GPU (docs/explain.md).

        `gradient` is a variable whose gradient to explain, `sizes` other numbers of rows and columns than the data's,
        and `gpu` an architecture such as "sm_80".
        """
        over_rows = self._axis(axis, dim) is not None and self._is_over_rows(axis, dim)
        _, joint, (formula, factor, varied) = self._unite(*(1 if each is None else each for each in (weight, gradient)))
        call = Call.of_method(reduction, over_rows, None if weight is None else factor, K)
        of = None if gradient is None else varied
        return explain(call, joint._replace(formula=formula), of, sizes, gpu, options)

    # Entries

    def to_dense(self) -> Any:
        """A tensor of this `shape`. One that would not fit in memory is refused."""
        return self._exported(entries.whole(fill(self._expression, ())).squeeze(-1))

    def diagonal(self) -> Any:
        """The entries with i = j: (*batch, n), with a last axis D unless that is 1."""
        return self._exported(entries.diagonal(fill(self._expression, ())).squeeze(-1))


class Deferred(LazyTensor):
    """A reduction that runs when it is called, with an argument for each placeholder. Options given then persist."""

    def __new__(cls, *_: Any) -> Deferred:
        return object.__new__(cls)

    def __init__(self, kind: type[LazyTensor], action: Action, expression: Expression, options: Any) -> None:
        self._formula, self._action, self._options = kind._of(expression), action, dict(options)

    def __getattr__(self, name: str) -> Any:
        if name == "_expression":
            raise ValueError("this LazyTensor is a reduction, and takes no further operation: call it for its result")
        raise AttributeError(name)

    @property
    def variables(self) -> tuple[Any, ...]:
        """The arrays that the formula holds, shaped as a `Genred` takes them."""
        return tuple(map(self._formula._exported, as_arguments(self._formula._expression)[1]))

    @property
    def callfun(self) -> Deferred:
        """The same reduction as a `Genred` is called: with the placeholders' arguments, and then `variables`."""
        return Deferred(type(self._formula), self._action, as_arguments(self._formula._expression)[0], self._options)

    def __getstate__(self) -> pickles.State:
        action = pickles.action_state(self._action.__self__)  # type: ignore[attr-defined]
        return {"version": pickles.VERSION, "formula": self._formula, "action": action, "options": self._options}

    def __setstate__(self, state: pickles.State) -> None:
        """Version 1 has no state: it calls the constructor with a class, an action's `run`, an expression and options."""
        pickles.version_of(state)
        self._formula = state["formula"]
        self._action = pickles.restore_action(state["action"], self._formula._exported).run
        self._options = state["options"]

    def __bool__(self) -> bool:
        return True  # as for any function

    def __repr__(self) -> str:
        return f"<a deferred reduction of {self._formula!r}>"

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        formula, options = self._formula, self._options | options
        with together(options.get("group")):
            result = self._action(fill(formula._expression, [*map(formula._array, arguments)]), options)
        self._options = options
        return formula._exported(result)


def _one_weight(weight: Any, other: Any) -> Any:
    if weight is not None and other is not None:
        raise ValueError("weight and other are one argument: give one of them")
    return other if weight is None else weight


def variable(kind: type[LazyTensor], axis: int, x_or_ind: Any, dim: int | None = None) -> LazyTensor:
    return kind(x_or_ind, axis) if dim is None else kind((x_or_ind, dim, axis))


def Vi(x_or_ind: Any, dim: int | None = None) -> LazyTensor:
    """A tensor (M, D), indexed by i; or the placeholder for such an argument, by its position and D."""
    return variable(LazyTensor, 0, x_or_ind, dim)


def Vj(x_or_ind: Any, dim: int | None = None) -> LazyTensor:
    """A tensor (N, D), indexed by j; or a placeholder."""
    return variable(LazyTensor, 1, x_or_ind, dim)


def Pm(x_or_ind: Any, dim: int | None = None) -> LazyTensor:
    """A parameter: a tensor (D,) or (), a number, or a list of numbers; or a placeholder."""
    return variable(LazyTensor, 2, x_or_ind, dim)


def row_index(size: int | None = None) -> LazyTensor:
    """The number i, exactly. The rest of the formula tells the size, if it holds data for i."""
    return LazyTensor._indices(ROW, size)


def column_index(size: int | None = None) -> LazyTensor:
    """The number j, likewise."""
    return LazyTensor._indices(COLUMN, size)
