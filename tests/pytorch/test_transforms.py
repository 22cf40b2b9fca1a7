"""Forward mode, `torch.vmap` and `torch.func`, against the same transforms of dense float64."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

from redux import LazyTensor, cluster

from ..support.dense import Dense, assert_matches
from ..support.table import REDUCTIONS

DIFFERENTIABLE = ["sum", "logsumexp", "weighted-logsumexp", "sumsoftmaxweight", "min", "Kmin"]


def functions(reduction, device="cpu", **options):
    def reduce(kind, x, y, w, **options):
        x, y, w = kind(x[..., None, :]), kind(y[None]), kind(w[None])
        return REDUCTIONS[reduction]((-x.sqdist(y)).exp() * w[0], w, 1 + getattr(x, "nbatchdims", 0), **options)

    def lazy(*tensors):
        return reduce(LazyTensor, *(tensor.to(device) for tensor in tensors), **options).cpu()

    return lazy, lambda *tensors: reduce(Dense, *tensors)


def points(rows, columns, features, dtype=torch.float64):
    tensors = torch.randn(rows, features) / features**0.5, torch.randn(columns, features) / features**0.5
    return tuple(tensor.to(dtype) for tensor in (*tensors, 0.5 + torch.rand(columns, 3)))


@pytest.mark.parametrize("reduction", DIFFERENTIABLE)
def test_forward_mode(engine, reduction):
    tensors, (lazy, dense) = points(40, 70, 19, torch.float32), functions(reduction, engine.device, engine=engine.name)
    directions = tuple(map(torch.randn_like, tensors))
    want = func.jvp(dense, tensors, directions)
    assert_matches(func.jvp(lazy, tensors, directions), want, 1e-4)
    with forward_ad.dual_level():
        assert_matches(
            forward_ad.unpack_dual(lazy(*map(forward_ad.make_dual, tensors, directions))).tangent, want[1], 1e-4
        )


@pytest.mark.parametrize("reduction", ["sum", "logsumexp", "argmin", "Kmin", "argKmin"])
@pytest.mark.parametrize("axes", [(0, None, None), (None, 1, 0), (2, 0, None)])
def test_vmap(engine, reduction, axes):
    samples = [points(9, 14, 19, torch.float32) for _ in range(3)]
    tensors = [ts[0] if axis is None else torch.stack(ts, axis) for *ts, axis in zip(*samples, axes, strict=True)]
    lazy, dense = functions(reduction, engine.device, engine=engine.name)
    assert_matches(torch.vmap(lazy, axes)(*tensors), torch.vmap(dense, axes)(*tensors), 1e-5)


def test_vmap_over_a_batched_formula(device):
    x, (_, y, w), (lazy, dense) = torch.randn(4, 2, 6, 3).double(), points(1, 7, 3), functions("sum", device)
    want = torch.stack([torch.stack([dense(rows, y, w) for rows in batch]) for batch in x])
    assert_matches(torch.vmap(lazy, (0, None, None))(x, y, w), want, 1e-12)


TRANSFORMS = {
    "grad": lambda f: func.grad(lambda *t: f(*t).square().sum(), (0, 1, 2)),
    "jacrev": lambda f: func.jacrev(f, (0, 1, 2)),
    "jacfwd": lambda f: func.jacfwd(f, (0, 1, 2)),
    "hessian": lambda f: func.hessian(lambda *t: f(*t).square().sum(), 1),
    "forward-of-forward": lambda f: func.jacfwd(func.jacfwd(f, 0), 1),
    "reverse-of-forward": lambda f: func.jacrev(func.jacfwd(f, 0), 0),
    "per-sample": lambda f: lambda x, y, w: torch.vmap(func.grad(lambda x: f(x, y, w).sum()))(torch.stack([x, 2 * x])),
}


@pytest.mark.parametrize("reduction", DIFFERENTIABLE)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(reduction, name):
    tensors = points(4, 6, 2)
    assert_matches(*(TRANSFORMS[name](function)(*tensors) for function in functions(reduction)), 1e-11)


@pytest.mark.parametrize("name", ["jacfwd", "hessian"])
def test_transforms_with_ranges(device, name):
    tensors, block = points(4, 6, 2), torch.tensor([[0, 4]])
    lazy, dense = functions("logsumexp", device, ranges=cluster.from_matrix(block, block, torch.ones(1, 1)))
    want = TRANSFORMS[name](lambda x, y, w: dense(x, y[:4], w[:4]))(*tensors)
    assert_matches(TRANSFORMS[name](lazy)(*tensors), want, 1e-11)
