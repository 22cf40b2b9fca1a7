"""An explanation, and its forms as text and for a notebook."""

from __future__ import annotations

import sys
import textwrap
from dataclasses import dataclass
from typing import NamedTuple

from ..formulas.analysis.folds import on_tiles
from ..formulas.analysis.guards import plain_terms
from ..formulas.analysis.plan import analyse, per_pair
from ..formulas.analysis.precisions import PRECISIONS
from ..formulas.analysis.separation import Product
from ..formulas.graph import FOLDS, Node
from ..formulas.reductions import Reduction
from ..runtime.backend import Skipping
from .diagrams import Diagram
from .mathematics import Mathematics
from .passes import ExplainedPass, KernelName, LayoutName

_LABEL, _WIDTH = 15, 110  # characters
_ASCII = str.maketrans(
    {
        "Σ": "sum",
        "Π": "prod",
        "√": "sqrt ",
        "∞": "inf",
        "²": "^2",
        "−": "-",
        "·": "*",
        "×": "x",
        "‖": "||",
        "⟨": "<",
        "⟩": ">",
    }
)


class Subformula(NamedTuple):
    """A sum or an extremum over the features of a pair, and how it can be computed.

    `text` is its notation. `kind` is "product" if it is a matrix product, which tensor cores can take, "fold" if the
    `fma` engine can take it on tiles, and "loop" if it runs pair by pair. `reason` says why.
    """

    text: str
    kind: str
    reason: str


def subformulas(reduction: Reduction, mathematics: Mathematics) -> tuple[Subformula, ...]:
    plan = analyse(reduction, PRECISIONS["accurate"])
    folded = on_tiles(reduction, real_bytes=4)
    folds = [node for node in per_pair(plain_terms(reduction)) if node.op in FOLDS]
    notation = mathematics.notation(False, *folds)
    return tuple(
        Subformula(notation.whole(node), *_verdict(node, plan.products[v] if isinstance(v, int) else v, tiled))
        for node, v, tiled in zip(folds, plan.verdicts, folded.verdicts, strict=True)
    )


def _verdict(node: Node, product: Product | str, tiled: int | str) -> tuple[str, str]:
    """A subformula's kind and reason. `product` and `tiled` are text if the analysis refused it, and then say why."""
    features = f"{node.args[0].size:,} features"
    if isinstance(product, Product):
        expanded = "a dot product" if product.trusts_zero else "an expansion"
        kind = "a squared distance" if product.is_distance else expanded
        joined = "" if product.left.size == product.features else f", as one of {product.left.size:,}"
        return "product", f"a matrix product over {features}{joined}: {kind}"
    if isinstance(tiled, int):
        return "fold", f"a fold over {features}, which fma can take on tiles. It is no product: {product}"
    return (
        "loop",
        f"a loop over {features} for each pair. It is no product: {product}. Nor is it a fold on tiles: {tiled}",
    )


def _skipping(skipping: Skipping) -> str:
    obstacle, most_share, share, by_cells = skipping
    if obstacle:
        return f"no: {obstacle}"
    if not most_share:
        return "the formula allows it, but at this size ordering the points would cost too much of the time"
    rule = f"replaces the above if the data needs under {most_share:.0%} of the pairs"
    if by_cells:
        rule = (
            f"by cells, if the data needs under {most_share:.0%} of the pairs, or if their centres spare many repairs"
        )
    return rule if share is None else f"{rule}; this data needs about {100 * share:.2g}%"


@dataclass(frozen=True, repr=False)
class Explanation:
    """How a reduction would run, from `LazyTensor.explain`. Print it, or let a notebook typeset it.

    `subformulas` holds each sum or extremum over a pair's features. `passes` holds the passes over the pairs: the terms
    of a wide sum, or the filter cascade of a search.
    """

    subformulas: tuple[Subformula, ...]
    passes: tuple[ExplainedPass, ...]
    _mathematics: Mathematics
    _machine: str
    _skipping: Skipping

    @property
    def _is_search(self) -> bool:
        return self._mathematics.reduction.kind == "smallest"

    @property
    def engine(self) -> str:
        """The name of the engine of the first pass."""
        return self.passes[0].engine

    @property
    def floor(self) -> float | None:
        """A lower bound on the time in seconds, at an H100's rates, or None without a CUDA kernel.

        It adds up all the passes of a sum, but counts only a search's first, since later ones may have nothing to do.
        """
        floors = [each.floor for each in self.passes[: 1 if self._is_search else None]]
        return None if floors[0] is None else sum(filter(None, floors))

    @property
    def can_skip(self) -> bool:
        """Whether the formula and the options let a large call skip the pairs that cannot matter."""
        return self._skipping.obstacle is None

    @property
    def visited_share(self) -> float | None:
        """About what share of the pairs a call would visit, by a sample of its data. It is 1 if none would be skipped.

        It is None if that depends on data which is not at hand on the device, as a gradient's cotangent never is.
        """
        _, most_share, share, _ = self._skipping
        if share is None:
            return None if most_share else 1.0
        return share if share < most_share else 1.0

    def cuda(self, kernel: KernelName = "reduce") -> str:
        """The CUDA source of the first pass: its kernel over the pairs ("reduce"), or those that "prepare" its data."""
        return self.passes[0].cuda(kernel)

    def layout(self, of: LayoutName = "pairs") -> Diagram:
        """A diagram of the first pass's tile.

        It shows which thread owns each of the "pairs", or where the "columns" or "rows" lie in shared memory.
        """
        return self.passes[0].layout(of)

    def _facts(self) -> list[tuple[str, str]]:
        facts = [("Variables", self._mathematics.legend()), ("Device", self._machine)]
        facts += [("Subformula", f"{each.text} is {each.reason}") for each in self.subformulas]
        for number, each in enumerate(self.passes, 1):
            if len(self.passes) > 1:
                facts.append(("Filter" if self._is_search else "Pass", f"{number} of {len(self.passes)}"))
            facts += each._facts().items()
        return [*facts, ("Skipping", _skipping(self._skipping))]

    def __repr__(self) -> str:
        first, *definitions = self._mathematics.equation(is_latex=False)
        facts = [("Reduction", first), *(("  where", line) for line in definitions), *self._facts()]
        return "\n".join(
            textwrap.fill(text, _WIDTH, initial_indent=label.ljust(_LABEL), subsequent_indent=" " * _LABEL)
            for label, text in facts
            if text
        )

    def __str__(self) -> str:
        """The report, in ASCII if standard output lacks the mathematical signs, as a pipe does on Windows."""
        text = repr(self)
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        return text if text.encode(encoding, "ignore").decode(encoding) == text else text.translate(_ASCII)

    def _repr_markdown_(self) -> str:
        equations = "".join(f"$${line}$$\n\n" for line in self._mathematics.equation(is_latex=True))
        escapes = str.maketrans({mark: f"&#{ord(mark)};" for mark in "|_<[*"})
        rows = "".join(f"| **{label}** | {text.translate(escapes)} |\n" for label, text in self._facts() if text)
        return f"{equations}| | |\n|:--|:--|\n{rows}"
