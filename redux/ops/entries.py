"""Entries of a formula as tensors, evaluated as written."""

import math

import torch
from torch import Tensor

from ..formulas.graph import PARAMETER, ROW, Node, walk
from ..formulas.limits import check_size
from ..formulas.variables import move, variables
from ..runtime.devices import available_bytes
from ..runtime.dispatch import WITHOUT_KERNELS
from ..runtime.problem import Problem
from .expression import Expression
from .pairs import at_pairs
from .request import Request

_CPU_VALUES, _DEVICE_VALUES = 2**22, 2**26  # the most values that one node of the formula holds for a slab of rows


def whole(expression: Expression) -> Tensor:
    """Every entry, as (*batch, rows, columns, features), with zeros outside the pattern."""
    request = _request(expression)
    problem = request.problem()
    formula = request.expression.formula
    like = problem.tensors[0]
    size = math.prod(expression.shape) * like.element_size()
    if 2 * size > (free := available_bytes(like.device, 2 * size)):
        raise MemoryError(
            f"an array of shape {expression.shape} takes {size / 1e9:,.1f} GB, and twice that to assemble, and "
            f"{like.device} has {free / 1e9:,.1f} GB free: reduce it, or select rows and columns first"
        )
    per_row = problem.batches * problem.columns * max(node.size for node in walk([formula]))
    step = max((_CPU_VALUES if like.is_cpu else _DEVICE_VALUES) // max(per_row, 1), 1)
    rows = problem.rows
    slabs = [_slab(formula, problem, first, min(first + step, rows)) for first in range(0, max(rows, 1), step)]
    return request.delivered(torch.cat(slabs, 1))


def _slab(formula: Node, problem: Problem, first: int, end: int) -> Tensor:
    """The entries of the rows from `first` to `end`. Each row becomes a batch, whose parameters hold its data."""
    batches = problem.batches
    count = end - first
    tensors = list(problem.tensors)
    for node in variables(formula):
        tensor = tensors[node.data[0]]
        if node.axes == ROW or len(tensor) != 1:
            tensor = tensor[:, first:end, None] if node.axes == ROW else tensor[:, None]
            tensors[node.data[0]] = tensor.expand(batches, count, -1, -1).flatten(0, 1)
    values = at_pairs(move(formula, PARAMETER, ROW), tensors, batches * count, problem.columns)
    rows = torch.arange(first, end, device=values.device)
    columns = torch.arange(problem.columns, device=values.device)
    return _masked(torch.unflatten(values, 0, (batches, count)), problem, rows[:, None], columns)


def diagonal(expression: Expression) -> Tensor:
    """The entries where i = j, as (*batch, min(rows, columns), features)."""
    request = _request(expression)
    problem = request.problem()
    count = min(problem.rows, problem.columns)
    tensors = [tensor[:, : max(count, 1)] for tensor in problem.tensors]
    numbers = torch.arange(count, device=tensors[0].device)
    values = _masked(at_pairs(request.expression.formula, tensors, problem.batches, count), problem, numbers, numbers)
    return request.delivered(values)


def _request(expression: Expression) -> Request:
    """The request for entries, which are computed on the data's device, with no kernel to compile."""
    check_size(expression.formula)
    return Request(expression, WITHOUT_KERNELS, expression.device or torch.device("cpu")).with_exact_integers()


def _masked(values: Tensor, problem: Problem, rows: Tensor, columns: Tensor) -> Tensor:
    blocks = problem.blocks()
    return torch.where(blocks.holds(rows, columns)[..., None], values, 0) if blocks else values
