"""A routine on a packet's rows and a few consecutive columns, or boxes."""

from collections.abc import Callable
from typing import NamedTuple

from .builder import Array, Type, Value, capped, joined
from .packet import Packet
from .renderer import Readable, Renderer
from .routine import FEATURE, STORED, Routine


class _Abreast(NamedTuple):
    """An input of several columns, whose pairs lie side by side in one long vector."""

    arrays: list[Array]
    type: Type  # for one column

    def get(self, k: Value | int) -> Value:
        return joined([array.pointer.builder.value(array.get(k), self.type) for array in self.arrays])


class Tile:
    """`arrays` gives the inputs of one column. The first phase takes `batch` at once, to share the rows' loads."""

    def __init__(
        self, packet: Packet, routine: Routine, capacity: int, batch: int, arrays: Callable[[Value], dict[str, Array]]
    ) -> None:
        self._packet, self._routine, self._batch, self._arrays = packet, routine, batch, arrays
        self._stored = packet.scratch(capacity * routine.stored)._replace(stride=capacity * packet.type.lanes)

    @classmethod
    def of_columns(cls, packet: Packet, routine: Routine) -> "Tile":
        return cls(packet, routine, packet.layout.tile, packet.layout.batch, packet.arrays)

    def open(self, first: Value, count: Value | int) -> None:
        packet, batch, self._first = self._packet, self._batch, first
        wide = packet.type._replace(lanes=batch * packet.type.lanes)
        with packet.builder.loop((count + batch - 1) // batch) as n:
            j = n * batch
            each = [self._arrays(first + (capped(j + b, count - 1) if b else j)) for b in range(batch)]
            inputs: dict[str, Readable] = {name: _Abreast([own[name] for own in each], packet.type) for name in each[0]}
            stored = self._stored.after(j * packet.type.lanes, wide)
            renderer = Renderer(packet.builder, wide, inputs | {STORED: stored}, {}, self._routine.inlines)
            renderer.render(self._routine.first)

    def terms(self, j: Value, feature: Value, part: Value | None = None) -> list[Value]:
        """One feature of the terms of the tile's column j: for the whole packet, or for one of its vectors."""
        packet, type_ = self._packet, self._packet.type
        arrays = self._arrays(self._first + j) | {STORED: self._stored.after(j * type_.lanes)}
        if part is not None:
            type_ = packet.layout.native
            arrays |= {name: each.after(part * type_.lanes, type_) for name, each in arrays.items() if each.type.lanes}
        renderer = Renderer(packet.builder, type_, arrays, {FEATURE: feature}, self._routine.inlines)
        renderer.render(self._routine.second)
        return list(map(renderer.value, self._routine.terms))
