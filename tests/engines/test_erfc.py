"""`erfc` far into its tail, and what needs that: Ewald sums and `gelu`."""

import math

import mpmath
import pytest
import torch

from redux import Vi, Vj
from redux.runtime.cuda import compiler

from ..conftest import needs_gpu
from ..support.dense import assert_matches, assert_rows_match
from ..support.walking import always_walking

AS_WRITTEN = [
    ("torch", "cpu"),
    ("simd", "cpu"),
    *(pytest.param(name, "cuda", marks=needs_gpu) for name in ("torch", "direct")),
]


def each_value(function, a, name, device):
    """Each row has one pair. The column's 1 keeps the function from being hoisted."""
    a = a.to(device)[:, None]
    return function(Vi(a) * Vj(a.new_ones(1, 1))).sum(1, engine=name)[:, 0].cpu()


def relative_errors(got, function, a):
    with mpmath.workprec(120):
        pairs = zip(got.tolist(), a.tolist(), strict=True)
        return torch.tensor([float(abs(own / function(mpmath.mpf(at)) - 1)) for own, at in pairs])


@pytest.mark.parametrize(("name", "device"), AS_WRITTEN)
@pytest.mark.parametrize(("dtype", "last_normal"), [(torch.float32, 9.19), (torch.float64, 26.5)], ids=str)
def test_it_is_within_eight_units_of_rounding(name, device, dtype, last_normal):
    a = torch.cat([torch.linspace(-6, last_normal, 1500, dtype=dtype), torch.randn(500, dtype=dtype) ** 3 / 9])
    got = each_value(torch.special.erfc, a, name, device)
    assert relative_errors(got, mpmath.erfc, a).max() <= 8 * torch.finfo(dtype).eps / 2
    edges = torch.tensor([-torch.inf, -1e30, 0, 30, 1e30, torch.inf, torch.nan], dtype=dtype)
    want = edges.new_tensor([2, 2, 1, 0, 0, 0, torch.nan])
    torch.testing.assert_close(each_value(torch.erfc, edges, name, device), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("name", "device"), AS_WRITTEN)
@pytest.mark.parametrize(("dtype", "least"), [(torch.float32, -12), (torch.float64, -37)], ids=str)
def test_gelu_keeps_its_negative_tail(name, device, dtype, least):
    """The tail magnifies the rounding of a / √2 by a²."""
    a = torch.linspace(least, -0.01, 300, dtype=dtype)
    errors = relative_errors(each_value(lambda k: k.gelu(), a, name, device), lambda at: at * mpmath.ncdf(at), a)
    assert (errors <= (6 + a * a) * torch.finfo(dtype).eps).all()


def ewald(x, y, charges):
    r = (Vi(x) - Vj(y)).norm2()
    return (1.5 * r).erfc() / r * Vj(charges)


def dense_ewald(x, y, charges):
    r = torch.cdist(x.double(), y.double(), compute_mode="donot_use_mm_for_euclid_dist")
    return ((1.5 * r).erfc() / r) @ charges.double()


@pytest.mark.parametrize("features", [3, 40])
def test_an_ewald_sum_holds_where_all_its_terms_are_small(engine, features):
    x, y = torch.randn(2, 300, features, device=engine.device) / math.sqrt(features)
    x[:, 0] += torch.linspace(0, 6, 300, device=engine.device)
    charges = torch.rand(300, 1, device=engine.device)
    got, want = ewald(x, y, charges).sum(1, engine=engine.name), dense_ewald(x, y, charges)
    assert want.min() < 1e-15
    assert_rows_match(got, want, 5e-5)


def test_an_ewald_sum_and_its_forces_skip_far_pairs(device):
    x, y = (45 * torch.rand(count, 3, device=device) for count in (1500, 6000))
    charges = torch.rand(6000, 1, device=device)
    x.requires_grad_()
    with always_walking() as shares:
        got = ewald(x, y, charges).sum(1)
        (forces,) = torch.autograd.grad(got.sum(), x)
    assert len(shares) == 2 and max(shares) < 0.5
    want = dense_ewald(x, y, charges)
    assert_rows_match(got, want, 5e-5)
    assert_matches(forces, torch.autograd.grad(want.sum(), x)[0].double().cpu(), 1e-5)


def test_a_large_ewald_sum_is_planned_to_skip_on_a_gpu():
    term = ewald(torch.rand(9, 3), torch.rand(9, 3), torch.rand(9, 1))
    assert "replaces the above if the data needs" in str(term.explain(sizes=(10**5, 10**5), gpu="sm_90"))


@pytest.mark.parametrize(("features", "dtype"), [(3, torch.float32), (3, torch.float64), (40, torch.float32)], ids=str)
def test_its_kernels_compile(features, dtype):
    pytest.importorskip("cupy")
    x = torch.rand(9, features, dtype=dtype)
    source = ewald(x, x, x[:, :1]).explain(gpu="sm_90").cuda()
    assert "op::erfc(" in source and compiler.cubin(source, 90).startswith(b"\x7fELF")
