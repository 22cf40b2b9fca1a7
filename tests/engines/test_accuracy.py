"""The accuracy contract on data where an expanded square loses its digits, and the other precisions."""

from functools import partial

import pytest
import torch
from torch.nn.functional import normalize

import redux
from redux import LazyTensor, Vi, Vj

from ..support.clouds import CLOUDS as STRUCTURED
from ..support.contract import assert_holds, worst_row
from ..support.dense import Dense, assert_matches, error
from ..support.table import FORMULAS, data, dense, lazy
from .test_engines import refusal_of

N, D = 600, 40


def clusters(spread, features=D):
    return torch.randn(N, features) + spread * torch.randn(5, features)[torch.randint(5, (N,))]


def assert_sum_holds(got, terms, tensors, tolerance):
    """`got` is the sum of the dense `terms(*tensors)`: within `tolerance` in norm, and within the contract by row."""
    assert error(got, terms(*tensors).sum(1)) <= tolerance
    assert_holds([got], lambda *tensors: [terms(*tensors).sum(1)], tensors)


CLOUDS = {
    "far-from-0": lambda: torch.randn(N, D) - 3e4,
    "far-clusters": lambda: clusters(500),
    # Pairs within these clusters lie on either side of the limit of repair, where the error is largest.
    **{f"clusters-{spread}": lambda spread=spread: clusters(spread) for spread in (2, 3, 4, 6, 8, 11)},
    **{f"wide-clusters-{spread}": lambda spread=spread: clusters(spread, 400) for spread in (3, 4, 6, 8)},
    "duplicates": lambda: torch.randn(N // 3, D).repeat(3, 1),
    "twins": lambda: torch.randn(N // 2, D).repeat(2, 1) + 1e-4 * torch.randn(N, D),
    "curve": lambda: (torch.linspace(0, 9, N)[:, None] * torch.rand(D)).sin(),
    "units": lambda: torch.randn(N, D) * torch.logspace(-5, 5, D),
    "outlier": lambda: torch.randn(N, D).index_fill(0, torch.tensor(7), 1e7),
    "small": lambda: 1e-12 * clusters(30),
    "large": lambda: 1e12 * clusters(30),
}


@pytest.mark.parametrize("name", CLOUDS)
@pytest.mark.quick
def test_hard_clouds(engine, name):
    points = CLOUDS[name]().requires_grad_()
    fixed, signal = points.detach(), torch.rand(1, N, 1)
    square = Vi(points.to(engine.device)).sqdist(Vj(fixed.to(engine.device)))
    exact = Dense(
        torch.cdist(points.double(), fixed.double(), compute_mode="donot_use_mm_for_euclid_dist")[..., None] ** 2
    )
    nearest = exact.Kmin(8, 1).detach()
    width = nearest[:, -1].median().sqrt().item()

    for kernel in (lambda d2: (-d2 / width**2).exp(), lambda d2: (-d2.sqrt() / width).exp()):
        got = (kernel(square) * signal.to(engine.device)).sum(1, engine=engine.name)
        want = (kernel(exact) * signal).sum(1)
        assert_matches(got, want, 1e-5)
        assert worst_row(got, want.detach()) <= 2e-5
        gradient, wanted = (torch.autograd.grad(result.sum(), points, retain_graph=True)[0] for result in (got, want))
        assert error(gradient, wanted.double()) <= 1e-4

        def dense_gradient(x, y, kernel=kernel):
            parts = ((kernel(Dense(rows[:, None]).sqdist(y[None])) * signal).sum(1).sum() for rows in x.split(50))
            return [sum(torch.autograd.grad(part, x)[0] for part in parts)]

        if worst_row(gradient, wanted.double()) > 2e-4:
            assert_holds([gradient], dense_gradient, [points, fixed], gradients=1)

    values, indices = square.Kmin_argKmin(8, 1, engine=engine.name)
    assert (values[:, 0] == 0).all()
    assert (exact.array[..., 0].gather(1, indices.cpu()) <= nearest[:, -1:] * (1 + 2e-6)).all()


# The Poincaré formula is left out: its own z · z - 1 cancels in float32, however exact the distance.
@pytest.mark.parametrize(
    "name", [name for name, formula in FORMULAS.items() if formula.products and name != "poincare"]
)
def test_every_product_survives_close_pairs_far_from_0(engine, name):
    """Each pair's value is checked, so no large one can hide the error of a small one."""
    tensors = {key: tensor.detach() for key, tensor in data(64, 64, 19).items()}
    offset = 0 if name == "dot" else 3  # its exponential would overflow
    tensors["x"] = tensors["x"] + offset
    tensors["y"] = tensors["x"].transpose(0, 1) + 0.02 * tensors["y"]
    tensors["q"] = tensors["p"].transpose(0, 1) * (1 + 0.1 * tensors["q"])
    diagonal = Vi(torch.arange(64.0, device=engine.device)[:, None]) == Vj(
        torch.arange(64.0, device=engine.device)[:, None]
    )
    formula = FORMULAS[name]
    masked = lazy(formula, tensors, engine.device) * diagonal
    if refusal := refusal_of(engine, name, "sum", torch.float32):
        with pytest.raises(ValueError, match=refusal):
            masked.sum(1, engine=engine.name)
        return
    got = masked.sum(1, engine=engine.name).cpu()
    torch.testing.assert_close(got.double(), dense(formula, tensors).array.diagonal().T, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("kernel", [lambda d2: (200 / d2).exp(), lambda d2: (100 / d2).cos() + 2], ids=["exp", "cos"])
def test_a_function_of_a_quotient_by_the_distance(engine, kernel):
    x, y = clusters(100).split(N // 2)
    got = kernel(Vi(x.to(engine.device)).sqdist(Vj(y.to(engine.device)))).sum(1, engine=engine.name)
    assert_sum_holds(got.cpu(), lambda x, y: kernel(Dense(x[:, None]).sqdist(y[None])), [x, y], 1e-5)


def unit_clusters(count, features, spread, clusters=4):
    """The points of one cluster are about 1 apart."""
    centres = spread * torch.randn(clusters, features)[torch.arange(count) % clusters]
    return (torch.randn(count, features) + centres) / (2 * features) ** 0.5


def check_on(engine, results, tensors, gradients=0):
    """`results` takes options and the formula's variables."""
    given = [tensor.detach().to(engine.device).requires_grad_() for tensor in tensors]
    got = results({"engine": engine.name}, LazyTensor, *given)
    assert_holds([each.cpu() for each in got], partial(results, {}, Dense), tensors, gradients)


@pytest.mark.parametrize("outer", [lambda step: step.exp(), lambda step: 2 - step], ids=["exp", "difference"])
def test_an_estimate_on_the_wrong_side_of_a_steep_step(engine, outer):
    x, y = unit_clusters(1200, 32, 70, 60).split(600)

    def results(options, wrap, x, y):
        return [outer(((1 - wrap(x).sqdist(wrap(y))) * 1e6).sigmoid()).sum(1, **options)]

    check_on(engine, results, [x[:, None], y[None]])


def test_the_gradient_of_small_residuals(engine):
    x = unit_clusters(N, 64, 3)
    y, targets = x + normalize(torch.randn(N, 64)), 1 + 1e-3 * (1 + torch.rand(N, 1, 1))

    def results(options, wrap, targets, x, y, i, j):
        loss = (wrap(x).sqdist(wrap(y)) - wrap(targets)) ** 2 * ((wrap(i) - wrap(j)).abs() < 0.5)
        return torch.autograd.grad(loss.sum(1, **options).sum(), targets)

    numbers = torch.arange(float(N))
    check_on(engine, results, [targets, x[:, None], y[None], numbers[:, None, None], numbers[None, :, None]], 1)


@pytest.mark.parametrize("kernel", [lambda d: d * (-d).exp(), lambda d: d**-6 - 2 * d**-3], ids=["bump", "well"])
def test_a_gradient_beside_a_stationary_distance(engine, kernel):
    x, y = normalize(torch.randn(32, 64)) * 1.0001, normalize(torch.randn(512, 64)) * 1e-3

    def results(options, wrap, x, y):
        return torch.autograd.grad(kernel(wrap(x[:, None]).sqdist(wrap(y[None]))).sum(1, **options).sum(), x)

    check_on(engine, results, [x.requires_grad_(), y], gradients=1)


def test_a_logsumexp_near_0(engine):
    def results(options, wrap, x, y):
        return [(-7 * wrap(x[:, None]).sqdist(wrap(y[None]))).logsumexp(1, **options)]

    for _ in range(6):
        y = normalize(torch.randn(64, 16))
        check_on(engine, results, [y + 0.02 * normalize(torch.randn(64, 16)), y])
        y[::8] *= 10
        check_on(engine, results, [y, y])


def test_a_distance_with_weights_of_both_sides(engine):
    x = STRUCTURED["sheet"](256, 380) / 380**0.5
    y, (a, b) = x + 0.1 * torch.randn_like(x) / 380**0.5, 0.5 + torch.rand(2, *x.shape)

    def results(options, wrap, *tensors):
        x, y, a, b = map(wrap, tensors)
        square = ((x - y) ** 2 * a * b).sum(-1)
        return [((-200 * square).exp() * (square < 3)).sum(1, **options)]

    check_on(engine, results, [x[:, None], y[None], a[:, None], b[None]])


def test_a_float64_softmax_whose_largest_scores_have_no_weight(engine):
    if engine.name == "wgmma":
        pytest.skip("it takes no float64")
    x = unit_clusters(N, 32, 3000).double()
    y = torch.cat([x + 1e-3 * torch.randn(N, 32), x + 0.6 * normalize(torch.randn(N, 32))])

    def results(options, wrap, x, y, weights):
        return [(-400 * wrap(x).sqdist(wrap(y))).sumsoftmaxweight(wrap(weights), 1, **options)]

    check_on(engine, results, [x[:, None], y[None], (torch.arange(2 * N) >= N).double()[None, :, None]])


def test_rows_that_cancel_in_float64(engine):
    """Each row's terms cancel to a millionth, so it shows their errors."""
    if engine.name == "wgmma":
        pytest.skip("it takes no float64")
    x, y = clusters(10).double().split(N // 2)
    terms = (-Dense(x[:40, None]).sqdist(y[None]) / (2 * D)).exp().array[..., 0]
    weights = torch.linalg.svd(terms).Vh[40:].T @ torch.randn(len(y) - 40, 1).double() + 1e-6
    weights = weights.float().double()
    kernel = (-Vi(x[:40].to(engine.device)).sqdist(Vj(y.to(engine.device))) / (2 * D)).exp()
    got = kernel.matvec(weights.to(engine.device), engine=engine.name).cpu()
    unit = (terms * weights.T).norm(dim=1, keepdim=True) * 2.0**-53
    assert ((got - terms @ weights) / unit).square().mean().sqrt() < 20


def test_equal_points_are_at_distance_0_in_sums(engine):
    points = (torch.randn(300, D) + 50).to(engine.device)
    square = Vi(points).sqdist(Vj(points))
    assert ((square == 0).sum(1, engine=engine.name) == 1).all()
    assert ((square < 0).sum(1, engine=engine.name) == 0).all()


@pytest.mark.parametrize("precision", ["accurate", "fast", "bf16"])
@pytest.mark.quick
def test_neighbours_of_integers_are_exact_with_ties(engine, precision):
    if engine.name in ("direct", "fma", "simd") and precision != "accurate":
        pytest.skip("these engines take no matrix product")
    x, y = torch.randint(3, (200, 1, 12)).float(), torch.randint(3, (1, 3000, 12)).float()
    square = LazyTensor(x.to(engine.device)).sqdist(y.to(engine.device))
    got = square.Kmin_argKmin(40, 1, engine=engine.name, precision=precision)
    assert_matches(got, Dense(x).sqdist(y).Kmin_argKmin(40, 1), 0)


@pytest.mark.parametrize(
    "score",
    [
        lambda d2: -1 / d2,
        lambda d2: -d2.rsqrt(),
        lambda d2: (d2 - 70).abs(),
        lambda d2: (d2 - 70) ** 2 * d2 / 70,
        lambda d2: d2.sqrt() - 50 * (d2 < 1e-9),
        lambda d2: (d2 - 70).relu() + (70 - d2).relu(),
        lambda d2: (d2 / 50).cos() + d2**0.7,
    ],
)
def test_neighbours_are_exact_under_formulas_that_are_not_monotone(device, score):
    """The roughest precision gives the widest intervals. The absolute tolerance is float32's rounding of 70."""
    x = torch.randn(100, D, device=device)
    y = torch.cat([torch.randn(3000, D, device=device), *(x + 10.0**-k * torch.randn_like(x) for k in range(1, 7))])
    f = score(Vi(x).sqdist(Vj(y)))
    want = score(Dense(x[:, None].cpu()).sqdist(y[None].cpu())).Kmin(3, 1)
    for precision in ("accurate", "bf16"):
        torch.testing.assert_close(f.Kmin(3, 1, precision=precision).cpu().double(), want, rtol=1e-5, atol=4e-5)


def test_features_of_opposite_scales(engine):
    scales = torch.logspace(-9, 9, 32)
    x, y = torch.rand(100, 1, 32) * scales, torch.rand(1, 200, 32) / scales
    x[::2] *= scales.flip(0) / scales  # half of the rows turn the scales round, which no balance can undo
    y[:, ::2] *= scales / scales.flip(0)
    got = (1 / (LazyTensor(x.to(engine.device)) | y.to(engine.device))).sum(1, engine=engine.name)
    assert_sum_holds(got, lambda x, y: 1 / (Dense(x) | y), [x, y], 1e-5)


def test_sparse_products_are_exactly_0(engine):
    x = torch.eye(32, device=engine.device)
    assert ((Vi(x) | Vj(x)) == 0).sum(1, engine=engine.name).tolist() == [[31]] * 32


def test_a_scalar_factor_cannot_overflow_or_underflow_a_product(engine):
    for size in (1e-24, 1e24):
        x, y = torch.randn(40, 1, D) * size, torch.randn(1, 50, D) * size
        got = (((LazyTensor(x.to(engine.device)) - y.to(engine.device)) / size) ** 2).sum(-1).sum(1, engine=engine.name)
        assert_sum_holds(got, lambda x, y, size=size: (((Dense(x) - y) / size) ** 2).sum(-1), [x, y], 1e-5)


@pytest.mark.parametrize(("size", "gain"), [(1, 0.0), (1, 0.1), (1, -3), (1e-15, -1e30), (1e15, -1e-30), (1e-3, -1e6)])
def test_a_gaussian_of_any_width(engine, size, gain):
    """The last points are equal, and so far out that their squared norm times a large gain overflows."""
    x, y = torch.randn(70, 1, D) * size / D**0.5, torch.randn(1, 900, D) * size / D**0.5
    if gain < 0:
        x[-1] = y[:, -1] = 4e15
    got = (LazyTensor(x.to(engine.device)).sqdist(y.to(engine.device)) * gain).exp().sum(1, engine=engine.name)
    torch.testing.assert_close(got.cpu().double(), (Dense(x).sqdist(y) * gain).exp().sum(1), rtol=1e-5, atol=0)


@pytest.mark.parametrize("step", [0.5, 8, 12, 200, 1e30])
@pytest.mark.parametrize("sign", [1, -1])
def test_logsumexp_of_scores_that_jump_along_the_columns(engine, step, sign):
    x, y = torch.randn(70, 1, D) / D**0.5, torch.randn(1, 9000, D) / D**0.5
    g = (sign * step * (torch.arange(9000) // 170 % 11))[None, :, None].float()
    g[0, :300] = -torch.inf
    scores = LazyTensor(g.to(engine.device)) - LazyTensor(x.to(engine.device)).sqdist(y.to(engine.device))
    assert_matches(scores.logsumexp(1, engine=engine.name), (Dense(g) - Dense(x).sqdist(y)).logsumexp(1), 1e-6)


def test_long_sums(engine):
    ones = torch.ones(2**25, 1, device=engine.device)
    assert (Vi(ones[:1]) | Vj(ones)).sum(1, engine=engine.name).item() == 2**25


@pytest.mark.parametrize("features", [48, 300])
@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [("accurate", 0, 1e-5), ("3xtf32", 0, 1e-5), ("fast", 1e-5, 2e-3), ("tf32", 1e-5, 2e-3), ("bf16", 1e-4, 1e-2)],
)
@pytest.mark.quick
def test_precisions_have_their_error(device, features, precision, least, most):
    """The lower bound shows that the precision was used."""
    x, y = torch.randn(2, 300, features) / features**0.5
    b = torch.randn(300, 1)
    kernel = (-Vi(x.to(device)).sqdist(Vj(y.to(device)))).exp()
    got = kernel.matvec(b.to(device), precision=precision)

    def terms(x, y, b):
        return (-Dense(x[:, None]).sqdist(y[None])).exp() * b[None]

    assert least < error(got, terms(x, y, b).sum(1)) <= most
    if precision in ("accurate", "3xtf32"):  # the other precisions are documented in norm only
        assert_sum_holds(got, terms, [x, y, b], most)
    with redux.precision(precision):
        assert torch.equal(kernel @ b.to(device), got)


def test_float64_takes_a_lower_precision_if_asked(device):
    x = torch.randn(100, 32, dtype=torch.float64) / 6 + 1e9
    got = (-Vi(x.to(device)).sqdist(Vj(x.to(device)))).exp().sum(1, precision="fast")
    assert got.dtype == torch.float64
    assert 1e-7 < error(got, (-Dense(x[:, None]).sqdist(x[None])).exp().sum(1)) <= 2e-3


def test_the_backward_pass_keeps_the_forward_precision(device):
    x = torch.randn(100, 32, device=device).div(6).requires_grad_()
    kernel = (-Vi(x).sqdist(Vj(x.detach()))).exp()

    def gradient(result):
        return torch.autograd.grad(result.sum(), x)[0]

    with redux.precision("bf16"):
        rough = kernel.sum(1)
        fine = kernel.sum(1, precision="accurate")
        fine_gradient = gradient(fine)
    assert torch.equal(fine_gradient, gradient(kernel.sum(1)))
    assert torch.equal(gradient(rough), gradient(kernel.sum(1, precision="bf16")))
    assert not torch.equal(fine_gradient, gradient(kernel.sum(1, precision="bf16")))


def test_pytorch_settings_do_not_lower_the_precision(engine):
    x, y = torch.randn(2, 300, 64) / 8
    kernel = (-Vi(x.to(engine.device)).sqdist(Vj(y.to(engine.device)))).exp()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(engine.device):
            got = kernel.sum(1, engine=engine.name)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_sum_holds(got, lambda x, y: (-Dense(x[:, None]).sqdist(y[None])).exp(), [x, y], 1e-6)


@pytest.mark.parametrize("features", [33, 600, 5000, 150_528])
def test_sums_over_many_features(engine, features):
    """Equal terms all round the same way."""
    x, y = (0.7 * (torch.randn(2, 7, features) > 0)).to(engine.device)
    square = Vi(x).sqdist(Vj(y))
    exact = (x[:, None].double() - y).square().sum(-1)
    assert worst_row(square.sum(1, engine=engine.name), exact.sum(1, keepdim=True)) <= 1e-6
    assert worst_row(square.min(1, engine=engine.name), exact.amin(1, keepdim=True)) <= 1e-6
    assert (
        worst_row((Vi(x).sqnorm2() + 0.0 * square).sum(1, engine=engine.name), 7 * x.double().square().sum(1, True))
        <= 1e-6
    )


@pytest.mark.parametrize("width", [0.3, 0.03, 0.003])
def test_gradients_that_nearly_vanish_within_a_line(engine, width):
    points = (torch.randn(3000, 1) * torch.randn(12) / 12**0.5).to(engine.device)

    def gradient(wrap, options, x, y):
        sums = ((-wrap(rows[:, None]).sqdist(wrap(y[None])) / width).exp().sum(1, **options) for rows in x.split(600))
        return [sum(torch.autograd.grad(total.sum(), x)[0] for total in sums)]

    x = points[:600].clone().requires_grad_()
    got = gradient(LazyTensor, {"engine": engine.name}, x, points)
    assert_holds(got, lambda *tensors: gradient(Dense, {}, *tensors), [x, points], gradients=1)
