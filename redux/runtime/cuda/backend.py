"""The `Backend` of generated CUDA kernels."""

from dataclasses import dataclass
from typing import Self

import torch

from ...codegen.cuda.geometry import MOST_ROWS, Geometry
from ...codegen.cuda.hardware import Gpu
from ...formulas.reductions import Reduction
from ..aten.evaluate import hoist
from ..aten.primitives import strong_mul
from ..backend import Backend, Memory, Pass
from ..problem import Options, Problem, Spec
from ..sparsity import BlockCSR
from ..states import State
from . import availability, cascade, choice, footprint, search, sums
from .kernels import geometry_of, kernels

_LOW_BAND = 1024  # rows of a block-sparse band


@dataclass(frozen=True)
class CudaBackend(Backend):
    gpu: Gpu  # a description is enough for all but `run`

    engines = ("wgmma", "wmma", "fma", "direct")
    general_engine = "direct"
    most_streamed_pairs = 2**36

    @classmethod
    def on(cls, device: torch.device, engine: str) -> Self | None:
        gpu = availability.target(device, engine)
        return cls(gpu) if gpu else None

    def passes(self, reduction: Reduction, spec: Spec, options: Options) -> tuple[Pass, ...]:
        offered = self._offered(reduction, spec, options)
        return cascade.filters(offered, spec, options) if reduction.kind == "smallest" else offered

    def _offered(self, reduction: Reduction, spec: Spec, options: Options) -> tuple[Pass, ...]:
        return choice.passes(reduction, spec.dtype.itemsize, self.gpu, options, spec.is_half, spec.types)

    def run(self, passes: tuple[Pass, ...], problem: Problem, csr: BlockCSR | None) -> State:
        reduction = passes[0].plan.reduction
        if reduction.kind == "smallest" and passes[0].engine != "direct":
            if csr is None:
                return search.run(reduction, () if passes[0].engine == cascade.SCAN else passes, problem)
            if found := search.within(passes, problem, csr):
                return found
            passes = (cascade.unfiltered(reduction, problem.spec),)
        state = _run_pass(passes[0], problem, csr)
        for other in passes[1:]:
            state[0].add_(_run_pass(other, problem, csr)[0])
        return state

    def footprint(self, reduction: Reduction, spec: Spec, options: Options) -> list[list[Memory]]:
        real_bytes = spec.dtype.itemsize
        lists = footprint.of_search(reduction, spec.k, real_bytes) if reduction.kind == "smallest" else []
        offered = self._offered(reduction.ranked, spec, options)
        return [[*lists, footprint.of_pass(step, real_bytes, self.gpu)] for step in offered]

    def geometry(self, step: Pass, spec: Spec, csr: BlockCSR | None) -> Geometry:
        kernel = "rank" if step.engine == cascade.SCAN else step.engine
        return geometry_of(kernel, step.plan, spec.dtype.itemsize, self.gpu, _most_rows(step, csr))


def _run_pass(step: Pass, problem: Problem, csr: BlockCSR | None) -> State:
    like = problem.tensors[0]
    state = sums.run(
        kernels(step.engine, step.plan, like.element_size(), like.device, _most_rows(step, csr)), problem, csr
    )
    if step.row_factor is None:
        return state
    with torch.no_grad():
        multiply = strong_mul if step.has_strong_zero else torch.mul
        return (multiply(state[0], hoist((step.row_factor,), problem.tensors)[step.row_factor]),)


def _most_rows(step: Pass, csr: BlockCSR | None) -> int:
    """Most rows per thread: 1 for short sparse blocks, so that few threads idle."""
    return 1 if step.engine == "direct" and csr and csr.typical_height < _LOW_BAND else MOST_ROWS
