"""Half-precision data: tensor cores take it as it is, and a softmax over it has an epilogue of its own."""

import math
from unittest import mock

import pytest
import torch

from redux import Genred, LazyTensor
from redux.runtime import dispatch

from ..conftest import TENSOR_ENGINE, Engine, needs_gpu
from ..support.contract import ROW_TOLERANCE, assert_holds
from ..support.dense import TOLERANCE, Dense, assert_matches

halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def attention(q, k, v, mask, **options):
    return ((q | k) / 4 + mask).sumsoftmaxweight(v, 1, **options)


FORMULAS = {
    "attention": attention,
    "causal": lambda q, k, v, mask, **options: (q | k).where(q[0] > k[0] - 1, -torch.inf).logsumexp(1, **options) + 100,
    "saturated": lambda q, k, v, mask, **options: (((q | k) > 0) * 1e9).sumsoftmaxweight(v, 1, **options),
    "clipped": lambda q, k, v, mask, **options: (q | k).where(q[0] > 0, -1e9).sumsoftmaxweight(v, 1, **options),
    "mean-shift": lambda q, k, v, mask, **options: (q | k).sumsoftmaxweight(k - q, 1, **options),
    "polynomial": lambda q, k, v, mask, **options: (((q | k) + 1) ** 2 * v.abs() / 99).sum(1, **options),
}


def tensors(dtype, rows=70, columns=300, features=32):
    shapes = (rows, 1, features), (1, columns, features), (1, columns, 10)
    return [*(torch.randn(shape).to(dtype) for shape in shapes), torch.zeros(1, columns, 1, dtype=dtype)]


def check(engine, function, given):
    got = function(*(LazyTensor(each.to(engine.device)) for each in given), engine=engine.name)
    assert got.dtype == given[0].dtype
    assert_holds([got.cpu()], lambda *own: [function(*map(Dense, own))], given)


@halves
@pytest.mark.parametrize("name", FORMULAS)
def test_formulas(engine, dtype, name):
    check(engine, FORMULAS[name], tensors(dtype))


@halves
def test_integers_keep_their_digits(engine, dtype):
    q, k = torch.eye(32, dtype=dtype, device=engine.device), torch.full((300, 32), 2049, device=engine.device)
    got = ((LazyTensor(q[:, None]) | LazyTensor(k[None])) - 2048).exp().sum(1, engine=engine.name)
    torch.testing.assert_close(got, torch.full_like(got, 300 * math.e))


def test_a_sum_of_features_keeps_its_digits(engine):
    q, p, k = (torch.zeros(size, dtype=torch.bfloat16, device=engine.device) for size in ((9, 16), (9, 16), (99, 24)))
    q[:, 8], p[:, 0], k[:, 8] = 256, 1, 1
    formula = "Exp(((ExtractT(q, 0, 24) + ExtractT(p, 8, 24)) | k) - 256)"
    got = Genred(formula, ["q = Vi(16)", "p = Vi(16)", "k = Vj(24)"], axis=1)(q, p, k, engine=engine.name)
    torch.testing.assert_close(got, torch.full_like(got, 99 * math.e))


@halves
@pytest.mark.parametrize("offset", [0, 100])
def test_the_gradients_of_attention(engine, dtype, offset):
    def results(wrap, options, *given):
        q, k, v, mask = map(wrap, given)
        out = attention(q, k, v + offset if offset else v, mask, **options)
        return [out, *torch.autograd.grad(out[:, ::2].sum(), given[:3])]

    leaves = [each.to(engine.device).requires_grad_() for each in tensors(dtype)]
    for got, want in zip(
        results(LazyTensor, {"engine": engine.name}, *leaves),
        results(Dense, {}, *(each.detach().cpu().double().requires_grad_() for each in leaves)),
        strict=True,
    ):
        assert_matches(got, want, TOLERANCE[dtype])


def spoil(name, q, k, v, mask):
    largest = torch.finfo(q.dtype).max
    match name:
        case "sharp":
            q *= 30
        case "huge scores":
            q[5] *= 3000
        case "rising scores":
            mask[0, :, 0] = torch.arange(300) * 4 - 600
        case "masked by the least number":
            mask[0, :200] = -largest
        case "masked by -inf":
            mask[0, :140] = mask[0, 280:] = -torch.inf
        case "spikes":
            v[0, 7, 3], v[0, 200], mask[0, 7] = largest / 4, 0, -10
        case "tiny values":
            v *= torch.finfo(v.dtype).tiny ** 0.25


SPOILT = (
    "sharp",
    "huge scores",
    "rising scores",
    "masked by the least number",
    "masked by -inf",
    "spikes",
    "tiny values",
)


@halves
def test_attention_on_hard_data(engine, dtype):
    for name in SPOILT:
        given = tensors(dtype)
        spoil(name, *given)
        check(engine, attention, given)


@halves
def test_values_that_are_not_finite_reach_their_own_entries(engine, dtype):
    """An inf or a NaN shares its word with the feature beside it."""
    q, k, v, mask = tensors(dtype)
    q[3, 0, 1], v[0, 9, 5], v[0, 150, 7], mask[0, 150] = torch.nan, torch.inf, torch.nan, -torch.inf
    got = attention(*(LazyTensor(each.to(engine.device)) for each in (q, k, v, mask)), engine=engine.name).cpu()
    want = attention(*map(Dense, (q, k, v.nan_to_num(0, torch.inf), mask)))
    torch.testing.assert_close(got.double(), want, rtol=0, atol=ROW_TOLERANCE[dtype], equal_nan=True)


def test_each_class_mass_of_bfloat16_keeps_its_digits(engine):
    labels = torch.arange(300) % 8
    k = (torch.randn(8, 32)[labels] + 0.1 * torch.randn(300, 32)).bfloat16()
    given = 4 * k[:70, None], k[None], torch.eye(8).bfloat16()[labels][None], k.new_zeros(1, 300, 1)
    got = attention(*(LazyTensor(each.to(engine.device)) for each in given), engine=engine.name)
    want = attention(*map(Dense, given))
    assert want.min() < 1e-15
    torch.testing.assert_close(got.cpu().double(), want, rtol=ROW_TOLERANCE[torch.bfloat16], atol=1e-30)


def check_layouts(engine, dtype):
    """Aligned data is read where it lies. Any other gives the same bits."""
    given = [each.to(engine.device) for each in tensors(dtype)]
    with mock.patch.object(dispatch, "run", wraps=dispatch.run) as run:
        want = attention(*map(LazyTensor, given), engine=engine.name)
    assert {each.data_ptr() for each in given[:3]} <= {each.data_ptr() for each in run.call_args.args[1].tensors}
    for layout in (
        lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),
        lambda t: torch.cat([t, t[..., :1]], -1)[..., :-1],
        lambda t: t.repeat_interleave(2, -1)[..., ::2],
        lambda t: t.clone().requires_grad_(),
    ):
        assert torch.equal(attention(*(LazyTensor(layout(each)) for each in given), engine=engine.name), want)
    check(engine, attention, tensors(dtype, features=33))


@needs_gpu
@halves
def test_data_is_read_in_place(dtype):
    check_layouts(Engine(TENSOR_ENGINE, "cuda"), dtype)
