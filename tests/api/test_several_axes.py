"""Sums and means over several axes at once."""

import itertools

import numpy as np
import pytest
import torch

import redux.numpy
from redux import LazyTensor, Vi, Vj

from ..support.dense import assert_matches


@pytest.mark.parametrize("name", ["sum", "mean"])
@pytest.mark.parametrize("features", [1, 3])
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_the_axes_are_those_of_the_shape(device, dtype, batch, features, name):
    x, y = (torch.rand(*batch, *sides, features, device=device, dtype=dtype) for sides in ((4, 1), (1, 5)))
    lazy, dense = LazyTensor(x) * LazyTensor(y), (x.to(torch.promote_types(dtype, torch.float64)) * y).squeeze(-1)
    points = {len(batch), len(batch) + 1}
    subsets = [each for n in (1, 2, 3) for each in itertools.combinations(range(dense.dim()), n) if points & {*each}]
    for axes, keepdim in itertools.product(subsets, (False, True)):
        negative = [axis - dense.dim() for axis in reversed(axes)]
        method, want = getattr(lazy, name), getattr(dense, name)(axes, keepdim).to(dtype)
        torch.testing.assert_close(method(axes, keepdim=keepdim), want)
        torch.testing.assert_close(method(dim=negative, keepdim=keepdim), want)
        torch.testing.assert_close(getattr(torch, name)(lazy, axes, keepdim), want)


def test_the_features_alone_give_a_formula():
    x = torch.rand(4, 3)
    assert_matches((Vi(x) * Vj(x)).sum([np.int64(2)]).to_dense(), x.double() @ x.double().T, 1e-6)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(("dtype", "rows"), [(torch.float16, [100, -99]), (torch.bfloat16, [1, -255 / 256])], ids=str)
def test_half_data_is_rounded_once(dtype, rows, is_compiled):
    x, y = torch.tensor(rows, dtype=dtype)[:, None], torch.ones(777, 1, dtype=dtype)

    def total(x, y):
        return (Vi(x) * Vj(y)).sum((0, 1))

    got = (torch.compile(total, backend="aot_eager", fullgraph=True) if is_compiled else total)(x, y)
    assert got.dtype == dtype and got == (x.double() * 777).sum().to(dtype)


def test_pytorchs_keywords_dtype_and_axis():
    x = torch.rand(4000, 1)
    kernel, dense = Vi(x) * Vj(x[:9]), x.double() * x[:9].T
    torch.testing.assert_close(torch.sum(kernel, dtype=torch.float64), dense.sum(), rtol=1e-13, atol=0)
    torch.testing.assert_close(torch.mean(kernel, axis=1, dtype=torch.float16), dense.mean(1).half())


@pytest.mark.parametrize("axis", [0, 1])
def test_one_axis_takes_an_out_of_its_results_shape(axis):
    x, out = torch.rand(4, 2), torch.empty(4 - axis)
    got = torch.sum(Vi(x[1:]) | Vj(x), axis, out=out)
    torch.testing.assert_close((got, out), ((x[1:] @ x.T).sum(axis),) * 2)


def energy(x):
    return (-Vi(x).sqdist(Vj(x))).exp().sum((0, 1))


def dense_energy(x):
    return (-(x[:, None].double() - x).square().sum(-1)).exp().sum()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_energy_and_its_forces(is_compiled):
    x = torch.randn(40, 3, requires_grad=True)
    got = (torch.compile(energy, backend="aot_eager", fullgraph=True) if is_compiled else energy)(x)
    assert_matches(got, dense_energy(x), 1e-6)
    assert_matches(torch.autograd.grad(got, x)[0], torch.autograd.grad(dense_energy(x), x)[0].double(), 1e-5)


def test_a_mean_stays_in_one_graph():
    x = torch.randn(40, 3)
    mean = torch.compile(lambda x: Vi(x).sqdist(Vj(x)).mean(dim=[0, 1]), backend="aot_eager", fullgraph=True)
    assert_matches(mean(x), torch.cdist(x.double(), x.double()).square().mean(), 1e-6)


def two_blocks():
    blocks = torch.tensor([[0, 1], [1, 4]], dtype=torch.int32)
    return (blocks, torch.tensor([1, 2], dtype=torch.int32), blocks) * 2


def test_options_reach_the_reduction():
    x = torch.rand(4, 1)
    got = (Vi(x) * Vj(x)).sum((0, 1), ranges=two_blocks(), engine="torch")
    assert_matches(got, x[0, 0].double() ** 2 + x[1:].double().sum() ** 2, 1e-6)


def test_arrays_give_arrays():
    x = np.random.default_rng(0).random((4, 3))
    got = (redux.numpy.Vi(x) * redux.numpy.Vj(x)).sum(axis=(0, 1))
    assert isinstance(got, np.ndarray)
    np.testing.assert_allclose(got, x.sum(0) ** 2)


def with_ranges(kernel):
    kernel.ranges = two_blocks()
    return kernel


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda k: k.sum((0, -2)), ValueError, "distinct axes"),
        (lambda k: torch.sum(k, dtype=torch.int64), ValueError, "gives floats"),
        (lambda k: k.sum(()), ValueError, "distinct axes"),
        (lambda k: k.sum((0, 1.0)), ValueError, "distinct axes"),
        (lambda k: k.sum((0, 1), dim=(1,)), ValueError, "one argument"),
        (lambda k: k.sum((0, 1), dim=1), ValueError, "one argument"),
        (lambda k: k.sum((0, 1), engine="none"), ValueError, "unknown engine"),
        (lambda k: k.concat(k).sum((2,), engine="torch"), ValueError, "only a reduction over i or j"),
        (lambda k: k.sum((0, 1), call=False), TypeError, "cannot be deferred"),
        (lambda k: k.sum((0, 1), out=torch.empty(())), ValueError, "takes no out"),
        (lambda k: k.sum((0, 1), group=object()), ValueError, "all_reduce"),
        (lambda k: k.mean((0, 1), ranges=two_blocks()), ValueError, "all the pairs"),
        (lambda k: with_ranges(k).mean((0, 1)), ValueError, "all the pairs"),
        (lambda k: k.min((0, 1)), ValueError, r"takes axis 0 \(i\) or 1 \(j\)"),
    ],
)
def test_errors_name_their_cause(call, kind, words):
    with pytest.raises(kind, match=words):
        call(Vi(torch.ones(4, 1)) * Vj(torch.ones(4, 1)))
