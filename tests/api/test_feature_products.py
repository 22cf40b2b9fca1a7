"""`f @ W` and PyTorch's linear layers, on the features of a formula."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import linear

import redux.numpy
from redux import LazyTensor, Vi, Vj

from ..support.dense import assert_matches


def clouds(features, device="cpu", batch=(), **options):
    return [torch.randn(*batch, *sides, features, device=device, **options) for sides in ((7, 1), (1, 9))]


def assert_same_with_gradients(got, want, leaves):
    assert_matches(got, want.cpu(), 1e-5)
    found, wanted = (torch.autograd.grad(each.square().sum(), leaves) for each in (got, want))
    assert_matches(found, tuple(each.double().cpu() for each in wanted), 2e-5)


@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 5), (9, 9), (20, 12)], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_a_matrix_multiplies_the_features(device, batch, shape, is_transposed):
    """With 9 features and 9 columns the shapes would fit a kernel product too, but that takes a scalar formula."""
    x, y = clouds(shape[0], device, batch, requires_grad=True)
    stored = torch.randn(shape[::-1] if is_transposed else shape, device=device, requires_grad=True)
    matrix = stored.t() if is_transposed else stored
    got = (((LazyTensor(x) - LazyTensor(y)).tanh() @ matrix).sin()).sum(len(batch) + 1)
    want = ((x.double() - y).tanh() @ matrix.double().reshape(shape[0], -1)).sin().sum(-2)
    assert_same_with_gradients(got, want, (x, y, stored))


def test_a_metric_from_the_products_of_single_points(device):
    x, y = clouds(20, device, requires_grad=True)
    matrix = (torch.randn(20, 12, device=device) / 20).requires_grad_()
    got = (-(LazyTensor(x) @ matrix).sqdist(torch.matmul(LazyTensor(y), matrix))).exp().sum(1)
    want = (-((x.double() - y) @ matrix.double()).square().sum(-1, keepdim=True)).exp().sum(1)
    assert_same_with_gradients(got, want, (x, y, matrix))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_matrix_is_held_by_reference(is_transposed):
    x, stored = torch.randn(4, 3), torch.randn(3, 3)
    matrix = stored.T if is_transposed else stored
    product = Vi(x) @ matrix
    stored.mul_(2)
    assert_matches(product.to_dense()[:, 0], x.double() @ matrix.double(), 1e-6)


def test_a_scalar_formula_stays_a_matrix():
    """With one column, (1, E) would fit its one feature too."""
    x, v = torch.randn(4, 1), torch.randn(1, 3)
    assert_matches((Vi(x) * Vj(torch.ones(1, 1))) @ v, x.double() @ v.double(), 1e-6)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_network_of_a_distance(is_compiled):
    x, y = clouds(3, requires_grad=True)
    layers = nn.Sequential(nn.Linear(1, 6), nn.SiLU(), nn.Linear(6, 4, bias=False), nn.Tanh())
    last = torch.randn(4, 2)

    def message(x, y):
        return (layers(LazyTensor(x).sqdist(LazyTensor(y))) @ last).sum(1)

    got = (torch.compile(message, backend="aot_eager", fullgraph=True) if is_compiled else message)(x, y)
    exact = copy.deepcopy(layers).double()
    want = (exact((x.double() - y).square().sum(-1, keepdim=True)) @ last.double()).sum(1)
    assert_matches(got, want, 1e-5)
    found = torch.autograd.grad(got.square().sum(), (x, *layers.parameters()))
    wanted = torch.autograd.grad(want.square().sum(), (x, *exact.parameters()))
    assert_matches(found, tuple(each.double() for each in wanted), 2e-5)


@pytest.mark.parametrize("kinds", ["cr", "rc", "cc"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_complex_features_and_matrices(kinds, is_transposed):
    x, matrix = (torch.randn(3, 3, dtype=torch.complex64 if kind == "c" else torch.float32) for kind in kinds)
    matrix = matrix.T if is_transposed else matrix
    want = (x.to(torch.complex128) @ matrix.to(torch.complex128)).to(torch.complex64)
    torch.testing.assert_close((Vi(x) @ matrix).to_dense()[:, 0], want)
    torch.testing.assert_close(linear(Vi(x), weight=matrix.T, bias=x[0]).to_dense()[:, 0], want + x[0])


@pytest.mark.parametrize("order", "CF")
def test_arrays(order):
    x, matrix = np.random.default_rng(0).random((2, 3, 3))
    got = (redux.numpy.Vi(x) @ np.asarray(matrix, order=order)).to_dense()
    assert isinstance(got, np.ndarray)
    np.testing.assert_allclose(got[:, 0], x @ matrix)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda f: f @ torch.ones(5, 2), ValueError, r"\(3,\) or \(3, E\), not \(5, 2\).*one number per pair"),
        (lambda f: f @ torch.ones(2, 3, 2), ValueError, r"\(3,\) or \(3, E\)"),
        (lambda f: f @ torch.ones(()), ValueError, r"\(3,\) or \(3, E\)"),
        (lambda f: f @ f, TypeError, "vecmatmult"),
        (lambda f: f[0] @ torch.ones(1, 2), ValueError, r"takes \(5,\) or \(\*batch, 5, E\).*linear"),
        (lambda f: f.matvec(torch.ones(3)), ValueError, "one number per pair"),
        (lambda f: torch.ones(3) @ f, ValueError, "one number per pair"),
        (lambda f: linear(f, torch.ones(3, 2)), ValueError, r"\(E, 3\), not \(3, 2\)"),
        (lambda f: linear(torch.ones(3), f), TypeError, "matvecmult"),
    ],
)
def test_errors_say_what_fits(call, kind, words):
    with pytest.raises(kind, match=words):
        call(Vi(torch.ones(4, 3)) - Vj(torch.ones(5, 3)))
