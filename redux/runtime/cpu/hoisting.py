"""What a formula computes once for each point. PyTorch evaluates it, but for contractions, which take a kernel."""

from functools import lru_cache

import torch
from torch import Tensor

from ...codegen.cpu.layout import layout
from ...codegen.cpu.processor import Processor
from ...formulas.analysis.expansions import contractions, operands
from ...formulas.analysis.plan import Plan, exactly
from ...formulas.graph import COLUMN, PARAMETER, ROW, Node, substitute, variable
from ...formulas.reductions import Reduction
from ...formulas.variables import variables
from ..aten.evaluate import evaluate
from ..problem import Problem, Spec
from .launch import launch
from .schedule import schedule


def hoist(nodes: tuple[Node, ...], problem: Problem, processor: Processor) -> list[Tensor]:
    """The nodes' values, as contiguous tensors (batches or 1, points, features)."""
    tensors = problem.tensors
    if (numbers := _numbers(nodes)) is not None:
        return [_plain(tensors[number]) for number in numbers]
    known = {node: tensors[node.data[0]] for node in variables(*nodes)}
    with torch.no_grad():
        for node in contractions(nodes):
            given, plan = _kernel_form(node)
            known[node] = _at_each_point(plan, evaluate(given, known, tensors[0]), processor)
        return list(map(_plain, evaluate(nodes, known, tensors[0])))


@lru_cache(maxsize=1024)
def _numbers(nodes: tuple[Node, ...]) -> tuple[int, ...] | None:
    """The nodes' numbers, if all are variables."""
    return tuple(node.data[0] for node in nodes) if all(node.op == "variable" for node in nodes) else None


def _plain(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().contiguous()


@lru_cache(maxsize=1024)
def _kernel_form(contraction: Node) -> tuple[tuple[Node, ...], Plan]:
    """A contraction's operands, and the sum over one column that computes it from them, with its points as rows.

    The last variable is that column's 1. Every point is multiplied by it, so that no rewriting can hoist it again.
    """
    given = tuple(node for node in operands(contraction) if node.op != "constant")
    one = variable(len(given), 1, COLUMN)
    renamed = {
        node: variable(n, node.size, ROW) * one if node.axes else variable(n, node.size, PARAMETER)
        for n, node in enumerate(given)
    }
    return given, exactly(Reduction("sum", substitute([contraction], renamed)[0]))


def _at_each_point(plan: Plan, tensors: list[Tensor], processor: Processor) -> Tensor:
    points = max(tensor.shape[1] for tensor in tensors)
    return summed(plan, [*tensors, tensors[0].new_ones(1, 1, 1)], points, 1, processor)


def summed(plan: Plan, tensors: list[Tensor], rows: int, columns: int, processor: Processor) -> Tensor:
    """A plain sum over so few columns that they take one split."""
    spec = Spec(max(map(len, tensors)), rows, columns, tensors[0].dtype)
    found = layout(plan, spec.dtype.itemsize, processor, "rows")
    inputs = hoist(found.inputs, Problem(spec, tensors), processor)
    (values,), _ = launch(found, processor, spec, inputs, schedule(spec, None, found.type.lanes), spec.pairs)
    return values[0]
