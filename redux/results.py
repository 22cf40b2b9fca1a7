"""The public reductions over the columns of a bound formula: from an engine's state to the user's tensors."""

import torch
from torch import Tensor

from . import autograd
from .formulas.graph import ONE, Node, apply, concat
from .formulas.operations import less, where
from .formulas.reductions import Reduction, summation
from .operators import is_traced
from .pairs import differentiable_selection
from .placement import Work
from .runtime.choice import Options
from .runtime.problem import Problem


def total(work: Work) -> Tensor:
    (result,) = autograd.reduce(summation(work.bound.formula), work.problem(), work.options)
    return work.delivered(result)


def mean(work: Work) -> Tensor:
    """Under a pattern, over each row's own columns."""
    problem = work.problem()
    (result,) = autograd.reduce(summation(work.bound.formula), problem, work.options)
    if problem.pattern and is_traced(problem.tensors):  # the pattern cannot be read yet
        return work.delivered(result / autograd.reduce(summation(ONE), problem, Options("auto", "accurate"))[0])
    bands = problem.bands()
    return work.delivered(result / (bands.columns_per_row()[:, None] if bands else problem.all_columns))


def product(work: Work) -> Tensor:
    """From a sum of logarithms, which only float64 makes as accurate as the factors. Zeros are counted apart."""
    factor = work.bound.formula
    is_zero = apply("equal", factor, 0)
    terms = concat(
        apply("log", apply("abs", where(is_zero, 1, factor))), less(factor, 0), is_zero, where(is_zero, factor, 0)
    )
    (sums,) = autograd.reduce(summation(terms), work._replace(in_float64=True).problem(), work.options)
    logarithm, negatives, zeros, zero = sums.chunk(4, -1)
    others = logarithm.exp() * (1 - 2 * (negatives.detach() % 2))
    return work.delivered(others * torch.where(zeros == 0, 1, zero * (zeros == 1)))


def logsumexp(work: Work) -> Tensor:
    sums, shift = _exp_sum(work, work.problem(), work.weight, is_logged=True)
    if not autograd.is_tracked([sums]):
        return work.delivered(shift + sums.log())
    empty = sums == 0  # the logarithm never sees a 0, whose gradient would be NaN
    return work.delivered((shift + sums.masked_fill(empty, 1).log()).masked_fill(empty, -torch.inf))


def softmax_mean(work: Work) -> Tensor:
    if work.bound.formula.size != 1:
        raise ValueError(f"a softmax needs one score per pair, and this formula has {work.bound.formula.size}")
    weighted, mass = _exp_sum(work, work.problem(), concat(work.weight, ONE))[0].split([work.weight.size, 1], -1)
    return work.delivered(weighted / mass.masked_fill(mass == 0, 1))


def maximum_and_sums(work: Work) -> Tensor:
    """The largest score m, which counts as a constant, beside Σ weight · exp(score - m).

    An engine's own shift may lie below the maximum, so that takes a pass of its own.
    """
    problem = work.problem()
    sums, shift = _exp_sum(work, problem, work.weight, is_logged=True)
    values, _ = autograd.smallest(Reduction("smallest", -work.bound.formula), problem._replace(kept=1), work.options)
    largest = (0 - values[..., 0]).nan_to_num(-torch.inf, torch.inf, -torch.inf)
    return work.delivered(torch.cat([largest, sums * (shift - largest).nan_to_num(0, 0, 0).exp()], -1))


def _exp_sum(work: Work, problem: Problem, weight: Node, is_logged: bool = False) -> tuple[Tensor, ...]:
    score = work.bound.formula
    if 1 not in (score.size, weight.size) and score.size != weight.size:
        raise ValueError(f"scores of size {score.size} do not go with weights of size {weight.size}")
    return autograd.reduce(Reduction("exp_sum", score, weight, is_logged=is_logged), problem, work.options)


def extremes(work: Work, count: int, largest: bool, nan: str) -> tuple[Tensor, Tensor]:
    """The `count` smallest or largest values and their columns, as (*batch, rows, count, features).

    A NaN ranks "last", or first if it is to "propagate", or is no candidate if it is to be left out ("omit").
    """
    bound = work.bound
    formula, problem = -bound.formula if largest else bound.formula, work.problem(count)
    reduction = Reduction("smallest", formula, nan_first=nan == "propagate")
    values, columns = autograd.smallest(reduction, problem, work.options)
    if nan == "omit":
        columns = columns.masked_fill(values.isnan(), -1)
    if nan == "omit" or count > problem.all_columns or problem.pattern:
        values = values.masked_fill(columns < 0, torch.inf)
    values = differentiable_selection(values, columns, formula, problem)
    values = 0 - values if largest else values  # never -0
    return work.delivered(values.mT, bound.ranked_dtype), work.delivered(columns.mT)
