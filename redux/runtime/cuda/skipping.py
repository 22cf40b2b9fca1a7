"""Skipping on a GPU: the launches that order the points, box the columns and walk the tree (docs/skipping.md)."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...codegen.cuda.arguments import Output, Tree, WalkArguments
from ...codegen.cuda.walk import Walk, walk
from ...formulas.analysis.plan import Plan
from ..ordering import within_blocks
from ..problem import Problem
from ..sparsity import BlockCSR
from ..states import State
from ..tasks import sparse_schedule
from . import driver, operands, sums
from .driver import Function
from .kernels import Kernels, load

_PILOTS = 256  # packets of rows from which the walk's work is estimated
_THREADS = 256
_KEYS_PER_THREAD = 4
_LEVELS = 9  # of the tree, that one launch encloses
_SAMPLED = _PILOTS * 32  # leaves
_MOST_SORTED_AT_ONCE = 2**18  # keys. For so few, a sort's time is that of its launches


class _Loaded(NamedTuple):
    kernels: Kernels
    geometry: Walk
    keys: Function
    leaves: Function
    enclose: Function
    pilot: Function


@lru_cache(maxsize=256)
def _loaded(plan: Plan, real_bytes: int, device: torch.device) -> _Loaded:
    geometry = walk(plan, real_bytes)
    kernels = load(plan, geometry, real_bytes, device)
    keys, leaves, enclose = (Function(kernels.module, name) for name in ("keys", "leaves", "enclose"))
    return _Loaded(kernels, geometry, keys, leaves, enclose, Function(kernels.module, "pilot", geometry.shared_bytes))


class Attempt:
    """A problem with its points ordered and its tree built, and a pilot's verdict on whether the walk pays.

    `over_budget`, on the device, counts the sampled leaves that the pilot needed, less those that `most_share` allows.
    The walk runs only if it is negative. Nothing here waits for the GPU.
    """

    def __init__(self, plan: Plan, most_share: float, problem: Problem, csr: BlockCSR | None) -> None:
        like = problem.tensors[0]
        self._problem = problem
        self._loaded = loaded = _loaded(plan, like.element_size(), like.device)
        self._budget = round(most_share * _SAMPLED)
        tasks, intervals, _ = csr.derived(sparse_schedule, 32, 1) if csr else (None, None, 1)
        self._packets = -(-problem.rows // 32) if tasks is None else len(tasks)
        self._shared_bytes = loaded.geometry.launch_bytes(problem.spec.k)
        self.over_budget = like.new_empty((), dtype=torch.int32)
        leaves = -(-problem.columns // loaded.geometry.columns)
        with driver.Current(like.device) as stream:
            inputs, self._memory = operands.prepared(loaded.kernels, problem, stream)
            self._arguments = WalkArguments(
                tree=Tree(problem.rows, problem.columns, leaves, depth=(leaves - 1).bit_length()),
                output=Output(None, None, problem.spec.k),
                over_budget=self.over_budget,
                budget=self._budget,
                batches=problem.batches,
                tasks=tasks,
                intervals=intervals,
                **inputs,
            )
            self._order(csr, stream)
            self._build(stream)
            loaded.pilot(_PILOTS, 1, 32, self._arguments._replace(blocks=self._packets), stream, self._shared_bytes)

    def share(self) -> float:
        """The pilot's estimate of the share of the pairs that the walk would visit. This waits for the GPU."""
        return (int(self.over_budget) + self._budget) / _SAMPLED

    def walk(self) -> State:
        """The reduction's state if the walk pays, and else memory that holds anything."""
        problem, kernels = self._problem, self._loaded.kernels
        output = sums.empty_output(kernels, problem, splits=1)
        arguments = self._arguments._replace(output=Output(output[0], output[-1], problem.spec.k), blocks=self._packets)
        grid = problem.batches * self._packets, kernels.geometry.chunks, 32
        with driver.Current(self.over_budget.device) as stream:
            kernels.reduce(*grid, arguments, stream, self._shared_bytes)
        return sums.merged(kernels, output, problem.spec.dtype)

    def _order(self, csr: BlockCSR | None, stream: int) -> None:
        """Orders each batch's rows and its columns. The steps of a solve share the order."""
        problem = self._problem
        cached = problem.reuse.cached if problem.reuse else {}
        write_keys = self._loaded.keys
        if write_keys not in cached:
            points = problem.rows + problem.columns
            keys = self.over_budget.new_empty((problem.batches, points), dtype=torch.int64)
            blocks = -(-points // (_THREADS * _KEYS_PER_THREAD))
            arguments = self._arguments._replace(tree=self._arguments.tree._replace(keys=keys), blocks=blocks)
            write_keys(problem.batches * blocks, 1, _THREADS, arguments, stream)
            cached[write_keys] = _sort(within_blocks(keys, csr) if csr else keys, problem.rows)
        keys, order = cached[write_keys]
        self._extend_tree(keys=keys, order=order)

    def _build(self, stream: int) -> None:
        """Writes the ordered columns and their leaves' boxes, and then the boxes above."""
        geometry, tree, batches = self._loaded.geometry, self._arguments.tree, self._problem.batches
        like, width, nodes = self._problem.tensors[0], geometry.exact.columns.width, 2 << tree.depth
        self._extend_tree(
            lines=like.new_empty((batches, tree.leaves, geometry.columns, width)),
            boxes=like.new_empty((batches, nodes, 2, width)),
            lowest_columns=self.over_budget.new_empty((batches, nodes)),
        )
        blocks = -(-tree.leaves * 32 // _THREADS)
        self._loaded.leaves(batches * blocks, 1, _THREADS, self._arguments._replace(blocks=blocks), stream)
        for height in range(0, tree.depth, _LEVELS):
            blocks = 1 << max(tree.depth - height - _LEVELS, 0)
            arguments = self._arguments._replace(blocks=blocks, height=height)
            self._loaded.enclose(batches * blocks, 1, _THREADS, arguments, stream)

    def _extend_tree(self, **arrays: Any) -> None:
        self._arguments = self._arguments._replace(tree=self._arguments.tree._replace(**arrays))


def _sort(keys: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The keys in order, and their places before. Many are sorted a side at a time, to halve the scratch memory."""
    if keys.numel() <= _MOST_SORTED_AT_ONCE:
        return torch.sort(keys, stable=True)
    orders = []
    for side in (slice(rows), slice(rows, None)):
        keys[:, side], order = torch.sort(keys[:, side], stable=True)
        orders.append(order)
    order += rows
    return keys, torch.cat(orders, 1)
