"""The loops of the scans of formulas/scans.py. Each keeps one row of its table at hand, and carries two entries."""

import math
from collections.abc import Callable
from functools import partial

from ..formulas.graph import Node
from .indices import Index
from .loops import Address, Store, Value
from .statements import PARTIAL_UNROLL, Builder

_HELD_ROW = 64  # entries: the loop over so short a row is written out, so that the row lies in registers


def scan(
    builder: Builder, node: Node, value: Callable[[Node, Index], Value], store: Callable[[Index, Value], None] | None
) -> Value:
    """Computes a scan from its arguments' `value`s, and gives each feature to any `store`. Returns the last entry."""
    width = node.data[0]
    is_adjoint = node.op == "sweep" and node.data[1]
    step = _adjoint_step if is_adjoint else partial(_step, is_linear=node.op == "sweep")
    unroll = None if width <= _HELD_ROW else PARTIAL_UNROLL
    height = node.args[0].size // width
    outside = math.inf if node.op == "soft_dtw" else 0.0
    margin = node.size - node.args[0].size
    row, carried = builder.declare(width), builder.declare(2)
    beside, across = Address(carried, 0), Address(carried, 1)
    if store and margin:
        with builder.loop(margin, PARTIAL_UNROLL) as k:
            store(k, 0.0)
    with builder.loop(width, unroll) as j:
        builder.emit(Store(Address(row, j), outside))
    builder.emit(Store(across, 0.0))
    with builder.loop(height, unroll=1) as i:
        builder.emit(Store(beside, outside))
        with builder.loop(width, unroll) as j:
            if is_adjoint:
                i, j = Index("backwards", i, height - 1), Index("backwards", j, width - 1)
            k = i * width + j
            places = Address(row, j), beside, across
            entry, *kept = step(builder, [value(arg, k) for arg in node.args], [*map(builder.load, places)])
            for place, each in zip(places, kept, strict=True):
                builder.emit(Store(place, each))
            if store:
                store(k + margin, entry)
        builder.emit(Store(across, outside))
    return builder.load(beside)


def _step(builder: Builder, args: list[Value], before: list[Value], is_linear: bool) -> tuple[Value, ...]:
    """An entry, and then what lies above, to the left and on the diagonal of later ones."""
    entry, *others = args
    if is_linear:
        for weight, each in zip(others, before, strict=True):
            entry = builder.compute("add", entry, builder.compute("strong_mul", weight, each))
    else:
        entry = builder.compute("add", entry, builder.compute("soft_minimum", *before, *others))
    return entry, entry, entry, before[0]


def _adjoint_step(builder: Builder, args: list[Value], pending: list[Value]) -> tuple[Value, ...]:
    """An entry, and then what is owed to the entry above it, to that on its left, and to that on its diagonal."""
    source, *weights = args
    from_below, from_right, to_above = pending
    entry = builder.compute("add", builder.compute("add", source, from_below), from_right)
    up, left, diagonal = (builder.compute("strong_mul", weight, entry) for weight in weights)
    return entry, builder.compute("add", up, to_above), left, diagonal
