"""The pairs within a radius, for `radius`. A pair is listed exactly if the distance that `knn` reports is within it.

Each radius is turned into a limit on the scores, so the kernels compare no more than a search does.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .lazytensor import LazyTensor
from .metrics import METRICS, above_power, largest_square, root, with_gradient_of_power
from .ops.request import place
from .runtime.aten.primitives import ELEMENTWISE
from .runtime.devices import as_float64
from .runtime.dispatch import GENERAL_ENGINES
from .runtime.listing import rows_of
from .runtime.norms import plain_sum, scaled_norm, trusted_sums
from .runtime.problem import slices
from .scores import Numbers, Scores, as_numbers, or_infinity

_NOTHING = -1.0  # a limit within which no norm lies
_GATHERED_VALUES = 2**22  # the most features that are compared at a time


class Edges(NamedTuple):
    """Pairs in CSR form, with their distances, and the scores that rank them within a row."""

    offsets: Tensor
    indices: Tensor
    distances: Tensor
    scores: Tensor

    def rows(self) -> Tensor:
        return rows_of(self.offsets, len(self.indices))

    def kept(self, is_kept: Tensor) -> "Edges":
        if is_kept.all():
            return self
        (places,) = is_kept.nonzero(as_tuple=True)
        return Edges(torch.searchsorted(places, self.offsets), *(each[places] for each in self[1:]))

    def joined(self, other: "Edges") -> "Edges":
        """With the edges of `other`, which lie in rows that are empty here."""
        order = torch.cat([self.rows(), other.rows()]).argsort(stable=True)
        pairs = zip(self[1:], other[1:], strict=True)
        return Edges(self.offsets + other.offsets, *(torch.cat(both)[order] for both in pairs))

    def nearest(self, count: int) -> "Edges":
        """The `count` nearest of each row. Among equals, the lowest indices stay."""
        is_over = self.offsets.diff() > count
        if not is_over.any():
            return self
        rows = self.rows()
        (places,) = is_over[rows].nonzero(as_tuple=True)
        ranked = places[self.scores[places].argsort(stable=True)]
        ranked = ranked[rows[ranked].argsort(stable=True)]
        is_kept = torch.ones_like(rows, dtype=torch.bool)
        is_kept[ranked] = places - self.offsets[rows[places]] < count
        return self.kept(is_kept)


def checked_radii(r: Numbers, scores: Scores, shape: tuple[int, ...]) -> Tensor:
    """The user's radii, rounded down to the distances' dtype. One stays on the host, with no axes.

    Several are given the `shape` of the queries, (*B, M), and their device.
    """
    radii = as_numbers("the radius r", r).detach()
    if radii.numel() == 1 and radii.dim() <= len(shape) + 1:
        radii = radii.reshape(()).cpu()
    elif not _broadcasts(radii.shape, shape):
        if radii.shape[-1] != 1 or not _broadcasts(radii.shape[:-1], shape):
            raise ValueError(f"r is one radius, or one for each query, {shape}, not of the shape {tuple(radii.shape)}")
        radii = radii[..., 0]
    radii = as_float64(radii)
    least, most = torch.stack(radii.aminmax()).tolist() if radii.numel() else (0, 0)
    if math.isnan(least):
        raise ValueError("the radius r is NaN" if not radii.dim() else "the radius r is NaN for some query")
    if least < 0 and not scores.measure.is_signed:
        raise ValueError(f"the radius r cannot be negative, and is {least:g}")
    if scores.box is not None:
        half = scores.box.detach().min().item() / 2
        reach = math.sqrt(most) if scores.measure is METRICS["sqeuclidean"] else most
        if reach > half * (1 + torch.finfo(scores.box.dtype).eps):  # the lengths were rounded
            raise ValueError(
                f"the radius r = {most:g} reaches past half the box, {half:g}, and so to several images of a point: "
                "use a smaller radius, or a box that holds copies of this one"
            )
    rounded = radii.to(scores.dtype)
    radii = _next(rounded, -math.inf).where(rounded > radii, rounded)
    return radii.to(scores.queries.device).expand(shape) if radii.dim() else radii


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


def _next(numbers: Tensor, toward: float) -> Tensor:
    return numbers.nextafter(numbers.new_tensor(toward))


def _widened(limits: Tensor, dtype: torch.dtype) -> Tensor:
    """The largest numbers of a dtype at least as wide that round to no more than the limits."""
    if limits.dtype == dtype:
        return limits
    wide = limits.to(dtype)
    above, below = (_next(limits, toward).to(dtype) - wide for toward in (math.inf, -math.inf))
    halfway = wide + above.where(above.isfinite(), -below).nan_to_num(0, 0, 0) / 2
    return halfway.where(halfway.to(limits.dtype) <= limits, _next(halfway, -math.inf))


class Balls:
    """The pairs that lie within their query's radius, and are not masked out."""

    def __init__(self, scores: Scores, radii: Tensor, shape: tuple[int, ...], options: Any) -> None:
        """`radii` are from `checked_radii`, for the queries of this `shape`."""
        self._scores, self._radii, self._shape, self._options = scores, radii, shape, options
        expression = scores.masked._expression
        self._dtype = torch.promote_types(expression.ranked_dtype or scores.dtype, scores.dtype)
        wide = _widened(radii, self._dtype)
        order = scores.measure.order
        self._may_underflow = False
        self._is_scaled = radii.new_zeros((), dtype=torch.bool)  # for each radius: whether it needs the scaled norm
        self._wide_radii = wide
        if order is None:
            self._formula, self._limits = scores.formula, scores.measure.limit(wide)
            return
        # As in a search (runtime/norms.py), a norm goes by its plain sum, except in rows where that is out of range.
        self._formula = scores.formula._map(plain_sum)
        self._limits = largest_square(wide) if order == 2 else above_power(wide, order)
        least, most = trusted_sums(self._dtype)
        self._may_underflow, may_overflow = _may_leave_range(scores, order, self._dtype)
        if self._may_underflow:
            self._is_scaled = self._limits < least
        if may_overflow:
            self._is_scaled = self._is_scaled | (self._limits >= most)

    def count(self) -> int:
        """About how many pairs there are. It takes a sum, whose memory does not grow with them."""
        if self._is_scaled.any():
            _, is_inside = self._compared(self._scaled_norm, self._wide_radii)
            options = self._for_any_engine
        else:
            _, is_inside = self._compared(self._formula, self._limits)
            options = self._options
        with torch.no_grad():
            counts = is_inside.sum(len(self._shape), **options)
        return int(as_float64(counts).sum())

    def edges(self) -> Edges:
        """All the pairs, with ascending indices in each row."""
        is_scaled = self._is_scaled
        if not is_scaled.any():
            edges = self._plain(self._limits)
        elif is_scaled.all():
            return self._scaled(self._wide_radii)
        else:
            edges = self._plain(self._limits.masked_fill(is_scaled, _NOTHING))
        if self._may_underflow and (has_underflowed := self._underflowed_rows(edges)) is not None:
            edges = edges.kept(~has_underflowed[edges.rows()])
            is_scaled = has_underflowed.view(self._shape) | is_scaled
        if not is_scaled.any():
            return edges
        return edges.joined(self._scaled(self._wide_radii.to(is_scaled.device).where(is_scaled, _NOTHING)))

    def _compared(self, formula: LazyTensor, limits: Tensor) -> tuple[LazyTensor, LazyTensor]:
        """The masked formula, and where it is within the limits.

        The mask goes under the one comparison, since every engine then lists the very values that it compared.
        """
        if self._scores.mask is not None:
            formula = formula._map(or_infinity, self._scores.mask)
            limits = limits.clamp(max=torch.finfo(limits.dtype).max)
        return formula, formula <= LazyTensor(limits[..., None, None] if limits.dim() else limits)

    def _listed(self, formula: LazyTensor, limits: Tensor, options: Any) -> tuple[Tensor, Tensor, Tensor]:
        formula, is_inside = self._compared(formula, limits)
        offsets, indices, values = formula._at_nonzero(is_inside, **options)
        return offsets, indices, values[:, 0]

    def _plain(self, limits: Tensor) -> Edges:
        measure = self._scores.measure
        offsets, indices, scores = self._listed(self._formula, limits, self._options)
        distances = self._norms(scores, measure.order) if measure.order else measure.distance(scores)
        edges = Edges(offsets, indices, distances.to(self._scores.dtype), scores.detach())
        if not measure.is_limit_loose and measure.order in (None, 2):
            return edges
        return edges.kept(edges.distances <= (self._radii.flatten()[edges.rows()] if limits.dim() else self._radii))

    def _norms(self, sums: Tensor, order: float) -> Tensor:
        """A power's last bit depends on the device, so it is taken where a search would take it."""
        if order == 2:
            return root(sums)
        device = place(self._formula._expression, self._options).expression.device
        bases = sums.detach().to(device)
        norms = ELEMENTWISE["pow"](bases, bases.new_full((1,), 1 / order), out=None).to(sums.device)
        return with_gradient_of_power(norms, sums, 1 / order)

    def _scaled(self, radii: Tensor) -> Edges:
        offsets, indices, norms = self._listed(self._scaled_norm, radii, self._for_any_engine)
        return Edges(offsets, indices, norms.to(self._scores.dtype), norms.detach())

    @property
    def _scaled_norm(self) -> LazyTensor:
        return self._scores.formula._map(scaled_norm)

    @property
    def _for_any_engine(self) -> Any:
        """The options for the scaled form of a norm, which holds no product for tensor cores."""
        engine = self._options.get("engine")
        return {**self._options, "engine": engine if engine in GENERAL_ENGINES else "auto", "precision": "accurate"}

    def _underflowed_rows(self, edges: Edges) -> Tensor | None:
        """For each row, whether it has a tiny sum with a point that is not equal to its query. None if none has."""
        (places,) = (edges.scores < trusted_sums(self._dtype)[0]).nonzero(as_tuple=True)
        rows, columns = torch.searchsorted(edges.offsets, places, right=True) - 1, edges.indices[places]
        *batch, count = self._shape
        queries, points = (each.detach() for each in (self._scores.queries, self._scores.points))
        queries, points = (each.expand(*batch, *each.shape[-2:]) for each in (queries, points))
        is_out = torch.zeros(math.prod(self._shape), dtype=torch.bool, device=rows.device)
        for part in slices(len(rows), max(_GATHERED_VALUES // queries.shape[-1], 1)):
            batches = torch.unravel_index(rows[part] // count, batch) if batch else ()
            differs = (queries[*batches, rows[part] % count] != points[*batches, columns[part]]).any(-1)
            is_out[rows[part][differs]] = True
        return is_out if is_out.any() else None


def _may_leave_range(scores: Scores, order: float, dtype: torch.dtype) -> tuple[bool, bool]:
    """Whether the sum of powers of some pair that differs may underflow, and whether one may overflow.

    Two numbers that differ do so by at least a unit in the last place of the least magnitude that is not 0.
    """
    tensors = [scores.queries] if scores.points is scores.queries else [scores.queries, scores.points]
    if not all(each.numel() for each in tensors):
        return False, False
    ends = []
    for tensor in tensors:
        magnitudes = tensor.detach().to(dtype).abs().nan_to_num_(0, math.inf)
        ends += [magnitudes.max(), magnitudes.masked_fill_(magnitudes == 0, math.inf).min()]
    found = torch.stack(ends).tolist()
    gap, span = min(found[1::2]) * torch.finfo(dtype).eps / 2, 2 * max(found[::2])
    least, most = trusted_sums(dtype)
    if order < 1:  # such a power brings a number nearer to 1
        return gap < least, span * scores.queries.shape[-1] >= most
    return gap < least ** (1 / order), span >= (most / 2 / scores.queries.shape[-1]) ** (1 / order)
