"""Memory grows no faster than the inputs and the result, with no budget given."""

import itertools
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from redux import LazyTensor, Pm, Vi, Vj, cluster
from redux.runtime import slabs

from ..support.contract import assert_holds
from ..support.decaying import gauss
from ..support.dense import Dense
from .test_budget import peak_of


def gradients(total, *leaves):
    return torch.cat([each.flatten() for each in torch.autograd.grad(total.sum(), leaves)])


def with_gradients(formula):
    return lambda *data: gradients(formula(*(each.requires_grad_() for each in data)), *data)


def _one_hot(x, y, **options):
    classes = Vj(torch.arange(len(y), device=y.device)[:, None] % 10_000.0)
    return (gauss(Vi(x), Vj(y)) * classes.one_hot(10_000)).sum(1, **options)


def _network(x, y, first, second, **options):
    return Pm(second).matvecmult(Pm(first).matvecmult(Vi(x) - Vj(y)).relu()).sin().sum(-1).sum(1, **options)


def in_groups(formula, groups):
    """The formula with unsorted labels."""
    return lambda x, y, *rest: formula(x, y, *rest, labels=tuple(torch.arange(len(t)) % groups for t in (x, y)))


# Stored whole, what each expands to would take over a gigabyte.
LARGE = {
    "wide-maximum": (with_gradients(lambda x, y: (Vi(x) - Vj(y)).max(1)), (2000, 1024), (50, 1024)),
    "matrix": (
        with_gradients(lambda x, y, a: gauss(Pm(a).matvecmult(Vi(x)), Vj(y)).sum(1)),
        (50_000, 192),
        (20, 192),
        (192 * 192,),
    ),
    "outer": (lambda x, y: (gauss(Vi(x), Vj(y)) * Vj(y).tensorprod(Vj(y))).sum(1), (3, 192), (50_000, 192)),
    "one-hot": (_one_hot, (3, 16), (200_000, 16)),
    "crossed-batches": (
        with_gradients(lambda x, y: gauss(LazyTensor(x), LazyTensor(y)).sum(3)),
        (256, 1, 16, 1, 256),
        (1, 256, 1, 4, 256),
    ),
    "shared-columns": (
        lambda x, y, s: (gauss(LazyTensor(x), LazyTensor(y)) * LazyTensor(s)).sum(3),
        (2, 64, 2, 1, 64),
        (2, 1, 1, 40_000, 64),
        (1, 64, 1, 1, 1),
    ),
    "network": (with_gradients(_network), (70_000, 3), (3, 3), (3 * 64,), (64 * 64,)),
    "one-hot-labels": (in_groups(_one_hot, 3), (3, 16), (200_000, 16)),
    "network-labels": (with_gradients(in_groups(_network, 700)), (70_000, 3), (2100, 3), (3 * 64,), (64 * 64,)),
}


@pytest.mark.parametrize("name", LARGE)
def test_memory_stays_near_the_inputs_and_the_result(device, name):
    run, *shapes = LARGE[name]
    data = [(torch.randn(shape) / shape[-1] ** 0.5).to(device) for shape in shapes]
    result, peak = peak_of(partial(run, *data), device)
    assert result.isfinite().all()
    assert peak <= 3 * sum(each.nbytes for each in (*data, result)) + 256e6


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 2**13)


def check(formula, leaves, device, options=None):
    def results(wrap, options, *given):
        total = formula(*map(wrap, given), **options)
        return [total, *torch.autograd.grad(total.sin().sum(), given)]

    got = results(LazyTensor, options or {}, *(leaf.detach().to(device).requires_grad_() for leaf in leaves))
    assert_holds([each.cpu() for each in got], partial(results, Dense, {}), leaves, len(leaves))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y, s, **o: (gauss(x * s, y) * y.tensorprod(y)).sum(2, **o),
        lambda x, y, s, **o: (x * s | y).sumsoftmaxweight(y.tensorprod(y), 2, **o),
        lambda x, y, s, **o: x.tensorprod(x * s).sqdist(y.tensorprod(y)).Kmin(3, 2, **o),
        lambda x, y, s, **o: ((x * s - y) * (x | y)).max(2, **o),
    ],
    ids=["sum", "softmax", "search", "wide-maximum"],
)
def test_slabs_change_no_result(engine, small_slabs, formula):
    leaves = [torch.randn(2, 40, 1, 17) / 4, torch.randn(2, 1, 70, 17) / 4, 0.5 + torch.rand(17)]
    check(formula, leaves, engine.device, {"engine": engine.name})


def random_pattern(kind, rows, columns):
    """The options for a pattern, and its pairs (rows, columns, 1). Some rows and columns have none."""
    if kind == "labels":
        labels = torch.randint(6, (rows,)), torch.randint(1, 7, (columns,))
        return {"labels": labels}, (labels[0][:, None] == labels[1])[..., None]
    sides = (torch.randperm(count + 1)[:7].sort().values.unfold(0, 2, 1) for count in (rows, columns))
    (row_blocks, column_blocks), keeps = sides, torch.rand(6, 6) < 0.4
    pairs = torch.zeros(rows, columns, 1, dtype=torch.bool)
    for p, q in keeps.nonzero():
        pairs[slice(*row_blocks[p]), slice(*column_blocks[q])] = True
    return {"ranges": cluster.from_matrix(row_blocks, column_blocks, keeps)}, pairs


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["labels", "ranges"])
def test_slabs_keep_a_pattern(device, small_slabs, kind, seed):
    torch.manual_seed(seed)
    x, y = torch.randn(2, 110, 1, 17).double() / 4, torch.randn(1, 1, 150, 17).double() / 4
    options, pairs = random_pattern(kind, 110, 150)
    rows, columns = LazyTensor(x.to(device)), LazyTensor(y.to(device))
    squares, outer = (x - y).square().sum(-1), (y[..., None] * y[..., None, :]).flatten(-2)[0]

    total = (gauss(rows, columns) * columns.tensorprod(columns)).sum(2, **options)
    torch.testing.assert_close(total.cpu(), ((-squares).exp() * pairs[..., 0]) @ outer)

    values, indices = rows.tensorprod(rows).sqdist(columns.tensorprod(columns)).Kmin_argKmin(3, 2, **options)
    scores = torch.cdist((x.mT * x).flatten(-2), outer).square().masked_fill(~pairs[..., 0], torch.inf)
    least, places = scores.topk(3, largest=False)
    torch.testing.assert_close(values.cpu(), least)
    assert indices.cpu().equal(places.where(least.isfinite(), -1))


@pytest.mark.parametrize("is_intercepted", [False, True])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["labels", "ranges"])
def test_a_parameters_derivatives_in_slabs_of_a_pattern(device, small_slabs, kind, seed, is_intercepted):
    torch.manual_seed(seed)
    leaves = [torch.randn(shape).double() / 2 for shape in ((2, 60, 1, 9), (1, 1, 50, 9), (9,))]
    options, pairs = random_pattern(kind, 60, 50)

    def derivatives(total, *given):
        (slope,) = torch.autograd.grad(total.sin().sum(), given[2], create_graph=True)
        with FlopCounterMode(display=False) if is_intercepted else nullcontext():  # its sums then take the operator
            return [each.cpu() for each in (slope, *torch.autograd.grad(slope.square().sum(), given))]

    def lazy(x, y, s):
        return (-((LazyTensor(x) - LazyTensor(y)) ** 2 * LazyTensor(s) ** 2).sum(-1)).exp().sum(2, **options)

    given = [leaf.to(device).requires_grad_() for leaf in leaves]
    x, y, s = (leaf.requires_grad_() for leaf in leaves)
    wanted = derivatives(((-((x - y) ** 2 * s**2).sum(-1, keepdim=True)).exp() * pairs).sum(2), x, y, s)
    torch.testing.assert_close(derivatives(lazy(*given), *given), wanted)
    torch.testing.assert_close(torch.func.grad(lambda s: lazy(*given[:2], s).sin().sum())(given[2]).cpu(), wanted[0])


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("is_large", [False, True])
def test_any_variable_may_lack_any_batch_axis(device, monkeypatch, seed, is_large):
    torch.manual_seed(seed)
    has_axis = torch.rand(4, 3) < torch.tensor([[0.8], [0.4], [0.3], [0.3]])
    batches = torch.where(has_axis, torch.tensor([2, 5, 3]), 1).tolist()
    tails = (6, 1, 4), (1, 7, 4), (1, 7, 1), (1, 1, 1)
    leaves = [torch.randn(*batch, *tail) / 2 for batch, tail in zip(batches, tails, strict=True)]
    if is_large:
        monkeypatch.setattr(slabs, "SLAB_BYTES", -(2**20))
    for axis, name in itertools.product((3, 4), ("sum", "logsumexp", "min")):
        check(lambda x, y, b, s, axis=axis, name=name: getattr(b - x.sqdist(y) * s, name)(axis), leaves, device)


def test_a_shared_variables_gradient_under_ranges(device, small_slabs):
    x, y = torch.randn(1, 300, 1, 30).to(device).requires_grad_(), torch.randn(4, 1, 20, 30).to(device)
    ranges = cluster.from_matrix(
        torch.tensor([[0, 100], [100, 300]]), torch.tensor([[0, 20]]), torch.tensor([[1], [0]])
    )
    got = gradients((LazyTensor(x) | LazyTensor(y)).sum(2, ranges=ranges), x).view(300, 30)
    torch.testing.assert_close(got, (torch.arange(300, device=device) < 100)[:, None] * y.sum((0, 1, 2)))
