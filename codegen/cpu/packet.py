"""What a kernel knows while it takes one packet of rows: its arguments, its task and its thread's scratch memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...formulas.graph import COLUMN, ROW, Node
from .builder import INDEX, INT, Array, Type, Value, Variable, capped
from .layout import BOX, ROWS, Layout
from .transposition import transpose
from .worker import ALIGNMENT, Task


class Arguments(NamedTuple):
    """A reduction's first words. After them come each input's address and batch stride."""

    visited: Any  # a walk adds the number of leaves that it entered
    batches: Any
    rows: Any
    columns: Any
    k: Any
    task_count: Any
    tasks: Any  # four 32-bit integers each: the first row, the end of the rows, the first interval and the split
    intervals: Any  # as in `BlockCSR`
    first_output: Any  # the state's tensors, with an axis for the splits before the batches
    second_output: Any
    # A walk's tree, as in walk.py.
    depth: Any = 0
    row_order: Any = 0
    column_order: Any = 0
    homes: Any = 0
    boxes: Any = 0
    lowest_columns: Any = 0


class Packet:
    """The rows of one task, one in each lane. Lanes past the last row repeat that row, and write nothing."""

    def __init__(self, task: Task, layout: Layout) -> None:
        self.builder = builder = task.builder
        self.arguments = arguments = task.arguments(Arguments)
        self._task = task
        self.layout = layout
        self.type = layout.type
        self.real = Type(layout.type.element)
        self.scratch_bytes = 0
        self.batch = task.number // arguments.task_count
        fields = builder.array(arguments.tasks, INT).after(4 * (task.number % arguments.task_count))
        self.first_row, end_row, first_interval, self._split = (fields.get(n).to("i64") for n in range(4))
        self._height = end_row - self.first_row
        self._intervals = builder.array(arguments.intervals, INT).after(2 * first_interval)

        words = task.words.after(len(arguments))
        self._inputs = {
            node: builder.array(words.get(2 * n), self.real).after(self.batch * words.get(2 * n + 1))
            for n, node in enumerate(layout.inputs)
        }
        self._rows = self.scratch(layout.features(ROW))
        self._load_rows([node for node in layout.inputs if node.axes == ROW])

    def scratch(self, entries: int, type_: Type | None = None) -> Array:
        """Reserves an array in the scratch memory. The last array may run past its `entries`, as a search's does."""
        type_ = type_ or self.type
        array = self.builder.array(self._task.scratch, type_).after(self.scratch_bytes // type_.element_bytes)
        self.scratch_bytes += -(-entries * array.stride * type_.element_bytes // ALIGNMENT) * ALIGNMENT
        return array

    def interval(self, number: Value) -> tuple[Value, Value]:
        return self._intervals.get(2 * number).to("i64"), self._intervals.get(2 * number + 1).to("i64")

    def for_each_interval(self, take: Callable[[Value, Value], None]) -> Value:
        """`take` gets the first and the end of each of the task's intervals of columns. Returns their number."""
        number = Variable(self.builder.value(0, INDEX))
        with self.builder.repeat() as go_on_if:
            first, end = self.interval(number.get())
            go_on_if(first < end)
            take(first, end)
            number.set(number.get() + 1)
        return number.get()

    def for_each_tile(self, first: Value, end: Value, take: Callable[[Value, Value], None]) -> None:
        """`take` gets each tile's first column and its number of columns."""
        builder = self.builder
        corner = Variable(first)
        with builder.repeat() as go_on_if:
            go_on_if((corner.get() < end) & ~self._task.is_stopped())
            take(corner.get(), capped(end - corner.get(), self.layout.tile))
            corner.set(corner.get() + self.layout.tile)

    def for_each_row(self, write: Callable[[Value, Value], None]) -> None:
        """`write` gets each row's lane, and its line in the outputs."""
        with self.builder.loop(self._height) as lane:
            write(lane, self._line(self._split, self._row(lane)))

    def column_number(self, place: Value, part: Value) -> Value:
        """The number in the user's data of the column at `place`, as vector `part` of the packet sees it."""
        return self._as_given(place, self.arguments.column_order, self.arguments.columns)

    def arrays(self, column: Value) -> dict[str, Array]:
        """A routine's inputs, for the column at this place."""
        return {ROWS: self._rows} | {
            self.layout.places[node].array: self._of_column(node, column) if node.axes == COLUMN else array
            for node, array in self._inputs.items()
            if node.axes != ROW
        }

    def box_arrays(self, node: Value) -> dict[str, Array]:
        line = 2 * self.layout.features(COLUMN) * ((self.batch << (self.arguments.depth + 1)) + node)
        return self.arrays(node * 0) | {BOX: self.builder.array(self.arguments.boxes, self.real).after(line)}

    def _load_rows(self, nodes: list[Node]) -> None:
        """Consecutive rows that fill the packet are transposed as vectors. A walk's rows are not consecutive."""
        builder, layout = self.builder, self.layout
        if layout.bounds:
            return self._gather_rows(nodes)
        with builder.when(is_whole := self._height.equals(self.type.lanes)):
            for node in nodes:
                points = self._inputs[node].after(self.first_row * node.size)
                target = layout.places[node].offset
                transpose(builder, points, node.size, self._rows.after(target * self._rows.stride), layout.native)
        with builder.when(~is_whole):
            self._gather_rows(nodes)

    def _gather_rows(self, nodes: list[Node]) -> None:
        with self.builder.loop(self.type.lanes) as lane:
            row = self._row(capped(lane, self._height - 1))
            for node in nodes:
                with self.builder.loop(node.size) as k:
                    feature = self._inputs[node].get(row * node.size + k)
                    self._rows.lane(lane).put(self.layout.places[node].offset + k, feature)

    def _of_column(self, node: Node, place: Value) -> Array:
        return self._inputs[node].after(place * node.size)

    def _line(self, split: Value, row: Value) -> Value:
        line: Value = (split * self.arguments.batches + self.batch) * self.arguments.rows + row
        return line

    def _row(self, lane: Value) -> Value:
        return self._as_given(self.first_row + lane, self.arguments.row_order, self.arguments.rows)

    def _as_given(self, place: Value, order: Value, points: Value) -> Value:
        """A point's number in the user's data. Only a walk takes the points in another order."""
        if not self.layout.bounds:
            return place
        return self.builder.array(order, INT).get(self.batch * points + place).to("i64")


class ColumnPacket(Packet):
    """A packet of one row. Each lane takes every so many columns, and is a split of the output.

    An interval's length is a multiple of the lanes. A place is the number of a vector of columns in the present tile.
    """

    def __init__(self, task: Task, layout: Layout) -> None:
        super().__init__(task, layout)
        self._tiles = {node: self.scratch(layout.tile * node.size) for node in layout.inputs if node.axes == COLUMN}
        self._corner = Variable(self.builder.value(0, INDEX))  # the present tile's first column

    def for_each_tile(self, first: Value, end: Value, take: Callable[[Value, Value], None]) -> None:
        builder, lanes = self.builder, self.type.lanes

        def take_transposed(place: Value, count: Value) -> None:
            self._corner.set(corner := first + place * lanes)
            with builder.loop(count) as j:
                for node in self._tiles:
                    points = self._inputs[node].after((corner + j * lanes) * node.size)
                    transpose(builder, points, node.size, self._of_column(node, j), self.layout.native)
            take(builder.value(0, INDEX), count)

        super().for_each_tile(builder.value(0, INDEX), (end - first) // lanes, take_transposed)

    def for_each_row(self, write: Callable[[Value, Value], None]) -> None:
        with self.builder.loop(self.type.lanes) as lane:
            write(lane, self._line(self._split * self.type.lanes + lane, self.first_row))

    def column_number(self, place: Value, part: Value) -> Value:
        native = self.layout.native.lanes
        return self._corner.get() + place * self.type.lanes + part * native + self.builder.lane_numbers(native)

    def _load_rows(self, nodes: list[Node]) -> None:
        for node in nodes:
            with self.builder.loop(node.size) as k:
                feature = self._inputs[node].get(self.first_row * node.size + k)
                self._rows.put(self.layout.places[node].offset + k, feature)

    def _of_column(self, node: Node, place: Value) -> Array:
        return self._tiles[node].after(place * node.size * self.type.lanes)
