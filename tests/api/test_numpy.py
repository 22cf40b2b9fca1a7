"""`redux.numpy`, and SciPy's linear operators."""

import numpy as np
import pytest
import torch
from scipy.sparse.linalg import aslinearoperator, cg, eigsh

import redux
from redux.numpy import Genred, KernelSolve, LazyTensor, Pm, Vi, Vj, cluster, generic_argkmin, row_index
from redux.sklearn import KNeighborsTransformer

X, B = np.random.default_rng(0).random((30, 2)), np.random.default_rng(1).random((30, 2))
SQUARES = ((X[:, None] - X) ** 2).sum(-1)
K = np.exp(-SQUARES)


def gauss():
    return (-LazyTensor(X[:, None]).sqdist(X[None])).exp()


def close(got, want):
    assert type(got) is np.ndarray
    np.testing.assert_allclose(got, want, rtol=1e-9, strict=True)


def test_arrays_go_in_and_come_out():
    aliases, solution = ["x = Vi(2)", "y = Vj(2)", "b = Vj(2)"], np.linalg.solve(K + np.eye(30), B)
    close(gauss() @ B, K @ B)
    close(B.T @ gauss(), B.T @ K)
    close((np.float32(2) * np.ones(1) * gauss() * Pm(np.array(0.5))).sum(0)[:, 0], K.sum(0))
    close((row_index() * gauss()).to_dense(), np.arange(30)[:, None] * K)
    close(gauss().min_argmin(1)[1][:, 0], K.argmin(1))
    close(gauss().topk(2, 1).values, np.sort(K)[:, :-3:-1])
    close(gauss().solve(B, alpha=np.ones((30, 1)), eps=1e-13, preconditioner=lambda r: r.copy() / 2), solution)
    close((Vi(0, 2) | Vj(X)).sum(1)(B)[:, 0], B @ X.sum(0))
    close((Vi(X + 1j) * np.array([1j, 2])).sum(0)[0], (X + 1j).sum(0) * [1j, 2])
    close(Genred("Exp(-SqDist(x, y)) * b", aliases, axis=1)(X, X, B), K @ B)
    close(KernelSolve("Exp(-SqDist(x, y)) * b", aliases, "b", 1)(X, X, B, alpha=1, eps=1e-13), solution)
    close(generic_argkmin("SqDist(x, y)", "a = Vi(3)", *aliases[:2])(X, X), SQUARES.argsort()[:, :3])
    out = np.empty((30, 1))
    assert gauss().sum(1, out=out) is out
    close(out[:, 0], K.sum(1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("x", [X[::-1], X.T.copy().T, np.broadcast_to(X[0], (30, 2)), X.astype(">f8"), X.astype("f4")])
def test_layouts(x):
    close(Vi(x).sum(1), x.astype(x.dtype.name))


def test_edits_are_seen():
    x = X.copy()
    routine = Vi(x).sum(1, call=False)
    x += 1
    close(routine(), x)


@pytest.mark.parametrize("kernel", [gauss(), (-redux.Vi(torch.tensor(X)).sqdist(redux.Vj(torch.tensor(X)))).exp()])
def test_scipy_takes_it_for_an_operator(kernel):
    operator = aslinearoperator(kernel)
    close(operator.T @ B, K.T @ B)
    close(eigsh(operator, 3)[0], np.linalg.eigvalsh(K)[-3:])
    solution, _ = cg(operator + aslinearoperator(np.eye(30)), B[:, 0], rtol=1e-13)
    close(solution, np.linalg.solve(K + np.eye(30), B[:, 0]))


def test_the_adjoint_of_a_complex_operator():
    close(aslinearoperator((Vi(X) | Vj(B)).exp1j()).H @ B[:, 0], np.exp(-1j * B @ X.T) @ B[:, 0])


def test_clusters():
    labels = cluster.grid_cluster(np.array([[0.6, 0], [1.2, 0], [1.7, 0], [-0.6, 5], [0.2, 5]]), 1.0)
    close(labels, np.array([1, 3, 3, 0, 2]))
    labels = cluster.grid_cluster(X, 0.3)
    intervals, centroids, _ = cluster.cluster_ranges_centroids(X, labels)
    (x,), labels = cluster.sort_clusters([X], labels)
    keep = centroids[:, :1] < centroids[:, 1]
    kernel = Vi(x) | Vj(x)
    kernel.ranges = cluster.swap_axes(cluster.from_matrix(intervals, intervals, keep))
    close(kernel.sum(1)[:, 0], (x @ x.T * keep.T[labels][:, labels]).sum(1))


def test_nested_lists():
    points, v = [[0.0, 1], [2, 3], [1, 1]], [1, 2, 3]
    for call in (
        lambda x, v: Vi(x).sqdist(Vj(x)) @ v,
        lambda x, v: v @ (Vi(x) | LazyTensor([x])),
        lambda x, v: (-Vi(x).sqdist(Vj(x))).exp().solve(v, return_info=True)[0],
        lambda x, v: Genred("x | y", ["x = Vi(2)", "y = Vj(2)"])(x, x),
        lambda x, v: redux.numpy.knn(x, x, 2).distances,
        lambda x, v: cluster.sort_clusters(x, v)[0] + cluster.grid_cluster(x, 2)[:, None],
    ):
        np.testing.assert_array_equal(call(points, v), call(np.array(points), np.array(v)), strict=True)


def test_masked_entries_are_refused():
    x = np.ma.masked_equal([[1.0], [-9999], [2]], -9999)
    kernel = Vi(x.filled(0)) | Vj(np.ma.masked_invalid(x.filled(1)))  # that masks nothing
    for call in (
        Vi,
        kernel.matvec,
        kernel.solve,
        Genred("x", ["x = Vi(1)"]),
        lambda x: Vi(list(x)),
        lambda x: redux.numpy.knn(x, x, 1),
        KNeighborsTransformer().fit,
    ):
        with pytest.raises(ValueError, match="1 masked entries"):
            call(x)
