"""`python -m redux doctor`, and installations that lack something."""

import re
import subprocess
import sys

import pytest
import torch

from redux.__main__ import main
from redux.codegen.cuda.hardware import Gpu
from redux.ops import autograd
from redux.runtime.cuda import availability, compiler, driver

from ..conftest import is_hopper, needs_gpu


@pytest.fixture
def doctor(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["redux", "doctor"])
    return lambda: (main(), capsys.readouterr().out)


def test_a_sound_installation(doctor):
    status, report = doctor()
    engines = ["wgmma"] * is_hopper + ["mma", "wmma", "fma", "direct", "torch"] * torch.cuda.is_available()
    assert (status, re.findall(r"(\w+) +works", report)) == (0, ["simd", "torch", *engines])
    assert all(word in report for word in ("PyTorch", "CuPy", "NVRTC", "of 2,000 MB", "Nothing to mend"))
    assert ("Driver   CUDA" if engines else "sees no GPU") in report


@pytest.mark.parametrize(
    ("fault", "words"), [(lambda *_: 1 / 0, "FAILS"), (lambda *_: (torch.ones(1, 70, 1),), "WRONG")]
)
def test_a_faulty_engine(doctor, monkeypatch, fault, words):
    monkeypatch.setattr(autograd, "reduce", fault)
    status, report = doctor()
    assert status == 1
    assert words in report


def test_a_cache_that_cannot_be_written(doctor, monkeypatch):
    monkeypatch.setenv("REDUX_CACHE_DIR", __file__)
    status, report = doctor()
    assert status == 1
    assert "set REDUX_CACHE_DIR" in report


@pytest.mark.parametrize(
    ("nvrtc", "of_driver", "sm", "words"),
    [
        ((13, 0), (13, 0), 90, None),
        ((12, 9), (12, 2), 70, None),
        (ModuleNotFoundError(name="cupy"), None, 90, r'CuPy is not installed: run `pip install "redux-kernels\[cuda12'),
        (ImportError("no libcudart"), None, 90, r"CuPy does not load \(no libcudart\)"),
        (RuntimeError("no libnvrtc"), None, 90, r"finds no NVRTC \(no libnvrtc\): run `pip install"),
        ((12, 1), (12, 8), 90, "older than 12.6"),
        ((13, 0), (12, 8), 90, r"newer than the driver.*pip uninstall cupy-cuda13x.*\[cuda12\]"),
        ((13, 0), (13, 0), 70, "need sm_75: builds .* for CUDA 12"),
        ((12, 8), (12, 8), 61, "is sm_61.*need sm_70$"),
    ],
)
def test_each_obstacle_has_its_remedy(monkeypatch, nvrtc, of_driver, sm, words):
    def version():
        if isinstance(nvrtc, Exception):
            raise nvrtc
        return nvrtc

    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(compiler, "version", version)
    monkeypatch.setattr(compiler, "capabilities", lambda: (75, 90) if nvrtc[0] == 13 else (50, 70, 90))
    monkeypatch.setattr(driver, "version", lambda: of_driver)
    monkeypatch.setattr(driver, "gpu", lambda device: Gpu(sm, 2**16))
    found = availability.obstacle.__wrapped__(torch.device("cuda", 0))
    assert found is None if words is None else re.search(words, found)


@needs_gpu
def test_without_cupy_the_torch_engine_serves_with_one_warning():
    program = """
import sys, warnings
sys.modules["cupy"] = None
import pytest, torch
from redux import Vi, Vj
from redux.cli import doctor

x = torch.randn(50, 32, device="cuda")
square = Vi(x).sqdist(Vj(x))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert torch.equal(square.sum(1), square.sum(1, engine="torch"))
    assert square.argmin(1).flatten().tolist() == list(range(50))
print([str(warning.message) for warning in caught])
with pytest.raises(ImportError, match="pip install"):
    square.sum(1, engine="mma")
assert not doctor.main()
"""
    warned, *_, remedy = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert warned.count('CuPy is not installed: run `pip install "redux-kernels[cuda') == 1
    assert remedy.startswith("- CuPy is not installed")
