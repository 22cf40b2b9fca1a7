"""`solve`: a linear system whose matrix is a formula, with its options and their checks."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .autograd import Job
from .bindings import Bound
from .formulas.graph import PARAMETER
from .formulas.limits import check_reduced
from .formulas.reductions import summation
from .inputs import from_numpy
from .options import check_choice
from .placement import Work, place
from .solver import Settings, Solver, replaced


class System(NamedTuple):
    """The formula's sum is linear in variable number `unknown`. Variable number `right` holds the right side."""

    unknown: int
    right: int
    over_rows: bool
    exported: Callable[[Tensor], Any]  # gives a preconditioner the user's kind of array
    is_flat: bool = False  # whether the right side was a vector (M,)

    def run(self, bound: Bound, keywords: Any) -> Tensor:
        settings = _checked(Settings(**{key: value for key, value in keywords.items() if key in Settings._fields}))
        for option in ("out", "group", "memory"):
            if keywords.get(option) is not None:
                raise TypeError(f"solve has no option {option!r}")
        others: Any = {key: value for key, value in keywords.items() if key not in Settings._fields}
        check_reduced(bound.formula)
        work = place(bound, others, self.over_rows)
        problem, reduction, right = work.problem(), summation(work.bound.formula), bound.bindings[self.right]
        if not problem.rows == problem.columns == right.points or right.axes == PARAMETER:
            raise ValueError(
                f"solve needs a square kernel with a row for each point of the right side, and has {problem.rows} "
                f"rows, {problem.columns} columns and {right.points} points"
            )
        if not reduction.width == right.size == bound.bindings[self.unknown].size:
            sizes = f"{reduction.width}, {bound.bindings[self.unknown].size} and {right.size}"
            raise ValueError(f"solve needs a formula, an unknown and a right side of one size, not of sizes {sizes}")

        shape = (*bound.batch, problem.rows) if self.is_flat else (*bound.batch, problem.rows, right.size)
        b = problem.tensors[self.right].expand(problem.batches, -1, -1)
        job = Job(reduction, problem._replace(tensors=()), work.options)
        solver = Solver(
            job, self.unknown, settings._replace(alpha=None), shape, lambda r: self.exported(r.to(work.home))
        )
        if settings.preconditioner == "pivoted_cholesky" and solver.kernel is None:
            raise ValueError("the preconditioner 'pivoted_cholesky' needs a scalar kernel times the unknown")
        tensors = replaced(problem.tensors, self.unknown, b)
        return work.delivered(solver.run([*tensors, self._alpha(settings.alpha, b, work)])).view(shape)

    def _alpha(self, alpha: Any, b: Tensor, work: Work) -> Tensor:
        """(batches or 1, points or 1, columns or 1)."""
        if isinstance(alpha, Real):
            return torch.full((1, 1, 1), float(alpha), dtype=b.dtype, device=b.device)
        given, batch = from_numpy(alpha), work.bound.batch
        if not isinstance(given, Tensor):
            raise TypeError(f"alpha is a number or a tensor, not this {type(alpha).__name__}")
        tensor: Tensor = torch.atleast_2d(given[..., None] if self.is_flat else given)
        whole = (*batch, *b.shape[1:])
        if tensor.dim() > len(whole) or any(
            n not in (1, m) for n, m in zip(tensor.shape[::-1], whole[::-1], strict=False)
        ):
            raise ValueError(f"alpha of shape {tuple(tensor.shape)} does not broadcast to the solution's, {whole}")
        return tensor.to(b).expand(*batch, -1, -1).reshape(len(b), *tensor.shape[-2:])


def _checked(settings: Settings) -> Settings:
    if not isinstance(settings.eps, Real) or not settings.eps >= 0:
        raise ValueError(f"eps is a relative tolerance, a number from 0, not {settings.eps!r}")
    for name, value in (("max_iter", settings.max_iter), ("rank", settings.rank)):
        if not isinstance(value, Integral) or value < 1:
            raise ValueError(f"{name} is an integer from 1, not {value!r}")
    if settings.preconditioner is not None and not callable(settings.preconditioner):
        check_choice("preconditioner", settings.preconditioner, ["pivoted_cholesky"])
    alpha, eps, max_iter, preconditioner, rank, progress = settings
    return Settings(alpha, float(eps), int(max_iter), preconditioner, int(rank), bool(progress))
