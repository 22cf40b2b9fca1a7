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
from .executors import with_executor
from .expression import Expression
from .inputs import from_numpy
from .options import check_choice, check_count
from .request import Request, place


class _Selection(NamedTuple):
    largest: bool
    values: bool
    indices: bool
    keeps_several: bool = False


SELECTIONS = {
    "min": _Selection(False, True, False),
    "max": _Selection(True, True, False),
    "argmin": _Selection(False, False, True),
    "argmax": _Selection(True, False, True),
    "min_argmin": _Selection(False, True, True),
    "max_argmax": _Selection(True, True, True),
    "Kmin": _Selection(False, True, False, True),
    "argKmin": _Selection(False, False, True, True),
    "Kmin_argKmin": _Selection(False, True, True, True),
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
    name: str
    over_rows: bool
    weight: Node = ONE  # over the same variables as the formula
    k: int = 1
    nan: str = "propagate"
    is_complex: bool = False

    @classmethod
    def named(cls, reduction_op: str, over_rows: bool, weight: Node | None, k: Any) -> Call:
        """By its name in KeOps."""
        name = KEOPS_NAMES[check_choice("reduction_op", reduction_op, KEOPS_NAMES)]
        return cls._checked(name, reduction_op, over_rows, weight, "opt_arg", k)

    @classmethod
    def of_method(cls, name: str, over_rows: bool, weight: Node | None, k: Any) -> Call:
        """By the name of a LazyTensor's method."""
        check_choice("reduction", name, [*_PLAIN, "logsumexp", "sumsoftmaxweight", *SELECTIONS])
        if k is not None and not (name in SELECTIONS and SELECTIONS[name].keeps_several):
            raise ValueError(f"the reduction {name} takes no K")
        return cls._checked(name, name, over_rows, weight, "K", k)

    @classmethod
    def _checked(cls, name: str, given: str, over_rows: bool, weight: Node | None, keyword: str, k: Any) -> Call:
        if weight is not None and name not in _WEIGHTED:
            raise ValueError(f"the reduction {given} takes no weight")
        if weight is None and name == "sumsoftmaxweight":
            raise ValueError(f"the reduction {given} needs a weight")
        if name in SELECTIONS and SELECTIONS[name].keeps_several:
            return cls(name, over_rows, k=check_count(keyword, k), nan="last")
        return cls(name, over_rows, weight or ONE)

    def run(self, expression: Expression, keywords: Any) -> Any:
        check_reduced(expression.formula, self.weight)
        request = place(expression, keywords, self.over_rows, self.name not in SELECTIONS, self.weight)
        out = keywords.get("out")
        if keywords or request.expression.device is not request.home:
            request = with_executor(request, keywords, self._described(out))
        return self.finish(request.with_exact_integers(self.name in SELECTIONS), out)

    def _described(self, out: Any) -> str:
        extras = [f", K = {self.k}"] * (self.k != 1) + [", omitting NaN"] * (self.nan == "omit")
        return f"{self.name} over {'i' if self.over_rows else 'j'}{''.join(extras)}{'' if out is None else ', to out'}"

    def finish(self, request: Request, out: Any = None) -> Any:
        if self.name in SELECTIONS:
            return self._select(request, out)
        if self.name in _PLAIN:
            result = _PLAIN[self.name](request)
            result = torch.view_as_complex(torch.unflatten(result, -1, (-1, 2))) if self.is_complex else result
            return result if out is None else _written(out, result)
        result = _WEIGHTED[self.name](request)
        if out is None:
            return result
        if self.name == "maximum_and_sums":
            return _written(out, result)
        weight = request.weight if self.name == "logsumexp" else concat(ONE, request.weight)
        with torch.no_grad():
            _written(out, reductions.maximum_and_sums(request._replace(weight=weight)))
        return result

    def _select(self, request: Request, out: Any) -> Any:
        largest, has_values, has_indices, keeps_several = SELECTIONS[self.name]
        both = reductions.extremes(request, self.k, largest, self.nan, is_differentiable=has_values)
        wanted = both[:1] * has_values + both[1:] * has_indices
        if out is not None:
            _written(out, torch.cat([as_float64(tensor) for tensor in wanted], -1).flatten(-2))
        wanted = tuple([tensor.squeeze(-1 if keeps_several else -2) for tensor in wanted])
        return wanted if len(wanted) > 1 else wanted[0]


class TopK(NamedTuple):
    """As `torch.topk`."""

    k: int
    over_rows: bool
    largest: bool

    def run(self, expression: Expression, keywords: Any) -> torch.return_types.topk:
        if keywords.get("out") is not None:
            raise TypeError("topk has no option 'out'")
        check_reduced(expression.formula)
        request, axis = (
            with_executor(place(expression, keywords, self.over_rows, False), keywords, repr(self)),
            -2 - self.over_rows,
        )
        size = request.executor.all_columns(expression.shape[axis]) if request.executor else expression.shape[axis]
        if self.k > size:
            where = f"axis {len(expression.shape) + axis} of {expression.shape[: -1 if expression.formula.size == 1 else None]}"
            raise ValueError(f"topk takes k from 0 to {size} on {where}, not {self.k}")
        both = reductions.extremes(
            request.with_exact_integers(True), self.k, self.largest, "propagate" if self.largest else "last"
        )
        values, indices = (tensor.movedim(-2, axis).squeeze(-1).contiguous() for tensor in both)
        return torch.return_types.topk((values, indices))


def _written(out: Any, result: Tensor) -> Any:
    """Returns the buffer, unless the result is part of an autograd graph."""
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
