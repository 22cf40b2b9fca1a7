"""Soft-DTW, whose table and whose derivatives are scans."""

from functools import partial

import pytest
import torch

from redux import LazyTensor, Vi, Vj

from ..support.contract import assert_holds
from ..support.dense import Dense


@pytest.fixture
def general(engine):
    if engine.name not in ("torch", "simd", "direct"):
        pytest.skip("soft-DTW has no fold to take on tiles")
    return engine


@pytest.mark.parametrize("lengths", [(1, 1), (1, 5), (2, 2), (7, 3), (3, 7), (20, 17), (66, 65)], ids=str)
@pytest.mark.parametrize("gamma", [0.01, 1.0])
def test_values_and_gradients(general, lengths, gamma):
    x, y = (torch.randn(count, length).cumsum(1) / 4 for count, length in zip((4, 5), lengths, strict=True))
    leaves = [x[:, None], y[None], torch.tensor([gamma])]

    def results(wrap, options, *given):
        x, y, gamma = map(wrap, given)
        total = (-x.softdtw_sqdist(y, gamma) / sum(lengths)).exp().sum(1, **options)
        return [total, *torch.autograd.grad(total.square().sum(), given, materialize_grads=True)]

    got = results(
        LazyTensor, {"engine": general.name}, *(t.to(general.device).detach().requires_grad_() for t in leaves)
    )
    assert_holds([each.cpu() for each in got], partial(results, Dense, {}), leaves, 3)


def test_higher_derivatives_in_both_modes(general):
    def total(x, y, gamma):
        return Vi(x).softdtw_sqdist(Vj(y), LazyTensor(gamma)).sum(1, engine=general.name)

    def gradient(*given):
        return torch.autograd.grad(total(*given).square().sum(), given[0], create_graph=True)[0]

    shapes = (2, 4), (3, 3), (1,)
    leaves = [(0.5 + torch.rand(shape, dtype=torch.float64)).to(general.device).requires_grad_() for shape in shapes]
    assert torch.autograd.gradcheck(total, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(total, leaves, check_fwd_over_rev=True)
    if general.name == "torch":
        assert torch.autograd.gradgradcheck(gradient, leaves, check_fwd_over_rev=True, fast_mode=True)


def test_the_nearest_series_and_their_gradient(general):
    x, y = torch.randn(30, 12, requires_grad=True), torch.randn(700, 9)
    want = Dense(x[:, None]).softdtw_sqdist(Dense(y[None]), 0.1).Kmin_argKmin(3, 1)
    got = Vi(x.to(general.device)).softdtw_sqdist(Vj(y.to(general.device)), 0.1).Kmin_argKmin(3, 1, engine=general.name)
    assert torch.equal(got[1].cpu(), want[1])
    gradients = (torch.autograd.grad(values.sum(), x)[0] for values, _ in (got, want))
    torch.testing.assert_close(*gradients, rtol=2e-4, atol=1e-4)


def test_series_of_one_side(device):
    x, y, template = torch.randn(6, 1, 5), torch.randn(1, 7, 1), torch.randn(4)

    def total(wrap, *given):
        x, y, template = map(wrap, given)
        return [(x.softdtw_sqdist(template, 0.5) * y).sin().sum(1)]

    got = total(LazyTensor, *(each.to(device) for each in (x, y, template)))
    assert_holds([got[0].cpu()], partial(total, Dense), [x, y, template])
