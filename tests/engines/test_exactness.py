"""Where the last bit decides: thresholds from a search, exact division and roots, and the weights of a softmax."""

from functools import partial

import pytest
import torch

from redux import LazyTensor, Pm, Vi, Vj, column_index, row_index

from ..support.clouds import CLOUDS
from ..support.contract import assert_holds
from ..support.dense import Dense, assert_rows_match

SCORES = {
    "affine": lambda x, y, g: x.sqdist(y) * 0.3 + g,
    "quotient": lambda x, y, g: x.sqdist(y) / 0.7 - g / 3,
    "root": lambda x, y, g: (x - y).norm2() / (1 + g * g),
    "cosine": lambda x, y, g: 1 - (x | y) / (x.norm2() * y.norm2()),
    "lengthscales": lambda x, y, g: (((x - y) / (1 + x.abs())) ** 2).sum(-1),
    "bounded": lambda x, y, g: (x.sqdist(y) / 300).tanh() + (x - y).abs().sum(-1) / 1000,
}


def searching(engine):
    """A GPU's engines round alike, so `direct` searches for them all. The others each round in their own way."""
    return engine.name if engine.name in ("torch", "simd") else "direct"


def lazy_points(engine, cloud, features, rows=150, columns=500):
    points = CLOUDS[cloud](rows + columns, features).to(engine.device)
    return Vi(points[:rows]), Vj(points[rows:]), Vj(torch.randn(columns, 1, device=engine.device))


@pytest.mark.parametrize(("name", "features"), list(zip(SCORES, [64, 3, 40, 19, 12, 300], strict=True)))
@pytest.mark.parametrize("cloud", ["noise", "clusters-10"])
@pytest.mark.quick
def test_a_sum_meets_the_threshold_of_a_search(engine, name, features, cloud):
    score, options = SCORES[name](*lazy_points(engine, cloud, features)), {"engine": engine.name}
    least = score.Kmin(12, 1, engine=searching(engine))
    assert torch.equal(least, score.Kmin(12, 1, **options))
    fifth = least[:, 4:5]
    assert torch.equal((score <= Vi(fifth)).sum(1, **options), (least <= fifth).sum(1, keepdim=True).float())
    assert (score - Vi(least[:, :1])).sqrt().sum(1, **options).isfinite().all()


def test_a_search_allows_for_functions_that_are_not_quite_monotone(engine):
    """The points differ by a few last bits, under a constant that leaves the product's slack nothing to cover."""
    x, y = torch.zeros(40, 16), torch.zeros(4000, 16)
    x[:, 0], y[:, 1] = torch.rand(40) / 100, torch.rand(4000) / 500
    score = (Vi(x.to(engine.device)).sqdist(Vj(y.to(engine.device))) + Vi(torch.rand(40, 1).to(engine.device))).tanh()
    everything = score.Kmin_argKmin(4000, 1, engine=engine.name)
    for found, wanted in zip(score.Kmin_argKmin(7, 1, engine=engine.name), everything, strict=True):
        assert torch.equal(found, wanted[:, :7])


def on_a_line(engine, values):
    """Distances of these squared values, in a product."""
    x = torch.nn.functional.pad(values[:, None], (0, 11)).to(engine.device)
    return Vi(x).sqdist(Vj(torch.zeros(2, 12, device=engine.device)))


@pytest.mark.parametrize("divisor", [41, 41.0, 7.0, 55.0])
def test_division_and_roots_are_exact_at_an_edge(engine, divisor):
    n = torch.arange(1.0, 70)
    whole = (on_a_line(engine, n * divisor).sqrt() / divisor).floor().sum(1, engine=engine.name)
    assert torch.equal(whole.cpu(), 2 * n[:, None])


@pytest.mark.parametrize("divisor", [3e-40, 1e-44, 2.5e38])
@pytest.mark.parametrize("side", [Pm, Vi, Vj])
@pytest.mark.parametrize("function", [lambda q: q, lambda q: (-q).exp()], ids=["plain", "exp"])
def test_divisors_whose_reciprocal_is_no_normal_number(engine, divisor, side, function):
    roots = torch.linspace(0.5, 1, 40) * divisor**0.5
    divisors = torch.full({Pm: (1,), Vi: (40, 1), Vj: (2, 1)}[side], divisor)
    got = function(on_a_line(engine, roots) / side(divisors.to(engine.device))).sum(1, engine=engine.name)
    assert_rows_match(got, 2 * function(roots.square().double() / divisors[0].double())[:, None], 1e-6)


SOFTMAXES = {
    "sinkhorn": (64, lambda x, y, g, eps: (g - x.sqdist(y) / 2) / eps),
    "few-features": (3, lambda x, y, g, eps: g - x.sqdist(y) * (1 / eps)),
    "norm": (19, lambda x, y, g, eps: -(x - y).norm2() / eps),
    "attention": (40, lambda x, y, g, eps: (x | y) / eps + g),
    "large-bias": (16, lambda x, y, g, eps: g / eps * x[0] - x.sqdist(y)),
    "lengthscales": (12, lambda x, y, g, eps: -(((x - y) / (1 + y.abs())) ** 2).sum(-1) / eps),
    "kink": (33, lambda x, y, g, eps: -(x.sqdist(y) / 3 - 2).relu() / eps + g),
}


@pytest.mark.parametrize("name", SOFTMAXES)
def test_the_backward_pass_has_the_forward_passes_weights(engine, name):
    """The weights of each row add up to 1 exactly when one column takes it all, and so the columns' are counts."""
    features, score = SOFTMAXES[name]
    x, y = torch.randn(200, 1, features).to(engine.device), torch.randn(1, 300, features).to(engine.device)
    g, weights = torch.randn(1, 300, 1).to(x), torch.ones(1, 300, 1).to(x).requires_grad_()
    for eps in (1e-2, 1e-4, 1e-8, 1e-16):
        rows = torch.ones(200, 1, 1).to(x).requires_grad_()
        scores = score(*map(LazyTensor, (x, y, g)), eps)
        total = scores.logsumexp(1, weight=Vi(rows[:, 0]) * Vj(weights[0]), engine=engine.name).sum()
        of_rows, of_columns = torch.autograd.grad(total, (rows, weights))
        assert_rows_match(of_rows, torch.ones_like(rows), 2e-4)
        assert of_columns.sum().item() == pytest.approx(200, rel=2e-5)
        if eps < 1e-6:
            winners = scores.argmax(1, engine=searching(engine))[:, 0]
            assert (of_columns.flatten() - winners.bincount(minlength=300)).abs().max() < 1e-3


@pytest.mark.parametrize(
    "summand",
    [
        lambda x, y, p, q: x - y + p * q,
        lambda x, y, p, q: (0.03 - (x - y)) ** 2,
        lambda x, y, p, q: (x - y) * (x - y + p),
        lambda x, y, p, q: (x - y) ** 2 * p * q,
    ],
)
def test_close_pairs_far_from_the_centre(engine, summand):
    x = torch.randn(24, 12) / 10 + 1e4 * (torch.arange(24) % 2)[:, None]
    tensors = [t.to(engine.device) for t in (x, x + torch.randn(24, 12) / 100, *torch.rand(2, 24, 12))]
    lazy = (side(t) for side, t in zip((Vi, Vj, Vi, Vj), tensors, strict=True))
    got = (summand(*lazy).sum(-1) * (row_index() == column_index())).sum(1, engine=engine.name)
    assert_holds([got], lambda *t: [summand(*t).sum(-1, keepdim=True)], tensors)


@pytest.mark.parametrize(("size", "weight"), [(2e18, 1.0), (1e15, 1e10), (1e-15, 1e-12), (1e-21, 1e20), (1e18, 1e-20)])
def test_factors_that_leave_a_sum_neither_overflow_nor_underflow(engine, size, weight):
    x, y = torch.randn(40, 1, 40) * size, torch.randn(1, 50, 40) * size
    lazy = (((Vi(x[:, 0].to(engine.device)) - Vj(y[0].to(engine.device))) / size) ** 2 * weight).sum(-1)
    assert_rows_match(lazy.sum(1, engine=engine.name), (((Dense(x) - y) / size) ** 2 * weight).sum(-1).sum(1), 2e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "nothing",
    [
        lambda x, y: x * y - x * y,
        lambda x, y: -(y * x) + x * y,
        lambda x, y: (x - y) ** 2 - (x - y) ** 2,
        lambda x, y: x * y + 0 * y - x * y,
        lambda x, y: (x - y).cos() * (x - x),
    ],
)
def test_a_product_less_itself_is_exactly_zero(engine, nothing, dtype):
    """A fused multiply-add would leave the product's rounding error, in the value or in the gradient."""
    if engine.name == "wgmma" and dtype == torch.float64:
        pytest.skip("wgmma has no float64 instruction")
    x, y = (torch.randn(n, 1, dtype=dtype, device=engine.device, requires_grad=True) for n in (30, 70))
    total = (nothing(Vi(x), Vj(y)) * Vi(x).sqdist(Vj(y)).exp()).sum(1, engine=engine.name)
    assert not total.any()
    assert not any(gradient.any() for gradient in torch.autograd.grad(total.sum(), (x, y)))


SUBNORMAL = {
    "scaled": lambda square, b, spikes: ((square * -30.0).exp() * b[0]).sum,
    "shifted": lambda square, b, spikes: ((-square - 88).exp() * b[0]).sum,
    "root": lambda square, b, spikes: ((square.sqrt() * -52.5).exp() * b[0]).sum,
    "wide": lambda square, b, spikes: ((square * -30.0).exp() * b).sum,
    "hoisted": lambda square, b, spikes: (square * ((-91 - spikes).exp() * b[0])).sum,
    "softmax": lambda square, b, spikes: partial((square - 91 * spikes).sumsoftmaxweight, b[0] * spikes),
    "wide-softmax": lambda square, b, spikes: partial((square - 91 * spikes).sumsoftmaxweight, b * spikes),
}


@pytest.mark.parametrize("name", SUBNORMAL)
def test_exponentials_below_the_normal_range_meet_large_weights(engine, name):
    """Each exponential is about 1e-39, where float32 still has five digits."""
    x, y = torch.randn(40, 1, 24) / 200, 0.354 + torch.randn(1, 300, 24) / 200
    tensors = x, y, 1e25 * (1 + torch.rand(1, 300, 12)), (torch.arange(300) % 50 > 0).float().view(1, 300, 1)

    def reduced(wrap, given, **options):
        x, y, b, spikes = map(wrap, given)
        return (SUBNORMAL[name](x.sqdist(y), b, spikes)(1, **options),)

    got = reduced(LazyTensor, [tensor.to(engine.device) for tensor in tensors], engine=engine.name)
    assert_holds([got[0].cpu()], lambda *given: reduced(Dense, given), tensors)
    assert (got[0] > 1e-20).all()
