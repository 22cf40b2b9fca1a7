"""How points are scaled into the tensor cores' range, for the products and for a second product (kernels/wide.cuh)."""

from typing import NamedTuple

from ...formulas.analysis.plan import Plan
from ...formulas.analysis.precisions import CODES, Precision
from ...formulas.graph import ONE, PARAMETER, ZERO, Node, apply, fold, spread
from ...formulas.library.norms import largest_magnitude
from ...formulas.operations import NAN, less, where

_TOP = 2.0**14  # a packed point's largest feature is at least this, and less than twice it (kernels/formats.cuh)
_SCALABLE = 2.0**110  # a column with a larger entry cannot be packed
# The largest entry that can be packed where a softmax's scores take the logarithm of their column's scale. That
# logarithm lifts a row's shift above its largest score.
_SCALE_IN_SCORE = 2.0**20
_SPIKE = 2.0**10  # an entry this far above its feature's typical size costs the column's other entries their digits
_LEAST_ENTRY = 2.0**-7  # an entry that is packed to this size keeps 18 bits


def packed(side: Node, precision: Precision) -> Node:
    """One side of a product as the tensor cores take it: integers as they are, and floats over their point's scale."""
    if precision is CODES:
        return side
    return integer_side(side)[0] if precision.is_integer else side * (ONE / scale_of(side))


def integer_side(side: Node) -> tuple[Node, ...]:
    """Splits one side of an integer product into its variable, and the constant that multiplies it."""
    return side.args or (side, ONE)


def scale_of(side: Node) -> Node:
    """The power of two by which a point is divided when it is packed."""
    return apply("scale", largest_magnitude(side))


class SecondProduct(NamedTuple):
    """The sides of a wide weight left_i · right_j + row_i, rescaled so that the tensor cores can take `right`.

    The scale also tells where fp16's range may not do (kernels/small_entries.cuh). It is negative for a column with
    an entry of 0. Its last bit is set for one with an entry too small to pack, or the bit before if a spike made it so.
    """

    packed: Node  # the right side as it is stored
    scale: Node  # for each column, what multiplies its packed entries
    poison: Node  # NaN for a column that cannot be packed, and else 0
    left: Node
    row: Node
    right: Node  # the right side before it is packed
    is_signed: Node = ZERO  # for each feature, whether it has both signs
    is_in_score: bool = False  # whether a softmax's scores take the scale, as its logarithm


def second_product(plan: Plan) -> SecondProduct | None:
    """Scales each feature to a typical size of 1, and then each column to the top of fp16's range."""
    if plan.factor is None:
        return None
    left, right = plan.factor.left, plan.factor.right
    is_scaled = plan.precision.format != "f64"
    if is_scaled:
        typical = Node("balance", (ONE / right, right), (), right.size, PARAMETER)
        left, right = left * typical, right * (ONE / typical)
    is_in_score = plan.precision.is_half and plan.reduction.kind == "exp_sum"
    fits = less(largest_magnitude(right), _SCALE_IN_SCORE if is_in_score else _SCALABLE)
    unscaled = SecondProduct(
        packed=where(fits, right, 0),
        scale=ONE,
        poison=where(fits, 0, NAN),
        left=spread(left, right.size),
        row=spread(plan.factor.row, right.size),
        right=where(fits, right, 0),
        is_in_score=is_in_score,
    )
    if not is_scaled:
        return unscaled
    entries = packed(right, plan.precision)
    scale = scale_of(right) * _TOP
    if plan.precision.is_split:
        # A feature of both signs may cancel anyway, so it needs only the digits of its typical size.
        has_both_signs = Node("has_both_signs", (plan.factor.right,), (), right.size, PARAMETER)
        is_signed = ONE if plan.factor.is_difference else has_both_signs
        sizes = apply("abs", right)
        is_spike = less(_SPIKE, largest_magnitude(right))
        has_zero = fold("max", where(is_signed, 0, apply("equal", sizes, 0)))
        is_tiny = less(0, sizes) * less(sizes, scale_of(right) * _LEAST_ENTRY)
        has_tiny = fold("max", where(is_signed, is_spike, 1) * is_tiny)
        sign = where(has_zero, -1, 1)
        entries *= sign
        scale = scale * sign * where(has_tiny, where(is_spike, 1 + 2.0**-22, 1 + 2.0**-23), 1)
        unscaled = unscaled._replace(is_signed=is_signed)
    return unscaled._replace(packed=where(fits, entries, 0), scale=where(fits, scale, 0))


def second_format(plan: Plan) -> str:
    """The format of a second product. Scaled fp16 has at least the digits of any other but fp64.

    A result in bf16 can show entries 2^-126 below its largest, and so needs the range of bf16 itself.
    """
    return plan.precision.format if plan.precision.format == "f64" or plan.precision.is_half else "f16"
