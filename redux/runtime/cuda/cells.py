"""Passes over cells (docs/cells.md): the pilot, and what a sum and a search both launch."""

from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...codegen.cuda import preparation
from ...codegen.cuda.arguments import (
    CELLS,
    PILOT_COLUMNS,
    PILOT_UNIT,
    SHELLS,
    BoxArguments,
    CellOrder,
    Interval,
    ItineraryArguments,
    Output,
    PilotArguments,
    Progress,
    Schedule,
    Task,
    Visits,
)
from ...codegen.cuda.survey import Survey
from ...formulas.analysis.plan import Plan, over_cells
from ..backend import Pass
from ..problem import Problem
from . import cell_choice, driver, launches, operands
from .division import NODES, Division
from .driver import Function, packed
from .kernels import (
    Kernels,
    Preparing,
    compile_ahead,
    geometry_of,
    kernels,
    load_both,
    load_preparing,
    prepare_ahead,
    survey_of,
)
from .operands import Extent

_PILOT_ROWS, _PILOT_BATCHES = 128, 64
# What a flagged pair costs a dense pass, in other pairs: a repair, or in a search the later filters for its row.
_SUM_REPAIR_COST, _SEARCH_REPAIR_COST = 192, 256
_ITINERARY_THREADS = 512
_WAVES = 16  # of blocks, if every block of rows has enough columns for all its splits


class _Loaded(NamedTuple):
    survey: Survey
    sampling: Preparing
    surveying: Preparing
    pilot: Function
    boxes: Function
    itinerary: Function


@lru_cache(maxsize=256)
def _loaded(engine: str, plan: Plan, real_bytes: int, device: torch.device) -> _Loaded:
    """Loads a plan's survey. A sum may need both its other kernels, so those are compiled at the same time."""
    gpu = driver.gpu(device)
    own = survey_of(engine, plan, real_bytes, gpu)
    sampled, whole = (preparation.of_tables(tables, real_bytes) for tables in (own.sampled, own.tables))
    with ThreadPoolExecutor() as beside:
        for each in () if plan.reduction.kind == "smallest" else (plan, over_cells(plan)):
            compile_ahead(beside, each, geometry_of(engine, each, real_bytes, gpu), real_bytes, gpu)
        prepare_ahead(beside, whole, real_bytes, gpu)
        module, sampling = load_both(own.source, sampled, real_bytes, device)
    functions = (Function(module, name) for name in ("pilot", "boxes", "itinerary"))
    return _Loaded(own, sampling, load_preparing(whole, real_bytes, device), *functions)


class Attempt:
    """A pass, with a pilot's verdict on whether cells pay, which its `division` holds.

    Passes that are given one `shared` dictionary, and have the same coordinates, share the division.
    """

    def __init__(self, step: Pass, cost: float, problem: Problem, shared: dict[Hashable, Any], stream: int) -> None:
        like = problem.tensors[0]
        self.problem, self.stream, self._step = problem, stream, step
        self.loaded = _loaded(step.engine, step.plan, like.element_size(), like.device)
        lead = self.loaded.survey.lead
        key = Division, lead.row, lead.column
        if key not in shared:
            repair_cost = _SEARCH_REPAIR_COST if problem.spec.k else _SUM_REPAIR_COST
            verdict, _ = _pilot(self.loaded, problem, stream, cost, repair_cost)
            shared[key] = Division(verdict, self.loaded.survey, problem)
        self.division: Division = shared[key]

    @classmethod
    def of(cls, step: Pass, problem: Problem, shared: dict[Hashable, Any], stream: int) -> "Attempt | None":
        """None if the pass cannot take cells, or is too short to try them."""
        cost = cell_choice.trial_cost(step, problem)
        return None if cost is None else cls(step, cost, problem, shared, stream)

    def kernels(self, bounds_above: bool = False) -> Kernels:
        like, plan = self.problem.tensors[0], over_cells(self._step.plan, bounds_above)
        return kernels(self._step.engine, plan, like.element_size(), like.device)

    def order(self) -> Any:
        """Orders the points and fills the boxes, unless that is done. Gives the packed `BoxArguments`."""
        return self._boxed

    @cached_property
    def _boxed(self) -> Any:
        loaded, division, batches = self.loaded, self.division, self.problem.batches
        only_verdict = tuple(packed(CellOrder(division.verdict), []))
        tables, surveyed = operands.prepared(loaded.surveying, self.problem, self.stream, only_verdict)
        if not division.is_ordered:
            division.divide(loaded.survey, tables, self.stream)
        boxes = self.problem.tensors[0].new_empty(batches * 2 * loaded.survey.boxed * NODES)
        self._memory = surveyed, boxes
        arguments = tuple(packed(BoxArguments(division.cells(tables["coordinates"]), tables["bounds"], boxes), []))
        loaded.boxes(CELLS, batches, 32 * SHELLS, arguments, self.stream)
        return arguments


def needed_share(step: Pass, problem: Problem) -> float:
    """The pilot's estimate of the share of the pairs that a pass over cells would visit. This waits for the GPU."""
    like = problem.tensors[0]
    with driver.Current(like.device) as stream:
        loaded = _loaded(step.engine, step.plan, like.element_size(), like.device)
        verdict, whole = _pilot(loaded, problem, stream, cost=1, repair_cost=0)
    return int(verdict) / whole


def _pilot(loaded: _Loaded, problem: Problem, stream: int, cost: float, repair_cost: int) -> tuple[Tensor, int]:
    """Launches the pilot. Returns its verdict, which is negative if cells pay, and a dense pass's time in its unit.

    `cost` is what cells add to a pass, as a share of its time.
    """
    spec = problem.spec
    rows, columns = min(_PILOT_ROWS, spec.rows), min(PILOT_COLUMNS, spec.columns)
    strides = spec.rows // rows, spec.columns // columns
    batches = min(spec.batches, _PILOT_BATCHES)
    whole = batches * rows * PILOT_COLUMNS // PILOT_UNIT
    verdict = problem.tensors[0].new_full((), round(cost * whole), dtype=torch.int32)
    inputs, _memory = operands.prepared(loaded.sampling, problem._replace(reuse=None), stream, extent=Extent(strides))
    tables = inputs["coordinates"], inputs["bounds"], inputs["doubt"]
    loaded.pilot(rows, batches, PILOT_COLUMNS, PilotArguments(*tables, verdict, *strides, columns, repair_cost), stream)
    return verdict, whole


class Tour:
    """An attempt's points in the cells' order, prepared for a kernel over the pairs, with the memory of its tasks.

    The tasks of `turns` passes are kept. `splits` has the least and the most that a block of rows may have in each.
    """

    def __init__(self, attempt: Attempt, kernels: Kernels, turns: int, splits: tuple[int, int]) -> None:
        problem, stream = attempt.problem, attempt.stream
        like, spec = problem.tensors[0], problem.spec
        self.kernels, self.division = kernels, attempt.division
        self._boxed, self._itinerary, self._spec, self._stream = attempt.order(), attempt.loaded.itinerary, spec, stream
        self._layout = layout = _lay_out(kernels, spec.batches, spec.rows, turns, *splits)
        self.splits = layout.splits
        self.words = words = like.new_empty(layout.size, dtype=torch.int32)
        floors = like.new_empty(2 * spec.batches * spec.rows)
        self._tasks, self._intervals, cells, needs, slots = (words.data_ptr() + 4 * at for at in layout.offsets)
        sizes = layout.slots, layout.slots_per_processor, layout.block_rows, spec.columns
        visits = Visits(cells, needs, floors, slots, *sizes)
        self._visits: Any = tuple(packed(visits, []))
        extent = Extent(visiting_lines=layout.slots * layout.block_rows)
        self.inputs, memory = operands.prepared(self.kernels.preparing, problem, stream, self.division.order, extent)
        self._preparation = self.inputs.pop("preparation")
        self._memory = floors, memory

    def plan(self, turn: int, before: Progress, after: Progress, **others: Any) -> None:
        """Writes the tasks of one pass. `others` are further fields of `ItineraryArguments`."""
        layout = self._layout
        arrays = self._boxed, self._visits, self._tasks, self._intervals
        arguments = ItineraryArguments(*arrays, layout.splits, layout.turns, turn, before, after, **others)
        self._itinerary(layout.row_blocks, self._spec.batches, _ITINERARY_THREADS, arguments, self._stream)

    def schedule(self, output: Output, turn: int | None = None) -> Schedule:
        """The tasks of one turn, or else those of all."""
        layout, spec = self._layout, self._spec
        count = layout.row_blocks * layout.splits
        tasks = self._tasks + 4 * len(Task._fields) * count * (turn or 0)
        own = count * (layout.turns if turn is None else 1)
        return Schedule(tasks, self._intervals, own, spec.batches, spec.rows, output, count * layout.turns)

    def reduce(self, arguments: tuple[Any, ...]) -> None:
        """Launches the kernel over the pairs, with what a dense one would take."""
        self.kernels.reduce(*self._layout.grid, (arguments, self._visits, self._preparation), self._stream)


class _Layout(NamedTuple):
    grid: tuple[int, int, int]
    block_rows: int
    row_blocks: int
    splits: int
    turns: int
    slots: int
    slots_per_processor: int
    offsets: tuple[int, ...]  # in words of 32 bits: of the tasks, the intervals, and the arrays of `Visits`
    size: int


@lru_cache(maxsize=256)
def _lay_out(own: Kernels, batches: int, rows: int, turns: int, least_splits: int, most_splits: int) -> _Layout:
    threads, block_rows = launches.block(own, rows)
    row_blocks = -(-rows // block_rows)
    concurrent = own.reduce.concurrent_blocks(threads)
    blocks = batches * row_blocks * own.geometry.block_chunks
    splits = min(max(-(-_WAVES * concurrent // blocks), least_splits), most_splits)
    slots = min(concurrent, blocks * splits)
    lists = batches * turns * row_blocks
    intervals = lists * 2 * (CELLS + splits)
    sizes = lists * splits * len(Task._fields), intervals * len(Interval._fields), intervals, 2 * batches * rows, slots
    offsets = tuple(sum(sizes[:n]) for n in range(len(sizes)))
    grid = launches.grid(own, batches * row_blocks * splits, threads)
    per_processor = concurrent // own.reduce.processors
    return _Layout(grid, block_rows, row_blocks, splits, turns, slots, per_processor, offsets, sum(sizes))
