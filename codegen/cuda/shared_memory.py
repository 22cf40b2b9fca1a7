"""What a tiled engine's block holds in shared memory, and where. kernels/stages.cuh takes these as its constants."""

from typing import NamedTuple

from .layouts import BARRIER_BYTES, WARPGROUP_WARPS

_ALIGNMENT = 128


class Shared(NamedTuple):
    """The barriers, any tiles of products, a list for each warp, and the pipeline's ring of slots.

    Offsets and sizes are in bytes. A slot opens with the packed columns. The factor and the table are the tile's tail.
    """

    lists: int  # the offset of the first warp's list
    list_bytes: int
    ring: int  # the offset of the first slot
    slots: int
    slot_bytes: int
    left: int  # the offset in a slot where the columns end, and where streamed rows start
    warpgroup_bytes: int  # the size of one warpgroup's streamed rows in a slot; 0 if rows stay in registers
    factor: int  # the offset of a second product's factor in a slot
    factor_bytes: int
    table: int  # the offset of the columns' table in a slot
    table_bytes: int

    @property
    def size(self) -> int:
        return self.ring + self.slots * self.slot_bytes


def two_slots(
    warpgroups: int,
    tile_bytes: int,
    list_bytes: int,
    column_bytes: int,
    warpgroup_bytes: int,
    factor_bytes: int,
    table_bytes: int,
) -> Shared:
    """The layout of a double-buffered pipeline. Where rows stream, the tail is a stage of its own, at offset 0."""
    factor = 0 if warpgroup_bytes else column_bytes
    filled = max(column_bytes + warpgroups * warpgroup_bytes, factor + factor_bytes + table_bytes)
    warps = WARPGROUP_WARPS * warpgroups
    return Shared(
        lists=BARRIER_BYTES + warps * tile_bytes,
        list_bytes=list_bytes,
        ring=BARRIER_BYTES + warps * (tile_bytes + list_bytes),
        slots=2,
        slot_bytes=-(-filled // _ALIGNMENT) * _ALIGNMENT,
        left=column_bytes,
        warpgroup_bytes=warpgroup_bytes,
        factor=factor,
        factor_bytes=factor_bytes,
        table=factor + factor_bytes,
        table_bytes=table_bytes,
    )
