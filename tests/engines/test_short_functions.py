"""A GPU's short forms of float32's functions (kernels/functions.cuh), over their whole ranges."""

import pytest
import torch

from redux import Vi, Vj

from ..codegen.test_vector_functions import spread
from ..conftest import needs_gpu

EDGES = torch.tensor([0, -0.0, 1, -1, 2, 0.5, 1e-45, 1e-38, 1e38, 3.4e38, -3e38, torch.inf, -torch.inf, torch.nan])
# Each function with its greatest error, as docs/accuracy.md states it: relative, and absolute.
FUNCTIONS = {
    "sin": (lambda a, b: a.sin(), 2e-7, 3e-9),
    "cos": (lambda a, b: a.cos(), 2e-7, 3e-9),
    "log": (lambda a, b: a.log(), 3e-6, 0),
    "pow": (lambda a, b: a**b, 4e-6, 1e-44),
    "div": (lambda a, b: b / a, 3e-7, 1e-44),
}


def check(name, device):
    """Each row has one pair, so that it shows one value. The column's 1 keeps the function from being hoisted."""
    function, relative, absolute = FUNCTIONS[name]
    a = torch.cat([spread(torch.float32, 3000), EDGES.repeat_interleave(len(EDGES))])[:, None]
    b = torch.cat([torch.randn(18_000) * 10 ** (3.5 * torch.rand(18_000) - 2), EDGES.repeat(len(EDGES))])[:, None]
    one = Vj(torch.ones(1, 1, device=device))
    got = function(Vi(a.to(device)) * one, Vi(b.to(device))).sum(1, engine="direct").cpu()
    want = function(a.double(), b.double())
    want = want.where(want.float().isfinite(), want.float().double())
    torch.testing.assert_close(got.double(), want, rtol=relative, atol=absolute, equal_nan=True)
    if name in ("sin", "cos"):
        assert got.nan_to_num().abs().max() == 1 and got[a == 0].eq(name == "cos").all()
        torch.testing.assert_close(got[a.abs() < 1].double(), want[a.abs() < 1], rtol=relative, atol=0)


@needs_gpu
@pytest.mark.quick
@pytest.mark.parametrize("name", FUNCTIONS)
def test_errors_and_edges(name):
    check(name, "cuda")


BENEATH_OTHERS = {
    "inverse-log": lambda s: 1 / s.log(),
    "exp-log": lambda s: (s.log() / 50).exp(),
    "floored-log": lambda s: (s.log() + 100).relu(),
    "exp-quotient": lambda s: (-1e-37 / s / 1e3).exp(),
    "read-twice": lambda s: s.log() * (s.log() / 50).exp(),
    "signed-quotient": lambda s: 1e-30 / s - 1e-30 / (s + s),
}


def check_subnormal_arguments(name, device):
    x, y = 1e-20 * (1 + torch.rand(40, 1)), torch.tensor([[1e-20], [2e-20], [1e-17]])
    formula = BENEATH_OTHERS[name]
    got = formula(Vi(x.to(device)) * Vj(y.to(device))).sum(1, engine="direct").cpu()
    torch.testing.assert_close(got.double(), formula((x * y.T).double()).sum(1, keepdim=True), rtol=2e-5, atol=0)


@needs_gpu
@pytest.mark.parametrize("name", BENEATH_OTHERS)
def test_subnormal_arguments_beneath_other_functions(name):
    check_subnormal_arguments(name, "cuda")


@pytest.mark.parametrize(
    "formula",
    [
        lambda s: s.sin(),
        lambda s: (s.sin() * 3).relu(),
        lambda s: (s.cos() > 0.5) * 1.0,
        lambda s: s.sin().where(s.cos() > 0, 1),
        lambda s: s.sin().concat(s.cos()).argmax(-1),
        lambda s: (s.mod(7.0) < 3) * s.cos(),
    ],
)
def test_arguments_beyond_the_short_forms(engine, formula):
    """The products are exact, and one column in ten is large."""
    x = torch.randint(1, 100, (50, 1)).float()
    y = torch.randint(1, 100, (300, 1)) * torch.where(torch.rand(300, 1) < 0.1, 2.0**12, 1)
    x, y = (torch.nn.functional.pad(each, (0, 15)) for each in (x, y))
    want = formula(Vi(x.double()) | Vj(y.double())).sum(1, engine="torch")
    got = formula(Vi(x.to(engine.device)) | Vj(y.to(engine.device))).sum(1, engine=engine.name)
    torch.testing.assert_close(got.cpu().double(), want, rtol=2e-5, atol=1e-4)
