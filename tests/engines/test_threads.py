"""The `simd` engine among threads and processes."""

import _thread
import multiprocessing
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from redux import Vi, Vj
from redux.runtime.cpu import threads as sharing

from ..support.decaying import gauss
from ..support.dense import Dense, assert_matches
from ..support.processors import threads

needs_team = pytest.mark.skipif(not sharing._HAS_TEAM, reason="needs PyTorch's OpenMP threads")
needs_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")


@pytest.fixture(params=[pytest.param(True, id="team", marks=needs_team), pytest.param(False, id="own-threads")])
def in_team(request, monkeypatch):
    """Any work is shared, and a team returns to Python after each task."""
    monkeypatch.setattr(sharing, "_HAS_TEAM", request.param)
    monkeypatch.setattr(sharing, "_SECONDS_PER_THREAD", 1e-9)
    monkeypatch.setattr(sharing, "_ROUND_NANOSECONDS", 0)
    return request.param


@pytest.mark.parametrize(("rows", "columns"), [(3000, 900), (9, 200_000), (1, 700_000)])
def test_the_bits_do_not_depend_on_the_threads(in_team, rows, columns):
    x, y, b = torch.randn(rows, 5), torch.randn(columns, 5), torch.randn(columns, 2)
    square, found = Vi(x).sqdist(Vj(y)), []
    for count in (1, 2, 7):
        with threads(count), mock.patch.object(sharing, "Thread", wraps=threading.Thread) as started:
            found.append([(-square).exp() @ b, (-square).logsumexp(1), *square.Kmin_argKmin(3, 1)])
        assert started.call_count == (0 if in_team or count == 1 else 3 * count)
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], rtol=0, atol=0)
    assert_matches(found[0][1][:3], (-Dense(x[:3, None]).sqdist(y[None])).logsumexp(1), 1e-6)


def test_a_walk_has_the_same_bits_on_any_threads(in_team):
    x, b, found = 30 * torch.rand(12_000, 3), torch.randn(12_000, 1), []
    assert (gauss(Vi(x), Vj(x)) * Vj(b)).explain(backend="CPU").visited_share < 0.5
    for count in (1, 2, 7):
        with threads(count):
            found.append(gauss(Vi(x), Vj(x)) @ b)
    assert all(torch.equal(found[0], other) for other in found[1:])


def test_every_thread_flushes_subnormal_numbers_as_the_caller_does(in_team):
    """PyTorch's switch reaches only the calling thread, and its other threads must stay as they were."""
    small = torch.full((100_000, 1), 1e-20)
    formula = (Vi(small) * Vj(small[:100])).abs()
    with threads(3):
        assert formula.max(1).all()
        if not torch.set_flush_denormal(True):
            pytest.skip("this processor cannot flush")
        try:
            flushed = formula.max(1)
        finally:
            torch.set_flush_denormal(False)
        assert not flushed.any() and formula.max(1).all() and (small * small).all()


def density(seed):
    """It is large enough for PyTorch's own operations to take several threads."""
    x = 20 * torch.randn(40_000, 3, generator=torch.Generator().manual_seed(seed))
    return (gauss(Vi(x), Vj(x)) ** (2 + seed)).sum(1, backend="CPU").log()[::100].tolist()


def test_calls_from_several_threads():
    with threads(2), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(density, [0, 1, 0, 1, 2, 2])) == [density(seed) for seed in (0, 1, 0, 1, 2, 2)]


@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_workers_use_old_kernels_and_compile_new_ones(method):
    with threads(2):
        first = density(0)
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map_async(density, [0, 5]).get(120) == [first, density(5)]


LATE_IMPORT = """
import multiprocessing, torch

def total(_):
    from redux import Vi, Vj
    x = torch.ones(3000, 1)
    return (Vi(x) - Vj(x)).cos().sum(1, backend="CPU")[0].item()

torch.set_num_threads(2)
torch.ones(10**6).exp()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map_async(total, [0]).get(100))
"""


@needs_fork
def test_a_forked_worker_may_be_the_first_to_import():
    assert subprocess.check_output([sys.executable, "-c", LATE_IMPORT], text=True).strip() == "[3000.0]"


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with interrupts ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("rows", "columns"), [(4_000_000, 4_000_000), (40_000_000, 100_000)], ids=["long", "brief"])
def test_an_interrupt_stops_long_tasks_and_brief_ones(interruptible, count, rows, columns):
    """Left alone, each call would take about an hour."""
    before, wave = set(threading.enumerate()), (Vi(torch.ones(rows, 1)) * Vj(torch.randn(columns, 1))).sin()
    wave[:200, :200].sum(1)
    timer = threading.Timer(0.5, _thread.interrupt_main)
    with threads(count), pytest.raises(KeyboardInterrupt):
        timer.start()
        wave.sum(1)
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()
