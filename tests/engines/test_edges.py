"""Infinities, NaN, empty axes, ties and singular points, on every engine."""

import math

import pytest
import torch

from redux import Genred, LazyTensor, Vi, Vj, cluster

from ..conftest import is_hopper, needs_gpu
from ..support.dense import Dense, assert_matches

INF, NAN = math.inf, math.nan


@pytest.fixture
def column(engine):
    return lambda values: torch.tensor(values, dtype=torch.float32, device=engine.device).reshape(-1, 1)


@pytest.fixture
def scores(engine, column):
    """One row with the given scores. They pass through a product, so that every engine takes them."""

    def build(values):
        y = column(values) if isinstance(values, list) else values
        return Vi(torch.eye(1, 16, device=engine.device)) | Vj(torch.nn.functional.pad(y, (0, 15)))

    return build


def same(got, want):
    torch.testing.assert_close(got.flatten().cpu(), torch.tensor(want, dtype=got.dtype), equal_nan=True)


@pytest.mark.parametrize(
    ("values", "want"),
    [
        ([-INF, 0, 0], math.log(2)),
        ([0, -INF, 0], math.log(2)),
        ([0, 0, -INF], math.log(2)),
        ([-INF, -INF], -INF),
        ([], -INF),
        ([INF, INF, 0], INF),
        ([0, NAN, 1], NAN),
        ([-INF] * 3000 + [-1e30], -1e30),
        ([1000, 1000], 1000 + math.log(2)),
    ],
)
@pytest.mark.quick
def test_logsumexp(engine, scores, values, want):
    same(scores(values).logsumexp(1, engine=engine.name), [want])


@pytest.mark.parametrize(("values", "softmax"), [([-INF, 0, 0], [0, 0.5, 0.5]), ([-INF] * 3, [0.0] * 3)])
def test_masked_scores_have_finite_gradients(engine, column, scores, values, softmax):
    mask = column(values).requires_grad_()
    masked = scores([0, 0, 0]) + Vj(mask)
    same(torch.autograd.grad(masked.logsumexp(1, engine=engine.name), mask)[0], softmax)
    same(masked.sumsoftmaxweight(Vj(torch.eye(3, device=engine.device)), 1, engine=engine.name), softmax)


def test_weighted_logsumexp_under_every_name(engine, column, scores):
    f, weight, options = scores([0, 0]), Vj(column([1, 2])), {"axis": 1, "engine": engine.name}
    same(f.logsumexp(weight=weight, **options), [math.log(3)])
    same(f.logsumexp_reduction(weight=weight, **options), [math.log(3)])
    same(f.reduction("LogSumExp", weight, **options), [math.log(3)])
    aliases, arguments = ["x = Vi(16)", "y = Vj(16)", "w = Vj(1)"], [*f.variables, *weight.variables]
    same(Genred("x | y", aliases, "LogSumExp", formula2="w", **options)(*arguments), [math.log(3)])
    for name in ("LogSumExpWeight", "Max_SumShiftExpWeight"):  # the maximum, and the sum beside it
        same(Genred("x | y", aliases, name, formula2="w", **options)(*arguments), [0, 3])


def test_vector_logsumexp(engine, scores):
    same((scores([0, 0, 0]) + LazyTensor([0.0, 0.0])).logsumexp(1, engine=engine.name), [math.log(3)] * 2)
    same(
        (scores([0, 0, 0]) + LazyTensor([0.0, 500.0])).logsumexp(1, engine=engine.name),
        [math.log(3), 500 + math.log(3)],
    )


@pytest.mark.parametrize("bad", [NAN, INF, 1e30])
def test_bad_points_reach_only_their_own_results(engine, bad):
    x, y = torch.randn(70, 1, 20) / 4, torch.randn(1, 90, 20) / 4
    x[3, 0, 5] = bad
    for spoil_columns in (False, True):
        y[0, 80, 2] = bad if spoil_columns else 0
        got = (-LazyTensor(x.to(engine.device)).sqdist(y.to(engine.device))).exp().sum(1, engine=engine.name)
        want = (-Dense(x).sqdist(y)).exp().sum(1).float()
        torch.testing.assert_close(got.cpu(), want, equal_nan=True, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("rows", "columns"), [(2, 3), (67, 131)])
@pytest.mark.parametrize("has_inf", [False, True])
def test_padding_reaches_no_result(engine, rows, columns, has_inf):
    """A padded 0 would be nearer than any point, and at distance 0 from the first row."""
    x, y = torch.rand(rows, 1, 19), 3 + torch.rand(1, columns, 19)
    x[0], y[0, -1, -1] = 0, INF if has_inf else 3
    lazy, dense = LazyTensor(x.to(engine.device)).sqdist(y.to(engine.device)), Dense(x).sqdist(y)
    for reduce in (
        lambda d, **options: (1 / d).sum(1, **options),
        lambda d, **options: (-d.log()).logsumexp(1, **options),
        lambda d, **options: d.min_argmin(1, **options),
    ):
        assert_matches(reduce(lazy, engine=engine.name), reduce(dense), 1e-5)


@pytest.mark.quick
def test_nan_in_extrema(engine, scores):
    f, options = scores([2, NAN, 1, NAN, INF]), {"engine": engine.name}
    for result, values, indices in [
        (f.min_argmin(1, **options), [NAN], [1]),
        (f.max_argmax(1, **options), [NAN], [1]),
        (f.min_argmin(1, nan="omit", **options), [1], [2]),
        (f.max_argmax(1, nan="omit", **options), [INF], [4]),
        (scores([NAN]).min_argmin(1, nan="omit", **options), [INF], [-1]),
        (f.Kmin_argKmin(6, 1, **options), [1, 2, INF, NAN, NAN, INF], [2, 0, 4, 1, 3, -1]),
    ]:
        same(result[0], values)
        same(result[1], indices)


@pytest.mark.parametrize(
    ("values", "count", "indices"),
    [
        ([1, 0], 3, [1, 0, -1]),
        ([1, INF, INF], 3, [0, 1, 2]),
        ([0.0, -0.0, 0.0, -INF], 3, [3, 0, 1]),
        ([7] * 5000, 3, [0, 1, 2]),
        (list(range(5000, 0, -1)), 700, list(range(4999, 4299, -1))),
        ([], 2, [-1, -1]),
        ([1, 2], 0, []),
    ],
)
def test_ties_and_missing_neighbours(engine, scores, values, count, indices):
    found = scores(values).Kmin_argKmin(count, 1, engine=engine.name)
    same(found[0], [INF if index < 0 else values[index] for index in indices])
    same(found[1], indices)


def test_ties_between_opposite_points(engine, column):
    same(Vi(column([0])).sqdist(Vj(column([1, -1, 1, -1]))).argKmin(3, 1, engine=engine.name), [0, 1, 2])


def test_a_row_with_no_block(engine, column):
    ranges = cluster.from_matrix(torch.tensor([[0, 1], [1, 2]]), torch.tensor([[0, 2]]), torch.tensor([[1], [0]]))
    square, options = Vi(column([0, 0])).sqdist(Vj(column([2, 1]))), {"engine": engine.name, "ranges": ranges}
    values, indices = square.Kmin_argKmin(2, 1, **options)
    same(values, [1, 4, INF, INF])
    same(indices, [1, 0, -1, -1])
    same(square.sum(1, **options), [5, 0])
    same(square.logsumexp(1, **options)[1], [-INF])
    with pytest.raises(ValueError, match=r"block 0 of redranges_j, \[0, 2\], is no interval of the 1 points"):
        Vi(column([0, 0])).sqdist(Vj(column([2]))).sum(1, **options)


def test_close_points_far_from_0(engine, column):
    square = Vi(column([10000])).sqdist(Vj(column([0, 0, 10001])))
    assert square.sqrt().min(1, engine=engine.name).item() == 1
    assert (square * Vj(column([0, 0, 1]))).sum(1, engine=engine.name).item() == 1


def test_constants_keep_float64s_digits(engine, column):
    if engine.name == "wgmma":
        pytest.skip("wgmma has no float64 instruction")
    f = Vi(column([1]).double()) | Vj(column([2]).double())
    got = (f / 3).concat(f**1.5).concat(f * 0.1).concat(f / 300).sum(1, engine=engine.name)
    assert got[0].tolist() == pytest.approx([2 / 3, 2**1.5, 0.2, 2 / 300], rel=1e-15, abs=0)


def test_huge_constants_in_a_product(engine, column):
    routine = Genred("Sum(x * y * 1e30 * 1e30)", ["x = Vi(16)", "y = Vj(16)"], "Min", axis=1, engine=engine.name)
    same(routine(column([2e-30]).expand(1, 16), column([0]).expand(1, 16)), [0])


def test_one_hot_out_of_range(engine, scores):
    same(scores([-1, 7, 3, 2, NAN, INF]).one_hot(3).sum(1, engine=engine.name), [0, 0, 1])


@needs_gpu
def test_an_array_past_32_bits():
    """The engines take turns, since each needs some tens of GB."""
    if torch.cuda.mem_get_info()[0] < 36e9:
        pytest.skip("needs 36 GB of GPU memory")
    count = 2**25 + 5
    many, few = torch.zeros(count, 64, device="cuda"), torch.ones(3, 64, device="cuda")
    many[-2], many[-1] = 0.5, 1
    square = Vi(few).sqdist(Vj(many))
    for name in ["torch", "direct", "fma", "mma", "wmma", "wgmma"][: 5 + is_hopper]:
        same(square.argKmin(3, 1, engine=name), [count - 1, count - 2, 0] * 3)
        same((1 - square / 64).sum(1, engine=name), [1.75] * 3)
        same(square.sum(0, engine=name)[-3:], [192, 48, 0])
        torch.cuda.empty_cache()
    del many, square
    torch.cuda.empty_cache()


def test_an_array_past_32_bits_on_the_host(tmp_path):
    """The file is sparse, and only the last features are read."""
    many = torch.from_file(str(tmp_path / "points"), True, (2**10 + 2) * 2**21, dtype=torch.float32).view(-1, 2**21)
    many[-1, -4:] = 1
    square = Vi(torch.ones(1, 4)).sqdist(Vj(many)[2**21 - 4 :])
    same(square.argKmin(2, 1, engine="torch"), [len(many) - 1, 0])
    same(square.sum(1, engine="torch"), [4 * (len(many) - 1)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.uint8], ids=str)
def test_indices_are_exact_past_float32(engine, dtype):
    y = torch.ones(2**24 + 3, 1, dtype=dtype, device=engine.device)
    y[2**24 + 1] = 0
    assert Vi(y.new_zeros(1, 1)).sqdist(Vj(y)).argmin(1, engine=engine.name).item() == 2**24 + 1


@pytest.mark.quick
def test_empty_axes(engine):
    some, none = torch.ones(3, 16, device=engine.device, requires_grad=True), torch.ones(0, 16, device=engine.device)
    square = Vi(some).sqdist(Vj(none))
    total = square.sum(1, engine=engine.name)
    same(total, [0, 0, 0])
    same(torch.autograd.grad(total.sum(), some)[0], [0] * 48)
    same(square.max(1, engine=engine.name), [-INF] * 3)
    assert square.sum(0, engine=engine.name).shape == (0, 1)
    assert square.Kmin(2, 0, engine=engine.name).shape == (0, 2)
    assert LazyTensor(some.expand(0, 3, 16)[:, :, None]).sqdist(Vj(some)).sum(2, engine=engine.name).shape == (0, 3, 1)


def test_gradients_of_extrema(engine, column):
    x = column([0.5, 4]).requires_grad_()
    square = Vi(x).sqdist(Vj(column([0, 2, 5])))
    for result, want in [
        (square.min(1, engine=engine.name), [1, -2]),
        (square.max(1, engine=engine.name), [-9, 8]),
        (square.Kmin(4, 1, engine=engine.name), [1 - 3 - 9, 8 + 4 - 2]),
    ]:
        same(torch.autograd.grad(result.sum(), x)[0], want)


@pytest.mark.parametrize(
    ("function", "value", "slope"),
    [
        (lambda f: f.sqrt(), 0, 0),
        (lambda f: f**0.5, 0, 0),
        (lambda f: f.rsqrt(), 0, 0),
        (lambda f: f.norm2(), 0, 0),
        (lambda f: f.normalize(), 0, 0),
        (lambda f: f.abs(), 0, 0),
        (lambda f: f.sign(), 0, 0),
        (lambda f: f.step(), 1, 0),
        (lambda f: f.relu(), 0, 1),
        (lambda f: f.clamp(0, INF), 0, 1),
        (lambda f: f.sinc(), 1, 0),
        (lambda f: f**0 + f, 1, 1),
        (lambda f: f**1.5, 0, 0),
        (lambda f: f.log(), -INF, INF),
    ],
)
def test_singular_points(engine, column, scores, function, value, slope):
    zero = column([0]).requires_grad_()
    result = function(scores([0]) + Vj(zero)).sum(1, engine=engine.name)
    same(result, [value])
    same(torch.autograd.grad(result, zero)[0], [slope])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_results_may_be_edited_in_place(engine, dtype):
    if (engine.name, dtype) == ("wgmma", torch.float64):
        pytest.skip("wgmma has no float64 instruction")
    x = torch.ones(2, 16, dtype=dtype, device=engine.device, requires_grad=True)
    result = (Vi(x) | Vj(x.detach())).sum(1, engine=engine.name)
    same(torch.autograd.grad(result.mul_(3).sum(), x)[0], [6] * 32)


def test_an_infinite_cotangent_under_a_kernel_that_batches_share(engine):
    x, b = torch.randn(4, 3).to(engine.device), torch.randn(2, 4, 1).to(engine.device).requires_grad_()
    cotangent = torch.ones_like(b).index_fill(0, torch.tensor(1, device=engine.device), torch.inf)
    (gradient,) = torch.autograd.grad((-Vi(x).sqdist(Vj(x))).exp().matvec(b, engine=engine.name), b, cotangent)
    torch.testing.assert_close(gradient[0], (-(x[:, None] - x).square().sum(2)).exp().sum(0)[:, None])
    assert gradient[1].isposinf().all()


def test_a_search_of_no_columns_has_a_gradient_of_0(device):
    x = torch.randn(4, 3, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(Vi(x).sqdist(Vj(x.detach()[:0])).min(1).sum(), x)
    assert gradient.equal(torch.zeros_like(x))
