"""The caches of kernels, on disk and in memory. Most of this needs NVRTC, and no GPU."""

import errno
import gc
import importlib
import math
import os
import pkgutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import platformdirs
import pytest
import torch

import redux
from redux import Vi, Vj
from redux.__main__ import main
from redux.formulas.graph import nodes_in_use
from redux.runtime import cache
from redux.runtime.cpu import schedule
from redux.runtime.cuda import compiler, driver, kernels, launches, operands, scripts

from ..conftest import needs_gpu
from ..support.dense import Dense, assert_matches

pytest.importorskip("cupy")

SOURCE = 'extern "C" __global__ void kernel(int* out) { *out = 1; }'
CACHED = [
    function
    for module in pkgutil.walk_packages(redux.__path__, "redux.")
    if not module.name.startswith(("redux.compat.path", "redux.sklearn"))
    for function in vars(importlib.import_module(module.name)).values()
    if hasattr(function, "cache_info") and function.__module__ == module.name
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("REDUX_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


BY_SIZE = launches.dense, operands.lay_out, scripts.script, schedule._dense


def forget_kernels():
    for function in (kernels.kernels, kernels.refreshing, *BY_SIZE):
        function.cache_clear()
    gc.collect()


def test_a_second_request_compiles_nothing(monkeypatch):
    first = compiler.cubin(SOURCE, 80)
    monkeypatch.delattr(compiler, "compile_source")
    assert compiler.cubin(SOURCE, 80) == first


def test_the_architecture_is_part_of_the_key():
    assert compiler.cubin(SOURCE, 80) != compiler.cubin(SOURCE, 90)


def test_a_truncated_entry_is_rebuilt(folder):
    first = compiler.cubin(SOURCE, 80)
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:1000])
    assert compiler.cubin(SOURCE, 80) == first
    assert entry.read_bytes() == whole


def refusing(number):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    return refuse


FAULTS = {
    "truncated": lambda folder, patch: [os.truncate(entry, 100) for entry in folder.glob("*")],
    "a file": lambda folder, patch: patch.setenv("REDUX_CACHE_DIR", __file__),
    "read-only": lambda folder, patch: [cache.trim(0), patch.setattr(os, "mkdir", refusing(errno.EROFS))],
    "full": lambda folder, patch: [cache.trim(0), patch.setattr(Path, "write_bytes", refusing(errno.ENOSPC))],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_folder_only_costs_time(engine, fault, folder, monkeypatch):
    x, y = torch.randn(2, 40, 16)
    square, binary = Vi(x.to(engine.device)).sqdist(Vj(y.to(engine.device))), compiler.cubin(SOURCE, 80)
    forget_kernels()
    square.sum(1, engine=engine.name)
    forget_kernels()
    with monkeypatch.context() as patch:
        FAULTS[fault](folder, patch)
        assert compiler.cubin(SOURCE, 80) == binary
        first = square.sum(1, engine=engine.name)
        patch.delattr(compiler, "compile_source")
        assert torch.equal(square.sum(1, engine=engine.name), first)
    assert_matches(first, Dense(x[:, None]).sqdist(y[None]).sum(1), 1e-6)
    assert all(entry.suffix == ".cubin" for entry in folder.iterdir())


def test_eight_cold_processes_at_once(folder):
    """They are forked when the imports are done, so that they do compile at the same time."""
    program = f"""
import multiprocessing, torch
from redux import Vi, Vj
from redux.runtime.cuda import compiler

def work(seed):
    barrier.wait()
    assert compiler.cubin({SOURCE!r}, 80)[1:4] == b"ELF"
    x = torch.full((9, 16), float(seed), device="cuda" if torch.cuda.is_available() else "cpu")
    return int((Vi(x) | Vj(x)).sum(1)[0])

barrier = multiprocessing.get_context("fork").Barrier(8)
print(multiprocessing.get_context("fork").Pool(8).map(work, range(8), 1))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"{[144 * n * n for n in range(8)]}\n"
    assert all(entry.suffix == ".cubin" for entry in folder.iterdir())


def test_the_least_recently_used_entries_go(folder, monkeypatch):
    monkeypatch.setenv("REDUX_CACHE_MB", "1")
    for age, key in enumerate("abc"):
        cache.write(key, bytes(300_000))
        os.utime(cache.entries()[0][0], (age, age))
    (folder / "mine.cubin").write_bytes(bytes(2_000_000))
    assert cache.read("a")
    cache.write("d", bytes(300_000))
    assert [key for key in "abcd" if cache.read(key)] == ["a", "c", "d"]
    assert (folder / "mine.cubin").exists()


def test_few_writes_scan_the_folder_and_it_stays_near_its_limit(monkeypatch):
    monkeypatch.setenv("REDUX_CACHE_MB", "4")
    with mock.patch.object(cache, "entries", wraps=cache.entries) as scans:
        for number in range(1000):
            cache.write(str(number), bytes(10_000))
    assert 0 < scans.call_count < 150
    assert 3.9e6 < sum(size for _, size in cache.entries()) < 4.5e6


def test_the_default_folder_is_the_platforms(monkeypatch):
    monkeypatch.delenv("REDUX_CACHE_DIR")
    assert cache.folder() == platformdirs.user_cache_path("redux", appauthor=False)


def test_a_limit_must_be_a_number(monkeypatch):
    monkeypatch.setenv("REDUX_CACHE_MB", "1G")
    with pytest.raises(ValueError, match=r"REDUX_CACHE_MB .* whole megabytes, not '1G'"):
        compiler.cubin(SOURCE, 80)


def test_the_cache_can_be_cleared(folder, monkeypatch, capsys):
    compiler.cubin(SOURCE, 80)
    (folder / "notes.txt").write_text("mine")
    monkeypatch.setattr(sys, "argv", ["redux", "clear-cache"])
    assert main() == 0
    assert "Deleted 1 kernels" in capsys.readouterr().out
    assert [entry.name for entry in folder.iterdir()] == ["notes.txt"]


def test_only_facts_of_the_machine_are_cached_without_a_bound():
    unbounded = {function.__name__ for function in CACHED if function.cache_info().maxsize is None}
    of_devices = {
        "gpu",
        "obstacle",
        "scheduling",
        "merging",
        "_sort_kernels",
        "_division_kernels",
        "_kernels",
        "_sorting",
    }
    assert unbounded == {"headers", "has_gpu", "_warn_once", "_cupy", "_library", *of_devices}


def test_new_sizes_and_numbers_do_no_symbolic_work(engine):
    def step(n):
        x, y = (torch.randn(count, 16, device=engine.device, requires_grad=True) for count in (30 + n, 90 - n))
        kernel = (-Vi(x).sqdist(Vj(y)) / (20.0 + n)).exp() / len(y)
        (kernel.sum(1, engine=engine.name) + kernel.Kmin(2 + n, 1, engine=engine.name)).sum().backward()
        return [f.cache_info().misses for f in CACHED if f not in BY_SIZE]

    step(0)
    assert step(1) == step(2) == step(9)


def test_formulas_are_forgotten_with_the_caches():
    Vi(torch.ones(2, 4321)).sqdist(Vj(torch.ones(3, 4321))).sum(1)
    assert any(node.size == 4321 for node in nodes_in_use())
    for function in CACHED:
        function.cache_clear()
    gc.collect()
    assert not any(node.size == 4321 for node in nodes_in_use())


@needs_gpu
def test_forgotten_kernels_are_unloaded_unless_a_graph_holds_them(monkeypatch):
    x, graph, unloaded = torch.ones(9, 16, device="cuda"), torch.cuda.CUDAGraph(), []
    dot, binding = Vi(x) | Vj(x), driver._cupy().driver
    forget_kernels()
    dot.sum(1)
    with torch.cuda.graph(graph):
        replayed = dot.sum(1)
    dot.square().sum(1)
    forget_kernels()
    monkeypatch.setattr(binding, "moduleUnload", lambda handle, f=binding.moduleUnload: unloaded.append(f(handle)))
    assert (-dot).sum(1)[0] == -144
    assert len(unloaded) == 2
    graph.replay()
    assert replayed[0] == 144


@needs_gpu
@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_unloading_leaves_the_capture_of_another_thread_alone(mode):
    x, graph = torch.ones(9, 16, device="cuda"), torch.cuda.CUDAGraph()
    binary, queued = compiler.cubin(SOURCE, driver.gpu(x.device).capability), (Vi(x) | Vj(x)).cos().sum(1)
    forget_kernels()
    assert driver._unused
    with torch.cuda.graph(graph, capture_error_mode=mode), ThreadPoolExecutor(1) as other:
        doubled = x + x
        other.submit(driver.Module, binary, x.device).result()
        doubled += 1
    graph.replay()
    assert len(driver._unused) <= 1  # that thread's own
    assert (doubled == 3).all() and queued[0].item() == pytest.approx(9 * math.cos(16))
