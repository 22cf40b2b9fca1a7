"""What users stored with a release opens in every later one. The files of tests/stored never change."""

import io
import json
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch

import redux
from redux import Vi, Vj, pickles
from redux.formulas.graph import ONE
from redux.formulas.reductions import Reduction
from redux.ops import jobs
from redux.ops.solve.solver import Settings
from redux.runtime.problem import Options

from ..support.dense import assert_matches
from ..support.table import REDUCTIONS

STORED = Path(__file__).parents[1] / "stored"  # by release 0.1.0, from this data
X, Y = torch.arange(72.0).view(6, 12).sin() / 3, torch.arange(108.0).view(9, 12).cos() / 3
B, SQUARES = Y[:, :1] + 2, (X.double()[:, None] - Y).square().sum(-1)
PRODUCT, NEAREST = (-SQUARES).exp() @ B.double(), SQUARES.topk(3, largest=False)


@pytest.mark.parametrize(
    ("name", "use", "want"),
    [
        ("lazytensor", lambda kernel: kernel @ B, PRODUCT),
        (
            "complex",
            lambda kernel: torch.view_as_real(kernel.sum(1)[:, 0]),
            torch.view_as_real((-1j * SQUARES).exp().sum(1)),
        ),
        ("numpy", lambda kernel: torch.from_numpy(kernel @ B.numpy()), PRODUCT),
        ("genred", lambda routine: routine(X, Y, B), PRODUCT),
        ("transformer", lambda fitted: torch.from_numpy(fitted.kneighbors(X.numpy())[1]), NEAREST.indices),
    ],
)
def test_the_pickles_of_the_first_release(name, use, want):
    assert_matches(use(pickle.loads((STORED / f"{name}.pickle").read_bytes())), want, 1e-6)


def check_the_others(stored):
    kernel, solution = (
        (-SQUARES).exp(),
        torch.linalg.solve((-torch.cdist(Y, Y).double().square()).exp() + torch.eye(9), B.double()),
    )
    sparse = (kernel * torch.block_diag(torch.ones(3, 4), torch.ones(3, 5))).sum(1, keepdim=True)
    assert_matches(stored["sparse"].sum(1), sparse, 1e-6)
    assert_matches((-Vi(X).sqdist(Vj(Y))).exp().sum(1, ranges=stored["ranges"]), sparse, 1e-6)
    assert_matches(stored["indices"].sum(1), kernel.triu(1)[1:].sum(1, keepdim=True), 1e-6)
    assert_matches(stored["logsumexp"](X), PRODUCT.log(), 1e-6)
    assert_matches(stored["argKmin"](X), NEAREST.indices, 0)
    assert_matches(tuple(stored["topk"](X)), tuple(NEAREST), 1e-6)
    assert_matches(tuple(stored["neighbours"]), (NEAREST.values.sqrt(), NEAREST.indices), 1e-6)
    assert_matches(
        torch.view_as_real(stored["complex"](X)[:, 0]), torch.view_as_real((-1j * SQUARES).exp().sum(1)), 1e-6
    )
    for found in (stored["solve"](), torch.from_numpy(stored["numpy_solve"]()), stored["kernel_solve"](Y, Y, B)):
        assert_matches(found, solution, 1e-5)


@pytest.mark.parametrize("name", ["others.pickle", "others.pt"])
def test_patterns_indices_and_deferred_reductions_of_the_first_release(name):
    """`torch.save` writes an older protocol of pickle, which names methods in another way."""
    path = STORED / name
    stored = torch.load(path, weights_only=False) if path.suffix == ".pt" else pickle.loads(path.read_bytes())
    check_the_others(stored)
    check_the_others(pickle.loads(pickle.dumps(stored)))


def test_a_pickle_names_no_internal_module():
    modules = set()

    class Spy(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    for path in STORED.glob("*.pickle"):
        Spy(io.BytesIO(pickle.dumps(pickle.loads(path.read_bytes())))).load()
    stable = {"lazytensor", "complexes", "genred", "neighbours", "numpy", "sklearn", "pickles"}
    assert {name.removeprefix("redux.") for name in modules if name.startswith("redux")} == stable


@pytest.mark.parametrize("name", ["lazytensor", "complex", "genred", "transformer"])
def test_a_pickle_of_a_later_release_is_refused(name):
    stored = pickle.loads((STORED / f"{name}.pickle").read_bytes())
    with mock.patch.object(pickles, "VERSION", 3):
        later = pickle.dumps(stored)
    with pytest.raises(ValueError, match="a later redux, in format 3"):
        pickle.loads(later)


def test_a_formula_follows_its_tensors_to_another_device():
    file = io.BytesIO()
    torch.save(Vi(X).sqdist(Vj(Y)), file)
    assert torch.load(io.BytesIO(file.getvalue()), map_location="meta", weights_only=False).sum(1).is_meta


def test_the_program_of_the_first_release():
    got = torch.export.load(STORED / "program.pt2").module()(X, Y, B)
    assert_matches(tuple(got), (PRODUCT, (-SQUARES).logsumexp(1, keepdim=True), *NEAREST), 1e-6)


def test_the_settings_of_a_solve_of_the_first_release():
    text = '{"alpha": null, "eps": 1e-06, "max_iter": 10000, "preconditioner": null, "rank": 100, "progress": false}'
    assert Settings.from_text(text) == Settings(max_iter=10_000)


def test_the_text_of_a_job():
    """A change of this text needs a new version."""
    job = jobs.Job(Reduction("sum", ONE, has_strong_zero=True), Options("auto", "fast"), (), (), (), False)
    one = '[["constant",[],[1.0],1,0]]'
    assert jobs.write(job) == (
        f'{{"version":2,"reduction":{{"kind":"sum","value":{one},"weight":{one},"nan_first":false,"is_logged":false,'
        '"has_strong_zero":true},"options":{"engine":"auto","precision":"fast","is_gradient":false,"skips":true},"halves":[],'
        '"types":[],"names":[],"checks_halves":false}'
    )
    assert jobs.read(jobs.write(job)) == job
    with pytest.raises(ValueError, match="a later redux, in format 3"):
        jobs.read(json.dumps({"version": 3}))


PROGRAMS = {
    **{name: lambda x, y, b, each=each: each(Vi(x).sqdist(Vj(y)), Vj(b), 1) for name, each in REDUCTIONS.items()},
    "mean": lambda x, y, b: Vi(x).sqdist(Vj(y)).mean(0),
    "prod": lambda x, y, b: Vi(x).sqdist(Vj(y)).prod(1),
    "topk": lambda x, y, b: tuple(Vi(x).sqdist(Vj(y)).topk(2)),
    "knn": lambda x, y, b: tuple(redux.knn(x, y, 2)),
    "solve": lambda x, y, b: (-Vi(y).sqdist(Vj(y))).exp().solve(b, alpha=1.0, x0=b / 2),
    "labels": lambda x, y, b: (Vi((b > 2).long() + 2**40) == Vj((b > 2).long() + 2**40)).sum(1),
    "masked": lambda x, y, b: Vi(x).sqdist(Vj(y)).where(Vj(b) > 2, -torch.inf).logsumexp(1),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("strict", [False, True])
def test_every_reduction_is_saved_and_loaded(name, strict):
    class Program(torch.nn.Module):
        def forward(self, x, y, b):
            return PROGRAMS[name](x, y, b)

    file, others = io.BytesIO(), (X.flip(1), Y / 2, B.flip(0))
    torch.export.save(torch.export.export(Program(), (X, Y, B), strict=strict), file)
    assert_matches(torch.export.load(file).module()(*others), Program()(*others), 1e-6)
