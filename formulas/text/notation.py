"""A formula as mathematics, in plain text or in LaTeX. The two differ only in their templates."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..graph import FOLDS, Node, walk
from ..operations import is_square
from ..primitives import ATOM, POWER, PREFIX, PRIMITIVES, PRODUCT, RELATION, Template

# A subformula gets a name if it has more nodes than this: where it is used once, and where it is shared.
_LONGEST_INLINE = 40
_LONGEST_REPEATED = 3

_TEMPLATES = {
    **{op: row.template for op, row in PRIMITIVES.items() if row.template},
    "square": Template("{}²", "{{{}}}^2", POWER, (ATOM,)),
    "norm": Template("‖{}‖", r"\lVert {} \rVert"),
    "squared norm": Template("‖{}‖²", r"\lVert {} \rVert^2", POWER),
    "dot": Template("⟨{}, {}⟩", r"\langle {}, {} \rangle"),
    "sum": Template("Σ_k {}", r"\sum_k {}", RELATION, (PREFIX,)),
    **{op: Template(op + "_k {}", rf"\operatorname{{{{{op}}}}}_k {{}}", RELATION, (PREFIX,)) for op in FOLDS - {"sum"}},
}


class _Written(NamedTuple):
    text: str
    precedence: int = ATOM
    nodes: int = 1


class Notation:
    """The written form of some formulas, with `definitions` for their long and their shared parts.

    `names` gives each variable a letter and a subscript, or else its value. The text is linear in the number of nodes.
    """

    def __init__(self, roots: Sequence[Node], names: Mapping[Node, tuple[str, str] | float], is_latex: bool) -> None:
        self.definitions: list[str] = []
        self._is_latex = is_latex
        self._names = names
        self._brackets = r"\left({}\right)" if is_latex else "({})"
        self._written: dict[Node, _Written] = {}
        self._named: dict[Node, _Written] = {}
        order = walk(roots)
        uses = Counter(arg for node in order for arg in node.args) + Counter(roots)
        for node in order:
            self._written[node] = written = self._write(node)
            if written.nodes > (_LONGEST_REPEATED if uses[node] > 1 else _LONGEST_INLINE):
                self._named[node] = _Written(self._symbol("t", str(len(self.definitions) + 1)))
                self.definitions.append(f"{self._named[node].text} = {written.text}")

    def whole(self, node: Node) -> str:
        """The node written out, even if it has a name."""
        return self._written[node].text

    def factor(self, node: Node) -> str:
        """The node's text, in brackets if it needs them to follow a Σ or to be multiplied."""
        return self._operand(node, PRODUCT).text

    def _symbol(self, letter: str, subscript: str) -> str:
        return f"{letter}_{{{subscript}}}" if subscript and self._is_latex else f"{letter}_{subscript}".rstrip("_")

    def _number(self, value: float) -> _Written:
        text = f"{value:g}".replace("inf", r"\infty" if self._is_latex else "∞")
        text = rf"\text{{{text}}}" if self._is_latex and "e" in text else text
        return _Written(text, PREFIX if value < 0 else ATOM)

    def _operand(self, operand: Node | _Written, least: int = RELATION) -> _Written:
        """The operand or its name, in brackets if its precedence is below `least`."""
        written = self._named.get(operand) or self._written[operand] if isinstance(operand, Node) else operand
        if written.precedence >= least:
            return written
        return _Written(self._brackets.format(written.text), ATOM, written.nodes)

    def _fill(self, op: str, *operands: Node | _Written) -> _Written:
        template = _TEMPLATES[op]
        parts = [*map(self._operand, operands, template.operands or [RELATION] * len(operands))]
        text = (template.latex if self._is_latex else template.text).format(*(part.text for part in parts))
        precedence = template.precedence
        if precedence == PRODUCT:  # −a / b starts with a sign, and so binds no tighter than −a
            precedence = min(precedence, parts[0].precedence)
        return _Written(text, precedence, 1 + sum(part.nodes for part in parts))

    def _write(self, node: Node) -> _Written:
        if node.op in ("variable", "constant"):
            name = self._names[node] if node.op == "variable" else node.data[0]
            return _Written(self._symbol(*name)) if isinstance(name, tuple) else self._number(name)
        if node.op == "sqrt" and (vector := _squared(node.args[0])):
            return self._fill("norm", vector)
        if vector := _squared(node):
            return self._fill("squared norm", vector)
        if node.op == "sum" and node.args[0].op == "mul" and min(arg.size for arg in node.args[0].args) > 1:
            return self._fill("dot", *node.args[0].args)
        if node.op == "power":
            exponent = self._number(node.data[0])
            return self._fill("square", *node.args) if is_square(node) else self._fill("pow", *node.args, exponent)
        if node.op in _TEMPLATES:
            return self._fill(node.op, *node.args)
        operands = [*map(self._operand, node.args)]
        size = 1 + sum(operand.nodes for operand in operands)
        if node.op == "window":
            features = f"{node.data[0]}:{node.data[0] + node.size}" if node.size > 1 else node.data[0]
            return _Written(f"{self._operand(node.args[0], ATOM).text}[{features}]", ATOM, size)
        name = rf"\operatorname{{{node.op}}}" if self._is_latex else node.op
        inside = ", ".join([*(operand.text for operand in operands), *map(str, node.data)])
        return _Written(name + self._brackets.format(inside), ATOM, size)


def _squared(node: Node) -> Node | None:
    """The vector whose squared norm the node is, or None."""
    return node.args[0].args[0] if node.op == "sum" and is_square(node.args[0]) else None
