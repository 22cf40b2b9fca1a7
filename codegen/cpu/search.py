"""A packet's state under a search: for each row and feature, its k best entries, with the worst of them first.

A few entries are a sorted list, into which all lanes insert at once. More are a heap, which each lane keeps by itself.
"""

import math
from typing import NamedTuple

from .builder import INDEX, Array, Type, Value, Variable, capped, where
from .packet import Packet
from .tile import Tile


def scratch_bytes(type_: Type, width: int, k: int) -> int:
    """The size of a packet's entries, which lie behind the kernel's other scratch memory."""
    return 2 * width * k * type_.lanes * type_.element_bytes


def _largest(integers: Type) -> int:
    return (1 << 8 * integers.element_bytes - 1) - 1


class Entry(NamedTuple):
    """A value and its column, as two integers that sort as a search ranks them."""

    rank: Value
    tag: Value  # twice the column, plus the value's sign bit: -0 ranks as 0 does

    @classmethod
    def of(cls, value: Value, column: Value, nan_first: bool) -> "Entry":
        bits = value.bits()
        last = _largest(bits.type)
        rank = where(value.is_nan(), -last if nan_first else last - 1, where(bits < 0, -(bits & last), bits))
        twice = 2 * column.to(bits.type.element)
        return cls(rank, where(bits < 0, twice + 1, twice))

    def is_worse_than(self, other: "Entry") -> Value:
        return (self.rank > other.rank) | (self.rank.equals(other.rank) & (self.tag > other.tag))

    def unless(self, test: Value, other: "Entry") -> "Entry":
        return Entry(where(test, other.rank, self.rank), where(test, other.tag, self.tag))

    def value(self) -> Value:
        """The value as a real. The ranks of NaN and of a missing entry have the bits of a NaN, and so give one."""
        magnitude = where(self.rank < 0, -self.rank, self.rank).as_real()
        return where((self.tag & 1).equals(0), magnitude, -magnitude)


class Entries(NamedTuple):
    """An array in which ranks and tags alternate."""

    array: Array

    def get(self, k: Value | int) -> Entry:
        return Entry(self.array.get(2 * k), self.array.get(2 * k + 1))

    def put(self, k: Value | int, entry: Entry) -> None:
        self.array.put(2 * k, entry.rank)
        self.array.put(2 * k + 1, entry.tag)

    def lane(self, number: Value) -> "Entries":
        return Entries(self.array.lane(number))


class Search:
    """The state of a search. walk.py describes its methods."""

    def __init__(self, packet: Packet) -> None:
        self._packet = packet
        self._builder = packet.builder
        self._layout = layout = packet.layout
        self._k = packet.arguments.k
        self._filter = layout.filter and Tile.of_columns(packet, layout.filter)
        self._passed = packet.scratch(layout.tile + 1, INDEX)  # the columns of a tile that the filter leaves
        self._tile = Tile(
            packet, layout.forms[0].routine, layout.tile, layout.batch, lambda n: packet.arrays(self._column(n))
        )
        self._entries = packet.scratch(0, packet.type.integers)
        with self._builder.loop(2 * self._layout.reduction.width * self._k) as n:
            self._entries.put(n, _largest(packet.type))

    def take(self, first: Value, count: Value) -> None:
        if not self._filter:
            return self._take(first, count)
        builder = self._builder
        zero = self._builder.value(0, INDEX)
        self._filter.open(first, count)
        bound, passed = Entries(self._entries).get(0).value(), Variable(zero)
        with builder.loop(count) as j:
            self._passed.put(passed.get(), first + j)
            passed.set(passed.get() + (~(self._filter.terms(j, zero)[0] > bound)).any().to("i64"))
        with builder.when(passed.get() > 0):
            self._take(zero, passed.get())

    def _column(self, n: Value) -> Value:
        return self._passed.get(n) if self._filter else n

    def _take(self, first: Value, count: Value) -> None:
        builder, layout = self._builder, self._layout
        self._tile.open(first, count)
        with builder.loop(layout.reduction.width) as c, builder.loop(layout.vectors) as part:
            entries = Entries(self._of(c).array.after(part * layout.native.lanes, layout.native.integers))
            bound = Variable(entries.get(0).value())
            with builder.loop(count) as j:
                value = self._tile.terms(j, c, part)[0]
                with builder.when((~(value > bound.get())).any(), is_rare=True):
                    column = self._packet.column_number(self._column(first + j), part)
                    entry = Entry.of(value, column, layout.reduction.nan_first)
                    enters = self._is_worse(entries.get(0), entry)
                    with builder.when(enters.any()):
                        (self._insert if layout.is_sorted else self._push)(entries, entry, enters)
                        bound.set(entries.get(0).value())

    def finish(self) -> None:
        packet, builder, width = self._packet, self._builder, self._layout.reduction.width
        values = builder.array(packet.arguments.first_output, packet.real)
        columns = builder.array(packet.arguments.second_output, INDEX)

        def write(lane: Value, line: Value) -> None:
            with builder.loop(width) as c, builder.loop(self._k) as n:
                entries = self._of(c).lane(lane)
                last = self._k - 1 - n
                entry = entries.get(n if self._layout.is_sorted else 0)
                place = (line * width + c) * self._k + last
                values.put(place, where(entry.value().is_nan(), math.nan, entry.value()))
                columns.put(place, where(entry.rank.equals(_largest(packet.real)), -1, entry.tag >> 1).to("i64"))
                if not self._layout.is_sorted:
                    self._replace_top(entries, entries.get(last), last)

        packet.for_each_row(write)

    def judge(self, boxes: Tile, j: Value, columns: Value, share: Value, lowest_column: Value) -> tuple[Value, Value]:
        """A row needs a box whose bound may beat its worst entry, and prefers the one with the lower bound."""
        least = boxes.terms(j, j * 0)[0]
        best = Entry.of(least, lowest_column, self._layout.reduction.nan_first)
        return least.is_nan() | Entries(self._entries).get(0).is_worse_than(best), -least

    def skip(self, j: Value) -> None:
        """A search keeps no account of what it leaves out."""

    def _of(self, feature: Value) -> Entries:
        return Entries(self._entries.after(2 * self._entries.stride * self._k * feature))

    def _is_worse(self, kept: Entry, new: Entry) -> Value:
        """Whether a kept entry is worse than a new one. Without a walk, columns ascend and a new one loses ties."""
        return kept.is_worse_than(new) if self._layout.bounds else kept.rank > new.rank

    def _insert(self, entries: Entries, entry: Entry, enters: Value) -> None:
        """Each place takes its successor if that is worse than the entry, and else the entry if it is worse itself."""
        builder = self._builder
        held = [Variable(each) for each in entries.get(0).unless(enters, entry)]
        with builder.when(self._k > 1), builder.loop(self._k - 1) as n:
            following = entries.get(n + 1)
            is_worse = self._is_worse(following, entry)
            entries.put(n, Entry(*(each.get() for each in held)).unless(is_worse, following))
            for variable, each in zip(held, following.unless(is_worse, entry), strict=True):
                variable.set(each)
        entries.put(self._k - 1, Entry(*(each.get() for each in held)))

    def _push(self, entries: Entries, entry: Entry, enters: Value) -> None:
        """Each lane whose entry `enters` puts it into its own heap."""
        with self._builder.each_bit(Variable(enters.bits())) as lane:
            self._replace_top(entries.lane(lane), Entry(entry.rank.lane(lane), entry.tag.lane(lane)), self._k)

    def _replace_top(self, heap: Entries, entry: Entry, size: Value) -> None:
        place = Variable(self._builder.value(0, INDEX))
        with self._builder.repeat() as go_on_if:
            child = 2 * place.get() + 1
            go_on_if(child < size)
            sibling = capped(child + 1, size - 1)
            child = where(heap.get(sibling).is_worse_than(heap.get(child)), sibling, child)
            go_on_if(heap.get(child).is_worse_than(entry))
            heap.put(place.get(), heap.get(child))
            place.set(child)
        heap.put(place.get(), entry)
