"""What users' tensors and formulas may be like, on every engine: dtypes, layouts, edits, copies and wrong shapes."""

import copy
import pickle

import numpy as np
import pytest
import torch

import redux
from redux import Genred, LazyTensor, Vi, Vj

from ..support.dense import Dense, assert_matches

X, Y = (1 + torch.rand(count, 16, generator=torch.Generator().manual_seed(count)) for count in (4, 5))


@pytest.mark.parametrize(
    ("x", "y", "dtype"),
    [
        (X, Y.double(), torch.float64),
        (X.half(), Y.bfloat16(), torch.float32),
        (X.bfloat16(), Y.bfloat16(), torch.bfloat16),
        (X.half(), Y.long(), torch.float16),
        ((10 * X).int(), Y > 1.5, torch.float32),
    ],
)
def test_dtypes_promote(engine, x, y, dtype):
    square, want = Vi(x.to(engine.device)).sqdist(Vj(y.to(engine.device))), Dense(x[:, None]).sqdist(y[None])
    for name in ["min", "sum"][: 2 - ((engine.name, dtype) == ("wgmma", torch.float64))]:
        result = getattr(square, name)(1, engine=engine.name)
        assert result.dtype == dtype
        assert_matches(result, getattr(want, name)(1), 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    "scalar", [np.float64(2.5), np.float32(2.5), np.int64(40), torch.tensor(2.5).double()], ids=repr
)
def test_scalars_do_not_promote(engine, scalar):
    x = torch.nn.Parameter(X.to(engine.device))
    result = (scalar * Vi(x).sqdist(Vj(Y.to(engine.device)))).sum(1, engine=engine.name)
    assert (type(result), result.dtype, result.requires_grad) == (torch.Tensor, torch.float32, True)
    assert_matches(result, Dense(X[:, None]).sqdist(Y[None]).sum(1) * float(scalar), 1e-6)


@pytest.mark.filterwarnings("error")
def test_layouts_do_not_matter(engine, capfd):
    base = torch.randn(41 * 32 + 1, device=engine.device)
    y, waves = torch.randn(30, 16, device=engine.device), torch.view_as_complex(base[:-1].view(41, 16, 2))
    for x in (
        base[1:].view(-1, 16),
        base[:-1].view(41, 32)[:, ::2],
        base[:640].view(16, 40).T,
        base[:16].expand(9, 16),
        waves.conj().imag,
        waves[:, :8].conj(),
    ):
        lazy = [LazyTensor(v, 0) for v in (x, x.clone().contiguous())]
        lazy = [f.real.concat(f.imag) if f.is_complex else f for f in lazy]
        torch.testing.assert_close(*((f.sqdist(Vj(y)) + (f | Vj(y))).sum(1, engine=engine.name) for f in lazy))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["sum", "logsumexp"])
def test_data_is_read_when_reducing(engine, name):
    x = X.to(engine.device, copy=True).requires_grad_()
    f = Vi(x).sqdist(Vj(Y.to(engine.device)))
    with torch.no_grad():
        x += 1
    result = getattr(f, name)(1, engine=engine.name)
    assert_matches(result, getattr(Dense(X[:, None] + 1).sqdist(Y[None]), name)(1), 1e-6)
    with torch.no_grad():
        x += 1
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()


def test_deep_formulas_and_their_copies(engine):
    f, want = Vi(X.to(engine.device)).sqdist(Vj(Y.to(engine.device))), Dense(X[:, None]).sqdist(Y[None])
    for _ in range(1000):
        f, want = f.sin(), want.sin()
    shared, shared_want = Vi(X.to(engine.device)) | Vj(Y.to(engine.device)), Dense(X[:, None]) | Y[None]
    for _ in range(30):
        shared, shared_want = shared.sin() + shared.cos(), shared_want.sin() + shared_want.cos()
    for formula, exact in ((f, want), (shared, shared_want)):
        for duplicate in (formula, copy.deepcopy(formula), pickle.loads(pickle.dumps(formula))):
            assert_matches(duplicate.sum(1, engine=engine.name), exact.sum(1), 1e-5)


def test_wrong_shapes_name_both_sides(engine):
    x, y, options = X.to(engine.device), Y.to(engine.device), {"engine": engine.name}
    kernel = Vi(x) | Vj(y)
    with pytest.raises(ValueError, match=r"\(b\) is declared with the shape \(points, 1\), and was given \(5, 2\)"):
        Genred("(x | y) * b", ["x = Vi(16)", "y = Vj(16)", "b = Vj(1)"], axis=1, **options)(x, y, y[:, :2])
    with pytest.raises(ValueError, match=r"K of shape \(4, 5\) does not go with v of shape \(4, 16\)"):
        kernel.matvec(x, **options)
    with pytest.raises(ValueError, match=f"data on {x.device} with data on meta"):
        kernel.matvec(y.to("meta"), **options)
    with pytest.raises(TypeError, match=r"reduce it, as in K\.sum\(1\), or call to_dense"):
        bool(kernel)
    assert_matches(kernel.matvec(y, **options), X.double() @ Y.double().T @ Y.double(), 1e-6)


class Two:
    def __index__(self):
        return 2


@pytest.mark.parametrize("two", [Two(), torch.tensor(2), np.int64(2), np.array(2)], ids=lambda two: type(two).__name__)
def test_anything_with_an_index_is_a_count(two):
    x = torch.randn(2, 5, 3)
    square = LazyTensor(x[:, :, None]).sqdist(x[:, None])
    for call in (
        lambda n: square.argKmin(n, n),
        lambda n: square.topk(n, n).indices,
        lambda n: square.reduction("KMin", opt_arg=n, dim=n),
        lambda n: redux.knn(x, x, n).indices,
        lambda n: (Vi(x[0])[n] + Vi(x[0])[:n] + Vi(x[0]).extract(0, n) + redux.column_index(n).one_hot(n)).sum(1),
        lambda n: square[:, n, :n].sum(n),
        lambda n: (Vi(0, n) + LazyTensor(x[0, 0, :2], n)).sum(1)(x[0, :, :2]),
        lambda n: square.exp().solve(x * 0, max_iter=n, rank=n),
    ):
        assert torch.equal(call(two), call(2))


def test_a_product_with_zero_is_a_formula():
    x = torch.tensor([[0.0, 1], [2, torch.inf]], requires_grad=True)
    difference = Vi(x) - Vj(x[:1].expand(3, 2))
    for zeros in (difference * 0, 0 * difference, 0 / difference):
        assert zeros.shape == (2, 3, 2)
        assert zeros.exp().sum(1).tolist() == [[3, 3], [3, 3]]
    assert not torch.autograd.grad(zeros.sum(1).sum(), x)[0].any()
    assert torch.equal(sum([difference, difference * 0, difference]).sum(1), 2 * difference.sum(1))


def test_the_keywords_of_pykeops():
    x, w = torch.randn(4, 2), torch.rand(4, 1)
    square = ((Vi(x) - Vj(x)) ** 2).sum(-1, keepdim=True)
    assert torch.equal(square.logsumexp(axis=1, other=Vj(w)), square.logsumexp(1, weight=Vj(w)))
    assert torch.equal(square.sumsoftmaxweight(other=Vj(w), axis=1), square.sumsoftmaxweight(Vj(w), 1))
    with pytest.raises(ValueError, match="weight and other are one argument"):
        square.logsumexp(1, weight=Vj(w), other=Vj(w))


def test_the_routine_of_a_deferred_reduction():
    x, y, scale = torch.randn(4, 2), torch.randn(2, 1, 5, 2), torch.tensor(3.0)
    deferred = ((Vi(0, 2) | LazyTensor(y)) * scale / 2.0).sum(2)
    assert [tuple(each.shape) for each in deferred.variables] == [(2, 5, 2), ()]
    assert torch.equal(deferred.callfun(x, *deferred.variables), deferred(x))
    assert torch.allclose(deferred.callfun(x, y[:, 0, :3], scale), 1.5 * (x @ y[:, 0, :3].mT).sum(2, keepdim=True))
