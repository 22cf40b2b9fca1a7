"""The `Backend` of generated CUDA kernels."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ...codegen.cuda.bounded import bounded
from ...codegen.cuda.geometry import MOST_ROWS, Geometry
from ...codegen.cuda.hardware import Gpu
from ...codegen.cuda.walk import walk
from ...formulas.analysis.plan import FEW_FEATURES, Plan, exactly, listing_pairs, with_bounded_form
from ...formulas.reductions import Reduction
from ..aten.evaluate import hoist
from ..aten.primitives import strong_mul
from ..backend import Backend, Listing, Memory, Pass, Skipping
from ..devices import is_capturing
from ..problem import Options, Problem, Spec
from ..sparsity import BlockCSR
from ..states import State
from . import (
    availability,
    cascade,
    cell_choice,
    cell_sums,
    cells,
    choice,
    driver,
    footprint,
    lists,
    scripts,
    search,
    skipping_choice,
    sums,
)
from .kernels import geometry_of, kernels
from .skipping import Attempt

# Each thread of `direct` takes a single row under bands of fewer rows than this, and for few rows with many pairs.
_LOW_BAND = 1024
_FEW_ROWS, _LONG_PAIRS = 96, 2**24
_SMALL_BLOCK = 1024  # pairs: `direct` takes so many in less time than a tiled engine starts a task
_BOUNDED_PAIRS = 2**30  # a sum of fewer gains less from its bounded form than the launch for its centre costs
_USUAL_PAIRS = 32  # a list is priced as a search for this many neighbours
_SEARCHES_SECONDS = 3e-3  # what the launches and the waits cost when a sum and searches list the pairs


@dataclass(frozen=True)
class CudaBackend(Backend):
    gpu: Gpu  # a description is enough for all but `run`

    engines = ("wgmma", "mma", "wmma", "fma", "direct")
    general_engine = "direct"
    most_streamed_pairs = 2**36

    @classmethod
    def on(cls, device: torch.device, engine: str) -> Self | None:
        gpu = availability.target(device, engine)
        return cls(gpu) if gpu else None

    def passes(self, reduction: Reduction, spec: Spec, options: Options) -> tuple[Pass, ...]:
        offered = self._offered(reduction, spec, options)
        passes = cascade.filters(offered, spec, options) if reduction.kind == "smallest" else offered
        if not skipping_choice.may_skip(reduction, spec, options):
            return _with_cells(passes, spec, options)
        return passes[0]._replace(skipping=exactly(reduction)), *passes[1:]

    def takes_whole(self, reduction: Reduction, spec: Spec, options: Options) -> bool:
        first, *others = self.passes(reduction, spec, options)
        if others or first.engine != "direct" or first.row_factor:
            return False
        walked = [walk(first.skipping, spec.dtype.itemsize)] if first.skipping else []
        return all(geometry.chunks == 1 for geometry in (self.geometry(first, spec, None), *walked))

    def carries(self, reduction: Reduction, spec: Spec, options: Options) -> bool:
        return bool(self._offered(reduction, spec, options)[0].parts)

    def reads_halves(self, reduction: Reduction, spec: Spec, options: Options) -> bool:
        passes = self.passes(reduction, spec, options)
        return all(step.plan.products and step.plan.precision.is_half and not step.row_factor for step in passes)

    def skipping(self, reduction: Reduction, problem: Problem, options: Options) -> Skipping:
        passes = self.passes(reduction, problem.spec, options)
        if obstacle := skipping_choice.obstacle(reduction, problem.spec, options):
            is_long = any(product.features > FEW_FEATURES for product in passes[0].plan.products)
            return _skipping_by_cells(passes[0], problem, options) if is_long else Skipping(obstacle)
        most_share = skipping_choice.most_share(passes, problem.spec, problem.host_csr())
        attempt = None if problem.tensors[0].is_meta else _attempt(passes, problem, problem.csr())
        return Skipping(None, most_share, attempt.share() if attempt else None)

    def _offered(self, reduction: Reduction, spec: Spec, options: Options) -> tuple[Pass, ...]:
        """The passes of choice.py, but for tiny blocks and bounded forms. cascade.py may yet drop a search's."""
        is_automatic = options.engine == "auto"
        is_small = 0 < spec.band[0] * spec.band[1] <= _SMALL_BLOCK and is_automatic and options.precision == "accurate"
        options = options._replace(engine="direct") if is_small else options
        found = choice.passes(reduction, spec.dtype.itemsize, self.gpu, options, spec.halves, spec.types)
        if is_small:
            return (found[0]._replace(reason="the pattern's blocks are too small to fill tiles"),)
        if spec.pairs >= _BOUNDED_PAIRS and is_automatic and spec.dtype.itemsize == 4 and not spec.is_sparse:
            return tuple(_with_bounded_form(step, self.gpu) for step in found)
        return found

    def listing(self, reduction: Reduction, problem: Problem, options: Options) -> Listing | None:
        spec, csr = problem.spec, problem.csr()
        plan = listing_pairs(reduction)
        as_search = spec._replace(k=_USUAL_PAIRS)
        passes = self.passes(Reduction("smallest", reduction.value), as_search, options)
        most_share = skipping_choice.most_share(passes, as_search, csr)
        may_walk = most_share and not skipping_choice.obstacle(reduction, spec, options)
        if may_walk and (walked := lists.by_walk(Attempt(plan, most_share, problem, csr), problem)):
            return walked
        counting = self._offered(Reduction("sum", reduction.value), spec._replace(types=()), options)[0]
        is_automatic = options.engine == "auto" and options.precision == "accurate"
        if counting.engine != "direct" and not (is_automatic and _is_brief(plan, spec, csr)):
            return None
        most_rows = _most_rows(counting._replace(engine="direct"), spec, csr)
        loaded = kernels("direct", plan, spec.dtype.itemsize, problem.tensors[0].device, most_rows)
        return lists.by_direct(loaded, problem, csr)

    def run(self, passes: tuple[Pass, ...], problem: Problem, csr: BlockCSR | None) -> State:
        is_search = passes[0].plan.reduction.kind == "smallest"
        attempt = passes[0].skipping and _attempt(passes, problem, csr)
        if attempt:
            walked, over_budget = attempt.walk(), attempt.over_budget
            del attempt  # the passes may take its memory
            if not is_search and csr is None:
                # Such a sum never waits for the GPU. The passes are launched too, and find no work if the walk did.
                dense = _sum(passes, problem, None, over_budget)
                has_walked = over_budget < 0
                return tuple(torch.where(has_walked, *both) for both in zip(walked, dense, strict=True))
            if int(over_budget) < 0:
                return walked
            del walked
        return _search(passes, problem, csr) if is_search else _sum(passes, problem, csr)

    def footprint(self, reduction: Reduction, spec: Spec, options: Options) -> list[list[Memory]]:
        real_bytes = spec.dtype.itemsize
        shared = footprint.of_search(reduction, spec.k, real_bytes) if reduction.kind == "smallest" else []
        offered = self._offered(reduction.ranked, spec, options)
        if skipping_choice.may_skip(reduction.ranked, spec, options):
            shared.append(footprint.of_walk(reduction.ranked, real_bytes))
        held = [footprint.of_pass(step, real_bytes, self.gpu) for step in offered]
        if offered[0].engine == "bytes":  # it shares the levels with the exact filter after it
            held[0] = held[0] + held[1]
        for step in _with_cells(offered, spec, options):
            if step.may_take_cells and cell_choice.cost(step.plan, spec) is not None:
                held.append([footprint.of_cells(step, spec.k, real_bytes, self.gpu)])
        return [[*shared, *own] for own in held]

    def geometry(self, step: Pass, spec: Spec, csr: BlockCSR | None) -> Geometry:
        kernel = "rank" if step.engine == cascade.SCAN else step.engine
        return geometry_of(kernel, step.plan, spec.dtype.itemsize, self.gpu, _most_rows(step, spec, csr))


def _with_bounded_form(step: Pass, gpu: Gpu) -> Pass:
    is_direct_sum = step.engine == "direct" and step.plan.reduction.kind == "sum"
    return step._replace(plan=with_bounded_form(step.plan)) if is_direct_sum and bounded(step.plan, gpu) else step


def _is_brief(plan: Plan, spec: Spec, csr: BlockCSR | None) -> bool:
    """Whether two passes on `direct` list a mask's pairs before a sum and searches on tiles would."""
    return 2 * spec.pairs_within(csr) * skipping_choice.pair_seconds(plan) <= _SEARCHES_SECONDS


def _with_cells(passes: tuple[Pass, ...], spec: Spec, options: Options) -> tuple[Pass, ...]:
    """The passes, with `may_take_cells` set on those that nothing bars from cells."""
    if spec.pairs < cell_choice.LEAST_PAIRS:
        return passes
    if passes[0].parts:
        return (passes[0]._replace(parts=_with_cells(passes[0].parts, spec, options)),)
    return tuple(step._replace(may_take_cells=not cell_choice.obstacle(step, spec, options)) for step in passes)


def _skipping_by_cells(step: Pass, problem: Problem, options: Options) -> Skipping:
    if obstacle := cell_choice.obstacle(step, problem.spec, options):
        return Skipping(obstacle)
    cost = cell_choice.trial_cost(step, problem)
    if cost is None:
        return Skipping(None, by_cells=True)
    share = None if problem.tensors[0].is_meta else cells.needed_share(step, problem)
    return Skipping(None, max(1 - cost, 0), share, by_cells=True)


def _attempt(passes: tuple[Pass, ...], problem: Problem, csr: BlockCSR | None) -> Attempt | None:
    """Orders the points, if that may pay. The host reads a search's verdict, which it cannot in a capture."""
    plan, most_share = passes[0].skipping, skipping_choice.most_share(passes, problem.spec, csr)
    if plan is None or not most_share:
        return None
    if plan.reduction.kind == "smallest" and is_capturing(problem.tensors[0].device):
        return None
    return Attempt(plan, most_share, problem, csr)


def _search(passes: tuple[Pass, ...], problem: Problem, csr: BlockCSR | None) -> State:
    first = passes[0]
    reduction = first.plan.reduction
    if first.engine == "direct":
        return _run_pass(first, problem, csr)
    if csr is None:
        return search.run(reduction, () if first.engine == cascade.SCAN else passes, problem)
    return search.within(passes, problem, csr) or _run_pass(cascade.unfiltered(reduction, problem.spec), problem, csr)


def _sum(passes: tuple[Pass, ...], problem: Problem, csr: BlockCSR | None, over_budget: Tensor | None = None) -> State:
    divisions = problem.reuse.cached if problem.reuse else {}  # the passes share them, as do the steps of a solve

    def run(step: Pass) -> State:
        may_take_cells = any(own.may_take_cells for own in step.parts or [step])
        state = _over_cells(step, problem, divisions) if may_take_cells else None
        return _with_row_factor(step, problem, state or _run_pass(step, problem, csr, over_budget))

    state = run(passes[0])
    for other in passes[1:]:
        state[0].add_(run(other)[0])
    return state


def _over_cells(step: Pass, problem: Problem, divisions: dict[Hashable, Any]) -> State | None:
    """A sum never waits for its pilot. Unless that has declined by then, it is launched both ways, and one is idle.

    Over cells a carrier and its riders have a pass each, since each has its own bounds and floors.
    """
    parts = step.parts or (step,)
    with driver.Current(problem.tensors[0].device) as stream:
        attempts = [*filter(None, (cells.Attempt.of(own, problem, divisions, stream) for own in parts))]
        if not attempts:
            return None
        division = attempts[0].division
        if [own.division for own in attempts] != [division] * len(parts):  # no one verdict serves them all
            return (torch.cat([_sum((own,), problem, None)[0] for own in parts], -1),)
        state = _run_pass(step, problem, None, division.verdict)
        if not division.is_known_futile:
            shares = state[0].split([own.plan.reduction.width for own in parts], -1)
            for attempt, share in zip(attempts, shares, strict=True):
                cell_sums.overwrite((share, *state[1:]), attempt)
        return state


def _run_pass(step: Pass, problem: Problem, csr: BlockCSR | None, over_budget: Tensor | None = None) -> State:
    spec, device = problem.spec, problem.tensors[0].device
    loaded = kernels(step.engine, step.plan, spec.dtype.itemsize, device, _most_rows(step, spec, csr))
    is_small = over_budget is None and problem.reuse is None and spec.pairs_within(csr) <= scripts.MOST_PAIRS
    if is_small and not spec.k and not step.parts and (state := scripts.run(loaded, problem, csr)):
        return state
    return sums.run(loaded, problem, csr, over_budget)


def _with_row_factor(step: Pass, problem: Problem, state: State) -> State:
    if step.row_factor is None:
        return state
    with torch.no_grad():
        multiply = strong_mul if step.has_strong_zero else torch.mul
        return (multiply(state[0], hoist((step.row_factor,), problem.tensors)[step.row_factor]),)


def _most_rows(step: Pass, spec: Spec, csr: BlockCSR | None) -> int:
    """Most rows per thread: 1 for short sparse blocks or for long work on few rows, so that few threads idle."""
    is_low = csr.typical_height < _LOW_BAND if csr else spec.rows <= _FEW_ROWS and spec.pairs >= _LONG_PAIRS
    return 1 if is_low and step.engine == "direct" else MOST_ROWS
