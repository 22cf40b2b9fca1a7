"""The one table of formulas and reductions that every engine runs."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch

from redux import LazyTensor

from .dense import Dense


class Formula(NamedTuple):
    build: Callable  # its arguments are named after the entries of `data`
    products: int  # that the analysis must find
    folds: int = 0  # that it must leave


def poincare(x, y):
    z = 1 + 2 * x.sqdist(y) / ((9 - x.sqnorm2()) * (9 - y.sqnorm2()))
    return (z + (z * z - 1).sqrt()).log()


def elementwise(x, y, s):
    d = x.sqdist(y)
    smooth = d.sin() * d.cos() + d.rsqrt() + d**1.5 + d**-2 + d**s + d.square() / 3
    kinked = (d - 2).abs() + (d - 2).relu() + d.clamp(1, 2.5)
    return (
        smooth
        + kinked
        + (d - 2) * (d - 2).sign()
        + (d - 2) * (d - 2).step()
        + (d - 2) * ((d <= 2) + 2 * (d > 2) + (d < 1) - (d >= 3))
    )


def hoisted_folds(x, y, matrix):
    rows = x.max(-1) + x.argmin(-1) / 64 + x[:3].weightedsqnorm(matrix) + x.step().argmax(-1) / 64
    return (x[1:].concat(x[0]) | y.sin()) + rows * (y.min(-1) + y.argmax(-1) / 64)


FORMULAS = {
    "gauss": Formula(lambda x, y, s, b: (-((x - y) ** 2).sum(-1) / (2 * s**2)).exp() * b, 1),
    "halved-cost": Formula(lambda x, y, s: (-(s * (x.sqdist(y) / 2))).exp(), 1),
    "sqdist": Formula(lambda x, y: x.sqdist(y), 1),
    "opposite-differences": Formula(lambda x, y: ((x - y) * (y - x)).sum(-1), 1),
    "lengthscales": Formula(lambda x, y, scales: (-(((x - y) / scales) ** 2).sum(-1)).exp(), 1),
    "scaled-points": Formula(lambda x, y, scales: (x / scales).sqdist(y / scales), 1),
    "laplace": Formula(lambda x, y: (-(x - y).norm2()).exp(), 1),
    "scalar-column-weights": Formula(lambda x, y, b: (b * (x - y) ** 2).sum(-1), 1),
    "vector-column-weights": Formula(lambda x, y, q: (q * (x - y) ** 2).sum(-1), 1),
    "weights-on-both-sides": Formula(lambda x, y, p, q: (p * q * (x - y) ** 2).sum(-1), 1),
    "log-density": Formula(lambda x, y, q: (((x - y) / q) ** 2 + 2 * q.log()).sum(-1), 1),
    "shifted": Formula(lambda x, y, scales: ((x - y - scales) ** 2).sum(-1), 1),
    "quartic": Formula(lambda x, y: ((x - y) ** 4).sum(-1), 1),
    "dot": Formula(lambda x, y: (x | y).exp(), 1),
    "cosine": Formula(lambda x, y: 1 - (x | y) / (x.norm2() * y.norm2()), 1),
    "normalized": Formula(lambda x, y: x.normalize().sqdist(y.normalize()), 1),
    "hellinger": Formula(lambda p, q: ((p.sqrt() - q.sqrt()) ** 2).sum(-1), 1),
    "cross-entropy": Formula(lambda p, q: (p * q.log()).sum(-1), 1),
    "kullback-leibler": Formula(lambda p, q: (p * (p.log() - q.log())).sum(-1), 1),
    "poincare": Formula(poincare, 1),
    "hyperbolic": Formula(lambda p, q: p.sqdist(q) / (p[0] * q[0]), 1),
    "two-products": Formula(lambda x, y, p, q: (-x.sqdist(y)).exp() * (p | q), 2),
    "three-products": Formula(lambda x, y, p, q: (-x.sqdist(y)).exp() * (p | q) + (x | q) ** 2, 3),
    "slices": Formula(lambda x, y: ((x - y)[:3] ** 2).sum(-1) + (x[3:] | y[3:]) + (x - y)[2], 2),
    "projection": Formula(lambda x, y: ((x | y) * (x - y) ** 2).sum(-1), 2),
    "elementwise": Formula(elementwise, 1),
    "wide-columns": Formula(lambda x, y, q: (-x.sqdist(y)).exp() * q, 1),
    "wide-difference": Formula(lambda x, y: (-x.sqdist(y)).exp() * (x - y).concat(x | y), 2),
    "product-and-fold": Formula(lambda x, y: (x | y) + (x - y).abs().sum(-1), 1, 1),
    "diagonal-metric": Formula(lambda x, y, scales: x.weightedsqdist(y, scales), 1),
    "full-metric": Formula(lambda x, y, matrix: x[:3].weightedsqdist(y[:3], matrix), 1),
    "manhattan": Formula(lambda x, y: (x - y).abs().sum(-1), 0, 1),
    "chebyshev": Formula(lambda x, y: (x - y).abs().max(-1), 0, 1),
    "weighted-minkowski": Formula(lambda x, y, q, scales, s: (q * ((x - y) / scales).abs() ** (1 + s)).sum(-1), 0, 1),
    "max-plus": Formula(lambda x, y: (x + y).max(-1), 0, 1),
    "min-plus": Formula(lambda x, y: (x + y).min(-1) + (x + y).argmin(-1) / 64 + (x - y).argmax(-1) / 32, 0, 3),
    "periodic": Formula(lambda x, y: (-((x - y).sin() ** 2).sum(-1)).exp(), 0, 1),
    "hoisted-folds": Formula(hoisted_folds, 1),
    "rows-only": Formula(lambda x, y: x.sqnorm2() + y[0], 0),
}

# (formula, a positive weight of three features, axis, options) -> result
REDUCTIONS = {
    "sum": lambda f, w, axis, **options: f.sum(axis, **options),
    "logsumexp": lambda f, w, axis, **options: f.logsumexp(axis, **options),
    "weighted-logsumexp": lambda f, w, axis, **options: f.logsumexp(axis, weight=w, **options),
    "sumsoftmaxweight": lambda f, w, axis, **options: f.sumsoftmaxweight(w, axis, **options),
    **{
        name: lambda f, w, axis, name=name, **options: getattr(f, name)(axis, **options)
        for name in ("min", "max", "argmin", "argmax", "min_argmin", "max_argmax")
    },
    **{
        name: lambda f, w, axis, name=name, **options: getattr(f, name)(5, axis, **options)
        for name in ("Kmin", "argKmin", "Kmin_argKmin")
    },
}


def data(rows, columns, features, dtype=torch.float32, row_batch=(), column_batch=()):
    """Leaves that require gradients. Distances are near 1 at any number of features."""

    def normal(*shape):
        return torch.randn(shape, dtype=torch.float64) / features**0.5

    def positive(*shape):
        return 0.5 + torch.rand(shape, dtype=torch.float64)

    tensors = {
        "x": normal(*row_batch, rows, 1, features),
        "y": normal(*column_batch, 1, columns, features),
        "p": positive(*row_batch, rows, 1, features),
        "q": positive(*column_batch, 1, columns, features),
        "b": positive(*column_batch, 1, columns, 1),
        "w": positive(*column_batch, 1, columns, 3),
        "scales": positive(features),
        "matrix": positive(9),
        "s": positive(1),
    }
    return {name: tensor.to(dtype).requires_grad_() for name, tensor in tensors.items()}


def arguments(formula, tensors):
    return [tensors[name] for name in inspect.signature(formula.build).parameters]


def lazy(formula, tensors, device="cpu"):
    return formula.build(*(LazyTensor(tensor.to(device)) for tensor in arguments(formula, tensors)))


def dense(formula, tensors):
    return formula.build(*map(Dense, arguments(formula, tensors)))
