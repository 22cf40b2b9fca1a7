"""A formula as the straight-line body of a CUDA function.

No vector is ever stored. A scalar is computed once; a vector is an expression of the feature's number, evaluated
inside each loop that needs it. So a formula of any width takes few registers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from ..formulas.graph import FOLDS, PAIR, Node, walk
from ..formulas.operations import ELEMENTWISE
from ..formulas.text import INFIX
from .tables import Tables

_LONGEST_UNROLLED = 256
_PARTIAL_UNROLL = 16

Element = tuple[Node, str]  # a node, and the C expression of a feature's number; "0" for a scalar


def formula_struct(name: str, roots: tuple[Node, ...], tables: Tables, chunk: int) -> str:
    """`roots` are the value, the weight, and any tests that make the function return false if one is 0."""
    body = "\n".join(f"    {line}" for line in _Body(tables).of(roots, chunk))
    rows, columns, parameters = tables
    return f"""struct {name} {{
  using Row = {rows.access}<{rows.width}>;
  using Parameters = {parameters.access}<{parameters.width}>;
  static constexpr int COLUMN_WIDTH = {columns.width};

  template <class Column>
  static INLINE bool evaluate(const Row& row, const Column& column, const Parameters& parameter, const real* dot,
                              int first, PairTerms& out) {{
{body}
  }}
}};"""


class _Body:
    def __init__(self, tables: Tables) -> None:
        self.unrolls_fully = tables.holds_vectors
        self.places = {
            node: (array, offset)
            for array, table in zip(("row", "column", "parameter"), tables, strict=True)
            for node, offset in zip(table.inputs, table.offsets, strict=True)
        }
        self.lines: list[str] = []
        self.depth = 0
        self.names: dict[Element, str] = {}  # of what is in scope
        self.numbers = count()

    def of(self, roots: tuple[Node, ...], chunk: int) -> list[str]:
        for node in walk(roots, stop=lambda node: node.axes != PAIR):
            if node.size == 1:
                self.value(node, "0")
        value, weight, *tests = roots
        for array, term in (("values", value), ("weights", weight)):
            if term.size == 1:
                self.emit(f"out.{array}[0] = {self.value(term, '0')};")
                continue
            with self.loop(chunk, unrolled=True) as c:
                feature = c if chunk == term.size else f"first + {c}"
                if term.size % chunk:  # the last chunk repeats the last feature, into the output's padding
                    feature = f"min({feature}, {term.size - 1})"
                self.emit(f"out.{array}[{c}] = {self.value(term, self.index(feature))};")
        self.emit("return {};".format(" & ".join(f"({self.value(test, '0')} != 0)" for test in tests) or "true"))
        return self.lines

    def emit(self, line: str) -> None:
        self.lines.append("  " * self.depth + line)

    def define(self, kind: str, letter: str, expression: str) -> str:
        name = f"{letter}{next(self.numbers)}"
        self.emit(f"const {kind} {name} = {expression};")
        return name

    def index(self, expression: str) -> str:
        return expression if expression.isalnum() else f"({expression})"

    @contextmanager
    def loop(self, length: int, unrolled: bool = False) -> Iterator[str]:
        k, outside = f"k{next(self.numbers)}", dict(self.names)
        is_whole = unrolled or length <= (_LONGEST_UNROLLED if self.unrolls_fully else _PARTIAL_UNROLL)
        self.emit("#pragma unroll" if is_whole else f"#pragma unroll {_PARTIAL_UNROLL}")
        self.emit(f"for (int {k} = 0; {k} < {length}; {k}++) {{")
        self.depth += 1
        yield k
        self.depth -= 1
        self.emit("}")
        self.names = outside

    def value(self, node: Node, k: str) -> str:
        """The name of feature k of the node. Whatever that needs is emitted first, without recursion."""
        wanted = _element(node, k)
        stack = [wanted]
        while stack:
            element = stack[-1]
            operands = [] if element in self.names else self.operands(*element)
            missing = [operand for operand in operands if operand not in self.names]
            if missing:
                stack.extend(reversed(missing))
                continue
            if element not in self.names:
                name = self.compute(*element, [self.names[operand] for operand in operands])
                self.names[element] = name
            stack.pop()
        return self.names[wanted]

    def operands(self, node: Node, k: str) -> list[Element]:
        if node.axes != PAIR or node.op in FOLDS or node.op in ("collect", "supplied"):
            return []
        if node.op in ELEMENTWISE:
            return [_element(arg, k) for arg in node.args]
        (arg,), (number,) = node.args, node.data
        inner = {
            "window": f"{k} + {number}",
            "pad": f"max(0, min({k} - {number}, {arg.size - 1}))",
            "spread": f"{k} / {number} % {arg.size}",
        }[node.op]
        return [_element(arg, self.index(inner))]

    def compute(self, node: Node, k: str, args: list[str]) -> str:
        if node.op == "constant":
            return f"real({node.data[0]!r})"
        if node in self.places:
            array, offset = self.places[node]
            return self.define("real", array[0], f"{array}[{offset}]" if k == "0" else f"{array}[{offset} + {k}]")
        if node.op in FOLDS or node.op == "collect":
            return self.fold(node, k)
        if node.op in ("window", "spread"):
            return args[0]
        if node.op == "supplied":
            return f"dot[{node.data[1]}]"
        if node.op == "pad":
            start = node.data[0]
            expression = f"{k} >= {start} && {k} < {start + node.args[0].size} ? {args[0]} : real(0)"
        elif node.op == "div" and node.args[1].axes != PAIR:
            expression = f"op::divide_by_shared({args[0]}, {args[1]})"
        elif node.op in INFIX:
            expression = f"{args[0]} {INFIX[node.op]} {args[1]}"
        else:
            template = f"<{node.data[0]}>" if node.data else ""
            expression = f"op::{node.op}{template}({', '.join(args)})"
        return self.define("real", "v", expression)

    def fold(self, node: Node, k: str) -> str:
        (arg,), state = node.args, f"f{next(self.numbers)}"
        self.emit(f"fold::{'sum' if node.op == 'collect' else node.op} {state};")
        with self.loop(arg.size // node.size) as m:
            feature = m
            if node.op == "collect":
                stride = node.data[0]
                feature = self.index(f"({m} / {stride} * {node.size} + {k}) * {stride} + {m} % {stride}")
            self.emit(f"{state}.add({self.value(arg, feature)}, {m});")
        return self.define("real", "v", f"{state}.result()")


def _element(node: Node, k: str) -> Element:
    return node, "0" if node.size == 1 else k
