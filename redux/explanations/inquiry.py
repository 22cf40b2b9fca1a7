"""`explain` runs a call on meta tensors, records its problem, and asks the back end how it would run that."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..codegen.cuda.hardware import GPUS
from ..formulas.graph import COLUMN, ROW, Node
from ..formulas.limits import check_reduced
from ..formulas.reductions import Reduction, adjoint
from ..formulas.variables import transpose
from ..ops import halves
from ..ops.calls import SELECTIONS, Call
from ..ops.expression import NOTHING, Expression, Placeholder
from ..ops.options import Keywords, as_integer, check_choice
from ..ops.request import Request, place, problem_of
from ..runtime import states
from ..runtime.backend import Backend, Skipping
from ..runtime.cpu.backend import CpuBackend
from ..runtime.cuda.availability import has_kernels
from ..runtime.cuda.backend import CudaBackend
from ..runtime.dispatch import backend_for, may_take_kernels
from ..runtime.grouping import sorted_problem
from ..runtime.problem import Executor, Options, Problem
from ..runtime.states import State
from .mathematics import Mathematics
from .passes import describe_passes
from .report import Explanation, subformulas

_ASSUMED = 90  # the compute capability that is explained where there is no GPU
_NAMED_GPUS = {f"sm_{capability}": gpu for capability, gpu in GPUS.items()}


@dataclass(frozen=True)
class _Recorder(Executor):
    """Records the problems that a call would give to a back end, and computes nothing."""

    recorded: list[tuple[Reduction, Problem]] = field(default_factory=list)

    def run(self, reduction: Reduction, problem: Problem, options: Options) -> State:
        self.recorded.append((reduction, problem))
        return states.initial(reduction, problem)


def explain(
    call: Call, expression: Expression, of: Node | None, sizes: Any, gpu: str | None, keywords: Keywords
) -> Explanation:
    """How the call would run, or its gradient for the variable `of`. `LazyTensor.explain` has the other arguments."""
    check_reduced(expression.formula, call.weight)
    expression = _with_sizes(expression, sizes)
    request = place(expression, keywords, call.over_rows, call.name not in SELECTIONS, call.weight)
    found, machine = _machine(request, gpu, keywords.get("backend") or expression.backend)
    exact = request.with_exact_integers(call.name in SELECTIONS)
    recorder = _Recorder()
    with torch.no_grad():
        call.finish(_on_meta(exact, recorder))
    reduction, problem = recorder.recorded[0]
    options = request.options
    is_flipped = call.over_rows
    if of is not None:
        of = transpose(of) if call.over_rows else of
        reduction = _gradient(reduction, of, len(problem.tensors))
        options = options._replace(is_gradient=True)
        if of.axes == COLUMN:
            problem = problem.transposed()
            is_flipped = not is_flipped

    reduction = reduction.ranked
    mathematics = Mathematics(call, expression, request, reduction, of, is_flipped, len(exact.expression.bindings))
    read = reduction
    if of is None and call.name not in SELECTIONS and exact.may_read_halves and problem.spec.halves:
        tensors = _on_meta(exact, recorder)._replace(keeps_dtypes=True).problem().tensors
        read, _ = halves.as_read(reduction, problem._replace(tensors=tensors), options, found)
    described = describe_passes(found, read, problem, options)
    has_data = of is None and sizes is None and gpu is None
    skipping = _skipping(found, reduction, problem, options, exact if has_data else None)
    return Explanation(subformulas(reduction, mathematics), described, mathematics, machine, skipping)


def _skipping(
    backend: Backend, reduction: Reduction, problem: Problem, options: Options, request: Request | None
) -> Skipping:
    """What the back end says of skipping: with the request's data if that lies on its device, or from the sizes."""
    problem = problem._replace(spec=problem.spec.within(problem.host_csr()))
    found = backend.skipping(reduction, problem, options)
    if request is None or not found.most_share or request.home != request.expression.device:
        return found
    is_at_hand = has_kernels(request.home) or isinstance(backend, CpuBackend)
    if not is_at_hand or any(isinstance(b.data, Placeholder) for b in request.expression.bindings):
        return found
    with torch.no_grad():
        problem = problem._replace(tensors=problem_of(request.expression, problem.spec.dtype).tensors)
        if blocks := problem.blocks():
            problem = sorted_problem(problem, blocks, reduction.terms)
        return backend.skipping(reduction, problem, options)


def _with_sizes(expression: Expression, sizes: Any) -> Expression:
    if sizes is not None:
        is_pair = isinstance(sizes, tuple | list) and len(sizes) == 2
        if not is_pair or not all((as_integer(n) or 0) > 0 for n in sizes):
            raise ValueError(f"sizes is a pair (rows, columns) of integers from 1, not {sizes!r}")
        expression = expression._replace(rows=as_integer(sizes[0]), columns=as_integer(sizes[1]))
    extents = {ROW: expression.rows, COLUMN: expression.columns}
    if any(isinstance(b.data, Placeholder) and extents.get(b.axes, 1) is None for b in expression.bindings):
        raise ValueError("a placeholder does not tell how many points it has: pass sizes=(rows, columns)")
    return expression


def _on_meta(request: Request, executor: Executor) -> Request:
    """The request on the meta device, where tensors have shapes and no data."""
    meta = torch.device("meta")
    bindings = tuple(
        replace(b, data=NOTHING) if isinstance(b.data, Placeholder) else b for b in request.expression.bindings
    )
    return request._replace(
        expression=request.expression._replace(bindings=bindings, device=meta), home=meta, executor=executor
    )


def _machine(request: Request, gpu: str | None, backend: str | None) -> tuple[Backend, str]:
    """The back end to explain, and a description of the device that it stands for."""
    device = request.expression.device or request.home
    engine = request.options.engine
    named = None if gpu is None else _NAMED_GPUS[check_choice("gpu", gpu, _NAMED_GPUS)]
    if not may_take_kernels(engine) or (backend == "CPU" and not named):
        return backend_for(device, engine), str(device)
    if named:
        return CudaBackend(named), f"sm_{named.capability}"
    if has_kernels(device) and (found := CudaBackend.on(device, engine)):
        return found, f"{torch.cuda.get_device_name(device)}, sm_{found.gpu.capability}"
    return CudaBackend(GPUS[_ASSUMED]), f"sm_{_ASSUMED} is assumed. On {device}, another engine would run it"


def _gradient(reduction: Reduction, of: Node, tensors: int) -> Reduction:
    if reduction.kind == "smallest":
        raise ValueError("the gradient of extrema and neighbours visits only the selected pairs, and has no kernel")
    step = adjoint(reduction, of, tensors) if of.op == "variable" else None
    if step is None:
        raise ValueError("gradient takes one of the LazyTensors that this formula was built from, and varies with")
    return step
