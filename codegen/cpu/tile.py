"""A routine on a packet's rows and a few consecutive columns, or boxes."""

from collections.abc import Callable

from .builder import Array, Value, capped
from .packet import Packet
from .renderer import Renderer, render
from .routine import FEATURE, STORED, Routine, Segment


class Tile:
    """`arrays` gives the inputs of one column. The first phase takes `batch` at once, to share the rows' loads."""

    def __init__(
        self, packet: Packet, routine: Routine, capacity: int, batch: int, arrays: Callable[[Value], dict[str, Array]]
    ) -> None:
        self._packet = packet
        self._routine = routine
        self._batch = batch
        self._arrays = arrays
        self._stored = packet.scratch(capacity * routine.stored)._replace(stride=capacity * packet.type.lanes)

    @classmethod
    def of_columns(cls, packet: Packet, routine: Routine) -> "Tile":
        return cls(packet, routine, packet.layout.tile, packet.layout.batch, packet.arrays)

    def open(self, first: Value, count: Value | int, lift: Value | None = None) -> None:
        """Takes the first phase. Until the next tile, every exponential is multiplied by `lift`."""
        packet, batch = self._packet, self._batch
        self._first = first
        self._lift = lift
        with packet.builder.loop((count + batch - 1) // batch) as n:
            renderers = []
            for b in range(batch):
                j = n * batch + b
                arrays = self._arrays(first + (capped(j, count - 1) if b else j))
                arrays[STORED] = self._stored.after(j * packet.type.lanes)
                renderers.append(Renderer(packet.builder, packet.type, arrays, {}, self._routine.inlines, lift))
            render(self._routine.first, *renderers)

    def terms(self, j: Value, feature: Value, part: Value | None = None, segment: Segment | None = None) -> list[Value]:
        """One feature of the terms of the tile's column j: for the whole packet, or for one of its vectors."""
        packet, type_ = self._packet, self._packet.type
        arrays = self._arrays(self._first + j) | {STORED: self._stored.after(j * type_.lanes)}
        if part is not None:
            type_ = packet.layout.native
            arrays |= {name: each.after(part * type_.lanes, type_) for name, each in arrays.items() if each.type.lanes}
        renderer = Renderer(packet.builder, type_, arrays, {FEATURE: feature}, self._routine.inlines, self._lift)
        segment = segment or self._routine.segments[0]
        render(segment.statements, renderer)
        return list(map(renderer.value, segment.terms))
