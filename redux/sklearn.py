"""scikit-learn's `KNeighborsTransformer`, on redux. Only this module needs scikit-learn."""

from typing import Any, Literal, Self, get_args

import numpy as np
import torch

try:
    from scipy.sparse import csr_matrix
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError('redux.sklearn needs scikit-learn 1.6 or later: install "redux-kernels[sklearn]"') from error

from . import pickles
from .neighbours import NAMES, MetricName, Neighbours, knn
from .ops.inputs import check_unmasked
from .ops.options import check_choice, check_count

__all__ = ["KNeighborsTransformer"]

_ALIASES = {"l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan"}
Mode = Literal["distance", "connectivity"]
_MODES = get_args(Mode)
_DTYPES = [np.float64, np.float32, np.uint8, np.int8, np.bool_]  # samples of any other dtype become float64


class KNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Turns dense samples into the sparse graph of their exact nearest neighbours among the fitted ones.

    The parameters are scikit-learn's, of which `algorithm`, `leaf_size` and `n_jobs` change nothing. `device` is
    where the search runs: by default on the GPU, if there is one.

    >>> from redux.sklearn import KNeighborsTransformer
    >>> KNeighborsTransformer(n_neighbors=1).fit_transform([[0.0], [1.0], [5.0]]).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 4., 0.]])
    """

    def __init__(
        self,
        *,
        mode: Mode = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: MetricName | Literal["l1", "l2", "cityblock"] = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        self.mode = mode
        self.n_neighbors = n_neighbors
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.device = device

    def __getstate__(self) -> pickles.State:
        """scikit-learn's own state, with a version. The fitted samples are stored as "_points"."""
        return {**super().__getstate__(), "version": pickles.VERSION}

    def __setstate__(self, state: pickles.State) -> None:
        pickles.version_of(state)
        super().__setstate__({name: value for name, value in state.items() if name != "version"})

    def fit(self, X: Any, y: Any = None) -> Self:
        """Keep the samples X, (N, D), as the points to search. `y` is ignored."""
        check_choice("mode", self.mode, _MODES)
        check_count("n_neighbors", self.n_neighbors)
        metric = check_choice("metric", self.metric, [*NAMES, *_ALIASES])
        for name in self.metric_params or ():
            check_choice("metric parameter", name, ["p"])
        check_unmasked(X)
        self._points = validate_data(self, X, dtype=_DTYPES)
        self.effective_metric_: Any = _ALIASES.get(metric, metric)
        self.effective_metric_params_ = {"p": self.p, **(self.metric_params or {})} if metric == "minkowski" else {}
        self._n_features_out = self.n_samples_fit_ = len(self._points)
        return self

    def transform(self, X: Any) -> Any:
        """The CSR matrix (M, N) of the neighbours of the samples X, (M, D), in this transformer's `mode`.

        In mode "distance" a sample has one more neighbour, since a fitted one finds itself.
        """
        return self.kneighbors_graph(X, self.n_neighbors + (self.mode == "distance"), self.mode)

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """The distances and the indices, each (M, n_neighbors), of the nearest fitted samples to X, (M, D).

        Without X, they are each fitted sample's neighbours among the others.
        Without `return_distance`, only the indices are returned.
        """
        check_is_fitted(self)
        count = check_count("n_neighbors", self.n_neighbors if n_neighbors is None else n_neighbors)
        most = self.n_samples_fit_ - (X is None)
        if not 0 < count <= most:
            raise ValueError(f"{self.n_samples_fit_} fitted samples give from 1 to {most} neighbours, not {count}")
        distances, indices = (tensor.cpu().numpy() for tensor in self._search(X, count))
        scale = self.n_features_in_ if self.effective_metric_ == "hamming" else 1  # scikit-learn's is a fraction
        return (distances.astype(np.float64) / scale, indices) if return_distance else indices

    def kneighbors_graph(self, X: Any = None, n_neighbors: int | None = None, mode: Mode = "connectivity") -> Any:
        """`kneighbors` as a CSR matrix (M, N), which holds the distances, or ones in mode "connectivity"."""
        check_choice("mode", mode, _MODES)
        distances, indices = self.kneighbors(X, n_neighbors)
        weights = distances if mode == "distance" else np.ones_like(distances)
        starts = np.arange(len(indices) + 1) * indices.shape[1]
        return csr_matrix((weights.ravel(), indices.ravel(), starts), shape=(len(indices), self.n_samples_fit_))

    def _search(self, X: Any, count: int) -> Neighbours:
        check_unmasked(X)
        device = self.device or ("cuda" if torch.cuda.is_available() else "cpu")
        arrays = [self._points] if X is None else [validate_data(self, X, dtype=_DTYPES, reset=False), self._points]
        tensors = [torch.tensor(np.ascontiguousarray(array), device=device) for array in arrays]
        options = {"backend": "CPU" if tensors[0].is_cpu else "auto", **self.effective_metric_params_}
        return knn(tensors[0], tensors[-1], count, self.effective_metric_, X is None, **options)
