"""The `Backend` of PyTorch operations. It has one engine, and always one pass."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import torch

from ...formulas.analysis import precisions
from ...formulas.analysis.integers import on_integers
from ...formulas.analysis.plan import Plan, analyse, as_written
from ...formulas.reductions import Reduction
from ..backend import ASKED, NO_CAPTURE, Backend, Memory, Pass, holds_the_vectors, products_pay
from ..devices import is_capturing
from ..problem import Options, Problem, Spec
from ..sparsity import BlockCSR
from ..states import State
from . import footprint, reductions

_FEW_FEATURES = 4  # for up to this many, the formula as written is faster than a product and its repair
_CUBLAS_BYTES = 2**25  # cuBLAS's workspace


@dataclass(frozen=True)
class AtenBackend(Backend):
    device: torch.device

    engines = ("torch",)
    general_engine = "torch"
    most_streamed_pairs = footprint.MOST_STREAMED_PAIRS

    @classmethod
    def on(cls, device: torch.device, engine: str) -> Self:
        return cls(device)

    def passes(self, reduction: Reduction, spec: Spec, options: Options) -> tuple[Pass, ...]:
        reason = "the other engines need a CPU or an NVIDIA GPU" if options.engine == "auto" else ASKED
        return (Pass("torch", plan_of(reduction, spec.dtype.itemsize, options.precision, spec.types), reason),)

    def run(self, passes: tuple[Pass, ...], problem: Problem, csr: BlockCSR | None) -> State:
        plan = passes[0].plan
        return reductions.run(_capturable(plan) if is_capturing(self.device) else plan, problem, csr)

    def footprint(self, reduction: Reduction, spec: Spec, options: Options) -> list[list[Memory]]:
        (step,) = self.passes(reduction.ranked, spec, options)
        workspace = Memory(fixed=0 if self.device.type == "cpu" else _CUBLAS_BYTES)
        return [[workspace, *footprint.of_pass(step, spec.dtype.itemsize, self.device)]]


@lru_cache(maxsize=1024)
def plan_of(reduction: Reduction, real_bytes: int, precision: str, types: tuple[str, ...]) -> Plan:
    """The plan with matrix products where they pay, and else the formula as written."""
    plan = analyse(reduction, precisions.resolve(precision, real_bytes == 8))
    if types and precision == "accurate" and not plan.products and (exact := on_integers(reduction, types, real_bytes)):
        plan = replace(exact, precision=plan.precision)
    if products_pay(plan, _FEW_FEATURES) and not holds_the_vectors(plan):
        return plan
    return as_written(reduction, plan.precision)


def _capturable(plan: Plan) -> Plan:
    """The plan with no products and with its guards, since listing the flagged pairs would need the host."""
    if plan.reduction.kind == "smallest":
        raise RuntimeError(NO_CAPTURE)
    if plan.products and plan.precision.name != "accurate":
        raise RuntimeError(f"a CUDA graph cannot capture engine='torch' with precision={plan.precision.name!r}")
    return Plan(plan.reduction, plan.precision, (), plan.terms)
