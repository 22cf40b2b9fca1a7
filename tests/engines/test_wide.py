"""Wide results, which the tensor-core engines take as a second product."""

import math

import pytest
import torch

from redux import LazyTensor
from redux.runtime.cuda import backend

from ..conftest import needs_gpu
from ..support.contract import assert_holds
from ..support.dense import Dense, assert_matches, error


def both(engine, function, *tensors):
    """`function` of the tensors on the engine, and of their dense counterparts."""
    lazy = (LazyTensor(tensor.to(engine.device)) for tensor in tensors)
    return function(*lazy, engine=engine.name), function(*map(Dense, tensors))


def product(x, y, v, **options):
    return ((-x.sqdist(y)).exp() * v).sum(1, **options)


def attention(x, y, v, **options):
    return (x | y).sumsoftmaxweight(v, 1, **options)


def points(rows, columns, features=24):
    return torch.randn(rows, 1, features) / features**0.5, torch.randn(1, columns, features) / features**0.5


wide = pytest.mark.parametrize("function", [product, attention])


@wide
@pytest.mark.parametrize("width", [5, 33, 80, 100, 129, 700])
@pytest.mark.quick
def test_any_width(engine, function, width):
    assert_matches(*both(engine, function, *points(200, 333), torch.randn(1, 333, width)), 1e-5)


@wide
def test_sums_longer_than_one_run_of_tiles(engine, function):
    """Enough rows that the columns are not cut into parts; a few are checked."""
    x, y = points(60_000 if engine.device == "cuda" else 50, 40_000)
    v = torch.rand(1, 40_000, 24)
    got = function(*(LazyTensor(t.to(engine.device)) for t in (x, y, v)), engine=engine.name)
    assert_matches(got[-9:], function(*map(Dense, (x[-9:], y, v))), 1e-5)


@wide
def test_each_feature_keeps_its_digits_at_any_scale(engine, function):
    v = torch.rand(1, 300, 24) * torch.logspace(-20, 20, 24)
    got, want = both(engine, function, *points(70, 300), v)
    torch.testing.assert_close(got.cpu().double(), want, rtol=1e-5, atol=0)


def test_each_row_keeps_its_digits_at_any_scale(engine):
    x, y = points(70, 300)
    x[:, 0, 0] += torch.linspace(0, 8, 70)  # kernel values from 1 down to 1e-28
    got, want = both(engine, product, x, y, torch.rand(1, 300, 24))
    torch.testing.assert_close(got.cpu().double(), want, rtol=5e-5, atol=0)  # float32's rounding of an exponent of 64


def test_small_scalars_may_meet_large_vectors(engine):
    scales = torch.logspace(-15, 15, 300)[None, :, None]

    def function(x, y, s, v, **options):
        return ((-x.sqdist(y)).exp() / s * v).sum(1, **options)

    assert_matches(*both(engine, function, *points(70, 300), scales, scales * torch.rand(1, 300, 24)), 1e-5)


@wide
@pytest.mark.quick
def test_one_hot_weights(engine, function):
    v = torch.eye(24)[torch.randint(23, (1, 300))]
    got, want = both(engine, function, *points(70, 300), v)
    assert_matches(got, want, 1e-5)
    assert (got[:, 23] == 0).all()


@wide
@pytest.mark.parametrize("bad", [math.nan, math.inf, 3e36])
def test_a_bad_weight_reaches_only_its_own_feature(engine, function, bad):
    v = torch.rand(1, 300, 24)
    v[0, 170, 5] = bad
    got, want = both(engine, function, *points(70, 300), v)
    torch.testing.assert_close(got.cpu(), want.float(), equal_nan=True, rtol=1e-5, atol=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e35])
def test_a_bad_scalar_reaches_only_its_own_row(engine, bad):
    scalars = torch.ones(70, 1, 1).index_fill(0, torch.tensor(9), bad)

    def function(x, y, s, v, **options):
        return ((-x.sqdist(y)).exp() * s * v).sum(1, **options)

    got, want = both(engine, function, *points(70, 300), scalars, torch.rand(1, 300, 24))
    torch.testing.assert_close(got.cpu(), want.float(), equal_nan=True, rtol=1e-5, atol=0)


@pytest.mark.quick
def test_an_expanded_difference_keeps_close_pairs(engine):
    """The scalar's own product is never in doubt, and only the close pairs count."""
    x = 100 * torch.randn(64, 1, 24)
    y = x.transpose(0, 1) + 1e-3 * torch.randn(1, 64, 24)

    def function(x, y, p, q, **options):
        return ((p | q) * (x - y)).sum(1, **options)

    assert_matches(*both(engine, function, x, y, torch.eye(64)[:, None], torch.eye(64)[None]), 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 8e-3)], ids=str)
@pytest.mark.quick
def test_attention_on_half_types(engine, dtype, tolerance):
    x, y, v = (torch.randn(shape).to(dtype) for shape in [(150, 1, 64), (1, 700, 64), (1, 700, 64)])
    assert_matches(*both(engine, attention, x, y, v), tolerance)


def gaussian_process_loss(wrap, x, y, probes, lengths, height):
    square = (((wrap(x[:, None]) - wrap(y[None])) / wrap(lengths)) ** 2).sum(-1)
    return (wrap(height) * (-square / 2).exp() * wrap(probes[None])).sum(1).square().sum()


def sinkhorn_loss(wrap, x, y, probes, lengths, height):
    cost, g = wrap(x[:, None]).sqdist(wrap(y[None])) / wrap(height), probes[:, :1]
    for _ in range(2):
        f = -(wrap(g[None]) - cost).logsumexp(1)
        g = -(wrap(f[:, None]) - cost).logsumexp(0)
    return f.square().sum() + g.square().sum()


@needs_gpu
@pytest.mark.parametrize("loss", [gaussian_process_loss, sinkhorn_loss])
def test_training_steps_stay_on_tensor_cores(monkeypatch, loss):
    tensors = torch.randn(90, 24) / 5, torch.randn(140, 24) / 5, torch.randn(140, 16), 1 + torch.rand(24), torch.ones(1)
    leaves = [tensor.requires_grad_() for tensor in tensors]
    launched, load = [], backend.kernels
    monkeypatch.setattr(backend, "kernels", lambda *key: launched.append(load(*key)) or launched[-1])
    got = loss(LazyTensor, *(leaf.cuda() for leaf in leaves))
    gradients = torch.autograd.grad(got, leaves, materialize_grads=True)

    def reference(*given):
        return torch.autograd.grad(loss(Dense, *given), given, materialize_grads=True)

    assert all(error(one, want.double()) <= 1e-4 for one, want in zip(gradients, reference(*leaves), strict=True))
    assert_holds(gradients, reference, leaves, gradients=len(leaves))
    assert launched
    on_tensor_cores = [kernels for kernels in launched if kernels.plan.products]
    assert all(kernels.plan.factor or kernels.plan.reduction.width == 1 for kernels in on_tensor_cores)
    # The gradient for the lengths is a sum of squares, whose expansion would cancel.
    assert len(launched) - len(on_tensor_cores) == (loss is gaussian_process_loss)


@wide
@pytest.mark.parametrize("is_sorted", [False, True])
def test_class_masses_down_to_1e_30(engine, function, is_sorted):
    labels = torch.arange(900) // 90 if is_sorted else torch.arange(900) % 10
    x, y = points(70, 900)
    x[:, 0, 0], y[0, :, 0] = (0, labels * 0.9) if function is product else (7.5, -labels)
    got, want = both(engine, function, x, y, torch.eye(10)[labels][None])
    assert want.min() < 1e-27
    torch.testing.assert_close(got.cpu().double(), want, rtol=2e-5, atol=0)


def test_a_long_sum_of_repaired_pairs(engine):
    """Equal terms all round the same way. Enough rows that the columns are not cut into parts."""
    x = torch.full((30_000 if engine.device == "cuda" else 3, 1, 12), 9.0)
    y = torch.cat([x[:1].expand(-1, 2**17, -1), torch.zeros(1, 2**17 + 64, 12)], 1)[:, torch.randperm(2**18 + 64)]
    tensors = x, y, torch.full((1, 2**18 + 64, 12), 0.7)
    got = product(*(LazyTensor(t.to(engine.device)) for t in tensors), engine=engine.name)
    assert_matches(got[-1:], product(*map(Dense, (x[-1:], *tensors[1:]))), 1e-5)


def test_few_features_under_a_wide_result_are_taken_as_written(engine):
    x, y = (3 + t / 3 for t in points(70, 300, 3))
    y[0, ::2] -= 6
    got, want = both(
        engine, lambda x, y, v, **o: ((-9 * x.sqdist(y)).exp() * v).sum(1, **o), x, y, torch.rand(1, 300, 24)
    )
    torch.testing.assert_close(got.cpu().double(), want, rtol=1e-6, atol=0)


def test_a_formula_too_long_to_review(engine):
    """Its close pairs are all repaired, and its classes still keep their digits."""

    def mixture(x, y, v, **options):
        square = x.sqdist(y)
        kernel = sum((-square * (20 + n)).exp() * (n + 0.5) for n in range(40))
        return (kernel * v).sum(1, **options)

    x, y = points(70, 300)
    got, want = both(engine, mixture, x, y, torch.eye(10)[torch.arange(300) % 10][None])
    torch.testing.assert_close(got.cpu().double(), want, rtol=2e-5, atol=1e-35)
