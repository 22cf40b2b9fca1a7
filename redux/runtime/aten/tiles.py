"""The pairs of a problem as cache-sized tiles of PyTorch operations: their products, estimates and exact terms."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...formulas.accuracy.bounds import with_lower_bound
from ...formulas.analysis.guards import plain_terms
from ...formulas.analysis.plan import Plan, hoisted, per_pair, product_value, with_unrolled_sums
from ...formulas.analysis.separation import Product
from ...formulas.graph import COLUMN, ROW, Node, walk
from ...formulas.variables import variables
from ..devices import has_float64
from ..problem import Problem, slices
from .evaluate import Scratch, evaluate, hoist, most_values
from .primitives import FEW_TERMS

# Pairs in a tile of scalars. On a CPU it stays in the second-level cache; elsewhere it must outlast a launch.
_CPU_PAIRS, _DEVICE_PAIRS = 2**19, 2**24
_TILE_COLUMNS = 1024
# A search's tiles are larger by these factors, since each costs dozens of small operations, and new thresholds.
_SEARCH_PAIRS, _SEARCH_COLUMNS = 16, 16
GROUP = 32  # the most columns that a search filters as one group
_NARROW = FEW_TERMS  # columns of up to this many features are stored feature by feature
_MANY_VALUES = 64  # a formula that holds more scratch buffers at once takes smaller tiles

Pairs = tuple[Tensor, ...]  # the batches, rows and columns of some pairs of a tile


class Block(NamedTuple):
    """Some rows of some batches, with their part of each hoisted input as (batches, rows, columns, features)."""

    batches: slice
    rows: slice
    shape: tuple[int, int]
    inputs: dict[Node, Tensor]
    # for each product: the block's rows of the left side, and all of the right side
    operands: list[tuple[Tensor, Tensor]]


class TileGrid:
    """Computes what is hoisted, once, and cuts the problem into blocks of rows and those into tiles."""

    def __init__(self, plan: Plan, problem: Problem) -> None:
        self.plan = plan = prepared(plan)
        self.problem = problem
        self.like = problem.tensors[0].new_empty(0, 0, 0, 0)
        self.inputs = hoist(hoisted((*plan.terms, *plan.estimates)), problem.tensors)
        self.scratch, self.exact_scratch = Scratch(self.like), Scratch(self.like)
        self.operands = [_operands(product, plan, problem) for product in plan.products]

        pairs, columns = largest_tile(plan, self.like.is_cpu)
        self.rows = min(problem.rows, max(pairs // min(problem.columns, columns), 1))
        self.columns = min(problem.columns, pairs // self.rows)
        self.batches = pairs // (self.rows * self.columns)

    @cached_property
    def float64_operands(self) -> list[tuple[Tensor, Tensor]]:
        """The products' operands in float64. Values that the formula itself computes per point keep their rounding."""
        own = set(walk((*self.plan.terms, *plain_terms(self.plan.reduction))))
        operands = []
        for product in self.plan.products:
            written = tuple(node for node in walk(_sides(product), own.__contains__) if node in own)
            known = {node: value.double() for node, value in hoist(written, self.problem.tensors).items()}
            operands.append(_joined(*evaluate(_sides(product), known, self.like.flatten(2).double())))
        return operands

    @cached_property
    def float64_scratch(self) -> Scratch:
        return Scratch(self.like.double())

    def blocks(self) -> Iterator[Block]:
        for batches in slices(self.problem.batches, self.batches):
            for rows in slices(self.problem.rows, self.rows):
                shape = batches.stop - batches.start, rows.stop - rows.start
                inputs = _of_block(self.inputs, batches, rows)
                operands = [
                    (_of_batches(left, batches)[:, rows].expand(*shape, -1), _of_batches(right, batches))
                    for left, right in self.operands
                ]
                yield Block(batches, rows, shape, inputs, operands)

    def tiles(self, block: Block) -> Iterator["Tile"]:
        """The tiles of a block. Those of a long search hold whole groups of columns, and a last tile has the rest.

        A sum takes its tiles in bit-reversed order, so that even over sorted columns a row soon has some large terms,
        against which a review can weigh the others.
        """
        end, step = self.problem.columns, self.columns
        unit = GROUP if self.plan.reduction.kind == "smallest" and step >= 16 * GROUP else 1
        cuts = [*slices(end - end % unit, step - step % unit), slice(end - end % unit, end)]
        if self.plan.reduction.kind != "smallest":
            cuts.sort(key=lambda columns: f"{columns.start // step:032b}"[::-1])
        return (Tile(self, block, columns) for columns in cuts if columns.start < columns.stop)


class Tile:
    """A block's rows against some columns. Its matrix products live in the grid's scratch, until the next tile."""

    def __init__(self, grid: TileGrid, block: Block, columns: slice) -> None:
        self.grid, self.plan, self.block, self.columns = grid, grid.plan, block, columns
        self.shape = (*block.shape, columns.stop - columns.start)
        self.inputs = _of_columns(block.inputs, columns)
        self.products = [
            matmul(left, right[:, columns].mT, grid.scratch["product", index])
            for index, (left, right) in enumerate(block.operands)
        ]

    def take_products_in_float64(self) -> None:
        """Overwrites the products with ones computed in float64, and rounded once."""
        for product, (left, right) in zip(self.products, self.grid.float64_operands, strict=True):
            rows = _of_batches(left, self.block.batches)[:, self.block.rows].expand(*self.block.shape, -1)
            columns = _of_batches(right, self.block.batches)[:, self.columns].mT
            product.copy_(matmul(rows, columns, self.grid.float64_scratch["product"]))

    def estimates(self) -> list[Tensor]:
        """The plan's value and weight, each broadcastable to (batches, rows, columns, features)."""
        return evaluate(self.plan.estimates, self.known(self.plan.estimates), self.grid.like, self.grid.scratch)

    def known(self, roots: tuple[Node, ...], whole: dict[Node, Tensor] | None = None) -> dict[Node, Tensor]:
        """The values that `evaluate` needs for the roots: the tile's products, and its part of what they hoist.

        The hoisted values come from the grid's inputs, or from `whole`, which has them for the whole problem.
        """
        block = self.block
        inputs = (
            self.inputs if whole is None else _of_columns(_of_block(whole, block.batches, block.rows), self.columns)
        )
        known = {n: _by_feature(inputs[n]) if n.axes == COLUMN else inputs[n] for n in hoisted(roots)}
        return known | {product_value(index): value[..., None] for index, value in enumerate(self.products)}

    def exact(self, term: Node, pairs: Pairs) -> Tensor:
        """A term as the user wrote it, at some pairs: (pairs, features)."""
        like = self.grid.like.flatten(1)
        scratch = self.grid.exact_scratch
        result = like.new_empty(len(pairs[0]), term.size)
        step = repaired_at_once(term, self.grid.problem.spec.pairs, like.is_cpu)
        for part, batch, row, column in zip(*(tensor.split(step) for tensor in (result, *pairs)), strict=True):
            known = {
                n: _at(self.inputs[n], batch, row if n.axes == ROW else column, scratch[n]) for n in hoisted((term,))
            }
            part.copy_(evaluate((term,), known, like, scratch)[0])
        return result


def prepared(plan: Plan) -> Plan:
    """The plan as tiles compute it: with short sums unrolled, and with lower bounds for a search's estimates."""
    return with_unrolled_sums(with_lower_bound(plan) if plan.reduction.kind == "smallest" else plan, _NARROW)


def largest_tile(plan: Plan, on_host: bool) -> tuple[int, int]:
    """The most pairs of a tile, and its number of columns if there are rows enough to fill it."""
    size = max(widest(plan.estimates) // _NARROW, most_values(plan.estimates) // _MANY_VALUES, 1)
    pairs = max((_CPU_PAIRS if on_host else _DEVICE_PAIRS) // size, 1)
    if plan.reduction.kind == "smallest" and on_host and size == widest(plan.estimates) == 1:
        return pairs * _SEARCH_PAIRS, _TILE_COLUMNS * _SEARCH_COLUMNS
    return pairs, _TILE_COLUMNS


def repaired_at_once(term: Node, pairs: int, on_host: bool) -> int:
    """How many pairs one step of a repair takes, in a problem of `pairs` pairs.

    A step larger than a CPU's tile holds no more values than the problem has pairs, so a small chunk fits its budget.
    """
    values = _CPU_PAIRS if on_host else min(max(pairs, _CPU_PAIRS), _DEVICE_PAIRS)
    return max(values // widest((term,)), 1)


def matmul(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """a @ b in full precision, even if the program lets PyTorch multiply float32 in TF32 or bfloat16."""
    backend = torch.backends.cuda if a.is_cuda else torch.backends.mkldnn
    if backend.matmul.fp32_precision in ("tf32", "bf16") and has_float64(a.device):  # MPS heeds neither
        return (a.double() @ b.double()).to(a.dtype)
    if a.shape[:-2] == b.shape[:-2] == (1,):  # the batched routine is several times slower for a thin b
        return torch.mm(a[0], b[0], out=out)[None]
    return torch.matmul(a, b, out=out)


def _operands(product: Product, plan: Plan, problem: Problem) -> tuple[Tensor, Tensor]:
    """The two matrices whose product is the whole `Product`, with its row and column terms. A solve reuses them."""
    nodes = _sides(product)
    reuse = problem.reuse
    if reuse and all(node.data[0] != reuse.changing for node in variables(*nodes)):
        if nodes not in reuse.cached:
            reuse.cached[nodes] = _operands(product, plan, problem._replace(reuse=None))
        cached: tuple[Tensor, Tensor] = reuse.cached[nodes]
        return cached
    left, right, row, column = map(hoist(nodes, problem.tensors).__getitem__, nodes)
    if plan.precision.name != "accurate":
        left, right = _rounded(left, plan.precision.bits), _rounded(right, plan.precision.bits)
    return _joined(left, right, row, column)


def _sides(product: Product) -> tuple[Node, ...]:
    return product.left, product.right, product.row, product.column


def _joined(left: Tensor, right: Tensor, row: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
    """[left, row, 1] and [right, 1, column], whose product is ⟨left, right⟩ + row + column."""

    def side(*parts: Tensor) -> Tensor:
        batches, points = (max(part.shape[axis] for part in parts) for axis in (0, 1))
        return torch.cat([part.expand(batches, points, -1) for part in parts], -1)

    one = left.new_ones(1, 1, 1)
    return side(left, row, one), side(right, one, column)


def _rounded(values: Tensor, bits: int) -> Tensor:
    """The operand that a tensor core would see: `bits` significant bits of each value."""
    integers, stored = (torch.int32, 24) if values.dtype == torch.float32 else (torch.int64, 53)
    unit = 1 << (stored - bits)
    return torch.where(values.isnan(), values, ((values.view(integers) + unit // 2) & -unit).view(values.dtype))


def widest(terms: tuple[Node, ...]) -> int:
    """The most features that a step over the pairs reads or writes."""
    return max((node.size for pair in per_pair(terms) for node in (pair, *pair.args)), default=1)


def _of_batches(value: Tensor, batches: slice) -> Tensor:
    return value if len(value) == 1 else value[batches]


def _of_block(inputs: dict[Node, Tensor], batches: slice, rows: slice) -> dict[Node, Tensor]:
    own = {node: _of_batches(value, batches) for node, value in inputs.items()}
    return {node: value[:, rows, None] if node.axes == ROW else value[:, None] for node, value in own.items()}


def _of_columns(inputs: dict[Node, Tensor], columns: slice) -> dict[Node, Tensor]:
    return {node: value[:, :, columns] if node.axes == COLUMN else value for node, value in inputs.items()}


def _by_feature(value: Tensor) -> Tensor:
    """The same values, stored feature by feature if they are narrow, so that PyTorch's loops run along the columns."""
    return value.movedim(-1, 0).contiguous().movedim(0, -1) if value.shape[-1] <= _NARROW else value


def _at(value: Tensor, batch: Tensor, point: Tensor, out: Tensor) -> Tensor:
    """From a tile's input (batches, rows, columns, features), the features at the given batches and points."""
    value = value.flatten(1, 2)
    if value.shape[1] == 1:
        return value[0] if len(value) == 1 else value[batch, 0]
    return torch.index_select(value[0], 0, point, out=out) if len(value) == 1 else value[batch, point]
