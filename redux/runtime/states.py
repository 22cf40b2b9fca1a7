"""The state of each reduction as tensors, and the merge of states over disjoint sets of columns.

With B batches, M rows and E features, and k = K in a search:

- "sum": (total,), of shape (B, M, E).
- "exp_sum": (total, shift). The shift has one feature, or E if the value has.
- "smallest": (values, columns), both (B, M, E, K) and in order. A missing entry has value NaN and column -1.
"""

from functools import partial

import torch
from torch import Tensor

from ..formulas.reductions import Reduction
from .aten.primitives import sub_shift
from .devices import as_float64
from .problem import Problem

State = tuple[Tensor, ...]


def initial(reduction: Reduction, problem: Problem) -> State:
    """The state of no columns at all."""
    full = partial(torch.full, dtype=problem.spec.dtype, device=problem.tensors[0].device)
    shape = problem.batches, problem.rows, reduction.width
    if reduction.kind == "smallest":
        return full((*shape, problem.spec.k), torch.nan), full((*shape, problem.spec.k), -1, dtype=torch.int64)
    if reduction.kind == "exp_sum":
        return full(shape, 0), full((*shape[:2], reduction.value.size), torch.finfo(problem.spec.dtype).min)
    return (full(shape, 0),)


def merge(reduction: Reduction, parts: State, is_ordered: bool = True) -> State:
    """Merges states that are stacked along a new first axis. `is_ordered` says that it follows their columns."""
    if len(parts[0]) == 1:
        return tuple(tensor[0] for tensor in parts)
    if reduction.kind == "smallest":
        values, columns = (tensor.movedim(0, -2).flatten(-2) for tensor in parts)
        if not is_ordered:
            columns, order = columns.sort()
            values = values.gather(-1, order)
        return keep_smallest(values, columns, parts[0].shape[-1], reduction.nan_first)
    if reduction.kind == "exp_sum":
        totals, shifts = parts
        shift = shifts.amax(0)
        return (totals * sub_shift(shifts, shift).exp()).sum(0), shift
    return (parts[0].sum(0),)


def join(reduction: Reduction, total: State, part: State, first_column: int = 0) -> State:
    """Merges `part` into `total`, which may be the empty tuple. The part's column 0 is column `first_column`.

    Parts may come in any order. Sums go on in float64, so that their error does not grow with the number of parts.
    """
    if reduction.kind != "smallest":
        part = tuple(map(as_float64, part))
        return merge(reduction, tuple(map(torch.stack, zip(total, part, strict=True)))) if total else part
    values, columns = part
    columns = torch.where(columns < 0, columns, columns + first_column) if first_column else columns
    if not total:
        return values, columns
    total_values, total_columns = total
    columns, order = torch.cat([total_columns, columns], -1).sort()
    values = torch.cat([total_values, values], -1).gather(-1, order)
    return keep_smallest(values, columns, total_values.shape[-1], reduction.nan_first)


def keep_smallest(values: Tensor, columns: Tensor, count: int, nan_first: bool) -> State:
    """The `count` smallest values along the last axis, in order, with their columns. Of equal ones, the first wins."""
    integers = torch.int32 if values.dtype == torch.float32 else torch.int64
    top = torch.iinfo(integers).max
    magnitudes = values.abs().view(integers)  # the bits of a float that is not negative sort as it does
    ranks = torch.where(values < 0, -magnitudes, magnitudes)
    ranks.masked_fill_(values.isnan(), -top if nan_first else top - 1).masked_fill_(columns < 0, top)
    order = ranks.sort(stable=True).indices[..., :count]
    return values.gather(-1, order), columns.gather(-1, order)
