"""A packet's walk down the tree of boxes, which enters a box if any of its rows needs it (docs/skipping.md).

Node 1 is the root, node n has the children 2n and 2n + 1, and leaf n is node 2^depth + n. The walk needs no stack: bit
h of `waiting` says that the sibling of the ancestor of height h is still to be entered.

A packet's state (sums.py, search.py or lists.py) has these methods. A kernel without a walk calls only the first two.

    take     takes `count` columns from `first` on, which are at most a tile.
    finish   writes the outputs.
    judge    gives the rows that need box j of two, and each row's priority for it: the greater is entered first.
    skip     notes that box j is left out.
"""

from .builder import INDEX, INT, Value, Variable, capped, floored, intrinsic, where
from .lists import Lists
from .packet import Packet
from .search import Search
from .sums import Sums
from .tile import Tile

State = Sums | Search | Lists

HOME_STEP = 16  # so many consecutive rows share a home: their place among the columns
_BEYOND = 2**62  # a place past every column


class Walk:
    def __init__(self, packet: Packet) -> None:
        assert packet.layout.bounds
        self._packet = packet
        self._builder = packet.builder
        self._leaf = packet.layout.leaf
        self._boxes = Tile(packet, packet.layout.bounds, 2, 1, packet.box_arrays)
        self._priorities = packet.scratch(2)  # for each of two children
        self._needs = packet.scratch(2, INDEX)  # for each of two children, a bit for each row
        columns = Variable(self._builder.value(0, INDEX))
        self._intervals = packet.for_each_interval(lambda first, end: columns.set(columns.get() + end - first))
        self._columns = columns.get()
        homes = self._builder.array(packet.arguments.homes, INT)
        homes = homes.after(packet.batch * ((packet.arguments.rows + HOME_STEP - 1) // HOME_STEP))
        self._home = homes.get(packet.first_row // HOME_STEP).to("i64") * HOME_STEP

    def run(self, state: State) -> Value:
        """Gives the state every leaf that it needs, and returns their number."""
        builder = self._builder
        zero = builder.value(0, INDEX)
        node, height, waiting, visited = map(Variable, (zero + 1, self._packet.arguments.depth, zero, zero))
        with builder.repeat() as go_on_if:
            with builder.repeat() as descend_if:
                with builder.when(height.get().equals(0)):
                    self._take_leaf(state, self._corner(node.get(), zero))
                    visited.set(visited.get() + 1)
                descend_if(height.get() > 0)
                node.set(first := 2 * node.get())
                height.set(below := height.get() - 1)
                needs_first, needs_second, prefers_second = self._judge_children(state, first, below)
                descend_if(needs_first | needs_second)
                node.set(first + prefers_second.to("i64"))
                waiting.set(waiting.get() | (needs_first & needs_second).to("i64") << below)
            go_on_if(waiting.get().differs(0))
            above = waiting.get().lowest_bit()
            node.set(node.get() >> (above - height.get()) ^ 1)
            height.set(above)
            waiting.set(waiting.get() & waiting.get() - 1)
        return visited.get()

    def _judge_children(self, state: State, first: Value, height: Value) -> tuple[Value, Value, Value]:
        """The rows that need either child vote on which comes first. Without a preference, the nearer to home does."""
        packet, builder, arguments = self._packet, self._builder, self._packet.arguments
        columns = self._leaf << height
        share = capped(columns.to("double") / self._columns.to("double"), 1)
        lowest = builder.array(arguments.lowest_columns, INT).after(packet.batch << (arguments.depth + 1))
        self._boxes.open(first, 2)
        with builder.loop(2) as j:
            corner = self._corner(first + j, height)
            is_allowed = self._first_after(corner)[0] < corner + columns
            needed, priority = state.judge(self._boxes, j, columns, share, lowest.get(first + j))
            self._priorities.put(j, priority)
            self._needs.put(j, where(is_allowed, needed.bits(), 0))
            with builder.when(is_allowed & ~needed.any()):
                state.skip(j)
        need_first, need_second = map(self._needs.get, range(2))
        priority_first, priority_second = map(self._priorities.get, range(2))
        is_nearer = self._home >= self._corner(first + 1, height)
        is_better = where(
            is_nearer, ~(priority_second < priority_first).bits(), (priority_second > priority_first).bits()
        )
        votes = need_second & (~need_first | is_better)
        prefers_second = 2 * intrinsic("ctpop", votes) > intrinsic("ctpop", need_first | need_second)
        return need_first.differs(0), need_second.differs(0), prefers_second

    def _take_leaf(self, state: State, corner: Value) -> None:
        place = Variable(corner)
        with self._builder.repeat() as go_on_if:
            first, end = self._first_after(place.get())
            first, end = floored(first, place.get()), capped(end, corner + self._leaf)
            go_on_if(first < end)
            self._packet.for_each_tile(first, end, state.take)
            place.set(end)

    def _corner(self, node: Value, height: Value) -> Value:
        """The place of the first column under a node."""
        first_leaf: Value = 1 << self._packet.arguments.depth
        return ((node << height) - first_leaf) * self._leaf

    def _first_after(self, place: Value) -> tuple[Value, Value]:
        """The packet's first interval that ends after this place. If there is none, it starts beyond every column."""
        low, high = Variable(place * 0), Variable(self._intervals)
        with self._builder.repeat() as go_on_if:
            go_on_if(low.get() < high.get())
            middle = (low.get() + high.get()) >> 1
            is_after = self._packet.interval(middle)[1] > place
            high.set(where(is_after, middle, high.get()))
            low.set(where(is_after, low.get(), middle + 1))
        first, end = self._packet.interval(low.get())
        return where(first < end, first, _BEYOND), end
