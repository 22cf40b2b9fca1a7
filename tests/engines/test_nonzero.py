"""Pairs as a result: `nonzero` and `to_sparse_csr`, on every engine."""

from unittest import mock

import numpy as np
import pytest
import torch

import redux.numpy
from redux import LazyTensor, Vi, Vj, column_index, row_index
from redux.ops import nonzero, sparse
from redux.runtime import listing, slabs

from ..conftest import needs_gpu
from ..support.dense import assert_matches
from .test_labels import labels_of, molecules
from .test_ranges import check_gradients, pattern

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")


def grid_points(count, features, side=3):
    """Small integers, so that distances are exact in any order, and many lie on a boundary."""
    return torch.randint(-side, side + 1, (count, features)).float()


def squares(x, y):
    x, y = x.double(), y.double()
    return x.square().sum(-1)[..., None] + y.square().sum(-1)[..., None, :] - 2 * x @ y.mT


def assert_lists(got, keep, values):
    """`got` is a sparse CSR tensor."""
    assert torch.equal(got.crow_indices().cpu().diff(), keep.sum(1))
    assert torch.equal(got.col_indices().cpu(), keep.nonzero()[:, 1])
    assert torch.equal(got.values().cpu().double(), values[keep])


MASKS = {
    "at-most": lambda square, limit, i, j: square <= limit,
    "above": lambda square, limit, i, j: square > 2.5 * limit,
    "and": lambda square, limit, i, j: (square < limit) & (i != j),
    "or": lambda square, limit, i, j: (square == limit) | (i == j),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.quick
def test_pairs_and_values(engine, name):
    """The limits leave some rows no pair, and some nearly all."""
    x, y, limits = grid_points(300, 19), grid_points(700, 19), (torch.rand(300, 1) ** 3 * 250).floor()
    square, exact = Vi(x.to(engine.device)).sqdist(Vj(y.to(engine.device))), squares(x, y)
    mask = MASKS[name](square, Vi(limits.to(engine.device)), row_index(), column_index())
    keep = MASKS[name](exact, limits, torch.arange(300)[:, None], torch.arange(700))
    assert_lists(square.to_sparse_csr(mask, engine=engine.name), keep, exact)


def test_nonzero_with_batches_is_torchs(engine):
    x, y = grid_points(2 * 40, 19).view(2, 1, 40, 19), grid_points(3 * 90, 19).view(3, 90, 19)
    mask = LazyTensor(x[..., None, :].to(engine.device)).sqdist(LazyTensor(y[None, :, None].to(engine.device))) < 120
    want = (squares(x, y) < 120).nonzero()
    got = mask.nonzero(engine=engine.name)
    assert (got.dtype, got.device.type) == (torch.int64, engine.device)
    assert torch.equal(got.cpu(), want)
    assert torch.equal(torch.stack(mask.nonzero(as_tuple=True, engine=engine.name), 1).cpu(), want)


@pytest.mark.parametrize("kind", ["labels", "ranges"])
def test_within_a_pattern(engine, kind):
    x, y = grid_points(300, 19), grid_points(700, 19)
    given, kept = labels_of(300, 700, False) if kind == "labels" else pattern(300, 700, engine.device)
    square, exact = Vi(x.to(engine.device)).sqdist(Vj(y.to(engine.device))), squares(x, y)
    limits = (torch.rand(300, 1) * 200).floor()
    got = square.to_sparse_csr(square <= Vi(limits.to(engine.device)), engine=engine.name, **{kind: given})
    assert_lists(got, (exact <= limits) & kept[..., 0], exact)


@pytest.fixture
def walks():
    """For each list, whether a walk made it."""
    seen, fill = [], listing._fill
    with mock.patch.object(listing, "_fill", lambda found, *rest: seen.append(bool(found.sort)) or fill(found, *rest)):
        yield seen


@pytest.mark.parametrize("case", ["plain", "float64", "labels", "long rows"])
def test_a_walk_lists_the_same_pairs(device, walks, case):
    count = 100_000 if device == "cuda" else 15_000
    x = grid_points(count, 2, 300).to(device, torch.float64 if case == "float64" else torch.float32)
    x[::97], x[5], x[6] = x[0].clone(), torch.nan, torch.inf
    limits = torch.randint(200, (count, 1), device=device).to(x.dtype)
    limits[1] = 10**6 if case == "long rows" else 0
    options = {"labels": (torch.rand(count) < 0.1).long()} if case == "labels" else {}
    square = Vi(x).sqdist(Vj(x))
    got, unskipped = (square.to_sparse_csr(square <= Vi(limits), skip=skip, **options) for skip in (True, False))
    assert walks == [True, False]
    for part in (torch.Tensor.crow_indices, torch.Tensor.col_indices, torch.Tensor.values):
        assert torch.equal(part(got), part(unskipped))
    exact = (x[:50, None].double() - x).square().sum(2).cpu()
    keep = (exact <= limits[:50].cpu()) & (options["labels"][:50, None] == options["labels"] if options else True)
    assert torch.equal(got.col_indices()[: keep.sum()].cpu(), keep.nonzero()[:, 1])
    assert torch.equal(got.values()[: keep.sum()].cpu().double(), exact[keep])


def test_a_thresholded_plan_skips(device, walks):
    count = 100_000 if device == "cuda" else 15_000
    x, y, f = torch.rand(count, 2, device=device), torch.rand(count, 2, device=device), torch.rand(count, 1).to(device)
    plan = (Vi(f) + Vj(f) - Vi(x).sqdist(Vj(y)) / 1e-5).exp()
    got = plan.to_sparse_csr(plan > 1e-6)
    assert walks == [True]
    assert torch.equal(got.crow_indices().diff(), (plan > 1e-6).sum(1)[:, 0].long())
    assert got.values().min() > 1e-6
    assert ((got @ torch.ones_like(f) - plan.sum(1)).abs() <= 1e-4).all()


@needs_gpu
def test_clusters_of_long_points_are_listed_by_tensor_cores(walks):
    centres = 50 * grid_points(8, 64)
    x = (centres[torch.randint(8, (60_000,))] + grid_points(60_000, 64, 1)).cuda()
    square = Vi(x).sqdist(Vj(x))
    got, exact = square.to_sparse_csr((square <= 55) & (row_index() != column_index())), squares(x[:2000], x)
    keep = (exact <= 55).fill_diagonal_(False)
    assert walks == []
    assert torch.equal(got.crow_indices()[:2001].diff(), keep.sum(1))
    assert torch.equal(got.col_indices()[: keep.sum()], keep.nonzero()[:, 1])
    assert torch.equal(got.values()[: keep.sum()].double(), exact[keep])


def test_few_rows_and_many_small_groups(device):
    x, labels = grid_points(60_000, 3, 9), molecules(300)
    square, exact = Vi(x[:3].to(device)).sqdist(Vj(x.to(device))), squares(x[:3], x)
    assert_lists(square.to_sparse_csr(square < 40), exact < 40, exact)
    x = x[: len(labels)]
    square, exact = Vi(x.to(device)).sqdist(Vj(x.to(device))), squares(x, x)
    assert_lists(square.to_sparse_csr(square < 40, labels=labels), (exact < 40) & (labels[:, None] == labels), exact)


@pytest.mark.parametrize("name", ["simd", "torch"])
def test_values_that_are_not_finite(name):
    """NaN is not 0, and passes no comparison. An infinite value that passes one ties with the pairs masked out."""
    x, y = torch.tensor([[0.0], [1.0], [torch.nan]]), torch.tensor([[0.0], [2.0], [torch.inf], [torch.inf]])
    assert torch.equal((Vi(x) * Vj(y)).nonzero(engine=name), (x * y.T).nonzero())
    total, allowed = Vi(x) + Vj(y), torch.tensor([[False], [True], [False], [True]])
    got = total.to_sparse_csr((total <= torch.inf) & (Vj(allowed) != 0), engine=name)
    assert_lists(got, (x + y.T <= torch.inf) & allowed.T, (x + y.T).double())


@pytest.mark.parametrize("in_slabs", [False, True])
@pytest.mark.parametrize("is_wide", [False, True])
def test_gradients(device, is_wide, in_slabs, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 1000 if in_slabs else slabs.SLAB_BYTES)
    leaves = x, y, scale = [t.requires_grad_() for t in (torch.rand(60, 3), torch.rand(80, 3), torch.tensor(2.0))]
    delta, exact = Vi(x.to(device)) - Vj(y.to(device)), x[:, None].double() - y
    formula, want = (delta * scale.to(device)).sin(), (exact * scale).sin()
    formula, want = (formula, want) if is_wide else (formula.sum(-1), want.sum(-1))
    mask, keep = delta.sqnorm2() < 0.2, exact.square().sum(2) < 0.2
    got = formula.to_sparse_csr(mask)
    assert got.shape == want.shape
    (once,) = torch.autograd.grad(got.values().square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(once.sum(), x)
    got, want = formula._at_nonzero(mask), want[keep]
    assert_matches(once, torch.autograd.grad(want.square().sum(), x, retain_graph=True)[0].double(), 1e-5)
    once = [torch.autograd.grad(each.square().sum(), x, create_graph=True)[0] for each in (got.values, want)]
    check_gradients(
        torch.cat([got.values.cpu().flatten(), once[0].flatten()]),
        torch.cat([want.flatten(), once[1].flatten()]),
        leaves,
    )


def test_gradients_through_sparse_operations(device):
    x, b = torch.rand(40, 2, requires_grad=True), torch.rand(40, 3)
    for use in (lambda m, b: m @ b, lambda m, b: m.to_dense() * b[:, :1]):
        kernel, exact = (-Vi(x.to(device)).sqdist(Vj(x.to(device)))).exp(), (-squares(x, x)).exp()
        got = use(kernel.to_sparse_csr(kernel > 0.9), b.to(device))
        check_gradients(got, use(exact * (exact > 0.9), b.double()), [x])


@pytest.mark.parametrize("layout", [torch.strided, torch.sparse_csr, torch.sparse_coo])
def test_a_cotangent_of_any_layout_and_pattern(layout):
    matrix, keep = torch.rand(5, 7) * (torch.rand(5, 7) < 0.5), (torch.rand(5, 7) < 0.5).to_sparse_csr()
    given = matrix if layout == torch.strided else matrix.to_sparse(layout=layout)
    assert torch.equal(sparse._entries(given, keep.crow_indices(), keep.col_indices()), matrix[keep.to_dense()])


def test_values_with_batches(device):
    x, y, shift = torch.rand(2, 9, 1, 2), torch.rand(1, 1, 11, 2), torch.rand(2, 1, 1, 1)
    leaves = [each.requires_grad_() for each in (x, y, shift)]
    formula = LazyTensor(x.to(device)) * LazyTensor(y.to(device)) + LazyTensor(shift.to(device))
    want = x.double() * y + shift
    check_gradients(formula._at_nonzero(formula[0] > 0.7).values, want[want[..., 0] > 0.7], leaves)


@pytest.mark.parametrize(("rows", "columns"), [(0, 3), (3, 0), (3, 3)])
def test_no_pairs(device, rows, columns):
    x = torch.ones(rows, 1, device=device, requires_grad=True)
    product = Vi(x) * Vj(torch.zeros(columns, 1, device=device))
    assert product.nonzero().shape == (0, 2)
    got = product.to_sparse_csr()
    assert (got.shape, got.crow_indices().tolist()) == ((rows, columns), [0] * (rows + 1))
    assert not torch.autograd.grad(got.values().sum(), x)[0].any()


def test_other_front_ends():
    x = torch.tensor([[0.0], [1.0], [5.0]])
    want = (x < x.T).nonzero()
    assert torch.equal(torch.nonzero(Vi(x) < Vj(x)), want)
    assert torch.equal(torch.compile(lambda x: (Vi(x + 1) < Vj(x + 1)).nonzero(), backend="eager")(x), want)
    got = (redux.numpy.Vi(x.numpy()) < redux.numpy.Vj(x.numpy())).nonzero(as_tuple=True)
    assert np.array_equal(np.stack(got, 1), want.numpy())
    assert_matches((Vi(x.half()) * Vj(x.half())).to_sparse_csr().values(), torch.tensor([1.0, 5, 5, 25]).double(), 0)


def test_a_result_too_large_is_refused_with_its_size(device, monkeypatch):
    monkeypatch.setattr(nonzero, "available_bytes", lambda *_: 1e9)
    ones = torch.ones(10_000, 1, device=device)
    with pytest.raises(MemoryError, match=r"100,000,000 pairs, which take 1\.2 GB.*1\.0 GB free"):
        (Vi(ones) * Vj(ones)).to_sparse_csr()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: (Vi(x) < Vj(x)).nonzero(), ValueError, "one value for each pair, and this one has 2"),
        (torch.vmap(lambda x: (Vi(x[:, None]) < Vj(x[:, None])).nonzero()), RuntimeError, "use batch axes"),
        (lambda x: (Vi(0, 2) | Vj(x)).nonzero(), ValueError, "placeholder"),
        (lambda x: (Vi(x) | Vj(x)).nonzero(memory=1e9), TypeError, "no option 'memory'"),
        (lambda x: (LazyTensor(x[:, None, None]) | Vj(x)).to_sparse_csr(), ValueError, r"batch axes \(3,\)"),
        (lambda x: (Vi(x.to("meta")) | Vj(x.to("meta"))).nonzero(), RuntimeError, "depends on the data"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call(torch.ones(3, 2))
