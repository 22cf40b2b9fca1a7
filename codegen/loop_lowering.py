"""Lowers formula graphs to the loop IR (loops.py). Every decision about loops is made here, for any target.

A scalar is computed once, and so is a vector that would be costly to repeat (storage.py). Any other vector is an
expression of the feature's index, evaluated inside each loop that needs it. So a wide formula takes few registers.
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial, reduce
from itertools import count
from operator import add
from typing import NamedTuple

from ..formulas.analysis.precisions import SUM_BLOCK, SUM_RUN
from ..formulas.graph import FOLDS, ONE, PAIR, SCANS, Node, walk
from ..formulas.operations import power, relu, sign
from . import loops
from .indices import LANE, SCALAR, Index
from .loops import Accumulator, Address, Level, Statement, Value
from .scan_lowering import scan
from .statements import PARTIAL_UNROLL, Builder
from .storage import stored_vectors

_LONGEST_UNROLLED = 256
_LONGEST_STORED_UNROLLED = 64  # so that a stored vector can stay in registers
_LEVEL_TERMS: dict[Level, int] = {"block": SUM_BLOCK, "run": SUM_RUN}  # the terms that a lane adds between flushes
_POWERS_OF_TWO = ("scale", "balance", "binade")  # operations whose results have exact reciprocals
_MOST_VALUES = 200_000  # a vector that is too long to store is evaluated again for each index that it is read at
_MOST_STORED = 2**15  # features: a GPU sets so many aside for every thread that it could run
_ADVICE = "a compiled kernel may have {}, and this formula needs more: reduce it in steps, or use engine='torch'"

Element = tuple[Node, Index]  # one feature of a node


class Place(NamedTuple):
    """Where a vector is stored: its feature k is array[offset + k]."""

    array: str
    offset: int = 0

    def at(self, k: Index) -> Address:
        return Address(self.array, self.offset if k is SCALAR else self.offset + k)


class Sharing(NamedTuple):
    """How several lanes split a loop over features. In each round, every lane takes one piece of adjacent features."""

    lanes: int
    piece: int = 1
    unrolled_rounds: int = 8


class Lowering(Builder):
    """Builds the statements of one routine. A node that has a place is loaded from there, and any other is computed.

    `unrolls_fully` is for inputs in registers, which have no run-time index. With `sharing`, lanes split each fold.
    """

    def __init__(
        self, places: Mapping[Node, Place], unrolls_fully: bool = False, sharing: Sharing | None = None
    ) -> None:
        super().__init__()
        self.places = dict(places)
        self._longest_unrolled = _LONGEST_UNROLLED if unrolls_fully else PARTIAL_UNROLL
        self._sharing = sharing
        self._known: dict[Element, Value] = {}  # the values in scope
        self._values = count(1)
        self._stored = 0  # features

    def value(self, node: Node, k: Index = SCALAR) -> Value:
        """Feature k of the node. Whatever it needs, and is not yet in scope, is computed first."""
        return loops.evaluate(_element(node, k), self._known, self._operands, self._compute)

    def compute_shared(self, roots: Iterable[Node], share: float = 1) -> None:
        """Computes now what later loops should not repeat, if they take this share of the roots' features."""
        roots = tuple(roots)
        self.compute_with(roots, stored_vectors(roots, self.places, share, self._sharing.lanes if self._sharing else 1))

    def compute_with(self, roots: Iterable[Node], stored: Container[Node]) -> None:
        """Computes every scalar under the roots, and stores these vectors in arrays of the thread's own."""
        for node in walk(roots, stop=self.places.__contains__):
            if node.size == 1:
                self.value(node)
            elif node in stored and node not in self.places:
                self._stored += node.size
                if self._stored > _MOST_STORED:
                    raise ValueError(_ADVICE.format(f"{_MOST_STORED:,} features in the vectors that it stores"))
                self._longest_unrolled = max(self._longest_unrolled, _LONGEST_STORED_UNROLLED)
                self.keep(node, Place(self.declare(node.size)))

    def keep(self, node: Node, place: Place) -> None:
        """Stores the whole vector, in every lane, and reads it from there from now on."""
        if node.op in SCANS:
            scan(self, node, self.value, lambda k, entry: self.emit(loops.Store(place.at(k), entry)))
        else:
            for k in self._features(node.size, None):
                self.emit(loops.Store(place.at(k), self.value(node, k)))
        self.places[node] = place

    def compute_together(self, folds: Sequence[Node]) -> None:
        """Computes folds of one kind and length in one loop, where they share their loads."""
        accumulators = self._accumulate_together(folds)
        for node, accumulator in zip(folds, accumulators, strict=True):
            self._known[node, SCALAR] = self.define(loops.Result(self.name("v"), accumulator))

    def store_scalar(self, node: Node, address: Address) -> None:
        self.emit(loops.Store(address, self.value(node)))

    def store(self, node: Node, place: Place) -> None:
        """Stores every feature of the node. Lanes that share the work each store their own."""
        for k in self._features(node.size, self._sharing):
            self.emit(loops.Store(place.at(k), self.value(node, k)))

    def store_chunk(self, node: Node, array: str, first: Index, chunk: int) -> None:
        """Stores `chunk` features from `first` on, which is a multiple of `chunk`. A scalar takes only entry 0."""
        if node.size == 1:
            self.store_scalar(node, Address(array, 0))
            return
        with self.loop(chunk, unroll=None) as c:
            if first.op == "*" and node.size % chunk == 0:  # a whole chunk, at a multiple that the compiler sees
                feature = first + c
            elif node.size % (4 * chunk) and node.size != chunk:  # the padding repeats the last feature
                feature = Index("min", first + c, node.size - 1)
            elif chunk % 4 == 0:  # this form of first + c shows a compiler that four features make one aligned load
                feature = (Index("udiv", first, 4) + c // 4) * 4 + c % 4
            else:
                feature = first + c
            self.emit(loops.Store(Address(array, c), self.value(node, feature)))

    def scatter(self, folds: Sequence[Node], address: Address) -> None:
        """Computes folds of one kind and length in one shared loop. Each lane stores the result of one of them."""
        assert self._sharing
        self.emit(loops.Scatter(address, self._accumulate_together(folds), self._sharing.lanes))

    def _accumulate_together(self, folds: Sequence[Node]) -> tuple[Accumulator, ...]:
        name = self.name("states")
        self.compute_shared(node.args[0] for node in folds)
        accumulators = tuple(_accumulator(name, node, self._sharing, slot) for slot, node in enumerate(folds))
        self._accumulate(accumulators, folds, SCALAR, self._sharing)
        return accumulators

    def update(self, accumulator: Accumulator, fold: Node, feature: Index, position: Index) -> None:
        """Folds in one feature of the fold's argument.

        A pair's sum fuses its last product explicitly, so that it has the same bits in every kernel.
        """
        (summand,) = fold.args
        while summand.op in ("window", "permute") and summand.axes == PAIR and summand not in self.places:
            feature = _argument_index(summand, feature)
            (summand,) = summand.args
        factors: tuple[Node, ...] = (summand,)
        is_product = summand.op in ("mul", "power") and summand not in self.places
        if accumulator.op == "sum" and fold.axes == PAIR and is_product:
            base = summand.args[0]
            factors = summand.args if summand.op == "mul" else (base, power(base, summand.data[0] - 1))
        self.emit(loops.Update(accumulator, tuple(self.value(factor, feature) for factor in factors), position))

    def _operands(self, element: Element) -> list[Element]:
        """The features that this one is computed from. A fold or a scan lists none: it opens its own loop."""
        node, k = element
        if node in self.places or node.op in FOLDS or node.op in SCANS or node.op == "collect":
            return []
        args = idiom[1:] if (idiom := self._idiom(node)) else node.args
        return [_element(arg, _argument_index(node, k)) for arg in args]

    def _idiom(self, node: Node) -> tuple[str, Node] | None:
        """The function and its argument, if the node is a sign or a relu. A target has fewer instructions for those."""
        if (
            node.op not in ("sub", "where")
            or node.args[0].op != "less"
            or not self.places.keys().isdisjoint(node.args[:2])
        ):
            return None
        left, right = node.args[0].args
        return ("sign", right) if node is sign(right) else ("relu", left) if node is relu(left) else None

    def _compute(self, element: Element, args: list[Value]) -> Value:
        node, k = element
        if next(self._values) > _MOST_VALUES:
            raise ValueError(_ADVICE.format(f"{_MOST_VALUES:,} values"))
        if node.op == "constant":
            return float(node.data[0])
        if place := self.places.get(node):
            return self.load(place.at(k))
        if node.op in FOLDS or node.op == "collect":
            return self._fold(node, k)
        match node.op:
            case "soft_dtw" if node.size == 1:
                return scan(self, node, self.value, store=None)
            case "window" | "spread" | "permute":
                return args[0]
            case "supplied":
                return Address("given", node.data[1])
            case "positions":
                return k
            case "pad":
                start = node.data[0]
                is_inside = Index("within", k, start, start + node.args[0].size)
                return self.define(loops.Mask(self.name("v"), is_inside, args[0]))
            case "sub" | "where" if idiom := self._idiom(node):
                return self.compute(idiom[0], *args)
            case "div" if node.args[0] is ONE and node.args[1].op in _POWERS_OF_TWO:
                return self.compute("inverse", args[1])
        return self.define(loops.Compute(self.name("v"), node.op, tuple(args), node.data))

    def _fold(self, node: Node, k: Index) -> Value:
        """A fold, or feature k of a `collect`. Lanes cannot share the latter, since each may be at another k."""
        sharing = self._sharing if node.op in FOLDS else None
        accumulator = _accumulator(self.name("state"), node, sharing)
        self._accumulate((accumulator,), [node], k, sharing)
        if sharing:
            self.emit(loops.Join(accumulator, sharing.lanes))
        return self.define(loops.Result(self.name("v"), accumulator))

    def _accumulate(
        self, accumulators: tuple[Accumulator, ...], folds: Sequence[Node], k: Index, sharing: Sharing | None
    ) -> None:
        """Starts the accumulators, and takes all the terms of their folds in one loop."""
        lanes = sharing.lanes if sharing else 1
        piece = sharing.piece if sharing else 1
        self.emit(loops.Init(accumulators))
        for m in self._features(_terms(folds[0]), sharing):
            for accumulator, node in zip(accumulators, folds, strict=True):
                for level in accumulator.levels:
                    is_first_round = Index("<", Index("umod", m, _LEVEL_TERMS[level] * lanes), lanes * piece)
                    self.emit(loops.Flush(accumulator, level, is_first_round))
                self.update(accumulator, node, _term_index(node, k, m), m)

    def _features(self, length: int, sharing: Sharing | None) -> Iterator[Index]:
        """Opens the loops over this lane's features, in ascending order, and yields the index within each of them.

        Shared features take a loop over the whole rounds, and then a condition for the lanes that share the rest.
        """
        if not sharing:
            with self.loop(length, self._unroll(length)) as k:
                yield k
            return
        rounds, rest = divmod(length, sharing.lanes * sharing.piece)
        if rounds:
            with self.loop(rounds, min(rounds, sharing.unrolled_rounds)) as k:
                yield from self._piece(k * sharing.lanes, sharing.piece, ragged=0)
        if rest:
            with self.scope(partial(loops.If, Index("<", LANE, -(-rest // sharing.piece)))):
                yield from self._piece(rounds * sharing.lanes, sharing.piece, ragged=rest)

    def _piece(self, first: Index | int, size: int, ragged: int) -> Iterator[Index]:
        """This lane's features in the round that starts at piece `first`. A ragged round has only that many in all."""
        if size == 1:
            yield first + LANE
            return
        whole, part = divmod(ragged, size)
        with self.loop(size, self._unroll(size)) as m:
            exists = Index("or", Index("<", m, part), Index("<", LANE, whole))
            with self.scope(partial(loops.If, exists)) if part else nullcontext():
                yield Index("piece", first, size, m)

    def _unroll(self, length: int) -> int | None:
        return None if length <= self._longest_unrolled else PARTIAL_UNROLL

    @contextmanager
    def scope(self, statement: Callable[[tuple[Statement, ...]], Statement]) -> Iterator[None]:
        """A scope at whose end the values that were computed in it are forgotten."""
        outside = len(self._known)
        with super().scope(statement):
            yield
        while len(self._known) > outside:
            self._known.popitem()


def _element(node: Node, k: Index) -> Element:
    return node, SCALAR if node.size == 1 else k


def _terms(fold: Node) -> int:
    """The number of terms in each feature of a fold or a `collect`."""
    return fold.args[0].size // fold.size


def _accumulator(name: str, fold: Node, sharing: Sharing | None, slot: int | None = None) -> Accumulator:
    op = "sum" if fold.op == "collect" else fold.op
    lanes = sharing.lanes if sharing else 1
    levels = tuple(level for level, terms in _LEVEL_TERMS.items() if op == "sum" and _terms(fold) > terms * lanes)
    return Accumulator(name, op, levels, slot)


def _term_index(fold: Node, k: Index, m: Index) -> Index:
    """The feature of its argument that is term m of a fold, or of feature k of a `collect`."""
    if fold.op != "collect":
        return m
    stride: int = fold.data[0]
    return (m // stride * fold.size + k) * stride + m % stride


def _argument_index(node: Node, k: Index) -> Index:
    """The feature of its arguments that feature k of a node reads."""
    match node.op:
        case "window":
            return k + int(node.data[0])
        case "pad":  # in the padding, any feature is read and then masked
            return Index("clamp", k, node.data[0], node.args[0].size - 1)
        case "spread":
            stride, size = int(node.data[0]), node.args[0].size
            return k // stride if stride * size == node.size else k // stride % size
        case "permute":
            shape, order = node.data
            parts = []
            for axis in order[:0:-1]:
                k, digit = divmod(k, int(shape[axis]))
                parts.append(digit * math.prod(shape[axis + 1 :]))
            return reduce(add, parts, k * int(math.prod(shape[order[0] + 1 :])))
    return k
