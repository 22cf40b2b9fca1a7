"""Cells change no result: against dense float64, and against every pair as written."""

import random
from functools import partial
from unittest import mock

import pytest
import torch

import redux
from redux import LazyTensor, Vi, Vj
from redux.runtime.cuda import cell_sums, cells, division, search

from ..conftest import TENSOR_ENGINES, Engine, needs_gpu
from ..support import decaying
from ..support.clouds import CLOUDS
from ..support.contract import assert_holds
from ..support.decaying import DISTANCES, HOSTILE, SCORES, SUMS, clusters, gauss, sheet
from ..support.dense import Dense
from ..support.dividing import dividing
from . import test_rows
from .test_skipping import assert_same

pytestmark = needs_gpu

AS_WRITTEN = {"engine": "direct", "skip": False}
ROWS, COLUMNS = 400, 3000


@pytest.fixture(params=TENSOR_ENGINES)
def tensor_engine(request):
    return request.param


@pytest.fixture
def shares():
    with dividing() as seen:
        yield seen


def data(*arguments, **options):
    return {name: tensor.cuda() for name, tensor in sheet(*arguments, **options).items()}


def assert_near(got, want, magnitudes, share=0):
    """Each entry keeps the contract beside its terms' magnitudes, and what is not finite is equal."""
    is_finite = want.isfinite()
    assert_same(got[~is_finite], want[~is_finite])
    tolerance = max(2e-5 if got.dtype == torch.float32 else 2e-12, share)
    excess = ((got - want).abs() / (tolerance * magnitudes.nan_to_num(torch.inf) + 1e-30))[is_finite]
    assert (excess <= 1).all(), f"an entry is off by {excess.max():.1f} times its tolerance"


def check_sum(engine, formula, tensors):
    """An entry may also be off by ten times the worst of the formula as written, whose own terms may cancel."""
    term = decaying.build(formula, LazyTensor, tensors)
    precise = decaying.build(formula, LazyTensor, {name: tensor.double() for name, tensor in tensors.items()})
    want, magnitudes = term.sum(1, **AS_WRITTEN), term.abs().sum(1, **AS_WRITTEN)
    if formula is SUMS["forces"]:  # a difference of points counts as one vector
        magnitudes = magnitudes.double().norm(dim=-1, keepdim=True)
    own_errors = ((want - precise.sum(1, **AS_WRITTEN)) / (magnitudes + 1e-25)).nan_to_num(0, 0, 0).abs()
    is_smooth = formula is not SUMS["count"]
    assert_near(term.sum(1, engine=engine), want, magnitudes, 10 * own_errors.max().item() * is_smooth)


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=pytest.mark.quick) for name in ("gauss", "wide")),
        *(
            "matern",
            "bump",
            "count",
            "sigmoid",
            "column-bandwidths",
            "feature-bandwidths",
            "normals",
            "forces",
            "causal",
        ),
    ],
)
def test_sums_on_hostile_data(tensor_engine, shares, name):
    for kind in HOSTILE:
        check_sum(tensor_engine, SUMS[name], data(ROWS, COLUMNS, 20, kind=kind))
    assert len(shares) == len(HOSTILE)


@pytest.mark.parametrize("name", ["potential", pytest.param("sinkhorn", marks=pytest.mark.quick)])
def test_softmins_on_hostile_data(tensor_engine, shares, name):
    for kind in HOSTILE:
        tensors = data(ROWS, COLUMNS, 20, kind=kind)
        want = decaying.build(SCORES[name], Dense, tensors).logsumexp(1).float()
        got = decaying.build(SCORES[name], LazyTensor, tensors).logsumexp(1, engine=tensor_engine)
        assert_near(got, want, want.abs().clamp(min=1))
    assert len(shares) == len(HOSTILE)


@pytest.mark.parametrize("name", [pytest.param("euclidean", marks=pytest.mark.quick), "weighted", "power-diagram"])
def test_neighbours_are_the_same_with_their_ties(tensor_engine, shares, name):
    for kind in HOSTILE:
        distance = decaying.build(DISTANCES[name], LazyTensor, data(ROWS, COLUMNS, 20, kind=kind))
        for find in (distance.min_argmin, *(partial(distance.Kmin_argKmin, k) for k in (7, 70))):
            assert_same(find(1, engine=tensor_engine), find(1, **AS_WRITTEN))
    assert len(shares) >= 3 * len(HOSTILE)


@pytest.mark.parametrize("name", test_rows.KERNELS)
def test_the_contract_on_structured_data(tensor_engine, shares, name, shard):
    turn = list(test_rows.KERNELS).index(name) + shard
    features = [64, 12, 40, 130][turn % 4]
    dtype = torch.float64 if turn % 7 == 6 and tensor_engine != "wgmma" else torch.float32
    for case in range(test_rows.CASES_IN_A_SHARD):
        chance = random.Random(f"cells {name} {shard} {case}")
        torch.manual_seed(chance.getrandbits(32))
        kind = chance.choice(list(CLOUDS)), features, *map(chance.choice, (test_rows.SHARPNESS, test_rows.SCALES))
        tensors = test_rows.tensors_of(*kind, chance)
        test_rows.check(Engine(tensor_engine, torch.empty(0).cuda().device), test_rows.KERNELS[name], tensors, dtype)
    assert shares or name == "polynomial"


@pytest.mark.parametrize("reduction", ["sum", "wide", "logsumexp", "attention"])
def test_clusters_are_skipped_in_values_and_gradients(tensor_engine, shares, reduction):
    x, y = clusters(6000, 20, classes=12).cuda().chunk(2)
    width = 1 if reduction in ("sum", "logsumexp") else 12
    leaves = [each.clone().requires_grad_() for each in (x[:, None], y[None], torch.randn(1, 3000, width).cuda())]
    cotangent = torch.randn(3000, width).cuda()

    def results(wrap, options, *given):
        x, y, b = map(wrap, given)
        if reduction == "attention":
            found = ((x.normalize() | y.normalize()) * 100).sumsoftmaxweight(b, 1, **options)
        elif reduction == "logsumexp":
            found = (b - x.sqdist(y)).logsumexp(1, **options)
        else:
            found = (gauss(x, y) * b).sum(1, **options)
        return [found, *torch.autograd.grad((found * cotangent).sum(), given)]

    got = results(LazyTensor, {"engine": tensor_engine}, *leaves)
    assert_holds(got, partial(results, Dense, {}), leaves, len(leaves))
    assert len(shares) >= 4 and max(shares) < 0.5


@pytest.mark.parametrize(
    ("features", "dtype"), [(9, torch.float32), (17, torch.float64), (300, torch.float32)], ids=str
)
def test_any_features_and_sizes(tensor_engine, shares, features, dtype):
    engine = "mma" if dtype == torch.float64 else tensor_engine
    for rows, columns in [(2, 2), (33, 63), (3, 9000), (1025, 1057)]:
        tensors = data(rows, columns, features, dtype)
        check_sum(engine, SUMS["gauss"], tensors)
        square = decaying.build(DISTANCES["euclidean"], LazyTensor, tensors)
        assert_same(square.Kmin_argKmin(5, 1, engine=engine), square.Kmin_argKmin(5, 1, **AS_WRITTEN))
    assert len(shares) >= 8


def test_many_small_terms_that_add_up_are_kept(tensor_engine, shares):
    y = torch.zeros(2**16 + 1, 16).cuda()
    y[1:, 0] = 5
    total = gauss(Vi(torch.zeros_like(y[:2])), Vj(y)).sum(1, engine=tensor_engine)
    assert shares and total[0].item() == pytest.approx(1 + 2**16 * torch.tensor(-25.0).exp().item(), abs=2**-23)


@pytest.mark.parametrize("eps", [1e-2, 1e-4, 1e-9])
def test_the_weights_of_huge_scores_add_up_to_one(tensor_engine, shares, eps):
    tensors = data(ROWS, COLUMNS, 20, kind="far-rows")
    g = tensors["g"].requires_grad_()
    score = (LazyTensor(g) - LazyTensor(tensors["x"]).sqdist(LazyTensor(tensors["y"]))) / eps
    softmin = eps * score.logsumexp(1, engine=tensor_engine)
    assert torch.autograd.grad(softmin.sum(), g)[0].sum().item() == pytest.approx(ROWS, rel=1e-5)
    assert len(shares) == 2


@pytest.mark.parametrize("distinct", [1, 20, 300])
def test_copies_are_searched_by_the_first_filter(tensor_engine, shares, distinct):
    x = torch.randn(distinct, 48)[torch.randint(distinct, (4000,))].cuda()
    square = Vi(x).sqdist(Vj(x))
    for k in (1, 10):
        want = square.Kmin_argKmin(k, 1, **AS_WRITTEN)
        with mock.patch.object(search, "_search", wraps=search._search) as searches:
            assert_same(square.Kmin_argKmin(k, 1, engine=tensor_engine), want)
        assert searches.call_count == 1 and shares[-1] <= k * distinct / 4000 + 1e-9


def test_the_largest_dot_products(tensor_engine, shares):
    x = torch.nn.functional.normalize(clusters(4000, 64)).cuda()
    score = -(Vi(x) | Vj(x))
    assert_same(score.Kmin_argKmin(9, 1, engine=tensor_engine), score.Kmin_argKmin(9, 1, **AS_WRITTEN))
    assert shares[0] < 0.4


@pytest.mark.parametrize("shared", ["", "x", "y", "xy"])
def test_batches(tensor_engine, shares, shared):
    whole = data(3 * 300, 3 * 1100, 20)
    tensors = {
        name: torch.stack(whole[name].chunk(3, int(name != "x"))[: 1 if name in shared else 3]) for name in "xyb"
    }
    x, y, b = (LazyTensor(tensors[name]) for name in "xyb")
    for term in (gauss(x, y) * b.abs(), gauss(x, y) * b * (x - y)):
        magnitudes = term.abs().sum(2, **AS_WRITTEN).double().norm(dim=-1, keepdim=True)
        assert_near(term.sum(2, engine=tensor_engine), term.sum(2, **AS_WRITTEN), magnitudes)
    find = (x.sqdist(y) - b).Kmin_argKmin
    assert_same(find(9, 2, engine=tensor_engine), find(9, 2, **AS_WRITTEN))
    assert len(shares) >= 3


@pytest.mark.parametrize("width", [1, 12])
def test_a_solve_divides_once(tensor_engine, shares, width):
    x, b = clusters(900, 20).cuda() * 2, torch.randn(900, width).cuda()
    with mock.patch.object(division.Division, "divide", autospec=True, side_effect=division.Division.divide) as divide:
        got = gauss(Vi(x), Vj(x)).solve(b, alpha=1.0, engine=tensor_engine)
    matrix = gauss(Dense(x[:, None]), Dense(x[None])).array[..., 0] + torch.eye(900).cuda()
    torch.testing.assert_close(got.double(), torch.linalg.solve(matrix, b.double()), rtol=0, atol=1e-4)
    assert divide.call_count == 1 < len(shares)


def test_a_lower_precision_gains_from_the_centres(tensor_engine, shares):
    x = clusters(2000, 32).cuda()
    with redux.precision("fast"):
        got = gauss(Vi(x), Vj(x)).sum(1, engine=tensor_engine)
    torch.testing.assert_close(got, gauss(Vi(x), Vj(x)).sum(1, **AS_WRITTEN), rtol=2e-3, atol=0)
    assert shares[0] < 0.5


def test_a_sum_is_the_same_whether_or_not_its_verdict_has_arrived(tensor_engine):
    x = torch.randn(2000, 48).cuda() / 7
    results = []
    for arrived in (None, 1):
        with dividing(cost=0.4) as shares, mock.patch.object(division.Readback, "peek", return_value=arrived):
            results.append(gauss(Vi(x), Vj(x)).sum(1, engine=tensor_engine))
        assert shares == ([] if arrived else [0])
    assert_same(*results)


@pytest.mark.parametrize("find", ["sum", "argKmin"])
def test_the_pilot_tells_structure_from_noise(tensor_engine, find):
    def pays(x, **options):
        square = Vi(x.cuda()).sqdist(Vj(x.cuda()))
        reduce = (-square).exp().sum if find == "sum" else partial(square.argKmin, 5)
        with dividing(cost=0.4) as shares:
            assert_near(reduce(1, engine=tensor_engine, **options).float(), *[reduce(1, **AS_WRITTEN).float()] * 2)
        return any(shares)

    assert pays(clusters(2000, 48)) and not pays(clusters(2000, 48), skip=False)
    assert not pays(torch.randn(2000, 48) / 7) and not pays(torch.randn(2000, 48) / 7 + 1e3)


# From here on, the calls decide by themselves.


def spying_on_tours():
    return mock.patch.object(cells.Tour, "reduce", autospec=True, side_effect=cells.Tour.reduce)


def assert_rows_are_right(got, x, b):
    step = len(x) // 11
    want = gauss(Dense(x[::step, None]), Dense(x[None])).array[..., 0] @ b.double()
    torch.testing.assert_close(got[::step].double(), want, rtol=2e-5, atol=0)


@pytest.mark.parametrize("width", [1, 16])
def test_a_captured_sum_decides_at_each_replay(width):
    x, b = clusters(100_000, 48).cuda(), torch.rand(100_000, width).cuda()
    clouds = x.clone(), torch.randn_like(x) / 7, x.flip(0)
    with spying_on_tours() as reduce:
        first = gauss(Vi(x), Vj(x)) @ b
    assert reduce.call_count == 2 and reduce.call_args.args[0].division.verdict < 0
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = gauss(Vi(x), Vj(x)) @ b
    for cloud in (*clouds, clouds[0]):
        x.copy_(cloud)
        graph.replay()
        assert_rows_are_right(got, x, b)
    assert_same(got, first)


def test_a_capture_keeps_the_cells_that_its_warm_up_declined():
    x, b = torch.randn(100_000, 40).cuda() / 7, torch.rand(100_000, 1).cuda()
    gauss(Vi(x), Vj(x)) @ b
    with spying_on_tours() as reduce, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = gauss(Vi(x), Vj(x)) @ b
    x.copy_(clusters(100_000, 40))
    graph.replay()
    assert reduce.call_args.args[0].division.verdict < 0
    assert_rows_are_right(got, x, b)


def test_batches_that_share_their_columns_share_their_cells():
    x, b = clusters(100_000, 48).cuda(), torch.rand(100_000, 1).cuda()
    with spying_on_tours() as reduce:
        got = (gauss(LazyTensor(x.view(500, 200, 1, 48)), Vj(x)) * Vj(b)).sum(2)
    assert reduce.call_args.args[0].division.verdict < 0
    assert_rows_are_right(got.view(-1, 1), x, b)


def test_a_budget_holds_over_cells():
    x, b, budget = clusters(300_000, 48), torch.rand(300_000, 1), 400 * 2**20
    tours, overwrite = [], cell_sums.overwrite
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with mock.patch.object(cell_sums, "overwrite", lambda *given: tours.append(overwrite(*given))):
        got = (gauss(Vi(x), Vj(x)) * Vj(b)).sum(1, memory=budget, backend="GPU")
    assert len(tours) > 1 and torch.cuda.max_memory_allocated() - before <= budget
    assert_rows_are_right(got, x, b)


def test_explain_tells_the_share_that_cells_would_visit():
    for x, is_structured in ((clusters(100_000, 48).cuda(), True), (torch.randn(100_000, 48).cuda() / 7, False)):
        found = gauss(Vi(x), Vj(x)).explain()
        assert found.can_skip and "by cells" in str(found)
        assert 0.05 < found.visited_share < 0.2 if is_structured else found.visited_share == 1


def test_a_sum_never_waits_and_repeats_to_the_bit():
    x, b = clusters(100_000, 147).cuda(), torch.rand(100_000, 1).cuda()
    first = gauss(Vi(x), Vj(x)) @ b
    assert_rows_are_right(first, x, b)
    for filler in (255, 0, 127):
        litter = [torch.full((4**n,), filler, dtype=torch.uint8, device="cuda") for n in range(4, 15) for _ in "ab"]
        del litter
        torch.cuda.set_sync_debug_mode("error")
        try:
            again = gauss(Vi(x), Vj(x)) @ b
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_same(again, first)
