"""The launches that divide a problem's points into cells, and order them (kernels/division.cuh, docs/cells.md)."""

from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ...codegen.cuda.arguments import (
    CELLS,
    SAMPLED_COLUMNS,
    SHELLS,
    CellOrder,
    Cells,
    DeliveryArguments,
    DivisionArguments,
)
from ...codegen.cuda.survey import Survey, division_source
from ..devices import Readback
from ..problem import Problem
from ..states import State
from . import cell_choice, driver, sorting
from .driver import Function, packed
from .kernels import load_source
from .sums import row_stride

NODES = CELLS * (SHELLS + 1)  # the shells and the cells

_THREADS = 256
_BLOCK_POINTS = 64  # whose distances a block takes at once
_ROUNDS = 2  # of k-means
_LABEL_BYTES = 16


class _Kernels(NamedTuple):
    move_centres: Function
    label_sample: Function
    chain_centres: Function
    write_keys: Function
    mark_copies: Function
    find_starts: Function
    measure_shells: Function
    deliver: Function


class _Arrays(NamedTuple):
    """A division's arrays: the bytes that each takes for one batch, or their addresses."""

    keys: int  # with their places
    starts: int
    centres: int
    drafts: int
    gaps: int
    extents: int
    labels: int

    @classmethod
    def sizes(cls, entries: int, features: int, real_bytes: int) -> "_Arrays":
        keys, centres = sorting.BYTES * entries, features * CELLS * real_bytes
        gaps, extents = CELLS * CELLS * real_bytes, (2 + CELLS) * NODES * real_bytes
        return cls(keys, 8 * (CELLS + 1), centres, centres, gaps, extents, _LABEL_BYTES * SAMPLED_COLUMNS)


def batch_bytes(features: int, real_bytes: int) -> int:
    """The memory of one batch's division, apart from its points' keys."""
    return sum(_Arrays.sizes(0, features, real_bytes))


class Division:
    """The cells of one set of coordinates. Every launch does nothing unless `verdict`, on the device, is negative.

    It holds no memory until `divide`.
    """

    def __init__(self, verdict: Tensor, survey: Survey, problem: Problem) -> None:
        self.verdict = verdict
        self.is_ordered = False
        self._spec = spec = problem.spec
        with driver.beside_captures():
            self._readback = None if spec.k else Readback(verdict)  # a search waits for the verdict
        self._features = survey.features
        self._first_row = 0 if not spec.k and _rows_are_the_columns(survey, problem) else spec.columns

    @property
    def is_known_futile(self) -> bool:
        """Whether the verdict has already reached the host, and is against cells."""
        with driver.beside_captures():
            verdict = self._readback.peek() if self._readback else None
        return verdict is not None and verdict >= 0

    def _allocate(self) -> None:
        spec, verdict, first_row = self._spec, self.verdict, self._first_row
        self._kernels = _division_kernels(spec.dtype.itemsize, verdict.device)
        entries = first_row + spec.rows
        *offsets, size = _offsets(spec.batches, entries, self._features, spec.dtype.itemsize)
        self._memory = verdict.new_empty(size, dtype=torch.uint8)
        self._arrays = arrays = _Arrays(*(self._memory.data_ptr() + offset for offset in offsets))
        places = arrays.keys + 8 * spec.batches * entries
        self._order = CellOrder(verdict.data_ptr(), arrays.keys, places, arrays.starts, entries, first_row)
        self.order: Any = tuple(self._order)  # packed

    def cells(self, coordinates: Any, order: CellOrder | None = None) -> Cells:
        """The packed record by which kernels read the cells, given the tables of the coordinates."""
        arrays = self._arrays
        record = Cells(order or self._order, coordinates, self._features, arrays.centres, arrays.gaps, arrays.extents)
        return cast(Cells, tuple(packed(record, [])))

    def divide(self, survey: Survey, inputs: dict[str, Any], stream: int) -> None:
        """Finds the centres, sorts the points, and measures the shells. `inputs` are the survey's tables."""
        self._allocate()
        kernels, arrays, spec = self._kernels, self._arrays, self._spec
        count = cell_choice.count(spec)
        arguments = DivisionArguments(self.cells(inputs["coordinates"]), arrays.drafts, arrays.labels, spec.k, count)

        def launch(kernel: Function, blocks: int, own: DivisionArguments = arguments) -> None:
            kernel(blocks, spec.batches, _THREADS, own, stream)

        launch(kernels.move_centres, count)
        for number in range(_ROUNDS):
            launch(kernels.label_sample, SAMPLED_COLUMNS // _BLOCK_POINTS)
            launch(kernels.move_centres, count, arguments._replace(round=1 + number))
        launch(kernels.chain_centres, 1)

        entries = self._order.entries
        spare_memory = self.verdict.new_empty(sorting.BYTES * spec.batches * entries, dtype=torch.uint8)
        spare = spare_memory.data_ptr()
        key_blocks = -(-entries // _BLOCK_POINTS)
        if spec.k:  # a first sort, in the spare memory, brings copies together
            first = self._order._replace(keys=spare, places=spare + 8 * spec.batches * entries)
            lines = survey.tables["lines"].columns
            marking = arguments._replace(
                base=self.cells(inputs["coordinates"], first),
                lines=inputs["lines"][2:4],
                line_size=sum(node.size for node in lines.inputs),
                line_width=lines.width,
                new_keys=arrays.keys,
            )
            launch(kernels.write_keys, key_blocks, marking)
            self._sort(spare, arrays.keys, stream)
            launch(kernels.mark_copies, -(-entries // _THREADS), marking)
        else:
            launch(kernels.write_keys, key_blocks)
        self._sort(arrays.keys, spare, stream)
        launch(kernels.find_starts, 1)
        launch(kernels.measure_shells, CELLS * SHELLS)
        self.is_ordered = True

    def deliver(self, ordered: State, result: State, stream: int) -> None:
        """Writes a state whose rows are in the cells' order to one whose rows are in the caller's."""
        spec = self._spec
        for source, target in zip(ordered, result, strict=True):
            size = source.element_size() // 4
            words = size * source[0, 0].numel()
            strides = (size * row_stride(tensor, spec) for tensor in (source, target))
            arguments = DeliveryArguments(self.order, source, target, words, *strides)
            self._kernels.deliver(-(-spec.rows * words // _THREADS), spec.batches, _THREADS, arguments, stream)

    def _sort(self, keys: int, spare: int, stream: int) -> None:
        order = self._order
        sorting.sort(keys, spare, self._spec.batches, order.entries, self.verdict.device, stream, order.verdict)


@cache
def _division_kernels(real_bytes: int, device: torch.device) -> _Kernels:
    module = load_source(division_source(real_bytes), device)
    return _Kernels(*(Function(module, name) for name in _Kernels._fields))


@lru_cache(maxsize=256)
def _offsets(batches: int, entries: int, features: int, real_bytes: int) -> tuple[int, ...]:
    sizes = _Arrays.sizes(entries, features, real_bytes)
    return tuple(accumulate((driver.aligned(batches * size) for size in sizes), initial=0))


def _rows_are_the_columns(survey: Survey, problem: Problem) -> bool:
    """Whether both sides' coordinates are one tensor, so that one order serves both."""
    _, *sides = survey.lead
    if any(side.op != "variable" for side in sides):
        return False
    rows, columns = (problem.tensors[side.data[0]] for side in sides)
    return (rows.data_ptr(), rows.shape, rows.stride()) == (columns.data_ptr(), columns.shape, columns.stride())
