"""Running a reduction on the engines that were chosen for it."""

import torch

from ..formulas.plan import as_written, keeping_one
from ..formulas.precisions import PRECISIONS
from ..formulas.reductions import Reduction
from . import cuda_engines, search, states, torch_engine
from .choice import Options, Pass, passes
from .evaluate import hoist
from .kernels import kernels
from .problem import Problem
from .states import State

_ONE_PASS = 16  # with more columns for each row, packing them again for the near ties costs more than levels do
_NARROW_LEAST = 12  # features: up to here, one value is found by `direct`, which no data can slow down


def run(reduction: Reduction, problem: Problem, options: Options) -> State:
    like = problem.tensors[0]
    first, *others = passes(reduction, like.dtype, like.device, options, problem.is_half, problem.types)
    keeps_nothing = reduction.kind == "smallest" and problem.kept == 0
    if keeps_nothing or like.is_meta or 0 in (problem.batches, problem.rows, problem.columns):
        return states.initial(reduction, problem)
    if reduction.kind == "smallest" and first.engine != "torch":
        return _search([first, *others], problem, options)
    state = _run_pass(first, problem)
    for other in others:
        state[0].add_(_run_pass(other, problem)[0])
    return state


def _search(ladder: list[Pass], problem: Problem, options: Options) -> State:
    (engine, plan, _), *others = ladder
    reduction, keeps_one = plan.reduction, problem.kept == 1
    is_automatic = (options.engine, options.precision) == ("auto", "accurate")
    if is_automatic and search.is_scanned(reduction, problem):
        return search.run(reduction, (), problem)
    features = sum(product.features for product in plan.products) + sum(fold.features for fold in plan.tiled)
    if is_automatic and keeps_one and features <= _NARROW_LEAST:
        engine, plan = "direct", as_written(reduction, PRECISIONS["accurate"])
    if engine == "direct":
        return _run_pass(Pass(engine, keeping_one(plan) if keeps_one else plan), problem)
    if keeps_one and plan.products and problem.columns <= _ONE_PASS * problem.batches * problem.rows:
        plan = keeping_one(plan)
    return search.run(reduction, [(engine, plan), *(other[:2] for other in others)], problem)


def _run_pass(step: Pass, problem: Problem) -> State:
    engine, plan, row_factor = step
    if engine == "torch":
        with torch.no_grad():
            return torch_engine.run(plan, problem)
    like = problem.tensors[0]
    state = cuda_engines.run(kernels(engine, plan, like.element_size(), like.device), problem)
    if row_factor is None:
        return state
    with torch.no_grad():
        return (state[0] * hoist((row_factor,), problem.tensors)[row_factor],)
