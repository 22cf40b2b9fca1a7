"""The right side of a wide result, as the second product of kernels/wide.cuh takes it."""

from typing import NamedTuple

from ...formulas.analysis.plan import Plan
from ...formulas.analysis.precisions import Precision
from ...formulas.graph import ONE, PARAMETER, Node, apply, fold, spread
from ...formulas.library.norms import largest_magnitude
from ...formulas.operations import NAN, less, where

_TOP = 2.0**14  # a packed point's largest feature is at least this, and less than twice it (kernels/formats.cuh)
_SCALABLE = 2.0**110
_SPIKE = 2.0**10  # an entry of so many times its feature's typical size costs its column's others their digits
_LEAST_ENTRY = 2.0**-7  # packed, an entry of this size keeps 18 bits


def packed(side: Node, precision: Precision) -> Node:
    return integer_side(side)[0] if precision.is_integer else side * (ONE / scale_of(side))


def integer_side(side: Node) -> tuple[Node, ...]:
    """A variable, and the constant that multiplies it."""
    return side.args or (side, ONE)


def scale_of(side: Node) -> Node:
    """A point is its packed line times this power of two."""
    return apply("scale", largest_magnitude(side))


class SecondProduct(NamedTuple):
    """A factor's right side as it is packed, what multiplies each of its columns, and its other sides to match.

    The scale also tells where fp16's range may not do (kernels/small_entries.cuh). It is negative for a column with
    an entry of 0, and has its last bit set for one with an entry too small to pack.
    """

    packed: Node
    scale: Node
    poison: Node  # NaN for a column that cannot be packed, and else 0
    left: Node
    row: Node
    right: Node  # before it is packed


def second_product(plan: Plan) -> SecondProduct | None:
    """Each feature is brought to a typical size of 1, and then each column to the top of fp16's range."""
    if plan.factor is None:
        return None
    left, right, is_scaled = plan.factor.left, plan.factor.right, plan.precision.format != "f64"
    if is_scaled:
        typical = Node("balance", (ONE / right, right), (), right.size, PARAMETER)
        left, right = left * typical, right * (ONE / typical)
    fits = less(largest_magnitude(right), _SCALABLE)
    sides = where(fits, 0, NAN), spread(left, right.size), spread(plan.factor.row, right.size), where(fits, right, 0)
    if not is_scaled:
        return SecondProduct(sides[-1], ONE, *sides)
    entries, scale = packed(right, plan.precision), scale_of(right) * _TOP
    if plan.precision.is_split:
        # A feature of both signs may cancel anyway, so it needs only the digits of its typical size.
        has_both_signs = Node("has_both_signs", (plan.factor.right,), (), right.size, PARAMETER)
        is_signed = ONE if plan.factor.is_difference else has_both_signs
        sizes, is_spike = apply("abs", right), less(_SPIKE, largest_magnitude(right))
        has_zero = fold("max", where(is_signed, 0, apply("equal", sizes, 0)))
        is_tiny = less(0, sizes) * less(sizes, scale_of(right) * _LEAST_ENTRY)
        has_tiny = fold("max", where(is_signed, is_spike, 1) * is_tiny)
        sign = where(has_zero, -1, 1)
        entries, scale = entries * sign, scale * sign * where(has_tiny, 1 + 2.0**-23, 1)
    return SecondProduct(where(fits, entries, 0), where(fits, scale, 0), *sides)


def second_format(plan: Plan) -> str:
    """Scaling gives fp16 the range of the other formats, and it has their bits at least."""
    return "f64" if plan.precision.format == "f64" else "f16"
