"""Block-sparse reductions on every engine, and the cluster functions."""

import pickle
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch

from redux import Genred, LazyTensor, Vi, Vj, cluster
from redux.runtime.aten import reductions
from redux.runtime.cuda import launches, order, schedule, scripts
from redux.runtime.ranges import Ranges
from redux.runtime.tasks import sparse_schedule

from ..conftest import needs_gpu
from ..support.dense import Dense, assert_matches
from ..support.table import FORMULAS, data, dense, lazy


def intervals(size, count):
    """Of very different lengths, some of them empty."""
    cuts = [0, *sorted(int(size * float(cut) ** 2) for cut in torch.rand(count - 1)), size]
    return torch.tensor([cuts[:-1], cuts[1:]]).T


def pattern(rows, columns, device="cpu", blocks=(9, 14), share=0.5):
    """Its ranges and its mask. The last block of rows has no columns, and the blocks are in no order."""
    own, other, keep = intervals(rows, blocks[0]), intervals(columns, blocks[1]), torch.rand(blocks) < share
    keep[-1] = False
    mask = keep.repeat_interleave(own.diff()[:, 0], 0).repeat_interleave(other.diff()[:, 0], 1)
    i, j = map(torch.randperm, blocks)
    return cluster.from_matrix(own[i].to(device), other[j].to(device), keep[i][:, j].to(device)), mask[..., None]


def masked(formula, mask, value):
    return torch.where(mask, formula.array, value)


def check_gradients(got, want, leaves):
    assert_matches(got, want, 1e-5)
    probe = torch.randn(want.shape)
    got, want = (torch.autograd.grad((result.cpu() * probe).sum(), leaves) for result in (got, want))
    assert_matches(got, tuple(gradient.double() for gradient in want), 1e-4)


@pytest.mark.parametrize(("name", "features"), [("gauss", 3), ("gauss", 19), ("gauss", 147), ("wide-columns", 19)])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.quick
def test_sums_and_gradients(engine, name, features, axis):
    tensors, (ranges, mask) = data(700, 450, features), pattern(700, 450, engine.device)
    got = lazy(FORMULAS[name], tensors, engine.device).sum(axis, ranges=ranges, engine=engine.name)
    check_gradients(got, masked(dense(FORMULAS[name], tensors), mask, 0).sum(axis), [tensors["x"], tensors["y"]])


def test_logsumexp_with_batches(engine):
    tensors, (ranges, mask) = data(300, 1500, 19, torch.float32, (2, 1), (3,)), pattern(300, 1500, engine.device)
    got = lazy(FORMULAS["laplace"], tensors, engine.device).logsumexp(3, ranges=ranges, engine=engine.name)
    has_columns = mask.any(1)[:, 0]
    assert (got[:, :, ~has_columns] == -torch.inf).all()
    want = masked(dense(FORMULAS["laplace"], tensors), mask, -torch.inf)[:, :, has_columns].logsumexp(3)
    check_gradients(got[:, :, has_columns], want, [tensors["x"], tensors["y"]])


@pytest.mark.parametrize("k", [1, 7, 300])
@pytest.mark.parametrize("kind", ["noise", "duplicates", "far"])
@pytest.mark.quick
def test_neighbours(engine, k, kind):
    """Duplicates and a far cluster overflow the lists of the first filters."""
    x, y = torch.randint(-99, 99, (2, 200, 19)).float(), torch.randint(-99, 99, (5000, 19)).float()
    if kind == "duplicates":
        y = y[torch.arange(5000) % 3]
    if kind == "far":
        x[:, ::2], y[::3] = x[:, ::2] + 10**6, y[::3] + 10**6
    ranges, mask = pattern(200, 5000, engine.device, share=0.3)
    distances = LazyTensor(x[:, :, None].to(engine.device)).sqdist(Vj(y.to(engine.device)))
    values, indices = (t.cpu() for t in distances.Kmin_argKmin(k, 2, ranges=ranges, engine=engine.name))
    exact = masked(Dense(x[:, :, None]).sqdist(y[None]), mask, torch.inf)[..., 0]
    want, order = (t[..., :k] for t in exact.sort(stable=True))
    assert torch.allclose(values.double(), want, rtol=1e-6, atol=0)
    assert torch.equal(indices < 0, want.isinf())
    is_exact = want < 2**24
    assert torch.equal(indices[is_exact], order[is_exact])


def test_few_rows_with_long_bands(engine):
    """A GPU splits these bands into parts, and some parts of the short one are empty."""
    x, y = torch.randn(70, 16) / 4, torch.randn(40_000, 16) / 4
    y[30_000:] = y[:10_000]
    own, other = torch.tensor([[0, 30], [30, 60], [60, 70]]), torch.tensor([[0, 2], [2, 9], [9, 40_000]])
    keep = torch.tensor([[1, 0, 1], [1, 0, 0], [0, 0, 0]]).bool()
    mask = keep.repeat_interleave(own.diff()[:, 0], 0).repeat_interleave(other.diff()[:, 0], 1)
    options = {"ranges": cluster.from_matrix(own, other, keep), "engine": engine.name}
    got = Vi(x.to(engine.device)).sqdist(Vj(y.to(engine.device)))
    want = torch.cdist(x.double(), y.double()).square().masked_fill(~mask, torch.inf)
    assert_matches((-got).exp().sum(1, **options)[:, 0], (-want).exp().sum(1), 1e-5)
    assert_matches((-got).logsumexp(1, **options)[:60, 0], (-want).logsumexp(1)[:60], 1e-5)
    values, columns = want.sort(stable=True)
    assert torch.equal(got.argKmin(3, 1, **options).cpu(), columns.masked_fill(values.isinf(), -1)[:, :3])


@pytest.mark.quick
def test_gradients_of_extrema_and_means(device):
    tensors, (ranges, mask) = data(90, 120, 5), pattern(90, 120, device)
    formula, exact = lazy(FORMULAS["sqdist"], tensors, device), dense(FORMULAS["sqdist"], tensors)
    formula.ranges, kept = ranges, mask.any(1)[:, 0]
    assert (formula.max(1)[~kept] == -torch.inf).all()
    want = masked(exact, mask, torch.inf)[kept].amin(1) + masked(exact, mask, 0)[kept].sum(1) / mask[kept].sum(1)
    check_gradients(formula.min(1)[kept] + formula.mean(1)[kept], want, [tensors["x"], tensors["y"]])


def test_the_attribute_is_inherited_and_transposed():
    x, y, (ranges, mask) = torch.rand(30, 2), torch.rand(40, 2), pattern(30, 40)
    kernel, want = Vi(x) | Vj(y), (x.double() @ y.double().T) * mask[..., 0]
    kernel.ranges = tuple(array.int() for array in ranges)
    assert_matches(pickle.loads(pickle.dumps(Vi(x[:, :1]) * kernel.T.T)).sum(1)[:, 0], x[:, 0] * want.sum(1), 1e-6)
    assert_matches((kernel.T @ x, kernel.to_dense(), kernel.diagonal()), (want.T @ x.double(), want, want.diag()), 1e-6)
    routine = Genred("x | y", ["x = Vi(2)", "y = Vj(2)"], axis=1)
    assert_matches(routine(y, x, ranges=cluster.swap_axes(ranges))[:, 0], want.sum(0), 1e-6)
    other = Vi(x) | Vj(y)
    other.ranges = ranges
    assert (kernel + other).ranges is not None
    other.ranges = pattern(30, 40)[0]
    with pytest.raises(ValueError, match="different ranges"):
        kernel + other


def test_an_edited_pattern_is_read_again(device):
    ones, block = torch.ones(4, 1, device=device), torch.tensor([[0, 2]], device=device)
    ranges = cluster.from_matrix(block, block, block[:, 1:] > 0)
    assert (Vi(ones) * Vj(ones)).sum(1, ranges=ranges)[:, 0].tolist() == [2, 2, 0, 0]
    ranges[2][0, 1] = 3
    assert (Vi(ones) * Vj(ones)).sum(1, ranges=ranges)[:, 0].tolist() == [3, 3, 0, 0]
    nothing = cluster.from_matrix(block, block, block[:, 1:] < 0)
    assert (Vi(ones) * Vj(ones)).argmin(1, ranges=nothing)[:, 0].tolist() == [-1] * 4


def test_only_the_blocks_kept_are_visited():
    ranges, mask = pattern(300, 400)
    with mock.patch.object(reductions, "_run", wraps=reductions._run) as run:
        (Vi(torch.rand(300, 2)) | Vj(torch.rand(400, 2))).sum(1, ranges=ranges, engine="torch")
    assert sum(call.args[1].rows * call.args[1].columns for call in run.call_args_list) == mask.sum()


def visits(work, rows, columns):
    """How often a kernel would see each pair."""
    counts = torch.zeros(rows, columns)
    for first, end, interval, _ in work.tasks.tolist():
        while (both := work.intervals[interval].tolist())[0] < both[1]:
            counts[first:end, slice(*both)] += 1
            interval += 1
    return counts


@pytest.mark.parametrize("seed", range(20))
def test_schedules_visit_each_kept_pair_once(seed):
    torch.manual_seed(seed)
    rows, columns, alignment = *torch.randint(1, 400, (2,)).tolist(), [1, 64][seed % 2]
    ranges, mask = pattern(rows, columns)
    csr = ranges.pattern.blocks(rows, columns, torch.device("cpu")).csr
    work = sparse_schedule(csr, 128, alignment)
    assert torch.equal(visits(work, rows, columns), mask[..., 0].float())
    assert all(end - (first - first % alignment) <= 128 for first, end, *_ in work.tasks.tolist())
    assert sorted(row for first, end, *_ in work.tasks.tolist() for row in range(first, end)) == list(range(rows))

    parts = 2 + 3 * seed
    work = sparse_schedule(csr, 128, alignment, parts)
    assert torch.equal(visits(work, rows, columns), mask[..., 0].float())
    each = [visits(work._replace(tasks=work.tasks[work.tasks[:, 3] == p]), rows, columns) for p in range(parts)]
    shares = torch.stack(each).sum(2)
    assert (shares.amax(0) - shares.amin(0) <= 1).all()
    assert all((seen.cumsum(1) * before == 0).all() for before, seen in pairwise(each))

    column_at = torch.cat([own for _, own in order._levels(columns, torch.device("cpu"))][::-1])
    assert sorted(column_at.tolist()) == list(range(columns))
    parts = (
        order.permuted_csr(csr, columns, places) for places in [(0, columns // 4), (columns // 4, columns)] if places[1]
    )
    seen = sum(visits(sparse_schedule(part, 128, 1), rows, columns) for part in parts)
    assert torch.equal(seen, mask[:, column_at, 0].float())


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        (([[0, 4]], [2], [[0, 1], [3, 6]]), r"block 1 of redranges_j, \[3, 6\], is no interval of the 5 points"),
        (([[0, 5]], [1], [[0, 1]]), r"block 0 of ranges_i, \[0, 5\], is no interval of the 4 points"),
        (([[0, 4]], [1], [[2, 1]]), r"\[2, 1\], is no interval"),
        (([[0, 4]], [2], [[2, 4], [0, 3]]), r"block 1 of redranges_j, \[0, 3\], and block 0.*overlap"),
        (([[0, 3], [2, 4]], [1, 1], [[0, 1]]), "block 0 of ranges_i.*block 1.*overlap"),
        (([[0, 4]], [2], [[0, 1]]), "slices_i must hold an offset for each"),
        (([0, 4], [1], [[0, 1]]), r"ranges_i must hold integers, in the shape \(count, 2\)"),
        (([[0, 4]], [1], [[0.0, 1.0]]), "redranges_j must hold integers"),
    ],
)
def test_bad_ranges(device, arrays, words):
    kernel = Vi(torch.ones(4, 1, device=device)) * Vj(torch.ones(5, 1, device=device))
    with pytest.raises(ValueError, match=words):
        kernel.sum(1, ranges=Ranges([*map(np.array, arrays)] * 2))


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (([[0, 2], [2, 4]], [1, 2], [[0, 2], [2, 4]]), "different pairs"),  # the halves of another pattern
        (([[0, 4]], [1], [[0, 4]]), "8 and 16 pairs"),
        (([], [], []), "8 and 0 pairs"),
    ],
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_halves_that_disagree_are_an_error_once_both_are_used(device, second, words, is_compiled):
    ranges = tuple(torch.tensor(array).long() for array in ([[0, 2], [2, 4]], [1, 2], [[2, 4], [0, 2]], *second))
    x, y = (torch.ones(4, 1, device=device, requires_grad=True) for _ in range(2))

    def total(x, y):
        return (Vi(x) * Vj(y)).sum(1, ranges=ranges).sum()

    torch.compiler.reset()
    total = torch.compile(total, fullgraph=True, backend="aot_eager") if is_compiled else total
    assert torch.autograd.grad(total(x, y.detach()), x)[0].tolist() == [[2]] * 4
    with pytest.raises(ValueError, match=f"halves.*disagree.*{words}"):
        total(x, y).backward()
    kernel = Vi(x) * Vj(y)
    kernel.ranges = ranges
    kernel.sum(1)
    with pytest.raises(ValueError, match="disagree"):
        kernel.sum(0)
    assert kernel.sum(1).sum() == 8


def test_a_half_that_is_given_twice_must_be_symmetric():
    half = [torch.tensor(array) for array in ([[0, 1], [1, 3]], [1, 2], [[0, 2], [2, 3]])]
    y = torch.ones(3, 1, requires_grad=True)
    with pytest.raises(ValueError, match="disagree"):
        (Vi(y) * Vj(y)).sum(1, ranges=(*half, *half)).sum().backward()


@pytest.mark.parametrize("features", [1, 3, 40])
def test_grid_clusters(device, features):
    x = torch.rand(500, features) * torch.tensor([3000.0, *[1.2] * (features - 1)]) - 7
    x[250:] = x[:250]
    want = np.unique(np.floor(((x - x.amin(0)) / 0.25).numpy()), axis=0, return_inverse=True)[1]
    labels = cluster.grid_cluster(x.to(device), 0.25)
    assert (labels.dtype, labels.tolist()) == (torch.int32, want.ravel().tolist())


def test_centroids_and_sorting(device):
    x, weights, labels = torch.rand(50, 2), torch.rand(50), torch.randperm(50).int() % 7
    on_device = [tensor.to(device) for tensor in (x, labels, weights)]
    ranges, centroids, totals = cluster.cluster_ranges_centroids(*on_device)
    (points, masses), ordered = cluster.sort_clusters((on_device[0], on_device[2]), on_device[1])
    for label, (first, end) in enumerate(ranges.tolist()):
        own = labels == label
        assert ordered[first:end].tolist() == [label] * int(own.sum())
        assert torch.equal(points[first:end].cpu(), x[own])
        assert torch.equal(masses[first:end].cpu(), weights[own])
        want = weights[own].double() @ x[own].double() / weights[own].sum(), weights[own].double().sum()
        assert_matches((centroids[label], totals[label]), want, 1e-6)
        assert_matches(cluster.cluster_centroids(*on_device[:2])[label], x[own].double().mean(0), 1e-6)
    assert torch.equal(cluster.cluster_ranges(on_device[1]), ranges)
    assert cluster.cluster_ranges_centroids(*on_device[:2], 0 * on_device[2])[1].isfinite().all()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: cluster.grid_cluster(torch.tensor([[0.0], [torch.nan]]), 1), "finite points"),
        (lambda: cluster.grid_cluster(torch.rand(3, 2), -1), "above 0"),
        (lambda: cluster.sort_clusters(torch.rand(3, 2), torch.arange(4)), r"4 labels.*\(3, 2\)"),
        (lambda: cluster.from_matrix(torch.ones(2, 2), torch.ones(3, 2), torch.ones(3, 2)), "2 and 3 clusters"),
    ],
)
def test_bad_clusters(call, words):
    with pytest.raises(ValueError, match=words):
        call()


@pytest.mark.parametrize("columns", [512, 513, 700, 1153, 4100, 16_513, 33_000])
@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.quick
def test_a_dense_sum_that_probes_its_columns_visits_each_once(engine, columns, splits, monkeypatch):
    """The terms are small integers, so one column too many or too few shows exactly."""
    monkeypatch.setattr(schedule, "best_splits", lambda *_: splits)
    monkeypatch.setattr(launches, "dense", launches.dense.__wrapped__)
    monkeypatch.setattr(scripts, "script", scripts.script.__wrapped__)
    x, y = torch.randint(1, 3, (5, 16)).float(), torch.randint(1, 3, (columns, 16)).float()
    got = (Vi(x.to(engine.device)) | Vj(y.to(engine.device))).sum(1, engine=engine.name)
    assert torch.equal(got.cpu(), (x.double() @ y.double().T).sum(1, keepdim=True).float())


@needs_gpu
@pytest.mark.parametrize("columns", [65_536, 70_001])
def test_splits_that_shrink_visit_each_column_once(columns):
    x, y = torch.randint(1, 3, (150_000, 16)).float().cuda(), torch.randint(1, 3, (columns, 16)).float().cuda()
    with mock.patch.object(schedule, "tapered", wraps=schedule.tapered) as tapered:
        got = (Vi(x) | Vj(y)).sum(1)
    assert schedule.tapered(*tapered.call_args.args).step == 0
    assert torch.equal(got, (x.double() @ y.double().sum(0))[:, None].float())
