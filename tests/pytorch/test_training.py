"""Within a larger PyTorch program: graphs, streams, threads, autocast, checkpoints, other GPUs and workers."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import redux
from redux import LazyTensor, Vi, Vj, cluster
from redux.formulas import graph
from redux.ops import request
from redux.runtime.cuda import driver, kernels

from ..codegen.test_cache import forget_kernels
from ..conftest import needs_gpu
from ..support import ragged
from ..support.dense import Dense, assert_matches


@pytest.fixture
def on_gpu(engine):
    if engine.device != "cuda":
        pytest.skip("needs a GPU")
    return engine


def points(device, rows=150, columns=700):
    """Some pairs are close, and need repair."""
    x, y, b = torch.randn(rows, 19) / 4, torch.randn(columns, 19) / 4, torch.randn(columns, 12)
    y[:20] = x[:20] + 1e-3 * y[:20]
    return [tensor.to(device).requires_grad_() for tensor in (x, y, b)]


def model(x, y, b, kind=LazyTensor, **options):
    """With numbers on the host, in each form."""
    square = kind(x[:, None]).sqdist(y[None])
    product = ((-square * 0.9).exp() * b[None]).sum(1, **options)
    return product + (square * torch.tensor(-3.0) + [0.5] * 12).logsumexp(1, **options)


def with_gradients(result, tensors):
    return result.detach(), *torch.autograd.grad(result.square().sum(), tensors)


def exact(tensors):
    tensors = [tensor.detach().cpu().double().requires_grad_() for tensor in tensors]
    return with_gradients(model(*tensors, kind=Dense), tensors)


@pytest.mark.parametrize("is_warm", [True, False])
@pytest.mark.quick
def test_cuda_graphs(on_gpu, is_warm):
    """The graph outlives everything that the caches held, and its sizes are new."""
    tensors, captured = points("cuda"), torch.cuda.CUDAGraph()
    warm = points("cuda", 40, 50)
    with_gradients(model(*warm, engine=on_gpu.name), warm)
    if not is_warm:
        forget_kernels()
    with torch.cuda.graph(captured):
        results = with_gradients(model(*tensors, engine=on_gpu.name), tensors)
    forget_kernels()
    torch.cuda.empty_cache()
    for _ in range(2):
        fresh = points("cuda")
        assert_matches(with_gradients(model(*fresh, engine=on_gpu.name), fresh), exact(fresh), 1e-5)
        for tensor, new in zip(tensors, fresh, strict=True):
            tensor.detach().copy_(new)
        captured.replay()
        assert_matches(results, exact(fresh), 1e-5)


@needs_gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_a_graph_cannot_capture_is_refused():
    x, y = (torch.randn(count, 32, device="cuda") for count in (500, 9000))
    square, whole, captured = Vi(x).sqdist(Vj(y)), torch.tensor([[0, 500]]), torch.cuda.CUDAGraph()
    ranges, want = cluster.from_matrix(whole, whole, torch.ones(1, 1)), square.argKmin(3, 1, engine="direct")
    with torch.cuda.graph(captured):
        for call, words in [
            (lambda: square.argmin(1, engine="mma"), "use engine='direct'"),
            (lambda: square.argmin(1, engine="torch"), "use engine='direct'"),
            (lambda: square.sum(1, ranges=ranges), "with ranges"),
            (lambda: (Vi(x) | Vj(x)).solve(x), "solve"),
            (lambda: square.sum(1, engine="torch", precision="fast"), "precision='fast'"),
        ]:
            with pytest.raises(RuntimeError, match=f"a CUDA graph cannot capture.*{words}"):
                call()
        got = square.argKmin(3, 1, engine="direct")
    captured.replay()
    assert torch.equal(got, want)


def test_side_streams(on_gpu):
    """The data arrives late on each, so work on any other stream would read zeros."""
    tensors, whole = points("cuda"), torch.tensor([[0, 150]])
    ranges = cluster.from_matrix(whole, whole, torch.ones(1, 1))

    def step(x, y, b):
        square, options = Vi(x).sqdist(Vj(y)), {"engine": on_gpu.name}
        both = with_gradients(model(x, y, b, **options), [x, y, b])
        return *both, square.argKmin(5, 1, **options), square.sum(1, ranges=ranges, **options)

    want, got = step(*tensors), []
    late = [[torch.zeros_like(tensor) for tensor in tensors] for _ in range(2)]
    torch.cuda.synchronize()
    for own in late:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            got.append(step(*(a.copy_(b.detach()).requires_grad_() for a, b in zip(own, tensors, strict=True))))
    torch.cuda.synchronize()
    assert all(torch.equal(a, b) for each in got for a, b in zip(each, want, strict=True))


def test_threads_get_their_own_answers(engine):
    clouds = [points(engine.device) for _ in range(4)]

    def repeat(tensors):
        return [with_gradients(model(*tensors, engine=engine.name), tensors) for _ in range(5)]

    with ThreadPoolExecutor(4) as pool:
        for tensors, (first, *others) in zip(clouds, pool.map(repeat, clouds), strict=True):
            assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))
            assert_matches(first, exact(tensors), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_lowers_nothing(engine, dtype):
    tensors = points(engine.device)
    with torch.autocast(engine.device, dtype):
        got = with_gradients(model(*tensors, engine=engine.name), tensors)
        halves = [tensor @ torch.eye(tensor.shape[1], device=engine.device) for tensor in tensors]
        from_halves = model(*halves, engine=engine.name)
    assert_matches(got, exact(tensors), 1e-5)
    assert (got[0].dtype, from_halves.dtype) == (torch.float32, dtype)
    assert_matches(with_gradients(from_halves.float(), tensors), exact(halves), 4 * torch.finfo(dtype).eps)


def saving_everything():
    return create_selective_checkpoint_contexts(
        lambda _, op, *__, **___: (
            CheckpointPolicy.MUST_SAVE if "redux" in str(op) else CheckpointPolicy.PREFER_RECOMPUTE
        )
    )


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": saving_everything}],
    ids=["reentrant", "plain", "selective"],
)
def test_checkpointing(engine, options):
    def block(x, y, b):
        return model(x, y, b, engine=engine.name) + Vi(x).sqdist(Vj(y)).min(1, engine=engine.name)

    tensors = points(engine.device)
    want = with_gradients(block(*tensors), tensors)[1:]
    checkpoint(block, *tensors, **options).square().sum().backward()
    torch.testing.assert_close(tuple(tensor.grad for tensor in tensors), want)


def test_a_dispatch_mode_sees_the_backward_pass_through(engine):
    tensors = points(engine.device)
    with FlopCounterMode(display=False):
        got = with_gradients(model(*tensors, engine=engine.name), tensors)
    assert_matches(got, exact(tensors), 1e-5)


def test_inference_mode(engine):
    """What it leaves in the caches must not spoil training."""
    (x, y, b), whole, options = points(engine.device), torch.tensor([[0, 150]]), {"engine": engine.name}
    square = Vi(x).sqdist(Vj(y))
    square.ranges = cluster.from_matrix(whole, whole, torch.ones(1, 1))
    with torch.inference_mode():
        inferred = model(x + 0, y, b, **options), square.mean(1, **options), square.Kmin(2, 1, **options)
    trained = model(x, y, b, **options), square.mean(1, **options), square.Kmin(2, 1, **options)
    assert all(torch.equal(a, b) and not a.requires_grad for a, b in zip(inferred, trained, strict=True))
    near = Dense(x.cpu()[:, None]).sqdist(y.cpu()[None, :150])
    got, want = (torch.autograd.grad(r.sum(), x)[0] for r in (trained[1], near.sum(1) / 150))
    assert_matches(got, want.cpu(), 1e-5)


def test_the_default_device_is_never_used(engine):
    (x, y, _), whole, options = points(engine.device), torch.tensor([[0, 9]]), {"engine": engine.name}
    ranges = [array.numpy() for array in cluster.from_matrix(whole, whole, torch.ones(1, 1))]

    def results():
        square = (Vi(x) + redux.row_index()).sqdist(Vj(y * 0))
        return square[[3, 1], ::-1].Kmin(2, 1, **options), square.mean(1, ranges=ranges, **options)

    with torch.device("meta"):
        got = results()
    torch.testing.assert_close(got, results(), equal_nan=True)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu(on_gpu):
    tensors = points("cuda:1")
    got = with_gradients(model(*tensors, engine=on_gpu.name), tensors)
    assert ({result.device.index for result in got}, torch.cuda.current_device()) == ({1}, 0)
    assert_matches(got, exact(tensors), 1e-5)


def test_the_driver_is_called_where_the_datas_gpu_is_current(on_gpu, monkeypatch):
    """What one GPU can show of the test above."""
    entered, seen, binding = [], set(), driver._cupy().driver

    class Watched(driver.Current):
        def __enter__(self):
            entered.append(self._index)
            return super().__enter__()

        def __exit__(self, *details):
            super().__exit__(*details)
            entered.pop()

    def watched(call):
        return lambda *arguments: (seen.add(entered[-1] if entered else None), call(*arguments))[1]

    forget_kernels()
    kernels.scheduling.cache_clear()
    monkeypatch.setattr(driver, "Current", Watched)
    for name in ("moduleLoadData", "moduleGetFunction", "occupancyMaxActiveBlocksPerMultiprocessor", "launchKernel"):
        monkeypatch.setattr(binding, name, watched(getattr(binding, name)))
    assert all(result.device.index == 0 for result in ragged.results(on_gpu.name, 5, 901))
    assert seen == (set() if on_gpu.name == "torch" else {0})


class Neighbourhoods:
    """Its workers reduce on the host, as a data set's preprocessing does."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        request.host_data.uses_gpu = True
        x = torch.randn(50, 8 + index, generator=torch.Generator().manual_seed(index))
        return x, Vi(x).sqdist(Vj(x)).sum(1), redux.knn(x, x, 3).indices


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:This DataLoader will create")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(device, start):
    model(*points(device))
    loader = DataLoader(Neighbourhoods(), None, num_workers=2, multiprocessing_context=start, timeout=120)
    for x, sums, indices in loader:
        square = Dense(x[:, None]).sqdist(x[None])
        assert_matches((sums, indices), (square.sum(1), square.argKmin(3, 1)), 1e-6)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_while_another_thread_builds_a_formula():
    is_held = threading.Event()

    def build_slowly():
        with graph._interning:
            is_held.set()
            threading.Event().wait(0.3)

    threading.Thread(target=build_slowly).start()
    is_held.wait()
    child = multiprocessing.get_context("fork").Process(target=graph.constant, args=(0.123,), daemon=True)
    child.start()
    child.join(20)
    assert child.exitcode == 0
