"""The smallest values: any K, hostile data, integer data, and the bounds that the filters rely on."""

import pytest
import torch

import redux
from redux import LazyTensor, Vi, Vj
from redux.codegen.cuda import shapes
from redux.runtime import dispatch
from redux.runtime.cuda import compiler, kernels, levels, search

from ..conftest import TENSOR_ENGINE, TENSOR_ENGINES, needs_gpu
from ..support.dense import Dense, assert_matches
from ..support.table import FORMULAS, data, lazy

filtering = pytest.mark.parametrize("name", ["auto", "fma", *TENSOR_ENGINES])
D = 40

SCORES = {
    "sqdist": lambda x, y: x.sqdist(y),
    "slice": lambda x, y: ((x - y) ** 2)[3:20].sum(-1),
    "farthest": lambda x, y: -x.sqdist(y).sqrt(),
    "dot": lambda x, y: -(x | y),
    "cosine": lambda x, y: 1 - (x | y) / (x.norm2() * y.norm2()),
    "hyperbolic": lambda x, y: x.sqdist(y) / (x[0] * (y[0].abs() + 1)),
    "plateau": lambda x, y: -(-x.sqdist(y) * 3.0).exp(),
}

HOSTILE = {
    "noise": lambda z: z,
    "sorted": lambda z: torch.outer(torch.linspace(90, 0, len(z)), z[0]) + 0.01 * z,
    "all-equal": lambda z: z[:1].expand_as(z),
    "duplicates": lambda z: z[torch.randint(4, (len(z),))],
    "some-duplicates": lambda z: torch.where(torch.rand(len(z), 1) < 0.2, z[0], z),
    "far-clusters": lambda z: z + 300 * z[:7][torch.arange(len(z)) % 7],
    "near-clusters": lambda z: z + 12 * z[:3][torch.arange(len(z)) % 3],
    "outlier": lambda z: z.index_fill(0, torch.tensor(7), 1e7),
    "grid": lambda z: z.round().clamp(-1, 1),
    "not-finite": lambda z: z.index_fill(0, torch.tensor([3, 900]), torch.nan).index_fill(
        0, torch.tensor(5), torch.inf
    ),
    "worst-rounding": lambda z: 1 + 2**-11 - 2**-15 * z.abs(),  # fp16 takes nearly half a unit from every feature
    "underflow": lambda z: 1e-22 * z,
    "overflow": lambda z: 2e18 * z,
}


def assert_same(got, want):
    for one, wanted in zip(got, want, strict=True):
        torch.testing.assert_close(one.cpu(), wanted.cpu(), rtol=0, atol=0, equal_nan=True, check_dtype=False)


def whole_numbers(rows, columns, features, dtype=torch.float32):
    """Their squared distances are exact in any order, and have many ties."""
    x, y = torch.randint(8, (rows, features)).double(), torch.randint(8, (columns, features)).double()
    return x.to(dtype), y.to(dtype), x.square().sum(1, keepdim=True) - 2 * x @ y.T + y.square().sum(1)


@needs_gpu
@filtering
@pytest.mark.parametrize("score", SCORES)
def test_hostile_data_gives_the_direct_engines_bits(name, score):
    for reshape in HOSTILE.values():
        points = reshape(torch.randn(9000, D)).cuda()
        f = SCORES[score](Vi(points[:700]), Vj(points))
        for call in (f.Kmin_argKmin, lambda _, axis, f=f, **options: f.min_argmin(axis, **options)):
            assert_same(call(10, 1, engine=name), call(10, 1, engine="direct"))


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("cloud", HOSTILE)
@pytest.mark.parametrize(("name", "rows", "features"), [("torch", 20, D), ("auto", 520, 50)])
def test_hostile_data_loses_nothing_to_a_cpus_bounds(score, cloud, name, rows, features):
    """Where K is the number of columns, every pair is evaluated. `simd` filters only larger problems."""
    points = HOSTILE[cloud](torch.randn(1100, features))
    f = SCORES[score](Vi(points[:rows]), Vj(points))
    want = [tensor[:, :6] for tensor in f.Kmin_argKmin(1100, 1, engine=name)]
    for precision in ("accurate", "fast"):
        assert_same(f.Kmin_argKmin(6, 1, precision=precision, engine=name), want)
    assert_same(f.topk(3, 1, engine=name), [tensor[:, :3] for tensor in f.topk(1100, 1, engine=name)])


@needs_gpu
@pytest.mark.parametrize("formula", FORMULAS)
def test_the_table_gives_the_direct_engines_bits(formula):
    f = lazy(FORMULAS[formula], {name: tensor.detach() for name, tensor in data(1500, 6000, 19).items()}, "cuda")
    assert_same(f.Kmin_argKmin(5, 1), f.Kmin_argKmin(5, 1, engine="direct"))


@pytest.mark.parametrize("k", [1, 2, 33, 100, 257, 2048, 5000, 12_000])
@pytest.mark.quick
def test_any_k_with_ties(engine, k):
    x, y, exact = whole_numbers(5 if k > 257 else 150, 21_000, D)
    got = Vi(x.to(engine.device)).sqdist(Vj(y.to(engine.device))).Kmin_argKmin(k, 1, engine=engine.name)
    assert_same(got, [tensor[:, :k] for tensor in exact.sort(stable=True)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("rows", "features"), [(1, 3), (1, 37), (2, 64), (2, 10), (5, 37)])
def test_few_queries_against_many_points(device, rows, features, dtype):
    x, y, exact = whole_numbers(rows, 150_000, features, dtype)
    for k in (1, 10, 2048):
        got = Vi(x.to(device)).sqdist(Vj(y.to(device))).Kmin_argKmin(k, 1)
        assert_same(got, [tensor[:, :k] for tensor in exact.sort(stable=True)])


@pytest.mark.parametrize("seed", range(6))
def test_random_sizes_and_batches(engine, seed):
    """Every column lies in exactly one level, whatever the remainders; and some rows of some batches are undecided."""
    torch.manual_seed(seed)
    rows, columns, k = (int(torch.randint(2, most, ())) for most in (300, 6000, 40))
    x, y = torch.randint(5, (2, 1, rows, 1, D)).float(), torch.randint(5, (3, 1, columns, D)).float()
    x[0, :, ::9] = y[1, :, ::2] = 1000
    square = LazyTensor(x.to(engine.device)).sqdist(y.to(engine.device))
    exact = torch.cdist(x[..., 0, :].double(), y[:, 0].double()).square().round()
    near = exact.sort(stable=True)
    for count in (1, min(k, columns)):
        values, indices = square.Kmin_argKmin(count, 3, engine=engine.name)
        is_exact = near.values[..., count - 1] < 2**24
        assert_same((values[is_exact], indices[is_exact]), [tensor[is_exact][:, :count] for tensor in near])


@pytest.mark.parametrize("name", ["torch", "simd"])
def test_the_first_of_many_equal_columns_win(name):
    x, y = torch.randint(9, (50, 1, D)).float(), torch.randint(9, (2, 1, 3, D)).float().repeat(1, 1, 1000, 1)
    assert_same(LazyTensor(x).sqdist(y).Kmin_argKmin(5, 2, engine=name), Dense(x).sqdist(y).Kmin_argKmin(5, 2))


def test_the_nearest_column_is_past_2_to_the_24(device):
    y = torch.ones(2**24 + 2, 1, device=device)
    y[-1] = 0
    assert Vi(y.new_zeros(3, 1)).sqdist(Vj(y)).argKmin(2, 1).tolist() == [[2**24 + 1, 0]] * 3


def extreme_bytes(dtype, points, features):
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    values = torch.randint(low, high + 1, (points, features))
    values[0], values[1], values[2:40, 1:] = low, high, high
    return values.to(dtype)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8], ids=str)
@pytest.mark.parametrize("features", [20, 256, 1000])
@pytest.mark.quick
def test_bytes_have_exact_distances(engine, dtype, features):
    x, y = extreme_bytes(dtype, 70, features), extreme_bytes(dtype, 3000, features)
    a, b = Vi(x.to(engine.device)), Vj(y.to(engine.device))
    dots = x.double() @ y.double().T
    squares = x.double().square().sum(1, keepdim=True) - 2 * dots + y.double().square().sum(1)
    for f, exact in ((a.sqdist(b), squares), (a | b, dots)):
        for k, largest in ((1, False), (50, False), (50, True)):
            got = f.topk(k, 1, largest, engine=engine.name)
            assert got.values.dtype == (torch.float32 if features <= 256 else torch.float64)
            assert_same(got, [tensor[:, :k] for tensor in exact.sort(stable=True, descending=largest)])


@pytest.mark.parametrize("dtypes", [(torch.uint8, torch.int8), (torch.uint8, torch.uint8)], ids=str)
def test_bytes_beyond_the_integer_instructions(device, dtypes):
    features = 40 if dtypes[0] != dtypes[1] else 34_000  # whose products pass 2^31
    x, y = (extreme_bytes(dtype, 90, features) for dtype in dtypes)
    exact = torch.cdist(x.double(), y.double()).square().round().sort(stable=True)
    assert_same(redux.knn(x.to(device), y.to(device), 5, "sqeuclidean"), [tensor[:, :5] for tensor in exact])


@pytest.mark.parametrize(
    "hamming",
    [lambda x, y: (x != y).sum(-1), lambda x, y: (x - y).abs().sum(-1), lambda x, y: x.ndim - (x == y).sum(-1)],
    ids=["different", "manhattan", "same"],
)
def test_hamming_distances_of_bits(engine, hamming):
    x, y = extreme_bytes(torch.bool, 70, 300), extreme_bytes(torch.bool, 3000, 300)
    got = hamming(Vi(x.to(engine.device)), Vj(y.to(engine.device))).Kmin_argKmin(20, 1, engine=engine.name)
    assert_same(got, [tensor[:, :20] for tensor in (x[:, None] != y).sum(-1).sort(stable=True)])


def test_bytes_under_a_formula_that_is_no_plain_product(device):
    x, y = extreme_bytes(torch.uint8, 50, D), extreme_bytes(torch.uint8, 900, D)
    for build in (
        lambda x, y: (x | y).sum(-1),
        lambda x, y: ((x - y) ** 2 * x).sum(-1) / 4096,
        lambda x, y: x[0] - y[1],
    ):
        got = build(Vi(x.to(device)), Vj(y.to(device))).Kmin(4, 1)
        assert_matches(got, build(Dense(x[:, None]), Dense(y[None])).Kmin(4, 1), 1e-6)


def test_the_chamfer_loss_has_the_dense_gradient(engine):
    x, y = torch.randn(300, 1, D, requires_grad=True), torch.randn(1, 500, D, requires_grad=True)

    def gradients(square, **options):
        return torch.autograd.grad(square.min(1, **options).mean() + square.max(0, **options).mean(), (x, y))

    got = gradients(LazyTensor(x.to(engine.device)).sqdist(y.to(engine.device)), engine=engine.name)
    assert_matches(got, tuple(gradient.double() for gradient in gradients(Dense(x).sqdist(Dense(y)))), 1e-5)


def test_a_gradient_visits_only_the_selected_pairs(monkeypatch):
    x, y = torch.randn(50, 8, requires_grad=True), torch.randn(900, 8, requires_grad=True)
    values, pairs, run = Vi(x).sqdist(Vj(y)).Kmin(3, 1), [], dispatch.run
    monkeypatch.setattr(dispatch, "run", lambda r, p, o: pairs.append(p.rows * p.columns) or run(r, p, o))
    values.sum().backward()
    assert set(pairs) == {50 * 3}


@pytest.fixture
def rungs(monkeypatch):
    """The filters that a search takes, with their rows."""
    taken, step = [], search._search

    def spy(reduction, cascade, problem, *others):
        taken.extend(
            (name, plan.precision.format, plan.precision.planes, problem.rows) for name, plan, *_ in cascade[:1]
        )
        return step(reduction, cascade, problem, *others)

    monkeypatch.setattr(search, "_search", spy)
    return taken


@needs_gpu
@pytest.mark.parametrize("score", ["sqdist", "farthest", "dot", "cosine"])
def test_one_product_settles_noise(rungs, score):
    x, y = torch.randn(2, 20_000, D, device="cuda")
    SCORES[score](Vi(x), Vj(y)).argKmin(10, 1)
    assert rungs == [(TENSOR_ENGINE, "f16", 1, 20_000)]


@needs_gpu
@pytest.mark.quick
def test_only_undecided_rows_go_down_the_cascade(rungs):
    points = torch.randn(20_000, D, device="cuda")
    points[:4096] += 1000
    Vi(points).sqdist(Vj(points)).argKmin(10, 1)
    assert rungs == [(TENSOR_ENGINE, "f16", 1, 20_000), (TENSOR_ENGINE, "f16", 2, 4096), ("fma", "float", 1, 4096)]


@needs_gpu
@pytest.mark.parametrize("tied_rows", [0, 700, 20_000])
@pytest.mark.parametrize("copies", [2, 400])
def test_many_rows_against_few_centres(tied_rows, copies):
    """Near ties get a second look, which too many rows or too many equal centres outgrow."""
    x, y = torch.randn(150_000, D, device="cuda"), torch.randn(1500, D, device="cuda")
    y[:copies] = y[0].clone()
    x[1 : 1 + tied_rows] = y[0] + 0.1 * x[1 : 1 + tied_rows]
    square = Vi(x).sqdist(Vj(y))
    assert_same(square.min_argmin(1), square.min_argmin(1, engine="direct"))


@needs_gpu
@pytest.mark.parametrize(("dtype", "form"), [(torch.uint8, "u8"), (torch.int8, "s8"), (torch.bool, "u8")], ids=str)
def test_bytes_take_the_integer_tensor_cores(rungs, dtype, form):
    points = extreme_bytes(dtype, 5000, 256).cuda()
    redux.knn(points, points, 10, "hamming" if dtype == torch.bool else "euclidean")
    assert rungs == [(TENSOR_ENGINE, form, 1, 5000)]


@needs_gpu
def test_a_new_k_compiles_nothing(monkeypatch):
    x, y, exact = whole_numbers(2000, 9000, D)
    square = Vi(x.cuda()).sqdist(Vj(y.cuda()))
    square.argKmin(2, 1)
    monkeypatch.delattr(compiler, "cubin")
    assert_same([square.argKmin(2048, 1)], [exact.sort(stable=True).indices[:, :2048]])


@needs_gpu
@pytest.mark.parametrize("name", ["fma", *TENSOR_ENGINES])
@pytest.mark.parametrize(("features", "k"), [(3, 7), (147, 7), (147, 1)])
@pytest.mark.parametrize("share", range(3))
def test_every_tile_shape_of_a_filter(monkeypatch, name, features, k, share):
    x, y, exact = whole_numbers(700, 2500, features)
    square, choose, counts = Vi(x.cuda()).sqdist(Vj(y.cuda())), shapes.choose, [share + 1]
    for module in (search, levels):
        monkeypatch.setattr(module, "kernels", kernels.kernels.__wrapped__)

    def nth(*arguments):
        if counts[1:]:
            return choose(*arguments)
        fitting = shapes.candidates(*arguments)
        counts.append(len(fitting))
        return fitting[number % len(fitting)]

    monkeypatch.setattr(shapes, "choose", nth)
    number = share
    while number < counts[-1]:
        del counts[1:]
        assert_same(square.Kmin_argKmin(k, 1, engine=name), [tensor[:, :k] for tensor in exact.sort(stable=True)])
        number += 3
