"""No kernel leaves its memory or races, and equal inputs give equal bits."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ..conftest import TENSOR_ENGINES, needs_gpu
from ..support import ragged

sized = pytest.mark.parametrize(("features", "columns"), [(5, 901), (147, 333)])  # rows stay in registers, or stream
needs_sanitizer = pytest.mark.skipif(
    not shutil.which("compute-sanitizer"), reason="needs a GPU's toolkit, for compute-sanitizer"
)
tools = pytest.mark.parametrize("tool", ["memcheck", "racecheck"])


@needs_sanitizer
@tools
@sized
def test_compute_sanitizer(engine, features, columns, tool):
    if engine.device == "cpu":
        pytest.skip("needs a GPU")
    sanitize(tool, engine.name, features, columns)


@needs_sanitizer
@needs_gpu
@tools
def test_compute_sanitizer_while_skipping(tool):
    sanitize(tool, "auto", 5, 901)


@needs_sanitizer
@needs_gpu
@tools
@pytest.mark.parametrize("engine_name", TENSOR_ENGINES)
@pytest.mark.parametrize("features", [20, 147])
def test_compute_sanitizer_over_cells(tool, engine_name, features):
    sanitize(tool, engine_name, features, 333, "cells")


def sanitize(tool, engine, features, columns, *options):
    """Without PyTorch's cache, each tensor is an allocation of its own, whose bounds the tool knows."""
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "8"]
    if tool == "racecheck":  # PyTorch's own kernels would take minutes
        ours = r"reduce|merge|retake|prepare|schedule|keys|\w+_runs|leaves|enclose|pilot|sample\d+"
        ours += r"|boxes|itinerary|\w+_centres|label_sample|write_keys|measure_shells"
        ours += r"|build_ragged|list_tasks|sort_lists"
        command += ["--kernel-name", f"regex=^({ours})$"]
    command += [sys.executable, "-m", "tests.support.ragged", engine, str(features), str(columns), *options]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " results\n" in done.stdout
    assert ("SUMMARY: 0 errors" if tool == "memcheck" else "SUMMARY: 0 hazards") in done.stdout


@sized
def test_equal_inputs_give_equal_bits(engine, features, columns):
    """Between the runs, what is free of the memory is filled with other bits."""
    first = [*ragged.results(engine.name, features, columns, engine.device)]
    for filler in (255, 0, 127):
        litter = [
            torch.full((4**n,), filler, dtype=torch.uint8, device=engine.device) for n in range(4, 14) for _ in "abcd"
        ]
        del litter
        again = ragged.results(engine.name, features, columns, engine.device)
        assert all(torch.equal(a, b) for a, b in zip(first, again, strict=True))
