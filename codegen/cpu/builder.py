"""Writes LLVM's textual IR from Python expressions. A scalar or a number that meets a vector is broadcast."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partialmethod
from itertools import count
from typing import NamedTuple

REALS = {4: "float", 8: "double"}
_BYTES = {"float": 4, "double": 8, "i32": 4, "i64": 8}
_RARELY = ', !prof !{!"branch_weights", i32 1, i32 1000}'  # tells LLVM that a branch seldom takes its first label


class Type(NamedTuple):
    element: str
    lanes: int = 0  # 0 for a scalar

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def is_real(self) -> bool:
        return self.element in REALS.values()

    @property
    def element_bytes(self) -> int:
        return _BYTES[self.element]

    @property
    def integers(self) -> Type:
        """The integer type of the same size."""
        return self.of(f"i{8 * self.element_bytes}")

    def of(self, element: str) -> Type:
        return Type(element, self.lanes)


INT, INDEX, POINTER, VOID = Type("i32"), Type("i64"), Type("ptr"), Type("void")


class Value:
    """A register or a constant. Integers are signed, but `//` and `%` take them as unsigned. Comparisons give masks."""

    def __init__(self, builder: Builder, type_: Type, name: str) -> None:
        self.builder, self.type, self.name = builder, type_, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def _binary(self, on_reals: str, on_integers: str, other: Operand, is_swapped: bool = False) -> Value:
        a, b = alike(other, self) if is_swapped else alike(self, other)
        instruction = on_reals if a.type.is_real else on_integers
        result = a.type.of("i1") if "cmp" in instruction else a.type
        return self.builder.define(result, f"{instruction} {a}, {b.name}")

    __add__ = __radd__ = partialmethod(_binary, "fadd", "add")
    __sub__ = partialmethod(_binary, "fsub", "sub")
    __rsub__ = partialmethod(_binary, "fsub", "sub", is_swapped=True)
    __mul__ = __rmul__ = partialmethod(_binary, "fmul", "mul")
    __truediv__ = partialmethod(_binary, "fdiv", "sdiv")
    __rtruediv__ = partialmethod(_binary, "fdiv", "sdiv", is_swapped=True)
    __floordiv__ = partialmethod(_binary, "", "udiv")
    __mod__ = partialmethod(_binary, "frem", "urem")
    __and__ = __rand__ = partialmethod(_binary, "", "and")
    __or__ = __ror__ = partialmethod(_binary, "", "or")
    __xor__ = partialmethod(_binary, "", "xor")
    __lshift__ = partialmethod(_binary, "", "shl")
    __rlshift__ = partialmethod(_binary, "", "shl", is_swapped=True)
    __rshift__ = partialmethod(_binary, "", "ashr")
    __lt__ = partialmethod(_binary, "fcmp olt", "icmp slt")
    __le__ = partialmethod(_binary, "fcmp ole", "icmp sle")
    __gt__ = partialmethod(_binary, "fcmp ogt", "icmp sgt")
    __ge__ = partialmethod(_binary, "fcmp oge", "icmp sge")
    equals = partialmethod(_binary, "fcmp oeq", "icmp eq")
    differs = partialmethod(_binary, "fcmp une", "icmp ne")

    def __neg__(self) -> Value:
        return self.builder.define(self.type, f"fneg {self}") if self.type.is_real else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return intrinsic("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the kernel runs")

    def is_nan(self) -> Value:
        return self.differs(self)

    def to(self, element: str) -> Value:
        """The same number in another type. A mask becomes 0 or 1, and a real that is out of range any integer."""
        source, target = self.type, self.type.of(element)
        if source == target:
            return self
        if source.is_real and not target.is_real:
            return self.builder.define(target, f"freeze {self._cast('fptosi', target)}")
        if source.is_real:
            return self._cast("fpext" if element == "double" else "fptrunc", target)
        if target.is_real:
            return self._cast("sitofp", target)
        is_wider = int(element[1:]) > int(source.element[1:])
        return self._cast(("sext" if source.element in _BYTES else "zext") if is_wider else "trunc", target)

    def bits(self) -> Value:
        """A real's bits as an integer, or a mask's as one integer with a bit for each lane."""
        if self.type.is_real:
            return self._cast("bitcast", self.type.integers)
        return self._cast("bitcast", Type(f"i{self.type.lanes}")).to_unsigned()

    def to_unsigned(self) -> Value:
        return self if self.type == INDEX else self._cast("zext", INDEX)

    def as_real(self) -> Value:
        return self._cast("bitcast", self.type.of(REALS[self.type.element_bytes]))

    def any(self) -> Value:
        return self.builder.call("llvm.vector.reduce.or", Type("i1"), self)

    def lowest_bit(self) -> Value:
        """The number of the lowest bit that is set, in an integer other than 0."""
        return self.builder.call("llvm.cttz", self.type, self, self.builder.value(1, Type("i1")))

    def lane(self, number: Value) -> Value:
        return self.builder.define(Type(self.type.element), f"extractelement {self}, {number}")

    def _cast(self, instruction: str, target: Type) -> Value:
        return self.builder.define(target, f"{instruction} {self} to {target}")


Operand = Value | float


def alike(*operands: Operand) -> list[Value]:
    """The operands in one type: that of the widest among those that are no numbers."""
    widest = max((each for each in operands if isinstance(each, Value)), key=lambda each: each.type.lanes)
    return [widest.builder.value(each, widest.type) for each in operands]


def where(test: Value, yes: Operand, no: Operand) -> Value:
    a, b = alike(yes, no)
    if test.type.lanes:
        a, b = (test.builder.value(each, test.type.of(each.type.element)) for each in (a, b))
    return test.builder.define(a.type, f"select {test}, {a}, {b}")


def intrinsic(name: str, *operands: Operand) -> Value:
    values = alike(*operands)
    return values[0].builder.call(f"llvm.{name}", values[0].type, *values)


def multiply_add(a: Operand, b: Operand, c: Operand) -> Value:
    """a · b + c, rounded once if the processor can."""
    return intrinsic("fmuladd", a, b, c)


def joined(vectors: list[Value]) -> Value:
    """A power of two of vectors, end to end. LLVM keeps each in its own registers."""
    if len(vectors) == 1:
        return vectors[0]
    first, second = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    return _shuffled(first, second, range(2 * first.type.lanes))


def strided(vector: Value, first: int, step: int) -> Value:
    return _shuffled(vector, vector, range(first, vector.type.lanes, step))


def _shuffled(first: Value, second: Value, lanes: range) -> Value:
    """Some lanes of two vectors that lie end to end."""
    result, numbers = first.type._replace(lanes=len(lanes)), ", ".join(f"i32 {lane}" for lane in lanes)
    return first.builder.define(result, f"shufflevector {first}, {second}, {result.of('i32')} <{numbers}>")


def capped(a: Value, most: Operand) -> Value:
    """The lesser of the two, and `a` if either is NaN."""
    return where(a > most, most, a)


def floored(a: Value, least: Operand) -> Value:
    """The greater of the two, and `a` if either is NaN."""
    return where(a < least, least, a)


class Array(NamedTuple):
    """Memory whose entry k lies `k * stride` elements on. An entry may be a vector."""

    pointer: Value
    type: Type
    stride: int

    def after(self, elements: Value | int, type_: Type | None = None) -> Array:
        """The array that starts so many elements later. It may have entries of another number of lanes."""
        builder = self.pointer.builder
        text = f"getelementptr {self.type.element}, {self.pointer}, {builder.value(elements, INDEX)}"
        return Array(builder.define(POINTER, text), type_ or self.type, self.stride)

    def get(self, k: Value | int) -> Value:
        text = f"load {self.type}, {self.after(k * self.stride).pointer}, align {self.type.element_bytes}"
        return self.pointer.builder.define(self.type, text)

    def put(self, k: Value | int, value: Operand) -> None:
        builder, pointer = self.pointer.builder, self.after(k * self.stride).pointer
        builder.emit(f"store {builder.value(value, self.type)}, {pointer}, align {self.type.element_bytes}")

    def lane(self, number: Value) -> Array:
        """One lane of each entry."""
        return self.after(number, Type(self.type.element))


class Variable:
    """A value that changes in loops and branches. LLVM keeps it in a register, unless it is `in_memory`."""

    def __init__(self, first: Value, in_memory: bool = False) -> None:
        self._type = first.type
        self._pointer = first.builder.allocate(first.type)
        self._qualifier = "volatile" if in_memory else ""
        self.set(first)

    def get(self) -> Value:
        return self._pointer.builder.define(self._type, f"load {self._qualifier} {self._type}, {self._pointer}")

    def set(self, value: Operand) -> None:
        builder = self._pointer.builder
        builder.emit(f"store {self._qualifier} {builder.value(value, self._type)}, {self._pointer}")


class Builder:
    """One function of a module. `module` has the text of the functions that it calls, by name."""

    def __init__(self, *parameters: Type, module: dict[str, str] | None = None) -> None:
        self.module = {} if module is None else module
        self._names = count()
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self.parameters = [Value(self, each, f"%v{next(self._names)}") for each in parameters]

    def finish(self, name: str, result: Value | None = None, linkage: str = "") -> str:
        """Ends the function, and returns the text of the whole module."""
        head = f"define {linkage} {result.type if result is not None else 'void'} @{name}"
        lines = *self._allocations, *self._lines, f"ret {result if result is not None else 'void'}"
        opening = f"{head}({', '.join(map(str, self.parameters))}) nounwind noinline {{"
        self.module[name] = "\n  ".join([opening, *lines]) + "\n}"
        return "\n".join(self.module.values())

    def emit(self, line: str) -> None:
        self._lines.append(line)

    def define(self, type_: Type, instruction: str) -> Value:
        value = Value(self, type_, f"%v{next(self._names)}")
        self._lines.append(f"{value.name} = {instruction}")
        return value

    def allocate(self, type_: Type, entries: int = 0) -> Value:
        """Room on the stack for one value, or for an array of them."""
        pointer = self.define(POINTER, f"alloca [{entries} x {type_}]" if entries else f"alloca {type_}")
        self._allocations.append(self._lines.pop())
        return pointer

    def value(self, operand: Operand, type_: Type) -> Value:
        """A number as a constant of this type, or a scalar as a vector."""
        if not isinstance(operand, Value):
            text = _literal(operand, type_)
            return Value(self, type_, f"splat ({type_.element} {text})" if type_.lanes else text)
        if operand.type == type_:
            return operand
        assert operand.type == Type(type_.element), (operand.type, type_)
        first = self.define(type_, f"insertelement {type_} poison, {operand}, i32 0")
        return self.define(type_, f"shufflevector {first}, {type_} poison, {type_.of('i32')} zeroinitializer")

    def lane_numbers(self, lanes: int) -> Value:
        return Value(self, Type("i64", lanes), f"<{', '.join(f'i64 {lane}' for lane in range(lanes))}>")

    def call(self, name: str, result: Type, *arguments: Value) -> Value:
        """Calls an intrinsic, which is named for the type of its first argument."""
        first = arguments[0].type
        lanes = f"v{first.lanes}" if first.lanes else ""
        return self.call_function(f"{name}.{lanes}{_suffix(first)}", result, *arguments)

    def call_function(self, name: str, result: Type, *arguments: Value) -> Value:
        """Calls a function that LLVM or the process has."""
        self.module[name] = f"declare {result} @{name}({', '.join(str(each.type) for each in arguments)})"
        call = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if result != VOID:
            return self.define(result, call)
        self.emit(call)
        return Value(self, VOID, "")

    def call_shared(self, name: str, function: Callable[..., Value], *arguments: Value) -> Value:
        """`function(*arguments)`, whose code the module holds only once. Its result has the arguments' type."""
        type_ = arguments[0].type
        name += f".{type_.lanes}{_suffix(type_)}"
        if name not in self.module:
            callee = Builder(*(each.type for each in arguments), module=self.module)
            callee.finish(name, function(*callee.parameters), "internal fastcc")
        return self.define(type_, f"call fastcc {type_} @{name}({', '.join(map(str, arguments))})")

    def array(self, address: Value, type_: Type) -> Array:
        pointer = address if address.type == POINTER else self.define(POINTER, f"inttoptr {address} to ptr")
        return Array(pointer, type_, type_.lanes or 1)

    @contextmanager
    def when(self, test: Value, is_rare: bool = False) -> Iterator[None]:
        body, after = self._label(), self._label()
        self._branch(test, body, after, is_rare)
        yield
        self.emit(f"br label %{after}\n{after}:")

    @contextmanager
    def repeat(self) -> Iterator[Callable[..., None]]:
        """An endless loop. It yields a function that leaves the loop unless its argument holds."""
        start, after = self._label(), self._label()

        def go_on_if(test: Value, is_rare: bool = False) -> None:
            self._branch(test, self._label(), after, is_rare)

        self.emit(f"br label %{start}\n{start}:")
        yield go_on_if
        self.emit(f"br label %{start}\n{after}:")

    @contextmanager
    def loop(self, length: Value | int) -> Iterator[Value]:
        """Counts from 0 up to `length`, which is at least 1."""
        if isinstance(length, int) and length == 1:
            yield self.value(0, INDEX)
            return
        counter = Variable(self.value(0, INDEX))
        with self.repeat() as go_on_if:
            k = counter.get()
            yield k
            counter.set(after := k + 1)
            go_on_if(after < length)

    @contextmanager
    def each_bit(self, bits: Variable) -> Iterator[Value]:
        """A loop over the numbers of the bits that are set, from the lowest. At least one must be. It clears them."""
        with self.repeat() as go_on_if:
            left = bits.get()
            yield left.lowest_bit()
            bits.set(left := left & left - 1)
            go_on_if(left.differs(0))

    def _branch(self, test: Value, yes: str, no: str, is_rare: bool) -> None:
        """Ends a block with a branch to one of two labels, and starts the block of the first."""
        self.emit(f"br {test}, label %{yes}, label %{no}{_RARELY if is_rare else ''}\n{yes}:")

    def _label(self) -> str:
        return f"b{next(self._names)}"


def _literal(number: float, type_: Type) -> str:
    if not type_.is_real:
        return str(int(number))
    rounded = ctypes.c_float(number).value if type_.element == "float" else number
    return f"0x{struct.pack('>d', rounded).hex()}"


def _suffix(type_: Type) -> str:
    return f"f{8 * type_.element_bytes}" if type_.is_real else type_.element
