"""Renders the loop IR (codegen/loops.py) as CUDA. Its primitives and folds are defined in kernels/operations.cuh."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, assert_never

from .. import loops
from ..indices import Index
from ..loops import Accumulator, Address, Statement, Value

REALS = {4: "float", 8: "double"}  # by their bytes

# Only a sum needs parentheses: the right operand of a product, a quotient or a remainder is a number.
_INDICES = {
    "leaf": "{}",
    "+": "({} + {})",
    "*": "{} * {}",
    "//": "{} / {}",
    "%": "{} % {}",
    "udiv": "{} / {}u",
    "umod": "u32({}) % {}",
    "min": "min({}, {})",
    "<": "{} < {}",
    "or": "{} || {}",
    "within": "{0} >= {1} && {0} < {2}",
    # It is unsigned, since before CUDA 13.4 the assembler can miscompile one max(0, min(...)) of another for Hopper.
    "clamp": "((int)min(u32({} - {}), {}u))",
    "backwards": "({1} - {0})",
    "piece": "(({} + lane) * {} + {})",
}
_INFIX = {"add": " + ", "sub": " - ", "mul": " * "}  # any other primitive is the function op::NAME
_LONGEST_CHAIN = 96  # of dependent operations: the assembler's time grows with its square, unless a call ends it
_BLOCKED_SUMS = {1: "blocked_sum<false>", 2: "blocked_sum<true>"}  # by the number of levels


class Printer:
    """`writers` names the function that takes (index, value) for each array that is not written by a subscript."""

    def __init__(self, writers: Mapping[str, str] | None = None) -> None:
        self._writers = writers or {}
        self._indices: dict[Any, str] = {}
        self._declared: set[str] = set()  # the thread's own arrays
        self._depths: dict[Value, int] = {}  # of each value: the longest chain of operations that leads to it

    def body(self, statements: Iterable[Statement], depth: int = 2) -> str:
        return "\n".join("  " * depth + line for statement in statements for line in self._lines(statement))

    def value(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        if value == math.inf:
            return "infinity()"
        if isinstance(value, Address):
            return self._entry(value)
        return f"real({self._index(value) if isinstance(value, Index) else value})"

    def values(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.value, values))

    def _lines(self, statement: Statement) -> Iterator[str]:
        match statement:
            case loops.Compute():
                yield f"const real {statement.name} = {self._computed(statement)};"
            case loops.Declare(array, size):
                self._declared.add(array)
                yield f"real {array}[{size}];"
            case loops.Load(name, address):
                yield f"const real {name} = {self._entry(address)};"
            case loops.Mask(name, test, value):  # a compiler may drop an addition of -0, but not one of 0
                yield f"const real {name} = {self._index(test)} ? {self.value(value)} : real(-0.0);"
            case loops.Store(Address(array, index), value) if array in self._writers:
                yield f"{self._writers[array]}({self._subscript(index)}, {self.value(value)});"
            case loops.Store(address, value):
                yield f"{self._entry(address)} = {self.value(value)};"
            case loops.Loop(k, count, unroll, body):
                yield f"#pragma unroll {unroll}" if unroll else "#pragma unroll"
                yield from self._block(f"for (int {k} = 0; {k} < {count}; {k}++)", body)
            case loops.If(test, body):
                yield from self._block(f"if ({self._index(test)})", body)
            case loops.Init(accumulators):
                first = accumulators[0]
                extent = "" if first.slot is None else f"[{len(accumulators)}]"
                yield f"fold::{_BLOCKED_SUMS.get(len(first.levels), first.op)} {first.name}{extent};"
            case loops.Update(accumulator, (value,), position):
                yield f"{_state(accumulator)}.add({self.value(value)}, {self._index(position)});"
            case loops.Update(accumulator, factors):
                yield f"{_state(accumulator)}.add_product({self.values(factors)});"
            case loops.Flush(accumulator, level, test):
                yield f"if ({self._index(test)}) {_state(accumulator)}.end_{level}();"
            case loops.Join(accumulator, lanes):
                yield f"fold::join<{lanes}>({_state(accumulator)});"
            case loops.Result(name, accumulator):
                yield f"const real {name} = {_state(accumulator)}.result();"
            case loops.Scatter(address, accumulators, lanes):
                yield f"{self._entry(address)} = fold::scatter<{lanes}, {len(accumulators)}>({accumulators[0].name});"
            case _:
                assert_never(statement)

    def _computed(self, statement: loops.Compute) -> str:
        op, args = statement.op, statement.args
        call = f"{instance(f'op::{op}', *statement.data)}({self.values(args)})"
        text = _INFIX[op].join(map(self.value, args)) if op in _INFIX else call
        depth = self._depths[statement.name] = (1 + max(self._depths.get(arg, 0) for arg in args)) % _LONGEST_CHAIN
        return text if depth else f"op::identity({text})"

    def _block(self, opening: str, body: Iterable[Statement]) -> Iterator[str]:
        yield f"{opening} {{"
        yield from ("  " + line for statement in body for line in self._lines(statement))
        yield "}"

    def _entry(self, address: Address) -> str:
        """An input that lanes read in pieces is a `SharedLine` (kernels/memory.cuh), addressed from the lane's own."""
        is_input = address.array not in self._declared
        match address.index:
            case Index(op="+", args=(int(offset), Index(op="piece", args=(first, _, m)))) if is_input:
                return f"{address.array}.after({self._index(first)})[{offset} + {self._index(m)}]"
        return f"{address.array}[{self._subscript(address.index)}]"

    def _subscript(self, index: Index | int) -> str:
        """The index, without the parentheses around a sum."""
        text = self._index(index)
        return text[1:-1] if isinstance(index, Index) and index.op == "+" else text

    def _index(self, index: Index | int | str) -> str:
        return loops.evaluate(index, self._indices, lambda each: getattr(each, "args", ()), _spell_index)


def instance(template: str, *arguments: object) -> str:
    """A C++ template with these arguments, or a plain name if there are none."""
    return f"{template}<{', '.join(map(str, arguments))}>" if arguments else template


def header_source(name: str, real_bytes: int = 4) -> str:
    """The source of the kernels that kernels/NAME.cuh defines by itself, whatever the formula."""
    return f'using real = {REALS[real_bytes]};\n#include "{name}.cuh"\n'


def _spell_index(index: Index | int | str, args: list[str]) -> str:
    return _INDICES[index.op].format(*args) if isinstance(index, Index) else str(index)


def _state(accumulator: Accumulator) -> str:
    return accumulator.name if accumulator.slot is None else f"{accumulator.name}[{accumulator.slot}]"
