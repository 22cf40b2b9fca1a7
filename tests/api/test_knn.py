"""`redux.knn` and `topk`. Boxes, masks and labels are in test_graphs.py."""

import inspect
import math
from unittest import mock

import numpy as np
import pytest
import torch

import redux
from redux import LazyTensor, Vi, Vj
from redux.runtime import dispatch

from ..support.dense import assert_matches, assert_rows_match
from ..support.operations import OPERATIONS


def minkowski(p):
    return lambda x, y: (x[..., None, :] - y[..., None, :, :]).norm(p, -1)


REFERENCES = {
    ("euclidean", 2): minkowski(2),
    ("sqeuclidean", 2): lambda x, y: minkowski(2)(x, y) ** 2,
    ("cosine", 2): lambda x, y: 1 - torch.cosine_similarity(x[..., None, :], y[..., None, :, :], -1),
    ("correlation", 2): lambda x, y: REFERENCES["cosine", 2](x - x.mean(-1, True), y - y.mean(-1, True)),
    ("inner_product", 2): lambda x, y: -x @ y.mT,
    ("manhattan", 2): minkowski(1),
    ("chebyshev", 2): minkowski(math.inf),
    **{("minkowski", p): minkowski(p) for p in (0.5, 1, 2, 2.5, 3, math.inf)},
}


def nearest(distances, k):
    return tuple(tensor[..., :k] for tensor in distances.sort(stable=True))


@pytest.mark.parametrize(("metric", "p"), REFERENCES)
def test_metrics_with_batches_and_gradients(device, metric, p):
    x, y = torch.randn(2, 1, 30, 21, requires_grad=True), torch.randn(3, 200, 21, requires_grad=True)
    got = redux.knn(x.to(device), y.to(device), 7, metric, p=p)
    want = nearest(REFERENCES[metric, p](x.double(), y.double()), 7)
    assert_matches(tuple(got), want, 1e-5)
    got, want = (torch.autograd.grad(values.square().sum(), (x, y)) for values in (got.distances, want[0]))
    assert_matches(got, tuple(gradient.double() for gradient in want), 1e-4)


def test_a_metric_may_be_a_formula(device):
    x, y = 1 + torch.rand(2, 40, 9)
    got = redux.knn(x.to(device), y.to(device), 3, lambda x, y: x.sqdist(y) / (x[0] * y[0]))
    assert_matches(tuple(got), nearest(minkowski(2)(x.double(), y.double()) ** 2 / (x[:, :1] * y[:, 0]), 3), 1e-5)


def test_cosine_keeps_small_angles_and_takes_zero_vectors(device):
    points = torch.tensor([[3, 0], [1, 1e-4], [0, 0], [-2, 0]], device=device)
    distances, indices = redux.knn(points[[0, 2]], points, 4, "cosine")
    assert indices.tolist() == [[0, 1, 2, 3]] * 2
    torch.testing.assert_close(distances.cpu(), torch.tensor([[0, 5e-9, 1, 2], [1, 1, 1, 1]]), rtol=1e-5, atol=0)


@pytest.mark.parametrize("k", [0, 1, 3, 11, 14])
@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
def test_exclude_self_among_duplicates(device, metric, k):
    points = torch.randint(4, (2, 5)).repeat(6, 1).float()
    distances = REFERENCES[metric, 2](points.double(), points.double()).fill_diagonal_(math.inf)
    values, indices = nearest(torch.nn.functional.pad(distances, (0, 2), value=math.inf), k)
    got = redux.knn(points.to(device), points.to(device), k, metric, exclude_self=True)
    assert torch.equal(got.indices.cpu(), indices.masked_fill(values.isinf(), -1))
    torch.testing.assert_close(got.distances.cpu().double(), values, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 9), (9, 1), (0, 9), (9, 0)])
def test_few_points(device, rows, columns):
    x, y = torch.randn(rows, 4), torch.randn(columns, 4)
    distances, indices = redux.knn(x.to(device), y.to(device), 2)
    values, wanted = nearest(torch.nn.functional.pad(minkowski(2)(x, y), (0, 2), value=math.inf), 2)
    assert torch.equal(indices.cpu(), wanted.masked_fill(values.isinf(), -1))
    torch.testing.assert_close(distances.cpu(), values)


def test_a_half_precision_distance_whose_square_would_overflow(device):
    points = torch.tensor([[0, 0], [300, 400]], dtype=torch.float16, device=device)
    distances, _ = redux.knn(points, points, 2)
    assert distances.dtype == torch.float16
    assert distances.tolist() == [[0, 500]] * 2


def test_a_point_has_gradient_0_at_itself_and_at_missing_neighbours(device):
    x = torch.tensor([[0.0, 0], [3, 4]], device=device, requires_grad=True)
    redux.knn(x, x.detach(), 3).distances.sum().backward()
    torch.testing.assert_close(x.grad.cpu(), torch.tensor([[-0.6, -0.8], [0.6, 0.8]]))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"metric": "euclid"}, ValueError, "unknown metric 'euclid'.*'euclidean'.*'hamming'.*'minkowski'"),
        ({"k": -1}, ValueError, "an integer from 0, not -1"),
        ({"k": 2.0}, ValueError, "an integer from 0, not 2.0"),
        ({"metric": "minkowski", "p": 0}, ValueError, "above 0 or inf, not 0"),
        ({"metric": lambda x, y: x - y}, ValueError, "one number for each query and point"),
        ({"exclude_self": True}, ValueError, r"\(5, 3\).*\(6, 3\) differ in their count"),
        ({"points": torch.ones(6, 1)}, ValueError, r"\(5, 3\).*\(6, 1\) differ in their number of features"),
        ({"queries": torch.ones(3)}, ValueError, r"queries must have the shape .* not \(3,\)"),
        ({"points": np.ones((6, 3))}, TypeError, "points must be a torch.Tensor, not this ndarray"),
        ({"engine": "fast"}, ValueError, "unknown engine"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        redux.knn(**{"queries": torch.ones(5, 3), "points": torch.ones(6, 3), "k": 2} | arguments)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(("width", "dim"), [(1, 1), (1, 2), (1, -1), (1, -2), (3, 1), (3, -2)])
def test_topk_is_pytorchs(device, width, dim, largest):
    x, y = torch.randn(2, 9, 1, width), torch.randn(2, 1, 12, width)
    y[0, 0, 5] = torch.nan if dim % (3 + (width > 1)) == 2 else 0.5
    got = (LazyTensor(x.to(device)) * y.to(device)).topk(4, dim, largest)
    want = (x * y).squeeze(-1).topk(4, dim, largest)
    assert torch.equal(got.indices.cpu(), want.indices)
    torch.testing.assert_close(got.values.cpu(), want.values, equal_nan=True)


@pytest.mark.parametrize(("k", "dim", "message"), [(-1, 1, "from 0"), (7, 1, "from 0 to 6"), (2, 2, "takes axis")])
def test_topk_refuses(k, dim, message):
    with pytest.raises(ValueError, match=message):
        (Vi(torch.ones(5, 3)) | Vj(torch.ones(6, 3))).topk(k, dim)


def scaled_norm(gaps, p):
    largest = gaps.abs().amax(-1, keepdim=True).detach()
    return (gaps / largest.where(largest > 0, 1)).norm(p, -1) * largest[..., 0]


@pytest.mark.parametrize("p", [2, 3, 2.5, 20, 300])
@pytest.mark.parametrize("scales", [(1e-30,), (1e30,), (1e-25, 1, 1e25)], ids=str)
def test_norms_at_any_scale(device, p, scales):
    """Each cloud of its own scale lies about the origin, and some queries are points."""
    y = torch.cat([torch.randn(60, 12) * scale for scale in scales]).requires_grad_()
    x = torch.cat([y.detach()[::9], y.detach()[::7] * 1.5]).requires_grad_()
    got = redux.knn(x.to(device), y.to(device), 4, "minkowski", p=p)
    gaps = x.double()[:, None] - y.double()
    want = scaled_norm(gaps, p)
    chosen = want.gather(1, got.indices.cpu())  # a far query's neighbours may tie in float32
    for found in (got.distances, chosen):
        assert_rows_match(found.reshape(-1, 1), nearest(want, 4)[0].reshape(-1, 1), 1e-6)
    gradients = (torch.autograd.grad(values.sum(), x)[0] for values in (got.distances, chosen))
    assert_rows_match(*gradients, 2e-4)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_euclidean_neighbours_at_any_scale_on_every_engine(engine, scale):
    x, y = torch.randn(2, 300, 19), torch.randn(500, 19)
    got = redux.knn((x * scale).to(engine.device), (y * scale).to(engine.device), 3, engine=engine.name)
    distances, indices = nearest(minkowski(2)(x.double(), y.double()), 3)
    assert_matches(tuple(got), (distances * scale, indices), 1e-6)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_neighbours_at_the_ends_of_float64(device, scale):
    x = torch.randn(40, 5, dtype=torch.float64)
    for metric, factor in (("euclidean", scale), ("cosine", 1)):
        got = redux.knn((x[:9] * scale).to(device), (x[9:] * scale).to(device), 3, metric)
        assert_matches((got.distances / factor, got.indices), nearest(REFERENCES[metric, 2](x[:9], x[9:]), 3), 1e-12)


def test_the_cosine_of_vectors_of_any_length(device):
    x, y = torch.randn(2, 50, 12)
    lengths = 10 ** torch.linspace(-36, 36, 50)[:, None]
    got = redux.knn((x * lengths).to(device), (y * lengths).to(device), 3, "cosine")
    assert_matches(tuple(got), nearest(REFERENCES["cosine", 2](x.double(), y.double()), 3), 1e-5)


def test_only_rows_out_of_range_are_searched_again(device):
    points = torch.randn(300, 19, device=device).repeat(2, 1)
    points[7] = 1e30
    with mock.patch.object(dispatch, "_run", wraps=dispatch._run) as run:
        assert not redux.knn(points, points, 3).distances[:, 0].any()
    assert [call.args[1].rows for call in run.call_args_list] == [600, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name",
    [
        "real-power",
        "integer-power",
        "exponential",
        "atan2",
        "sigmoid",
        "softplus",
        "mod",
        "tanh",
        "erf",
        "xlogx",
        "acosh",
        "log1p",
        "expm1",
        "sin",
        "atan",
    ],
)
def test_equal_pairs_tie_wherever_they_lie(device, name, dtype):
    """A vector loop and the scalar loop after it must round alike."""
    x, y = torch.rand(301, 1, dtype=dtype, device=device), torch.full((67, 1), 0.3, dtype=dtype, device=device)
    u, build = Vi(x) + Vj(y), OPERATIONS[name].lazy
    score = build(*[u, u * 1.7][: len(inspect.signature(build).parameters.keys() & {"u", "v"})]) + u**7
    assert not score.argmin(1).any() and not score.argmax(1).any()
