"""Skipping changes no result: against the same call without it, and against dense float64."""

from functools import partial
from unittest import mock

import pytest
import torch

import redux
from redux import Genred, LazyTensor, Vi, Vj, cluster
from redux.runtime.cpu import ordering as cpu_ordering
from redux.runtime.cuda import skipping, sorting

from ..conftest import needs_gpu
from ..support import decaying
from ..support.contract import assert_holds
from ..support.decaying import DISTANCES, HOSTILE, SCORES, SUMS, gauss
from ..support.dense import Dense
from ..support.walking import always_walking

UNSKIPPED = {"cpu": {"engine": "simd", "skip": False}, "cuda": {"engine": "direct", "skip": False}}
ROWS, COLUMNS = 700, 6000


@pytest.fixture
def shares():
    with always_walking() as seen:
        yield seen


def data(device, *arguments, **options):
    return {name: tensor.to(device) for name, tensor in decaying.data(*arguments, **options).items()}


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def assert_same_but_for_rounding(got, want, magnitudes):
    """Both add the same terms in different orders, `direct` in runs of 512. What is not finite is equal."""
    is_finite = want.isfinite()
    assert_same(got[~is_finite], want[~is_finite])
    limits = torch.finfo(got.dtype)
    allowed = 64 * limits.eps * magnitudes.nan_to_num(torch.inf) + limits.tiny
    assert ((got - want).abs() <= allowed)[is_finite].all()


def check_sum(device, formula, tensors):
    term = decaying.build(formula, LazyTensor, tensors)
    assert_same_but_for_rounding(term.sum(1), term.sum(1, **UNSKIPPED[device]), term.abs().sum(1, **UNSKIPPED[device]))


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.quick] * (n in ("gauss", "wide"))) for n in SUMS])
def test_sums_on_hostile_data(device, shares, name):
    for kind in HOSTILE:
        check_sum(device, SUMS[name], data(device, ROWS, COLUMNS, kind=kind))
    assert len(shares) == len(HOSTILE) and shares[0] < 0.7


@pytest.mark.parametrize("name", SUMS)
def test_sums_against_float64(device, shares, name):
    formula, tensors = SUMS[name], data(device, 300, 3000)
    given = [tensors[each] for each in decaying.arguments(formula)]
    got = formula(*map(LazyTensor, given)).sum(1)
    assert_holds([got], lambda *leaves: [formula(*map(Dense, leaves)).sum(1)], given)
    assert shares


@pytest.mark.parametrize("seed", range(10))
def test_generated_sums(device, shares, seed):
    for kind in ("ordinary", "far-rows", "any-weights", "infinite-points", "nan-weights"):
        check_sum(device, decaying.generated(seed), data(device, ROWS, COLUMNS, kind=kind))
    assert len(shares) == 5


@pytest.mark.parametrize("features", [1, 3, 5, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_any_features_and_sizes(device, shares, features, dtype):
    for rows, columns in [(2, 2), (33, 31), (31, 33), (100, 65), (3, 33_000), (1025, 1057)]:
        tensors = data(device, rows, columns, features, dtype)
        tensors |= {name: 3 * tensors[name] for name in "xy"}
        check_sum(device, SUMS["gauss"], tensors)
        square = decaying.build(DISTANCES["euclidean"], LazyTensor, tensors)
        assert_same(square.Kmin_argKmin(5, 1), square.Kmin_argKmin(5, 1, **UNSKIPPED[device]))
    assert len(shares) == 12


def test_many_small_terms_that_add_up_are_kept(device, shares):
    y, b = torch.full((2**16 + 1, 1), 5.0, device=device), torch.ones(2**16 + 1, 1, device=device)
    y[0] = 0
    total = gauss(Vi(torch.zeros(1, 1, device=device)), Vj(y)) @ b
    assert shares and total.item() == pytest.approx(1 + 2**16 * torch.tensor(-25.0).exp().item(), abs=2**-23)


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.quick] * (n == "sinkhorn")) for n in SCORES])
def test_softmins_on_hostile_data(device, shares, name):
    for kind in HOSTILE:
        score = decaying.build(SCORES[name], LazyTensor, data(device, ROWS, COLUMNS, kind=kind))
        want = score.logsumexp(1, **UNSKIPPED[device])
        assert_same_but_for_rounding(score.logsumexp(1), want, want.abs() / 16 + 1)
    assert len(shares) == len(HOSTILE) and shares[0] < 0.7


@pytest.mark.parametrize("kind", ["ordinary", "any-weights", "sparse-weights", "steep-potential"])
def test_each_entry_of_a_weighted_softmax(device, shares, kind):
    tensors = data(device, ROWS, COLUMNS, kind=kind)
    score, weight = decaying.build(SCORES["potential"], LazyTensor, tensors), LazyTensor(tensors["w"][..., :3].abs())
    for reduce, floor in (
        (partial(score.sumsoftmaxweight, weight, 1), 0),
        (partial(score.logsumexp, 1, weight=weight), 1),
    ):
        want = reduce(**UNSKIPPED[device])
        assert_same_but_for_rounding(reduce(), want, want.abs() + floor)
    assert len(shares) == 2


@pytest.mark.parametrize(
    ("reduction", "name", "orders"),
    [
        pytest.param("sum", "gauss", 2, marks=pytest.mark.quick),
        *(("sum", name, 1) for name in ("matern", "point-bandwidths", "feature-bandwidths", "periodic", "wide")),
        ("logsumexp", "sinkhorn", 1),
    ],
)
def test_derivatives_against_float64(device, shares, reduction, name, orders):
    formula = (SUMS if reduction == "sum" else SCORES)[name]
    tensors, probes = data(device, 600, 2500), {}
    leaves = [tensors[each].requires_grad_() for each in decaying.arguments(formula)]

    def results(wrap, *given):
        found = last = [getattr(formula(*map(wrap, given)), reduction)(1)]
        for order in range(orders):
            weights = [probes.setdefault((order, n), torch.randn(r.shape).to(device)) for n, r in enumerate(last)]
            loss = sum((r * weight).sum() for r, weight in zip(last, weights, strict=True))
            last = torch.autograd.grad(loss, given, create_graph=True)
            found = [*found, *last]
        return found

    assert_holds(results(LazyTensor, *leaves), partial(results, Dense), leaves, orders * len(leaves))
    assert len(shares) >= 3 * orders and max(shares) < 1  # the result, and the gradients over either axis


@pytest.mark.parametrize(("reduction", "name"), [("sum", "screened-coulomb"), ("logsumexp", "potential")])
def test_gradients_keep_their_guards(device, shares, reduction, name):
    formula = (SUMS if reduction == "sum" else SCORES)[name]
    for kind in ("lattice", "empty-bins", "infinite-points", "nan-row", "nan-column", "infinite-weights"):
        tensors, cotangent = data(device, ROWS, 3000, kind=kind), torch.randn(ROWS, 1).relu().to(device)
        leaves = [tensors[each].requires_grad_() for each in "xy"]
        reduce = getattr(decaying.build(formula, LazyTensor, tensors), reduction)
        found = (torch.autograd.grad(reduce(1, **options), leaves, cotangent) for options in ({}, UNSKIPPED[device]))
        for got, want in zip(*found, strict=True):
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert len(shares) == 18


@pytest.mark.parametrize("eps", [1e-4, 1e-9])
def test_the_weights_of_huge_scores_add_up_to_one(device, shares, eps):
    tensors = data(device, ROWS, COLUMNS, kind="far-rows")
    g = tensors["g"].requires_grad_()
    softmin = eps * ((LazyTensor(g) - LazyTensor(tensors["x"]).sqdist(LazyTensor(tensors["y"]))) / eps).logsumexp(1)
    assert torch.autograd.grad(softmin.sum(), g)[0].sum().item() == pytest.approx(ROWS, rel=1e-5)
    assert len(shares) == 2


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.quick] * (n == "euclidean")) for n in DISTANCES])
def test_neighbours_are_the_same_with_their_ties(device, shares, name):
    for kind in HOSTILE:
        distance = decaying.build(DISTANCES[name], LazyTensor, data(device, ROWS, COLUMNS, kind=kind))
        for search in (distance.min_argmin, *(partial(distance.Kmin_argKmin, k) for k in (7, 160))):
            assert_same(search(1), search(1, **UNSKIPPED[device]))
    assert len(shares) == 3 * len(HOSTILE) and max(shares[:3]) < 0.7


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_knn_against_float64(device, shares, metric):
    points = torch.randn(4000, 3, dtype=torch.float64, device=device)
    compared = torch.nn.functional.normalize(points) if metric == "cosine" else points
    dense = torch.cdist(compared, compared, 1 if metric == "manhattan" else 2, "donot_use_mm_for_euclid_dist")
    want = dense.fill_diagonal_(torch.inf).topk(128, largest=False).indices
    assert torch.equal(redux.knn(points, points, 128, metric, exclude_self=True).indices, want)
    assert len(shares) == 1


@pytest.mark.parametrize("shared", ["", "x", "y"])
def test_batches(device, shares, shared):
    parts = [data(device, 300, 2100) for _ in range(3)]
    tensors = {name: torch.stack([part[name] for part in parts[: 1 if name == shared else 3]]) for name in "xyb"}
    x, y, b = (LazyTensor(tensors[name]) for name in "xyb")
    want = (gauss(Dense(tensors["x"]), Dense(tensors["y"])) * Dense(tensors["b"]).abs()).sum(2)
    torch.testing.assert_close((gauss(x, y) * b.abs()).sum(2).double(), want, rtol=2e-5, atol=0)
    assert_same(x.sqdist(y).Kmin_argKmin(9, 2), x.sqdist(y).Kmin_argKmin(9, 2, **UNSKIPPED[device]))
    assert len(shares) == 2


@pytest.mark.parametrize("blocks", [1, 7, 90])
def test_within_ranges(device, shares, blocks):
    tensors = data(device, 900, COLUMNS)
    labels = [torch.randint(blocks, (count,)).sort().values for count in (900, COLUMNS)]
    keep = (torch.rand(blocks, blocks) < 0.4) | torch.eye(blocks, dtype=torch.bool)
    keep[1:2] = False
    ends = [torch.searchsorted(each, torch.arange(blocks + 1)).unfold(0, 2, 1) for each in labels]
    ranges, is_kept = cluster.from_matrix(*ends, keep), keep[labels[0]][:, labels[1], None].to(device)
    square = decaying.build(DISTANCES["euclidean"], LazyTensor, tensors)
    dense = decaying.build(DISTANCES["euclidean"], Dense, tensors).array.where(is_kept, torch.inf)
    for axis in (0, 1):
        got = (-square).logsumexp(axis, ranges=ranges)
        torch.testing.assert_close(got.double(), (-dense).logsumexp(axis), rtol=1e-6, atol=2e-6)
        search = partial(square.Kmin_argKmin, 40, axis, ranges=ranges)
        assert_same(search(), search(**UNSKIPPED[device]))
    assert len(shares) == 4


def test_formula_text_streaming_and_equal_bits(device, shares):
    x, y, b = (tensor.flatten(0, 1) for tensor in map(data(device, 3000, COLUMNS).get, "xyb"))
    routine = Genred("Exp(-SqDist(x, y)) * b", ["x = Vi(2)", "y = Vj(2)", "b = Vj(1)"], axis=1)
    first = routine(x, y, b.abs())
    assert_same(routine(x.clone(), y.clone(), b.abs()), first)
    assert len(shares) == 2
    memory = 2**20 + 2**23 * x.is_cuda  # a GPU's allocator may round that much
    torch.testing.assert_close(routine(x, y, b.abs(), memory=memory), first, rtol=2e-6, atol=0)
    assert len(shares) > 3


def test_a_solve_orders_once(device, shares):
    x, b = 20 * torch.rand(1500, 2, device=device), torch.randn(1500, 1, device=device)
    ordering = (sorting, "sort") if device == "cuda" else (cpu_ordering, "order")
    with mock.patch.object(*ordering, wraps=getattr(*ordering)) as sort:
        got = gauss(Vi(x), Vj(x)).solve(b, alpha=1.0)
    matrix = gauss(Dense(x[:, None]), Dense(x[None])).array[..., 0] + torch.eye(1500, device=device)
    torch.testing.assert_close(got.double(), torch.linalg.solve(matrix, b.double()), rtol=0, atol=1e-4)
    assert sort.call_count == 1 < len(shares)


# From here on, the calls decide by themselves.


def plane(side, count=150_000, device="cuda"):
    return side * torch.rand(count, 2, device=device)


def assert_rows_are_right(got, x, b):
    want = gauss(Dense(x[::1500, None]), Dense(x[None])).array[..., 0] @ b.double()
    torch.testing.assert_close(got[::1500].double(), want, rtol=2e-5, atol=0)


@needs_gpu
@pytest.mark.parametrize("width", [1, 32])
@pytest.mark.quick
def test_a_captured_sum_decides_at_each_replay(width):
    x, b = plane(100), torch.rand(150_000, width, device="cuda")
    kernel, captured = gauss(Vi(x), Vj(x)), torch.cuda.CUDAGraph()
    kernel @ b
    with torch.cuda.graph(captured):
        got = kernel @ b
    for side, skips in [(300, True), (2, False), (100, True)]:
        x.copy_(plane(side))
        captured.replay()
        assert_rows_are_right(got, x, b)
        share = (kernel * Vj(b)).explain().visited_share
        assert share < 0.1 if skips else share == 1


@needs_gpu
def test_a_sum_compiles_and_never_waits():
    x, b = plane(100), torch.rand(150_000, 1, device="cuda")
    product = torch.compile(lambda x, b, skip: gauss(Vi(x), Vj(x)).__matmul__(b, skip=skip), backend="aot_eager")
    for skip in (True, False):
        product(x, b, skip)
        with mock.patch.object(skipping.Attempt, "walk", autospec=True, side_effect=skipping.Attempt.walk) as walk:
            torch.cuda.set_sync_debug_mode("error")
            try:
                got = product(x, b, skip)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert_rows_are_right(got, x, b)
        assert walk.called == skip


@pytest.mark.parametrize("gains", [True, False])
def test_a_search_visits_every_pair_if_no_box_can_be_ruled_out(device, gains):
    x = plane(1, 100_000 if device == "cuda" else 20_000, device)
    score = Vi(x).sqdist(Vj(x)) + (0 if gains else Vj(torch.rand_like(x[:, :1]) * 1e6) * Vi(x)[0].sin())
    assert_same(score.Kmin_argKmin(4, 1), score.Kmin_argKmin(4, 1, **UNSKIPPED[device]))
    assert (score.explain("Kmin", K=4, backend="auto" if x.is_cuda else "CPU").visited_share < 0.1) == gains


@pytest.mark.parametrize("side", [100, 2])
@pytest.mark.parametrize("count", [9000, 20_000])
def test_a_sum_on_a_cpu_decides_by_its_data(side, count):
    """A sample of the terms spares the wide kernel its ordering."""
    x, b = plane(side, count, "cpu"), torch.rand(count, 1)
    with mock.patch.object(cpu_ordering, "order", wraps=cpu_ordering.order) as order:
        assert_rows_are_right(gauss(Vi(x), Vj(x)) @ b, x, b)
    assert order.called == (side == 100)
    for formula, reduction in [(gauss(Vi(x), Vj(x)) * Vj(b), "sum"), (Vj(b) - Vi(x).sqdist(Vj(x)), "logsumexp")]:
        share = formula.explain(reduction, backend="CPU").visited_share
        assert share < 0.15 if side == 100 else share == 1
