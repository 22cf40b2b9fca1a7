"""What a tiled engine's block holds in shared memory, and where. kernels/stages.cuh takes these as its constants."""

from typing import NamedTuple

from .layouts import WARPGROUP_WARPS

_BARRIER_BYTES = 128
_ALIGNMENT = 128


class Shared(NamedTuple):
    """The barriers, a list for each warp, and a ring of slots. A slot opens with the packed columns."""

    lists: int
    list_bytes: int
    ring: int
    slots: int
    slot_bytes: int
    left: int  # in a slot: where the columns end, and the warpgroups' rows start if they stream
    warpgroup_bytes: int
    factor: int  # in a slot: a second product's factor, and the columns' table. They are a tile's tail
    factor_bytes: int
    table: int
    table_bytes: int

    @property
    def size(self) -> int:
        return self.ring + self.slots * self.slot_bytes


def two_slots(
    warpgroups: int, list_bytes: int, column_bytes: int, warpgroup_bytes: int, factor_bytes: int, table_bytes: int
) -> Shared:
    """Where rows stream, the tail is a stage of its own."""
    factor = 0 if warpgroup_bytes else column_bytes
    filled = max(column_bytes + warpgroups * warpgroup_bytes, factor + factor_bytes + table_bytes)
    return Shared(
        lists=_BARRIER_BYTES,
        list_bytes=list_bytes,
        ring=_BARRIER_BYTES + WARPGROUP_WARPS * warpgroups * list_bytes,
        slots=2,
        slot_bytes=-(-filled // _ALIGNMENT) * _ALIGNMENT,
        left=column_bytes,
        warpgroup_bytes=warpgroup_bytes,
        factor=factor,
        factor_bytes=factor_bytes,
        table=factor + factor_bytes,
        table_bytes=table_bytes,
    )
