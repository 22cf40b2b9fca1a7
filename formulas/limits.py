"""How large a user's formula may be. Past these, compiling it would take hours, or a kernel could not be launched."""

from functools import lru_cache

from .graph import Node, walk

MOST_NODES = 50_000
MOST_DEPTH = 5_000
MOST_CHARACTERS = 1_000_000
MOST_WIDTH = 65_535  # features of a result: a search takes a row of its launch grid for each


class Tally:
    """Checks a growing formula against the limits on nodes and depth. Each node is visited once."""

    def __init__(self) -> None:
        self._depths: dict[Node, int] = {}

    def add(self, *formulas: Node) -> None:
        depths = self._depths
        for node in walk(formulas, stop=depths.__contains__):
            depths[node] = max((depths[arg] + 1 for arg in node.args), default=0)
        check_nodes(len(depths))
        if (depth := max(depths[formula] for formula in formulas)) > MOST_DEPTH:
            raise ValueError(
                f"a formula may nest operations {MOST_DEPTH:,} deep, and this one nests them {depth:,} deep"
            )


def check_nodes(count: int, what: str = "this one") -> None:
    if count > MOST_NODES:
        raise ValueError(f"a formula may have {MOST_NODES:,} nodes, and {what} comes to {count:,}")


@lru_cache(maxsize=1024)
def check_size(*formulas: Node) -> None:
    Tally().add(*formulas)


@lru_cache(maxsize=1024)
def check_reduced(*terms: Node) -> None:
    """Raises if the terms of a reduction are too wide, too deep, or have too many nodes."""
    if (width := max(term.size for term in terms)) > MOST_WIDTH:
        raise ValueError(f"a reduction may give {MOST_WIDTH:,} features, not {width:,}: reduce them in parts")
    Tally().add(*terms)
