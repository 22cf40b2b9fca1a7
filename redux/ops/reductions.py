"""The public reductions over an expression's columns: each builds the user's tensors from an engine's state."""

from functools import lru_cache

import torch
from torch import Tensor

from ..formulas.graph import ONE, Node, apply, concat
from ..formulas.operations import INFINITY, NAN, binade, less, power, strong_mul, where
from ..formulas.reductions import Reduction, summation
from ..runtime.problem import Options
from . import autograd
from .operators import is_traced
from .pairs import differentiable_selection
from .request import Request

_MOST_ZEROS = 8  # a product with up to this many factors of 0 has correct derivatives of every order
_MODEST = 2.0**12  # a weight within this factor of 1 needs no scaling


def total(request: Request) -> Tensor:
    """Σ_j formula."""
    (result,) = request.sum_of(summation(request.expression.formula))
    return request.delivered(result)


def mean(request: Request) -> Tensor:
    """The mean over j. Under a block-sparse pattern, each row has the mean of its own columns."""
    problem = request.problem()
    (result,) = autograd.reduce(summation(request.expression.formula), problem, request.options)
    if problem.pattern and is_traced(problem.tensors):  # the pattern cannot be read yet
        return request.delivered(result / autograd.reduce(summation(ONE), problem, Options("auto", "accurate"))[0])
    blocks = problem.blocks()
    return request.delivered(result / (blocks.columns_per_row()[:, None] if blocks else problem.all_columns))


def product(request: Request) -> Tensor:
    """Π_j formula, from a sum of logarithms, which only float64 makes accurate enough. Zeros are counted apart."""
    factor = request.expression.formula
    problem = request._replace(in_float64=True).problem()
    is_zero = apply("equal", factor, 0)
    terms = [apply("log", apply("abs", where(is_zero, 1, factor))), less(factor, 0), is_zero]
    if autograd.is_tracked(problem.tensors):
        terms += [where(is_zero, power(factor, m), 0) for m in range(1, _MOST_ZEROS + 1)]
        terms.append(where(is_zero, strong_mul(power(factor, _MOST_ZEROS + 1), NAN), 0))
    (sums,) = autograd.reduce(summation(concat(*terms)), problem, request.options)
    logarithm, negatives, zeros, *power_sums = sums.chunk(len(terms), -1)
    others = logarithm.exp() * (1 - 2 * (negatives.detach() % 2))
    return request.delivered(others * _product_of_zeros(zeros.detach(), power_sums))


def _product_of_zeros(count: Tensor, power_sums: list[Tensor]) -> Tensor:
    """The product of the `count` factors that are 0: its value is 0, or 1 if there are none, but it has derivatives.

    n zeros have derivatives of order n, which Newton's identities give from their `power_sums`. The last of those
    stands for more than _MOST_ZEROS zeros: its derivatives are 0 up to that order, and then NaN.
    """
    symmetric = [torch.ones_like(count)]  # the elementary symmetric polynomials of the zeros
    product = power_sums[-1] if power_sums else torch.zeros_like(count)
    for n in range(1, len(power_sums)):
        terms = [(-1) ** m * symmetric[n - 1 - m] * power_sums[m] for m in range(n)]
        symmetric.append(torch.stack(terms).sum(0) / n)
        product = torch.where(count == n, symmetric[n], product)
    return torch.where(count == 0, 1, product)


def logsumexp(request: Request) -> Tensor:
    """log Σ_j weight · exp(formula).

    A weight's order of magnitude moves into its score, so each feature's shift follows its largest weighted term.
    """
    score, weight = _checked_terms(request)
    if weight is not ONE:
        size = binade(weight)
        size = where(less(1 / _MODEST, size) * less(size, _MODEST), 1, size)
        weight = weight / size
        score = where(weight, score + apply("log", size), -INFINITY)
    sums, shift = request.sum_of(Reduction("exp_sum", score, weight))
    if not autograd.is_tracked([sums]):
        return request.delivered(shift + sums.log())
    empty = sums == 0  # the logarithm never sees a 0, whose gradient would be NaN
    return request.delivered((shift + sums.masked_fill(empty, 1).log()).masked_fill(empty, -torch.inf))


def softmax_mean(request: Request) -> Tensor:
    """Σ_j softmax_j(formula) · weight, or 0 for a row with no mass."""
    if request.expression.formula.size != 1:
        raise ValueError(f"a softmax needs one score per pair, and this formula has {request.expression.formula.size}")
    reduction = _with_mass(request.expression.formula, request.weight)
    sums, _ = request.sum_of(reduction)
    weighted, mass = sums.split([request.weight.size, 1], -1)
    return request.delivered(weighted / mass.masked_fill(mass == 0, 1))


@lru_cache(maxsize=1024)
def _with_mass(score: Node, weight: Node) -> Reduction:
    """The sums of exp(score) · weight, followed by that of exp(score) alone."""
    return Reduction("exp_sum", score, concat(weight, ONE))


def maximum_and_sums(request: Request) -> Tensor:
    """The largest score m, which has no gradient, followed by Σ_j weight · exp(score - m) on the last axis.

    An engine's own shift may lie below the maximum, so the maximum takes a pass of its own.
    """
    problem = request.problem()
    sums, shift = autograd.reduce(
        Reduction("exp_sum", *_checked_terms(request), is_logged=True), problem, request.options
    )
    values, _ = autograd.smallest(
        Reduction("smallest", -request.expression.formula), problem.with_spec(k=1), request.options
    )
    largest = (0 - values[..., 0]).nan_to_num(-torch.inf, torch.inf, -torch.inf)
    return request.delivered(torch.cat([largest, sums * (shift - largest).nan_to_num(0, 0, 0).exp()], -1))


def _checked_terms(request: Request) -> tuple[Node, Node]:
    score, weight = request.expression.formula, request.weight
    if 1 not in (score.size, weight.size) and score.size != weight.size:
        raise ValueError(f"scores of size {score.size} do not go with weights of size {weight.size}")
    return score, weight


def extremes(
    request: Request, count: int, largest: bool, nan: str, is_differentiable: bool = True
) -> tuple[Tensor, Tensor]:
    """The `count` smallest or largest values and their columns, as (*batch, rows, count, features).

    A NaN ranks last if `nan` is "last", first if it is "propagate", and is left out if it is "omit".
    """
    expression = request.expression
    formula = -expression.formula if largest else expression.formula
    problem = request.problem(count)
    reduction = Reduction("smallest", formula, nan_first=nan == "propagate")
    values, columns = autograd.smallest(reduction, problem, request.options)
    if nan == "omit":
        columns = columns.masked_fill(values.isnan(), -1)
    if nan == "omit" or count > problem.all_columns or problem.pattern:
        values = values.masked_fill(columns < 0, torch.inf)
    if is_differentiable:
        values = differentiable_selection(values, columns, formula, problem, request.options)
    values = 0 - values if largest else values  # never -0
    return request.delivered(values.mT, expression.ranked_dtype), request.delivered(columns.mT)
