"""The modules of PyKeOps 2.3 and keopscore, made of redux's names."""

import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import cluster, complexes, genred, lazytensor
from .. import numpy as on_arrays
from ..ops import request
from ..runtime import cache
from . import dense_numpy, dense_torch, health

_GENERIC = ["Genred", "KernelSolve", "generic_sum", "generic_logsumexp", "generic_argmin", "generic_argkmin"]
_LAZY = ["LazyTensor", "Vi", "Vj", "Pm"]


class _Module(ModuleType):
    is_redux = True


class _Flags(_Module):
    """A module with PyKeOps's flags, which programs assign to keep host data off the GPU, or to choose a GPU."""

    @property
    def use_cuda(self) -> bool:
        return request.host_data.uses_gpu and request.has_gpu()

    @use_cuda.setter
    def use_cuda(self, flag: bool) -> None:
        request.host_data.uses_gpu = bool(flag)

    gpu_available = use_cuda

    @property
    def default_device_id(self) -> int:
        return request.host_data.device_id or 0

    @default_device_id.setter
    def default_device_id(self, number: int) -> None:
        request.host_data.device_id = number


def get_build_folder() -> str:
    return str(cache.folder())


def set_build_folder(path: str | os.PathLike[str] | None = None) -> None:
    """Sets the folder of the kernel cache. Without a path, it restores the default."""
    os.environ["REDUX_CACHE_DIR"] = "" if path is None else str(Path(path).expanduser().absolute())


def clean_pykeops(recompile_jit_binaries: bool = True) -> None:
    """Deletes the compiled kernels on disk."""
    cache.trim(0)


def set_verbose(flag: bool) -> None:
    """Sets `pykeops.verbose`, which programs may read. redux prints nothing either way."""
    sys.modules["pykeops"].__dict__["verbose"] = bool(flag)


def _of(module: ModuleType, names: list[str]) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


def _binding(name: str, names: dict[str, Any], clusters: ModuleType, utils: ModuleType) -> dict[str, dict[str, Any]]:
    """The members of `pykeops.torch` or `pykeops.numpy`, and of its submodules, by module name."""
    return {
        name: {**names, "__all__": _LAZY + _GENERIC},
        f"{name}.cluster": _of(clusters, [*cluster.__all__, "__all__"]),
        f"{name}.operations": {"KernelSolve": names["KernelSolve"]},
        f"{name}.utils": _of(utils, utils.__all__),
    }


def _pykeops() -> dict[str, dict[str, Any]]:
    if "KEOPS_CACHE_FOLDER" in os.environ:
        os.environ.setdefault("REDUX_CACHE_DIR", str(Path(os.environ["KEOPS_CACHE_FOLDER"], "redux")))
    functions = get_build_folder, set_build_folder, clean_pykeops, set_verbose
    verbose = "0" not in (os.environ.get("PYKEOPS_VERBOSE"), os.environ.get("KEOPS_VERBOSE"))
    on_tensors = _of(lazytensor, _LAZY) | _of(genred, _GENERIC) | _of(complexes, ["ComplexLazyTensor"])
    return {
        "pykeops": {
            **{"__version__": "2.3", "verbose": verbose, "show_cuda_status": False},
            **{function.__name__: function for function in functions},
            **_of(health, health.__all__),
        },
        "pykeops.config": {"torch_found": True, "numpy_found": True, "get_build_folder": get_build_folder},
        "pykeops.common": {},
        "pykeops.common.gpu_utils": {"get_gpu_number": health.get_gpu_number},
        **_binding("pykeops.torch", on_tensors, cluster, dense_torch),
        **_binding("pykeops.numpy", _of(on_arrays, list(on_tensors)), on_arrays.cluster, dense_numpy),
    }


def _keopscore() -> dict[str, dict[str, Any]]:
    return {
        "keopscore": {"__version__": "2.3", "auto_factorize": False},
        "keopscore.config": {},
        "keopscore.config.config": {},
    }


def register(package: str) -> None:
    """Puts the stand-ins for "pykeops" or "keopscore", and for its submodules, in `sys.modules`."""
    for name, members in (_pykeops() if package == "pykeops" else _keopscore()).items():
        module = (_Flags if name == "pykeops" or name.endswith(".config") else _Module)(name, __doc__)
        vars(module).update(members, __spec__=ModuleSpec(name, None, is_package=True), __path__=[], __file__=__file__)
        sys.modules[name] = module
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
