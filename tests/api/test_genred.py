"""Formula text, placeholders and deferred calls."""

import pickle
import random

import pytest
import torch

import redux
from redux import Genred, Pm, Vi, Vj
from redux.formulas.text.parser import parse

from ..support.dense import Dense, assert_matches

ALIASES = ["x = Vi(3)", "y = Vj(3)", "w = Vj(2)"]


@pytest.fixture
def xyw():
    return torch.randn(4, 3).double(), torch.randn(6, 3).double(), torch.rand(6, 2).double()


def test_text_reaches_every_engine(engine):
    x, y, b = torch.randn(2, 50, 19) / 4, torch.randn(1, 70, 19) / 4, torch.rand(2, 70, 1)
    routine = Genred("Exp(-g * SqDist(x, y)) * b", ["x = Vi(19)", "y = Vj(19)", "b = Vj(1)", "g = Pm(1)"], axis=1)
    got = routine(*(t.to(engine.device) for t in (x, y, b, torch.tensor([[0.5], [2]]))), engine=engine.name)
    want = (-Dense(x[:, :, None]).sqdist(y[:, None]) * torch.tensor([0.5, 2]).view(2, 1, 1, 1)).exp() * b[:, None]
    assert_matches(got, want.sum(2), 1e-5)


def shifted(f, w):
    largest = f.max(1)
    return torch.cat([largest, ((f - largest[:, None]).exp() * w).sum(1)], -1)


@pytest.mark.parametrize(
    ("name", "options", "reference"),
    [
        ("Sum", {}, lambda f, w: f.sum(1)),
        ("LogSumExp", {}, lambda f, w: f.logsumexp(1)),
        ("LogSumExp", {"formula2": "w"}, lambda f, w: f.logsumexp(1, w)),
        *((name, {"formula2": "w"}, lambda f, w: f.sumsoftmaxweight(w, 1)) for name in ("SumSoftMaxWeight", "SoftMax")),
        ("Max_SumShiftExp", {}, lambda f, w: shifted(f, 1)),
        *((name, {"formula2": "w"}, shifted) for name in ("Max_SumShiftExpWeight", "LogSumExpWeight")),
        *(
            (name, {}, lambda f, w, name=name: getattr(f, name.lower())(1))
            for name in ("Min", "Max", "ArgMin", "ArgMax", "Min_ArgMin", "Max_ArgMax")
        ),
        ("MinArgMin", {}, lambda f, w: f.min_argmin(1)),
        ("KMin", {"opt_arg": 2}, lambda f, w: f.Kmin(2, 1)),
        ("ArgKMin", {"opt_arg": 2}, lambda f, w: f.argKmin(2, 1)),
        ("KMin_ArgKMin", {"opt_arg": 2}, lambda f, w: f.Kmin_argKmin(2, 1)),
    ],
)
def test_reductions_by_name(xyw, device, name, options, reference):
    x, y, w = xyw
    want, arguments = reference(Dense(x[:, None]) | y[None], Dense(w[None])), [t.to(device) for t in xyw]
    assert_matches(pickle.loads(pickle.dumps(Genred("x | y", ALIASES, name, 1, **options)))(*arguments), want, 1e-12)
    assert_matches(Genred("x | y", ["x = Vj(3)", "y = Vi(3)", "w = Vi(2)"], name, **options)(*arguments), want, 1e-12)


def test_the_generic_functions(xyw):
    x, y, _ = xyw
    f, text = Dense(x[:, None]).sqdist(y[None]), ("SqDist(x, y)", "a = Vi(2)", *ALIASES[:2])
    assert_matches(redux.generic_sum(text[0], "a = Vj(1)", *text[2:])(x, y), f.sum(0), 1e-12)
    assert_matches(redux.generic_logsumexp(*text, dtype="float64")(x, y), f.logsumexp(1), 1e-12)
    assert_matches(
        (redux.generic_argmin(*text)(x, y), redux.generic_argkmin(*text)(x, y)), (f.argmin(1), f.argKmin(2, 1)), 0
    )


def test_aliases(xyw):
    x, y, w = xyw
    want = (Dense(x[:, None]) | y[None]).sum(1)
    assert_matches(Genred("x | y", ["y=Vj(0,3)", " x = Vi( 2 , 3 ) "], axis=1)(y, None, x), want, 1e-12)
    assert_matches(Genred("Var(0,3,0) | Var(1,3,1)", ["Vi(3)"], axis=1)(x, y), want, 1e-12)
    assert_matches(Genred("x", ALIASES, axis=1)(x, y, w), 6 * x, 1e-12)
    assert_matches(Genred("x * p", ["x = Vi(3)", "p = Pm(1)"], axis=1)(x, torch.full((1, 1), 2.0)), 2 * x, 1e-12)


def expression(depth):
    if not depth:
        return random.choice(["x", "2", "3", "0.5", "1e-1"])
    a, b = expression(depth - 1), expression(random.randrange(depth))
    return random.choice(
        [f"{a} + {b}", f"{a}-{b}", f"{a} * {b}", f"{a}/x", f"-{a}", f"({a})", f"x**-2 * {b}", f"2**x**2-{a}"]
    )


@pytest.mark.parametrize("seed", range(30))
def test_precedence_is_pythons(seed):
    random.seed(seed)
    text = expression(5)
    got = Genred(text, ["x = Vi(1)"])(torch.tensor([[0.7]], dtype=torch.float64))
    assert got.item() == pytest.approx(eval(text, {"x": 0.7}), rel=1e-12, abs=1e-12)


def test_a_dot_product_binds_loosely_and_nesting_is_free(xyw):
    x, y, _ = xyw
    assert_matches(Genred("x + 1 | 2 * y > 0", ALIASES, axis=1)(*xyw)[:, 0], ((x + 1) @ y.T > 0).double().sum(1), 0)
    assert parse("Sin(" * 5000 + "1" + ")" * 5000, {}).op == "sin"


@pytest.mark.parametrize(
    ("text", "kind", "words"),
    [
        ("Exp(-SqDits(x, y))", NameError, r"'SqDits' \(the nearest is 'SqDist'\), at position 5"),
        ('__import__("os").system("false")', NameError, "'__import__'.*nearest.*position 0"),
        ("x + z", NameError, "unknown name 'z'.*position 4"),
        ("x.T", ValueError, r"expected an operator, and found '\.', at position 1"),
        ("Exp(x", ValueError, "never closed, at position 0"),
        ("x)", ValueError, "closes nothing, at position 1"),
        ("x *", ValueError, "ends where an operand is expected"),
        ("", ValueError, "ends where an operand is expected"),
        ("y + (x * w)", ValueError, "sizes 3 and 2.*position 7"),
        ("SqDist(x)", ValueError, "arguments of SqDist is 2, not 1"),
        ("Elem(x, y)", ValueError, "argument 2 of Elem must be an integer"),
        ("Elem(x, 3)", ValueError, "3:4 are not within"),
        ("0 < x < 1", ValueError, "do not chain"),
        ("IntInv(0)", ValueError, "zero"),
        ("1e999", ValueError, "too large"),
        ("Exp", ValueError, "needs its arguments"),
        ("[1, 2]", ValueError, "no formula"),
        ("(x, y)", ValueError, "integers only"),
    ],
)
def test_errors_in_the_text_surface_at_the_first_call(xyw, text, kind, words):
    routine = Genred(text, ALIASES)
    with pytest.raises(kind, match=words):
        routine(*xyw)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x, y, w: Genred("x", ALIASES)(x, y), "takes 3 arguments, and was given 2"),
        (lambda x, y, w: Genred("x", ALIASES)(x, y, y), r"argument 2 \(w\).*\(points, 2\).*\(6, 3\)"),
        (lambda x, y, w: Genred("x", ALIASES)(x, y, w[:5]), "6 and 5 columns"),
        (lambda x, y, w: Genred("x", ALIASES)(x[0], y, w), r"given \(3,\)"),
        (lambda x, y, w: Genred("x", ALIASES)(x, y.to("meta"), w), "cpu with data on meta"),
        (lambda x, y, w: Genred("x * p", ["x = Vi(3)", "p = Pm(3)"])(x, y), r"\(p\).*\(3\).*\(6, 3\)"),
        (lambda x, y, w: Genred("x", ["x : Vi(3)"])(x), "an alias is written as"),
        (lambda x, y, w: Genred("x", ["x = Vi(3)", "x = Vj(3)"])(x, y), "declared twice"),
        (lambda x, y, w: Genred("x", ALIASES, axis=2), "not 2"),
        (lambda x, y, w: Genred("x", ALIASES, "Total")(x, y, w), "unknown reduction_op 'Total'"),
        (lambda x, y, w: Genred("x", ALIASES, "KMin")(x, y, w), "opt_arg is a number of neighbours"),
        (lambda x, y, w: Genred("x | y", ALIASES, "SoftMax")(x, y, w), "needs a weight"),
        (lambda x, y, w: Genred("x", ALIASES, formula2="w")(x, y, w), "takes no weight"),
        (lambda x, y, w: Vi(x).sum(1, call=False) + 1, "no further operation"),
        (lambda x, y, w: Vi(x)(), "not reduced"),
        (lambda x, y, w: Vi(0, 0), "a placeholder is"),
        (lambda x, y, w: Vi(0, 3).to_dense(), "takes 1 arguments"),
    ],
)
def test_errors(xyw, call, words):
    with pytest.raises(ValueError, match=words):
        call(*xyw)


def test_placeholders_mix_with_data_and_follow_each_calls_dtype(xyw):
    x, y, _ = xyw
    routine = (Vi(1, 3).sqdist(Vj(0, 3)) * 0.1).T.sum(0)
    want = (Dense(x[:, None]).sqdist(y[None]) * 0.1).sum(1)
    assert isinstance(routine, redux.LazyTensor)
    assert_matches(routine(y, x), want, 1e-12)
    assert routine(y.float(), x.float()).dtype == torch.float32
    assert_matches(pickle.loads(pickle.dumps(routine))(y.float(), x.float()), want, 1e-6)
    assert_matches((Vi(x).sqdist(Vj(0, 3)) * Pm(1, 1)).sum(1)(y[None], x.new_tensor([0.1])), want[None], 1e-12)


def test_batched_placeholders(xyw):
    x, y = Vi(0, 3), Vj(1, 3)
    x.batchdims = y.batchdims = (1,)
    points = torch.randn(5, 4, 3).double()
    assert_matches((x | y).logsumexp(2)(points, points), (points @ points.mT).logsumexp(2, True), 1e-12)


def test_a_deferred_call_reads_its_data_again_and_keeps_its_options(xyw):
    x, y, _ = xyw
    routine, out = (Vi(x) | Vj(y)).sum(1, call=False), x.new_empty(4, 1)
    assert routine(out=out) is out
    x *= 2
    with pytest.raises(ValueError, match="unknown engine"):
        routine(engine="none")
    assert routine() is out
    assert_matches(out, x @ y.sum(0)[:, None], 1e-12)


def test_attributes_of_variables(xyw):
    x = xyw[0]
    f = Vi(x) * Vj(2, 3) + 0.5
    assert (Vi(x).axis, Vi(x).T.axis, Pm(2.0).axis, f.axis, f.is_complex) == (0, 1, 2, None, False)
    assert (f.symbolic_variables, f.variables[0] is x, f.variables[1]) == (((2, 3, 1),), True, [0.5])
    assert f.formula in str(f)
