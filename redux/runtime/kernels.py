"""A plan's kernels, generated, compiled and loaded once for each device."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

import torch

from ..codegen import geometry as geometries
from ..codegen import preparation as preparations
from ..codegen import tiling
from ..codegen.geometry import Geometry
from ..codegen.preparation import Preparation
from ..codegen.source import source
from ..formulas.plan import Plan
from . import compiler, driver
from .driver import Function


@dataclass(frozen=True, eq=False)
class Kernels:
    plan: Plan
    geometry: Geometry
    preparation: Preparation
    sample: list[Function]  # one for each of the preparation's levels
    prepare: Function
    reduce: Function


@lru_cache(maxsize=1024)
def kernels(engine: str, plan: Plan, real_bytes: int, device: torch.device) -> Kernels:
    if engine == "direct":
        return load(plan, geometries.direct(plan, real_bytes), real_bytes, device)
    if engine in ("rank", "confirm"):
        return load(plan, geometries.ranking(engine, plan, real_bytes), real_bytes, device)
    return load(plan, tiling.choose(engine, plan, real_bytes, driver.gpu(device)), real_bytes, device)


def load(plan: Plan, geometry: Geometry, real_bytes: int, device: torch.device) -> Kernels:
    capability = driver.gpu(device).capability
    preparation = preparations.preparation(plan, geometry, real_bytes)
    flags = compiler.PER_RANKED_PAIR if plan.reduction.kind == "smallest" else compiler.PER_PAIR
    with ThreadPoolExecutor(1) as beside:
        compiled = beside.submit(
            compiler.cubin, preparations.source(preparation, real_bytes), capability, *compiler.PER_POINT
        )
        per_pair = compiler.cubin(source(plan, geometry, real_bytes), capability, *flags)
    with driver.Current(device):
        sample = [Function(compiled.result(), f"sample{n}", device) for n in range(len(preparation.levels))]
        prepare = Function(compiled.result(), "prepare", device)
        reduce = Function(per_pair, "reduce", device, geometry.shared_bytes)
    return Kernels(plan, geometry, preparation, sample, prepare, reduce)
