"""The indices of the loop IR (loops.py). They know their ranges, so a quotient of a matrix's index costs nothing."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import reduce
from operator import add


@dataclass(frozen=True, init=False, repr=False)
class Index:
    """An expression over integers that are never negative, or a condition on them.

    | `op`                                | Meaning                                                             |
    |-------------------------------------|---------------------------------------------------------------------|
    | `leaf(a)`                           | a number, or the name of a counter                                  |
    | `+`, `<`, `or`, `min`               | as in Python                                                        |
    | `*`, `//`, `%`                      | as in Python, with a number on the right                            |
    | `udiv`, `umod`                      | `//` and `%`, where a compiler cannot see that the left is unsigned |
    | `within(k, start, end)`             | start <= k < end                                                    |
    | `clamp(k, start, last)`             | k - start if that lies in 0..last, and otherwise `last`             |
    | `backwards(k, last)`                | last - k                                                            |
    | `piece(first, size, m)`             | (first + lane) * size + m: feature m of the piece that a lane owns  |

    An index nests as deep as a formula's rearrangements do. Its text is its identity, so comparing never recurses.
    """

    op: str = field(compare=False)
    args: tuple[Index | int | str, ...] = field(compare=False)
    text: str
    most: float = field(compare=False)  # a bound on its value
    terms: dict[Index, int] = field(compare=False)  # it is the sum of these multiples, and of `offset`
    offset: int = field(compare=False)

    def __init__(self, op: str, *args: Index | int | str, most: float = math.inf) -> None:
        text = f"{op}({', '.join(map(str, args))})" if op.isalpha() else f"({args[0]} {op} {args[1]})"
        vars(self).update(op=op, args=args, text=str(args[0]) if op == "leaf" else text)
        terms, offset = {self: 1}, 0
        match op, args:
            case "leaf", [int(offset)]:
                terms, most = {}, offset
            case "+", [a, b]:
                a, b = (each if isinstance(each, Index) else Index("leaf", each) for each in args)
                terms, offset, most = Counter(a.terms) + Counter(b.terms), a.offset + b.offset, a.most + b.most
            case "*", [Index() as a, int(n)]:
                terms = {term: n * times for term, times in a.terms.items()}
                offset = n * a.offset
                most = n * a.most
            case "//", [Index() as a, int(n)] if a.most < math.inf:
                most = a.most // n
            case "%", [_, int(n)]:
                most = n - 1
            case "min" | "clamp" | "backwards", [*_, int(last)]:
                most = last
        vars(self).update(terms=terms, offset=offset, most=most)

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: Index | int) -> Index:
        return Index("+", self, other)

    def __radd__(self, other: int) -> Index:
        return Index("+", other, self)

    def __mul__(self, other: int) -> Index:
        return self if other == 1 else Index("*", self, other)

    def __floordiv__(self, other: int) -> Index:
        return divmod(self, other)[0]

    def __mod__(self, other: int) -> Index:
        return divmod(self, other)[1]

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        """If the index is high · unit + low, where low < unit and the unit divides the divisor, only high is cut."""
        if self.most < divisor:
            return SCALAR, self
        for unit in sorted({math.gcd(divisor, times) for times in (*self.terms.values(), divisor)}, reverse=True):
            high = _sum({term: n // unit for term, n in self.terms.items() if n % unit == 0}, self.offset // unit)
            low = _sum({term: n for term, n in self.terms.items() if n % unit}, self.offset % unit)
            if low.most < unit == divisor:
                return high, low
            if unit > 1 and low.most < unit:
                quotient, rest = divmod(high, divisor // unit)
                return quotient, rest * unit + low
        return Index("//", self, divisor), Index("%", self, divisor)


SCALAR = Index("leaf", 0)  # the only feature of a scalar
LANE = Index("leaf", "lane")  # the running thread's number among those that share a fold


def _sum(terms: dict[Index, int], offset: int) -> Index:
    parts = [term * times for term, times in terms.items()]
    if offset:
        parts.append(Index("leaf", offset))
    return reduce(add, parts) if parts else SCALAR
