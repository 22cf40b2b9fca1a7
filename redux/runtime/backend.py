"""The interface of a back end. Nothing outside a back end needs to know the names of its engines."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ..codegen.cuda.geometry import Geometry
from ..formulas.analysis.plan import Plan, per_pair
from ..formulas.graph import COLUMN, PARAMETER, ROW, Node
from ..formulas.reductions import Reduction
from .problem import Options, Problem, Spec
from .sparsity import BlockCSR
from .states import State

ASKED = "it was asked for"  # the reason for an engine that the user named
NO_CAPTURE = "a CUDA graph cannot capture this search, since the host follows its progress: use engine='direct'"
PADDING = 128  # rows and columns take memory in whole tiles of up to this many points
LONGEST_SORTED = 2048  # the most pairs of a row that `Listing.sort` takes: its time grows with their square


class Skipping(NamedTuple):
    """Whether a problem would visit only the pairs that can matter (docs/skipping.md)."""

    obstacle: str | None  # why the formula or the options rule it out, in a user's terms
    # Skipping is faster than the ordinary passes if it needs up to this share of the pairs. 0 for a small problem.
    most_share: float = 0
    share: float | None = None  # an estimate of the share that this data needs, if there is data
    by_cells: bool = False  # whether it would divide the points into cells, and not walk a tree of boxes


class Pass(NamedTuple):
    """One pass over the pairs. The results of a sum's passes add up, and a search's passes are a filter cascade."""

    engine: str
    plan: Plan
    reason: str  # why that engine was chosen, in a user's terms
    row_factor: Node | None = None  # multiplies the result
    has_strong_zero: bool = False  # whether that product is 0 if either side is
    skipping: Plan | None = None  # on the first pass: what replaces them all, if the data lets it skip enough
    may_take_cells: bool = False  # whether a pilot may find that it pays to divide the points (docs/cells.md)
    has_seats: bool = False  # whether a search takes its thresholds from seats, and not by levels (docs/neighbours.md)
    # If the plan has riders: a pass for the carrier and for each of them alone. Their results lie end to end.
    parts: tuple[Pass, ...] = ()


class Listing(NamedTuple):
    """Kernels that have counted the pairs which pass a mask, and can list them (listing.py).

    `fill(entries, starts)` writes each row's list from its start on. An entry is two reals: the first begins with the
    bits of a column, as an int32, and the second is a weight.
    """

    counts: Tensor  # (batches, rows)
    fill: Callable[[Tensor, Tensor], None]
    # Unless the lists ascend already, `sort(offsets, entries, columns, weights)` writes them out in order.
    sort: Callable[[Tensor, Tensor, Tensor, Tensor], None] | None = None


class Memory(NamedTuple):
    """A bound on the bytes that some buffers take, as a function of a problem's sizes."""

    batch: float = 0
    row: float = 0  # for each row of each batch
    column: float = 0
    pair: float = 0
    most: float = float("inf")  # for all the pairs together
    fixed: float = 0

    @classmethod
    def of_points(cls, sizes: Mapping[Node, int]) -> Memory:
        """The memory of hoisted nodes, from the bytes that each takes for one point."""
        return cls(*(sum(size for n, size in sizes.items() if n.axes == axes) for axes in (PARAMETER, ROW, COLUMN)))

    def bytes_for(self, spec: Spec) -> float:
        rows, columns = (-(-count // PADDING) * PADDING for count in (spec.rows, spec.columns))
        points = spec.batches * (self.batch + rows * self.row + columns * self.column)
        return self.fixed + points + min(spec.pairs * self.pair, self.most)


class Backend(ABC):
    """A family of engines, on one kind of device. Instances are hashable values."""

    engines: ClassVar[tuple[str, ...]]  # the names that users may ask for
    general_engine: ClassVar[str]  # the one that takes any formula
    most_streamed_pairs: ClassVar[int]  # in one chunk: a larger one gains no speed, and leaves a progress bar at rest

    @classmethod
    @abstractmethod
    def on(cls, device: torch.device, engine: str) -> Self | None:
        """The back end for a device. If it cannot run there, None under "auto", and an error for a named engine."""

    @abstractmethod
    def passes(self, reduction: Reduction, spec: Spec, options: Options) -> tuple[Pass, ...]:
        """Chooses the engines and their plans. Raises if what the options ask for cannot be had."""

    @abstractmethod
    def run(self, passes: tuple[Pass, ...], problem: Problem, csr: BlockCSR | None) -> State:
        """Reduces over the pairs that `csr` lists, or over all of them. There is at least one."""

    @abstractmethod
    def footprint(self, reduction: Reduction, spec: Spec, options: Options) -> list[list[Memory]]:
        """For each pass that this problem or a smaller one may take, what it holds beside the inputs and the state."""

    def takes_whole(self, reduction: Reduction, spec: Spec, options: Options) -> bool:
        """Whether one pass evaluates each pair of this sum once, as written, for all the features of its result."""
        return False

    def carries(self, reduction: Reduction, spec: Spec, options: Options) -> bool:
        """Whether one pass takes all the sums that are joined in this one from the products of the first."""
        return False

    def reads_halves(self, reduction: Reduction, spec: Spec, options: Options) -> bool:
        """Whether it takes this sum with its half data as words (formulas/analysis/halves.py)."""
        return False

    def skipping(self, reduction: Reduction, problem: Problem, options: Options) -> Skipping:
        """Whether the problem would skip pairs, for `explain`. It may sample real tensors, and wait for the result."""
        return Skipping("this engine visits every pair")

    def listing(self, reduction: Reduction, problem: Problem, options: Options) -> Listing | None:
        """Counts the pairs that pass a mask, and returns what lists them; None if a sum and searches would be faster.

        The reduction is from `listing` in formulas/analysis/masks.py, and the problem has at least one pair.
        """
        return None

    def geometry(self, step: Pass, spec: Spec, csr: BlockCSR | None) -> Geometry | None:
        """The shape of a pass's generated kernel, if it has one."""
        return None


def products_pay(plan: Plan, few_features: int) -> bool:
    """Whether to take the plan's products, on an engine where up to `few_features` are faster as written.

    A precision other than the default describes the products, so they are then taken whatever they cost.
    """
    return any(plan.precision.name != "accurate" or product.features > few_features for product in plan.products)


def holds_the_vectors(plan: Plan) -> bool:
    """Whether each pair of a wide sum has a vector as long as its products anyway, as in a gradient.

    Without a second product, the first then saves little, and a sum of both signs would amplify its error.
    """
    width = max((node.size for node in per_pair(plan.estimates)), default=0)
    is_wide = plan.reduction.width > 1 and all(product.features <= width for product in plan.products)
    return is_wide and plan.reduction.kind == "sum" and plan.precision.name == "accurate"


def total_size(nodes: Iterable[Node]) -> int:
    """The features of all the nodes together."""
    return sum(node.size for node in nodes)
