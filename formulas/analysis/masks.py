"""How a list of a mask's pairs is put as a search, so that it can use a search's bounds, filters and walks."""

from functools import lru_cache, reduce
from typing import NamedTuple

from ..graph import COLUMN, ONE, PAIR, Node, walk
from ..library.masks import is_mask
from ..operations import INFINITY, compared_sides, times, where
from ..reductions import Reduction


class Ranking(NamedTuple):
    """A formula by which a row's pairs that pass a mask come before all its others, unless their key is inf."""

    key: Node
    sign: int = 0  # unless it is 0, the key of a pair that passes is `compared` times this
    compared: Node | None = None  # the pair's value that the mask compares with `limit`
    limit: Node | None = None  # it is the same for all of a row's columns


def listing(mask: Node, weight: Node = ONE) -> Reduction:
    """The reduction of a kernel that lists pairs: its value is 0 at those to list, and inf at all others."""
    return Reduction("smallest", where(mask, 0, INFINITY), weight)


def tied(mask: Node) -> Ranking:
    """The ranking of any mask. The pairs that pass it tie, and so come in the order of their columns."""
    return Ranking(where(mask, 0, 1))


@lru_cache(maxsize=1024)
def ranking(mask: Node) -> Ranking:
    """Ranks by a value that the mask compares with a row's limit, so that a search can rule out the distant pairs.

    A mask that has no such comparison is `tied`.
    """
    factors = _factors(mask)
    for factor in factors:
        if not (sides := compared_sides(factor)):
            continue
        for sign, (own, limit) in ((1, sides), (-1, sides[::-1])):
            # A search takes a norm by other steps than a mask does, and so may round it differently.
            if own.axes == PAIR and not limit.axes & COLUMN and own.op != "ranked_by":
                key = own if sign > 0 else -own
                others = [each for each in factors if each is not factor]
                return Ranking(where(reduce(times, others), key, INFINITY) if others else key, sign, own, limit)
    return tied(mask)


def _factors(mask: Node) -> list[Node]:
    """Masks that must all pass for this one to."""
    if not is_mask(mask):
        return [mask]
    return [node for node in walk([mask], stop=lambda node: node.op != "mul") if node.op != "mul"]
