"""Formulas whose far pairs cannot matter, and data on which skipping them is hard. Each runs lazily and densely."""

import inspect
import random

import torch

SIDE = 40.0  # of the periodic box


def gauss(x, y):
    return (-x.sqdist(y)).exp()


def matern(x, y, b):
    r = (5 * x.sqdist(y)).sqrt()
    return (1 + r + r * r / 3) * (-r).exp() * b


SUMS = {
    "gauss": lambda x, y, b: gauss(x, y) * b,
    "laplace": lambda x, y, b: (-3 * (x - y).abs().sum(-1)).exp() * b,
    "matern": lambda x, y, b: matern(2 * x, 2 * y, b),
    "bump": lambda x, y, b: (1 - x.sqdist(y) / 4).relu() ** 2.5 * b,
    "count": lambda x, y, s: x.sqdist(y) < s[0],
    "sigmoid": lambda x, y: (4 - 4 * x.sqdist(y)).sigmoid(),
    "point-bandwidths": lambda x, y, p, q: (-x.sqdist(y) / (p * q)).exp(),
    "column-bandwidths": lambda x, y, q, b: (-x.sqdist(y) / q).exp() * b,
    "feature-bandwidths": lambda x, y, s, b: (-(((x - y) / s) ** 2).sum(-1)).exp() * b,
    "normals": lambda x, y, n, m: gauss(x, y) * (n | m) ** 2,
    "forces": lambda x, y: gauss(x, y) * (x - y),
    "wide": lambda x, y, w: gauss(x, y) * w,
    "periodic": lambda x, y, b: (-(x - y).mod(SIDE, -SIDE / 2).sqnorm2()).exp() * b,
    "banded": lambda x, y, i, j: ((i - j).abs() < 20) / (1 + x.sqdist(y)),
    "causal": lambda x, y, i, j, b: gauss(x, y).where(j <= i, 0) * b,
    "screened-coulomb": lambda x, y, i, j: ((-4 * (x - y).norm2()).exp() / (x - y).norm2()).where(i < j, 0),
}
SCORES = {
    "potential": lambda x, y, g: g - x.sqdist(y),
    "sinkhorn": lambda x, y, p, g, s: (p + g - x.sqdist(y) / 2) / (s[0] / 8),
    "two-scales": lambda x, y, g: (g - x.sqdist(y)).concat(-4 * (x - y).norm2()),
}
DISTANCES = {
    "euclidean": lambda x, y: x.sqdist(y),
    "manhattan": lambda x, y: (x - y).abs().sum(-1),
    "chebyshev": lambda x, y: (x - y).abs().max(-1),
    "weighted": lambda x, y, s: x.weightedsqdist(y, s),
    "power-diagram": lambda x, y, g: x.sqdist(y) - g,
    "periodic": lambda x, y: (x - y).mod(SIDE, -SIDE / 2).sqnorm2(),
    "negated-kernel": lambda x, y: -gauss(x, y),
}


def _uniform(count, features):
    """About eight points in a cube of side 1."""
    return torch.rand(count, features) * (count / 8) ** (1 / features)


def _with_some(tensor, *values):
    chosen = torch.randperm(tensor.numel())[: len(values)]
    return tensor.flatten().index_put((chosen,), tensor.new_tensor(values)).view(tensor.shape)


def _both(change):
    return lambda d: {"x": change(d["x"]), "y": change(d["y"])}


def _of_any_size(tensor):
    return tensor * 10 ** (60 * torch.rand(tensor.shape) - 30)


# Each changes some of the ordinary data.
HOSTILE = {
    "ordinary": lambda d: {},
    "all-equal": _both(torch.ones_like),
    "duplicates": _both(lambda t: (t / 9).round() * 9),
    "line": _both(lambda t: t[..., :1] * torch.tensor([3.0, 4, 0, 1, 1, 1, 1, 1][: t.shape[-1]])),
    "lattice": _both(torch.round),
    "offset": _both(lambda t: t + 1e5),
    "outlier": _both(lambda t: _with_some(t, 1e9)),
    "far-rows": lambda d: {"x": d["x"] + 12 * torch.randn_like(d["x"])},
    "any-weights": lambda d: {"b": _of_any_size(d["b"]), "w": _of_any_size(d["w"])},
    "sparse-weights": lambda d: {name: d[name] * (torch.rand(d[name].shape) < 0.01) for name in "bw"},
    "steep-potential": lambda d: {"g": 30 * d["y"][..., :1] + d["g"]},
    "empty-bins": lambda d: {"g": d["g"].where(torch.rand(d["g"].shape) < 0.5, -torch.inf)},
    "infinite-points": _both(lambda t: _with_some(t, torch.inf, -torch.inf)),
    "nan-row": lambda d: {"x": _with_some(d["x"], torch.nan)},
    "nan-column": lambda d: {"y": _with_some(d["y"], torch.nan)},
    "infinite-weights": lambda d: {name: _with_some(d[name], torch.inf) for name in "bwg"},
    "nan-weights": lambda d: {name: _with_some(d[name], torch.nan) for name in "bwgq"},
}


def data(rows, columns, features=2, dtype=torch.float32, kind="ordinary"):
    """Tensors of the shapes (rows, 1, ·), (1, columns, ·) and (·,), by the names that the formulas use."""
    x, y = _uniform(rows + columns, features).split([rows, columns])
    of_rows = {"x": x, "p": 0.5 + torch.rand(rows, 1), "n": torch.randn(rows, 3), "i": torch.arange(rows)[:, None]}
    of_columns = {"y": y, "q": 0.5 + torch.rand(columns, 1), "j": torch.arange(columns)[:, None]}
    of_columns |= {name: torch.randn(columns, width) for name, width in {"b": 1, "g": 1, "m": 3, "w": 27}.items()}
    found = {name: t[:, None] for name, t in of_rows.items()} | {name: t[None] for name, t in of_columns.items()}
    found["s"] = 0.5 + torch.rand(features)
    return {name: tensor.to(dtype) for name, tensor in (found | HOSTILE[kind](found)).items()}


def sheet(rows, columns, features, dtype=torch.float32, kind="ordinary"):
    """The same data, with its plane turned into many dimensions."""
    tensors = data(rows, columns, 2, dtype, kind)
    axes, _ = torch.linalg.qr(torch.randn(features, 2, dtype=dtype))
    return tensors | {name: tensors[name] @ axes.T for name in "xy"} | {"s": 0.5 + torch.rand(features, dtype=dtype)}


def clusters(count, features, classes=10):
    """The classes alternate. Their centres are 30 times as far from 0 as their points are from them."""
    centres = 30 * torch.randn(classes, features)
    return (centres[torch.arange(count) % classes] + torch.randn(count, features)) / features**0.5


def arguments(formula):
    return list(inspect.signature(formula).parameters)


def build(formula, wrap, tensors):
    return formula(*(wrap(tensors[name]) for name in arguments(formula)))


def generated(seed):
    """A random decay of a random distance, beside random factors that grow more slowly."""

    def formula(x, y, p, q, n, m, b, s):
        rng = random.Random(seed)
        delta = rng.choice([x - y, y - x, (x - y) * s, (x - y) / q, (x - y) / p, (x - y).mod(SIDE, -SIDE / 2)])
        distances = delta.sqnorm2(), delta.norm2(), delta.abs().max(-1), (delta * delta * s).sum(-1), delta[0] ** 2
        r = rng.choice(distances) * rng.choice([3, 3 * p, 3 / q, 2 + q.sin()])
        decays = (-r).exp(), (q - r).sigmoid(), (1 - r / 9).relu() ** 3, r < 4 * q, (-(r**1.5)).exp(), (p - r).step()
        factors = b, n | m, r.cos(), (r + p).log(), delta, 1 / (p + r), (r + 1).rsqrt() - b, (p - q).clamp(-0.1, 0.3)
        term = rng.choice(decays) * rng.choice(factors)
        return rng.choice([term, term * rng.choice(factors), term - rng.choice(decays)])

    return formula
