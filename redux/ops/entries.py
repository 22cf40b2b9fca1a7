"""Entries of a formula as tensors, evaluated as written."""

import math

import psutil
import torch
from torch import Tensor

from ..formulas.graph import PARAMETER, ROW, Node, walk
from ..formulas.limits import check_size
from ..formulas.variables import move, variables
from ..runtime.devices import free_bytes
from ..runtime.problem import Options, Problem
from .expression import Bound
from .pairs import at_pairs
from .request import Work

_CPU_VALUES, _DEVICE_VALUES = 2**22, 2**26  # in the widest step of one slab of rows


def whole(bound: Bound) -> Tensor:
    """(*batch, rows, columns, features), with zeros outside the pattern."""
    check_size(bound.formula)
    work = _work(bound)
    problem, formula = work.problem(), work.bound.formula
    like, batches, rows, columns = problem.tensors[0], problem.batches, problem.rows, problem.columns
    size = math.prod(bound.shape) * like.element_size()
    if 2 * size > (free := _free_bytes(like.device)):
        raise MemoryError(
            f"an array of shape {bound.shape} takes {size / 1e9:,.1f} GB, and twice that to assemble, and "
            f"{like.device} has {free / 1e9:,.1f} GB free: reduce it, or select rows and columns first"
        )
    line = batches * columns * max(node.size for node in walk([formula]))
    step = max((_CPU_VALUES if like.is_cpu else _DEVICE_VALUES) // max(line, 1), 1)
    slabs = [_slab(formula, problem, first, min(first + step, rows)) for first in range(0, max(rows, 1), step)]
    return work.delivered(torch.cat(slabs, 1))


def _slab(formula: Node, problem: Problem, first: int, end: int) -> Tensor:
    """Each row is a batch of its own, whose parameters hold the row's data."""
    batches, count, tensors = problem.batches, end - first, list(problem.tensors)
    for node in variables(formula):
        tensor = tensors[node.data[0]]
        if node.axes == ROW or len(tensor) != 1:
            tensor = tensor[:, first:end, None] if node.axes == ROW else tensor[:, None]
            tensors[node.data[0]] = tensor.expand(batches, count, -1, -1).flatten(0, 1)
    values = at_pairs(move(formula, PARAMETER, ROW), tensors, batches * count, problem.columns)
    rows, columns = (torch.arange(*ends, device=values.device) for ends in ((first, end), (problem.columns,)))
    return _masked(torch.unflatten(values, 0, (batches, count)), problem, rows[:, None], columns)


def diagonal(bound: Bound) -> Tensor:
    """(*batch, the lesser of rows and columns, features)."""
    check_size(bound.formula)
    work = _work(bound)
    problem = work.problem()
    count = min(problem.rows, problem.columns)
    tensors = [tensor[:, : max(count, 1)] for tensor in problem.tensors]
    numbers = torch.arange(count, device=tensors[0].device)
    values = _masked(at_pairs(work.bound.formula, tensors, problem.batches, count), problem, numbers, numbers)
    return work.delivered(values)


def _work(bound: Bound) -> Work:
    """Entries are computed where the data is."""
    return Work(bound, Options("torch", "accurate"), bound.device or torch.device("cpu")).with_exact_integers()


def _masked(values: Tensor, problem: Problem, rows: Tensor, columns: Tensor) -> Tensor:
    bands = problem.bands()
    return torch.where(bands.holds(rows, columns)[..., None], values, 0) if bands else values


def _free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return free_bytes(device)
    return math.inf if device.type == "meta" else psutil.virtual_memory().available
