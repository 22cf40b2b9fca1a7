"""A linear system under autograd and tracing. Each implicit derivative is another solve."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...formulas.graph import COLUMN, Node
from ...formulas.reductions import adjoint
from ...formulas.variables import variables
from ...runtime.devices import is_capturing
from ...runtime.problem import Reuse
from ...runtime.pytorch_internals import with_forward_gradients
from .. import autograd, operators
from ..autograd import ReductionFunction
from ..inputs import from_numpy
from . import iterations
from .iterations import Convergence
from .preconditioner import low_rank_inverse


class Settings(NamedTuple):
    """The options of `solve` that steer its iterations."""

    eps: float = 1e-6
    max_iter: int | None = None
    preconditioner: Any = None  # "pivoted_cholesky", or a function of a residual that is shaped like the solution
    rank: int = 100
    progress: bool = False

    def text(self) -> str:
        """The settings as JSON. Exported programs hold it, so the stored names are written out."""
        fields = {"eps": self.eps, "max_iter": self.max_iter, "preconditioner": self.preconditioner}
        return json.dumps(fields | {"rank": self.rank, "progress": self.progress})

    @classmethod
    def from_text(cls, text: str) -> Settings:
        fields = json.loads(text)
        return cls(*(fields[name] for name in ("eps", "max_iter", "preconditioner", "rank", "progress")))


def replaced(items: Sequence[Any], index: int, item: Any) -> list[Any]:
    return [*items[:index], item, *items[index + 1 :]]


@dataclass(frozen=True)
class Solver:
    """Solves (K + alpha) a = b, where `function` computes K a and variable number `unknown` holds a.

    Its methods take the formula's tensors, with b in the place of the unknown, followed by alpha.
    """

    function: ReductionFunction
    unknown: int
    settings: Settings
    shape: tuple[int, ...]  # of the solution as the user sees it
    exported: Callable[[Tensor], Any]  # converts a residual for the user's preconditioner
    reports: list[Convergence] | None = None  # each solve appends its convergence here

    @property
    def kernel(self) -> Node | None:
        """The scalar formula that multiplies the unknown, or None. With one, each column is a system of its own."""
        value, weight = self.function.reduction.terms
        is_unknown = weight.op == "variable" and weight.data[0] == self.unknown
        return value if is_unknown and value.size == 1 and weight not in variables(value) else None

    def transposed(self) -> Solver:
        """The solver of the transposed matrix, whose product is the adjoint of this one's."""
        node = next((n for n in variables(*self.function.reduction.terms) if n.data[0] == self.unknown), None)
        reduction = adjoint(self.function.reduction, node, self.unknown) if node else None
        solver = self.for_derivative()
        if node is None or reduction is None:  # the matrix is alpha alone
            return solver
        sizes = self.function.sizes.transposed() if node.axes == COLUMN else self.function.sizes
        return replace(solver, function=replace(solver.function, reduction=reduction, sizes=sizes))

    def for_derivative(self) -> Solver:
        options = self.function.options._replace(is_gradient=True)
        return replace(self, function=replace(self.function, options=options), reports=None)

    def run(self, tensors: Sequence[Tensor], start: Tensor | None = None) -> Tensor:
        """The solution, differentiably. The iterations begin at `start`, or at 0."""
        if not autograd.is_tracked(tensors):
            return self.iterate(tensors, start)
        solution: Tensor = _Solve.apply(self, start, *tensors)
        return solution

    @torch.no_grad()
    def iterate(self, given: Sequence[Tensor], start: Tensor | None) -> Tensor:
        """The solution, below autograd. A traced program gets it from the operator `redux::solve`."""
        *tensors, alpha = (tensor.detach().contiguous() for tensor in given)
        if tensors[0].is_meta:
            return tensors[self.unknown].expand(self.function.sizes.batches, -1, -1).clone()
        if callable(self.settings.preconditioner) or not operators.is_traced(tensors):
            return self.converge(tensors, alpha, start)
        arguments = operators.to_arguments(
            self.function.reduction, self.function.sizes._replace(tensors=tensors), self.function.options
        )
        solution: Tensor = _solve(*arguments, alpha, self.unknown, self.settings.text(), start)
        return solution

    def converge(self, tensors: Sequence[Tensor], alpha: Tensor, start: Tensor | None) -> Tensor:
        """Runs the iterations on real data, and raises or warns if they end far from a solution."""
        b = tensors[self.unknown].expand(self.function.sizes.batches, -1, -1)
        settings = self.settings
        if is_capturing(b.device):
            raise RuntimeError("a CUDA graph cannot capture solve, since the host follows its residual")
        function = replace(self.function, sizes=self.function.sizes._replace(reuse=Reuse(self.unknown, {})))
        solution, found, is_cut_short = b.clone(), Convergence(0, 0.0), False
        if b.numel():
            with torch.autocast(b.device.type, enabled=False):
                solution, found, is_cut_short = iterations.conjugate_gradients(
                    lambda v: function.run(replaced(tensors, self.unknown, v))[0].addcmul(alpha, v),
                    b,
                    start,
                    self._preconditioner(tensors, alpha),
                    axes=(1,) if self.kernel else (1, 2),
                    eps=settings.eps,
                    max_iter=settings.max_iter or iterations.MOST_ITERATIONS,
                    progress=settings.progress,
                )
        if self.reports is not None:
            self.reports.append(found)
        # A cotangent that overflowed goes on as NaN, which is how a gradient scaler finds its scale.
        if not self.function.options.is_gradient or b.isfinite().all():
            iterations.judge(found, settings.eps, b.dtype, is_cut_short and settings.max_iter is not None)
        return solution

    def _preconditioner(self, tensors: Sequence[Tensor], alpha: Tensor) -> iterations.Linear:
        given = self.settings.preconditioner

        def users(residual: Tensor) -> Tensor:
            parts = [from_numpy(given(self.exported(part))) for part in residual.reshape(-1, *self.shape)]
            if not isinstance(parts[0], Tensor) or parts[0].shape != self.shape:
                raise ValueError(f"a preconditioner must return a tensor of the shape that it is given, {self.shape}")
            return torch.stack(parts).to(residual).view(residual.shape)

        if given == "pivoted_cholesky" and self.kernel:
            problem = self.function.sizes._replace(tensors=tensors)
            return low_rank_inverse(self.kernel, problem, alpha, self.settings.rank)
        return users if given else lambda residual: residual


class _Solve(torch.autograd.Function):
    """Implicit differentiation: (K + alpha) a = b, so (K + alpha) da = db - (dK + dalpha) a."""

    @staticmethod
    def forward(solver: Solver, start: Tensor | None, *tensors: Tensor) -> Tensor:
        return solver.iterate(tensors, start)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.solver, _, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, output)
        ctx.save_for_forward(*tensors, output)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        if cotangent is None:
            return (None,) * len(ctx.needs_input_grad)
        *tensors, alpha, solution = ctx.saved_tensors
        solver, index = ctx.solver, ctx.solver.unknown
        pulled = solver.transposed().run([*replaced(tensors, index, cotangent), alpha])
        needed = replaced(ctx.needs_input_grad[2:-1], index, False)
        gradients = solver.function.gradients(replaced(tensors, index, solution), needed, -pulled)
        gradients[index] = pulled.sum_to_size(tensors[index].shape)
        return None, None, *gradients, -(pulled * solution).sum_to_size(alpha.shape)

    @staticmethod
    def jvp(ctx: Any, _: None, __: Tensor | None, *given: Tensor | None) -> Tensor:
        with with_forward_gradients():
            *tensors, alpha, solution = autograd.forward_inputs(ctx)
            *directions, of_alpha = given
            solver, index = ctx.solver, ctx.solver.unknown
            right = -solver.function.tangent(replaced(tensors, index, solution), replaced(directions, index, None))
            right = right if directions[index] is None else right + directions[index]
            right = right if of_alpha is None else right - of_alpha * solution
            tangent: Tensor = solver.for_derivative().run([*replaced(tensors, index, right), alpha])
            return tangent

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int | None, ...], solver: Solver, start: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, int]:
        larger, merged = solver.function.mapped(info.batch_size, axes[2:], tensors)
        if start is not None:
            (start,) = solver.function.mapped(info.batch_size, axes[1:2], [start])[1]
        solution = replace(solver, function=larger).run(merged, start)
        return torch.unflatten(solution, 0, (info.batch_size, solver.function.sizes.batches)), 0


@torch.library.custom_op(
    "redux::solve",
    mutates_args=(),
    schema=f"({operators.SCHEMA}, Tensor alpha, int unknown, str settings, Tensor? start=None) -> Tensor",
    tags=operators.WAITS,
)
def _solve(
    tensors: list[Tensor],
    pattern: list[Tensor],
    sizes: list[int],
    job: str,
    alpha: Tensor,
    unknown: int,
    settings: str,
    start: Tensor | None = None,
) -> Tensor:
    """The iterations as one step of a traced program."""
    reduction, problem, options = operators.from_arguments(tensors, pattern, sizes, job)
    function = ReductionFunction(reduction, problem._replace(tensors=()), options)
    solver = Solver(function, unknown, Settings.from_text(settings), (), torch.as_tensor)
    return solver.converge(problem.tensors, alpha, start).contiguous()


@_solve.register_fake
def _shape(tensors: list[Tensor], _: Any, sizes: list[int], __: str, alpha: Tensor, unknown: int, *___: Any) -> Tensor:
    return tensors[unknown].new_empty(sizes[0], *tensors[unknown].shape[1:])
