"""`LazyTensor`: its construction, and the reductions that turn it into a tensor."""

from __future__ import annotations

from functools import partial
from numbers import Integral
from typing import Any, Unpack

import torch
from torch import Tensor

from . import results
from .bindings import Bound, bind
from .formulas import graph
from .formulas.variables import transpose
from .options import Keywords, check_choice, check_count, resolve
from .symbolic import Symbolic


class LazyTensor(Symbolic):
    """An array (*batch, M, N, D) given by a formula, and never stored.

    `x` is a tensor (*batch, M, 1, D) indexed by i, or (*batch, 1, N, D) indexed by j, or (n, D) with `axis` 0 for
    i or 1 for j. Anything smaller, a number or a list is a parameter.

    A reduction over i or j takes that axis as `axis` or `dim`, and the options `engine` and `precision`.
    """

    __slots__ = ()

    def __init__(self, x: Any, axis: int | None = None) -> None:
        self._bound = bind(x, axis)

    def _axis(self, axis: int | None, dim: int | None) -> int | None:
        if dim is not None and axis is not None and axis != dim:
            raise ValueError(f"axis and dim are one argument, and were given as {axis} and {dim}")
        return axis if dim is None else dim

    def _is_over_features(self, axis: int | None, dim: int | None, options: Keywords) -> bool:
        over_features = self._axis(axis, dim) in (None, -1, self.nbatchdims + 2)
        if over_features and options:
            names = ", ".join(options)
            raise ValueError(f"{names}: only a reduction over i or j takes options; over the features it is symbolic")
        return over_features

    def _is_over_rows(self, axis: int | None, dim: int | None) -> bool:
        axis, i = self._axis(axis, dim), self.nbatchdims
        if not isinstance(axis, Integral) or axis not in (i, i + 1):
            raise ValueError(f"this reduction of shape {self._shape} takes axis {i} (i) or {i + 1} (j), not {axis!r}")
        return axis == i

    def _columns_last(self, axis: int | None, dim: int | None) -> Bound:
        """The formula with the axis to reduce as its columns."""
        return self._bound.transposed() if self._is_over_rows(axis, dim) else self._bound

    def _weighted(self, weight: Any, axis: int | None, dim: int | None) -> tuple[Bound, graph.Node]:
        """Likewise, with a weight's formula over the same data."""
        joint, (score, weights) = self._unite(weight)
        bound = joint._replace(formula=score)
        return (bound.transposed(), transpose(weights)) if self._is_over_rows(axis, dim) else (bound, weights)

    # Sums

    def sum(self, axis: int | None = None, dim: int | None = None, **options: Unpack[Keywords]) -> Any:
        """Over the features (the default), a LazyTensor. Over j, a tensor (*batch, M, D); over i, (*batch, N, D)."""
        if self._is_over_features(axis, dim, options):
            return self._map(partial(graph.fold, "sum"))
        return self.sum_reduction(axis, dim, **options)

    def sum_reduction(self, axis: int | None = None, dim: int | None = None, **options: Unpack[Keywords]) -> Tensor:
        return results.total(self._columns_last(axis, dim), resolve(options))

    def logsumexp(
        self, axis: int | None = None, dim: int | None = None, weight: Any = None, **options: Unpack[Keywords]
    ) -> Tensor:
        """log Σ weight · exp(self), without overflow."""
        return results.logsumexp(*self._weighted(1 if weight is None else weight, axis, dim), resolve(options))

    def sumsoftmaxweight(
        self, weight: Any, axis: int | None = None, dim: int | None = None, **options: Unpack[Keywords]
    ) -> Tensor:
        """The mean of `weight` under the softmax of this scalar formula."""
        return results.softmax_mean(*self._weighted(weight, axis, dim), resolve(options))

    def __matmul__(self, v: Tensor, **options: Unpack[Keywords]) -> Tensor:
        """The product of this scalar formula with a tensor (N,) or (*batch, N, E)."""
        if not isinstance(v, Tensor):
            raise TypeError(f"K @ v takes a torch.Tensor, not this {type(v).__name__}")
        if self.ndim != 1:
            raise ValueError(f"K @ v needs one number per pair, and K has shape {self.shape}: sum its features first")
        if v.dim() == 0 or self.nj not in (None, v.shape[max(v.dim() - 2, 0)]):
            raise ValueError(f"K @ v: K of shape {self.shape} does not go with v of shape {tuple(v.shape)}")
        factor = bind(v.unsqueeze(-3)) if v.dim() > 2 else bind(v if v.dim() == 2 else v[:, None], axis=1)
        product = results.total(self._apply("mul", self._of(factor))._bound, resolve(options))
        return product.flatten() if v.dim() == 1 else product

    def matvec(self, v: Tensor, **options: Unpack[Keywords]) -> Tensor:
        """`self @ v`, with options."""
        return self.__matmul__(v, **options)

    def rmatvec(self, v: Tensor, **options: Unpack[Keywords]) -> Tensor:
        """`self.T @ v`, with options."""
        return self.T.__matmul__(v, **options)

    # Extrema. Over i or j, `nan` is "propagate", as in torch.min, or "omit". The lowest index wins a tie.

    def _extreme(
        self, op: str, axis: int | None, dim: int | None, nan: str, options: Keywords
    ) -> tuple[Tensor, Tensor]:
        check_choice("nan", nan, ("propagate", "omit"))
        bound = self._columns_last(axis, dim)
        values, indices = results.extremes(bound, 1, resolve(options), largest=op.endswith("max"), nan=nan)
        return values.squeeze(-2), indices.squeeze(-2)

    def _fold_or_extreme(self, op: str, axis: int | None, dim: int | None, nan: str, options: Keywords) -> Any:
        if not self._is_over_features(axis, dim, options):
            wants_indices = op.startswith("arg")
            with torch.set_grad_enabled(torch.is_grad_enabled() and not wants_indices):
                return self._extreme(op, axis, dim, nan, options)[wants_indices]
        if nan != "propagate":
            raise ValueError(f"over the features a NaN always propagates: nan={nan!r} is for a reduction over i or j")
        return self._map(partial(graph.fold, op))

    def min(
        self, axis: int | None = None, dim: int | None = None, *, nan: str = "propagate", **options: Unpack[Keywords]
    ) -> Any:
        """Over the features (the default), a LazyTensor. Over i or j, a tensor of each feature's minimum."""
        return self._fold_or_extreme("min", axis, dim, nan, options)

    def max(
        self, axis: int | None = None, dim: int | None = None, *, nan: str = "propagate", **options: Unpack[Keywords]
    ) -> Any:
        return self._fold_or_extreme("max", axis, dim, nan, options)

    def argmin(
        self, axis: int | None = None, dim: int | None = None, *, nan: str = "propagate", **options: Unpack[Keywords]
    ) -> Any:
        return self._fold_or_extreme("argmin", axis, dim, nan, options)

    def argmax(
        self, axis: int | None = None, dim: int | None = None, *, nan: str = "propagate", **options: Unpack[Keywords]
    ) -> Any:
        return self._fold_or_extreme("argmax", axis, dim, nan, options)

    def min_argmin(
        self, axis: int | None = None, dim: int | None = None, *, nan: str = "propagate", **options: Unpack[Keywords]
    ) -> tuple[Tensor, Tensor]:
        return self._extreme("min", axis, dim, nan, options)

    def max_argmax(
        self, axis: int | None = None, dim: int | None = None, *, nan: str = "propagate", **options: Unpack[Keywords]
    ) -> tuple[Tensor, Tensor]:
        return self._extreme("max", axis, dim, nan, options)

    def Kmin_argKmin(
        self, K: int, axis: int | None = None, dim: int | None = None, **options: Unpack[Keywords]
    ) -> tuple[Tensor, Tensor]:
        """The K smallest values, ascending, and their indices: (*batch, M, K), with a last axis D unless that is 1."""
        values, indices = results.extremes(self._columns_last(axis, dim), check_count("K", K), resolve(options))
        return values.squeeze(-1), indices.squeeze(-1)

    def Kmin(self, K: int, axis: int | None = None, dim: int | None = None, **options: Unpack[Keywords]) -> Tensor:
        return self.Kmin_argKmin(K, axis, dim, **options)[0]

    def argKmin(self, K: int, axis: int | None = None, dim: int | None = None, **options: Unpack[Keywords]) -> Tensor:
        with torch.no_grad():
            return self.Kmin_argKmin(K, axis, dim, **options)[1]

    def topk(
        self, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, **options: Unpack[Keywords]
    ) -> torch.return_types.topk:
        """As `torch.topk` on an array of this one's `shape`, over i or j. The result is always sorted."""
        count, axis = check_count("k", k), dim + len(self.shape) if isinstance(dim, Integral) and dim < 0 else dim
        bound = self._columns_last(axis, None)
        if count > self.shape[axis]:
            raise ValueError(f"topk takes k from 0 to {self.shape[axis]} on axis {axis} of {self.shape}, not {count}")
        both = results.extremes(bound, count, resolve(options), largest=largest, nan="propagate" if largest else "last")
        values, indices = (tensor.movedim(-2, axis).squeeze(-1).contiguous() for tensor in both)
        return torch.return_types.topk((values, indices))


def Vi(x: Any) -> LazyTensor:
    """A tensor (M, D), indexed by i."""
    return LazyTensor(x, axis=0)


def Vj(x: Any) -> LazyTensor:
    """A tensor (N, D), indexed by j."""
    return LazyTensor(x, axis=1)


def Pm(x: Any) -> LazyTensor:
    """A parameter: a tensor (D,) or (), a number, or a list of numbers."""
    return LazyTensor(x, axis=2)
