"""The transformers of `redux.sklearn`, against scikit-learn's own."""

import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
import sklearn.neighbors
from scipy.spatial.distance import cdist
from sklearn.cluster import DBSCAN
from sklearn.datasets import load_digits, make_blobs
from sklearn.manifold import TSNE, trustworthiness
from sklearn.pipeline import make_pipeline
from sklearn.utils._param_validation import InvalidParameterError
from sklearn.utils.estimator_checks import check_param_validation, parametrize_with_checks

from redux.sklearn import KNeighborsTransformer, RadiusNeighborsTransformer

TRANSFORMERS = {
    KNeighborsTransformer: sklearn.neighbors.KNeighborsTransformer,
    RadiusNeighborsTransformer: sklearn.neighbors.RadiusNeighborsTransformer,
}


@parametrize_with_checks(
    [
        kind(device="cpu", **parameters)
        for kind in TRANSFORMERS
        for parameters in ({}, {"metric": "correlation", "mode": "connectivity"})
    ]
)
def test_the_transformers_are_estimators(estimator, check):
    check(estimator)


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
@pytest.mark.parametrize("metric", [{}, {"p": 3}, {"metric": "l1"}, {"metric": "cosine"}, {"metric": "chebyshev"}])
def test_the_transformer_gives_scikit_learns_graph(device, mode, metric):
    points, queries = np.split(np.random.default_rng(0).normal(size=(130, 6)), [100])
    ours = KNeighborsTransformer(mode=mode, device=device, **metric).fit(points)
    theirs = sklearn.neighbors.KNeighborsTransformer(mode=mode, **metric).fit(points)
    for call in (lambda t: t.transform(queries), lambda t: t.transform(points), lambda t: t.kneighbors_graph()):
        got, want = call(ours), call(theirs)
        assert got.shape == want.shape
        np.testing.assert_array_equal(got.indices, want.indices)
        np.testing.assert_allclose(got.data, want.data, rtol=1e-10, atol=1e-7)


def test_the_transformers_hamming_distance_is_a_share():
    bits = np.random.default_rng(0).random((50, 24)) < 0.5
    got = KNeighborsTransformer(metric="hamming").fit(bits).kneighbors()[0]
    np.testing.assert_allclose(got, sklearn.neighbors.NearestNeighbors(metric="hamming").fit(bits).kneighbors()[0])


def test_the_transformer_refuses():
    with pytest.raises(ValueError, match=r"'metric' parameter.*'l2'.*Got 'jaccard'"):
        KNeighborsTransformer(metric="jaccard").fit(np.eye(4))
    with pytest.raises(ValueError, match="from 1 to 4 neighbours, not 6"):
        KNeighborsTransformer().fit_transform(np.eye(4))


def test_pipelines():
    blobs, _ = make_blobs(300, 5, centers=4, random_state=0)
    clustering = make_pipeline(KNeighborsTransformer(n_neighbors=80), DBSCAN(2, metric="precomputed"))
    np.testing.assert_array_equal(clustering.fit_predict(blobs), DBSCAN(2).fit_predict(blobs))
    digits = load_digits().data[:200].astype(np.uint8)
    tsne = TSNE(perplexity=10, metric="precomputed", init="random", max_iter=300, random_state=0)
    assert (
        trustworthiness(digits, make_pipeline(KNeighborsTransformer(n_neighbors=32), tsne).fit_transform(digits)) > 0.9
    )


def test_scikit_learn_is_optional():
    program = "import sys; sys.modules['sklearn'] = None; import redux; print(redux.knn.__name__); import redux.sklearn"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "knn\n"
    assert "redux-kernels[sklearn]" in result.stderr


def assert_same_graph(got, want):
    assert type(got) is type(want) and got.shape == want.shape and got.dtype == want.dtype
    got, want = got.sorted_indices(), want.sorted_indices()
    np.testing.assert_array_equal(got.indptr, want.indptr)
    np.testing.assert_array_equal(got.indices, want.indices)
    np.testing.assert_allclose(got.data, want.data, rtol=1e-10, atol=1e-7)


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
@pytest.mark.parametrize(
    ("parameters", "radius"),
    [
        ({}, 2),
        ({"p": 3}, 1.6),
        ({"metric": "l1"}, 4),
        ({"metric": "cosine"}, 0.3),
        ({"metric": "correlation"}, 0.3),
        ({"metric": "haversine"}, 0.4),
        ({"metric": "hamming"}, 1 / 3),
    ],
    ids=str,
)
def test_radius_graphs_are_scikit_learns(device, mode, parameters, radius):
    samples = np.random.default_rng(0).normal(size=(130, 2 if parameters == {"metric": "haversine"} else 6))
    points, queries = np.split(np.sign(samples) if parameters == {"metric": "hamming"} else samples, [100])
    ours = RadiusNeighborsTransformer(mode=mode, radius=radius, device=device, **parameters).fit(points)
    theirs = sklearn.neighbors.RadiusNeighborsTransformer(mode=mode, radius=radius, **parameters).fit(points)
    for call in (lambda t: t.transform(queries), lambda t: t.transform(points), lambda t: t.radius_neighbors_graph()):
        got = call(ours)
        assert got.nnz > 2 * got.shape[0]
        assert_same_graph(got, call(theirs))
    assert all((np.diff(row.data) >= 0).all() for row in ours.transform(queries))


@pytest.mark.parametrize("metric", ["haversine", "correlation"])
def test_nearest_neighbours_under_the_angular_metrics(device, metric):
    points = np.random.default_rng(0).normal(size=(100, 2 if metric == "haversine" else 6))
    theirs = sklearn.neighbors.KNeighborsTransformer(metric=metric).fit_transform(points)
    assert_same_graph(KNeighborsTransformer(metric=metric, device=device).fit_transform(points), theirs)


@pytest.mark.parametrize("radius", [None, 0, 1.5, np.inf, np.linspace(1, 3, 40)], ids=lambda r: str(r)[:4])
def test_radius_neighbors_gives_an_array_for_each_sample(radius):
    points = np.random.default_rng(0).normal(size=(40, 6))
    ours, theirs = (
        kind(radius=2).fit(points) for kind in (RadiusNeighborsTransformer, sklearn.neighbors.NearestNeighbors)
    )
    for queries in (None, points + 0.1):
        got, want = (each.radius_neighbors(queries, radius, sort_results=True) for each in (ours, theirs))
        for mine, other in zip(got, want, strict=True):
            assert mine.dtype == object and mine.shape == (40,)
            for row, wanted in zip(mine, other, strict=True):
                np.testing.assert_allclose(row, wanted, rtol=1e-12, strict=True)
        unsorted = ours.radius_neighbors(queries, radius, return_distance=False)
        assert [row.tolist() for row in unsorted] == [sorted(row) for row in want[1]]
    with pytest.raises(ValueError, match="needs return_distance"):
        ours.radius_neighbors(points, return_distance=False, sort_results=True)
    with pytest.raises(ValueError, match="radius r cannot be negative, and is -1"):
        ours.radius_neighbors(points, -1)


def lattice(dtype, features, step):
    """Many distances lie within a rounding of each other, and some samples repeat."""
    return (np.random.default_rng(0).binomial(12 // features + 1, 0.3, (400, features)) * step).astype(dtype)


@pytest.mark.parametrize(
    ("samples", "eps"),
    [
        (make_blobs(500, 6, centers=4, random_state=0)[0], 1.6),
        (lattice(np.float32, 6, 0.1), 0.1),
        (lattice(np.float32, 12, 0.1), 0.1),
        (lattice(np.float32, 12, 0.1), 0.15),
        (lattice(np.uint8, 12, 1), np.sqrt(2)),
        (load_digits().data[:500].astype(np.uint8), np.sqrt(401)),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("wider", [1, 1.5])
def test_dbscan_on_the_radius_graph_is_exact(device, samples, eps, wider):
    graph = RadiusNeighborsTransformer(radius=eps * wider, device=device).fit_transform(samples)
    distances = cdist(samples, samples)
    assert graph.nnz == (distances <= eps * wider).sum() and (graph.data == 0).sum() == (distances == 0).sum()
    with warnings.catch_warnings(action="error"):  # scikit-learn warns of rows that are not sorted
        sklearn.neighbors.NearestNeighbors(metric="precomputed").fit(graph)
    got, want = (DBSCAN(eps, min_samples=4, metric="precomputed").fit_predict(each) for each in (graph, distances))
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("kind", TRANSFORMERS)
@pytest.mark.parametrize(
    "parameters",
    [
        *({"p": p} for p in (1, 2, 2.0, 3, np.inf)),
        *({"metric": name} for name in ("l1", "l2", "cityblock", "cosine")),
        {"p": None, "metric_params": {"p": 1}},
        {"p": None, "metric_params": {"p": 3, "w": None}},
        {"p": None, "metric": "euclidean"},
    ],
    ids=str,
)
def test_the_effective_metric_is_scikit_learns(kind, parameters):
    points = np.random.default_rng(0).normal(size=(30, 6)) / 3
    ours, theirs = (each(**parameters).fit(points) for each in (kind, TRANSFORMERS[kind]))
    assert ours.effective_metric_ == theirs.effective_metric_
    assert ours.effective_metric_params_ == theirs.effective_metric_params_
    assert_same_graph(pickle.loads(pickle.dumps(ours)).transform(points), theirs.transform(points))


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_p_given_twice_warns(kind):
    with pytest.warns(SyntaxWarning, match="p is ignored"):
        assert kind(metric_params={"p": 1}).fit(np.eye(4)).effective_metric_ == "manhattan"


@pytest.mark.skipif("sparse_interface" not in sklearn.get_config(), reason="needs scikit-learn 1.9")
@pytest.mark.parametrize("kind", TRANSFORMERS)
@pytest.mark.parametrize("interface", ["sparray", "spmatrix"])
def test_the_sparse_interface_is_the_configured_one(kind, interface):
    with sklearn.config_context(sparse_interface=interface):
        assert type(kind().fit_transform(np.eye(6))) is type(TRANSFORMERS[kind]().fit_transform(np.eye(6)))


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_invalid_parameters_raise_at_fit_as_in_scikit_learn(kind):
    check_param_validation(kind.__name__, kind())
    own = {"n_neighbors": 0} if kind is KNeighborsTransformer else {"radius": -1}
    for parameters in (own, {"p": 0}, {"mode": "near"}, {"algorithm": "fast"}, {"leaf_size": 0}, {"n_jobs": 1.5}):
        for each in (kind, TRANSFORMERS[kind]):
            with pytest.raises(InvalidParameterError, match=f"'{next(iter(parameters))}' parameter"):
                each(**parameters).fit(np.eye(4))
    for parameters, message in (({"p": None}, "above 0 or inf, not None"), ({"metric_params": {"w": [1, 2]}}, "'w'")):
        with pytest.raises(InvalidParameterError, match=message):
            kind(**parameters).fit(np.eye(2))


def test_one_row_of_a_reversed_array():
    samples = np.eye(3)
    assert KNeighborsTransformer(n_neighbors=1).fit(samples).kneighbors(samples[::-1][:1])[1].tolist() == [[2]]


@pytest.mark.parametrize("scale", [2e19, 2e-23])
def test_squares_beyond_the_range_of_float32(scale):
    samples = np.eye(9, dtype=np.float32) * np.float32(scale)
    transformer = RadiusNeighborsTransformer(metric="sqeuclidean", mode="connectivity")
    edges = [transformer.set_params(radius=share * scale**2).fit_transform(samples).nnz for share in (1.9, 2.1)]
    assert edges == [9, 81]
