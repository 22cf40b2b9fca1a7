"""Reductions as PyTorch operators, for whatever traces or intercepts a program. Plain calls skip the dispatcher."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..formulas.reductions import Reduction
from ..runtime import dispatch, states
from ..runtime.labels import Labels
from ..runtime.problem import Options, Problem, Spec
from ..runtime.pytorch_internals import has_dispatch_mode, is_view
from ..runtime.ranges import Halves
from ..runtime.sparsity import Pattern, Stored, as_tensor
from ..runtime.states import State
from . import jobs

SCHEMA = "Tensor[] tensors, Tensor[] pattern, SymInt[] sizes, str job"
WAITS: Any = (torch.Tag.cudagraph_unsafe,)  # the tags of an operator that waits for the GPU

Arguments = tuple[list[Tensor], list[Tensor], list[int], str]


def run(reduction: Reduction, problem: Problem, options: Options) -> State:
    """Runs a reduction below autograd: by its executor, by an operator if it is traced, or else on a back end."""
    if problem.executor:
        return problem.executor.run(reduction, problem, options)
    if not is_traced(problem.tensors):
        return dispatch.run(reduction, problem, options)
    waits = reduction.kind == "smallest" or problem.pattern or not dispatch.may_take_kernels(options.engine)
    return tuple((reduce_waiting if waits else reduce)(*to_arguments(reduction, problem, options)))


def is_traced(tensors: Sequence[Tensor]) -> bool:
    """Whether a reduction must go through its operator: a tracer sees no launch, and its tensors may have no memory."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        raise RuntimeError("torch.jit.trace cannot record a reduction: use torch.compile or torch.export")
    return has_dispatch_mode() or {*map(type, tensors)} != {Tensor}


def to_arguments(reduction: Reduction, problem: Problem, options: Options) -> Arguments:
    """A reduction as the operators' arguments (`SCHEMA`). `from_arguments` is the inverse."""
    arrays, names, checks_halves = problem.pattern.stored() if isinstance(problem.pattern, Pattern) else Stored((), ())
    job = jobs.write(jobs.Job(reduction, options, problem.spec.halves, problem.spec.types, names, checks_halves))
    pattern = list(map(as_tensor, arrays))
    return list(problem.tensors), pattern, [problem.batches, problem.rows, problem.columns, problem.spec.k], job


def from_arguments(
    tensors: Sequence[Tensor], pattern: Sequence[Tensor], sizes: Sequence[int], job: str
) -> tuple[Reduction, Problem, Options]:
    stored = jobs.read(job)
    kind = Halves if stored.pattern_names else Labels
    kept = kind.restored(Stored(pattern, stored.pattern_names, stored.checks_halves)) if pattern else None
    batches, rows, columns, k = sizes
    spec = Spec(batches, rows, columns, tensors[0].dtype, k, stored.halves, stored.types, is_sparse=kept is not None)
    return stored.reduction, Problem(spec, tensors, kept), stored.options


def _compute(*arguments: Any) -> list[Tensor]:
    state = dispatch.run(*from_arguments(*arguments))
    return [
        t if t.is_contiguous() and not is_view(t) else t.clone(memory_format=torch.contiguous_format) for t in state
    ]


def _shapes(*arguments: Any) -> list[Tensor]:
    reduction, problem, _ = from_arguments(*arguments)
    return list(states.initial(reduction, problem))


def _operator(name: str, tags: Any = ()) -> Any:
    schema = f"({SCHEMA}) -> Tensor[]"
    operator = torch.library.custom_op(f"redux::{name}", _compute, mutates_args=(), schema=schema, tags=tags)
    operator.register_fake(_shapes)
    return operator


reduce = _operator("reduce")
reduce_waiting = _operator("reduce_waiting", WAITS)
