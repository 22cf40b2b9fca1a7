"""Lowers formula graphs to the loop IR (loops.py). Every decision about loops is made here, for any target.

A scalar is computed once. A vector is not stored: it is an expression of the feature's index, evaluated inside each
loop that needs it. So a formula of any width takes few registers.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial, reduce
from itertools import count
from operator import add
from typing import NamedTuple

from ..formulas.analysis.precisions import SUM_BLOCK, SUM_RUN
from ..formulas.graph import FOLDS, ONE, PAIR, Node, walk
from ..formulas.operations import power
from . import loops
from .loops import LANE, SCALAR, Accumulator, Address, Index, Level, Statement, Value

_LONGEST_UNROLLED = 256
_PARTIAL_UNROLL = 16
_LEVEL_TERMS: dict[Level, int] = {"block": SUM_BLOCK, "run": SUM_RUN}  # that a lane adds between two flushes
_POWERS_OF_TWO = ("scale", "balance", "binade")  # operations whose results have exact reciprocals
# A vector is evaluated again for each index that it is read at, so rearrangements of a shared one multiply the code.
_MOST_VALUES = 200_000
_MOST_LOOPS = 12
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


class Lowering:
    """Builds the statements of one routine. A node that has a place is loaded from there, and any other is computed.

    `unrolls_fully` is for inputs in registers, which have no run-time index. With `sharing`, lanes split each fold.
    """

    def __init__(
        self, places: Mapping[Node, Place], unrolls_fully: bool = False, sharing: Sharing | None = None
    ) -> None:
        self.places = dict(places)
        self._longest_unrolled = _LONGEST_UNROLLED if unrolls_fully else _PARTIAL_UNROLL
        self._sharing = sharing
        self._scopes: list[list[Statement]] = [[]]  # the routine, and the loops and conditions that are open in it
        self._known: dict[Element, Value] = {}  # the values in scope
        self._names = count()
        self._values = count(1)

    @property
    def statements(self) -> tuple[Statement, ...]:
        return tuple(self._scopes[0])

    def value(self, node: Node, k: Index = SCALAR) -> Value:
        """Feature k of the node. Whatever it needs, and is not yet in scope, is computed first."""
        return loops.evaluate(_element(node, k), self._known, self._operands, self._compute)

    def compute_scalars(self, roots: Iterable[Node]) -> None:
        """Computes every scalar under the roots now, so that no later loop repeats it."""
        for node in walk(roots, stop=self.places.__contains__):
            if node.size == 1:
                self.value(node)

    def store_scalar(self, node: Node, address: Address) -> None:
        self._emit(loops.Store(address, self.value(node)))

    def store(self, node: Node, place: Place) -> None:
        """Stores every feature of the node. Lanes that share the work each store their own."""
        for k in self._features(node.size, self._sharing):
            self._emit(loops.Store(place.at(k), self.value(node, k)))

    def store_chunk(self, node: Node, array: str, first: Index, chunk: int) -> None:
        """Stores `chunk` features from `first` on, which is a multiple of `chunk`. A scalar takes only entry 0."""
        if node.size == 1:
            self.store_scalar(node, Address(array, 0))
            return
        with self._loop(chunk, unroll=None) as c:
            if node.size % (4 * chunk) and node.size != chunk:  # the last feature is repeated into the output's padding
                feature = Index("min", first + c, node.size - 1)
            elif chunk % 4 == 0:  # this form of first + c shows a compiler that four features make one aligned load
                feature = (Index("udiv", first, 4) + c // 4) * 4 + c % 4
            else:
                feature = first + c
            self._emit(loops.Store(Address(array, c), self.value(node, feature)))

    def scatter(self, folds: Sequence[Node], address: Address) -> None:
        """Computes folds of one kind and length in one shared loop. Each lane stores the result of one of them."""
        assert self._sharing
        name = self._name("states")
        self.compute_scalars(node.args[0] for node in folds)
        accumulators = tuple(_accumulator(name, node, self._sharing, slot) for slot, node in enumerate(folds))
        self._accumulate(accumulators, folds, SCALAR, self._sharing)
        self._emit(loops.Scatter(address, accumulators, self._sharing.lanes))

    def update(self, accumulator: Accumulator, fold: Node, feature: Index, position: Index) -> None:
        """Folds in one feature of the fold's argument.

        A pair's sum fuses its last product explicitly, so that it has the same bits in every kernel.
        """
        (summand,) = fold.args
        while summand.op == "window" and summand.axes == PAIR:
            feature += summand.data[0]
            (summand,) = summand.args
        factors: tuple[Node, ...] = (summand,)
        if fold.op == "sum" and fold.axes == PAIR and summand.op in ("mul", "power") and summand not in self.places:
            base = summand.args[0]
            factors = summand.args if summand.op == "mul" else (base, power(base, summand.data[0] - 1))
        self._emit(loops.Update(accumulator, tuple(self.value(factor, feature) for factor in factors), position))

    def _operands(self, element: Element) -> list[Element]:
        """The features that this one is computed from. A fold lists none, since it opens a loop of its own."""
        node, k = element
        if node in self.places or node.op in FOLDS or node.op == "collect":
            return []
        return [_element(arg, _argument_index(node, k)) for arg in node.args]

    def _compute(self, element: Element, args: list[Value]) -> Value:
        node, k = element
        if next(self._values) > _MOST_VALUES:
            raise ValueError(_ADVICE.format(f"{_MOST_VALUES:,} values"))
        if node.op == "constant":
            return float(node.data[0])
        if place := self.places.get(node):
            return self._define(loops.Load(self._name(place.array[0]), place.at(k)))
        if node.op in FOLDS or node.op == "collect":
            return self._fold(node, k)
        match node.op:
            case "window" | "spread" | "permute":
                return args[0]
            case "supplied":
                return Address("given", node.data[1])
            case "positions":
                return k
            case "pad":
                start = node.data[0]
                is_inside = Index("within", k, start, start + node.args[0].size)
                return self._define(loops.Mask(self._name("v"), is_inside, args[0]))
            case "div" if node.args[0] is ONE and node.args[1].op in _POWERS_OF_TWO:
                return self._define(loops.Compute(self._name("v"), "inverse", (args[1],)))
        return self._define(loops.Compute(self._name("v"), node.op, tuple(args), node.data))

    def _fold(self, node: Node, k: Index) -> Value:
        """A fold, or feature k of a `collect`. Lanes cannot share the latter, since each may be at another k."""
        sharing = self._sharing if node.op in FOLDS else None
        accumulator = _accumulator(self._name("state"), node, sharing)
        self._accumulate((accumulator,), [node], k, sharing)
        if sharing:
            self._emit(loops.Join(accumulator, sharing.lanes))
        return self._define(loops.Result(self._name("v"), accumulator))

    def _accumulate(
        self, accumulators: tuple[Accumulator, ...], folds: Sequence[Node], k: Index, sharing: Sharing | None
    ) -> None:
        """Starts the accumulators, and takes all the terms of their folds in one loop."""
        lanes = sharing.lanes if sharing else 1
        piece = sharing.piece if sharing else 1
        self._emit(loops.Init(accumulators))
        for m in self._features(_terms(folds[0]), sharing):
            for accumulator, node in zip(accumulators, folds, strict=True):
                for level in accumulator.levels:
                    is_first_round = Index("<", Index("umod", m, _LEVEL_TERMS[level] * lanes), lanes * piece)
                    self._emit(loops.Flush(accumulator, level, is_first_round))
                self.update(accumulator, node, _term_index(node, k, m), m)

    def _features(self, length: int, sharing: Sharing | None) -> Iterator[Index]:
        """Opens the loops over this lane's features, in ascending order, and yields the index within each of them.

        Shared features take a loop over the whole rounds, and then a condition for the lanes that share the rest.
        """
        if not sharing:
            with self._loop(length, self._unroll(length)) as k:
                yield k
            return
        rounds, rest = divmod(length, sharing.lanes * sharing.piece)
        if rounds:
            with self._loop(rounds, min(rounds, sharing.unrolled_rounds)) as k:
                yield from self._piece(k * sharing.lanes, sharing.piece, ragged=0)
        if rest:
            with self._scope(partial(loops.If, Index("<", LANE, -(-rest // sharing.piece)))):
                yield from self._piece(rounds * sharing.lanes, sharing.piece, ragged=rest)

    def _piece(self, first: Index | int, size: int, ragged: int) -> Iterator[Index]:
        """This lane's features in the round that starts at piece `first`. A ragged round has only that many in all."""
        if size == 1:
            yield first + LANE
            return
        whole, part = divmod(ragged, size)
        with self._loop(size, self._unroll(size)) as m:
            exists = Index("or", Index("<", m, part), Index("<", LANE, whole))
            with self._scope(partial(loops.If, exists)) if part else nullcontext():
                yield Index("piece", first, size, m)

    def _unroll(self, length: int) -> int | None:
        return None if length <= self._longest_unrolled else _PARTIAL_UNROLL

    @contextmanager
    def _loop(self, length: int, unroll: int | None) -> Iterator[Index]:
        counter = self._name("k")
        with self._scope(partial(loops.Loop, counter, length, unroll)):
            yield Index("leaf", counter)

    @contextmanager
    def _scope(self, statement: Callable[[tuple[Statement, ...]], Statement]) -> Iterator[None]:
        """Makes what is emitted meanwhile the body of a statement, and then forgets the values computed in it."""
        if len(self._scopes) > _MOST_LOOPS:
            raise ValueError(_ADVICE.format(f"{_MOST_LOOPS} loops over features within one another"))
        outside = len(self._known)
        self._scopes.append([])
        yield
        self._emit(statement(tuple(self._scopes.pop())))
        while len(self._known) > outside:
            self._known.popitem()

    def _name(self, prefix: str) -> str:
        return f"{prefix}{next(self._names)}"

    def _emit(self, statement: Statement) -> None:
        self._scopes[-1].append(statement)

    def _define(self, statement: loops.Compute | loops.Mask | loops.Load | loops.Result) -> str:
        self._emit(statement)
        return statement.name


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
            return k // int(node.data[0]) % node.args[0].size
        case "permute":
            shape, order = node.data
            extents: list[int] = [shape[axis] for axis in order]
            digits = (k // math.prod(extents[n + 1 :]) % extent for n, extent in enumerate(extents))
            strides: list[int] = [math.prod(shape[axis + 1 :]) for axis in order]
            return reduce(add, map(Index.__mul__, digits, strides))
    return k
