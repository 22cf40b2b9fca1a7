"""Skipping on a GPU: the launches that order the points, box the columns and walk the tree (docs/skipping.md)."""

from functools import lru_cache
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ...codegen.cuda.arguments import Ordered, Output, Tree, WalkArguments
from ...codegen.cuda.walk import Walk, walk
from ...formulas.analysis.plan import Plan
from ..problem import Problem
from ..sparsity import BlockCSR
from ..states import State
from ..tasks import sparse_schedule
from . import driver, operands, sorting, sums
from .block_keys import within_blocks
from .driver import Function, packed
from .kernels import Kernels, load

_PILOTS = 256  # packets of rows from which the walk's work is estimated
_THREADS = 256
_KEYS_PER_THREAD = 4
_LEVELS = 9  # one launch of `enclose` builds this many levels of the tree
_SAMPLED = _PILOTS * 32  # the leaves that the pilot tests
_NO_OUTPUT = Output(0, 0, 0)


class _Loaded(NamedTuple):
    kernels: Kernels
    geometry: Walk
    keys: Function
    leaves: Function
    enclose: Function
    pilot: Function


@lru_cache(maxsize=256)
def _loaded(plan: Plan, real_bytes: int, is_sparse: bool, device: torch.device) -> _Loaded:
    geometry = walk(plan, real_bytes, is_sparse)
    kernels = load(plan, geometry, real_bytes, device)
    keys, leaves, enclose = (Function(kernels.module, name) for name in ("keys", "leaves", "enclose"))
    return _Loaded(kernels, geometry, keys, leaves, enclose, Function(kernels.module, "pilot", geometry.shared_bytes))


class _Workspace(NamedTuple):
    """The layout of an attempt's memory, in bytes. It starts with the keys and their order."""

    sizes: tuple[int, ...]  # the fields of `Tree` that precede its arrays
    offsets: tuple[int, ...]  # of the arrays of `Tree`, in the order of its fields
    spare: int  # the offset of the sort's scratch memory, over which the lines and the boxes are then written
    size: int

    def tree(self, address: int) -> Tree:
        return Tree(*self.sizes, *[address + offset for offset in self.offsets])


@lru_cache(maxsize=256)
def _lay_out(batches: int, rows: int, columns: int, leaf: int, line_bytes: int) -> _Workspace:
    leaves, points = -(-columns // leaf), batches * (rows + columns)
    depth = (leaves - 1).bit_length()
    nodes = batches * (2 << depth)
    lines = driver.aligned(sorting.BYTES * points)
    boxes = lines + batches * leaves * leaf * line_bytes
    lowest_columns = boxes + nodes * 2 * line_bytes
    size = max(lowest_columns + 4 * nodes, lines + sorting.BYTES * points)
    return _Workspace((rows, columns, leaves, depth), (0, 8 * points, lines, boxes, lowest_columns), lines, size)


class Attempt:
    """A problem with its points ordered and its tree built, and a pilot's verdict on whether the walk pays.

    `over_budget`, on the device, counts the sampled leaves that the pilot needed, less those that `most_share` allows.
    The walk runs only if it is negative. Nothing here waits for the GPU.
    """

    def __init__(self, plan: Plan, most_share: float, problem: Problem, csr: BlockCSR | None) -> None:
        like, spec = problem.tensors[0], problem.spec
        self._problem = problem
        self._loaded = loaded = _loaded(plan, like.element_size(), csr is not None, like.device)
        self._budget = round(most_share * _SAMPLED)
        tasks, intervals, _ = csr.derived(sparse_schedule, 32, 1) if csr else (None, None, 1)
        self._packets = -(-spec.rows // 32) if tasks is None else len(tasks)
        self._shared_bytes = loaded.geometry.launch_bytes(spec.k)
        self.over_budget = like.new_empty((), dtype=torch.int32)

        line_bytes = loaded.geometry.exact.columns.width * like.element_size()
        workspace = _lay_out(spec.batches, spec.rows, spec.columns, loaded.geometry.columns, line_bytes)
        cached = problem.reuse.cached if problem.reuse else {}  # the steps of a solve share the order
        is_ordered = loaded.keys in cached
        memory = cached[loaded.keys] if is_ordered else like.new_empty(workspace.size, dtype=torch.uint8)
        tree = workspace.tree(memory.data_ptr())
        with driver.Current(like.device) as stream:
            inputs, tables = operands.prepared(loaded.kernels.preparing, problem, stream)
            self._memory = memory, tables, tasks, intervals
            ordered = Ordered(tree, inputs["exact"], self.over_budget, self._budget, spec.batches, tasks, intervals)
            self._packed = cast(Ordered, tuple(packed(ordered, [])))  # once, for all the launches
            if not is_ordered:
                self._order(memory, workspace.spare, csr, stream)
                cached[loaded.keys] = memory
            self._fill_tree(tree, stream)
            arguments = WalkArguments(self._packed, Output(0, 0, spec.k), self._packets)
            loaded.pilot(_PILOTS, 1, 32, arguments, stream, self._shared_bytes)

    def share(self) -> float:
        """The pilot's estimate of the share of the pairs that the walk would visit. This waits for the GPU."""
        return (int(self.over_budget) + self._budget) / _SAMPLED

    def walk(self) -> State:
        """The reduction's state if the walk pays, and else uninitialised memory."""
        problem, kernels = self._problem, self._loaded.kernels
        output = sums.empty_output(kernels, problem, splits=1)
        self.walk_into(Output(output[0], output[-1], problem.spec.k))
        with driver.Current(self.over_budget.device) as stream:
            return sums.merged(kernels, output, problem.spec, stream)

    def walk_into(self, output: Output) -> None:
        """Launches the walk, which does nothing unless it pays."""
        kernels = self._loaded.kernels
        grid = self._problem.batches * self._packets, kernels.geometry.chunks, 32
        with driver.Current(self.over_budget.device) as stream:
            kernels.reduce(*grid, WalkArguments(self._packed, output, self._packets), stream, self._shared_bytes)

    def _order(self, memory: Tensor, spare: int, csr: BlockCSR | None, stream: int) -> None:
        """Writes the keys of each batch's rows and columns, and sorts them."""
        spec, address = self._problem.spec, memory.data_ptr()
        points = spec.rows + spec.columns
        self._launch(self._loaded.keys, -(-points // (_THREADS * _KEYS_PER_THREAD)), stream)
        if csr:
            keys = memory[: 8 * spec.batches * points].view(torch.int64).view(spec.batches, points)
            keys.copy_(within_blocks(keys, csr))
        sorting.sort(address, address + spare, spec.batches, points, memory.device, stream)

    def _fill_tree(self, tree: Tree, stream: int) -> None:
        """Writes the ordered columns and their leaves' boxes, and then the boxes above."""
        self._launch(self._loaded.leaves, -(-tree.leaves * 32 // _THREADS), stream)
        for height in range(0, tree.depth, _LEVELS):
            self._launch(self._loaded.enclose, 1 << max(tree.depth - height - _LEVELS, 0), stream, height)

    def _launch(self, kernel: Function, blocks: int, stream: int, height: int = 0) -> None:
        """Launches a kernel that prepares the walk, with `blocks` thread blocks for each batch."""
        arguments = WalkArguments(self._packed, _NO_OUTPUT, blocks, height)
        kernel(self._problem.batches * blocks, 1, _THREADS, arguments, stream)
