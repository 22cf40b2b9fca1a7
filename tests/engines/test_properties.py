"""Seeded random formulas, sizes and reductions, against dense float64."""

import random

import pytest
import torch

from redux import LazyTensor

from ..support.contract import assert_holds
from ..support.dense import Dense, assert_matches, error
from ..support.table import data

VECTORS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: (a - b) ** 2,
    lambda a, b: a / (1 + b * b),
    lambda a, b: -a,
]
SCALARS = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: (-(a * a) / 50).exp() * b,
    lambda a, b: (1 + a * a).log() - b,
]


def random_formula(seed, leaves):
    """The same seed gives the same formula over lazy or dense leaves. It always holds a product."""
    rng = random.Random(seed)

    def vector(depth):
        if depth == 0:
            return leaves[rng.choice(["x", "y", "x", "y", "p", "q", "scales", "b"])]
        return rng.choice(VECTORS)(vector(depth - 1), vector(rng.randrange(depth)))

    scalar = leaves["x"].sqdist(leaves["y"])
    for _ in range(2):
        scalar = rng.choice(SCALARS)(scalar, vector(2).sum(-1))
    return scalar * vector(1) if rng.random() < 0.3 else scalar


def random_case(engine, seed, dtype):
    """A result, its reference, a leaf, and a function that judges the rows of the result's gradient for that leaf."""
    rng = random.Random(seed)
    tensors = data(rng.randint(2, 90), rng.randint(2, 300), rng.choice([2, 5, 16, 21]), dtype)
    lazy = random_formula(seed, {name: LazyTensor(tensor.to(engine.device)) for name, tensor in tensors.items()})
    dense = random_formula(seed, {name: Dense(tensor) for name, tensor in tensors.items()})
    reduction, axis = rng.choice(["sum", "logsumexp", "max"]), rng.randrange(2)
    got, want = getattr(lazy, reduction)(axis, engine=engine.name), getattr(dense, reduction)(axis)
    leaf = rng.choice("xy")

    def assert_gradient_holds(probe):
        """`probe` weights the entries of the result, and is the same for redux and for the reference."""

        def reference(*values):
            leaves = dict(zip(tensors, values, strict=True))
            formula = random_formula(seed, {name: Dense(tensor) for name, tensor in leaves.items()})
            result = getattr(formula, reduction)(axis)
            return torch.autograd.grad(result, leaves[leaf], probe.to(result))

        gradient = torch.autograd.grad(got, tensors[leaf], probe.to(got), retain_graph=True)
        assert_holds(gradient, reference, list(tensors.values()), gradients=1)

    return got, want, tensors[leaf], assert_gradient_holds


@pytest.mark.parametrize("seed", range(40))
def test_random_formulas(engine, seed):
    """In float64, where a wrong identity cannot hide behind a formula's own cancellation."""
    if engine.name == "wgmma":
        pytest.skip("wgmma has no float64 instruction")
    got, want, leaf, assert_gradient_holds = random_case(engine, seed, torch.float64)
    assert_matches(got, want, 1e-12)
    assert_gradient_holds(want.detach().cos())
    assert error(*(torch.autograd.grad(result.sin().sum(), leaf)[0] for result in (got, want))) <= 1e-8


@pytest.mark.parametrize("seed", range(20))
def test_random_formulas_in_float32(engine, seed):
    got, want, leaf, assert_gradient_holds = random_case(engine, seed, torch.float32)
    assert_matches(got, want, 1e-5)
    assert_gradient_holds(torch.ones_like(want))
    gradient, exact = (torch.autograd.grad(result.sum(), leaf)[0] for result in (got, want))
    assert error(gradient, exact.double()) <= 1e-4


@pytest.mark.parametrize("seed", range(5))
def test_the_order_of_the_columns_does_not_matter(engine, seed):
    torch.manual_seed(seed)
    x, y = torch.randn(90, 1, 19, device=engine.device), torch.randn(1, 1500, 19, device=engine.device)
    order = torch.randperm(1500, device=engine.device)
    plain, shuffled = (LazyTensor(x).sqdist(columns) for columns in (y, y[:, order]))
    assert torch.equal(plain.argKmin(7, 1, engine=engine.name), order[shuffled.argKmin(7, 1, engine=engine.name)])
    torch.testing.assert_close((-plain).logsumexp(1, engine=engine.name), (-shuffled).logsumexp(1, engine=engine.name))
