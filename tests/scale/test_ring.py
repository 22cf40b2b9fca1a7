"""Reductions over the ranks of a group, against dense float64 on all the data. The functions run on every rank."""

import inspect
import itertools
import random
from functools import wraps
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import redux
from redux import Genred, LazyTensor, Vi, Vj, column_index, row_index
from redux.runtime import dispatch

from ..conftest import needs_gpu
from ..support.dense import GRADIENT_TOLERANCE, TOLERANCE, Dense, assert_matches
from ..support.ranks import Ranks
from ..support.table import FORMULAS, REDUCTIONS, arguments, data, dense, lazy
from ..support.walking import always_walking

GROUPS = [
    pytest.param(
        group,
        id=(name := "{}-{}-{}".format(*group)),
        marks=[pytest.mark.xdist_group(name), *[needs_gpu] * ("cuda" in group)],  # one worker starts each
    )
    for group in [(2, "gloo", "cpu"), (3, "gloo", "cpu"), (2, "gloo", "cuda"), (2, "nccl", "cuda")]
]
# The rows and the columns of each rank. Two ranks take the first two.
SHARES = {"uneven": ((23, 7, 40), (50, 3, 18)), "empty": ((0, 19, 4), (31, 0, 0)), "single": ((1, 9, 1), (12, 1, 1))}


@pytest.fixture(scope="module", params=GROUPS)
def ranks(request, tmp_path_factory):
    size, backend, device = request.param
    started = Ranks(size, backend, tmp_path_factory.mktemp("ranks"))
    yield lambda function, **options: started.run(call, function.__name__, device, options)
    started.close()


def call(group, name, device, options):
    globals()[name].__wrapped__(group, device, **options)


def on_ranks(function):
    """The test's first two arguments are the group and the device."""

    @wraps(function)
    def test(ranks, **options):
        ranks(function, **options)

    first, _, *others = inspect.signature(function).parameters.values()
    test.__signature__ = inspect.Signature([first.replace(name="ranks"), *others])
    return test


def own(group, counts):
    return slice(*[0, *itertools.accumulate(counts)][group.rank() :][:2])


def shares_of(group, name):
    return [counts[: group.size()] for counts in SHARES[name]]


def check(
    group, device, name, reduction, rows, columns, axis=1, orders=1, dtype=torch.float32, batches=((), ()), **options
):
    """A parameter's gradients add up over the ranks. Over many rows of a softmax they cancel too far for float32."""
    formula, reduce = FORMULAS[name], REDUCTIONS[reduction]
    whole, axis = data(sum(rows), sum(columns), 19, dtype, *batches), axis + max(map(len, batches))
    cuts = dict.fromkeys("xp", (..., own(group, rows), slice(None), slice(None)))
    cuts |= dict.fromkeys("yqbw", (..., own(group, columns), slice(None)))
    mine = {key: tensor.detach()[cuts.get(key, ...)].requires_grad_() for key, tensor in whole.items()}
    names = [key for key, tensor in whole.items() if any(tensor is t for t in arguments(formula, whole))]
    names += ["w"] * ("weight" in reduction)

    got = reduce(lazy(formula, mine, device), LazyTensor(mine["w"].to(device)), axis, group=group, **options)
    want = reduce(dense(formula, whole), Dense(whole["w"]), axis)
    got, want = (result if isinstance(result, tuple) else (result,) for result in (got, want))
    is_over_columns = axis > max(map(len, batches))
    places = [(*[slice(None)] * max(map(len, batches)), own(group, rows if is_over_columns else columns))]
    assert_matches(got, tuple(tensor[places[0]] for tensor in want), TOLERANCE[dtype])
    got, want = got[:1], want[:1]
    for _ in range(orders * want[0].is_floating_point()):
        probes = [torch.randn(tensor.shape).to(dtype) for tensor in want]
        loss = sum((t.cpu() * probe[place]).sum() for t, probe, place in zip(got, probes, places, strict=True))
        got = torch.autograd.grad(loss, [mine[key] for key in names], create_graph=True, materialize_grads=True)
        loss = sum((tensor * probe).sum() for tensor, probe in zip(want, probes, strict=True))
        want = torch.autograd.grad(loss, [whole[key] for key in names], create_graph=True, materialize_grads=True)
        places = [cuts.get(key, ...) for key in names]
        for key, found, wanted, place in zip(names, got, want, places, strict=True):
            found = found if key in cuts else sum(gathered(group, found.detach()))
            assert_matches(found, wanted[place].double(), GRADIENT_TOLERANCE[dtype])


def gathered(group, value):
    values = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values


@pytest.mark.parametrize("shares", SHARES)
@pytest.mark.parametrize("reduction", REDUCTIONS)
@on_ranks
def test_reductions_and_their_gradients(group, device, reduction, shares):
    check(group, device, "gauss", reduction, *shares_of(group, shares))


@pytest.mark.parametrize("reduction", ["sum", "logsumexp", "Kmin_argKmin"])
@pytest.mark.parametrize("name", ["two-products", "wide-difference", "chebyshev"])
@on_ranks
def test_over_rows(group, device, name, reduction):
    check(group, device, name, reduction, *shares_of(group, "uneven"), axis=0)


@pytest.mark.parametrize("reduction", ["sum", "sumsoftmaxweight", "Kmin"])
@on_ranks
def test_second_derivatives_and_batches(group, device, reduction):
    with torch.autograd.set_multithreading_enabled(False):
        check(group, device, "gauss", reduction, *shares_of(group, "uneven"), orders=2, dtype=torch.float64)
    for batches in (((2,), ()), ((2, 1), (3,))):
        check(group, device, "gauss", reduction, *shares_of(group, "empty"), dtype=torch.float64, batches=batches)
        check(group, device, "laplace", reduction, *shares_of(group, "empty"), batches=batches)


@on_ranks
def test_random_shares(group, device):
    chance = random.Random(0)
    for reduction in ["sum", "logsumexp", "max_argmax", "Kmin_argKmin"] * 3:
        rows, columns = ([chance.choice([0, 1, 2, 17]) for _ in range(group.size())] for _ in "ij")
        rows[chance.randrange(group.size())] += 5
        columns[chance.randrange(group.size())] += 5
        check(group, device, "gauss", reduction, rows, columns)


@pytest.mark.parametrize("axis", [0, 1])
@on_ranks
def test_one_point_on_every_rank(group, device, axis):
    ones, more = [1] * group.size(), [4, 1, 6][: group.size()]
    for reduction in ("sum", "min_argmin"):
        check(group, device, "gauss", reduction, ones, more, axis)
        check(group, device, "gauss", reduction, more, ones, axis)


@on_ranks
def test_forward_derivatives(group, device):
    rows, columns = shares_of(group, "uneven")
    (x, _), (y, direction) = (torch.randn(2, sum(counts), 3) for counts in (rows, columns))
    mine = [tensor[own(group, columns)].to(device) for tensor in (y, direction)]
    for reduction in ("logsumexp", "Kmin"):
        reduce, left = REDUCTIONS[reduction], Vi(x[own(group, rows)].to(device))
        _, got = torch.func.jvp(lambda y, f=reduce, x=left: f(x.sqdist(Vj(y)), None, 1, group=group), *zip(mine))
        _, want = torch.func.jvp(lambda y, f=reduce: f(Dense(x[:, None]).sqdist(y[None]), None, 1), (y,), (direction,))
        assert_matches(got, want[own(group, rows)], 1e-4)


@on_ranks
def test_each_block_may_be_streamed(group, device):
    rows, columns = [300, 0, 5][: group.size()], [200, 700, 1][: group.size()]
    for reduction in ("sumsoftmaxweight", "Kmin_argKmin"):
        check(group, device, "laplace", reduction, rows, columns, memory=2e8 if device == "cuda" else 2e7)


@on_ranks
def test_each_block_may_skip(group, device):
    torch.manual_seed(0)
    x, y = 40 * torch.rand(300, 1, 2, device=device), 40 * torch.rand(1, 4000, 2, device=device)
    rows, columns = own(group, (100, 200, 0)), own(group, (2500, 1000, 500))
    square = LazyTensor(x[rows]).sqdist(LazyTensor(y[:, columns]))
    dense = Dense(x[rows]).sqdist(Dense(y[:, : 4000 if group.size() == 3 else 3500])).array[..., 0]
    with always_walking() as shares:
        torch.testing.assert_close((-square).logsumexp(1, group=group)[:, 0], (-dense).logsumexp(1).float())
        assert torch.equal(square.argKmin(5, 1, group=group), dense.topk(5, largest=False).indices)
    assert len(shares) == (2 * group.size() if len(x[rows]) else 0)


@on_ranks
def test_indices_are_global(group, device):
    rows, columns = shares_of(group, "single")
    x, y = torch.randn(sum(rows), 4), torch.randn(sum(columns), 4)
    scores = LazyTensor(x[own(group, rows), None].to(device)) | LazyTensor(y[None, own(group, columns)].to(device))
    causal = torch.where(row_index() >= column_index(), scores, 0)
    assert_matches(causal.sum(1, group=group), (x.double() @ y.double().T).tril().sum(1, True)[own(group, rows)], 1e-5)


@on_ranks
def test_what_counts_the_columns(group, device):
    rows, columns = shares_of(group, "uneven")
    x, y = torch.rand(sum(rows), 2, dtype=torch.float64), torch.rand(sum(columns), 2, dtype=torch.float64)
    lazy = Vi(x[own(group, rows)].to(device)) | Vj(y[own(group, columns)].to(device))
    matrix, total = (x @ y.T)[own(group, rows)], sum(columns)
    assert_matches(lazy.mean(1, group=group), matrix.mean(1, True), 1e-12)
    assert_matches(lazy.prod(1, group=group), matrix.prod(1, True), 1e-12)
    assert_matches(tuple(lazy.topk(total, group=group)), tuple(matrix.topk(total)), 1e-12)
    values, indices = lazy.Kmin_argKmin(total + 1, 1, group=group)
    assert (values[:, -1] == torch.inf).all() and (indices[:, -1] == -1).all() and (indices[:, :-1] >= 0).all()
    with pytest.raises(ValueError, match=f"k from 0 to {total}"):
        lazy.topk(total + 1, group=group)


@on_ranks
def test_ties_nan_and_masks(group, device):
    size, rank = group.size(), group.rank()
    zero = Vi(torch.zeros(2, 1, device=device))
    assert (zero + Vj(torch.ones(2, 1, device=device))).argKmin(3, 1, group=group).tolist() == [[0, 1, 2]] * 2
    with_nan = zero + Vj(torch.tensor([[rank], [torch.nan if rank == 1 else 9]], device=device))
    assert with_nan.argmin(1, group=group).tolist() == [[3]] * 2
    assert with_nan.argmin(1, nan="omit", group=group).tolist() == [[0]] * 2
    masked = zero + Vj(torch.full((4, 1), 0 if rank == size - 1 else -torch.inf, device=device))
    assert_matches(masked.logsumexp(1, group=group), torch.full((2, 1), 4.0).double().log(), 1e-6)
    nothing = zero + Vj(torch.ones(0, 1, device=device))
    assert nothing.sum(1, group=group).tolist() == [[0]] * 2
    assert nothing.argmin(1, group=group).tolist() == [[-1]] * 2


@on_ranks
def test_the_other_front_ends(group, device):
    rows, columns = [20, 31, 2][: group.size()], [50, 1, 2][: group.size()]
    columns[1] = sum(rows) - sum(columns) + 1
    points, b = torch.randn(sum(rows), 5), torch.randn(sum(rows), 2)
    x, y, weights = (
        t.to(device) for t in (points[own(group, rows)], points[own(group, columns)], b[own(group, columns)])
    )
    square = torch.cdist(points.double(), points.double()).square()
    product = ((-square).exp() @ b.double())[own(group, rows)]
    routine = Genred("Exp(-SqDist(x, y)) * b", ["x = Vi(5)", "y = Vj(5)", "b = Vj(2)"], axis=1, group=group)
    deferred = ((-Vi(0, 5).sqdist(Vj(1, 5))).exp() * Vj(weights)).sum(1, group=group)

    def matvec(x, y):
        return (-Vi(x).sqdist(Vj(y))).exp().matvec(weights, group=group)

    for found in (routine(x, y, weights), deferred(x, y), matvec(x, y), torch.compile(matvec, backend="eager")(x, y)):
        assert_matches(found, product, 1e-5)
    nearest = square.fill_diagonal_(torch.inf).sqrt().topk(3, largest=False)
    found = redux.knn(x, y, 3, exclude_self=True, group=group)
    assert_matches(tuple(found), tuple(tensor[own(group, rows)] for tensor in nearest), 1e-5)


@on_ranks
def test_a_subgroup_numbers_its_own_ranks(group, device):
    members = [0, group.size() - 1]
    subgroup, y = dist.new_group(members), Vj(torch.tensor([[-float(group.rank())]], device=device))
    if group.rank() in members:
        assert (Vi(torch.zeros(1, 1, device=device)) + y).argmin(1, group=subgroup).tolist() == [[1]]
    else:
        with pytest.raises(TypeError, match="a process group that this rank is in"):
            y.argmin(1, group=subgroup)


@on_ranks
def test_the_next_block_travels_while_this_one_is_reduced(group, device):
    events, run, start = [], dispatch.run, dist.batch_isend_irecv

    def started(transfers):
        events.append("start")
        return [mock.Mock(wait=lambda r=request: events.append("wait") or r.wait()) for request in start(transfers)]

    def reduced(reduction, problem, options):
        events.append(problem.columns)
        return run(reduction, problem, options)

    x, y = torch.ones(4, 2, device=device), torch.ones(10 + group.rank(), 2, device=device)
    with mock.patch.object(dist, "batch_isend_irecv", started), mock.patch.object(dispatch, "run", reduced):
        (Vi(x) | Vj(y)).sum(1, group=group)
    blocks = [10 + (group.rank() - step) % group.size() for step in range(group.size())]
    steps = [event for block in blocks[:-1] for event in ("start", block, "wait")]
    assert [event for event, _ in itertools.groupby(events)] == [*steps, blocks[-1]]


def gauss(device, width=3, scale=1.0, dtype=torch.float32, needs_gradient=False, batch=()):
    x = torch.ones(*batch, 4, 1, width, dtype=dtype, device=device, requires_grad=needs_gradient)
    return (-LazyTensor(x).sqdist(torch.zeros(1, 5, width, dtype=dtype, device=device)) / scale).exp()


def routine(device, width, **options):
    x = torch.ones(4, width, device=device)
    return Genred("(x | y)", ["x = Vi(3)", "y = Vj(3)"], axis=1)(x, x, **options)


# What the last rank does (n = 1) and the others (n = 0), and what they are then told
DISAGREEMENTS = {
    "width": (lambda d, n, **o: gauss(d, 3 + n).sum(1, **o), r"widths .* rank 0 has \[3, 3, 1\], .* has \[4, 4, 1\]"),
    "formula": (lambda d, n, **o: (gauss(d).sin() if n else gauss(d).cos()).sum(1, **o), "formula: .* cos.* sin"),
    "features": (lambda d, n, **o: gauss(d).one_hot(2 + n).sum(1, **o), "formula's structure"),
    "parameter": (lambda d, n, **o: gauss(d, scale=1.0 + n).sum(1, **o), r"parameters.*\[1.0\].*\[2.0\]"),
    "reduction": (lambda d, n, **o: (gauss(d).min if n else gauss(d).sum)(1, **o), "sum over j, .* min over j"),
    "axis": (lambda d, n, **o: gauss(d).sum(n, **o), "sum over i, .* sum over j"),
    "count": (lambda d, n, **o: gauss(d).argKmin(2 + n, 1, **o), "K = 2, .* K = 3"),
    "dtype": (lambda d, n, **o: gauss(d, dtype=[torch.float32, torch.float64][n]).sum(1, **o), "dtype"),
    "accumulator": (lambda d, n, **o: gauss(d).sum(1, use_double_acc=bool(n), **o), "dtypes"),
    "batch": (lambda d, n, **o: gauss(d, batch=(2 + n,)).sum(2, **o), "batch axes"),
    "gradients": (lambda d, n, **o: gauss(d, needs_gradient=bool(n)).sum(1, **o), "need gradients"),
    "index": (lambda d, n, **o: (gauss(d).T if n else gauss(d)).sum(1, **o), "variable 0 .* rows .* columns"),
    "exclude_self": (lambda d, n, **o: redux.knn(*torch.ones(2, 3, 2, device=d), 1, exclude_self=n, **o), "the step"),
    "bad-option": (lambda d, n, **o: gauss(d).sum(1, precision=["fast", "slow"][n], **o), "unknown precision"),
    "bad-count": (lambda d, n, **o: gauss(d).Kmin(1 - 2 * n, 1, **o), "an integer from 0"),
    "bad-argument": (lambda d, n, **o: routine(d, 3 + n, **o), r"declared with the shape \(points, 3\)"),
    "bad-vector": (lambda d, n, **o: gauss(d).matvec(torch.ones(5 + n, device=d), **o), "does not go with v"),
}


@pytest.mark.parametrize("case", DISAGREEMENTS)
@on_ranks
def test_ranks_that_disagree_all_raise_and_go_on(group, device, case):
    attempt, words = DISAGREEMENTS[case]
    with pytest.raises((ValueError, RuntimeError), match=words):
        attempt(device, int(group.rank() == group.size() - 1), group=group)
    assert_matches(gauss(device).sum(1, group=group), torch.full((4, 1), -3.0).double().exp() * 5 * group.size(), 1e-6)


@pytest.mark.parametrize("reduction", ["sum", "min"])
@on_ranks
def test_ranks_that_differentiate_different_results_all_raise(group, device, reduction):
    """Even if the two have one formula."""
    x, y = Vi(torch.ones(2, 3, device=device)), Vj(torch.ones(4, 3, device=device, requires_grad=True))
    results = [getattr(x | y, reduction)(1, group=group) for _ in range(2)]
    with pytest.raises(ValueError, match=r"which reduction to differentiate.*set_multithreading_enabled"):
        results[group.rank() % 2].sum().backward()


@on_ranks
def test_a_rank_whose_engine_fails_holds_up_no_other(group, device):
    if group.rank() == 1:
        with mock.patch.object(dispatch, "run", side_effect=MemoryError), pytest.raises(MemoryError):
            gauss(device).sum(1, group=group)
    else:
        assert_matches(
            gauss(device).sum(1, group=group), 5 * group.size() * gauss("cpu").to_dense()[:, :1].double(), 1e-6
        )


@on_ranks
def test_what_a_group_does_not_go_with(group, device):
    with pytest.raises(ValueError, match="group does not go with ranges"):
        gauss(device).sum(1, group=group, ranges=[[[0, 4]], [1], [[0, 5]], [[0, 5]], [1], [[0, 4]]])
    with pytest.raises(TypeError, match="solve has no option 'group'"):
        gauss(device)[:, :4].solve(torch.ones(4, device=device), group=group)


def test_a_group_must_be_one():
    with pytest.raises(TypeError, match="group is a process group"):
        gauss("cpu").sum(1, group="world")
