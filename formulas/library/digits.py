"""Exact arithmetic on integers that floats cannot hold, as digits in base 2^16 that they can.

An integer subformula stays in floats wherever its range shows that to be exact, or rounding to be harmless. It takes
digits only where rounding would be amplified: in a difference, a comparison, a remainder or a floored quotient. The
rest of the formula keeps its dtype, and its tensor cores.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import lru_cache, partial, reduce
from itertools import pairwise
from operator import neg
from typing import NamedTuple

from ..graph import PAIR, REARRANGEMENTS, ZERO, Node, apply, constant, permute, spread, variable, walk, window
from ..operations import equal, less, plus, where
from .tensors import Lookup, lookup

BITS = 16  # in a digit
COUNT = 4  # digits in an int64
BASE = 1 << BITS
INT64 = 1 << 63  # the largest magnitude of an int64
_MOST_DIGIT = 1 << 23  # digits need no carry until they reach this: float32 holds the sum of two
_PIECE = 1 << 9  # a long sum cuts each digit into its multiples of this, and what is left
_MOST_TERMS = _MOST_DIGIT // _PIECE
_MOST_RANGE = 1 << 70  # ranges are clamped to this, well past int64
_MOVES = REARRANGEMENTS - {"collect"}


class Operation(IntEnum):
    """What the primitive "int64" computes. Stored programs hold these numbers."""

    MULTIPLY, QUOTIENT, REMAINDER = range(3)


class Range(NamedTuple):
    """The bounds of a subformula's values."""

    low: int
    high: int
    is_whole: bool = True  # a Python number may have a fraction
    digits: int = COUNT  # how many digits a variable's data has

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)


class Source(NamedTuple):
    """A variable to add: the digits of variable `number`, feature by feature and lowest first, or its fraction."""

    number: int
    is_fraction: bool = False


class Exact(NamedTuple):
    """A reduction's terms with exact integer arithmetic, and the data that they need."""

    terms: tuple[Node, ...]
    sources: tuple[Source, ...]  # the added variables, which are numbered after the others
    rounded: frozenset[int]  # the variables whose large values get rounded, in a result or in arithmetic on floats
    is_large: bool  # whether the first term's own value may be an integer that floats round


class _Number(NamedTuple):
    """Σ digits[k] · BASE^k + rest."""

    digits: tuple[Node, ...]
    most: int  # the largest magnitude of a digit
    rest: Node = ZERO  # a fraction, or what a product lost by wrapping


@lru_cache(maxsize=1024)
def exact_integers(terms: tuple[Node, ...], ranges: tuple[Range | None, ...], limit: int) -> Exact:
    """Rewrites the terms so that no rounding of an integer is amplified.

    `ranges` has an entry for each variable, None for floats. The formula's dtype holds all integers up to `limit`.
    """
    return _Rewriting(terms, ranges, limit).result()


class _Rewriting:
    """For each node of some terms: its range, its rewritten value as a float, and where needed its digits."""

    def __init__(self, terms: tuple[Node, ...], ranges: tuple[Range | None, ...], limit: int) -> None:
        self._terms = terms
        self._limit = limit
        self._first_source = len(ranges)
        self._ranges: dict[Node, Range] = {}
        self._floats: dict[Node, Node] = {}
        self._numbers: dict[Node, _Number] = {}
        self._sources: list[Source] = []
        self._from_tables: set[Node] = set()  # the integers that a bad index makes NaN, which no digits can hold
        divided = set(walk(node for node in walk(terms) if _is_division(node)))
        for node in walk(terms):
            is_variable = node.op == "variable"
            found = ranges[node.data[0]] if is_variable else _range(node, self._ranges, limit, node in divided)
            if found:
                self._ranges[node] = found
                if lookup(node) or not self._from_tables.isdisjoint(_operands(node)):
                    self._from_tables.add(node)
            self._floats[node] = node.with_args(*(self._floats[arg] for arg in node.args))
            if exact := self._exact_float(node):
                for operand in filter(self._from_tables.__contains__, _operands(node)):
                    exact = where(equal(self._floats[operand], self._floats[operand]), exact, self._floats[node])
                self._floats[node] = exact

    def result(self) -> Exact:
        leaving = [
            arg
            for node in self._floats
            for arg in node.args
            if not all(each in self._ranges for each in node.args[-2:]) or node not in self._ranges
        ]
        large = walk([*leaving, *self._terms], stop=lambda node: not self._is_large(node))
        rounded = frozenset(node.data[0] for node in large if node.op == "variable" and self._is_large(node))
        chosen = [self._terms[0]]
        for node in chosen:  # the values that the first term picks from
            chosen += [arg for arg in node.args[-2:] if node.op in ("where", "neg", "minimum") and arg not in chosen]
        terms = tuple(self._floats[term] for term in self._terms)
        return Exact(terms, tuple(self._sources), rounded, any(map(self._is_large, chosen)))

    def _is_large(self, node: Node) -> bool:
        """Whether the node may hold an integer that a float would round."""
        return node in self._ranges and self._ranges[node].magnitude > self._limit

    def _exact_float(self, node: Node) -> Node | None:
        """The node's value as a float, computed through digits. None where the operation on floats is as good."""
        operands = _operands(node)
        if node not in self._ranges or not all(operand in self._ranges for operand in operands):
            return None
        ranges = [self._ranges[operand] for operand in operands]
        if not any(map(self._is_large, operands)):
            return None
        if node.op in ("less", "equal") and min(each.magnitude for each in ranges) > self._limit // 2:
            a, b = map(self._number, operands)
            is_data = all(each.op == "variable" and each.axes and self._is_large(each) for each in operands)
            if node.op == "equal" and is_data and a is not b:
                return _equal_as_read(a, b)
            return apply(node.op, _value(_added(a, _negated(b))), 0)
        if node.op in ("add", "sub"):
            first, second = ranges
            second = second if node.op == "add" else _range_negated(second)
            cancels = min(first.low, second.low) < 0 < max(first.high, second.high)
            return spread(_value(self._computed(node)), node.size) if cancels else None
        if _is_division(node):
            return spread(_value(self._computed(node)), node.size)
        return None

    def _number(self, root: Node) -> _Number:
        """The node's digits, which are computed once."""
        for node in walk([root], stop=lambda node: node in self._numbers or not self._is_large(node)):
            if node in self._numbers or node not in self._ranges:
                continue
            if self._is_large(node):
                self._numbers[node] = self._computed(node)
            elif self._ranges[node].is_whole:
                small = _Number((self._floats[node], *[ZERO] * (COUNT - 1)), self._ranges[node].magnitude)
                self._numbers[node] = small if small.most <= BASE else _carried(small)
            else:
                self._numbers[node] = _Number((ZERO,) * COUNT, 0, self._floats[node])
        return self._numbers[root]

    def _computed(self, node: Node) -> _Number:
        """The node's digits, from those of its operands."""
        if not node.args:
            return self._read(node) if node.op == "variable" else _of_constant(node.data[0])
        args = [self._number(operand) for operand in _operands(node)]
        a, b = args[0], args[-1]
        match node.op:
            case "add" | "sub":
                return _added(a, b if node.op == "add" else _negated(b))
            case "neg":
                return _negated(a)
            case "abs":
                return _chosen(less(self._floats[node.args[0]], 0), _negated(a), a)
            case "minimum":
                return _chosen(less(_value(_added(a, _negated(b))), 0), a, b)
            case "where" if found := lookup(node):
                return _looked_up(a, found._replace(is_chosen=self._floats[found.is_chosen]))
            case "where":
                return _chosen(self._floats[node.args[0]], a, b)
            case "mul" | "power":
                factors = args if node.op == "mul" else [a] * node.data[0]
                return self._unwrapped(node, reduce(_multiplied, factors))
            case "mod":
                self._check_signed(node)
                remainder = _int64(Operation.REMAINDER, _added(a, _negated(b)), args[1])
                return _added(_trimmed(remainder, self._ranges[node.args[1]]), b)
            case "floor" if len(args) == 2:
                self._check_signed(node)
                return self._unwrapped(node, _int64(Operation.QUOTIENT, a, b), node.args[0].args[0])
            case "floor":
                return a
            case "min" | "max":
                return _extreme(a, node.args[0].size, is_least=node.op == "min")

        def moved(part: Node) -> Node:
            return part if part is ZERO else node.with_args(spread(part, node.args[0].size))

        return _mapped(moved, a) if node.op in _MOVES else _summed(moved, a, node.args[0].size // node.size)

    def _unwrapped(self, node: Node, wrapped: _Number, largest: Node | None = None) -> _Number:
        """The `wrapped` number, with what it lost past int64 put in its rest, so that its value is that of the floats.

        The digits themselves wrap as in PyTorch, which a hash relies on.
        """
        if self._ranges[largest or node].magnitude <= INT64:
            return wrapped
        fits = less(abs(self._floats[largest or node]), INT64 * (1 - 2.0**-20))
        return wrapped._replace(rest=where(fits, 0, self._floats[node] - _value(wrapped)))

    def _check_signed(self, node: Node) -> None:
        leaves = (each for each in walk([node]) if each.op == "variable" and each in self._ranges)
        if any(self._ranges[leaf].high > INT64 for leaf in leaves):
            raise TypeError("remainders and floored quotients take integers up to int64: convert the uint64 data")

    def _read(self, node: Node) -> _Number:
        """A variable's digits. Its data is read as int16, so a digit that reads as negative carries 1 into the next."""
        held = self._ranges[node]
        interleaved = self._source(Source(node.data[0]), node.size * held.digits, node.axes)
        apart = permute(interleaved, (node.size, held.digits), (1, 0))
        read = [window(apart, k * node.size, node.size) for k in range(held.digits)]
        digits = [read[0], *(digit + less(lower, 0) for lower, digit in pairwise(read))]
        if held.high > INT64:
            digits[-1] += less(read[-1], 0) * BASE
        rest = ZERO if held.is_whole else self._source(Source(node.data[0], True), node.size, node.axes)
        return _Number((*digits, *[ZERO] * (COUNT - held.digits)), BASE, rest)

    def _source(self, source: Source, size: int, axes: int) -> Node:
        """The variable that holds this source, which is added if it is new."""
        if source not in self._sources:
            self._sources.append(source)
        return variable(self._first_source + self._sources.index(source), size, axes)


def _operands(node: Node) -> tuple[Node, ...]:
    """The arguments whose digits the node needs. Those of a floored quotient are its dividend and divisor."""
    if node.op == "floor" and node.args[0].op == "div":
        return node.args[0].args
    if found := lookup(node):
        return (found.table,)
    return node.args[1:] if node.op == "where" else node.args


def _is_division(node: Node) -> bool:
    return node.op == "mod" or (node.op == "floor" and node.args[0].op == "div")


def _range(node: Node, known: dict[Node, Range], limit: int, is_divided: bool) -> Range | None:
    """The node's range, from the `known` ranges of its operands, or None if it counts as a float.

    A fold over a pair's features is left to the tiled engines, as a float, unless a remainder or a quotient needs it.
    """
    stays_whole = node.axes != PAIR or is_divided
    if node.op in ("less", "equal"):
        return Range(0, 1)
    if node.op == "positions":
        return Range(0, node.size)
    if node.op == "constant":
        (value,) = node.data
        return Range(int(value // 1), -int(-value // 1), value.is_integer()) if abs(value) < INT64 else None
    if not node.args or not all(operand in known for operand in _operands(node)):
        return None
    args = [known[operand] for operand in _operands(node)]
    a, b = args[0], args[-1]
    is_whole = all(arg.is_whole for arg in args)
    ends: Sequence[int]
    match node.op:
        case "add" | "sub":
            b = b if node.op == "add" else _range_negated(b)
            ends = a.low + b.low, a.high + b.high
        case "neg":
            ends = -a.high, -a.low
        case "abs":
            ends = 0, a.magnitude
        case "minimum" | "where":
            ends = a.low, a.high, b.low, b.high
        case "mul" if is_whole:
            ends = a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high
        case "power" if is_whole and node.data[0] < 64:
            ends = 0, a.low ** node.data[0], a.high ** node.data[0]
        case "mod" if is_whole:
            ends = min(args[1].low, 0) + b.low, max(args[1].high, 0) + b.high
        case "floor" if is_whole:
            ends = 0 if min(a.low, b.low) >= 0 else -a.magnitude, a.magnitude
        case "sum" | "collect" if stays_whole and (count := node.args[0].size // node.size) <= _MOST_TERMS:
            ends = a.low * count, a.high * count
        case "min" | "max" if stays_whole:
            ends = a.low, a.high
        case op if op in _MOVES:
            ends = 0, a.low, a.high
        case _:
            return None
    found = Range(max(min(ends), -_MOST_RANGE), min(max(ends), _MOST_RANGE), is_whole)
    is_for_tensor_cores = node.op in ("mul", "power") and not stays_whole and node.size > 1
    return None if is_for_tensor_cores and found.magnitude > limit else found


def _range_negated(held: Range) -> Range:
    return held._replace(low=-held.high, high=-held.low)


def split(value: int, count: int = COUNT) -> list[int]:
    """The digits of a Python integer. Only the last has a sign."""
    return [*(value // BASE**k % BASE for k in range(count - 1)), value // BASE ** (count - 1)]


def _of_constant(value: float) -> _Number:
    return _Number(tuple(map(constant, split(int(value // 1)))), BASE, constant(value % 1))


def _plus(a: Node, b: Node) -> Node:
    """a + b, with no node for a zero or for the negation of b."""
    if b.op == "neg" and a is not ZERO:
        return a - b.args[0]
    return plus(a, b)


def _value(number: _Number) -> Node:
    """The number as a float, summed from the highest digit: a small value is exact, and others keep leading bits."""
    total = ZERO
    for digit in reversed(number.digits):
        total = _plus(ZERO if total is ZERO else total * BASE, digit)
    return _plus(total, number.rest)


def _equal_as_read(a: _Number, b: _Number) -> Node:
    """a == b for two variables, whose digits are equal if their data is. Three floats hold the four digits.

    A mask on labels thus needs no subtraction.
    """

    def words(number: _Number) -> tuple[Node, ...]:
        lowest, second, third, highest = number.digits
        upper_byte = apply("floor", second * (1 / 256))
        return (
            lowest + (second - upper_byte * 256) * BASE,
            _plus(upper_byte, third if third is ZERO else third * 256),
            highest,
        )

    tests = (equal(u, v) for u, v in zip(words(a), words(b), strict=True) if u is not v)
    return reduce(lambda rest, test: where(test, rest, 0), tests)


def _negated(number: _Number) -> _Number:
    return _mapped(neg, number)


def _added(a: _Number, b: _Number) -> _Number:
    total = _Number(tuple(map(_plus, a.digits, b.digits)), a.most + b.most, _plus(a.rest, b.rest))
    return total if total.most <= _MOST_DIGIT else _carried(total)


def _carried(number: _Number) -> _Number:
    """The same number after one round of carries, which makes its digits small again."""
    digits = []
    carry = ZERO
    for digit in number.digits[:-1]:
        above = ZERO if digit is ZERO else apply("floor", digit * (1 / BASE))
        digits.append(_plus(digit if digit is ZERO else digit - above * BASE, carry))
        carry = above
    return _Number((*digits, _plus(number.digits[-1], carry)), 2 * BASE, number.rest)


def _chosen(test: Node, a: _Number, b: _Number) -> _Number:
    """a where the test is not 0, and b elsewhere."""
    both = zip((*a.digits, a.rest), (*b.digits, b.rest), strict=True)
    *digits, rest = (yes if yes is no else where(test, yes, no) for yes, no in both)
    return _Number(tuple(digits), max(a.most, b.most), rest)


def _looked_up(table: _Number, found: Lookup) -> _Number:
    """The line that `found` chooses, from the digits of its table."""
    return _mapped(lambda part: found._replace(table=spread(part, found.table.size)).line, table)


def _mapped(move: Callable[[Node], Node], number: _Number) -> _Number:
    """The number with `move` applied to each of its parts. It must be linear, as a rearrangement of features is."""
    *digits, rest = (part if part is ZERO else move(part) for part in (*number.digits, number.rest))
    return _Number(tuple(digits), number.most, rest)


def _summed(total: Callable[[Node], Node], number: _Number, count: int) -> _Number:
    """The sums of `count` features each that `total` takes. Many digits would round, so they are added in pieces."""
    number = _carried(number)
    if number.most * count <= _MOST_DIGIT:
        return _mapped(total, number)._replace(most=number.most * count)
    digits = []
    carry = ZERO
    for digit in number.digits[:-1]:
        pieces = apply("floor", digit * (1 / _PIECE))
        high, low = total(pieces), total(digit - pieces * _PIECE)
        above = apply("floor", high * (_PIECE / BASE))
        digits.append(_plus(low + (high * _PIECE - above * BASE), carry))
        carry = above
    return _carried(_Number((*digits, _plus(total(number.digits[-1]), carry)), _MOST_DIGIT, total(number.rest)))


def _extreme(number: _Number, size: int, is_least: bool) -> _Number:
    """The least or the greatest of its `size` features, by comparing one half with the other until one is left."""
    number = _mapped(partial(spread, size=size), number)
    while size > 1:
        half = -(-size // 2)
        a, b = (_mapped(partial(window, start=start, size=half), number) for start in (0, size - half))
        is_less = less(_value(_added(a, _negated(b))), 0)
        number, size = _chosen(is_less, a, b) if is_least else _chosen(is_less, b, a), half
    return number


def _multiplied(a: _Number, b: _Number) -> _Number:
    for small, other in ((a, b), (b, a)):
        if set(small.digits[1:]) == {ZERO} and small.most * other.most <= _MOST_DIGIT:
            digits = tuple(digit if digit is ZERO else digit * small.digits[0] for digit in other.digits)
            return _Number(digits, small.most * other.most)
    return _int64(Operation.MULTIPLY, a, b)


def _trimmed(remainder: _Number, modulus: Range) -> _Number:
    """The remainder, with the constant 0 for each digit that is too high for a positive modulus."""
    kept = COUNT if modulus.low < 0 else -(-modulus.high.bit_length() // BITS) or 1
    return remainder._replace(digits=(*remainder.digits[:kept], *[ZERO] * (COUNT - kept)))


def _int64(operation: Operation, a: _Number, b: _Number) -> _Number:
    return _Number(tuple(apply("int64", *a.digits, *b.digits, data=(int(operation), k)) for k in range(COUNT)), BASE)
