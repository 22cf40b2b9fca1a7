"""Running a reduction on the engines that were chosen for it."""

import torch

from ..codegen.cuda.geometry import MOST_ROWS
from ..formulas.analysis.plan import Plan
from ..formulas.reductions import Reduction
from . import norms, states
from .aten import reductions
from .aten.evaluate import hoist
from .aten.primitives import strong_mul
from .cuda import cascade, search, sums
from .cuda.availability import target
from .cuda.choice import Pass, passes_of
from .cuda.kernels import kernels
from .devices import is_capturing
from .problem import Options, Problem
from .sparsity import BlockCSR
from .states import State

_LOW_BAND = 1024  # rows: in lower bands a thread of `direct` takes one, so that few threads lie past an edge


def run(reduction: Reduction, problem: Problem, options: Options) -> State:
    if reduction.value.op == "ranked_by" and reduction.kind == "smallest":
        return norms.search(reduction, problem, options, _run)
    return _run(reduction, problem, options)


def _run(reduction: Reduction, problem: Problem, options: Options) -> State:
    like = problem.tensors[0]
    gpu = target(like.device, options.engine)
    offered = passes_of(problem, reduction, gpu, options)
    keeps_nothing, csr = reduction.kind == "smallest" and problem.k == 0, problem.csr()
    is_empty = 0 in (problem.batches, problem.rows, problem.columns) or (csr and not csr.lengths.any())
    if keeps_nothing or like.is_meta or is_empty:
        return states.initial(reduction, problem)
    if reduction.kind == "smallest" and gpu:
        return _search(reduction, cascade.filters(offered, problem, options), problem, csr)
    state = _run_pass(offered[0], problem, csr)
    for other in offered[1:]:
        state[0].add_(_run_pass(other, problem, csr)[0])
    return state


def _search(reduction: Reduction, filters: tuple[Pass, ...], problem: Problem, csr: BlockCSR | None) -> State:
    if filters and filters[0].engine == "direct":
        return _run_pass(filters[0], problem, csr)
    if csr is None:
        return search.run(reduction, filters, problem)
    return search.within(filters, problem, csr) or _run_pass(cascade.unfiltered(reduction, problem), problem, csr)


def _run_pass(step: Pass, problem: Problem, csr: BlockCSR | None) -> State:
    engine, plan, row_factor, like = step.engine, step.plan, step.row_factor, problem.tensors[0]
    if engine == "torch":
        return reductions.run(_capturable(plan) if is_capturing(like.device) else plan, problem, csr)
    loaded = kernels(engine, plan, like.element_size(), like.device, most_rows(engine, csr))
    state = sums.run(loaded, problem, csr)
    if row_factor is None:
        return state
    with torch.no_grad():
        multiply = strong_mul if step.has_strong_zero else torch.mul
        return (multiply(state[0], hoist((row_factor,), problem.tensors)[row_factor]),)


def most_rows(engine: str, csr: BlockCSR | None) -> int:
    """Of a thread."""
    return 1 if engine == "direct" and csr and csr.typical_height < _LOW_BAND else MOST_ROWS


def _capturable(plan: Plan) -> Plan:
    """In the `torch` engine, the host lists the pairs that a product leaves in doubt, or that need their guards."""
    if plan.reduction.kind == "smallest":
        raise RuntimeError(search.NO_CAPTURE)
    if plan.products and plan.precision.name != "accurate":
        raise RuntimeError(f"a CUDA graph cannot capture engine='torch' with precision={plan.precision.name!r}")
    return Plan(plan.reduction, plan.precision, (), plan.terms)
