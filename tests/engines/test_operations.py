"""The table of operations on every engine, and their singular points."""

import inspect
import math
import re

import pytest
import torch
from torch.autograd import forward_ad

from redux import Genred, LazyTensor, Vi, Vj
from redux.formulas.text.language import OPERATORS

from ..support.dense import GRADIENT_TOLERANCE, TOLERANCE, assert_matches
from ..support.operations import OPERAND_TEXTS, OPERATIONS, operands, total

INF, NAN = math.inf, math.nan


def leaves(dtype=torch.float32):
    x, y = torch.randn(23, 1, 19) / 19**0.5, torch.randn(1, 37, 19) / 19**0.5
    return [t.to(dtype).requires_grad_() for t in (x, y, 0.5 + torch.rand(23, 1, 4), 0.5 + torch.rand(1, 37, 4))]


def applied(function, named):
    """The factor holds a product for the tensor cores, and gives a step function a gradient."""
    parameters = [name for name in inspect.signature(function).parameters if name in named]
    return function(*(named[name] for name in parameters)) * (named["a"] + 2)


def lazy(name, tensors, device="cpu"):
    return applied(OPERATIONS[name].lazy, operands(*(LazyTensor(t.to(device)) for t in tensors), LazyTensor.__or__))


def reference(name, tensors):
    row = OPERATIONS[name]
    return applied(row.dense or row.lazy, operands(*(t.double() for t in tensors), lambda x, y: total(x * y))).sum(1)


def check(got, want, tensors):
    dtype = tensors[0].dtype
    assert_matches(got, want, TOLERANCE[dtype])
    probe = torch.randn(want.shape).to(dtype)
    got, want = (torch.autograd.grad((r.cpu() * probe).sum(), tensors, materialize_grads=True) for r in (got, want))
    assert_matches(got, tuple(gradient.double() for gradient in want), GRADIENT_TOLERANCE[dtype])


@pytest.mark.parametrize("name", OPERATIONS)
def test_value_and_gradient(engine, name):
    x, y, p, q = leaves()
    tensors = x, y.detach(), p.detach(), q
    check(lazy(name, tensors, engine.device).sum(1, engine=engine.name), reference(name, tensors), [x, q])


@pytest.mark.parametrize("name", OPERATIONS)
def test_float64_and_forward_mode(name):
    tensors = leaves(torch.float64)
    check(lazy(name, tensors).sum(1), reference(name, tensors), tensors)
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(t.detach(), torch.randn_like(t)) for t in tensors]
        got, want = (forward_ad.unpack_dual(r).tangent for r in (lazy(name, duals).sum(1), reference(name, duals)))
    assert_matches(got, want, 1e-12)


@pytest.mark.parametrize("name", [name for name, row in OPERATIONS.items() if row.text])
def test_formula_text(name):
    text = re.sub(r"\b[auv]\b", lambda match: OPERAND_TEXTS[match[0]], f"({OPERATIONS[name].text}) * (a + 2)")
    tensors = x, y, p, q = leaves(torch.float64)
    routine = Genred(text, ["x = Vi(19)", "y = Vj(19)", "p = Vi(4)", "q = Vj(4)"], axis=1)
    check(routine(x[:, 0], y[0], p[:, 0], q[0]), reference(name, tensors), tensors)


def test_the_table_holds_every_operator():
    used = {name for row in OPERATIONS.values() for name in re.findall(r"\w+(?=\()", row.text or "")}
    assert {name for name in OPERATORS if name.isidentifier()} - used == {"Var"}


@pytest.mark.parametrize(
    ("function", "points", "values", "gradients"),
    [
        (LazyTensor.sinxdivx, [0, 1e-30], [1, 1], [0, 0]),
        (LazyTensor.sinc, [0], [1], [0]),
        (LazyTensor.xlogx, [0, 1], [0, 0], [-INF, 1]),
        (LazyTensor.asin, [1, -1], [math.pi / 2, -math.pi / 2], [0, 0]),
        (LazyTensor.acos, [1], [0], [0]),
        (LazyTensor.acosh, [1], [0], [0]),
        (lambda x: x.atan2(x * 2), [0], [0], [0]),
        (LazyTensor.round, [0.5, 2.5, -2.5, 0.49999997, 2**23 + 1], [1, 3, -3, 0, 2**23 + 1], [0] * 5),
        (lambda x: x.mod(7.0), [7, 21, 49, -7, -1, 6993], [0, 0, 0, 0, 6, 0], [1] * 6),
        (lambda x: x.mod(-3.0), [3, 1], [0, -2], [1, 1]),
        (lambda x: x.ifelse(2 * x + 1, 3 * x), [0, -1], [1, -3], [2, 3]),
        (lambda x: x.one_hot(3).sum(-1), [-1, 7, 2.4, 2.6], [0, 0, 1, 0], [0] * 4),
        (LazyTensor.softplus, [-200, 0, 200], [0, math.log(2), 200], [0, 0.5, 1]),
        (LazyTensor.sigmoid, [-200, 200], [0, 1], [0, 0]),
        (LazyTensor.tanh, [-200, 200], [-1, 1], [0, 0]),
        (lambda x: x.maximum(1), [0, 1, 2], [1, 1, 2], [0, 0.5, 1]),
        (lambda x: (x * [1.0, 1.0, 1.0] - [0.0, 1.0, 2.0]).prod(), [0, 3], [0, 6], [2, 11]),
        (lambda x: LazyTensor([0.0, 0.0, 1.0, 1.0]).bspline(x, 1)[1], [0, 0.25, 1], [0, 0.25, 0], [1, 1, 0]),
    ],
)
def test_singular_points(device, function, points, values, gradients):
    x = torch.tensor(points, dtype=torch.float32, device=device, requires_grad=True)
    got = function(Vi(x[:, None]) + Vj(x.new_zeros(2, 1))).mean(1)[:, 0]
    (gradient,) = torch.autograd.grad(got.sum(), x)
    assert got.tolist() == pytest.approx(values, rel=1e-6, abs=1e-7)
    assert gradient.tolist() == pytest.approx(gradients, rel=1e-6, abs=1e-7)


@pytest.mark.parametrize(
    "function",
    [
        *(torch.exp, torch.log, torch.sqrt, torch.tanh, torch.sigmoid, torch.erf, torch.arctan, torch.special.expit),
        *(torch.relu, torch.nn.functional.relu, torch.reciprocal, torch.neg, torch.square, torch.sinc),
        lambda k: torch.nn.functional.softplus(k, beta=2),
        lambda k: torch.clamp(k, min=1) + torch.clamp_max(k, 2),
        lambda k: torch.where(k > 1, k, 0.5) + torch.maximum(torch.tensor(1.0), k) + torch.pow(2, k),
        lambda k: torch.tensor([2.0]) - k + torch.tensor([2.0]) / k + torch.tensor([2.0]) ** k,
        lambda k: torch.mul(k, 3) + torch.atan2(k, k * k) + (torch.tensor(2.0) < k),
    ],
)
def test_pytorch_functions(function):
    x, y = torch.rand(5, 3), torch.rand(7, 3) + 1
    assert_matches(function(Vi(x) | Vj(y)).sum(1)[:, 0], function(x.double() @ y.double().T).sum(1), 1e-6)


def test_other_pytorch_functions():
    x, v = torch.rand(5, 3), torch.rand(2, 5)
    kernel = Vi(x) | Vj(2 * x)
    assert_matches((v @ kernel, torch.matmul(kernel, v.T)), (2 * v @ x @ x.T, 2 * x @ x.T @ v.T), 1e-6)
    assert torch.cat([Vi(x), Vj(x)], -1).shape == (5, 5, 6)
    for refused in (torch.linalg.det, torch.exp_, torch.round):
        with pytest.raises(TypeError, match="takes no LazyTensor"):
            refused(kernel)


def test_operators_by_name():
    x, y = Vi(torch.rand(4, 3)), Vj(torch.rand(5, 3))
    for got, want in [
        (x.unary("Extract", dimres=2, opt_arg=1, opt_arg2=2), x[1:]),
        (x.binary(y, "-", is_operator=True, rversion=True), y - x),
        (x.binary(y, "Kron", opt_arg="[3], [3]"), x.tensorprod(y)),
        (x.binary(y, "WeightedSqDist", opt_arg=x * x, opt_pos="middle"), (x * x).weightedsqdist(y, x)),
        (x.ternary(y, 1, "Clamp"), x.clamp(y, 1)),
    ]:
        assert torch.equal(got.reduction("Sum", axis=1), want.sum(1))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: x.matvecmult(x[:2]), "3 entries has no side of 2"),
        (lambda x: x.keops_tensordot(x, [2], [3], [0], [0]), r"size 3 is no tensor of shape \[2\]"),
        (lambda x: x.keops_tensordot(x, [3, 1], [3], [1], [0]), r"\[1\] and \[3\]"),
        (lambda x: x.keops_tensordot(x, [3], [3], [], [], [1, 1]), "no permutation"),
        (lambda x: x.keops_kron(x, [3], [3, 1]), "one rank"),
        (lambda x: x.one_hot(4), "takes a scalar"),
        (lambda x: x.bspline(0.5, 2), "degree from 0 to 1"),
        (lambda x: x.grad(x * 2, x), "needs a variable"),
        (lambda x: x.diff(x, x[:2]), "size 3 or 1, not 2"),
        (lambda x: x.laplacian(x), "scalar formula"),
        (lambda x: x.exp().trace_operator(x), "linear"),
        (lambda x: LazyTensor.cat((x, x), 0), "last axis"),
    ],
)
def test_errors(call, words):
    with pytest.raises(ValueError, match=words):
        call(Vi(torch.rand(4, 3)))
