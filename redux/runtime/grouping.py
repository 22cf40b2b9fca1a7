"""Runs a problem whose pattern has its blocks only once the points are sorted, as unsorted labels do."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..formulas.graph import COLUMN, ROW, Node
from ..formulas.reductions import Reduction
from ..formulas.variables import variables
from .problem import Problem
from .sparsity import Blocks
from .states import State


def sorted_tensors(tensors: Sequence[Tensor], blocks: Blocks, nodes: Sequence[Node]) -> dict[int, Tensor]:
    """By their numbers, those of these variables that the blocks take in another order."""
    orders = {ROW: blocks.row_order, COLUMN: blocks.column_order}
    return {
        node.data[0]: tensors[node.data[0]].index_select(1, order)
        for node in nodes
        if (order := orders.get(node.axes)) is not None
    }


def sorted_problem(problem: Problem, blocks: Blocks, terms: Sequence[Node]) -> Problem:
    """The problem of these terms below autograd, with its points in the order of the blocks."""
    tensors = sorted_tensors([tensor.detach() for tensor in problem.tensors], blocks, variables(*terms))
    return problem.with_tensors(tensors)._replace(pattern=blocks.csr)


def as_given(columns: Tensor, blocks: Blocks) -> Tensor:
    """The user's numbers for sorted columns. The sort is stable, so those of one row keep their order. -1 stays."""
    return columns if blocks.column_order is None else pad(blocks.column_order, (0, 1), value=-1)[columns]


def run(reduction: Reduction, problem: Problem, blocks: Blocks, whole: Callable[[Problem], State]) -> State:
    """Calls `whole` on the sorted problem, and returns its state with the rows and columns as the user numbers them."""
    state = whole(sorted_problem(problem, blocks, reduction.terms))
    if reduction.kind == "smallest":
        state = state[0], as_given(state[1], blocks)
    if (order := blocks.row_order) is None:
        return state
    return tuple(torch.empty_like(tensor).index_copy_(1, order, tensor) for tensor in state)
