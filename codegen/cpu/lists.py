"""A packet's lists of the pairs whose value is 0, each with its weight (redux/runtime/listing.py), and their sort.

The kernel runs twice. Without a first output, it writes each row's count to the second. With one, it reads from the
second where each row's list starts in the first. An entry is a column and then a weight, both of a real's size.
"""

from typing import Any, NamedTuple

from .builder import INDEX, INT, Type, Value, Variable, capped, intrinsic
from .packet import Packet
from .tile import Tile
from .worker import Task

SORTED_LINES = 256  # the lists that one task sorts
SORT_LANES = 16  # the columns that the sort compares at a time


class Lists:
    """The state of a kernel that lists pairs. walk.py describes its methods."""

    def __init__(self, packet: Packet) -> None:
        self._packet = packet
        self._builder = packet.builder
        self._tile = Tile.of_columns(packet, packet.layout.forms[0].routine)
        self._numbers = self._builder.array(packet.arguments.second_output, INDEX)
        self._counts = packet.scratch(1, packet.type.integers)
        self._counts.put(0, 0)
        self._weights = packet.scratch(1)
        self._places = packet.scratch(packet.type.lanes, INDEX)  # of each row's next entry in the first output
        self._writers = Variable(self._builder.value(0, INDEX))  # a bit for each row, and none while counting

        def open_list(lane: Value, line: Value) -> None:
            self._places.put(lane, self._numbers.get(line))
            self._writers.set(self._writers.get() | 1 << lane)

        with self._builder.when(packet.arguments.first_output.differs(0)):
            packet.for_each_row(open_list)

    def take(self, first: Value, count: Value) -> None:
        packet = self._packet
        builder = self._builder
        zero = self._builder.value(0, INDEX)
        self._tile.open(first, count)
        with builder.loop(count) as j:
            value, weight = self._tile.terms(j, zero)
            is_listed = value.equals(0)
            self._counts.put(0, self._counts.get(0) + is_listed.to(packet.type.integers.element))
            lanes = Variable(is_listed.bits() & self._writers.get())
            with builder.when(lanes.get().differs(0)):
                self._weights.put(0, weight)
                self._append(lanes, packet.column_number(first + j, zero))

    def _append(self, lanes: Variable, column: Value) -> None:
        builder, real, entries = self._builder, self._packet.real, self._packet.arguments.first_output
        with builder.each_bit(lanes) as lane:
            self._places.put(lane, (place := self._places.get(lane)) + 1)
            builder.array(entries, real.integers).put(2 * place, column.to(real.integers.element))
            builder.array(entries, real).put(2 * place + 1, self._weights.lane(lane).get(0))

    def finish(self) -> None:
        with self._builder.when(self._writers.get().equals(0)):
            self._packet.for_each_row(
                lambda lane, line: self._numbers.put(line, self._counts.lane(lane).get(0).to("i64"))
            )

    def judge(self, boxes: Tile, j: Value, columns: Value, share: Value, lowest_column: Value) -> tuple[Value, Value]:
        """A row needs any box that may hold a pair to list. The order of the boxes makes no difference."""
        return ~(boxes.terms(j, j * 0)[0] > 0), self._builder.value(0, self._packet.type)

    def skip(self, j: Value) -> None:
        """A list keeps no account of what it leaves out."""


class SortArguments(NamedTuple):
    lines: Any
    offsets: Any
    entries: Any
    columns: Any
    weights: Any


def sort_source(real: str) -> str:
    """Sorts short lists by their columns: an entry's place is the number of lower columns in its list.

    The scratch memory holds the columns of the longest list, and SORT_LANES more.
    """
    task, scalar = Task(), Type(real)
    builder, given = task.builder, task.arguments(SortArguments)
    offsets = builder.array(given.offsets, INDEX)
    first = task.number * SORTED_LINES
    own, vectors = builder.array(task.scratch, INT), builder.array(task.scratch, INT._replace(lanes=SORT_LANES))
    with builder.loop(capped(given.lines - first, SORTED_LINES)) as line:
        start = offsets.get(first + line)
        count = offsets.get(first + line + 1) - start
        with builder.when(count > 0):
            vectors.put((count - 1) // SORT_LANES, 2**31 - 1)
            with builder.loop(count) as n:
                own.put(n, builder.array(given.entries, scalar.integers).get(2 * (start + n)).to("i32"))
            with builder.loop(count) as n:
                column, place = own.get(n), Variable(start)
                with builder.loop((count + SORT_LANES - 1) // SORT_LANES) as k:
                    place.set(place.get() + intrinsic("ctpop", (vectors.get(k) < column).bits()))
                builder.array(given.columns, INDEX).put(place.get(), column.to("i64"))
                weight = builder.array(given.entries, scalar).get(2 * (start + n) + 1)
                builder.array(given.weights, scalar).put(place.get(), weight)
    return builder.finish("run")
