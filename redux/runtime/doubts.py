"""The pairs that the `torch` engine evaluates as written: those that fail the screen, and that no review excuses."""

from functools import cached_property, lru_cache, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ..formulas.errors import Accuracy, Bias, accuracy
from ..formulas.graph import COLUMN, PAIR, ZERO, Node, apply
from ..formulas.plan import Plan, hoisted, per_pair, product_value
from ..formulas.review import review, top
from ..formulas.screening import is_loose, is_positive, screen
from .evaluate import Scratch, evaluate, hoist
from .tiles import Block, Pairs, Tile, Tiling

_LONGEST_RUN = 384  # features that a BLAS kernel adds one after another
_STEPS_PER_FEATURE = 3  # a repair takes as long for each feature of a pair as so many steps over a tile do


class Tests(NamedTuple):
    """Of a plan's pairs. In `screened` and `least` a pair passes above 0."""

    accuracy: Accuracy
    least: tuple[tuple[int, Node], ...]  # the numbers of products, each with a row's limit that it must exceed
    screened: tuple[Node, ...]
    reviewed: tuple[Node, ...]  # the excess, the worth and the tests; empty under a lower precision

    @property
    def screen_roots(self) -> tuple[Node, ...]:
        return *(limit for _, limit in self.least), *self.screened


@lru_cache(maxsize=1024)
def tests_of(plan: Plan, real_bytes: int) -> Tests:
    sizes = (product.left.size for product in plan.products)
    biases = tuple(Bias.of(min(size, _LONGEST_RUN) + size // _LONGEST_RUN) for size in sizes)
    found = accuracy(plan.precision, real_bytes, biases, is_loose(plan))
    limits, conditions = screen(plan, found)
    least, screened = [], [*conditions]
    for number, (product, own) in enumerate(zip(plan.products, limits, strict=True)):
        value, size = product_value(number), apply("abs", product_value(number))
        if product.trusts_zero:  # its sides may have left the range of their type
            screened.append(product.row_limit * 0 + 1)
            screened.append(product.column_limit * 0 + 1)
        for limit in own:
            if is_positive(product) and not limit.axes & COLUMN:
                least.append((number, limit))
            else:
                screened.append((value if is_positive(product) else size) - limit)
    if not plan.precision.keeps_the_contract:
        return Tests(found, tuple(least), tuple(screened), ())
    excess, worth, tests, _ = review(plan, found)
    return Tests(found, tuple(least), tuple(screened), (excess, worth, *tests))


class Doubts:
    """It follows the tiles of one block of rows after another."""

    def __init__(self, tiling: Tiling) -> None:
        self._tiling, self._scratch = tiling, Scratch(tiling.like)
        self._tests = tests_of(tiling.plan, tiling.like.element_size())
        self._screen_inputs = hoist(hoisted(self._tests.screen_roots), tiling.problem.tensors)
        self._block: Block | None = None
        self._worth, self._columns = tiling.like, 0  # of the block's pairs that have been reviewed

    def pairs(self, tile: Tile) -> Pairs | None:
        fails = self._fails_screen(tile)
        if fails is not None and self._is_crowd(fails):
            fails = fails & ~self._excused(tile)
        pairs = () if fails is None else fails.expand(tile.shape).nonzero(as_tuple=True)
        return pairs if pairs and len(pairs[0]) else None

    def _fails_screen(self, tile: Tile) -> Tensor | None:
        """Cheap passes first tell whether any pair does."""
        roots, count = self._tests.screen_roots, len(self._tests.least)
        values = evaluate(roots, tile.known(roots, self._screen_inputs), self._tiling.like, self._scratch)
        passing = [margin[..., 0] > 0 for margin in values[count:] if not margin.min() > 0]
        for (number, _), limit in zip(self._tests.least, values, strict=False):
            if not (tile.products[number].amin(-1, keepdim=True) > limit[..., 0]).all():
                passing.append(tile.products[number] > limit[..., 0])
        return ~reduce(torch.logical_and, passing).expand(tile.shape) if passing else None

    def _is_crowd(self, fails: Tensor) -> bool:
        """Whether these pairs would take longer to repair than the tile does to review."""
        if not self._tests.reviewed:
            return False
        features = 32 + sum(product.features for product in self._tiling.plan.products)
        steps = sum(node.size for node in per_pair(self._tests.reviewed))
        is_all = ZERO in self._tests.screened
        return is_all or int(fails.count_nonzero()) * features * _STEPS_PER_FEATURE > fails.numel() * steps

    @cached_property
    def _review_inputs(self) -> dict[Node, Tensor]:
        return hoist(hoisted(self._tests.reviewed), self._tiling.problem.tensors)

    def _excused(self, tile: Tile) -> Tensor:
        """The tile's own worth counts already. An "exp_sum" needs it before the excess."""
        (excess, worth, *tests), plan, like = self._tests.reviewed, self._tiling.plan, self._tiling.like
        is_sum, known = plan.reduction.kind == "sum", tile.known(self._tests.reviewed, self._review_inputs)
        first = (*_before(excess, top(plan)), worth, *tests)
        known.update(zip(first, evaluate(first, known, like, self._scratch), strict=True))
        is_known = reduce(torch.minimum, (known[test] for test in tests))[..., 0] > 0
        nothing = 0.0 if is_sum else torch.finfo(like.dtype).min
        own = known[worth].amin(-1).expand(tile.shape).where(is_known, nothing).nan_to_num_(nothing)

        if self._block is not tile.block:
            self._block, self._worth, self._columns = tile.block, like.new_full((1, 1, 1), nothing), 0
        self._columns += tile.shape[2]
        allowance = self._tests.accuracy.negligible / self._columns
        if is_sum:
            self._worth = self._worth + own.sum(2, keepdim=True)
            return torch.logical_and(is_known, known[excess].amax(-1) <= self._worth * allowance)
        self._worth = torch.maximum(self._worth, own.amax(2, keepdim=True))
        (found,) = evaluate((excess,), known | {top(plan): self._worth[..., None]}, like)
        return torch.logical_and(is_known, found.amax(-1) <= allowance)


@lru_cache(maxsize=1024)
def _before(root: Node, late: Node) -> tuple[Node, ...]:
    """The largest parts of the root that can be computed without the late node."""
    waiting = {late}
    waiting.update(node for node in per_pair((root,)) if not waiting.isdisjoint(node.args))
    parts = [arg for node in per_pair((root,)) if node in waiting for arg in node.args] if root in waiting else [root]
    return tuple(part for part in dict.fromkeys(parts) if part not in waiting and part.axes == PAIR)
