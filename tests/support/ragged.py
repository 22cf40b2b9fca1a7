"""Every kind of kernel, at sizes that fill no tile. test_sanitizer.py runs this file for an engine."""

import sys
from unittest import mock

import torch

from redux import LazyTensor, cluster
from redux.ops import autograd
from redux.runtime.cuda import backend, cell_choice, schedule, skipping_choice


def points(features, columns, device):
    torch.manual_seed(0)
    x, y, b = (
        torch.randn(shape) / features**0.5
        for shape in [(2, 137, 1, features), (1, columns, features), (1, columns, 37)]
    )
    x[:, :60], y[:, :90] = x[:, :60] + 30, y[:, :90] + 30  # these pairs need repair, and overflow a search's lists
    y[:, 100:140] = y[:, 100]
    return [tensor.to(device).requires_grad_() for tensor in (x, y, b)]


def results_over_cells(engine, features, columns):
    x, y, _ = points(features, columns, "cuda")
    square = LazyTensor(x).sqdist(y)
    yield from torch.autograd.grad((-square).logsumexp(2, engine=engine).sum(), x)
    yield square.argKmin(7, 2, engine=engine)


def results(engine, features, columns, device="cuda"):
    x, y, b = points(features, columns, device)
    square, options = LazyTensor(x).sqdist(y), {"engine": engine}
    blocks = torch.tensor([[0, 70], [70, 130]]), torch.tensor([[3, 131], [200, columns]])
    ranges = cluster.from_matrix(*blocks, torch.tensor([[1, 1], [0, 1]]))
    kernel = (-square).exp()
    total = (kernel * (weights := b[..., :1])).sum(2, **options)
    yield total
    with mock.patch.object(autograd, "_RIDERS_PAIRS", 0):
        yield from torch.autograd.grad(total.sum(), [y, weights])
    yield kernel.sum(2, ranges=ranges, **options)
    yield (-square).logsumexp(1, **options)
    yield (-square).sumsoftmaxweight(b, 2, **options)
    if engine == "wgmma":  # with few features, a result this wide has two warpgroups, which take turns
        yield (-square).sumsoftmaxweight(torch.cat([b, b], -1), 2, **options)
    if engine == "fma":  # with many features, this gradient takes two phases
        yield from torch.autograd.grad((-(LazyTensor(x) - y).abs().sum(-1) / 99).exp().sum(2, **options).sum(), y)
    with torch.no_grad():
        yield from square.min_argmin(2, **options)
        yield from square.Kmin_argKmin(7, 2, **options)
        yield from square.Kmin_argKmin(70, 2, ranges=ranges, **options)
        yield (LazyTensor(x.mul(20).byte()).sqdist(y.mul(20).byte())).argKmin(3, 2, **options)
        yield square.argKmin(2100, 1, **options)
        labels = torch.arange(137) % 3, torch.arange(columns) % 4
        yield kernel.sum(2, labels=labels, **options)
        yield from square.Kmin_argKmin(7, 2, labels=labels, **options)
        yield (square < 2).nonzero(**options)
        q, k, v = (each[..., 1:].half() for each in (x, y, torch.cat([b, b], -1)[..., 1:]))  # of even sizes
        yield (LazyTensor(q) | k).sumsoftmaxweight(v, 2, **options)
        if engine == "auto":
            yield (square / -9999).exp().sum(2, skip=False)
        if engine != "wgmma":
            yield (-LazyTensor(x.double()).sqdist(y)).exp().sum(2, **options)


if __name__ == "__main__":
    schedule.best_splits = lambda *_: 1  # so that a block has enough tiles to use each buffer again
    if sys.argv[1] == "auto":  # every formula that can skip does, or else takes its bounded form
        skipping_choice._LEAST_PAIRS = backend._BOUNDED_PAIRS = 0
        skipping_choice.most_share = lambda passes, *_: 2 if passes[0].skipping else 0
    if sys.argv[4:] == ["cells"]:
        cell_choice.LEAST_PAIRS, cell_choice.cost = 0, lambda *_: -1
    made = results_over_cells if sys.argv[4:] else results
    print(sum(1 for _ in made(sys.argv[1], *map(int, sys.argv[2:4]))), "results")
    torch.cuda.synchronize()
