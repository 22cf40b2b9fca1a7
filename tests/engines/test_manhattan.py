"""The filter `bytes`, and its bound on a Manhattan distance."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from redux import LazyTensor, Pm, Vi, Vj, knn
from redux.codegen.cuda.hardware import GPUS
from redux.formulas.analysis.manhattan import on_bytes
from redux.formulas.analysis.plan import hoisted
from redux.formulas.graph import PAIR, supplied
from redux.formulas.reductions import Reduction
from redux.ops.request import problem_of
from redux.runtime.aten.evaluate import evaluate, hoist
from redux.runtime.backend import Pass
from redux.runtime.cuda import cascade, codes, levels, search
from redux.runtime.cuda.backend import CudaBackend
from redux.runtime.problem import Options, Problem, Spec

from ..conftest import needs_gpu
from ..support.dense import Dense


def one_in(count, *shape):
    return torch.rand(*shape) * count < 1


DATA = {
    "noise": torch.randn,
    "offset": lambda n, d: torch.randn(n, d) + 1e5,
    "tiny": lambda n, d: torch.randn(n, d) * 1e-18,
    "heavy-tails": lambda n, d: torch.distributions.StudentT(3.0).sample((n, d)),
    "mixed-units": lambda n, d: torch.randn(n, d) * 10 ** (3 * torch.rand(d)),
    "one-large-unit": lambda n, d: torch.randn(n, d) * torch.tensor([1000.0] + [1] * (d - 1)),
    "outliers": lambda n, d: torch.randn(n, d) * torch.where(one_in(100, n, 1), 1e7, 1),
    "sparse": lambda n, d: (torch.randn(n, d) - 1).relu(),
    "bytes": lambda n, d: torch.randint(256, (n, d)).float(),
    "pixels": lambda n, d: torch.randint(256, (n, d)) / 255,
}
HARD = {
    "far-clusters": lambda n, d: torch.randn(n, d) + 1000 * torch.randn(5, d)[torch.randint(5, (n,))],
    "duplicates": lambda n, d: torch.randn(3, d)[torch.randint(3, (n,))],
    "huge": lambda n, d: torch.randn(n, d) * 1e37,
    "subnormal": lambda n, d: torch.randn(n, d) * 1e-42,
    "not-finite": lambda n, d: (
        torch.randn(n, d)
        * torch.tensor([1, torch.nan, torch.inf])[one_in(3000, n, d).long() * torch.randint(1, 3, (n, d))]
    ),
}
FORMS = {
    "plain": lambda x, y, w: (x - y).abs().sum(-1),
    "weighted": lambda x, y, w: (w * (y - x).abs()).sum(-1),
    "scaled": lambda x, y, w: ((x - y) / -w).abs().sum(-1),
    "signed-weights": lambda x, y, w: ((x - y).abs() * (w - 0.6)).sum(-1),
}


def bounds(formula):
    """Each pair's two bounds, by PyTorch, and the codes of the columns."""
    reduction = Reduction("smallest", formula._expression.formula)
    plan = on_bytes(reduction).plan
    tensors = codes.with_scale(reduction, problem_of(formula._expression)).tensors
    sides = plan.products[0].left, plan.products[0].right
    left, right = (hoist(sides, tensors)[side][0].nan_to_num(0) for side in sides)
    known = {
        n: v[:, :, None] if n.axes == 1 else v[:, None] for n, v in hoist(hoisted(plan.enclosure), tensors).items()
    }
    known[supplied("dot", 0, PAIR)] = torch.cdist(left, right, p=1)[None, :, :, None]
    return *(end[0, :, :, 0] for end in evaluate(plan.enclosure, known, tensors[0])), right


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", DATA | HARD)
def test_the_bounds_hold(name, form):
    x, y = (DATA | HARD)[name](540, 37).split([40, 500])
    y[:40] = torch.where(one_in(9, 40, 37), y[:40], x)
    weights = torch.rand(37) + 0.5
    formula = FORMS[form](Vi(x), Vj(y), Pm(weights))
    low, high, right = bounds(formula)
    assert torch.equal(right, right.round().clamp(0, 255))
    for values in (FORMS[form](Dense(x[:, None]), Dense(y[None]), weights).array[..., 0], formula.to_dense()):
        assert not ((low > values) | (high < values)).any()
        assert low[values.isnan()].isnan().all()


@pytest.mark.parametrize("name", DATA)
def test_the_bound_leaves_few_columns(name):
    x, y = DATA[name](8064, 128).split([64, 8000])
    low, *_ = bounds((Vi(x) - Vj(y)).abs().sum(-1))
    left = (~(low > torch.cdist(x.double(), y.double(), p=1).kthvalue(10).values[:, None])).sum(1)
    assert left.median() <= (11 if name in ("bytes", "pixels") else 40)


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y: (x - y).abs().max(-1),
        lambda x, y: ((x - y).abs() * x).sum(-1),
        lambda x, y: (x + y).abs().sum(-1),
        lambda x, y: (2 / (x - y).abs()).sum(-1),
        lambda x, y: (x - y).abs().sum(-1) + (x | y),
    ],
)
def test_other_folds_have_no_codes(build):
    x = torch.ones(2, 40)
    assert on_bytes(Reduction("smallest", build(Vi(x), Vj(x))._expression.formula)) is None


@pytest.mark.parametrize(
    ("lengths", "previous", "level", "verdict"),
    [
        ([80] * 100, 0, 2, (True, True)),
        ([80] * 90 + [5000] * 10, 0, 2, (False, True)),  # outliers must not be lost yet
        ([80] * 90 + [5000] * 10, 80, 1, (True, True)),
        ([200] * 70 + [5000] * 30, 0, 2, (False, False)),
        ([400] * 100, 100, 1, (True, False)),  # the next lists would overflow
        ([5000] * 100, 0, 2, (False, False)),
    ],
)
def test_when_the_exact_filter_takes_over(lengths, previous, level, verdict):
    assert levels._verdict(lengths, previous, level, capacity=584, columns=100_000) == verdict


def test_the_footprint_has_the_operands_of_both_filters():
    reduction = Reduction("smallest", (Vi(0, 128) - Vj(1, 128)).abs().sum(-1)._expression.formula)
    spec = Spec(1, 50_000, 100_000, torch.float32, k=10)
    coded, exact = CudaBackend(GPUS[90]).footprint(reduction, spec, Options("auto", "accurate"))
    assert sum(part.column for part in coded) >= sum(part.column for part in exact) + 128


@contextmanager
def coding():
    """Searches of any size take the filter. The list that it yields gains each last level's engine and rows."""
    seen, launch = [], levels._Filter.launch

    def spy(self, level, *others):
        if level == 0:
            seen.append((self._kernels.geometry.engine, self._spec.rows))
        launch(self, level, *others)

    with (
        mock.patch.multiple(cascade, _bytes_pay=lambda *_: True, _is_short=lambda *_: False, _SCANNED_OPERATIONS=0),
        mock.patch.object(levels._Filter, "launch", spy),
    ):
        yield seen


def check(name, device, rows=500, columns=30_000, features=70, k=10, build=FORMS["plain"], dtype=torch.float32):
    """The values and the indices are those of `direct`, and the reference has no value that they missed."""
    x, y = (DATA | HARD)[name](rows + columns, features).to(device, dtype).split([rows, columns])
    weights = (torch.rand(features) + 0.5).to(x)
    formula = build(Vi(x), Vj(y), Pm(weights))
    with coding() as seen:
        got = formula.Kmin_argKmin(k, 1)
    torch.testing.assert_close(got, formula.Kmin_argKmin(k, 1, engine="direct"), rtol=0, atol=0, equal_nan=True)
    if name in DATA:
        want = build(Dense(x[:8, None].cpu()), Dense(y[None].cpu()), weights.cpu()).array[..., 0].topk(k, largest=False)
        torch.testing.assert_close(got[0][:8].cpu().double(), want.values, rtol=2e-5, atol=0)
    return sum(count for engine, count in seen if engine != "bytes") / rows


@needs_gpu
@pytest.mark.quick
@pytest.mark.parametrize("name", DATA | HARD)
def test_neighbours_are_exact(name):
    undecided = check(name, "cuda")
    assert undecided < 0.1 or name in HARD


@needs_gpu
@pytest.mark.parametrize(
    "options",
    [
        *({"build": FORMS[form]} for form in ("weighted", "scaled", "signed-weights")),
        {"build": lambda x, y, w: -(-FORMS["plain"](x, y, w) / 9).exp()},
        {"build": lambda x, y, w: -FORMS["plain"](x, y, w).sqrt()},
        {"k": 1},
        {"k": 30, "features": 300, "columns": 60_000},
        {"features": 200},
        {"features": 32, "dtype": torch.float64},
    ],
)
def test_other_formulas_and_sizes(options):
    undecided = check("noise", "cuda", **options)
    assert undecided == 1 if options.get("build") is FORMS["signed-weights"] else undecided < 0.1


def test_a_capture_is_refused_before_any_launch():
    problem = Problem(Spec(1, 9, 9, torch.float32, k=2), [torch.ones(1, 9, 40)] * 2)
    with (
        mock.patch.object(search, "is_capturing", return_value=True),
        pytest.raises(RuntimeError, match="cannot capture"),
    ):
        search._filtered([Pass("bytes", None, ""), Pass("fma", None, "")], problem, stream=0)


@needs_gpu
def test_bytes_in_batches():
    x, y = (torch.randint(256, (2, count, 70), dtype=torch.uint8, device="cuda") for count in (300, 9000))
    exact = torch.cdist(x.double(), y.double(), p=1)
    want = exact.sort(stable=True)
    with coding() as seen, mock.patch("redux.runtime.cuda.backend._is_brief", lambda *_: False):
        distances, indices = knn(x, y, 5, "manhattan")
        farthest = (LazyTensor(x[:, :, None]) - LazyTensor(y[:, None])).abs().sum(-1).max(2)
    assert [engine for engine, _ in seen].count("bytes") == 2
    assert torch.equal(indices, want.indices[..., :5]) and torch.equal(distances.double(), want.values[..., :5])
    assert torch.equal(farthest.double(), want.values[..., -1:])
