"""The `Backend` of generated vector code. It has one engine, and leaves wide matrix products to `torch`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...codegen.cpu.layout import Lanes, Layout, layout
from ...codegen.cpu.processor import Processor
from ...formulas.analysis.plan import Plan, exactly, listing_pairs
from ...formulas.reductions import Reduction
from .. import states
from ..aten.backend import AtenBackend
from ..backend import Backend, Listing, Memory, Pass, Skipping
from ..problem import Options, Problem, Spec
from ..sparsity import BlockCSR
from ..states import State
from . import choice, footprint, lists, ordering, probes
from .compiler import host
from .hoisting import hoist
from .launch import Launched, launch
from .schedule import has_few_rows, of_columns, schedule, takes_columns
from .tree import tree

_PILOTS = 8  # packets of rows from which a walk's work is estimated
_ATEN = AtenBackend(torch.device("cpu"))


class _Attempt(NamedTuple):
    """A problem with its points ordered and its tree built."""

    layout: Layout
    inputs: list[Tensor]
    tree: dict[str, Tensor | int]
    share: float  # of the pairs, that a walk would visit


@dataclass(frozen=True)
class CpuBackend(Backend):
    processor: Processor

    engines = ("simd",)
    general_engine = "simd"
    most_streamed_pairs = 2**32

    @classmethod
    def on(cls, device: torch.device, engine: str) -> Self | None:
        if device.type == "cpu" or (device.type == "meta" and engine != "auto"):
            return cls(host())
        if engine != "auto":
            raise ValueError(f"engine={engine!r} runs on the CPU, and the data is on {device}: move it, or use 'auto'")
        return None

    def passes(self, reduction: Reduction, spec: Spec, options: Options) -> tuple[Pass, ...]:
        step = choice.step(reduction, spec, options, self.processor)
        walks = choice.may_walk(spec) and not choice.obstacle(step, spec, options)
        return (step._replace(skipping=exactly(reduction)) if walks else step,)

    def takes_whole(self, reduction: Reduction, spec: Spec, options: Options) -> bool:
        return choice.step(reduction, spec, options, self.processor).engine == "simd"

    def skipping(self, reduction: Reduction, problem: Problem, options: Options) -> Skipping:
        (step,) = self.passes(reduction, problem.spec, options)
        if obstacle := choice.obstacle(step, problem.spec, options):
            return Skipping(obstacle)
        csr = problem.host_csr()
        plan, pairs = step.skipping, problem.spec.pairs_within(csr)
        if not plan or not choice.ordering_pays(plan, problem.spec, pairs):
            return Skipping(None)
        most_share = choice.most_share(step, problem.spec)
        if problem.tensors[0].is_meta:
            return Skipping(None, most_share)
        share = self._attempt(plan, problem, csr).share if self._may_gain(plan, problem, pairs) else 1
        return Skipping(None, most_share, share)

    def run(self, passes: tuple[Pass, ...], problem: Problem, csr: BlockCSR | None) -> State:
        (step,), spec = passes, problem.spec
        if step.skipping and (walk := self._walk(step, step.skipping, problem, csr)):
            return states.merge(step.plan.reduction, walk().output)
        if step.engine != "simd":
            return _ATEN.run(passes, problem, csr)
        found = self._dense_layout(step.plan, spec, csr)
        inputs, pairs = hoist(found.inputs, problem, self.processor), spec.pairs_within(csr)
        if found.lanes_hold == "columns":
            tasks, repeated = of_columns(spec, found.type.lanes)
            output, _ = launch(found, self.processor, spec, inputs, tasks, pairs)
            return states.merge(step.plan.reduction, tuple(each[repeated:] for each in output), is_ordered=False)
        output, _ = launch(found, self.processor, spec, inputs, schedule(spec, csr, found.type.lanes), pairs)
        return states.merge(step.plan.reduction, output)

    def listing(self, reduction: Reduction, problem: Problem, options: Options) -> Listing | None:
        spec, csr = problem.spec._replace(k=1), problem.csr()
        plan = listing_pairs(reduction)
        (step,) = self.passes(Reduction("smallest", reduction.value), spec, options)
        if step.engine != "simd" or choice.step(reduction, spec, options, self.processor).engine != "simd":
            return None
        may_walk = step.skipping and not choice.obstacle(step._replace(plan=plan), spec, options)
        walk = self._walk(step, plan, problem._replace(spec=spec), csr) if may_walk else None
        run = walk or self._over_all_pairs(plan, problem, spec, csr)

        def fill(entries: Tensor, starts: Tensor) -> None:
            run(lists=(entries, starts))

        return Listing(run().output[0][0], fill, partial(lists.sort, self.processor) if walk else None)

    def footprint(self, reduction: Reduction, spec: Spec, options: Options) -> list[list[Memory]]:
        (step,) = self.passes(reduction.ranked, spec, options)
        bounds = [] if step.engine == "simd" else _ATEN.footprint(reduction, spec, options)
        if step.engine == "simd" or step.skipping:  # a walk is vector code, whichever engine it would replace
            found = self._dense_layout(step.skipping or step.plan, spec, None)
            bounds.append(footprint.of_layout(found, spec, walks=step.skipping is not None))
        return bounds

    def _layout(self, plan: Plan, spec: Spec, lanes: Lanes) -> Layout:
        spares_memory = choice.has_large_expansions(plan.reduction, spec)
        may_filter = lanes in ("rows", "walking rows") and choice.filter_pays(spec, self.processor)
        is_sorted = choice.sorted_list_pays(spec, self.processor)
        return layout(plan, spec.dtype.itemsize, self.processor, lanes, is_sorted, may_filter, spares_memory)

    def _dense_layout(self, plan: Plan, spec: Spec, csr: BlockCSR | None) -> Layout:
        """The layout of a pass without a walk: its lanes are rows, fewer rows, or columns, whichever fills them."""
        found = self._layout(plan, spec, "few rows")
        if not has_few_rows(spec, csr, found.type.lanes):
            return self._layout(plan, spec, "rows")
        return self._layout(plan, spec, "columns") if takes_columns(spec, found) else found

    def _over_all_pairs(
        self, plan: Plan, problem: Problem, spec: Spec, csr: BlockCSR | None
    ) -> Callable[..., Launched]:
        """Returns a function that launches a listing without a walk. Its lanes are rows, and its columns one split."""
        found = self._dense_layout(plan, spec._replace(is_sparse=True), csr)  # a pattern's lanes are never columns
        tasks = schedule(spec, csr, found.type.lanes, may_split=False)
        inputs = hoist(found.inputs, problem, self.processor)
        return partial(launch, found, self.processor, spec, inputs, tasks, spec.pairs_within(csr))

    def _walk(self, step: Pass, plan: Plan, problem: Problem, csr: BlockCSR | None) -> Callable[..., Launched] | None:
        """Returns a function that launches this plan's walk in place of the pass; None if the pass is faster."""
        spec = problem.spec
        pairs = spec.pairs_within(csr)
        if not choice.ordering_pays(plan, spec, pairs):
            return None
        with torch.no_grad():
            if not self._may_gain(plan, problem, pairs):
                return None
            found, inputs, boxes, share = self._attempt(plan, problem, csr)
            if share > choice.most_share(step, spec):
                return None
            tasks = schedule(spec, csr, found.type.lanes, may_split=False)
            return partial(launch, found, self.processor, spec, inputs, tasks, pairs, boxes)

    def _may_gain(self, plan: Plan, problem: Problem, pairs: int) -> bool:
        """The pilot judges better than a probe, so it alone decides where it costs next to nothing."""
        is_cheap = choice.ordering_is_cheap(plan, problem.spec, pairs)
        return is_cheap or probes.may_gain(plan.reduction, problem, self.processor)

    def _attempt(self, plan: Plan, problem: Problem, csr: BlockCSR | None) -> _Attempt:
        """Orders the points and builds the tree. A pilot then walks it with a sample of the first batch's packets."""
        spec = problem.spec
        found = self._layout(plan, spec, "walking rows")
        cached = problem.reuse.cached if problem.reuse else {}  # the steps of a solve share their order
        tables = found.shells.tables if found.shells else ()
        nodes = tuple(node for node in found.inputs if node not in tables)
        known = dict(zip(nodes, hoist(nodes, problem, self.processor), strict=True))
        if found not in cached:
            cached[found] = ordering.order(found, known, self.processor, problem, csr)
        known.update(zip(tables, cached[found].tables, strict=True))
        inputs, boxes = tree(found, self.processor, [known[node] for node in found.inputs], cached[found])
        whole = schedule(spec, csr, found.type.lanes, may_split=False)
        step = -(-len(whole.tasks) // _PILOTS)
        sample = whole._replace(tasks=whole.tasks[step // 2 :: step].contiguous())
        first_rows = sample.tasks[:, 0]
        columns = int(csr.lengths[csr.band_of(first_rows.long())].sum()) if csr else len(first_rows) * spec.columns
        pairs = columns * found.type.lanes
        _, visited = launch(found, self.processor, spec._replace(batches=1), inputs, sample, pairs, boxes)
        return _Attempt(found, inputs, boxes, min(visited * found.leaf / max(columns, 1), 1))
