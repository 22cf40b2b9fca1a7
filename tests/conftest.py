import gc
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from redux.ops import request
from redux.runtime import dispatch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

is_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
needs_hopper = pytest.mark.skipif(not is_hopper, reason="needs a Hopper GPU")
TENSOR_ENGINE = "wgmma" if is_hopper else "mma"  # the automatic choice
TENSOR_ENGINES = ["mma", "wmma", pytest.param("wgmma", marks=needs_hopper)]


class Engine(NamedTuple):
    name: str
    device: str


ENGINES = [
    pytest.param(Engine("torch", "cpu"), id="torch-cpu"),
    pytest.param(Engine("simd", "cpu"), id="simd-cpu"),
    *(
        pytest.param(Engine(n, "cuda"), id=f"{n}-cuda", marks=needs_gpu)
        for n in ("torch", "direct", "fma", "mma", "wmma")
    ),
    pytest.param(Engine("wgmma", "cuda"), id="wgmma-cuda", marks=needs_hopper),
]


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture
def chunks():
    """The sizes and the device of each problem that the engines get."""
    seen, run = [], dispatch.run

    def spy(reduction, problem, options):
        seen.append((problem.batches, problem.rows, problem.columns, problem.tensors[0].device.type))
        return run(reduction, problem, options)

    with mock.patch.object(dispatch, "run", spy):
        yield seen


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory, pytestconfig):
    """Parallel workers share it."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REDUX_CACHE_DIR", str((base.parent if hasattr(pytestconfig, "workerinput") else base) / "cache"))
        patch.setenv("REDUX_CACHE_MB", "2000")
        yield


@pytest.fixture(autouse=True)
def host_data_stays_on_the_host(monkeypatch):
    monkeypatch.setattr(request.host_data, "uses_gpu", False)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def memory_is_given_back():
    """Parallel workers share the GPU."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


@contextmanager
def leaving(size):
    """PyTorch gets this many more bytes of the GPU. The gaps between the tensors of earlier tests are filled first."""
    gc.collect()
    torch.cuda.empty_cache()
    gaps = [b["size"] for part in torch.cuda.memory_snapshot() for b in part["blocks"] if b["state"] == "inactive"]
    _fillers = [torch.empty(gap, dtype=torch.uint8, device="cuda") for gap in gaps]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def pytest_addoption(parser):
    parser.addoption("--shards", type=int, default=2, help="of generated cases for each engine (test_differential.py)")
    parser.addoption("--first-shard", type=int, default=0, help="a shard's number is its seed")


def pytest_generate_tests(metafunc):
    if "shard" in metafunc.fixturenames:
        first, count = (metafunc.config.getoption(name) for name in ("first_shard", "shards"))
        metafunc.parametrize("shard", range(first, first + count))


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # parallel workers share the cores
        torch.set_num_threads(1)
