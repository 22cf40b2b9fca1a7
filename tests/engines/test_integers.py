"""Integers beyond 2²⁴, against Python's own integers."""

import operator
import random

import numpy as np
import pytest
import torch

import redux.numpy
from redux import Genred, LazyTensor, Vi, Vj, column_index, knn, row_index

from ..support.dense import assert_rows_match

CENTRES = {
    torch.int32: [2**24, 1_700_000_000, -(2**31) + 5000, 2**30],
    torch.int64: [0, 2**32, -(2**48), 1_700_000_000 * 10**9, 2**63 - 5000],
}


def near(centres, count, dtype, spread=40):
    """Around values where a digit carries, or floats are far apart."""
    return torch.tensor([[random.choice(centres) + random.randint(-spread, spread)] for _ in range(count)], dtype=dtype)


def table(function, a, b):
    rows = [[float(function(p, q)) for q in b.flatten().tolist()] for p in a.flatten().tolist()]
    return torch.tensor(rows, dtype=torch.float64)


@pytest.fixture(autouse=True)
def seeded_too():
    random.seed(0)


EXACT = {
    **{name: (getattr(operator, name),) * 2 for name in ("eq", "ne", "lt", "le", "sub")},
    "window": (lambda a, b: abs(a - b) <= 17,) * 2,
    "shifted": (lambda a, b: a + 25 < b,) * 2,
    "shifted-by-a-float": (lambda a, b: a < b + 2.5, lambda a, b: 2 * a < 2 * b + 5),
    "from-an-epoch": (lambda a, b: (a - 1_700_000_003) + 0 * b,) * 2,
    "from-a-float-epoch": (lambda a, b: (a - 1_700_000_003.25) + 0 * b, lambda a, b: (4 * a - 6_800_000_013) / 4),
    "an-identifier": (lambda a, b: (a == 1_700_000_003) + (b != 2**24 + 1),) * 2,
    "overlap": (lambda a, b: a.minimum(b + 9) - a.maximum(b), lambda a, b: min(a, b + 9) - max(a, b)),
    "remainder": (lambda a, b: a.mod(86_400) - b.mod(-7.0), lambda a, b: a % 86_400 - b % -7),
    "same-hour": (
        lambda a, b: (a / 3600).floor() == (b / 3600).floor(),
        lambda a, b: a // 3600 == b // 3600,
    ),
    "squares-past-int64": (lambda a, b: (a - b) ** 2 - 1 < 10**8,) * 2,
    "choice": (lambda a, b: a.where(a > b, b) - a, lambda a, b: max(a, b) - a),
}


@pytest.mark.parametrize("dtype", CENTRES)
@pytest.mark.parametrize("name", EXACT)
def test_comparisons_and_differences(device, name, dtype):
    (lazy, exact), (a, b) = EXACT[name], (near(CENTRES[dtype], count, dtype) for count in (40, 50))
    formula, want = lazy(Vi(a.to(device)), Vj(b.to(device))), table(exact, a, b)
    picked = (formula * column_index().one_hot(50)).sum(1)  # through a reduction, on the device's own engine
    for got in (formula.to_dense(), picked):
        is_held = want.abs() <= 2**22
        assert torch.equal(got.cpu().double()[is_held], want[is_held])
        assert_rows_match(got.reshape(-1, 1), want.reshape(-1, 1), 3e-7)


def random_formula(depth):
    """As a pair: for LazyTensors, and for Python's integers. No product leaves int64."""
    if depth == 0:
        number = random.choice([3, -2, 65_536, 2**24 + 1, -(2**33) - 1])
        return [random.choice([lambda a, b: a, lambda a, b: b, lambda a, b: a - b, lambda a, b: b + number])] * 2
    (f, g), (u, v), n = random_formula(depth - 1), random_formula(depth - 1), random.choice([2, 7, 1000, -3])
    return random.choice(
        [
            (lambda a, b: f(a, b) + u(a, b), lambda a, b: g(a, b) + v(a, b)),
            (lambda a, b: f(a, b) - u(a, b), lambda a, b: g(a, b) - v(a, b)),
            (lambda a, b: abs(f(a, b)) * n, lambda a, b: abs(g(a, b)) * n),
            (lambda a, b: f(a, b).mod(n * 100_003), lambda a, b: g(a, b) % (n * 100_003)),
            (lambda a, b: (f(a, b) / n).floor(), lambda a, b: g(a, b) // n),
            (lambda a, b: f(a, b).minimum(u(a, b)), lambda a, b: min(g(a, b), v(a, b))),
            (lambda a, b: f(a, b).where(u(a, b) < f(a, b), -b), lambda a, b: g(a, b) if v(a, b) < g(a, b) else -b),
        ]
    )


@pytest.mark.parametrize("seed", range(40))
def test_generated_formulas_are_exact_to_their_last_digit(seed):
    random.seed(seed)
    (lazy, exact), (a, b) = random_formula(2), (near([2**24, -(2**32), 2**40], n, torch.int64) for n in (9, 11))
    got = lazy(Vi(a), Vj(b)).mod(1009) + 0 * Vi(a) + 0 * Vj(b)
    assert torch.equal(got.to_dense().double(), table(lambda p, q: exact(p, q) % 1009, a, b))


def test_a_hash_wraps_as_in_pytorch(device):
    a, b = torch.randint(2**62, (2, 20, 1), device=device)
    got = (Vi(a) * 6_364_136_223_846_793_005 + Vj(b)).mod(1_000_003).min(1)
    assert torch.equal(got[:, 0].long(), ((a * 6_364_136_223_846_793_005 + b.T) % 1_000_003).amin(1))


def test_arithmetic_on_indices(device):
    zeros = torch.zeros(6000, 1, device=device)
    flat = row_index() * 6000 + column_index() + 0 * Vi(zeros) + 0 * Vj(zeros)
    assert (flat.mod(2).sum(1) == 3000).all()
    assert (flat == 35_999_997).sum(1)[:, 0].nonzero().tolist() == [[5999]]
    numbers = torch.arange(6000)
    got = (row_index() * column_index() + 0 * Vi(zeros) + 0 * Vj(zeros))[-3:, :].mod(7).sum(1)
    assert got[:, 0].tolist() == (numbers[-3:, None] * numbers % 7).sum(1).tolist()


def test_a_label_mask_on_every_engine(engine):
    x, y, labels = torch.randn(60, 19) / 4, torch.randn(70, 19) / 4, near([2**40, 2**24], 130, torch.int64, 2)
    a, b = labels.split([60, 70])
    lazy = [side(t.to(engine.device)) for side, t in zip((Vi, Vj) * 2, (x.requires_grad_(), y, a, b), strict=True)]
    got = ((-lazy[0].sqdist(lazy[1])).exp() * (lazy[2] == lazy[3])).sum(1, engine=engine.name)
    want = ((-(x.double()[:, None] - y).square().sum(-1)).exp() * (a == b.T)).sum(1, keepdim=True)
    assert_rows_match(got, want, 1e-5)
    assert_rows_match(*(torch.autograd.grad(each.sum(), x)[0] for each in (got, want)), 2e-4)


@pytest.mark.parametrize("rows", [100, 2**24 + 9])
def test_a_mask_leaves_the_formula_on_fp16_tensor_cores(rows):
    x, labels = torch.empty(rows, 64, device="meta"), torch.empty(rows, 1, dtype=torch.int64, device="meta")
    for mask in (Vi(labels) == Vj(labels), row_index() >= column_index()):
        explanation = (-Vi(x).sqdist(Vj(x))).exp().where(mask, 0).explain(gpu="sm_90")
        assert explanation.engine == "wgmma" and "three f16 products" in str(explanation)


@pytest.mark.parametrize("dtype", CENTRES)
@pytest.mark.parametrize(("metric", "features"), [("euclidean", 1), ("sqeuclidean", 19), ("manhattan", 19)])
def test_neighbours_of_large_integers(engine, metric, features, dtype):
    if metric == "manhattan" and engine.name in ("mma", "wmma", "wgmma"):
        pytest.skip("it holds no product")
    offsets = torch.randint(-300, 300, (400, features))
    points = (offsets + CENTRES[dtype][-1]).to(engine.device, dtype)
    found = knn(points[:50], points, 4, metric, engine=engine.name)
    gaps = (offsets[:50, None] - offsets).abs()
    distances, indices = (gaps.square() if metric == "sqeuclidean" else gaps).sum(-1).sort(stable=True)
    assert torch.equal(found.indices.cpu(), indices[:, :4])
    assert_rows_match(found.distances, distances[:, :4], 3e-7 if metric == "euclidean" else 0)


def test_a_sum_over_distances_of_large_integers(engine):
    offsets = torch.randint(-30, 30, (200, 19))
    points = (offsets + 2**48).to(engine.device)
    got = (-Vi(points).sqdist(Vj(points)) / 5000).exp().sum(1, engine=engine.name)
    assert_rows_match(got, (-(offsets[:, None] - offsets).square().sum(-1).double() / 5000).exp().sum(1, True), 1e-5)


def test_the_latest_earlier_event(device):
    times = (torch.randperm(50)[:, None] + 1_700_000_000).to(device)
    latest = Vj(times).where(Vj(times) < Vi(times), -torch.inf).argmax(1)
    assert ((times - times[latest[:, 0]] == 1) | (times == times.min())).all()


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64, np.int64])
def test_numpy_identifiers(dtype):
    ids = np.iinfo(dtype).max - np.array([[0], [1], [2], [1], [2**31]], dtype)
    assert (redux.numpy.Vi(ids) == redux.numpy.Vj(ids)).sum(1).ravel().tolist() == [1, 2, 1, 2, 1]
    assert (redux.numpy.Vi(ids) < redux.numpy.Vj(ids)).sum(1).ravel().tolist() == [0, 1, 3, 1, 4]


def test_a_remainder_of_uint64_is_refused():
    with pytest.raises(TypeError, match="uint64"):
        redux.numpy.Vi(np.array([[2**63 + 5]], np.uint64)).mod(7).sum(0)


def counts(ids):
    return (LazyTensor(ids[..., None, :]) == LazyTensor(ids[..., None, :, :])).sum(ids.dim() - 1)


@pytest.mark.parametrize(
    "run",
    [
        counts,
        lambda ids: counts(ids.T.contiguous().T),
        lambda ids: counts(torch.stack([ids, ids]))[1],
        lambda ids: torch.vmap(counts)(torch.stack([ids, ids]))[1],
        lambda ids: torch.compile(counts, fullgraph=True, backend="aot_eager", dynamic=True)(ids),
        lambda ids: (Vi(ids) == Vj(ids)).sum(1, memory=1e9),
        lambda ids: (Vi(0, 2) == Vj(0, 2)).sum(1)(ids),
        lambda ids: Genred("a == b", ["a = Vi(2)", "b = Vj(2)"], axis=1)(ids, ids),
    ],
    ids=["plain", "strided", "batches", "vmap", "compiled", "streamed", "deferred", "text"],
)
def test_every_way_in(device, run):
    ids = torch.tensor([[0, 5], [1, 5], [2, 6], [1, 7]], device=device) + 2**60
    assert run(ids).tolist() == [[1, 2], [2, 2], [1, 1], [2, 1]]


@pytest.mark.parametrize("modulus", [2 * torch.pi, -0.1, 1e-3, 3e20])
def test_the_remainder_of_a_float_is_exact(device, modulus):
    a = (torch.randn(500, 1) * 10 ** torch.linspace(-3, 30, 500)[:, None]).to(device)
    got = torch.remainder(Vi(a) + Vj(a.new_zeros(1, 1)), modulus).sum(1)
    assert_rows_match(got, a.double().cpu() % torch.tensor(modulus).double(), 1e-7)


def test_a_clamp_with_one_bound(device):
    a, b = (near([1_700_000_000], 9, torch.int64).to(device) for _ in range(2))

    def results(a, b):
        return [b.clamp(min=a) - b, b.clamp(max=1_700_000_003) - a, a.clamp(min=0) % 11 + (b - a)]

    for got, want in zip(results(Vi(a), Vj(b)), results(a, b.T), strict=True):
        assert got.sum(1).equal(want.sum(1, keepdim=True).float())


@pytest.mark.parametrize("features", [2, 7, 300])
def test_remainders_of_folds_and_matrix_products(device, features):
    x, y, matrix = (torch.randint(-(2**26), 2**26, (count, features)) for count in (5, 6, 3))
    rows, columns, weights = Vi(x.to(device)), Vj(y.to(device)), matrix.T.to(device)
    nearby = Vj((x + torch.randint(2, x.shape)).to(device))
    cases = [
        ((rows | columns) % 11, (x @ y.T)[..., None] % 11),
        ((rows @ weights + columns[0]) % 11, ((x @ matrix.T)[:, None] + y[:, :1]) % 11),
        ((rows.max(-1) - columns.min(-1)) % 11, (x.amax(1)[:, None] - y.amin(1))[..., None] % 11),
        ((rows - columns).abs().max(-1) % 11, (x[:, None] - y).abs().amax(2, keepdim=True) % 11),
        (rows.sum(-1) < nearby.sum(-1), (x.sum(1)[:, None] < nearby.variables[0].cpu().sum(1))[..., None]),
    ]
    for number, (formula, want) in enumerate(cases):
        assert formula.sum(1).cpu().equal(want.sum(1).float()), number
