"""The loop IR means what the formula does, to an interpreter that knows nothing of CUDA."""

import inspect
import math
import operator
from collections import ChainMap, defaultdict
from dataclasses import FrozenInstanceError

import pytest
import torch

from redux import LazyTensor
from redux.codegen import loops
from redux.codegen.cuda.printer import Printer
from redux.codegen.indices import Index
from redux.codegen.loop_lowering import Lowering, Place, Sharing
from redux.codegen.loops import Address
from redux.formulas import graph
from redux.formulas.analysis.precisions import SUM_BLOCK, SUM_RUN
from redux.formulas.graph import COLUMN, PAIR, PARAMETER, ROW, apply, fold, supplied, variable

from ..support import table
from ..support.operations import OPERATIONS, operands, total

ROWS, COLUMNS = 3, 4
SHARINGS = [None, Sharing(lanes=4), Sharing(lanes=2, piece=4)]
INDICES = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "udiv": operator.floordiv,
    "umod": operator.mod,
    "min": min,
    "<": operator.lt,
    "or": operator.or_,
    "backwards": lambda k, last: last - k,
    "within": lambda k, start, end: start <= k < end,
    "clamp": lambda k, start, last: k - start if 0 <= k - start <= last else last,
}
PRIMITIVES = {  # any other has its name in PyTorch
    "power": torch.pow,
    "inverse": torch.reciprocal,
    "less": lambda a, b: (a < b).double(),
    "equal": lambda a, b: (a == b).double(),
    "where": lambda test, a, b: torch.where(test != 0, a, b),
    "strong_mul": lambda a, b: torch.where((a == 0) | (b == 0), 0, a * b),
    "strong_div": lambda a, b: torch.where((a == 0) | b.isinf(), 0, a / b),
    "sub_shift": lambda a, b: torch.where(a == b, 0, a - b),
    "binade": lambda a: torch.where(a == 0, 1, a.abs().log2().floor().exp2()),
    "mod": lambda a, n, offset: (a - offset) % n + offset,
    "soft_minimum": lambda *args: -args[3] * (-torch.stack(torch.broadcast_tensors(*args[:3])) / args[3]).logsumexp(0),
    "xlogx": lambda a: torch.xlogy(a, a),
}


class State:
    """An accumulator's terms by position. It checks that no partial sum grows past its length."""

    def __init__(self):
        self.terms = {}
        self.unflushed = {"block": 0, "run": 0}

    def update(self, op, position, term):
        assert position > max(self.terms, default=-1)
        self.terms[position] = term
        self.unflushed["block"] += 1
        assert op != "sum" or (self.unflushed["block"] <= SUM_BLOCK and sum(self.unflushed.values()) <= SUM_RUN)

    def flush(self, level):
        self.unflushed["run"] = sum(self.unflushed.values()) if level == "block" else 0
        if level == "block":
            self.unflushed["block"] = 0

    def result(self, op):
        terms = torch.stack(torch.broadcast_tensors(*(self.terms[k] for k in range(len(self.terms)))))
        return getattr(torch, {"min": "amin", "max": "amax"}.get(op, op))(terms, 0).double()


def joined(states):
    whole = State()
    for state in states:
        assert whole.terms.keys().isdisjoint(state.terms)
        whole.terms |= state.terms
    return whole


class Lane:
    """One thread. A value is a tensor over all the pairs, and `memory` maps each array's indices to values."""

    def __init__(self, memory, **indices):
        self.memory = ChainMap({}, memory)  # the first map has the arrays that it declares
        self.names = ChainMap(indices)

    def index(self, index):
        def compute(each, args):
            if not isinstance(each, Index):
                return self.names[each] if isinstance(each, str) else each
            if each.op == "piece":
                return (args[0] + self.names["lane"]) * args[1] + args[2]
            return args[0] if each.op == "leaf" else INDICES[each.op](*args)

        return loops.evaluate(index, {}, lambda each: getattr(each, "args", ()), compute)

    def value(self, value):
        if isinstance(value, str):
            return self.names[value]
        if isinstance(value, Address):
            return self.memory[value.array][self.index(value.index)]
        return torch.tensor(self.index(value) if isinstance(value, Index) else value, dtype=torch.float64)

    def define(self, name, value):
        assert name not in self.names
        self.names[name] = value

    def store(self, address, value):
        array, index = self.memory[address.array], self.index(address.index)
        assert index not in array or address.array in self.memory.maps[0]
        array[index] = value

    def run(self, statements, **counters):
        """Yields its state wherever the lanes meet, and is sent the join of all theirs."""
        self.names = self.names.new_child(counters)
        for statement in statements:
            match statement:
                case loops.Compute(name, op, args, data):
                    self.define(name, (PRIMITIVES.get(op) or getattr(torch, op))(*map(self.value, args), *data))
                case loops.Mask(name, test, value):
                    self.define(name, self.value(value if self.index(test) else 0.0))
                case loops.Declare(array, _):
                    self.memory[array] = {}
                case loops.Load(name, address):
                    self.define(name, self.value(address))
                case loops.Store(address, value):
                    self.store(address, self.value(value))
                case loops.Loop(counter, count, _, body):
                    for k in range(count):
                        yield from self.run(body, **{counter: k})
                case loops.If(test, body):
                    yield from self.run(body if self.index(test) else ())
                case loops.Init(accumulators):
                    for accumulator in accumulators:
                        self.define(accumulator, State())
                case loops.Update(accumulator, factors, position):
                    term = math.prod(map(self.value, factors))
                    self.names[accumulator].update(accumulator.op, self.index(position), term)
                case loops.Flush(accumulator, level, test):
                    assert level in accumulator.levels
                    if self.index(test):
                        self.names[accumulator].flush(level)
                case loops.Join(accumulator):
                    self.names[accumulator] = yield self.names[accumulator]
                case loops.Result(name, accumulator):
                    self.define(name, self.names[accumulator].result(accumulator.op))
                case loops.Scatter(address, accumulators, lanes):
                    for number, accumulator in enumerate(accumulators):
                        state = yield self.names[accumulator]
                        if number == self.names["lane"] // (lanes // len(accumulators)):
                            self.store(address, state.result(accumulator.op))
                case _:
                    raise NotImplementedError(statement)
        self.names = self.names.parents


def run_together(statements, lanes):
    """Runs each lane up to the next join. All of them must reach it, or else all must end."""
    threads = [lane.run(statements) for lane in lanes]
    whole = None
    while True:
        states = []
        for thread in threads:
            try:
                states.append(thread.send(whole))
            except StopIteration:
                continue
        if not states:
            return
        assert len(states) == len(threads)
        whole = joined(states)


def laid_out(data):
    """The places of some variables, and a memory that holds them. Each starts at an offset, as in a table."""
    places = {node: Place(f"input{n}", offset=n) for n, node in enumerate(data)}
    memory = defaultdict(dict)
    for node, (array, offset) in places.items():
        memory[array] = dict(enumerate(data[node].unbind(-1), start=offset))
    return places, memory


def stacked(array):
    return torch.stack([array[k].expand(ROWS, COLUMNS) for k in range(len(array))], -1)


def interpret(formula, data, sharing=None):
    places, memory = laid_out(data)
    lowering = Lowering(places, sharing=sharing)
    lowering.compute_shared([formula])
    lowering.store(formula, Place("out"))
    run_together(lowering.statements, [Lane(memory, lane=n) for n in range(sharing.lanes if sharing else 1)])
    return stacked(memory["out"])


def formula_and_data(lazy):
    expression = lazy._expression
    shapes = {ROW: (ROWS, 1, -1), COLUMN: (1, COLUMNS, -1), PARAMETER: (-1,)}
    return expression.formula, {
        node: torch.as_tensor(expression.bindings[node.data[0]].data, dtype=torch.float64).reshape(shapes[node.axes])
        for node in graph.walk([expression.formula])
        if node.op == "variable"
    }


def differences(features):
    """The formula x - y, its data, and its value."""
    x, y = torch.randn(ROWS, 1, features, dtype=torch.float64), torch.randn(1, COLUMNS, features, dtype=torch.float64)
    data = {variable(0, features, ROW): x, variable(1, features, COLUMN): y}
    return operator.sub(*data), data, x - y


def assert_close(got, want):
    torch.testing.assert_close(got, want.double().expand(ROWS, COLUMNS, -1), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("sharing", SHARINGS, ids=str)
@pytest.mark.parametrize("name", table.FORMULAS)
def test_the_table_of_formulas(name, sharing):
    formula, tensors = table.FORMULAS[name], table.data(ROWS, COLUMNS, 19, torch.float64)
    got = interpret(*formula_and_data(table.lazy(formula, tensors)), sharing)
    assert_close(got, table.dense(formula, tensors).array)


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_table_of_operations(name):
    def applied(function, named):
        return function(*(named[name] for name in inspect.signature(function).parameters if name in named))

    operation, data = OPERATIONS[name], table.data(ROWS, COLUMNS, 4, torch.float64)
    tensors = [data["x"] / 2, data["y"] / 2, data["p"], data["q"]]
    lazy = applied(operation.lazy, operands(*map(LazyTensor, tensors), LazyTensor.__or__))
    want = applied(operation.dense or operation.lazy, operands(*tensors, lambda x, y: total(x * y)))
    assert_close(interpret(*formula_and_data(lazy)), want)


REARRANGEMENTS = {  # of 24 features: on the graph, and on a tensor
    "window": (lambda v: graph.window(v, 5, 11), lambda v: v[..., 5:16]),
    "pad": (lambda v: graph.pad(v, 3, 30), lambda v: torch.nn.functional.pad(v, (3, 3))),
    "spread": (lambda v: graph.spread(v, 96, stride=2), lambda v: v.repeat_interleave(2, -1).tile(2)),
    "collect": (lambda v: graph.collect(v, 3, stride=2), lambda v: v.unflatten(-1, (4, 3, 2)).sum((-3, -1))),
    "permute": (
        lambda v: graph.permute(v, (2, 3, 4), (2, 0, 1)),
        lambda v: v.unflatten(-1, (2, 3, 4)).movedim(-1, -3).flatten(-3),
    ),
    "positions": (lambda v: v * graph.positions(24), lambda v: v * torch.arange(24)),
}


@pytest.mark.parametrize("sharing", SHARINGS, ids=str)
@pytest.mark.parametrize("outer", REARRANGEMENTS)
@pytest.mark.parametrize("inner", REARRANGEMENTS)
def test_one_rearrangement_of_another(inner, outer, sharing):
    formula, data, want = differences(24)
    for name in (inner, outer):
        lazy, dense = REARRANGEMENTS[name]
        formula = lazy(formula if formula.size == 24 else graph.window(graph.spread(formula, 9 * formula.size), 1, 24))
        want = dense(want if want.shape[-1] == 24 else want.tile(9)[..., 1:25])
    assert_close(interpret(formula, data, sharing), want)


@pytest.mark.parametrize("sharing", SHARINGS, ids=str)
@pytest.mark.parametrize("features", [SUM_BLOCK, SUM_BLOCK + 1, 4 * SUM_BLOCK + 3, SUM_RUN + 1, 4 * SUM_RUN + 7])
def test_long_sums_are_flushed_in_blocks_and_runs(features, sharing):
    vector, data, want = differences(2 * features)
    halves = graph.collect(vector, 2, stride=features)
    formula = fold("sum", graph.window(vector * vector, 1, features)) + halves
    want = total(want[..., 1 : features + 1] ** 2) + want.unflatten(-1, (2, features)).sum(-1)
    assert_close(interpret(formula, data, sharing), want)


@pytest.mark.parametrize(("features", "chunk"), [(32, 8), (8, 8), (24, 3), (22, 8), (7, 2)])
def test_chunks_cover_a_vector_and_repeat_its_last_feature(features, chunk):
    formula, data, want = differences(features)
    places, _ = laid_out(data)
    lowering = Lowering(places)
    lowering.store_chunk(formula, "out", Index("leaf", "first"), chunk)
    for first in range(0, features, chunk):
        _, memory = laid_out(data)
        run_together(lowering.statements, [Lane(memory, first=first)])
        assert_close(stacked(memory["out"]), want[..., torch.arange(first, first + chunk).clamp(max=features - 1)])


@pytest.mark.parametrize("op", sorted(graph.FOLDS))
@pytest.mark.parametrize("features", [3, 32, 39, 301])
def test_a_scatter_gives_each_lane_one_fold(op, features):
    vector, data, want = differences(features)
    places, memory = laid_out(data)
    lowering = Lowering(places, sharing=Sharing(lanes=4, piece=4))
    lowering.scatter([fold(op, vector), fold(op, apply("sin", vector))], Address("out", 0))
    lanes = [Lane(memory | {"out": {}}, lane=n) for n in range(4)]
    run_together(lowering.statements, lanes)
    reduce = getattr(torch, {"min": "amin", "max": "amax"}.get(op, op))
    for lane, terms in zip(lanes, [want, want, want.sin(), want.sin()], strict=True):
        assert_close(stacked(lane.memory["out"]), reduce(terms, -1, keepdim=True))


def test_an_engine_supplies_values():
    vector, data, want = differences(5)
    places, memory = laid_out(data)
    memory["given"][1] = torch.randn(ROWS, COLUMNS, dtype=torch.float64)
    lowering = Lowering(places)
    lowering.store(vector * supplied("dot", 1, PAIR), Place("out"))
    run_together(lowering.statements, [Lane(memory)])
    assert_close(stacked(memory["out"]), want * memory["given"][1][..., None])


def test_a_stored_vector_is_computed_once():
    """Written out at each use, these 30 layers would take 2^30 values."""
    vector, data, want = differences(6)
    places, memory = laid_out(data)
    lowering = Lowering(places)
    for _ in range(30):
        vector = apply("sin", vector + graph.permute(vector, (2, 3), (1, 0)))
        want = (want + want.unflatten(-1, (2, 3)).mT.flatten(-2)).sin()
    lowering.compute_shared([vector])
    lowering.store(vector, Place("out"))
    run_together(lowering.statements, [Lane(memory)])
    assert sum(len(getattr(each, "body", ())) for each in lowering.statements) < 6 * 30
    assert_close(stacked(memory["out"]), want)


def test_a_deep_formula_is_lowered_compared_and_printed():
    formula, data, _ = differences(3)
    for _ in range(1250):
        formula = apply("sin", graph.window(graph.pad(-formula, 1, 4), 1, 3))
    routines = []
    for _ in range(2):
        lowering = Lowering(laid_out(data)[0])
        lowering.store(formula, Place("out"))
        routines.append(lowering.statements)
    assert routines[0] == routines[1]
    assert Printer().body(routines[0]).count("op::sin") == 1250


def test_a_deep_index_is_evaluated():
    formula, data, want = differences(5003)
    for size in range(5002, 2, -1):
        formula = graph.window(formula, 1, size)
    assert_close(interpret(formula, data), want[..., -3:])


def test_the_records_are_plain_data():
    vector, data, _ = differences(40)
    lowering = Lowering(laid_out(data)[0])
    result = lowering.value(fold("sum", vector * vector))

    k, state = Index("leaf", "k1"), loops.Accumulator("state0", "sum", levels=("block",))
    body = (
        loops.Flush(state, "block", Index("<", Index("umod", k, SUM_BLOCK), 1)),
        loops.Load("i2", Address("input0", 0 + k)),
        loops.Load("i3", Address("input1", 1 + k)),
        loops.Compute("v4", "sub", ("i2", "i3")),
        loops.Update(state, ("v4", "v4"), position=k),
    )
    want = loops.Init((state,)), loops.Loop("k1", 40, unroll=16, body=body), loops.Result(result, state)
    assert {lowering.statements} == {want}
    assert repr(body[0].test) == "(umod(k1, 32) < 1)"
    with pytest.raises(FrozenInstanceError):
        k.op = "min"
