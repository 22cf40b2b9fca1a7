"""scikit-learn's `KNeighborsTransformer` and `RadiusNeighborsTransformer`, on redux. Only this module needs it."""

import warnings
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

try:
    from scipy.sparse import csr_array, csr_matrix
    from sklearn import get_config
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin

    # This module is private, but only its constraints give the errors that scikit-learn's own estimators raise.
    from sklearn.utils._param_validation import Interval, InvalidParameterError, StrOptions
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError('redux.sklearn needs scikit-learn 1.6 or later: install "redux-kernels[sklearn]"') from error

from . import neighbours, pickles
from .metrics import NAMED_ORDERS, NAMES, MetricName
from .ops.inputs import check_unmasked, from_numpy
from .ops.options import as_integer, check_choice
from .runtime.devices import has_float64
from .runtime.listing import rows_of
from .runtime.problem import slices
from .scores import as_numbers

__all__ = ["KNeighborsTransformer", "RadiusNeighborsTransformer"]

Mode = Literal["distance", "connectivity"]
SklearnMetric = MetricName | Literal["l1", "l2", "cityblock"]
_MODES = get_args(Mode)
_ALIASES = {"l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan"}
_DTYPES = [np.float64, np.float32, np.uint8, np.int8, np.bool_]  # samples of any other dtype become float64

_FEW_FEATURES = 8  # up to here, a radius search takes no product, and loses little in float64
_MARGIN, _ANGULAR_MARGIN = 1e-3, 1e-9  # more than float32's error in a distance: relative, and for a cosine absolute
_GATHERED_VALUES = 2**22  # the most features that are measured again at a time


class _Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """What the two transformers share: the fitted samples, the metric and the device."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "mode": [StrOptions(set(_MODES))],
        "algorithm": [StrOptions({"auto", "ball_tree", "kd_tree", "brute"})],
        "leaf_size": [Interval(Integral, 1, None, closed="left")],
        "metric": [StrOptions({*NAMES, *_ALIASES})],
        "p": [Interval(Real, 0, None, closed="right"), None],
        "metric_params": [dict, None],
        "n_jobs": [Integral, None],
        "device": [str, Integral, torch.device, None],
    }

    def __getstate__(self) -> pickles.State:
        """scikit-learn's own state, with a version. The fitted samples are stored as "_points"."""
        return {**super().__getstate__(), "version": pickles.VERSION}

    def __setstate__(self, state: pickles.State) -> None:
        pickles.version_of(state)
        super().__setstate__({name: value for name, value in state.items() if name != "version"})

    def fit(self, X: Any, y: Any = None) -> Self:
        """Keep the samples X, (N, D), as the points to search. `y` is ignored."""
        self._validate_params()
        metric, parameters = self._effective_metric()
        check_unmasked(X)
        self._points = validate_data(self, X, dtype=_DTYPES)
        self.effective_metric_, self.effective_metric_params_ = metric, parameters
        self._n_features_out = self.n_samples_fit_ = len(self._points)
        return self

    def _effective_metric(self) -> tuple[str, dict[str, Any]]:
        """As in scikit-learn, a Minkowski distance of order 1, 2 or inf goes by its own name."""
        parameters = dict(self.metric_params or {})
        if refused := [
            name for name, value in parameters.items() if name != "p" and (name != "w" or value is not None)
        ]:
            raise InvalidParameterError(f"metric_params may hold 'p', and no other parameter such as {refused[0]!r}")
        if "p" in parameters and self.p is not None:
            warnings.warn("metric_params holds p, so the parameter p is ignored", SyntaxWarning, stacklevel=3)
        if self.metric != "minkowski":
            return self.metric, parameters
        p = parameters.get("p", self.p)
        if not isinstance(p, Real) or not float(p) > 0:
            raise InvalidParameterError(f"p is the order of the Minkowski distance, a number above 0 or inf, not {p!r}")
        return (NAMED_ORDERS[float(p)], {}) if p in NAMED_ORDERS else ("minkowski", {"p": p, "w": None})

    def _tensors(self, X: Any) -> tuple[Tensor, Tensor]:
        """The queries and the points on the device. Without X, both are the fitted samples."""
        check_unmasked(X)
        device = ("cuda" if torch.cuda.is_available() else "cpu") if self.device is None else self.device
        arrays = [self._points] if X is None else [validate_data(self, X, dtype=_DTYPES, reset=False), self._points]
        tensors = [from_numpy(np.ascontiguousarray(array)).to(device) for array in arrays]
        return tensors[0], tensors[-1]

    def _keywords(self, points: Tensor) -> dict[str, Any]:
        """For `knn` and `radius`."""
        return {
            "metric": _ALIASES.get(self.effective_metric_, self.effective_metric_),
            "p": self.effective_metric_params_.get("p", 2),
            "backend": "CPU" if points.is_cpu else "auto",
        }

    @property
    def _unit(self) -> int:
        """scikit-learn's distance is redux's divided by this: its Hamming distance is a share of the features."""
        return int(self.n_features_in_) if self.effective_metric_ == "hamming" else 1

    def _graph(self, distances: NDArray[Any], indices: NDArray[Any], offsets: NDArray[Any], mode: Mode) -> Any:
        """A CSR matrix, or an array if scikit-learn is configured so. A distance of 0 is stored like any other."""
        kind = csr_array if get_config().get("sparse_interface") == "sparray" else csr_matrix
        weights = distances if mode == "distance" else np.ones_like(distances)
        return kind((weights, indices, offsets), shape=(len(offsets) - 1, self.n_samples_fit_))


class KNeighborsTransformer(_Transformer):
    """Turns dense samples into the sparse graph of their exact nearest neighbours among the fitted ones.

    The parameters are scikit-learn's, of which `algorithm`, `leaf_size` and `n_jobs` change nothing. `device` is
    where the search runs: by default on the GPU, if there is one.

    >>> from redux.sklearn import KNeighborsTransformer
    >>> KNeighborsTransformer(n_neighbors=1).fit_transform([[0.0], [1.0], [5.0]]).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 4., 0.]])
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **_Transformer._parameter_constraints,
        "n_neighbors": [Interval(Integral, 1, None, closed="left"), None],
    }

    def __init__(
        self,
        *,
        mode: Mode = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: SklearnMetric = "minkowski",
        p: float | None = 2,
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

    def transform(self, X: Any) -> Any:
        """The CSR matrix (M, N) of the neighbours of the samples X, (M, D), in this transformer's `mode`.

        In mode "distance" a sample has one more neighbour, since a fitted one finds itself.
        """
        return self.kneighbors_graph(X, _checked_count(self.n_neighbors) + (self.mode == "distance"), self.mode)

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """The distances and the indices, each (M, n_neighbors), of the nearest fitted samples to X, (M, D).

        Without X, they are each fitted sample's neighbours among the others.
        Without `return_distance`, only the indices are returned.
        """
        check_is_fitted(self)
        count = _checked_count(self.n_neighbors if n_neighbors is None else n_neighbors)
        most = self.n_samples_fit_ - (X is None)
        if count > most:
            raise ValueError(f"{self.n_samples_fit_} fitted samples give from 1 to {most} neighbours, not {count}")
        queries, points = self._tensors(X)
        found = neighbours.knn(queries, points, count, exclude_self=X is None, **self._keywords(points))
        distances, indices = (tensor.cpu().numpy() for tensor in found)
        return (distances.astype(np.float64) / self._unit, indices) if return_distance else indices

    def kneighbors_graph(self, X: Any = None, n_neighbors: int | None = None, mode: Mode = "connectivity") -> Any:
        """`kneighbors` as a CSR matrix (M, N), which holds the distances, or ones in mode "connectivity"."""
        check_choice("mode", mode, _MODES)
        distances, indices = self.kneighbors(X, n_neighbors)
        return self._graph(distances.ravel(), indices.ravel(), np.arange(len(indices) + 1) * indices.shape[1], mode)


def _checked_count(n_neighbors: Any) -> int:
    count = as_integer(n_neighbors)
    if count is None or count < 1:
        raise InvalidParameterError(f"n_neighbors is a number of neighbours, an integer from 1, not {n_neighbors!r}")
    return count


class RadiusNeighborsTransformer(_Transformer):
    """Turns dense samples into the sparse graph of the fitted ones within `radius` of them. DBSCAN on it is exact.

    The parameters are scikit-learn's, of which `algorithm`, `leaf_size` and `n_jobs` change nothing. `device` is
    where the search runs: by default on the GPU, if there is one. Distances are those of float64, whatever the dtype.

    >>> from redux.sklearn import RadiusNeighborsTransformer
    >>> RadiusNeighborsTransformer(radius=2, mode="connectivity").fit_transform([[0.0], [2.0], [5.0]]).toarray()
    array([[1., 1., 0.],
           [1., 1., 0.],
           [0., 0., 1.]])
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **_Transformer._parameter_constraints,
        "radius": [Interval(Real, 0, None, closed="both"), None],
    }

    def __init__(
        self,
        *,
        mode: Mode = "distance",
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: SklearnMetric = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        self.mode = mode
        self.radius = radius
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.device = device

    def transform(self, X: Any) -> Any:
        """The CSR matrix (M, N) of the neighbours of the samples X, (M, D), in this transformer's `mode`.

        In mode "distance", each row is sorted by distance, as scikit-learn's estimators expect.
        """
        return self.radius_neighbors_graph(X, mode=self.mode, sort_results=True)

    def radius_neighbors(
        self, X: Any = None, radius: Any = None, return_distance: bool = True, sort_results: bool = False
    ) -> Any:
        """The distances and the indices of the fitted samples within `radius` of X, (M, D): each M arrays in an array.

        Without X, they are each fitted sample's neighbours among the others. Without `return_distance`, only the
        indices are returned. They ascend, unless `sort_results` puts the nearest first.
        """
        check_is_fitted(self)
        if sort_results and not return_distance:
            raise ValueError("sort_results sorts by distance, so it needs return_distance=True")
        distances, indices, offsets = self._edges(X, radius, sort_results)
        return (_rows(distances, offsets), _rows(indices, offsets)) if return_distance else _rows(indices, offsets)

    def radius_neighbors_graph(
        self, X: Any = None, radius: Any = None, mode: Mode = "connectivity", sort_results: bool = False
    ) -> Any:
        """`radius_neighbors` as a CSR matrix (M, N), which holds the distances, or ones in mode "connectivity"."""
        check_is_fitted(self)
        check_choice("mode", mode, _MODES)
        return self._graph(*self._edges(X, radius, sort_results and mode == "distance"), mode)

    def _edges(self, X: Any, radius: Any, is_sorted: bool) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """The distances, indices and CSR offsets.

        scikit-learn measures in float64. Narrower samples of many features are searched as they are, which is much
        faster, within a wider radius; the pairs found are then measured again.
        """
        queries, points = self._tensors(X)
        keywords = self._keywords(points)
        radii = as_numbers("radius", self.radius if radius is None else radius).cpu().double()
        is_narrow = torch.float64 not in (queries.dtype, points.dtype) and keywords["metric"] != "hamming"
        has_margin = points.shape[1] > _FEW_FEATURES and keywords["metric"] != "inner_product"  # which may cancel
        is_rough = is_narrow and ((has_margin and _suits_float32(radii)) or not has_float64(points.device))
        if is_narrow and not is_rough:
            queries, points = queries.double(), points.double()
        reach = radii * self._unit
        if is_rough or self._unit > 1:
            absolute = _ANGULAR_MARGIN if keywords["metric"] in ("cosine", "correlation") else 0
            reach = reach.where(reach < 0, reach * (1 + _MARGIN) + absolute)
        found = neighbours.radius(queries, points, reach, exclude_self=X is None, **keywords)
        indices, rows = found.indices, rows_of(found.offsets, len(found.indices))
        if not has_float64(points.device):
            queries, points, indices, rows = queries.cpu(), points.cpu(), indices.cpu(), rows.cpu()
        distances = _measured(queries, points, rows, indices, keywords) if is_rough else found.distances.to(rows.device)
        distances = distances.double() / distances.new_full((), self._unit, dtype=torch.float64)
        (places,) = (distances <= radii.to(rows.device).flatten().expand(len(queries))[rows]).nonzero(as_tuple=True)
        offsets = torch.searchsorted(places, found.offsets.to(rows.device))
        if is_sorted:
            places = places[distances[places].argsort(stable=True)]
            places = places[rows[places].argsort(stable=True)]
        return distances[places].cpu().numpy(), indices[places].cpu().numpy(), offsets.cpu().numpy()


def _suits_float32(radii: Tensor) -> bool:
    """Whether distances near these radii are normal numbers in float32. Within a radius of 0, an underflow is safe."""
    limits = torch.finfo(torch.float32)
    return bool(((radii == 0) | ((radii > limits.smallest_normal / _MARGIN) & (radii < limits.max / 2))).all())


def _measured(queries: Tensor, points: Tensor, rows: Tensor, columns: Tensor, keywords: dict[str, Any]) -> Tensor:
    """The distances of the listed pairs, in float64. Each pair is a batch, with one query and one point."""
    distances = torch.empty(len(rows), dtype=torch.float64, device=rows.device)
    for part in slices(len(rows), max(_GATHERED_VALUES // points.shape[1], 1)):
        pairs = queries[rows[part], None].double(), points[columns[part], None].double()
        distances[part] = neighbours.knn(*pairs, 1, engine="torch", **keywords).distances.flatten()
    return distances


def _rows(values: NDArray[Any], offsets: NDArray[Any]) -> NDArray[Any]:
    """A CSR matrix's values as an array of objects, which holds an array for each row."""
    return np.fromiter(np.split(values, offsets[1:-1]), dtype=object, count=len(offsets) - 1)
