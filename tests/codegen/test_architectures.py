"""What is assumed of each GPU: the planner's limits, and older GPUs' code, which a later one runs through its PTX."""

import pytest
import torch

from redux import Vi, Vj
from redux.codegen.cuda import tiling
from redux.codegen.cuda.hardware import GPUS, Gpu
from redux.codegen.cuda.source import SCHEDULE
from redux.formulas.analysis.precisions import PRECISIONS
from redux.ops import request
from redux.runtime.cuda import availability, choice, compiler, driver, kernels, sorting

from ..conftest import Engine, needs_gpu
from ..engines.test_engines import check
from ..support.dense import Dense, assert_matches
from ..support.table import data
from .test_cache import forget_kernels
from .test_compilation import reduction_of

# The first architecture whose tensor cores take each format, as ptxas has it.
FIRST = {"f16": 70, "codes": 70, "bf16": 80, "tf32": 80, "f64": 80, "u8": 80, "s8": 80}
GPU = torch.device("cuda", 0)


def forget_the_machine():
    forget_kernels()
    loaded = kernels.scheduling, sorting._sort_kernels
    for function in (availability._warn_once, availability.obstacle, request.has_gpu, *loaded):
        function.cache_clear()


@pytest.fixture
def pretend():
    """That the GPU is another."""
    with pytest.MonkeyPatch.context() as patch:

        def become(sm):
            patch.setattr(driver, "gpu", lambda device: GPUS.get(sm, Gpu(sm, 48 * 1024)))
            forget_the_machine()
            return patch

        yield become
    forget_the_machine()


@pytest.mark.parametrize("sm", GPUS)
def test_every_plan_fits_its_gpu(sm):
    engines = set()
    for name, features, kind in [
        *(("gauss", features, kind) for features in (3, 250, 4096) for kind in ("sum", "gradient")),
        *(("sqdist", 130, kind) for kind in ("exp_sum", "smallest")),
        *((name, 70, "sum") for name in ("three-products", "wide-columns", "weighted-minkowski")),
    ]:
        for dtype, precision in [(torch.float64, "accurate"), *((torch.float32, each) for each in PRECISIONS)]:
            try:
                passes = choice.passes(
                    reduction_of(name, features, kind), dtype.itemsize, GPUS[sm], choice.Options("auto", precision)
                )
            except ValueError as error:
                assert sm < FIRST[PRECISIONS[precision].format] and precision != "accurate", error
                continue
            for engine, plan, *_ in passes:
                shape = kernels.geometry_of(engine, plan, dtype.itemsize, GPUS[sm])
                assert shape.shared_bytes <= GPUS[sm].shared_bytes
                assert shape.threads(shape.thread_groups) <= 1024
                assert engine in ("direct", "fma") or sm >= FIRST[plan.precision.format]
                engines.add(engine)
    assert engines == {"direct", "fma", *{70: ["wmma"], 90: ["wgmma", "mma"]}.get(sm, ["mma"])}


def test_warpgroups_share_no_more_registers_than_a_block_has():
    for warpgroups, (each, producers) in tiling.WARPGROUP_REGISTERS.items():
        assert 128 * (warpgroups * each + producers) <= 65_536
        assert all(count % 8 == 0 and 24 <= count <= 256 for count in (each, producers))


def test_a_gpu_that_nvrtc_does_not_know_takes_ptx(monkeypatch):
    pytest.importorskip("cupy")
    monkeypatch.setattr(compiler, "capabilities", lambda: (75, 80, 90))
    assert [compiler.architecture(sm) for sm in (80, 89, 90, 120)] == ["sm_80", "compute_80", "sm_90a", "compute_90"]
    assert b".target sm_90\n" in compiler.cubin(SCHEDULE, 120)


@pytest.fixture(params=[75, 80])
def older(request, pretend):
    if torch.cuda.get_device_capability() <= divmod(request.param, 10):
        pytest.skip("needs a later GPU")
    shared = min(GPUS[request.param].shared_bytes, driver.gpu(GPU).shared_bytes)
    patch = pretend(request.param)
    patch.setattr(driver, "gpu", lambda device: Gpu(request.param, shared))
    patch.setattr(compiler, "architecture", "compute_{}".format)
    return request.param


@needs_gpu
@pytest.mark.parametrize(
    ("engine", "name", "features", "reduction", "dtype"),
    [
        ("auto", "gauss", 3, "sum", torch.float32),
        ("auto", "gauss", 64, "sum", torch.float32),
        ("auto", "gauss", 300, "sum", torch.float32),
        ("auto", "gauss", 40, "sum", torch.float64),
        ("auto", "three-products", 70, "logsumexp", torch.float32),
        ("auto", "dot", 64, "sumsoftmaxweight", torch.float16),
        ("auto", "chebyshev", 37, "sum", torch.float32),
        ("mma", "sqdist", 128, "Kmin_argKmin", torch.float32),
        ("mma", "sqdist", 40, "min_argmin", torch.float32),
        ("fma", "manhattan", 37, "Kmin_argKmin", torch.float32),
    ],
    ids=str,
)
def test_older_gpus_code_gives_right_results(older, engine, name, features, reduction, dtype):
    tensors = data(300, 470, features, dtype)
    tensors["y"].detach()[0, :50] = tensors["x"].detach()[:50, 0] + 1e-2 * tensors["y"].detach()[0, :50]
    check(Engine(engine, "cuda"), name, reduction, tensors, axis=1, orders=1)


@needs_gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fast", 2e-3), ("tf32", 2e-3), ("3xtf32", 1e-5), ("bf16", 1e-2)])
def test_older_gpus_precisions(older, precision, tolerance):
    x, y = torch.randn(2, 300, 64) / 8
    kernel = (-Vi(x.cuda()).sqdist(Vj(y.cuda()))).exp()
    if older < FIRST[PRECISIONS[precision].format]:
        with pytest.raises(ValueError, match="need sm_80 or later"):
            kernel.sum(1, precision=precision)
    else:
        assert_matches(kernel.sum(1, precision=precision), (-Dense(x[:, None]).sqdist(y[None])).exp().sum(1), tolerance)


@needs_gpu
def test_older_gpus_search_bytes(older):
    x, y = torch.randint(256, (2, 500, 64), dtype=torch.uint8)
    found = Vi(x.cuda()).sqdist(Vj(y.cuda())).argKmin(5, 1, engine="mma")
    assert_matches(found, Dense(x[:, None]).sqdist(y[None]).argKmin(5, 1), 0)
