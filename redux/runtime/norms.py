"""The search for the smallest norms (formulas/library/norms.py).

Pairs are ranked by their plain sum of powers, which can run on tensor cores. The rows where that overflowed or
underflowed are searched again by the scaled form, so ordinary data pays only for the check.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..formulas.graph import COLUMN, ROW, Node
from ..formulas.reductions import Reduction
from ..formulas.variables import variables
from .aten.evaluate import evaluate, hoist
from .devices import is_capturing
from .gathering import gather
from .problem import Options, Problem, slices
from .states import State

_FULL_BITS = 2.0**26  # a sum this far above the least normal number has lost nothing to underflow
_CHECKED_VALUES = 2**22  # if the selected points have more features in all, the k ranks are checked one at a time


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
    safe, quick, largest = reduction.value.args
    scaled = Reduction("smallest", safe, nan_first=reduction.nan_first)
    if is_capturing(problem.tensors[0].device):  # the host cannot check the sums during a capture
        return run(scaled, problem, any_engine)
    sums, columns = run(reduction.ranked, problem, options)
    with torch.no_grad():
        known = hoist(quick.args[1:], problem.tensors) | {quick.args[0]: sums.flatten(2)}
        state = evaluate((quick,), known, problem.tensors[0])[0].view(sums.shape), columns
        if sums.is_meta or not sums.numel() or not problem.columns:
            return state
        rows = _rows_out_of_range(sums[:, :, 0], columns[:, :, 0], largest, problem)
    if not len(rows):
        return state
    if problem.pattern:
        return run(scaled, problem, any_engine)
    listed = {node.data[0]: problem.tensors[node.data[0]][:, rows] for node in variables(safe) if node.axes == ROW}
    again = run(scaled, problem.with_tensors(listed).with_spec(rows=len(rows)), any_engine)
    for tensor, part in zip(state, again, strict=True):
        tensor[:, rows] = part
    return state


def _rows_out_of_range(sums: Tensor, columns: Tensor, largest: Node, problem: Problem) -> Tensor:
    """The rows where, in any batch, a selected sum overflowed or underflowed.

    `sums` and `columns` are (batches, rows, k). A tiny sum is no underflow if `largest`, the largest magnitude in the
    norm's vector, is 0.
    """
    is_out = (sums == torch.inf).any(-1)
    is_tiny = sums < torch.finfo(sums.dtype).smallest_normal * _FULL_BITS
    tensors = {node: problem.tensors[node.data[0]] for node in variables(largest)}
    # A small check is queued whole behind the search. A large one first waits to learn how many of the k sums are tiny.
    is_small = sums.numel() * largest.args[0].size <= _CHECKED_VALUES
    for ranks in [slice(None)] if is_small else slices(int(is_tiny.sum(-1).max()), 1):
        known = {n: gather(t, columns[..., ranks]) if n.axes == COLUMN else t[:, :, None] for n, t in tensors.items()}
        (size,) = evaluate((largest,), known, sums[..., None])
        is_out |= torch.logical_and(size[..., 0], is_tiny[..., ranks]).any(-1)
    return is_out.any(0).nonzero()[:, 0]
