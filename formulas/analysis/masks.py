"""How a list of a mask's pairs is put as a search, so that it can use a search's bounds, filters and walks."""

from functools import lru_cache, reduce
from typing import NamedTuple

from ..graph import COLUMN, ONE, PAIR, Node
from ..library.masks import is_mask
from ..operations import INFINITY, at_most, times, where
from ..reductions import Reduction


class Ranking(NamedTuple):
    """A formula by which a row's pairs that pass a mask come before all its others, unless their key is inf."""

    key: Node
    sign: int = 0  # unless it is 0, the key of a pair that passes is `compared` times this
    compared: Node | None = None
    limit: Node | None = None  # that it is compared with


def listing(mask: Node, weight: Node = ONE) -> Reduction:
    """The reduction of a kernel that lists pairs: its value is 0 at those to list, and inf at all others."""
    return Reduction("smallest", where(mask, 0, INFINITY), weight)


def tied(mask: Node) -> Ranking:
    """The ranking of any mask. The pairs that pass it tie, and so come in the order of their columns."""
    return Ranking(where(mask, 0, 1))


@lru_cache(maxsize=1024)
def ranking(mask: Node) -> Ranking:
    """By what the mask compares with a row's limit, if anything: a search can then rule out the distant pairs."""
    factors = _factors(mask)
    for factor in factors:
        sides = _sides(factor)
        for sign, (own, limit) in zip((1, -1), (sides, sides[::-1]), strict=True) if sides else ():
            # A search takes a norm by other steps than a mask does, and so may round it differently.
            if own.axes == PAIR and not limit.axes & COLUMN and own.op != "ranked_by":
                key, others = own if sign > 0 else -own, [each for each in factors if each is not factor]
                return Ranking(where(reduce(times, others), key, INFINITY) if others else key, sign, own, limit)
    return tied(mask)


def _factors(mask: Node) -> list[Node]:
    """Masks that must all pass for this one to."""
    if mask.op != "mul" or not all(map(is_mask, mask.args)):
        return [mask]
    return [factor for arg in mask.args for factor in _factors(arg)]


def _sides(mask: Node) -> tuple[Node, ...]:
    """The a and b of a mask that is a < b or a ≤ b, and nothing for any other."""
    if mask.op == "add" and mask.args[0].op == "less" and mask is at_most(*mask.args[0].args):
        return mask.args[0].args
    return mask.args if mask.op == "less" else ()
