"""The work that is timed: its data, its formula, its roofline and its target."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import partial, partialmethod
from typing import Any, NoReturn

import torch

from redux import LazyTensor
from redux.codegen.cuda.roofline import EXPONENTIALS, INSTRUCTION_RATE, TENSOR_OPERATIONS
from redux.ops.options import PrecisionName

from . import cliffs, data, formulas, graphs
from .data import POINTS, Maker, clouds
from .formulas import ATTENTION, GAUSS, MATERN, SOFTMIN, Formula, with_all_gradients, with_gradient

FP16, FP64 = TENSOR_OPERATIONS["f16"], TENSOR_OPERATIONS["f64"]
BYTES = 4.8e12  # an H200's specified memory bandwidth, per second


@dataclass(frozen=True)
class Workload:
    name: str
    data: Maker
    formula: Formula
    roofline: float | None  # the least time that an H200 could take, in seconds
    target: float | None = None  # the ratio that the project aims at: the peer's time over ours
    peer: str = "keops"
    precision: PrecisionName = "accurate"
    peer_arguments: dict[str, Any] = field(default_factory=dict)
    peers_work: "Workload | None" = None  # what the peer does instead, if it does other work than this

    @property
    def label(self) -> str:
        return self.name if self.precision == "accurate" else f"{self.name}-{self.precision}"


def matching(offered: list[Workload], patterns: list[str], fail: Callable[[str], NoReturn]) -> list[Workload]:
    for pattern in patterns:
        if not any(fnmatch(workload.label, pattern) for workload in offered):
            fail(f"{pattern!r} matches none of {', '.join(workload.label for workload in offered)}")
    return [workload for workload in offered if any(fnmatch(workload.label, pattern) for pattern in patterns)]


def on_engine(engine: str) -> type:
    return LazyTensor if engine == "auto" else with_options(engine=engine)


def with_options(**options: Any) -> type:
    """A LazyTensor class whose reductions take these options."""
    names = "__matmul__", "logsumexp", "sumsoftmaxweight", "min", "argmin", "argKmin"
    methods = {name: partialmethod(getattr(LazyTensor, name), **options) for name in names}
    return type("LazyTensor", (LazyTensor,), {**methods, "options": options})


def _tensor_roofline(features: int, products: int, pairs: float = POINTS**2) -> float:
    """The seconds that so many fp16 products take on tensor cores, with the features padded to a multiple of 16."""
    return 2 * -(-features // 16) * 16 * products * pairs / FP16


def gaussian(
    features: int,
    target: float | None = None,
    precision: PrecisionName = "accurate",
    rows: int = POINTS,
    columns: int = POINTS,
) -> Workload:
    products = _tensor_roofline(features, 3 if precision == "accurate" else 1, rows * columns)
    roofline = max(products, rows * columns / EXPONENTIALS)
    points = clouds(features, rows, columns, 1)
    return Workload(f"gauss-d{features}", points, GAUSS, roofline, target, precision=precision)


def _low_dimension(features: int) -> list[Workload]:
    points = clouds(features, POINTS, POINTS, 1)
    roofline = POINTS**2 / EXPONENTIALS
    return [
        Workload(f"gauss-d{features}-grad", points, with_gradient(GAUSS), 2 * roofline),
        Workload(f"softmin-d{features}", points, SOFTMIN, roofline),
        Workload(f"softmin-d{features}-grad", points, with_gradient(SOFTMIN), 2 * roofline),
    ]


def _neighbours(
    name: str,
    points: Maker,
    k: int,
    roofline: float | None,
    target: float | None = None,
    peer: str = "keops",
    metric: str = "euclidean",
) -> Workload:
    arguments = {"k": k} if peer != "keops" else {}
    return Workload(name, points, formulas.neighbours(k, metric), roofline, target, peer, peer_arguments=arguments)


def _within_groups(
    name: str, points: Callable[..., Maker], formula: Callable[[graphs.Grouping], Formula], target: float
) -> list[Workload]:
    """By `ranges`; and by `labels`, sorted and shuffled. The peer has no labels, so it always does the first."""
    first = Workload(name, points(), formula("ranges"), None, target)
    by_labels = replace(first, name=f"{name}-labels", formula=formula("labels"), peers_work=first)
    return [first, by_labels, replace(by_labels, name=f"{name}-shuffled", data=points(is_shuffled=True), target=None)]


def _radius_beside_knn(name: str, points: Maker, target: float | None = None) -> Workload:
    nearest = Workload(name, points, graphs.TEN_NEAREST, None, peer="own-knn")
    return replace(nearest, formula=graphs.RADIUS, target=target, peers_work=nearest)


_D64 = gaussian(64, 18)
_QUERIES = partial(clouds, rows=10_000, columns=1_000_000)
_FOLDED = clouds(128, 50_000, POINTS)
_CENTRES = clouds(128, 10**6, 4096)
_ROOFLINE_64 = _tensor_roofline(64, 3)  # an accurate sum takes three products
_ROOFLINE_128 = _tensor_roofline(128, 1)  # a search takes one
_FOLD_ROOFLINE = 128 * 50_000 * POINTS / INSTRUCTION_RATE  # if a fold took one instruction for each pair and feature
_ATTENTION_ROOFLINE = _tensor_roofline(128, 1, 16 * 8192**2)

# Each list is one table of docs/benchmarks.md, unless it is among TUNING.
SUMS = [
    replace(gaussian(3, 3, rows=100, columns=100), name="tiny-d3-n100", roofline=None),
    *(gaussian(features, target) for features, target in {3: 1.7, 6: 2.2, 16: 6, 64: 18, 128: 18, 784: 20}.items()),
    *(gaussian(features, target, "fast") for features, target in {64: 30, 128: 42, 784: 55}.items()),
    Workload("gauss-d64-f64", clouds(64, POINTS, POINTS, 1, torch.float64), GAUSS, 128e10 / FP64, 3),
    Workload("gauss-d64-e64", clouds(64, POINTS, POINTS, 64), GAUSS, 2 * _ROOFLINE_64, 12),
    Workload("matern-d64", lambda d: data.against_itself(data.noise(POINTS, 64, d)), MATERN, _ROOFLINE_64, 13),
    Workload("softmin-d64", _D64.data, SOFTMIN, _ROOFLINE_64, 1.2, "flash-sinkhorn-tf32"),
    Workload("attention-f32", partial(data.heads, torch.float32), ATTENTION, 3 * _ATTENTION_ROOFLINE, 4, "torch-sdpa"),
    Workload("attention-f16", partial(data.heads, torch.float16), ATTENTION, _ATTENTION_ROOFLINE, 0.7, "torch-sdpa"),
]
SENSITIVE_SUMS = [
    Workload("gauss-d64-narrow", _D64.data, formulas.NARROW_GAUSS, _ROOFLINE_64),
    Workload("gauss-d64-cut", _D64.data, formulas.CUT_GAUSS, _ROOFLINE_64),
    Workload("gauss-d64-classes", data.classes, GAUSS, _ROOFLINE_64),
    Workload("softmin-d64-sharp", _D64.data, formulas.softmin(0.005), _ROOFLINE_64),
    Workload("softmin-d64-sharp-grad", _D64.data, with_gradient(formulas.softmin(0.005)), 3 * _ROOFLINE_64),
    Workload("moments-d64", clouds(64, POINTS, POINTS), formulas.SECOND_MOMENTS, None),
]
TRAINING = [
    Workload("gauss-d64-grad", _D64.data, with_gradient(GAUSS), 3 * _ROOFLINE_64, 15),
    Workload("gauss-d3-e3-all-grads", clouds(3, POINTS, POINTS, 3), with_all_gradients(GAUSS), None, 2.4),
    Workload(
        "matern-d9-e11-all-grads",
        data.with_lengthscales(clouds(9, POINTS, POINTS, 11)),
        with_all_gradients(formulas.MATERN_WITH_LENGTHSCALES),
        None,
        3.5,
    ),
    Workload("gauss-d64-all-grads", _D64.data, with_all_gradients(GAUSS), None, 19),
]
OTHER_SUMS = [
    *map(gaussian, (1, 8)),
    Workload("laplace-l1-d128", clouds(128, 50_000, POINTS, 1), formulas.laplace("l1"), 2 * _FOLD_ROOFLINE),
    *(workload for features in (1, 3, 8) for workload in _low_dimension(features)),
    *map(gaussian, (37, 200)),
    replace(gaussian(64, rows=5000, columns=10**6), name="gauss-d64-5000x1m"),
    replace(gaussian(64, rows=10**6, columns=5000), name="gauss-d64-1mx5000"),
    replace(gaussian(64, rows=100, columns=10**6), name="gauss-d64-100x1m"),
    Workload("gauss-d64-batches", data.batches(4000, 500, 64), GAUSS, _tensor_roofline(64, 3, 4000 * 500**2)),
    replace(gaussian(64, rows=10**6, columns=10**6), name="gauss-d64-million", peer="none"),
]
SEARCHES = [
    _neighbours("knn-d128-k10", _QUERIES(128), 10, _ROOFLINE_128, 3, "flashlib-fp16"),
    _neighbours("knn-d128-k100", _QUERIES(128), 100, _ROOFLINE_128, 5, "flashlib-fp16"),
    _neighbours("knn-cosine-d100", data.unit_vectors, 10, _tensor_roofline(100, 1), 8, "flashlib-fp16", "cosine"),
    _neighbours("knn-l1-d128", _FOLDED, 10, _FOLD_ROOFLINE / 2, 10, "keops", "l1"),
    _neighbours("knn-hyperbolic-d64", data.half_space, 10, _tensor_roofline(64, 1), 10, "keops", "hyperbolic"),
    _neighbours("kmeans-d128", _CENTRES, 1, _tensor_roofline(128, 1, 4096e6), 1.1, "flash-kmeans-fp16"),
    _neighbours("knn-l1-patches", lambda d: data.patches(d)[:2], 10, None, metric="l1"),
    *(
        _neighbours(f"knn-{metric}-d128", _FOLDED, 10, count * _FOLD_ROOFLINE, metric=metric)
        for metric, count in {"chebyshev": 2, "minkowski3": 3, "min-plus": 2}.items()
    ),
]
_COARSE_CLOUDS = "far-clusters", "thin-sheet", "mixed-units", "one-outlier", "duplicates", *data.LONG_TAILED
COARSE_MANHATTAN = [
    _neighbours("knn-l1-uint8", data.quantised(_FOLDED, torch.uint8), 10, None, None, "fma-engine", "l1"),
    *(
        _neighbours(f"knn-l1-{cloud}", data.reshaped(cloud, 128, 50_000), 10, None, 0.9, "fma-engine", "l1")
        for cloud in _COARSE_CLOUDS
    ),
]
OTHER_SEARCHES = [
    *(_neighbours(f"knn-d128-k{k}", _QUERIES(128), k, _ROOFLINE_128, peer="none") for k in (1, 2048)),
    *(_neighbours(f"knn-d{d}-k10", _QUERIES(d), 10, _tensor_roofline(d, 1), peer="none") for d in (8, 37, 784)),
    *(
        _neighbours(f"knn-one-query-d{d}-k{k}", clouds(d, 1, 10**7), k, 4e7 * d / BYTES, peer="none")
        for d, k in ((128, 10), (128, 2048), (37, 10))
    ),
    _neighbours("knn-two-queries-d128", clouds(128, 2, 10**7), 10, 512e7 / BYTES, peer="none"),
    _neighbours("knn-uint8-d128", data.quantised(_QUERIES(128), torch.uint8), 10, _ROOFLINE_128 / 2, peer="none"),
    _neighbours("knn-hamming-d256", data.quantised(_QUERIES(256), torch.bool), 10, _ROOFLINE_128, None, "none", "l1"),
]
SKIPPING = [
    Workload("scan-gauss-100k", data.one_scan(POINTS), GAUSS, None, 5),
    Workload("scan-gauss-1m", data.one_scan(10**6), GAUSS, None, 80),
    Workload("scan-gauss-10m", data.one_scan(10**7), GAUSS, None, peer="none"),
    Workload("scan-gauss-1m-all-grads", data.one_scan(10**6), with_all_gradients(GAUSS), None, 80),
    Workload("scan-softmin-1m", data.two_scans(10**6), formulas.softmin(2 * 0.01**2), None, 100),
    _neighbours("scan-knn-100k", data.one_scan(POINTS), 10, None, None, "jz-tree"),
    _neighbours("scan-knn-1m", data.one_scan(10**6), 10, None, 1.5, "jz-tree"),
    _neighbours("scan-knn-10m", data.one_scan(10**7), 10, None, None, "none"),
    _neighbours("scan-argmin-1m", data.two_scans(10**6), 1, None, 4, "jz-tree"),
    _neighbours("knn-d3-k10", _QUERIES(3), 10, None, 30),
    _neighbours("argmin-d3", clouds(3, POINTS, POINTS), 1, None),
    Workload("chamfer-d3-grad", clouds(3, POINTS, POINTS), formulas.CHAMFER, None, peer="none"),
    Workload("pixels-gauss", data.pixels, GAUSS, None, 8),
    _neighbours("pixels-knn", data.pixels, 10, None, 15),
]
CELLS = [
    Workload("gauss-patches", data.patches, GAUSS, None, 25),
    Workload("flower-gauss", data.flower(POINTS), GAUSS, None, 20),
    Workload("gauss-clusters", data.clusters, GAUSS, None, 35),
    Workload("far-clusters-gauss", data.far_clusters(POINTS), GAUSS, None, 25),
    Workload("far-clusters-gauss-1m", data.far_clusters(10**6), GAUSS, None, peer="none"),
    Workload("far-clusters-gauss-1m-grad", data.far_clusters(10**6), with_gradient(GAUSS), None, peer="none"),
    Workload("embeddings-gauss", data.embeddings, GAUSS, None),
    _neighbours("knn-patches", lambda d: data.patches(d)[:2], 10, None, 30),
    _neighbours("knn-patches-fp16", lambda d: data.patches(d)[:2], 10, None, peer="flashlib-fp16"),
    _neighbours("far-clusters-knn", lambda d: data.far_clusters(POINTS)(d)[:2], 10, None, 18),
    _neighbours("far-clusters-knn-1m", lambda d: data.far_clusters(10**6)(d)[:2], 10, None, peer="none"),
    _neighbours("embeddings-knn", lambda d: data.embeddings(d)[:2], 10, None),
]
# Noise cannot gain from skipping or from cells, so these show what trying costs.
FUTILE_ATTEMPTS = [
    Workload("wide-gauss-d3", clouds(3, POINTS, POINTS, 1), GAUSS, None, 0.95, "unskipped"),
    _neighbours("noise-knn-d8", clouds(8, POINTS, POINTS), 10, None, 0.95, "unskipped"),
    *(
        Workload(f"unstructured-gauss-d{d}", clouds(d, POINTS, POINTS, 1), GAUSS, None, 0.95, "unskipped")
        for d in (16, 48)
    ),
    _neighbours("unstructured-knn-d48", clouds(48, POINTS, POINTS), 10, None, 0.95, "unskipped"),
]
CLIFFS = [
    Workload("surface-mlp-conv", cliffs.surfaces, cliffs.SURFACE_CONVOLUTION, None, 1.5),
    Workload("tsne-d2", clouds(2, POINTS, POINTS), cliffs.TSNE, POINTS**2 / EXPONENTIALS, 1.3),
    Workload("s4-cauchy", cliffs.state_space, cliffs.CAUCHY, None, 1.5),
    *(
        Workload(f"l1-d{d}-all-grads", clouds(d, n, n, 1), with_all_gradients(formulas.laplace("l1")), None, target)
        for d, n, target in ((64, 50_000, 4), (512, 10_000, None))
    ),
    Workload("gauss-d96-n2000", clouds(96, 2000, 2000, 1), GAUSS, None, 1, "torch-fp32"),
    Workload(
        "gauss-d96-n2000-all-grads",
        clouds(96, 2000, 2000, 1),
        with_all_gradients(GAUSS),
        None,
        None,
        "torch-fp32",
        peer_arguments={"with_gradients": True},
    ),
]
GRAPHS = [
    *_within_groups("small-molecules", partial(graphs.molecules, 20_000), graphs.coulomb, 2),
    *_within_groups("ragged-knn-d3-d64", partial(graphs.ragged_clouds, 256), graphs.ragged_neighbours, 2.5),
    _neighbours("batched-knn-d3", data.batches(32, 2048, 3), 20, None, 3),
    _neighbours("batched-knn-d64", data.batches(32, 1024, 64), 20, None, 2.5),
    _radius_beside_knn("scan-radius-1m", graphs.scan(10**6), 0.5),
    _radius_beside_knn("patches-radius", graphs.patches(POINTS)),
]
PUBLISHED = SKIPPING + CELLS + GRAPHS + SUMS + TRAINING + SENSITIVE_SUMS + SEARCHES + CLIFFS
TUNING = OTHER_SUMS + OTHER_SEARCHES + COARSE_MANHATTAN + FUTILE_ATTEMPTS
GPU = PUBLISHED + TUNING

_SMALL = partial(clouds, rows=10_000, columns=10_000)
CPU = [
    Workload("tiny-d3-n100", clouds(3, 100, 100, 1), GAUSS, None, 3),
    *(Workload(f"gauss-d{d}", _SMALL(d, width=1), GAUSS, None, target) for d, target in {3: 15, 8: 14, 64: 22}.items()),
    Workload("gauss-d3-all-grads", _SMALL(3, width=1), with_all_gradients(GAUSS), None, 13),
    Workload("gauss-d64-all-grads", _SMALL(64, width=1), with_all_gradients(GAUSS), None, 20),
    Workload(
        "matern-d9-e11-all-grads",
        data.with_lengthscales(_SMALL(9, width=11)),
        with_all_gradients(formulas.MATERN_WITH_LENGTHSCALES),
        None,
        12,
    ),
    Workload("gravity-d3", _SMALL(3), formulas.GRAVITY, None, 20),
    Workload("l1-d64", _SMALL(64, width=1), formulas.laplace("l1"), None, 15),
    Workload("flower-gauss", data.flower(10_000), GAUSS, None, 30),
    Workload("clusters-gauss", partial(data.clusters, points=10_000), GAUSS, None, 25),
    Workload("groups-gauss", data.groups(2000), formulas.GAUSS_WITHIN_GROUPS, None, 1),
    Workload("scan-softmin-30k", data.two_scans(30_000), formulas.softmin(2 * 0.01**2), None, 200),
    _neighbours("scan-knn-30k", data.one_scan(30_000), 10, None, 1.2, "scipy-kdtree"),
    Workload("scan-radius-100k", graphs.scan(POINTS), graphs.RADIUS, None, 1, "scipy-kdtree-pairs"),
    _neighbours("batched-knn-d3", data.batches(32, 1024, 3), 20, None, 4),
    _neighbours("knn-d64-k10", _SMALL(64), 10, None, 1, "faiss"),
    _neighbours("knn-d784-k10", _SMALL(784), 10, None, 1, "torch-engine"),
    Workload("softmin-d784", _SMALL(784, width=1), SOFTMIN, None, 1, "torch-engine"),
]
