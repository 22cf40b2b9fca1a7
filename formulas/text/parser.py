"""Formula text to a graph. The grammar is that of Python's expressions; nothing is evaluated, and nothing recurses."""

import difflib
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ..graph import Node, constant
from ..limits import MOST_CHARACTERS, Tally
from .language import OPERATORS, Value

_TOKEN = re.compile(
    r"(?P<number>([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?)|(?P<call>[^\W\d]\w*)\s*\(|(?P<name>[^\W\d]\w*)"
    r"|(?P<sign>\*\*|[<>=!]=|\S)"
)
_COMPARISON = 1  # the lowest precedence of an operator
_PREFIX = 5  # the precedence of a unary sign
_PRECEDENCE = {**dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), _COMPARISON), "|": 2, "+": 3, "-": 3}
_PRECEDENCE |= {"*": 4, "/": 4, "**": 6}
_ON_INTEGERS = {"+": int.__add__, "-": int.__sub__, "*": int.__mul__}
_DIGITS = 18  # a longer integer is read as a float
_CONTEXT = 40  # characters that an error quotes on each side


class _Pending(NamedTuple):
    """An operator that waits for its last operand, or with precedence 0 an open bracket."""

    text: str
    position: int
    precedence: int
    first: int  # where its operands start among the values


def parse(text: str, names: Mapping[str, Node], declared: list[Node] | None = None) -> Node:
    """The formula that the text means. `declared` receives each `Var` in it, even one that a derivative drops."""
    if not isinstance(text, str):
        raise TypeError(f"a formula is a string, not this {type(text).__name__}")
    value, *others = parse_arguments(text, names, declared)
    if others or isinstance(value, list):
        raise ValueError(f"{text!r} is a list, and no formula")
    return value if isinstance(value, Node) else constant(value)


def parse_arguments(text: str, names: Mapping[str, Node], declared: list[Node] | None = None) -> list[Value]:
    """The values of a text that has one or more, with commas between them."""
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"a formula's text may have {MOST_CHARACTERS:,} characters, not {len(text):,}")
    parser = _Parser(names, [] if declared is None else declared)
    try:
        return parser.read(text)
    except (NameError, ValueError, ArithmeticError) as error:
        at = parser.position
        before, after = (re.sub(r"\s", " ", part) for part in (text[:at][-_CONTEXT:], text[at : at + _CONTEXT]))
        message = f"{error}, at position {at} of the formula:\n    {before}{after}\n    {' ' * len(before)}^"
        raise (NameError if isinstance(error, NameError) else ValueError)(message) from None


def unknown(what: str, name: str, known: Iterable[str]) -> NameError:
    """The error for an unknown name, which suggests the nearest known one."""
    spellings = {each.lower(): each for each in known if each.isidentifier()}
    (nearest,) = difflib.get_close_matches(name.lower(), spellings, 1, 0)
    return NameError(f"unknown {what} {name!r} (the nearest is {spellings[nearest]!r})")


class _Parser:
    """A shunting-yard parser, with a stack of values and a stack of pending operators."""

    def __init__(self, names: Mapping[str, Node], declared: list[Node]) -> None:
        self.declared = declared
        self.names = names
        self.position = 0  # in the text, for errors
        self.tally = Tally()
        self.values: list[Value] = []
        self.pending: list[_Pending] = []

    def read(self, text: str) -> list[Value]:
        has_operand = False
        for kind, token in self._tokens(text):
            has_operand = self._after_operand(token) if has_operand else self._operand(kind, token)
        if not has_operand:
            raise ValueError("the formula ends where an operand is expected")
        self._apply_down_to(1)
        if self.pending:
            self.position = self.pending[-1].position
            raise ValueError("this bracket is never closed")
        return self.values

    def _tokens(self, text: str) -> Iterator[tuple[str, str]]:
        for match in _TOKEN.finditer(text):
            self.position = match.start()
            kind = str(match.lastgroup)
            yield kind, match[kind]
        self.position = len(text)

    def _operand(self, kind: str, token: str) -> bool:
        """Takes a token where an operand is expected, and returns whether it completes one."""
        if kind == "number":
            if math.isinf(float(token)):
                raise ValueError("this number is too large")
            self.values.append(int(token) if token.isdigit() and len(token) <= _DIGITS else float(token))
        elif kind == "name" and token in self.names:
            self.values.append(self.names[token])
        elif kind == "name" and token in OPERATORS:
            raise ValueError(f"the operator {token} needs its arguments, in brackets")
        elif kind == "name":
            raise unknown("name", token, [*self.names, *OPERATORS])
        elif kind == "call" and token not in OPERATORS:
            raise unknown("operator", token, OPERATORS)
        elif token in (")", "]") and self.pending and not self.pending[-1].precedence:
            self._close(token, has_last_operand=False)
        elif kind == "call" or token in ("(", "[", "-", "+"):
            precedence = _PREFIX if token in ("-", "+") else 0
            self.pending.append(_Pending(token, self.position, precedence, len(self.values)))
            return False
        else:
            raise ValueError(f"expected an operand, and found {token!r}")
        return True

    def _after_operand(self, token: str) -> bool:
        """Takes a token that follows an operand, and returns whether the text so far still ends in an operand."""
        if token in (")", "]", ","):
            self._apply_down_to(1)
            if token != ",":
                self._close(token, has_last_operand=True)
            return token != ","
        if token not in _PRECEDENCE:
            raise ValueError(f"expected an operator, and found {token!r}")
        precedence = _PRECEDENCE[token]
        groups_left = token != "**" and precedence != _COMPARISON
        self._apply_down_to(precedence if groups_left else precedence + 1)
        if self.pending and self.pending[-1].precedence == precedence == _COMPARISON:
            raise ValueError("comparisons do not chain: multiply them, as in (a < b) * (b < c)")
        self.pending.append(_Pending(token, self.position, precedence, len(self.values) - 1))
        return False

    def _apply_down_to(self, precedence: int) -> None:
        """Applies the pending operators that have at least this precedence."""
        position = self.position
        while self.pending and self.pending[-1].precedence >= precedence:
            token, operands = self._pop()
            match operands:
                case [int() | float() as number]:
                    self.values.append(-number if token == "-" else number)
                case [operand]:
                    self.values.append(self._call("Minus", token, operands) if token == "-" else operand)
                case [int() as a, int() as b] if token in _ON_INTEGERS and max(abs(a), abs(b)) < 10**_DIGITS:
                    self.values.append(_ON_INTEGERS[token](a, b))
                case _:
                    self.values.append(self._call(token, token, operands))
        self.position = position

    def _close(self, bracket: str, has_last_operand: bool) -> None:
        """Ends the innermost bracket, which makes a call, a group or a list."""
        if not self.pending or (self.pending[-1].text == "[") != (bracket == "]"):
            raise ValueError(f"this {bracket!r} closes nothing")
        token, operands = self._pop()
        integers = [operand for operand in operands if isinstance(operand, int)]
        if token in OPERATORS:
            self.values.append(self._call(token, token, operands))
        elif token == "(" and len(operands) == 1 and has_last_operand:
            self.values += operands
        elif len(integers) == len(operands):
            self.values.append(integers)
        else:
            raise ValueError("a list holds integers only")

    def _call(self, name: str, token: str, operands: list[Value]) -> Node:
        formula = OPERATORS[name](token, operands)
        self.tally.add(formula)
        if name == "Var":
            self.declared.append(formula)
        return formula

    def _pop(self) -> tuple[str, list[Value]]:
        """Removes the last pending operator and its operands, and points later errors at that operator."""
        pending = self.pending.pop()
        self.position = pending.position
        operands = self.values[pending.first :]
        del self.values[pending.first :]
        return pending.text, operands
