"""What only the compiled engines have: tile shapes, races and reads of the host."""

import pytest
import torch

from redux import Vi, Vj, cluster
from redux.codegen.cuda import shapes
from redux.formulas.analysis.folds import on_tiles
from redux.formulas.reductions import summation
from redux.runtime.cuda import backend, choice, compiler, driver, kernels

from ..conftest import TENSOR_ENGINES, Engine, needs_gpu, needs_hopper
from ..support.dense import Dense, assert_matches
from ..support.table import FORMULAS, data, dense, lazy
from .test_engines import check

pytestmark = needs_gpu
compiled = pytest.mark.parametrize("name", ["direct", "fma", *TENSOR_ENGINES])


def gauss(x, y, width=1.0):
    return (-Vi(x).sqdist(Vj(y)) / width).exp()


@pytest.mark.parametrize("tensor_engine", ["fma", *TENSOR_ENGINES])
@pytest.mark.parametrize(("formula", "features"), [("gauss", 40), ("gauss", 147), ("wide-columns", 40)])
@pytest.mark.parametrize("share", range(4))
def test_every_tile_shape(monkeypatch, tensor_engine, formula, features, share):
    """In shares, which parallel workers compile side by side."""
    tensors = data(700, 450, features)
    tensors["y"].detach()[0, :300] = tensors["x"].detach()[:300, 0]
    expression, want = lazy(FORMULAS[formula], tensors, "cuda"), dense(FORMULAS[formula], tensors).sum(1)
    bound = expression._expression
    options = choice.Options(tensor_engine, "accurate")
    ((_, plan, *_),) = choice.passes(summation(bound.formula), 4, driver.gpu(bound.device), options)
    plan = on_tiles(plan.reduction, 4) if tensor_engine == "fma" else plan
    for shape in shapes.candidates(tensor_engine, plan, 4, driver.gpu(bound.device))[share::4]:
        monkeypatch.setattr(backend, "kernels", lambda *_, shape=shape: kernels.load(plan, shape, 4, bound.device))
        assert_matches(expression.sum(1, engine=tensor_engine), want, 1e-5)


@compiled
def test_thousands_of_small_batches(name):
    check(Engine(name, "cuda"), "gauss", "sum", data(9, 14, 19, torch.float32, (3000,), (3000,)), axis=2, orders=1)


@pytest.mark.parametrize("tensor_engine", TENSOR_ENGINES)
@pytest.mark.parametrize("features", [48, 147])
def test_equal_inputs_give_equal_bits_when_warps_drift_apart(tensor_engine, features):
    """Some warps repair most of their pairs, and others none."""
    x = torch.randn(30_000, features, device="cuda") / features**0.5
    x[torch.arange(30_000) % 100 < 30] += 10
    first, *others = (gauss(x, x).matvec(x[:, :1], engine=tensor_engine) for _ in range(20))
    assert all(torch.equal(first, other) for other in others)


@needs_hopper
@pytest.mark.parametrize("rows", [1, 64, 65, 129, 1000])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_warpgroups_take_turns_whatever_their_tiles_hold(rows, is_sparse):
    """Some blocks have rows for one warpgroup only. Some warps review or repair, and some tiles have entries of 0."""
    x, y, v = torch.randn(rows, 64) / 8, torch.randn(3000, 64) / 8, torch.rand(3000, 64)
    x[torch.arange(rows) % 100 < 30] += 3
    y[500:1400] += 3
    v[1200:2000] = torch.eye(64)[torch.randint(64, (800,))]
    columns = torch.tensor([[3, 700], [1100, 2950]] if is_sparse else [[0, 3000]])
    ranges = cluster.from_matrix(torch.tensor([[0, rows]]), columns, torch.ones(1, len(columns))) if is_sparse else None
    kept = torch.cat([torch.arange(*interval) for interval in columns])

    score, weight = -Vi(x.cuda()).sqdist(Vj(y.cuda())), Vj(v.cuda())
    assert "TAKES_TURNS = true" in score.explain(reduction="sumsoftmaxweight", weight=weight).passes[0].cuda("reduce")
    want = (-Dense(x[:, None]).sqdist(y[None, kept])).sumsoftmaxweight(Dense(v[None, kept]), 1)
    assert_matches(score.sumsoftmaxweight(weight, 1, ranges=ranges), want, 1e-5)


@compiled
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.quick
def test_a_warm_call_compiles_nothing_and_reads_nothing_back(name, monkeypatch):
    (gauss(*torch.randn(2, 50, 32, device="cuda")) * 50).sum(1, engine=name)
    x, y = torch.randn(333, 32) / 6, torch.randn(4000, 32) / 6
    kernel = gauss(x.cuda(), y.cuda(), width=0.7) * 333
    monkeypatch.delattr(compiler, "cubin")
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = kernel.sum(1, engine=name)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_matches(got, (-Dense(x[:, None]).sqdist(y[None]) / 0.7).exp().sum(1) * 333, 1e-5)


def test_a_green_context_stays_current():
    """A kernel that was loaded under it still runs when it is gone."""
    x, current = torch.ones(9, 16, device="cuda"), driver._cupy().driver.ctxGetCurrent
    dot, primary = Vi(x) | Vj(x), current()
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=x.device.index)
    green.set_context()
    try:
        context, totals, least = current(), (dot + 7).sum(1), dot.Kmin(2, 1)
        assert current() == context != primary
        assert (totals == 207).all() and (least == 16).all()
    finally:
        green.pop_context()
    del green
    assert ((dot + 7).sum(1) == 207).all() and current() == primary
