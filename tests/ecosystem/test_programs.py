"""The demo, the benchmark command and the code in the manual."""

import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import redux
from benchmarks import (
    data,
    endurance,
    features,
    hard,
    libraries,
    measure,
    peers,
    points,
    store,
    streaming,
    sweep,
    tables,
    workloads,
)
from redux import LazyTensor
from redux.__main__ import main
from redux.ops import autograd, request

from ..conftest import TENSOR_ENGINE, needs_gpu
from ..support.ranks import LOOPBACK
from .test_examples import python

ROOT = Path(__file__).parents[2]


def test_the_demo_passes():
    output = subprocess.check_output([sys.executable, "-m", "redux", "demo"], cwd=ROOT, text=True)
    engines = ["scan", TENSOR_ENGINE] if torch.cuda.is_available() else ["simd", "simd"]
    assert re.findall(r"engine (\w+)", output) == engines
    assert "All results are right" in output


@pytest.mark.parametrize(
    ("name", "spoil"),
    [("reduce", lambda state: (state[0] * 1.0001,)), ("smallest", lambda both: (both[0], both[1].flip(1)))],
)
def test_the_demo_fails_on_a_wrong_result(monkeypatch, capsys, name, spoil):
    right = getattr(autograd, name)
    monkeypatch.setattr(autograd, name, lambda *arguments: spoil(right(*arguments)))
    monkeypatch.setattr(sys, "argv", ["redux", "demo"])
    assert main() == 1
    assert "WRONG" in capsys.readouterr().out


def code_in(page):
    return "\n".join(re.findall(r"```py(?:thon)?\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))


PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RUN_AND_CHECK = """
import runpy, sys, torch
names = runpy.run_path(sys.argv[1], run_name="__main__")
tensors = {name: value.to_dense() for name, value in names.items() if isinstance(value, torch.Tensor)}
assert tensors, "the page computes no tensor"
print("not finite:", [name for name, tensor in tensors.items() if not tensor.isfinite().all()])
"""


@pytest.mark.parametrize("page", list(filter(code_in, PAGES)), ids=lambda page: page.relative_to(ROOT).as_posix())
def test_the_code_in_the_manual_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(code_in(page), encoding="utf-8")
    assert python(RUN_AND_CHECK, "page.py", folder=tmp_path).endswith("not finite: []\n")


def test_the_report_in_the_manual_is_the_real_one(tmp_path):
    page = ROOT / "docs" / "explain.md"
    (report,) = re.findall(r"```text\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    with contextlib.chdir(tmp_path), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code_in(page), {})
    assert printed.getvalue() == report
    assert all(
        (tmp_path / name).read_bytes() == (page.parent / name).read_bytes() for name in ("pairs.svg", "banks.svg")
    )


def torchrun(*arguments, **options):
    """Two ranks on the CPU, which meet at a free port on loopback."""
    rendezvous = "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *rendezvous, *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": LOOPBACK, "PYTHONPATH": str(ROOT)}
    return subprocess.check_output(command, env=environment, text=True, timeout=300, **options)


def test_the_ring_in_the_manual_runs_under_torchrun(tmp_path):
    _, program = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "scale.md").read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "ring.py").write_text(f"{program}\nprint(f'[{{int(nearest.max()) // 500}}]')", encoding="utf-8")
    assert torchrun("ring.py", cwd=tmp_path).count("[1]") == 2


def test_the_links_of_the_manual_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, name, anchor)


@pytest.fixture
def few_points(monkeypatch, tmp_path):
    monkeypatch.setattr(data, "user_cache_path", lambda *_, **__: tmp_path)
    monkeypatch.setattr(data, "_hidden_states", lambda device: torch.randn(500, 384))  # the model needs a download
    noise = data.noise  # it gives few points, but whole batches
    monkeypatch.setattr(data, "noise", lambda points, *others: noise(500 if points % 2048 else 2048, *others))
    monkeypatch.setattr(data, "POINTS", 500)
    scan = data.scan
    monkeypatch.setattr(data, "scan", lambda points, *others: scan(500, *others))


# Groups cannot be cut to 100 points, so test_benchmarks.py checks those workloads on a few whole groups.
UNGROUPED = [workload for workload in workloads.GPU if not workload.name.startswith(("small-molecules", "ragged-"))]


@pytest.mark.parametrize("workload", UNGROUPED, ids=lambda workload: workload.label)
def test_benchmarks_agree_with_their_references(workload, few_points):
    given = workload.data(torch.device("cpu"))
    tensors = tuple(tensor[..., :100, :] if tensor.dim() > 1 else tensor for tensor in given)
    with redux.precision(workload.precision):
        errors = measure.errors(workload.formula.run(LazyTensor, *tensors), workload.formula, tensors)
    tolerance = 1e-5 if workload.precision == "accurate" and tensors[0].dtype != torch.float16 else 2e-3
    assert errors.whole <= tolerance
    if workload.precision == "accurate":
        assert errors.worst_row <= max(2 * tolerance, 10 * (measure.dense_worst_row(workload.formula, tensors) or 0))


def printed_rows(monkeypatch, capsys, command, *arguments):
    monkeypatch.setattr(sys, "argv", ["benchmark", *arguments])
    monkeypatch.setattr(measure, "_TIMED_SECONDS", 0)
    monkeypatch.setattr(peers, "keops", lambda formula: None)
    command.main()
    return [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")][1:]


def saved_figures(folder, benchmark):
    return [row.figures for row in store.read(folder / f"{benchmark}.jsonl").values()]


def rendered_works(folder, table):
    """The first cell of each line of the table that the saved results give."""
    return re.findall(r"^\| (.*?) \|", tables.table(table, folder), re.MULTILINE)[1:]


@pytest.mark.parametrize(
    ("name", "options", "clouds"),
    [("hard-sums", [], data.HARD), ("hard-searches", ["--neighbours"], data.HARD | data.TIED)],
    ids=["sums", "searches"],
)
def test_the_benchmark_of_hard_data(monkeypatch, capsys, tmp_path, name, options, clouds):
    rows = printed_rows(monkeypatch, capsys, hard, "--points", "200", *options, "--save", str(tmp_path))
    assert [row[0] for row in rows] == rendered_works(tmp_path, name) == list(clouds)
    assert all(float(row[-1]) <= 1e-4 for row in rows)
    for figures in saved_figures(tmp_path, name):  # one of the sums is a gradient, whose rows may be off by 2e-4
        assert figures["worst_row"] <= max(2e-4, 10 * figures.get("dense_worst_row", 0))


def test_the_plot_against_the_features(monkeypatch, capsys, tmp_path):
    files = "--plot", str(tmp_path / "plot.svg"), "--save", str(tmp_path)
    rows = printed_rows(monkeypatch, capsys, features, "--points", "50", *files)
    assert [rows[0][0], rows[-1][0]] == ["1", "1024"]
    assert all(float(row[-2]) <= 1e-5 for row in rows)
    assert "dense PyTorch" in (tmp_path / "plot.svg").read_text(encoding="utf-8")
    assert rendered_works(tmp_path, "features") == ["redux, ms", "dense PyTorch, ms"]


def test_the_plot_against_the_points(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(request.host_data, "uses_gpu", True)  # the command sets it, and monkeypatch restores it
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "")
    options = "--device", "cpu", "--most", "10000", "--plot", str(tmp_path / "plot.svg")
    rows = printed_rows(monkeypatch, capsys, points, *options)
    assert [row[2] for row in rows] == ["redux", "redux", "SciPy's k-d tree"] * 2
    assert all(float(row[-1]) <= 1e-5 for row in rows)
    assert "10,000" in (tmp_path / "plot.svg").read_text(encoding="utf-8")


def test_the_benchmark_of_endurance(monkeypatch, capsys, tmp_path):
    rows = printed_rows(monkeypatch, capsys, endurance, "--calls", "40", "--points", "50", "--save", str(tmp_path))
    first, *_, last = rows
    assert (first[0], last[0], last[-1].strip("| ")) == ("8", "40", first[-1].strip("| "))
    assert rendered_works(tmp_path, "endurance") == [row[0] for row in rows]


def test_the_benchmark_of_libraries(monkeypatch, capsys, tmp_path):
    names = ["geomloss-d64", "gpytorch-d64", "multiscale-d3"]
    options = "--points", "40", "--no-peers", "--save", str(tmp_path)
    rows = printed_rows(monkeypatch, capsys, libraries, *options, "--only", *names)
    assert [row[0] for row in rows] == rendered_works(tmp_path, "libraries") == names
    assert all(float(row[1]) > 0 for row in rows)


@needs_gpu
@pytest.mark.parametrize("arguments", [("gauss-d16", "gauss-d3"), ("knn-d3-k10", "--engine", "fma")])
def test_the_sweep_of_tiles(monkeypatch, capsys, few_points, arguments):
    ((label, shapes, *_, ratio),) = printed_rows(monkeypatch, capsys, sweep, *arguments)
    assert label == arguments[0]
    assert int(shapes) > 1
    assert float(ratio) >= 1


@needs_gpu
def test_the_benchmark_of_streaming(monkeypatch, capsys, tmp_path):
    sizes = "--queries", "100", "--points", "200000", "--memory", "5e7"
    rows = printed_rows(monkeypatch, capsys, streaming, *sizes, "--folder", str(tmp_path), "--save", str(tmp_path))
    assert [float(row[4]) <= 1e-5 and float(row[5]) <= 1e-5 for row in rows] == [True] * 3
    assert rendered_works(tmp_path, "streaming") == [row[0] for row in rows]


def test_the_benchmark_of_the_ring(tmp_path):
    output = torchrun("-m", "benchmarks.ring", "--points", "200", "--save", str(tmp_path))
    rows = re.findall(r"\| 2 \| (\S+) \| \S+ \| (\S+) \|", output)
    assert [float(milliseconds) > 0 and float(error) <= 1e-5 for milliseconds, error in rows] == [True] * 4
    assert rendered_works(tmp_path, "ranks") == rendered_works(store.FOLDER, "ranks")
