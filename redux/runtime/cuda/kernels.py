"""A plan's kernels, generated, compiled and loaded once for each device."""

from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache

import torch

from ...codegen.cuda import geometry as geometries
from ...codegen.cuda import preparation as preparations
from ...codegen.cuda import shapes
from ...codegen.cuda.bounded import bounded
from ...codegen.cuda.geometry import MOST_ROWS, Geometry
from ...codegen.cuda.hardware import Gpu
from ...codegen.cuda.preparation import Preparation
from ...codegen.cuda.preparation_source import preparation_source
from ...codegen.cuda.source import SCHEDULE, merge_source, source
from ...codegen.cuda.survey import Survey, survey
from ...codegen.cuda.tiling import Tiling
from ...codegen.cuda.two_phase import two_phase
from ...formulas.analysis.plan import Plan
from . import compiler, driver
from .driver import Function, Module


@dataclass(frozen=True, eq=False)
class Preparing:
    """The kernels that run before the pairs."""

    preparation: Preparation
    sample: list[Function]  # one for each of the preparation's levels
    prepare: Function


@dataclass(frozen=True, eq=False)
class Kernels:
    """A plan's kernel over the pairs, `reduce`, with those that run before and after it."""

    plan: Plan
    geometry: Geometry
    preparing: Preparing
    reduce: Function
    retake: Function | None  # takes again the rows of a wide sum that have cancelled most
    module: Module  # of `reduce`

    @cached_property
    def riders(self) -> list["Kernels"]:
        """The same kernels, as each of the plan's riders sees them."""
        tilings = self.geometry.riders if isinstance(self.geometry, Tiling) else ()
        both = zip(self.plan.riders, tilings, strict=True)
        return [replace(self, plan=plan, geometry=tiling, retake=None) for plan, tiling in both]


@lru_cache(maxsize=1024)
def kernels(engine: str, plan: Plan, real_bytes: int, device: torch.device, most_rows: int = MOST_ROWS) -> Kernels:
    return load(plan, geometry_of(engine, plan, real_bytes, driver.gpu(device), most_rows), real_bytes, device)


def survey_of(engine: str, plan: Plan, real_bytes: int, gpu: Gpu) -> Survey:
    return survey(plan, shapes.choose(engine, plan, real_bytes, gpu).accuracy, real_bytes)


def geometry_of(engine: str, plan: Plan, real_bytes: int, gpu: Gpu, most_rows: int = MOST_ROWS) -> Geometry:
    """The shape of the kernel that runs a plan on an engine, or of the kernel "rank" or "confirm"."""
    if plan.has_heaps and (short := geometries.short_search(plan, real_bytes)):
        return short
    if plan.is_bounded and (both := bounded(plan, gpu, most_rows)):
        return both
    if plan.lists_pairs:
        return geometries.direct(plan, real_bytes, most_rows)
    if engine == "direct" or (engine == "fma" and not plan.tiled):
        alone = geometries.direct(plan, real_bytes, most_rows)
        shared = two_phase(plan, real_bytes, gpu, alone.chunks, most_rows)
        return shared if shared and (shared.is_worthwhile or engine == "fma") else alone
    if engine in ("rank", "confirm"):
        return geometries.ranking(engine, plan, real_bytes)
    return shapes.choose(engine, plan, real_bytes, gpu)


def load(plan: Plan, geometry: Geometry, real_bytes: int, device: torch.device) -> Kernels:
    preparation = preparations.preparation(plan, geometry, real_bytes)
    module, preparing = load_both(source(plan, geometry, real_bytes), preparation, real_bytes, device)
    reduce = Function(module, "reduce", geometry.shared_bytes)
    retake = Function(module, "retake") if isinstance(geometry, Tiling) and geometry.retakes else None
    return Kernels(plan, geometry, preparing, reduce, retake, module)


def load_both(text: str, preparation: Preparation, real_bytes: int, device: torch.device) -> tuple[Module, Preparing]:
    """Compiles a source that evaluates pairs, and at the same time the preparation of its operands."""
    capability = driver.gpu(device).capability
    with ThreadPoolExecutor(1) as beside:
        per_point = beside.submit(_compiled, preparation, real_bytes, capability)
        per_pair = compiler.cubin(text, capability, *compiler.PER_PAIR)
    return Module(per_pair, device), _preparing(preparation, per_point.result(), device)


def compile_ahead(pool: Executor, plan: Plan, geometry: Geometry, real_bytes: int, gpu: Gpu) -> None:
    """Starts to put what `load` will need in the cache on disk. Loading is left to the thread that launches."""
    pool.submit(compiler.cubin, source(plan, geometry, real_bytes), gpu.capability, *compiler.PER_PAIR)
    prepare_ahead(pool, preparations.preparation(plan, geometry, real_bytes), real_bytes, gpu)


def prepare_ahead(pool: Executor, preparation: Preparation, real_bytes: int, gpu: Gpu) -> None:
    """As `compile_ahead`, for `load_preparing`."""
    pool.submit(_compiled, preparation, real_bytes, gpu.capability)


@lru_cache(maxsize=256)
def refreshing(whole: Preparing, changed: int, real_bytes: int, device: torch.device) -> Preparing:
    """Kernels for a workspace that `whole` has already filled: they prepare only what variable `changed` enters."""
    return load_preparing(preparations.refreshing(whole.preparation, changed), real_bytes, device)


def load_preparing(preparation: Preparation, real_bytes: int, device: torch.device) -> Preparing:
    return _preparing(preparation, _compiled(preparation, real_bytes, driver.gpu(device).capability), device)


def load_source(text: str, device: torch.device) -> Module:
    """Compiles and loads kernels that depend on no formula. The caller keeps them."""
    return Module(compiler.cubin(text, driver.gpu(device).capability), device)


@cache
def scheduling(device: torch.device) -> Function:
    """The kernel that writes the tasks of a dense launch."""
    return Function(load_source(SCHEDULE, device), "schedule")


@cache
def merging(real_bytes: int, device: torch.device) -> Function:
    """The kernel that merges the splits of a sum."""
    return Function(load_source(merge_source(real_bytes), device), "merge")


def _compiled(preparation: Preparation, real_bytes: int, capability: int) -> bytes:
    return compiler.cubin(preparation_source(preparation, real_bytes), capability)


def _preparing(preparation: Preparation, cubin: bytes, device: torch.device) -> Preparing:
    module = Module(cubin, device)
    sample = [Function(module, f"sample{n}") for n in range(len(preparation.levels))]
    return Preparing(preparation, sample, Function(module, "prepare"))
