"""A packet's state under both kinds of sum. Each tile is summed from 0, and the tiles are added in float64."""

import math
from contextlib import nullcontext

from ...formulas.graph import ONE
from . import functions
from .builder import Type, Value, Variable, capped, floored, multiply_add, where
from .functions import format_of
from .layout import Form
from .packet import Packet
from .primitives import sub_shift
from .routine import Segment
from .tile import Tile

_PART = 1 / 16  # one box may take this share of what a row can still skip
_RUN = 8  # a tile is summed in runs of so many terms. The square root of its length rounds least
_NARROW = 8  # the most features of a result that is added in runs. Runs would slow a wide one by a tenth


class Sums:
    """The state of a sum. walk.py describes its methods.

    In an "exp_sum", the totals are relative to the shifts, and so is what a walk keeps beside them.
    """

    def __init__(self, packet: Packet) -> None:
        layout, builder = packet.layout, packet.builder
        self._packet = packet
        self._builder = builder
        self._width = layout.reduction.width
        self._zero = builder.value(0, packet.type)
        self._shift_count = layout.reduction.value.size if layout.reduction.kind == "exp_sum" else 0
        self._tiles = [Tile.of_columns(packet, form.routine) for form in layout.forms]
        self._partial = packet.scratch(self._width)  # the present tile's sums
        self._shifts = packet.scratch(self._shift_count)
        self._raised = packet.scratch(self._shift_count)  # the shifts after the present tile
        self._scores = packet.scratch(layout.tile if self._shift_count else 0)
        # The totals, and for a walk the magnitudes that it has kept and the masses that it has skipped.
        self._sums = [packet.scratch(self._width, packet.type.of("double")) for _ in range(3 if layout.bounds else 1)]
        self._masses = packet.scratch(2 * self._width if layout.bounds else 0)
        with builder.loop(self._width) as c:
            for sums in self._sums:
                sums.put(c, 0)
            if self._shift_count:
                self._shifts.put(self._shift_of(c), -format_of(self._zero).largest)

    def take(self, first: Value, count: Value) -> None:
        builder = self._builder
        unit = self._sum_until_finite(first, count)
        if self._shift_count:
            self._rescale()
        totals, *walked = self._sums
        with builder.loop(self._width) as c:
            partial = self._partial.get(c).to("double")
            partial = partial if unit is None else partial * unit
            totals.put(c, totals.get(c) + partial)
            if walked:  # with the cap, no infinite term is skipped
                kept = walked[0].get(c) + abs(partial)
                largest = format_of(self._zero).largest
                walked[0].put(c, where(kept < largest, kept, largest))

    def finish(self) -> None:
        packet, builder = self._packet, self._builder
        outputs = packet.arguments.first_output, packet.arguments.second_output

        def write(lane: Value, line: Value) -> None:
            for output, array, size in zip(
                outputs, (self._sums[0], self._shifts), (self._width, self._shift_count), strict=True
            ):
                if size:
                    with builder.loop(size) as c:
                        value = array.lane(lane).get(c).to(packet.real.element)
                        builder.array(output, packet.real).put(line * size + c, value)

        packet.for_each_row(write)

    def judge(self, boxes: Tile, j: Value, columns: Value, share: Value, lowest_column: Value) -> tuple[Value, Value]:
        """A row needs a box whose mass it could feel (docs/skipping.md). The box has a `share` of its columns."""
        builder, real = self._builder, self._packet.real.element
        margin = columns.to(real) * 2.0 ** (format_of(self._zero).fraction + 3)
        needed, priority = Variable(self._zero.bits()), Variable(self._zero - math.inf)
        with builder.loop(self._width) as c:
            value, weight = boxes.terms(j, c)
            priority.set(floored(priority.get(), value))
            if self._shift_count:
                shifted = sub_shift(value, self._shifts.get(self._shift_of(c)))
                value = where(shifted > 0, math.inf, self._exp(capped(shifted, 0)))
            mass = value * margin * weight
            self._masses.put(j * self._width + c, mass)
            kept, skipped = (sums.get(c) for sums in self._sums[1:])
            allowed = floored(kept * share, (kept - skipped) * _PART).to(real)
            needed.set(where(mass <= allowed, needed.get(), 1))
        return needed.get().differs(0), priority.get()

    def skip(self, j: Value) -> None:
        skipped = self._sums[2]
        with self._builder.loop(self._width) as c:
            skipped.put(c, skipped.get(c) + self._masses.get(j * self._width + c).to("double"))

    def _sum_until_finite(self, first: Value, count: Value) -> Value | None:
        """Writes the tile's partial sums, and returns what undoes their lift, if they have one.

        While some are not finite, the tile is taken again: with its guards, and then without those rows' lift.
        """
        layout = self._packet.layout
        builder = self._builder
        form = format_of(self._zero)
        *plain, last = zip(layout.forms, self._tiles, strict=True)
        lift = Variable(builder.value(form.lift, self._zero.type))

        def fails(each: tuple[Form, Tile]) -> Value:
            return ~(abs(self._sum_tile(*each, first, count, lift.get() if layout.lifts else None)) < math.inf)

        with builder.when(fails(*plain).any(), is_rare=True) if plain else nullcontext(), builder.repeat() as go_on_if:
            overflows = fails(last) & (lift.get() > 1 if layout.lifts else 0)
            go_on_if(overflows.any(), is_rare=True)
            lift.set(where(overflows, 1, lift.get()))
        return where(lift.get() > 1, builder.value(1 / form.lift, Type("double")), 1) if layout.lifts else None

    def _sum_tile(self, form: Form, tile: Tile, first: Value, count: Value, lift: Value | None) -> Value:
        """Writes the tile's partial sums, and returns their sum. A few features share each load of a pair's scalars."""
        layout, builder = self._packet.layout, self._builder
        check = Variable(self._zero)
        tile.open(first, count, None if self._shift_count else lift)
        if self._shift_count == 1:
            self._exponentiate(tile, builder.value(0, first.type), count, lift)
        start = 0
        for segment in form.routine.segments:
            abreast = 1 if self._shift_count > 1 else layout.features_abreast(form, segment)
            run, runs = (_RUN, (count + _RUN - 1) // _RUN) if segment.size <= _NARROW else (layout.tile, 1)
            with builder.loop(-(-segment.size // abreast)) as n:
                if self._shift_count > 1:
                    self._exponentiate(tile, n, count, lift)
                lowest = capped(n * abreast, segment.size - abreast)
                features = [lowest + k for k in range(abreast)]
                partials = [Variable(self._zero) for _ in features]
                with builder.loop(runs) as m:
                    sums = self._sum_run(form, segment, tile, features, m * run, capped(count - m * run, run))
                    for partial, total in zip(partials, sums, strict=True):
                        partial.set(partial.get() + total)
                for c, partial in zip(features, partials, strict=True):
                    self._partial.put(c + start, partial.get())
                    check.set(check.get() + partial.get())
            start += segment.size
        return check.get()

    def _sum_run(
        self, form: Form, segment: Segment, tile: Tile, features: list[Value], first: Value, count: Value
    ) -> list[Value]:
        sums = [Variable(self._zero) for _ in features]
        with self._builder.loop(count) as k:
            j = first + k
            for c, total in zip(features, sums, strict=True):
                value, weight = tile.terms(j, c, segment=segment)
                total.set(self._with_term(total.get(), form, value, weight if segment.has_weight else None, j))
        return [total.get() for total in sums]

    def _with_term(self, total: Value, form: Form, value: Value, weight: Value | None, j: Value) -> Value:
        factor = self._scores.get(j) if self._shift_count else value
        if weight is None:
            return total + factor
        after = multiply_add(factor, weight, total)
        if form.is_guarded and self._shift_count:
            return where(value.equals(-math.inf), total, after)
        if form.is_guarded and self._packet.layout.reduction.has_strong_zero:
            return where(value.equals(0) | weight.equals(0), total, after)
        return after

    def _exponentiate(self, tile: Tile, s: Value, count: Value, lift: Value | None) -> None:
        """Finds the shift of feature s after this tile, and writes the exponentials of its scores."""
        top = Variable(self._shifts.get(s))
        with self._builder.loop(count) as j:
            self._scores.put(j, score := tile.terms(j, s)[0])
            top.set(floored(top.get(), score))
        self._raised.put(s, shift := top.get())
        with self._builder.loop(count) as j:
            shifted = sub_shift(self._scores.get(j), shift)
            self._scores.put(j, self._exp(shifted) if lift is None else functions.lifted_exp(shifted, lift))

    def _exp(self, x: Value) -> Value:
        """Beside a row's largest term, which is 1, a subnormal one can be felt only if it has a much larger weight."""
        return functions.exp_of_negative(x) if self._packet.layout.reduction.weight is ONE else functions.exp(x)

    def _rescale(self) -> None:
        """Moves the sums to the raised shifts, in float64, since sorted columns raise a shift at every tile."""
        builder = self._builder
        with builder.loop(self._shift_count) as s:
            old, new = self._shifts.get(s), self._raised.get(s)
            with builder.when((new > old).any(), is_rare=True):
                difference = sub_shift(old.to("double"), new.to("double"))
                factor = builder.call_shared("exp", functions.exp, difference)
                self._shifts.put(s, new)
                with builder.loop(self._width // self._shift_count) as c:
                    for sums in self._sums:
                        sums.put(s + c, sums.get(s + c) * factor)

    def _shift_of(self, c: Value) -> Value | int:
        return c if self._shift_count > 1 else 0
