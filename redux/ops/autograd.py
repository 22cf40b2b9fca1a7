"""Reductions under autograd and `torch.func`. A derivative is another reduction, so every order is differentiable."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..formulas.reductions import Reduction, directional
from ..formulas.variables import variables
from ..runtime import slabs, windows
from ..runtime.devices import as_float64, like
from ..runtime.dispatch import backend_for
from ..runtime.problem import Chunk, Options, Problem, slices
from ..runtime.pytorch_internals import is_transformed, is_view, with_forward_gradients
from ..runtime.slabs import slab_length
from ..runtime.states import State
from . import matrices, operators
from .adjoints import AdjointPass, separate_passes, shared_passes

_COPIES = 4  # of a sum's result that a back end may hold at once, in its splits and their merge
_RIDERS_PAIRS = 2**28  # for fewer, the launches of a sum with riders take longer than the products that it saves


@dataclass(frozen=True)
class ReductionFunction:
    """A reduction as a function of its tensors: it holds everything else, and computes the derivatives.

    It is no tuple, since `torch.func` would look for tensors in one. It holds the options because the backward pass
    runs on another thread, outside any `redux.precision`.
    """

    reduction: Reduction
    sizes: Problem  # with no tensors
    options: Options

    def run(self, tensors: Sequence[Tensor]) -> State:
        return reduce(self.reduction, self.sizes._replace(tensors=tensors), self.options)

    def gradients(self, tensors: Sequence[Tensor], needed: Sequence[bool], *given: Tensor) -> list[Tensor | None]:
        """The gradient for each tensor that is `needed`, and None for the others.

        `given` is the cotangent of the total, followed by the shift in an "exp_sum".
        """
        problem = self.sizes._replace(tensors=(*tensors, *given))
        options = self.options._replace(is_gradient=True)
        found: dict[int, Tensor] = {}
        for step, nodes, is_transposed in _adjoint_passes(self.reduction, tuple(needed), problem, options):
            own = problem.transposed() if is_transposed else problem
            numbers = [node.data[0] for node in nodes]
            if len(nodes) == 1:
                found[numbers[0]] = _summed_to(tensors[numbers[0]].shape, step, own, options)
                continue
            parts = reduce(step, own, options)[0].split([node.size for node in nodes], 2)
            for number, part in zip(numbers, parts, strict=True):
                found[number] = part.sum_to_size(tensors[number].shape).contiguous()
        return [
            found[number] if number in found else torch.zeros_like(tensor) if needed[number] else None
            for number, tensor in enumerate(tensors)
        ]

    def tangent(self, tensors: Sequence[Tensor], directions: Sequence[Tensor | None], *shift: Tensor) -> Tensor:
        """The total's derivative along `directions`, one for each tensor (forward mode). An "exp_sum" needs `shift`."""
        shape = self.sizes.batches, self.sizes.rows, self.reduction.width
        tangent = tensors[0].new_zeros(shape, dtype=self.sizes.spec.dtype)
        for node in variables(*self.reduction.terms):
            direction = directions[node.data[0]]
            if direction is not None and (step := directional(self.reduction, node, len(tensors))):
                problem = self.sizes._replace(tensors=(*tensors, direction, *shift))
                tangent = tangent + reduce(step, problem, self.options._replace(is_gradient=True))[0]
        return tangent

    def mapped(
        self, size: int, axes: Sequence[int | None], tensors: Sequence[Tensor]
    ) -> tuple["ReductionFunction", list[Tensor]]:
        """The function and its tensors, with an axis of `torch.vmap` merged into the batches as the outer one."""
        merged = []
        for tensor, axis in zip(tensors, axes, strict=True):
            if axis is not None or len(tensor) != 1:
                tensor = tensor[None] if axis is None else tensor.movedim(axis, 0)
                tensor = tensor.expand(size, self.sizes.batches, -1, -1).flatten(0, 1)
            merged.append(tensor)
        return replace(self, sizes=self.sizes.with_spec(batches=size * self.sizes.batches)), merged


def reduce(reduction: Reduction, problem: Problem, options: Options) -> State:
    """The state of a reduction over the columns. The total of a "sum" or an "exp_sum" is differentiable."""
    if _takes_products(reduction, problem):
        return matrices.with_products_apart(reduction, problem, options, reduce)
    if not is_tracked(problem.tensors):
        return operators.run(reduction, problem, options)
    sizes = problem._replace(tensors=(), executor=problem.executor and problem.executor.branch())
    state: State = (_Reduce if is_transformed() else _PlainReduce).apply(
        ReductionFunction(reduction, sizes, options), *problem.tensors
    )
    return state


def smallest(reduction: Reduction, problem: Problem, options: Options) -> State:
    """The state of a search. It has no gradient, and goes through `_Reduce` only for the rule of `torch.vmap`."""
    if not is_transformed() and not _takes_products(reduction, problem):
        return operators.run(reduction, problem, options)
    return reduce(reduction, problem._replace(tensors=[tensor.detach() for tensor in problem.tensors]), options)


def _takes_products(reduction: Reduction, problem: Problem) -> bool:
    """Whether PyTorch takes matrix products out of the reduction (matrices.py).

    That adds variables, which an executor and a solve cannot follow, since they know the variables by number.
    """
    return matrices.has_products(reduction) and problem.executor is None and problem.reuse is None


def _adjoint_passes(
    reduction: Reduction, needed: tuple[bool, ...], problem: Problem, options: Options
) -> tuple[AdjointPass, ...]:
    """Gradients share no pass under an executor, nor where a result must be added up in slabs to save memory."""
    alone = separate_passes(reduction, needed)
    if len(alone) < 2 or problem.executor or problem.tensors[0].is_meta:
        return alone
    spec = problem.spec
    tensors = [problem.tensors[own.variables[0].data[0]] for own in alone]
    # The features of the variables that batches or points share. A pass gives their gradients for each, before a sum.
    shared = sum(each.shape[2] for each in tensors if len(each) != spec.batches or each.shape[1] == 1)
    held = sum(each.numel() for each in problem.tensors) * spec.dtype.itemsize
    if any(
        slab_length(spec.batches * n, _COPIES * shared * spec.dtype.itemsize, held) for n in (spec.rows, spec.columns)
    ):
        return alone
    backend = backend_for(problem.tensors[0].device, options.engine)
    takes_riders = type(spec.pairs) is not int or spec.pairs >= _RIDERS_PAIRS
    return shared_passes(reduction, needed, backend, spec.dtype, options, takes_riders)


def _summed_to(shape: torch.Size, step: Reduction, problem: Problem, options: Options) -> Tensor:
    """A sum, added over the batches and the rows that share a variable of this shape. Many are taken in slabs."""
    spec = problem.spec
    if shape[:2] == (spec.batches, spec.rows):
        return reduce(step, problem, options)[0]
    row_bytes = _COPIES * step.width * spec.dtype.itemsize
    batches = rows = None  # of a slab; None for all
    if problem.executor is None and shape[0] == 1:
        batches = slab_length(spec.batches, spec.rows * row_bytes)
    if problem.executor is None and shape[1] == 1:
        spare = slabs.SLAB_BYTES if problem.pattern else 0  # each slab of a pattern waits for the device
        rows = slab_length(spec.rows, (batches or spec.batches) * row_bytes, spare)
    if (
        rows
        and problem.pattern
        and (operators.is_traced(problem.tensors) or not problem.columns or not problem.blocks())
    ):
        rows = None  # there is no pattern to read
    if not batches and not rows:
        return reduce(step, problem, options)[0].sum_to_size(shape)
    nodes, of_batches = variables(*step.terms), [*slices(spec.batches, batches or spec.batches)]
    if rows and problem.pattern:
        parts = windows.row_slabs(problem, nodes, of_batches, rows)
    else:
        cuts = product(of_batches, slices(spec.rows, rows or spec.rows))
        parts = (problem.part(nodes, Chunk(*cut, slice(0, spec.columns))) for cut in cuts)
    totals = (as_float64(reduce(step, part, options)[0].sum_to_size(shape)) for part in parts)
    return like(functools.reduce(torch.add, totals), problem.tensors[0])


def is_tracked(tensors: Sequence[Tensor]) -> bool:
    """Whether autograd or a transform of `torch.func` may follow these tensors."""
    return (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)) or is_transformed()


def forward_inputs(ctx: Any) -> list[Tensor]:
    """The tensors saved for `jvp`, without this level's tangents but with those of outer transforms."""
    return [forward_ad.unpack_dual(tensor).primal for tensor in ctx.saved_tensors]


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(function: ReductionFunction, *tensors: Tensor) -> State:
        first, *rest = operators.run(function.reduction, function.sizes._replace(tensors=tensors), function.options)
        return first.clone() if is_view(first) else first, *rest  # autograd forbids editing a view returned from here

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: State) -> None:
        ctx.function, *tensors = inputs
        ctx.count = len(tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*tensors, *output[1:])
        ctx.save_for_forward(*tensors, *output[1:])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if cotangent is None:
            return (None,) * len(ctx.needs_input_grad)
        function: ReductionFunction = ctx.function
        saved = ctx.saved_tensors
        return None, *function.gradients(saved[: ctx.count], ctx.needs_input_grad[1:], cotangent, *saved[ctx.count :])

    @staticmethod
    def jvp(ctx: Any, _: None, *directions: Tensor | None) -> tuple[Tensor | None, ...]:
        with with_forward_gradients():
            saved = forward_inputs(ctx)
            shift = saved[ctx.count :]
            tangent = ctx.function.tangent(saved[: ctx.count], directions, *shift)
            return (tangent, None) if shift else (tangent,)

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int | None, ...], function: ReductionFunction, *tensors: Tensor
    ) -> tuple[State, int]:
        larger, merged = function.mapped(info.batch_size, axes[1:], tensors)
        return tuple(torch.unflatten(t, 0, (info.batch_size, function.sizes.batches)) for t in larger.run(merged)), 0


class _PlainReduce(torch.autograd.Function):
    """`_Reduce` outside any transform. PyTorch binds the signature of a function with `setup_context` at each call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> State:
        state = _Reduce.forward(*inputs)
        _Reduce.setup_context(ctx, inputs, state)
        return state

    backward = staticmethod(_Reduce.backward)


def _setup_operator_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    """An exported program calls the operators directly, not through `_Reduce`, so they need a gradient of their own."""
    reduction, problem, options = operators.from_arguments(*inputs)
    ctx.function = ReductionFunction(reduction, problem._replace(tensors=()), options)
    ctx.count = len(problem.tensors)
    ctx.mark_non_differentiable(*(output if reduction.kind == "smallest" else output[1:]))
    ctx.save_for_backward(*problem.tensors, *output[1:])


def _operator_gradients(ctx: Any, cotangents: list[Tensor]) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    needed, pattern, *_ = ctx.needs_input_grad
    gradients = ctx.function.gradients(saved[: ctx.count], needed, cotangents[0], *saved[ctx.count :])
    return gradients, [None] * len(pattern), None, None


for _operator in (operators.reduce, operators.reduce_waiting):
    _operator.register_autograd(_operator_gradients, setup_context=_setup_operator_context)
