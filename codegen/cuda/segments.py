"""Prints a long routine as several functions, since the assembler's time grows with the square of one's length."""

from collections.abc import Sequence

from .. import loops
from ..loops import Statement, Value
from .printer import Printer

_LENGTH = 256  # the statements in a segment
_LONGEST_WHOLE = 1024  # a routine of up to so many statements is not cut


class SegmentPrinter(Printer):
    """A value that a later segment reads is passed to it in the array `passed`."""

    def __init__(self) -> None:
        super().__init__()
        self._earlier: set[str] = set()
        self._passed: dict[str, int] = {}

    def value(self, value: Value) -> str:
        if isinstance(value, str) and value in self._earlier:
            return f"passed[{self._passed.setdefault(value, len(self._passed))}]"
        return super().value(value)

    def routine(self, statements: Sequence[Statement]) -> str:
        """Prints the statements, in segments if they are many. The code after them must read none of their values."""
        if len(statements) <= _LONGEST_WHOLE:
            return self.body(statements)
        segments: list[list[Statement]] = [[]]
        for statement in statements:
            if isinstance(statement, loops.Compute) and len(segments[-1]) >= _LENGTH:  # so no fold is cut
                segments.append([])
            if not isinstance(statement, loops.Declare):
                segments[-1].append(statement)
        printed = []
        for segment in segments:
            names = [each.name for each in segment if hasattr(each, "name")]
            printed.append((self.body(segment, depth=3), names))
            self._earlier.update(names)
        arrays = [each for each in statements if isinstance(each, loops.Declare)]
        lines = [self.body([*arrays, loops.Declare("passed", max(len(self._passed), 1))])]
        for text, names in printed:
            stores = (f"      passed[{self._passed[name]}] = {name};" for name in names if name in self._passed)
            lines += ["    call_apart([&] {", text, *stores, "    });"]
        return "\n".join(lines)
