"""Shapes, dtypes, protocols and errors of the public interface."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import redux
from redux import LazyTensor, Pm, Vi, Vj

from ..conftest import needs_gpu
from ..support.dense import Dense, assert_matches

X, Y = torch.linspace(0, 1, 12).view(4, 3), torch.linspace(1, 2, 15).view(5, 3)


def square():
    return Vi(X).sqdist(Vj(Y))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: LazyTensor(X[:, None]), (4, 1, 3)),
        (lambda: LazyTensor(Y[None]), (1, 5, 3)),
        (lambda: LazyTensor(torch.ones(2, 6, 1, 1, 3)), (2, 6, 1, 1, 3)),
        (lambda: Pm(torch.tensor(2.0)), (1, 1)),
        (lambda: Pm([1.0, 2]), (1, 1, 2)),
        (lambda: Vi(2), (1, 1)),
        (lambda: Vi(X) - Vj(Y), (4, 5, 3)),
        (lambda: square(), (4, 5)),
        (lambda: square().T, (5, 4)),
        (lambda: (Vi(X) - Vj(Y))[:, :, 1:], (4, 5, 2)),
        (lambda: Vi(X)[2], (4, 1)),
        (lambda: torch.ones(3) * square(), (4, 5, 3)),
        (lambda: torch.ones(3) | Vi(X), (4, 1)),
        (lambda: np.float32(2) * square() + np.int64(3), (4, 5)),
        (lambda: LazyTensor(torch.ones(2, 1, 4, 1, 3)) + torch.ones(6, 1, 5, 1), (2, 6, 4, 5, 3)),
    ],
)
def test_shapes(make, shape):
    assert make().shape == shape


def test_attributes():
    f = LazyTensor(torch.ones(2, 4, 1, 3, dtype=torch.float64)) | Vj(Y)
    assert (f._shape, f.dim(), f.ndim, f.dtype) == ((2, 4, 5, 1), 4, 1, "float64")
    assert (f.batchdims, f.nbatchdims, f.ni, f.nj) == ((2,), 1, 4, 5)
    assert (Pm(1.0).dtype, Vi(X).nj, Vi(X).batchdims) == (None, None, None)
    assert repr(square()) == "LazyTensor(sum((x0_i - y1_j)^2), shape=(4, 5))"


def test_shapes_of_results():
    vector = Vi(X) - Vj(Y)
    assert square().sum(dim=0).shape == (5, 1)
    assert vector.min(axis=1).shape == (4, 3)
    assert vector.Kmin(2, dim=1).shape == (4, 2, 3)
    assert square().argKmin(K=1, dim=1).shape == (4, 1)
    assert (square() @ torch.ones(5)).shape == (4,)
    assert Vi(X).sum(0).shape == (1, 3)
    assert torch.equal(Vi(X).sum(1), X)
    assert Pm(2).sum(0)().tolist() == [[2]]


def test_weights_follow_the_reduced_axis():
    want = Dense(X[:, None]).sqdist(Y[None]).sumsoftmaxweight(Dense(X[:, None] * Y), 0)
    assert_matches(square().sumsoftmaxweight(Vi(X) * Vj(Y), dim=0), want, 1e-6)


def test_a_formula_and_its_transpose_combine():
    k = Vi(X).sqdist(Vj(2 * X))
    matrix = Dense(X[:, None]).sqdist(2 * X[None]).array
    assert_matches((k * k.T + k).sum(1), (matrix * matrix.transpose(0, 1) + matrix).sum(1), 1e-6)


def test_integers_0_and_1_simplify():
    k = square()
    assert all(same is k for same in (k + 0, 0 + k, k - 0, k * 1, 1 * k, k / 1))
    assert [(zeros.formula, zeros.shape) for zeros in (k * 0, 0 * k, 0 / k)] == [("0", k.shape)] * 3


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: LazyTensor(X), ValueError, r"\(4, 3\) could be indexed by i or by j"),
        (lambda: LazyTensor(torch.ones(4, 5, 3)), ValueError, r"\(4, 5, 3\) varies with both"),
        (lambda: Vi(X[:, None]), ValueError, "for 2-D tensors"),
        (lambda: Vi(X[None]), ValueError, r"for batches .* LazyTensor\(x\[:, :, None\]\)"),
        (lambda: Vi(X[0]), ValueError, r"\(3,\) is a parameter"),
        (lambda: LazyTensor(X, axis=3), ValueError, "not 3"),
        (lambda: Vi(X[:, :0]), ValueError, "no features"),
        (lambda: Vi(X.numpy()), TypeError, "ndarray"),
        (lambda: Vi(X).clamp(0, 1j), TypeError, "real operands"),
        (lambda: Vi(X) + Vi(Y), ValueError, r"\(4, 1, 3\) and \(5, 1, 3\).*4 and 5 rows"),
        (lambda: Vj(X) + Vj(Y[:1]), ValueError, "4 and 1 columns"),
        (lambda: Vi(X) + Vj(Y[:, :2]), ValueError, "sizes 3 and 2"),
        (lambda: Vi(X) | Vj(Y[:, :1]), ValueError, "got 3 and 1"),
        (lambda: LazyTensor(torch.ones(2, 4, 1, 3)) + torch.ones(3, 1, 5, 3), ValueError, r"\(2,\) and \(3,\)"),
        (lambda: Vi(X) + Vj(Y.to("meta")), ValueError, "cpu with data on meta"),
        (lambda: Vi(X).weightedsqnorm(torch.ones(4)), ValueError, "1, 3 or 9, not 4"),
        (lambda: Vi(X)[3], ValueError, "3:4 are not within the 0:3"),
        (lambda: Vi(X)[-1], ValueError, "not within"),
        (lambda: Vi(X)[::2], ValueError, "no step"),
        (lambda: Vi(X)[0, :], ValueError, "takes 3 keys"),
        (lambda: Vi(X).norm(0), ValueError, "last axis"),
        (lambda: square() @ torch.ones(4, 2), ValueError, r"\(4, 5\) does not go with v of shape \(4, 2\)"),
        (lambda: square() @ torch.ones(1), ValueError, "does not go with"),
        (lambda: Vi(X) @ torch.ones(1), ValueError, "one number per pair"),
        (lambda: square().sum(-2), ValueError, r"axis 0 \(i\) or 1 \(j\), not -2"),
        (lambda: square().logsumexp(), ValueError, "not None"),
        (lambda: square().sum(axis=0, dim=1), ValueError, "0 and 1"),
        (lambda: square().sum(-1, engine="torch"), ValueError, "only a reduction over i or j"),
        (lambda: square().sum(1, keepdim=True), TypeError, "no option 'keepdim'"),
        (lambda: square().sum(1, engine="gpu"), ValueError, "unknown engine 'gpu'.*'mma'"),
        (lambda: square().sum(1, precision="fp8"), ValueError, "unknown precision 'fp8'.*'3xtf32'"),
        (lambda: redux.precision("half"), ValueError, "unknown precision 'half'"),
        (lambda: square().sum(1, engine="mma"), ValueError, "needs an NVIDIA GPU.*cpu"),
        (lambda: square().min(1, nan="skip"), ValueError, "'omit'"),
        (lambda: square().argKmin(-1, 1), ValueError, "not -1"),
        (lambda: Vi(X).sumsoftmaxweight(Vj(Y), 1), ValueError, "one score per pair"),
        (lambda: Vi(X).logsumexp(1, weight=Vj(Y[:, :2])), ValueError, "size 3.*size 2"),
        (lambda: bool(square()), TypeError, "reduce it"),
        (lambda: setattr(square(), "ranges", ()), ValueError, "ranges is a tuple"),
    ],
)
def test_errors_name_what_is_wrong(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


@needs_gpu
def test_errors_on_a_gpu():
    with pytest.raises(ValueError, match="cuda:0 with data on cpu"):
        Vi(X.cuda()) - Vj(Y)
    with pytest.raises(ValueError, match=r"precision='tf32'.*engine='direct'"):
        Vi(X.cuda()).sqdist(Vj(Y.cuda())).sum(1, engine="direct", precision="tf32")


def test_work_on_the_cpu_never_imports_cupy():
    script = """
import sys, torch, redux
(redux.Vi(torch.ones(2, 9)) | redux.Vj(torch.ones(3, 9))).sum(1, backend="CPU")
print("cupy" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
