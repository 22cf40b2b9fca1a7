"""The bounds over boxes hold for every column inside, and are tight enough to skip by."""

import inspect

import pytest
import torch

from redux import LazyTensor, Vi, Vj, column_index, row_index
from redux.codegen.cuda import walk as walks
from redux.codegen.skipping import obstacle
from redux.formulas.analysis.plan import exactly
from redux.formulas.graph import COLUMN
from redux.formulas.reductions import Reduction, adjoint, summation
from redux.formulas.skipping.coordinates import coordinates
from redux.formulas.variables import variables
from redux.ops.request import problem_of
from redux.runtime.aten import evaluate as aten

from ..support import decaying
from ..support.decaying import DISTANCES, HOSTILE, SCORES, SUMS
from ..support.operations import OPERATIONS, operands

ROWS, COLUMNS, LEAF = 16, 2048, 8


def normal_reciprocal(a):
    return (1 / a).where((a.abs() >= 2**-126) & (a.abs() <= 2.0**126), torch.nan)


def boost(a):
    return torch.where(a.abs() < 2**-126, 2.0**24, torch.where(a.abs() > 2.0**126, 0.25, 1.0))


# The instructions of formulas/analysis/lowering.py, which the torch engine lacks.
LOWERED = {
    "fma": lambda a, b, c: (a.double() * b.double() + c.double()).to(c.dtype),
    "exp2": torch.exp2,
    "quick_div": torch.div,
    **{f"quick_{op}": getattr(torch, op) for op in ("sqrt", "log", "pow", "sin", "cos")},
    "quick_rsqrt": lambda a: a.rsqrt().where(a != 0, 0),
    "reciprocal": normal_reciprocal,
    "boost": boost,
    "boosted_reciprocal": lambda a: normal_reciprocal(a * boost(a)),
}


@pytest.fixture(autouse=True)
def with_lowered_instructions(monkeypatch):
    compute = aten._compute
    monkeypatch.setattr(
        aten, "_compute", lambda n, args, like: LOWERED[n.op](*args) if n.op in LOWERED else compute(n, args, like)
    )


def evaluate(roots, known):
    shape = torch.broadcast_shapes(*(tensor.shape[:-1] for tensor in known.values()))
    known = {node: tensor.expand(*shape, -1) for node, tensor in known.items()}
    return aten.evaluate(roots, known, next(iter(known.values())))


def terms_and_bounds(reduction, tensors):
    """The kernel's terms, (rows, boxes, LEAF, ·), and their bounds, with boxes over consecutive columns."""
    walk = walks.walk(exactly(reduction), tensors[0].element_size())
    inputs = aten.hoist(tuple(node for table in walk.exact for node in table.inputs), tensors)
    known = {n: t.reshape(1, -1, LEAF, n.size) if n.axes == COLUMN else t[0, :, None, None] for n, t in inputs.items()}
    lines = [known[node] for node in walk.exact.columns.inputs]
    ends = [extreme(line, 2, keepdim=True) for extreme in (torch.amin, torch.amax) for line in lines]
    boxes = {n: t for n, t in known.items() if n.axes != COLUMN} | dict(zip(walk.box.columns.inputs, ends, strict=True))
    return evaluate(walk.bounded, known), evaluate(walk.bounds, boxes)


def assert_encloses(reduction, tensors):
    """Returns the bound on the value."""
    (value, weight), (bound, weight_bound) = terms_and_bounds(reduction, tensors)
    holds = {"sum": value.abs() <= bound, "exp_sum": value <= bound, "smallest": value >= bound}[reduction.kind]
    assert (holds | bound.isnan()).all()
    assert ((weight.abs() <= weight_bound) | weight_bound.isnan() | bound.isnan()).all()
    return bound


def case(kind, formula, dtype=torch.float32, cloud="ordinary"):
    """The columns are sorted along a snake, so that consecutive ones are close."""
    tensors = decaying.data(ROWS, COLUMNS, 2, dtype, cloud)
    first, second = tensors["y"][0].nan_to_num(0, 0, 0).unbind(1)
    order = (first.floor() * 100 + second * (1 - 2 * (first.floor() % 2))).argsort()
    tensors |= {name: t[:, order] for name, t in tensors.items() if t.shape[:2] == (1, COLUMNS) and name != "j"}
    expression = decaying.build(formula, LazyTensor, tensors)._expression
    reduction = summation(expression.formula) if kind == "sum" else Reduction(kind, expression.formula)
    return reduction, problem_of(expression).tensors


TABLE = [
    pytest.param(kind, formula, id=f"{kind}-{name}")
    for kind, formulas in {"sum": SUMS, "exp_sum": SCORES, "smallest": DISTANCES}.items()
    for name, formula in formulas.items()
]


@pytest.mark.parametrize(("kind", "formula"), TABLE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_bounds_hold_on_hostile_data(kind, formula, dtype):
    for cloud in HOSTILE:
        assert_encloses(*case(kind, formula, dtype, cloud))


@pytest.mark.parametrize(("kind", "formula"), TABLE)
def test_bounds_rule_most_boxes_out(kind, formula):
    reduction, tensors = case(kind, formula)
    (value, _), (bound, _) = terms_and_bounds(reduction, tensors)
    if kind == "smallest":
        is_out = bound > value.amin((1, 2), keepdim=True)
    elif kind == "exp_sum":
        is_out = bound < value.amax((1, 2), keepdim=True) - 14
    else:
        is_out = bound <= value.abs().amax((1, 2), keepdim=True) * 1e-6
    assert is_out.float().mean() > 0.7


@pytest.mark.parametrize(("kind", "formula"), TABLE[: len(SUMS) + len(SCORES)])
def test_bounds_hold_for_gradients(kind, formula):
    for cloud in ("ordinary", "lattice", "infinite-points", "empty-bins"):
        reduction, tensors = case(kind, formula, cloud=cloud)
        cotangent, shift = torch.randn(1, ROWS, reduction.width), torch.randn(1, ROWS, reduction.value.size)
        for node in variables(*reduction.terms):
            step = adjoint(reduction, node, len(tensors))
            if step and not obstacle(exactly(step)):
                assert_encloses(step, [*tensors, cotangent, shift])


@pytest.mark.parametrize("seed", range(40))
def test_bounds_hold_for_generated_formulas(seed):
    for cloud in HOSTILE:
        bound = assert_encloses(*case("sum", decaying.generated(seed), cloud=cloud))
        assert cloud != "ordinary" or bound.isfinite().float().mean() > 0.8


@pytest.mark.parametrize("name", OPERATIONS)
def test_bounds_hold_for_every_operation(name):
    """The boxes are from narrow to wide, and a tenth of them hold an infinity."""
    widths = 10 ** (-4 * torch.rand(64, 1, 1))
    y, q = ((torch.rand(64, 1, 4) + widths * torch.rand(64, LEAF, 4)).flatten(0, 1) for _ in "yq")
    y[:: 10 * LEAF, 0] = torch.inf
    x, y = Vi(torch.randn(ROWS, 4) / 2), Vj(y - 0.5)
    named = operands(x, y, Vi(0.5 + torch.rand(ROWS, 4)), Vj(0.5 + q), LazyTensor.__or__)
    operation = OPERATIONS[name].lazy
    factor = operation(*(named[each] for each in inspect.signature(operation).parameters if each in named))
    expression = (factor * decaying.gauss(x, y))._expression
    reduction = summation(expression.formula)
    assert assert_encloses(reduction, problem_of(expression).tensors).isfinite().any()


X, Y, G = Vi(torch.randn(5, 3)), Vj(torch.randn(7, 3)), Vj(torch.randn(7, 1))
FAR = Vi(torch.randn(5, 9)).sqdist(Vj(torch.randn(7, 9)))


@pytest.mark.parametrize(
    ("formula", "found"),
    [
        (decaying.gauss(X, Y), [3]),
        ((G - X[0] - X.sqdist(Y)).exp(), [3]),
        (decaying.gauss(X, Y).where(row_index() != column_index(), 0), [3]),
        (decaying.gauss(X, Y).where((row_index() - column_index()).abs() > 5, 0), [3]),
        ((X.sqdist(Y) <= 1) & ~((row_index() - column_index()).abs() <= 5), [3]),
        (decaying.gauss(X, Y).where((row_index() - column_index()).abs() > 5, 1), [3, 1]),
        (decaying.gauss(X, Y) * ((row_index() - column_index()).abs() < 5), [3, 1]),
        (X.sqdist(Y) >= 9, [3]),
        ((X | Y).where(row_index() >= column_index(), 0), [1]),
        ((-X.sqdist(Y) - (X.cos()[0] - G).abs() - FAR).exp(), [3, 1]),
        (1 / (1 + X.sqdist(Y)), "no exponential or threshold"),
        ((X | Y).exp(), "does not fall with a difference"),
        ((-FAR).exp(), "more than 8 features"),
    ],
)
def test_coordinates_are_what_the_formula_falls_with(formula, found):
    got = coordinates(summation(formula._expression.formula))
    assert found in got if isinstance(found, str) else [each.size for each in got] == found


def test_coordinates_are_in_units_of_the_bandwidths():
    scales, weights = torch.tensor([0.5, 2, 8]), torch.tensor([4.0, 9, 1])
    expression = (-(((X - Y) / scales) ** 2 * weights).sum(-1) / 4).exp()._expression
    (coordinate,) = coordinates(summation(expression.formula))
    gain = aten.hoist((coordinate.gain,), problem_of(expression).tensors)[coordinate.gain]
    torch.testing.assert_close(gain.flatten(), weights.sqrt() / scales / 2)
