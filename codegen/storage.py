"""Which vectors of a formula are computed once and stored, and which are evaluated wherever they are read.

An unstored vector takes no memory, and is what lets a formula of any width run in a few registers. But each reader
evaluates it again: a layer of a network does so for each of its outputs, and a chain of layers without end.
"""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable
from itertools import islice

from ..formulas.graph import FOLDS, REARRANGEMENTS, SCANS, Node, walk
from ..formulas.primitives import facts

_SHORT = 64  # a vector of up to so many features fits in registers
_LONGEST = 4096  # a vector of more features is never stored
_LEAST_SAVED = {True: 8, False: 32}  # the operations for each feature that storing must save, by whether it is short
_MOST_REPEATED = 256  # reading an unstored vector in several places may add so many operations to the code
_FUNCTION = 9  # a primitive such as `exp` or `sin` counts as so many operations
_SATURATED = 2**20  # costs are counted no further than this
_MOST_PLACES = 2 * _MOST_REPEATED  # the places that read a vector are counted no further than this
_ARITHMETIC = ("add", "sub", "mul", "strong_mul", "sub_shift", "fma", "power", "less", "equal", "where", "minimum")

# The places in the code where a vector is read, and how often each reads an average feature.
_Reads = dict[Hashable, float]


def stored_vectors(roots: Iterable[Node], inputs: Container[Node], share: float = 1, lanes: int = 1) -> set[Node]:
    """The vectors to store, if this `share` of the roots' features is wanted.

    Where `lanes` split the loops over features, each of them would compute a stored vector whole.
    """
    roots = tuple(roots)
    nodes = [node for node in walk(roots, stop=inputs.__contains__) if node.args and node not in inputs]
    # A sum's last product is never stored: it must fuse alike in a formula and in its gradient.
    fused = {node.args[0] for node in nodes if node.op in ("sum", "collect") and node.args[0].op in ("mul", "power")}
    costs = _Costs()
    for node in nodes:
        costs.add(node)

    # A vector's reads depend on whether its readers are stored, so this pass goes from the roots. It overrates the
    # costs, which depend on what is stored beneath, so another goes back from the leaves.
    reads: dict[Node, _Reads] = defaultdict(dict, {root: {"result": share / lanes} for root in roots})
    candidates = set()
    numbers: dict[Hashable, int] = {}  # a short name for each place behind a rearrangement, so that keys do not nest
    for node in reversed(nodes):
        if node.size > 1 and node not in fused and costs.storing_pays(node, reads[node]):
            candidates.add(node)
        own = reads[node]
        if node.size == 1 or node in candidates:
            own = {node: 1 / lanes if node.op in FOLDS else 1}
        if node.op in REARRANGEMENTS:
            gain = 1 if node.op == "collect" else node.size / node.args[0].size
            own = {numbers.setdefault((place, node), len(numbers)): times * gain for place, times in own.items()}
        for arg in node.args:
            reads[arg].update(islice(own.items(), max(_MOST_PLACES - len(reads[arg]), 0)))

    stored, costs = set(), _Costs()
    for node in nodes:
        costs.add(node)
        if node in candidates and costs.storing_pays(node, reads[node]):
            stored.add(node)
            costs.forget(node)
    return stored


def crossing(roots: tuple[Node, ...], stored: set[Node], inputs: Container[Node]) -> list[Node]:
    """The scalars and stored vectors from which, with the inputs, the roots' features follow one by one."""

    def is_known(node: Node) -> bool:
        return node.size == 1 or node in stored or node in inputs

    return [node for node in walk(roots, stop=is_known) if is_known(node) and node.args and node not in inputs]


class _Costs:
    """The operations that one feature of each vector takes to run, and to write down. Scalars are computed ahead."""

    def __init__(self) -> None:
        self._time: dict[Node, int] = {}
        self._code: dict[Node, int] = {}

    def add(self, node: Node) -> None:
        if node.size == 1:
            return
        is_cheap = node.op in (*_ARITHMETIC, *REARRANGEMENTS) or facts(node).cost == "free"
        terms = node.args[0].size // node.size if node.op == "collect" else 1
        for costs, repeats in ((self._time, terms), (self._code, min(terms, 16))):
            total = (1 if is_cheap else _FUNCTION) + sum(costs.get(arg, 0) for arg in set(node.args))
            costs[node] = 0 if node.op in SCANS else min(repeats * total, _SATURATED)

    def forget(self, node: Node) -> None:
        del self._time[node], self._code[node]

    def storing_pays(self, node: Node, reads: _Reads) -> bool:
        saves_time = self._time[node] * (sum(reads.values()) - 1) > _LEAST_SAVED[node.size <= _SHORT]
        saves_code = self._code[node] * (len(reads) - 1) > _MOST_REPEATED
        return node.op in SCANS or (node.size <= _LONGEST and (saves_time or saves_code))
