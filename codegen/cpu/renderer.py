"""Renders the loop IR (codegen/loops.py) as LLVM vector code. Every real is a vector, and every index a scalar."""

import math
import operator
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from itertools import groupby, product, takewhile
from typing import Any, NamedTuple

from ...formulas.analysis.precisions import SUM_BLOCK
from .. import loops
from ..indices import Index
from ..loops import Accumulator, Address, Statement
from .builder import INDEX, Array, Builder, Type, Value, Variable, capped, multiply_add, where
from .functions import lifted_exp
from .lifts import EXPONENTIALS
from .primitives import LONG, SHORT, greatest, least

_LONGEST_UNROLLED = 4


def _lesser(a: Any, b: int) -> Any:
    return min(a, b) if isinstance(a, int) else capped(a, b)


def _clamp(k: Any, start: int, last: int) -> Any:
    if isinstance(k, int):
        return k - start if start <= k <= start + last else last
    return where((k < start) | (k > start + last), last, k - start)


_INDICES: dict[str, Callable[..., Any]] = {
    "leaf": lambda a: a,
    "+": operator.add,
    "*": operator.mul,
    **dict.fromkeys(("//", "udiv"), operator.floordiv),
    **dict.fromkeys(("%", "umod"), operator.mod),
    "min": _lesser,
    "<": operator.lt,
    "within": lambda k, start, end: (k >= start) & (k < end),
    "clamp": _clamp,
    "backwards": lambda k, last: last - k,
}


class Renderer(NamedTuple):
    """The code around a routine supplies its `arrays`, and in `names` the indices that no loop of it counts."""

    builder: Builder
    type: Type
    arrays: dict[str, Array]
    names: dict[str, Any]
    inlines: bool  # whether a long function is written out at each use
    lift: Value | None = None  # a factor on every exponential (lifts.py)

    def value(self, value: loops.Value) -> Value:
        found: Value | float
        if isinstance(value, Address):
            found = self.arrays[value.array].get(self._index(value.index))
        elif isinstance(value, Index):
            found = self.builder.value(self._index(value), INDEX).to(self.type.element)
        else:
            found = self.names[value] if isinstance(value, str) else value
        return self.builder.value(found, self.type)

    def render(self, statement: Statement) -> None:
        names = self.names
        match statement:
            case loops.Compute(name, "less" | "equal" as op, args):
                a, b = map(self.value, args)
                mask = names[f"{name} holds"] = a < b if op == "less" else a.equals(b)
                names[name] = where(mask, self.value(1.0), 0)
            case loops.Compute(name, "where", (test, yes, no)):
                mask = names[f"{test} holds"] if f"{test} holds" in names else self.value(test).differs(0)
                names[name] = where(mask, self.value(yes), self.value(no))
            case loops.Compute(name, op, (argument,)) if op in EXPONENTIALS and self.lift is not None:
                lifted = partial(lifted_exp, is_binary=op == "exp2")
                values = (self.value(argument), self.lift)
                names[name] = self._long(f"lifted_{op}", lifted, *values)
            case loops.Compute(name, op, args) if op in LONG:
                names[name] = self._long(f"shared_{op}", LONG[op], *map(self.value, args))
            case loops.Compute(name, op, args, data):
                names[name] = SHORT[op](*data, *map(self.value, args))
            case loops.Declare(name, size):
                self.arrays[name] = self.builder.array(self.builder.allocate(self.type, size), self.type)
            case loops.Load(name, address):
                names[name] = self.value(address)
            case loops.Mask(name, test, value):
                names[name] = where(self._test(test), self.value(value), 0)
            case loops.Store(Address(name, index), value):
                self.arrays[name].put(self._index(index), self.value(value))
            case loops.Init((accumulator,)):
                names[accumulator.name] = _Fold(accumulator, self.value(0.0))
            case loops.Update(accumulator, factors, position):
                names[accumulator.name].update(list(map(self.value, factors)), lambda: self.value(position))
            case loops.Flush(accumulator, level, test):
                with self.builder.when(self._test(test), is_rare=True) if level == "run" else nullcontext():
                    names[accumulator.name].flush(level)  # `_render_loop` comes here only at the start of a block
            case loops.Result(name, accumulator):
                names[name] = names[accumulator.name].result()
            case _:
                raise NotImplementedError(f"lanes share no fold on a CPU, so it has no {type(statement).__name__}")

    def _long(self, name: str, function: Callable[..., Value], *arguments: Value) -> Value:
        return function(*arguments) if self.inlines else self.builder.call_shared(name, function, *arguments)

    def _index(self, index: Index | int) -> Any:
        """The index as a `Value`, or as a Python integer if it is known already."""

        def compute(each: Index | int | str, args: list[Any]) -> Any:
            if isinstance(each, Index):
                return _INDICES[each.op](*args)
            return self.names[each] if isinstance(each, str) else each

        return loops.evaluate(index, {}, lambda each: getattr(each, "args", ()), compute)

    def _test(self, test: Index) -> Value:
        return self.builder.value(self._index(test), Type("i1"))


def render(statements: Iterable[Statement], *renderers: Renderer) -> None:
    """Several renderers, one for each of some columns, share every loop, and so its loads of the rows.

    Within a loop each has its statements together, since interleaving them would take more registers.
    """
    for is_loop, run in groupby(statements, lambda each: isinstance(each, loops.Loop)):
        for renderer, statement in product(renderers[:1] if is_loop else renderers, run):
            if isinstance(statement, loops.Loop):
                _render_loop(statement, renderers)
            else:
                renderer.render(statement)


def _render_loop(loop: loops.Loop, renderers: tuple[Renderer, ...]) -> None:
    def render_at(k: Value | int, statements: tuple[Statement, ...]) -> None:
        for renderer in renderers:
            renderer.names[loop.counter] = k
        render(statements, *renderers)

    builder = renderers[0].builder
    flushes = tuple(takewhile(lambda each: isinstance(each, loops.Flush), loop.body))
    if loop.count <= _LONGEST_UNROLLED and _is_short(loop.body):
        for number in range(loop.count):
            render_at(number, loop.body)
    elif flushes:  # of a long sum. They hold only at the start of a block, so the innermost loop is spared their tests
        with builder.loop(-(-loop.count // SUM_BLOCK)) as block:
            render_at(first := block * SUM_BLOCK, flushes)
            with builder.loop(capped(loop.count - first, SUM_BLOCK)) as k:
                render_at(first + k, loop.body[len(flushes) :])
    else:
        with builder.loop(loop.count) as k:
            render_at(k, loop.body)


def _is_short(body: tuple[Statement, ...]) -> bool:
    is_long = (isinstance(each, loops.Loop) or getattr(each, "op", "") in LONG for each in body)
    return len(body) <= 16 and not any(is_long)


class _Fold:
    """An accumulator's variables."""

    def __init__(self, accumulator: Accumulator, zero: Value) -> None:
        self._op = op = accumulator.op
        start = 0 if op == "sum" else math.inf if op in ("min", "argmin") else -math.inf
        self._best = Variable(zero.builder.value(start, zero.type))
        self._position = Variable(zero) if op.startswith("arg") else None
        # Each level is flushed into the next. The last of three is in float64. Only the first deserves registers.
        above = (zero, zero.to("double"))[: len(accumulator.levels)] if accumulator.levels else ()
        self._sums = [self._best, *(Variable(each, in_memory=True) for each in above)]

    def update(self, factors: list[Value], position: Callable[[], Value]) -> None:
        best = self._best.get()
        value = factors[0]
        if self._position:  # the first wins a tie, and the first NaN wins over all
            wins = ~(value >= best if self._op == "argmin" else value <= best) & best.equals(best)
            self._best.set(where(wins, value, best))
            self._position.set(where(wins, position(), self._position.get()))
        elif self._op == "sum":
            self._best.set(best + value if len(factors) == 1 else multiply_add(value, factors[1], best))
        else:
            self._best.set((least if self._op == "min" else greatest)(best, value))

    def flush(self, level: str) -> None:
        part, total = self._sums[1:3] if level == "run" else self._sums[:2]
        before = total.get()
        total.set(before + part.get().to(before.type.element))
        part.set(0)

    def result(self) -> Value:
        if self._position:
            return self._position.get()
        first, *others = (each.get() for each in self._sums)
        total = first
        for other in others:
            total = other + total.to(other.type.element)
        return total.to(first.type.element)
