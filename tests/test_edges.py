"""Infinities, NaN, empty axes, ties and singular points, on every engine."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from redux import LazyTensor, Vi, Vj

from .dense import Dense, assert_matches

INF, NAN = math.inf, math.nan


@pytest.fixture
def column(engine):
    return lambda values: torch.tensor(values, dtype=torch.float32, device=engine.device).reshape(-1, 1)


@pytest.fixture
def scores(engine, column):
    """One row with the given scores. They pass through a product, so that every engine takes them."""

    def build(values):
        y = column(values) if isinstance(values, list) else values
        return Vi(torch.eye(1, 16, device=engine.device)) | Vj(torch.nn.functional.pad(y, (0, 15)))

    return build


def same(got, want):
    torch.testing.assert_close(got.flatten().cpu(), torch.tensor(want, dtype=got.dtype), equal_nan=True)


@pytest.mark.parametrize(
    ("values", "want"),
    [
        ([-INF, 0, 0], math.log(2)),
        ([0, 0, -INF], math.log(2)),
        ([-INF, -INF], -INF),
        ([], -INF),
        ([INF, INF, 0], INF),
        ([0, NAN, 1], NAN),
        ([-INF] * 3000 + [-1e30], -1e30),
        ([1000, 1000], 1000 + math.log(2)),
    ],
)
def test_logsumexp(engine, scores, values, want):
    same(scores(values).logsumexp(1, engine=engine.name), [want])


@pytest.mark.parametrize(("values", "softmax"), [([-INF, 0, 0], [0, 0.5, 0.5]), ([-INF] * 3, [0.0] * 3)])
def test_masked_scores_have_finite_gradients(engine, column, scores, values, softmax):
    mask = column(values).requires_grad_()
    masked = scores([0, 0, 0]) + Vj(mask)
    same(torch.autograd.grad(masked.logsumexp(1, engine=engine.name), mask)[0], softmax)
    same(masked.sumsoftmaxweight(Vj(torch.eye(3, device=engine.device)), 1, engine=engine.name), softmax)


def test_weighted_and_vector_logsumexp(engine, column, scores):
    same(scores([0, 0]).logsumexp(1, weight=Vj(column([1, 2])), engine=engine.name), [math.log(3)])
    same(
        (scores([0, 0, 0]) + LazyTensor([0.0, 500.0])).logsumexp(1, engine=engine.name),
        [math.log(3), 500 + math.log(3)],
    )


@pytest.mark.parametrize("bad", [NAN, INF, 1e30])
def test_bad_points_reach_only_their_own_results(engine, bad):
    x, y = torch.randn(70, 1, 20) / 4, torch.randn(1, 90, 20) / 4
    x[3, 0, 5] = bad
    for spoil_columns in (False, True):
        y[0, 80, 2] = bad if spoil_columns else 0
        got = (-LazyTensor(x.to(engine.device)).sqdist(y.to(engine.device))).exp().sum(1, engine=engine.name)
        want = (-Dense(x).sqdist(y)).exp().sum(1).float()
        torch.testing.assert_close(got.cpu(), want, equal_nan=True, rtol=1e-5, atol=0)


def test_nan_in_extrema(engine, scores):
    f, options = scores([2, NAN, 1, NAN, INF]), {"engine": engine.name}
    for result, values, indices in [
        (f.min_argmin(1, **options), [NAN], [1]),
        (f.max_argmax(1, **options), [NAN], [1]),
        (f.min_argmin(1, nan="omit", **options), [1], [2]),
        (f.max_argmax(1, nan="omit", **options), [INF], [4]),
        (scores([NAN]).min_argmin(1, nan="omit", **options), [INF], [-1]),
        (f.Kmin_argKmin(6, 1, **options), [1, 2, INF, NAN, NAN, INF], [2, 0, 4, 1, 3, -1]),
    ]:
        same(result[0], values)
        same(result[1], indices)


@pytest.mark.parametrize(
    ("values", "count", "indices"),
    [
        ([1, 0], 3, [1, 0, -1]),
        ([1, INF, INF], 3, [0, 1, 2]),
        ([0.0, -0.0, 0.0, -INF], 3, [3, 0, 1]),
        ([7] * 5000, 3, [0, 1, 2]),
        (list(range(5000, 0, -1)), 700, list(range(4999, 4299, -1))),
        ([], 2, [-1, -1]),
        ([1, 2], 0, []),
    ],
)
def test_ties_and_missing_neighbours(engine, scores, values, count, indices):
    found = scores(values).Kmin_argKmin(count, 1, engine=engine.name)
    same(found[0], [INF if index < 0 else values[index] for index in indices])
    same(found[1], indices)


def test_indices_are_exact_past_float32(engine):
    y = torch.ones(2**24 + 3, 1, device=engine.device)
    y[2**24 + 1] = 0
    assert Vi(y.new_zeros(1, 1)).sqdist(Vj(y)).argmin(1, engine=engine.name).item() == 2**24 + 1


def test_empty_axes(engine):
    some, none = torch.ones(3, 16, device=engine.device, requires_grad=True), torch.ones(0, 16, device=engine.device)
    square = Vi(some).sqdist(Vj(none))
    total = square.sum(1, engine=engine.name)
    same(total, [0, 0, 0])
    same(torch.autograd.grad(total.sum(), some)[0], [0] * 48)
    same(square.max(1, engine=engine.name), [-INF] * 3)
    assert square.sum(0, engine=engine.name).shape == (0, 1)
    assert square.Kmin(2, 0, engine=engine.name).shape == (0, 2)
    assert LazyTensor(some.expand(0, 3, 16)[:, :, None]).sqdist(Vj(some)).sum(2, engine=engine.name).shape == (0, 3, 1)


def test_gradients_of_extrema(engine, column):
    x = column([0.5, 4]).requires_grad_()
    square = Vi(x).sqdist(Vj(column([0, 2, 5])))
    for result, want in [
        (square.min(1, engine=engine.name), [1, -2]),
        (square.max(1, engine=engine.name), [-9, 8]),
        (square.Kmin(4, 1, engine=engine.name), [1 - 3 - 9, 8 + 4 - 2]),
    ]:
        same(torch.autograd.grad(result.sum(), x)[0], want)


@pytest.mark.parametrize(
    ("function", "value", "slope"),
    [
        (lambda f: f.sqrt(), 0, 0),
        (lambda f: f**0.5, 0, 0),
        (lambda f: f.rsqrt(), 0, 0),
        (lambda f: f.norm2(), 0, 0),
        (lambda f: f.normalize(), 0, 0),
        (lambda f: f.abs(), 0, 0),
        (lambda f: f.sign(), 0, 0),
        (lambda f: f.step(), 1, 0),
        (lambda f: f.relu(), 0, 1),
        (lambda f: f.clamp(0, INF), 0, 1),
        (lambda f: f**0 + f, 1, 1),
        (lambda f: f**1.5, 0, 0),
        (lambda f: f.log(), -INF, INF),
    ],
)
def test_singular_points(engine, column, scores, function, value, slope):
    zero = column([0]).requires_grad_()
    result = function(scores([0]) + Vj(zero)).sum(1, engine=engine.name)
    same(result, [value])
    same(torch.autograd.grad(result, zero)[0], [slope])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_results_may_be_edited_in_place(engine, dtype):
    if (engine.name, dtype) == ("wgmma", torch.float64):
        pytest.skip("wgmma has no float64 instruction")
    x = torch.ones(2, 16, dtype=dtype, device=engine.device, requires_grad=True)
    result = (Vi(x) | Vj(x.detach())).sum(1, engine=engine.name)
    same(torch.autograd.grad(result.mul_(3).sum(), x)[0], [6] * 32)


def test_layouts_do_not_matter(engine):
    base = torch.randn(41 * 32 + 1, device=engine.device)
    y = torch.randn(30, 16, device=engine.device)
    for x in (
        base[1:].view(-1, 16),
        base[:-1].view(41, 32)[:, ::2],
        base[:640].view(16, 40).T,
        base[:16].expand(9, 16),
    ):
        results = [
            (Vi(v).sqdist(Vj(y)) + (Vi(v) | Vj(y))).sum(1, engine=engine.name) for v in (x, x.clone().contiguous())
        ]
        torch.testing.assert_close(*results)


def test_threads_get_their_own_answers(engine):
    clouds = [torch.randn(2, 200, 17) / 4 for _ in range(4)]

    def reduce(cloud):
        x, y = cloud.to(engine.device)
        return [(-Vi(x).sqdist(Vj(y))).exp().sum(1, engine=engine.name) for _ in range(5)]

    with ThreadPoolExecutor(4) as pool:
        for (x, y), results in zip(clouds, pool.map(reduce, clouds), strict=True):
            assert all(torch.equal(result, results[0]) for result in results)
            assert_matches(results[0], (-Dense(x[:, None]).sqdist(y[None])).exp().sum(1), 1e-5)
