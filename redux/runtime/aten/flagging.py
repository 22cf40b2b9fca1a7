"""Flags the pairs that the `torch` engine must repair: those that fail the screen, unless a review excuses them."""

from functools import lru_cache, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ...formulas.accuracy.errors import Accuracy, Bias
from ...formulas.accuracy.review import review, top
from ...formulas.accuracy.screening import Screen, accuracy_of, cancellation_screen, is_positive, screen
from ...formulas.analysis.edges import pinned
from ...formulas.analysis.plan import Plan, hoisted, per_pair, product_value
from ...formulas.analysis.separation import nan_unless_finite
from ...formulas.graph import COLUMN, PAIR, Node, apply
from ..devices import has_float64
from .evaluate import Scratch, evaluate, hoist
from .tiles import Block, Pairs, Tile, TileGrid

_LONGEST_RUN = 384  # the most features that a BLAS kernel adds one after another
_FLOAT64_SHARE = 2.0**-19  # the share of the usual limit above which a float64 product has all of float32's digits
_STEPS_PER_FEATURE = 3  # to repair one feature of a pair takes as long as this many steps over a tile take for a pair


class _Margins(NamedTuple):
    """A screen, as formulas that are above 0 for the pairs that pass."""

    least: tuple[tuple[int, Node], ...]  # (a product's number, a limit for each row that the product must exceed)
    others: tuple[Node, ...]

    @property
    def roots(self) -> tuple[Node, ...]:
        return *(limit for _, limit in self.least), *self.others


class Tests(NamedTuple):
    """A plan's accuracy tests, as formulas."""

    accuracy: Accuracy
    screened: _Margins
    reviewed: tuple[Node, ...]  # the review's excess, contribution and tests; empty under a lower precision
    in_float64: _Margins | None  # the screen of float64 products; None if they cannot serve this plan


@lru_cache(maxsize=1024)
def tests_of(plan: Plan, real_bytes: int) -> Tests:
    sizes = (product.left.size for product in plan.products)
    biases = tuple(Bias.of(min(size, _LONGEST_RUN) + size // _LONGEST_RUN) for size in sizes)
    found = accuracy_of(plan, real_bytes, biases)
    screened = _margins(plan, screen(plan, found))
    if not plan.precision.keeps_the_contract:
        return Tests(found, screened, (), None)
    reviewed = review(plan, found)
    is_pinned = any(node.op == "supplied" for node in pinned(plan.estimates, plan.reduction.kind))
    may_widen = real_bytes == 4 and plan.precision.name == "accurate" and not is_pinned
    in_float64 = _margins(plan, cancellation_screen(plan, _FLOAT64_SHARE), checks_range=True) if may_widen else None
    return Tests(found, screened, (reviewed.excess, reviewed.contribution, *reviewed.tests), in_float64)


def _margins(plan: Plan, screened: Screen, checks_range: bool = False) -> _Margins:
    least = []
    others = [*screened.conditions]
    for number, (product, limits) in enumerate(zip(plan.products, screened.limits, strict=True)):
        if checks_range or not limits:  # the product's sides must be finite in their dtype
            others += [nan_unless_finite(size) + 1 for size in (product.row_size, product.column_size)]
        value = product_value(number) if is_positive(product) else apply("abs", product_value(number))
        for limit in limits:
            if is_positive(product) and not limit.axes & COLUMN:
                least.append((number, limit))
            else:
                others.append(value - limit)
    return _Margins(tuple(least), tuple(others))


class Flagger:
    """Finds the pairs to repair in each tile. Tiles must come block by block: a review uses its rows' earlier terms."""

    def __init__(self, grid: TileGrid) -> None:
        self._grid = grid
        self._scratch = Scratch(grid.like)
        self._tests = tests_of(grid.plan, grid.like.element_size())
        self._inputs: dict[tuple[Node, ...], dict[Node, Tensor]] = {}  # what each test hoists
        self._block: Block | None = None
        self._contribution = grid.like  # of the block's reviewed pairs, by row: their sum, or in an "exp_sum" the top
        self._columns = 0  # how many of the block's columns have been reviewed

    def pairs(self, tile: Tile) -> Pairs | None:
        """The pairs to evaluate as written. If many fail the screen, the tile's products may be redone in float64."""
        fails = self._fails(tile, self._tests.screened)
        if fails is not None and self._are_too_many(fails):
            if self._tests.in_float64 and has_float64(fails.device):
                tile.take_products_in_float64()
                fails = self._fails(tile, self._tests.in_float64)
            else:
                fails = fails & ~self._excused(tile)
        pairs = () if fails is None else fails.nonzero(as_tuple=True)
        return pairs if pairs and len(pairs[0]) else None

    def _known(self, tile: Tile, roots: tuple[Node, ...]) -> dict[Node, Tensor]:
        if roots not in self._inputs:
            self._inputs[roots] = hoist(hoisted(roots), self._grid.problem.tensors)
        return tile.known(roots, self._inputs[roots])

    def _fails(self, tile: Tile, margins: _Margins) -> Tensor | None:
        """A mask of the pairs that fail the screen, or None. Minima tell cheaply whether a mask is needed."""
        values = evaluate(margins.roots, self._known(tile, margins.roots), self._grid.like, self._scratch)
        passing = [margin[..., 0] > 0 for margin in values[len(margins.least) :] if not margin.min() > 0]
        for (number, _), limit in zip(margins.least, values, strict=False):
            if not (tile.products[number].amin(-1, keepdim=True) > limit[..., 0]).all():
                passing.append(tile.products[number] > limit[..., 0])
        return ~reduce(torch.logical_and, passing).expand(tile.shape) if passing else None

    def _are_too_many(self, fails: Tensor) -> bool:
        """Whether these pairs would take longer to repair than the tile takes to redo in float64, or to review."""
        if not self._tests.reviewed:
            return False
        features = 32 + sum(product.features for product in self._grid.plan.products)
        steps = features / 8 if self._tests.in_float64 else sum(node.size for node in per_pair(self._tests.reviewed))
        return int(fails.count_nonzero()) * features * _STEPS_PER_FEATURE > fails.numel() * min(steps, features)

    def _excused(self, tile: Tile) -> Tensor:
        """A mask of the pairs whose error is negligible beside their row's terms so far, this tile's included."""
        excess, contribution, *tests = self._tests.reviewed
        plan, like = self._grid.plan, self._grid.like
        is_sum = plan.reduction.kind == "sum"
        known = self._known(tile, self._tests.reviewed)
        first = (*_parts_without(excess, top(plan)), contribution, *tests)
        known.update(zip(first, evaluate(first, known, like, self._scratch), strict=True))
        is_known = reduce(torch.minimum, (known[test] for test in tests))[..., 0] > 0
        nothing = 0.0 if is_sum else torch.finfo(like.dtype).min
        own = known[contribution].amin(-1).expand(tile.shape).where(is_known, nothing).nan_to_num_(nothing)

        if self._block is not tile.block:
            self._block = tile.block
            self._contribution = like.new_full((1, 1, 1), nothing)
            self._columns = 0
        self._columns += tile.shape[2]
        allowance = self._tests.accuracy.negligible / self._columns
        if is_sum:
            self._contribution = self._contribution + own.sum(2, keepdim=True)
            return torch.logical_and(is_known, known[excess].amax(-1) <= self._contribution * allowance)
        self._contribution = torch.maximum(self._contribution, own.amax(2, keepdim=True))
        (found,) = evaluate((excess,), known | {top(plan): self._contribution[..., None]}, like)
        return torch.logical_and(is_known, found.amax(-1) <= allowance)


@lru_cache(maxsize=1024)
def _parts_without(root: Node, late: Node) -> tuple[Node, ...]:
    """The largest subformulas of `root` over the pairs that do not depend on the node `late`."""
    waiting = {late}
    waiting.update(node for node in per_pair((root,)) if not waiting.isdisjoint(node.args))
    parts = [arg for node in per_pair((root,)) if node in waiting for arg in node.args] if root in waiting else [root]
    return tuple(part for part in dict.fromkeys(parts) if part not in waiting and part.axes == PAIR)
