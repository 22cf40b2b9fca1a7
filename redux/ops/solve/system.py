"""`solve`: a linear system whose matrix is a formula, with its options and their checks."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...formulas.graph import PARAMETER
from ...formulas.limits import check_reduced
from ...formulas.reductions import summation
from ..autograd import ReductionFunction
from ..expression import Expression
from ..inputs import from_numpy
from ..options import check_choice, check_integer, refuse
from ..request import Request, place
from .iterations import Convergence
from .solver import Settings, Solver, replaced

_OWN = "alpha", "x0", "return_info"  # the options of `solve` that are not in `Settings`


class System(NamedTuple):
    """A call of `solve`: the formula's sum is linear in variable `unknown`, and variable `right` is the right side."""

    unknown: int
    right: int
    over_rows: bool
    exported: Callable[[Tensor], Any]  # gives a preconditioner the user's kind of array
    is_flat: bool = False  # whether the right side was a vector (M,)

    def run(self, expression: Expression, keywords: Any) -> Any:
        settings = _checked(Settings(**{key: value for key, value in keywords.items() if key in Settings._fields}))
        refuse(keywords, ("out", "group", "memory"), "solve")
        others: Any = {key: value for key, value in keywords.items() if key not in (*Settings._fields, *_OWN)}
        check_reduced(expression.formula)
        request = place(expression, others, self.over_rows).with_exact_integers(unknown=self.unknown)
        problem = request.problem()
        reduction = summation(request.expression.formula)
        right = expression.bindings[self.right]
        if not problem.rows == problem.columns == right.points or right.axes == PARAMETER:
            raise ValueError(
                f"solve needs a square kernel with a row for each point of the right side, and has {problem.rows} "
                f"rows, {problem.columns} columns and {right.points} points"
            )
        if not reduction.width == right.size == expression.bindings[self.unknown].size:
            sizes = f"{reduction.width}, {expression.bindings[self.unknown].size} and {right.size}"
            raise ValueError(f"solve needs a formula, an unknown and a right side of one size, not of sizes {sizes}")

        shape = (*expression.batch, problem.rows) if self.is_flat else (*expression.batch, problem.rows, right.size)
        b = problem.tensors[self.right].expand(problem.batches, -1, -1)
        function = ReductionFunction(reduction, problem._replace(tensors=()), request.options)
        reports: list[Convergence] | None = [] if keywords.get("return_info") else None
        solver = Solver(function, self.unknown, settings, shape, lambda r: self.exported(r.to(request.home)), reports)
        if settings.preconditioner == "pivoted_cholesky" and solver.kernel is None:
            raise ValueError("the preconditioner 'pivoted_cholesky' needs a scalar kernel times the unknown")
        tensors = [*replaced(problem.tensors, self.unknown, b), self._alpha(keywords.get("alpha", 1e-10), b, request)]
        solution = request.delivered(solver.run(tensors, _start(keywords.get("x0"), shape, b))).view(shape)
        if reports == []:
            raise RuntimeError("return_info needs real data: a traced program has no iterations to report")
        return (solution, reports[0]) if reports else solution

    def _alpha(self, alpha: Any, b: Tensor, request: Request) -> Tensor:
        """The option `alpha` as a tensor (batches or 1, points or 1, columns or 1)."""
        if isinstance(alpha, Real):
            return torch.full((1, 1, 1), float(alpha), dtype=b.dtype, device=b.device)
        given = from_numpy(alpha)
        batch = request.expression.batch
        if not isinstance(given, Tensor):
            raise TypeError(f"alpha is a number or a tensor, not this {type(alpha).__name__}")
        tensor: Tensor = torch.atleast_2d(given[..., None] if self.is_flat else given)
        whole = (*batch, *b.shape[1:])
        if tensor.dim() > len(whole) or any(
            n not in (1, m) for n, m in zip(tensor.shape[::-1], whole[::-1], strict=False)
        ):
            raise ValueError(f"alpha of shape {tuple(tensor.shape)} does not broadcast to the solution's, {whole}")
        return tensor.to(b).expand(*batch, -1, -1).reshape(len(b), *tensor.shape[-2:])


def _start(x0: Any, shape: tuple[int, ...], b: Tensor) -> Tensor | None:
    """The option `x0`, shaped like b. The solution does not depend on it, so it has no gradient."""
    if x0 is None:
        return None
    given = torch.as_tensor(from_numpy(x0))
    if given.shape != shape:
        raise ValueError(f"x0 has the shape {tuple(given.shape)}, and the solution {shape}")
    return given.detach().to(b).reshape(b.shape)


def _checked(settings: Settings) -> Settings:
    eps, max_iter, preconditioner, rank, progress = settings
    eps = eps.item() if isinstance(eps, Tensor) and eps.numel() == 1 else eps
    if not isinstance(eps, Real) or not eps >= 0:
        raise ValueError(f"eps is a relative tolerance, a number from 0, not {eps!r}")
    if preconditioner is not None and not callable(preconditioner):
        check_choice("preconditioner", preconditioner, ["pivoted_cholesky"])
    max_iter = None if max_iter is None else check_integer("max_iter", max_iter, 1)
    return Settings(float(eps), max_iter, preconditioner, check_integer("rank", rank, 1), bool(progress))
