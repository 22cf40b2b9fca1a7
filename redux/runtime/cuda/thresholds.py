"""A search in one filter over all the columns, under thresholds that are known before it (docs/neighbours.md).

They are the problem's ceilings, or come from seats (kernels/seats.cuh). The columns need no permuted order.
"""

import torch
from torch import Tensor

from ...codegen.cuda.arguments import FilterArguments, Interval, Output, TiledArguments
from ...formulas.analysis.plan import in_given_order
from ..backend import Pass
from ..problem import Problem
from ..sparsity import BlockCSR
from ..states import State
from . import launches, operands
from .cell_search import MOST_SEATS
from .kernels import Kernels, kernels
from .ranking import TASK_OVERHEAD, Ranking


def run(step: Pass, problem: Problem, csr: BlockCSR | None, capacity: int, stream: int) -> tuple[State, Tensor]:
    """Returns the state, and the rows whose lists, of this `capacity`, overflowed."""
    like, spec = problem.tensors[0], problem.spec

    def loaded(bounds_above: bool) -> Kernels:
        return kernels(step.engine, in_given_order(step.plan, bounds_above), like.element_size(), like.device)

    def launch(own: Kernels, output: Output, lists: tuple[Tensor, Tensor] | None = None) -> None:
        inputs, _memory = operands.prepared(own.preparing, problem, stream)
        if csr:
            tasks = launches.of_csr(own, spec, csr)
        else:
            tasks = launches.over(own, spec, Interval(0, spec.columns), TASK_OVERHEAD, like, stream)
        base = TiledArguments(schedule=tasks.schedule(spec, output), **inputs)
        own.reduce(*tasks.grid, FilterArguments(base, *lists, capacity, spec.columns, -1) if lists else base, stream)

    bounds = problem.ceilings
    if bounds is None:
        seating = loaded(bounds_above=True)
        bounds = like.new_full((spec.batches * spec.rows, min(seating.geometry.columns, MOST_SEATS)), torch.inf)
        launch(seating, Output(bounds, None, k=1))
    ranking = Ranking("rank", step.plan.reduction, problem, stream)
    counts = like.new_empty(ranking.lines, dtype=torch.int32)
    state = ranking.start_under(bounds, counts)
    del bounds
    lists, undecided = like.new_empty(ranking.lines * capacity, dtype=torch.int32), ranking.no_rows()
    launch(loaded(bounds_above=False), Output(state[0], state[1], k=spec.k), (lists, counts))
    ranking.resume(state, lists, counts, undecided, is_permuted=False)
    return state, undecided
