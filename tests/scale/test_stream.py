"""Reductions in chunks under a memory budget, against dense float64."""

import random
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import redux
import redux.numpy
from redux import LazyTensor, Vi, Vj, column_index, row_index
from redux.runtime import dispatch
from redux.runtime.cpu.backend import CpuBackend
from redux.runtime.problem import Spec
from redux.scale import stream, transfer

from ..conftest import leaving, needs_gpu
from ..support.dense import GRADIENT_TOLERANCE, TOLERANCE, Dense, assert_matches
from ..support.table import FORMULAS, REDUCTIONS, arguments, data, dense, lazy


def backend(device):
    return "GPU" if device == "cuda" else "CPU"


@pytest.fixture
def cut(monkeypatch):
    """Sets the sizes of a chunk, whatever the budget."""
    monkeypatch.setattr(transfer, "_SLAB_BYTES", 1000)
    return lambda *sizes: monkeypatch.setattr(stream, "chunk_sizes", lambda *_: Spec(*sizes, torch.float32))


@pytest.fixture
def streamed():
    """Gives the whole tensors of the last problem that was cut into chunks."""
    with mock.patch.object(stream, "chunk_sizes", wraps=stream.chunk_sizes) as sized:
        yield lambda: sized.call_args.args[1].tensors


def check(name, reduction, tensors, axis, orders=1, **options):
    formula, reduce, dtype = FORMULAS[name], REDUCTIONS[reduction], tensors["x"].dtype
    got = reduce(lazy(formula, tensors), LazyTensor(tensors["w"]), axis, memory=1e9, **options)
    want = reduce(dense(formula, tensors), Dense(tensors["w"]), axis)
    assert_matches(got, want, TOLERANCE[dtype])
    got, want = ((result if isinstance(result, tuple) else (result,))[:1] for result in (got, want))
    assert got[0].is_cpu and got[0].dtype in (dtype, torch.int64)
    leaves = arguments(formula, tensors) + [tensors["w"]] * ("weight" in reduction)
    for _ in range(orders * want[0].is_floating_point()):
        probes = [torch.randn(tensor.shape).to(dtype) for tensor in want]
        losses = [sum((t * p).sum() for t, p in zip(side, probes, strict=True)) for side in (got, want)]
        got, want = (torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True) for loss in losses)
        assert_matches(got, tuple(tensor.double() for tensor in want), GRADIENT_TOLERANCE[dtype])


@pytest.mark.parametrize("reduction", ["sum", "logsumexp", "sumsoftmaxweight", "max_argmax", "Kmin_argKmin"])
@pytest.mark.quick
def test_every_engine(engine, reduction, cut, chunks):
    cut(1, 30, 200)
    check("laplace", reduction, data(45, 531, 24), 1, engine=engine.name, backend=backend(engine.device))
    assert chunks[:6] == [(1, rows, columns, engine.device) for rows in (30, 15) for columns in (200, 200, 131)]


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_random_cuts(device, reduction, cut):
    """Some are shorter than K."""
    chance = random.Random(reduction)
    for dtype, batches in [(torch.float32, ((3,), ())), (torch.float16, ((), ())), (torch.float64, ((2, 1), (2,)))]:
        cut(chance.randint(1, 3), chance.randint(3, 25), chance.randint(3, 25))
        axis = chance.randrange(2) + max(map(len, batches))
        check("laplace", reduction, data(21, 29, 24, dtype, *batches), axis, backend=backend(device))


def test_second_and_forward_derivatives(device, cut):
    cut(1, 16, 16)
    check("gauss", "sum", data(30, 41, 10), 1, orders=2, backend=backend(device))
    x, (y, direction) = torch.randint(4, (40, 3), dtype=torch.uint8), torch.randn(2, 40, 3).half()
    _, got = torch.func.jvp(
        lambda y: Vi(x).sqdist(Vj(y)).sum(1, memory=1e9, backend=backend(device)), (y,), (direction,)
    )
    assert_matches(got, (2 * (y[None].double() - x[:, None]) * direction).sum((1, 2))[:, None], 2e-3)


# Of points x (2, M, 1, D), whose batches nearly cancel, and y (2, 1, 1, N, D): what autograd must add up for a column
ADDED = {
    "rows-of-a-minimum": lambda x, y, **o: x.sqdist(y).min(3, **o),
    "rows-of-neighbours": lambda x, y, **o: x.sqdist(y).Kmin(2, 3, **o),
    "batches": lambda x, y, **o: (x | y).sum(3, **o),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ADDED)
def test_half_data_has_its_gradient_added_up_in_float32(device, name, dtype):
    x, y = 1 + torch.rand(3000, 1, 4), torch.rand(2, 1, 1, 3, 4).to(dtype)
    x = torch.stack([x, -x]).to(dtype)
    x[0, :9] = 0

    def gradient(kind, y, **options):
        return torch.func.grad(lambda y: ADDED[name](kind(x.to(y)), kind(y), **options).double().sum())(y)

    found = gradient(LazyTensor, y, memory=1e9, backend=backend(device))
    assert found.dtype == dtype
    assert_matches(found, gradient(Dense, y.double()), GRADIENT_TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_data_has_its_second_derivative_added_up_in_float32(device, dtype):
    """A logsumexp's is the difference of two reductions."""
    x, y = (4 + 4 * torch.rand(50, 1, 4)).to(dtype), torch.rand(1, 30, 4).to(dtype)

    def second(kind, y, **options):
        total = (kind(x.to(y)) | kind(y.requires_grad_())).logsumexp(1, **options).sum()
        (first,) = torch.autograd.grad(total, y, create_graph=True)
        return torch.autograd.grad(first.sum() + first[0, ::2].sum() / 16, y)[0]

    found = second(LazyTensor, y.clone(), memory=1e9, backend=backend(device))
    assert_matches(found, second(Dense, y.double()), GRADIENT_TOLERANCE[dtype])


def test_only_differentiated_data_is_converted_whole(streamed):
    x, y = torch.randn(2, 20, 3).half()
    for is_enabled, dtypes in [(True, [torch.float32, torch.float16]), (False, [torch.float16] * 2)]:
        with torch.set_grad_enabled(is_enabled):
            Vi(x.requires_grad_()).sqdist(Vj(y)).sum(1, memory=1e9)
        assert [tensor.dtype for tensor in streamed()] == dtypes


def test_indices_ties_and_empty_sides(device, cut):
    cut(1, 4, 3)
    options = {"memory": 1e9, "backend": backend(device)}
    level = Vi(torch.zeros(10, 1)) + Vj(torch.ones(11, 1))
    assert level.argKmin(5, 1, **options).tolist() == [[0, 1, 2, 3, 4]] * 10
    assert level.argKmin(12, 1, **options)[0, -2:].tolist() == [10, -1]
    assert (level * (column_index() < row_index())).sum(1, **options).flatten().tolist() == list(range(10))
    assert level.mean(0, **options).tolist() == [[1]] * 11
    assert level[:, :0].logsumexp(1, **options).tolist() == [[-torch.inf]] * 10
    assert level[:0, :].argmin(1, **options).shape == (0, 1)
    assert level.Kmin(0, 1, **options).shape == (10, 0)


def test_many_chunks_add_no_error(cut):
    cut(1, 1, 1)
    terms = torch.cat([torch.tensor([[2.0**24]]), torch.ones(400, 1)])
    assert (Vi(torch.ones(1, 1)) * Vj(terms)).sum(1, memory=1e9).item() == 2**24 + 400


def test_complex_and_strided_data(device, cut):
    cut(1, 8, 7)
    x, y = torch.randn(20, 2, dtype=torch.complex64).conj(), torch.randn(2, 60, dtype=torch.complex64).T[::2]
    found = (Vi(x) * Vj(y)).sum(1, memory=1e9, backend=backend(device))
    assert_matches(torch.view_as_real(found), torch.view_as_real(x.cdouble() * y.cdouble().sum(0)), 1e-5)


@pytest.mark.filterwarnings("error:.*not writable")
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint8])
def test_a_read_only_memory_map_is_never_copied_whole(device, dtype, tmp_path, chunks, streamed):
    numbers = np.random.default_rng(0).integers(0, 12, (30_040, 32))
    np.save(tmp_path / "points.npy", numbers[40:].astype(dtype))
    queries, points = numbers[:40].astype(dtype), np.load(tmp_path / "points.npy", mmap_mode="r")
    budget = 2e7 if device == "cuda" else 3e6
    found = redux.numpy.knn(queries, points, 3, "sqeuclidean", memory=budget, backend=backend(device))
    assert streamed()[1].data_ptr() == points.ctypes.data
    assert len(chunks) > 1
    exact = ((numbers[:40, None] - numbers[40:]) ** 2).sum(-1)
    assert np.array_equal(found.indices, exact.argsort(kind="stable")[:, :3])
    assert np.array_equal(found.distances, np.sort(exact)[:, :3])


def test_progress_counts_the_pairs_of_both_passes(capsys, monkeypatch, chunks):
    monkeypatch.setattr(CpuBackend, "most_streamed_pairs", 50_000)
    x = torch.randn(300, 2, requires_grad=True)
    Vi(x).sqdist(Vj(torch.randn(1000, 2))).sum(1, progress=True).sum().backward()
    bars = capsys.readouterr().err
    assert all(f"{name}: 100%" in bars for name in ("reduction", "gradient")) and "300k/300k" in bars
    assert len(chunks) > 8 and sum(rows * columns for _, rows, columns, _ in chunks) == 600_000
    Vi(x).sqdist(Vj(x)).sum(1, memory=1e9)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("memory", ["4GB", 0, -1, float("nan"), float("inf"), True])
def test_a_budget_is_a_number_of_bytes(memory):
    with pytest.raises(ValueError, match="memory is a number of bytes, such as 4e9"):
        Vi(torch.ones(2, 1)).sum(0, memory=memory)


def test_too_small_a_budget_is_told_what_it_takes(device):
    square, options = Vi(torch.ones(200, 50)).sqdist(Vj(torch.zeros(300, 50))), {"backend": backend(device)}
    with pytest.raises(ValueError, match="memory=4 is too little") as error:
        square.sum(1, memory=4, **options)
    needed = int(str(error.value).split()[-2].replace(",", ""))
    assert square.sum(1, memory=needed, **options).tolist() == [[15_000]] * 200


def test_what_a_budget_does_not_go_with():
    x = torch.ones(4, 3)
    with pytest.raises(ValueError, match="memory does not go with ranges"):
        (Vi(x) | Vj(x)).sum(1, memory=1e9, ranges=[[[0, 4]], [1], [[0, 4]]] * 2)
    with pytest.raises(TypeError, match="solve has no option 'memory'"):
        (Vi(x) | Vj(x)).solve(x, memory=1e9)
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        (Vi(x[:0]) | Vj(x)).sum(1, memory=1e9, engine="mma", backend="CPU")
    with pytest.raises(RuntimeError, match="cannot be traced"):
        make_fx(lambda x: (Vi(x) | Vj(x)).sum(1, memory=1e9))(x)
    assert (Vi(x.to("meta")) | Vj(x.to("meta"))).sum(1, memory=1e9).shape == (4, 1)


def test_a_compiled_function_streams_between_its_graphs(cut, chunks):
    cut(1, 10, 10)
    x, y = torch.randn(2, 20, 3)

    @torch.compile(backend="aot_eager")
    def both(x, y):
        return (Vi(2 * x) | Vj(y)).matvec(y, memory=1e9) + redux.knn(x, y, 3, memory=1e9).distances

    want = 2 * x.double() @ y.double().T @ y.double() + torch.cdist(x.double(), y.double()).sort().values[:, :3]
    assert_matches(both(x, y), want, 1e-5)
    assert len(chunks) == 8


def gauss(x, y):
    return (-x.sqdist(y)).exp()


@needs_gpu
def test_host_data_that_would_not_fit_streams_by_itself(chunks):
    x, y = torch.randn(50, 64), torch.randn(2_000_000, 64)
    with leaving(y.nbytes // 2):
        found = Vi(x).sqdist(Vj(y)).argmin(1, backend="GPU")
    assert len(chunks) > 1 and {chunk[-1] for chunk in chunks} == {"cuda"}
    assert_matches(found, torch.cdist(x.double(), y.double()).argmin(1, True), 0)


@needs_gpu
def test_the_next_chunk_is_copied_while_this_one_is_reduced(cut):
    """The reduction of a chunk waits here until the copy of the next has begun."""
    cut(1, 10, 10)
    begun, pinned, run = [threading.Event() for _ in range(4)], transfer._pinned, dispatch.run
    y, overlaps = torch.arange(40.0)[:, None], []

    def copied(slab):
        begun[int(slab.flatten()[0]) // 10].set()
        return pinned(slab)

    def reduced(*arguments):
        overlaps.append(begun[min(len(overlaps) + 1, 3)].wait(60))
        return run(*arguments)

    with mock.patch.object(transfer, "_pinned", copied), mock.patch.object(dispatch, "run", reduced):
        assert (Vi(torch.ones(1, 1)) * Vj(y)).sum(1, memory=1e9, backend="GPU").item() == 780
    assert overlaps == [True] * 4


@needs_gpu
@pytest.mark.parametrize("place", ["pinned", "cuda", "side-stream", "inference"])
def test_other_places_and_modes(cut, place):
    cut(1, 100, 300)
    x, y = torch.randn(2, 1000, 24) / 5
    want = gauss(Dense(x[:, None]), y[None]).sum(1)
    x, y = (t.pin_memory() if place == "pinned" else t.cuda() if place == "cuda" else t for t in (x, y))
    context = (
        torch.cuda.stream(torch.cuda.Stream()) if place == "side-stream" else torch.inference_mode(place == "inference")
    )
    with context:
        found = gauss(Vi(x), Vj(y)).sum(1, memory=1e9, backend="GPU")
    assert found.device == x.device
    assert_matches(found, want, 1e-5)
