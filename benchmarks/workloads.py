"""The work that is timed: its data, its formula, its float64 reference and its floor."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import partial, partialmethod
from typing import Any, NoReturn

import torch
from torch import Tensor

from redux import LazyTensor, samples

Data = tuple[Tensor, ...]  # the first tensor holds the rows, on its last axis but one
Maker = Callable[[torch.device], Data]

# An H100's or H200's rates per second: fp16 and fp64 tensor-core operations, exponentials, float32 instructions.
FP16, FP64, EXPONENTIALS, INSTRUCTIONS = 756e12, 57e12, 4.2e12, 3.3e13
POINTS = 100_000


@dataclass(frozen=True)
class Workload:
    name: str
    data: Maker
    run: Callable[..., Tensor]  # (a LazyTensor class, *data)
    exact: Callable[..., Tensor]  # (*data in float64); for neighbours, the scores that rank them
    floor: float | None  # seconds of arithmetic alone
    target: float | None  # the peer's time over ours
    peer: str = "keops"
    precision: str = "accurate"
    peer_arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.name if self.precision == "accurate" else f"{self.name}-{self.precision}"


def matching(offered: list[Workload], patterns: list[str], fail: Callable[[str], NoReturn]) -> list[Workload]:
    for pattern in patterns:
        if not any(fnmatch(workload.label, pattern) for workload in offered):
            fail(f"{pattern!r} matches none of {', '.join(workload.label for workload in offered)}")
    return [workload for workload in offered if any(fnmatch(workload.label, pattern) for pattern in patterns)]


def on_engine(engine: str) -> type:
    """A LazyTensor class whose reductions ask for this engine."""
    names = "__matmul__", "logsumexp", "sumsoftmaxweight", "argmin", "argKmin"
    forced = {name: partialmethod(getattr(LazyTensor, name), engine=engine) for name in names}
    return LazyTensor if engine == "auto" else type("LazyTensor", (LazyTensor,), forced)


# Data


def _noise(points: int, features: int, device: torch.device) -> Tensor:
    return torch.randn(points, features, device=device).div_(features**0.5)


def _clouds(features: int, rows: int, columns: int, width: int = 0, dtype: torch.dtype = torch.float32) -> Maker:
    def make(device: torch.device) -> Data:
        signal = [torch.randn(columns, width, device=device)] if width else []
        return tuple(t.to(dtype) for t in (_noise(rows, features, device), _noise(columns, features, device), *signal))

    return make


def _against_itself(points: Tensor) -> Data:
    return points, points, torch.randn(len(points), 1, device=points.device)


def _scaled(points: Tensor) -> Tensor:
    return points / samples.neighbourhood_radius(points)


def _patches(device: torch.device) -> Data:
    return _against_itself(_scaled(samples.photo_patches(POINTS, device)))


def _clusters(device: torch.device) -> Data:
    centres = 100 * _noise(10, 64, device)
    return _against_itself(_scaled(centres[torch.randint(10, (POINTS,))] + _noise(POINTS, 64, device)))


def _heads(dtype: torch.dtype, device: torch.device) -> Data:
    return tuple(torch.randn(3, 16, 8192, 64, device=device, dtype=dtype))


def _unit_vectors(device: torch.device) -> Data:
    return tuple(torch.nn.functional.normalize(t) for t in _clouds(100, 10_000, 1_000_000)(device))


def _half_space(device: torch.device) -> Data:
    return tuple(torch.cat([t[:, :1].abs() + 0.1, t[:, 1:]], 1) for t in _clouds(64, POINTS, POINTS)(device))


# Formulas, each before its reference


def _square(lazy: Any, x: Tensor, y: Tensor) -> Any:
    return ((lazy(x[:, None]) - lazy(y[None])) ** 2).sum(-1)


def _exact_square(x: Tensor, y: Tensor) -> Tensor:
    return samples.exact_distances(x, y) ** 2


def _gauss(lazy: Any, x: Tensor, y: Tensor, b: Tensor) -> Any:
    return (-_square(lazy, x, y)).exp() @ b


def _exact_gauss(x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    return (-_exact_square(x, y)).exp() @ b


def _gauss_gradient(lazy: Any, x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(_gauss(lazy, x, y, b).sum(), x)[0]


def _exact_gauss_gradient(x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    weights = (-_exact_square(x, y)).exp() * b.T
    return 2 * (weights @ y - weights.sum(1, keepdim=True) * x)


def _matern(lazy: Any, x: Tensor, y: Tensor, b: Tensor) -> Any:
    r = _square(lazy, x, y).sqrt()
    return ((1 + r) * (-r).exp()) @ b


def _exact_matern(x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    r = samples.exact_distances(x, y)
    return ((1 + r) * (-r).exp()) @ b


def _softmin(lazy: Any, x: Tensor, y: Tensor, g: Tensor) -> Any:
    return (lazy(g[None]) - _square(lazy, x, y) / 0.05).logsumexp(1)


def _exact_softmin(x: Tensor, y: Tensor, g: Tensor) -> Tensor:
    return (g.T - _exact_square(x, y) / 0.05).logsumexp(1, keepdim=True)


def _attention(lazy: Any, q: Tensor, k: Tensor, v: Tensor) -> Any:
    return ((lazy(q[:, :, None]) | lazy(k[:, None])) / 8).sumsoftmaxweight(lazy(v[:, None]), dim=2)


def _exact_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT / 8).softmax(-1) @ v


_METRICS: dict[str, tuple[Callable[[Any, Any], Any], Callable[[Tensor, Tensor], Tensor]]] = {
    "euclidean": (lambda x, y: x.sqdist(y), _exact_square),
    "cosine": (lambda x, y: -(x | y), lambda x, y: -x @ y.T),
    "l1": (lambda x, y: (x - y).abs().sum(-1), partial(torch.cdist, p=1)),
    "hyperbolic": (lambda x, y: x.sqdist(y) / (x[0] * y[0]), lambda x, y: _exact_square(x, y) / (x[:, :1] * y[:, 0])),
}


def _tensor_floor(features: int, products: int, pairs: float = POINTS**2) -> float:
    return 2 * -(-features // 16) * 16 * products * pairs / FP16


def _gaussian(features: int, target: float | None, precision: str = "accurate", points: int = POINTS) -> Workload:
    products = _tensor_floor(features, 3 if precision == "accurate" else 1, points**2)
    floor, data = max(products, points**2 / EXPONENTIALS), _clouds(features, points, points, 1)
    return Workload(f"gauss-d{features}", data, _gauss, _exact_gauss, floor, target, precision=precision)


def _neighbours(name: str, data: Maker, k: int, floor: float | None, target: float, peer: str, metric: str) -> Workload:
    formula, exact = _METRICS[metric]

    def run(lazy: Any, x: Tensor, y: Tensor) -> Any:
        scores = formula(lazy(x[:, None]), lazy(y[None]))
        return scores.argmin(dim=1) if k == 1 else scores.argKmin(k, dim=1)

    return Workload(name, data, run, exact, floor, target, peer, peer_arguments={"k": k} if peer != "keops" else {})


_D64, _FLOOR_64, _FLOOR_128 = _gaussian(64, 18), _tensor_floor(64, 3), _tensor_floor(128, 1)
_QUERIES = partial(_clouds, rows=10_000, columns=1_000_000)
_ATTENTION_FLOOR = _tensor_floor(128, 1, 16 * 8192**2)

GPU = [
    replace(_gaussian(3, 4, points=100), name="tiny-d3-n100", floor=None),
    *(_gaussian(features, target) for features, target in {3: 2, 16: 6, 64: 18, 128: 18, 784: 20}.items()),
    *(_gaussian(features, target, "fast") for features, target in {64: 30, 128: 45, 784: 55}.items()),
    replace(_gaussian(147, 5), name="gauss-patches", data=_patches),
    replace(_D64, name="gauss-clusters", data=_clusters, target=5),
    replace(
        _D64, name="gauss-d64-f64", data=_clouds(64, POINTS, POINTS, 1, torch.float64), floor=128e10 / FP64, target=3
    ),
    replace(_D64, name="gauss-d64-e64", data=_clouds(64, POINTS, POINTS, 64), floor=2 * _FLOOR_64, target=12),
    Workload("gauss-d64-grad", _D64.data, _gauss_gradient, _exact_gauss_gradient, 3 * _FLOOR_64, 15),
    Workload("matern-d64", lambda d: _against_itself(_noise(POINTS, 64, d)), _matern, _exact_matern, _FLOOR_64, 13),
    Workload("softmin-d64", _D64.data, _softmin, _exact_softmin, _FLOOR_64, 1.2, "flash-sinkhorn-tf32"),
    *(
        Workload(f"attention-{name}", partial(_heads, dtype), _attention, _exact_attention, floor, target, "torch-sdpa")
        for name, dtype, floor, target in [
            ("f32", torch.float32, 3 * _ATTENTION_FLOOR, 4),
            ("f16", torch.float16, _ATTENTION_FLOOR, 0.7),
        ]
    ),
    _neighbours("knn-d3-k10", _QUERIES(3), 10, 7e10 / INSTRUCTIONS, 10, "keops", "euclidean"),
    _neighbours("knn-d128-k10", _QUERIES(128), 10, _FLOOR_128, 3, "flashlib-fp16", "euclidean"),
    _neighbours("knn-d128-k100", _QUERIES(128), 100, _FLOOR_128, 5, "flashlib-fp16", "euclidean"),
    _neighbours("knn-cosine-d100", _unit_vectors, 10, _tensor_floor(100, 1), 8, "flashlib-fp16", "cosine"),
    _neighbours("knn-patches", lambda d: _patches(d)[:2], 10, _tensor_floor(147, 1), 8, "keops", "euclidean"),
    _neighbours("knn-l1-d128", _clouds(128, 50_000, POINTS), 10, 256 * 5e9 / INSTRUCTIONS, 2.2, "keops", "l1"),
    _neighbours("knn-hyperbolic-d64", _half_space, 10, _tensor_floor(64, 1), 10, "keops", "hyperbolic"),
    _neighbours(
        "kmeans-d128",
        _clouds(128, 10**6, 4096),
        1,
        _tensor_floor(128, 1, 4096e6),
        1.1,
        "flash-kmeans-fp16",
        "euclidean",
    ),
    replace(_gaussian(64, None, points=1_000_000), name="gauss-d64-million", peer="none"),
]

CPU = [
    replace(_gaussian(3, 1.5, points=10_000), floor=None),
    replace(_gaussian(64, 6, points=10_000), floor=None),
    _neighbours("knn-d64-k10", _clouds(64, 10_000, 10_000), 10, None, 1 / 1.5, "faiss", "euclidean"),
]
