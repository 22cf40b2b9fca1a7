"""A reduction in chunks that fit a memory budget. The data stays where it is, in its own dtypes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise, product

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..formulas.reductions import Reduction
from ..formulas.variables import variables
from ..runtime import dispatch, states
from ..runtime.devices import free_bytes, has_float64
from ..runtime.problem import Chunk, Executor, Options, Problem, slices
from ..runtime.states import State
from .footprint import chunk_sizes
from .transfer import copier

_FREE_SHARE = 0.75  # of a GPU's free memory: the default budget
_OTHER_BUDGET = 2**30  # bytes: the default budget on any other device


@dataclass(frozen=True)
class Stream(Executor):
    """The executor of `memory=` and `progress=`: it copies the problem to the device, and reduces it, in chunks."""

    device: torch.device  # where the chunks are reduced
    budget: int | None = None  # in bytes
    progress: bool = False

    def run(self, reduction: Reduction, problem: Problem, options: Options) -> State:
        if problem.spec.dtype == torch.float64 and not has_float64(self.device):
            return replace(self, device=torch.device("cpu")).run(reduction, problem, options)
        backend = dispatch.backend_for(self.device, options.engine)
        backend.passes(reduction.ranked, problem.spec, options)  # wrong options raise even with no pairs
        result = states.initial(reduction, problem)
        if not problem.spec.pairs or not result[0].numel():
            return result
        budget = self.budget
        if budget is None and self.device.type == "cuda":
            budget = int(_FREE_SHARE * free_bytes(self.device))
        sizes = chunk_sizes(reduction, problem, options, backend, self.device, budget or _OTHER_BUDGET)
        cuts = product(*(slices(getattr(problem.spec, axis), getattr(sizes, axis)) for axis in Chunk._fields))
        name = "gradient" if options.is_gradient else "reduction"
        total = State()
        bar = tqdm(total=problem.spec.pairs, desc=name, unit=" pairs", unit_scale=True, disable=not self.progress)
        with torch.no_grad(), bar:
            for chunk, state in self._states(reduction, problem, options, cuts):
                total = states.join(reduction, total, state, chunk.columns.start)
                if chunk.columns.stop == problem.columns:
                    for tensor, found in zip(result, total, strict=True):
                        tensor[chunk.batches, chunk.rows] = found.to(tensor.dtype)
                    total = State()
                bar.update(math.prod(chunk.sizes.values()))
        return result

    def _states(
        self, reduction: Reduction, problem: Problem, options: Options, cuts: Iterator[tuple[slice, ...]]
    ) -> Iterator[tuple[Chunk, State]]:
        """Yields each chunk with its state. While one is reduced, the next one's new data is being copied."""
        stored = {node: problem.tensors[node.data[0]].detach() for node in variables(*reduction.terms)}
        unread = torch.zeros((1, 1, 1), dtype=problem.spec.dtype, device=self.device)
        blank = problem._replace(tensors=[unread] * len(problem.tensors), executor=None)
        held: dict[int, Tensor] = {}

        def reduced(chunk: Chunk) -> State:
            part = blank.with_tensors({number: tensor.to(problem.spec.dtype) for number, tensor in held.items()})
            return dispatch.run(reduction, part.with_spec(**chunk.sizes), options)

        with copier(problem.tensors[0].device, self.device) as start:
            for chunk, coming in pairwise(chain([None], map(Chunk._make, cuts), [None])):
                new = {
                    node.data[0]: tensor[coming.part_of(node, tensor)]
                    for node, tensor in stored.items()
                    if coming and not (chunk and chunk.part_of(node, tensor) == coming.part_of(node, tensor))
                }
                arrival = start(list(new.values()))
                if chunk:
                    yield chunk, reduced(chunk)
                held.update(zip(new, arrival(), strict=True))
