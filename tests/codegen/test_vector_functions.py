"""The CPU's elementary functions over their whole ranges: their errors in ulps, and PyTorch's answers at the edges."""

import itertools
import math

import mpmath
import pytest
import torch

from redux.codegen.cpu.builder import POINTER, REALS, Builder, Type
from redux.codegen.cpu.primitives import LONG
from redux.runtime.cpu.compiler import Kernel

from ..support.processors import RUNNABLE

LANES = 8
# The greatest errors in ulps, as docs/cpu.md states them.
ULPS = {
    **dict.fromkeys(("exp", "exp2", "log", "log1p", "erf"), 1.5),
    **dict.fromkeys(("expm1", "sin", "cos", "xlogx"), 2.5),
    **dict.fromkeys(("pow", "tanh", "sigmoid", "acosh", "asin", "acos", "atan", "atan2"), 3.5),
    "erfc": 4,
}
BINARY = ("pow", "atan2")
EXACT = {"exp2": lambda x: mpmath.mpf(2) ** x, "xlogx": lambda x: x * mpmath.log(x), "pow": mpmath.power}
EXACT["erfc"] = lambda x: mpmath.erfc(min(max(x, -100), 100))  # mpmath overflows on a huge argument
TORCH = {"xlogx": lambda x: torch.xlogy(x, x)}


def computed(name, arguments, processor):
    count, dtype = len(arguments[0]), arguments[0].dtype
    vectors = -(-count // LANES)
    given = torch.nn.functional.pad(torch.stack(arguments), (0, vectors * LANES - count), value=1)
    builder = Builder(POINTER, POINTER)
    inputs, outputs = (builder.array(each, Type(REALS[dtype.itemsize], LANES)) for each in builder.parameters)
    with builder.loop(vectors) as n:
        outputs.put(n, LONG[name](*(inputs.get(n + k * vectors) for k in range(len(arguments)))))
    result, kernel = torch.empty_like(given[0]), Kernel(builder.finish("run"), processor)
    kernel.run(given.data_ptr(), result.data_ptr())
    return result[:count]


def by_pytorch(name, arguments):
    return (TORCH.get(name) or getattr(torch, name))(*arguments)


def spread(dtype, count):
    """Any bits at all; every scale near 1; both sides of 1 and -1; the range of exp; and multiples of π / 2."""
    integers = torch.int32 if dtype == torch.float32 else torch.int64
    limits, signs = torch.iinfo(integers), torch.randn(count).sign().double()
    uniform = torch.rand(count, dtype=torch.float64)
    parts = [
        signs * 2 ** (40 * uniform - 30),
        signs * (1 + signs.flip(0) * 2 ** (-40 * uniform)),
        signs * uniform * 6,
        signs * uniform * 1.5 * math.log(torch.finfo(dtype).max),
        (2 ** (24 * uniform)).round() * math.pi / 2,
    ]
    any_bits = torch.randint(limits.min, limits.max, (count,)).to(integers).view(dtype)
    return torch.cat([any_bits, *(part.to(dtype) for part in parts)])


def edges(dtype):
    limits = torch.finfo(dtype)
    least = limits.smallest_normal
    sizes = [0, least * limits.eps, least / 2, least, 0.5, 1, 2, 3, 2**24, limits.max, math.inf]
    return torch.tensor([*sizes, *(-size for size in map(float, sizes)), math.nan], dtype=dtype)


def errors(name, arguments, got):
    """In ulps. float64 judges float32, and mpmath judges float64."""
    limits, want = torch.finfo(got.dtype), by_pytorch(name, [each.double() for each in arguments])
    ulps = limits.eps * want.abs().clamp(min=limits.smallest_normal).log2().floor().exp2()
    if got.dtype == torch.float32:
        return (got - want).abs() / ulps
    function, points = EXACT.get(name) or getattr(mpmath, name), torch.stack([got, ulps, *arguments], 1).tolist()
    with mpmath.workprec(120):
        return torch.tensor([float(abs(function(*map(mpmath.mpf, at)) - own) / ulp) for own, ulp, *at in points])


@pytest.mark.parametrize("processor", RUNNABLE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ULPS)
def test_errors_and_edges(name, dtype, processor):
    values = spread(dtype, 40_000 if dtype == torch.float32 else 150)
    arguments = [values, values[torch.randperm(len(values))]][: 1 + (name in BINARY)]
    if name == "pow":
        arguments[1][::3] = torch.randint(-8, 9, arguments[1][::3].shape) / 2
    corners = torch.tensor([*itertools.product(edges(dtype).tolist(), repeat=len(arguments))], dtype=dtype).T
    arguments = [torch.cat(both) for both in zip(arguments, corners, strict=True)]
    got, rounded = computed(name, arguments, processor), by_pytorch(name, [a.double() for a in arguments]).to(dtype)

    is_special = ~rounded.isfinite() | ~torch.stack(arguments).isfinite().all(0) | (torch.stack(arguments) == 0).any(0)
    torch.testing.assert_close(
        got[is_special], rounded[is_special], rtol=torch.finfo(dtype).eps, atol=0, equal_nan=True
    )
    is_zero = (rounded == 0) & is_special
    assert name == "xlogx" or torch.equal(got[is_zero].signbit(), rounded[is_zero].signbit())
    found = errors(name, [each[~is_special] for each in arguments], got[~is_special])
    assert found.max() <= ULPS[name], [each[~is_special][found.argmax()].item() for each in arguments]


@pytest.mark.parametrize("processor", RUNNABLE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_powers_near_the_ends_of_the_range(dtype, processor):
    """They magnify the logarithm's error the most, and above all for bases near √2 and √½."""
    uniform, signs = torch.rand(3, 1500, dtype=torch.float64), torch.randn(2, 1500).sign()
    bases = (2 ** (signs[0] * torch.where(uniform[0] < 0.5, 0.4 + 0.2 * uniform[1], 2 ** (5 - 25 * uniform[1])))).to(
        dtype
    )
    logarithms = signs[1] * (0.9 + 0.0999 * uniform[2]) * math.log(torch.finfo(dtype).max)
    arguments = [bases, (logarithms / bases.double().log()).to(dtype)]
    assert errors("pow", arguments, computed("pow", arguments, processor)).max() <= ULPS["pow"]


@pytest.mark.parametrize("processor", RUNNABLE)
def test_a_power_that_float32_can_hold_is_exact(processor):
    """A comparison or a floor of such a power relies on it."""
    cases = [
        (base, power, base**power) for base in range(-256, 257) for power in range(25) if abs(base**power) <= 2**24
    ]
    cases += [(base**4, quarters / 4, base**quarters) for base in range(1, 17) for quarters in (1, 3, 5)]
    cases += [(2, power, 2.0**power) for power in range(-149, 128)]
    *arguments, want = torch.tensor(cases, dtype=torch.float32).T
    assert torch.equal(computed("pow", arguments, processor), want)


def test_every_long_function_is_tested():
    elsewhere = "mod", "soft_minimum"  # in test_edges.py and test_scans.py
    assert {LONG[name] for name in (*ULPS, *elsewhere)} == set(LONG.values())
