"""What users stored with a release opens in every later one. The files of tests/stored never change."""

import io
import json
import pickle
from pathlib import Path

import pytest
import torch

import redux
from redux import Vi, Vj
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


def test_the_program_of_the_first_release():
    got = torch.export.load(STORED / "program.pt2").module()(X, Y, B)
    assert_matches(tuple(got), (PRODUCT, (-SQUARES).logsumexp(1, keepdim=True), *NEAREST), 1e-6)


def test_the_settings_of_a_solve_of_the_first_release():
    text = '{"alpha": null, "eps": 1e-06, "max_iter": 10000, "preconditioner": null, "rank": 100, "progress": false}'
    assert Settings.from_text(text) == Settings(max_iter=10_000)


def test_the_text_of_a_job():
    """A change of this text needs a new version."""
    job = jobs.Stored(Reduction("sum", ONE, has_strong_zero=True), Options("auto", "fast"), False, (), ())
    one = '[["constant",[],[1.0],1,0]]'
    assert jobs.write(job) == (
        f'{{"version":2,"reduction":{{"kind":"sum","value":{one},"weight":{one},"nan_first":false,"is_logged":false,'
        '"has_strong_zero":true},"options":{"engine":"auto","precision":"fast","is_gradient":false},"is_half":false,'
        '"types":[],"names":[]}'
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
