"""Source trees without links, pipes without Unicode, and devices without float64."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

import redux
from redux import Vi, Vj, cluster
from redux.runtime import devices

from ..conftest import needs_gpu
from ..support.dense import assert_matches

ROOT = Path(__file__).parents[2]


def test_a_clone_without_symbolic_links(tmp_path):
    """Git then writes each link as a file that holds its target."""
    for folder in ("redux", "formulas", "codegen"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("formulas", "codegen"))
    for name in ("formulas", "codegen"):
        (tmp_path / "redux" / name).write_text(f"../{name}")
    program = "from redux.codegen.cuda import headers; print(headers.__file__, 'direct.cuh' in headers.headers())"
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed == f"{tmp_path / 'codegen' / 'cuda' / 'headers.py'} True\n"


def test_an_explanation_on_a_pipe_without_unicode():
    program = "import torch; from redux import *; x = torch.ones(2, 9); print((-Vi(x).sqdist(Vj(x))).exp().explain())"
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=ROOT, env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )
    assert "sum_j exp(-||x_i - y_j||^2)" in printed.decode("ascii")


def test_the_version_is_in_the_changelog():
    assert f"## {redux.__version__}" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


class Without64Bits(TorchFunctionMode):
    """Like Apple's GPUs."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert not (isinstance(result, torch.Tensor) and result.is_cuda and result.dtype == torch.float64), function
        return result


@pytest.fixture
def lowered_matmul_precision():
    """As `torch.set_float32_matmul_precision("high")` leaves it for every device but CUDA."""
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = before


def gauss(x):
    return (-Vi(x).sqdist(Vj(x)) / 9).exp()


NEEDING_FLOAT64 = {
    "products": lambda x: gauss(x).matvec(x, engine="torch"),
    "streaming": lambda x: gauss(x.repeat(9, 1)).logsumexp(1, engine="torch", memory=6e7),
    "prod": lambda x: (1 + gauss(x) / 99).prod(1, engine="torch"),
    "streamed-prod": lambda x: (1 + gauss(x) / 99).prod(1, engine="torch", memory=1e9),
    "dtype_acc": lambda x: gauss(x).sum(1, engine="torch", dtype_acc="float64"),
    "out": lambda x: gauss(x).min(1, engine="torch", out=x.new_empty(len(x), 1)),
    "preconditioner": lambda x: gauss(x).solve(x, alpha=1.0, engine="torch", preconditioner="pivoted_cholesky"),
    "clusters": lambda x: cluster.cluster_ranges_centroids(x, cluster.grid_cluster(x[:, :2], 1.0))[1],
}


@needs_gpu
@pytest.mark.parametrize("name", NEEDING_FLOAT64)
@pytest.mark.usefixtures("lowered_matmul_precision")
def test_a_device_without_float64(monkeypatch, name):
    x = torch.randn(200, 9)
    want = NEEDING_FLOAT64[name](x.double())
    monkeypatch.setattr(devices, "_WITHOUT", ("cuda",))
    with Without64Bits():
        got = NEEDING_FLOAT64[name](x.cuda())
    assert got.is_cuda
    assert_matches(got, want, 1e-4)


@pytest.mark.usefixtures("lowered_matmul_precision")
def test_lowered_matmul_precision_needs_no_float64(monkeypatch):
    monkeypatch.setattr(devices, "_WITHOUT", ("cpu",))
    monkeypatch.setattr(torch.Tensor, "double", None)
    assert gauss(torch.zeros(4, 9)).sum(1).tolist() == [[4]] * 4
