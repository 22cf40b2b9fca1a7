"""Matrices of parameters: products with each point, distances under a matrix, and networks on a pair's features."""

from functools import partial, reduce
from itertools import pairwise
from unittest import mock

import pytest
import torch

from redux import LazyTensor, Pm, Vi, Vj
from redux.ops import matrices

from ..conftest import TENSOR_ENGINE
from ..support.clouds import CLOUDS
from ..support.contract import assert_holds
from ..support.decaying import gauss
from ..support.dense import Dense


def check(formula, leaves, device, reduction="sum", **options):
    def results(wrap, options, *given):
        found = getattr(formula(*map(wrap, given)), reduction)(given[0].dim() - 2, **options)
        return [found, *torch.autograd.grad(found.sin().sum(), given)]

    got = results(LazyTensor, options, *(leaf.detach().to(device).requires_grad_() for leaf in leaves))
    assert_holds([each.cpu() for each in got], partial(results, Dense, {}), leaves, len(leaves))


def metric(kind, size):
    roots = torch.randn(size, size) / size**0.5
    if kind == "ill-conditioned":
        roots = torch.linalg.qr(roots).Q * torch.logspace(0, -3, size)
    elif kind == "low-rank":
        roots = roots[:, :2]
    square = roots @ roots.T + torch.eye(size) * (kind == "plain")
    return (square + (roots - roots.T if kind == "unsymmetric" else 0)).flatten()


@pytest.mark.parametrize("kind", ["plain", "unsymmetric", "ill-conditioned", "low-rank"])
@pytest.mark.parametrize("size", [12, 33])
def test_a_distance_under_a_matrix(engine, kind, size):
    name = "direct" if engine.name == "fma" else engine.name
    for cloud in [*CLOUDS.values()][size % 2 :: 2]:
        points = cloud(130, size)
        points = (
            points / torch.cdist(points.double(), points.double()).kthvalue(8).values.median().clamp(min=1e-3).float()
        )
        leaves = [points[:40, None], points[None, 20:], metric(kind, size)]
        check(lambda x, y, w: (-x.weightedsqdist(y, w)).exp(), leaves, engine.device, engine=name)


def test_neighbours_under_a_matrix_are_those_as_written(engine):
    x, w = torch.randn(3000, 24).to(engine.device) + 100, metric("ill-conditioned", 24).to(engine.device)
    square = Vi(x[:200]).weightedsqdist(Vj(x), Pm(w))
    values, columns = square.Kmin_argKmin(5, 1, engine="direct" if engine.name == "fma" else engine.name)
    want = Dense(x[:200, None]).weightedsqdist(Dense(x[None]), w).array[..., 0]
    torch.testing.assert_close(values.double(), want.topk(5, largest=False).values, rtol=2e-4, atol=0)
    torch.testing.assert_close(values.double(), want.gather(1, columns), rtol=2e-4, atol=0)


def test_a_distance_under_a_matrix_is_a_product():
    square = Vi(torch.randn(5, 32)).weightedsqdist(Vj(torch.randn(7, 32)), Pm(metric("plain", 32)))
    found = (-square).exp().explain(gpu="sm_90" if TENSOR_ENGINE == "wgmma" else "sm_80")
    assert [each.kind for each in found.subformulas] == ["product"] and found.engine == TENSOR_ENGINE


def network(x, y, *layers):
    return layers[-1].matvecmult(reduce(lambda h, layer: layer.matvecmult(h).sin(), layers[:-1], x - y)) * gauss(x, y)


@pytest.mark.parametrize("widths", [(3, 8, 8, 8), (3, 64, 64, 4), (5, 33, 20, 40), (12, 12)], ids=str)
def test_a_network_on_each_pair(device, widths):
    layers = [torch.randn(a * b) / a**0.5 for a, b in pairwise(widths)]
    check(network, [torch.randn(70, 1, widths[0]) / 2, torch.randn(1, 45, widths[0]) / 2, *layers], device)


def test_a_long_chain_of_products(device):
    turn = torch.linalg.qr(torch.randn(4, 4)).Q.flatten()

    def chain(x, y, a):
        return reduce(lambda v, _: a.matvecmult(v), range(40), x - y).sin()

    check(chain, [torch.randn(9, 1, 4), torch.randn(1, 11, 4), turn], device)


@pytest.mark.parametrize("reduction", ["sum", "logsumexp", "min"])
@pytest.mark.parametrize("batches", [((), ()), ((3,), (1,)), ((1,), (3,))], ids=str)
def test_products_with_each_point(device, reduction, batches):
    def formula(x, y, a, b):
        return -(b * 2).matvecmult(a.matvecmult(x).sin()).sqdist(a.matvecmult(y)[:9]) / 9

    of_points, of_matrices = batches
    points = torch.randn(*of_points, 50, 1, 10), torch.randn(*of_points, 1, 60, 10)
    weights = (torch.randn(*of_matrices, 1, 1, size) / 4 for size in (120, 108))
    with mock.patch.object(matrices, "_product", wraps=matrices._product) as product:
        check(formula, [*points, *weights], device, reduction)
    assert product.call_count >= 3


def test_a_product_on_the_right_has_derivatives_of_every_kind():
    def total(x, y, a):
        return gauss(Vi(x).vecmatmult(Pm(a)), Vj(y)).sum(1)

    leaves = [(torch.randn(*shape, dtype=torch.float64) / 3).requires_grad_() for shape in ((3, 9), (4, 8), (72,))]
    x, y, a = leaves
    torch.testing.assert_close(total(*leaves), gauss(Dense((x @ a.view(9, 8))[:, None]), Dense(y[None])).sum(1))
    assert torch.autograd.gradcheck(total, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(total, leaves, check_fwd_over_rev=True, fast_mode=True)
    stacked = torch.stack([a, 2 * a]).detach()
    torch.testing.assert_close(torch.vmap(partial(total, x, y))(stacked)[1], total(x, y, 2 * a))
    compiled = torch.compile(total, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(f(*leaves).sum(), leaves) for f in (compiled, total)))


def test_a_masked_point_leaves_a_matrixs_gradient_finite(device):
    x, y, a = torch.randn(20, 10).to(device), torch.randn(30, 10).to(device), torch.randn(100).to(device) / 9
    is_real = (torch.arange(30) < 25).to(device)[:, None]

    def gradient(y):
        leaf = a.clone().requires_grad_()
        term = gauss(Vi(x), Pm(leaf).matvecmult(Vj(y))).where(Vj(is_real), 0)
        return torch.autograd.grad(term.sum(1).sum(), leaf)[0]

    torch.testing.assert_close(gradient(y.where(is_real, torch.nan)), gradient(y))


def test_neither_autocast_nor_a_lower_matmul_precision_reaches_a_product(device):
    x, a = torch.randn(200, 40).to(device), torch.randn(1600).to(device) / 40
    kernel = gauss(Pm(a).matvecmult(Vi(x)), Pm(a).matvecmult(Vj(x)))
    want = kernel.sum(1)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, torch.bfloat16):
            assert torch.equal(kernel.sum(1), want)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_masked_point_of_nan_spoils_no_second_derivative(device):
    x, y, matrix = (torch.randn(count, 9, dtype=torch.float64, device=device) / 3 for count in (3, 4, 9))
    matrix.requires_grad_()

    def curvature(x, total):
        (slope,) = torch.autograd.grad(total(x.requires_grad_()).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), matrix)[0]

    is_kept = Vi(torch.tensor([[0], [1], [1]], device=device))
    padded = x.index_fill(0, torch.tensor(0, device=device), torch.nan)
    got = curvature(padded, lambda x: (((Vi(x) @ matrix).tanh() @ matrix) | Vj(y)).where(is_kept, 0).sum(1))
    torch.testing.assert_close(got, curvature(x[1:].clone(), lambda x: (x @ matrix).tanh() @ matrix @ y.T))
