"""The reductions of a LazyTensor, which turn a formula into a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Generic, Literal, Unpack, cast

import torch

from ..explanations import Explanation, explain
from ..formulas import graph
from ..formulas.graph import Node
from ..formulas.library import functions
from ..ops.calls import Call, TopK
from ..ops.expression import Expression
from ..ops.options import Keywords, NanKeywords, as_integer, check_choice, check_count
from ..scale.agreement import collective
from .axes import over_axes, several
from .features import Features
from .recording import breaks_graph, measures, reduces
from .signatures import Array, Axes, Axis, Operand, over_any_axis, over_several_axes

Action = Callable[[Expression, Any], Any]  # runs a reduction, given a formula with all its data, and the options
ReductionName = Literal[
    "sum", "mean", "prod", "logsumexp", "sumsoftmaxweight", "min", "max", "argmin", "argmax",
    "min_argmin", "max_argmax", "Kmin", "argKmin", "Kmin_argKmin",
]  # fmt: skip

_OVER_FEATURES: dict[str, Callable[..., Node]] = {
    **{op: lambda a, op=op: graph.fold(op, a) for op in graph.FOLDS},
    "mean": lambda a: graph.fold("sum", a) / a.size,
    "prod": functions.product,
}


class Reductions(Features, Generic[Array]):
    """A reduction takes its axis as `axis` or `dim`: len(B) for i, or len(B) + 1 for j.

    The shapes in these docstrings are for j. Over i, N stands in the place of M.
    """

    __slots__ = ()
    _deferred: ClassVar[Any]  # the class of the reductions that wait to be called

    def _run(self, action: Action, expression: Expression, options: Any) -> Array:
        if options.get("call", True) and not expression.is_deferred:
            return cast(Array, self._exported(action(expression, options)))
        return cast(Array, self._deferred(type(self), action, expression, options))

    def _axis(self, axis: Axis, dim: Axis) -> int | None:
        if dim is not None and axis is not None and axis != dim:
            raise ValueError(f"axis and dim are one argument, and were given as {axis} and {dim}")
        given = axis if dim is None else dim
        number = as_integer(given)
        return given if number is None else number

    def _is_over_features(self, axis: Axis, dim: Axis, *option_names: str) -> bool:
        """Whether the axis is the features'. 0, 1 and -1 tell under any batch axes, which spares a trace a replay."""
        given = dim if axis is None else axis if dim is None else None
        if type(given) is int and (given in (0, 1) or (given == -1 and not option_names)):
            return given == -1
        return self._is_last_axis(axis, dim, *option_names)

    @measures
    def _is_last_axis(self, axis: Axis, dim: Axis, *option_names: str) -> bool:
        """The same for any axis. The features take only the option `keepdim`, and ignore it: their axis stays."""
        over_features = self._axis(axis, dim) in (None, -1, len(self._expression.batch) + 2)
        if over_features and (names := ", ".join(name for name in option_names if name != "keepdim")):
            raise ValueError(f"{names}: only a reduction over i or j takes options; over the features it is symbolic")
        return over_features

    def _is_over_rows(self, axis: Axis, dim: Axis) -> bool:
        axis = self._axis(axis, dim)
        i = len(self._expression.batch)
        if not isinstance(axis, int) or axis not in (i, i + 1):
            raise ValueError(f"this reduction of shape {self.shape} takes axis {i} (i) or {i + 1} (j), not {axis!r}")
        return axis == i

    @reduces
    @collective
    def _reduce(self, name: str, axis: Axis, dim: Axis, nan: str = "propagate", **options: Any) -> Array:
        check_choice("nan", nan, ("propagate", "omit") if "min" in name or "max" in name else ("propagate",))
        return self._run(Call(name, self._is_over_rows(axis, dim), nan=nan).run, self._expression, options)

    def _fold_or_reduce(self, name: str, axis: Axis, dim: Axis, nan: str = "propagate", **options: Any) -> Any:
        if not self._is_over_features(axis, dim, *options):
            return self._reduce(name, axis, dim, nan, **options)
        if nan != "propagate":
            raise ValueError(f"over the features a NaN always propagates: nan={nan!r} is for a reduction over i or j")
        return self._map(_OVER_FEATURES[name])

    def _weighted(self, name: str, weight: Any, axis: Axis, dim: Axis, options: Any) -> Array:
        kind, joint, (score, weights) = self._unite(weight)
        scores = kind._of(joint._replace(formula=score))
        return scores._run(Call(name, self._is_over_rows(axis, dim), weights).run, scores._expression, options)

    @reduces
    @collective
    def reduction(
        self,
        reduction_op: str,
        other: Operand | None = None,
        opt_arg: int | None = None,
        axis: Axis = None,
        dim: Axis = None,
        call: bool = True,
        is_complex: bool | None = None,
        **options: Any,
    ) -> Any:
        """A reduction by its name in `Genred`, such as "ArgKMin", with `other` as the weight and `opt_arg` as K.

        The result has the shape that the method of that name gives.
        """
        _, joint, (formula, *weight) = self._unite() if other is None else self._unite(other)
        named = Call.named(reduction_op, self._is_over_rows(axis, dim), weight[0] if weight else None, opt_arg)
        named = named._replace(is_complex=bool(is_complex))
        return self._run(named.run, joint._replace(formula=formula), {**options, "call": call})

    # Sums

    @over_several_axes
    def sum(self, axis: Axes = None, dim: Axes = None, **options: Unpack[Keywords]) -> Any:
        """The sum over j, (*B, M, D), or over i, (*B, N, D). Over the features, the default, it is a scalar formula.

        A tuple or a list of axes sums as on an array of this `shape`, and takes `keepdim`.

        >>> differences = Vi(torch.ones(2, 3)) - Vj(torch.zeros(4, 3))
        >>> differences.sum(-1).shape
        (2, 4)
        >>> differences.sum(dim=1)
        tensor([[4., 4., 4.],
                [4., 4., 4.]])
        >>> differences.sum((0, 1))
        tensor([8., 8., 8.])
        """
        if (axes := several(axis, dim)) is not None:
            return over_axes(self, "sum", axes, **options)
        return self._fold_or_reduce("sum", cast(Axis, axis), cast(Axis, dim), **options)

    @over_several_axes
    def mean(self, axis: Axes = None, dim: Axes = None, **options: Unpack[Keywords]) -> Any:
        """The mean over the axes that `sum` takes: over j it is (*B, M, D), and over the features a scalar formula."""
        if (axes := several(axis, dim)) is not None:
            return over_axes(self, "mean", axes, **options)
        return self._fold_or_reduce("mean", cast(Axis, axis), cast(Axis, dim), **options)

    @over_any_axis
    def prod(self, axis: Axis = None, dim: Axis = None, **options: Unpack[Keywords]) -> Any:
        """The product over j, (*B, M, D), or over i. Over the features, the default, it is a scalar formula."""
        return self._fold_or_reduce("prod", axis, dim, **options)

    @reduces
    @collective
    def logsumexp(
        self,
        axis: Axis = None,
        dim: Axis = None,
        weight: Operand | None = None,
        *,
        other: Operand | None = None,
        **options: Unpack[Keywords],
    ) -> Array:
        """log Σ weight · exp(self) over i or j, without overflow. `other` is another name for the weight.

        Over j the result is (*B, M, D), or has the weight's features if D is 1.

        >>> scores = Vi(torch.tensor([[1000.0]])) + Vj(torch.zeros(2, 1))
        >>> scores.logsumexp(dim=1)
        tensor([[1000.6932]])
        """
        weight = _one_weight(weight, other)
        return self._weighted("logsumexp", 1 if weight is None else weight, axis, dim, options)

    @reduces
    @collective
    def sumsoftmaxweight(
        self,
        weight: Operand | None = None,
        axis: Axis = None,
        dim: Axis = None,
        *,
        other: Operand | None = None,
        **options: Unpack[Keywords],
    ) -> Array:
        """The mean of `weight`, or `other`, under the softmax of this scalar formula over i or j: attention.

        Over j the result is (*B, M, E), for a weight of E features.

        >>> q, k, v = torch.randn(5, 8), torch.randn(7, 8), torch.randn(7, 3)
        >>> attention = (Vi(q) | Vj(k)).sumsoftmaxweight(Vj(v), dim=1)
        >>> torch.allclose(attention, (q @ k.T).softmax(1) @ v, atol=1e-5)
        True
        """
        if (weight := _one_weight(weight, other)) is None:
            raise TypeError("sumsoftmaxweight needs a weight")
        return self._weighted("sumsoftmaxweight", weight, axis, dim, options)

    # Extrema

    @over_any_axis
    def min(self, axis: Axis = None, dim: Axis = None, **options: Unpack[NanKeywords]) -> Any:
        """Each feature's minimum over j, (*B, M, D), or over i. Over the features, the default, a scalar formula.

        A NaN propagates, as in `torch.min`. Over i or j, `nan="omit"` skips it.
        """
        return self._fold_or_reduce("min", axis, dim, **options)

    @over_any_axis
    def max(self, axis: Axis = None, dim: Axis = None, **options: Unpack[NanKeywords]) -> Any:
        """Each feature's maximum over j, (*B, M, D), or over i. Over the features, the default, a scalar formula.

        A NaN propagates, as in `torch.max`. Over i or j, `nan="omit"` skips it.
        """
        return self._fold_or_reduce("max", axis, dim, **options)

    @over_any_axis
    def argmin(self, axis: Axis = None, dim: Axis = None, **options: Unpack[NanKeywords]) -> Any:
        """The index of `min`: int64 (*B, M, D) over j, or a scalar formula over the features. The lowest wins a tie.

        >>> x, centres = torch.tensor([[0.0], [9.0]]), torch.tensor([[10.0], [1.0]])
        >>> Vi(x).sqdist(Vj(centres)).argmin(dim=1)
        tensor([[1],
                [0]])
        """
        return self._fold_or_reduce("argmin", axis, dim, **options)

    @over_any_axis
    def argmax(self, axis: Axis = None, dim: Axis = None, **options: Unpack[NanKeywords]) -> Any:
        """The index of `max`: int64 (*B, M, D) over j, or a scalar formula over the features. The lowest wins a tie."""
        return self._fold_or_reduce("argmax", axis, dim, **options)

    def min_argmin(self, axis: Axis = None, dim: Axis = None, **options: Unpack[NanKeywords]) -> tuple[Array, Array]:
        """Both `min` and `argmin` over i or j, in one pass. Over j each is (*B, M, D)."""
        return cast("tuple[Array, Array]", self._reduce("min_argmin", axis, dim, **options))

    def max_argmax(self, axis: Axis = None, dim: Axis = None, **options: Unpack[NanKeywords]) -> tuple[Array, Array]:
        """Both `max` and `argmax` over i or j, in one pass. Over j each is (*B, M, D)."""
        return cast("tuple[Array, Array]", self._reduce("max_argmax", axis, dim, **options))

    # Nearest neighbours

    @reduces
    @collective
    def _smallest(self, name: str, K: int, axis: Axis, dim: Axis, **options: Any) -> Array:
        call = Call(name, self._is_over_rows(axis, dim), k=check_count("K", K), nan="last")
        return self._run(call.run, self._expression, options)

    def Kmin(self, K: int, axis: Axis = None, dim: Axis = None, **options: Unpack[Keywords]) -> Array:
        """The K smallest values over i or j, ascending, with NaN last.

        Over j the result is (*B, M, K), or (*B, M, K, D) if D is more than 1.
        """
        return self._smallest("Kmin", K, axis, dim, **options)

    def argKmin(self, K: int, axis: Axis = None, dim: Axis = None, **options: Unpack[Keywords]) -> Array:
        """The indices of the K smallest values over i or j, in ascending order of value: the K nearest neighbours.

        Over j the result is int64 (*B, M, K), or (*B, M, K, D) if D is more than 1. The lowest index wins a tie, NaN
        ranks last, and -1 fills the places for which there is no candidate. The options are in docs/api.md.

        >>> queries, points = torch.tensor([[0.0], [9.0]]), torch.tensor([[8.0], [1.0], [3.0]])
        >>> Vi(queries).sqdist(Vj(points)).argKmin(2, dim=1)
        tensor([[1, 2],
                [0, 2]])
        """
        return self._smallest("argKmin", K, axis, dim, **options)

    def Kmin_argKmin(
        self, K: int, axis: Axis = None, dim: Axis = None, **options: Unpack[Keywords]
    ) -> tuple[Array, Array]:
        """Both `Kmin` and `argKmin`, in one search. Over j each is (*B, M, K), or (*B, M, K, D) if D is more than 1."""
        return cast("tuple[Array, Array]", self._smallest("Kmin_argKmin", K, axis, dim, **options))

    @reduces
    @collective
    def topk(
        self, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, **options: Unpack[Keywords]
    ) -> torch.return_types.topk:
        """The `values` and `indices` that `torch.topk` gives for an array of this `shape`, over i or j, always sorted.

        >>> (Vi(torch.ones(1, 1)) * Vj(torch.tensor([[2.0], [7.0], [5.0]]))).topk(2).indices
        tensor([[1, 2]])
        """
        count = check_count("k", k)
        axis = self._axis(dim, None)
        axis = axis + len(self.shape) if isinstance(axis, int) and axis < 0 else axis
        call = TopK(count, self._is_over_rows(axis, None), largest)
        return cast(torch.return_types.topk, self._run(call.run, self._expression, options))

    # PyKeOps's names for the reductions over i or j

    def sum_reduction(self, axis: Axis = None, dim: Axis = None, **options: Unpack[Keywords]) -> Array:
        """`sum` over i or j, never over the features. Over j it is (*B, M, D)."""
        return self._reduce("sum", axis, dim, **options)

    def min_reduction(self, axis: Axis = None, dim: Axis = None, **options: Unpack[NanKeywords]) -> Array:
        """`min` over i or j, never over the features. Over j it is (*B, M, D)."""
        return self._reduce("min", axis, dim, **options)

    def max_reduction(self, axis: Axis = None, dim: Axis = None, **options: Unpack[NanKeywords]) -> Array:
        """`max` over i or j, never over the features. Over j it is (*B, M, D)."""
        return self._reduce("max", axis, dim, **options)

    def argmin_reduction(self, axis: Axis = None, dim: Axis = None, **options: Unpack[NanKeywords]) -> Array:
        """`argmin` over i or j, never over the features. Over j it is int64 (*B, M, D)."""
        return self._reduce("argmin", axis, dim, **options)

    def argmax_reduction(self, axis: Axis = None, dim: Axis = None, **options: Unpack[NanKeywords]) -> Array:
        """`argmax` over i or j, never over the features. Over j it is int64 (*B, M, D)."""
        return self._reduce("argmax", axis, dim, **options)

    logsumexp_reduction, sumsoftmaxweight_reduction = logsumexp, sumsoftmaxweight
    min_argmin_reduction, max_argmax_reduction = min_argmin, max_argmax
    Kmin_reduction, argKmin_reduction, Kmin_argKmin_reduction = Kmin, argKmin, Kmin_argKmin

    @breaks_graph
    def explain(
        self,
        reduction: ReductionName = "sum",
        axis: Axis = None,
        dim: Axis = None,
        *,
        weight: Operand | None = None,
        K: int | None = None,
        gradient: Features | None = None,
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


def _one_weight(weight: Any, other: Any) -> Any:
    if weight is not None and other is not None:
        raise ValueError("weight and other are one argument: give one of them")
    return other if weight is None else weight
