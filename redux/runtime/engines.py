"""Which engine runs a reduction."""

import importlib.util
import warnings
from dataclasses import dataclass
from functools import cache

import torch

from ..codegen.instructions import INSTRUCTIONS
from ..formulas import precisions
from ..formulas.plan import Plan, analyse, as_written
from ..formulas.reductions import Reduction
from ..formulas.text import describe
from . import cuda_engines, driver, states, torch_engine
from .problem import Problem
from .states import State

ENGINES = ("auto", "wmma", "direct", "torch")

# Up to this many features, direct evaluation beats a product and its repair.
_NARROW = {"torch": 4, "wmma": 8}
_INSTALL = 'install the extra that matches torch.version.cuda: "redux-kernels[cuda12]" or "redux-kernels[cuda13]"'


@dataclass(frozen=True)
class Options:
    engine: str
    precision: str
    is_gradient: bool = False


def run(reduction: Reduction, problem: Problem, options: Options) -> State:
    like = problem.tensors[0]
    engine, plan = choose(reduction, like.dtype, like.device, options)
    keeps_nothing = reduction.kind == "smallest" and problem.kept == 0
    if keeps_nothing or like.is_meta or 0 in (problem.batches, problem.rows, problem.columns):
        return states.initial(reduction, problem)
    with torch.no_grad():
        return torch_engine.run(plan, problem) if engine == "torch" else cuda_engines.run(engine, plan, problem)


def choose(reduction: Reduction, dtype: torch.dtype, device: torch.device, options: Options) -> tuple[str, Plan]:
    """The engine and the plan that it runs. Raises if what the options ask for cannot be had."""
    plan = analyse(reduction, precisions.resolve(options.precision, dtype == torch.float64))
    engine = options.engine
    if engine == "auto":
        engine = _automatic(plan, device)
    elif engine == "wmma" and options.is_gradient and not plan.products:
        engine = "direct"  # the gradient of a product may hold none
    elif engine == "direct" and options.is_gradient:
        plan = as_written(reduction, plan.precision)  # and a fold's gradient may hold one
    _check(engine, plan, device)
    if engine == "direct" or (engine == "torch" and not _products_pay(plan, engine)):
        plan = as_written(reduction, plan.precision)
    return engine, plan


def _products_pay(plan: Plan, engine: str) -> bool:
    """A precision other than the default describes the products, so they are taken whatever they cost."""
    return any(plan.precision.name != "accurate" or p.features > _NARROW[engine] for p in plan.products)


def _automatic(plan: Plan, device: torch.device) -> str:
    if not _is_nvidia(device):
        return "torch"
    if not _has_cupy():
        _warn_of_missing_cupy()
        return "torch"
    is_fast = INSTRUCTIONS[plan.precision.format].is_fast_on(driver.gpu(device).capability)
    return "wmma" if _products_pay(plan, "wmma") and (is_fast or plan.precision.name != "accurate") else "direct"


def _check(engine: str, plan: Plan, device: torch.device) -> None:
    if engine == "torch":
        return
    if not _is_nvidia(device):
        raise ValueError(f"engine={engine!r} needs an NVIDIA GPU, and the data is on {device}: move it, or use 'torch'")
    if not _has_cupy():
        raise ImportError(f"engine={engine!r} needs CuPy: {_INSTALL}")
    if engine == "direct":
        if plan.products and plan.precision.name != "accurate":
            raise ValueError(
                f"precision={plan.precision.name!r} describes a matrix product, and engine='direct' takes none: "
                "use engine='wmma', or precision='accurate'"
            )
        return
    if not plan.products:
        raise ValueError(
            f"engine='wmma' needs a sum over the features that separates into a matrix product, and "
            f"{describe(plan.reduction.value)} has none: use engine='direct'"
        )
    needed, found = INSTRUCTIONS[plan.precision.format].capability, driver.gpu(device).capability
    if found < needed:
        raise ValueError(
            f"precision={plan.precision.name!r} on engine='wmma' takes {plan.precision.format} tensor cores, "
            f"which need sm_{needed} or later, and {device} is sm_{found}"
        )


def _is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


@cache
def _has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None


@cache
def _warn_of_missing_cupy() -> None:
    warnings.warn(f"without CuPy, redux runs on its slow 'torch' engine: {_INSTALL}", stacklevel=2)
