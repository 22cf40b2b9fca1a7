"""The bounded form of a wide kernel in few dimensions."""

from functools import partial
from unittest import mock

import pytest
import torch

from redux import LazyTensor, Vi, Vj
from redux.formulas.accuracy.bounded import bounded_form
from redux.formulas.reductions import summation
from redux.runtime.cuda import backend

from ..conftest import needs_gpu
from ..support.clouds import CLOUDS
from ..support.contract import assert_holds
from ..support.dense import Dense

FORMULAS = {
    "gauss": lambda x, y, b, s: (-x.sqdist(y) / (2 * s[0] ** 2)).exp() * b,
    "growing": lambda x, y, b, s: (x.sqdist(y) / (9 * s[0] ** 2)).exp() * b[0],
    "lengthscales": lambda x, y, b, s: (-(((x - y) / s) ** 2).sum(-1)).exp() * b[0],
    "scaled": lambda x, y, b, s: (-(((x - y) / s[0]) ** 2).sum(-1)).exp(),
    "cubed": lambda x, y, b, s: (-x.sqdist(y) / s[0] ** 2).exp() ** 3,
    "cancelling": lambda x, y, b, s: 1 - (-x.sqdist(y) / s[0] ** 2).exp(),
    "masked": lambda x, y, b, s: (-x.sqdist(y) / s[0] ** 2).exp().where(b[0] > 0.9, 0),
    "forces": lambda x, y, b, s: (-x.sqdist(y) / s[0] ** 2).exp() * (x - y),
}


either_way = pytest.mark.parametrize("features", [3, 7])  # by multiply-adds, or on tensor cores


def two_spots(n, d):
    """All the close pairs lie equally far from the centre, which is the worst case of an expanded square."""
    points = torch.randn(d) * torch.tensor([-1, 0, 1.0]).repeat(n)[:n, None]
    return points + 1e-3 * torch.randn(n, d)


def always():
    return mock.patch.object(backend, "_BOUNDED_PAIRS", 0)


def check(device, name, cloud, features, reach, with_gradients=False, rows=150, columns=700):
    """The contract, where the furthest point is `reach` bandwidths from the centre. Returns if the form was taken."""
    points = (CLOUDS | {"two-spots": two_spots})[cloud](rows + columns, features)
    bandwidth = (points - points.median(0).values).norm(dim=1).max() / reach
    given = (
        points[:rows, None],
        points[None, rows:],
        torch.rand(1, columns, 2),
        bandwidth * (1 + torch.rand(features) / 9),
    )
    leaves = [each.to(device).requires_grad_(n < 3) for n, each in enumerate(given)]
    probe = torch.rand(rows, 1, device=device)

    def results(wrap, options, *given):
        total = FORMULAS[name](*map(wrap, given)).sum(1, **options)
        if not with_gradients:
            return [total]
        return [total, *torch.autograd.grad((total * probe).sum(), given[:3], materialize_grads=True)]

    with always():
        got = results(LazyTensor, {}, *leaves)
    assert_holds(got, partial(results, Dense, {}), leaves, len(got) - 1)
    written = FORMULAS[name](*map(LazyTensor, leaves)).sum(1, engine="direct")
    return not torch.equal(got[0], written)


@needs_gpu
@pytest.mark.parametrize("name", [pytest.param("gauss", marks=pytest.mark.quick), *list(FORMULAS)[1:]])
@either_way
def test_the_contract_on_either_side_of_the_bound(name, features):
    for cloud in (*CLOUDS, "two-spots"):
        for reach in (0.01, 1, 2, 2.8, 3.3, 4.6, 5.5, 30):
            check("cuda", name, cloud, features, reach, with_gradients=name == "gauss")


@needs_gpu
@pytest.mark.parametrize("features", [1, 3, 4, 8])
def test_a_wide_kernel_takes_it_and_a_narrow_one_does_not(features):
    assert check("cuda", "gauss", "two-spots", features, 2.4)
    assert not check("cuda", "gauss", "two-spots", features, 9)


def check_bad_points(device, features):
    """Each spoils the form for its own blocks, whose results are then those of the formula as written."""
    x, y, b = (torch.rand(shape, device=device) for shape in ((90, features), (600, features), (600, 1)))
    for tensor, value in ((x, 50), (y, 1e30), (x, torch.nan), (y, torch.inf), (b, torch.inf), (b, torch.nan)):
        kept, tensor[70, 0] = tensor[70, 0].item(), value
        for formula in (FORMULAS["gauss"], FORMULAS["masked"]):
            kernel = formula(Vi(x), Vj(y), Vj(b), LazyTensor(x.new_ones(3)))
            with always():
                got = kernel.sum(1)
            torch.testing.assert_close(got, kernel.sum(1, engine="direct"), rtol=2e-6, atol=0, equal_nan=True)
        tensor[70, 0] = kept


@needs_gpu
@either_way
def test_points_that_are_far_or_not_finite(features):
    check_bad_points("cuda", features)


@needs_gpu
@either_way
def test_batches_and_a_solve(features):
    x, b = torch.rand(3, 400, features, device="cuda"), torch.rand(3, 400, 1, device="cuda")
    x[1] *= 30
    kernel = (-LazyTensor(x[:, :, None]).sqdist(LazyTensor(x[:, None]))).exp()
    dense = (-torch.cdist(x.double(), x.double()).square()).exp()
    with always():
        product, solution = kernel @ b, kernel.solve(b, alpha=1.0)
    torch.testing.assert_close(product.double(), dense @ b.double(), rtol=2e-5, atol=0)
    torch.testing.assert_close(dense @ solution.double() + solution, b.double(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", FORMULAS)
def test_these_formulas_have_one(name):
    x = torch.ones(2, 3)
    assert bounded_form(summation(FORMULAS[name](Vi(x), Vj(x), Vj(x + 1), LazyTensor(x[0]))._expression.formula), None)


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y: (-x.sqdist(y).sqrt()).exp(),
        lambda x, y: (-x.sqdist(y)).exp() * x.sqdist(y),
        lambda x, y: (-x.sqdist(y) * x[0]).exp(),
        lambda x, y: (-x.sqdist(y)).exp() > 0.5,
        lambda x, y: ((-x.sqdist(y)).exp() - x[0]).ifelse(x[1], y[1]),
        lambda x, y: (x[0] - x.sqdist(y) - y[0]).exp(),
        lambda x, y: (x | y).exp(),
    ],
)
def test_others_have_none(build):
    x = torch.ones(2, 3)
    assert bounded_form(summation(build(Vi(x), Vj(x))._expression.formula), None) is None


def test_only_large_calls_of_the_automatic_engine_take_it():
    kernel = (-Vi(0, 3).sqdist(Vj(1, 3))).exp()
    for points, engine, takes_it in ((10**5, "auto", True), (1000, "auto", False), (10**5, "direct", False)):
        assert ("expanded" in str(kernel.explain(sizes=(points, points), gpu="sm_90", engine=engine))) == takes_it
