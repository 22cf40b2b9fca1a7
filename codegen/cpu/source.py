"""The LLVM module of a reduction's kernel. A task is one packet of rows of one batch."""

from typing import NamedTuple

from .layout import Layout
from .lists import Lists
from .packet import Arguments, ColumnPacket, Packet
from .search import Search
from .sums import Sums
from .walk import Walk
from .worker import Task, fetch_add


class Source(NamedTuple):
    text: str
    scratch_bytes: int  # for each thread, without a search's entries


def reduction_source(layout: Layout) -> Source:
    task = Task()
    packet = (ColumnPacket if layout.lanes_hold == "columns" else Packet)(task, layout)
    walk = Walk(packet) if layout.bounds else None
    is_search = layout.reduction.kind == "smallest"
    state = Lists(packet) if layout.plan.lists_pairs else Search(packet) if is_search else Sums(packet)
    if walk:
        fetch_add(task.words.after(Arguments._fields.index("visited")).pointer, walk.run(state))
    else:
        packet.for_each_interval(lambda first, end: packet.for_each_tile(first, end, state.take))
    state.finish()
    return Source(task.builder.finish("run"), packet.scratch_bytes)
