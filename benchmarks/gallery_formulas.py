"""Formulas of the kinds that users of KeOps write, for any LazyTensor class. Each reduces over j."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Variable(NamedTuple):
    axis: str  # "i", "j", or "" for a parameter
    make: Callable[[int], Tensor]  # gives (points, features)
    is_learnt: bool = True  # whether a gradient is taken for it


class Entry(NamedTuple):
    reduce: Callable[..., Tensor]  # takes the variables as lazy tensors
    variables: tuple[Variable, ...]
    thinning: int = 1  # a costly formula takes so many times fewer points on each side

    def data(self, points: int, device: torch.device) -> list[Tensor]:
        """Tensors of the shapes (rows, 1, ·), (1, columns, ·) and (·,)."""
        shapes = {"i": (points, 1, -1), "j": (1, points, -1), "": (-1,)}
        return [each.make(points if each.axis else 1).view(shapes[each.axis]).to(device) for each in self.variables]

    def run(self, lazy: Callable[[Tensor], Any], *data: Tensor) -> Tensor:
        return self.reduce(*map(lazy, data))

    @property
    def has_gradients(self) -> bool:
        return any(each.is_learnt for each in self.variables)

    def gradients(self, lazy: Callable[[Tensor], Any], *data: Tensor) -> tuple[Tensor, ...]:
        """Of the squared result, for all the learnt variables."""
        pairs = zip(data, self.variables, strict=True)
        leaves = [tensor.detach().requires_grad_(each.is_learnt) for tensor, each in pairs]
        return torch.autograd.grad(self.run(lazy, *leaves).square().sum(), [t for t in leaves if t.requires_grad])


def _normal(axis: str, features: int, scale: float | None = None, is_learnt: bool = True) -> Variable:
    """By default, of a norm near 1."""
    return Variable(axis, lambda points: torch.randn(points, features) * (scale or features**-0.5), is_learnt)


def _uniform(axis: str, features: int, low: float = 0.5, high: float = 1.5) -> Variable:
    return Variable(axis, lambda points: torch.empty(points, features).uniform_(low, high))


def _clouds(features: int, **options: Any) -> tuple[Variable, Variable]:
    return _normal("i", features, **options), _normal("j", features, **options)


def _precisions(features: int, points: int) -> Tensor:
    roots: Tensor = torch.randn(points, features, features) / features**0.5
    return (roots @ roots.mT + torch.eye(features)).flatten(1)


def _matrix(rows: int, columns: int) -> Variable:
    return _normal("", rows * columns, columns**-0.5)


def _gauss(x: Any, y: Any) -> Any:
    return (-x.sqdist(y)).exp()


def _convolution(kernel: Callable[..., Any], features: int, *parameters: Variable, thinning: int = 1) -> Entry:
    """Σ_j kernel(x, y, *parameters) · b_j."""
    variables = *_clouds(features), _normal("j", 1), *parameters
    return Entry(lambda x, y, b, *rest: (kernel(x, y, *rest) * b).sum(1), variables, thinning)


def _radial(profile: Callable[[Any], Any]) -> Entry:
    return _convolution(lambda x, y: profile(x.sqdist(y).sqrt()), 3)


def _matern(x: Any, y: Any, lengths: Any) -> Any:
    r = (3 * ((x - y) / lengths).sqnorm2()).sqrt()
    return (1 + r) * (-r).exp()


def _spectral_mixture(x: Any, y: Any, weights: Any, frequencies: Any, widths: Any) -> Any:
    return weights | (-((widths * (x - y)) ** 2)).exp() * (2 * math.pi * frequencies * (x - y)).cos()


def _hyperbolic(x: Any, y: Any) -> Any:
    """The Laplace kernel of the half-space model."""
    u = x.sqdist(y) / (2 * x[0] * y[0])
    return 1 / (1 + u + (u * (u + 2)).sqrt())


def _divergence_free(x: Any, y: Any, p: Any) -> Any:
    d = x - y
    return (_gauss(x, y) * ((1 - d.sqnorm2()) * p + (d | p) * d)).sum(1)


def _biot_savart(x: Any, y: Any, w: Any) -> Any:
    d = x - y
    cross = (w[1] * d[2] - w[2] * d[1]).concat(w[2] * d[0] - w[0] * d[2]).concat(w[0] * d[1] - w[1] * d[0])
    return (cross * (d.sqnorm2() + 0.01).rsqrt() ** 3).sum(1)


def _lennard_jones(x: Any, y: Any) -> Any:
    square = (x - y).mod(20.0, -10.0).sqnorm2()
    sixth = (1 / (square + 0.8)) ** 3
    return ((6.25 - square).step() * (sixth * sixth - sixth)).sum(1)


def _stein(x: Any, y: Any, u: Any, v: Any) -> Any:
    d = x - y
    return (_gauss(x, y) * ((u | v) + 2 * ((u - v) | d) + 20 - 4 * d.sqnorm2())).sum(1)


def _fourier(k: Any, y: Any, real: Any, imaginary: Any) -> Any:
    c, s = (k | y).cos(), (k | y).sin()
    return (real * c + imaginary * s).concat(imaginary * c - real * s).sum(1)


def _cauchy(z: Any, w: Any, v: Any) -> Any:
    """Σ v / (z − w) of a state-space model, in real and imaginary parts."""
    d = z - w
    return ((v | d).concat(v[1] * d[0] - v[0] * d[1]) / d.sqnorm2()).sum(1)


def _surface_network(x: Any, y: Any, frame: Any, f: Any, first: Any, second: Any) -> Any:
    return (_gauss(x, y) * second.matvecmult(first.matvecmult(frame.matvecmult(y - x)).relu()).relu() * f).sum(1)


def _edge_network(x: Any, y: Any, first: Any, second: Any, third: Any) -> Any:
    return third.matvecmult(second.matvecmult(first.matvecmult(x - y).relu()).relu()).sum(1)


def _spline_filter(x: Any, y: Any, knots: Any, coefficients: Any) -> Any:
    return knots.bspline(x.sqdist(y).sqrt(), 3) | coefficients


def _soft_dtw(x: Any, y: Any, gamma: Any) -> Any:
    return x.softdtw_sqdist(y, gamma).sum(1)


_GAMMA = _uniform("", 1)._replace(is_learnt=False)
_B, _FIXED_3, _FIXED_16 = _normal("j", 1), _clouds(3, is_learnt=False), _clouds(16, is_learnt=False)
_KNOTS = Variable("", lambda _: torch.linspace(-1, 5, 20), is_learnt=False)
_LABELS = Variable("j", lambda points: torch.randint(100, (points, 1)).float(), is_learnt=False)

GALLERY = {
    "gauss": _convolution(_gauss, 3),
    "laplace": _radial(lambda r: (-r).exp()),
    "energy": _radial(lambda r: -r),
    "wendland": _radial(lambda r: (1 - r).relu() ** 4 * (4 * r + 1)),
    "thin-plate": _convolution(lambda x, y: x.sqdist(y) * (x.sqdist(y) + 1e-6).log(), 2),
    "rational-quadratic": _convolution(lambda x, y, a: (1 + x.sqdist(y) / a) ** -a, 8, _uniform("", 1)),
    "matern-lengthscales": _convolution(_matern, 8, _uniform("", 8)),
    "periodic": _convolution(lambda x, y, p: (-2 * ((x - y) / p).sin().sqnorm2()).exp(), 4, _uniform("", 4)),
    "spectral-mixture": _convolution(_spectral_mixture, 1, *[_uniform("", 4)] * 3),
    "polynomial": _convolution(lambda x, y: ((x | y) + 1) ** 3, 16),
    "manhattan": _convolution(lambda x, y: (-(x - y).abs().sum(-1)).exp(), 64),
    "chebyshev": _convolution(lambda x, y: (-(x - y).abs().max(-1)).exp(), 32),
    "mahalanobis": _convolution(
        lambda x, y, m: (-x.weightedsqdist(y, m)).exp(), 16, Variable("", partial(_precisions, 16)), thinning=2
    ),
    "hyperbolic": Entry(lambda x, y: _hyperbolic(x, y).sum(1), (_uniform("i", 8), _uniform("j", 8))),
    "mixture": Entry(
        lambda x, y, m, w: (w - x.weightedsqdist(y, m)).logsumexp(1),
        (*_clouds(4), Variable("j", partial(_precisions, 4)), _B),
    ),
    "sinkhorn": Entry(lambda x, y, g: (g - x.sqdist(y) / 0.05).logsumexp(1), (*_clouds(3), _B)),
    "mean-shift": Entry(lambda x, y: (-8 * x.sqdist(y)).sumsoftmaxweight(y, 1), _clouds(5)),
    "attention": Entry(lambda q, k, v: (q | k).sumsoftmaxweight(v, 1), (*_clouds(32), _normal("j", 32))),
    "varifold": Entry(lambda x, y, n, m: (_gauss(x, y) * (n | m) ** 2).sum(1), (*_clouds(3), *_clouds(3))),
    "lddmm": Entry(lambda x, y, p, q: (_gauss(x, y) * (p | q) * (x - y)).sum(1), (*_clouds(3), *_clouds(3))),
    "divergence-free": Entry(_divergence_free, (*_clouds(3), _normal("j", 3))),
    "biot-savart": Entry(_biot_savart, (*_clouds(3), _normal("j", 3))),
    "lennard-jones": Entry(_lennard_jones, (_uniform("i", 3, 0, 20), _uniform("j", 3, 0, 20))),
    "stein": Entry(_stein, (*_clouds(10), *_clouds(10))),
    "tsne": Entry(lambda x, y: ((x - y) / (1 + x.sqdist(y)) ** 2).sum(1), _clouds(2)),
    "umap": Entry(lambda x, y: (1 + 1.6 * (x.sqdist(y) + 1e-3) ** 0.9).log().sum(1), _clouds(2)),
    "fourier": Entry(_fourier, (_normal("i", 2, 30), _normal("j", 2), _B, _B)),
    "cauchy": Entry(_cauchy, (_uniform("i", 2), _uniform("j", 2, -1, 0), _normal("j", 2))),
    "covariances": Entry(lambda x, y: (_gauss(x, y) * (x - y).tensorprod(x - y)).sum(1), _clouds(3)),
    "second-moments": Entry(lambda x, y: (_gauss(x, y) * y.tensorprod(y)).sum(1), _clouds(16), 2),
    "class-masses": Entry(lambda x, y, label: (_gauss(x, y) * label.one_hot(100)).sum(1), (*_clouds(8), _LABELS)),
    "spline-filter": _convolution(_spline_filter, 3, _KNOTS, _normal("", 16), thinning=2),
    "surface-network": Entry(
        _surface_network, (*_clouds(3), _normal("i", 9), _normal("j", 8), _matrix(8, 3), _matrix(8, 8)), 2
    ),
    "edge-network": Entry(_edge_network, (*_clouds(3), _matrix(64, 3), _matrix(64, 64), _matrix(4, 64)), 16),
    "soft-dtw-16": Entry(_soft_dtw, (*_clouds(16), _GAMMA), 8),
    "soft-dtw-64": Entry(_soft_dtw, (*_clouds(64), _GAMMA), 32),
    "neighbours": Entry(lambda x, y: x.sqdist(y).Kmin(10, 1), _FIXED_3),
    "k-means": Entry(lambda x, y: x.sqdist(y).argmin(1), _FIXED_16),
}
