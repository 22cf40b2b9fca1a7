"""A reduction written out: names for its variables, and its equation."""

from collections import Counter
from dataclasses import dataclass

from ..formulas.analysis.guards import plain_terms
from ..formulas.graph import COLUMN, ONE, PARAMETER, ROW, Node, walk
from ..formulas.reductions import Reduction
from ..formulas.text.notation import Notation
from ..formulas.variables import variables
from ..ops.calls import Call
from ..ops.expression import Binding, Expression, Indices
from ..ops.request import Request

_LETTERS = {ROW: "xuar", COLUMN: "yvbs", PARAMETER: "pqcd"}
_INDICES = {ROW: "i", COLUMN: "j", PARAMETER: ""}
_ADDED = {"g": "the cotangent", "m": "the shift of the scores", "n": "the digits of an integer"}

# Templates in text and in LaTeX. <E> is the formula, <F> the formula as a factor, <W> the weight, <J> the reduced
# index, and <N> the reduction's name.
_EQUATIONS = {
    "sum": ("Σ_<J> <F><W>", r"\sum_<J> <F><W>"),
    "mean": ("mean_<J> <F>", r"\operatorname{mean}_<J> <F>"),
    "prod": ("Π_<J> <F>", r"\prod_<J> <F>"),
    "logsumexp": ("log Σ_<J> exp(<E>)<W>", r"\log \sum_<J> \exp\left(<E>\right)<W>"),
    "sumsoftmaxweight": ("Σ_<J> softmax_<J>(<E>)<W>", r"\sum_<J> \operatorname{softmax}_<J>\left(<E>\right)<W>"),
    "selection": ("<N>_<J> <F>", r"\operatorname{<N>}_<J> <F>"),
}

Name = tuple[str, str] | float  # a letter and its index, or the value of a number


@dataclass(frozen=True)
class Mathematics:
    """Writes a call's equation, and the legend of its variables."""

    call: Call
    expression: Expression  # as the user has it
    request: Request
    reduction: Reduction  # as the engines get it
    of: Node | None  # the variable whose gradient is explained, if any
    is_flipped: bool  # whether the engines' columns are the user's rows
    count: int  # of the variables, with those that hold the digits of integers

    def notation(self, is_latex: bool, *others: Node) -> Notation:
        """The notation that prints the reduction's terms, and any `others` over the same variables."""
        names = self._names()
        known = set(walk(self._terms))
        roots = (*self._terms, *(node for node in others if node not in known))
        return Notation(roots, {node: names[node.data[0]] for node in variables(*roots)}, is_latex)

    @property
    def _terms(self) -> tuple[Node, ...]:
        return (
            (self.request.expression.formula, self.request.weight) if self.of is None else plain_terms(self.reduction)
        )

    def equation(self, is_latex: bool) -> list[str]:
        """The lines of the equation: the reduction, and then the definitions of the names that it uses."""
        notation = self.notation(is_latex)
        value, weight = self._terms
        call = self.call
        template = _EQUATIONS.get("sum" if self.of else call.name, _EQUATIONS["selection"])[is_latex]
        parts = {
            "<J>": "i" if self.is_flipped else "j",
            "<N>": call.name.replace("_", ",") + (f"({call.k})" if "K" in call.name else ""),
            "<E>": notation.whole(value),
            "<F>": notation.factor(value),
            "<W>": "" if weight is ONE else (r" \cdot " if is_latex else " · ") + notation.factor(weight),
        }
        for mark, text in parts.items():
            template = template.replace(mark, text)
        return [template, *notation.definitions]

    def legend(self) -> str:
        """A line with the shape of each named variable, and the meaning of those that redux added."""
        bindings = self.expression.bindings
        names = self._names()
        rows = []
        for number in sorted({node.data[0] for node in variables(*self._terms)}):
            name = names[number]
            if number >= len(bindings) and isinstance(name, tuple):
                rows.append(f"{name[0]}: {_ADDED[name[0][0]]}")
            elif isinstance(name, tuple) and not isinstance(bindings[number].data, Indices):
                rows.append(f"{name[0]}: {' × '.join(f'{n:,}' for n in self._shape(bindings[number]))}")
        varied = names[self.of.data[0]] if self.of else None
        return "; ".join(rows) + (f". This is the gradient for {varied[0]}" if isinstance(varied, tuple) else "")

    def _shape(self, binding: Binding) -> tuple[int, ...]:
        points = {ROW: self.expression.shape[-3:-2], COLUMN: self.expression.shape[-2:-1], PARAMETER: ()}[binding.axes]
        return *binding.batch, *points, binding.size

    def _names(self) -> list[Name]:
        """The name of each variable, by number. The last two are a gradient's cotangent and shift."""
        names: list[Name] = []
        counts = Counter[int]()
        for binding in self.expression.bindings:
            if isinstance(binding.data, Indices):
                names.append((_INDICES[binding.axes], ""))
            elif isinstance(binding.data, tuple) and len(binding.data) == 1:
                names.append(binding.data[0])
            else:
                turn, letter = divmod(counts[binding.axes], len(_LETTERS[binding.axes]))
                names.append((_LETTERS[binding.axes][letter] + str(turn or ""), _INDICES[binding.axes]))
                counts[binding.axes] += 1
        unreduced = "j" if self.call.over_rows else "i"
        names += [(f"n{number}", "") for number in range(self.count - len(names))]
        return [*names, ("g", unreduced), ("m", unreduced)]
