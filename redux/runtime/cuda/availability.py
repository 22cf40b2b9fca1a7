"""Whether kernels can be compiled for a device and run on it, and else what would mend that."""

import warnings
from functools import cache

import torch

from ...codegen.cuda.hardware import MMA_CAPABILITY, WGMMA_CAPABILITY, Gpu
from . import compiler, driver

LEAST_CAPABILITY = 70  # earlier GPUs take no constant structs of 32 KB as arguments, and have no independent lanes
_LEAST_NVRTC = 12, 6


def target(device: torch.device, engine: str) -> Gpu | None:
    """The GPU to generate kernels for. If they cannot run, None under "auto", and an error for a named engine."""
    if engine == "auto" and not is_nvidia(device):
        return None
    if not is_nvidia(device):
        raise ValueError(f"engine={engine!r} needs an NVIDIA GPU, and the data is on {device}: move it, or use 'torch'")
    problem = obstacle(device)
    if problem is None:
        return driver.gpu(device)
    if engine != "auto":
        raise (ImportError if missing_package() else RuntimeError)(f"engine={engine!r} cannot run. {problem}")
    _warn_once(problem)
    return None


@cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"redux runs on its slow 'torch' engine. {problem}", stacklevel=2)


def unavailable_engines(device: torch.device) -> dict[str, str]:
    """The engines that an NVIDIA GPU is too old or too new for, each with the end of a sentence that says why."""
    capability = driver.gpu(device).capability
    lacks = {} if capability == WGMMA_CAPABILITY else {"wgmma": "is for Hopper alone"}
    return lacks if capability >= MMA_CAPABILITY else lacks | {"mma": f"needs sm_{MMA_CAPABILITY}"}


def has_kernels(device: torch.device) -> bool:
    return is_nvidia(device) and obstacle(device) is None


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


@cache
def obstacle(device: torch.device) -> str | None:
    """Why kernels cannot run on this NVIDIA GPU, with the remedy; None if they can."""
    if problem := missing_package():
        return problem
    version = compiler.version()
    capability = driver.gpu(device).capability
    if version[0] > driver.version()[0]:
        return (
            f"NVRTC {dotted(version)} is newer than the driver, which is for CUDA {dotted(driver.version())}: "
            f"run `pip uninstall cupy-cuda{version[0]}x` and `{install_command()}`, or update the driver"
        )
    if capability < (least := max(min(compiler.capabilities()), LEAST_CAPABILITY)):
        remedy = ": builds of PyTorch and CuPy for CUDA 12 serve it" if capability >= LEAST_CAPABILITY else ""
        return f"{device} is sm_{capability}, and with NVRTC {dotted(version)} the kernels need sm_{least}{remedy}"
    return None


def missing_package() -> str | None:
    """What is wrong with CuPy or NVRTC, with the remedy; None if both work."""
    try:
        version = compiler.version()
    except ImportError as error:
        state = (
            "is not installed"
            if error.name in ("cupy", "cupy.cuda") and isinstance(error, ModuleNotFoundError)
            else f"does not load ({str(error).strip()})"
        )
        return f"CuPy {state}: run `{install_command()}`"
    except (OSError, RuntimeError) as error:
        return f"CuPy finds no NVRTC ({str(error).strip()}): run `{install_command()}`"
    if version < _LEAST_NVRTC:
        return f"NVRTC {dotted(version)} is older than {dotted(_LEAST_NVRTC)}: run `{install_command()}`"
    return None


def install_command() -> str:
    return f'pip install "redux-kernels[cuda{12 if (torch.version.cuda or "").startswith("12.") else 13}]"'


def dotted(version: tuple[int, int]) -> str:
    return "{}.{}".format(*version)
