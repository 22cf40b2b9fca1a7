"""What an engine is asked to reduce."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Problem(NamedTuple):
    """The data of one reduction over the columns.

    `tensors[k]` holds variable k as (batches or 1, points, features); a parameter has one point.
    There is at least one, and all have the same device and dtype, float32 or float64.
    """

    tensors: Sequence[Tensor]
    batches: int
    rows: int
    columns: int
    kept: int = 0  # how many smallest values a row keeps
    is_half: bool = False  # the user's data was of a half type
    types: tuple[str, ...] = ()  # for the smallest values, if any data was of 8 bits: the names of the user's dtypes
