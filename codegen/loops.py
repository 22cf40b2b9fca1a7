"""The loop IR: one thread's work on a formula, as immutable records that belong to no target.

loop_lowering.py makes it from formula graphs, and a renderer such as cuda/printer.py spells it. Every name is assigned
once, and is visible until the end of the loop or condition that holds it. Only accumulators and arrays change. The
code around a routine supplies the arrays that it does not declare, and the indices that no loop counts, such as `LANE`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from .indices import Index

K = TypeVar("K")
V = TypeVar("V")


@dataclass(frozen=True)
class Address:
    array: str
    index: Index | int


# A real number: a name, a constant, an index converted to a real, or an entry of an array that nothing writes.
Value = str | float | Index | Address


@dataclass(frozen=True)
class Compute:
    """name = op(*args), for an element-wise primitive. `data` holds its integer parameters, such as an exponent."""

    name: str
    op: str
    args: tuple[Value, ...]
    data: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Mask:
    """name = value if the test holds, and otherwise 0."""

    name: str
    test: Index
    value: Value


@dataclass(frozen=True)
class Declare:
    """An array of the thread's own, whose entries are unset."""

    array: str
    size: int


@dataclass(frozen=True)
class Load:
    name: str
    address: Address


@dataclass(frozen=True)
class Store:
    address: Address
    value: Value


@dataclass(frozen=True)
class Loop:
    """Runs the body for each `counter` in range(count)."""

    counter: str
    count: int
    unroll: int | None  # a hint: the iterations to write out at a time, or None for all
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class If:
    test: Index
    body: tuple[Statement, ...]


Level = Literal["block", "run"]


@dataclass(frozen=True)
class Accumulator:
    """The running state of a fold: a sum, min, max, argmin or argmax over features.

    A long sum keeps a partial sum for each of its `levels`, so that its error does not grow with its length. Terms join
    the block, blocks join the run, and runs join a total in float64.
    """

    name: str
    op: str
    levels: tuple[Level, ...] = ()
    slot: int | None = None  # tells apart the accumulators of one `Scatter`, which share their name


@dataclass(frozen=True)
class Init:
    """Starts accumulators of one name at the identity of their fold."""

    accumulators: tuple[Accumulator, ...]


@dataclass(frozen=True)
class Update:
    """Folds in the feature at `position`. It is one value, or for a sum two factors of a fused multiply-add."""

    accumulator: Accumulator
    factors: tuple[Value, ...]
    position: Index


@dataclass(frozen=True)
class Flush:
    """If the test holds, adds a level's partial sum to the next level, and clears it."""

    accumulator: Accumulator
    level: Level
    test: Index


@dataclass(frozen=True)
class Join:
    """Merges the accumulators of all the lanes, and leaves the outcome in each. Every lane must reach it."""

    accumulator: Accumulator
    lanes: int


@dataclass(frozen=True)
class Result:
    name: str
    accumulator: Accumulator


@dataclass(frozen=True)
class Scatter:
    """Joins n accumulators at once, where each lane stores only the result of number lane // (lanes // n)."""

    address: Address
    accumulators: tuple[Accumulator, ...]
    lanes: int


Statement = Compute | Mask | Declare | Load | Store | Loop | If | Init | Update | Flush | Join | Result | Scatter


def evaluate(root: K, known: dict[K, V], operands: Callable[[K], Sequence[K]], compute: Callable[[K, list[V]], V]) -> V:
    """Computes `root` from its operands, from the left and without recursion. `known` keeps every result."""
    stack: list[tuple[K, Sequence[K] | None]] = [(root, None)]
    while stack:
        top, needed = stack.pop()
        if needed is not None:
            known[top] = compute(top, [known[operand] for operand in needed])
        elif top not in known:
            needed = operands(top)
            stack.append((top, needed))
            stack += [(operand, None) for operand in reversed(needed)]
    return known[root]
