"""The bounds on how fast a formula changes with a squared distance, against autograd."""

import random

import pytest
import torch

from redux import LazyTensor
from redux.formulas.accuracy.sensitivity import sensitivity
from redux.formulas.variables import variables
from redux.ops.request import problem_of
from redux.runtime.aten.evaluate import evaluate

SQUARES = torch.logspace(-6, 2, 65, dtype=torch.float64)
STEPS = [
    lambda a, b, c: a + c,
    lambda a, b, c: c + a * c,
    lambda a, b, c: a + b,
    lambda a, b, c: a * b,
    lambda a, b, c: -a,
    lambda a, b, c: a - c,
    lambda a, b, c: a.abs(),
    lambda a, b, c: a.abs().sqrt(),
    lambda a, b, c: c / a,
    lambda a, b, c: a**2,
    lambda a, b, c: a.atan(),
    lambda a, b, c: b / a,
    lambda a, b, c: (a / 50).exp(),
    lambda a, b, c: a.abs().log(),
    lambda a, b, c: a.abs().log1p(),
    lambda a, b, c: a.abs() ** c,
    lambda a, b, c: a.abs().rsqrt(),
    lambda a, b, c: a.sin(),
    lambda a, b, c: a.where(b > c, b),
]


def bound_on(kernel, is_near):
    """The bound on the kernel's relative change at each of SQUARES, or None if there is none."""
    square = LazyTensor(SQUARES[:, None], 0) * LazyTensor(SQUARES.new_ones(1, 1), 1)
    expression = kernel(square)._expression
    bound = sensitivity(expression.formula, square._expression.formula, is_positive=True, is_near=is_near).relative
    if bound is None:
        return None
    tensors = problem_of(expression).tensors
    known = {node: tensors[node.data[0]] for node in variables(expression.formula)}
    coefficients = evaluate(tuple(bound.values()), known, tensors[0])
    return sum(c.flatten() * SQUARES**power for power, c in zip(bound, coefficients, strict=True))


@pytest.mark.parametrize("is_near", [False, True])
def test_no_formula_changes_faster_than_its_bound(is_near):
    finite = 0
    for seed in range(1000):

        def kernel(square, seed=seed):
            chance, parts = random.Random(seed), [square]
            for _ in range(chance.randint(1, 5)):
                number = chance.choice([-3.0, -0.02, 0.004, 0.7, 30.0])
                parts.append(chance.choice(STEPS)(parts[-1], chance.choice(parts), number))
            return parts[-1]

        square = SQUARES.clone().requires_grad_()
        value = kernel(square)
        change = (torch.autograd.grad(value.sum(), square)[0] / value).abs()
        bound = bound_on(kernel, is_near)
        if bound is not None:
            is_known = change * SQUARES < 1e8  # beyond that, as in sin(1e17), float64 is no reference
            assert not (change > bound * (1 + 1e-6))[is_known].any(), seed
            finite += bool(bound.isfinite().all())
    assert finite > 500


def test_a_sum_changes_no_faster_than_its_fastest_addend():
    torch.testing.assert_close(bound_on(lambda s: s.sqrt() + 3 * s + s**2, is_near=False), 2 / SQUARES)


def test_a_kernel_that_is_flat_at_0_has_a_bound_that_stays_finite():
    torch.testing.assert_close(bound_on(lambda s: (4 + s) ** -2, is_near=True), torch.full_like(SQUARES, 0.5))
