"""The demo, the example, the benchmark command and the code in the manual."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import redux
from benchmarks import measure, workloads
from redux import LazyTensor, results
from redux.__main__ import main

from .conftest import TENSOR_ENGINE

ROOT = Path(__file__).parents[1]


def test_the_demo_passes():
    output = subprocess.check_output([sys.executable, "-m", "redux", "demo"], cwd=ROOT, text=True)
    assert output.count(f"engine {TENSOR_ENGINE}" if torch.cuda.is_available() else "engine torch") == 2
    assert "All results are right" in output


@pytest.mark.parametrize(
    ("name", "spoil"), [("total", lambda total: total * 1.0001), ("extremes", lambda both: (both[0], both[1].flip(0)))]
)
def test_the_demo_fails_on_a_wrong_result(monkeypatch, capsys, name, spoil):
    right = getattr(results, name)
    monkeypatch.setattr(results, name, lambda *arguments: spoil(right(*arguments)))
    monkeypatch.setattr(sys, "argv", ["redux", "demo"])
    assert main() == 1
    assert "WRONG" in capsys.readouterr().out


def test_the_example_learns():
    names = runpy.run_path(str(ROOT / "examples" / "fit_bandwidth.py"))
    assert names["before"] < 0.95 < names["after"]


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_code_in_the_manual_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec("\n".join(blocks), names)
    tensors = [value for value in names.values() if isinstance(value, torch.Tensor)]
    assert tensors
    assert all(tensor.isfinite().all() for tensor in tensors)


@pytest.mark.parametrize("workload", workloads.GPU, ids=lambda workload: workload.label)
def test_benchmarks_agree_with_their_references(workload, monkeypatch):
    monkeypatch.setattr(
        workloads, "_noise", lambda points, features, device: torch.randn(150, features) / features**0.5
    )
    monkeypatch.setattr(workloads, "POINTS", 150)
    data = tuple(tensor[..., :100, :] for tensor in workload.data(torch.device("cpu")))
    with redux.precision(workload.precision):
        error = measure.error(workload.run(LazyTensor, *data), workload, data)
    assert error <= (1e-5 if workload.precision == "accurate" and data[0].dtype != torch.float16 else 2e-3)
