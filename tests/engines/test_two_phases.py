"""Wide results on a GPU whose pairs share their folds and scalars among all the features (kernels/two_phase.cuh)."""

from functools import partial

import pytest
import torch

from redux import LazyTensor, Vi, Vj, cluster

from ..conftest import needs_gpu
from ..support.contract import assert_holds
from ..support.dense import Dense


def manhattan(x, y):
    return (x - y).abs().sum(-1)


FORMULAS = {
    "laplace": lambda x, y, b: (-manhattan(x, y)).exp() * b,
    "chebyshev": lambda x, y, b: (-(x - y).abs().max(-1)).exp() * b,
    "minkowski": lambda x, y, b: (-((x - y).abs() ** 3).sum(-1).sqrt()).exp() * b,
    "moments": lambda x, y, b: (-x.sqdist(y)).exp() * (x - y) ** 2 * b,
}


def check(name, features, rows, columns, batch=(), dtype=torch.float32, device="cuda"):
    """The rows are among the columns, so some distances and some differences are 0."""
    points = torch.randn(*batch, max(rows, columns), features, dtype=dtype) / features
    leaves = [
        points[..., :rows, None, :],
        points[..., None, :columns, :],
        torch.rand(1, columns, features, dtype=dtype),
    ]

    def results(wrap, options, *given):
        x, y, b = map(wrap, given)
        if name == "softmax":
            total = (-9 * manhattan(x, y)).sumsoftmaxweight(b, len(batch) + 1, **options)
        else:
            total = FORMULAS[name](x, y, b).sum(len(batch) + 1, **options)
        return [total, *torch.autograd.grad(total.square().sum(), given)]

    got = results(LazyTensor, {"engine": "fma"}, *(leaf.to(device).detach().requires_grad_() for leaf in leaves))
    assert_holds([each.cpu() for each in got], partial(results, Dense, {}), leaves, 3)


@needs_gpu
@pytest.mark.parametrize("name", [*FORMULAS, "softmax"])
@pytest.mark.parametrize("features", [pytest.param(64, marks=pytest.mark.quick), 147])
def test_values_and_gradients(name, features):
    for rows, columns, batch in [(2, 3, ()), (150, 700, ()), (33, 130, (2,))]:
        check(name, features, rows, columns, batch)


@needs_gpu
@pytest.mark.parametrize(
    ("features", "dtype"), [(17, torch.float32), (2100, torch.float32), (70, torch.float64)], ids=str
)
def test_any_features(features, dtype):
    check("laplace", features, 70, 300, dtype=dtype)


@needs_gpu
def test_ranges():
    x, b = torch.randn(900, 48).cuda() / 48, torch.randn(900, 40).cuda()
    blocks, keep = torch.tensor([[0, 5], [5, 300], [300, 900]]), torch.tensor([[1, 0, 1], [0, 0, 0], [1, 1, 0]])
    sizes = blocks.diff()[:, 0]
    mask = keep.repeat_interleave(sizes, 0).repeat_interleave(sizes, 1).cuda()
    got = ((-manhattan(Vi(x), Vj(x))).exp() * Vj(b)).sum(1, ranges=cluster.from_matrix(blocks, blocks, keep))
    want = (mask * (-torch.cdist(x.double(), x.double(), p=1)).exp()) @ b.double()
    torch.testing.assert_close(got.double(), want, rtol=0, atol=2e-5)


@pytest.mark.parametrize("features", [96, 784])
def test_a_manhattan_gradient_takes_each_fold_on_a_tile(features):
    x = Vi(torch.randn(5, features))
    (found,) = (-manhattan(x, Vj(torch.randn(7, features)))).exp().explain(gradient=x, gpu="sm_90").passes
    assert found.engine == "fma" and "two_phase.cuh" in found.cuda() and "blocks share" not in found._facts()["Tile"]
    assert len(found.layout().records) == found.tile[0] * found.tile[1]
