"""Derivatives where a plain chain rule gives NaN, overflows, or is finite and wrong.

Each reference is dense float64, written so that PyTorch's own autograd never meets the trouble.
"""

import math

import pytest
import torch
from torch import inf, nan
from torch.autograd import forward_ad

from redux import LazyTensor, Pm, Vi, Vj, column_index, row_index

from ..support.dense import assert_rows_match

ROWS, COLUMNS = 37, 150


def leaves(*tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def cloud(features):
    """Rows, columns and a parameter. The first columns are the rows themselves, and distances are near 1."""
    y = torch.randn(COLUMNS, features) / (2 * features) ** 0.5
    return y[:ROWS].clone(), y, torch.tensor([1.25])


def squares(x, y):
    return (x[:, None] - y).square().sum(-1)


def on(keep, function, s, otherwise=0.0):
    """`function` never sees what is not kept."""
    return torch.where(keep, function(torch.where(keep, s, 1.5)), otherwise)


def derivatives(function, tensors, second):
    """The value, its gradients, a tangent for the rows and one for the last tensor, and second derivatives."""
    tensors, draw = leaves(*tensors), torch.Generator().manual_seed(1)

    def probe(like):
        return (0.5 + torch.rand(like.shape, generator=draw)).to(like)

    value = function(*tensors)
    gradients = torch.autograd.grad((value * probe(value)).sum(), tensors, create_graph=second, materialize_grads=True)
    found = [value, *gradients]
    for moved in (0, len(tensors) - 1):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(t, probe(t)) if n == moved else t for n, t in enumerate(leaves(*tensors))]
            found.append(forward_ad.unpack_dual(function(*duals)).tangent.flatten())
    if second:
        found += torch.autograd.grad((gradients[0] * probe(gradients[0])).sum(), tensors, materialize_grads=True)
    return found


def check(lazy, dense, tensors, engine, second=False, tolerance=2e-4):
    got = derivatives(lazy, [tensor.to(engine.device) for tensor in tensors], second)
    for ours, exact in zip(got, derivatives(dense, [tensor.double() for tensor in tensors], second), strict=True):
        assert exact.isfinite().all()
        assert_rows_match(ours, exact, tolerance)


def check_kernel(lazy, dense, tensors, engine, **options):
    """For functions of the squared distance and the parameter."""
    check(
        lambda x, y, p: lazy(Vi(x).sqdist(Vj(y)), Pm(p)).sum(1, engine=engine.name),
        lambda x, y, p: dense(squares(x, y), p).sum(1, keepdim=True),
        tensors,
        engine,
        **options,
    )


APART = ~torch.eye(ROWS, COLUMNS, dtype=torch.bool)
UNSELECTED = {
    "diagonal": (
        lambda s, p: torch.where(row_index() != column_index(), p / s, 0),
        lambda s, p: on(APART, lambda s: p / s, s),
    ),
    "ifelse": (
        lambda s, p: (s - 1).ifelse((s - 0.9).log() * p, (1.1 - s).sqrt() ** p),
        lambda s, p: on(s >= 1, lambda s: (s - 0.9).log() * p, s) + on(s < 1, lambda t: t.sqrt() ** p, 1.1 - s),
    ),
    "clamp": (
        lambda s, p: (p * s.log()).clamp(-1, 9).exp(),
        lambda s, p: on(s > (-1 / p).exp(), lambda s: s**p, s, math.exp(-1)),
    ),
    "minimum": (lambda s, p: (p / s).minimum(2), lambda s, p: on(s > p / 2, lambda s: p / s, s, 2)),
    "relu": (lambda s, p: (p - s).relu() ** 2.5, lambda s, p: on(s < p, lambda t: t**2.5, p - s)),
}


@pytest.mark.parametrize(("features", "second"), [(3, True), (19, False)])
@pytest.mark.parametrize("name", UNSELECTED)
def test_what_is_not_selected_contributes_nothing(engine, name, features, second):
    check_kernel(*UNSELECTED[name], cloud(features), engine, second=second)


@pytest.mark.parametrize("features", [3, 19])
@pytest.mark.parametrize(("padding", "is_masked"), [(inf, False), (inf, True), (nan, True)])
def test_padded_points(engine, padding, is_masked, features):
    x, y, p = cloud(features)
    rows, columns = (torch.arange(ROWS) % 5 > 0) | (not is_masked), torch.arange(COLUMNS) % 7 > 0

    def lazy(x, y, p):
        i, j = rows.to(x.device)[:, None], columns.to(x.device)[:, None]
        kernel = (-Vi(x + torch.where(i, 0, padding)).sqdist(Vj(y + torch.where(j, 0, padding))) / Pm(p)).exp()
        return (kernel.where(Vi(i) & Vj(j), 0) if is_masked else kernel).sum(1, engine=engine.name)

    def dense(x, y, p):
        return ((-squares(x, y) / p).exp() * rows[:, None] * columns).sum(1, keepdim=True)

    check(lazy, dense, (x, y, p), engine, second=features == 3)


def test_a_long_formula_has_its_guards(engine):
    def kernel(s, p):
        for _ in range(90):
            s = s + s.sin() / 90
        return p * (s.log() - 3)

    lazy, dense = lambda s, p: kernel(s, p).where(s > 0, 0), lambda s, p: on(s > 0, lambda s: kernel(s, p), s)
    check_kernel(lazy, dense, (*cloud(3)[:2], torch.tensor([9.0])), engine)


def test_a_long_row_of_padded_points(engine):
    """The guarded pass starts anew in each run of columns, and in each part of them."""
    x, y = torch.randn(300, 3), torch.randn(5000, 3)
    padded = y.where(torch.rand(5000, 1) > 0.002, inf)
    ours, exact = leaves(x.to(engine.device), x.double())
    (-Vi(ours).sqdist(Vj(padded.to(engine.device))) / 40).exp().sum(1, engine=engine.name).sum().backward()
    (-squares(exact, y[padded[:, 0] < inf].double()) / 40).exp().sum().backward()
    assert_rows_match(ours.grad, exact.grad, 2e-4)


def test_the_temperature_of_a_softmin_with_empty_bins(engine):
    mass = torch.rand(COLUMNS) * (torch.arange(COLUMNS) % 4 > 0)

    def lazy(x, y, eps):
        scores = (Vj(mass.to(x.device)[:, None]).log() - Vi(x).sqdist(Vj(y))) / Pm(eps)
        return scores.logsumexp(1, engine=engine.name)

    def dense(x, y, eps):
        return ((mass[mass > 0].double().log() - squares(x, y[mass > 0])) / eps).logsumexp(1, keepdim=True)

    check(lazy, dense, cloud(19), engine, second=True)


@pytest.mark.parametrize("width", [2, 24])
def test_attention_over_keys_and_values_padded_with_nan(engine, width):
    (x, y, _), values, keep = cloud(19), torch.rand(COLUMNS, width), torch.arange(COLUMNS) % 7 > 0

    def lazy(x, y, v):
        mask = keep.to(x.device)[:, None]
        y, v = (tensor + torch.where(mask, 0, nan) for tensor in (y, v))
        return (Vi(x) | Vj(y)).where(Vj(mask), -inf).sumsoftmaxweight(Vj(v), 1, engine=engine.name)

    check(lazy, lambda x, y, v: (x @ y[keep].T).softmax(1) @ v[keep], (x, y, values), engine)


@pytest.mark.parametrize("width", [0, 2, 24])
def test_infinite_scores_share_their_row(engine, width):
    """As equal finite scores would, far above the others."""
    (x, y, _), values = cloud(19), 0.5 + torch.rand(COLUMNS, width or 1)
    top = torch.isin(torch.arange(COLUMNS), torch.tensor([3, 77, 140]))
    bias = torch.where(top, inf, 0)[:, None]
    scores, weights = leaves(bias.to(engine.device), values.to(engine.device))
    lazy = (Vi(x.to(engine.device)) | Vj(y.to(engine.device))) + Vj(scores)
    total = lazy.logsumexp(1, weight=Vj(weights) if width else None, engine=engine.name)
    assert (total == inf).all()
    shares = values.double() * top[:, None] if width else top[:, None].double()
    want = ROWS * (shares / shares.sum(0)).sum(1, keepdim=True)
    assert_rows_match(torch.autograd.grad(total.sum(), scores)[0], want, 1e-5)
    mean = lazy.sumsoftmaxweight(Vj(weights), 1, engine=engine.name)
    assert_rows_match(mean, values[top].mean(0).expand(ROWS, -1), 1e-5)


def test_one_singular_feature_spares_the_others(device):
    (u,) = leaves(torch.tensor([[1.0, 0.0]], device=device))
    (Vi(u).log()[0] + Vj(u.new_zeros(2, 1))).sum(1).backward()
    assert u.grad.tolist() == [[2, 0]]


def test_the_entropy_of_a_kernel_that_underflows(engine):
    x, y, p = cloud(3)
    y[::2] += 20
    y[1::2] += 2
    check_kernel(lambda s, p: (-s / p).exp().xlogx(), lambda s, p: -s / p * (-s / p).exp(), (x, y, p), engine)


QUOTIENTS = {
    "negative-power": (lambda s, p: p * s**-6, (1e-2, 30)),
    "written-out": (lambda s, p: p / (s * s * s) ** 2, (1e-2, 30)),
    "root-of-a-power": (lambda s, p: p * (s**3) ** -0.5, (1e-5,)),
    "coulomb": (lambda s, p: p * s**-0.5, (1e-15,)),
    "coulomb-as-a-quotient": (lambda s, p: p / s.sqrt(), (1e-15,)),
    "real-power": (lambda s, p: p * s**-1.5, (1e-8,)),
    "exponential": (lambda s, p: p / (-s).exp(), (5,)),
}


@pytest.mark.parametrize(("name", "scale"), [(name, scale) for name, row in QUOTIENTS.items() for scale in row[1]])
def test_nothing_overflows_that_the_derivative_does_not(engine, name, scale):
    x, y, p = torch.rand(ROWS, 5) / 9, torch.rand(COLUMNS, 5) / 9 + 0.6, torch.tensor([1.25])
    kernel, _ = QUOTIENTS[name]
    check_kernel(kernel, kernel, (x * scale, y * scale, p), engine)


def test_a_far_point_adds_nothing_to_a_negative_power(engine):
    x, y = torch.zeros(2, 1), torch.tensor([[1.0], [1e4], [1e15]])
    (moved,) = leaves(x.to(engine.device))
    (Vi(moved).sqdist(Vj(y.to(engine.device))) ** -6).sum(1, engine=engine.name).sum().backward()
    assert moved.grad.flatten().tolist() == pytest.approx([12, 12], rel=1e-5)


def at_zero(function, series):
    """The dense kernel, which at distance 0 is the first terms of its series in the squared distance."""
    return lambda s, p: on(s > 0, lambda s: function(s, p), s, series(s, p))


def matern32(s, p):
    r = (3 * s).sqrt() / p
    return (1 + r) * (-r).exp()


def matern52(s, p):
    """With two roots of multiples of one square, and that square by itself."""
    return (1 + (5 * s).sqrt() / p + s * (5 / 3) / p**2) * (-(5**0.5) * s.sqrt() / p).exp()


def wendland(s, p):
    r = s.sqrt() / (2 * p)
    return (1 - r).relu() ** 4 * (4 * r + 1)


def hyperbolic(s, p):
    return (-((1 + s).acosh() ** 2) / p).exp()


def spherical(s, p):
    return (-((1 - s / 16).acos() ** 2) / p).exp()


FLAT = {
    "power": (lambda s, p: p * s**0.75, None),
    "thin-plate": (lambda s, p: p * s.xlogx(), lambda s, p: p * s * s.log()),
    "umap": (lambda s, p: 1 / (1 + 1.6 * s ** (p * 0.7)), None),
}
CURVED = {
    "matern32": (matern32, lambda s, p: 1 - 1.5 * s / p**2),
    "matern52": (matern52, lambda s, p: 1 - 5 * s / (6 * p**2) + 25 * s**2 / (24 * p**4)),
    "gauss-of-a-norm": (
        lambda s, p: (-((s.sqrt() / p) ** 2)).exp(),
        lambda s, p: 1 - s / p**2 + s**2 / (2 * p**4),
    ),
    "wendland": (wendland, lambda s, p: 1 - 2.5 * s / p**2),
    "cube": (lambda s, p: p * s.sqrt() ** 3, lambda s, p: 0 * s),
    "real-power": (lambda s, p: p * s**1.25, lambda s, p: 0 * s),
    "hyperbolic": (hyperbolic, lambda s, p: 1 - 2 * s / p),
    "spherical": (spherical, lambda s, p: 1 - s / (8 * p)),
    # It has no derivative at 0, where the convention is 0 at every order.
    "laplace": (lambda s, p: (-s.sqrt() / p).exp(), lambda s, p: 1 + 0 * s),
}


@pytest.mark.parametrize("features", [3, 19])
@pytest.mark.parametrize("name", FLAT)
def test_kernels_that_are_flat_at_distance_zero(engine, name, features):
    lazy, dense = FLAT[name]
    value = float(name == "umap")
    check_kernel(lazy, at_zero(dense or lazy, lambda s, p: value + 0 * s), cloud(features), engine)


@pytest.mark.parametrize(("name", "features"), [*((name, 3) for name in CURVED), ("matern32", 19), ("laplace", 19)])
def test_curvature_at_distance_zero(engine, name, features):
    kernel, series = CURVED[name]
    check_kernel(kernel, at_zero(kernel, series), cloud(features), engine, second=True)


@pytest.mark.parametrize("name", ["matern52", "gauss-of-a-norm"])
def test_the_fourth_derivative_at_distance_zero(device, name):
    def fourth(function, x, y, p):
        (x,) = leaves(x)
        result = function(x, y, p)
        for direction in torch.tensor([[1, 2], [3, -1], [1, 1], [2, 0.5]]).to(x):
            result = torch.autograd.grad(result.sum(), x, create_graph=True)[0] * direction
        return result

    (kernel, series), tensors = CURVED[name], [tensor.double() for tensor in cloud(2)]
    got = fourth(lambda x, y, p: kernel(Vi(x).sqdist(Vj(y)), Pm(p)).sum(1), *(t.to(device) for t in tensors))
    assert_rows_match(got, fourth(lambda x, y, p: at_zero(kernel, series)(squares(x, y), p), *tensors), 1e-8)


@pytest.mark.parametrize("outer", [torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.parametrize("inner", [torch.func.jacrev, torch.func.jacfwd])
def test_curvature_in_each_order_of_modes(device, outer, inner):
    x = torch.tensor([[0.5, 2.0]], dtype=torch.float64, device=device)
    hessian = outer(inner(lambda moved: matern32(Vi(moved).sqdist(Vj(x)), 2.0).sum(1).sum()))(x)
    assert_rows_match(hessian.view(2, 2), -0.75 * torch.eye(2), 1e-12)


def test_a_symbolic_laplacian_at_distance_zero(device):
    x = torch.randn(4, 3, device=device)
    row = Vi(x)
    laplacian = matern32(row.sqdist(Vj(x)), 2.0).laplacian(row)
    for found in (
        laplacian.diagonal(),
        laplacian.min(1)[:, 0],
        torch.where(laplacian < -2.2, laplacian, 0).sum(1)[:, 0],
    ):
        assert found.tolist() == pytest.approx([-2.25] * 4, rel=1e-5)


@pytest.mark.parametrize(
    ("kernel", "curvature"),
    [
        (lambda u: ((1 + u.abs()) * (-u.abs()).exp()).prod(), -1),
        (lambda u: (-(u.abs().sin() ** 2).sum(-1)).exp(), -2),
        (lambda u: (u.abs() ** 3).sum(-1), 0),
        (lambda u: (-u.abs().sum(-1)).exp(), 0),  # by convention
        (lambda u: (u[0] + 1j * u[1]).abs() ** 2, 2),
    ],
)
def test_curvature_through_absolute_values(device, kernel, curvature):
    x = torch.tensor([[0.5, 2.0]], device=device)
    hessian = torch.autograd.functional.hessian(lambda moved: kernel(Vi(moved) - Vj(x)).sum(1).sum(), x)
    assert_rows_match(hessian.view(2, 2), curvature * torch.eye(2), 1e-6)


@pytest.mark.parametrize("zeros", range(5))
def test_a_product_with_zeros_has_every_derivative(device, zeros):
    y = torch.tensor([1.0] * zeros + [5, -2, 0.5], dtype=torch.float64)[:, None]
    ours, exact = leaves(torch.ones(1, 1, dtype=torch.float64, device=device), torch.ones(1, 1, dtype=torch.float64))
    got, want = (Vi(ours) - Vj(y.to(device))).prod(1), math.prod(exact - root for root in y)
    for _ in range(max(zeros, 2)):
        got, want = (torch.autograd.grad(f.sum(), x, create_graph=True)[0] for f, x in ((got, ours), (want, exact)))
        assert got.item() == pytest.approx(want.item(), rel=1e-10, abs=1e-12)


@pytest.mark.parametrize(
    "weights",
    [
        lambda n: (torch.arange(n) % 3 == 0).float()[:, None],
        lambda n: torch.eye(5)[torch.arange(n) % 5],
        lambda n: 10 ** torch.linspace(-30, 30, n)[:, None],
        lambda n: torch.tensor([1e-42, 1e-30, 3e38]).expand(n, -1),
    ],
    ids=["zeros", "one-hot", "1e-30-to-1e30", "the-ends-of-float32"],
)
def test_weighted_logsumexp_at_any_weights(engine, weights):
    (x, y, _), weights = cloud(19), weights(COLUMNS)
    bias = torch.linspace(100, -150, COLUMNS)[:, None] - 150 * (torch.arange(COLUMNS)[:, None] % 3 == 0)

    def lazy(x, y, bias):
        return ((Vi(x) | Vj(y)) + Vj(bias)).logsumexp(1, weight=Vj(weights.to(x.device)), engine=engine.name)

    def dense(x, y, bias):
        return ((x @ y.T)[..., None] + bias + weights.double().log()).logsumexp(1)

    got, want = (
        derivatives(f, t, False)
        for f, t in ((lazy, [t.to(engine.device) for t in (x, y, bias)]), (dense, [t.double() for t in (x, y, bias)]))
    )
    assert (got[0].cpu() - want[0]).abs().max() <= 3e-5
    for ours, exact in zip(got[1:], want[1:], strict=True):
        assert_rows_match(ours.flatten(), exact.flatten(), 2e-4)


def test_a_weight_of_zero_has_a_gradient(engine):
    (x, y, _), weights = cloud(19), torch.rand(COLUMNS, 2) * (torch.rand(COLUMNS, 2) < 0.5)
    check(
        lambda x, y, w: (Vi(x) | Vj(y)).logsumexp(1, weight=Vj(w), engine=engine.name),
        lambda x, y, w: ((x @ y.T).exp() @ w).log(),
        (x, y, weights),
        engine,
    )


def test_a_missing_neighbour_has_no_gradient(device):
    x, y = leaves(torch.tensor([[1.0]], device=device), torch.tensor([[1.0], [5.0]], device=device))
    blocks = torch.tensor([[0, 1], [1, 2]])
    ranges = blocks[:1], torch.tensor([1]), blocks[1:], blocks, torch.tensor([0, 1]), blocks[:1]
    Vi(x).sqdist(Vj(y)).log().Kmin(2, 1, ranges=ranges)[:, 0].backward()
    assert (x.grad.item(), y.grad.flatten().tolist()) == (-0.5, [0, 0.5])


@pytest.mark.parametrize("columns", [2, 300, 40_000])
@pytest.mark.parametrize("batches", [(), (2,)])
def test_many_rows_choose_few_columns(device, columns, batches):
    rows = 600_000 if columns == 2 else 3000
    x = torch.rand(*batches, rows, 1, 3, device=device)
    (y,) = leaves(1 + 9 * torch.rand(*batches, 1, columns, 3, device=device) ** 2)
    least, nearest = LazyTensor(x).sqdist(LazyTensor(y)).Kmin_argKmin(2, len(batches) + 1)
    first, second = (torch.autograd.grad(least.sum(), y, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    (exact,) = leaves(y.double().cpu())
    chosen = torch.take_along_dim(exact, nearest.cpu().flatten(-2)[..., None, :, None], -2)
    (chosen.view(*batches, rows, 2, 3) - x.cpu()).square().sum().backward()
    assert_rows_match(first, exact.grad, 2e-6)
