"""On tensor cores, narrow gradients ride on the pass of another that sums over the same axis."""

from functools import partial
from unittest import mock

import pytest
import torch

from redux import LazyTensor
from redux.ops import autograd
from redux.runtime.cuda import sums

from ..conftest import TENSOR_ENGINE, TENSOR_ENGINES, needs_gpu
from ..support.clouds import CLOUDS
from ..support.contract import assert_holds
from ..support.decaying import clusters
from ..support.dense import Dense
from ..support.dividing import dividing

FORMULAS = {
    "gauss": lambda x, y, b, s, **options: ((-x.sqdist(y) / s**2).exp() * b[0]).sum(1, **options),
    "cauchy": lambda x, y, b, s, **options: (b / (1 + x.sqdist(y) / s**2)).sum(1, **options),
    "softmin": lambda x, y, b, s, **options: (b[0] - x.sqdist(y) / s**2).logsumexp(1, **options),
    "polynomial": lambda x, y, b, s, **options: (((x | y) / s**2 + 1) ** 2 * b).sum(1, **options),
}


def always():
    return mock.patch.object(autograd, "_RIDERS_PAIRS", 0)


def check(device, engine, name, points, wanted=(0, 1, 2, 3), dtype=torch.float32, **options):
    """The contract for a cloud against a part of itself. Returns the riders of each dense pass of the gradients."""
    columns = len(points) * 2 // 3
    bandwidth = torch.cdist(points[:40].double(), points.double()).quantile(0.2).clamp(min=1e-30)
    given = points[-200:, None], points[None, :columns], torch.rand(1, columns, 2), bandwidth[None]
    leaves = [each.to(device, dtype).requires_grad_(n in wanted) for n, each in enumerate(given)]

    def results(wrap, options, *given):
        total = FORMULAS[name](*map(wrap, given), **options)
        with always(), mock.patch.object(sums, "run", wraps=sums.run) as run:
            gradients = torch.autograd.grad(total.sum(), [given[n] for n in wanted])
        riders.extend(len(call.args[0].riders) for call in run.call_args_list)
        return [total, *gradients]

    riders = []
    got = results(LazyTensor, {"engine": engine, **options}, *leaves)
    assert_holds(got, partial(results, Dense, {}), leaves, gradients=len(wanted))
    return sorted(riders)


@needs_gpu
@pytest.mark.parametrize("engine", TENSOR_ENGINES)
@pytest.mark.parametrize("name", [pytest.param("gauss", marks=pytest.mark.quick), *list(FORMULAS)[1:]])
def test_a_training_step_takes_two_passes(engine, name):
    assert check("cuda", engine, name, torch.randn(450, 48)) == [1, 1]
    for cloud in CLOUDS.values():
        check("cuda", engine, name, cloud(450, 48))


@needs_gpu
@pytest.mark.parametrize(("features", "dtype"), [(147, torch.float32), (24, torch.float64)])
def test_long_points_and_float64(features, dtype):
    assert check("cuda", "auto", "gauss", torch.randn(450, features), dtype=dtype) == [1, 1]


@needs_gpu
@pytest.mark.parametrize("wanted", [(2, 3), (1, 2, 3)])
def test_the_gradients_of_one_axis_take_one_pass(wanted):
    assert check("cuda", "auto", "gauss", torch.randn(450, 48), wanted) == [len(wanted) - 1]


def check_cells(device, engine):
    with dividing() as shares:
        check(device, engine, "gauss", clusters(900, 48, classes=5), wanted=(1, 2))
    assert len(shares) == 3


@needs_gpu
def test_over_cells_each_has_its_own_pass():
    check_cells("cuda", TENSOR_ENGINE)


def check_batches_and_labels(device, engine):
    """A weight of inf spoils the carrier's row, and leaves the rider's alone."""
    x, y, b = (torch.rand(shape, device=device) / 3 for shape in ((2, 150, 1, 48), (2, 1, 260, 48), (2, 1, 260, 1)))
    b[1, 0, 5] = torch.inf
    kernel = (-LazyTensor(x).sqdist(LazyTensor(y.requires_grad_()))).exp() * LazyTensor(b.requires_grad_())
    for options in ({}, {"labels": (torch.arange(150, device=device) % 2, torch.arange(260, device=device) % 2)}):
        total = kernel.sum(2, engine=engine, **options).sum()
        alone = torch.autograd.grad(total, [y, b], retain_graph=True)
        with always():
            together = torch.autograd.grad(total, [y, b])
        assert together[1].isfinite().all()
        torch.testing.assert_close(together, alone, rtol=1e-5, atol=1e-5, equal_nan=True)


@needs_gpu
def test_batches_and_labels():
    check_batches_and_labels("cuda", TENSOR_ENGINE)
