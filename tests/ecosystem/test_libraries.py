"""GeomLoss, GPyTorch and TorchDR, unmodified, on redux and against their own dense back ends in float64."""

import importlib
import sys
import warnings
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness

import redux
from redux.runtime import dispatch

from ..support.dense import assert_matches, error


@pytest.fixture(scope="module")
def library():
    path = list(sys.path)
    with warnings.catch_warnings(action="ignore"):  # a parallel worker may come here twice
        redux.install_as_pykeops()
    yield importlib.import_module
    sys.path[:] = path
    for name in [name for name in sys.modules if name.partition(".")[0] == "pykeops"]:
        del sys.modules[name]


@contextmanager
def through_redux(is_sparse=False, has_gradients=True):
    """The libraries fall back to dense code without a word."""
    with mock.patch.object(dispatch, "run", wraps=dispatch.run) as run:
        yield
    assert run.called
    assert any(call.args[2].is_gradient for call in run.call_args_list) == has_gradients
    assert any(call.args[1].pattern for call in run.call_args_list) == is_sparse


def loss_and_gradients(loss, *leaves):
    value = loss(*leaves)
    return value, *torch.autograd.grad(value.sum(), leaves)


def measures(features, batch=()):
    x, y = torch.rand(*batch, 300, features), torch.rand(*batch, 400, features) ** 2
    a, b = torch.rand(*batch, 300).softmax(-1), torch.rand(*batch, 400).softmax(-1)
    return [tensor.double().requires_grad_() for tensor in (a, x / features**0.5, b, y / features**0.5)]


def on(device, dtype, tensors):
    return [tensor.detach().to(device, dtype).requires_grad_() for tensor in tensors]


@pytest.mark.parametrize("name", ["sinkhorn", "gaussian", "laplacian", "energy"])
@pytest.mark.parametrize(("features", "batch"), [(3, ()), (24, ()), (24, (2,))])
def test_geomloss_online(library, device, name, features, batch):
    tensors, make = measures(features, batch), library("geomloss").SamplesLoss
    with through_redux():
        got = loss_and_gradients(make(name, blur=0.2, backend="online"), *on(device, torch.float32, tensors))
    # Its dense distances are at least 1e-4, from a point to itself too.
    with mock.patch.object(torch, "clamp_min", lambda square, _: square.where(square > 1e-12, 1e-300)):
        assert_matches(got, loss_and_gradients(make(name, blur=0.2, backend="tensorized"), *tensors), 1e-4)


def test_geomloss_multiscale_mmd(library, device):
    tensors, make = measures(3), library("geomloss").SamplesLoss
    sparse = make("gaussian", blur=0.03, truncate=6, cluster_scale=4, backend="multiscale")
    with through_redux(is_sparse=True):
        got = loss_and_gradients(sparse, *on(device, torch.float32, tensors))
    assert_matches(got, loss_and_gradients(make("gaussian", blur=0.03, backend="tensorized"), *tensors), 1e-4)


def test_geomloss_multiscale_sinkhorn(library, device):
    """It takes other steps than the dense loop, so the two agree only as far as they converge.

    So it is also held to the same steps, with GeomLoss's dense softmin under the same pattern.
    """
    tensors, make = measures(3), library("geomloss").SamplesLoss
    sparse = make(blur=0.03, scaling=0.9, cluster_scale=0.15, backend="multiscale")
    with through_redux(is_sparse=True):
        got = loss_and_gradients(sparse, *on(device, torch.float32, tensors))
    converged = loss_and_gradients(make(blur=0.03, scaling=0.9, backend="tensorized"), *tensors)
    assert max(map(error, got, converged)) <= 0.05

    def dense_softmin(eps, cost, potential, log_conv):
        x, y, _, _, ranges = cost
        squares = samples.squared_distances(x, y) / 2
        if ranges is not None:
            is_kept, ends = torch.zeros_like(squares, dtype=torch.bool), ranges[1].tolist()
            for rows, blocks in zip(ranges[0], ranges[2].tensor_split(ends), strict=False):
                for columns in blocks:
                    is_kept[slice(*rows), slice(*columns)] = True
            squares = squares.where(is_kept, torch.inf)
        return samples.softmin_tensorized(eps, squares[None], potential[None])[0]

    samples = library("geomloss._legacy.sinkhorn_samples")
    with mock.patch.object(samples, "softmin_multiscale", dense_softmin):
        assert_matches(got, loss_and_gradients(sparse, *tensors), 1e-4)


def test_geomloss_solves_on_arrays(library):
    x, y, ot = torch.rand(30, 2).double().numpy(), torch.rand(40, 2).double().numpy(), library("geomloss.ot")
    with through_redux(has_gradients=False):
        got = ot.solve_sample(x, y, reg=0.1, max_iter=100).plan
    with mock.patch.object(library("geomloss._backends"), "keops_available", False):
        np.testing.assert_allclose(got, ot.solve_sample(x, y, reg=0.1, max_iter=100).plan, rtol=1e-10)


@pytest.mark.parametrize("name", ["RBFKernel", "MaternKernel", "PeriodicKernel"])
@pytest.mark.filterwarnings("ignore:CG terminated")  # every solve runs to its limit, well past convergence
def test_gpytorch_trains_and_predicts(library, device, name):
    gpytorch = library("gpytorch")
    settings = gpytorch.settings

    class Model(gpytorch.models.ExactGP):
        def __init__(self, x, y, kernels):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.kernel = gpytorch.kernels.ScaleKernel(getattr(kernels, name)(ard_num_dims=12))

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], self.kernel(x))

    x, new = (torch.rand(count, 12, dtype=torch.float64, device=device) / 4 for count in (150, 60))
    y = (20 * x[:, 0]).sin()

    def train_and_predict(kernels):
        torch.manual_seed(0)  # for the probes of the trace
        model = Model(x, y, kernels).to(device, torch.float64)
        optimiser, found = torch.optim.SGD(model.parameters(), 0.5), []
        for _ in range(2):
            optimiser.zero_grad()
            loss = -gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y)
            loss.backward()
            optimiser.step()
            found += [loss, *(parameter.grad.clone() for parameter in model.parameters())]
        prediction = model.eval()(new)
        return tuple(tensor.cpu() for tensor in (*found, prediction.mean, prediction.variance))

    with (
        settings.max_cholesky_size(10),
        settings.cg_tolerance(1e-9),
        settings.eval_cg_tolerance(1e-9),
        settings.max_cg_iterations(60),
    ):
        with through_redux():
            got = train_and_predict(gpytorch.kernels.keops)
        assert_matches(got, train_and_predict(gpytorch.kernels), 1e-4)


@pytest.fixture
def digits(device):
    """Noise keeps their distances from tying."""
    return (torch.tensor(load_digits().data[:300]) + torch.randn(300, 64) / 100).to(device)


@pytest.mark.parametrize("name", ["TSNE", "SNE", "LargeVis", "InfoTSNE"])
def test_torchdr(library, digits, name):
    def embedding(backend):
        method = getattr(library("torchdr"), name)(backend=backend, max_iter=10, random_state=0, device=digits.device)
        return method.fit_transform(digits.clone())

    with through_redux(has_gradients=name in ("TSNE", "SNE")):
        got = embedding("keops")
    assert_matches(got, embedding(None).cpu(), 1e-6)


def test_torchdr_umap(library, digits):
    """Its schedule of edges turns on the last bit of an affinity, so two embeddings agree only in their quality."""

    def run(backend):
        torchdr, options = library("torchdr"), {"backend": backend, "device": digits.device}
        embedding = torchdr.UMAP(max_iter=100, random_state=0, **options).fit_transform(digits.clone())
        quality = trustworthiness(digits.cpu(), embedding.detach().cpu())
        return tuple(t.cpu() for t in torchdr.UMAPAffinity(**options)(digits.clone())), quality

    with through_redux(has_gradients=False):
        graph, quality = run("keops")
    dense_graph, dense_quality = run(None)
    assert_matches(graph, dense_graph, 1e-9)
    assert quality == pytest.approx(dense_quality, abs=0.01) and quality > 0.95
