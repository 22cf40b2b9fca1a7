"""A formula as the straight-line body of a CUDA function.

No vector is ever stored. A scalar is computed once; a vector is an expression of the feature's number, evaluated
inside each loop that needs it. So a formula of any width takes few registers.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import count

from ...formulas.analysis.precisions import SUM_BLOCK, SUM_RUN
from ...formulas.graph import FOLDS, ONE, PAIR, Node, walk
from ...formulas.operations import power
from ...formulas.text.describe import INFIX

_LONGEST_UNROLLED = 256
_PARTIAL_UNROLL = 16
# A vector is evaluated again for each place that it is read at, so rearrangements of a shared one multiply the code.
_MOST_VALUES, _MOST_LOOPS = 200_000, 12
_ADVICE = "on a GPU, a kernel may have {}, and this formula needs more: reduce it in steps, or use engine='torch'"

Element = tuple[Node, str]  # a node, and the C expression of a feature's number; "0" for a scalar


class Body:
    """`places` gives each input's array and its offset there, and `depth` the indentation.

    With `unrolls_fully`, inputs may be in registers. With `lanes`, that many lanes share the folds, each
    taking `piece` features in a round; `lane` says which one is running. With longer pieces than 1, the inputs are
    each a `SharedLine` (kernels/memory.cuh).
    """

    def __init__(
        self,
        places: Mapping[Node, tuple[str, int]],
        depth: int,
        unrolls_fully: bool = False,
        lanes: int = 0,
        piece: int = 1,
        unrolled_rounds: int = 8,
    ) -> None:
        self.places, self.unrolls_fully, self.lanes, self.piece = places, unrolls_fully, lanes, piece
        self.unrolled_rounds = unrolled_rounds
        self.lines: list[str] = []
        self.depth, self.deepest = depth, depth + _MOST_LOOPS
        self.values = 0
        self.names: dict[Element, str] = {}  # of what is in scope
        self.own: dict[str, tuple[str, str]] = {}  # of this lane's features: the round's first piece, and the place
        self.numbers = count()

    def __str__(self) -> str:
        return "\n".join(self.lines)

    def compute_scalars(self, roots: Iterable[Node]) -> None:
        """Once, ahead of the loops that use them."""
        for node in walk(roots, stop=self.places.__contains__):
            if node.size == 1:
                self.value(node, "0")

    def emit(self, line: str) -> None:
        self.lines.append("  " * self.depth + line)

    def define(self, letter: str, expression: str) -> str:
        name = f"{letter}{next(self.numbers)}"
        self.emit(f"const real {name} = {expression};")
        return name

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        if self.depth >= self.deepest:
            raise ValueError(_ADVICE.format(f"{_MOST_LOOPS} loops over features within one another"))
        outside = dict(self.names)
        self.emit(f"{opening} {{")
        self.depth += 1
        yield
        self.depth -= 1
        self.emit("}")
        self.names = outside

    @contextmanager
    def loop(self, length: int, unrolled: bool = False) -> Iterator[str]:
        k = f"k{next(self.numbers)}"
        is_whole = unrolled or length <= (_LONGEST_UNROLLED if self.unrolls_fully else _PARTIAL_UNROLL)
        self.emit("#pragma unroll" if is_whole else f"#pragma unroll {_PARTIAL_UNROLL}")
        with self.block(f"for (int {k} = 0; {k} < {length}; {k}++)"):
            yield k

    def features(self, length: int) -> Iterator[str]:
        with self.loop(length) as k:
            yield k

    def shares(self, length: int) -> Iterator[str]:
        """This lane's features in ascending order, in up to two blocks: the whole rounds, and the rest."""
        lanes, piece = self.lanes, self.piece
        rounds, rest = divmod(length, lanes * piece)
        if rounds:
            k = f"k{next(self.numbers)}"
            self.emit(f"#pragma unroll {min(rounds, self.unrolled_rounds)}")
            with self.block(f"for (int {k} = 0; {k} < {rounds}; {k}++)"):
                yield from self._piece(f"{k} * {lanes}", piece)
        if rest:
            with self.block(f"if (lane < {-(-rest // piece)})"):
                yield from self._piece(f"{rounds * lanes}", rest)

    def _piece(self, first: str, left: int) -> Iterator[str]:
        """The features of this lane's piece in a round that starts at piece `first`, where `left` features remain."""
        if self.piece == 1:
            yield f"({first} + lane)"
            return
        whole, part = divmod(left, self.piece)
        with self.loop(self.piece) as m, self.block(f"if ({m} < {part} || lane < {whole})") if part else nullcontext():
            feature = f"(({first} + lane) * {self.piece} + {m})"
            self.own[feature] = first, m
            yield feature

    def scatter(self, folds: Sequence[Node]) -> str:
        """Folds of one kind and length, in one loop. Each lane receives one of them (kernels/operations.cuh)."""
        summands, states = [node.args[0] for node in folds], f"states{next(self.numbers)}"
        self.compute_scalars(summands)
        self.emit(f"{_state_type(folds[0], self.lanes)} {states}[{len(folds)}];")
        for k in self.shares(summands[0].size):
            for number, node in enumerate(folds):
                self._end_block(f"{states}[{number}]", node, k, self.lanes)
                self.add(f"{states}[{number}]", node, k, k)
        return f"fold::scatter<{self.lanes}, {len(folds)}>({states})"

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
                self.values += 1
                if self.values > _MOST_VALUES:
                    raise ValueError(_ADVICE.format(f"{_MOST_VALUES:,} values"))
                name = self.compute(*element, [self.names[operand] for operand in operands])
                self.names[element] = name
            stack.pop()
        return self.names[wanted]

    def operands(self, node: Node, k: str) -> list[Element]:
        if node in self.places or node.op in FOLDS or node.op == "collect":
            return []
        if node.op == "permute":
            return [(node.args[0], _before_permutation(k, *node.data))]
        if node.op not in ("window", "pad", "spread"):
            return [_element(arg, k) for arg in node.args]
        (arg,), (number,) = node.args, node.data
        # Padding reads any feature, and drops it. The clamp is unsigned, since before CUDA 13.4 the assembler can
        # miscompile one max(0, min(...)) of another for Hopper.
        inner = {
            "window": f"{k} + {number}",
            "pad": f"(int)min(u32({k} - {number}), {arg.size - 1}u)",
            "spread": f"{k} / {number} % {arg.size}",
        }[node.op]
        return [_element(arg, f"({inner})")]

    def compute(self, node: Node, k: str, args: list[str]) -> str:
        if node.op == "constant":
            return f"real({node.data[0]!r})"
        if node in self.places:
            array, offset = self.places[node]
            if k in self.own:
                first, k = self.own[k]
                array += f".after({first})"
            return self.define(array[0], f"{array}[{offset}]" if k == "0" else f"{array}[{offset} + {k}]")
        if node.op in FOLDS or node.op == "collect":
            return self.fold(node, k)
        if node.op in ("window", "spread", "permute"):
            return args[0]
        if node.op == "supplied":
            return f"given[{node.data[1]}]"
        if node.op == "positions":
            return f"real({k})"
        if node.op == "pad":
            start = node.data[0]
            expression = f"{k} >= {start} && {k} < {start + node.args[0].size} ? {args[0]} : real(0)"
        elif node.op == "div" and node.args[0] is ONE and node.args[1].op in ("scale", "balance", "binade"):
            expression = f"op::inverse({args[1]})"
        elif node.op in INFIX and node.op != "div":
            expression = f"{args[0]} {INFIX[node.op]} {args[1]}"
        else:
            template = f"<{', '.join(map(str, node.data))}>" if node.data else ""
            expression = f"op::{node.op}{template}({', '.join(args)})"
        return self.define("v", expression)

    def add(self, state: str, node: Node, feature: str, position: str) -> None:
        """One feature into a fold's state. A pair's sum fuses its last product by name: alike in every kernel."""
        (summand,) = node.args
        while summand.op == "window" and summand.axes == PAIR:
            summand, feature = summand.args[0], f"({feature} + {summand.data[0]})"
        if node.op == "sum" and node.axes == PAIR and summand.op in ("mul", "power") and summand not in self.places:
            first = summand.args[0]
            factors = summand.args if summand.op == "mul" else (first, power(first, summand.data[0] - 1))
            self.emit(f"{state}.add_product({', '.join([self.value(factor, feature) for factor in factors])});")
        else:
            self.emit(f"{state}.add({self.value(summand, feature)}, {position});")

    def fold(self, node: Node, k: str) -> str:
        (arg,), state = node.args, f"state{next(self.numbers)}"
        shared = bool(self.lanes) and node.op in FOLDS
        self.emit(f"{_state_type(node, self.lanes if shared else 1)} {state};")
        for m in (self.shares if shared else self.features)(arg.size // node.size):
            feature = m
            if node.op == "collect":
                stride = node.data[0]
                feature = f"(({m} / {stride} * {node.size} + {k}) * {stride} + {m} % {stride})"
            self._end_block(state, node, m, self.lanes if shared else 1)
            self.add(state, node, feature, m)
        if shared:
            self.emit(f"fold::join<{self.lanes}>({state});")
        return self.define("v", f"{state}.result()")

    def _end_block(self, state: str, node: Node, position: str, lanes: int) -> None:
        """Emits the test that flushes a blocked sum's partial sums when a lane reaches a new block or run."""
        piece = self.piece if lanes == self.lanes else 1
        for length, method in ((SUM_BLOCK, "end_block"), (SUM_RUN, "end_run")):
            if _terms(node) > length * lanes:
                self.emit(f"if (u32({position}) % {length * lanes} < {lanes * piece}) {state}.{method}();")


def _terms(node: Node) -> int:
    """The number of terms that a sum adds; 0 for any other fold."""
    return node.args[0].size // node.size if node.op in ("sum", "collect") else 0


def _state_type(node: Node, lanes: int) -> str:
    if _terms(node) > SUM_BLOCK * lanes:
        return f"fold::blocked_sum<{str(_terms(node) > SUM_RUN * lanes).lower()}>"
    return f"fold::{'sum' if node.op == 'collect' else node.op}"


def _element(node: Node, k: str) -> Element:
    return node, "0" if node.size == 1 else k


def _before_permutation(k: str, shape: tuple[int, ...], order: tuple[int, ...]) -> str:
    extents = [shape[axis] for axis in order]
    digits = (f"{k} / {math.prod(extents[n + 1 :])} % {extent}" for n, extent in enumerate(extents))
    terms = (f"{digit} * {math.prod(shape[axis + 1 :])}" for digit, axis in zip(digits, order, strict=True))
    return f"({' + '.join(terms)})"
