"""Subformulas of one point that are far wider than its data. On a CPU, kernels take them without storing them."""

import math

import pytest
import torch

from redux import LazyTensor, Pm, Vi, Vj
from redux.runtime.cpu import choice

from ..scale.test_budget import peak_of
from ..support import decaying
from ..support.contract import assert_holds
from ..support.decaying import gauss
from ..support.dense import Dense
from ..support.processors import threads
from ..support.walking import always_walking

FORMULAS = {
    "matrix": lambda x, y, a: gauss(a.matvecmult(x), a.matvecmult(y)),
    "layers": lambda x, y, a: a.matvecmult(a.matvecmult(x).sin()) | y,
    "wide-layer": lambda x, y, w, v: gauss(v.matvecmult(w.matvecmult(x).relu()), y[:2]),
    "random-features": lambda x, y, w: w.matvecmult(x).cos() | w.matvecmult(y).cos(),
    "quadratic-form": lambda x, y, a: gauss(x, y) * y.weightedsqnorm(a),
    "largest-product": lambda x, y: gauss(x, y) * x.tensorprod(x).max(-1),
    "outer": lambda x, y: gauss(x, y) * y.tensorprod(y),
    "outer-of-rows": lambda x, y: gauss(x, y) * x.tensorprod(x - 1),
    "between-outers": lambda x, y: gauss(x.tensorprod(x), y.tensorprod(y)),
    "one-hot": lambda x, y, label: gauss(x, y) * label.one_hot(300),
}
SIZES = {"a": 20 * 20, "w": 300 * 20, "v": 2 * 300}


def data(rows, columns, batch=()):
    tensors = {name: torch.randn(size) / 20**0.5 for name, size in SIZES.items()}
    tensors |= {"x": torch.randn(*batch, rows, 1, 20) / 4, "y": torch.randn(*batch, 1, columns, 20) / 4}
    return tensors | {"label": torch.randint(300, (*batch, 1, columns, 1)).float()}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize(("rows", "columns", "batch"), [(70, 90, ()), (1, 33, (3,))])
def test_values_and_gradients(device, monkeypatch, name, rows, columns, batch):
    monkeypatch.setattr(choice, "_MOST_EXPANDED_BYTES", -math.inf)
    formula, tensors = FORMULAS[name], data(rows, columns, batch)
    leaves = [tensors[each].requires_grad_() for each in decaying.arguments(formula)]

    def results(wrap, *given):
        total = formula(*map(wrap, given)).sum(len(batch) + 1)
        return [total, *torch.autograd.grad(total.square().sum(), given[:2])]

    got = [each.cpu() for each in results(LazyTensor, *(leaf.to(device) for leaf in leaves))]
    assert_holds(got, lambda *given: results(Dense, *given), leaves, 2)


def test_the_gradients_of_a_product_of_matrices():
    """Each is a contraction of a point with a cotangent, whose products have guards."""
    x, y = torch.randn(5, 1, 8, 12), torch.randn(1, 6, 12, 9)
    leaves = [each.flatten(2).requires_grad_() for each in (x, y)]

    def results(total, *given):
        return [total, *torch.autograd.grad(total.square().sum(), given)]

    def dense(a, b):
        return results((a.view_as(x) @ b.view_as(y)).sum(1).flatten(1), a, b)

    product = LazyTensor(leaves[0]).keops_tensordot(LazyTensor(leaves[1]), (8, 12), (12, 9), (1,), (0,))
    assert_holds(results(product.sum(1), *leaves), dense, leaves, 2)


def test_a_matrix_for_each_batch_and_points_that_all_share():
    leaves = [torch.randn(1, 40, 1, 20) / 4, torch.randn(1, 1, 50, 20) / 4, torch.randn(3, 1, 1, 400) / 4]

    def result(wrap, *given):
        return [FORMULAS["matrix"](*map(wrap, given)).sum(2)]

    assert_holds(result(LazyTensor, *leaves), lambda *given: result(Dense, *given), leaves)


def test_a_contraction_has_the_same_bits_among_any_points_and_threads():
    x, zero, a = torch.randn(3000, 50), Vj(torch.zeros(1, 1)), Pm(torch.randn(2500))
    with threads(1):
        few = (a.matvecmult(Vi(x[5:8])) + zero).sum(1)
    with threads(3):
        assert torch.equal((a.matvecmult(Vi(x)) + zero).sum(1)[5:8], few)


def test_a_walk_orders_the_points_that_a_matrix_gives():
    tensors = data(300, 3000)
    tensors["a"] = 10 * torch.randn(2 * 20).repeat(10)
    square = decaying.build(lambda x, y, a: a.matvecmult(x).sqdist(a.matvecmult(y)), LazyTensor, tensors)
    with always_walking() as shares:
        assert torch.equal(square.argKmin(4, 1), square.argKmin(4, 1, skip=False))
    assert shares[0] < 0.7


@pytest.mark.parametrize(
    "reduce",
    [
        lambda x, y, label, a: gauss(x, a.matvecmult(y)).sum(1),
        lambda x, y, label, a: a.matvecmult(y).sqdist(x).argmin(0),
        lambda x, y, label, a: (gauss(x, y) * y.tensorprod(y)).sum(1),
        lambda x, y, label, a: (gauss(x, y) * label.one_hot(4000)).sum(1),
    ],
    ids=["matrix", "matrix-of-rows", "outer", "one-hot"],
)
def test_no_expansion_is_stored(reduce):
    """Each would take over 300 MB."""
    x, y, label = torch.randn(20, 64), torch.randn(20_000, 64), torch.randint(4000, (20_000, 1))
    with threads(2):
        _, peak = peak_of(lambda: reduce(Vi(x), Vj(y), Vj(label.float()), Pm(torch.randn(64 * 64))), "cpu")
    assert peak < 3 * y.nbytes
