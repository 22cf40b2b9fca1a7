"""The public reductions over the columns of a bound formula: from an engine's state to the user's tensors."""

import torch
from torch import Tensor

from . import autograd
from .bindings import Bound
from .formulas.graph import ONE, Node, concat
from .formulas.reductions import Reduction, summation
from .runtime import engines
from .runtime.choice import Options


def total(bound: Bound, options: Options) -> Tensor:
    (result,) = autograd.reduce(summation(bound.formula), bound.problem(), options)
    return _delivered(result, bound)


def logsumexp(bound: Bound, weight: Node, options: Options) -> Tensor:
    sums, shift = autograd.reduce(_exp_sum(bound.formula, weight, is_logged=True), bound.problem(), options)
    empty = sums == 0  # the logarithm never sees a 0, whose gradient would be NaN
    return _delivered((shift + sums.masked_fill(empty, 1).log()).masked_fill(empty, -torch.inf), bound)


def softmax_mean(bound: Bound, weight: Node, options: Options) -> Tensor:
    if bound.formula.size != 1:
        raise ValueError(f"a softmax needs one score per pair, and this formula has {bound.formula.size}")
    sums, _ = autograd.reduce(_exp_sum(bound.formula, concat(weight, ONE)), bound.problem(), options)
    weighted, mass = sums.split([weight.size, 1], -1)
    return _delivered(weighted / mass.masked_fill(mass == 0, 1), bound)


def _exp_sum(score: Node, weight: Node, is_logged: bool = False) -> Reduction:
    if 1 not in (score.size, weight.size) and score.size != weight.size:
        raise ValueError(f"scores of size {score.size} do not go with weights of size {weight.size}")
    return Reduction("exp_sum", score, weight, is_logged=is_logged)


def extremes(
    bound: Bound, count: int, options: Options, *, largest: bool = False, nan: str = "last"
) -> tuple[Tensor, Tensor]:
    """The `count` smallest or largest values and their columns, as (*batch, rows, count, features).

    A NaN ranks "last", or first if it is to "propagate", or is no candidate if it is to be left out ("omit").
    """
    formula, problem = -bound.formula if largest else bound.formula, bound.ranked_problem(count)
    values, columns = engines.run(Reduction("smallest", formula, nan_first=nan == "propagate"), problem, options)
    if nan == "omit":
        columns = columns.masked_fill(values.isnan(), -1)
    if nan == "omit" or count > problem.columns:
        values = values.masked_fill(columns < 0, torch.inf)
    values = autograd.differentiable_selection(values, columns, formula, problem)
    values = 0 - values if largest else values  # never -0
    return _delivered(values.mT, bound, bound.ranked_dtype), _delivered(columns.mT, bound)


def _delivered(result: Tensor, bound: Bound, dtype: torch.dtype | None = None) -> Tensor:
    """With the formula's batch axes, contiguous, and in the data's dtype."""
    result = result.reshape(*bound.batch, *result.shape[1:])
    dtype = dtype or bound.dtype if result.is_floating_point() else None
    return (result if dtype in (None, result.dtype) else result.to(dtype)).contiguous()
