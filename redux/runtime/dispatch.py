"""Picks the back end for a problem, and runs it."""

from functools import partial

import torch

from ..formulas.reductions import Reduction
from . import grouping, norms, slabs, states
from .aten.backend import AtenBackend
from .backend import Backend
from .cpu.backend import CpuBackend
from .cuda.backend import CudaBackend
from .problem import Options, Problem
from .states import State

_BACKENDS: tuple[type[Backend], ...] = CudaBackend, CpuBackend, AtenBackend  # under "auto", the first that can run
ENGINES = ("auto", *(engine for kind in _BACKENDS for engine in kind.engines))
GENERAL_ENGINES = tuple(kind.general_engine for kind in _BACKENDS)  # each takes any formula
WITHOUT_KERNELS = Options(AtenBackend.general_engine, "accurate")  # for work that is too small to compile for


def may_take_kernels(engine: str) -> bool:
    """Whether this choice of engine allows CUDA kernels, which a GPU runs without the host's help."""
    return engine == "auto" or engine in CudaBackend.engines


def backend_for(device: torch.device, engine: str) -> Backend:
    """An engine that was asked for runs or raises."""
    for kind in _BACKENDS:
        if (engine == "auto" or engine in kind.engines) and (backend := kind.on(device, engine)):
            return backend
    raise ValueError(f"no back end has the engine {engine!r}")


def run(reduction: Reduction, problem: Problem, options: Options) -> State:
    """The state of a reduction, below autograd. If its pattern needs the points sorted, they are sorted first."""
    blocks = problem.blocks()
    if blocks and (blocks.row_order is not None or blocks.column_order is not None):
        return grouping.run(reduction, problem, blocks, lambda own: _in_order(reduction, own, options))
    return _in_order(reduction, problem._replace(pattern=blocks.csr) if blocks else problem, options)


def _in_order(reduction: Reduction, problem: Problem, options: Options) -> State:
    """Runs a problem whose pattern, if it has one, is a `BlockCSR`. A search for norms may take two rounds."""
    if reduction.value.op == "ranked_by" and reduction.kind == "smallest":
        engine = options.engine if options.engine in GENERAL_ENGINES else "auto"
        any_engine = options._replace(engine=engine, precision="accurate")
        return norms.search(reduction, problem, options, any_engine, _run)
    return _run(reduction, problem, options)


def _run(reduction: Reduction, problem: Problem, options: Options, is_slab: bool = False) -> State:
    """Runs the back end's passes: on the whole problem, or in slabs if its tables would far exceed its data."""
    if csr := problem.csr():
        problem = problem._replace(spec=problem.spec.within(csr))
    like, spec = problem.tensors[0], problem.spec
    backend = backend_for(like.device, options.engine)
    passes = backend.passes(reduction, spec, options)
    is_empty = not spec.pairs_within(csr) or (reduction.kind == "smallest" and spec.k == 0)
    if is_empty or like.is_meta:
        return states.initial(reduction, problem)
    if is_slab or not slabs.may_grow(reduction, problem):
        return backend.run(passes, problem, csr)
    run_slab = partial(_run, reduction, options=options, is_slab=True)
    with torch.no_grad():
        return slabs.run(reduction, problem, backend.footprint(reduction, spec, options), run_slab)
