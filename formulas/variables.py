"""Relabelling the variables of a formula. Every walk is cached, so a warm call takes none."""

from functools import lru_cache

from .graph import COLUMN, PARAMETER, ROW, Node, rewrite, variable, walk


@lru_cache(maxsize=4096)
def variables(*formulas: Node) -> tuple[Node, ...]:
    """The variables that the formulas use, each once."""
    return tuple(node for node in walk(formulas) if node.op == "variable")


def next_number(*formulas: Node) -> int:
    """The number from which on a pass may add variables of its own."""
    number: int = max(node.data[0] for node in variables(*formulas))
    return number + 1


@lru_cache(maxsize=4096)
def renumber(formula: Node, numbers: tuple[int, ...]) -> Node:
    """The formula with each variable k replaced by variable numbers[k]."""
    if numbers == tuple(range(len(numbers))):
        return formula
    return rewrite([formula], lambda n: variable(numbers[n.data[0]], n.size, n.axes) if n.op == "variable" else n)[0]


@lru_cache(maxsize=4096)
def move(formula: Node, rows_to: int, columns_to: int) -> Node:
    """The formula with its row variables on the axes `rows_to`, and its column variables on `columns_to`."""
    axes = {PARAMETER: PARAMETER, ROW: rows_to, COLUMN: columns_to}
    return rewrite([formula], lambda n: variable(n.data[0], n.size, axes[n.axes]) if n.op == "variable" else n)[0]


def transpose(formula: Node) -> Node:
    """The formula with i and j exchanged."""
    return move(formula, COLUMN, ROW)
