"""Builds a routine of the loop IR: its names, its open scopes, and how far each loop should be unrolled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count

from . import loops
from .indices import Index
from .loops import Statement, Value

PARTIAL_UNROLL = 16
_MOST_NESTED = 768  # a loop around other loops is unrolled only if that gives at most so many operations


class Builder:
    def __init__(self) -> None:
        self._scopes: list[list[Statement]] = [[]]  # the routine, and the loops and conditions that are open in it
        self._names = count()

    @property
    def statements(self) -> tuple[Statement, ...]:
        return tuple(self._scopes[0])

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._names)}"

    def emit(self, statement: Statement) -> None:
        self._scopes[-1].append(statement)

    def define(self, statement: loops.Compute | loops.Mask | loops.Load | loops.Result) -> str:
        self.emit(statement)
        return statement.name

    def compute(self, op: str, *args: Value) -> str:
        return self.define(loops.Compute(self.name("v"), op, args))

    def load(self, address: loops.Address) -> str:
        return self.define(loops.Load(self.name(address.array[0]), address))

    def declare(self, size: int) -> str:
        """A new array, which lasts until the end of the present scope."""
        self.emit(loops.Declare(array := self.name("local"), size))
        return array

    @contextmanager
    def loop(self, length: int, unroll: int | None) -> Iterator[Index]:
        """`unroll` is as in `Loop`. A loop around much other code stays a loop, whatever it says."""
        counter = self.name("k")
        with self.scope(partial(_loop, counter, length, unroll)):
            yield Index("leaf", counter, most=length - 1)

    @contextmanager
    def scope(self, statement: Callable[[tuple[Statement, ...]], Statement]) -> Iterator[None]:
        """Makes what is emitted meanwhile the body of a statement."""
        self._scopes.append([])
        yield
        self.emit(statement(tuple(self._scopes.pop())))


def _loop(counter: str, length: int, unroll: int | None, body: tuple[Statement, ...]) -> loops.Loop:
    is_nest = any(isinstance(each, loops.Loop) for each in body)
    is_long = is_nest and (unroll or length) * written_out(body) > _MOST_NESTED
    return loops.Loop(counter, length, 1 if is_long else unroll, body)


def written_out(body: tuple[Statement, ...]) -> int:
    """The number of operations, with the loops unrolled as they ask."""
    total = 0
    for each in body:
        copies = each.unroll or each.count if isinstance(each, loops.Loop) else 1
        if isinstance(each, loops.Loop | loops.If):
            total += copies * written_out(each.body)
        total += isinstance(each, loops.Compute | loops.Update)
    return total


def rolled(body: tuple[Statement, ...]) -> tuple[Statement, ...]:
    """The same routine with none of its loops unrolled."""
    return tuple(
        replace(each, unroll=1, body=rolled(each.body)) if isinstance(each, loops.Loop) else each for each in body
    )
