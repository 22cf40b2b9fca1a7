"""What the analysis finds, with no engine involved."""

import pytest
import torch

from redux import LazyTensor, Vi, Vj
from redux.formulas import graph
from redux.formulas.analysis.centring import moving_with_centres
from redux.formulas.analysis.masks import ranking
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
from redux.formulas.reductions import adjoint, summation
from redux.formulas.text.describe import describe
from redux.formulas.variables import variables
from redux.ops.request import problem_of
from redux.runtime.aten import evaluate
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


@pytest.mark.parametrize("splits", [1, 3, 500])
@pytest.mark.parametrize("columns", [(0, 1), (61, 244), (256, 300), (250_001, 10**6)])
def test_the_splits_keep_every_column_once(splits, columns):
    work = schedule.dense(1, 64, schedule.Interval(*columns), splits, False, False, False)
    assert work.corner <= columns[0] < work.corner + work.step
    assert work.corner + (work.splits - 1) * work.step < columns[1] <= work.corner + work.splits * work.step
    assert work.splits <= splits


def test_a_sum_over_one_feature_of_a_product_keeps_that_product():
    x, y = points()
    assert len(plan_of((x | y).sum(-1)).products) == 1


@pytest.mark.parametrize(
    "difference",
    [
        lambda x, y, s: y - x,
        lambda x, y, s: -x + y,
        lambda x, y, s: x + y,
        lambda x, y, s: (x - y) + s,
        lambda x, y, s: s - (y - x) / s,
        lambda x, y, s: (x - y) * s - (y - 2 * x),
    ],
)
def test_a_difference_is_centred_however_it_is_written(difference):
    x, y, s = torch.randn(5, 16).double(), torch.randn(7, 16).double(), 1 + torch.rand(16).double()
    square = difference(Vi(x), Vj(y), LazyTensor(s)).sqnorm2()
    (product,) = plan_of(square).products
    assert product.is_distance and product.left in moving_with_centres([product.left])
    want = difference(x[:, None], y, s).square().sum((1, 2))
    torch.testing.assert_close(square.sum(1, engine="torch")[:, 0], want, rtol=1e-12, atol=0)


def test_a_long_product_of_masks_is_ranked_by_its_first_comparison():
    x, y = points()
    mask = x.sqdist(y) < 1
    for _ in range(2000):
        mask = mask * (x[0] < y[0])
    assert ranking(mask._expression.formula).compared is x.sqdist(y)._expression.formula
