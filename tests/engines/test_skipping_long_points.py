"""On a CPU, points of many features skip too: they are ordered along their principal axes, and boxed whole."""

from functools import partial

import pytest
import torch

from redux import LazyTensor, Vi, Vj, cluster
from redux.runtime.cpu import compiler, projection

from ..support import decaying
from ..support.contract import assert_holds
from ..support.decaying import DISTANCES, HOSTILE, SCORES, SUMS, clusters, gauss, sheet
from ..support.dense import Dense
from ..support.processors import expanding, threads
from ..support.walking import always_walking
from .test_skipping import UNSKIPPED, assert_same, assert_same_but_for_rounding, check_sum

PLAIN = UNSKIPPED["cpu"]


@pytest.fixture
def shares():
    with always_walking() as seen:
        yield seen


@pytest.mark.parametrize("name", ["gauss", "laplace", "count", "feature-bandwidths", "forces", "wide", "causal"])
def test_sums_on_hostile_data(shares, name):
    for kind in HOSTILE:
        check_sum("cpu", SUMS[name], sheet(300, 6000, 20, kind=kind))
    assert len(shares) == len(HOSTILE) and shares[0] < 0.8


def test_softmins_on_hostile_data(shares):
    for kind in HOSTILE:
        score = decaying.build(SCORES["sinkhorn"], LazyTensor, sheet(300, 6000, 20, kind=kind))
        want = score.logsumexp(1, **PLAIN)
        assert_same_but_for_rounding(score.logsumexp(1), want, want.abs() / 16 + 1)
    assert len(shares) == len(HOSTILE) and shares[0] < 0.7


@pytest.mark.parametrize("name", ["euclidean", "manhattan", "chebyshev", "weighted"])
@expanding()
def test_neighbours_are_the_same_with_their_ties(shares, name):
    """There are points and features enough for the filter by a product."""
    for kind in HOSTILE:
        distance = decaying.build(DISTANCES[name], LazyTensor, sheet(520, 3000, 50, kind=kind))
        for search in (distance.min_argmin, *(partial(distance.Kmin_argKmin, k) for k in (7, 130))):
            assert_same(search(1), search(1, **PLAIN))
    assert len(shares) == 3 * len(HOSTILE) and max(shares[:3]) < 0.7


@pytest.mark.parametrize(
    ("features", "dtype"), [(9, torch.float32), (17, torch.float64), (300, torch.float32)], ids=str
)
def test_any_features_and_sizes(shares, features, dtype):
    for rows, columns in [(2, 2), (33, 63), (31, 65), (3, 9000), (1025, 1057)]:
        tensors = sheet(rows, columns, features, dtype)
        check_sum("cpu", SUMS["gauss"], tensors)
        square = decaying.build(DISTANCES["euclidean"], LazyTensor, tensors)
        assert_same(square.Kmin_argKmin(5, 1), square.Kmin_argKmin(5, 1, **PLAIN))
    assert len(shares) == 10


@pytest.mark.parametrize("reduction", ["sum", "logsumexp", "attention"])
@pytest.mark.parametrize("features", [20, 40], ids=["boxes", "shells"])
def test_values_and_gradients_against_float64(shares, reduction, features):
    x, y = clusters(2400, features, classes=5).chunk(2)
    leaves = [each.clone().requires_grad_() for each in (x[:, None], y[None], torch.randn(1, 1200, 1))]
    cotangent = torch.randn(1200, 1)

    def results(wrap, *given):
        x, y, b = map(wrap, given)
        if reduction == "attention":
            found = ((x | y) / 16).sumsoftmaxweight(b, 1)
        else:
            found = (gauss(x, y) * b).sum(1) if reduction == "sum" else (b - x.sqdist(y)).logsumexp(1)
        return [found, *torch.autograd.grad((found * cotangent).sum(), given)]

    assert_holds(results(LazyTensor, *leaves), partial(results, Dense), leaves, len(leaves))
    assert len(shares) == 3 and max(shares) < 0.7  # the result, and the gradients over either axis


def test_the_largest_dot_products(shares):
    x = torch.nn.functional.normalize(clusters(3000, 64))
    score = -(Vi(x) | Vj(x))
    assert_same(score.Kmin_argKmin(9, 1), score.Kmin_argKmin(9, 1, **PLAIN))
    assert len(shares) == 1 and shares[0] < 0.4


def test_batches_and_ranges(shares):
    x, y = clusters(3 * 1500, 20).view(3, 1500, 20).split([300, 1200], 1)
    blocks = torch.tensor([[0, 100], [100, 300]]), torch.tensor([[5, 700], [700, 1190]])
    for columns, ranges in [(y, None), (y[:1], None), (y, cluster.from_matrix(*blocks, torch.eye(2)))]:
        square = LazyTensor(x[:, :, None]).sqdist(LazyTensor(columns[:, None]))
        search = partial(square.Kmin_argKmin, 9, 2, ranges=ranges)
        assert_same(search(), search(**PLAIN))
    assert len(shares) == 3


def test_the_bits_do_not_depend_on_the_threads(shares):
    x, found = clusters(4000, 70), []
    for count in (1, 2, 5):
        with threads(count):
            found.append(gauss(Vi(x), Vj(x)) @ x[:, :1])
    assert len(shares) == 3 and all(torch.equal(found[0], other) for other in found[1:])


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_the_axes_span_the_data_at_any_scale_and_beside_an_outlier(scale):
    axes, _ = torch.linalg.qr(torch.randn(50, 4))
    points = (torch.randn(2000, 4) * torch.tensor([8, 4, 2, 1])) @ axes.T + 0.01 * torch.randn(2000, 50)
    columns = torch.cat([1e9 * torch.randn(1, 50), points]) * scale
    found = projection.projected(points * scale, columns, compiler.host())[0] / scale
    torch.testing.assert_close(found.norm(dim=1), points.norm(dim=1), rtol=0, atol=0.5)


@pytest.mark.parametrize("features", [64, 256])
@pytest.mark.parametrize("classes", [16, 0], ids=["clusters", "noise"])
@expanding()
def test_a_call_decides_by_its_data(features, classes):
    """At 256 features, the sum over noise goes to BLAS."""
    x = clusters(8000, features, classes) if classes else torch.randn(8000, features) / features**0.5
    b = torch.rand(8000, 1)
    want = gauss(Dense(x[::400, None]), Dense(x[None])).array[..., 0] @ b.double()
    torch.testing.assert_close((gauss(Vi(x), Vj(x)) @ b)[::400].double(), want, rtol=2e-5, atol=0)
    share = (gauss(Vi(x), Vj(x)) * Vj(b)).explain(backend="CPU").visited_share
    assert share < 0.2 if classes else share == 1
