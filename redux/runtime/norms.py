"""The search for the smallest norms (formulas/library/norms.py).

Pairs are ranked by their plain sum of powers, which can run on tensor cores. The rows where that overflowed or
underflowed are searched again by the scaled form, so ordinary data pays only for the check.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..formulas.graph import COLUMN, Node, apply
from ..formulas.operations import INFINITY, binade, where
from ..formulas.reductions import Reduction
from ..formulas.variables import variables
from .aten.evaluate import evaluate, hoist
from .devices import is_capturing
from .gathering import gather
from .problem import Options, Problem, slices
from .pytorch_internals import outside_transforms
from .states import State

_FULL_BITS = 2.0**26  # a sum this far above the least normal number has lost nothing to underflow
_CHECKED_VALUES = 2**22  # if the selected points have more features in all, the k ranks are checked one at a time


def trusted_sums(dtype: torch.dtype) -> tuple[float, float]:
    """A sum of powers has all its digits if it is at least the first of these numbers, and below the second."""
    least = torch.finfo(dtype).smallest_normal
    return least * _FULL_BITS, 1 / least


def plain_sum(norm: Node) -> Node:
    """The sum of powers under the root of a norm."""
    return Reduction("smallest", norm).ranked.value


def scaled_norm(norm: Node) -> Node:
    """The form of a norm that is right at any scale."""
    return norm.args[0]


def masked_norm(norm: Node, mask: Node) -> Node:
    """The norm where the mask is not 0, and inf elsewhere, in a form that `search` still ranks by its plain sum.

    That sum is capped at the end of `trusted_sums`, so an overflow ranks before the masked pairs, and is seen.
    """
    safe, quick, largest = norm.args
    capped = where(mask, apply("minimum", plain_sum(norm), binade(INFINITY)), INFINITY)
    return apply("ranked_by", where(mask, safe, INFINITY), apply(quick.op, capped, *quick.args[1:]), largest)


def square_root(squares: Tensor) -> Tensor:
    """The correctly rounded root, as a kernel takes it, with no gradient. PyTorch's may be a unit off on a CPU."""
    if not squares.is_cpu:
        return squares.detach().sqrt()
    with outside_transforms(), np.errstate(invalid="ignore"):
        return torch.from_numpy(np.asarray(np.sqrt(squares.detach().numpy())))


def search(
    reduction: Reduction,
    problem: Problem,
    options: Options,
    any_engine: Options,
    run: Callable[[Reduction, Problem, Options], State],
) -> State:
    """The state of a search whose formula is a norm ("ranked_by").

    `run` searches any other formula. `any_engine` replaces `options` for the scaled form, which holds no product.
    """
    safe, quick, _ = reduction.value.args
    scaled = Reduction("smallest", safe, nan_first=reduction.nan_first)
    if is_capturing(problem.tensors[0].device):  # the host cannot check the sums during a capture
        return run(scaled, problem, any_engine)
    sums, columns = run(reduction.ranked, problem, options)
    with torch.no_grad():
        state = _roots(quick, sums, problem), columns
        if sums.is_meta or not sums.numel() or not problem.columns:
            return state
        overflows = _overflows(sums, reduction.value)
        underflows = _has_underflow(sums[:, :, 0], columns[:, :, 0], reduction.value, problem)
    rows = (overflows.any(-1)[:, :, 0] | underflows).any(0).nonzero()[:, 0]
    if not len(rows):
        return state
    if problem.pattern:
        again = tuple(part[:, rows] for part in run(scaled, problem, any_engine))
    else:
        again = run(scaled, problem.of_rows(variables(safe), rows), any_engine)
    # The two forms round differently. So a row that is in range keeps its values, whatever the other batches hold, and
    # so do the pairs that rank before an overflow, if both forms found the same ones.
    is_taken = overflows[:, rows]
    before, after = (each.masked_fill(is_taken, -1).sort().values for each in (columns[:, rows], again[1]))
    is_reordered = (before != after).any(-1, keepdim=True) & is_taken.any(-1, keepdim=True)
    is_taken = is_taken | is_reordered | underflows[:, rows, None, None]
    for tensor, part in zip(state, again, strict=True):
        tensor[:, rows] = part.where(is_taken, tensor[:, rows])
    return state


def _roots(quick: Node, sums: Tensor, problem: Problem) -> Tensor:
    """The norms that have these sums of powers."""
    if quick.op == "sqrt":
        return square_root(sums)
    known = hoist(quick.args[1:], problem.tensors) | {quick.args[0]: sums.flatten(2)}
    return evaluate((quick,), known, problem.tensors[0])[0].view(sums.shape)


def _overflows(sums: Tensor, norm: Node) -> Tensor:
    """Which of the selected sums overflowed. Under `masked_norm`, an infinite one did not."""
    _, most = trusted_sums(sums.dtype)
    return sums == most if plain_sum(norm).op == "where" else sums >= most


def _has_underflow(sums: Tensor, columns: Tensor, norm: Node, problem: Problem) -> Tensor:
    """For each batch and row, whether a selected sum underflowed. `sums` and `columns` are (batches, rows, k).

    A tiny sum is no underflow if the largest magnitude in the norm's vector is 0.
    """
    is_tiny = sums < trusted_sums(sums.dtype)[0]
    is_out = is_tiny.new_zeros(sums.shape[:2])
    largest = norm.args[2]
    tensors = {node: problem.tensors[node.data[0]] for node in variables(largest)}
    # A small check is queued whole behind the search. A large one first waits to learn how many of the k sums are tiny.
    is_small = sums.numel() * largest.args[0].size <= _CHECKED_VALUES
    for ranks in [slice(None)] if is_small else slices(int(is_tiny.sum(-1).max()), 1):
        known = {n: gather(t, columns[..., ranks]) if n.axes == COLUMN else t[:, :, None] for n, t in tensors.items()}
        (size,) = evaluate((largest,), known, sums[..., None])
        is_out |= torch.logical_and(size[..., 0], is_tiny[..., ranks]).any(-1)
    return is_out
