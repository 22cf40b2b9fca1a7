"""A plan's kernels, generated, compiled and loaded once for each device."""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

import torch

from ..codegen import geometry as geometries
from ..codegen import preparation as preparations
from ..codegen.geometry import Geometry
from ..codegen.preparation import Preparation
from ..codegen.source import source
from ..formulas.plan import Plan
from . import compiler, driver
from .driver import Function


class Kernels(NamedTuple):
    geometry: Geometry
    preparation: Preparation
    prepare: list[Function]  # one for each of the preparation's sides
    reduce: Function


@lru_cache(maxsize=1024)
def kernels(engine: str, plan: Plan, real_bytes: int, device: torch.device) -> Kernels:
    """The device must be current."""
    gpu = driver.gpu(device)
    geometry = geometries.wmma(plan, real_bytes, gpu) if engine == "wmma" else geometries.direct(plan, real_bytes)
    preparation = preparations.preparation(plan, geometry, real_bytes)
    per_point_source = preparations.source(preparation, plan, geometry, real_bytes)
    with ThreadPoolExecutor(1) as beside:
        per_point = beside.submit(compiler.cubin, per_point_source, gpu.capability, *compiler.PER_POINT)
        per_pair = compiler.cubin(source(plan, geometry, real_bytes), gpu.capability, *compiler.PER_PAIR)
    prepare = [Function(per_point.result(), side.name, preparations.THREADS, 0, device) for side in preparation.sides]
    return Kernels(
        geometry, preparation, prepare, Function(per_pair, "reduce", geometry.threads, geometry.shared_bytes, device)
    )
