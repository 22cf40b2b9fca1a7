"""Tests of the primitives that test_primitives.py adds to a copy of the package. It runs them there."""

from functools import partial

import pytest
import torch
from test_primitives import value_and_ends

from redux import Genred, Vi, Vj
from redux.formulas import graph
from redux.formulas.analysis.edges import edges
from redux.formulas.text.describe import describe
from redux.formulas.text.notation import Notation
from redux.formulas.text.parser import parse

FEATURES = 40  # enough for the distance to be a matrix product
FORMULAS = {
    "Sinh(SqDist(x, y))": torch.sinh,
    "Atanh(SqDist(x, y) / 9)": lambda d2: torch.atanh(d2 / 9),
    "Hypot(SqDist(x, y), 2)": lambda d2: torch.hypot(d2, d2.new_tensor(2)),
}
X, Y = graph.variable(0, 1, graph.ROW), graph.variable(1, 1, graph.COLUMN)


def points(rows, columns, dtype):
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(count, FEATURES, generator=generator, dtype=dtype) / 8 for count in (rows, columns))


def routine(text, reduction="Sum", **options):
    return Genred(text, [f"x = Vi({FEATURES})", f"y = Vj({FEATURES})"], reduction, axis=1, **options)


@pytest.mark.parametrize("text", FORMULAS)
def test_sums_and_searches(text):
    x, y = points(300, 400, torch.float32)
    dense = FORMULAS[text](torch.cdist(x.double(), y.double()) ** 2)
    torch.testing.assert_close(routine(text)(x, y)[:, 0].double(), dense.sum(1), rtol=2e-5, atol=0)
    smallest = routine(text, "KMin", opt_arg=3)(x, y).reshape(-1, 3)
    torch.testing.assert_close(smallest.double(), dense.topk(3, largest=False).values, rtol=2e-5, atol=0)


@pytest.mark.parametrize("text", FORMULAS)
def test_derivatives_in_both_modes_and_of_second_order(text):
    """On the CPU, since a GPU would compile dozens of kernels in turn."""
    function = partial(routine(text), backend="CPU")
    inputs = [each.requires_grad_() for each in points(2, 3, torch.float64)]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_text_both_ways():
    formula = parse("Hypot(Sinh(x), y)", {"x": X, "y": Y})
    assert describe(formula) == "hypot(sinh(x0_i), y1_j)"
    assert Notation([formula], {X: ("x", "i"), Y: ("y", "j")}, False).whole(formula) == "hypot(sinh(x_i), y_j)"
    with pytest.raises(ValueError, match="arguments of Hypot is 2, not 1"):
        parse("Hypot(x)", {"x": X})


def test_a_row_with_no_interval_bounds_nothing():
    _, low, high = value_and_ends(lambda a, b: graph.apply("hypot", a, b))
    assert low.isnan().all()
    assert high.isnan().all()


def test_a_function_is_an_edge_unless_its_row_says_otherwise():
    sinh, atanh = (graph.apply(op, X * Y) for op in ("sinh", "atanh"))
    assert edges((sinh, atanh)) == (atanh,)


@pytest.mark.parametrize("engine", ["direct", "mma"])
def test_kernels_call_the_cuda_spelling(engine):
    formula = Vi(0, FEATURES).sqdist(Vj(1, FEATURES))._apply("sinh")
    assert "op::sinh(" in formula.explain(sizes=(9, 9), gpu="sm_80", engine=engine).cuda()
