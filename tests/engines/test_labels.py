"""Ragged batches: reductions that pair only equal labels, on every engine."""

import numpy as np
import pytest
import torch

from redux import Genred, LazyTensor, Vi, Vj, cluster, column_index, row_index
from redux.runtime import dispatch

from ..support.dense import Dense, assert_matches
from ..support.table import FORMULAS, data, dense, lazy
from .test_ranges import check_gradients, masked

NAMES = torch.tensor([-7, 0, 3, 4, 90, 2**40, 2**40 + 1])


def labels_of(rows, columns, is_sorted):
    """Groups of very different sizes, with gaps. One has a single point, one no columns, and one no rows."""
    own, other = (NAMES[(5 * torch.rand(count) ** 2).long()] for count in (rows, columns))
    own[own == 4], own[0], other[0] = 5, NAMES[-1], NAMES[-1]
    own, other = (each.sort().values if is_sorted else each for each in (own, other))
    return (own, other), (own[:, None] == other)[..., None]


def molecules(count, least=1, most=30):
    return torch.arange(count).repeat_interleave(torch.randint(least, most, (count,)))


@pytest.mark.parametrize("features", [3, 19])
@pytest.mark.parametrize(("axis", "is_sorted"), [(0, False), (1, False), (1, True)])
@pytest.mark.quick
def test_sums_and_gradients(engine, features, axis, is_sorted):
    tensors, (labels, mask) = data(700, 450, features), labels_of(700, 450, is_sorted)
    got = lazy(FORMULAS["gauss"], tensors, engine.device).sum(axis, labels=labels, engine=engine.name)
    check_gradients(got, masked(dense(FORMULAS["gauss"], tensors), mask, 0).sum(axis), [tensors["x"], tensors["y"]])


def test_every_reduction_with_batches(device):
    tensors, (labels, mask) = data(90, 120, 5, torch.float32, (2, 1), (3,)), labels_of(90, 120, False)
    formula, exact = lazy(FORMULAS["sqdist"], tensors, device), dense(FORMULAS["sqdist"], tensors)
    kept, options = mask.any(1)[:, 0], {"labels": labels, "dim": 3}
    assert (formula.argmax(**options)[:, :, ~kept] == -1).all()
    zeros, infinities = masked(exact, mask, 0)[:, :, kept], masked(exact, mask, torch.inf)[:, :, kept]
    cases = [
        (formula.mean(**options), zeros.sum(3) / mask[kept].sum(1)),
        (formula.min(**options), infinities.amin(3)),
        ((-formula).logsumexp(**options), (-infinities).logsumexp(3)),
        ((-formula).sumsoftmaxweight(formula, **options), ((-infinities).softmax(3) * zeros).sum(3)),
        ((1 + formula / 64).prod(**options), (1 + zeros / 64).prod(3)),
    ]
    got, want = torch.cat([got[:, :, kept] for got, _ in cases]), torch.cat([want for _, want in cases])
    check_gradients(got, want, [tensors["x"], tensors["y"]])


def assert_neighbours(x, y, k, labels, device, **options):
    """The data is of small integers, so the distances are exact, and ties abound."""
    got = Vi(x.to(device)).sqdist(Vj(y.to(device))).Kmin_argKmin(k, 1, labels=labels, **options)
    exact = masked(Dense(x[:, None]).sqdist(y[None]), (labels[0][:, None] == labels[1])[..., None], torch.inf)
    values, order = (t[:, :k] for t in exact[..., 0].sort(stable=True))
    assert torch.equal(got[0].cpu().double(), values)
    assert torch.equal(got[1].cpu(), order.masked_fill(values.isinf(), -1))


@pytest.mark.parametrize("k", [1, 20, 70])
@pytest.mark.quick
def test_neighbours_are_numbered_as_given(engine, k):
    x, y = torch.randint(-2, 3, (200, 19)).float(), torch.randint(-2, 3, (3000, 19)).float()
    assert_neighbours(x, y, k, labels_of(200, 3000, False)[0], engine.device, engine=engine.name)


@pytest.mark.parametrize("features", [3, 64])
@pytest.mark.parametrize("sizes", [(100, 1, 30), (4, 300, 500)])
def test_many_small_groups_and_a_few_large_ones(device, features, sizes):
    labels = molecules(*sizes)
    labels = labels[torch.randperm(len(labels))]
    x = torch.randint(-3, 4, (len(labels), features)).float()
    assert_neighbours(x, x, 20, (labels, labels), device)
    x = (x / features**0.5).requires_grad_()
    got = (-Vi(x.to(device)).sqdist(Vj(x.to(device))) / 8).exp().sum(1, labels=labels.to(device))
    squares = x.double().square().sum(1)
    want = ((2 * x.double() @ x.double().T - squares - squares[:, None]) / 8).exp() * (labels[:, None] == labels)
    check_gradients(got, want.sum(1, keepdim=True), [x])


def test_a_large_group_among_single_points_skips(device):
    labels = torch.cat([torch.zeros(40_000), 1 + torch.arange(5000)]).long()[torch.randperm(45_000)].to(device)
    x = torch.rand(45_000, 2, device=device)
    square, large = Vi(x).sqdist(Vj(x)), (labels == 0).nonzero()[:, 0]
    assert square.explain("argKmin", K=3, labels=labels).can_skip
    got = square.argKmin(3, 1, labels=labels)
    assert torch.equal(got[large], large[Vi(x[large]).sqdist(Vj(x[large])).argKmin(3, 1)])
    assert got[labels > 0].tolist() == [[row, -1, -1] for row in (labels > 0).nonzero()[:, 0].tolist()]


def test_indices_in_a_formula_are_the_users(device):
    labels = torch.tensor([2, 0, 2, 0, 2], device=device)
    others = (row_index(5) != column_index(5)) * column_index() * Vi(torch.ones(5, 1, device=device))
    assert others.sum(1, labels=labels).flatten().tolist() == [6, 3, 4, 1, 2]


@pytest.mark.parametrize("preconditioner", [None, "pivoted_cholesky"])
def test_solve(device, preconditioner):
    labels = molecules(9)
    labels = labels[torch.randperm(len(labels))]
    x, b = torch.rand(len(labels), 3, dtype=torch.float64, requires_grad=True), torch.rand(len(labels), 2).double()
    kernel = (-Vi(x.to(device)).sqdist(Vj(x.to(device)))).exp()
    got = kernel.solve(Vi(b.to(device)), alpha=0.1, eps=1e-12, labels=labels, preconditioner=preconditioner)
    matrix = (-(x[:, None] - x).square().sum(2)).exp() * (labels[:, None] == labels)
    check_gradients(got, torch.linalg.solve(matrix + 0.1 * torch.eye(len(x)).double(), b), [x])


def counts(labels, rows=4, columns=4, **options):
    return (Vi(torch.ones(rows, 1)) * Vj(torch.ones(columns, 1))).sum(1, labels=labels, **options).flatten().tolist()


@pytest.mark.parametrize(
    "labels",
    [
        [5, 1, 5, 5],
        np.array([5, 5, 1, 5], np.uint8)[::-1],
        torch.tensor([[5], [1], [5], [5]], dtype=torch.int8),
        [[5, 1, 5, 5], torch.tensor([1, 5, 5, 5], dtype=torch.int32)],
        list(torch.tensor([5, 1, 5, 5])),
    ],
)
def test_labels_as_users_have_them(labels):
    assert counts(labels) == [3, 1, 3, 3]


def test_no_labels_and_no_points():
    assert counts(None) == counts((None, None)) == [4] * 4
    assert counts([0, 1], 2, 2) == [1, 1]
    assert (counts(([], [1, 2]), 0, 2), counts(([1, 2], []), 2, 0)) == ([], [0, 0])
    routine = Genred("x * y", ["x = Vi(1)", "y = Vj(1)"], axis=0)
    assert routine(torch.ones(3, 1), torch.ones(2, 1), labels=([1, 1, 0], [0, 1])).flatten().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("labels", "error", "words"),
    [
        (torch.zeros(4), TypeError, "labels must be integers, not torch.float32"),
        (["a", "b", "a", "b"], TypeError, "labels must be integers"),
        (([0] * 4, [True] * 5), TypeError, r"labels of the columns \(j\) must be integers"),
        (([0] * 4, None), TypeError, r"labels of the columns \(j\) must be integers, not None"),
        ([0] * 4, ValueError, r"shape \(4,\), and there are 5 columns.*row_labels, column_labels"),
        (([0] * 3, [0] * 5), ValueError, r"labels of the rows \(i\) have the shape \(3,\), and there are 4"),
        (torch.zeros(2, 4).long(), ValueError, r"labels have the shape \(2, 4\)"),
    ],
)
def test_bad_labels(labels, error, words):
    with pytest.raises(error, match=words):
        counts(labels, 4, 5)


@pytest.mark.parametrize("options", [{"memory": 1e9}, {"ranges": [[[0, 4]], [1], [[0, 4]]] * 2}])
def test_what_labels_do_not_go_with(options):
    with pytest.raises(ValueError, match="not go with"):
        counts([0] * 4, **options)


def test_a_later_edit_of_the_labels_changes_no_gradient():
    y, labels = torch.ones(3, 1, requires_grad=True), torch.tensor([0, 0, 1])
    result = (Vi(torch.ones(2, 1)) * Vj(y)).sum(1, labels=(torch.tensor([0, 0]), labels))
    labels.zero_()
    assert torch.autograd.grad(result.sum(), y)[0].flatten().tolist() == [2, 2, 0]


def test_compiled_and_transformed(device):
    x, labels = torch.randn(30, 2, device=device), torch.randint(4, (30,), device=device)

    def energy(x, labels):
        return (-LazyTensor(x[:, None]).sqdist(LazyTensor(x[None]))).exp().mean(1, labels=labels).square().sum()

    leaf, mask = x.double().requires_grad_(), labels[:, None] == labels
    kernel = (-(leaf[:, None] - leaf).square().sum(2)).exp() * mask
    want = torch.autograd.grad((kernel.sum(1) / mask.sum(1)).square().sum(), leaf)[0].cpu()
    assert_matches(torch.func.grad(energy)(x, labels), want, 1e-5)
    compiled = torch.compile(energy, fullgraph=True, backend="aot_eager")
    assert_matches(torch.autograd.grad(compiled(x.requires_grad_(), labels), x)[0], want, 1e-5)


def test_the_work_follows_the_groups(monkeypatch):
    """100,000 groups, whose mask over all the pairs of groups would take 10 GB."""
    labels, seen, run = torch.arange(200_000) % 100_000, [], dispatch._run
    monkeypatch.setattr(dispatch, "_run", lambda *given: seen.append(given[1].csr().sizes.pairs) or run(*given))
    assert (counts(labels, 200_000, 200_000), seen) == ([2] * 200_000, [400_000])


def test_ranges_of_a_ragged_batch_equal_its_labels(device):
    labels = molecules(50).to(device)
    blocks, x = cluster.cluster_ranges(labels), torch.rand(len(labels), 2, device=device)
    half = blocks, torch.arange(1, 51, device=device), blocks
    square = Vi(x).sqdist(Vj(x))
    for axis in (0, 1):
        assert torch.equal(square.sum(axis, ranges=(*half, *half)), square.sum(axis, labels=labels))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("option", ["labels", "ranges"])
@pytest.mark.parametrize("columns", [5, 8])
def test_rmatvec_is_the_adjoint_under_the_same_pattern(device, columns, option, dtype):
    x, y, v = (torch.rand(count, 1, dtype=dtype, device=device) for count in (5, columns, 5))
    labels = (torch.arange(5) >= 3).long(), (torch.arange(columns) >= 1).long()
    blocks = torch.tensor([[0, 3], [3, 5]]), torch.tensor([[0, 1], [1, columns]])
    pattern = labels if option == "labels" else cluster.from_matrix(*blocks, torch.eye(2).bool())
    dense = (x + y.T) * (labels[0][:, None] == labels[1]).to(device)
    torch.testing.assert_close((Vi(x) + Vj(y)).rmatvec(v, **{option: pattern}), dense.mH @ v)
