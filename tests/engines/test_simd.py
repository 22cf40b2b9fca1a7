"""What is particular to the `simd` engine: vector widths, threads, processes, and its choice by default."""

import _thread
import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from redux import LazyTensor, Pm, Vi, Vj
from redux.codegen.cpu.layout import layout
from redux.codegen.cpu.source import curve_source, reduction_source
from redux.formulas.analysis.plan import exactly
from redux.formulas.reductions import Reduction
from redux.runtime.cpu import backend, choice, compiler, launch

from ..support.contract import assert_holds
from ..support.dense import Dense, assert_matches
from ..support.processors import PROCESSORS, RUNNABLE
from ..support.table import FORMULAS, REDUCTIONS, arguments, data, lazy


def gauss(x, y):
    return (-x.sqdist(y)).exp()


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("processor", RUNNABLE)
@pytest.mark.parametrize(
    ("name", "reduction", "features", "dtype"),
    [
        ("gauss", "sum", 3, torch.float32),
        ("wide-difference", "sum", 37, torch.float32),
        ("laplace", "sumsoftmaxweight", 19, torch.float64),
        ("min-plus", "logsumexp", 5, torch.float32),
        ("hyperbolic", "Kmin", 70, torch.float32),
        ("manhattan", "max", 19, torch.float64),
    ],
    ids=str,
)
def test_whole_packets_at_every_width(monkeypatch, processor, name, reduction, features, dtype):
    """There are rows enough for packets of several vectors, and the last packet and the last tile are ragged."""
    monkeypatch.setattr(backend, "host", lambda: processor)
    monkeypatch.setattr(choice, "_PRODUCT_POINTS", 200)  # so that the search has its filter
    formula, tensors = FORMULAS[name], data(203, 331, features, dtype)
    leaves = [*arguments(formula, tensors), tensors["w"]]

    def results(wrap, *given):
        result = REDUCTIONS[reduction](formula.build(*map(wrap, given[:-1])), wrap(given[-1]), 1)
        return [result, *torch.autograd.grad(result.sum(), given[:2])]

    assert_holds(results(LazyTensor, *leaves), lambda *given: results(Dense, *given), leaves, 2)


@pytest.mark.parametrize("name", PROCESSORS)
def test_kernels_compile_to_vector_code_for_each_processor(name):
    processor, register = PROCESSORS[name], {"avx512": "%zmm", "avx2": "%ymm", "sse2": "mulps", "neon": ".4s"}[name]
    tensors = data(2, 2, 3)
    for formula, kind, lanes in [
        ("elementwise", "sum", "rows"),
        ("gauss", "sum", "columns"),
        ("laplace", "exp_sum", "walking rows"),
        ("sqdist", "smallest", "walking rows"),
    ]:
        plan = exactly(Reduction(kind, lazy(FORMULAS[formula], tensors, "cpu")._expression.formula))
        source = reduction_source(layout(plan, 4, processor.vector_bytes, lanes, True, False)).text
        assert register in compiler.assembly(source, processor)
    assert "run" in compiler.assembly(curve_source(3, 20), processor)


@pytest.mark.parametrize(("rows", "columns"), [(3000, 900), (9, 200_000), (1, 700_000)])
def test_the_bits_do_not_depend_on_the_threads(monkeypatch, rows, columns):
    monkeypatch.setattr(launch, "_SECONDS_PER_THREAD", 1e-9)
    x, y, b = torch.randn(rows, 5), torch.randn(columns, 5), torch.randn(columns, 2)
    square, found = Vi(x).sqdist(Vj(y)), []
    for count in (1, 2, 7):
        with threads(count), mock.patch.object(launch, "Thread", wraps=threading.Thread) as started:
            found.append([(-square).exp() @ b, (-square).logsumexp(1), *square.Kmin_argKmin(3, 1)])
        assert started.call_count == 3 * (count - 1)
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], rtol=0, atol=0)
    assert_matches(found[0][1][:3], (-Dense(x[:3, None]).sqdist(y[None])).logsumexp(1), 1e-6)


def test_long_sums_and_rising_scores_keep_their_digits():
    steps = torch.linspace(0, 3, 2_000_000)[:, None]
    score = Vi(torch.zeros(130, 1)) + Vj(steps)
    assert_matches(score.sum(1)[:1], steps.double().sum(0, True), 2e-7)
    assert_matches(score.sumsoftmaxweight(Vj(steps), 1)[:1], (steps.double().softmax(0) * steps).sum(0, True), 3e-7)


def test_small_networks_on_pairs_take_each_layer_once():
    """If vectors were evaluated wherever they are read, each pair would take 48⁴ steps."""
    x, y = torch.randn(40, 1, 3), torch.randn(1, 50, 3)
    leaves = [x, y, *(torch.randn(48 * inputs) / inputs**0.5 for inputs in (3, 48, 48, 48))]

    def dense(x, y, *matrices):
        hidden = x - y
        for matrix in matrices:
            hidden = (hidden @ matrix.view(48, -1).T).tanh()
        return [hidden.sum(1)]

    hidden = LazyTensor(x) - LazyTensor(y)
    for matrix in leaves[2:]:
        hidden = Pm(matrix).matvecmult(hidden).tanh()
    assert_holds([hidden.sum(1)], dense, leaves)


@pytest.mark.parametrize("k", [1, 32, 33, 400])
@pytest.mark.parametrize("offset", [0, 1e4])
def test_a_filter_loses_no_neighbour_and_no_tie(k, offset):
    x, y = torch.randint(2, (530, 1, 50)).float(), torch.randint(2, (1, 900, 50)).float()
    x[::2], y[:, ::2] = x[::2] + offset, y[:, ::2] + offset
    assert_matches(LazyTensor(x).sqdist(y).Kmin_argKmin(k, 1), Dense(x).sqdist(y).Kmin_argKmin(k, 1), 0)


@pytest.mark.parametrize(
    ("build", "arguments", "engine"),
    [
        (gauss, {}, "torch"),
        (lambda x, y: gauss(x[:64], y[:64]), {}, "simd"),
        (lambda x, y: gauss(x[:64], y[:64]) * y, {}, "torch"),
        (lambda x, y: gauss(x[:3], y[:3]) * y, {}, "simd"),
        (lambda x, y: gauss(x[:64], y[:64]), {"precision": "fast"}, "torch"),
        (lambda x, y: x.sqdist(y) < 2, {}, "simd"),
        (LazyTensor.sqdist, {"reduction": "logsumexp"}, "simd"),
        (LazyTensor.sqdist, {"reduction": "min"}, "simd"),
    ],
)
def test_blas_takes_only_sums_whose_bits_need_match_no_others(build, arguments, engine):
    formula = build(Vi(torch.ones(600, 300)), Vj(torch.ones(700, 300)))
    assert formula.explain(backend="CPU", **arguments).engine == engine


@pytest.mark.parametrize(("rows", "columns"), [(1, 5000), (5000, 100)])
def test_a_few_points_are_not_worth_a_product(rows, columns):
    x, y = Vi(torch.ones(rows, 300)), Vj(torch.ones(columns, 300))
    assert gauss(x, y).explain(backend="CPU").engine == (gauss(x, y) * y).explain(backend="CPU").engine == "simd"


def test_a_large_term_absorbs_few_small_ones():
    """Each small term is a quarter of 1's last bit. One by one, all 63 would be lost."""
    terms = torch.full((64, 1), 2.0**-25)
    terms[0] = 1
    total = (Vi(torch.ones(40, 1)) * Vj(terms)).abs().sum(1, engine="simd", backend="CPU")
    assert (total.double() - (1 + 63 * 2.0**-25)).abs().max() <= 7 * 2.0**-25


def density(seed):
    x = torch.randn(2000, 3, generator=torch.Generator().manual_seed(seed))
    return (gauss(Vi(x), Vj(x)) ** (2 + seed)).sum(1, backend="CPU").tolist()


def test_calls_from_several_threads():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(density, [0, 1, 0, 1, 2, 2])) == [density(seed) for seed in (0, 1, 0, 1, 2, 2)]


@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_workers_use_old_kernels_and_compile_new_ones(method):
    with threads(2):
        first = density(0)
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map_async(density, [0, 5]).get(120) == [first, density(5)]


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with interrupts ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


def test_an_interrupt_stops_the_threads(interruptible):
    """Left alone, this call would take hours."""
    x, before = torch.randn(4_000_000, 1), set(threading.enumerate())
    wave = (Vi(x) * Vj(x)).sin()
    wave[:200, :200].sum(1)
    timer = threading.Timer(0.5, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        wave.sum(1)
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()
