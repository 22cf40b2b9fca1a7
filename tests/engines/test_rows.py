"""The contract, row by row: sensitive formulas and their gradients on structured data, at every bandwidth and scale."""

import inspect
import random
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from redux import LazyTensor

from ..support.clouds import CLOUDS
from ..support.contract import assert_holds
from ..support.dense import Dense

CASES_IN_A_SHARD = 12  # they differ in their data alone, and so share their kernels
SHARPNESS = [0.02, 1, 5, 15, 40]  # a typical row's largest term is exp(-this)
SCALES = [1, 1, 1, 1, 1e-20, 1e-9, 1e6, 1e15, 1e18]


class Kernel(NamedTuple):
    """`reduce` takes options, and the entries of `tensors_of` that its arguments name."""

    reduce: Callable
    differentiated: str
    by_entry: bool = False  # its terms have one sign


def cosine(x, y):
    return (x | y) / (x.norm2() * y.norm2())


def matern(r):
    return (1 + r + r**2 / 3) * (-r).exp()


def gauss(x, y, h):
    return (-x.sqdist(y) / h).exp()


KERNELS = {
    "gauss": Kernel(lambda o, x, y, h, b: (gauss(x, y, h) * b).sum(1, **o), "x y b"),
    "signed-gauss": Kernel(lambda o, x, y, h, b: (gauss(x, y, h) * (b - 1)).sum(1, **o), "x"),
    "own-widths": Kernel(lambda o, x, y, h, b: (-x.sqdist(y) / h / b).exp().sum(1, **o), "y b"),
    "lengthscales": Kernel(
        lambda o, x, y, lengths: (-(((x - y) / lengths) ** 2).sum(-1)).exp().sum(1, **o), "x lengths"
    ),
    "laplace": Kernel(lambda o, x, y, r, t: (-(x - y).norm2() / r * t).exp().sum(1, **o), "x"),
    "matern": Kernel(lambda o, x, y, r, t, b: (matern((x - y).norm2() / r * t) * b).sum(1, **o), "x t"),
    "high-power": Kernel(lambda o, x, y, h: ((1 + x.sqdist(y) / h / 60) ** -60).sum(1, **o), "y"),
    "sigmoid": Kernel(lambda o, x, y, r, t: ((1 - (x - y).norm2() / r) * t * 3).sigmoid().sum(1, **o), "x"),
    "bump": Kernel(lambda o, x, y, r, t: ((1 - (x - y).norm2() / (r + r / t)).relu() ** 4).sum(1, **o), "x"),
    "von-mises": Kernel(lambda o, u, v, k: (k * (cosine(u, v) - 1)).exp().sum(1, **o), "u"),
    "polynomial": Kernel(lambda o, u, v: (((u | v) + 1) ** 30).sum(1, **o), "v"),
    "softmin": Kernel(lambda o, x, y, h, b: (b - x.sqdist(y) / h).logsumexp(1, **o), "x y b"),
    "sinkhorn": Kernel(lambda o, x, y, h, e, b: ((b - x.sqdist(y) / h) / e).logsumexp(1, **o), "x y b"),
    "attention": Kernel(lambda o, u, v, k, w: ((u | v) * k).sumsoftmaxweight(w, 1, **o), "w", by_entry=True),
    "classes": Kernel(lambda o, x, y, h, c: (gauss(x, y, h) * c).sum(1, **o), "x c", by_entry=True),
    "soft-classes": Kernel(lambda o, x, y, h, c: (-x.sqdist(y) / h).sumsoftmaxweight(c, 1, **o), "c", by_entry=True),
    "spikes": Kernel(lambda o, x, y, h, spikes: (gauss(x, y, h) * spikes).sum(1, **o), "spikes", by_entry=True),
    "cauchy": Kernel(lambda o, x, y, h, b: ((b - 1) / (1 + x.sqdist(y) / h)).sum(1, **o), "x h"),
    "softened": Kernel(lambda o, x, y, h, b: (b * (x.sqdist(y) / h + 0.01) ** -1.5).sum(1, **o), "y b"),
}


def tensors_of(cloud, features, sharpness, scale, chance):
    rows, columns = chance.choice([40, 70, 150]), chance.choice([130, 300, 700])
    points = CLOUDS[cloud](rows + columns, features).double()
    x, y = points[:rows], points[chance.choice([0, rows]) :][:columns]  # perhaps the rows are among the columns
    u, v = (t / t.norm(dim=1, keepdim=True) for t in (x, y))

    def nearest(a, b):
        squares = torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist") ** 2
        return squares.where(squares > 0, torch.inf).amin(1).median().clamp(min=1e-12)

    def positive(*shape):
        return 0.5 + torch.rand(shape, dtype=torch.float64)

    square, spikes = nearest(x, y) * scale**2, positive(columns, 12)
    spikes[:, :3] *= torch.where(torch.rand(columns, 3) < 0.03, 1, 1e-30)
    spikes[:, 3:6] *= torch.where(torch.rand(columns, 3) < 0.01, 1e12, 1)
    of_rows, of_columns = (
        {"x": x * scale, "u": u},
        {"y": y * scale, "v": v, "b": positive(columns, 1), "spikes": spikes},
    )
    of_columns |= {"w": positive(columns, 12), "c": torch.eye(10)[y[:, 0].argsort().argsort() * 10 // columns]}
    numbers = {"h": square / sharpness, "r": square.sqrt(), "t": sharpness, "k": 2 * sharpness / nearest(u, v)}
    numbers |= {"e": 10.0 ** -chance.randint(1, 8), "lengths": (square / sharpness).sqrt() * positive(features)}
    tensors = {name: t[:, None] for name, t in of_rows.items()} | {name: t[None] for name, t in of_columns.items()}
    return tensors | {name: torch.atleast_1d(torch.as_tensor(number)) for name, number in numbers.items()}


def check(engine, kernel, tensors, dtype):
    names, differentiated = [*inspect.signature(kernel.reduce).parameters][1:], kernel.differentiated.split()
    given = [tensors[name].to(engine.device, dtype).requires_grad_() for name in names]
    probes = {}

    def results(wrap, options, *leaves):
        result = kernel.reduce(options, *map(wrap, leaves))
        probe = probes.setdefault("result", 0.5 + torch.rand(result.shape)).to(result)
        gradients = torch.autograd.grad(result, [leaves[names.index(name)] for name in differentiated], probe)
        is_split = [kernel.by_entry, *(name in ("lengths", "w", "c", "spikes") for name in differentiated)]
        return [t[..., None] if split else t for t, split in zip((result, *gradients), is_split, strict=True)]

    got = results(LazyTensor, {"engine": engine.name}, *given)
    gain = max(1, 1 / tensors["r"].item(), *[tensors["spikes"].max().item()] * ("spikes" in names))
    assert_holds(got, lambda *t: results(Dense, {}, *t), given, len(differentiated), ["result", *differentiated], gain)


@pytest.mark.parametrize("name", KERNELS)
def test_structured_data(engine, name, shard):
    turn = list(KERNELS).index(name) + shard
    features = [64, 12, 3, 40, 130][turn % 5]
    dtype = torch.float64 if turn % 7 == 6 and engine.name != "wgmma" else torch.float32
    failures = []
    for case in range(CASES_IN_A_SHARD):
        chance = random.Random(f"{name} {shard} {case}")
        torch.manual_seed(chance.getrandbits(32))
        data = chance.choice(list(CLOUDS)), features, chance.choice(SHARPNESS), chance.choice(SCALES)
        try:
            check(engine, KERNELS[name], tensors_of(*data, chance), dtype)
        except AssertionError as error:
            failures.append(f"case {case}, {data}: {str(error).splitlines()[0]}")
    assert not failures, "\n".join(failures)


# Terms whose sign follows the points, so that the rows near a boundary cancel almost wholly.
SIGNED_TERMS = {
    "two-classes": lambda x, y, u, side: gauss(x, y, 1) * side,
    "projection": lambda x, y, u, side: (x - y) | u,
    "mexican-hat": lambda x, y, u, side: (2 - x.sqdist(y)) * gauss(x, y, 20),
}


@pytest.mark.parametrize("name", SIGNED_TERMS)
def test_a_row_that_cancels_errs_by_a_millionth_of_its_terms(engine, name):
    x, y, u = (torch.randn(count, 32, device=engine.device) / 32**0.5 for count in (64, 8000, 64))
    tensors = x[:, None], y[None], u[:, None], y[None, :, :1].sign()
    got = SIGNED_TERMS[name](*map(LazyTensor, tensors)).sum(1, engine=engine.name)
    terms = SIGNED_TERMS[name](*(Dense(t.double()) for t in tensors))
    assert ((got - terms.sum(1)).abs() <= 1e-6 * terms.abs().sum(1)).all()
