"""What is particular to the `simd` engine: vector widths, lifted exponentials, and its choice by default."""

from unittest import mock

import pytest
import torch

from redux import LazyTensor, Pm, Vi, Vj
from redux.codegen.cpu.boxes import boxes_source
from redux.codegen.cpu.layout import layout
from redux.codegen.cpu.ordering import curve_source, projection_source
from redux.codegen.cpu.source import reduction_source
from redux.codegen.cpu.worker import team_source, worker_source
from redux.formulas.analysis.plan import exactly
from redux.formulas.reductions import Reduction
from redux.runtime.cpu import backend, choice, compiler

from ..support.contract import assert_holds
from ..support.dense import Dense, assert_matches
from ..support.processors import PROCESSORS, RUNNABLE, expanding
from ..support.table import FORMULAS, REDUCTIONS, arguments, data, lazy


def gauss(x, y):
    return (-x.sqdist(y)).exp()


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
@expanding()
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
        source = reduction_source(layout(plan, 4, processor, lanes, True, False)).text
        assert register in compiler.assembly(source, processor)
    others = curve_source("float", 3, 20), projection_source("double"), boxes_source("float", (3, 20), 32)
    for source in (*others, worker_source(), team_source(1)):
        assert "run" in compiler.assembly(source, processor)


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


@pytest.mark.parametrize("k", [1, 33, 129, 400])
@pytest.mark.parametrize("offset", [0, 1e4])
@expanding()
def test_a_filter_loses_no_neighbour_and_no_tie(k, offset):
    x, y = torch.randint(2, (530, 1, 50)).float(), torch.randint(2, (1, 900, 50)).float()
    x[::2], y[:, ::2] = x[::2] + offset, y[:, ::2] + offset
    assert_matches(LazyTensor(x).sqdist(y).Kmin_argKmin(k, 1), Dense(x).sqdist(y).Kmin_argKmin(k, 1), 0)


@pytest.mark.parametrize(
    ("build", "arguments", "engine"),
    [
        (gauss, {}, "torch"),
        (lambda x, y: gauss(x[:64], y[:64]), {}, "simd"),
        (lambda x, y: gauss(x[:64], y[:64]) * y, {}, "simd"),
        (lambda x, y: gauss(x[:64], y[:64]) * Vj(torch.ones(700, 1024)), {}, "torch"),
        (lambda x, y: gauss(x[:64], y[:64]), {"precision": "fast"}, "torch"),
        (lambda x, y: x.sqdist(y) < 2, {}, "simd"),
        (LazyTensor.sqdist, {"reduction": "logsumexp"}, "simd"),
        (LazyTensor.sqdist, {"reduction": "min"}, "simd"),
    ],
)
@expanding()
def test_blas_takes_only_sums_whose_bits_need_match_no_others(build, arguments, engine):
    formula = build(Vi(torch.ones(600, 300)), Vj(torch.ones(700, 300)))
    assert formula.explain(backend="CPU", **arguments).engine == engine


@pytest.mark.parametrize(("rows", "columns"), [(1, 5000), (5000, 100)])
@expanding()
def test_a_few_points_are_not_worth_a_product(rows, columns):
    x, y = Vi(torch.ones(rows, 300)), Vj(torch.ones(columns, 300))
    assert gauss(x, y).explain(backend="CPU").engine == (gauss(x, y) * y).explain(backend="CPU").engine == "simd"


def test_a_large_term_absorbs_few_small_ones():
    """Each small term is a quarter of 1's last bit. One by one, all 63 would be lost."""
    terms = torch.full((64, 1), 2.0**-25)
    terms[0] = 1
    total = (Vi(torch.ones(40, 1)) * Vj(terms)).abs().sum(1, engine="simd", backend="CPU")
    assert (total.double() - (1 + 63 * 2.0**-25)).abs().max() <= 7 * 2.0**-25


def test_a_processor_with_adders_of_its_own_expands_no_distance():
    formula = gauss(Vi(torch.ones(600, 300)), Vj(torch.ones(700, 300)))
    for name, engine in [("znver3", "simd"), ("haswell", "torch")]:
        with mock.patch.object(backend, "host", lambda name=name: PROCESSORS["avx2"]._replace(name=name)):
            assert formula.explain(backend="CPU").engine == engine


@pytest.mark.parametrize("processor", RUNNABLE)
@pytest.mark.parametrize("k", [32, 33, 128, 129])
def test_sorted_lists_and_heaps_at_every_width(monkeypatch, processor, k):
    monkeypatch.setattr(backend, "host", lambda: processor)
    x, y = torch.randint(9, (150, 1, 2)).float(), torch.randint(9, (1, 500, 2)).float()
    assert_matches(LazyTensor(x).sqdist(y).Kmin_argKmin(k, 1), Dense(x).sqdist(y).Kmin_argKmin(k, 1), 0)


# Of a row's u, a column's v and its weight b; and whether each is linear in its exponentials.
WITH_EXPONENTIALS = {
    "product": (lambda u, v, b: (u + v).exp() * b, True),
    "mixture": (lambda u, v, b: ((u + v).exp() - (2 * u + 2 * v).exp() / 3) * b, True),
    "quotient": (lambda u, v, b: (u + v).exp() / (1 + (u - v) ** 2) * b, True),
    "masked": (lambda u, v, b: (u + v).exp().where(v < 1, 0) * b, True),
    "vector": (lambda u, v, b: (u + v).exp().concat((u + 2 * v).exp()) * b, True),
    "five": (lambda u, v, b: sum((u + v * n).exp() for n in range(1, 6)) * b, True),
    "offset": (lambda u, v, b: ((u + v).exp() + 1e-30) * b, False),
    "two-factors": (lambda u, v, b: (u / 2 + v).exp() * (u / 2 - v).exp() * b, False),
    "divisor": (lambda u, v, b: b / (-u / 2 - v).exp(), False),
    "compared": (lambda u, v, b: (u + v).exp() * ((u + v).exp() < 1) * b, False),
    "other-branch": (lambda u, v, b: (u + v).exp().where(v < 1, 1e-20) * b, False),
    "nested": (lambda u, v, b: (u - (u * v / 99).exp()).exp() * b, False),
    "root": (lambda u, v, b: (u + v).exp().sqrt() * b, False),
}


@pytest.mark.parametrize("name", WITH_EXPONENTIALS)
@pytest.mark.parametrize("weight", [1, 1e25])
def test_lifted_exponentials_change_no_sum(name, weight):
    """The terms go from subnormal to near the greatest number, where a lifted tile overflows."""
    build, is_lifted = WITH_EXPONENTIALS[name]
    leaves = [torch.linspace(-86, 30, 150).view(-1, 1, 1), torch.randn(1, 200, 1), weight * torch.rand(1, 200, 1)]
    with mock.patch.object(backend, "launch", wraps=backend.launch) as launch:
        got = build(*map(LazyTensor, leaves)).sum(1)
    assert launch.call_args.args[0].lifts == is_lifted
    assert_holds([got], lambda *given: [build(*map(Dense, given)).sum(1)], leaves)


@pytest.mark.parametrize(("dtype", "low", "high"), [(torch.float32, -106, 88), (torch.float64, -747, 709)], ids=str)
def test_a_lifted_exponential_has_the_whole_range(dtype, low, high):
    u = torch.cat([torch.linspace(low, high, 5000), torch.tensor([-torch.inf, torch.inf, torch.nan])]).to(dtype)
    limits, exponential = torch.finfo(dtype), (Vi(u[:, None]) + Vj(torch.zeros(1, 1, dtype=dtype))).exp()
    got, want = exponential.sum(1)[:, 0], u.double().exp().to(dtype)
    torch.testing.assert_close(got, want, rtol=2 * limits.eps, atol=limits.tiny * limits.eps, equal_nan=True)
    assert not got[want == 0].any()


@pytest.mark.parametrize("size", [1e-30, 1, 1e37])
def test_a_softmax_of_weights_of_any_size(size):
    leaves = [torch.randn(70, 1, 1), 30 * torch.randn(1, 200, 1), size * torch.rand(1, 200, 2)]

    def mean(wrap, x, y, v):
        return [(wrap(x) * wrap(y)).sumsoftmaxweight(wrap(v), 1)]

    assert_holds(mean(LazyTensor, *leaves), lambda *given: mean(Dense, *given), leaves)
