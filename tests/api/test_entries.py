"""Dense entries, selections, index variables, and the mean and product reductions."""

import pytest
import torch

from redux import LazyTensor, Vi, Vj, column_index, row_index
from redux.ops import entries

from ..support.dense import Dense, assert_matches
from ..support.table import FORMULAS, data, lazy
from ..support.table import dense as exact


def both(name="gauss", device="cpu"):
    tensors = data(6, 8, 5, torch.float64, (2, 1), (3,))
    return lazy(FORMULAS[name], tensors, device), exact(FORMULAS[name], tensors).array, [tensors["x"], tensors["y"]]


def check(got, want, leaves, tolerance=1e-12):
    assert_matches(got, want, tolerance)
    probe = torch.randn(want.shape)
    got, want = (torch.autograd.grad((r.cpu() * probe).sum(), leaves, retain_graph=True) for r in (got, want))
    assert_matches(got, tuple(gradient.double() for gradient in want), 10 * tolerance)


@pytest.mark.parametrize("name", ["gauss", "wide-difference", "rows-only"])
def test_entries_and_their_gradients(monkeypatch, device, name):
    monkeypatch.setattr(entries, "_CPU_VALUES", 1000)
    formula, want, leaves = both(name, device)
    assert formula.to_dense().shape == formula.shape
    check(formula.to_dense(), want.squeeze(-1), leaves)
    check(formula.diagonal(), want.diagonal(0, 2, 3).mT.squeeze(-1), leaves)


def test_entries_of_small_formulas():
    x = torch.rand(3, 2).half()
    assert torch.equal(Vi(x).to_dense(), x[:, None])
    assert (Vi(x[:0]) | Vj(x)).to_dense().shape == (0, 3)
    assert (Vi(x) | Vj(x[:0])).diagonal().shape == (0,)
    assert (row_index(2) * 10 + column_index(3)).to_dense().tolist() == [[0, 1, 2], [10, 11, 12]]


def test_what_cannot_fit_is_refused(device):
    x = torch.zeros(10**6, 1, device=device)
    with pytest.raises(MemoryError, match=r"\(1000000, 1000000, 1\) takes 4,000.0 GB"):
        (Vi(x) * Vj(x)).to_dense()


@pytest.mark.parametrize(
    ("key", "numbers"),
    [
        (slice(1, None), [1]),
        (-1, [1]),
        ([1, 0, 1], [1, 0, 1]),
        (slice(None, None, -1), [1, 0]),
        (torch.tensor([False, True]), [1]),
        ([], []),
    ],
)
@pytest.mark.parametrize("axis", range(4))
def test_selections_keep_their_axes(device, axis, key, numbers):
    formula, want, leaves = both(device=device)
    first = [slice(None)] * axis
    selected = formula[(*first, slice(2), ...)][(*first, key, ...)]
    check(selected.sum(3), want.index_select(axis, torch.tensor(numbers).long()).sum(3), leaves)


def test_rows_and_columns_select_on_their_own():
    formula, want, _ = both("wide-difference")
    assert_matches(formula[:, :, [0, 5], 2:5, 1].to_dense(), want[:, :, [0, 5], 2:5, 1], 1e-12)
    assert (row_index(5) * 10 + column_index(5))[[4, 2], 1:][1:, ::2].to_dense().tolist() == [[21, 23]]


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda k: k[[4], :], IndexError, "index 4 is outside axis 0, which has the size 4"),
        (lambda k: k[0.5, :], ValueError, "takes a slice"),
        (lambda k: k[torch.ones(3, dtype=torch.bool), :], ValueError, "a mask of 4"),
        (lambda k: (k * Vi(0, 1))[:2, :], ValueError, "placeholder"),
        (lambda k: Vi(torch.ones(4, 1))[:, :2], ValueError, "varies along axis 1"),
        (lambda k: (Vi(torch.ones(4, 1)) * column_index()).sum(1), ValueError, r"column_index\(\) counts"),
        (lambda k: k * row_index(3), ValueError, "4 and 3 rows"),
    ],
)
def test_errors(call, kind, words):
    with pytest.raises(kind, match=words):
        call(Vi(torch.ones(4, 2)) | Vj(torch.ones(5, 2)))


def test_causal_attention_and_leave_one_out(engine):
    leaves = [(torch.randn(150, width) / 3).requires_grad_() for width in (19, 19, 12)]
    q, k, v = (leaf.to(engine.device) for leaf in leaves)
    scores = torch.where(row_index() >= column_index(), Vi(q) | Vj(k), -torch.inf)
    want = torch.nn.functional.scaled_dot_product_attention(
        *(t.double()[None] for t in leaves), is_causal=True, scale=1
    )
    check(scores.sumsoftmaxweight(Vj(v), 1, engine=engine.name), want[0], leaves, 1e-5)
    others = Vi(q).sqdist(Vj(q)).where(row_index() != column_index(), torch.inf)
    distances = Dense(leaves[0][:, None]).sqdist(leaves[0][None]) + torch.full((150,), torch.inf).diag()[..., None]
    assert_matches(others.argKmin(3, 1, engine=engine.name), distances.argKmin(3, 1), 0)


def test_indices_beyond_float32(device):
    columns = 2**24 + 3
    wanted = Vi(torch.tensor([[1.0], [2.0]], device=device)) + 2**24
    assert (column_index(columns) == wanted).sum(1).tolist() == [[1], [1]]
    last = (column_index(columns) == wanted)[:, -3:]
    assert (last.to_dense().dtype, last.to_dense().tolist()) == (torch.float32, [[0, 1, 0], [0, 0, 1]])


@pytest.mark.parametrize("axis", [0, 1])
def test_mean_and_prod(engine, axis):
    leaves = [(torch.randn(count, 19) / 4).requires_grad_() for count in (40, 70)]
    x, y = (leaf.to(engine.device) for leaf in leaves)
    formula, want = (Vi(x) | Vj(y)) * 2 + 1, 2 * (leaves[0].double() @ leaves[1].double().T)[..., None] + 1
    check(formula.mean(axis, engine=engine.name), want.mean(axis), leaves, 1e-5)
    if engine.name == "wgmma":
        with pytest.raises(ValueError, match="no float64 instruction"):
            formula.prod(axis, engine=engine.name)
    else:
        check(formula.prod(axis, engine=engine.name), want.prod(axis), leaves, 1e-5)


def test_products_with_zeros_and_of_nothing(device):
    factors = torch.tensor([[2.0, 0, 0, -2], [-3, 5, 0, -2], [4, -2, 3, torch.inf]], device=device, requires_grad=True)
    got = LazyTensor(factors[None]).prod(1)[0]
    assert got.tolist() == [-24, 0, 0, torch.inf]
    (gradient,) = torch.autograd.grad(got[:3].sum(), factors)
    assert gradient[:, :3].tolist() == [[-12, -10, 0], [8, 0, 0], [-6, 0, 0]]
    assert Vj(factors[:0]).prod(1).tolist() == [[1] * 4]
