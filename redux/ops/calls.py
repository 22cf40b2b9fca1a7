"""A reduction as it was asked for, by any front end, and its execution."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formulas.graph import ONE, Node, concat
from ..formulas.limits import check_reduced
from ..runtime.devices import as_float64
from . import reductions
from .batches import over_batches
from .executors import with_executor
from .expression import Expression
from .inputs import from_numpy
from .options import check_choice, check_count
from .request import Request, place


class _Selection(NamedTuple):
    """What a reduction that selects columns returns: values, their indices or both, and one or K of them."""

    largest: bool
    values: bool
    indices: bool
    takes_k: bool = False


SELECTIONS = {
    "min": _Selection(largest=False, values=True, indices=False),
    "max": _Selection(largest=True, values=True, indices=False),
    "argmin": _Selection(largest=False, values=False, indices=True),
    "argmax": _Selection(largest=True, values=False, indices=True),
    "min_argmin": _Selection(largest=False, values=True, indices=True),
    "max_argmax": _Selection(largest=True, values=True, indices=True),
    "Kmin": _Selection(largest=False, values=True, indices=False, takes_k=True),
    "argKmin": _Selection(largest=False, values=False, indices=True, takes_k=True),
    "Kmin_argKmin": _Selection(largest=False, values=True, indices=True, takes_k=True),
}
_PLAIN: dict[str, Callable[[Request], Tensor]] = {
    "sum": reductions.total,
    "mean": reductions.mean,
    "prod": reductions.product,
}
_WEIGHTED: dict[str, Callable[[Request], Tensor]] = {
    "logsumexp": reductions.logsumexp,
    "sumsoftmaxweight": reductions.softmax_mean,
    "maximum_and_sums": reductions.maximum_and_sums,
}

KEOPS_NAMES = {
    **{name: name.lower() for name in ("Sum", "Mean", "Prod", "LogSumExp", "SumSoftMaxWeight")},
    **{name: name.lower() for name in ("Min", "Max", "ArgMin", "ArgMax", "Min_ArgMin", "Max_ArgMax")},
    **{"MinArgMin": "min_argmin", "MaxArgMax": "max_argmax", "SoftMax": "sumsoftmaxweight"},
    **{"KMin": "Kmin", "ArgKMin": "argKmin", "KMin_ArgKMin": "Kmin_argKmin", "KMinArgKMin": "Kmin_argKmin"},
    **dict.fromkeys(("Max_SumShiftExp", "Max_SumShiftExpWeight", "LogSumExpWeight"), "maximum_and_sums"),
}


class Call(NamedTuple):
    """A reduction as the user asked for it, apart from its formula and its options."""

    name: str
    over_rows: bool  # whether it reduces over i, not j
    weight: Node = ONE  # over the same variables as the formula
    k: int = 1
    nan: str = "propagate"  # how a selection ranks NaN (`reductions.extremes`)
    is_complex: bool = False

    @classmethod
    def named(cls, reduction_op: str, over_rows: bool, weight: Node | None, k: Any) -> Call:
        """The call for a reduction's name in KeOps, such as "ArgKMin"."""
        name = KEOPS_NAMES[check_choice("reduction_op", reduction_op, KEOPS_NAMES)]
        return cls._checked(name, reduction_op, over_rows, weight, "opt_arg", k)

    @classmethod
    def of_method(cls, name: str, over_rows: bool, weight: Node | None, k: Any) -> Call:
        """The call for the name of a LazyTensor's method, such as "argKmin"."""
        check_choice("reduction", name, [*_PLAIN, "logsumexp", "sumsoftmaxweight", *SELECTIONS])
        if k is not None and not (name in SELECTIONS and SELECTIONS[name].takes_k):
            raise ValueError(f"the reduction {name} takes no K")
        return cls._checked(name, name, over_rows, weight, "K", k)

    @classmethod
    def _checked(cls, name: str, given: str, over_rows: bool, weight: Node | None, keyword: str, k: Any) -> Call:
        """Errors quote `given` and `keyword`, the user's spellings of the reduction and of k."""
        if weight is not None and name not in _WEIGHTED:
            raise ValueError(f"the reduction {given} takes no weight")
        if weight is None and name == "sumsoftmaxweight":
            raise ValueError(f"the reduction {given} needs a weight")
        if name in SELECTIONS and SELECTIONS[name].takes_k:
            return cls(name, over_rows, k=check_count(keyword, k), nan="last")
        return cls(name, over_rows, weight or ONE)

    def run(self, expression: Expression, keywords: Any) -> Any:
        """Reduces the expression with the user's options, and returns what the user gets."""
        check_reduced(expression.formula, self.weight)
        request = place(expression, keywords, self.over_rows, self.name not in SELECTIONS, self.weight)
        out = keywords.get("out")
        if keywords or request.expression.device is not request.home:
            request = with_executor(request, keywords, self._described(out))
        return self.finish(request.with_exact_integers(self.name in SELECTIONS), out)

    def _described(self, out: Any) -> str:
        """The call in words, for the ranks of a group to compare."""
        k = "" if self.k == 1 else f", K = {self.k}"
        nan = ", omitting NaN" if self.nan == "omit" else ""
        return f"{self.name} over {'i' if self.over_rows else 'j'}{k}{nan}{'' if out is None else ', to out'}"

    def finish(self, request: Request, out: Any = None) -> Any:
        """Runs a prepared request. As in KeOps, the `out` of a sum of exponentials gets the maximum and the sums."""
        if self.name in SELECTIONS:
            return self._select(request, out)
        if self.name in _PLAIN:
            result = _reduced(_PLAIN[self.name], request)
            result = as_complex(result) if self.is_complex else result
            return result if out is None else _written(out, result)
        result = _reduced(_WEIGHTED[self.name], request)
        if out is None:
            return result
        if self.name == "maximum_and_sums":
            return _written(out, result)
        weight = request.weight if self.name == "logsumexp" else concat(ONE, request.weight)
        with torch.no_grad():
            _written(out, _reduced(reductions.maximum_and_sums, request._replace(weight=weight)))
        return result

    def _select(self, request: Request, out: Any) -> Any:
        selection = SELECTIONS[self.name]
        values, indices = over_batches(
            lambda own: reductions.extremes(own, self.k, selection.largest, self.nan, selection.values), request
        )
        wanted: tuple[Tensor, ...] = (values,) if selection.values else ()
        if selection.indices:
            wanted += (indices,)
        if out is not None:
            _written(out, torch.cat([as_float64(tensor) for tensor in wanted], -1).flatten(-2))
        wanted = tuple([tensor.squeeze(-1 if selection.takes_k else -2) for tensor in wanted])
        return wanted if len(wanted) > 1 else wanted[0]


class TopK(NamedTuple):
    """A call of `topk`, whose results have the shapes and the order of `torch.topk`'s."""

    k: int
    over_rows: bool
    largest: bool

    def run(self, expression: Expression, keywords: Any) -> torch.return_types.topk:
        if keywords.get("out") is not None:
            raise TypeError("topk has no option 'out'")
        check_reduced(expression.formula)
        request = with_executor(place(expression, keywords, self.over_rows, is_sum=False), keywords, repr(self))
        shape = expression.shape
        axis = -3 if self.over_rows else -2
        size = request.executor.all_columns(shape[axis]) if request.executor else shape[axis]
        if self.k > size:
            where = f"axis {len(shape) + axis} of {shape[:-1] if expression.formula.size == 1 else shape}"
            raise ValueError(f"topk takes k from 0 to {size} on {where}, not {self.k}")
        nan = "propagate" if self.largest else "last"
        both = over_batches(
            lambda own: reductions.extremes(own, self.k, self.largest, nan), request.with_exact_integers(True)
        )
        values, indices = (tensor.movedim(-2, axis).squeeze(-1).contiguous() for tensor in both)
        return torch.return_types.topk((values, indices))


def as_complex(parts: Tensor) -> Tensor:
    """Complex numbers from their interleaved parts. PyTorch has none of bfloat16, so those are widened."""
    parts = parts.float() if parts.dtype == torch.bfloat16 else parts
    return torch.view_as_complex(torch.unflatten(parts, -1, (-1, 2)).contiguous())


def _reduced(run: Callable[[Request], Tensor], request: Request) -> Tensor:
    return over_batches(lambda own: (run(own),), request)[0] if request.expression.batch else run(request)


def _written(out: Any, result: Tensor) -> Any:
    """Copies the result into `out`. Returns `out`, or the result if that is part of an autograd graph."""
    buffer = from_numpy(out)
    if not isinstance(buffer, Tensor):
        raise TypeError(f"out must be a tensor or an array, not this {type(out).__name__}")
    if buffer.shape not in (result.shape, result.shape[:-1] if result.shape[-1] == 1 else None):
        raise ValueError(f"out has the shape {tuple(buffer.shape)}, and this reduction writes {tuple(result.shape)}")
    if not torch.can_cast(result.dtype, buffer.dtype):
        raise ValueError(f"out has the dtype {buffer.dtype}, which cannot hold a result of {result.dtype}")
    if buffer is out:
        buffer.detach().copy_(result.detach().view(buffer.shape).to(buffer.dtype))
    else:
        out[...] = result.view(buffer.shape).numpy(force=True)
    return result if result.requires_grad else out
