"""The most memory that a chunk of a problem takes on its device, and the largest chunks that fit a budget."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from ..codegen.cuda.hardware import Gpu
from ..codegen.cuda.preparation import preparation
from ..formulas.analysis.guards import guarded_terms
from ..formulas.analysis.plan import Plan, hoisted, per_pair
from ..formulas.graph import COLUMN, PAIR, PARAMETER, ROW, Node, walk
from ..formulas.reductions import Reduction
from ..formulas.variables import variables
from ..runtime.aten import flagging, tiles
from ..runtime.aten.evaluate import most_values, peak_features
from ..runtime.cuda import search, sums
from ..runtime.cuda.choice import Pass
from ..runtime.cuda.kernels import geometry_of
from ..runtime.devices import has_float64
from ..runtime.problem import Problem

_SIDES = PARAMETER, ROW, COLUMN  # in the order of _Bytes
_PADDING = 128  # points: a side is packed in whole tiles. No chunk is cut smaller
_ROUNDING_BYTES = 2**23  # the allocator's, of large blocks, and the lists of tasks
_CUBLAS_BYTES = 2**25
_STATES = 12  # copies of a row's state: the total so far, the chunk's, and what joining or sorting the two takes
_TILE_VALUES = 24  # for each pair of a tile of the `torch` engine, beyond the formula's: masks, and lists of pairs
_SCANNING_BLOCKS = 2**13  # more than any GPU runs at once

# Larger chunks would gain no speed. They would leave more of the first copy unhidden, and a bar longer at rest.
_MOST_BYTES = 2**29
_MOST_PAIRS = {True: 2**36, False: 2**28}  # by whether kernels take them


class Sizes(NamedTuple):
    batches: int
    rows: int
    columns: int

    @property
    def pairs(self) -> int:
        return self.batches * self.rows * self.columns


class _Bytes(NamedTuple):
    """For each batch, row, column and pair. The pairs take `most` at most."""

    batch: float = 0
    row: float = 0
    column: float = 0
    pair: float = 0
    most: float = float("inf")

    def of(self, sizes: Sizes) -> float:
        rows, columns = (-(-count // _PADDING) * _PADDING for count in sizes[1:])
        points = sizes.batches * (self.batch + rows * self.row + columns * self.column)
        return points + min(sizes.pairs * self.pair, self.most)


def chunk_sizes(
    reduction: Reduction, problem: Problem, offered: Sequence[Pass], gpu: Gpu | None, device: torch.device, budget: int
) -> Sizes:
    """Batches are cut first, since that copies nothing twice; and then the side that takes more."""
    real_bytes, used = problem.dtype.itemsize, variables(*reduction.terms)
    stored = {node: problem.tensors[node.data[0]] for node in used}
    copied = _by_side({node: node.size * tensor.element_size() for node, tensor in stored.items()})
    converted = _by_side({n: n.size * real_bytes for n, tensor in stored.items() if tensor.dtype != problem.dtype})
    state = reduction.width * 16 * (problem.k if reduction.kind == "smallest" else 1)
    always = [copied, copied, converted, _Bytes(row=_STATES * state)]  # one chunk arrives while another is in use
    if reduction.kind == "smallest" and gpu:
        always += _of_search(reduction, problem.k, real_bytes)
    engines = [(_of_kernels(s, real_bytes, gpu),) if gpu else _of_tiles(s, real_bytes, device) for s in offered]
    fixed = 0 if device.type == "cpu" else _ROUNDING_BYTES + (0 if gpu else _CUBLAS_BYTES)

    def needed(sizes: Sizes) -> float:
        return fixed + max(sum(part.of(sizes) for part in (*always, *own)) for own in engines)

    sizes = Sizes(problem.batches, problem.rows, problem.columns)
    while needed(sizes) > budget or copied.of(sizes) > _MOST_BYTES or sizes.pairs > _MOST_PAIRS[bool(gpu)]:
        sides = ["batches"] if sizes.batches > 1 else [s for s in ("columns", "rows") if getattr(sizes, s) > _PADDING]
        if not sides:
            break
        sizes = min((sizes._replace(**{side: -(-getattr(sizes, side) // 2)}) for side in sides), key=needed)
    if needed(sizes) > budget:
        raise ValueError(f"memory={budget:,} is too little: this reduction needs {round(needed(sizes)) + 1:,} bytes")
    return sizes


def _by_side(sizes: dict[Node, int]) -> _Bytes:
    return _Bytes(*(sum(size for n, size in sizes.items() if n.axes == axes) for axes in _SIDES))


def _values(nodes: Iterable[Node]) -> int:
    return sum(node.size for node in nodes)


@lru_cache(maxsize=1024)
def _of_kernels(step: Pass, real_bytes: int, gpu: Gpu) -> _Bytes:
    """The workspace, and a state for each part of the columns."""
    geometry, reduction = geometry_of(step.engine, step.plan, real_bytes, gpu), step.plan.reduction
    outputs = preparation(step.plan, geometry, real_bytes).outputs
    row, column = (sum(each.line_bytes for each in outputs if each.axes == axes) for axes in (ROW, COLUMN))
    if step.row_factor:
        row += real_bytes * _values(walk([step.row_factor]))
    part = geometry.chunks * geometry.chunk * {"sum": 8, "exp_sum": 32, "smallest": 64}[reduction.kind]
    batch = sum(each.line_bytes for each in outputs if each.axes not in (ROW, COLUMN))
    return _Bytes(batch, row + 2 * part, column, part / sums.task_overhead(geometry.chunk, 0))


def _of_search(reduction: Reduction, k: int, real_bytes: int) -> list[_Bytes]:
    """The exact side's tables, each filter's undecided rows, the lists of candidates, and the parts of a scan."""
    tables = _by_side({node: node.size * real_bytes for node in hoisted(guarded_terms(reduction))})
    rows = 3 * real_bytes * _values(node for node in variables(reduction.value) if node.axes == ROW)
    width, spare = reduction.width, 4 * search.SPARE_CANDIDATES
    lists = _Bytes(0, rows + 4 * width * search.least_capacity(k), 0, 4 * width / search.PAIRS_PER_CANDIDATE, spare)
    return [tables, lists, _Bytes(pair=16 * width, most=64 * k * _SCANNING_BLOCKS)]


@lru_cache(maxsize=1024)
def _of_tiles(step: Pass, real_bytes: int, device: torch.device) -> tuple[_Bytes, ...]:
    """On the `torch` engine, as if every node were held at once: the points', a tile's, and a step of the repair's."""
    plan, reduction, on_host = tiles.prepared(step.plan), step.plan.reduction, device.type == "cpu"
    sides = [node for p in plan.products for node in (p.left, p.right, p.row, p.column, p.row_size, p.column_size)]
    points = _by_side({node: 2 * node.size * real_bytes for node in walk([*plan.terms, *plan.estimates, *sides])})
    lists = _TILE_VALUES * (reduction.width if reduction.kind == "smallest" else max(len(plan.products), 1))
    paired = [term for term in plan.terms if term.axes == PAIR]
    summed = 2 * _values([reduction.value, *paired]) + reduction.width / 2  # with the states of the tiles before
    pair = real_bytes * (_values(per_pair(plan.estimates)) + summed + lists)
    parts = [points, _Bytes(pair=pair, most=pair * tiles.largest_tile(plan, on_host)[0])]
    if plan.products and reduction.kind != "smallest":
        parts += _of_flagging(plan, sides, real_bytes, device)
    for term in paired if plan.products or (plan.is_guarded and reduction.kind == "sum") else ():
        pair = real_bytes * _values(walk([term], lambda node: node.axes != PAIR))
        least, most = (pair * tiles.repaired_at_once(term, pairs, on_host) for pairs in (0, _MOST_PAIRS[False]))
        parts += [_Bytes(pair=pair, most=least), _Bytes(pair=pair / tiles.widest((term,)), most=most - least)]
    return tuple(parts)


def _of_flagging(plan: Plan, sides: list[Node], real_bytes: int, device: torch.device) -> list[_Bytes]:
    """The screen's values, and the review's or the float64 products'."""
    tests = flagging.tests_of(plan, real_bytes)
    in_float64 = tests.in_float64 if has_float64(device) else None
    tested = (*tests.screened.roots, *(in_float64.roots if in_float64 else tests.reviewed))
    points = _Bytes(*(2 * real_bytes * peak_features(hoisted(tested), axes) for axes in _SIDES))
    pair = real_bytes * min(_values(per_pair(tested)), 2 * most_values(tested) * tiles.widest(tested))
    parts = [points, _Bytes(pair=pair, most=pair * tiles.largest_tile(plan, device.type == "cpu")[0])]
    return [*parts, _by_side({node: 8 * node.size for node in walk(sides)})] if in_float64 else parts
