"""The benchmarks' stored results, and the tables that are rendered from them."""

import re
import shutil
import sys
from dataclasses import replace

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import data, gallery, graphs, libraries, measure, peers, store, tables, threads, workloads
from redux import LazyTensor

from ..support import processors


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_pages_show_the_stored_results(page):
    text = page.read_text(encoding="utf-8")
    assert text == tables.render(text, store.FOLDER), "run python -m benchmarks.tables"


def test_every_table_is_on_a_page_and_every_published_workload_in_a_table():
    text = "".join(page.read_text(encoding="utf-8") for page in tables.PAGES)
    assert sorted(re.findall(r"<!-- table: (\S+) -->", text)) == sorted(tables.TABLES)
    assert text.count("<!-- end of table -->") == len(tables.TABLES)
    assert [workload.label for workload in workloads.PUBLISHED if f"\n| {workload.label} | " not in text] == []


def test_the_stored_results_have_the_sizes_that_the_pages_describe():
    def sizes(benchmark):
        return {row.figures["points"] for row in store.read(store.FOLDER / f"{benchmark}.jsonl").values()}

    assert sizes("features") == sizes("hard-sums") == sizes("hard-searches") == {data.POINTS}
    assert sizes("libraries") == {data.POINTS * work.size_factor for work in libraries.WORKS.values()}
    assert (sizes("streaming"), sizes("ring"), sizes("endurance")) == ({50_000_000}, {5000}, {3000})


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs a command on 50 points a side, and on copies of the stored results and of the pages."""
    monkeypatch.setattr(store, "FOLDER", shutil.copytree(store.FOLDER, tmp_path / "results"))
    monkeypatch.setattr(tables, "PAGES", [shutil.copy(page, tmp_path / page.name) for page in tables.PAGES])
    monkeypatch.setattr(data, "noise", lambda points, features, device: torch.randn(50, features) / features**0.5)
    monkeypatch.setattr(measure, "_TIMED_SECONDS", 0)
    # The command sets these, and monkeypatch restores them.
    for name in ("REDUX_CACHE_DIR", "CUDA_CACHE_DISABLE", "XLA_PYTHON_CLIENT_PREALLOCATE"):
        monkeypatch.setenv(name, "")

    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", ["benchmark", *map(str, arguments)])
        module.main()

    return run


def cpu_line(work):
    """The cells of this work in the CPU's table."""
    _, rest = tables.PAGES[0].read_text(encoding="utf-8").split("<!-- table: cpu -->\n")
    lines = rest.partition("<!-- end of table -->")[0].splitlines()
    (line,) = (line for line in lines if line.startswith(f"| {work} |"))
    return dict(zip(*(each[2:-2].split(" | ") for each in (lines[0], line)), strict=True))


def test_a_run_without_peers_replaces_only_its_own_rows(run):
    before = store.read(store.FOLDER / "cpu.jsonl")
    run(command, "gauss-d3", "--device", "cpu", "--no-peers", "--save", store.FOLDER)
    after = store.read(store.FOLDER / "cpu.jsonl")
    assert list(after) == list(before)
    assert [key for key in after if after[key] != before[key]] == [("gauss-d3", "redux")]
    ours, peer = after["gauss-d3", "redux"], after["gauss-d3", "keops"]
    assert ours.device == store.device_name(torch.device("cpu")) and not ours.note
    assert f"PyTorch {torch.__version__.partition('+')[0]}" in ours.versions

    run(tables)
    cells = cpu_line("gauss-d3")
    assert float(cells["ms"]) == pytest.approx(ours.figures["ms"], rel=0.01)
    assert cells["Ratio"] == f"{peer.figures['ms'] / ours.figures['ms']:.2f}"
    assert f"{ours.device} for redux" in tables.PAGES[0].read_text(encoding="utf-8")


def test_a_file_from_another_machine_is_merged(run, monkeypatch, tmp_path):
    """redux stands in for the peer, which is no dependency."""
    monkeypatch.setattr(command, "peer_of", lambda workload: lambda *data: workload.formula.run(LazyTensor, *data))
    before = store.read(store.FOLDER / "cpu.jsonl")
    run(command, "knn-d64-*", "--device", "cpu", "--save", tmp_path / "out")
    brought = store.read(tmp_path / "out" / "cpu.jsonl")
    assert list(brought) == [("knn-d64-k10", "redux"), ("knn-d64-k10", "faiss")]
    assert store.read(store.FOLDER / "cpu.jsonl") == before

    run(tables, tmp_path / "out" / "cpu.jsonl")
    assert store.read(store.FOLDER / "cpu.jsonl") == before | brought
    peer_ms = brought["knn-d64-k10", "faiss"].figures["ms"]
    assert float(cpu_line("knn-d64-k10")["Peer's ms"]) == pytest.approx(peer_ms, rel=0.01)


def test_a_forced_engine_has_rows_of_its_own(run, tmp_path):
    run(command, "gauss-d3", "--device", "cpu", "--no-peers", "--engine", "torch", "--save", tmp_path)
    assert list(store.read(tmp_path / "cpu.jsonl")) == [("gauss-d3", "redux-torch")]


def test_the_threads_are_timed_up_to_pytorchs_number(run, tmp_path):
    with processors.threads(3):
        run(threads, "gauss-d3", "--save", tmp_path)
        assert torch.get_num_threads() == 3
    assert list(store.read(tmp_path / "threads.jsonl")["gauss-d3", "redux"].figures) == ["1", "2", "3"]


def test_the_gallery_times_the_gradients_of_the_formulas_that_have_some(run, tmp_path):
    run(gallery, "gauss", "k-means", "--device", "cpu", "--points", 50, "--no-peers", "--save", tmp_path)
    rows = store.read(tmp_path / "gallery-cpu.jsonl")
    assert {row.work: "gradients_ms" in row.figures for row in rows.values()} == {"gauss 50": True, "k-means 50": False}


def test_a_file_of_no_benchmark_is_refused(run, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run(tables, shutil.copy(store.FOLDER / "gpu.jsonl", tmp_path / "mine.jsonl"))
    assert "gpu.jsonl" in capsys.readouterr().err
    assert not (store.FOLDER / "mine.jsonl").exists()


def errors_of(formula, given, spoil=lambda result: result):
    return measure.errors(spoil(formula.run(LazyTensor, *given)), formula, given)


GROUPINGS = [("ranges", False), ("labels", False), ("labels", True)]


@pytest.mark.parametrize(("grouping", "is_shuffled"), GROUPINGS)
def test_the_molecules_forces_are_judged(device, grouping, is_shuffled):
    formula, given = graphs.coulomb(grouping), graphs.molecules(60, is_shuffled)(torch.device(device))
    assert errors_of(formula, given).whole < 1e-6
    assert errors_of(formula, given, lambda forces: forces / 2).whole == pytest.approx(0.5, rel=1e-4)


@pytest.mark.parametrize(("grouping", "is_shuffled"), GROUPINGS)
def test_both_ragged_searches_are_judged_within_their_groups(device, grouping, is_shuffled):
    formula, given = graphs.ragged_neighbours(grouping), graphs.ragged_clouds(3, is_shuffled)(torch.device(device))
    assert errors_of(formula, given) == (0, 0)
    assert 0.4 < errors_of(formula, given, lambda found: [found[0], found[0]]).whole <= 0.5


def test_a_radius_graph_has_its_degree_and_is_judged(device):
    given = graphs.scan(3000)(torch.device(device))
    edges = graphs.RADIUS.run(LazyTensor, *given).edge_index
    assert edges.shape[1] / 3000 == pytest.approx(32, rel=1e-3)
    assert errors_of(graphs.RADIUS, given) == errors_of(graphs.TEN_NEAREST, given) == (0, 0)
    for spoiled in (edges[:, ::2], edges.repeat(1, 2), torch.stack([edges[0].flip(0), edges[1]])):
        assert measure.errors(spoiled, graphs.RADIUS, given).whole > 0.4


def test_scipy_lists_the_same_edges():
    (workload,) = workloads.matching(workloads.CPU, ["scan-radius-100k"], pytest.fail)
    given = graphs.scan(3000)(torch.device("cpu"))
    assert measure.errors(peers.peer_of(workload)(*given), workload.formula, given) == (0, 0)


def test_a_peer_that_does_other_work_takes_that_works_data(run, monkeypatch, tmp_path):
    """redux stands in for the peer. Its ranges would be wrong for the shuffled points."""
    (shuffled,) = workloads.matching(workloads.GRAPHS, ["small-molecules-shuffled"], pytest.fail)
    in_order = replace(shuffled.peers_work, data=graphs.molecules(30))
    monkeypatch.setattr(data, "noise", lambda points, features, device: torch.randn(points, features))
    monkeypatch.setattr(workloads, "CPU", [replace(shuffled, data=graphs.molecules(30, True), peers_work=in_order)])
    monkeypatch.setattr(peers, "keops_class", lambda: LazyTensor)
    run(command, "--device", "cpu", "--save", tmp_path)
    rows = store.read(tmp_path / "cpu.jsonl")
    assert list(rows) == [(shuffled.label, "redux"), (shuffled.label, "keops")]
    assert all(row.figures["error"] < 1e-6 for row in rows.values())
