"""`redux.radius`; and boxes, masks, labels, angular metrics and edge lists, for it and for `knn`."""

import math
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances

import redux
import redux.numpy
from redux import LazyTensor, Vi, Vj, column_index, knn, radius, row_index
from redux.runtime import dispatch
from redux.scores import scores_of

from ..support.clouds import CLOUDS
from ..support.dense import assert_matches
from ..support.walking import always_walking

INF = math.inf
METRICS = [
    *((name, 2) for name in ("euclidean", "sqeuclidean", "cosine", "correlation", "inner_product")),
    *((name, 2) for name in ("manhattan", "chebyshev", "hamming", "haversine")),
    ("minkowski", 3),
    ("minkowski", 0.7),
    (lambda x, y: x.sqdist(y) - y[0], 2),
]


def rows_of(graph):
    """The indices of each query's neighbours."""
    return [row.tolist() for row in graph.indices.cpu().tensor_split(graph.offsets[1:-1].cpu())]


def dense(found, columns):
    """The distances (*B, M, N) in a result of `knn`, and NaN for the pairs that it lacks."""
    distances, indices = (each.detach().cpu() for each in found)
    table = distances.new_full((*indices.shape[:-1], columns + 1), math.nan)
    return table.scatter(-1, indices % (columns + 1), distances)[..., :columns]


def assert_lists(graph, distances, is_listed, tolerance=0.0):
    """The graph holds the pairs (*B, M, N) that are listed, in order, with these distances."""
    assert graph.shape == distances.shape
    is_listed = is_listed.expand(distances.shape).flatten(0, -2)
    assert graph.offsets.dtype == graph.indices.dtype == torch.int64
    assert graph.offsets.tolist() == [0, *is_listed.sum(1).cumsum(0).tolist()]
    assert graph.indices.tolist() == is_listed.nonzero()[:, 1].tolist()
    got = graph.distances.detach().cpu()
    want = distances.flatten(0, -2)[is_listed]
    torch.testing.assert_close(got.to(want.dtype) if tolerance else got, want, rtol=tolerance, atol=0)


def assert_nearest(found, distances, k, tolerance=1e-6):
    """The result of `knn` holds each row's nearest. A distance of inf stands for a pair that is left out."""
    values, indices = (
        each[..., :k] for each in torch.nn.functional.pad(distances, (0, k), value=INF).sort(stable=True)
    )
    assert torch.equal(found.indices.cpu(), indices.masked_fill(values == INF, -1))
    torch.testing.assert_close(found.distances.detach().cpu().double(), values.double(), rtol=tolerance, atol=0)


def assert_agrees_with_knn(x, y, k, **arguments):
    """With each query's k-th distance as its radius, and with the number just below that."""
    found = knn(x, y, y.shape[-2], **arguments)
    distances, radii = dense(found, y.shape[-2]), found.distances[..., k - 1]
    below = radii.nextafter(radii.new_tensor(-INF)).where(radii != 0, 0)
    for each in (radii, below):
        assert_lists(radius(x, y, each, **arguments), distances, distances <= each.cpu()[..., None])


def euclidean(x, y, box=None):
    gaps = x.cpu().double()[..., None, :] - y.cpu().double()[..., None, :, :]
    if box is not None:
        lengths = torch.as_tensor(box).cpu().double()
        gaps = gaps - lengths.nan_to_num(posinf=0) * (gaps / lengths).round()
    return gaps.norm(dim=-1)


# The radius


@pytest.mark.parametrize("cloud", CLOUDS)
@pytest.mark.parametrize("features", [3, 24])
def test_radius_graphs_are_scipys(device, cloud, features):
    """SciPy measures in float64, so it decides all pairs but those within float32's rounding of the radius."""
    points = CLOUDS[cloud](700, features)
    tree = cKDTree(points)
    r = float(np.median(tree.query(points, 12)[0][:, -1]))
    graph = radius(points.to(device), points.to(device), r)
    inner, outer = (tree.query_ball_point(points, r * share) for share in (1 - 1e-6, 1 + 1e-6))
    for row, least, most in zip(rows_of(graph), inner, outer, strict=True):
        assert row == sorted(row) and set(least) <= set(row) <= set(most)
    sources, targets = graph.edge_index.cpu()
    exact = (points.double()[sources] - points.double()[targets]).norm(dim=-1)
    torch.testing.assert_close(graph.distances.cpu().double(), exact, rtol=1e-6, atol=0)
    assert graph.distances.max().item() <= r


@pytest.mark.parametrize(("metric", "p"), METRICS)
def test_the_boundary_is_exactly_that_of_knn(device, metric, p):
    points = torch.randn(2, 260, 2 if metric == "haversine" else 3)
    points[:, ::2] = (points[:, ::2] * 3).round() / 10  # ties, and duplicates
    x, y = points.to(device).split([60, 200], 1)
    assert_agrees_with_knn(x, y[0], 9, metric=metric, p=p)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("metric", ["euclidean", "haversine"])
def test_the_boundary_in_other_dtypes(device, dtype, metric):
    points = torch.randn(300, 2 if metric == "haversine" else 3).to(device, dtype)
    assert_agrees_with_knn(points[:100], points, 30, metric=metric)
    assert radius(points, points, 0.5, metric).distances.dtype == dtype


def test_the_boundary_on_every_engine(engine):
    points = CLOUDS["clusters-30"](400, 24).to(engine.device)
    assert_agrees_with_knn(points[:150], points, 7, engine=engine.name)
    assert_agrees_with_knn(points, points, 7, engine=engine.name, exclude_self=True)


@pytest.mark.parametrize("p", [2, 3, 20])
@pytest.mark.parametrize("scales", [(1e-30,), (1e30,), (1e-25, 1, 1e25), (1e-3, 1)], ids=str)
@pytest.mark.parametrize("k", [1, 4])
def test_radii_at_any_scale(device, p, scales, k):
    """Each cloud of its own scale lies about the origin. The second batch is at an ordinary scale."""
    y = torch.cat([torch.randn(60, 3) * scale for scale in scales])
    y = torch.stack([y, torch.randn_like(y)]).to(device)
    x = torch.cat([y[:, ::9], y[:, ::7] * 1.5], 1)
    found = knn(x, y, k, "minkowski", p=p)
    graph = radius(x, y, found.distances[..., -1], "minkowski", p=p)
    distances, got = dense(found, y.shape[1]), torch.full(graph.shape, math.nan)
    got.flatten(0, 1)[graph.edge_index[1].cpu(), graph.indices.cpu()] = graph.distances.cpu()
    is_tie = got == found.distances[..., -1:].cpu()  # a far query's neighbours may tie in float32
    torch.testing.assert_close(
        got.where(~is_tie | ~distances.isnan(), math.nan), distances, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("r", [0, 1e-35, 1e-28, 1, 1e25, INF])
def test_one_radius_over_many_scales(device, r):
    x = torch.cat([torch.randn(20, 3) * scale for scale in (1e-30, 1, 1e22)]).repeat(2, 1).requires_grad_()
    graph = radius(x.to(device), x.detach().to(device), r)
    distances = euclidean(x, x.detach())
    assert_lists(graph, distances.detach(), distances <= r, 1e-6)
    got, want = (torch.autograd.grad(each.sum(), x)[0] for each in (graph.distances, distances[distances <= r]))
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-4)


def test_complex_points_keep_their_precision():
    z = torch.randn(20, 3, dtype=torch.complex128)
    exact = (z[:, None] - z).abs().square().sum(-1)
    assert_nearest(knn(z, z, 3, "sqeuclidean"), exact, 3, 1e-14)
    assert_lists(radius(z, z, 4, "sqeuclidean"), exact, exact <= 4, 1e-14)


def test_a_radius_is_never_rounded_up(device):
    points = torch.tensor([[0, 0, 0], [0.1, 0, 0]], device=device)  # in float32, 0.1 is a little more
    for r in (0.1, [0.1, 0.1], np.float64(0.1), torch.tensor(0.1, dtype=torch.float64)):
        assert radius(points, points, r).indices.tolist() == [0, 1]
        assert radius(points, points, r, max_neighbours=2).indices.tolist() == [0, 1]
    for r in (np.float32(0.1), torch.tensor(0.1), points[1, 0], 1e300):
        assert radius(points, points, r).indices.tolist() == [0, 1, 0, 1]


def test_radii_in_any_container(device):
    x, y = torch.randn(2, 7, 3, device=device), torch.randn(30, 3, device=device)
    radii = torch.tensor([0, 1, 2, 3, 1, 2, 0])
    distances = dense(knn(x, y, 30), 30)
    reversed_array = radii.flip(0).numpy()[::-1]
    for r in (radii.tolist(), tuple(radii), reversed_array, radii.to(device).half(), radii.expand(2, 7)[..., None]):
        assert_lists(radius(x, y, r), distances, distances <= radii[:, None])
    assert_lists(radius(x, y, [[1], [2]]), distances, distances <= torch.tensor([1, 2])[:, None, None])


@pytest.mark.parametrize(
    ("dtype", "features", "low", "high"),
    [
        (torch.uint8, 24, 0, 256),
        (torch.uint8, 1200, 0, 256),
        (torch.bool, 24, 0, 2),
        (torch.int32, 3, -(10**6), 10**6),
        (torch.int64, 3, 2**50, 2**50 + 20),
    ],
    ids=str,
)
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_integers_are_exact(device, dtype, features, low, high, metric):
    whole = torch.randint(low, high, (120, features))
    points = whole.to(device, dtype)
    assert_agrees_with_knn(points[:40], points, 6, metric=metric)
    squares = (whole[:40, None] - whole).square().sum(-1)
    assert torch.equal(knn(points[:40], points, 120, metric).indices.cpu(), squares.argsort(stable=True))
    r = int(squares.sort().values[:, 6].median().float())
    graph = radius(points[:40], points, r if metric == "sqeuclidean" else math.isqrt(r), metric)
    exact = squares.double() if metric == "sqeuclidean" else squares.double().sqrt()
    limit = r if metric == "sqeuclidean" else math.isqrt(r)
    assert_lists(graph, exact, exact.to(graph.distances.dtype) <= limit, 2e-7)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_whole_distances_between_large_integers(device, dtype):
    steps = torch.arange(9_900, 10_100, device=device)
    points = (steps[:, None] * steps.new_tensor([3, 4, 12])).to(dtype)
    graph = radius(torch.zeros_like(points), points, 13 * steps)
    assert graph.offsets.diff().tolist() == list(range(1, 201))
    assert torch.equal(graph.distances[-200:], 13.0 * steps)


@pytest.mark.parametrize("cap", [0, 1, 5, 70, 150, 10**12])
@pytest.mark.parametrize("r", [1, 2.5, INF])
@pytest.mark.parametrize("exclude_self", [False, True])
def test_a_cap_keeps_the_nearest_and_the_lowest_among_equals(device, cap, r, exclude_self):
    points = (torch.randn(2, 200, 3) * 1.5).round()
    distances = euclidean(points, points)
    if exclude_self:
        distances.diagonal(0, 1, 2).fill_(math.nan)
    ranks = distances.argsort(stable=True).argsort()
    graph = radius(points.to(device), points.to(device), r, exclude_self=exclude_self, max_neighbours=cap)
    assert_lists(graph, distances, (distances <= r) & (ranks < cap), 1e-7)


def test_a_large_cap_takes_no_room_for_neighbours_that_are_not_there(device):
    points = torch.cat([torch.rand(2000, 3), torch.zeros(400, 3)]).to(device)
    with mock.patch.object(dispatch, "run", wraps=dispatch.run) as run:
        graph = radius(points, points, 0.05, max_neighbours=300)
    assert graph.offsets.diff().max() == 300
    assert not any(call.args[1].spec.k for call in run.call_args_list)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 9), (9, 1), (0, 9), (9, 0), (0, 0)])
@pytest.mark.parametrize("cap", [None, 9, 100])
def test_few_points(device, rows, columns, cap):
    x, y = torch.randn(rows, 3, device=device), torch.randn(columns, 3, device=device)
    distances = euclidean(x, y)
    for r in (2, [2] * rows):
        graph = radius(x, y, r, max_neighbours=cap)
        assert_lists(graph, distances, distances <= 2, 1e-6)
        assert graph.edge_index.tolist() == (distances <= 2).nonzero().T.flip(0).tolist()
    if rows == columns:
        assert not radius(x, x, 2, exclude_self=True, max_neighbours=cap).edge_index.numel()


@pytest.mark.parametrize("cap", [None, 9])
def test_points_that_are_not_finite_have_no_neighbours(device, cap):
    points = torch.tensor([[0, 0, 0], [math.nan, 0, 0], [0, 1, 0], [0, INF, 0]], device=device)
    assert rows_of(radius(points, points, 2, max_neighbours=cap)) == [[0, 2], [], [0, 2], []]


@pytest.mark.parametrize(("metric", "p"), [("euclidean", 2), ("minkowski", 3), ("haversine", 2), ("correlation", 2)])
@pytest.mark.parametrize("cap", [None, 4])
def test_distances_have_derivatives(metric, p, cap):
    x, y = (torch.rand(shape, 2 if metric == "haversine" else 3).double().requires_grad_() for shape in (5, 9))

    def distances(x, y):
        return radius(x, y, 0.7, metric, p=p, max_neighbours=cap).distances

    assert len(distances(x, y)) > 9
    assert torch.autograd.gradcheck(distances, (x, y), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(distances, (x, y), fast_mode=True)
    assert torch.equal(distances(x, y), distances(x.detach(), y.detach()))
    assert torch.autograd.grad(distances(x, x).sum(), x)[0].isfinite().all()  # each point is its own neighbour


# Periodic boxes


@pytest.mark.parametrize("box", [7, [4, 7, 9.5], [5, INF, 6]], ids=str)
@pytest.mark.parametrize(("metric", "p"), [("euclidean", 2), ("manhattan", 1), ("chebyshev", INF), ("minkowski", 3)])
def test_periodic_neighbours_are_scipys(device, box, metric, p):
    """The points lie in several copies of the box. To SciPy, a length of 0 means that a feature is not periodic."""
    points = 30 * torch.rand(500, 3, dtype=torch.float64) - 10
    lengths = np.broadcast_to(np.nan_to_num(box, posinf=0), 3)
    inside = np.where(lengths > 0, points.numpy() % np.maximum(lengths, 1), points)
    tree = cKDTree(inside, boxsize=lengths)
    x = points.to(device)
    distances, indices = tree.query(inside, 6, p=p)
    found = knn(x, x, 5, metric, exclude_self=True, p=p, box=box)
    assert_matches(tuple(found), (torch.tensor(distances[:, 1:]), torch.tensor(indices[:, 1:])), 1e-12)
    graph = radius(x, x, 1.9, metric, p=p, box=box)
    assert rows_of(graph) == tree.query_ball_point(inside, 1.9, p=p, return_sorted=True).tolist()


def test_the_boundary_in_a_box(device):
    points = torch.cat([torch.rand(200, 3) * 8, torch.randint(-20, 20, (200, 3)) * 0.7]).to(device)
    assert_agrees_with_knn(points[::3], points, 6, box=[7, 8.1, 5.6])


def test_close_pairs_across_the_sides_keep_their_digits(device):
    """Whether the box is taken to start at 0 or to be centred there, and with points in far copies of it."""
    corners = torch.tensor([0, 500, -500, 1000, 3000.0])[torch.randint(5, (300, 1))]
    points = corners + 1e-3 * torch.randn(300, 3)
    found = knn(points.to(device), points.to(device), 4, box=1000)
    exact = euclidean(points, points, 1000)
    for distances in (exact.sort().values[:, :4], exact.gather(1, found.indices.cpu())):
        torch.testing.assert_close(found.distances.cpu().double(), distances, rtol=3e-7, atol=0)


def test_a_box_in_any_container_and_at_any_scale(device):
    whole = torch.randint(-50, 50, (80, 3))
    exact = euclidean(whole, whole, [16, 16, 16])
    for box in (
        16.0,
        (16, 16, 16),
        np.float32(16),
        np.full(3, 16),
        torch.tensor([16.0]).double(),
        [torch.tensor(16)] * 3,
    ):
        assert_lists(radius(whole.float().to(device), whole.to(device), 8, box=box), exact, exact <= 8, 1e-7)
    assert_lists(radius(whole.to(device), whole.to(device), 8, box=16), exact, exact <= 8, 1e-7)
    for scale in (2.0**-100, 2.0**100):
        points = (whole * scale).to(device)
        assert_lists(radius(points, points, 5 * scale, box=16 * scale), exact * scale, exact <= 5, 1e-7)


@pytest.mark.parametrize("search", [knn, radius])
def test_derivatives_for_points_and_lengths(device, search):
    x = (9 * torch.rand(40, 3, dtype=torch.float64) - 3).requires_grad_()
    x.detach()[:, 1] /= 5
    box = torch.tensor([3, INF, 4], dtype=torch.float64, requires_grad=True)
    found = search(x.to(device), x.to(device), 3 if search is knn else 1.2, exclude_self=True, box=box.to(device))
    sources, targets = found.edge_index.cpu()
    gaps = x[sources] - x[targets]
    exact = (gaps - box.where(box < INF, 0) * (gaps / box).detach().round()).norm(dim=-1)
    results = []
    for distances in (found.distances.flatten().cpu(), exact):
        first = torch.autograd.grad(distances.sin().sum(), (x, box), create_graph=True)
        results.append((distances, *first, *torch.autograd.grad(sum(each.square().sum() for each in first), (x, box))))
    torch.testing.assert_close(*results)


# Masks and labels


def masks(rows, columns, device):
    """Each as a formula and as a tensor."""
    keep, a, b = torch.rand(columns) < 0.1, torch.randint(9, (rows, 1)), torch.randint(9, (columns, 1))
    times = torch.rand(columns, 1, dtype=torch.float64)
    i, j = torch.arange(rows)[:, None], torch.arange(columns)
    yield Vj(keep[:, None].to(device)), keep
    yield Vi(a.to(device)) == Vj(b.to(device)), a == b.T
    yield (row_index() - column_index()).abs() > 5, (i - j).abs() > 5
    yield column_index() < row_index(), j < i
    yield Vj((times - 0.7).relu().to(device)), times.T > 0.7


@pytest.mark.parametrize("exclude_self", [False, True])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_a_masked_point_is_never_returned(device, metric, exclude_self):
    points = torch.randint(-6, 6, (2, 70, 3)).float()
    exact = euclidean(points, points).square().round() ** (0.5 if metric == "euclidean" else 1)
    x = points.to(device)
    for mask, is_kept in masks(70, 70, device):
        is_kept = is_kept & ~(torch.eye(70, dtype=torch.bool) & exclude_self)
        found = knn(x, x, 9, metric, exclude_self, mask=mask)
        assert found.distances.dtype == torch.float32
        assert_nearest(found, exact.where(is_kept, INF), 9)
        for cap in (None, 64):
            graph = radius(x, x, 5, metric, exclude_self, mask=mask, max_neighbours=cap)
            assert_lists(graph, exact, is_kept & (exact <= 5), 1e-7)


def test_a_mask_on_every_engine(engine):
    points = CLOUDS["clusters-5"](300, 24)
    a = torch.randint(40, (300, 1))
    x, mask = points.to(engine.device), Vi(a.to(engine.device)) == Vj(a.to(engine.device))
    with mock.patch.object(dispatch, "_run", wraps=dispatch._run) as run:
        found = knn(x, x, 8, mask=mask, engine=engine.name)
    assert run.call_count == 1  # a missing neighbour is not taken for an overflow
    assert_nearest(found, euclidean(points, points).where(a == a.T, INF), 8)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_masked_neighbours_and_their_gradients_at_any_scale(device, scale):
    x = (torch.randn(50, 3) * scale).requires_grad_()
    found = knn(x.to(device), x.to(device), 4, mask=column_index() < row_index())
    exact = euclidean(x, x).where(torch.ones(50, 50).tril(-1) > 0, INF)
    assert_nearest(found, exact.detach(), 4)
    got, want = (torch.autograd.grad(each.sum(), x)[0] for each in (found.distances, exact.sort().values[:, :4]))
    torch.testing.assert_close(got, want)


def test_a_mask_may_bring_batch_axes(device):
    points, keep = torch.randn(30, 3), torch.rand(4, 1, 30, 1) < 0.3
    exact = euclidean(points, points).where(keep[..., 0], INF)
    x, mask = points.to(device), LazyTensor(keep.to(device))
    assert_nearest(knn(x, x, 9, mask=mask), exact, 9)
    for r in (1.5, INF):
        assert_lists(radius(x, x, r, mask=mask), exact, (exact <= r) & keep[..., 0], 1e-6)


def test_a_masks_floats_leave_integer_points_exact():
    points, weights = torch.randint(256, (30, 1200), dtype=torch.uint8), torch.rand(30, 1).half()
    squares = (points.long()[:, None] - points.long()).square().sum(-1).double()
    found = knn(points, points, 5, "sqeuclidean", mask=Vj(weights) > 0.5)
    assert_nearest(found, squares.where(weights.T > 0.5, INF), 5, 0)


@pytest.mark.parametrize("exclude_self", [False, True])
@pytest.mark.parametrize("scale", [1, 1e-30])
def test_labels_pair_only_their_own_group(device, exclude_self, scale):
    """The labels are unsorted and have gaps, and some groups are smaller than k."""
    labels = torch.tensor([7] * 60 + [-2] * 30 + [40] * 3 + [3])[torch.randperm(94)]
    points = torch.randn(94, 3) * torch.where(labels == 7, scale, 1)[:, None]
    is_paired = (labels[:, None] == labels) & ~(torch.eye(94, dtype=torch.bool) & exclude_self)
    exact = euclidean(points, points).where(is_paired, INF)
    x, options = points.to(device), {"labels": labels.to(device), "exclude_self": exclude_self}
    assert_nearest(knn(x, x, 5, **options), exact, 5)
    for cap in (None, 64, 100):
        assert_lists(radius(x, x, 1.5, max_neighbours=cap, **options), exact, exact <= 1.5, 1e-6)


def test_labels_for_each_side_with_a_box_and_a_mask(device):
    x, y, a, b = torch.rand(50, 3) * 9, torch.rand(80, 3) * 9, torch.randint(5, (50,)), torch.randint(1, 7, (80,))
    keep = torch.rand(80, 1) < 0.5
    exact = euclidean(x, y, 4).where((a[:, None] == b) & keep.T, INF)
    options = {"labels": (a.to(device), b.to(device)), "box": 4, "mask": Vj(keep.to(device))}
    assert_nearest(knn(x.to(device), y.to(device), 6, **options), exact, 6)
    assert_lists(radius(x.to(device), y.to(device), 1.7, **options), exact, exact <= 1.7, 1e-6)


# Angular metrics


def places(count):
    """Latitudes and longitudes: anywhere, and within metres of a town, of both poles, and of the date line."""
    centres = torch.tensor([[0.9, 0.2], [1.57079, 3], [-1.57079, 0], [0.3, math.pi], [0.3, -math.pi], [-1, 6]])
    near = centres.double()[torch.randint(6, (count,))] + 2e-6 * torch.rand(count, 2)
    return torch.cat([near, (torch.rand(count, 2).double() - 0.5) * torch.tensor([math.pi, 2 * math.pi])])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-7), (torch.float64, 1e-12)])
def test_haversine_is_scikit_learns(device, dtype, tolerance):
    points = places(100).to(dtype)
    exact = torch.tensor(haversine_distances(points.double()))
    x = points.to(device)
    found = knn(x, x, 200, "haversine")
    is_opposite = exact > 3.1  # there, scikit-learn's formula loses half of its digits too
    torch.testing.assert_close(
        dense(found, 200).double()[~is_opposite], exact[~is_opposite], rtol=tolerance, atol=2e-15
    )
    torch.testing.assert_close(dense(found, 200).double(), exact, rtol=2e-7, atol=2e-15)
    for r in (1e-6, 0.5, 4):
        assert rows_of(radius(x, x, r, "haversine")) == [row.nonzero()[:, 0].tolist() for row in exact <= r]


def test_haversine_at_opposite_points_and_missing_neighbours(device):
    x = torch.tensor([[0, 0], [0, math.pi]], dtype=torch.float64, device=device, requires_grad=True)
    distances, indices = knn(x, x, 3, "haversine")
    assert distances.tolist() == [[0, math.pi, INF]] * 2 and indices.tolist() == [[0, 1, -1], [1, 0, -1]]
    assert not torch.autograd.grad(distances.sum(), x)[0].any()


def test_correlation_is_scipys_under_any_offset(device):
    points = torch.randn(80, 21) + 10 ** torch.linspace(0, 5, 80)[:, None]
    exact = torch.tensor(cdist(points, points, "correlation")).fill_diagonal_(INF)
    assert_nearest(knn(points.to(device), points.to(device), 4, "correlation", exclude_self=True), exact, 4, 1e-5)
    constant = torch.full((2, 21), 0.1, device=device)
    torch.testing.assert_close(
        knn(constant, points.to(device), 4, "correlation").distances, torch.ones_like(constant)[:, :4]
    )


# Edge lists


@pytest.mark.parametrize("batch", [(), (1,), (2, 3)])
@pytest.mark.parametrize("kind", [redux, redux.numpy])
def test_edges_run_from_neighbours_to_queries(batch, kind):
    x, y, keep = torch.randn(*batch, 5, 3), torch.randn(*batch, 8, 3), torch.arange(8)[:, None] % 3 == 0
    convert = (lambda tensor: tensor) if kind is redux else torch.Tensor.numpy
    found = kind.knn(convert(x), convert(y), 4, mask=kind.Vj(convert(keep)))
    graph = kind.radius(convert(x), convert(y), 2, mask=kind.Vj(convert(keep)))
    assert len(found) == 2 and isinstance(found, tuple)
    for result, distances in ((found, found.distances[..., :3].reshape(-1)), (graph, graph.distances)):
        for edges in (result.edge_index, pickle.loads(pickle.dumps(result)).edge_index):
            assert type(edges) is type(convert(x)) is type(distances) and edges.dtype == result.indices.dtype
            sources, targets = torch.as_tensor(edges)
            gaps = y.view(-1, 3)[sources] - x.view(-1, 3)[targets]
            torch.testing.assert_close(gaps.norm(dim=-1), torch.as_tensor(distances))
            assert torch.equal(sources // 8, targets // 5)


def test_edges_of_batches_are_not_guessed():
    found = knn(torch.randn(2, 5, 3), torch.randn(8, 3), 2)
    with pytest.raises(ValueError, match="as knn returned it"):
        _ = found._replace(distances=None).edge_index


def test_a_compiled_search_takes_a_box_and_a_mask():
    def program(x, keep):
        return knn(x, x, 3, exclude_self=True, box=[1, 2, INF], mask=Vj(keep))

    x, keep = torch.randn(2, 20, 3, requires_grad=True), torch.rand(20, 1) < 0.5
    got, want = torch.compile(program, fullgraph=True, backend="aot_eager")(x, keep), program(x, keep)
    torch.testing.assert_close((*got, got.edge_index), (*want, want.edge_index))
    torch.testing.assert_close(*(torch.autograd.grad(each.distances.sum(), x) for each in (got, want)))


def test_radius_runs_between_the_graphs_of_a_compiled_program():
    def energy(x):
        return radius(2 * x, 2 * x, 1.5, exclude_self=True).distances.square().sum()

    x = torch.randn(30, 3, requires_grad=True)
    got = torch.autograd.grad(torch.compile(energy, backend="aot_eager")(x), x)[0]
    torch.testing.assert_close(got, torch.func.grad(energy)(x.detach()))


# Skipping

SKIPPING = {
    "box": {"box": [1, 1, INF]},
    "mask": {"mask": (row_index() - column_index()).abs() > 5},
    "mask-manhattan": {"mask": (row_index() - column_index()).abs() > 5, "metric": "manhattan"},
    "haversine": {"metric": "haversine"},
}


@pytest.mark.parametrize("name", SKIPPING)
def test_far_pairs_are_skipped(device, name):
    arguments = SKIPPING[name]
    x = torch.rand(20_000, 2 if name == "haversine" else 3, device=device)
    for search, size in ((knn, 5), (radius, 0.01)):
        with always_walking() as shares:
            got = search(x, x, size, exclude_self=True, **arguments)
        assert shares and max(shares) < 0.15
        want = search(x, x, size, exclude_self=True, skip=False, **arguments)
        assert torch.equal(got.edge_index, want.edge_index) and torch.equal(got.distances, want.distances)


@pytest.mark.parametrize("name", SKIPPING)
@pytest.mark.parametrize("target", [{"backend": "CPU"}, {"gpu": "sm_90"}], ids=str)
def test_large_searches_plan_to_skip(name, target):
    x = torch.rand(10, 2 if name == "haversine" else 3)
    scores = scores_of(x, x, **{"metric": "euclidean", "p": 2, "box": None, "mask": None} | SKIPPING[name])
    assert scores.masked.explain("argKmin", K=10, sizes=(10**6, 10**6), **target).can_skip


@pytest.mark.parametrize("target", [{"backend": "CPU"}, {"gpu": "sm_90"}], ids=str)
def test_thresholded_kernels_and_periodic_forces_plan_to_skip(target):
    x = torch.rand(10, 3)
    gaps = (Vi(x) - Vj(x)).mod(1.0, -0.5)
    squares = gaps.sqnorm2()
    forces = (48 / squares**7 - 24 / squares**4).where((squares > 0) & (squares <= 0.01), 0) * gaps
    for formula in ((-Vi(x).sqdist(Vj(x))).exp() > 1e-6, forces):
        assert formula.explain(sizes=(10**6, 10**6), **target).can_skip


# Properties and errors


@pytest.mark.quick
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 1000),
    counts=st.tuples(st.integers(2, 40), st.integers(2, 90)),
    r=st.floats(0, 2),
    cap=st.none() | st.integers(0, 80),
    box=st.sampled_from([None, 4, [4, 6, INF]]),
)
def test_graphs_on_a_lattice(seed, counts, r, cap, box):
    """Quarters are exact in float32, so shifts by whole boxes and exchanging the sides change nothing."""
    random = torch.Generator().manual_seed(seed)
    x, y = (torch.randint(-6, 6, (count, 3), generator=random) / 4 for count in counts)
    exact = euclidean(x, y, box).square().mul(16).round().div(16).sqrt().float()
    shifts = 0 if box is None else torch.randint(-9, 9, x.shape, generator=random) * torch.tensor([4, 12, 0])
    ranks = exact.argsort(stable=True).argsort()
    is_inside = exact.double() <= r
    assert_lists(
        radius(x + shifts, y, r, box=box, max_neighbours=cap), exact, is_inside & (ranks < (99 if cap is None else cap))
    )
    assert_lists(radius(y, x, r, box=box), exact.T, is_inside.T)


ONES = torch.ones(6, 1)
SHARED_ERRORS = [
    ({"box": 0}, ValueError, "lengths of a box are above 0.*not 0"),
    ({"box": [3, -1, 3]}, ValueError, r"above 0.*not \[3, -1, 3\]"),
    ({"box": torch.tensor([3, math.nan, 3])}, ValueError, "above 0.*nan"),
    ({"box": [3, 3]}, ValueError, r"one for each of the 3 features, not of the shape \(2,\)"),
    ({"box": 3 * np.eye(3)}, ValueError, "no matrix of cell vectors"),
    ({"box": True}, TypeError, "box must be a real number"),
    ({"box": [3, None, 3]}, TypeError, "box must be a real number"),
    ({"box": 3, "metric": "cosine"}, ValueError, "'cosine' has no periodic form"),
    ({"box": 3, "metric": lambda x, y: x | y}, ValueError, "has no periodic form"),
    ({"mask": torch.ones(5, 6, dtype=torch.bool)}, TypeError, r"not this Tensor: write Vj\(keep"),
    ({"mask": Vj(ONES * 1j)}, TypeError, "must be a real LazyTensor"),
    ({"mask": Vj(torch.ones(6, 2))}, ValueError, "this one has 2 features"),
    ({"mask": Vi(ONES)}, ValueError, r"mask of shape \(6, 1\) does not go with queries of shape \(5, 3\)"),
    ({"mask": Vj(0, 1)}, ValueError, "has placeholders"),
    ({"mask": LazyTensor(ONES.expand(3, 1, 6, 1)), "queries": torch.ones(2, 5, 3)}, ValueError, "other batch axes"),
    ({"metric": "haversine"}, ValueError, "a latitude and a longitude, not 3"),
    (
        {"metric": "haversine", "queries": torch.tensor([[48.9, 2.4]]), "points": torch.ones(6, 2)},
        ValueError,
        "takes radians, and a latitude is 48.9",
    ),
    ({"queries": torch.ones(5, 3) * 1j}, TypeError, "'euclidean' takes real points.*view_as_real"),
    ({"exclude_self": True}, ValueError, "differ in their count"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), SHARED_ERRORS)
def test_both_searches_refuse(arguments, error, message):
    for search, size in ((knn, {"k": 1}), (radius, {"r": 1})):
        with pytest.raises(error, match=message):
            search(**{"queries": torch.ones(5, 3), "points": torch.ones(6, 3)} | size | arguments)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"r": -0.5}, ValueError, "radius r cannot be negative, and is -0.5"),
        ({"r": [1, 1, -2, 1, 1]}, ValueError, "cannot be negative, and is -2"),
        ({"r": math.nan}, ValueError, "radius r is NaN"),
        ({"r": torch.tensor([1, 1, math.nan, 1, 1])}, ValueError, "NaN for some query"),
        ({"r": [1] * 6}, ValueError, r"one for each query, \(5,\), not of the shape \(6,\)"),
        ({"r": "1"}, TypeError, "radius r must be a real number"),
        ({"r": None}, TypeError, "radius r must be a real number"),
        ({"r": 2.01, "box": [9, 4, INF]}, ValueError, "r = 2.01 reaches past half the box, 2,"),
        ({"r": 4.1, "box": 4, "metric": "sqeuclidean"}, ValueError, "past half the box"),
        ({"max_neighbours": -1}, ValueError, "max_neighbours is a number of neighbours"),
        ({"memory": 1e9, "max_neighbours": 3}, TypeError, "radius has no option 'memory'"),
        ({"max_neighbors": 3}, TypeError, "no option 'max_neighbors'"),
    ],
)
def test_radius_refuses(arguments, error, message):
    with pytest.raises(error, match=message):
        radius(**{"queries": torch.ones(5, 3), "points": torch.ones(6, 3), "r": 1} | arguments)


@pytest.mark.parametrize("length", [0.1, 0.7, 2 * math.pi, 12.42])
def test_a_radius_may_be_half_the_box(length):
    x = torch.zeros(2, 3)
    assert len(radius(x, x, length / 2, box=length).indices) == 4
    assert len(radius(x, x, (length / 2) ** 2, "sqeuclidean", box=length).indices) == 4


@pytest.mark.parametrize("p", [3, 20])
def test_a_far_point_that_overflows_changes_no_other_distance(device, p):
    queries, points = torch.rand(300, 3, device=device), torch.tensor([[1.5] * 3, [1e13, 0, 0]], device=device)
    one, two = (knn(queries, points, k, "minkowski", p=p).distances for k in (1, 2))
    assert one[:, 0].equal(two[:, 0])
    torch.testing.assert_close(two[:, 1], torch.full_like(two[:, 1], 1e13))
    assert (radius(queries, points, two[:, 0], "minkowski", p=p).offsets.diff() == 1).all()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_batches_of_large_integers_against_shared_points(device, dtype):
    small = (
        torch.randint(9, (2, 5, 2), dtype=dtype, device=device),
        torch.randint(9, (7, 2), dtype=dtype, device=device),
    )
    got, want = knn(*(each + 1_700_000_000 for each in small), 3), knn(*(each.float() for each in small), 3)
    assert got.indices.equal(want.indices) and got.distances.equal(want.distances)


def test_a_padded_point_spoils_no_gradient():
    x, side = (
        torch.tensor([[0.1, 0], [0.9, 0], [torch.nan, 0]], requires_grad=True),
        torch.tensor(1.0, requires_grad=True),
    )
    in_a_slab = radius(x, x, 0.3, exclude_self=True, box=[side, INF])
    assert torch.autograd.grad(in_a_slab.distances.sum(), side)[0] == 2
    on_a_sphere = radius(x, x, 1, "haversine", exclude_self=True)
    (gradient,) = torch.autograd.grad(on_a_sphere.distances.sum(), x)
    torch.testing.assert_close(gradient, torch.tensor([[-2.0, 0], [2, 0], [0, 0]]))


def test_a_mask_of_indices_with_one_query_or_one_point():
    x, is_later = torch.arange(4.0)[:, None], column_index() > row_index()
    assert knn(x[:1], x, 2, mask=is_later).indices.tolist() == [[1, 2]]
    assert rows_of(radius(x, x[:1], 9, mask=~is_later)) == [[0]] * 4


def test_a_cap_adds_no_edge():
    x = torch.tensor([[0.0], [INF]])
    assert [len(radius(x, x, INF, exclude_self=True, max_neighbours=cap).indices) for cap in (None, 1)] == [0, 0]
