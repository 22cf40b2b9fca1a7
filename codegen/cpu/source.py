"""The LLVM modules of the CPU's kernels. Each defines the function `run`, which takes two pointers."""

from typing import NamedTuple

from .builder import INDEX, POINTER, Builder, Type, Value, Variable, capped, multiply_add, where
from .layout import Layout
from .packet import Arguments, ColumnPacket, Packet
from .search import Search
from .sums import Sums
from .walk import Walk

CURVE_LANES = 16
AXES = 4  # principal axes, by which long points are ordered. With 8, a walk visits more boxes of photo patches
_PROJECTED = 8  # points at a time, which hides the latency of an addition


class Source(NamedTuple):
    text: str
    scratch_bytes: int  # for each thread, without a search's entries


def reduction_source(layout: Layout) -> Source:
    """Every thread calls this kernel with the same `Arguments` and its own scratch memory, and takes tasks in turn."""
    builder = Builder(POINTER, POINTER)
    words = builder.array(builder.parameters[0], INDEX)
    counters = ("started", "is_stopped", "visited")  # other threads change them
    arguments = Arguments(*(None if name in counters else words.get(n) for n, name in enumerate(Arguments._fields)))

    def add_to(counter: str, amount: Value) -> Value:
        pointer = words.after(Arguments._fields.index(counter)).pointer
        return builder.define(INDEX, f"atomicrmw add {pointer}, {amount} monotonic")

    with builder.repeat() as go_on_if:
        number = add_to("started", builder.value(1, INDEX))
        go_on_if((number < arguments.batches * arguments.task_count) & add_to("is_stopped", number * 0).equals(0))
        packet = (ColumnPacket if layout.lanes_hold == "columns" else Packet)(builder, layout, arguments, number)
        walk = Walk(packet) if layout.bounds else None
        state = Search(packet) if layout.reduction.kind == "smallest" else Sums(packet)
        if walk:
            add_to("visited", walk.run(state))
        else:
            packet.for_each_interval(lambda first, end: packet.for_each_tile(first, end, state.take))
        state.finish()
    return Source(builder.finish("run"), packet.scratch_bytes)


def curve_source(features: int, bits: int) -> str:
    """Writes each point's place on a Hilbert curve, by Skilling's method, as in cuda/kernels/hilbert.cuh.

    The first parameter points to two words: the number of vectors of points, and the address of their cells, as
    (features, points) 32-bit integers. The second points to the keys.
    """
    builder = Builder(POINTER, POINTER)
    words = builder.array(builder.parameters[0], INDEX)
    count, given = words.get(0), builder.array(words.get(1), Type("i32", CURVE_LANES))
    with builder.loop(count) as n:
        cells = [Variable(given.get(d * count + n)) for d in range(features)]
        key = Variable(builder.value(0, Type("i64", CURVE_LANES)))
        with builder.loop(bits) as level:
            bit = (bits - 1 - level).to("i32")
            below, digit = (1 << bit) - 1, builder.value(0, given.type)
            for cell in cells:
                own = cell.get() >> bit & 1
                digit = digit << 1 | own
                exchanged = where(own.equals(0), (cells[0].get() ^ cell.get()) & below, 0)
                cell.set(cell.get() ^ exchanged)
                cells[0].set(cells[0].get() ^ where(own.equals(0), exchanged, below))
            key.set(key.get() << features | digit.to("i64"))
        for shift in (1, 2, 4, 8, 16, 32):
            key.set(key.get() ^ key.get() >> shift)
        builder.array(builder.parameters[1], Type("i64", CURVE_LANES)).put(n, key.get())
    return builder.finish("run")


def projection_source(real: str) -> str:
    """Multiplies points (count, features) by axes (features, AXES), and adds the features in their order.

    The first parameter points to four words: the count, the features, and the addresses of the points and of the axes.
    The second points to the products.
    """
    builder = Builder(POINTER, POINTER)
    words, line = builder.array(builder.parameters[0], INDEX), Type(real, AXES)
    count, features = words.get(0), words.get(1)
    points, axes = builder.array(words.get(2), Type(real)), builder.array(words.get(3), line)
    with builder.loop((count + _PROJECTED - 1) // _PROJECTED) as n:
        numbers = [capped(n * _PROJECTED + m, count - 1) for m in range(_PROJECTED)]
        totals = [Variable(builder.value(0, line)) for _ in numbers]
        with builder.loop(features) as k:
            for number, total in zip(numbers, totals, strict=True):
                total.set(multiply_add(axes.get(k), points.get(number * features + k), total.get()))
        for number, total in zip(numbers, totals, strict=True):
            builder.array(builder.parameters[1], line).put(number, total.get())
    return builder.finish("run")
