"""`Scores`: the arguments that `knn` and `radius` share, checked and made into one formula over the pairs."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .formulas.analysis.integers import FLOAT32_FEATURES
from .formulas.graph import Node
from .formulas.operations import INFINITY, where
from .lazytensor import Deferred, LazyTensor
from .metrics import EUCLIDEAN_OF_INTEGERS, METRICS, Measure, Metric, is_concrete, measure_of, on_sphere
from .ops.expression import BYTES
from .ops.inputs import check_unmasked
from .runtime.devices import has_float64, is_capturing
from .runtime.norms import masked_norm
from .scale.agreement import agree

Numbers = Tensor | ArrayLike  # one number or several, in any container
_HALVES = torch.float16, torch.bfloat16
_FLOAT32 = 2**24  # float32 holds every integer up to this, and errs by at most one part in this


class Scores(NamedTuple):
    """The formula that ranks each query's points, and what it was made from."""

    formula: LazyTensor  # (*B, M, N)
    mask: LazyTensor | None
    measure: Measure
    queries: Tensor  # as the formula reads them: in its dtype, and within the box
    points: Tensor
    box: Tensor | None  # the D lengths
    dtype: torch.dtype  # of the distances that the user gets

    @property
    def masked(self) -> LazyTensor:
        """The formula, with inf for the pairs that are masked out."""
        if self.mask is None:
            return self.formula
        return self.formula._map(masked_norm if self.measure.order else or_infinity, self.mask)


def or_infinity(score: Node, mask: Node) -> Node:
    """The score where the mask is not 0, and inf elsewhere."""
    return where(mask, score, INFINITY)


def scores_of(
    queries: Tensor, points: Tensor, metric: Metric, p: float, box: Numbers | None, mask: LazyTensor | None
) -> Scores:
    """Checks the user's arguments, and builds their formula."""
    measure = measure_of(metric, p)
    _check_shapes(queries, points)
    _check_mask(mask, queries, points)
    is_complex = queries.is_complex() or points.is_complex()
    _check_metric(metric, measure, box is not None, is_complex)
    is_float = is_complex or queries.is_floating_point() or points.is_floating_point()
    dtype = _dtype_of_distances(queries, points)
    widest = torch.float64 if has_float64(queries.device) else torch.float32
    computed = torch.float32 if dtype in _HALVES else dtype  # a half's square may overflow
    lengths = None
    if box is not None:
        lengths = _lengths(box, queries.shape[-1], computed if is_float else widest).to(queries.device)
        queries, points = (_wrapped(each.to(lengths.dtype), lengths) for each in (queries, points))
    elif measure is METRICS["haversine"]:  # in float32, a unit vector would place a point on Earth only within 0.4 m
        queries, points = (on_sphere(_checked_angles(each).to(widest)) for each in (queries, points))
    elif dtype in _HALVES and is_float and not is_complex:
        queries = queries.float()
    elif measure is METRICS["euclidean"] and not is_float:
        measure = EUCLIDEAN_OF_INTEGERS

    x, y = LazyTensor(queries.unsqueeze(-2)), LazyTensor(points.unsqueeze(-3))
    if lengths is not None:
        formula = measure.score(_periodic_gaps(x, y, lengths))
    else:
        formula = measure.score(x - y) if measure.of_difference else measure.score(x, y)
    axes = max(queries.dim(), points.dim()) - 2
    if not isinstance(formula, LazyTensor) or formula.shape[axes:] != (queries.shape[-2], points.shape[-2]):
        raise ValueError(f"a metric must give a LazyTensor with one number for each query and point, not {formula!r}")
    if callable(metric) and formula.dtype == "float64" and dtype not in _HALVES:  # it may hold tensors of its own
        dtype = torch.float64
    if not is_float and _needs_float64(queries, points, measure, mask):
        formula = formula._promoted(str(widest).removeprefix("torch."))
    mask = None if mask is None else formula._as_formula(mask)
    return Scores(formula, mask, measure, queries, points, lengths, dtype)


def _check_metric(metric: Metric, measure: Measure, has_box: bool, is_complex: bool) -> None:
    if is_complex and (has_box or measure.order or metric in ("cosine", "correlation", "haversine")):
        what = "a box" if has_box else f"the metric {metric!r}"
        raise TypeError(f"{what} takes real points: for complex ones, pass torch.view_as_real(points).flatten(-2)")
    if has_box and not measure.of_difference:
        raise ValueError(
            f"the metric {metric!r} has no periodic form: a box goes with 'euclidean', 'sqeuclidean', 'manhattan', "
            "'chebyshev' or 'minkowski'"
        )


def _dtype_of_distances(queries: Tensor, points: Tensor) -> torch.dtype:
    floats = [each.real.dtype for each in (queries, points) if each.is_floating_point() or each.is_complex()]
    if floats:
        return torch.promote_types(floats[0], floats[-1])
    is_wide = (queries.dtype in BYTES or points.dtype in BYTES) and queries.shape[-1] > FLOAT32_FEATURES
    return torch.float64 if is_wide else torch.get_default_dtype()


def _needs_float64(queries: Tensor, points: Tensor, measure: Measure, mask: LazyTensor | None) -> bool:
    """For integer points: whether float32 could round their scores, or a mask's floats would set the dtype."""
    if mask is not None and any(isinstance(data, Tensor) and data.is_floating_point() for data in mask.variables):
        return True
    is_narrow = queries.element_size() == points.element_size() == 1  # `Expression.ranked_dtype` sees to these
    if is_narrow or not measure.degree or not (queries.numel() and points.numel()):
        return False
    if not is_concrete(queries, points) or is_capturing(queries.device):
        return True
    ends = torch.stack([end for each in (queries, points) for end in each.float().aminmax()]).tolist()
    magnitude = max(map(abs, ends))
    largest = max(ends) - min(ends) + magnitude / _FLOAT32 * 2 if measure.of_difference else magnitude
    return bool(queries.shape[-1] * largest**measure.degree > _FLOAT32)


def as_numbers(name: str, given: Numbers) -> Tensor:
    """The user's real numbers as a tensor. Any but a tensor's are put in float64 on the host, which rounds none."""
    if isinstance(given, list | tuple) and given and all(isinstance(each, Tensor) for each in given):
        given = torch.stack(list(given))
    elif isinstance(given, list | tuple) and any(isinstance(each, Tensor) for each in given):
        given = torch.stack([as_numbers(name, each).cpu().double().reshape(()) for each in given])
    if isinstance(given, Tensor):
        if given.is_complex() or given.dtype == torch.bool:
            raise TypeError(f"{name} must hold real numbers, not {given.dtype}")
        return given
    check_unmasked(given)
    try:
        array = np.asarray(given)
    except ValueError:
        raise ValueError(f"{name} must be a number or an array, and these lists differ in length") from None
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a real number, or a tensor, list or array of them, not {given!r:.80}")
    return torch.from_numpy(array.astype(np.float64, order="C"))


def _lengths(box: Numbers, features: int, dtype: torch.dtype) -> Tensor:
    """The box's length along each feature. Python's numbers are checked as they are, which breaks no graph."""
    listed: Any = box if isinstance(box, list | tuple) else [box]
    if all(type(each) in (int, float) for each in listed):
        lengths, least = torch.tensor(listed, dtype=dtype, device="cpu"), torch.finfo(dtype).smallest_normal
        is_positive = all(each >= least for each in listed)
    else:
        lengths = as_numbers("box", box).to(dtype)
        is_positive = lengths.is_meta or is_capturing(lengths.device) or bool((lengths > 0).all())
    if lengths.dim() > 1 or lengths.numel() not in (1, features):
        raise ValueError(
            f"box is one length, or one for each of the {features} features, not of the shape {tuple(lengths.shape)}"
            + (": its sides lie along the axes, so it is no matrix of cell vectors" if lengths.dim() > 1 else "")
        )
    if not is_positive:
        raise ValueError(f"the lengths of a box are above 0, or inf for a feature that is not periodic, not {box!r}")
    return lengths.expand(features)


def _wrapped(points: Tensor, lengths: Tensor) -> Tensor:
    """Each point's image between -lengths / 2 and lengths / 2. No step rounds."""
    given, sides = points.detach(), lengths.detach()
    is_periodic = sides < math.inf
    rest = given.fmod(sides).where(is_periodic, given)
    images = (rest - sides.copysign(rest)).where(rest.abs() > sides / 2, rest)
    if not (points.requires_grad or lengths.requires_grad) and is_concrete(points, lengths):
        return images
    # These terms are 0, and have the derivatives of points - turns * lengths.
    turns = ((given - images) / sides).round().where(is_periodic & given.isfinite(), 0)
    return images + (points - given).where(given.isfinite(), 0) - turns * (lengths - sides).where(is_periodic, 0)


def _periodic_gaps(x: LazyTensor, y: LazyTensor, lengths: Tensor) -> LazyTensor:
    """For wrapped points, the shorter way along each feature: straight, or through the box's sides.

    The way through the sides adds the two points' distances from them. It is as accurate as the straight one, where
    the length less the difference would cancel.
    """
    half = LazyTensor(lengths / 2)
    return (x - y).abs().minimum((half - x.abs()) + (half - y.abs()))


def _checked_angles(angles: Tensor) -> Tensor:
    if angles.shape[-1] != 2:
        raise ValueError(f"'haversine' takes 2 features, a latitude and a longitude, not {angles.shape[-1]}")
    if is_concrete(angles) and not is_capturing(angles.device):
        latitudes = angles[..., 0].detach().float().abs().nan_to_num(0, 0)
        if (latitudes > 2 * math.pi).any():
            raise ValueError(f"'haversine' takes radians, and a latitude is {latitudes.max():g}: use torch.deg2rad")
    return angles


def _check_shapes(queries: Tensor, points: Tensor) -> None:
    for name, tensor in (("queries", queries), ("points", points)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not this {type(tensor).__name__}")
        if tensor.dim() < 2:
            raise ValueError(f"{name} must have the shape (*batch, count, features), not {tuple(tensor.shape)}")
    if queries.shape[-1] != points.shape[-1]:
        raise ValueError(f"{_shapes(queries, points)} differ in their number of features")


def _check_mask(mask: Any, queries: Tensor, points: Tensor) -> None:
    if mask is None:
        return
    if not isinstance(mask, LazyTensor) or isinstance(mask, Deferred):
        raise TypeError(
            f"mask must be a real LazyTensor, not this {type(mask).__name__}: write Vj(keep[:, None]) to choose among "
            "the points, or compare a query's data with a point's, as in Vi(a) != Vj(b)"
        )
    if mask.ndim != 1:
        raise ValueError(f"mask must have one number for each query and point, and this one has {mask.ndim} features")
    if mask.ni not in (None, queries.shape[-2]) or mask.nj not in (None, points.shape[-2]):
        raise ValueError(f"a mask of shape {mask.shape} does not go with {_shapes(queries, points)}")
    for batch in (queries.shape[:-2], points.shape[:-2]):
        if any(1 not in (a, b) and a != b for a, b in zip(mask.shape[-3::-1], batch[::-1], strict=False)):
            raise ValueError(f"a mask of shape {mask.shape} has other batch axes than {_shapes(queries, points)}")
    if not torch.compiler.is_compiling() and mask.symbolic_variables:
        raise ValueError("mask must hold all its data, and this one has placeholders")


def first_query(queries: Tensor, points: Tensor, group: Any) -> int:
    """For `exclude_self`: the index of this rank's first query among the queries of all ranks; 0 without a group."""
    own = queries.shape[-2], points.shape[-2]
    counts = [own] if group is None else agree(group, {"the step": "numbering the queries, for exclude_self"}, own)
    all_queries, all_points = zip(*counts, strict=True)
    if sum(all_queries) != sum(all_points):
        both = _shapes(queries, points) if group is None else f"the ranks' {all_queries} and {all_points}"
        raise ValueError(f"exclude_self takes query i to be point i, but {both} differ in their count")
    return 0 if group is None else sum(all_queries[: group.rank()])


def _shapes(queries: Tensor, points: Tensor) -> str:
    return f"queries of shape {tuple(queries.shape)} and points of shape {tuple(points.shape)}"
