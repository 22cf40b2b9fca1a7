"""Takes the matrix products of formulas/analysis/matrices.py in PyTorch, before or after the reduction.

That happens above autograd, so a matrix's gradient is one more product, and not an outer product for every pair.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

import torch
from torch import Tensor

from ..formulas.analysis.matrices import first_of_points, outside_the_sum
from ..formulas.graph import PARAMETER, ROW, Node, substitute, variable
from ..formulas.library.tensors import MatrixProduct
from ..formulas.reductions import Reduction, summation
from ..formulas.variables import move, variables
from ..runtime.devices import has_float64
from ..runtime.dispatch import WITHOUT_KERNELS
from ..runtime.problem import Options, Problem, Spec
from ..runtime.states import State

_MOST_COPIED = 2**19  # features that a product converts to float64 in one piece

Reduce = Callable[[Reduction, Problem, Options], State]


@lru_cache(maxsize=1024)
def has_products(reduction: Reduction) -> bool:
    return bool(first_of_points(reduction) or outside_the_sum(reduction))


def with_products_apart(reduction: Reduction, problem: Problem, options: Options, run: Reduce) -> State:
    """Takes one of the products of a reduction that `has_products`, and leaves the rest to `run`."""
    tensors, spec = problem.tensors, problem.spec
    if first := first_of_points(reduction):
        node, product = first
        points = _product(_values(product.vector, problem, run), _matrix(product, problem, run))
        rest = _replaced(reduction, node, len(tensors))
        problem = problem.with_spec(halves=(), types=spec.types and (*spec.types, "float32"))
        return run(rest, problem._replace(tensors=_only_for(rest.terms, [*tensors, points])), options)
    found = outside_the_sum(reduction)
    assert found
    inner, products = found
    (total,) = run(inner, problem._replace(tensors=_only_for(inner.terms, [*tensors])), options)
    return (_product(total, reduce(torch.add, (_matrix(product, problem, run) for product in products))),)


@lru_cache(maxsize=1024)
def _replaced(reduction: Reduction, node: Node, number: int) -> Reduction:
    value, weight = substitute(reduction.terms, {node: variable(number, node.size, node.axes)})
    return replace(reduction, value=value, weight=weight)


def _only_for(terms: tuple[Node, ...], tensors: list[Tensor]) -> list[Tensor]:
    """The tensors, where those that the terms do not read take no gradient."""
    read = {node.data[0] for node in variables(*terms)}
    return [tensor if number in read else tensor.detach() for number, tensor in enumerate(tensors)]


def _values(node: Node, problem: Problem, run: Reduce) -> Tensor:
    """A hoisted node as a tensor (batches or 1, points, features)."""
    if node.op == "variable":
        tensor: Tensor = problem.tensors[node.data[0]]
        return tensor
    batches = max((problem.tensors[each.data[0]].shape[0] for each in variables(node)), default=1)
    points = 1 if node.axes == PARAMETER else problem.rows if node.axes == ROW else problem.columns
    alone = Problem(Spec(batches, points, 1, problem.spec.dtype), _only_for((node,), [*problem.tensors]))
    return run(summation(move(node, ROW, ROW)), alone, WITHOUT_KERNELS)[0]


def _matrix(product: MatrixProduct, problem: Problem, run: Reduce) -> Tensor:
    """The product's matrix, as (batches or 1, the vector's features, the product's features)."""
    entries, size = _values(product.matrix, problem, run)[:, 0], product.vector.size
    if product.is_on_the_right:
        return torch.unflatten(entries, -1, (size, -1))
    return torch.unflatten(entries, -1, (-1, size)).mT


def _product(a: Tensor, b: Tensor) -> Tensor:
    product: Tensor = _Product.apply(a, b)
    return product


def _slab_length(count: int, features: int) -> int | None:
    """Up to eight slabs keep the copies in float64 below the size of the data. Symbolic sizes take one."""
    is_large = type(count * features) is int and count * features > _MOST_COPIED
    return max(-(-count // 8), _MOST_COPIED // features) if is_large else None


def _unless_unused(points: Tensor, factors: Tensor) -> Tensor:
    """The points, without inf or NaN where their factors are all 0: a point that is masked out may hold anything."""
    return points.where((factors != 0).any(-1, keepdim=True) | points.isfinite(), 0)


class _Product(torch.autograd.Function):
    """a @ b, added in float64.

    So neither TF32 nor autocast lowers it, and a float32 point's image does not depend on the points beside it.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        wide = torch.float64 if has_float64(a.device) else a.dtype
        batches, (rows, inner), columns = max(a.shape[0], b.shape[0]), a.shape[1:], b.shape[2]
        if rows >= inner and (step := _slab_length(rows, batches * (inner + columns))):
            return torch.cat([(part.to(wide) @ b.to(wide)).to(a.dtype) for part in a.split(step, 1)], 1)
        step = _slab_length(inner, batches * (rows + columns))
        parts = zip(a.split(step, 2), b.split(step, 1), strict=True) if step else [(a, b)]
        return reduce(torch.add, (left.to(wide) @ right.to(wide) for left, right in parts)).to(a.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, Tensor | None]:
        a, b = ctx.saved_tensors
        of_a = _product(cotangent, b.mT).sum_to_size(a.shape) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return of_a, None
        return of_a, _product(_unless_unused(a, cotangent).mT, _unless_unused(cotangent, a)).sum_to_size(b.shape)

    @staticmethod
    def jvp(ctx: Any, of_a: Tensor, of_b: Tensor) -> Tensor:
        a, b = ctx.saved_tensors
        return _product(of_a, b) + _product(a, of_b)
