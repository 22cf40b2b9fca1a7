"""The metrics of `knn` and `radius`: a formula that ranks the pairs, and the distances that its values stand for."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from .lazytensor import LazyTensor
from .ops.autograd import is_tracked
from .ops.operators import is_traced
from .ops.options import check_choice
from .runtime.norms import square_root
from .runtime.pytorch_internals import is_transformed

MetricName = Literal[
    "euclidean",
    "sqeuclidean",
    "cosine",
    "correlation",
    "inner_product",
    "manhattan",
    "chebyshev",
    "hamming",
    "haversine",
    "minkowski",
]
Metric = MetricName | Callable[[LazyTensor, LazyTensor], LazyTensor]
NAMES = get_args(MetricName)
NAMED_ORDERS = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}  # of the Minkowski distance

_SLACK = 64  # units of rounding: more than the error of a power or a sine, and of its inverse


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


class Measure(NamedTuple):
    """Pairs are ranked by `score`, and `distance` makes the selected scores into distances."""

    score: Callable[..., LazyTensor]  # of a query and a point, or of their difference if `of_difference`
    distance: Callable[[Tensor], Tensor] = _unchanged
    limit: Callable[[Tensor], Tensor] = _unchanged  # for each radius, the largest score whose distance is within it
    is_limit_loose: bool = False  # whether a few scores within the limit may yet have distances past the radius
    of_difference: bool = False  # such a metric has a periodic form
    order: float | None = None  # of a score that is a norm with a root (formulas/library/norms.py)
    is_signed: bool = False  # whether a distance may be negative
    degree: int = 0  # in the features, of a score that is an integer for integer points; else 0


def is_concrete(*tensors: Tensor) -> bool:
    """Whether the host can read the tensors' values: no tracer or transform stands in for them."""
    return not (torch.compiler.is_compiling() or is_transformed() or is_traced(tensors) or tensors[0].is_meta)


def root(squares: Tensor) -> Tensor:
    """The square root, with the bits of a search's, and with the gradient 0 at 0."""
    if not is_concrete(squares):
        is_zero = squares == 0
        return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
    return with_gradient_of_power(square_root(squares), squares, 0.5)


def with_gradient_of_power(values: Tensor, bases: Tensor, exponent: float) -> Tensor:
    """The `values` of bases ** exponent, which gain its derivatives. Those are 0 where a base is 0 or not finite."""
    if not is_tracked([bases]):
        return values
    smooth = bases.where((bases > 0) & (bases < math.inf), 1) ** exponent
    return values + (smooth - smooth.detach())


def largest_square(radii: Tensor) -> Tensor:
    """The largest numbers whose rounded roots are at most the radii. Up to three numbers have the same root."""
    squares = radii * radii
    for _ in range(2):
        above = squares.nextafter(squares.new_tensor(math.inf))
        squares = above.where(square_root(above) <= radii, squares)
    return squares


def above_power(radii: Tensor, order: float) -> Tensor:
    """A little more than radii ** order. The slack covers a root whose exponent, 1 / order, was rounded."""
    powers = radii**order
    logarithms = powers.log().abs().nan_to_num(0, 0, 0)
    return powers * (1 + (_SLACK * max(order, 1) + 2 * logarithms) * torch.finfo(radii.dtype).eps)


def _cosine(x: LazyTensor, y: LazyTensor) -> LazyTensor:
    """Twice 1 - cos, without its cancellation. A zero vector is at right angles to everything, itself included."""
    x, y = x._direction(), y._direction()
    return x.sqdist(y) + ((x.sqnorm2() == 0) + (y.sqnorm2() == 0))


def _centred(x: LazyTensor) -> LazyTensor:
    """x less its mean. Its first feature goes first, so an offset costs no digits, and a constant vector becomes 0."""
    x = x - x[0]
    return x - x.mean(-1)


def on_sphere(angles: Tensor) -> Tensor:
    """The unit vectors (..., 3) at these latitudes and longitudes (..., 2)."""
    is_known = angles.isfinite().all(-1, keepdim=True)  # a padded point gets the gradient 0, and not NaN
    latitude, longitude = angles.where(is_known, angles.detach()).unbind(-1)
    return torch.stack([latitude.cos() * longitude.cos(), latitude.cos() * longitude.sin(), latitude.sin()], -1)


def _arc(squared_chords: Tensor) -> Tensor:
    """The angle between two unit vectors. At opposite points, as at equal ones, its gradient is 0."""
    is_opposite = squared_chords >= 4
    arcs = 2 * (root(squared_chords.masked_fill(is_opposite, 0)) / 2).asin()
    return arcs.masked_fill(is_opposite, math.pi).masked_fill(squared_chords == math.inf, math.inf)


def _above_squared_chord(arcs: Tensor) -> Tensor:
    chords = 2 * (arcs.clamp(max=math.pi) / 2).sin()
    return chords.square() * (1 + _SLACK * torch.finfo(arcs.dtype).eps)


def _norm(order: float) -> Measure:
    return Measure(lambda difference: difference._norm(order), of_difference=True, order=order)


_COSINE = Measure(_cosine, lambda score: score / 2, lambda radii: radii * 2)
METRICS = {
    "euclidean": _norm(2),
    "sqeuclidean": Measure(lambda difference: difference.sqnorm2(), of_difference=True, degree=2),
    "cosine": _COSINE,
    "correlation": _COSINE._replace(score=lambda x, y: _cosine(_centred(x), _centred(y))),
    "inner_product": Measure(lambda x, y: -(x * y).sum(-1), is_signed=True, degree=2),
    "manhattan": Measure(lambda difference: difference.abs().sum(-1), of_difference=True, degree=1),
    "chebyshev": Measure(lambda difference: difference.abs().max(-1), of_difference=True, degree=1),
    "hamming": Measure(lambda x, y: (x != y).sum(-1)),
    # Of points `on_sphere`: a chord needs no sine for each pair, and has no seam at the poles or at 180 degrees.
    "haversine": Measure(lambda x, y: x.sqdist(y), _arc, _above_squared_chord, is_limit_loose=True),
}
# Integers are ranked by their squared distances, which are exact. The rounded roots could tie.
EUCLIDEAN_OF_INTEGERS = METRICS["sqeuclidean"]._replace(distance=root, limit=largest_square)


def measure_of(metric: Metric, p: float) -> Measure:
    """The measure for the user's `metric`, and the order `p` of "minkowski"."""
    if callable(metric):
        return Measure(metric, is_signed=True)
    if check_choice("metric", metric, NAMES) != "minkowski":
        return METRICS[metric]
    if not isinstance(p, Real) or not p > 0:
        raise ValueError(f"p is the order of the Minkowski distance, a number above 0 or inf, not {p!r}")
    named = NAMED_ORDERS.get(p)
    return METRICS[named] if named else _norm(float(p))
