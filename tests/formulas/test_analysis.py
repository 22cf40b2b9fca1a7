"""What the analysis finds, with no engine involved."""

import pytest
import torch

from redux import LazyTensor, Vi, Vj
from redux.codegen.cuda.headers import headers
from redux.formulas import graph, operations
from redux.formulas.accuracy.intervals import Interval, enclosure
from redux.formulas.analysis.plan import (
    analyse,
    hoisted,
    per_pair,
    product_value,
    with_second_products,
    with_unrolled_sums,
)
from redux.formulas.analysis.precisions import PRECISIONS
from redux.formulas.analysis.rewrites import only_exponential
from redux.formulas.partials import PARTIALS
from redux.formulas.reductions import adjoint, summation
from redux.formulas.text.describe import INFIX, describe
from redux.formulas.variables import variables
from redux.ops.request import problem_of
from redux.runtime.aten import evaluate
from redux.runtime.aten.primitives import ELEMENTWISE
from redux.runtime.cuda import schedule

from ..support.table import FORMULAS, data, lazy


def plan_of(expression):
    return analyse(summation(expression._expression.formula), PRECISIONS["accurate"])


def points():
    return Vi(torch.randn(5, 16)), Vj(torch.randn(7, 16))


@pytest.mark.parametrize("name", FORMULAS)
def test_products_and_folds(name):
    plan = plan_of(lazy(FORMULAS[name], data(5, 7, 16)))
    assert (len(plan.products), len(plan.folds)) == FORMULAS[name][1:]


@pytest.mark.parametrize("name", [name for name, formula in FORMULAS.items() if formula.products])
def test_sides_depend_on_one_index(name):
    for product in plan_of(lazy(FORMULAS[name], data(5, 7, 16))).products:
        assert (product.left.axes, product.right.axes) == (graph.ROW, graph.COLUMN)
        assert not product.row.axes & graph.COLUMN
        assert not product.column.axes & graph.ROW


def test_spellings_of_a_distance_share_one_product():
    x, y = points()
    spellings = [
        x.sqdist(y),
        y.sqdist(x),
        ((x - y) * (y - x)).sum(-1),
        (x - y) | (x - y),
        (((x - y) / 2.5) ** 2).sum(-1),
    ]
    (product,) = plan_of(sum([*spellings, (x - y).norm2(), ((x - y) ** 2.0).sum(-1), (-y + x).sqnorm2()])).products
    assert product.is_distance
    assert product.left.size == 16


def test_what_depends_on_one_index_is_hoisted():
    x, y = points()
    terms = plan_of((x.normalize() * y.exp().sqrt()).sum(-1)).reduction.terms
    assert [node.op for node in per_pair(terms)] == ["mul", "sum"]
    assert [node.axes for node in hoisted(terms)] == [graph.ROW, graph.COLUMN]


@pytest.mark.parametrize("name", ["gauss", "laplace", "cosine", "lengthscales", "poincare"])
def test_gradients_keep_their_products(name):
    bound = lazy(FORMULAS[name], data(5, 7, 16))._expression
    for variable in variables(bound.formula):
        plan = analyse(adjoint(summation(bound.formula), variable, len(bound.bindings)), PRECISIONS["accurate"])
        assert (len(plan.products), plan.folds) == (1, [])


@pytest.mark.parametrize("name", ["gauss", "laplace", "dot", "lengthscales", "poincare", "wide-columns"])
def test_wide_gradients_are_second_products(name):
    """Or their vector is the same for all the columns, and needs no product."""
    bound = lazy(FORMULAS[name], data(5, 7, 16))._expression
    for variable in (variable for variable in variables(bound.formula) if variable.size > 1 and variable.axes):
        plan = analyse(adjoint(summation(bound.formula), variable, len(bound.bindings)), PRECISIONS["accurate"])
        parts = with_second_products(plan)
        assert all(part.factor or not part.reduction.weight.axes & graph.COLUMN for part in parts)
        assert all(part.reduction.value.size == 1 for part in parts)


@pytest.mark.parametrize("vector", [lambda x, y: (x - y).sin(), lambda x, y: (x - y) ** 9, lambda x, y: (x - y) ** 2])
def test_vectors_that_do_not_separate_take_no_second_product(vector):
    """A square would, but its expansion cancels in the features where a pair is close."""
    x, y = points()
    plan = plan_of(x.sqdist(y) * vector(x, y))
    assert [part.factor for part in with_second_products(plan)] == [None]


@pytest.mark.parametrize(
    "summand",
    [
        lambda x, y: (x - y) ** 40,
        lambda x, y: x / (x + y),
        lambda x, y: x - y,
        lambda x, y: (x - y * (x - y).abs().sum(-1)) ** 2,  # its terms would cancel outside any product
    ],
)
def test_what_does_not_separate_stays_a_fold(summand):
    plan = plan_of(summand(*points()).sum(-1))
    assert not plan.products
    assert plan.folds


def test_products_past_the_fourth_stay_folds():
    x, y = points()
    plan = plan_of(sum((x**k | y) for k in range(1, 7)))
    assert (len(plan.products), len(plan.folds)) == (4, 2)


def test_the_rest_of_the_arithmetic_is_not_simplified():
    zero = Vi(torch.zeros(2, 16)) | Vj(torch.ones(3, 16))
    assert (zero / zero).sum(1).isnan().all()


def test_data_and_floats_do_not_change_the_plan():
    def gauss(rows, width):
        return (-Vi(torch.randn(rows, 16)).sqdist(Vj(torch.randn(rows + 1, 16))) / width).exp()

    assert plan_of(gauss(5, 1.0)) is plan_of(gauss(9, 0.37))


def test_text_is_linear_in_the_nodes():
    f = LazyTensor(torch.zeros(2, 1, 1))
    for _ in range(30):
        f = f.sin() + f.cos()
    assert len(describe(f._expression.formula)) < 2000


MARKS = {"inverse_root", "abs_slope", "kink", "ranked_by"}  # no engine sees them


def test_every_primitive_is_spelled_for_both_targets():
    assert ELEMENTWISE.keys() == PARTIALS.keys() - MARKS
    assert all(name in INFIX or f" {name}(" in headers()["operations.cuh"] for name in ELEMENTWISE)


ENCLOSED = {
    **{
        name: lambda a, b, name=name: graph.apply(name, a, b)
        for name in (*INFIX, "pow", "atan2", "minimum", "less", "equal", "strong_mul", "strong_div", "sub_shift")
    },
    **{
        name: lambda a, b, name=name: graph.apply(name, a)
        for name in [
            "neg",
            "exp",
            "log",
            "sqrt",
            "rsqrt",
            "sin",
            "cos",
            "abs",
            "asin",
            "acos",
            "atan",
            "acosh",
            "tanh",
            "sigmoid",
            "erf",
            "log1p",
            "expm1",
            "xlogx",
            "floor",
            "binade",
        ]
    },
    **{name: lambda a, b, name=name: graph.fold(name, graph.concat(a, b)) for name in sorted(graph.FOLDS)},
    "power": lambda a, b: operations.power(a, 2) + operations.power(b, 3),
    "where": lambda a, b: operations.where(a, b, a - 1),
    "mod": lambda a, b: graph.apply("mod", a, 2.25, -1),
    "int64": lambda a, b: operations.where(a, b, graph.apply("int64", a, *[0] * 3, b, *[0] * 3, data=(0, 0))),
    "unknown-ends": lambda a, b: operations.sign(graph.apply("sqrt", a) - b) + operations.step(graph.ONE / b),
}


@pytest.mark.parametrize("name", ENCLOSED)
def test_intervals_enclose_every_value(name):
    a, b, *ends = nodes = [graph.variable(index, 1, graph.ROW) for index in range(6)]
    formula = ENCLOSED[name](a, b)
    bounds = enclosure(formula, {a: Interval(*ends[:2]), b: Interval(*ends[2:])})
    # Multiples of 1/2 land on every pole, kink and tie.
    draws = (torch.randint(-6, 7, (2, 3, 1, 20_000, 1)) / 2).double().sort(1).values
    tensors = [draws[0, 1], draws[1, 1], draws[0, 0], draws[0, 2], draws[1, 0], draws[1, 2]]
    value, low, high = evaluate.evaluate((formula, *bounds), dict(zip(nodes, tensors, strict=True)), tensors[0])
    assert not ((low > value + 1e-12) | (high < value - 1e-12) | (value.isnan() & ~low.isnan())).any()
    assert low.isfinite().any()


def test_every_primitive_has_an_interval_test():
    assert ELEMENTWISE.keys() <= ENCLOSED.keys()


def test_short_sums_unroll_into_scalars():
    x, y = Vi(torch.randn(5, 3)), Vj(torch.randn(7, 3))
    plan = plan_of(((x - y).abs() * (x - y).max(-1).exp()).sum(-1) + (x - y).concat(x).abs().sum(-1))
    assert [(node.op, node.args[0].size) for node in with_unrolled_sums(plan, 4).folds] == [("max", 3), ("sum", 6)]


@pytest.mark.parametrize(
    ("formula", "gain"),
    [
        (lambda d2, x: (-d2).exp(), -1),
        (lambda d2, x: (-0.5 * d2 / 4).exp() * x[0], -0.125),
        (lambda d2, x: (d2 * 3).exp() ** 2, 3),
        (lambda d2, x: (-d2).exp() * d2, None),
        (lambda d2, x: (-d2).exp() + (-d2 / 2).exp(), None),
        (lambda d2, x: (-1 / d2).exp(), None),
        (lambda d2, x: (-d2 * d2).exp(), None),
        (lambda d2, x: (-d2 * x[0]).exp(), None),
        (lambda d2, x: (1 - d2).exp(), None),
        (lambda d2, x: -d2, None),
    ],
)
def test_a_distance_that_only_an_exponential_uses(formula, gain):
    x, y = points()
    expression = formula(x.sqdist(y), x)
    found = only_exponential(plan_of(expression).estimates, product_value(0))
    assert (found and evaluate.hoist(found[1:], problem_of(expression._expression).tensors)[found[1]].item()) == gain


@pytest.mark.parametrize("parts", [1, 3, 500])
@pytest.mark.parametrize("columns", [(0, 1), (61, 244), (256, 300), (250_001, 10**6)])
def test_the_parts_keep_every_column_once(parts, columns):
    work = schedule.dense(1, 64, columns, parts, False, False)
    assert work.corner <= columns[0] < work.corner + work.step
    assert work.corner + (work.parts - 1) * work.step < columns[1] <= work.corner + work.parts * work.step
    assert work.parts <= parts
