"""The state of each reduction as tensors, and the merge of states over disjoint sets of columns.

With B batches, M rows, E features and K values kept:

- "sum": (total,), of shape (B, M, E).
- "exp_sum": (total, shift). The shift has one feature, or E if the value has.
- "smallest": (values, columns), both (B, M, E, K) and in order. A missing entry has value NaN and column -1.
"""

import torch
from torch import Tensor

from ..formulas.reductions import Reduction
from .problem import Problem

State = tuple[Tensor, ...]


def initial(reduction: Reduction, problem: Problem) -> State:
    """The state of no columns at all."""
    like, shape = problem.tensors[0], (problem.batches, problem.rows, reduction.width)
    if reduction.kind == "smallest":
        values = like.new_full((*shape, problem.kept), torch.nan)
        return values, torch.full_like(values, -1, dtype=torch.int64)
    if reduction.kind == "exp_sum":
        return like.new_zeros(shape), like.new_full((*shape[:2], reduction.value.size), torch.finfo(like.dtype).min)
    return (like.new_zeros(shape),)


def merge(reduction: Reduction, parts: State) -> State:
    """Join the states stacked along a new first axis, which come in the order of their columns."""
    if len(parts[0]) == 1:
        return tuple(tensor[0] for tensor in parts)
    if reduction.kind == "smallest":
        values, columns = (tensor.movedim(0, -2).flatten(-2) for tensor in parts)
        return keep_smallest(values, columns, parts[0].shape[-1], reduction.nan_first)
    if reduction.kind == "exp_sum":
        totals, shifts = parts
        shift = shifts.amax(0)
        return (totals * (shifts - shift).exp()).sum(0), shift
    return (parts[0].sum(0),)


def keep_smallest(values: Tensor, columns: Tensor, count: int, nan_first: bool) -> State:
    """The `count` best entries along the last axis. Of equal values, the earlier one wins."""
    integers = torch.int32 if values.dtype == torch.float32 else torch.int64
    top = torch.iinfo(integers).max
    magnitudes = values.abs().view(integers)  # the bits of a float that is not negative sort as it does
    ranks = torch.where(values < 0, -magnitudes, magnitudes)
    ranks.masked_fill_(values.isnan(), -top if nan_first else top - 1).masked_fill_(columns < 0, top)
    order = ranks.sort(stable=True).indices[..., :count]
    return values.gather(-1, order), columns.gather(-1, order)
