"""The stated limits, what lies just within them, and running out of memory."""

from functools import reduce
from unittest import mock

import pytest
import torch

from redux import Genred, LazyTensor, Vi, Vj
from redux.codegen.cuda import geometry, preparation
from redux.codegen.cuda.source import source
from redux.formulas.analysis.plan import as_written
from redux.formulas.analysis.precisions import PRECISIONS
from redux.formulas.reductions import summation
from redux.runtime.cuda import driver

from ..conftest import leaving, needs_gpu
from ..support.dense import Dense, assert_matches

X, Y = torch.rand(2, 3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def repeated(step, times, start=None):
    return reduce(lambda f, _: step(f), range(times), Vi(X).sqdist(Vj(Y)) if start is None else start)


def text(formula):
    return Genred(formula, ["x = Vi(4)", "y = Vj(4)"], axis=1)(X, Y)


def bushy(leaves):
    """Many nodes, and little depth."""
    level = [Vi(X).sqdist(Vj(Y))]
    while len(level) < leaves:
        level = [g for f in level for g in (f.sin(), f.cos())]
    return sum(sum(level[first : first + 128]) for first in range(0, leaves, 128))


def wide(size):
    return LazyTensor(torch.zeros(1).expand(size))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: repeated(torch.sin, 5000).sum(1), "nest operations 5,000 deep, and this one nests them 5,003"),
        (lambda: repeated(torch.sin, 5000).topk(1), "5,000 deep"),
        (lambda: repeated(torch.sin, 5000).to_dense(), "5,000 deep"),
        (lambda: repeated(torch.sin, 5000).solve(X), "5,000 deep"),
        (lambda: (Vi(X) | Vj(Y)).logsumexp(1, weight=repeated(torch.sin, 5000)), "5,000 deep"),
        (lambda: text("Sin(" * 6000 + "x" + ")" * 6000), "5,000 deep.*at position"),
        (lambda: bushy(2**15).sum(1), "may have 50,000 nodes"),
        (lambda: text("Grad(" * 40 + "Exp(Sin(x) * x)" + ", x, y)" * 40), "may have 50,000 nodes"),
        (lambda: wide(10**5).softdtw_sqdist(wide(10**5), 1.0), "16,777,216 features, not 10,000,000,000"),
        (lambda: wide(10**6).bspline(0.5, 10**5), "50,000 nodes, and a B-spline"),
        (lambda: (x := wide(10**6)).exp().grad_matrix(x), "50,000 nodes, and a derivative for each"),
        (lambda: text("x" + " " * 10**6), "1,000,000 characters, not 1,000,001"),
        (lambda: text("Zero(99999999999)"), "16,777,216 features, not 99,999,999,999"),
        (lambda: wide(5000).tensorprod(wide(5000)), "16,777,216 features, not 25,000,000"),
        (lambda: (Vi(X) | Vj(Y)) @ torch.zeros(3, 2**16), "may give 65,535 features, not 65,536"),
    ],
)
def test_a_refusal_names_the_limit(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_the_deepest_formula_has_a_gradient():
    x = X.clone().requires_grad_()
    got = repeated(torch.sin, 4997, Vi(x).sqdist(Vj(Y))).sum(1)
    want = repeated(Dense.sin, 4997, Dense(x[:, None]).sqdist(Y[None])).sum(1)
    assert_matches(*((r, *torch.autograd.grad(r.sum(), x)) for r in (got, want)), 1e-11)


def test_the_widest_result(engine):
    x, y, b = torch.randn(3, 16), torch.randn(70, 16), torch.randn(70, 2**16 - 1)
    lazy = (Vi(x.to(engine.device)) | Vj(y.to(engine.device))) * Vj(b.to(engine.device))
    want = (Dense(x[:, None]) | y[None]) * b[None]
    assert_matches(lazy.sum(1, engine=engine.name), want.sum(1), 1e-5)
    assert_matches(lazy.min(1, engine=engine.name), want.min(1), 1e-5)


def difference(features):
    return Vi(torch.rand(3, features)) - Vj(torch.rand(3, features))


def rotated(f):
    return f[2:].concat(f[:2]) + f[1:].concat(f[0])


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: sum(Vi(X) for _ in range(2100)) * Vj(Y), r"up to 2,000 tensors.*not 2,10\d"),
        (lambda: repeated(rotated, 30, difference(5000)), "may have 200,000 values.*engine='torch'"),
        (lambda: repeated(rotated, 60, difference(4000)), "32,768 features in the vectors that it stores"),
    ],
)
def test_what_only_a_kernel_cannot_hold(build, words):
    formula = build()
    plan = as_written(summation(formula._expression.formula), PRECISIONS["accurate"])
    shape = geometry.direct(plan, 8)
    with pytest.raises(ValueError, match=words):
        source(plan, shape, 8), preparation.preparation(plan, shape, 8)
    assert formula.sum(1, engine="torch").isfinite().all()


@needs_gpu
def test_too_wide_a_gradient_is_refused():
    x = torch.zeros(1, 2**23, device="cuda", requires_grad=True)
    with pytest.raises(ValueError, match=r"gradient may have up to [\d,]+ features, not 8,388,608"):
        (Vi(x) - Vj(x.detach())).abs().sum(-1).sum(1, engine="direct").backward()


@pytest.mark.parametrize("name", ["sum", "Kmin"])
def test_the_call_after_running_out_of_memory_works(engine, name):
    if engine.device == "cpu":
        pytest.skip("the host's memory is the operating system's to refuse")
    x, y = torch.randn(2**20, 64, device="cuda"), torch.randn(300, 64, device="cuda")

    def reduce(rows):
        square = Vi(rows).sqdist(Vj(y))
        return (square * Vj(y)).sum(1, engine=engine.name) if name == "sum" else square.Kmin(64, 1, engine=engine.name)

    want = reduce(x[:500])
    with leaving(1e8):
        before = torch.cuda.memory_allocated()
        with pytest.raises(torch.OutOfMemoryError):
            reduce(x)
        assert torch.cuda.memory_allocated() == before
        assert torch.equal(reduce(x[:500]), want)


@needs_gpu
def test_the_driver_runs_out_of_memory_as_pytorch_does(monkeypatch):
    binding, x = driver._cupy().driver, torch.ones(2, 11, device="cuda")
    load, formula = binding.moduleLoadData, (Vi(x) | Vj(x)) + 13
    refusals = [binding.CUDADriverError(2)] * 3
    monkeypatch.setattr(binding, "moduleLoadData", mock.Mock(wraps=load, side_effect=refusals + [mock.DEFAULT] * 9))
    with pytest.raises(torch.OutOfMemoryError):
        formula.sum(1)
    assert formula.sum(1)[0] == 48
