"""`python -m redux doctor`: what is installed, which engines work, and how to mend the rest."""

import os
import platform
import tempfile
from importlib import metadata
from typing import Any

import torch

from ..lazytensor import Vi, Vj
from ..runtime import cache
from ..runtime.cpu.backend import CpuBackend
from ..runtime.cpu.compiler import host
from ..runtime.cuda import availability, compiler, driver
from ..runtime.cuda.availability import dotted
from ..runtime.cuda.backend import CudaBackend
from ..runtime.dispatch import WITHOUT_KERNELS

_TOLERANCE = 1e-5


def main() -> bool:
    """Prints the report, and returns whether nothing is left to mend. To have no GPU is no fault."""
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    _line("Python", platform.python_version())
    _line("PyTorch", f"{torch.__version__}, built {build}")
    _packages()
    remedies = _cache()
    print(f"\nCPU: {host().name}, with vectors of {8 * host().vector_bytes} bits")
    for engine in (*CpuBackend.engines, WITHOUT_KERNELS.engine):
        remedies += _try(engine, torch.device("cpu"))
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        remedies += _gpu(torch.device("cuda", index))
    if not torch.cuda.is_available():
        print(f"\nPyTorch sees no GPU. To use an NVIDIA one, {_way_to_a_gpu()}.")
    print("\nTo mend:" if remedies else "\nNothing to mend.")
    for remedy in dict.fromkeys(remedies):
        print(f"- {remedy}")
    return not remedies


def _line(name: str, text: str) -> None:
    print(f"  {name:<9}{text}")


def _packages() -> None:
    builds = {each.name: each.version for each in metadata.distributions() if str(each.name).startswith("cupy")}
    _line("llvmlite", metadata.version("llvmlite"))
    _line("CuPy", ", ".join(f"{name} {version}" for name, version in builds.items()) or "none")
    _line("NVRTC", "none that works" if availability.missing_package() else dotted(compiler.version()))


def _cache() -> list[str]:
    """Prints the cache's size and tries to write to it. Returns the remedies for what fails."""
    try:
        sizes = [size for _, size in cache.entries()]
        used = f"{len(sizes):,} kernels, {sum(sizes) / 1e6:,.0f} of {cache.most_bytes() / 1e6:,.0f} MB"
        _line("Cache", f"{cache.folder()}: {used}")
        cache.folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache.folder(), buffering=0) as probe:
            probe.write(b"0")
    except ValueError as error:
        return [str(error)]
    except OSError as error:
        return [f"Each process compiles anew, since the cache cannot be written ({error}): set REDUX_CACHE_DIR"]
    return []


def _way_to_a_gpu() -> str:
    steps = ["check that `nvidia-smi` lists it" if torch.version.cuda else "install a build of PyTorch for CUDA"]
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        steps.append(f"check CUDA_VISIBLE_DEVICES, which is {os.environ['CUDA_VISIBLE_DEVICES']!r}")
    if availability.missing_package():
        steps.append(f"run `{availability.install_command()}`")
    return ", and ".join(steps)


def _gpu(device: torch.device) -> list[str]:
    """Describes a GPU and tries every engine on it. Returns the remedies for what fails."""
    print(f"\nGPU {device.index}: {torch.cuda.get_device_name(device)}")
    if not availability.is_nvidia(device):
        return _try(WITHOUT_KERNELS.engine, device)
    gpu = driver.gpu(device)
    memory = torch.cuda.get_device_properties(device).total_memory
    _line("Chip", f"sm_{gpu.capability}, {memory / 2**30:.0f} GiB, {gpu.shared_bytes // 1024} KiB shared by a block")
    _line("Driver", "not read, without CuPy" if availability.missing_package() else f"CUDA {dotted(driver.version())}")
    problem = availability.obstacle(device)
    remedies = [problem] if problem else []
    lacks = dict.fromkeys(CudaBackend.engines if problem else (), "cannot run")
    lacks |= availability.unavailable_engines(device)
    for engine in (*CudaBackend.engines, WITHOUT_KERNELS.engine):
        if engine in lacks:
            _line(engine, lacks[engine])
        else:
            remedies += _try(engine, device)
    return remedies


def _try(engine: Any, device: torch.device) -> list[str]:
    """Checks an engine's Gaussian sum against float64, and prints the verdict. Returns the remedy if it fails."""
    x, y = torch.randn(2, 70, 32, generator=torch.Generator().manual_seed(0)) / 6
    exact = (-torch.cdist(x.double(), y.double()).square()).exp().sum(1, keepdim=True)
    try:
        found = (-Vi(x.to(device)).sqdist(Vj(y.to(device)))).exp().sum(1, engine=engine).cpu()
    except Exception as error:
        _line(engine, "FAILS")
        return [f"The {engine} engine fails on {device}. {type(error).__name__}: {error}"]
    relative = float((found - exact).norm() / exact.norm())
    _line(engine, f"{'works' if relative <= _TOLERANCE else 'is WRONG'}, with an error of {relative:.0e}")
    return [] if relative <= _TOLERANCE else [f"The {engine} engine is wrong on {device}: avoid it, and report this"]
