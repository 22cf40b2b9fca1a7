"""The `simd` engine with columns in its lanes, as it takes a few rows against many columns."""

import math
from unittest import mock

import pytest
import torch

from redux import LazyTensor, Vi, Vj
from redux.runtime.cpu import backend

from ..support.contract import assert_holds
from ..support.dense import Dense, assert_matches
from ..support.processors import RUNNABLE
from ..support.table import FORMULAS, REDUCTIONS, arguments, data, lazy


def lanes_are_columns(is_so=True):
    """At any size that fills the widest packet."""
    return mock.patch.object(backend, "takes_columns", lambda spec, layout: is_so and spec.columns >= 64)


@pytest.mark.parametrize("name", FORMULAS)
def test_the_table(name):
    """A pair has the same bits in either kind of lane, so a search's values can be another reduction's thresholds."""
    formula, tensors = FORMULAS[name], data(3, 331, 11, row_batch=(2, 1), column_batch=(2,))
    leaves = [*arguments(formula, tensors), tensors["w"]]

    def results(wrap, *given):
        f = formula.build(*map(wrap, given[:-1]))
        return [REDUCTIONS[each](f, wrap(given[-1]), 3) for each in ("sum", "logsumexp")]

    with lanes_are_columns():
        assert_holds(results(LazyTensor, *leaves), lambda *given: results(Dense, *given), leaves, 2)
        found = lazy(formula, tensors).Kmin_argKmin(5, 3)
    with lanes_are_columns(False):
        assert_matches(found, lazy(formula, tensors).Kmin_argKmin(5, 3), 0)


@pytest.mark.parametrize("processor", RUNNABLE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("features", [1, 2, 3, 6, 7, 8, 9, 16, 21])
def test_every_feature_of_every_point_reaches_its_lane(monkeypatch, processor, dtype, features):
    """The sums are exact. Whole packets of rows are transposed in the same way."""
    monkeypatch.setattr(backend, "host", lambda: processor)
    x, y = (torch.randint(-9, 10, (count, features)).to(dtype) for count in (150, 200))
    for is_so in (True, False):
        with lanes_are_columns(is_so):
            assert torch.equal((Vi(x) - Vj(y)).abs().sum(1), (x[:, None] - y).abs().sum(1))


@pytest.mark.parametrize("processor", RUNNABLE)
def test_every_column_counts_once_whatever_the_remainder(monkeypatch, processor):
    monkeypatch.setattr(backend, "host", lambda: processor)
    for columns in [*range(4096, 4096 + 66), 300_001]:
        y = torch.randint(9, (columns, 1)).double()
        assert (Vi(torch.ones(1, 1).double()) * Vj(y)).sum(1).item() == y.sum()
        assert (Vi(torch.ones(1, 1)) * Vj(y.float())).sum(1).item() == y.sum()


@pytest.mark.parametrize("k", [1, 3, 40])
def test_ties_and_edges_rank_as_in_a_stable_sort(k):
    y = torch.tensor([0, -0.0, 1, math.inf, math.nan])[torch.randint(5, (4, 1, 333, 1))]
    y[1], y[2, :, :-2], y[3, :, :-1] = math.nan, math.inf, 1
    x = torch.ones(4, 2, 1, 1)
    for reduce in (lambda f: f.Kmin_argKmin(k, 2), lambda f: f.min_argmin(2), lambda f: f.max_argmax(2)):
        with lanes_are_columns():
            got, want = (tuple(reduce(wrap(x) * wrap(y))) for wrap in (LazyTensor, Dense))
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, check_dtype=False)


def test_a_softmax_over_lanes_that_hold_nothing():
    scores, values = torch.full((50_003, 1), -math.inf), torch.randn(50_003, 2)
    scores[[7, 20_000, 50_002], 0] = torch.tensor([-1e4, -1e4 + 1, -1e4 + 2])
    f = Vi(torch.zeros(1, 1)) + Vj(scores)
    assert_matches(f.sumsoftmaxweight(Vj(values), 1), scores.double().softmax(0).T @ values.double(), 1e-6)
    assert_matches(f.logsumexp(1), scores.double().logsumexp(0, True), 1e-7)
    assert (f - math.inf).logsumexp(1).item() == -math.inf
